"""Fill in the fields that the protocol requires and small servers leave out, so that strict clients can read them."""

from relaycore.core.wire.events import TEXT
from relaycore.core.wire.item_types import type_of
from relaycore.core.wire.items import Json, digest, parts_of, without_nulls

_NULLABLE = ["completed_at", "error", "incomplete_details", "instructions", "max_output_tokens", "max_tool_calls"]
_NULLABLE += ["previous_response_id", "prompt_cache_key", "reasoning", "safety_identifier", "usage"]
_DEFAULTS: Json = {
    "object": "response",
    "output": [],
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
    "background": False,
    "store": False,
    "metadata": {},
    "service_tier": "default",
    "truncation": "disabled",
    "temperature": 1.0,
    "top_p": 1.0,
    "top_logprobs": 0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
_ECHOED = ("parallel_tool_calls", "temperature", "top_p", "metadata", "instructions", "max_output_tokens")
_ITEMS: dict[str, tuple[str, Json]] = {
    "message": ("msg", {"role": "assistant", "content": []}),
    "reasoning": ("rs", {"summary": []}),
    "function_call": ("fc", {"arguments": ""}),
    "custom_tool_call": ("ctc", {"input": ""}),
}
ID_PREFIXES = {kind: prefix for kind, (prefix, _) in _ITEMS.items()}


def _with_defaults(given: Json, defaults: Json) -> Json:
    """Add the missing defaults. Return the same object if none is missing."""
    missing = {
        name: value
        for name, value in defaults.items()
        if name not in given or (given[name] is None and value is not None)
    }
    return given | missing if missing else given


def complete_response(response: Json, request: Json) -> Json:
    """Fill in a response's required fields, except its id, time, status and items."""
    defaults = dict.fromkeys(_NULLABLE) | _DEFAULTS | {"model": request["model"]}
    echoed = {name: request[name] for name in _ECHOED if request.get(name) is not None}
    response = _with_defaults(response, defaults | echoed)
    # A null `verbosity` is no valid value.
    text = without_nulls(response.get("text") or {})
    text_format = (request.get("text") or {}).get("format") or {"type": "text"}
    own: Json = {"text": _with_defaults(text, {"format": text_format})}
    if request.get("previous_response_id"):
        own["previous_response_id"] = request["previous_response_id"]
    if isinstance(usage := response["usage"], dict):
        own["usage"] = complete_usage(usage)
    return response | own


def complete_usage(usage: Json) -> Json:
    inputs, outputs = (usage.get(f"{side}_tokens_details") or {} for side in ("input", "output"))
    return usage | {
        "input_tokens_details": _with_defaults(inputs, {"cached_tokens": 0, "cache_write_tokens": 0}),
        "output_tokens_details": _with_defaults(outputs, {"reasoning_tokens": 0}),
    }


def complete_item(item: Json, status: str, is_strict: bool) -> Json:
    """Fill in an item's required fields. Unless `is_strict`, add only those that Codex needs to keep the item."""
    kind = item["type"]
    if kind not in _ITEMS:
        return item
    item = _with_defaults(item, _ITEMS[kind][1])
    if is_strict and kind != "reasoning":
        item = _with_defaults(item, {"status": status})
    if is_strict and kind == "message":
        item = {**item, "content": [complete_part(part) for part in item["content"]]}
    return item


def complete_part(part: Json) -> Json:
    return _with_defaults(part, TEXT.part("")) if part.get("type") == "output_text" else part


def as_listed_item(item: Json, unique: str) -> Json:
    """Return an input item as the API lists it: with a type, an id and a status, and with content as parts."""
    kind = type_of(item)
    if kind == "message":
        parts = parts_of(item.get("content"), item["role"])
        item = {"type": kind, **item, "content": [complete_part(part) for part in parts]}
    prefix = ID_PREFIXES.get(kind, "item")
    status = {"status": "completed"} if kind == "message" or "call" in kind else {}
    return _with_defaults(item, {"id": f"{prefix}_{digest(unique, 24)}", **status})
