"""Give a call back the name and type under which the client declared its tool."""

from typing import Any

from relaycore.answer.arguments import FENCED
from relaycore.repair.names import Tool, ToolNames
from relaycore.wire.items import Json, exact_json_or_none, json_text, without

# In code mode Codex runs it although no request declares it.
_UNDECLARED_PATCH = Tool("", "apply_patch", "custom")
_INPUT_KEYS = ("input", "code", "patch", "script", "source", "arguments")


def restore_item(item: Json, names: ToolNames) -> Json:
    """An item that needs nothing comes back as the same object."""
    kind = item.get("type")
    if kind == "reasoning" and item.get("summary") is None:
        return {**item, "summary": []}  # Codex drops reasoning without it.
    if kind not in ("function_call", "custom_tool_call"):
        return item
    called = f"{item['namespace']}_{item['name']}" if item.get("namespace") else item["name"]
    tool = names.resolve(called) or (_UNDECLARED_PATCH if called == "apply_patch" else None)
    if tool is None:
        return item
    call = {**without(item, "namespace"), "name": tool.name}
    if tool.namespace:
        call["namespace"] = tool.namespace
    if tool.encrypted_arguments:
        call["encrypted_function_args"] = []  # Or Codex would pass the plain text on as ciphertext.
    if kind == "function_call" and tool.kind == "custom":
        call = _retyped(call, "custom_tool_call", "ctc", input=raw_input(item.get("arguments") or ""))
    elif kind == "function_call" and tool.kind == "tool_search":
        arguments = exact_json_or_none(text := item.get("arguments") or "{}")
        arguments = arguments if isinstance(arguments, dict) else {"query": text}
        call = _retyped(without(call, "name"), "tool_search_call", "tsc", execution="client", arguments=arguments)
    return item if call == item else call


def raw_input(arguments: str) -> str:
    """The text that the model meant for a custom tool. When in doubt, all that it wrote."""
    text = _unwrapped(exact_json_or_none(arguments))
    text = arguments if text is None else text
    fenced = FENCED.fullmatch(text)
    return fenced[1] if fenced else text


def _unwrapped(value: Any) -> str | None:
    for _ in range(4):
        if not isinstance(value, dict):
            break
        keys = [key for key in _INPUT_KEYS if key in value] or list(value)
        if not keys or (len(keys) > 1 and keys[0] != "input"):
            return None
        value = value[keys[0]]
        if keys[0] == "input" and not isinstance(value, str | dict):
            return json_text(value)
        if keys[0] == "arguments" and isinstance(value, str):
            value = exact_json_or_none(value) or value
    return value if isinstance(value, str) else None


def _retyped(call: Json, kind: str, id_prefix: str, **fields: Any) -> Json:
    call = {**without(call, "arguments"), "type": kind, **fields}
    if call.get("id"):
        # OpenAI checks an id's prefix against its type, long after this turn.
        call["id"] = f"{id_prefix}_{call['id'].removeprefix('fc_')}"
    return call
