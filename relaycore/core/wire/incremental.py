"""Compare a request with its thread's previous one, so that indexes and checksums cover only what is new."""

import zlib
from dataclasses import dataclass, field
from itertools import compress, count
from operator import is_not
from typing import Literal, NamedTuple

import orjson

from relaycore.core.wire.item_types import COMPACTION_TYPES, type_of
from relaycore.core.wire.items import Json, effort_of, input_items, json_text, text_of, without

_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_COMMON_TYPES = {"message", "reasoning", "function_call", "custom_tool_call", *_OUTPUTS}
_PARTS_FIELD = dict.fromkeys(("message", "agent_message", None), "content") | dict.fromkeys(_OUTPUTS, "output")

type PartPlace = tuple[int, str, int]
"""An item's position, the field that holds its parts, and an index there."""


@dataclass(frozen=True)
class HistoryIndex:
    """An index of a history's uncommon items, images and ids. Each turn extends the previous turn's index."""

    items: list[Json] = field(default_factory=list)
    uncommon_positions: list[int] = field(default_factory=list)
    """The positions of all but messages, reasoning, and function and custom calls with their outputs."""
    images: list[PartPlace] = field(default_factory=list)
    first_with_id: dict[str, int] = field(default_factory=dict)

    def positions_of(self, *types: str | None) -> list[int]:
        return [position for position in self.uncommon_positions if self.items[position].get("type") in types]

    def references(self) -> list[int]:
        """Return the positions of the item references, which may leave out their type."""
        return self.positions_of("item_reference", None)

    def image_parts(self) -> list[Json]:
        return [self.items[position][name][index] for position, name, index in self.images]


def shared_length(old: list[Json], new: list[Json]) -> int:
    """Return the length of the lists' common prefix. Unlike `==`, this tells 1 from True, as a model would."""
    for index in compress(count(), map(is_not, old, new)):
        if old[index] != new[index] or orjson.dumps(old[index]) != orjson.dumps(new[index]):
            return index
    return min(len(old), len(new))


def is_prefix(old: list[Json], new: list[Json]) -> bool:
    """Whether the new list starts with all of the old one."""
    return old is new or shared_length(old, new) == len(old)


def index_of(items: list[Json], earlier: HistoryIndex | None = None) -> HistoryIndex:
    if earlier and earlier.items is items:
        return earlier
    if not (earlier and is_prefix(earlier.items, items)):
        earlier = HistoryIndex()
    return extend_index(earlier, items)


def extend_index(earlier: HistoryIndex, items: list[Json]) -> HistoryIndex:
    """Extend an index to `items`, which must start with the items that it covers."""
    uncommon_positions, images, first_with_id = (
        earlier.uncommon_positions.copy(),
        earlier.images.copy(),
        earlier.first_with_id.copy(),
    )
    for position in range(len(earlier.items), len(items)):
        item = items[position]
        kind = item.get("type")
        if kind not in _COMMON_TYPES and (kind or "role" not in item):
            uncommon_positions.append(position)
        if item_id := item.get("id"):
            first_with_id.setdefault(item_id, position)
        if (name := _PARTS_FIELD.get(kind)) and type(parts := item.get(name)) is list:
            for index, part in enumerate(parts):
                if type(part) is dict and part.get("type") == "input_image":
                    images.append((position, name, index))
    return HistoryIndex(items, uncommon_positions, images, first_with_id)


class CacheBreak(NamedTuple):
    cause: Literal["model", "effort", "instructions", "tools", "compaction", "rewrite"]
    position: int = 0
    """For a compaction or a rewrite, the position of the first item that differs."""


def first_difference(earlier: Json, later: Json) -> CacheBreak | None:
    """Return why `later` cannot reuse the cached prompt of `earlier`, or None if it only appends to it.

    Both are requests as the upstream got them. The checks follow the order of the prompt.
    """
    if earlier["model"] != later["model"]:
        return CacheBreak("model")
    if effort_of(earlier) != effort_of(later):
        return CacheBreak("effort")
    if earlier.get("instructions") != later.get("instructions"):
        return CacheBreak("instructions")
    if list(tools_of(earlier).items()) != list(tools_of(later).items()):
        return CacheBreak("tools")
    old, new = input_items(earlier), input_items(later)
    for index in range(shared_length(old, new), len(old)):
        if index >= len(new) or _prompt_content(old[index]) != _prompt_content(new[index]):
            is_compacted = any(type_of(one) in COMPACTION_TYPES for one in new[index:]) or len(new) < len(old)
            return CacheBreak("compaction" if is_compacted else "rewrite", index)
    return None


def tools_of(body: Json) -> dict[object, str]:
    return {tool.get("name") or tool.get("type"): json_text(tool) for tool in body.get("tools") or ()}


def _prompt_content(item: Json) -> object:
    """Return the parts of an item that reach the prompt, which ids, statuses and annotations do not."""
    content = item.get("content") or item.get("output")
    images = [part.get("image_url") for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    fields = (item.get(name) for name in ("role", "name", "arguments", "input", "tools"))
    return type_of(item), *fields, text_of(content), list(filter(None, images))


class RequestChecksums:
    """Checksums one thread's requests, to verify their rebuilds from the session log. Only new items are hashed."""

    def __init__(self) -> None:
        self._items: list[Json] = []
        self._running = [0]
        """The CRC-32 of the first n items."""

    def of(self, body: Json, translation: bytes | None) -> int:
        """Return the checksum of the `translation`, if the upstream speaks another protocol, or else of the body.

        The latter covers what the log keeps, and so ignores `client_metadata`, white space and field order.
        """
        if translation is not None:
            return zlib.crc32(translation)
        items = input_items(body)
        known = shared_length(self._items, items)
        del self._running[known + 1 :]
        for item in items[known:]:
            self._running.append(zlib.crc32(orjson.dumps(item), self._running[-1]))
        self._items = items
        fields = sorted(without(body, "input", "client_metadata").items())
        return zlib.crc32(orjson.dumps([isinstance(body.get("input"), str), fields]), self._running[-1])
