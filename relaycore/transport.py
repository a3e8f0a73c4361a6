"""The one HTTP client, whose pool of connections serves every turn, socket and command."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import aiohttp
import certifi
from yarl import URL

from relaycore.routing.channels import Channel, address_of
from relaycore.routing.proxies import proxy_for
from relaycore.routing.trust import authorities_for
from relaycore.turn.ports import Post, Silence, TransportError, UpstreamReply
from relaycore.wire.errors import SettingError

_CONNECT_SECONDS, _IDLE_SECONDS = 30, 90
# After its last event an upstream gets this long to end its body, which keeps its connection for the next turn.
_GRACE_SECONDS = 1
# Encrypting megabytes in one write would stall every other stream.
_SLICE_BYTES = 512 * 1024
_LONGEST_HEADER = 65_536
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_OF_THE_CONNECTION = {"connection", "keep-alive", "transfer-encoding", "upgrade", "trailer", "alt-svc"}
_OF_AN_ENCODED_BODY = {"content-encoding", "content-length"}


@dataclass(frozen=True)
class Dialling:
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

    def tls_context(self, host: str = "", more_authorities: Collection[str] = ()) -> ssl.SSLContext:
        """Raises `OSError` or `ValueError` for a setting that cannot be used."""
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


class HttpTransport:
    def __init__(self, dialling: Dialling | None = None, own_ports: Callable[[], Collection[int]] = tuple) -> None:
        """`own_ports` are those on which this relay listens, and to which it must never send."""
        self.dialling, self._own_ports = dialling or Dialling(), own_ports
        self._session: aiohttp.ClientSession | None = None
        self._ways: dict[Channel, tuple[str | None, ssl.SSLContext | bool]] = {}
        self._draining: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    def use(self, dialling: Dialling) -> None:
        """From the next request on. Proxies and certificates are looked up again."""
        self.dialling, self._ways = dialling, {}

    async def close(self) -> None:
        for task in self._draining:
            task.cancel()
        if session := self._session:
            self._session = None
            await session.close()

    @asynccontextmanager
    async def send(self, post: Post) -> AsyncIterator[UpstreamReply]:
        response = await self._ask(post)
        try:
            unwanted = _OF_THE_CONNECTION | (_OF_AN_ENCODED_BODY if "content-encoding" in response.headers else set())
            headers = ((name.lower(), value) for name, value in response.headers.items())
            yield UpstreamReply(
                response.status, tuple(pair for pair in headers if pair[0] not in unwanted), self._chunks(response)
            )
        except BaseException:
            response.close()
            raise
        if response.content.is_eof():
            response.release()
        else:
            self._draining.add(task := asyncio.create_task(_drain(response)))
            task.add_done_callback(self._draining.discard)

    async def _ask(self, post: Post) -> aiohttp.ClientResponse:
        self._session = self._session or self._new_session()
        try:
            if post.channel not in self._ways:
                self._ways[post.channel] = self._way_to(post.channel)
            proxy, tls = self._ways[post.channel]
            length = {"content-length": str(len(post.content))} if post.content else {}
            return await self._session.request(
                post.method,
                URL(post.url, encoded=post.url.isascii()),
                headers={**post.headers, **length},
                data=_slices(post.content) if len(post.content) > _SLICE_BYTES else post.content or None,
                proxy=proxy,
                ssl=tls,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(
                    sock_connect=_CONNECT_SECONDS, sock_read=self.dialling.silence_seconds or None
                ),
            )
        except aiohttp.ClientHttpProxyError as error:  # Its own text has the proxy's password.
            raise TransportError(f"its proxy answered {error.status} {error.message}", was_reached=False) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError) as error:
            raise TransportError(_reason_of(error), was_reached=False) from None
        except (aiohttp.ClientError, OSError) as error:
            raise self._broken(error) from None

    def _new_session(self) -> aiohttp.ClientSession:
        local = (self.dialling.local_address, 0) if self.dialling.local_address else None
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, local_addr=local),
            cookie_jar=aiohttp.DummyCookieJar(),  # Or one client's cookies would go out with the next one's request.
            skip_auto_headers=("user-agent", "accept", "content-type"),
            max_field_size=_LONGEST_HEADER,
        )

    def _way_to(self, channel: Channel) -> tuple[str | None, ssl.SSLContext | bool]:
        if self._is_own(channel.url):
            raise SettingError("that is the relay's own address")
        proxy = None if channel.proxy else self.dialling.proxy
        # The shell that set HTTPS_PROXY for Codex may have started the relay too.
        if not proxy and (found := proxy_for(channel)) and not self._is_own(found.geturl()):
            proxy = found.geturl()
        if not any(url.startswith("https:") for url in (channel.url, proxy or "")):
            return proxy, True
        authorities = authorities_for(channel)
        try:
            return proxy, self.dialling.tls_context(channel.address[0], authorities)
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
            return Silence(f"it was silent for {self.dialling.silence_seconds} seconds (relay_silence_seconds)", True)
        return TransportError(_reason_of(error), was_reached=True)


def _reason_of(error: Exception) -> str:
    """Never the text of an error that names the URL, whose query may hold a key."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return str(error.certificate_error)
    if isinstance(error, aiohttp.ClientConnectorError):
        return str(error.os_error.strerror or error.os_error)
    if isinstance(error, aiohttp.ClientResponseError):
        return f"its answer is not HTTP: {error.message}"
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return f"no connection was made in {_CONNECT_SECONDS} seconds"
    if isinstance(error, aiohttp.InvalidURL):
        return "the address is not valid"
    return " ".join(str(error).partition(" for http")[0].removeprefix("400, message:").split()) or type(error).__name__


async def _slices(content: bytes) -> AsyncIterator[memoryview]:
    for start in range(0, len(content), _SLICE_BYTES):
        yield memoryview(content)[start : start + _SLICE_BYTES]


async def _drain(response: aiohttp.ClientResponse) -> None:
    try:
        with suppress(aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            async with asyncio.timeout(_GRACE_SECONDS):
                while await response.content.readany():
                    pass
    finally:
        response.close()  # A body that was read to its end has given its connection back already.
