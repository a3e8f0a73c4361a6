"""Repair only what is new.

Where the model starts to think after a result or a user message, later items cannot change how all before it is
repaired. A caller that hands back the last turn's `RepairCache` gets the same result for the work of one round.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import orjson

from relaycore.repair.change import Change
from relaycore.repair.images import Picture
from relaycore.wire.items import OUTPUT_TYPES, Json, type_of
from relaycore.wire.outline import Outline, shared_length


@dataclass(frozen=True)
class RepairedSegment:
    """A repaired run of items, and what the next run needs to know of all before it."""

    items: list[Json] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    calls: frozenset[object] = frozenset()
    follows_result: bool = False
    is_final: bool = True


@dataclass
class _Written:
    items: list[Json]
    text: memoryview | None = None


@dataclass(frozen=True)
class RepairCache:
    outline: Outline = field(default_factory=Outline)
    pictures: dict[str, Picture] = field(default_factory=dict)
    """By URL."""
    context: object = None
    """All else that the repair of `given` depended on."""
    given: list[Json] = field(default_factory=list)
    repaired: RepairedSegment = field(default_factory=RepairedSegment)
    written: tuple[_Written, ...] = ()

    def serialise(self, body: Json) -> bytes:
        """As `orjson.dumps`, reusing the bytes of the repaired items that the body opens with."""
        items, known = body.get("input"), self.repaired.items
        if not self.written or not isinstance(items, list) or shared_length(known, items) < len(known):
            return orjson.dumps(body)
        # JSON has no raw NUL, so this marks the place.
        head, tail = orjson.dumps({**body, "input": [orjson.Fragment(b"\0"), *items[len(known) :]]}).split(b"\0")
        if len(self.written) == 1 and self.written[0].text is None:
            # A thread's first turn. A copy of its megabytes would cost as much as writing them.
            whole = orjson.dumps(body)
            self.written[0].text = memoryview(whole)[len(head) : -len(tail)]
            return whole
        pieces: list[memoryview | bytes] = []
        for part in self.written:
            part.text = part.text or memoryview(orjson.dumps(part.items))[1:-1]
            pieces += part.text, b","
        return b"".join([head, *pieces[:-1], tail])


type Mend = Callable[[range, RepairedSegment], RepairedSegment]
"""Repairs the items at these positions, given the segment before them."""


def mend_in_segments(
    items: list[Json], context: object, mend: Mend, cache: RepairCache, opens_round: Callable[[Json], object]
) -> tuple[RepairedSegment, RepairCache]:
    """`opens_round` says whether a reasoning item does so for this upstream."""

    def is_round_boundary(at: int) -> bool:
        if not 0 < at < len(items) or items[at].get("type") != "reasoning":
            return False
        before = items[at - 1]
        is_users = before.get("role") == "user" and type_of(before) == "message"
        return (is_users or before.get("type") in OUTPUT_TYPES) and bool(opens_round(items[at]))

    start = len(cache.given)
    if cache.context != context or not is_round_boundary(start) or shared_length(cache.given, items) < start:
        cache, start = RepairCache(cache.outline, cache.pictures, context), 0
    boundary = next(filter(is_round_boundary, reversed(range(start + 1, len(items)))), None)
    if boundary and (new := mend(range(start, boundary), cache.repaired)).is_final:
        written = (*cache.written, _Written(new.items)) if new.items else cache.written
        cache = replace(cache, given=items[:boundary], repaired=_joined(cache.repaired, new), written=written)
        start = boundary
    return _joined(cache.repaired, mend(range(start, len(items)), cache.repaired)), cache


def _joined(earlier: RepairedSegment, later: RepairedSegment) -> RepairedSegment:
    return RepairedSegment(
        earlier.items + later.items, earlier.changes + later.changes, later.calls, later.follows_result
    )
