"""Gather every declared tool into the flat list of functions that DeepSeek takes."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from relaycore.repair.names import Tool, ToolNames, is_valid_name
from relaycore.repair.rules import Change, Rule
from relaycore.repair.schema import fits_strict_mode, mend_schema
from relaycore.wire.items import Json, without

_NAMED_TOOLS = ("function", "custom", "tool_search")
_CODE_MODE_TOOLS = {("functions", "exec"), ("functions", "wait")}
_RETIRED = {"description": "Used earlier in this thread, and no longer available. Do not call it.", "format": None}
_RAW_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's raw input, with no Markdown fence."}},
    "required": ["input"],
    "additionalProperties": False,
}


class Declaration(NamedTuple):
    tool: Tool
    definition: Json
    group_description: str
    position: int | None
    """The item that declares it; None for the request's own `tools`."""


def declarations(tools: list[Json] | None, position: int | None, group: Json | None = None) -> Iterator[Declaration]:
    namespace, about = (group["name"], group.get("description") or "") if group else ("", "")
    for definition in tools or ():
        kind = definition["type"]
        if kind == "namespace":
            name = f"{namespace}.{definition['name']}" if namespace else definition["name"]
            yield from declarations(definition.get("tools"), position, {**definition, "name": name})
        elif kind in _NAMED_TOOLS:
            name = kind if kind == "tool_search" else definition["name"]
            yield Declaration(
                Tool(namespace, name, kind, _has_sealed_argument(definition)), definition, about, position
            )


def tool_lists(body: Json, items: list[Json]) -> Iterator[tuple[list[Json], int | None]]:
    yield body.get("tools") or [], None
    for position, item in enumerate(items):
        if "tools" in item and item.get("type") in ("additional_tools", "tool_search_output"):
            yield item["tools"] or [], position


def flatten_tools(body: Json, items: list[Json], changes: list[Change]) -> tuple[list[Json], ToolNames]:
    latest: dict[tuple[str, str], Declaration] = {}
    built_in: dict[bytes, Json] = {}
    namespaces: set[str] = set()
    for tools, position in tool_lists(body, items):
        # What DeepSeek never reads, it cannot reject.
        is_read = position is None or items[position]["type"] == "tool_search_output"
        for definition in tools:
            if definition["type"] == "namespace" and is_read:
                nested = any(inner["type"] == "namespace" for inner in definition.get("tools") or ())
                if nested or definition["name"] in namespaces or not is_valid_name(definition["name"]):
                    symptom = 3 if nested else 2 if definition["name"] in namespaces else 0
                    changes.append(Change(Rule.TOOL_NAME, position, definition["name"], symptom))
                namespaces.add(definition["name"])
            elif definition["type"] not in (*_NAMED_TOOLS, "namespace"):
                built_in[orjson.dumps(definition)] = definition
        for declared in declarations(tools, position):
            if is_read:
                changes += _faults(declared, latest.get(declared.tool[:2]))
            latest[declared.tool[:2]] = declared

    if _has_left_code_mode(body):
        for key in _CODE_MODE_TOOLS & latest.keys():
            if latest[key].position is not None:
                latest[key] = latest[key]._replace(definition={**latest[key].definition, **_RETIRED})

    names = ToolNames([declared.tool for declared in latest.values()])
    flat = [_lower(declared, names, changes) for declared in latest.values()]
    return flat + list(built_in.values()), names


def _has_left_code_mode(body: Json) -> bool:
    """Codex then sends `tools`, leaves the old `additional_tools` in the history, and refuses to run `exec`."""
    names = {tool.get("name") for tool in body.get("tools") or ()}
    return "exec_command" in names and "exec" not in names


def _faults(declared: Declaration, earlier: Declaration | None) -> Iterator[Change]:
    tool, definition, _, position = declared
    if (earlier and earlier.position == position) or not is_valid_name(tool.name):
        yield Change(Rule.TOOL_NAME, position, tool.name, symptom=int(is_valid_name(tool.name)))
    if tool.kind == "custom" and not tool.is_native_patch:
        yield Change(Rule.CUSTOM_TOOL, position, tool.name, symptom=int(bool(tool.namespace)))
    elif tool.kind == "function" and (schema := definition.get("parameters")) is not None and _mend(schema) != schema:
        yield Change(Rule.TOOL_SCHEMA, position, tool.name)


def _lower(declared: Declaration, names: ToolNames, changes: list[Change]) -> Json:
    tool, definition, group_description, position = declared
    if tool.is_native_patch:
        return definition
    name = names.flat(tool.namespace, tool.name)
    lowered = {**without(definition, "defer_loading", "format", "execution"), "type": "function", "name": name}
    paragraphs = [group_description, definition.get("description")]
    if tool.kind == "custom":
        lowered["parameters"] = _RAW_INPUT
        if (grammar := definition.get("format") or {}).get("definition"):
            paragraphs.append(f"`input` must follow this {grammar.get('syntax')} grammar:\n{grammar['definition']}")
    elif (schema := definition.get("parameters")) is not None:
        lowered["parameters"] = _mend(schema)
    if any(paragraphs):
        lowered["description"] = "\n\n".join(filter(None, paragraphs))
    if lowered.get("strict") and not fits_strict_mode(lowered.get("parameters")):
        lowered["strict"] = False
        changes.append(Change(Rule.STRICT_SCHEMA, position, tool.name))
    if tool.kind == "tool_search":
        changes.append(Change(Rule.TOOL_SEARCH, position))
    elif tool.namespace:
        changes.append(Change(Rule.FLAT_NAME, position, name))
    return lowered


def _has_sealed_argument(definition: Json) -> bool:
    schema = definition.get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return isinstance(properties, dict) and any(
        isinstance(argument, dict) and argument.get("encrypted") for argument in properties.values()
    )


def _mend(schema: Json) -> Any:
    return _mend_serialised(orjson.dumps(schema))


@functools.lru_cache(maxsize=1024)
def _mend_serialised(schema: bytes) -> Json:
    """The same schemas come with every turn."""
    return mend_schema(orjson.loads(schema))
