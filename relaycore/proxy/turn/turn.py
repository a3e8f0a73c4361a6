"""A turn's state while it runs, and the frozen record that it leaves."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, NamedTuple

from relaycore.config.routing.credentials import ClientIdentity, Redactor
from relaycore.config.routing.routes import Destination
from relaycore.config.routing.side_jobs import CodexMetadata
from relaycore.core.answer.client_stream import ClientStream
from relaycore.core.wire.items import Json, input_items
from relaycore.core.wire.usage import Usage
from relaycore.profiles.library import stored_form
from relaycore.proxy.healing.classify import without_ids
from relaycore.proxy.healing.remedy import Remedy
from relaycore.proxy.turn.attempt import Attempt, Completed, Cut, Purpose, Refused, Unreachable
from relaycore.proxy.turn.policy import ControlResult
from relaycore.proxy.turn.ports import IncomingRequest
from relaycore.records.journal import JournalEntry, Recipe

type Replay = Literal["client", "server"] | None

CLIENT_LEFT = "client"
"""The interruption of a turn whose client has disconnected."""
_LONGEST_NAME, _LONGEST_ERROR = 100, 500


class Waiting(NamedTuple):
    what: str
    """What keeps the turn waiting, in words for the user."""
    since: float
    """In seconds of the epoch."""


class ControlQuestion(NamedTuple):
    """What a control finds out: whether this target gives this error to a request of this kind."""

    target: tuple[str, str, str]
    error: tuple[int, str, str]
    kind: str
    """The kind of the control's sample, or empty for a plain control."""

    @classmethod
    def about(cls, attempt: Attempt, kind: str = "") -> "ControlQuestion":
        plan, error = attempt.plan, attempt.error
        code, words = (error.code, without_ids(error.message)) if error else ("", "")
        return cls((str(plan.destination), plan.url, plan.credential.account), (attempt.status, code, words), kind)


class Control(NamedTuple):
    question: ControlQuestion
    result: ControlResult
    attempt: Attempt | None
    """None if nothing was sent."""
    after: int
    """How many attempts the turn had made before it."""


class RequestUsage(NamedTuple):
    """One request that a turn has sent, and the usage that the upstream reported for it."""

    purpose: Purpose
    destination: Destination
    status: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    usage: Usage | None
    """What is billed, which may be estimated."""
    sent_at: float
    is_counted: bool

    @classmethod
    def of(cls, sent: Attempt) -> "RequestUsage":
        sent_at, usage = time.time() - (time.monotonic() - sent.timing.start), sent.billed_usage()
        tokens = sent.answer.tokens()
        return cls(sent.purpose, sent.plan.destination, sent.status, *tokens, usage, sent_at, sent.is_counted)


@dataclass
class Turn:
    """One request of a client's, and all that has been done for it so far. A `TurnRunner` owns it."""

    client: ClientIdentity
    owner: str
    thread: str
    incoming: IncomingRequest
    redactor: Redactor
    replay: Replay = None
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    began_at: float = field(default_factory=time.time)

    # These are set once the request has been read and routed.
    client_model: str = ""
    stream: ClientStream = field(init=False)
    destinations: list[Destination] = field(default_factory=list)
    """The targets of its route."""
    is_established: bool = True
    """Its thread has been served before."""
    follows_a_failure: bool = False
    """Whether Codex is retrying after a failed request."""
    waits_for_network: bool = False
    is_edited: bool = False
    """Another addon or the user has changed what is sent, so no other form may take its place."""

    # These change from attempt to attempt.
    destination: Destination | None = None
    attempts: list[Attempt] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    detour: Json | None = None
    """Why a later target is answering, and until when."""
    waiting: Waiting | None = None
    """Set from the first failure to connect until the upstream answers."""
    activity: str = ""
    """What the relay is doing about a failure, in words for the user, until the upstream answers."""
    given_up_in: str = ""
    """The earlier turn that gave up on this same request."""
    shown: Attempt | None = None
    """The attempt whose error the client gets, once that is decided."""
    cache_break: str = ""

    @property
    def attempt(self) -> Attempt | None:
        """The attempt that the client's answer or error comes from."""
        return self.shown or (self.attempts[-1] if self.attempts else None)

    @property
    def metadata(self) -> CodexMetadata:
        return self.attempts[0].plan.request.metadata if self.attempts else self.client.metadata

    @property
    def is_side_job(self) -> bool:
        return bool(self.metadata.side_job(self.client_model))

    @property
    def label(self) -> str:
        """The kind of turn, as the journal names it."""
        metadata = self.metadata
        job = metadata.side_job(self.client_model)
        if self.attempt and self.attempt.plan.is_summary:
            return "compaction"
        if job in ("extraction", "consolidation"):
            return "memory"
        return job or ("sub-agent" if metadata.subagent or metadata.parent else "")

    def release(self) -> None:
        """Drop the requests and answers, once the turn is recorded. Their callbacks refer back to the turn."""
        if self.attempts:
            self.stream.take_notices = list
        self.attempts, self.controls, self.shown = [], [], None
        self.incoming = IncomingRequest()
        self.stream = ClientStream({}, self.id, int(self.began_at))

    def sent(self) -> Iterator[Attempt]:
        """List every request in the order in which it was sent, without an outage's repeated tries to connect."""
        for number, attempt in enumerate(self.attempts, 1):
            controls = (control.attempt for control in self.controls if control.after == number)
            yield from filter(None, (attempt, attempt.confirmation, *controls))

    def control_result(self, refused: Attempt, kind: str = "") -> ControlResult | None:
        """Return what this turn's controls have found out about an error, or None if none has asked."""
        question = ControlQuestion.about(refused, kind)
        if found := [one.result for one in self.controls if one.question == question]:
            return found[-1]
        # A target that has answered a plain control does not refuse everything, whatever it says next.
        plain = (one for one in self.controls if one.question.target == question.target and not one.question.kind)
        has_passed = not kind and any(one.result is ControlResult.PASSED for one in plain)
        return ControlResult.PASSED if has_passed else None

    def refusal_before(self, remedy: Remedy) -> Attempt:
        """Return the attempt after which a remedy was first tried."""
        has_it = [any(one.overlay == remedy.overlay for one in attempt.plan.remedies) for attempt in self.attempts]
        return self.attempts[has_it.index(True) - 1]


class Ending(StrEnum):
    """How a turn has ended. The journal stores these values."""

    COMPLETED = auto()
    INCOMPLETE = auto()
    QUEUED = auto()
    IN_PROGRESS = auto()
    """This and `QUEUED` are background responses, which go on at the upstream."""
    FAILED = auto()
    """The error came inside a 200."""
    ERROR = auto()
    """The error came under an error status."""
    CUT = auto()
    ABANDONED = auto()
    """The client left."""
    REFUSED = auto()
    """The relay refused the request itself, or a further attempt at it."""
    REPLAYED = auto()


class TurnRecord(NamedTuple):
    ending: Ending
    requests: tuple[RequestUsage, ...]
    entry: JournalEntry
    """The journal's row."""


def ending_of(turn: Turn, status: int, interruption: str | None) -> tuple[Ending, str]:
    """Return the ending and the error that a turn's attempts amount to. `status` is the one that the client got."""
    if not (attempt := turn.attempt):
        return Ending.ABANDONED, ""
    if not (turn.shown or isinstance(attempt.outcome, Completed)):
        return (Ending.ABANDONED, "") if interruption == CLIENT_LEFT else (Ending.CUT, interruption or "")
    match attempt.outcome:
        case Unreachable() | Cut(kind="connection" | "silence"):
            return Ending.CUT, _error_of(attempt)
        case Refused() | Cut():
            return Ending.ERROR if attempt.status >= 300 or status >= 300 else Ending.FAILED, _error_of(attempt)
    if attempt.answer.ending:
        return Ending(attempt.answer.ending), ""
    return Ending.QUEUED if attempt.answer.response.get("status") == "queued" else Ending.IN_PROGRESS, ""


def record_of(turn: Turn, status: int, ending: Ending, error: str, works_for: str) -> TurnRecord:
    """Make a turn's record. `works_for` is the thread behind a sub-agent or a side job."""
    attempt, requests, redacted = turn.attempt, tuple(map(RequestUsage.of, turn.sent())), turn.redactor.text
    destination = attempt.plan.destination if attempt else turn.destination
    # A control's usage is left out, since the client is not told of it either.
    counted = [one for one in requests if one.purpose is not Purpose.CONTROL]
    warnings = [*turn.warnings, *attempt.reader.warnings, *attempt.plan.loss_phrases] if attempt else turn.warnings
    entry = JournalEntry(
        id=turn.id,
        time=turn.began_at,
        thread=turn.thread,
        parent_thread=turn.metadata.parent or works_for,
        label=turn.label,
        client_model=turn.client_model,
        channel=destination.channel.name if destination else "",
        upstream_model=destination.model if destination else "",
        # Record the upstream's 429 or 500, although Codex was sent another status so that it shows the message.
        status=turn.shown.status if status >= 300 and turn.shown and turn.shown.status in (429, 500) else status,
        ending=ending.value,
        error=redacted(error),
        warnings=redacted("; ".join(warnings)),
        seconds=round(time.time() - turn.began_at, 3),
        input_tokens=sum(one.input_tokens for one in counted),
        cached_tokens=sum(one.cached_tokens for one in counted),
        output_tokens=sum(one.output_tokens for one in counted),
        cache_break=turn.cache_break,
        attempts=_attempt_notes(turn),
        **(_answer_fields(turn, attempt) | _timing_fields(turn, attempt, ending) if attempt else {}),
    )
    return TurnRecord(ending, requests, entry)


def recipe_of(turn: Turn) -> Callable[[], Recipe] | None:
    """Return a function that builds the turn's `Recipe`. Building is slow, so a worker thread calls it."""
    if not (turn.attempt and turn.attempt.answer.id):
        return None
    plan, redactor = turn.attempts[-1].plan, turn.redactor
    target, body, checksums = plan.target, plan.repaired.body, plan.cache.checksums
    # For an edit or a translation, checksum the bytes that were sent, since they differ from the repaired body.
    is_as_repaired = target.profile.api == "responses" and not turn.is_edited
    content = None if is_as_repaired else turn.attempts[-1].post.content
    given = plan.request.body
    own_items = len(input_items(given)) if given.get("previous_response_id") else None

    def make() -> Recipe:
        profile = redactor.text(stored_form(target.profile)["profile"])
        return Recipe(profile, target.origin, checksums.of(body, content), own_items)

    return make


def _answer_fields(turn: Turn, attempt: Attempt) -> Json:
    plan, reader, headers = attempt.plan, attempt.reader, dict(attempt.headers)
    changes = [*plan.recalled.changes, *plan.repaired.changes]
    other_model = "" if reader.model == plan.destination.model else reader.model
    return {
        "response_id": attempt.answer.id,
        "request_id": headers.get("x-request-id") or headers.get("request-id") or headers.get("x-ds-trace-id", ""),
        "answered_by": turn.redactor.text(other_model)[:_LONGEST_NAME],
        "repairs": dict(Counter([change.rule.name for change in changes]) + reader.repairs),
        "effects": {change.rule.name: effect for change in changes if (effect := change.effect) != "adapted"},
        "lessons": [{"id": lesson.id, "remedy": lesson.remedy} for lesson in plan.lessons.applied],
        "losses": [turn.redactor.text(phrase) for phrase in plan.loss_phrases],
    }


def _timing_fields(turn: Turn, attempt: Attempt, ending: Ending) -> Json:
    timing, silence = attempt.timing, attempt.timing.longest_silence
    if ending in (Ending.ABANDONED, Ending.CUT):  # The silence in which it ended counts too.
        silence = max(silence, timing.silent_for)
    seconds = {"longest_silence_ms": silence}
    if timing.first_byte is not None:
        began = max(0, (time.time() - turn.began_at) - (time.monotonic() - timing.start))
        seconds |= {"first_byte_ms": began + timing.first_byte, "last_event_ms": began + timing.last_byte}
    return {name: round(1000 * value) for name, value in seconds.items()}


def _attempt_notes(turn: Turn) -> list[Json]:
    """Describe each request of a turn that took more than one, or that is the client's retry."""
    questions = [_question_notes(turn, one, one.confirmation) for one in turn.attempts if one.confirmation]
    is_retry = bool(turn.follows_a_failure or turn.given_up_in)
    if not (len(turn.attempts) > 1 or is_retry or turn.controls or questions):
        return []
    notes = [_request_notes(turn, one) for one in turn.attempts]
    if is_retry:
        notes[0]["is_retry"] = True
    for control in turn.controls:
        sent = _result_notes(turn, control.attempt) if control.attempt else {}
        found = {"kind": turn.redactor.text(control.question.kind), "result": control.result.value}
        notes[control.after - 1].setdefault("controls", []).append(found | sent)
    if turn.given_up_in and len(notes) == 1 and turn.attempts[0].error:
        notes[0]["remedy"] = f"no remedy, since none worked in turn {turn.given_up_in}"
    return notes + questions


def _question_notes(turn: Turn, asked_about: Attempt, question: Attempt) -> Json:
    """Describe a question about written calls. Nothing of the reply's text is kept."""
    result = "confirmed" if asked_about.is_confirmed else "not confirmed"
    notes = _request_notes(turn, question) | {"question_tokens": question.answer.tokens()}
    notes["remedy"] = f"asked the model whether its text is a call: {result}"
    return notes | {"error": "no whole reply came"} if question.outcome is None else notes


def _request_notes(turn: Turn, attempt: Attempt) -> Json:
    plan = attempt.plan
    return {
        "channel": plan.destination.channel.name,
        "model": plan.destination.model,
        "remedy": turn.redactor.text("; ".join(map(str, plan.remedies))),
        **_result_notes(turn, attempt),
        "waited": round(attempt.timing.waited, 3),
    }


def _result_notes(turn: Turn, attempt: Attempt) -> Json:
    return {"status": attempt.status, "error": turn.redactor.text(_error_of(attempt))[:_LONGEST_ERROR]}


def _error_of(attempt: Attempt) -> str:
    """Return an attempt's error without what it quotes of the request."""
    if attempt.verdict:
        return attempt.verdict.message
    return attempt.error.message if attempt.error else ""
