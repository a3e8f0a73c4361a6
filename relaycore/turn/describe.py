"""A finished turn, as the journal has it."""

import time
from collections import Counter

from relaycore.journal import JournalEntry
from relaycore.turn.attempt import Attempt
from relaycore.turn.outcome import Completed, Cut, Refused, Unreachable
from relaycore.turn.telling import loss_phrases
from relaycore.turn.turn import Turn
from relaycore.wire.items import Json


def describe(turn: Turn, status: int, interruption: str | None) -> JournalEntry:
    """`status` is the client's, and `interruption` why the exchange stopped early, if it did."""
    entry, attempt = turn.entry, turn.attempt
    entry.status, entry.seconds = status, round(time.time() - entry.time, 3)
    if attempt and not entry.ending:
        ending = _ending_of(attempt, status) if turn.shown or isinstance(attempt.outcome, Completed) else None
        entry.ending = ending or ("abandoned" if interruption == "client" else "cut")
        if ending:
            entry.error = _error_of(attempt)
        elif entry.ending == "cut":
            entry.error = interruption or ""
    entry.ending = entry.ending or "abandoned"
    warnings = [*turn.warnings, *_details(turn, attempt)] if attempt else turn.warnings
    entry.error, entry.warnings = turn.redactor.text(entry.error), turn.redactor.text("; ".join(warnings))
    return entry


def _details(turn: Turn, attempt: Attempt) -> list[str]:
    """Fills in the entry, and gives the warnings."""
    entry, plan, headers = turn.entry, attempt.plan, dict(attempt.headers)
    entry.channel, entry.upstream_model = plan.destination.channel.name, plan.destination.model
    entry.response_id = attempt.answer.id
    entry.request_id = headers.get("x-request-id") or headers.get("request-id") or headers.get("x-ds-trace-id", "")
    counts = [one.answer.tokens() for one in turn.attempts]
    entry.input_tokens, entry.cached_tokens, entry.output_tokens = map(sum, zip(*counts, strict=True))
    changes = [*plan.recalled.changes, *plan.repaired.changes]
    entry.repairs = dict(Counter([change.rule.name for change in changes]) + attempt.reader.mends)
    if len(turn.attempts) > 1 or turn.searched_in:
        entry.attempts = [notes_of(one, turn) for one in turn.attempts]
    if turn.searched_in and len(turn.attempts) == 1 and attempt.error:
        entry.attempts[-1]["remedy"] = f"no remedy, since none worked in turn {turn.searched_in}"
    return [*attempt.reader.warnings, *loss_phrases(plan)]


def notes_of(attempt: Attempt, turn: Turn) -> Json:
    plan = attempt.plan
    return {
        "channel": plan.destination.channel.name,
        "model": plan.destination.model,
        "remedy": turn.redactor.text("; ".join(map(str, plan.remedies))),
        "status": attempt.status,
        "error": turn.redactor.text(_error_of(attempt))[:500],
    }


def _error_of(attempt: Attempt) -> str:
    """Without what it quotes of the request."""
    if isinstance(attempt.outcome, Refused):
        return attempt.outcome.verdict.message
    return attempt.error.message if attempt.error else ""


def _ending_of(attempt: Attempt, status: int) -> str:
    match attempt.outcome:
        case Unreachable() | Cut(kind="connection" | "silence"):
            return "cut"
        case Refused() | Cut():
            return "error" if attempt.status >= 300 or status >= 300 else "failed"
    return attempt.answer.ending or str(attempt.answer.response.get("status"))
