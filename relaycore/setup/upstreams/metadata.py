"""Ask an upstream what costs no tokens, such as its list of models or an account's balance."""

import asyncio
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import orjson

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import ClientIdentity, Credential
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.network import proxy_for
from relaycore.core.dialects import DIALECTS
from relaycore.core.repair import Target
from relaycore.core.wire.errors import RelayError, read_error
from relaycore.core.wire.items import Json, json_or_none
from relaycore.proxy.transport import ConnectionOptions, HttpTransport, WholeReply, fetch_whole
from relaycore.proxy.turn.ports import IncomingRequest, Post, TransportError, post_to


class MetadataClient(NamedTuple):
    """Makes the requests that spend no tokens, for a command that has no event loop."""

    keys: Keys
    connection: ConnectionOptions
    seconds: float = 15

    def ask(self, channel: Channel, path: str, document: Json | None = None, api: str = "") -> WholeReply:
        """GET a path from the channel's host, or POST `document`. An unset key is left out. Raises `TransportError`."""
        credential = (
            Credential("", "") if self.keys.lacks_key(channel) else self.keys.credential(channel, ClientIdentity())
        )
        path, _, query = path.partition("?")
        method, body = ("GET", None) if document is None else ("POST", orjson.dumps(document))
        incoming = IncomingRequest({"user-agent": "relaycore"}, query=query, method=method)
        post = post_to(channel, credential, path, incoming, body)
        headers = DIALECTS[api or channel.profile.api].headers(post.headers, Target.of(channel.profile, ""))
        reply = asyncio.run(self._fetch(post._replace(headers=headers)))
        return reply._replace(content=self.keys.redactor()(reply.content))

    async def _fetch(self, post: Post) -> WholeReply:
        async with HttpTransport(self.connection) as transport:
            return await fetch_whole(transport, post, self.seconds)


class AccountBalance(NamedTuple):
    text: str
    is_enough: bool | None = None
    """None if the balance is not known."""


def ask_balance(channel: Channel, client: MetadataClient) -> AccountBalance:
    """Ask for the balance of a channel whose profile describes that endpoint."""
    where = channel.profile.balance
    assert where
    path = f"{channel.path.removesuffix('/v1')}/{where.path.lstrip('/')}"
    try:
        reply = client.ask(channel, path)
    except (RelayError, TransportError) as error:
        return AccountBalance(client.keys.redactor().text(f"unknown: {error}"))
    body = json_or_none(reply.content)
    accounts = body.get(where.accounts) if isinstance(body, dict) and reply.status == 200 else None
    if not isinstance(accounts, list):  # A reseller need not have this path.
        reason = "" if reply.status == 200 else f": {read_error(reply.content).message[:100]}"
        return AccountBalance(f"unknown; {path} answers {reply.status}{reason}")
    amounts = [f"{one.get(where.amount)} {one.get(where.currency)}" for one in accounts if isinstance(one, dict)]
    is_enough = body.get(where.available) is not False
    return AccountBalance((", ".join(amounts) or "none") + ("" if is_enough else ", which is not enough"), is_enough)


def ask_balances(channels: Sequence[Channel], client: MetadataClient) -> dict[str, AccountBalance]:
    """Ask several channels at once, and wait no longer than the client's `seconds` for them all."""
    found = {channel.name: AccountBalance(f"unknown: no answer in {client.seconds:g} s") for channel in channels}

    def ask(channel: Channel) -> None:
        # Resolve the name here: asyncio would use a thread that the process must wait for at exit, unlike this one.
        proxy = proxy_for(channel)
        try:
            socket.getaddrinfo(proxy.hostname if proxy else channel.address[0], None)
        except OSError as error:
            found[channel.name] = AccountBalance(f"unknown: {error.strerror}")
            return
        with suppress(RuntimeError):  # The process is ending.
            found[channel.name] = ask_balance(channel, client)

    threads = [threading.Thread(target=ask, args=(channel,), daemon=True) for channel in channels]
    deadline = time.monotonic() + client.seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(found)
