"""Fill in the fields that the protocol requires and small servers leave out, so that strict clients can read them."""

from relaycore.answer.transform import Events, Transform
from relaycore.wire.events import ENDINGS
from relaycore.wire.items import Json, digest, parts_of, text_part, type_of, without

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
_ITEMS: dict[object, tuple[str, Json]] = {
    "message": ("msg", {"role": "assistant", "content": []}),
    "reasoning": ("rs", {"summary": []}),
    "function_call": ("fc", {"arguments": ""}),
    "custom_tool_call": ("ctc", {"input": ""}),
}
_EVENTS: dict[str, Json] = {
    "output_text": {"content_index": 0, "logprobs": []},
    "reasoning_text": {"content_index": 0},
    "refusal": {"content_index": 0},
    "content_part": {"content_index": 0},
    "reasoning_summary_text": {"summary_index": 0},
    "reasoning_summary_part": {"summary_index": 0},
    "function_call_arguments": {},
    "custom_tool_call_input": {},
}
_OPENED_BY = {"output_text": "message", "reasoning_text": "reasoning", "reasoning_summary_text": "reasoning"}
"""The item that a delta implies, where the server has announced none."""
_IN_A_TEXT_DELTA = {"item_id", "output_index", "content_index", "sequence_number"}
_EMPTY_TEXT: Json = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}


def _filled(given: Json, defaults: Json) -> Json:
    """The same object if it lacks nothing."""
    missing = {
        name: value
        for name, value in defaults.items()
        if name not in given or (given[name] is None and value is not None)
    }
    return given | missing if missing else given


def complete_response(response: Json, request: Json) -> Json:
    """All but its id, time, status and items."""
    defaults = dict.fromkeys(_NULLABLE) | _DEFAULTS | {"model": request["model"]}
    response = _filled(response, defaults | {name: request[name] for name in _ECHOED if request.get(name) is not None})
    # A null `verbosity` is no valid value.
    text = {name: value for name, value in (response.get("text") or {}).items() if value is not None}
    own: Json = {"text": _filled(text, {"format": (request.get("text") or {}).get("format") or {"type": "text"}})}
    if request.get("previous_response_id"):
        own["previous_response_id"] = request["previous_response_id"]
    if isinstance(usage := response["usage"], dict):
        own["usage"] = complete_usage(usage)
    return response | own


def complete_usage(usage: Json) -> Json:
    inputs, outputs = (usage.get(f"{side}_tokens_details") or {} for side in ("input", "output"))
    return usage | {
        "input_tokens_details": _filled(inputs, {"cached_tokens": 0, "cache_write_tokens": 0}),
        "output_tokens_details": _filled(outputs, {"reasoning_tokens": 0}),
    }


class FillRequired(Transform):
    def __init__(self, request: Json, unique: str, now: int) -> None:
        self._request, self._unique = request, unique
        self._identity: Json = {"id": f"resp_{digest(unique, 32)}", "created_at": now}
        self._has_begun = False
        self._ids: list[str] = []
        """Of the items so far."""
        self._open: list[int] = []
        self._done: list[Json] = []
        self._with_parts: set[object] = set()

    def lets_pass(self, delta: Json) -> bool:
        is_text = delta["type"] == "response.output_text.delta"
        is_placed = delta.keys() >= _IN_A_TEXT_DELTA
        return is_placed and (not is_text or ("logprobs" in delta and delta["output_index"] in self._with_parts))

    def rewrite(self, event: Json) -> Events:
        kind = event.get("type", "")
        family = kind.removeprefix("response.").rpartition(".")[0]
        if isinstance(event.get("response"), dict):
            events = [{**event, "response": self._response(event["response"], ENDINGS.get(kind, "in_progress"))}]
        elif family == "output_item":
            events = self._item_events(event)
        elif family in _EVENTS:
            events = self._payload_events(event, family)
        else:
            return None
        if not self._has_begun and kind != "response.created":
            created = self._response(without(events[0].get("response") or {}, "status", "output", "usage", "error"))
            events.insert(0, {"type": "response.created", "response": created})
        self._has_begun = True
        return None if len(events) == 1 and events[0] is event and "sequence_number" in event else events

    def _response(self, response: Json, status: str = "in_progress") -> Json:
        if self._has_begun:  # The SDK refuses a stream whose id changes, as it would if the relay had made one up.
            response = {**response, "id": self._identity["id"]}
        response = complete_response(_filled(response, self._identity | {"status": status}), self._request)
        self._identity = {name: response[name] for name in self._identity}
        output = [self._item(item, at, "completed") for at, item in enumerate(response["output"])]
        return response | {"output": output or (self._done if status != "in_progress" else [])}

    def _item(self, item: Json, index: int, status: str) -> Json:
        if item.get("type") not in _ITEMS:
            return item
        (prefix, defaults), unique = _ITEMS[item["type"]], digest(f"{self._unique} {index}", 24)
        known_id = self._ids[index] if index < len(self._ids) and self._ids[index] else f"{prefix}_{unique}"
        item = _filled(item, {"id": known_id, **defaults})
        if item["type"] != "reasoning":
            item = _filled(item, {"status": status} | ({} if prefix == "msg" else {"call_id": f"call_{unique}"}))
        if prefix == "msg" and isinstance(content := item["content"], list):
            parts = [complete_part(part) for part in content]
            item = item if parts == content else {**item, "content": parts}
        return item

    def _item_events(self, event: Json) -> list[Json]:
        item, is_added = event["item"], event["type"].endswith("added")
        index = event.get("output_index")
        if type(index) is not int:
            index = len(self._ids) if is_added else self._index_of(item.get("id"), len(self._ids))
        events = []
        if index >= len(self._ids) or is_added:
            opening = self._item(item, index, "in_progress")
            self._ids += [opening.get("id") or ""] * (index >= len(self._ids))
            self._open.append(index)
            events += (
                [] if is_added else [{"type": "response.output_item.added", "output_index": index, "item": opening}]
            )
        if not is_added and index in self._open:
            self._open.remove(index)
        whole = self._item(item, index, "in_progress" if is_added else "completed")
        self._done += [] if is_added else [whole]
        return [*events, _filled(event if whole is item else {**event, "item": whole}, {"output_index": index})]

    def _payload_events(self, event: Json, family: str) -> list[Json]:
        index = event.get("output_index")
        if type(index) is not int:
            index = self._index_of(event.get("item_id"), max(0, len(self._ids) - 1))
        if index == len(self._ids) and (kind := _OPENED_BY.get(family)):
            added = {"type": "response.output_item.added", "item": {"type": kind, "id": event.get("item_id")}}
            return self._item_events(added) + self._payload_events(event, family)
        place = {"output_index": index, "item_id": self._ids[index] if 0 <= index < len(self._ids) else ""}
        event = _filled(event, place | _EVENTS[family])
        if family == "content_part" and (part := complete_part(event["part"])) is not event["part"]:
            event = {**event, "part": part}
        if family not in ("content_part", "output_text") or index in self._with_parts:
            return [event]
        self._with_parts.add(index)
        # The SDK looks up the part that a delta belongs to.
        opening = {"type": "response.content_part.added", **place, "content_index": 0, "part": _EMPTY_TEXT}
        return [event] if family == "content_part" else [opening, event]

    def _index_of(self, item_id: object, otherwise: int) -> int:
        if item_id and item_id in self._ids:
            return self._ids.index(item_id)
        return self._open[-1] if self._open else otherwise


ID_PREFIXES = {str(kind): prefix for kind, (prefix, _) in _ITEMS.items()}


def complete_item(item: Json, status: str, is_thorough: bool) -> Json:
    """Unless it `is_thorough`, only with the fields without which Codex drops an item."""
    kind = item["type"]
    if kind not in _ITEMS:
        return item
    item = _filled(item, _ITEMS[kind][1])
    if is_thorough and kind != "reasoning":
        item = _filled(item, {"status": status})
    if is_thorough and kind == "message":
        item = {**item, "content": [complete_part(part) for part in item["content"]]}
    return item


def complete_part(part: Json) -> Json:
    return _filled(part, _EMPTY_TEXT) if part.get("type") == "output_text" else part


def listed(item: Json, unique: str) -> Json:
    """An input item as the API gives one back: with a type, an id and a status, and a message's content as parts."""
    kind = type_of(item)
    if kind == "message":
        given = item.get("content")
        parts = [text_part(given, item["role"])] if isinstance(given, str) else parts_of(given)
        item = {"type": kind, **item, "content": [complete_part(part) for part in parts]}
    prefix = _ITEMS[kind][0] if kind in _ITEMS else "item"
    has_status = kind == "message" or "call" in kind
    return _filled(item, {"id": f"{prefix}_{digest(unique, 24)}"} | ({"status": "completed"} if has_status else {}))
