"""What an upstream would make of a saved request, and which finding accounts for a recorded error."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

from relaycore.debug.conversation import describe, row
from relaycore.debug.prefix import cache_break
from relaycore.debug.refusal import RefusalFacts, facts_of
from relaycore.profiles import refusals
from relaycore.profiles.refusals import Cause
from relaycore.repair import Change, Repaired, Target, repair
from relaycore.repair.rules.pairing import MissingOutput
from relaycore.repair.rules.summary import summary_wanted
from relaycore.sources.exchange import Exchange
from relaycore.turn.plan import Plan
from relaycore.wire.errors import ApiError, RelayError
from relaycore.wire.items import Json, input_items
from relaycore.wire.request import parse_request

_HOLE = re.compile(r"<\w+>")


@dataclass
class Finding:
    where: str
    rule: str
    effect: str
    item: str
    upstream: str
    fix: str


@dataclass
class Explanation:
    label: str
    model: str
    target: str
    before: str = ""
    after: str = ""
    findings: list[Finding] = field(default_factory=list)
    adapted: dict[str, int] = field(default_factory=dict)
    status: int = 0
    error: str | None = None
    cause: Finding | None = None
    verdict: str | None = None
    """What is known of an error that no finding caused."""
    refusal: RefusalFacts | None = None
    cache_break: str | None = None

    @property
    def has_problem(self) -> bool:
        return bool(self.findings or self.error)


def explain(exchange: Exchange, target: Target, plan: Plan | None = None) -> Explanation:
    """`plan` is what a live turn would send now, where that takes more than repair."""
    try:
        body = exchange.body()
    except RelayError as refusal:
        verdict = "The relay refuses this request itself, and sends nothing on."
        return Explanation(exchange.label, "?", "the relay", status=400, error=str(refusal), verdict=verdict)
    items, repaired = input_items(body), Repaired(plan.repaired.body, plan.changes) if plan else repair(body, target)
    sent = _as_sent(exchange, target)
    problems = problems_in(repaired.changes)
    marked = {change.position for change in problems if change.position is not None}
    after = input_items(repaired.body if sent == {**body, "model": target.model} else sent or repaired.body)
    explanation = Explanation(exchange.label, body["model"], str(target), status=exchange.status)
    explanation.before, explanation.after = row(items, marked), row(after, around=marked)
    explanation.findings = [_finding(change, items) for change in problems]
    for change in repaired.changes:
        if change.effect == "adapted":
            explanation.adapted[change.rule.name] = explanation.adapted.get(change.rule.name, 0) + 1

    if error := exchange.recorded_error():
        explanation.error = error.message
        # Only what the upstream was really sent can have caused its error.
        suspects = problems_in(repair(sent, target).changes) if sent else problems
        kind = refusals.cause_of(target.profile, exchange.status, error)
        if error.code != "relay_refused":
            explanation.refusal = facts_of(exchange, error, sent or body)
        if kind is not Cause.MODERATION and (cause := cause_of(error.message, suspects)):
            explanation.cause = _finding(cause, input_items(sent or body))
        else:
            explanation.verdict = _verdict(exchange.status, error, kind, bool(summary_wanted(body, items)))
    if exchange.earlier:
        with suppress(RelayError):
            old_target = exchange.earlier.target or target
            earlier = _as_sent(exchange.earlier, old_target) or repair(exchange.earlier.body(), old_target).body
            explanation.cache_break = cache_break(earlier, sent or repaired.body)
    return explanation


def problems_in(changes: list[Change]) -> list[Change]:
    problems = (change for change in changes if change.effect != "adapted")
    return sorted(problems, key=lambda change: -1 if change.position is None else change.position)


def cause_of(message: str, suspects: list[Change]) -> Change | None:
    def fits(symptom: str) -> bool:
        return bool(re.search(".*".join(map(re.escape, _HOLE.split(symptom))), message, re.DOTALL))

    def likelihood(change: Change) -> tuple[bool, bool, bool, bool]:
        is_named = f"input[{change.position}]" in message or change.detail in re.findall(r"[\w-]+", message)
        is_exact = fits(change.wording)
        return is_named, is_exact, change.effect == "rejected", change.rule is MissingOutput

    return max(
        (change for change in suspects if any(map(fits, change.rule.symptoms.values()))), key=likelihood, default=None
    )


def _as_sent(exchange: Exchange, target: Target) -> Json | None:
    return parse_request(exchange.sent) if exchange.sent and exchange.target == target else None


def _finding(change: Change, items: list[Json]) -> Finding:
    rule, position = change.rule, change.position
    symptom = re.sub("<id>|<name>", lambda _: change.detail or "...", change.wording, count=1)
    symptom = symptom.replace("<path>", "" if position is None else f"input[{position}].", symptom.count("'<path>"))
    if position is None:
        where, item = "request", change.detail
    else:
        where, item = f"input[{position}]", describe(items[position])
    return Finding(where, rule.name, change.effect, item, _HOLE.sub("...", symptom), rule.fix)


def _verdict(status: int, error: ApiError, cause: Cause, is_compaction: bool) -> str:
    too_long = "The history is longer than the model's context"
    for applies, verdict in (
        (
            cause is Cause.MODERATION,
            "The upstream's moderation refused it, so it is not tried again. What set it off is likely among the "
            "new items; `relaycore rescue THREAD --model MODEL --without N` goes on without one.",
        ),
        ("supported API model names" in error.message, "DeepSeek has no such model: give the route an upstream model."),
        (
            cause is Cause.OVERFLOW and is_compaction,
            f"{too_long}, even for a summary. The relay shortens all but your own messages until it fits; "
            "if that has failed too, compact it on a model with a larger context.",
        ),
        (cause is Cause.OVERFLOW, f"{too_long}; compact it, with /compact in Codex."),
        (cause is Cause.CIPHERTEXT, "Another account encrypted part of the history; the relay retries without it."),
        (error.code == "previous_response_not_found", "The upstream does not know this response id."),
        (
            status in (403, 429) or cause in (Cause.KEY, Cause.ACCOUNT),
            "The channel's key, balance or quota is at fault, not the request.",
        ),
        (status == 404, "The upstream does not know this path or model: check the channel's url and the route."),
        (status >= 500, "The upstream was unavailable, whatever the request."),
        (error.code == "relay_refused", "The relay refused this request itself, and sent nothing on."),
        (error.code == "interrupted", "The connection or the stream broke; nothing in the request was rejected."),
    ):
        if applies:
            return verdict
    return "No known rule accounts for this error. `relaycore minimize` can find what causes it."
