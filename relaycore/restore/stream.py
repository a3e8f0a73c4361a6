"""Upstream bytes in, client bytes out. A stream that goes wrong ends in `response.failed`, never in silence."""

import re

from relaycore.restore.deepseek import KEEP_ALIVE, Rewriter
from relaycore.wire.errors import RelayError
from relaycore.wire.events import Answer
from relaycore.wire.items import Json, json_or_none, without
from relaycore.wire.sse import BrokenStream, Splitter, read_event, write_event

_TEXT_DELTA = re.compile(rb"event: (response\.(?:output|reasoning)_text\.delta)\ndata: (\{.*\})\n\n")

MALFORMED = (RelayError, LookupError, TypeError, AttributeError, ValueError)
"""What reading an answer of the wrong shape raises."""


class AnswerStream:
    def __init__(self, rewriter: Rewriter | None, needs_created_first: bool = False) -> None:
        """The `openai` SDK needs `response.created` first, so until then it gets keep-alive comments as they are."""
        self.answer = Answer()
        self._rewriter, self._needs_created_first = rewriter, needs_created_first
        self._splitter = Splitter()
        self._sequence = -1
        self._broken = False

    def feed(self, chunk: bytes) -> bytes:
        if self._broken:
            return b""
        sent: list[bytes] = []
        try:
            if self._is_plain_delta(chunk):
                return chunk
            for frame in self._splitter.feed(chunk):
                sent.append(self._restore(frame))
        except BrokenStream as error:
            sent.append(self.fail(str(error)))
        except MALFORMED as error:
            sent.append(self.fail(f"an event has an unexpected shape ({type(error).__name__}: {error})"))
        return b"".join(sent)

    def close(self) -> bytes:
        """Call when the upstream's body ends."""
        last = self.feed(b"\n\n") if self._splitter.pending.rstrip().endswith(b"}") else b""
        reported = self.answer.error
        return last + self.fail(reported.message if reported else "it ended before the response did")

    def fail(self, reason: str) -> bytes:
        """An error that Codex shows and retries."""
        self._broken = True
        if self.answer.ending:
            return b""
        error = {"code": "server_error", "message": f"relaycore: the upstream's stream broke: {reason}"}
        response = {**self.answer.whole(), "status": "failed", "error": error}
        return self._emit({"type": "response.failed", "response": response})

    def _is_plain_delta(self, chunk: bytes) -> bool:
        """Nearly every chunk is one, and this short cut halves what it costs."""
        if self._splitter.pending or not (found := _TEXT_DELTA.fullmatch(chunk)):
            return False
        event = json_or_none(found[2]) or {}
        number, delta = event.get("sequence_number"), event.get("delta")
        if event.get("type") != found[1].decode() or type(number) is not int or type(delta) is not str:
            return False
        if number <= self._sequence or (self._rewriter and not self._rewriter.lets_pass(delta)):
            return False
        self._sequence = number
        return True

    def _restore(self, frame: bytes) -> bytes:
        if self.answer.ending:
            return frame
        event = read_event(frame)
        if event is None:
            return self._keep_alive() or frame if self._rewriter and frame.lstrip().startswith(b":") else frame
        events = self._rewriter.rewrite(event) if self._rewriter else None
        if events is not None:
            return b"".join([self._keep_alive() if new is KEEP_ALIVE else self._emit(new) for new in events])
        number = event.get("sequence_number")
        if type(number) is int:
            if number <= self._sequence and self._rewriter:
                return self._emit(event)
            self._sequence = number
        self.answer.take(event)
        return frame

    def _emit(self, event: Json) -> bytes:
        self.answer.take(event)
        self._sequence += 1
        return write_event({**event, "sequence_number": self._sequence})

    def _keep_alive(self) -> bytes:
        """Comments do not reset Codex's idle timer; any event does."""
        if not self.answer.response:
            return b"" if self._needs_created_first else write_event({"type": "response.in_progress"})
        response = without(self.answer.response, "tools", "instructions")
        return write_event({"type": "response.in_progress", "response": response})
