"""A request's top-level settings, brought within what DeepSeek accepts."""

from relaycore.repair.names import ToolNames
from relaycore.repair.rules import Change, Rule
from relaycore.repair.schema import fits_strict_mode
from relaycore.wire.items import Json, message, without

_MAX_OUTPUT_TOKENS = 393_216
_CHOICES = {
    ("reasoning", "effort"): (None, "none", "minimal", "low", "medium", "high", "xhigh", "ultra", "max"),
    ("reasoning", "summary"): (None, "auto", "concise", "detailed"),
    ("text", "verbosity"): (None, "low", "medium", "high"),
}


def mend_settings(body: Json, items: list[Json], changes: list[Change]) -> Json:
    body = dict(body)
    for item in items:
        if "reasoning" in item and item.get("type") == "configuration_update":
            body["reasoning"] = {**(body.get("reasoning") or {}), **(item["reasoning"] or {})}
    for (group, name), allowed in _CHOICES.items():
        if (body.get(group) or {}).get(name) not in allowed:
            changes.append(Change(Rule.BAD_SETTING, None, f"{group}.{name}"))
            body[group] = without(body[group], name)
    if (body.get("text") or {}).get("format", {}) is None:
        changes.append(Change(Rule.BAD_SETTING, None, "text.format"))
        body["text"] = without(body["text"], "format")
    wanted = (body.get("text") or {}).get("format")
    if isinstance(wanted, dict) and wanted.get("strict") and not fits_strict_mode(wanted.get("schema")):
        changes.append(Change(Rule.STRICT_SCHEMA, None, "text.format"))
        body["text"] = {**body["text"], "format": {**wanted, "strict": False}}
    if (body.get("max_output_tokens") or 0) > _MAX_OUTPUT_TOKENS:
        changes.append(Change(Rule.BAD_SETTING, None, "max_output_tokens", symptom=1))
        body["max_output_tokens"] = _MAX_OUTPUT_TOKENS
    return body


def is_thinking(body: Json) -> bool:
    return (body.get("reasoning") or {}).get("effort") != "none"


def mend_tool_choice(body: Json, names: ToolNames, changes: list[Change]) -> tuple[Json, list[Json]]:
    """The body, and the items to append. Thinking stays on, so a forced choice becomes a request in words."""
    choice = body.get("tool_choice")
    if choice == "required" and is_thinking(body):
        demand = "Answer by calling a tool."
    elif not isinstance(choice, dict):
        return body, []
    elif choice["type"] == "allowed_tools":
        tools = choice.get("tools")
        allowed = (
            ", ".join(_flat(tool, names) for tool in tools if isinstance(tool, dict)) if type(tools) is list else ""
        )
        demand = (
            f"Answer by calling one of: {allowed}." if choice.get("mode") == "required" else f"Call only: {allowed}."
        )
    elif choice["type"] not in ("function", "custom"):
        return body, []
    elif is_thinking(body):
        demand = f"Answer by calling {_flat(choice, names)}."
    else:
        tool = names.declared.get(name := _flat(choice, names))
        return {
            **body,
            "tool_choice": {"type": "custom" if tool and tool.is_native_patch else "function", "name": name},
        }, []
    is_list = isinstance(choice, dict) and choice["type"] == "allowed_tools"
    changes.append(Change(Rule.FORCED_TOOL, None, "tool_choice", symptom=int(is_list)))
    return {**body, "tool_choice": "auto"}, [message("developer", demand)]


def _flat(tool: Json, names: ToolNames) -> str:
    return names.flat(str(tool.get("namespace") or ""), str(tool.get("name") or tool.get("type")))
