"""A flow for each turn on a socket, which no client posted. Every hook and addon sees it like any other."""

import asyncio
import time
from collections.abc import Mapping

from mitmproxy import connection, ctx, flow, http
from mitmproxy.proxy.commands import StartHook
from mitmproxy.proxy.layers import http as hooks

from relaycore.mitm.front import response_of
from relaycore.mitm.serving import Served
from relaycore.routing.channels import Pairs
from relaycore.socket.lane import ParsedBody
from relaycore.turn.ports import Receiver, Transport
from relaycore.wire.errors import RelayError


class MadeUpFlows:
    def __init__(self, served: Mapping[str, Served], transport: Transport) -> None:
        self._served, self._transport = served, transport
        self.bodies: dict[str, ParsedBody | None] = {}
        """By flow, during its `request` hook. A parsed body stands in for the flow's own, which is then empty."""

    async def post(
        self, upgrade: http.HTTPFlow, headers: Mapping[str, str], content: ParsedBody | bytes, receiver: Receiver
    ) -> None:
        """`upgrade` says who the client is and what it addressed. Raises a `RelayError` if the answer breaks off."""
        made = _new_flow(upgrade, headers, content if isinstance(content, bytes) else b"")
        reason: str | None = "Client disconnected."
        try:
            self.bodies[made.id] = None if isinstance(content, bytes) else content
            await _announce(hooks.HttpRequestHeadersHook(made))
            await _announce(hooks.HttpRequestHook(made))
            reason = await self._answer(made, _Hooked(made, receiver))
        finally:
            del self.bodies[made.id]
            if reason:
                made.error = made.error or flow.Error(reason)
            elif made.response:
                made.response.timestamp_end = time.time()
            last = hooks.HttpErrorHook(made) if reason else hooks.HttpResponseHook(made)
            await asyncio.shield(ctx.master.addons.handle_lifecycle(last))
            made.live = False
        if reason:
            raise RelayError(reason, "upstream_cut", status=502)

    async def _answer(self, made: http.HTTPFlow, receiver: "_Hooked") -> str | None:
        if made.error:
            return made.error.msg
        if not (response := made.response):
            return await self._served[made.id].serve(self._transport, receiver)
        await receiver.announce(response)
        await receiver.send(response.get_content(strict=False) or b"")
        await receiver.end()
        return None


class _Hooked:
    """A receiver, with the hook that addons expect before the body."""

    def __init__(self, made: http.HTTPFlow, receiver: Receiver) -> None:
        self._flow, self._receiver = made, receiver
        self.send, self.end = receiver.send, receiver.end

    async def begin(self, status: int, headers: Pairs) -> None:
        await self.announce(response_of(status, headers))

    async def announce(self, response: http.Response) -> None:
        self._flow.response = response
        await _announce(hooks.HttpResponseHeadersHook(self._flow))
        headers = tuple((name.lower(), value) for name, value in response.headers.items())
        await self._receiver.begin(response.status_code, headers)


def _new_flow(upgrade: http.HTTPFlow, headers: Mapping[str, str], content: bytes) -> http.HTTPFlow:
    server = connection.Server(address=(upgrade.request.host, upgrade.request.port))
    made = http.HTTPFlow(upgrade.client_conn, server, live=True)
    request = made.request = upgrade.request.copy()
    request.method, request.headers, request.timestamp_start = "POST", http.Headers(), time.time()
    request.headers.update(headers)
    request.content = content
    return made


async def _announce(hook: StartHook) -> None:
    await ctx.master.addons.handle_lifecycle(hook)
    await hook.args()[0].wait_for_resume()
