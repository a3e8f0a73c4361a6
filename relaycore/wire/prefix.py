"""Where a request stops sharing its prompt with the one before it."""

from typing import Literal, NamedTuple

from relaycore.wire.items import COMPACTION_TYPES, Json, input_items, json_text, text_of, type_of
from relaycore.wire.outline import shared_length


class CacheBreak(NamedTuple):
    cause: Literal["model", "effort", "instructions", "tools", "compaction", "rewrite"]
    position: int = 0
    """For the last two, that of the first item that differs."""


def first_difference(earlier: Json, later: Json) -> CacheBreak | None:
    """Both are requests as the upstream got them. None if the later one only adds to the earlier.

    The checks follow the prompt's order: effort, instructions, tools, history.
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
        if index >= len(new) or _as_read(old[index]) != _as_read(new[index]):
            is_compacted = any(type_of(one) in COMPACTION_TYPES for one in new[index:]) or len(new) < len(old)
            return CacheBreak("compaction" if is_compacted else "rewrite", index)
    return None


def effort_of(body: Json) -> object:
    reasoning = body.get("reasoning")
    return reasoning.get("effort") if isinstance(reasoning, dict) else None


def tools_of(body: Json) -> dict[object, str]:
    return {tool.get("name") or tool.get("type"): json_text(tool) for tool in body.get("tools") or ()}


def _as_read(item: Json) -> object:
    """Ids, statuses and annotations never reach the prompt."""
    content = item.get("content") or item.get("output")
    images = [part.get("image_url") for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    fields = (item.get(name) for name in ("role", "name", "arguments", "input", "tools"))
    return type_of(item), *fields, text_of(content), list(filter(None, images))
