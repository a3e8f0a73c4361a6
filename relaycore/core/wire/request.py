"""Parse a request, and check the type of every field that the relay reads.

Later stages rely on these checks. Unknown fields and item types pass.

Codex resends its whole history every turn, so `parse_tail` parses only the new end. Earlier items come back as the
same objects, which also makes later comparisons free. Nothing may therefore change a parsed item in place.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.item_types import type_of
from relaycore.core.wire.items import Json, has_long_integer, loads_exactly, without_lone_surrogates
from relaycore.core.wire.limits import MAX_DEPTH

type _Fields = dict[str, tuple[type, ...]]

_NULL = type(None)
_TEXT, _LIST, _OBJECT = (str, _NULL), (list, _NULL), (dict, _NULL)
_CONTENT = (str, list, _NULL)
_JSON_NAMES = {str: "a string", list: "an array", dict: "an object", bool: "a boolean", _NULL: "null"}
_ORJSON_MAX_DEPTH = 254
_EXPONENT = orjson.dumps(1e19)[1:-2]

_REQUEST: _Fields = {
    "model": (str,),
    "input": _CONTENT,
    "instructions": _TEXT,
    "previous_response_id": _TEXT,
    "prompt_cache_key": _TEXT,
    "tools": _LIST,
    "tool_choice": (str, dict, _NULL),
    "stream": (bool, _NULL),
    "store": (bool, _NULL),
    "max_output_tokens": (int, _NULL),
    "reasoning": _OBJECT,
    "text": _OBJECT,
    "client_metadata": _OBJECT,
}
_ITEM: _Fields = {"type": _TEXT, "id": _TEXT, "call_id": _TEXT, "role": _TEXT, "encrypted_content": _TEXT}
_CALL: _Fields = {"name": (str,), "namespace": _TEXT}
_ITEMS: dict[str, _Fields] = {
    "message": {"role": (str,), "content": _CONTENT},
    "agent_message": {"content": _CONTENT},
    "reasoning": {"content": _LIST, "summary": _LIST},
    "function_call": {**_CALL, "arguments": _TEXT},
    "custom_tool_call": {**_CALL, "input": _TEXT},
    "function_call_output": {"output": _CONTENT},
    "custom_tool_call_output": {"output": _CONTENT},
    "additional_tools": {"tools": _LIST},
    "tool_search_output": {"tools": _LIST},
    "web_search_call": {"action": _OBJECT},
    "configuration_update": {"reasoning": _OBJECT},
}
_PLAIN_ITEMS = {
    kind: (
        {name for name, allowed in fields.items() if _NULL not in allowed},
        {name for name, allowed in fields.items() if list in allowed},
        {name for name, allowed in fields.items() if str not in allowed},
    )
    for kind, fields in _ITEMS.items()
    if "tools" not in fields
}
_PART: _Fields = dict.fromkeys(
    ("type", "text", "refusal", "encrypted_content", "detail", "filename", "file_data", "file_id"), _TEXT
) | {"image_url": (str, dict, _NULL)}
_TOOL: _Fields = {"type": (str,), "name": _TEXT, "description": _TEXT}
_TOOLS: dict[str, _Fields] = {
    "function": {"name": (str,), "parameters": _OBJECT, "strict": (bool, _NULL)},
    "custom": {"name": (str,), "format": _OBJECT},
    "namespace": {"name": (str,), "tools": _LIST},
    "tool_search": {"parameters": _OBJECT},
}
_CHOICE: _Fields = {"type": (str,), "name": _TEXT, "namespace": _TEXT}


class SurrogateFreeBody(dict[str, Any]):
    """A request whose original bytes held a lone surrogate, and so must not be forwarded."""


def parse_request(raw: bytes) -> Json:
    try:
        body: Json = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        with suppress(ValueError):
            if "surrogate" in error.msg:
                return SurrogateFreeBody(check_request(loads_exactly(without_lone_surrogates(raw))))
        raise RelayError(f"The body is not valid JSON: {error}.", "invalid_json") from None
    # orjson makes a float of a long integer. Few bodies have so large a float, and the rest are spared the search.
    if _EXPONENT in _check_and_serialize(body) and has_long_integer(raw):
        return check_request(loads_exactly(raw))
    return body


def leaves_model_to_prompt(body: Any) -> bool:
    """Whether the request names no model, and relies on a prompt stored at OpenAI to do so."""
    return isinstance(body, dict) and body.get("model") is None and isinstance(body.get("prompt"), dict)


def check_request(body: Any) -> Json:
    _check_and_serialize(body)
    checked: Json = body
    return checked


def _check_and_serialize(body: Any) -> bytes:
    """Validate the body, and return as JSON the parts of it that could hold numbers or deep nesting."""
    _check(body, _REQUEST, "")
    items = body["input"] if isinstance(body.get("input"), list) else []
    others = {index: item for index, item in enumerate(items) if not _is_plainly_valid(item)}
    serialized = _serialize_within_depth({**body, "input": list(others.values())})
    _check_tools(body.get("tools"), "tools")
    if isinstance(choice := body.get("tool_choice"), dict):
        _check(choice, _CHOICE, "tool_choice")
    for index, item in others.items():
        check_item(item, f"input[{index}]")
    return serialized


def _is_plainly_valid(item: Any) -> bool:
    """Whether the item holds only strings and lists of string-only parts. This fast path covers most items."""
    if type(item) is not dict or type(kind := item.get("type")) is not str or kind not in _PLAIN_ITEMS:
        return False
    needed, lists, not_text = _PLAIN_ITEMS[kind]
    for name, value in item.items():
        if type(value) is str:
            if name in not_text:
                return False
        elif type(value) is list and name in lists:
            for part in value:
                if type(part) is not dict:
                    return False
                for inner in part.values():
                    if type(inner) is not str:
                        return False
        elif value is not None or name in needed:
            return False
    return item.keys() >= needed


def check_item(item: Any, path: str) -> None:
    _check(item, _ITEM, path)
    fields = _ITEMS.get(type_of(item), {})
    _check(item, fields, path)
    for name in fields:
        if type(value := item.get(name)) is not list:
            continue
        if name == "tools":
            _check_tools(value, f"{path}.tools")
            continue
        for index, part in enumerate(value):
            if part is not None:
                _check(part, _PART, f"{path}.{name}[{index}]")


def _check_tools(tools: list[Any] | None, path: str) -> None:
    for index, tool in enumerate(tools or ()):
        _check(tool, _TOOL, f"{path}[{index}]")
        _check(tool, _TOOLS.get(tool["type"], {}), f"{path}[{index}]")
        if tool["type"] == "namespace":
            _check_tools(tool.get("tools"), f"{path}[{index}].tools")


def _check(value: Any, fields: _Fields, path: str) -> None:
    if type(value) is not dict:
        raise _wrong_type(path or "the body", (dict,), value)
    for name, allowed in fields.items():
        if type(value.get(name)) not in allowed:
            raise _wrong_type(f"{path}.{name}" if path else name, allowed, value.get(name))


def _wrong_type(path: str, allowed: tuple[type, ...], value: Any) -> RelayError:
    wanted = " or ".join(_JSON_NAMES.get(kind, "an integer") for kind in allowed if kind is not _NULL)
    found = "null or missing" if value is None else _JSON_NAMES.get(type(value), "a number")
    return RelayError(f"Invalid type for '{path}': expected {wanted}, but it is {found}.", "invalid_type", param=path)


def _serialize_within_depth(value: Any) -> bytes:
    # Padding turns orjson's own depth limit into ours, far faster than a walk in Python.
    padding = _ORJSON_MAX_DEPTH - MAX_DEPTH
    for _ in range(padding):
        value = [value]
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        raise RelayError(f"The body is nested deeper than the limit of {MAX_DEPTH} levels.", "too_deep") from None


class ParsedPrefix(NamedTuple):
    """The beginning of a parsed request, which the thread's next request is expected to repeat."""

    prefix: memoryview
    """The raw body, up to the end of its last input item."""
    fields: Json
    """The fields in that prefix, `input` last."""


def parse_tail(raw: bytes, seen: ParsedPrefix | None) -> Json | None:
    """Return what `parse_request(raw)` would, or None if this request does not continue the earlier one."""
    if not seen or not raw.startswith(seen.prefix):
        return None
    stand_in = {"id": "the items that were parsed before"}
    opening = orjson.dumps({**seen.fields, "input": [stand_in]}).removesuffix(b"]}")
    try:
        body = parse_request(opening + raw[len(seen.prefix) :])
    except RelayError:
        return None  # A whole parse reports the error with the right index.
    if not isinstance(body["input"], list) or body["input"][:1] != [stand_in]:
        return None
    body["input"] = seen.fields["input"] + body["input"][1:]
    return body


def prefix_of(body: Json, raw: bytes) -> ParsedPrefix | None:
    """Return the body up to the end of `input`, found by serializing what follows. It needs compact JSON."""
    items = body.get("input")
    if not items or not isinstance(items, list) or isinstance(body, SurrogateFreeBody):
        return None
    names = list(body)
    cut = names.index("input") + 1
    later = orjson.dumps({name: body[name] for name in names[cut:]})[1:]
    ending = b"]" + (later if later == b"}" else b"," + later)
    if not raw.endswith(orjson.dumps(items[-1]) + ending):
        return None
    return ParsedPrefix(memoryview(raw)[: -len(ending)], {name: body[name] for name in names[:cut]})
