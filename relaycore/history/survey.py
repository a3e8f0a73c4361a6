"""What in a history the log might know more about. A turn extends the last turn's survey."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from relaycore.profiles import Profile
from relaycore.wire.ciphertext import ciphertext_of, ciphertexts_in, marks_in
from relaycore.wire.envelope import is_envelope
from relaycore.wire.items import COMPACTION_TYPES, OUTPUT_TYPES, Json, is_from_model
from relaycore.wire.outline import Outline, extended, shared_length


@dataclass(frozen=True)
class Survey:
    outline: Outline = field(default_factory=Outline)
    ciphertexts: frozenset[str] = frozenset()
    marks: frozenset[str] = frozenset()
    gaps: tuple[tuple[int, int], ...] = ()
    """For each round without reasoning: where it starts, and where its first message or call is."""
    round_start: int | None = None
    round_is_judged: bool = False

    def of_unclear_origin(self, profile: Profile) -> frozenset[str]:
        """What this upstream would be sent, unless the log says that another made it."""
        if profile.api != "responses":
            return frozenset()
        return self.marks if profile.takes_own_reasoning else self.ciphertexts

    @property
    def encrypted_compactions(self) -> list[str]:
        items = self.outline.items
        found = (ciphertext_of(items[position]) for position in self.outline.positions_of(*COMPACTION_TYPES))
        return [ciphertext for ciphertext in found if not is_envelope(ciphertext)]


def survey_of(items: list[Json], earlier: Survey | None = None) -> Survey:
    if not earlier or shared_length(earlier.outline.items, items) < len(earlier.outline.items):
        earlier = Survey()
    first_new, gaps = len(earlier.outline.items), []
    start, is_judged = earlier.round_start, earlier.round_is_judged
    for index in range(first_new, len(items)):
        item = items[index]
        kind = item.get("type")
        if kind == "reasoning":
            start = index if start is None else start
            first = (item.get("content") or (None,))[0]
            is_judged = is_judged or bool(first and first.get("text") not in (None, "", " "))
        elif kind in OUTPUT_TYPES or not is_from_model(item):
            start, is_judged = None, False
        elif not is_judged:
            gaps.append((index if start is None else start, index))
            is_judged = True
    ciphertexts = _with(earlier.ciphertexts, ciphertexts_in(items[first_new:]))
    marks = _with(earlier.marks, marks_in(items[first_new:]))
    return Survey(extended(earlier.outline, items), ciphertexts, marks, (*earlier.gaps, *gaps), start, is_judged)


def _with(known: frozenset[str], found: Iterator[str]) -> frozenset[str]:
    return known.union(new) if (new := list(found)) else known
