"""What the parts that read an answer share: its context, the interface of a stage, and the fast path for deltas."""

from abc import ABC, abstractmethod
from collections import Counter

from relaycore.core.answer.client_stream import ClientEvent, ClientStream
from relaycore.core.repair import Repaired
from relaycore.core.repair.rules.answers import CHANGING_ID, FINAL_OUTPUT, MISSING_EVENT, AnswerRule
from relaycore.core.wire.items import Json, without
from relaycore.core.wire.sse import BrokenStream, VerbatimEvent
from relaycore.profiles import Profile


class AnswerContext:
    """The request and the client that one answer belongs to, and the repairs that are made to it."""

    def __init__(self, client: ClientStream, repaired: Repaired, profile: Profile, is_synthesized: bool) -> None:
        self.client, self.repaired, self.profile = client, repaired, profile
        self.is_synthesized = is_synthesized
        """Whether the relay made the events, from a document or another protocol. Their gaps are not counted."""
        self.fills_defaults = not profile.complete_answers
        self.counts: Counter[str] = Counter()
        self.warnings: list[str] = []

    def use(self, rule: AnswerRule) -> bool:
        """Return whether the profile allows this repair, and count it if so."""
        if self.is_synthesized and rule in (MISSING_EVENT, CHANGING_ID, FINAL_OUTPUT):
            return True
        if is_on := rule.is_on(self.profile):
            self.counts[rule.name] += 1
        return is_on

    def need(self, rule: AnswerRule) -> None:
        """Count a repair that the stream cannot do without. Raise `BrokenStream` if the profile forbids it."""
        if not self.use(rule):
            raise BrokenStream(f"it needs the rule {rule.name}, which the profile ignores")


class Stage(ABC):
    """A filter on well-formed item events. An event that it does not change stays the same object."""

    @abstractmethod
    def take(self, event: Json) -> list[Json]:
        """Return the events to pass on for this one."""

    def end(self, status: str) -> list[Json]:
        """Return the events that were held back, now that the response is `completed` or `incomplete`."""
        return []

    def allows_fast_path(self, text: str) -> bool:
        """Whether a delta with this text may skip the stage, given that the previous one passed unchanged."""
        return True


def with_text(event: Json, text: str) -> Json:
    """Return a message's event with its first text replaced. Opening events get empty text."""
    text = text if event["type"].endswith(".done") else ""
    if event.get("content_index"):
        return event
    if "part" in event:
        return {**event, "part": {**event["part"], "text": text}}
    if content := event.get("item", {}).get("content"):
        return {**event, "item": {**event["item"], "content": [{**content[0], "text": text}, *content[1:]]}}
    return {**event, "text": text} if "text" in event else event


class DeltaFastPath:
    """Tracks the upstream's sequence numbers, and provides the fast path for deltas.

    A delta shaped like the previous one, which passed unchanged, skips the assembly and the stages.
    """

    def __init__(self, client: ClientStream, stages: list[Stage]) -> None:
        self._client, self._stages = client, stages
        self._number: int | None = None
        self._seen: set[int] = set()
        """Hashes of the sequence number and text of each delta so far."""
        self._expected_shape: tuple[object, ...] = ()
        self._pieces: list[str] = []
        self._corrections: Json = {}

    def is_repeat(self, event: Json) -> bool:
        """Whether this delta was sent before. Equal text is common, so the sequence number must match too."""
        number = event.get("sequence_number")
        if type(number) is not int or self._number is None or number > self._number:
            return False
        return "delta" in event and hash((number, str(event["delta"]))) in self._seen

    def follows_gap(self, event: Json) -> bool:
        """Whether sequence numbers are missing before this event. Call it for every event on the slow path."""
        number, last, self._expected_shape = event.get("sequence_number"), self._number, ()
        if type(number) is not int:
            return False
        self._number = number
        if last is not None and number > last and "delta" in event:
            self._seen.add(hash((number, str(event["delta"]))))
        return last is not None and number > last + 1

    def open_fast_path(self, given: Json, sent: Json, pieces: list[str]) -> None:
        """Open the fast path for deltas like `given`, which went out as `sent`. Their text is added to `pieces`."""
        theirs = without(given, "delta", "sequence_number")
        ours = without(self._client.with_client_index(sent), "delta", "sequence_number")
        if sent.get("delta") != given.get("delta") or ours["type"] != theirs.get("type") or theirs.keys() - ours.keys():
            return
        self._expected_shape, self._pieces = _shape_of(given), pieces
        self._corrections = {name: value for name, value in ours.items() if name not in theirs or theirs[name] != value}
        if not isinstance(sent, VerbatimEvent):
            self._corrections["type"] = ours["type"]

    def try_fast_path(self, delta: Json, frame: bytes, name: str) -> ClientEvent | None:
        """Return the client's event for a delta, or None if it must take the slow path."""
        text, number = delta.get("delta"), delta.get("sequence_number")
        if type(text) is not str or _shape_of(delta) != self._expected_shape or name not in ("", delta["type"]):
            return None
        if number is not None and (type(number) is not int or number - 1 != self._number):
            return None
        for stage in self._stages:
            if not stage.allows_fast_path(text):
                return None
        self._pieces.append(text)
        if number is not None:
            self._number = number
            self._seen.add(hash((number, text)))
        if self._corrections:
            return self._client.send_delta(delta | self._corrections, b"")
        return self._client.send_delta(delta, frame)


def _shape_of(delta: Json) -> tuple[object, ...]:
    get = delta.get
    return get("type"), get("item_id"), get("output_index"), get("content_index"), get("summary_index"), len(delta)
