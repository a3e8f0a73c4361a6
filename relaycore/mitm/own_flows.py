"""Start flows that no client posted, the way mitmproxy's client replay does, and read their answers as they come.

They pass through every hook and addon like any other flow, in the name of the socket's client.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, MutableMapping
from dataclasses import dataclass

from mitmproxy import connection, ctx, flow, http
from mitmproxy.proxy import commands, events, layer, server
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers import http as layers

from relaycore.mitm import resend
from relaycore.socket.lane import ParsedBody, Reply
from relaycore.wire.errors import RelayError

type OwnFlows = MutableMapping[str, ParsedBody | None]
"""By id, until their `request` hook. A parsed body stands in for the flow's own, which is then empty."""


@dataclass
class _Posted(events.ConnectionEvent):
    flow: http.HTTPFlow


class _ClientEnd(layers.HttpConnection):
    """Stands where the HTTP parser would, so that nothing is written only to be read again."""

    def __init__(self, context: Context, answers: asyncio.Queue[events.Event]) -> None:
        super().__init__(context, context.client)
        self._answers, self._stream_id = answers, -1

    def _handle_event(self, event: events.Event) -> layer.CommandGenerator[None]:
        if isinstance(event, _Posted):
            number = self._stream_id = self._stream_id + 2
            request = event.flow.request
            yield layers.ReceiveHttp(layers.RequestHeaders(number, request, False, event.flow))
            yield layers.ReceiveHttp(layers.RequestData(number, request.raw_content or b""))
            yield layers.ReceiveHttp(layers.RequestEndOfMessage(number))
        elif isinstance(event, events.ConnectionClosed):
            self._answers.put_nowait(event)
            reason = "Client disconnected.", layers.ErrorCode.CLIENT_DISCONNECTED
            yield layers.ReceiveHttp(layers.RequestProtocolError(self._stream_id, *reason))
        elif isinstance(event, layers.HttpEvent):
            self._answers.put_nowait(event)


class _Connection(server.ConnectionHandler):
    """Like a client's connection, it takes one request at a time and keeps its connections to upstreams."""

    def __init__(self, upgrade: http.HTTPFlow, drivers: Mapping[str, resend.Driver]) -> None:
        self.context = context = Context(upgrade.client_conn.copy(), ctx.options)
        context.client.state = connection.ConnectionState.OPEN
        context.server = connection.Server(address=(upgrade.request.host, upgrade.request.port))
        super().__init__(context)
        context.layers.clear()
        self.answers: asyncio.Queue[events.Event] = asyncio.Queue()
        self.layer = http_layer = layers.HttpLayer(context, layers.HTTPMode.regular)
        resend.adopt(http_layer, drivers)
        http_layer.connections[context.client] = _ClientEnd(context.fork(), self.answers)

    async def handle_hook(self, hook: commands.StartHook) -> None:
        await ctx.master.addons.handle_lifecycle(hook)
        if isinstance(data := hook.args()[0], flow.Flow):
            await data.wait_for_resume()

    async def drain_writers(self) -> None:
        await super().drain_writers()  # type: ignore[no-untyped-call]
        await self.answers.join()  # An upstream is read no faster than the client reads.

    async def close(self) -> None:
        self.client.state = connection.ConnectionState.CLOSED
        await self.server_event(events.ConnectionClosed(self.client))
        for task in [*self.wakeup_timer, *(one.handler for one in self.transports.values() if one.handler)]:
            task.cancel()


class FlowPoster:
    def __init__(self, upgrade: http.HTTPFlow, drivers: Mapping[str, resend.Driver], own: OwnFlows) -> None:
        """`upgrade` says who the client is and what it addressed."""
        self._upgrade, self._drivers, self._own = upgrade, drivers, own
        self._connection: _Connection | None = None
        self._is_busy = False

    async def post(self, headers: Mapping[str, str], content: ParsedBody | bytes) -> Reply:
        if not (line := self._connection):
            line = self._connection = _Connection(self._upgrade, self._drivers)
            await line.server_event(events.Start())
        self._is_busy = True
        await line.server_event(_Posted(line.client, self._new_flow(line, headers, content)))
        head = await self._next(line)
        assert isinstance(head, layers.ResponseHeaders)
        fields = {name.lower(): value for name, value in head.response.headers.items() if value.isprintable()}
        return Reply(head.response.status_code, fields, self._chunks(line))

    async def hang_up(self) -> None:
        if self._is_busy:
            await self.close()

    async def close(self) -> None:
        line, self._connection, self._is_busy = self._connection, None, False
        if line:
            await line.close()

    def _new_flow(self, line: _Connection, headers: Mapping[str, str], content: ParsedBody | bytes) -> http.HTTPFlow:
        posted = http.HTTPFlow(line.client, line.context.server, live=True)
        request = posted.request = self._upgrade.request.copy()
        request.method, request.headers, request.timestamp_start = "POST", http.Headers(), time.time()
        request.headers.update(headers)
        request.content = content if isinstance(content, bytes) else b""
        self._own[posted.id] = None if isinstance(content, bytes) else content
        return posted

    async def _chunks(self, line: _Connection) -> AsyncIterator[bytes]:
        while not isinstance(event := await self._next(line), layers.ResponseEndOfMessage):
            if isinstance(event, layers.ResponseData):
                yield event.data
        self._is_busy = False

    async def _next(self, line: _Connection) -> events.Event:
        seconds = ctx.options.tcp_timeout
        try:
            async with asyncio.timeout(seconds if line.answers.empty() else None):
                event = await line.answers.get()
        except TimeoutError:
            message = f"the upstream was silent for {seconds} seconds (tcp_timeout)"
            raise RelayError(message, "upstream_cut", status=504) from None
        line.answers.task_done()
        if isinstance(event, layers.ResponseProtocolError | events.ConnectionClosed):
            reason = event.message if isinstance(event, layers.ResponseProtocolError) else "it was ended"
            raise RelayError(f"the connection to the upstream broke: {reason}", "upstream_cut", status=502)
        return event
