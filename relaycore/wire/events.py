"""Between whole responses and their events, in both directions."""

from dataclasses import dataclass, field

from relaycore.wire.errors import ApiError, error_in
from relaycore.wire.items import Json, is_from_model, text_of
from relaycore.wire.request import check_item

ENDINGS = {f"response.{status}": status for status in ("completed", "incomplete", "failed")}

PAYLOADS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
"""For each call type that streams: its payload's field, and the stem of its events."""


@dataclass
class Answer:
    """What a response amounts to so far."""

    response: Json = field(default_factory=dict)
    items: list[Json] = field(default_factory=list)
    ending: str | None = None
    error: ApiError | None = None

    def take(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "response.output_item.done":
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
                    self.take({"type": "response.output_item.done", "item": item})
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
    if call["type"] not in PAYLOADS:
        return []
    name, stem = PAYLOADS[call["type"]]
    place = {"item_id": call.get("id"), "output_index": index}
    payload = call.get(name) or ""
    return [{"type": f"{stem}.delta", **place, "delta": payload}, {"type": f"{stem}.done", **place, name: payload}]


def _text_events(item: Json, index: int) -> list[Json]:
    """For a message that is one text."""
    content = item.get("content")
    if item["type"] != "message" or not isinstance(content, list) or len(content) != 1 or not text_of(content):
        return []
    part, place = content[0], {"item_id": item.get("id"), "output_index": index, "content_index": 0}
    return [
        {"type": "response.content_part.added", **place, "part": {**part, "text": ""}},
        {"type": "response.output_text.delta", **place, "delta": part["text"], "logprobs": []},
        {"type": "response.output_text.done", **place, "text": part["text"], "logprobs": []},
        {"type": "response.content_part.done", **place, "part": part},
    ]


def item_events(item: Json, index: int) -> list[Json]:
    opening = {**item, "status": "in_progress"} if is_from_model(item) else {**item}
    if item["type"] in PAYLOADS:
        opening[PAYLOADS[item["type"]][0]] = ""
    if text := _text_events(item, index):
        opening["content"] = []
    return [
        {"type": "response.output_item.added", "output_index": index, "item": opening},
        *text,
        *payload_events(item, index),
        {"type": "response.output_item.done", "output_index": index, "item": item},
    ]


def response_events(response: Json) -> list[Json]:
    """The shortest stream that carries a whole response."""
    events = [{"type": "response.created", "response": {**response, "status": "in_progress", "output": []}}]
    for index, item in enumerate(response["output"]):
        events += item_events(item, index)
    ending = f"response.{response.get('status') or 'completed'}"
    return [*events, {"type": ending, "response": response}] if ending in ENDINGS else events
