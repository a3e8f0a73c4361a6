"""The HTTP hooks. mitmproxy forwards a request whose hook raised, so nothing here may raise."""

import logging
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from mitmproxy import connection, ctx, http, tls
from mitmproxy.flow import Flow

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import Client, Redactor
from relaycore.core.wire.errors import RelayError, SettingError
from relaycore.core.wire.text import printable
from relaycore.mitm import dumps, front, gate, internals, messages, options, redact, replays, rows
from relaycore.mitm.recorder import Service
from relaycore.mitm.relayed import RelayedFlow, after_the_answer
from relaycore.mitm.websocket import SocketFlows, SocketServer
from relaycore.proxy.endpoints import Endpoint, EndpointHandler, Forward, Handling, endpoint_of, uses_stored_prompt
from relaycore.proxy.search.tool import SearchContext, new_page_cache
from relaycore.proxy.transport import HttpTransport
from relaycore.proxy.turn.ports import post_to
from relaycore.proxy.turn.turn import CLIENT_LEFT, Ending

logger = logging.getLogger("relaycore")

_NOT_RECORDED = RelayError("No recorded flow matches this request, and a server replay stays offline.", "not_recorded")


class Flows:
    def __init__(self) -> None:
        self.service: Service | None = None
        self.gate = gate.Gate()
        self.transport = HttpTransport(own_ports=internals.own_ports)
        self._pages = new_page_cache()
        self._relayed: dict[str, RelayedFlow] = {}
        self._socket_flows = SocketFlows(self._relayed, self.transport)
        self._sockets = SocketServer(self._socket_flows)
        self._waiting_replays: dict[str, http.Response | None] = {}

    def replace_service(self, service: Service) -> None:
        """Use new settings, or raise a `SettingError`. Turns in flight finish under those that they began with."""
        self.transport.use(options.current_connection_options(service.engine.settings))
        old, self.service = self.service, service
        self._retire(old)

    def shut_down(self) -> None:
        for relayed in list(self._relayed.values()):
            self._finish(relayed.flow, "the relay stopped")
        self._sockets.close()
        for saved in internals.har_flows():
            saved.set_state(saved.get_state())  # The HAR writer reads the flow itself.

    def load(self, loader: object) -> None:
        internals.watch_screen(self._note_change)

    def configure(self, updated: set[str]) -> None:
        if self.service and updated & options.CONNECTION_OPTIONS:
            try:
                self.transport.use(options.current_connection_options(self.service.engine.settings))
            except SettingError as error:
                logger.error("relaycore: %s", error)

    async def done(self) -> None:
        await self.transport.close()

    def http_connect(self, flow: http.HTTPFlow) -> None:
        try:
            self.gate.admit(flow)
        except RelayError as error:
            messages.answer(flow, error)

    def client_connected(self, client: connection.Client) -> None:
        front.enable_large_reads(client)

    def client_disconnected(self, client: connection.Client) -> None:
        self.gate.forget(client)

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        client, address = data.context.client, data.context.server.address
        if self.service and address and not gate.is_reverse(client) and self.gate.is_admitted(client):
            data.ignore_connection = not self.service.engine.router.channels_at(*address[:2])

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        client = Client.from_headers(messages.headers_of(flow.request))
        secrets = (client.key, client.chatgpt_account, self.gate.token)
        redact.redact_when_saved(
            flow, self.service.engine.keys.redactor(*secrets) if self.service else Redactor(secrets)
        )
        if self.service and internals.is_on_screen():
            with suppress(RelayError):
                redact.add_secret_names(
                    flow, _secret_names(gate.addressed_channels(self.service.engine.router, flow) or [])
                )
        redact.hide(flow)

    async def request(self, flow: http.HTTPFlow) -> None:
        if not flow.live or replays.was_reverted(flow):
            return  # Read from a file, or not to be sent after all.
        try:
            redact.reveal(flow)
            await self._route(flow)
        except RelayError as error:
            self._refuse(flow, error)
        except Exception as error:
            logger.exception("relaycore failed on a request")
            self._refuse(flow, RelayError(f"Internal fault: {type(error).__name__}: {error}", "relay_fault"))

    async def responseheaders(self, flow: http.HTTPFlow) -> None:
        # A replay is sent only now, so that the addons after this one have had their say.
        if flow.id in self._waiting_replays and self._waiting_replays.pop(flow.id) is flow.response:
            await self._relayed[flow.id].serve_whole(self.transport)
        redact.redact_sent(flow)
        if response := flow.response:  # mitmproxy would hold a stream back until it ends.
            response.stream = response.stream or "text/event-stream" in response.headers.get("content-type", "")

    def response(self, flow: http.HTTPFlow) -> None:
        self._sockets.note_response(flow)
        self._finish(flow, None)
        redact.redact_ended(flow)
        replays.make_readable(flow)

    def error(self, flow: http.HTTPFlow) -> None:
        redact.redact_sent(flow)
        self._waiting_replays.pop(flow.id, None)
        reason, relayed = flow.error.msg if flow.error else "unknown", self._relayed.get(flow.id)
        if relayed:
            relayed.undo_kill()
            reason = CLIENT_LEFT if relayed.is_replay else reason
        attempt = relayed.turn.attempt if relayed and relayed.turn else None
        # mitmproxy reports its own timeout as the client's leaving.
        if attempt and attempt.timing.silent_for > 0.9 * ctx.options.tcp_timeout:
            reason = f"the upstream was silent for {ctx.options.tcp_timeout} seconds (tcp_timeout)"
        elif not flow.client_conn.connected or reason.startswith(("Client disconnected", "stream reset by client")):
            reason = CLIENT_LEFT
        self._finish(flow, reason)
        redact.redact_ended(flow)
        replays.make_readable(flow)

    def _note_change(self, flow: Flow) -> None:
        if relayed := self._relayed.get(flow.id):
            relayed.stop_if_changed()
        elif isinstance(flow, http.HTTPFlow) and rows.refresh(flow):
            internals.redraw(flow)

    async def _route(self, flow: http.HTTPFlow) -> None:
        request, is_from_socket = flow.request, flow.id in self._socket_flows.bodies
        if not (flow.is_replay or is_from_socket):
            self.gate.admit(flow)
        if not (service := self.service):
            raise RelayError("The relay's settings are not valid; see its log.", "bad_settings")
        is_own_replay = bool(flow.is_replay and dumps.KEY in flow.metadata)
        addressed = [] if is_own_replay else gate.addressed_channels(service.engine.router, flow)
        if addressed is None:
            return
        redact.add_secret_names(flow, _secret_names(addressed))
        gate.refuse_browsers(request)
        if request.headers.get("upgrade", "").lower() == "websocket":
            await self._route_upgrade(flow, service)
            return
        endpoint = endpoint_of(request.method, gate.path_of(request))
        if is_own_replay:
            endpoint = replays.endpoint_of_saved(flow)
        if endpoint.handling is Handling.TURN:
            await self._route_turn(flow, service, addressed, endpoint)
        else:
            await self._route_other(flow, service, addressed, endpoint)
        relayed = self._relayed.get(flow.id)
        if ctx.options.server_replay:
            messages.answer(flow, _NOT_RECORDED)  # The replay addon runs next, and replaces this if it has a match.
        elif relayed and flow.is_replay:
            # Any response keeps mitmproxy from dialling. This one is gone again by `responseheaders`.
            self._waiting_replays[flow.id] = flow.response = http.Response.make(HTTPStatus.PROCESSING.value)
        elif relayed and not is_from_socket and not front.take_over(flow, partial(relayed.start, self.transport)):
            raise RelayError("The client has left, or this mitmproxy is not one that the relay knows.", "relay_fault")

    async def _route_upgrade(self, flow: http.HTTPFlow, service: Service) -> None:
        # `proxyauth` would ask each of the socket's turns for a password that it has already taken from the upgrade.
        can_serve = service.engine.settings.options.websocket and not (flow.is_replay or ctx.options.proxyauth)
        if not (can_serve and gate.opens_socket(flow.request)):
            raise RelayError("This WebSocket is not relayed; use HTTP.", "upgrade_required", status=426)
        await self._sockets.take(flow)
        redact.redact_sent(flow)

    async def _route_turn(
        self, flow: http.HTTPFlow, service: Service, addressed: list[Channel], endpoint: Endpoint
    ) -> None:
        relayed = self._relayed[flow.id] = RelayedFlow(flow, service)
        parsed = self._socket_flows.bodies.get(flow.id)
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
            await self._route_other(flow, service, addressed, endpoint)

    async def _route_other(
        self, flow: http.HTTPFlow, service: Service, addressed: list[Channel], endpoint: Endpoint
    ) -> None:
        request, incoming = flow.request, messages.incoming_of(flow.request)
        redact.hide(flow)
        context = SearchContext(self.transport, service.recorder.report_search, self._pages)
        others = EndpointHandler(service.engine, incoming, addressed, None if ctx.options.server_replay else context)
        outcome = await others.route(endpoint, request.query)
        if not isinstance(outcome, Forward):
            flow.response = messages.whole_response(outcome)
            return
        channel, path = outcome.channel, request.path.partition("?")[0]
        if endpoint.handling in (Handling.TURN, Handling.REPAIRED, Handling.BY_RESPONSE):
            path = f"{channel.path}/responses/{endpoint.rest}".rstrip("/")
        elif gate.is_reverse(flow.client_conn):
            path = channel.path + gate.path_below_base(request)
        elif channel not in addressed:
            path = channel.path + path.removeprefix(addressed[0].path if addressed else "")
        relayed = self._relayed[flow.id] = RelayedFlow(flow, service)
        relayed.propose(post_to(channel, outcome.credential, path, incoming, outcome.content), outcome.credential)

    def _refuse(self, flow: http.HTTPFlow, error: RelayError) -> None:
        messages.answer(flow, error)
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
        self._retire(relayed.service)

    def _retire(self, service: Service | None) -> None:
        if (
            service
            and service is not self.service
            and all(one.service is not service for one in self._relayed.values())
        ):
            after_the_answer(service.close_in_background)  # After the reports that are waiting.


def _secret_names(addressed: list[Channel]) -> list[str]:
    return [name for one in addressed if one.provider for name in one.provider.own_names]
