"""Between whole responses and their events, in both directions."""

from dataclasses import dataclass, field
from typing import NamedTuple

from relaycore.wire.errors import ApiError, error_in
from relaycore.wire.items import Json, is_from_model
from relaycore.wire.request import check_item

OPENINGS = ("response.created", "response.in_progress", "response.queued")
ITEM_ADDED, ITEM_DONE = "response.output_item.added", "response.output_item.done"
TEXT_DELTA = "response.output_text.delta"
ENDINGS = {f"response.{status}": status for status in ("completed", "incomplete", "failed")}


class Strand(NamedTuple):
    """A kind of text that streams in deltas."""

    stem: str
    """Of its events' types."""
    item_type: str
    field: str
    """Of the item: a list of parts, or a call's payload."""
    key: str
    """Where its done event, and its part, have the text."""
    part_type: str = ""

    @property
    def index_name(self) -> str:
        return f"{self.field}_index"

    @property
    def part_stem(self) -> str:
        return "response.reasoning_summary_part" if self.field == "summary" else "response.content_part"

    @property
    def extras(self) -> Json:
        """What else its deltas and its done event must have."""
        return {"logprobs": []} if self.part_type == "output_text" else {}

    def part(self, text: str) -> Json:
        extras: Json = {"annotations": [], "logprobs": []} if self.part_type == "output_text" else {}
        return {"type": self.part_type, self.key: text, **extras}


TEXT = Strand("response.output_text", "message", "content", "text", "output_text")
THOUGHT = Strand("response.reasoning_text", "reasoning", "content", "text", "reasoning_text")
STRANDS = (
    TEXT,
    THOUGHT,
    Strand("response.refusal", "message", "content", "refusal", "refusal"),
    Strand("response.reasoning_summary_text", "reasoning", "summary", "text", "summary_text"),
    Strand("response.function_call_arguments", "function_call", "arguments", "arguments"),
    Strand("response.custom_tool_call_input", "custom_tool_call", "input", "input"),
)
STRAND_OF_PART = {strand.part_type: strand for strand in STRANDS if strand.part_type}
STRAND_OF_CALL = {strand.item_type: strand for strand in STRANDS if not strand.part_type}


@dataclass
class Answer:
    """What a response amounts to so far."""

    response: Json = field(default_factory=dict)
    items: list[Json] = field(default_factory=list)
    ending: str | None = None
    error: ApiError | None = None
    is_estimated: bool = False
    """The upstream reported no usage, and the counts are the relay's."""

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
        """Input, cached input and output."""
        return (
            self._usage("input_tokens"),
            self._usage("input_tokens_details", "cached_tokens"),
            self._usage("output_tokens"),
        )

    def _usage(self, *path: str) -> int:
        value = self.response.get("usage")
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value if isinstance(value, int) else 0


def failure_of(response: Json, message: str, code: str = "server_error") -> Json:
    """With the usual code, Codex shows the message and tries again."""
    error = {"code": code, "message": message}
    return {"type": "response.failed", "response": {**response, "status": "failed", "error": error}}


def payload_events(call: Json, index: int) -> list[Json]:
    """A call's arguments or input, as one delta and its done event."""
    if not (strand := STRAND_OF_CALL.get(call["type"])):
        return []
    place, payload = {"item_id": call.get("id"), "output_index": index}, call.get(strand.field) or ""
    return [
        {"type": f"{strand.stem}.delta", **place, "delta": payload},
        {"type": f"{strand.stem}.done", **place, strand.key: payload},
    ]


def _part_events(item: Json, index: int, name: str) -> list[Json]:
    """None unless every part in that field is text."""
    parts, events = item.get(name), []
    for number, part in enumerate(parts if isinstance(parts, list) else ()):
        strand = STRAND_OF_PART.get(part.get("type")) if part else None
        if not strand or strand.key not in part or (strand.item_type, strand.field) != (item["type"], name):
            return []
        place, text = {"item_id": item.get("id"), "output_index": index, strand.index_name: number}, part[strand.key]
        events += [
            {"type": f"{strand.part_stem}.added", **place, "part": strand.part("")},
            {"type": f"{strand.stem}.delta", **place, "delta": text, **strand.extras},
            {"type": f"{strand.stem}.done", **place, strand.key: text, **strand.extras},
            {"type": f"{strand.part_stem}.done", **place, "part": part},
        ]
    return events


def item_events(item: Json, index: int) -> list[Json]:
    opening = {**item, "status": "in_progress"} if is_from_model(item) else {**item}
    events = payload_events(item, index)
    if events:
        opening[STRAND_OF_CALL[item["type"]].field] = ""
    for name in ("summary", "content"):
        if of_parts := _part_events(item, index, name):
            opening[name] = []
            events += of_parts
    return [
        {"type": ITEM_ADDED, "output_index": index, "item": opening},
        *events,
        {"type": ITEM_DONE, "output_index": index, "item": item},
    ]


def response_events(response: Json) -> list[Json]:
    """The shortest stream that carries a whole response."""
    events = [{"type": "response.created", "response": {**response, "status": "in_progress", "output": []}}]
    for index, item in enumerate(response["output"]):
        events += item_events(item, index)
    ending = f"response.{response.get('status') or 'completed'}"
    return [*events, {"type": ending, "response": response}] if ending in ENDINGS else events
