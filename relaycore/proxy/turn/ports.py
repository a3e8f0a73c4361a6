"""A turn's two ends: the transport that takes its posts upstream, and the receiver of its answer."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol
from urllib.parse import unquote_plus, urlencode

from relaycore.config.routing.channels import Channel, Pairs, is_sensitive
from relaycore.config.routing.credentials import KEY_HEADERS, TOKEN_HEADER, Credential
from relaycore.core.answer.client_stream import ClientEvent
from relaycore.core.wire.codex import without_account

JSON, EVENT_STREAM = "application/json", "text/event-stream"


class Post(NamedTuple):
    """A request to an upstream."""

    channel: Channel
    """The channel, which decides the proxy and the trusted certificates."""
    url: str
    headers: Mapping[str, str]
    content: bytes
    method: str = "POST"
    secrets: tuple[str, ...] = ()
    """The channel's secrets that it carries, which the client must not learn from the reply."""
    client_secrets: tuple[str, ...] = ()


class UpstreamReply(NamedTuple):
    status: int
    headers: Pairs
    """With names in lower case, and none that is about the connection or the body's encoding."""
    chunks: AsyncIterator[bytes]


class ClientReply(NamedTuple):
    """An answer in one piece."""

    status: int
    content_type: str
    content: bytes


class TransportError(Exception):
    """The base of every error that a transport raises."""

    def __init__(self, reason: str, was_reached: bool) -> None:
        super().__init__(reason)
        self.was_reached = was_reached


class Outage(TransportError):
    """No working connection could be made or kept, for a reason that may pass by itself."""

    def __init__(self, reason: str, needs_attention: bool = False) -> None:
        super().__init__(reason, was_reached=False)
        self.needs_attention = needs_attention
        """A wrong setting is likelier than a missing network: a certificate was refused, for example."""


class Silence(TransportError):
    """The upstream has sent nothing for as long as the relay waits."""


class Transport(Protocol):
    def send(self, post: Post) -> AbstractAsyncContextManager[UpstreamReply]:
        """Send a request. Leaving the block by an exception ends it at once: an upstream bills while connected."""


class Receiver(Protocol):
    async def begin(self, status: int, headers: Pairs) -> None: ...

    async def send(self, data: bytes, events: Sequence[ClientEvent] = ()) -> None:
        """Send a piece of the body, and return when the client can take more. A turn also gives its `events`."""

    async def end(self) -> None: ...


class Collector:
    """A receiver for an answer that nobody reads as it comes."""

    def __init__(self) -> None:
        self.status, self.content = 0, bytearray()
        self.headers: Pairs = ()

    async def begin(self, status: int, headers: Pairs) -> None:
        self.status, self.headers = status, headers

    async def send(self, data: bytes, events: Sequence[ClientEvent] = ()) -> None:
        self.content += data

    async def end(self) -> None:
        pass


async def read_at_most(reply: UpstreamReply, size: int) -> bytes:
    body = bytearray()
    async for chunk in reply.chunks:
        body += chunk
        if len(body) >= size:
            break
    return bytes(body[:size])


async def deliver(reply: ClientReply, receiver: Receiver, headers: Pairs = ()) -> None:
    framing = ("content-type", reply.content_type), ("content-length", str(len(reply.content)))
    await receiver.begin(reply.status, (*headers, *framing))
    await receiver.send(reply.content)
    await receiver.end()


_OF_THE_CONNECTION = {
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "upgrade",
    "http2-settings",
}
_OF_THE_MESSAGE = {"host", "content-length", "transfer-encoding", "expect", "te", "trailer"}
_NOT_FORWARDED = {TOKEN_HEADER, *_OF_THE_CONNECTION, *_OF_THE_MESSAGE}


class IncomingRequest(NamedTuple):
    """A request as the client made it."""

    headers: Mapping[str, str] = {}
    """With names in lower case."""
    content: bytes = b""
    query: str = ""
    method: str = "POST"

    @property
    def encoding(self) -> str:
        return self.headers.get("content-encoding", "")


def post_to(
    channel: Channel, credential: Credential, path: str, incoming: IncomingRequest, content: bytes | None = None
) -> Post:
    """Build a request with the client's headers and query, and only this channel's credential.

    `path` starts at the channel's host. Without `content`, the client's own bytes go, in their encoding.
    """
    withheld = {name.lower() for name in credential.withheld}

    def may_go(name: str) -> bool:
        return name.lower() not in withheld and (credential.key is None or not is_sensitive(name))

    headers = {name: value for name, value in incoming.headers.items() if name not in _NOT_FORWARDED and may_go(name)}
    if not channel.profile.serves_codex_models:
        headers = without_account(headers)
    client_secrets = tuple(headers[name].strip().rpartition(" ")[2] for name in KEY_HEADERS if name in headers)
    headers |= credential.all_headers(channel) | {"accept-encoding": "identity"}
    if content is not None:
        headers.pop("content-encoding", None)
        headers.setdefault("content-type", JSON)

    own = dict(credential.query)
    given = [(unquote_plus(field.partition("=")[0]), field) for field in incoming.query.split("&") if field]
    fields = [field for name, field in given if may_go(name) and name not in own]
    query = "&".join([*fields, urlencode(own)] if own else fields)
    url = channel.url.removesuffix(channel.path) + path + (f"?{query}" if query else "")
    content = incoming.content if content is None else content
    return Post(channel, url, headers, content, incoming.method, credential.secrets, client_secrets)


def for_the_client(headers: Pairs, credential: Credential) -> Pairs:
    """Return an upstream's headers, without those that belong to the channel's account and not the client's."""
    return tuple(pair for pair in headers if not is_sensitive(pair[0])) if credential.key is not None else headers
