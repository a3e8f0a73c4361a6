"""The HTTP hooks. mitmproxy forwards a request whose hook raised, so nothing here may raise."""

import json
import logging
import os
from contextlib import suppress
from urllib.parse import urlsplit

from cachetools import LRUCache
from mitmproxy import connection, ctx, http, tls
from mitmproxy.flow import Flow

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import ClientIdentity, Redactor
from relaycore.core.wire.errors import FOR_THE_USER, RelayError, SettingError, internal_fault
from relaycore.core.wire.text import printable
from relaycore.mitm import dumps, fake_server, gate, internals, options, redact, replays, screen
from relaycore.mitm.relayed import RelayedFlow, after_the_answer, headers_of, incoming_of
from relaycore.mitm.reload import Reloader, Runtime
from relaycore.mitm.websocket import SocketServer
from relaycore.proxy.endpoints import Endpoint, EndpointHandler, Forward, Handling, endpoint_of, uses_stored_prompt
from relaycore.proxy.search.tool import SearchContext, new_page_cache
from relaycore.proxy.transport import HttpTransport
from relaycore.proxy.turn.ports import JSON, ClientReply, post_to
from relaycore.proxy.turn.turn import Ending

logger = logging.getLogger("relaycore")

_NOT_RECORDED = RelayError("No recorded flow matches this request, and a server replay stays offline.", "not_recorded")


class Flows:
    """The addon that admits, routes and ends each flow."""

    def __init__(self, reloader: Reloader) -> None:
        self.runtime: Runtime | None = None
        self.gate = gate.Gate()
        self._transport = HttpTransport(own_ports=internals.own_ports)
        self._reloader, self._pages = reloader, new_page_cache()
        self._relayed: dict[str, RelayedFlow] = {}
        self._sockets = SocketServer(self._relayed)
        self._uncovered: LRUCache[tuple[str, int], bool] = LRUCache(4096)

    def replace_runtime(self, runtime: Runtime) -> None:
        """Use new settings, or raise a `SettingError`. Turns in flight finish under those that they began with."""
        self._transport.use(options.current_connection_options(runtime.settings))
        old, self.runtime = self.runtime, runtime
        if old:
            old.engine.successor = runtime.engine
            self._retire(old)

    def shut_down(self) -> None:
        for relayed in list(self._relayed.values()):
            self._finish(relayed.flow, "the relay stopped")
        self._sockets.close()
        for saved in internals.har_flows():
            saved.set_state(saved.get_state())  # The HAR writer bypasses `get_state`, so redact the flow itself.

    def load(self, loader: object) -> None:
        internals.watch_screen(self._note_change)

    def configure(self, updated: set[str]) -> None:
        if self.runtime and updated & options.CONNECTION_OPTIONS:
            try:
                self._transport.use(options.current_connection_options(self.runtime.settings))
            except SettingError as error:
                logger.error("relaycore: %s", error)

    async def done(self) -> None:
        await self._transport.close()

    def http_connect(self, flow: http.HTTPFlow) -> None:
        try:
            self.gate.admit(flow)
        except RelayError as error:
            _answer_with(flow, error)

    def client_connected(self, client: connection.Client) -> None:
        fake_server.enable_large_reads(client)

    def client_disconnected(self, client: connection.Client) -> None:
        self.gate.forget(client)

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        client, address = data.context.client, data.context.server.address
        if self.runtime and address and not gate.is_reverse(client) and self.gate.is_admitted(client):
            router, (host, port) = self.runtime.router, address[:2]
            data.ignore_connection = not router.channels_at(host, port)
            if data.ignore_connection and (kind := router.kind_at(f"https://{host}:{port}")):
                self._warn_uncovered(host, port, f"traffic for {host}", f"kind={kind}")

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        client = ClientIdentity.from_headers(headers_of(flow.request))
        secrets = (client.key, client.chatgpt_account, self.gate.token)
        redact.redact_when_saved(flow, self.runtime.keys.redactor(*secrets) if self.runtime else Redactor(secrets))
        if self.runtime and internals.is_on_screen():
            with suppress(RelayError):
                _add_secret_names(flow, gate.addressed_channels(self.runtime.router, flow) or [])
        redact.hide(flow)

    async def request(self, flow: http.HTTPFlow) -> None:
        if not flow.live or replays.was_reverted(flow):
            return  # The flow was loaded from a file, or is a replay that the user reverted.
        try:
            redact.reveal(flow)
            await self._route(flow)
        except RelayError as error:
            self._refuse(flow, error)
        except Exception as error:
            logger.exception("relaycore failed on a request")
            self._refuse(flow, internal_fault(error))

    async def responseheaders(self, flow: http.HTTPFlow) -> None:
        # A replay is sent only now, so that the addons after this one have had their say.
        if relayed := self._relayed.get(flow.id):
            await relayed.serve_replay()
        redact.redact_sent(flow)
        if response := flow.response:  # Stream events, or mitmproxy would buffer them until the end.
            response.stream = response.stream or "text/event-stream" in response.headers.get("content-type", "")

    def response(self, flow: http.HTTPFlow) -> None:
        self._sockets.note_response(flow)
        self._finish(flow, None)
        redact.redact_ended(flow)
        replays.make_readable(flow)

    def error(self, flow: http.HTTPFlow) -> None:
        redact.redact_sent(flow)
        if relayed := self._relayed.get(flow.id):
            self._finish(flow, relayed.take_error())
        redact.redact_ended(flow)
        replays.make_readable(flow)

    def _note_change(self, flow: Flow) -> None:
        if relayed := self._relayed.get(flow.id):
            relayed.stop_if_changed()
        elif isinstance(flow, http.HTTPFlow) and screen.refresh_row(flow):
            internals.redraw(flow)

    async def _route(self, flow: http.HTTPFlow) -> None:
        request, is_from_socket = flow.request, flow.id in self._sockets.bodies
        if not (flow.is_replay or is_from_socket):
            self.gate.admit(flow)
        if not (runtime := self.runtime):
            raise RelayError("The relay's settings are not valid; see its log.", "bad_settings")
        if gate.is_probe(flow):
            flow.response = _whole_response(ClientReply(200, JSON, json.dumps(self._status(runtime)).encode()))
            return
        is_own_replay = bool(flow.is_replay and dumps.KEY in flow.metadata)
        addressed = [] if is_own_replay else gate.addressed_channels(runtime.router, flow)
        if addressed is None:
            if not flow.is_replay and (gate.is_turn(request) or gate.opens_socket(request)):
                base = request.url.partition("?")[0].rstrip("/").removesuffix("/responses")
                what = f"a Responses request for {urlsplit(base).netloc}"
                self._warn_uncovered(request.host, request.port, what, f"kind=generic url={base}")
            return
        _add_secret_names(flow, addressed)
        gate.refuse_browsers(request)
        if request.headers.get("upgrade", "").lower() == "websocket":
            await self._route_upgrade(flow, runtime)
            return
        path = gate.path_of(request)
        endpoint = replays.endpoint_of_saved(path) if is_own_replay else endpoint_of(request.method, path)
        if endpoint.handling is Handling.TURN:
            await self._route_turn(flow, runtime, addressed, endpoint)
        else:
            await self._route_other(flow, runtime, addressed, endpoint)
        relayed = self._relayed.get(flow.id)
        if ctx.options.server_replay:
            _answer_with(flow, _NOT_RECORDED)  # The replay addon runs next, and replaces this if it has a match.
        elif relayed and flow.is_replay:
            relayed.hold_replay()
        elif relayed and not is_from_socket and not fake_server.take_over(flow, relayed.start):
            raise RelayError("The client has left, or this mitmproxy is not one that the relay knows.", "relay_fault")

    def _warn_uncovered(self, host: str, port: int, what: str, fields: str) -> None:
        """Warn once for each host whose turns pass the relay by in regular mode."""
        if (host, port) not in self._uncovered:
            self._uncovered[host, port] = True
            advice = f"To have it repaired, add to relay_channel in mitm.conf: name=NAME {fields}"
            warning = printable(f"{what} is passed on as it is, since no channel covers it. {advice}", 500)
            logger.warning("warning: %s", warning, extra=FOR_THE_USER)

    def _status(self, runtime: Runtime) -> dict[str, object]:
        """Tell `install`, `status` and `doctor` which relay this is, and what is wrong with it."""
        keyless = filter(runtime.keys.lacks_key, runtime.router.channels.values())
        return {
            "pid": os.getpid(),
            "home": str(runtime.settings.home),
            "missing_keys": {one.name: one.key_source for one in keyless},
            "settings_problem": runtime.keys.redactor().text(self._reloader.problem),
            "needs_restart": self._reloader.needs_restart,
        }

    async def _route_upgrade(self, flow: http.HTTPFlow, runtime: Runtime) -> None:
        # `proxyauth` would ask each of the socket's turns for a password that it has already taken from the upgrade.
        can_serve = runtime.settings.options.websocket and not (flow.is_replay or ctx.options.proxyauth)
        if not (can_serve and gate.opens_socket(flow.request)):
            raise RelayError("This WebSocket is not relayed; use HTTP.", "upgrade_required", status=426)
        await self._sockets.accept(flow)
        redact.redact_sent(flow)

    async def _route_turn(
        self, flow: http.HTTPFlow, runtime: Runtime, addressed: list[Channel], endpoint: Endpoint
    ) -> None:
        relayed = self._relayed[flow.id] = RelayedFlow(flow, runtime, self._transport)
        parsed = self._sockets.bodies.get(flow.id)
        try:
            await relayed.begin_turn(addressed, endpoint.rest, parsed)
        except RelayError as error:
            runner = relayed.runner
            if parsed or error.param != "model" or not (runner and uses_stored_prompt(runner.turn.incoming)):
                raise
            # A stored prompt names the model, so the request is passed on as it is.
            runner.discard()
            del self._relayed[flow.id]
            redact.reveal(flow)
            await self._route_other(flow, runtime, addressed, endpoint)

    async def _route_other(
        self, flow: http.HTTPFlow, runtime: Runtime, addressed: list[Channel], endpoint: Endpoint
    ) -> None:
        request, incoming = flow.request, incoming_of(flow.request)
        redact.hide(flow)
        context = SearchContext(self._transport, runtime.recorder.report_search, self._pages)
        handler = EndpointHandler(runtime.engine, incoming, addressed, None if ctx.options.server_replay else context)
        outcome = await handler.route(endpoint, request.query)
        if not isinstance(outcome, Forward):
            flow.response = _whole_response(outcome)
            return
        channel, path = outcome.channel, request.path.partition("?")[0]
        if endpoint.handling in (Handling.TURN, Handling.REPAIRED, Handling.BY_RESPONSE):
            path = f"{channel.path}/responses/{endpoint.rest}".rstrip("/")
        elif gate.is_reverse(flow.client_conn):
            path = channel.path + gate.path_below_base(request)
        elif channel not in addressed:
            path = channel.path + path.removeprefix(addressed[0].path if addressed else "")
        relayed = self._relayed[flow.id] = RelayedFlow(flow, runtime, self._transport)
        relayed.propose(post_to(channel, outcome.credential, path, incoming, outcome.content), outcome.credential)

    def _refuse(self, flow: http.HTTPFlow, error: RelayError) -> None:
        _answer_with(flow, error)
        redact.redact_sent(flow)
        if (relayed := self._relayed.get(flow.id)) and relayed.runner:
            relayed.runner.set_ending(Ending.REFUSED, str(error))
        elif error.status not in (404, 426):
            logger.warning("refused %s: %s", printable(gate.path_of(flow.request), 80), printable(error))

    def _finish(self, flow: http.HTTPFlow, interruption: str | None) -> None:
        """End a flow at `response`, `error` or shut-down. Which of them comes says nothing about success."""
        if not (relayed := self._relayed.pop(flow.id, None)):
            return
        if relayed.task and interruption:
            relayed.task.cancel()
        if relayed.turn:
            self._sockets.note_turn(relayed.turn, relayed.end_turn(interruption).ending, flow.response)
        self._retire(relayed.runtime)

    def _retire(self, runtime: Runtime) -> None:
        if runtime is not self.runtime and all(one.runtime is not runtime for one in self._relayed.values()):
            after_the_answer(runtime.close_in_background)  # Deferred, so that pending turn records come first.


def _add_secret_names(flow: http.HTTPFlow, addressed: list[Channel]) -> None:
    redact.add_secret_names(flow, [name for one in addressed if one.provider for name in one.provider.own_names])


def _answer_with(flow: http.HTTPFlow, error: RelayError) -> None:
    is_codex = ClientIdentity.from_headers(headers_of(flow.request)).is_codex
    flow.response = _whole_response(ClientReply(error.status, JSON, error.body(is_codex)))
    if error.status == 407:
        flow.response.headers["proxy-authenticate"] = 'Basic realm="relaycore"'


def _whole_response(reply: ClientReply) -> http.Response:
    return http.Response.make(reply.status, reply.content, {"content-type": reply.content_type})
