"""The upstream's sequence of events, and the short way for the deltas that make up nearly all of it."""

from relaycore.answer.ledger import Ledger
from relaycore.answer.stage import Stage
from relaycore.wire.items import Json, without
from relaycore.wire.sse import Verbatim


class Deltas:
    """A delta that is just like the last, which went through unchanged, skips the assembly and the stages."""

    def __init__(self, ledger: Ledger, stages: list[Stage]) -> None:
        self._ledger, self._stages = ledger, stages
        self._number: int | None = None
        self._seen: set[int] = set()
        """Hashes of the deltas whose numbers rose."""
        self._like: tuple[object, ...] = ()
        self._pieces: list[str] = []
        self._corrections: Json = {}

    def is_repeat(self, event: Json) -> bool:
        """Equal deltas are common. Only their number tells that two are one."""
        number = event.get("sequence_number")
        if type(number) is not int or self._number is None or number > self._number:
            return False
        return "delta" in event and hash((number, str(event["delta"]))) in self._seen

    def follows_gap(self, event: Json) -> bool:
        """Call for every event that takes the long way."""
        number, last, self._like = event.get("sequence_number"), self._number, ()
        if type(number) is not int:
            return False
        self._number = number
        if last is not None and number > last and "delta" in event:
            self._seen.add(hash((number, str(event["delta"]))))
        return last is not None and number > last + 1

    def expect_more(self, given: Json, sent: Json, pieces: list[str]) -> None:
        """The upstream's delta `given` has gone out as `sent`. The text of those like it is added to `pieces`."""
        theirs, ours = (without(one, "delta", "sequence_number") for one in (given, self._ledger.placed(sent)))
        if sent.get("delta") != given.get("delta") or ours["type"] != theirs.get("type") or theirs.keys() - ours.keys():
            return
        self._like, self._pieces = _shape_of(given), pieces
        self._corrections = {name: value for name, value in ours.items() if name not in theirs or theirs[name] != value}
        if not isinstance(sent, Verbatim):
            self._corrections["type"] = ours["type"]

    def passed(self, delta: Json, frame: bytes, name: str) -> bytes:
        """What the client gets for it; nothing if it must take the long way."""
        text, number = delta.get("delta"), delta.get("sequence_number")
        if type(text) is not str or _shape_of(delta) != self._like or name not in ("", delta["type"]):
            return b""
        if number is not None and (type(number) is not int or number - 1 != self._number):
            return b""
        for stage in self._stages:
            if not stage.lets_pass(text):
                return b""
        self._pieces.append(text)
        if number is not None:
            self._number = number
            self._seen.add(hash((number, text)))
        if self._corrections:
            return self._ledger.send_delta(delta | self._corrections, b"")
        return self._ledger.send_delta(delta, frame)


def _shape_of(delta: Json) -> tuple[object, ...]:
    get = delta.get
    return get("type"), get("item_id"), get("output_index"), get("content_index"), get("summary_index"), len(delta)
