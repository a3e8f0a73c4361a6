"""A history as a list of messages, of which each turn translates and writes only the new end."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import orjson

from relaycore.dialects.dialect import Encoded
from relaycore.wire.items import Json
from relaycore.wire.outline import shared_length

BEFORE_ITEMS = -1
"""The position of `instructions`."""

type Message = tuple[int, Json]
"""The position of a message's first item, and the message."""

type Translate = Callable[[list[Json], int], list[Message]]
"""Gives the messages for the items from a position on, which is where one begins."""


@dataclass(frozen=True)
class Written:
    """What one request's bytes were made from."""

    context: object = None
    """All else that the messages depended on."""
    items: list[Json] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """For each message, the position of its first item."""
    offsets: list[int] = field(default_factory=lambda: [0])
    """Where each message begins, and where the last one ends, counted from the first."""
    text: memoryview | bytes = b""


def written(
    fields: Json, items: list[Json], translate: Translate, context: object, earlier: Encoded | None, unsettled: int = 1
) -> Encoded:
    """The request. The last `unsettled` messages depend on what follows them, and so are never reused."""
    known = earlier.memory if earlier else None
    if not isinstance(known, Written) or known.context != context:
        known = Written()
    kept = max(0, bisect_left(known.starts, shared_length(known.items, items)) - unsettled)
    messages = translate(items, known.starts[kept] if kept else BEFORE_ITEMS)
    pieces = [b"," + orjson.dumps(message) for _, message in messages]
    if pieces and not kept:
        pieces[0] = pieces[0][1:]
    head = orjson.dumps(fields)[:-1] + b',"messages":['
    content = b"".join([head, known.text[: known.offsets[kept]], *pieces, b"]}"])
    starts = known.starts[:kept] + [start for start, _ in messages]
    offsets = known.offsets[:kept] + list(accumulate(map(len, pieces), initial=known.offsets[kept]))
    return Encoded(content, Written(context, items, starts, offsets, memoryview(content)[len(head) : -2]))


def runs(items: list[Json], start: int, joins: Callable[[Json, Json], bool]) -> Iterator[tuple[int, list[Json]]]:
    """Each run of items that make one message, with its position. `joins` is asked about neighbours."""
    for end in range(start + 1, len(items) + 1):
        if end == len(items) or not joins(items[end - 1], items[end]):
            yield start, items[start:end]
            start = end
