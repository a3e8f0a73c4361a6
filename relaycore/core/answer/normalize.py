"""Normalize the many spellings of events and items to those of the Responses protocol, and read that form."""

import re

from relaycore.core.wire.events import (
    ENDINGS,
    FIELD_OF_CALL,
    FIELD_OF_PART,
    ITEM_ADDED,
    ITEM_DONE,
    OPENINGS,
    TEXT_FIELDS,
)
from relaycore.core.wire.items import Json, as_text, text_of, without

PART_EVENTS = {f"{field.part_prefix}.{step}" for field in TEXT_FIELDS for step in ("added", "done")}
FIELD_OF_EVENT = {f"{field.event_prefix}.{step}": field for field in TEXT_FIELDS for step in ("delta", "done")}
FIELDS_WITH_PARTS = {"message": ("content",), "reasoning": ("summary", "content")}
HEARTBEATS = ("ping", "keepalive", "keep_alive", "heartbeat", "response.keep_alive", "response.heartbeat")
_TYPES = {*OPENINGS, *ENDINGS, ITEM_ADDED, ITEM_DONE, *PART_EVENTS, *FIELD_OF_EVENT, "error"}

_DELTA_ALIASES = {
    "response.output_text": ("text", "content_part", "message", "output"),
    "response.reasoning_text": ("reasoning", "reasoning_content", "thinking"),
    "response.reasoning_summary_text": ("reasoning_summary",),
    "response.function_call_arguments": ("function_call", "tool_call", "tool_call_arguments"),
    "response.custom_tool_call_input": ("custom_tool_call",),
}
_TYPE_ALIASES = {
    "response.created": ("start", "started"),
    "response.completed": ("done", "complete", "finished", "end"),
    "response.incomplete": ("cancelled", "canceled"),
    ITEM_ADDED: ("item.added", "output_item.created", "output_item.add", "output_item.start", "output_item.started"),
    ITEM_DONE: ("item.done", "output_item.completed", "output_item.complete", "output_item.finished"),
    **{f"{prefix}.delta": [f"{other}.delta" for other in others] for prefix, others in _DELTA_ALIASES.items()},
    "response.output_text.done": ("text.done",),
    "response.reasoning_text.done": ("reasoning.done", "reasoning_content.done"),
    "response.function_call_arguments.done": ("tool_call_arguments.done",),
}
_ITEM_TYPE_ALIASES = {"tool_call": "function_call", "function": "function_call", "output_message": "message"}
_KEY_ALIASES = {"itemId": "item_id", "outputIndex": "output_index", "contentIndex": "content_index"}
_KEY_ALIASES |= {"summaryIndex": "summary_index", "sequenceNumber": "sequence_number", "output_item": "item"}
_KEY_ALIASES |= {"callId": "call_id", "tool_call_id": "call_id", "encryptedContent": "encrypted_content"}
_NUMBERS = ("output_index", "content_index", "summary_index", "sequence_number")
_PHASES = (None, "commentary", "partial_answer", "final_answer")


def _letters(kind: str) -> str:
    return re.sub("[^a-z]", "", kind.lower()).removeprefix("response")


_TYPE_BY_LETTERS = {_letters(name): kind for kind in _TYPES for name in (kind, *_TYPE_ALIASES.get(kind, ()))}


def _known_type(kind: object) -> str | None:
    if not isinstance(kind, str):
        return None
    return kind if kind in _TYPES else _TYPE_BY_LETTERS.get(_letters(kind))


def normalize_event(name: str, given: Json) -> Json | None:
    """Return the event in standard form: the same object if it is so already, or None if it is not an event.

    `name` comes from the `event:` line.
    """
    event = given
    if isinstance(inner := event.get("data"), dict) and _known_type(outer := event.get("event") or event.get("type")):
        name, event = str(outer), inner
    own = event.get("type")
    kind = _known_type(own) or _known_type(name) or _known_type(event.get("event"))
    if event.get("error") and kind not in ENDINGS and "output" not in event:
        return event if own == "error" else {**event, "type": "error"}
    if not kind:
        return event if isinstance(own, str) and own.isprintable() and own else None
    if kind in (ITEM_ADDED, ITEM_DONE) and not event.keys() & {"item", "output_item"} and not _known_type(own):
        event = {"item": event}
    event = {**_with_standard_keys(event), "type": kind}
    for key in event.keys() & _NUMBERS:
        if type(event[key]) is not int:
            number = re.fullmatch(r"(\d{1,9})(\.0)?", str(event.pop(key)))
            event |= {key: int(number[1])} if number else {}
    if "item_id" in event and not isinstance(event["item_id"], str):
        event["item_id"] = str(event["item_id"] or "")
    if kind in FIELD_OF_EVENT:
        event = _with_text(event)
    elif kind in (ITEM_ADDED, ITEM_DONE):
        if not event.get("item"):
            return None
        event["item"] = _normalize_item(event["item"])
    elif kind in PART_EVENTS:
        event["part"] = _part(event.get("part") or "", "summary_text" if "summary" in kind else "output_text")
    elif kind != "error":
        event = _with_response(event)
    return given if event == given and name in ("", "message", kind) and _has_plain_numbers(given) else event


def _has_plain_numbers(event: Json) -> bool:
    """Whether all indexes are integers. Comparing events would not show it, since 1.0 == 1."""
    return all(type(event[key]) is int for key in event.keys() & _NUMBERS)


def _with_standard_keys(holder: Json) -> Json:
    if holder.keys().isdisjoint(_KEY_ALIASES):
        return holder
    return {_KEY_ALIASES.get(key, key): value for key, value in holder.items()}


def _with_text(event: Json) -> Json:
    field = FIELD_OF_EVENT[event["type"]]
    key = "delta" if event["type"].endswith(".delta") else field.key
    text = next((event[other] for other in (key, field.key, "content") if event.get(other) is not None), "")
    if isinstance(text, dict) and field.part_type:
        text = text.get("text") or text.get("content") or text.get("value") or ""
    return {**event, key: as_text(text)}


def _with_response(event: Json) -> Json:
    response = event.get("response")
    if response is None:
        response = without(event, "type", "event", "response", "sequence_number")
        event = {key: event[key] for key in ("type", "sequence_number") if key in event}
    elif event.keys() & {"usage", "error"}:
        response = {**response, **{key: event[key] for key in ("usage", "error") if event.get(key)}}
    if response.get("output"):
        response = {**response, "output": [_normalize_item(item) for item in response["output"] if item]}
    if not isinstance(response.get("id") or "", str):
        response = {**response, "id": str(response["id"])}
    kind = event["type"]
    if kind == "response.completed" and response.get("status") != "completed":
        if response.get("status") == "failed" or response.get("error"):
            kind = "response.failed"
        elif response.get("status") in ("incomplete", "cancelled", "canceled"):
            kind = "response.incomplete"
    return {**event, "type": kind, "response": response}


def _normalize_item(given: Json) -> Json:
    item = {**_with_standard_keys(given)}
    if isinstance(item.get("function"), dict):
        item = {**without(item, "function"), **item["function"]}
    kind = item.get("type") or _type_by_fields(item)
    kind = item["type"] = _ITEM_TYPE_ALIASES.get(kind, kind)
    for key in ("id", "call_id"):
        if not isinstance(item.get(key) or "", str):
            item[key] = str(item[key])
    if field := FIELD_OF_CALL.get(kind):
        if item.get(field.name) is not None:
            item[field.name] = as_text(item[field.name])
    elif kind == "message":
        item |= _parts(item, "content", "output_text" if item.get("role") in (None, "assistant") else "input_text")
        if item.get("phase") not in _PHASES:
            del item["phase"]  # Codex drops a message whose phase it does not know.
    elif kind == "reasoning":
        item |= _parts(item, "content", "reasoning_text") | _parts(item, "summary", "summary_text")
    return item


def _type_by_fields(item: Json) -> str:
    if "arguments" in item:
        return "function_call"
    if "input" in item:
        return "custom_tool_call"
    return "reasoning" if item.keys() & {"summary", "encrypted_content"} else "message"


def _parts(item: Json, name: str, part_type: str) -> Json:
    if (given := item.get(name)) is None:
        return {}
    parts = given if isinstance(given, list) else [given]
    # Within an item, a part's place says which kind of text it is.
    return {name: [_part(part, part_type, is_certain=True) for part in parts if part]}


def _part(part: Json | str, default_type: str, is_certain: bool = False) -> Json:
    if isinstance(part, str):
        return {"type": default_type, "text": part}
    kind = part.get("type")
    if kind in (None, "text") or (is_certain and kind in FIELD_OF_PART and kind != "refusal"):
        kind = default_type
    if not (field := FIELD_OF_PART.get(kind)):
        return {**part, "type": kind}
    text = part.get(field.key)
    return {**part, "type": kind, field.key: text["value"] if isinstance(text, dict) else text_of(text)}


def text_in(parts: list[Json] | None) -> str:
    return "".join(part[field.key] for part in parts or () if (field := FIELD_OF_PART.get(part["type"])))


def with_fields(event: Json, fields: Json) -> Json:
    """Return the event with these fields set. It stays the same object if it has them already."""
    return event if all(event.get(name) == value for name, value in fields.items()) else {**event, **fields}


def item_text(item: Json) -> str:
    """Return all the text that the model wrote in an item."""
    if field := FIELD_OF_CALL.get(item["type"]):
        return item.get(field.name) or ""
    return "".join(text_in(item.get(name)) for name in FIELDS_WITH_PARTS.get(item["type"], ()))


def is_blank(item: Json) -> bool:
    """Whether an item holds nothing but white space."""
    is_text = all("text" in part for part in item.get("content") or ())
    return is_text and not item_text(item).strip() and not item.get("encrypted_content")
