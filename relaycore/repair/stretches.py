"""Repair only what is new.

Where the model starts to think after a result or a user message, all before it is settled: later items cannot change
how it is repaired. A caller that hands back the last turn's `Settled` gets the same result for the work of one round.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import orjson

from relaycore.repair.rules import Change
from relaycore.wire.items import OUTPUT_TYPES, Json, type_of


@dataclass(frozen=True)
class Stretch:
    """A repaired run of items, and what the next run needs to know of all before it."""

    items: list[Json] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    calls: frozenset[object] = frozenset()
    follows_result: bool = False
    is_final: bool = True


@dataclass(frozen=True)
class _Written:
    items: list[Json]

    @cached_property
    def fragment(self) -> orjson.Fragment:
        return orjson.Fragment(orjson.dumps(self.items)[1:-1])


@dataclass(frozen=True)
class Settled:
    context: object = None
    """All else that its repair depended on."""
    given: list[Json] = field(default_factory=list)
    repaired: Stretch = field(default_factory=Stretch)
    written: tuple[_Written, ...] = ()

    def serialise(self, body: Json) -> bytes:
        """`body` is a repaired request that opens with these items."""
        if not self.written:
            return orjson.dumps(body)
        rest = body["input"][len(self.repaired.items) :]
        return orjson.dumps({**body, "input": [*(part.fragment for part in self.written), *rest]})


type Mend = Callable[[range, Stretch], Stretch]
"""Repairs the items at these positions, given the stretch before them."""


def mend_in_stretches(
    items: list[Json], context: object, mend: Mend, settled: Settled | None, counts: Callable[[Json], object] = bool
) -> tuple[Stretch, Settled]:
    """`counts` says whether a reasoning item opens a round for this upstream."""
    if settled is None:
        return mend(range(len(items)), Stretch()), Settled()
    start = len(settled.given)
    if settled.context != context or not _is_seam(items, start, counts) or items[:start] != settled.given:
        settled, start = Settled(context), 0
    seam = next((at for at in reversed(range(start + 1, len(items))) if _is_seam(items, at, counts)), None)
    if seam and (new := mend(range(start, seam), settled.repaired)).is_final:
        written = (*settled.written, _Written(new.items)) if new.items else settled.written
        settled, start = Settled(context, items[:seam], _joined(settled.repaired, new), written), seam
    return _joined(settled.repaired, mend(range(start, len(items)), settled.repaired)), settled


def _is_seam(items: list[Json], at: int, counts: Callable[[Json], object]) -> bool:
    if not 0 < at < len(items) or items[at].get("type") != "reasoning":
        return False
    before = items[at - 1]
    is_users = before.get("role") == "user" and type_of(before) == "message"
    return (is_users or before.get("type") in OUTPUT_TYPES) and bool(counts(items[at]))


def _joined(earlier: Stretch, later: Stretch) -> Stretch:
    return Stretch(earlier.items + later.items, earlier.changes + later.changes, later.calls, later.follows_result)
