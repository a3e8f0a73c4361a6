"""The turns of one `stream_id`, one after another: a frame goes out as a request, and events come back."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import orjson

from relaycore.answer.endings import with_counts
from relaycore.answer.required import complete_response
from relaycore.answer.stream import MALFORMED
from relaycore.routing.credentials import Client
from relaycore.socket.histories import Assembled, Histories, History, assemble
from relaycore.wire.codex_headers import as_over_http, header_events
from relaycore.wire.errors import RelayError
from relaycore.wire.events import Answer, response_events
from relaycore.wire.exact import loads_exactly
from relaycore.wire.frames import Frame, error_event, in_lane, refusal_event
from relaycore.wire.items import Json
from relaycore.wire.sse import BrokenStream, Splitter, data_of

logger = logging.getLogger("relaycore")

# After its last event an upstream gets this long to end its body, which keeps its connection for the next turn.
_GRACE_SECONDS = 0.25


class ParsedBody(NamedTuple):
    body: Json
    size: int


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    chunks: AsyncIterator[bytes]


class Poster(Protocol):
    """Posts to the relay, as the socket's client. An exchange that breaks raises a `RelayError`."""

    async def post(self, headers: Mapping[str, str], content: ParsedBody | bytes) -> Reply: ...

    async def hang_up(self) -> None:
        """Ends the request that is under way, if there is one, upstream too."""

    async def close(self) -> None:
        """Also closes the connections that it kept."""


@dataclass
class Peer:
    """What the lanes of a socket share."""

    headers: Mapping[str, str]
    send: Callable[[bytes], Awaitable[None]]
    histories: Histories
    history_of: Callable[[object], History | None]


class Lane:
    def __init__(self, name: str | None, peer: Peer, poster: Poster) -> None:
        self._name, self._peer, self._poster = name, peer, poster
        self._is_codex = Client.from_headers(peer.headers).is_codex
        self._frames: asyncio.Queue[Frame] = asyncio.Queue()
        self._answer: Answer | None = None
        self._answer_size, self._sequence, self._is_interrupted = 0, -1, False
        self.waiting: list[int] = []
        """The sizes of the frames whose turn has not begun."""
        self._task = asyncio.create_task(self._run())

    def add(self, frame: Frame) -> None:
        self.waiting.append(frame.size)
        self._frames.put_nowait(frame)

    def is_writing(self, response_id: object) -> bool:
        return bool(response_id and self._answer and self._answer.id == response_id and not self._answer.ending)

    async def interrupt(self, response_id: object) -> None:
        if self.is_writing(response_id):
            self._is_interrupted = True
            await self._poster.hang_up()

    async def close(self) -> None:
        self._task.cancel()
        self._peer.histories.pop(self, None)
        await self._poster.close()

    async def _send(self, event: Json) -> None:
        await self._peer.send(in_lane(orjson.dumps(event), self._name))

    async def _run(self) -> None:
        while True:
            try:
                await self._take(await self._frames.get())
            except RelayError as error:
                await self._send(refusal_event(error))
            except Exception as error:
                logger.exception("relaycore failed on a frame")
                fault = RelayError(f"Internal fault: {type(error).__name__}: {error}", "relay_fault")
                await self._send(refusal_event(fault))
            self._answer = None
            await self._poster.hang_up()

    async def _take(self, frame: Frame) -> None:
        del self.waiting[0]
        if frame.unreadable is not None:
            # It is refused, logged and dumped like any other body that cannot be read.
            return await self._pass_on_error(await self._poster.post(self._peer.headers, frame.unreadable))
        request = assemble(frame, self._peer.history_of(frame.fields.get("previous_response_id")))
        if frame.fields.get("generate") is False:
            return await self._prewarm(request)
        body, headers = as_over_http(request.body, self._peer.headers)
        size = request.input_size + frame.size - frame.input_size()
        reply = await self._poster.post(headers, ParsedBody(body, size) if body.get("model") else orjson.dumps(body))
        if reply.status >= 300:
            return await self._pass_on_error(reply)
        for event in header_events(reply.headers) if self._is_codex else ():
            await self._send(event)
        return await self._pass_on_answer(request, reply)

    async def _prewarm(self, request: Assembled) -> None:
        now, response_id = int(time.time()), f"resp_{secrets.token_hex(16)}"
        self._peer.histories[self] = request.unanswered(response_id)
        response = {"id": response_id, "created_at": now, "status": "completed", "usage": with_counts({})}
        response = complete_response(response, {**request.body, "model": request.body.get("model") or ""})
        for number, event in enumerate(response_events(response)):
            await self._send({**event, "sequence_number": number})

    async def _pass_on_error(self, reply: Reply) -> None:
        await self._send(error_event(reply.status, b"".join([chunk async for chunk in reply.chunks]), reply.headers))

    async def _pass_on_answer(self, request: Assembled, reply: Reply) -> None:
        self._answer, self._answer_size, self._sequence, self._is_interrupted = (answer := Answer()), 0, -1, False
        try:
            await self._pass_on_events(request, reply, answer)
        except (BrokenStream, *MALFORMED) as error:
            if not self._is_interrupted:
                raise _broken(error) from error
            # The client keeps the items that were finished, and goes on from this response.
            response = {**answer.whole(), "status": "incomplete", "incomplete_details": {"reason": "interrupted"}}
            event = {"type": "response.incomplete", "response": response, "sequence_number": self._sequence + 1}
            await self._pass_on_event(request, answer, orjson.dumps(event))
            return
        with suppress(TimeoutError, RelayError):
            async with asyncio.timeout(_GRACE_SECONDS):
                async for _ in reply.chunks:
                    pass

    async def _pass_on_events(self, request: Assembled, reply: Reply, answer: Answer) -> None:
        splitter = Splitter()
        async for chunk in reply.chunks:
            for data in map(data_of, splitter.feed(chunk)):
                if data.startswith(b"{"):
                    await self._pass_on_event(request, answer, data)
                if answer.ending:
                    return
        raise BrokenStream(answer.error.message if answer.error else "it ended before the response did")

    async def _pass_on_event(self, request: Assembled, answer: Answer, data: bytes) -> None:
        event = loads_exactly(data)
        answer.take(event)
        kind, number = event.get("type"), event.get("sequence_number")
        self._sequence = number if type(number) is int else self._sequence
        if kind == "response.output_item.done":
            self._answer_size += len(data)
        elif answer.ending and not answer.error:
            self._peer.histories[self] = request.answered(answer, self._answer_size)
        # On a socket `error` ends a turn, so the `response.failed` after it would be read as the next turn's.
        if kind and kind != "error":
            await self._peer.send(in_lane(data, self._name))


def _broken(error: Exception) -> RelayError:
    if isinstance(error, RelayError) and error.status >= 500:
        return error
    return RelayError(f"the upstream's stream broke: {error}", "bad_upstream_answer", status=502)
