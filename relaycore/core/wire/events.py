"""Convert between whole responses and their streamed events."""

import dataclasses
import math
from typing import NamedTuple

from relaycore.core.wire.errors import ApiError, error_in
from relaycore.core.wire.item_types import is_from_model
from relaycore.core.wire.items import Json, value_at
from relaycore.core.wire.request import check_item

OPENINGS = ("response.created", "response.in_progress", "response.queued")
ITEM_ADDED, ITEM_DONE = "response.output_item.added", "response.output_item.done"
TEXT_DELTA = "response.output_text.delta"
ENDINGS = {f"response.{status}": status for status in ("completed", "incomplete", "failed")}


class TextField(NamedTuple):
    """A field of an item whose text streams in deltas."""

    event_prefix: str
    """The beginning of its events' types."""
    item_type: str
    name: str
    """The item's field, which holds a list of parts or a call's payload."""
    key: str
    """The key of the text in its done event and in its part."""
    part_type: str = ""

    @property
    def index_name(self) -> str:
        return f"{self.name}_index"

    @property
    def part_prefix(self) -> str:
        return "response.reasoning_summary_part" if self.name == "summary" else "response.content_part"

    @property
    def extras(self) -> Json:
        """The other fields that its delta and done events require."""
        return {"logprobs": []} if self.part_type == "output_text" else {}

    def part(self, text: str) -> Json:
        extras: Json = {"annotations": [], "logprobs": []} if self.part_type == "output_text" else {}
        return {"type": self.part_type, self.key: text, **extras}

    def event(self, step: str, place: Json, text: str) -> Json:
        """Return the `delta` or `done` event of a text. `place` has the item's id and the indexes."""
        key = "delta" if step == "delta" else self.key
        return {"type": f"{self.event_prefix}.{step}", **place, key: text, **self.extras}

    def part_event(self, step: str, place: Json, part: Json) -> Json:
        return {"type": f"{self.part_prefix}.{step}", **place, "part": part}


TEXT = TextField("response.output_text", "message", "content", "text", "output_text")
THOUGHT = TextField("response.reasoning_text", "reasoning", "content", "text", "reasoning_text")
SUMMARY = TextField("response.reasoning_summary_text", "reasoning", "summary", "text", "summary_text")
TEXT_FIELDS = (
    TEXT,
    THOUGHT,
    TextField("response.refusal", "message", "content", "refusal", "refusal"),
    SUMMARY,
    TextField("response.function_call_arguments", "function_call", "arguments", "arguments"),
    TextField("response.custom_tool_call_input", "custom_tool_call", "input", "input"),
)
FIELD_OF_PART = {field.part_type: field for field in TEXT_FIELDS if field.part_type}
FIELD_OF_CALL = {field.item_type: field for field in TEXT_FIELDS if not field.part_type}


@dataclasses.dataclass
class Answer:
    """A response, as far as it has been received."""

    response: Json = dataclasses.field(default_factory=dict)
    items: list[Json] = dataclasses.field(default_factory=list)
    ending: str | None = None
    error: ApiError | None = None
    is_estimated: bool = False
    """Whether the relay estimated the usage, because the upstream reported none."""

    def take(self, event: Json) -> None:
        kind = event.get("type")
        if kind == ITEM_DONE:
            check_item(event["item"], "item")
            self.items.append(event["item"])
        elif kind == "response.created":
            self.response = {**event["response"]}
        elif kind == "error":
            self.error = error_in(event)
        elif kind in ENDINGS:
            self.response = {**self.response, **event["response"]}
            # The ChatGPT backend leaves `output` empty, so the item events count first.
            if not self.items:
                for item in self.response.get("output") or ():
                    self.take({"type": ITEM_DONE, "item": item})
            self.ending = ENDINGS[kind]
            self.error = error_in(self.response.get("error") or "no reason given") if self.ending == "failed" else None

    @property
    def id(self) -> str:
        return str(self.response.get("id") or "")

    @property
    def is_in_background(self) -> bool:
        return not self.ending and bool(self.response.get("background"))

    def whole(self) -> Json:
        return {**self.response, "output": self.items}

    def tokens(self) -> tuple[int, int, int]:
        """Return the counts of input, cached input and output tokens."""
        usage = self.response.get("usage")
        cached = token_count(usage, "input_tokens_details.cached_tokens")
        return token_count(usage, "input_tokens"), cached, token_count(usage, "output_tokens")


def token_count(usage: object, *paths: str) -> int:
    """Return the first non-zero count at one of these dotted paths, or 0."""
    for path in paths:
        value = value_at(usage, *path.split("."))
        if value and (isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))):
            return int(value)
    return 0


def failure_of(response: Json, message: str, code: str = "server_error") -> Json:
    """Return a `response.failed` event. With the default code, Codex shows the message and retries."""
    error = {"code": code, "message": message}
    return {"type": "response.failed", "response": {**response, "status": "failed", "error": error}}


def payload_events(call: Json, index: int) -> list[Json]:
    """Return a call's arguments or input as one delta and its done event."""
    if not (field := FIELD_OF_CALL.get(call["type"])):
        return []
    place, payload = {"item_id": call.get("id"), "output_index": index}, call.get(field.name) or ""
    return [field.event(step, place, payload) for step in ("delta", "done")]


def _part_events(item: Json, index: int, name: str) -> list[Json]:
    """Return the events for the parts in one field, or none unless all of them are text."""
    parts, events = item.get(name), []
    for number, part in enumerate(parts if isinstance(parts, list) else ()):
        field = FIELD_OF_PART.get(part.get("type")) if part else None
        if not field or field.key not in part or (field.item_type, field.name) != (item["type"], name):
            return []
        place = {"item_id": item.get("id"), "output_index": index, field.index_name: number}
        texts = [field.event(step, place, part[field.key]) for step in ("delta", "done")]
        events += [field.part_event("added", place, field.part("")), *texts, field.part_event("done", place, part)]
    return events


def item_events(item: Json, index: int) -> list[Json]:
    opening = {**item, "status": "in_progress"} if is_from_model(item) else {**item}
    events = payload_events(item, index)
    if events:
        opening[FIELD_OF_CALL[item["type"]].name] = ""
    for name in ("summary", "content"):
        if part_events := _part_events(item, index, name):
            opening[name] = []
            events += part_events
    return [
        {"type": ITEM_ADDED, "output_index": index, "item": opening},
        *events,
        {"type": ITEM_DONE, "output_index": index, "item": item},
    ]


def response_events(response: Json) -> list[Json]:
    """Return the shortest stream that carries a whole response, with sequence numbers."""
    events = [{"type": "response.created", "response": {**response, "status": "in_progress", "output": []}}]
    for index, item in enumerate(response["output"]):
        events += item_events(item, index)
    ending = f"response.{response.get('status') or 'completed'}"
    if ending in ENDINGS:
        events.append({"type": ending, "response": response})
    return [{**event, "sequence_number": number} for number, event in enumerate(events)]
