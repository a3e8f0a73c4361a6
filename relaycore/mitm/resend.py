"""Send a request again inside one client request, and still stream the answer.

mitmproxy has no public way to do this, so its `HttpStream` is subclassed here and nowhere else.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from mitmproxy import ctx, http
from mitmproxy.proxy import commands, events, layer
from mitmproxy.proxy.layers import http as layers
from mitmproxy.proxy.layers import tcp

_PRIVATE_NAMES = {
    "HttpStream": "_handle_event check_killed handle_protocol_error make_server_connection send_response "
    "flow_done passthrough start_response_stream state_wait_for_response_headers state_done state_errored",
    "HttpLayer": "make_stream event_to_child",
    "ErrorCode": "CONNECT_FAILED CANCEL",
}
_FROM_UPSTREAM = (
    "ResponseHeaders",
    "ResponseData",
    "ResponseTrailers",
    "ResponseEndOfMessage",
    "ResponseProtocolError",
)
IS_SUPPORTED = all(
    hasattr(getattr(layers, owner, None), name) for owner, names in _PRIVATE_NAMES.items() for name in names.split()
) and all(hasattr(layers, name) for name in (*_FROM_UPSTREAM, "SendHttp", "DropStream"))

UNREAD = "relaycore_unread"
"""In the metadata of an upgrade whose bytes mitmproxy is to pass on, and neither parse nor keep."""

type _Commands[T] = layer.CommandGenerator[T]


class Driver(Protocol):
    """The relay's side of one client request."""

    @property
    def is_blocked(self) -> bool:
        """The attempt has ended, and `advance` must run before the client gets more."""

    @property
    def is_broken(self) -> bool:
        """The rest of the upstream's stream is of no use."""

    def attach(self) -> None:
        """This transport can wait and send again."""

    def feed(self, chunk: bytes) -> bytes:
        """An empty chunk is the end of the upstream's stream."""

    def tick(self) -> bytes | None:
        """What to send as time passes; None for nothing, not even the status line."""

    def seconds_to_tick(self) -> float | None: ...

    def connection_failed(self, reason: str, was_reached: bool) -> None: ...

    async def advance(self) -> bool:
        """True if `flow.request` is now the next attempt. If not, `flow.response` or `last_events` is the answer."""

    def last_events(self) -> bytes: ...


@dataclass
class Pause:
    driver: Driver
    sends_again: bool = False


@dataclass
class RelayAttemptEndedHook(commands.StartHook):
    """Calls `relay_attempt_ended` on the addons."""

    pause: Pause


def _nothing() -> _Commands[None]:
    yield from ()


class ResendingStream(getattr(layers, "HttpStream", layer.Layer)):  # type: ignore[misc]
    parent: "ResendingLayer"
    driver: Driver | None = None
    client_response: http.Response | None = None
    """Set once its status line has gone to the client."""
    upstream_id: int | None = None
    """Each attempt has its own stream id, so that late events of an earlier one can be told apart and dropped."""
    is_upstream_open = False
    has_timer = False

    def _handle_event(self, event: events.Event) -> _Commands[None]:
        if isinstance(event, events.Wakeup):
            return self._wake()
        if self.driver and type(event).__name__ in _FROM_UPSTREAM:
            if event.stream_id != self.upstream_id:  # type: ignore[attr-defined]
                return _nothing()
            if type(event) is layers.ResponseData and self.server_state == self.state_relay_body:
                return self.state_relay_body(event)
        handled: _Commands[None] = super()._handle_event(event)
        return handled

    def make_server_connection(self) -> _Commands[bool]:
        if self.driver is None and (driver := self.parent.drivers.get(self.flow.id)):
            self.driver, self.upstream_id = driver, self.stream_id
            driver.attach()
        for connection in self.parent.connections:
            if connection.error and not connection.connected:
                connection.error = None  # Or the old error would answer every later request, with no new dial.
        self.is_upstream_open = yield from super().make_server_connection()
        return bool(self.is_upstream_open)

    def start_response_stream(self) -> _Commands[None]:
        if self.driver:
            self.server_state = self.state_relay_body
        yield from self._set_timer() if self.driver else super().start_response_stream()

    def state_relay_body(self, event: events.Event) -> _Commands[None]:
        driver, has_ended = self.driver, isinstance(event, layers.ResponseEndOfMessage)
        assert driver
        if isinstance(event, layers.ResponseData) and event.data:
            yield from self._send(driver.feed(event.data) or None)
        elif has_ended:
            self.is_upstream_open = False
            yield from self._send(driver.feed(b"") or None)
        if driver.is_blocked:
            yield from self._advance(may_go_on=not has_ended)
        elif has_ended:
            yield from self._end()

    def send_response(self, already_streamed: bool = False) -> _Commands[None]:
        if self.driver and not already_streamed:
            self.is_upstream_open = False
            return (yield from self._advance())
        yield from super().send_response(already_streamed)

    def flow_done(self) -> _Commands[None]:
        if not (UNREAD in self.flow.metadata and self.flow.response.status_code == 101):
            yield from super().flow_done()
            return
        self.flow.live, self.child_layer = False, tcp.TCPLayer(self.context, ignore=True)
        self._handle_event = self.passthrough  # type: ignore[method-assign]
        yield from self.child_layer.handle_event(events.Start())
        yield layers.SendHttp(layers.ResponseEndOfMessage(self.stream_id), self.context.client)

    def handle_protocol_error(self, event: Any) -> _Commands[None]:
        is_upstreams = isinstance(event, layers.ResponseProtocolError)
        is_streaming = self.client_response and self.server_state == self.state_relay_body
        if self.driver and is_upstreams and not is_streaming and self.client_state == self.state_done:
            self.is_upstream_open = False
            self.driver.connection_failed(event.message, event.code is not layers.ErrorCode.CONNECT_FAILED)
            return (yield from self._advance())
        if self.driver:
            self.is_upstream_open = self.is_upstream_open and not is_upstreams
            yield from self._close_upstream()
            self.flow.response = self.client_response or self.flow.response
            event = type(event)(self.stream_id, event.message, event.code)
        for command in super().handle_protocol_error(event):
            is_for_upstream = isinstance(command, layers.SendHttp) and command.connection is not self.context.client
            if not (self.driver and is_for_upstream):
                yield command

    def _advance(self, may_go_on: bool = False) -> _Commands[None]:
        """An attempt has ended. A stream that `may_go_on` is read to its end, so that its connection can be kept."""
        assert self.driver
        streamed = self.flow.response
        yield RelayAttemptEndedHook(pause := Pause(self.driver))
        is_replaced = not self.client_response and not (self.flow.response is streamed and streamed and streamed.stream)
        if pause.sends_again or is_replaced or self.driver.is_broken:
            yield from self._close_upstream()
        if pause.sends_again:
            yield from self._send_again()
        elif is_replaced:
            yield from super().send_response()
        else:
            yield from self._send(self.driver.last_events())
            if not (may_go_on and self.is_upstream_open):
                yield from self._end()

    def _send_again(self) -> _Commands[None]:
        self.flow.response, self.server_state = None, self.state_wait_for_response_headers
        self.response_body_buf.clear()
        if (yield from self.check_killed(True)) or not (yield from self.make_server_connection()):
            return
        if (yield from self.check_killed(True)):  # The client may have left while the connection was made.
            return
        self.upstream_id = number = next(self.parent.upstream_ids)
        self.parent.streams[number], request = self, self.flow.request
        sent = [layers.RequestHeaders(number, request, False), layers.RequestData(number, request.raw_content)]
        for event in (*sent, layers.RequestEndOfMessage(number)):
            yield layers.SendHttp(event, self.context.server)

    def _close_upstream(self) -> _Commands[None]:
        """An upstream goes on generating, and billing, for as long as it is connected."""
        number, self.upstream_id = self.upstream_id, None
        if self.is_upstream_open and number is not None:
            error = layers.RequestProtocolError(number, "no longer needed", layers.ErrorCode.CANCEL)
            yield layers.SendHttp(error, self.context.server)
        self.is_upstream_open = False
        if number not in (None, self.stream_id):
            yield layers.DropStream(number)

    def _send(self, data: bytes | None) -> _Commands[None]:
        if data is not None and not self.client_response:
            self.client_response = self.flow.response
            yield layers.SendHttp(
                layers.ResponseHeaders(self.stream_id, self.flow.response, False), self.context.client
            )
        if data:  # An empty chunk would end an HTTP/1 body.
            yield layers.SendHttp(layers.ResponseData(self.stream_id, data), self.context.client)

    def _end(self) -> _Commands[None]:
        yield from self._close_upstream()
        self.flow.response = self.client_response
        yield from super().send_response(already_streamed=True)

    def _set_timer(self) -> _Commands[None]:
        if self.driver and not self.has_timer and (seconds := self.driver.seconds_to_tick()):
            self.has_timer = True
            yield commands.RequestWakeup(seconds)

    def _wake(self) -> _Commands[None]:
        self.has_timer = False
        is_over = self.server_state in (self.state_done, self.state_errored) or self.client_state == self.state_errored
        if self.driver and not is_over and (self.client_response or self.server_state == self.state_relay_body):
            yield from self._send(self.driver.tick())
            yield from self._set_timer()


class ResendingLayer(getattr(layers, "HttpLayer", layer.Layer)):  # type: ignore[misc]
    drivers: Mapping[str, Driver]
    upstream_ids: "itertools.count[int]"

    def make_stream(self, stream_id: int) -> _Commands[None]:
        stream = self.streams[stream_id] = ResendingStream(self.context.fork(), stream_id)
        stream.parent = self
        yield from self.event_to_child(stream, events.Start())


def install(next_layer: layer.NextLayer, drivers: Mapping[str, Driver]) -> None:
    """Lets mitmproxy choose a connection's layers, and then changes the class of the HTTP one."""
    if not IS_SUPPORTED:
        return
    ctx.master.addons.get("nextlayer").next_layer(next_layer)
    for chosen in next_layer.context.layers:
        if type(chosen) is layers.HttpLayer:
            adopt(chosen, drivers)


def adopt(http_layer: layer.Layer, drivers: Mapping[str, Driver]) -> None:
    http_layer.__class__ = ResendingLayer
    vars(http_layer).update(drivers=drivers, upstream_ids=itertools.count(-1, -1))
