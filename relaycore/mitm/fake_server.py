"""Answer a flow from this process, piece by piece. mitmproxy has no public way, so its private names are used here.

The answer comes from the far end of a server connection that has no socket. mitmproxy's own stream runs the flow, with
every hook, HTTP version and kind of tunnel.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from mitmproxy import connection, ctx, http
from mitmproxy.net.http import status_codes
from mitmproxy.proxy import events, layer
from mitmproxy.proxy.layers import http as layers
from mitmproxy.proxy.layers import tcp

from relaycore.config.routing.channels import Pairs
from relaycore.core.answer.client_stream import ClientEvent

_WITHOUT_A_BODY = (204, 304)
_PIECE_BYTES = 512 * 1024


@dataclass
class _WrappedEvent(events.ConnectionEvent):
    """Carries an HTTP event down mitmproxy's layers."""

    event: layers.HttpEvent


class _FakeServer(layers.HttpConnection):
    """Stands where an HTTP parser and its socket would."""

    def _handle_event(self, event: events.Event) -> layer.CommandGenerator[None]:
        if isinstance(event, _WrappedEvent):
            yield layers.ReceiveHttp(event.event)


class FlowReceiver:
    """Feeds the relay's answer into mitmproxy's stream, as if a server had sent it."""

    def __init__(self, stream: layers.HttpStream) -> None:
        self._server, self._stream_id = stream.context.server, stream.stream_id
        self._handler = ctx.master.addons.get("proxyserver").connections[stream.context.client.id]
        self._is_chunked = stream.flow.request.is_http11 and stream.flow.request.method != "HEAD"

    async def begin(self, status: int, headers: Pairs) -> None:
        response = response_of(status, headers)
        # Chunked framing also lets the client tell a cut from an end.
        if self._is_chunked and "content-length" not in response.headers and status not in _WITHOUT_A_BODY:
            response.headers["transfer-encoding"] = "chunked"
        await self._feed(layers.ResponseHeaders(self._stream_id, response, False))

    async def send(self, data: bytes, events: Sequence[ClientEvent] = ()) -> None:
        if data:  # An empty chunk would end an HTTP/1 body.
            await self._feed(layers.ResponseData(self._stream_id, data))
            await self._handler.drain_writers()

    async def end(self) -> None:
        await self._feed(layers.ResponseEndOfMessage(self._stream_id))

    async def abort(self, reason: str) -> None:
        await self._feed(layers.ResponseProtocolError(self._stream_id, reason, layers.ErrorCode.GENERIC_SERVER_ERROR))

    async def _feed(self, event: layers.HttpEvent) -> None:
        await self._handler.server_event(_WrappedEvent(self._server, event))


def response_of(status: int, headers: Pairs) -> http.Response:
    """Make a response with no body yet, and no header but those given."""
    fields = tuple((name.encode(), value.encode(errors="surrogateescape")) for name, value in headers)
    reason = status_codes.RESPONSES.get(status, "").encode()
    return http.Response(b"HTTP/1.1", status, reason, fields, b"", None, time.time(), None)


_fake_connections: WeakKeyDictionary[layer.Layer, connection.Server] = WeakKeyDictionary()


def take_over(flow: http.HTTPFlow, start: Callable[[FlowReceiver], None]) -> bool:
    """Have `start` called where mitmproxy would dial: after every addon, and only if none has answered the flow."""
    if not (stream := _stream_of(flow)):
        return False

    def make_server_connection() -> layer.CommandGenerator[bool]:
        del stream.make_server_connection
        stream.context.server = _fake_connection_for(stream)
        start(FlowReceiver(stream))
        yield from ()
        return True

    stream.make_server_connection = make_server_connection  # type: ignore[method-assign]
    return True


def pass_bytes_on(upgrade: http.HTTPFlow) -> None:
    """Keep mitmproxy from parsing or keeping this flow's frames after its 101."""
    if not (stream := _stream_of(upgrade)):
        return

    def flow_done() -> layer.CommandGenerator[None]:
        del stream.flow_done
        if not (upgrade.response and upgrade.response.status_code == 101):
            yield from stream.flow_done()
            return
        upgrade.live, stream.child_layer = False, tcp.TCPLayer(stream.context, ignore=True)
        stream._handle_event = stream.passthrough
        yield from stream.child_layer.handle_event(events.Start())
        yield layers.SendHttp(layers.ResponseEndOfMessage(stream.stream_id), stream.context.client)

    stream.flow_done = flow_done  # type: ignore[method-assign]


def _stream_of(flow: http.HTTPFlow) -> layers.HttpStream | None:
    """Find a flow's stream, or None if the client has left. In a CONNECT tunnel it lies below the tunnel's own."""
    handler = ctx.master.addons.get("proxyserver").connections.get(flow.client_conn.id)
    innermost = [handler.layer.context.layers[-1]] if handler else []
    for found in innermost:
        for stream in found.streams.values() if isinstance(found, layers.HttpLayer) else ():
            if getattr(stream, "flow", None) is flow:
                return stream
            innermost.append(stream.context.layers[-1])
    return None


def _fake_connection_for(stream: layers.HttpStream) -> connection.Server:
    """Return the socketless server connection that all the requests of a client's connection share."""
    above = stream.context.layers[: stream.context.layers.index(stream)]
    if above[-1] not in _fake_connections:
        server = _fake_connections[above[-1]] = connection.Server(address=None)
        # In a tunnel there are two HTTP layers, and the outer one must know the way to the inner.
        for one, below in zip(above, [*above[1:], _FakeServer(stream.context.fork(), server)], strict=True):
            if isinstance(one, layers.HttpLayer):
                one.connections[server] = below
    return _fake_connections[above[-1]]


def enable_large_reads(client: connection.Client) -> None:
    """Read a client in larger pieces: mitmproxy takes each 64 KiB through all its layers, at 2 ms a megabyte.

    Where one of these private names is missing, a large request only takes longer.
    """
    with suppress(AttributeError, KeyError):
        streams = ctx.master.addons.get("proxyserver").connections[client.id].transports[client]
        if type(reader := streams.reader) is asyncio.StreamReader:
            vars(reader).update(_limit=_PIECE_BYTES, read=partial(_read_large, reader))
            streams.writer.transport.max_size = _PIECE_BYTES


async def _read_large(reader: asyncio.StreamReader, _asked: int) -> bytes:
    return await asyncio.StreamReader.read(reader, _PIECE_BYTES)
