"""A Messages answer, as Responses events."""

from dataclasses import dataclass, field

from relaycore.dialects import answers
from relaycore.dialects.answers import REASONING, TEXT, count, is_whole
from relaycore.wire.items import Json, json_text
from relaycore.wire.signatures import Signer

_AT_THE_LIMIT = ("max_tokens", "model_context_window_exceeded")
_THINKING = ("thinking", "redacted_thinking")


@dataclass
class _Block:
    opening: Json
    calls_before: int
    pieces: list[str] = field(default_factory=list)
    """Of a call's arguments, or of a signature."""

    @property
    def arguments(self) -> str:
        return "".join(self.pieces) or json_text(self.opening.get("input") or {})


class MessagesDecoder:
    think_tags = ""

    def __init__(self, signer: Signer) -> None:
        self._signer = signer
        self._has_ended = self._is_in_text = False
        self._blocks: dict[object, _Block] = {}
        self._thinking: _Block | None = None
        self._calls: list[_Block] = []
        self._last: _Block | None = None
        self._reason: str | None = None
        self._usage: Json = {}

    def event(self, data: Json) -> list[Json]:
        kind = data.get("type")
        if self._has_ended:
            return []
        if kind == "content_block_delta":
            return self._delta(data.get("index"), data["delta"])
        if kind == "error" or data.get("error"):
            self._has_ended = True
            return [answers.failed(data)]
        if kind == "message_start":
            self._note(data["message"], data["message"].get("usage"))
            events = [answers.created(data["message"])]
            for index, block in enumerate(data["message"].get("content") or ()):
                events += self._start(index, block)
            return events
        if kind == "content_block_start":
            return self._start(data.get("index"), data["content_block"])
        if kind == "message_delta":
            self._note(data.get("delta") or {}, data.get("usage"))
        return self.end(saw_done=True) if kind == "message_stop" else []

    def document(self, data: Json) -> list[Json]:
        if not isinstance(data.get("content"), list):
            return self.event({**data, "type": "error"})
        return self.event({"type": "message_start", "message": data}) + self.end(saw_done=True)

    def end(self, saw_done: bool) -> list[Json]:
        """Calls wait until here, since only the reason for stopping says whether the last one is whole."""
        is_plain_end = saw_done and self._blocks and all(is_whole(call.arguments) for call in self._calls)
        if self._has_ended or not (self._reason or is_plain_end):
            return []
        self._has_ended = True
        counted = _usage(self._usage) if self._usage else None
        if self._reason == "refusal":
            return [*self._close(), answers.filtered(self._reason, counted)]
        if self._reason == "schema_enforcement_failed":
            return [*self._close(), answers.broken_off(self._reason, counted)]
        calls, ending = self._calls, answers.ending("completed", counted)
        if self._reason in _AT_THE_LIMIT:
            calls = [call for call in calls if call is not self._last or is_whole("".join(call.pieces))]
            ending = answers.at_the_limit(counted)
        made = answers.calls_done((call.opening.get("id", ""), call.opening["name"], call.arguments) for call in calls)
        return [*self._close(), *made, ending]

    def _note(self, stop: Json, usage: Json | None) -> None:
        self._reason = stop.get("stop_reason") or self._reason
        # Gateways send nulls and zeros for the counts that they gave at the start.
        has_input = any((usage or {}).get(name) for name in ("input_tokens", "cache_read_input_tokens"))
        self._usage |= {name: value for name, value in (usage or {}).items() if value or (has_input and value == 0)}

    def _start(self, index: object, opening: Json) -> list[Json]:
        """A block of any other type is a tool that the server runs itself."""
        kind = opening.get("type")
        block = self._last = self._blocks[index] = _Block(opening, len(self._calls))
        if kind == "tool_use":
            self._calls.append(block)
            return self._close()
        if kind not in _THINKING:
            return self._text(opening.get("text")) if kind == "text" else []
        events = self._close()
        self._thinking = block
        return [*events, {"type": REASONING, "delta": opening["thinking"]}] if opening.get("thinking") else events

    def _delta(self, index: object, delta: Json) -> list[Json]:
        kind = delta.get("type")
        if kind == "text_delta":
            return self._text(delta["text"])
        if kind == "thinking_delta" and delta["thinking"]:
            opened = [] if self._thinking else self._start(index, {"type": "thinking"})
            return [*opened, {"type": REASONING, "delta": delta["thinking"]}]
        if piece := delta.get("partial_json") or delta.get("signature"):
            self._blocks[index].pieces.append(piece)
        return []

    def _text(self, text: str | None) -> list[Json]:
        if not text:
            return []
        events = [] if self._is_in_text else self._close()
        self._is_in_text = True
        return [*events, {"type": TEXT, "delta": text}]

    def _close(self) -> list[Json]:
        events = [answers.message_done()] if self._is_in_text else []
        if block := self._thinking:
            if block.opening["type"] == "thinking":
                kept: Json = {"signature": "".join(block.pieces) or block.opening.get("signature") or ""}
            else:
                kept = {"data": block.opening["data"]}
            if block.calls_before:
                kept["calls_before"] = block.calls_before
            events.append(answers.reasoning_done(self._signer.seal(kept)))
        self._thinking, self._is_in_text = None, False
        return events


def _usage(given: Json) -> Json:
    cached = count(given, "cache_read_input_tokens")
    prompt = count(given, "input_tokens") + cached + count(given, "cache_creation_input_tokens")
    thinking = count(given, "output_tokens_details.thinking_tokens")
    return answers.usage(prompt, cached, count(given, "output_tokens"), thinking)
