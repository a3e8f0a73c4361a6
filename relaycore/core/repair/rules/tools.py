"""Gather every declared tool into the flat list of functions that most upstreams take, and rename past calls."""

import orjson

from relaycore.core.repair.examples import EXEC, SHELL, call, example, namespace
from relaycore.core.repair.rule import NO_SUCH_ITEM, PLAIN_FUNCTIONS, SILENTLY_DROPPED, RepairContext, Rule
from relaycore.core.repair.rules.schemas import ManyTools, StrictMix, UnreadTool
from relaycore.core.repair.tools import (
    DEFAULT_NAMESPACE,
    MAX_LENGTH,
    ClientTool,
    LateTools,
    ToolDeclaration,
    ToolNames,
    declarations,
    function_call,
    is_valid_name,
    map_tools,
    tool_lists,
)
from relaycore.core.wire.item_types import CLIENT_TOOL_TYPES, is_from_model
from relaycore.core.wire.items import Json, json_text, message, without

_CODE_MODE_TOOLS = {("functions", "exec"), ("functions", "wait")}
_RETIRED = {"description": "Used earlier in this thread, and no longer available. Do not call it.", "format": None}
_RAW_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's raw input, with no Markdown fence."}},
    "required": ["input"],
    "additionalProperties": False,
}
_CLOCK = namespace("clock", {**SHELL, "name": "sleep"})
_DECLARED = {"type": "additional_tools", "role": "developer", "tools": [_CLOCK]}
_SEARCH = {"type": "tool_search_call", "call_id": "c1", "execution": "client", "arguments": {"query": "time"}}
_FOUND = {"type": "tool_search_output", "call_id": "c1", "execution": "client", "status": "completed"}


class HiddenTools(Rule, when=lambda profile: profile.lowers_tools):
    fix = "Tools in `additional_tools` move to `tools`; the last definition wins."
    effect, evidence = "dropped", "converter, live"
    symptoms = {
        "skipped": SILENTLY_DROPPED,
        "refused": "<start>additional_tools<rest>",
        "unknown": "Cannot determine type of 'item'",
        "no variant": NO_SUCH_ITEM,
    }
    implies = PLAIN_FUNCTIONS
    example = example(_DECLARED, "U")
    item_types = ("additional_tools",)

    def repair_item(self, item: Json) -> Json | None:
        self.note("additional_tools")
        added = _announce_late_tools(self.run)
        return {**_FOUND, "call_id": "", "tools": added} if added else None


class ToolSearch(Rule, when=lambda profile: profile.lowers_tools):
    fix = "`tool_search` becomes a function, and the tools that it found move to `tools`."
    effect, evidence = "adapted", "docs, converter"
    symptoms = {"refused": "<start>type<a>tool_search<rest>", "no variant": "<start>unknown variant `tool_search<rest>"}
    implies = PLAIN_FUNCTIONS
    example = example("U R", _SEARCH, {**_FOUND, "tools": [_CLOCK]}, model="deepseek-v4-pro")
    item_types = ("tool_search_call", "tool_search_output")

    def repair_item(self, item: Json) -> Json:
        call_id, arguments = item.get("call_id") or "", item.get("arguments")
        found = [self.run.names.flat(*declared.tool.key) for declared in declarations(item.get("tools"), None)]
        if self.run.is_on(KeptTools) and item["type"] == "tool_search_call":
            arguments = arguments if isinstance(arguments, dict) else {"query": arguments or ""}
            new = {"type": item["type"], "call_id": call_id, "execution": "client", "arguments": arguments}
        elif self.run.is_on(KeptTools):
            new = {**_FOUND, "call_id": call_id, "tools": _announce_late_tools(self.run)}
            if known := [name for name in found if all(tool.get("name") != name for tool in new["tools"])]:
                self.run.extra.append(message("developer", f"Also found, and declared above: {', '.join(known)}"))
        elif item["type"] == "tool_search_call":
            new = function_call(item, self.run.names.flat("", "tool_search"), arguments)
        else:
            text = f"These tools can now be called: {', '.join(found)}" if found else "No tools were found."
            new = {"type": "function_call_output", "call_id": call_id, "output": text}
        if new != item:
            self.note()
        return new


class KeptTools(Rule, when=lambda profile: profile.late_tools and profile.order == "rounds" and profile.reads_calls):
    fix = "Tools that are found or added in mid-thread are declared at that point, which keeps the cached prompt."
    effect, evidence = "adapted", "converter"
    example = example("U R A", _DECLARED, "U")


class FlatName(Rule, when=lambda profile: profile.lowers_tools):
    fix = "Namespaced tools, and their calls in the history, get flat names such as `functions_exec`."
    effect, evidence = "adapted", "docs, converter"
    symptoms = {
        "refused": "<start>type<a>namespace<rest>",
        "no endpoint": "<start>namespace<a>tool type<rest>",
        "no variant": "<start>unknown variant `namespace`<rest>",
    }
    implies = PLAIN_FUNCTIONS
    example = example("U R", call(name="sleep", namespace="clock"), "O1", tools=[_CLOCK])
    item_types = ("function_call", "custom_tool_call")

    def repair_item(self, item: Json) -> Json:
        name = self.run.names.flat(item.get("namespace") or "", item["name"])
        if name == item["name"] and "namespace" not in item:
            return item
        if name not in self.run.names.declared:  # A declared tool's change covers its calls.
            self.note(name)
        item = {**item, "name": name}
        item.pop("namespace", None)
        return item


class CustomTool(Rule, when=lambda profile: profile.lowers_tools):
    fix = "A custom tool becomes a function with one string, `input`."
    effect, evidence = "rejected", "docs, converter, live"
    symptoms = {
        "unsupported": "Unsupported custom tool: '<name>'. Only 'apply_patch' is supported.",
        "in a namespace": "Currently custom tools are not allowed inside a namespace.",
        "refused": "<start>type<a>custom<rest>",
        "no variant": "<start>unknown variant `custom<rest>",
        "grammar": "Custom tools <a>not supported<rest>",
    }
    implies = PLAIN_FUNCTIONS
    example = example("U", tools=[EXEC])
    item_types = ("custom_tool_call", "custom_tool_call_output")

    def repair_item(self, item: Json) -> Json:
        if "id" in item and self.profile.takes_ciphertext:
            item = without(item, "id")  # An upstream that reads ids checks their prefix against the item's type.
        if item["type"] == "custom_tool_call_output":
            # In rounds, an output takes the type of its call.
            return {**item, "type": "function_call_output"} if self.profile.order == "free" else item
        tool = self.run.names.declared.get(item["name"])
        if tool and _stays_custom(tool, self.run):
            return item
        if not tool:
            self.note(item["name"], is_precaution=True)
        item = {**item, "type": "function_call"}
        item["arguments"] = json_text({"input": item.pop("input", None) or ""})
        return item


class ToolName(Rule, when=lambda profile: profile.lowers_tools):
    fix = "A tool gets a valid name of its own; of two definitions the last wins."
    effect, evidence = "rejected", "docs, converter, live"
    symptoms = {
        "invalid": "Invalid 'tools<path>name': <detail>",
        "repeated": "Tool names must be unique.",
        "repeated namespace": "Duplicate namespace name <name>",
        "nested": "<shape>unknown variant `namespace`",
        "function": "<start>function name<a>invalid<rest>",
    }
    implies = PLAIN_FUNCTIONS | {"limits": {"name": 64}}
    example = example("U", tools=[{**SHELL, "name": "files.read"}])


class MissingNamespace(Rule, when=lambda profile: not profile.lowers_tools):
    fix = "A call to a namespaced tool gets its namespace."
    effect, evidence = "rejected", "reports"
    symptoms = {"missing": "Missing namespace for <call>"}
    example = example("U", call(name="sleep"), "O1", tools=[_CLOCK], profile="openai")
    item_types = ("function_call", "custom_tool_call")

    def repair_item(self, item: Json) -> Json:
        if item.get("namespace") or item["name"] not in self.run.namespace_of:
            return item
        self.note(item["name"])
        return {**item, "namespace": self.run.namespace_of[item["name"]]}


def gather_tools(body: Json, run: RepairContext) -> None:
    """Repair the declared tools, and store them and their names in `run`."""
    if run.profile.lowers_tools:
        _flatten(body, run)
    else:
        _repair_in_place(body, run)


def _repair_in_place(body: Json, run: RepairContext) -> None:
    namespaces: dict[str, set[str]] = {}
    keeps = UnreadTool(run).keeps
    for tools, position in tool_lists(body, run.history_index):
        for declared in declarations(tools, position):
            namespaces.setdefault(declared.tool.name, set()).add(declared.tool.namespace or DEFAULT_NAMESPACE)
        run.position = position
        repaired = map_tools(tools, lambda tool: run.apply_hooks("repair_tool", tool) if keeps(tool) else None)
        if repaired is tools:
            continue
        if position is None:
            run.tools = repaired
        else:
            run.late_tools[position] = LateTools(repaired, [])
    run.position = None
    run.namespace_of = {
        name: found.pop() for name, found in namespaces.items() if len(found) == 1 and DEFAULT_NAMESPACE not in found
    }


def _flatten(body: Json, run: RepairContext) -> None:
    named, others = _collect(body, run)
    first_answer = next((at for at, item in enumerate(run.items) if is_from_model(item)), len(run.items))
    opening: dict[tuple[str, str], ToolDeclaration] = {}
    late: list[ToolDeclaration] = []
    for declared in named:
        at = declared.position
        is_late = at is not None and (at > first_answer or run.items[at]["type"] == "tool_search_output")
        if is_late and run.is_on(KeptTools):
            late.append(declared)
        else:
            opening[declared.tool.key] = declared
    latest = opening | {declared.tool.key: declared for declared in late}
    kept = ManyTools(run).kept([declared.tool for declared in latest.values()], len(others))
    run.names = ToolNames(kept, run.profile.limits.name or MAX_LENGTH, sanitize=run.is_on(ToolName))

    kept_keys = {tool.key for tool in kept}
    current = {key: _lowered(declared, run) for key, declared in opening.items() if key in kept_keys}
    run.tools = [*current.values(), *others]
    for declared in late:
        key, position = declared.tool.key, declared.position or 0
        if key in kept_keys and (lowered := _lowered(declared, run)) != current.get(key):
            entry = run.late_tools.setdefault(position, LateTools([], []))
            if key not in current and run.items[position]["type"] == "additional_tools" and not entry.added:
                run.try_rule(KeptTools, position)
            (entry.redefined if key in current else entry.added).append(lowered)
            current[key] = lowered
    run.position = None
    StrictMix(run).apply(body)


def _collect(body: Json, run: RepairContext) -> tuple[list[ToolDeclaration], list[Json]]:
    """Return the tools that will get flat names, in order, and the definitions that are sent as they are."""
    named: list[ToolDeclaration] = []
    others: dict[bytes, Json] = {}
    latest: dict[tuple[str, str], ToolDeclaration] = {}
    namespaces: set[str] = set()
    has_left_code_mode = _has_left_code_mode(body)
    for tools, position in tool_lists(body, run.history_index):
        run.position = position
        holder = run.given_type
        if holder and not run.is_on(HiddenTools if holder == "additional_tools" else ToolSearch):
            continue
        is_read = holder != "additional_tools"  # The upstream skips that item, so cannot reject its tools.
        for definition in tools:
            kind = definition["type"]
            is_ignored = not run.is_on(FlatName if kind == "namespace" else ToolSearch)
            if kind in ("namespace", "tool_search") and is_ignored:
                others[orjson.dumps([kind, definition.get("name")])] = definition
                continue
            if kind == "namespace" and is_read:
                _check_namespace(definition, namespaces, run)
            elif kind not in (*CLIENT_TOOL_TYPES, "namespace") and UnreadTool(run).keeps(definition):
                others[orjson.dumps(definition)] = run.apply_hooks("repair_tool", definition)
            for declared in declarations([definition], position):
                key = declared.tool.key
                if is_read:
                    _check_declaration(declared, latest.get(key), run)
                if holder and has_left_code_mode and key in _CODE_MODE_TOOLS:
                    declared = declared._replace(definition={**declared.definition, **_RETIRED})
                latest[key] = declared
                named.append(declared)
    run.position = None
    return named, list(others.values())


def _has_left_code_mode(body: Json) -> bool:
    """Whether the thread has left code mode, so that the `exec` that its history declares can no longer run."""
    names = {tool.get("name") for tool in body.get("tools") or ()}
    return "exec_command" in names and "exec" not in names


def _check_namespace(definition: Json, seen: set[str], run: RepairContext) -> None:
    name = definition["name"]
    if any(inner["type"] == "namespace" for inner in definition.get("tools") or ()):
        run.try_rule(ToolName, run.position, name, "nested")
    elif name in seen or not is_valid_name(name):
        run.try_rule(ToolName, run.position, name, "repeated namespace" if name in seen else "invalid")
    seen.add(name)


def _check_declaration(declared: ToolDeclaration, earlier: ToolDeclaration | None, run: RepairContext) -> None:
    tool, is_valid = declared.tool, is_valid_name(declared.tool.name, run.profile.limits.name or MAX_LENGTH)
    if (earlier and earlier.position == declared.position) or not is_valid:
        run.try_rule(ToolName, run.position, tool.name, "repeated" if is_valid else "invalid")
    if tool.kind == "custom" and not _stays_custom(tool, run):
        CustomTool(run).note(tool.name, "in a namespace" if tool.namespace else "")


def _stays_custom(tool: ClientTool, run: RepairContext) -> bool:
    is_native = tool.is_apply_patch and run.profile.custom_apply_patch and run.profile.order == "rounds"
    return tool.kind == "custom" and (is_native or not run.is_on(CustomTool))


def _lowered(declared: ToolDeclaration, run: RepairContext) -> Json:
    tool, definition, group_description, run.position = declared
    name = run.names.flat(tool.namespace, tool.name)
    if _stays_custom(tool, run):
        return {**definition, "name": name}
    lowered = {**without(definition, "defer_loading", "format", "execution"), "type": "function", "name": name}
    paragraphs = [group_description, definition.get("description")]
    if tool.kind == "custom":
        lowered["parameters"] = _RAW_INPUT
        if (grammar := definition.get("format") or {}).get("definition"):
            paragraphs.append(f"`input` must follow this {grammar.get('syntax')} grammar:\n{grammar['definition']}")
    if any(paragraphs):
        lowered["description"] = "\n\n".join(filter(None, paragraphs))
    if tool.kind == "tool_search":
        ToolSearch(run).note()
    elif tool.namespace:
        FlatName(run).note(name)
    return run.apply_hooks("repair_tool", lowered)


def _announce_late_tools(run: RepairContext) -> list[Json]:
    """Return the tools that the current item adds. A name can be declared only once, so redefinitions go as text."""
    late = run.late_tools.get(-1 if run.position is None else run.position, LateTools([], []))
    if late.redefined:
        definitions = "\n".join(map(json_text, late.redefined))
        run.extra.append(message("developer", f"These definitions replace the earlier ones:\n{definitions}"))
    return late.added
