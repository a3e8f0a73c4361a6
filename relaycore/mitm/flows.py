"""The HTTP hooks. mitmproxy forwards a request whose hook raised, so nothing here may raise."""

import asyncio
import logging
import time
from functools import partial
from typing import NamedTuple

from mitmproxy import connection, ctx, http, tls

from relaycore.mitm import dumps, forward, gate, redact
from relaycore.mitm.recorder import TurnRecorder
from relaycore.relay import Engine
from relaycore.relay.turn import Replay
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client, Redactor
from relaycore.wire.errors import RelayError
from relaycore.wire.limits import decode_body
from relaycore.wire.text import printable

logger = logging.getLogger("relaycore")

_NOT_RECORDED = RelayError("No recorded flow matches this request, and a server replay stays offline.", "not_recorded")


class Service(NamedTuple):
    """All that depends on the settings."""

    engine: Engine
    recorder: TurnRecorder

    def close(self) -> None:
        self.engine.history.close()
        self.recorder.close()


class _Live(NamedTuple):
    flow: http.HTTPFlow
    capture: dumps.FlowCapture
    service: Service


class Flows:
    def __init__(self) -> None:
        self.service: Service | None = None
        self.gate = gate.Gate()
        self._forwarder = forward.Forwarder()
        self._live: dict[str, _Live] = {}

    def replace_service(self, service: Service) -> None:
        """Turns in flight finish under the settings that they began with."""
        old, self.service = self.service, service
        self._retire(old)

    def shut_down(self) -> None:
        for live in list(self._live.values()):
            self._finish(live.flow, "the relay stopped")
        for saved in ctx.master.addons.get("savehar").flows:
            saved.set_state(saved.get_state())  # The HAR writer reads the flow itself.

    def http_connect(self, flow: http.HTTPFlow) -> None:
        try:
            self.gate.admit(flow)
        except RelayError as error:
            forward.answer(flow, error)

    def http_connect_upstream(self, flow: http.HTTPFlow) -> None:
        self._forwarder.log_in_to_proxy(flow)

    def client_disconnected(self, client: connection.Client) -> None:
        self.gate.forget(client)

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        client, address = data.context.client, data.context.server.address
        if self.service and address and not gate.is_reverse(client) and self.gate.is_admitted(client):
            data.ignore_connection = not self.service.engine.router.channels_at(*address[:2])

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        client = Client.from_headers(flow.request.headers)
        secrets = (client.key, client.chatgpt_account, self.gate.token)
        redact.redact_when_saved(
            flow, self.service.engine.keys.redactor(*secrets) if self.service else Redactor(secrets)
        )

    async def request(self, flow: http.HTTPFlow) -> None:
        if not flow.live:
            return  # Read from a file.
        try:
            await self._route(flow)
        except RelayError as error:
            self._refuse(flow, error)
        except Exception as error:
            logger.exception("relaycore failed on a request")
            self._refuse(flow, RelayError(f"Internal fault: {type(error).__name__}: {error}", "relay_fault"))

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        redact.redact_sent(flow.request)
        if not (response := flow.response):
            return
        if not (live := self._live.get(flow.id)):
            # mitmproxy would hold back other people's streams until they end.
            response.stream = response.stream or "text/event-stream" in response.headers.get("content-type", "")
            return
        capture, turn = live.capture, live.capture.turn
        if turn.replay == "server" or turn.entry.ending:
            return
        capture.upstream_status = response.status_code
        turn.entry.request_id = response.headers.get("x-request-id") or response.headers.get("x-ds-trace-id", "")
        response.headers["x-relay-turn"] = turn.entry.id
        if turn.plan and turn.plan.credential.key:
            forward.drop_sensitive(response.headers)  # They belong to the channel's account, not the client's.
        if turn.streams and forward.can_stream(response):
            forward.unframe(response, flow.request)
            capture.sent = []
            response.stream = partial(_restore_chunk, capture)

    def response(self, flow: http.HTTPFlow) -> None:
        if (
            (live := self._live.get(flow.id))
            and flow.response
            and live.capture.upstream_status
            and live.capture.sent is None
        ):
            _restore_whole(live.capture, flow.response)
        self._finish(flow, None)

    def error(self, flow: http.HTTPFlow) -> None:
        redact.redact_sent(flow.request)
        reason = flow.error.msg if flow.error else "unknown"
        live = self._live.get(flow.id)
        # mitmproxy reports its own timeout as the client's leaving.
        if live and time.monotonic() - live.capture.last_heard > 0.9 * ctx.options.tcp_timeout:
            reason = f"the upstream was silent for {ctx.options.tcp_timeout} seconds (tcp_timeout)"
        elif not flow.client_conn.connected or reason.startswith(("Client disconnected", "stream reset by client")):
            reason = "client"
        self._finish(flow, reason)

    async def _route(self, flow: http.HTTPFlow) -> None:
        request = flow.request
        if not flow.is_replay:
            self.gate.admit(flow)
        if not (service := self.service):
            raise RelayError("The relay's settings are not valid; see its log.", "bad_settings")
        is_own_replay = bool(flow.is_replay and dumps.KEY in flow.metadata)
        addressed = [] if is_own_replay else gate.addressed_channels(service.engine.router, flow)
        if addressed is None:
            return
        gate.refuse_browsers(request)
        if request.headers.get("upgrade", "").lower() == "websocket":
            raise RelayError("WebSocket is not relayed; use HTTP.", "upgrade_required", status=426)
        if gate.is_turn(request):
            await self._route_turn(flow, service, addressed)
        else:
            client, encoding = Client.from_headers(request.headers), request.headers.get("content-encoding", "")
            channel, credential = service.engine.route_other(client, request.raw_content or b"", encoding, addressed)
            path = request.path.partition("?")[0]
            self._forwarder.point(
                flow, channel, credential, path if addressed else channel.path + forward.below_base(path)
            )
        if ctx.options.server_replay:
            forward.answer(flow, _NOT_RECORDED)  # The replay addon runs next, and replaces this if it has a match.

    async def _route_turn(self, flow: http.HTTPFlow, service: Service, addressed: list[Channel]) -> None:
        request = flow.request
        replay: Replay = "server" if ctx.options.server_replay else "client" if flow.is_replay else None
        recorded_owner = dumps.rewind(flow)
        turn = service.engine.begin(Client.from_headers(request.headers), replay, forward.RETRY_MARK in request.query)
        turn.owner = recorded_owner or turn.owner
        raw, encoding = request.raw_content or b"", request.headers.get("content-encoding", "")
        self._live[flow.id] = _Live(flow, dumps.FlowCapture(turn, request.path, raw, encoding), service)

        plan = await service.engine.prepare(turn, raw, encoding, addressed)
        channel = plan.destination.channel
        self._forwarder.point(flow, channel, plan.credential, f"{channel.path}/responses")
        request.headers["accept-encoding"] = "identity"
        if plan.content is not None:
            forward.set_body(request, plan.content)
        elif encoding and encoding not in plan.target.profile.compression:
            forward.set_body(request, decode_body(raw, encoding))

    def _refuse(self, flow: http.HTTPFlow, error: RelayError) -> None:
        forward.answer(flow, error)
        if live := self._live.get(flow.id):
            live.capture.turn.entry.ending, live.capture.turn.entry.error = "refused", str(error)
        elif error.status != 426:
            logger.warning("refused %s: %s", printable(gate.path_of(flow.request), 80), printable(error))

    def _finish(self, flow: http.HTTPFlow, interruption: str | None) -> None:
        """For `response`, `error` and shut-down alike: which of them comes says nothing about success."""
        if not (live := self._live.pop(flow.id, None)):
            return
        turn = live.capture.turn
        if turn.replay == "server" and not turn.entry.ending:
            turn.entry.ending = "replayed" if flow.is_replay else "refused"
        entry = turn.finish(flow.response.status_code if flow.response else 0, interruption)
        is_shown = bool(ctx.master.addons.get("view") or ctx.options.hardump)
        is_saved = bool(ctx.options.save_stream_file)
        if is_shown or is_saved or entry.failed:
            dumps.annotate(flow, live.capture)
        flow.comment = printable(f"{entry.line()} {entry.error}".strip(), 300)
        if entry.failed:
            flow.marked = ":x:"
        live.service.recorder.report(entry, flow, bool(turn.replay))
        if not is_shown:
            # Once the addons after this one have seen it.
            asyncio.get_running_loop().call_later(1 if is_saved else 0, _release, flow)
        self._retire(live.service)

    def _retire(self, service: Service | None) -> None:
        if service and service is not self.service and all(live.service is not service for live in self._live.values()):
            service.close()


def _restore_chunk(capture: dumps.FlowCapture, chunk: bytes) -> list[bytes]:
    capture.received.append(chunk)
    capture.last_heard = time.monotonic()
    try:
        restored = capture.turn.feed(chunk)
    except Exception as error:
        logger.exception("relaycore failed on a stream")
        restored = capture.turn.fail(f"internal fault: {type(error).__name__}")
    if not restored:
        return []  # An empty chunk would end an HTTP/1 body.
    if capture.sent is not None:
        capture.sent.append(restored)
    return [restored]


def _restore_whole(capture: dumps.FlowCapture, response: http.Response) -> None:
    try:
        raw, encoding = response.raw_content or b"", response.headers.get("content-encoding", "")
        capture.received.append(decode_body(raw, encoding) if encoding in ("gzip", "zstd") else response.content or b"")
        reply = capture.turn.reply_to(response.status_code, capture.received[0])
    except (RelayError, ValueError) as error:
        reply = capture.turn.bad_gateway(f"the upstream's answer cannot be decoded: {error}")
    except Exception as error:
        logger.exception("relaycore failed on a response")
        reply = capture.turn.bad_gateway(f"internal fault: {type(error).__name__}")
    if reply:
        forward.replace_response(response, reply, capture.path)


def _release(flow: http.HTTPFlow) -> None:
    """A flow is part of reference cycles, and would hold its megabytes until the next full collection."""
    flow.metadata.pop(dumps.KEY, None)
    flow.request.raw_content = b""
    if flow.response:
        flow.response.stream = False
