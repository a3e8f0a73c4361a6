"""Where a request stops sharing its prompt with the one before it."""

from relaycore.debug.conversation import describe
from relaycore.wire.items import COMPACTION_TYPES, Json, input_items, json_text, text_of, type_of
from relaycore.wire.text import printable


def cache_break(earlier: Json, later: Json) -> str | None:
    """Both are requests as the upstream got them. None if the later one only adds to the earlier.

    The checks follow the prompt's order: effort, instructions, tools, history.
    """
    for name, before, after in (
        ("model", earlier["model"], later["model"]),
        ("effort", (earlier.get("reasoning") or {}).get("effort"), (later.get("reasoning") or {}).get("effort")),
    ):
        if before != after:
            return printable(f"at the start: the {name} changed from {before} to {after}")
    if earlier.get("instructions") != later.get("instructions"):
        return "at the instructions, which changed"
    old_tools, new_tools = _tools(earlier), _tools(later)
    if list(old_tools.items()) != list(new_tools.items()):
        changes = [f"{name} was added" for name in new_tools if name not in old_tools]
        changes += [f"{name} was removed" for name in old_tools if name not in new_tools]
        changes += [f"{name} changed" for name, tool in new_tools.items() if old_tools.get(name, tool) != tool]
        return printable(f"at the tools: {', '.join(changes) or 'their order changed'}", 200)
    old, new = input_items(earlier), input_items(later)
    for index, item in enumerate(old):
        if index >= len(new) or _as_read(item) != _as_read(new[index]):
            compacted = any(type_of(one) in COMPACTION_TYPES for one in new[index:]) or len(new) < len(old)
            why = "the history was compacted or rewound" if compacted else "an earlier item was rewritten"
            now = describe(new[index], 40) if index < len(new) else "nothing"
            return f"at item {index} of {len(old)} as sent: {why} (was {describe(item, 40)}; is {now})"
    return None


def _tools(body: Json) -> dict[str, str]:
    return {tool.get("name") or tool["type"]: json_text(tool) for tool in body.get("tools") or ()}


def _as_read(item: Json) -> object:
    """Ids, statuses and annotations never reach the prompt."""
    content = item.get("content") or item.get("output")
    images = [part.get("image_url") for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    fields = (item.get(name) for name in ("role", "name", "arguments", "input", "tools"))
    return type_of(item), *fields, text_of(content), list(filter(None, images))
