"""Serve one WebSocket: dispatch its frames to a lane for each `stream_id`, run their turns, and keep histories."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import orjson
from cachetools import LRUCache

from relaycore.config.routing.channels import Pairs
from relaycore.config.routing.credentials import ClientIdentity
from relaycore.core.answer.client_stream import ClientEvent
from relaycore.core.answer.required_fields import complete_response
from relaycore.core.wire.errors import RelayError, internal_fault
from relaycore.core.wire.events import ITEM_DONE, Answer, response_events
from relaycore.core.wire.items import Json, has_stored_history, input_items
from relaycore.core.wire.limits import MAX_BODY_BYTES, MIB
from relaycore.core.wire.sse import SseEvent, SseParser
from relaycore.core.wire.usage import with_counts
from relaycore.core.wire.websocket import (
    CREATE,
    INTERRUPT,
    STEER,
    ClientFrame,
    as_over_http,
    error_event,
    header_events,
    in_lane,
    interrupt_answered,
    read_frame,
    refusal_event,
    steer_refused,
)
from relaycore.proxy.history.recall import without_repeats
from relaycore.proxy.turn.ports import Receiver

logger = logging.getLogger("relaycore")

MAX_LANES = 32
MAX_WAITING_FRAMES = 64
_HISTORY_BYTES = 2 * MAX_BODY_BYTES
_DATA_LINE = re.compile(rb"^data:(.*)", re.MULTILINE)
_LOST_HEADER = "x-relay-lost"


class ResponseHistory(NamedTuple):
    """The conversation up to a response. Caches rely on its items being the same objects from turn to turn."""

    response_id: str
    items: list[Json]
    size: int
    base_id: str | None = None
    """The id of the response that the items follow, if only the session log or the upstream has it."""


type HistoryCache = LRUCache[object, ResponseHistory]
"""The last response of each lane, of all sockets."""


def new_history_cache() -> HistoryCache:
    return LRUCache(_HISTORY_BYTES, getsizeof=lambda history: min(history.size, _HISTORY_BYTES))


class AssembledRequest(NamedTuple):
    """A frame's request, with the history that it continues."""

    body: Json
    input_size: int

    def answered(self, answer: Answer, size: int) -> ResponseHistory:
        if has_stored_history(self.body):
            return ResponseHistory(answer.id, [], 0, answer.id)  # The log or the upstream has the history.
        return ResponseHistory(answer.id, input_items(self.body) + answer.items, self.input_size + size)


def assemble(frame: ClientFrame, earlier: ResponseHistory | None) -> AssembledRequest:
    """Build a frame's whole request from its new items and the history that it continues."""
    body, size = frame.request(), frame.input_size()
    previous = body.get("previous_response_id")
    if earlier is None:
        if previous and body.get("store") is False:
            message = f"Previous response with id '{previous}' not found on this socket; send the whole history."
            raise RelayError(message, "previous_response_not_found", param="previous_response_id")
        return AssembledRequest(body, size)
    if earlier.size + frame.size > MAX_BODY_BYTES:
        message = f"With its history, the request is larger than the limit of {MAX_BODY_BYTES // MIB} MiB."
        raise RelayError(message, "body_too_large")
    if earlier.base_id:
        body["previous_response_id"] = earlier.base_id
    else:
        del body["previous_response_id"]
    body["input"] = earlier.items + without_repeats(earlier.items, input_items(body))
    return AssembledRequest(body, earlier.size + size)


class ParsedBody(NamedTuple):
    body: Json
    size: int


type SendFrame = Callable[[bytes], Awaitable[None]]
type PostRequest = Callable[[Mapping[str, str], ParsedBody | bytes, Receiver], Coroutine[None, None, None]]
"""Posts to the relay, as the socket's client. An answer that breaks off raises a `RelayError`."""


class SocketSession:
    """One client's WebSocket. Each of its requests carries the given headers."""

    def __init__(self, headers: Mapping[str, str], send: SendFrame, post: PostRequest, histories: HistoryCache) -> None:
        self.headers, self.send, self.post, self.histories = headers, send, post, histories
        self.is_codex = ClientIdentity.from_headers(headers).is_codex
        self._lanes: dict[str | None, Lane] = {}

    async def receive(self, raw: bytes) -> None:
        """Queue or answer a frame. It does not wait for a turn, so an interrupt or a close is seen at once."""
        frame = read_frame(raw) if len(raw) < MIB else await asyncio.to_thread(read_frame, raw)
        name = None
        try:
            name = frame.lane()
            if frame.kind == CREATE:
                self._lane_with_room(name, frame.size).add(frame)
            elif frame.kind == INTERRUPT:
                await self._interrupt(frame.fields.get("response_id"))
            elif frame.kind == STEER:
                await self.send_event(steer_refused(frame.fields), name)
            else:
                message = f"A frame's 'type' must be '{CREATE}', not {str(frame.kind)[:80]!r}."
                raise RelayError(message, "unsupported_event", param="type")
        except RelayError as error:
            await self.send_event(refusal_event(error), name)
        except orjson.JSONEncodeError:  # An answer repeats a part of the frame.
            await self.send_event(refusal_event(RelayError("The frame is nested too deeply.", "too_deep")), name)

    async def send_event(self, event: Json, lane: str | None) -> None:
        await self.send(in_lane(orjson.dumps(event), lane))

    def history_of(self, response_id: object) -> ResponseHistory | None:
        known = map(self.histories.get, self._lanes.values()) if response_id else ()
        return next((history for history in known if history and history.response_id == response_id), None)

    async def close(self) -> None:
        while self._lanes:
            await self._lanes.popitem()[1].close()

    def _lane_with_room(self, name: str | None, size: int) -> "Lane":
        waiting = [size, *(size for lane in self._lanes.values() for size in lane.waiting)]
        if len(waiting) > MAX_WAITING_FRAMES or sum(waiting) > MAX_BODY_BYTES:
            limit = f"{MAX_WAITING_FRAMES} requests or {MAX_BODY_BYTES // MIB} MiB"
            raise RelayError(f"More than {limit} are waiting on this socket.", "too_many_requests", status=429)
        if name not in self._lanes:
            if len(self._lanes) >= MAX_LANES:
                message = f"A socket has at most {MAX_LANES} values of 'stream_id'; use one again."
                raise RelayError(message, "websocket_stream_limit_reached", param="stream_id")
            self._lanes[name] = Lane(name, self)
        return self._lanes[name]

    async def _interrupt(self, response_id: object) -> None:
        for name, lane in self._lanes.items():
            if lane.is_writing(response_id):
                await self.send_event(interrupt_answered(response_id, True), name)
                return lane.interrupt(response_id)
        return await self.send_event(interrupt_answered(response_id, False), None)


class Lane:
    """The queue and the running turn of one `stream_id`."""

    def __init__(self, name: str | None, session: SocketSession) -> None:
        self._name, self._session = name, session
        self._frames: asyncio.Queue[ClientFrame] = asyncio.Queue()
        self._writer: FrameWriter | None = None
        self._posting: asyncio.Task[None] | None = None
        self.waiting: list[int] = []
        """The sizes of the frames whose turn has not begun."""
        self._task = asyncio.create_task(self._run())

    def add(self, frame: ClientFrame) -> None:
        self.waiting.append(frame.size)
        self._frames.put_nowait(frame)

    def is_writing(self, response_id: object) -> bool:
        answer = self._writer.answer if self._writer else None
        return bool(response_id and answer and answer.id == response_id and not answer.ending)

    def interrupt(self, response_id: object) -> None:
        if self._posting and self.is_writing(response_id):
            self._posting.cancel()

    async def close(self) -> None:
        tasks = [task for task in (self._posting, self._task) if task]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._session.histories.pop(self, None)

    async def _run(self) -> None:
        while True:
            try:
                await self._handle_frame(await self._frames.get())
            except RelayError as error:
                await self._session.send_event(refusal_event(error), self._name)
            except Exception as error:
                logger.exception("relaycore failed on a frame")
                await self._session.send_event(refusal_event(internal_fault(error)), self._name)
            self._writer = self._posting = None

    async def _handle_frame(self, frame: ClientFrame) -> None:
        del self.waiting[0]
        if frame.unreadable is not None:
            # It is refused, logged and dumped like any other body that cannot be read.
            return await self._post(self._session.headers, frame.unreadable, None)
        request = assemble(frame, self._session.history_of(frame.fields.get("previous_response_id")))
        if frame.fields.get("generate") is False:
            return await self._prewarm(*request)
        body, headers = as_over_http(request.body, self._session.headers)
        size = request.input_size + frame.size - frame.input_size()
        return await self._post(headers, ParsedBody(body, size) if body.get("model") else orjson.dumps(body), request)

    async def _post(
        self, headers: Mapping[str, str], content: ParsedBody | bytes, request: AssembledRequest | None
    ) -> None:
        session = self._session

        def remember(answer: Answer, size: int) -> None:
            if request:
                session.histories[self] = request.answered(answer, size)

        self._writer = FrameWriter(lambda event: session.send(in_lane(event, self._name)), session.is_codex, remember)
        self._posting = asyncio.create_task(session.post(headers, content, self._writer))
        await asyncio.wait([self._posting])
        if self._posting.cancelled():
            await self._writer.end_as_interrupted()
        else:
            self._posting.result()

    async def _prewarm(self, body: Json, input_size: int) -> None:
        """Answer a `generate: false` frame locally, and keep its input for the next frame."""
        now, response_id = int(time.time()), f"resp_{secrets.token_hex(16)}"
        base_id = body.get("previous_response_id")
        self._session.histories[self] = ResponseHistory(response_id, input_items(body), input_size, base_id)
        response = {"id": response_id, "created_at": now, "status": "completed", "usage": with_counts({})}
        response = complete_response(response, {**body, "model": body.get("model") or ""})
        for event in response_events(response):
            await self._session.send_event(event, self._name)


class FrameWriter:
    """A `Receiver` that turns an HTTP answer into frames.

    A turn gives it events. It parses only an answer that comes as bytes: another addon's, or one that is passed on.
    `remember` is called with the answer and the size of its items, just before the client gets the last event.
    """

    def __init__(self, send: SendFrame, is_codex: bool, remember: Callable[[Answer, int], None]) -> None:
        self._send, self._is_codex, self._remember = send, is_codex, remember
        self.answer = Answer()
        self._parser = SseParser(skips_invalid_events=True)
        self._status, self._size, self._error = 0, 0, b""
        self._headers: dict[str, str] = {}
        self._last: Json = {}

    async def begin(self, status: int, headers: Pairs) -> None:
        self._status, self._headers = status, {name: value for name, value in headers if value.isprintable()}
        for event in header_events(self._headers) if self._is_codex and status < 300 else ():
            await self._send(orjson.dumps(event))

    async def send(self, data: bytes, events: Sequence[ClientEvent] = ()) -> None:
        if self._status >= 300:
            self._error += data
            return
        for event, frame in events or self._events_in(self._parser.feed(data)):
            await self._pass_on(event, frame)

    async def end(self) -> None:
        if self._status >= 300:
            await self._send(orjson.dumps(error_event(self._status, self._error, self._headers)))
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
        """Return the events to pass on. None follows an unreadable item, or the response would complete without it."""
        readable = takewhile(lambda _: ITEM_DONE not in self._parser.skipped_types, parsed)
        return [(event, frame) for _, event, frame in readable if event and not self._parser.is_document]

    async def _pass_on(self, event: Json, frame: bytes) -> None:
        """Send one event, in the very bytes that its `frame` has for it, if there is one."""
        if self.answer.ending:
            return
        self._last, kind = event, event.get("type")
        payload = line[1].strip() if (line := _DATA_LINE.search(frame)) else orjson.dumps(event)
        self.answer.take(event)
        if kind == ITEM_DONE:
            self._size += len(payload)
        elif kind == "response.created" and _LOST_HEADER in self._headers:
            payload = orjson.dumps(event | {"headers": {_LOST_HEADER: self._headers[_LOST_HEADER]}})
        elif self.answer.ending and not self.answer.error:
            self._remember(self.answer, self._size)
        elif kind == "error":
            return  # On a socket `error` ends a turn, so the `response.failed` after it would hit the next turn.
        await self._send(payload)
