"""Write a turn's answer as WebSocket frames."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence

import orjson

from relaycore.config.routing.channels import Pairs
from relaycore.core.answer.client_stream import ClientEvent
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.events import ITEM_DONE, Answer
from relaycore.core.wire.items import Json
from relaycore.core.wire.sse import SseEvent, SseParser
from relaycore.core.wire.websocket import error_event, header_events, in_lane

_DATA_LINE = re.compile(rb"^data:(.*)", re.MULTILINE)
_LOST = "x-relay-lost"


class FrameWriter:
    """A `Receiver` that turns an HTTP answer into frames.

    A turn gives it events. It parses only an answer that comes as bytes: another addon's, or one that is passed on.
    `remember` is called with the answer and the size of its items, just before the client gets the last event.
    """

    def __init__(
        self,
        send: Callable[[bytes], Awaitable[None]],
        lane: str | None,
        is_codex: bool,
        remember: Callable[[Answer, int], None],
    ) -> None:
        self._send, self._lane, self._is_codex, self._remember = send, lane, is_codex, remember
        self.answer = Answer()
        self._parser = SseParser(skips_invalid_events=True)
        self._status, self._size, self._error = 0, 0, b""
        self._headers: dict[str, str] = {}
        self._last: Json = {}

    async def begin(self, status: int, headers: Pairs) -> None:
        self._status, self._headers = status, {name: value for name, value in headers if value.isprintable()}
        for event in header_events(self._headers) if self._is_codex and status < 300 else ():
            await self._write(orjson.dumps(event))

    async def send(self, data: bytes, events: Sequence[ClientEvent] = ()) -> None:
        if self._status >= 300:
            self._error += data
            return
        for event, frame in events or self._events_in(self._parser.feed(data)):
            await self._pass_on(event, frame)

    async def end(self) -> None:
        if self._status >= 300:
            await self._write(orjson.dumps(error_event(self._status, self._error, self._headers)))
            return
        for event, frame in self._events_in(self._parser.close()):
            await self._pass_on(event, frame)
        if not self.answer.ending:
            raise RelayError("the upstream's stream ended before the response did", "bad_upstream_answer", status=502)

    async def end_as_interrupted(self) -> None:
        """End the response as incomplete. The client keeps the finished items, and continues from it."""
        response = {**self.answer.whole(), "status": "incomplete", "incomplete_details": {"reason": "interrupted"}}
        number = self._last.get("sequence_number", -1) + 1
        await self._pass_on({"type": "response.incomplete", "response": response, "sequence_number": number}, b"")

    def _events_in(self, parsed: Iterable[SseEvent]) -> list[ClientEvent]:
        return [(event, frame) for _, event, frame in parsed if event and not self._parser.is_document]

    async def _pass_on(self, event: Json, frame: bytes) -> None:
        """Send one event, in the very bytes that its `frame` has for it, if there is one."""
        if self.answer.ending:
            return
        self._last, kind = event, event.get("type")
        payload = line[1].strip() if (line := _DATA_LINE.search(frame)) else orjson.dumps(event)
        self.answer.take(event)
        if kind == ITEM_DONE:
            self._size += len(payload)
        elif kind == "response.created" and _LOST in self._headers:
            payload = orjson.dumps(event | {"headers": {_LOST: self._headers[_LOST]}})
        elif self.answer.ending and not self.answer.error:
            self._remember(self.answer, self._size)
        elif kind == "error":
            return  # On a socket it ends a turn, so a `response.failed` after it would count for the next.
        await self._write(payload)

    async def _write(self, payload: bytes) -> None:
        await self._send(in_lane(payload, self._lane))
