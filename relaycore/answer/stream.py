"""Upstream bytes in, client bytes out. A stream that goes wrong ends in `response.failed`, never in silence."""

import re
from collections.abc import Sequence

import orjson

from relaycore.answer.transform import KEEP_ALIVE, Transform
from relaycore.wire.errors import ApiError, RelayError, error_in
from relaycore.wire.events import ENDINGS, Answer, failure_of, item_events, response_events
from relaycore.wire.items import Json, json_or_none
from relaycore.wire.sse import BrokenStream, EventReader, Splitter, write_event

_TEXT_DELTA = re.compile(rb"event: (response\.(?:output|reasoning)_text\.delta)\ndata: (\{.*\})\n\n")
_OPENINGS = ("response.created", "response.in_progress", "response.queued")
_NO_OUTPUT = {*_OPENINGS, "response.metadata", "codex.rate_limits", "response.failed", "error"}

MALFORMED = (RelayError, LookupError, TypeError, AttributeError, ValueError)
"""What reading an answer of the wrong shape raises."""


class AnswerStream:
    def __init__(
        self, transforms: Sequence[Transform] = (), keeps_alive: bool = False, needs_created_first: bool = False
    ) -> None:
        """`keeps_alive` turns comments into events. The `openai` SDK needs `response.created` first of all."""
        self.answer = Answer()
        self.has_output = False
        """The upstream has begun to answer, which it may bill."""
        self.is_waiting = False
        """It has sent a keep-alive, so the answer may be minutes away."""
        self.is_broken = False
        self.is_changed = False
        self.notice: Json | None = None
        """An item for the user's eyes, which is no part of the answer."""
        self._transforms, self._keeps_alive, self._needs_created_first = transforms, keeps_alive, needs_created_first
        self._splitter, self._reader = Splitter(), EventReader()
        self._sequence = -1
        self.continued_id: object = None
        """An earlier attempt's, by which the client knows this answer and the upstream does not."""
        self._is_document: bool | None = None

    def continue_after(self, earlier: "AnswerStream") -> None:
        """The client has had the opening of an earlier attempt, and must see one response."""
        self._sequence, self.continued_id = earlier._sequence, earlier.answer.response.get("id")
        if self.continued_id:
            self.answer.response = {**earlier.answer.response, "status": "in_progress", "error": None, "usage": None}

    def feed(self, chunk: bytes) -> bytes:
        if self.is_broken:
            return b""
        sent: list[bytes] = []
        try:
            if delta := self._as_plain_delta(chunk):
                return delta
            if self._is_document is None and chunk.strip():
                self._is_document = chunk.lstrip()[:1] in b"{["
            for frame in self._splitter.feed(chunk, split=not self._is_document):
                sent.append(self._restore_frame(frame))
        except BrokenStream as error:
            sent.append(self.fail(str(error)))
        except MALFORMED as error:
            sent.append(self.fail(f"an event has an unexpected shape ({type(error).__name__}: {error})"))
        return b"".join(sent)

    def feed_document(self, document: object) -> bytes:
        """A whole response, or an error, that came in place of a stream."""
        if not isinstance(document, dict) or not isinstance(document.get("output"), list):
            self.answer.error = error_in(document)
            return self.fail_as_reported(self.answer.error)
        try:
            return b"".join(self._restore(event) for event in response_events(document))
        except MALFORMED as error:
            return self.fail(f"it has an unexpected shape ({type(error).__name__}: {error})")

    def close(self) -> bytes:
        """Call when the upstream's body ends."""
        rest, last = bytes(self._splitter.pending).strip(), b""
        if rest[:1] in (b"{", b"[") and not self.answer.ending and (document := json_or_none(rest)):
            last = self.feed_document(document)
        elif rest.endswith(b"}"):
            last = self.feed(b"\n\n")
        if self.answer.ending:
            return last
        reported = self.answer.error
        return last + (self.fail_as_reported(reported) if reported else self.fail("it ended before the response did"))

    def fail(self, reason: str) -> bytes:
        """An error that Codex shows and retries."""
        self.is_broken = True
        if self.answer.ending:
            return b""
        return self._emit(failure_of(self.answer.whole(), f"relaycore: the upstream's stream broke: {reason}"))

    def keep_alive(self) -> bytes:
        """Comments do not reset Codex's idle timer; any event does."""
        if not self.answer.response:
            return b": keep-alive\n\n" if self._needs_created_first else write_event({"type": "response.in_progress"})
        response: Json = {**self.answer.response, "tools": [], "instructions": None}
        return self._emit({"type": "response.in_progress", "response": response})

    def fail_as_reported(self, error: ApiError) -> bytes:
        return self._restore(failure_of(self.answer.whole(), error.message, error.code or "invalid_request_error"))

    def _as_plain_delta(self, chunk: bytes) -> bytes | None:
        """Nearly every chunk is one, and this short cut halves what it costs."""
        if self._splitter.pending or not self.has_output or not (found := _TEXT_DELTA.fullmatch(chunk)):
            return None
        event = json_or_none(found[2]) or {}
        number = event.get("sequence_number", self._sequence + 1)
        if event.get("type") != found[1].decode() or type(number) is not int or type(event.get("delta")) is not str:
            return None
        for transform in self._transforms:
            if not transform.lets_pass(event):
                return None
        if number > self._sequence:
            self._sequence = number
            return chunk
        # An event that the relay added has taken this number.
        event["sequence_number"] = self._sequence = self._sequence + 1
        return b"event: %b\ndata: %b\n\n" % (found[1], orjson.dumps(event))

    def _restore_frame(self, frame: bytes) -> bytes:
        if self.answer.ending:
            return frame
        event, is_mended = self._reader.read(frame)
        if event is not None:
            return self._restore(event, b"" if is_mended else frame)
        if not frame.lstrip().startswith(b":"):
            return frame
        self.is_waiting = True
        return self.keep_alive() if self._keeps_alive else frame

    def _restore(self, event: Json, frame: bytes = b"") -> bytes:
        if "type" not in event and "error" in event:
            error, frame = error_in(event), b""
            event = {"type": "error", "code": error.code, "message": error.message, "param": error.param or None}
        if event.get("type") not in _NO_OUTPUT or (event.get("type") in ENDINGS and event["response"].get("output")):
            self.has_output = True
        events = given = [event]
        for transform in self._transforms:
            if events is given:
                events = given if (new := transform.rewrite(event)) is None else new
            else:
                events = [new for old in events for new in _or_itself(transform.rewrite(old), old)]
        self.is_changed = self.is_changed or events is not given
        number = event.get("sequence_number")
        is_in_order = type(number) is not int or number > self._sequence or not self.is_changed
        if events is given and frame and is_in_order and not (self.continued_id or self.notice):
            self._sequence = number if type(number) is int else self._sequence
            self.answer.take(event)
            return frame
        return b"".join([self.keep_alive() if new is KEEP_ALIVE else self._emit_restored(new) for new in events])

    def _emit_restored(self, event: Json) -> bytes:
        if self.continued_id and isinstance(event.get("response"), dict):
            if event.get("type") in _OPENINGS:
                return self.keep_alive()
            event = {**event, "response": {**event["response"], "id": self.continued_id}}
        if self.notice and event.get("type") not in _NO_OUTPUT:
            notice, self.notice = self.notice, None
            return b"".join(map(write_event, item_events(notice, 0))) + self._emit(event)
        return self._emit(event)

    def _emit(self, event: Json) -> bytes:
        self.answer.take(event)
        self._sequence += 1
        return write_event({**event, "sequence_number": self._sequence})


def _or_itself(events: list[Json] | None, event: Json) -> list[Json]:
    return [event] if events is None else events
