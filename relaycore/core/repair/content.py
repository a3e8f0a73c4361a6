"""Walk, measure and shorten the content of items."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import orjson

from relaycore.core.repair.images import url_of
from relaycore.core.wire.item_types import OUTPUT_TYPES
from relaycore.core.wire.items import Json, exact_json_or_none, json_text

CACHE_MARK = "cache_control"
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
TYPES_WITH_PARTS = ("message", "function_call_output", "custom_tool_call_output")
_PART_LISTS = ("content", "output")
_SHORTEST_INNER_TEXT = 100


def content_field(item: Json) -> tuple[str, str]:
    """Return the field that holds an item's parts, and its role ("tool" for an output)."""
    return ("output", "tool") if item.get("type") in OUTPUT_TYPES else ("content", item["role"])


def parts_in(items: list[Json]) -> Iterator[Json]:
    lists = (item.get(name) for item in items for name in _PART_LISTS)
    return (part for parts in lists if type(parts) is list for part in parts if type(part) is dict)


def map_parts(item: Json, change: Callable[[Json], Json]) -> Json:
    """Apply `change` to each part of an item. Return the same item if nothing changes."""
    for name in _PART_LISTS:
        if type(parts := item.get(name)) is list:
            mapped = [change(part) if type(part) is dict else part for part in parts]
            if mapped != parts:
                item = {**item, name: mapped}
    return item


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of a JSON value, with `change` applied to each string but the keys."""
    if isinstance(value, dict):
        return {key: map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def cache_marks_in(items: list[Json]) -> int:
    return sum(CACHE_MARK in part for part in parts_in(items))


def cache_marks_outside_history(body: Json) -> int:
    return (CACHE_MARK in body) + sum(CACHE_MARK in tool for tool in body.get("tools") or ())


def text_bytes(items: list[Json]) -> int:
    """Return the size of items as JSON, not counting images."""
    return len(orjson.dumps(items)) - sum(len(url_of(part)) for part in parts_in(items))


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a text that is too long, and mark the cut."""
    if len(text) <= limit:
        return text
    notice = f"\n[relaycore: the middle of these {len(text)} characters was left out.]\n"
    notice = notice if limit > len(notice) else "[shortened]"[:limit]
    tail = (limit - len(notice)) // 2
    return text[: limit - len(notice) - tail] + notice + text[len(text) - tail :]


def shortened_arguments(arguments: str, limit: int) -> str:
    """Shorten arguments to a valid JSON object, by cutting its strings or, if that fails, wrapping its cut text."""
    if len(arguments) <= limit:
        return arguments
    parsed = exact_json_or_none(arguments)
    for value in ([parsed] if isinstance(parsed, dict) else []) + [{"arguments": arguments}]:
        room = limit
        while room >= (_SHORTEST_INNER_TEXT if value is parsed else 1):
            if len(text := json_text(map_strings(value, partial(shortened, limit=room)))) <= limit:
                return text
            room = room * 3 // 4
    return "{}"
