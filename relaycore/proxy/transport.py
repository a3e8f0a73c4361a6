"""The one HTTP client for upstreams, used by turns, sockets and commands.

Its replies are screened: no redirect and no channel's key reaches the relay's client.
"""

import asyncio
import errno
import os
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urljoin, urlsplit

import aiohttp
import certifi
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from relaycore.config.routing.channels import Channel, address_of
from relaycore.config.routing.credentials import REDACTED, Redactor, spellings_of
from relaycore.config.routing.network import authorities_for, proxy_for, system_proxies
from relaycore.core.wire.errors import REDIRECT_CODE, RelayError, SettingError, error_body
from relaycore.core.wire.limits import MIB, decode_body
from relaycore.core.wire.text import printable
from relaycore.proxy.turn.ports import (
    JSON,
    Outage,
    Post,
    Silence,
    Transport,
    TransportError,
    UpstreamReply,
    read_at_most,
)

_IDLE_SECONDS = 90
# After its last event an upstream gets this long to end its body, which keeps its connection for the next turn.
_GRACE_SECONDS = 1
# Encrypting megabytes in one write would stall every other stream. Small slices also show a slow upload's progress.
_SLICE_BYTES = 64 * 1024
_KEEP_ALIVE_PROBES = 3
# Python has no names for these options of macOS and Windows.
_TCP_RXT_CONNDROPTIME, _TCP_MAXRT = 0x80, 5
_NETWORK_IS_GONE = {errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL}
_LONGEST_HEADER = 65_536
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_OF_THE_CONNECTION = {"connection", "keep-alive", "transfer-encoding", "upgrade", "trailer", "alt-svc"}
_OF_AN_ENCODED_BODY = {"content-encoding", "content-length"}


@dataclass(frozen=True)
class ConnectionOptions:
    """How upstreams are reached, in the terms of mitmproxy's options."""

    is_insecure: bool = False
    authority_file: str | None = None
    authority_folder: str | None = None
    client_certs: str | None = None
    """A PEM file, or a folder with one for each host."""
    least_version: ssl.TLSVersion = ssl.TLSVersion.TLSv1_2
    most_version: ssl.TLSVersion = ssl.TLSVersion.MAXIMUM_SUPPORTED
    ciphers: str | None = None
    curve: str | None = None
    local_address: str | None = None
    proxy: str | None = None
    """For channels that name none of their own."""
    silence_seconds: float = 1800
    """How long a live connection may bring nothing, as it does while a model thinks."""
    stall_seconds: int = 30
    """How long connecting, sending or the other side's acknowledgements may stall."""

    def tls_context(self, host: str = "", more_authorities: Collection[str] = ()) -> ssl.SSLContext:
        """Build the TLS context for a host. Raises `OSError` or `ValueError` for a setting that cannot be used."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version, context.maximum_version = self.least_version, self.most_version
        if self.is_insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif self.authority_file or self.authority_folder:
            context.load_verify_locations(self.authority_file, self.authority_folder)
        else:
            context.load_verify_locations(certifi.where())
            context.load_default_certs()  # Codex trusts the system's, and so a company's.
        for authority in more_authorities:
            context.load_verify_locations(authority)
        if self.ciphers:
            context.set_ciphers(self.ciphers)
        if self.curve:
            context.set_ecdh_curve(self.curve)
        if self.client_certs:
            given = Path(self.client_certs).expanduser()
            if (own := given / f"{host}.pem" if given.is_dir() else given).is_file():
                context.load_cert_chain(own)
        if key_log := os.environ.get("MITMPROXY_SSLKEYLOGFILE") or os.environ.get("SSLKEYLOGFILE"):
            context.keylog_filename = str(Path(key_log).expanduser())
        return context


class _Upload(aiohttp.payload.Payload):
    """Sends a request's body, and ends the connection if the other side stops taking it.

    aiohttp's own timers do not run between connecting and the body's last byte.
    """

    _autoclose = True

    def __init__(self, content: bytes, stall_seconds: float) -> None:
        super().__init__(content)
        self._content, self._stall_seconds = content, stall_seconds
        self.has_begun = self.has_stalled = False

    @property
    def size(self) -> int:
        return len(self._content)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._content.decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        self.has_begun = True
        assert isinstance(writer, aiohttp.http.StreamWriter)
        if not (connection := writer.transport):
            raise ConnectionResetError("the connection was closed")
        connection.set_write_buffer_limits(_SLICE_BYTES)  # TLS would otherwise hide half a megabyte's progress.
        try:
            for start in range(0, self.size, _SLICE_BYTES):
                async with asyncio.timeout(self._stall_seconds or None):
                    await writer.write(memoryview(self._content)[start : start + _SLICE_BYTES])
        except TimeoutError:
            self.has_stalled = True
            connection.abort()  # Closing it would wait for the rest to go out.
            raise


class HttpTransport:
    def __init__(
        self, options: ConnectionOptions | None = None, own_ports: Callable[[], Collection[int]] = tuple
    ) -> None:
        """`own_ports` are those on which this relay listens, and to which it must never send."""
        self._options, self._own_ports = options or ConnectionOptions(), own_ports
        self._session: aiohttp.ClientSession | None = None
        self._known_channels: dict[object, tuple[str | None, ssl.SSLContext | bool]] = {}
        self._draining: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    def use(self, options: ConnectionOptions) -> None:
        """Use these options from the next request on. Proxies and certificates are looked up again."""
        self._options, self._known_channels = options, {}

    async def close(self) -> None:
        for task in self._draining:
            task.cancel()
        if session := self._session:
            self._session = None
            await session.close()

    @asynccontextmanager
    async def send(self, post: Post) -> AsyncIterator[UpstreamReply]:
        response = await self._request(post)
        try:
            unwanted = _OF_THE_CONNECTION | (_OF_AN_ENCODED_BODY if "content-encoding" in response.headers else set())
            headers = ((name.lower(), value) for name, value in response.headers.items())
            kept = tuple(pair for pair in headers if pair[0] not in unwanted)
            yield screened(post, UpstreamReply(response.status, kept, self._chunks(response)))
        except BaseException:
            response.close()
            raise
        if response.content.is_eof():
            response.release()
        else:
            self._draining.add(task := asyncio.create_task(_drain(response)))
            task.add_done_callback(self._draining.discard)

    async def _request(self, post: Post) -> aiohttp.ClientResponse:
        self._session = self._session or self._new_session()
        session, known_channels, stall_seconds = self._session, self._known_channels, self._options.stall_seconds
        upload = _Upload(post.content, stall_seconds) if post.content else None
        key = post.channel, *system_proxies().items()  # Users switch the system's proxy on and off.
        try:
            if key not in known_channels:  # Loading certificates takes long enough to be seen in other streams.
                known_channels[key] = await asyncio.to_thread(self._proxy_and_tls_for, post.channel)
            proxy, tls = known_channels[key]
            return await session.request(
                post.method,
                URL(post.url, encoded=post.url.isascii()),
                headers=post.headers,
                data=upload,
                proxy=proxy,
                ssl=tls,
                allow_redirects=False,
                # `connect` covers the name's lookup, TCP, a proxy's CONNECT and the TLS handshake.
                timeout=aiohttp.ClientTimeout(
                    connect=stall_seconds or None, sock_read=self._options.silence_seconds or None
                ),
            )
        except aiohttp.ClientHttpProxyError as error:  # Its own text has the proxy's password.
            reason = f"its proxy answered {error.status} {error.message}"
            if error.status == 407:  # Repeating a wrong password for hours would get the account locked.
                raise TransportError(reason, was_reached=False) from None
            raise Outage(reason, needs_attention=error.status < 500) from None
        except aiohttp.ConnectionTimeoutError:
            raise Outage(f"no connection was made in {stall_seconds} seconds") from None
        except aiohttp.ClientConnectorError as error:
            raise Outage(_reason_of(error), needs_attention=isinstance(error, aiohttp.ClientSSLError)) from None
        except ValueError as error:
            raise TransportError(_reason_of(error), was_reached=False) from None
        except (aiohttp.ClientError, OSError) as error:
            if (upload and upload.has_stalled) or getattr(error, "errno", None) in _NETWORK_IS_GONE:
                raise Outage("the connection stalled") from None
            if upload and not upload.has_begun:  # A proxy has hung up on CONNECT.
                raise Outage(_reason_of(error)) from None
            raise self._broken(error) from None

    def _new_session(self) -> aiohttp.ClientSession:
        local = (self._options.local_address, 0) if self._options.local_address else None
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_IDLE_SECONDS, local_addr=local, socket_factory=self._new_socket
            ),
            cookie_jar=aiohttp.DummyCookieJar(),  # Or one client's cookies would go out with the next one's request.
            skip_auto_headers=("user-agent", "accept", "content-type"),
            max_field_size=_LONGEST_HEADER,
        )

    def _new_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        made = socket.socket(*address[:3])
        if self._options.stall_seconds:
            _drop_when_dead(made, self._options.stall_seconds)
        return made

    def _proxy_and_tls_for(self, channel: Channel) -> tuple[str | None, ssl.SSLContext | bool]:
        if self._is_own(channel.url):
            raise SettingError("that is the relay's own address")
        proxy = None if channel.proxy else self._options.proxy
        # Skip a proxy that is this relay: the shell that set HTTPS_PROXY for Codex may have started the relay too.
        if not proxy and (found := proxy_for(channel)) and not self._is_own(found.geturl()):
            proxy = found.geturl()
        if not any(url.startswith("https:") for url in (channel.url, proxy or "")):
            return proxy, True
        authorities = authorities_for(channel)
        try:
            return proxy, self._options.tls_context(channel.address[0], authorities)
        except OSError as error:
            raise SettingError(f"a certificate file cannot be used ({', '.join(authorities)}): {error}") from None

    def _is_own(self, url: str) -> bool:
        host, port = address_of(urlsplit(url))
        return host in _LOOPBACK and port in self._own_ports()

    async def _chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        content = response.content
        try:
            while chunk := await content.readany():
                yield chunk
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # After a cut, aiohttp raises before it hands over what it has read, which may be the answer's end.
            content.set_exception(None)  # type: ignore[arg-type]
            rest = content.read_nowait()
            response.close()
            if rest:
                yield rest
            raise self._broken(error) from None

    def _broken(self, error: Exception) -> TransportError:
        if isinstance(error, aiohttp.SocketTimeoutError):
            return Silence(f"it was silent for {self._options.silence_seconds} seconds (relay_silence_seconds)", True)
        return TransportError(_reason_of(error), was_reached=True)


def _reason_of(error: Exception) -> str:
    """Describe an error without its URL, whose query may hold a key."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return str(error.certificate_error)
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
        # asyncio calls a refusal "Connect call failed".
        reason = "the connection was refused" if isinstance(cause, ConnectionRefusedError) else cause.strerror
        reason = reason or str(cause) or type(cause).__name__
        return f"its proxy: {reason}" if isinstance(error, aiohttp.ClientProxyConnectionError) else reason
    if isinstance(error, aiohttp.ClientResponseError):
        return f"its answer is not HTTP: {error.message}"
    if isinstance(error, aiohttp.InvalidURL):
        return "the address is not valid"
    return " ".join(str(error).partition(" for http")[0].removeprefix("400, message:").split()) or type(error).__name__


def _drop_when_dead(connection: socket.socket, seconds: int) -> None:
    """Have the system end a connection whose other side acknowledges neither data nor probes for this long.

    A host answers probes however long its model thinks, so silence alone ends nothing.
    """
    idle = max(1, seconds // 2)
    options = [
        (getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None), idle),
        (getattr(socket, "TCP_KEEPINTVL", None), max(1, idle // _KEEP_ALIVE_PROBES)),
        (getattr(socket, "TCP_KEEPCNT", None), _KEEP_ALIVE_PROBES),
        # No probe is sent while data is unacknowledged, and each system has its own limit for that.
        (getattr(socket, "TCP_USER_TIMEOUT", None), seconds * 1000),
        ({"darwin": _TCP_RXT_CONNDROPTIME, "win32": _TCP_MAXRT}.get(sys.platform), seconds),
    ]
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in options:
        if option is not None:
            with suppress(OSError, OverflowError, TypeError):  # An old system, or a value past its range.
                connection.setsockopt(socket.IPPROTO_TCP, option, value)


async def _drain(response: aiohttp.ClientResponse) -> None:
    try:
        with suppress(aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            async with asyncio.timeout(_GRACE_SECONDS):
                while await response.content.readany():
                    pass
    finally:
        response.close()  # A body that was read to its end has given its connection back already.


# Shorter keys are not redacted from answers: a model may write a dummy such as `sk-no-key-required` by itself.
_SHORTEST_REAL_KEY = 20
_CONDITIONS = ("if-none-match", "if-modified-since")


def screened(post: Post, reply: UpstreamReply) -> UpstreamReply:
    """Return a reply without the keys that were sent, and with a redirect turned into a 400.

    A client would follow a redirect with its whole prompt, or else ask again and again.
    """
    redactor = Redactor((*post.secrets, *post.client_secrets))
    is_unchanged = reply.status == 304 and any(name in post.headers for name in _CONDITIONS)
    if 300 <= reply.status < 400 and not is_unchanged:
        body = error_body(_about_redirect(post, reply, redactor), REDIRECT_CODE)
        return UpstreamReply(400, (("content-type", JSON),), _once(body))
    if reply.status >= 400:
        secrets, request = spellings_of(frozenset((*post.secrets, *post.client_secrets))), None
    else:
        secrets, request = spellings_of(frozenset(one for one in post.secrets if len(one) >= _SHORTEST_REAL_KEY)), post
    headers = tuple(
        (name, redactor.text(value) if redactor.finds(value) else value)
        for name, value in reply.headers
        if not (secrets and name == "content-length")
    )
    return UpstreamReply(reply.status, headers, _redacted(reply.chunks, secrets, request) if secrets else reply.chunks)


def _about_redirect(post: Post, reply: UpstreamReply, redactor: Redactor) -> str:
    channel = post.channel
    said = f"relaycore: channel {channel.name} answered {reply.status}, a redirect, which is never followed."
    asked, target = post.url.partition("?")[0], ""
    with suppress(ValueError):
        parts = urlsplit(urljoin(asked, dict(reply.headers).get("location", "")))
        # A query or a user name may hold a key.
        target = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    if target in ("", asked):
        return f"{said} It names no other address; check the channel's url, {channel.url}"
    endpoint, target = asked.removeprefix(channel.url), printable(redactor.text(target), 300)
    base = target.rstrip("/").removesuffix(endpoint)
    if not target.rstrip("/").endswith(endpoint) or base == channel.url:
        return f"{said} It points to {target} which is no other address of this API; check the url {channel.url}"
    return f"{said} If you trust the new address, give the channel url={base}"


async def _once(content: bytes) -> AsyncIterator[bytes]:
    yield content


async def _redacted(chunks: AsyncIterator[bytes], secrets: Sequence[bytes], post: Post | None) -> AsyncIterator[bytes]:
    """Redact secrets in a body, except those in the prompt of `post`, which the model may be writing to a file."""
    held = b""
    try:
        async for chunk in chunks:
            data = held + chunk
            for secret in [one for one in secrets if one in data]:
                if post and secret in _plain_content(post):
                    secrets = [one for one in secrets if one != secret]
                else:
                    data = data.replace(secret, REDACTED.encode())
            ready = _start_of_a_cut_secret(data, secrets)
            held = data[ready:]
            if ready:
                yield data[:ready]
    except TransportError:
        if held:
            yield held
        raise
    if held:
        yield held


def _start_of_a_cut_secret(data: bytes, secrets: Sequence[bytes]) -> int:
    """Return where a secret that is cut off by the end of `data` starts, or else the length of `data`."""
    start = len(data)
    if data.endswith(b"\n"):  # Nearly every piece of a stream does.
        return start
    for secret in secrets:
        places = range(max(0, len(data) - len(secret) + 1), start)
        start = next((place for place in places if secret.startswith(data[place:])), start)
    return start


def _plain_content(post: Post) -> bytes:
    with suppress(RelayError):
        return decode_body(post.content, post.headers.get("content-encoding", ""))
    return post.content


_MOST_BYTES = 16 * MIB


class WholeReply(NamedTuple):
    status: int
    content: bytes


async def fetch_whole(transport: Transport, post: Post, seconds: float) -> WholeReply:
    """Read a short reply in one piece, within a limit of time and size. Raises `TransportError`."""
    try:
        async with asyncio.timeout(seconds), transport.send(post) as reply:
            content = await read_at_most(reply, _MOST_BYTES + 1)
            if len(content) > _MOST_BYTES:
                raise TransportError(f"its answer is larger than {_MOST_BYTES // MIB} MiB", was_reached=True)
            return WholeReply(reply.status, content)
    except TimeoutError:
        raise TransportError(f"it did not answer in {seconds} seconds", was_reached=False) from None
