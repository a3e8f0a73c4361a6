"""Keep a thread's opening tools, with which its cached prompt begins."""

from typing import NamedTuple

from relaycore.core.repair.tools import ToolDeclaration, declarations, map_tools
from relaycore.core.wire.items import Json, input_items

type LateToolNames = list[tuple[int, list[str]]]
"""The tools that were added to `tools` in mid-thread, each group with the history's length at the time."""


class PreviousRequest(NamedTuple):
    """What the next turn needs to know of the last recorded one."""

    request: Json
    late: LateToolNames


def _tool_names(tools: list[Json] | None) -> list[str]:
    return [_full_name(declared) for declared in declarations(tools, None)]


def late_names(whole: Json, body: Json, last: PreviousRequest) -> LateToolNames:
    """Return the tools added in mid-thread. A rewritten history has none, since its cache is lost anyway.

    `whole` is the request as the log keeps it, and `body` has what was recalled for it too.
    """
    items, before = input_items(whole), input_items(last.request)
    if not before or len(items) < len(before) or items[len(before) - 1] != before[-1]:
        return []
    if not last.request.get("tools") or body.get("tools") == last.request["tools"]:
        return last.late
    old, new = _tool_names(last.request["tools"]), _tool_names(body.get("tools"))
    if not set(old) <= set(new):
        return []
    added = [name for name in new if name not in old]
    return [*last.late, (len(input_items(body)), added)] if added else last.late


def with_late_tools(body: Json, late: LateToolNames) -> Json:
    """Move late tools out of `tools`, and declare them at the points where they were added."""
    tools, items = body.get("tools") or [], list(input_items(body))
    for position, names in reversed(late):
        if added := _selected(tools, set(names), True):
            items.insert(position, {"type": "additional_tools", "role": "developer", "tools": added})
            tools = _selected(tools, set(names), False)
    return {**body, "tools": tools, "input": items}


def _selected(tools: list[Json], names: set[str], wanted: bool) -> list[Json]:
    """Return the tools that are among `names` if `wanted`, else those that are not."""
    named = {id(one.definition) for one in declarations(tools, None) if _full_name(one) in names}

    def select(tool: Json) -> Json | None:
        stays = tool.get("tools") if tool["type"] == "namespace" else (id(tool) in named) == wanted
        return tool if stays else None

    return map_tools(tools, select)


def _full_name(declared: ToolDeclaration) -> str:
    return f"{declared.tool.namespace} {declared.tool.name}"
