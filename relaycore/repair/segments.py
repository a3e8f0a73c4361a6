"""Repair only what is new.

Where the model starts an answer after a result or a user message, and no call waits for its result, later items cannot
change how all before it is repaired. A caller that hands back the last turn's `RepairCache` gets the same result for
the work of one round.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import orjson

from relaycore.repair.change import Change
from relaycore.repair.images import Picture
from relaycore.wire.items import OUTPUT_TYPES, Json, text_of, type_of
from relaycore.wire.outline import Outline, goes_on


class ToolLoop(NamedTuple):
    """What has happened since the user last spoke, as far as it decides whether a round needs reasoning."""

    follows_result: bool = False
    follows_given_result: bool = False
    """That of one of the client's calls, and not of a search that repair made up."""
    had_reasoning: bool = False


@dataclass(frozen=True)
class RepairedSegment:
    """A repaired run of items, and what the next run needs to know of all before it."""

    items: list[Json] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    calls: frozenset[object] = frozenset()
    loop: ToolLoop = field(default_factory=ToolLoop)
    is_final: bool = True


@dataclass
class _Written:
    items: list[Json]
    text: memoryview | None = None

    @cached_property
    def size(self) -> int:
        """With a comma after each item."""
        return len(orjson.dumps(self.items)) - 1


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
        if not self.written or not isinstance(items, list) or not goes_on(known, items):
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

    def size(self, body: Json) -> int:
        """What `serialise` would give, counted without keeping or copying the history's bytes."""
        items, known = body.get("input"), self.repaired.items
        if not isinstance(items, list) or len(items) <= len(known) or not goes_on(known, items):
            return len(orjson.dumps(body))
        return len(orjson.dumps({**body, "input": items[len(known) :]})) + sum(part.size for part in self.written)


type Mend = Callable[[range, RepairedSegment], RepairedSegment]
"""Repairs the items at these positions, given the segment before them."""


def mend_in_segments(
    items: list[Json], context: object, mend: Mend, cache: RepairCache, opens_round: Callable[[Json], bool]
) -> tuple[RepairedSegment, RepairCache]:
    """`opens_round` says whether an item of the model's, other than reasoning, still does so once it is repaired."""

    def is_round_boundary(at: int) -> bool:
        if not (0 < at < len(items) and _ends_round(items[at - 1])):
            return False
        while at + 1 < len(items) and items[at].get("type") == "reasoning":
            at += 1
        return opens_round(items[at])

    start = len(cache.given)
    if cache.context != context or not is_round_boundary(start) or not goes_on(cache.given, items):
        cache, start = RepairCache(cache.outline, cache.pictures, context), 0
    boundary = next(filter(is_round_boundary, reversed(range(start + 1, len(items)))), None)
    if boundary and (new := mend(range(start, boundary), cache.repaired)).is_final:
        written = (*cache.written, _Written(new.items)) if new.items else cache.written
        cache = replace(cache, given=items[:boundary], repaired=_joined(cache.repaired, new), written=written)
        start = boundary
    return _joined(cache.repaired, mend(range(start, len(items)), cache.repaired)), cache


def _ends_round(item: Json) -> bool:
    if item.get("role") == "user" and type_of(item) == "message":
        return bool(text_of(item.get("content")).strip())  # An empty one may be left out.
    return item.get("type") in OUTPUT_TYPES


def _joined(earlier: RepairedSegment, later: RepairedSegment) -> RepairedSegment:
    changes = earlier.changes.copy()
    for change in later.changes:
        # One that has no position speaks of the whole history, and does so once.
        if change.position is not None or change not in changes:
            changes.append(change)
    return RepairedSegment(earlier.items + later.items, changes, later.calls, later.loop)
