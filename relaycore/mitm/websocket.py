"""End the clients' WebSockets in a server inside this process.

mitmproxy's own WebSocket layer takes quadratic time over a large frame, and keeps every message. So it only passes
the bytes on, to a port on loopback that serves nobody without a ticket from an admitted upgrade.
"""

import asyncio
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from aiohttp import WSMsgType, web
from cachetools import LRUCache, TTLCache
from mitmproxy import connection, ctx, http
from mitmproxy.flow import Error
from mitmproxy.proxy.commands import StartHook
from mitmproxy.proxy.layers import http as hooks

from relaycore.config.routing.channels import Pairs
from relaycore.config.routing.credentials import ClientIdentity
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.items import digest
from relaycore.core.wire.limits import MAX_BODY_BYTES
from relaycore.core.wire.websocket import REASONING_INCLUDED
from relaycore.mitm import fake_server
from relaycore.mitm.fake_server import response_of
from relaycore.mitm.relayed import RelayedFlow
from relaycore.proxy.turn.ports import Receiver
from relaycore.proxy.turn.turn import Ending, Turn
from relaycore.proxy.websocket import ParsedBody, SocketSession, new_history_cache

_HOST = "127.0.0.1"
_TICKET_HEADER = "x-relay-ticket"
_TICKET_SECONDS = 60
_EXPIRED_SECONDS = 10
_HANDSHAKE_HEADERS = ("connection", "upgrade", "sec-websocket-")
_BODY_HEADERS = ("content-", "transfer-encoding", "expect")


class SocketServer:
    """Serves the WebSockets. Each turn on one becomes a flow, which every hook and addon sees like any other."""

    def __init__(self, relayed: Mapping[str, RelayedFlow]) -> None:
        self._relayed, self._histories = relayed, new_history_cache()
        self.bodies: dict[str, ParsedBody | None] = {}
        """By flow, for each running turn. A parsed body stands in for the flow's own, which is then empty."""
        self._tickets: TTLCache[str, http.HTTPFlow] = TTLCache(1024, _TICKET_SECONDS)
        self._expired: TTLCache[str, bool] = TTLCache(1024, _EXPIRED_SECONDS)
        self._counts_reasoning: LRUCache[str, bool] = LRUCache(1024)
        """For each owner, whether the upstream's last answer said that its usage includes earlier reasoning."""
        self._listener: asyncio.Server | None = None
        self._starting = asyncio.Lock()
        self._serving: set[asyncio.Task[object]] = set()

    def note_turn(self, turn: Turn, ending: Ending, response: http.Response | None) -> None:
        """Remember what Codex reads only in the answer to an upgrade, such as that its token has expired."""
        if response and response.status_code == 401 and turn.client.chatgpt_account:
            self._expired[digest(turn.client.key)] = True
        elif response and ending is Ending.COMPLETED:
            self._counts_reasoning[turn.owner] = REASONING_INCLUDED in response.headers

    def note_response(self, flow: http.HTTPFlow) -> None:
        if _TICKET_HEADER in flow.request.headers:
            flow.websocket = None  # Or the addons that save and show flows would wait for its messages.

    async def accept(self, flow: http.HTTPFlow) -> None:
        """Point an admitted upgrade at this server. Its keys stay behind, for the requests that its frames become."""
        if digest(ClientIdentity.from_headers(flow.request.headers).key) in self._expired:
            raise RelayError("The upstream has just refused this login's token.", "token_expired", status=401)
        async with self._starting:
            self._listener = self._listener or await asyncio.get_running_loop().create_server(
                web.Server(self._serve, access_log=None), _HOST, 0
            )
        request, ticket = flow.request, secrets.token_urlsafe()
        upgrade = self._tickets[ticket] = http.HTTPFlow(flow.client_conn, flow.server_conn)
        upgrade.request = request.copy()
        for name in [name for name in request.headers if not name.lower().startswith(_HANDSHAKE_HEADERS)]:
            del request.headers[name]
        address = _HOST, self._listener.sockets[0].getsockname()[1]
        request.scheme, (request.host, request.port) = "http", address
        request.headers.update({"host": _HOST, _TICKET_HEADER: ticket})
        flow.server_conn = connection.Server(address=address)
        fake_server.pass_bytes_on(flow)

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        for task in self._serving:
            task.cancel()

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        if not (upgrade := self._tickets.pop(request.headers.get(_TICKET_HEADER, ""), None)):
            raise web.HTTPForbidden
        # Compression would cost more time than it saves between programs on one machine.
        socket = web.WebSocketResponse(compress=False, max_msg_size=MAX_BODY_BYTES, decode_text=False)
        headers = _headers_of_turns(upgrade.request)
        if self._counts_reasoning.get(ClientIdentity.from_headers(headers).owner):
            socket.headers[REASONING_INCLUDED] = "true"
        await socket.prepare(request)

        async def send(event: bytes) -> None:
            with suppress(ConnectionError):  # The client has left, and the receive loop below will end.
                await socket.send_frame(event, WSMsgType.TEXT)

        session = SocketSession(headers, send, partial(self._post, upgrade), self._histories)
        self._serving.add(request.task)
        try:
            while await _pass_on_frame(socket, session):
                pass
        finally:
            self._serving.discard(request.task)
            await session.close()
        return socket

    async def _post(
        self, upgrade: http.HTTPFlow, headers: Mapping[str, str], content: ParsedBody | bytes, receiver: Receiver
    ) -> None:
        """Run one turn of the socket that `upgrade` opened. Raises a `RelayError` if the answer breaks off."""
        flow = _new_flow(upgrade, headers, content if isinstance(content, bytes) else b"")
        self.bodies[flow.id] = None if isinstance(content, bytes) else content
        reason: str | None = "Client disconnected."
        try:
            await _fire(hooks.HttpRequestHeadersHook(flow))
            await _fire(hooks.HttpRequestHook(flow))
            if flow.error:
                reason = flow.error.msg
            elif response := flow.response:  # The relay has refused it, or another addon has answered.
                await _HookedReceiver(flow, receiver).announce(response)
                await receiver.send(response.get_content(strict=False) or b"")
                await receiver.end()
                reason = None
            else:
                reason = await self._relayed[flow.id].serve(_HookedReceiver(flow, receiver))
        finally:
            del self.bodies[flow.id]
            if reason:
                flow.error = flow.error or Error(reason)
            elif flow.response:
                flow.response.timestamp_end = time.time()
            last = hooks.HttpErrorHook(flow) if reason else hooks.HttpResponseHook(flow)
            await asyncio.shield(ctx.master.addons.handle_lifecycle(last))
            flow.live = False
        if reason:
            raise RelayError(reason, "upstream_cut", status=502)


class _HookedReceiver:
    """Wraps a receiver, and fires the `responseheaders` hook that addons expect before the body."""

    def __init__(self, flow: http.HTTPFlow, receiver: Receiver) -> None:
        self._flow, self._receiver = flow, receiver
        self.send, self.end = receiver.send, receiver.end

    async def begin(self, status: int, headers: Pairs) -> None:
        await self.announce(response_of(status, headers))

    async def announce(self, response: http.Response) -> None:
        self._flow.response = response
        await _fire(hooks.HttpResponseHeadersHook(self._flow))
        headers = tuple((name.lower(), value) for name, value in response.headers.items())
        await self._receiver.begin(response.status_code, headers)


def _new_flow(upgrade: http.HTTPFlow, headers: Mapping[str, str], content: bytes) -> http.HTTPFlow:
    server = connection.Server(address=(upgrade.request.host, upgrade.request.port))
    flow = http.HTTPFlow(upgrade.client_conn, server, live=True)
    request = flow.request = upgrade.request.copy()
    request.method, request.headers, request.timestamp_start = "POST", http.Headers(), time.time()
    request.headers.update(headers)
    request.content = content
    return flow


async def _fire(hook: StartHook) -> None:
    await ctx.master.addons.handle_lifecycle(hook)
    await hook.args()[0].wait_for_resume()


async def _pass_on_frame(socket: "web.WebSocketResponse[bool]", session: SocketSession) -> bool:
    """Pass one frame to the session. A separate function, so that no large frame stays in memory while idle."""
    message = await socket.receive()
    if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
        return False
    await session.receive(message.data)
    return True


def _headers_of_turns(upgrade: http.Request) -> dict[str, str]:
    given = {name.lower(): value for name, value in upgrade.headers.items()}
    headers = {name: value for name, value in given.items() if not name.startswith(_HANDSHAKE_HEADERS + _BODY_HEADERS)}
    betas = [one.strip() for one in headers.pop("openai-beta", "").split(",")]
    if others := [one for one in betas if one and not one.startswith("responses_websockets")]:
        headers["openai-beta"] = ", ".join(others)
    return headers | {"content-type": "application/json", "accept": "text/event-stream"}
