"""One turn while it is on the wire: each attempt goes into the flow, and each answer comes out of it."""

import logging
import time
from dataclasses import dataclass, field

from mitmproxy import http

from relaycore.mitm import forward, redact
from relaycore.mitm.dumps import FlowCapture
from relaycore.mitm.service import Service
from relaycore.turn import Turn
from relaycore.turn.plan import Plan
from relaycore.wire.errors import RelayError
from relaycore.wire.items import LITE_HEADER
from relaycore.wire.limits import decode_body

logger = logging.getLogger("relaycore")

# Until the client has its status line, that and the headers can still follow a refusal. It must not wait for ever.
_HOLD_SECONDS = 5
_HEARTBEAT_SECONDS = 0.5
_LONGEST_SILENCE_SECONDS = 660


@dataclass
class LiveTurn:
    flow: http.HTTPFlow
    turn: Turn
    capture: FlowCapture
    service: Service
    forwarder: forward.Forwarder
    last_heard: float = field(default_factory=time.monotonic)
    _first: tuple[http.Response | None, list[bytes]] = field(default_factory=lambda: (None, []))
    """The first attempt's answer, and its bytes as they came."""
    _is_streamed: bool = False
    _has_failed: bool = False

    def __post_init__(self) -> None:
        self._client_headers, self.client_path = self.flow.request.headers.fields, self.flow.request.path

    @property
    def is_blocked(self) -> bool:
        return self.turn.is_blocked

    @property
    def is_broken(self) -> bool:
        return self.turn.attempts[-1].stream.is_broken

    def attach(self) -> None:
        self.turn.can_wait = True

    def send(self, plan: Plan) -> None:
        """Each attempt starts from the client's own request, so that nothing of another target's stays in it."""
        request, capture = self.flow.request, self.capture
        request.headers.fields, request.path, request.raw_content = self._client_headers, self.client_path, capture.raw
        channel = plan.destination.channel
        self.forwarder.point(self.flow, channel, plan.credential, channel.path + plan.path)
        request.headers["accept-encoding"] = "identity"
        if plan.target.profile.lowers_tools and self.service.engine.planner.repairs:
            request.headers.pop(LITE_HEADER, None)
        if (content := plan.content) is not None:
            forward.set_body(request, content)
        if plan.is_to_be_compressed:
            request.encode("zstd")
        capture.received, self._is_streamed, self._has_failed = [], False, False

    def take_headers(self, response: http.Response) -> None:
        turn, attempt = self.turn, self.turn.attempts[-1]
        attempt.status, self.last_heard = response.status_code, time.monotonic()
        turn.entry.request_id = response.headers.get("x-request-id") or response.headers.get("x-ds-trace-id", "")
        if attempt.plan.credential.key:
            forward.drop_sensitive(response.headers)  # They belong to the channel's account, not the client's.
        response.headers.update(turn.headers)
        self._is_streamed = bool(attempt.plan.request.body.get("stream")) and forward.can_stream(response)
        if self._is_streamed:
            forward.unframe(response, self.flow.request)
            response.stream = self._feed_without_waiting

    def feed(self, chunk: bytes) -> bytes:
        self.capture.received.append(chunk)
        self.last_heard = time.monotonic()
        try:
            return self._noted(self.turn.feed(chunk))
        except Exception as error:
            logger.exception("relaycore failed on a stream")
            self.turn.attempts[-1].fail(f"internal fault: {type(error).__name__}")
            return b""

    def seconds_to_tick(self) -> float | None:
        if self.turn.is_decided or time.monotonic() - self.last_heard > _LONGEST_SILENCE_SECONDS:
            return None
        if self.turn.attempts[-1].plan.repaired.summary:
            return _HEARTBEAT_SECONDS  # The client sees nothing of a summary until it is whole.
        return None if self.turn.is_committed else _HOLD_SECONDS

    def tick(self) -> bytes | None:
        attempt = self.turn.attempts[-1]
        if self.turn.is_decided:
            return None
        heartbeat = attempt.stream.keep_alive() if attempt.plan.repaired.summary else b""
        return self._noted(self.turn.release() + heartbeat)

    def connection_failed(self, reason: str, was_reached: bool) -> None:
        attempt = self.turn.attempts[-1]
        where = f"channel {attempt.plan.destination.channel.name} at {attempt.plan.url}"
        attempt.is_unreachable, self._has_failed = not was_reached, True
        if was_reached:
            attempt.fail(f"the connection to {where} broke: {self.turn.redactor.text(reason)}", "upstream_cut")
        else:
            attempt.fail(f"{where} cannot be reached: {self.turn.redactor.text(reason)}", "upstream_unreachable")

    async def advance(self) -> bool:
        turn, flow = self.turn, self.flow
        try:
            if flow.response and not (self._is_streamed or self._has_failed):
                self._take_whole(flow.response)
            if len(turn.attempts) == 1:
                self._first = flow.response, self.capture.received
            if plan := await self.service.engine.advance(turn):
                self.send(plan)
                return True
        except Exception as error:
            logger.exception("relaycore failed on a response")
            turn.is_decided, turn.shown = True, None
            turn.attempts[-1].fail(f"internal fault: {type(error).__name__}")
        if not turn.is_committed:
            self._answer()
        return False

    def last_events(self) -> bytes:
        return self._noted(self.turn.last_events())

    def _answer(self) -> None:
        turn, flow = self.turn, self.flow
        if turn.shown and turn.shown is not turn.attempts[-1]:
            self.send(turn.shown.plan)  # So that a dump shows the request that this error belongs to.
            redact.redact_sent(flow)
            flow.response, self.capture.received = self._first
        elif self._is_streamed and not turn.attempts[-1].error:
            return
        if reply := turn.reply():
            flow.response = forward.with_reply(flow.response, reply)
        if flow.response:
            for name in ("x-relay-healed", "x-relay-failover"):
                flow.response.headers.pop(name, None)
            flow.response.headers.update(turn.headers)

    def _take_whole(self, response: http.Response) -> None:
        attempt = self.turn.attempts[-1]
        try:
            raw, encoding = response.raw_content or b"", response.headers.get("content-encoding", "")
            body = decode_body(raw, encoding) if encoding in ("gzip", "zstd") else response.content or b""
        except (RelayError, ValueError) as error:
            attempt.fail(f"the upstream's answer cannot be decoded: {error}")
        else:
            self.capture.received.append(body)
            attempt.take_whole(body)

    def _feed_without_waiting(self, chunk: bytes) -> list[bytes]:
        """mitmproxy's own streaming, where `resend` is not at work, as in a client replay."""
        restored = self.feed(chunk)
        if self.turn.is_blocked:
            self.service.engine.conclude(self.turn)
            restored += self.last_events()
        return [restored] if restored else []  # An empty chunk would end an HTTP/1 body.

    def _noted(self, sent: bytes) -> bytes:
        if sent:
            self.capture.sent.append(sent)
        return sent
