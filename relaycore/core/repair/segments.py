"""Incremental repair: cache the finished part of a history, and repair only what is new.

A segment ends where the model starts an answer after a result or a user message, with no call waiting for its result.
Later items cannot change the repair of anything before that point. A caller that passes the last turn's `RepairCache`
therefore gets the same result for the work of one round.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import orjson

from relaycore.core.repair.images import InlineImage
from relaycore.core.repair.rule import Change
from relaycore.core.wire.incremental import HistoryIndex, is_prefix
from relaycore.core.wire.item_types import OUTPUT_TYPES, type_of
from relaycore.core.wire.items import Json, text_of


class ToolLoopState(NamedTuple):
    """The state of the tool loop since the last user message, which decides whether a round needs reasoning."""

    follows_result: bool = False
    follows_given_result: bool = False
    """Like `follows_result`, but ignoring tool searches that repair inserted."""
    had_reasoning: bool = False


@dataclass(frozen=True)
class RepairedSegment:
    """A run of repaired items, with the state that the next segment starts from."""

    items: list[Json] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    calls: frozenset[object] = frozenset()
    loop: ToolLoopState = field(default_factory=ToolLoopState)
    is_final: bool = True


@dataclass
class _SerialisedItems:
    items: list[Json]
    text: memoryview | None = None

    @cached_property
    def size(self) -> int:
        """The items' size as JSON, counting a comma after each."""
        return len(orjson.dumps(self.items)) - 1


@dataclass(frozen=True)
class RepairCache:
    """What one turn's repair leaves for the next turn of the same thread."""

    history_index: HistoryIndex = field(default_factory=HistoryIndex)
    pictures: dict[str, InlineImage] = field(default_factory=dict)
    """Inspected images, by URL."""
    context: object = None
    """Everything besides the items that the cached result depends on."""
    given: list[Json] = field(default_factory=list)
    repaired: RepairedSegment = field(default_factory=RepairedSegment)
    written: tuple[_SerialisedItems, ...] = ()

    def serialise(self, body: Json) -> bytes:
        """Return the same bytes as `orjson.dumps(body)`, reusing those of the cached items."""
        items, known = body.get("input"), self.repaired.items
        if not self.written or not isinstance(items, list) or not is_prefix(known, items):
            return orjson.dumps(body)
        # JSON has no raw NUL, so this marks the place.
        head, tail = orjson.dumps({**body, "input": [orjson.Fragment(b"\0"), *items[len(known) :]]}).split(b"\0")
        if len(self.written) == 1 and self.written[0].text is None:
            # On a thread's first turn, cache a memoryview: copying megabytes costs as much as serialising them.
            whole = orjson.dumps(body)
            self.written[0].text = memoryview(whole)[len(head) : -len(tail)]
            return whole
        pieces: list[memoryview | bytes] = []
        for part in self.written:
            part.text = part.text or memoryview(orjson.dumps(part.items))[1:-1]
            pieces += part.text, b","
        return b"".join([head, *pieces[:-1], tail])

    def size(self, body: Json) -> int:
        """Return the length of `serialise(body)` without keeping or copying the history's bytes."""
        items, known = body.get("input"), self.repaired.items
        if not isinstance(items, list) or len(items) <= len(known) or not is_prefix(known, items):
            return len(orjson.dumps(body))
        return len(orjson.dumps({**body, "input": items[len(known) :]})) + sum(part.size for part in self.written)


type SegmentRepairer = Callable[[range, RepairedSegment], RepairedSegment]
"""Repairs the items at these positions, given the segment before them."""


def repair_in_segments(
    items: list[Json],
    context: object,
    repair_segment: SegmentRepairer,
    cache: RepairCache,
    opens_round: Callable[[Json], bool],
) -> tuple[RepairedSegment, RepairCache]:
    """Repair a history, reusing cached segments. `opens_round` tells whether a repaired item starts a round."""

    def is_round_boundary(at: int) -> bool:
        if not (0 < at < len(items) and _ends_round(items[at - 1])):
            return False
        while at + 1 < len(items) and items[at].get("type") == "reasoning":
            at += 1
        return opens_round(items[at])

    start = len(cache.given)
    if cache.context != context or not is_round_boundary(start) or not is_prefix(cache.given, items):
        cache, start = RepairCache(cache.history_index, cache.pictures, context), 0
    boundary = next(filter(is_round_boundary, reversed(range(start + 1, len(items)))), None)
    if boundary and (new := repair_segment(range(start, boundary), cache.repaired)).is_final:
        written = (*cache.written, _SerialisedItems(new.items)) if new.items else cache.written
        cache = replace(cache, given=items[:boundary], repaired=_joined(cache.repaired, new), written=written)
        start = boundary
    return _joined(cache.repaired, repair_segment(range(start, len(items)), cache.repaired)), cache


def _ends_round(item: Json) -> bool:
    if item.get("role") == "user" and type_of(item) == "message":
        return bool(text_of(item.get("content")).strip())  # Repair may drop an empty user message.
    return item.get("type") in OUTPUT_TYPES


def _joined(earlier: RepairedSegment, later: RepairedSegment) -> RepairedSegment:
    changes = earlier.changes.copy()
    for change in later.changes:
        # A change without a position is about the whole history, so it is listed once.
        if change.position is not None or change not in changes:
            changes.append(change)
    return RepairedSegment(earlier.items + later.items, changes, later.calls, later.loop)
