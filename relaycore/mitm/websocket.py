"""End the clients' WebSockets in a server inside this process.

mitmproxy's own WebSocket layer takes quadratic time over a large frame, and keeps every message. So it only passes
the bytes on, to a port on loopback that serves nobody without a ticket from an admitted upgrade.
"""

import asyncio
import secrets
from contextlib import suppress
from functools import partial

from aiohttp import WSMsgType, web
from cachetools import LRUCache, TTLCache
from mitmproxy import connection, http

from relaycore.mitm import front
from relaycore.mitm.made_up import MadeUpFlows
from relaycore.routing.credentials import Client
from relaycore.socket.histories import new_histories
from relaycore.socket.session import Session
from relaycore.turn import Turn
from relaycore.wire.codex_headers import REASONING_INCLUDED
from relaycore.wire.errors import RelayError
from relaycore.wire.items import digest
from relaycore.wire.limits import MAX_BODY_BYTES

_HOST = "127.0.0.1"
_TICKET_HEADER = "x-relay-ticket"
_TICKET_SECONDS = 60
_EXPIRED_SECONDS = 10
_OF_THE_HANDSHAKE = ("connection", "upgrade", "sec-websocket-")
_OF_A_BODY = ("content-", "transfer-encoding", "expect")


class SocketServer:
    def __init__(self, flows: MadeUpFlows) -> None:
        self._flows, self._histories = flows, new_histories()
        self._tickets: TTLCache[str, http.HTTPFlow] = TTLCache(1024, _TICKET_SECONDS)
        self._expired: TTLCache[str, bool] = TTLCache(1024, _EXPIRED_SECONDS)
        self._counts_reasoning: LRUCache[str, bool] = LRUCache(1024)
        """By owner, whether its last answer said that the usage includes earlier reasoning."""
        self._listener: asyncio.Server | None = None
        self._starting = asyncio.Lock()
        self._serving: set[asyncio.Task[object]] = set()

    def note_turn(self, turn: Turn, response: http.Response | None) -> None:
        """For what Codex reads only in the answer to an upgrade: that its token has expired, for one."""
        if response and response.status_code == 401 and turn.client.chatgpt_account:
            self._expired[digest(turn.client.key)] = True
        elif response and turn.entry.ending == "completed":
            self._counts_reasoning[turn.owner] = REASONING_INCLUDED in response.headers

    def note_response(self, flow: http.HTTPFlow) -> None:
        if _TICKET_HEADER in flow.request.headers:
            flow.websocket = None  # Or the addons that save and show flows would wait for its messages.

    async def take(self, flow: http.HTTPFlow) -> None:
        """Point an admitted upgrade at this server. Its keys stay behind, for the requests that its frames become."""
        if digest(Client.from_headers(flow.request.headers).key) in self._expired:
            raise RelayError("The upstream has just refused this login's token.", "token_expired", status=401)
        async with self._starting:
            self._listener = self._listener or await asyncio.get_running_loop().create_server(
                web.Server(self._serve, access_log=None), _HOST, 0
            )
        request, ticket = flow.request, secrets.token_urlsafe()
        upgrade = self._tickets[ticket] = http.HTTPFlow(flow.client_conn, flow.server_conn)
        upgrade.request = request.copy()
        for name in [name for name in request.headers if not name.lower().startswith(_OF_THE_HANDSHAKE)]:
            del request.headers[name]
        address = _HOST, self._listener.sockets[0].getsockname()[1]
        request.scheme, (request.host, request.port) = "http", address
        request.headers.update({"host": _HOST, _TICKET_HEADER: ticket})
        flow.server_conn = connection.Server(address=address)
        front.pass_bytes_on(flow)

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
        if self._counts_reasoning.get(Client.from_headers(headers).owner):
            socket.headers[REASONING_INCLUDED] = "true"
        await socket.prepare(request)

        async def send(event: bytes) -> None:
            with suppress(ConnectionError):  # The loop below ends too.
                await socket.send_frame(event, WSMsgType.TEXT)

        session = Session(headers, send, partial(self._flows.post, upgrade), self._histories)
        self._serving.add(request.task)
        try:
            while await _pass_on_frame(socket, session):
                pass
        finally:
            self._serving.discard(request.task)
            await session.close()
        return socket


async def _pass_on_frame(socket: "web.WebSocketResponse[bool]", session: Session) -> bool:
    """A function of its own, so that no variable holds a large frame while the socket is idle."""
    message = await socket.receive()
    if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
        return False
    await session.receive(message.data)
    return True


def _headers_of_turns(upgrade: http.Request) -> dict[str, str]:
    given = {name.lower(): value for name, value in upgrade.headers.items()}
    headers = {name: value for name, value in given.items() if not name.startswith(_OF_THE_HANDSHAKE + _OF_A_BODY)}
    betas = [one.strip() for one in headers.pop("openai-beta", "").split(",")]
    if others := [one for one in betas if one and not one.startswith("responses_websockets")]:
        headers["openai-beta"] = ", ".join(others)
    return headers | {"content-type": "application/json", "accept": "text/event-stream"}
