"""Decode a Messages answer into Responses events."""

from dataclasses import dataclass, field

from relaycore.core.dialects import decoding
from relaycore.core.dialects.calls import CallAssembler, CallPiece, StreamedCall
from relaycore.core.dialects.decoding import REASONING_DELTA, AnswerDecoder, StopKind, StopReason
from relaycore.core.wire.ciphertext import ReasoningEnvelopes
from relaycore.core.wire.events import TEXT_DELTA, token_count
from relaycore.core.wire.items import Json, as_text
from relaycore.core.wire.sse import BrokenStream

_THINKING = ("thinking", "redacted_thinking")


@dataclass
class _Block:
    opening: Json
    calls_before: int
    call: StreamedCall | None = None
    signature: list[str] = field(default_factory=list)


class MessagesDecoder(AnswerDecoder):
    def __init__(self, envelopes: ReasoningEnvelopes) -> None:
        super().__init__(envelopes)
        self._blocks: dict[str, _Block] = {}
        """The content blocks by index."""
        self._thinking: _Block | None = None
        self._calls = CallAssembler()
        self._call_blocks: list[_Block] = []
        self._last: _Block | None = None
        self._reason = StopReason()

    def event(self, data: Json) -> list[Json]:
        kind = data.get("type")
        if kind == "content_block_delta":
            return self._delta(data.get("index"), data["delta"])
        if decoding.is_error(data):
            return [decoding.failed_event(data)]
        if kind == "message_start":
            self._record_stop_and_usage(data["message"], data["message"].get("usage"))
            events = [decoding.created_event(data["message"])]
            for index, block in enumerate(data["message"].get("content") or ()):
                events += self._start(index, block)
            return events
        if kind == "content_block_start":
            return self._start(data.get("index"), data["content_block"])
        if kind == "message_delta":
            self._record_stop_and_usage(data.get("delta") or {}, data.get("usage"))
        return self.end(saw_done=True) if kind == "message_stop" else []

    def document(self, data: Json) -> list[Json]:
        if not isinstance(data.get("content"), list):
            return [decoding.failed_event({**data, "type": "error"})]
        return self.event({"type": "message_start", "message": data}) + self.end(saw_done=True)

    def end(self, saw_done: bool) -> list[Json]:
        """End the answer. Calls wait until here, since only the stop reason shows whether the last is complete."""
        calls, reason = self._finished_calls(), self._reason
        are_whole = not any(call.arguments.is_truncated for call in calls)
        if reason.stop is StopKind.ABSENT and not (saw_done and self._blocks and are_whole):
            return []
        return self._close() + self._last_events(reason, calls, self._last.call if self._last else None)

    def _counts(self) -> Json:
        usage = self._usage
        cached = token_count(usage, "cache_read_input_tokens")
        prompt = token_count(usage, "input_tokens") + cached + token_count(usage, "cache_creation_input_tokens")
        thinking = token_count(usage, "output_tokens_details.thinking_tokens")
        return decoding.make_usage(prompt, cached, token_count(usage, "output_tokens"), thinking)

    def _finished_calls(self) -> list[StreamedCall]:
        """Return the calls. A block with no deltas has its input in its start event, unless the limit cut it."""
        for block in self._call_blocks:
            may_be_cut = block is self._last and self._reason.stop is StopKind.LIMIT
            if block.call and not block.call.arguments.pieces and not may_be_cut:
                block.call.arguments.add(as_text(block.opening.get("input") or None))
        return self._calls.finished()

    def _record_stop_and_usage(self, stop: Json, usage: Json | None) -> None:
        self._reason = max(self._reason, decoding.reason_of(stop.get("stop_reason")))
        self.notes.has_ending = self._reason.stop > StopKind.PENDING
        self.notes.ends_turn = self._reason.given.lower() == "end_turn"
        # Gateways send nulls and zeros for the counts that they gave at the start.
        has_input = any((usage or {}).get(name) for name in ("input_tokens", "cache_read_input_tokens"))
        self._usage |= {name: value for name, value in (usage or {}).items() if value or (has_input and value == 0)}

    def _start(self, index: object, opening: Json) -> list[Json]:
        kind = opening.get("type")
        block = self._last = self._blocks[str(index)] = _Block(opening, len(self._calls))
        if kind == "tool_use":
            block.call = self._calls.begin(CallPiece(str(index), opening.get("id") or "", opening["name"]))
            self._call_blocks.append(block)
            return self._close()
        if kind == "text":
            for citation in opening.get("citations") or ():
                self._cite(citation)
            return self._take_text(opening.get("text"))
        if kind not in _THINKING:  # An image, or the work of a tool that the server runs itself.
            self.notes.leave_out("a block of type", kind)
            return []
        events = self._close()
        self._thinking = block
        return [*events, {"type": REASONING_DELTA, "delta": opening["thinking"]}] if opening.get("thinking") else events

    def _delta(self, index: object, delta: Json) -> list[Json]:
        kind = delta.get("type")
        if kind == "text_delta" or (kind is None and "text" in delta):
            return self._take_text(delta["text"])
        if kind == "thinking_delta" and delta["thinking"]:
            opened = [] if self._thinking else self._start(index, {"type": "thinking"})
            return [*opened, {"type": REASONING_DELTA, "delta": delta["thinking"]}]
        if kind == "citations_delta":
            self._cite(delta.get("citation"))
        elif delta.get("signature"):
            self._block_at(index).signature.append(delta["signature"])
        elif delta.get("partial_json"):
            block = self._block_at(index)
            if block.call:
                block.call = self._calls.extend(block.call, CallPiece(arguments=as_text(delta["partial_json"])))
            elif block.opening.get("type") in ("text", *_THINKING):
                raise BrokenStream("it has the arguments of a call that never began")
        elif kind not in ("thinking_delta", "signature_delta", "input_json_delta"):
            self.notes.leave_out("a delta of type", kind)
        return []

    def _block_at(self, index: object) -> _Block:
        block = self._last if index is None else self._blocks.get(str(index))
        if block is None:
            raise BrokenStream("it continues a block that never began")
        return block

    def _take_text(self, text: str | None) -> list[Json]:
        if not text:
            return []
        events = [] if self._text else self._close()
        self._text.append(text)
        return [*events, {"type": TEXT_DELTA, "delta": text}]

    def _close(self) -> list[Json]:
        events = [self._message_done()] if self._text else []
        if block := self._thinking:
            if block.opening["type"] == "thinking":
                preserved: Json = {"signature": "".join(block.signature) or block.opening.get("signature") or ""}
            else:
                preserved = {"data": block.opening["data"]}
            if block.calls_before:
                preserved["calls_before"] = block.calls_before
            events.append(self._reasoning_done(preserved))
        self._thinking = None
        return events
