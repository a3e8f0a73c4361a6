"""The HTTP hooks. mitmproxy forwards a request whose hook raised, so nothing here may raise."""

import asyncio
import logging
import time
from functools import partial

import orjson
from cachetools import TTLCache
from mitmproxy import connection, ctx, http, tls
from mitmproxy.proxy import layer

from relaycore.mitm import dumps, forward, gate, large_reads, memory, redact, resend
from relaycore.mitm.live import LiveTurn
from relaycore.mitm.service import Service
from relaycore.mitm.websocket import SocketServer
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client, Redactor
from relaycore.socket.lane import ParsedBody
from relaycore.turn import Turn
from relaycore.turn.endpoints import Endpoint, Forward, Handling, OtherRequests, endpoint_of, uses_stored_prompt
from relaycore.turn.plan import ClientRequest
from relaycore.turn.planner import unnamed_thread
from relaycore.turn.turn import Replay
from relaycore.wire.errors import RelayError
from relaycore.wire.text import printable

logger = logging.getLogger("relaycore")

_NOT_RECORDED = RelayError("No recorded flow matches this request, and a server replay stays offline.", "not_recorded")
_REDIRECT_SECONDS = 60


class Flows:
    def __init__(self) -> None:
        self.service: Service | None = None
        self.gate = gate.Gate()
        self._forwarder = forward.Forwarder()
        self._live: dict[str, LiveTurn] = {}
        self._redirected: TTLCache[str, Turn] = TTLCache(64, _REDIRECT_SECONDS)
        self._sockets = SocketServer(self._live)

    def replace_service(self, service: Service) -> None:
        """Turns in flight finish under the settings that they began with."""
        old, self.service = self.service, service
        self._retire(old)

    def shut_down(self) -> None:
        for live in list(self._live.values()):
            self._finish(live.flow, "the relay stopped")
        self._sockets.close()
        for saved in ctx.master.addons.get("savehar").flows:
            saved.set_state(saved.get_state())  # The HAR writer reads the flow itself.

    def running(self) -> None:
        if not resend.IS_SUPPORTED:
            logger.warning("relaycore: this mitmproxy cannot send a request again, so clients get a 307 and do it")

    def next_layer(self, data: layer.NextLayer) -> None:
        resend.install(data, self._live)

    def http_connect(self, flow: http.HTTPFlow) -> None:
        try:
            self.gate.admit(flow)
        except RelayError as error:
            forward.answer(flow, error)

    def http_connect_upstream(self, flow: http.HTTPFlow) -> None:
        self._forwarder.log_in_to_proxy(flow)

    def client_connected(self, client: connection.Client) -> None:
        large_reads.enable(client)

    def client_disconnected(self, client: connection.Client) -> None:
        self.gate.forget(client)

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        client, address = data.context.client, data.context.server.address
        if self.service and address and not gate.is_reverse(client) and self.gate.is_admitted(client):
            data.ignore_connection = not self.service.engine.router.channels_at(*address[:2])

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        client = _client_of(flow.request)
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
        redact.redact_sent(flow)
        if not (response := flow.response):
            return
        if not (live := self._live.get(flow.id)):
            # mitmproxy would hold back other people's streams until they end.
            response.stream = response.stream or "text/event-stream" in response.headers.get("content-type", "")
        elif live.turn.replay != "server" and not live.turn.entry.ending:
            live.take_headers(response)

    async def relay_attempt_ended(self, pause: resend.Pause) -> None:
        pause.sends_again = await pause.driver.advance()

    async def response(self, flow: http.HTTPFlow) -> None:
        if resend.UNREAD in flow.metadata:
            flow.websocket = None  # Or the addons that save and show flows would wait for its messages.
        live = self._live.get(flow.id)
        attempt = live.turn.attempt if live else None
        is_unread = attempt and attempt.status and flow.response and not flow.response.stream
        if live and is_unread and not live.turn.can_wait and await live.advance():
            forward.redirect_to_retry(flow, live.client_path, live.turn.entry.id)
            redact.redact_sent(flow)
            self._redirected[live.turn.entry.id] = self._live.pop(flow.id).turn
        self._finish(flow, None)

    def error(self, flow: http.HTTPFlow) -> None:
        redact.redact_sent(flow)
        self._sockets.own_flows.pop(flow.id, None)
        reason = flow.error.msg if flow.error else "unknown"
        live = self._live.get(flow.id)
        # mitmproxy reports its own timeout as the client's leaving.
        if live and time.monotonic() - live.last_heard > 0.9 * ctx.options.tcp_timeout:
            reason = f"the upstream was silent for {ctx.options.tcp_timeout} seconds (tcp_timeout)"
        elif not flow.client_conn.connected or reason.startswith(("Client disconnected", "stream reset by client")):
            reason = "client"
        self._finish(flow, reason)

    async def _route(self, flow: http.HTTPFlow) -> None:
        request, is_from_socket = flow.request, flow.id in self._sockets.own_flows
        parsed = self._sockets.own_flows.pop(flow.id, None)
        if not (flow.is_replay or is_from_socket):
            self.gate.admit(flow)
        if not (service := self.service):
            raise RelayError("The relay's settings are not valid; see its log.", "bad_settings")
        is_own_replay = bool(flow.is_replay and dumps.KEY in flow.metadata)
        addressed = [] if is_own_replay else gate.addressed_channels(service.engine.router, flow)
        if addressed is None:
            return
        redact.also(flow, [name for one in addressed if one.provider for name in one.provider.own_names])
        gate.refuse_browsers(request)
        if request.headers.get("upgrade", "").lower() == "websocket":
            await self._route_upgrade(flow, service)
            return
        endpoint = endpoint_of(request.method, gate.path_of(request))
        if endpoint.handling is Handling.TURN:
            await self._route_turn(flow, service, addressed, endpoint, parsed)
        else:
            await self._route_other(flow, service, addressed, endpoint)
        if ctx.options.server_replay:
            forward.answer(flow, _NOT_RECORDED)  # The replay addon runs next, and replaces this if it has a match.

    async def _route_upgrade(self, flow: http.HTTPFlow, service: Service) -> None:
        # `proxyauth` would ask each of the socket's turns for a password that it has already taken from the upgrade.
        can_serve = resend.IS_SUPPORTED and not (flow.is_replay or ctx.options.proxyauth)
        if not (can_serve and service.engine.settings["relay_websocket"] and gate.opens_socket(flow.request)):
            raise RelayError("This WebSocket is not relayed; use HTTP.", "upgrade_required", status=426)
        await self._sockets.take(flow)

    async def _route_turn(
        self,
        flow: http.HTTPFlow,
        service: Service,
        addressed: list[Channel],
        endpoint: Endpoint,
        parsed: ParsedBody | None,
    ) -> None:
        request, client = flow.request, _client_of(flow.request)
        replay: Replay = "server" if ctx.options.server_replay else "client" if flow.is_replay else None
        recorded_owner = dumps.rewind(flow)
        earlier = self._redirected.pop(request.query.get(forward.RETRY_MARK, ""), None) if self._redirected else None
        turn = earlier if earlier and earlier.client == client else service.engine.begin(client, replay)
        turn.owner = recorded_owner or turn.owner
        capture = dumps.FlowCapture(request.raw_content or b"", request.headers.get("content-encoding", ""))
        live = self._live[flow.id] = LiveTurn(flow, turn, capture, service, self._forwarder)
        if parsed:
            await self._prepare_parsed(live, parsed, addressed)
        elif turn is not earlier:
            try:
                await service.engine.prepare(turn, capture.raw, capture.encoding, addressed, endpoint.rest)
            except RelayError as error:
                if error.param != "model" or not uses_stored_prompt(capture.raw, capture.encoding):
                    raise
                del self._live[flow.id]
                await self._route_other(flow, service, addressed, endpoint)
                return
        live.send(turn.attempts[-1].plan)

    async def _prepare_parsed(self, live: LiveTurn, parsed: ParsedBody, addressed: list[Channel]) -> None:
        turn, body = live.turn, parsed.body
        thread = turn.client.thread or unnamed_thread(body)
        request = ClientRequest(turn.client, turn.owner, thread, body, parsed.size, None, addressed)
        try:
            await live.service.engine.prepare_parsed(turn, request)
        except Exception:
            live.flow.request.content = orjson.dumps(body)  # For its dump.
            raise

    async def _route_other(
        self, flow: http.HTTPFlow, service: Service, addressed: list[Channel], endpoint: Endpoint
    ) -> None:
        request = flow.request
        others = OtherRequests(service.engine, Client.from_headers(request.headers), addressed)
        encoding = request.headers.get("content-encoding", "")
        outcome = await others.route(endpoint, request.query, request.raw_content or b"", encoding)
        if not isinstance(outcome, Forward):
            flow.response = forward.with_reply(None, outcome)
            return
        channel, path = outcome.channel, request.path.partition("?")[0]
        if endpoint.handling is not Handling.ROUTED:
            path = f"{channel.path}/responses/{endpoint.rest}".rstrip("/")
        elif gate.is_reverse(flow.client_conn):
            path = channel.path + gate.path_below_base(request)
        elif channel not in addressed:
            path = channel.path + path.removeprefix(addressed[0].path if addressed else "")
        self._forwarder.point(flow, channel, outcome.credential, path)
        if outcome.content is not None:
            forward.set_body(request, outcome.content)

    def _refuse(self, flow: http.HTTPFlow, error: RelayError) -> None:
        forward.answer(flow, error)
        if live := self._live.get(flow.id):
            live.turn.entry.ending, live.turn.entry.error = "refused", str(error)
        elif error.status not in (404, 426):
            logger.warning("refused %s: %s", printable(gate.path_of(flow.request), 80), printable(error))

    def _finish(self, flow: http.HTTPFlow, interruption: str | None) -> None:
        """For `response`, `error` and shut-down alike: which of them comes says nothing about success."""
        if not (live := self._live.pop(flow.id, None)):
            return
        turn = live.turn
        if turn.replay == "server" and not turn.entry.ending:
            turn.entry.ending = "replayed" if flow.is_replay else "refused"
        live.service.engine.conclude(turn)
        entry = turn.finish(flow.response.status_code if flow.response else 0, interruption)
        self._sockets.note_status(turn.client, entry.status)
        is_shown = bool(ctx.master.addons.get("view") or ctx.options.hardump)
        is_saved = bool(ctx.options.save_stream_file)
        if is_shown or is_saved or entry.failed:
            dumps.annotate(flow, turn, live.capture)
        flow.comment = printable(f"{entry.line()} {entry.error}".strip(), 300)
        if entry.failed:
            flow.marked = ":x:"
        loop = asyncio.get_running_loop()
        report = partial(live.service.recorder.report, entry, flow, bool(turn.replay))
        if entry.failed or interruption:
            report()
        else:
            loop.call_soon(report)  # The end of the answer goes out first.
        if not is_shown:
            # Once the addons after this one have seen it.
            loop.call_later(1 if is_saved else 0, _release, live)
        self._retire(live.service)

    def _retire(self, service: Service | None) -> None:
        if service and service is not self.service and all(live.service is not service for live in self._live.values()):
            asyncio.get_running_loop().call_soon(service.close)  # After the reports that are waiting.


def _client_of(request: http.Request) -> Client:
    """mitmproxy's headers are searched from the start at every look-up."""
    return Client.from_headers({name.lower(): value for name, value in request.headers.items(multi=True)})


def _release(live: LiveTurn) -> None:
    """A flow is part of reference cycles, and would hold its megabytes until the next full collection."""
    flow, capture = live.flow, live.capture
    flow.metadata.pop(dumps.KEY, None)
    flow.request.raw_content, capture.raw, capture.received, capture.sent = b"", b"", [], []
    live.turn.attempts, live.turn.shown = [], None
    if flow.response:
        flow.response.stream = False
    memory.collect_after_turn()
