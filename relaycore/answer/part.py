"""One text of an item as it streams: a part, or a call's payload."""

from relaycore.answer.mends import Mends
from relaycore.repair.rules.answers import REPEATED_EVENT
from relaycore.wire.events import Strand
from relaycore.wire.items import Json

_SURELY_CUMULATIVE = 24
"""No text that is this long begins with its first four deltas each repeating the last."""


class Part:
    def __init__(self, strand: Strand, place: Json, their_index: object, mends: Mends) -> None:
        self.strand, self.place, self.their_index, self._mends = strand, place, their_index, mends
        self.pieces: list[str] = []
        """The deltas that have been passed on."""
        self.stated: Json = {}
        """The part as its done events have it."""
        self.has_text_done = self.has_part_done = False
        self._is_cumulative = False
        self._doubtful: list[Json] = []
        """Deltas that each repeat the one before, and wait until it is clear whether they are meant to."""

    @property
    def streamed(self) -> str:
        return "".join(self.pieces)

    @property
    def is_done(self) -> bool:
        return self.has_text_done or self.has_part_done

    @property
    def takes_any_delta(self) -> bool:
        return len(self.pieces) > 1 and not self._is_cumulative

    def event(self, step: str, text: str) -> Json:
        key = "delta" if step == "delta" else self.strand.key
        return {"type": f"{self.strand.stem}.{step}", **self.place, key: text, **self.strand.extras}

    def add(self, delta: Json) -> list[Json]:
        """The deltas that can be passed on now."""
        text = delta["delta"]
        if self._is_cumulative:
            return self._passed([{**delta, "delta": text.removeprefix(self.streamed)}])
        last = self._doubtful[-1]["delta"] if self._doubtful else self.pieces[0] if self.pieces else ""
        if len(self.pieces) != 1 or not text.startswith(last) or (text == last and not self._doubtful):
            return self._passed([*self._undoubted(), delta]) if text or not self._doubtful else []
        self._doubtful.append(delta)
        is_sure = len(self._doubtful) >= 3 and len(text) >= _SURELY_CUMULATIVE and len(set(text)) > 3
        return self.settle("") if is_sure else []

    def settle(self, stated: str) -> list[Json]:
        """Decides on the doubtful deltas, by the whole text if that is known."""
        if not self._doubtful:
            return []
        first, last = self.pieces[0], self._doubtful[-1]["delta"]
        if stated:
            joined = first + "".join(delta["delta"] for delta in self._doubtful)
            is_cumulative = not stated.startswith(joined)
        else:
            is_json = self.strand.field == "arguments"
            is_cumulative = is_json or (len(set(last)) > 1 and (len(self._doubtful) > 1 or len(first) > 3))
        self._is_cumulative = is_cumulative and self._mends.use(REPEATED_EVENT)
        deltas = self._undoubted()
        return self.add(deltas[-1]) if self._is_cumulative else self._passed(deltas)

    def rest_of(self, text: str) -> list[Json]:
        """A delta for what a client that has had some still lacks."""
        streamed = self.streamed
        if not streamed or text == streamed or not text.startswith(streamed):
            return []
        return self._passed([self.event("delta", text[len(streamed) :])])

    def _undoubted(self) -> list[Json]:
        deltas, self._doubtful = self._doubtful, []
        return deltas

    def _passed(self, deltas: list[Json]) -> list[Json]:
        self.pieces += [delta["delta"] for delta in deltas if delta["delta"]]
        return deltas
