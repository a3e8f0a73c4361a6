"""Point a flow at a channel, and frame what comes back."""

import base64
import functools
import re
from collections.abc import MutableMapping
from urllib.parse import SplitResult, unquote, urlsplit

from mitmproxy import connection, ctx, http

from relaycore.mitm import redact
from relaycore.mitm.gate import is_loopback
from relaycore.routing.channels import VARIABLE, Channel, address_of, is_sensitive
from relaycore.routing.credentials import TOKEN_HEADER, Credential
from relaycore.routing.proxies import proxy_for
from relaycore.turn.attempt import JSON, ClientReply
from relaycore.wire.errors import RelayError, SettingError, error_body

RETRY_MARK = "relay_retry"


class Forwarder:
    def __init__(self) -> None:
        self._proxy_for = functools.cache(proxy_for)  # It reads the whole environment.
        self._proxy_logins: dict[tuple[str, int], str] = {}

    def point(self, flow: http.HTTPFlow, channel: Channel, credential: Credential, path: str) -> None:
        request, url, proxy = flow.request, urlsplit(channel.url), self._proxy(channel)
        for name in (TOKEN_HEADER, "proxy-authorization"):
            request.headers.pop(name, None)
        if RETRY_MARK in request.path:
            request.query.pop(RETRY_MARK, None)
        for name in credential.withheld:
            request.headers.pop(name, None)
            if name in request.query:
                del request.query[name]
        if credential.key is not None:
            drop_sensitive(request.headers)
            if "?" in request.path:
                drop_sensitive(request.query)
        request.headers.update(credential.all_headers(channel))
        for name, value in credential.query:
            request.query[name] = value
        redact.also(flow, [name for name, value in (*channel.headers, *channel.query) if VARIABLE.search(value)])
        query = request.path.partition("?")[2]
        request.scheme = url.scheme
        request.host, request.port = channel.address
        request.host_header = url.netloc
        request.path = path + f"?{query}" * bool(query)

        via = ("https" if proxy.scheme == "https" else "http", address_of(proxy)) if proxy else None
        if via or flow.server_conn.via:
            # A new connection object, or the proxy would stick to this client's later requests.
            flow.server_conn = connection.Server(address=channel.address, via=via)  # type: ignore[arg-type]

    def log_in_to_proxy(self, connect: http.HTTPFlow) -> None:
        if login := self._proxy_logins.get(connect.server_conn.address or ("", 0)):
            connect.request.headers["proxy-authorization"] = login

    def _proxy(self, channel: Channel) -> SplitResult | None:
        try:
            proxy = self._proxy_for(channel)
        except SettingError as error:
            raise RelayError(f"{error}.", "bad_proxy") from None
        if proxy is None:
            return None
        host, port = address_of(proxy)
        # The shell that set HTTPS_PROXY for Codex may have started the relay too.
        if is_loopback(host) and any(own[1] == port for own in ctx.master.addons.get("proxyserver").listen_addrs()):
            return None
        if proxy.username:
            login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
            self._proxy_logins[host, port] = f"Basic {base64.b64encode(login.encode()).decode()}"
        return proxy


def drop_sensitive(fields: MutableMapping[str, str]) -> None:
    for name in list(filter(is_sensitive, fields)):
        del fields[name]


def set_body(message: http.Message, content: bytes) -> None:
    for name in ("content-encoding", "transfer-encoding"):
        message.headers.pop(name, None)
    message.content = content


def answer(flow: http.HTTPFlow, error: RelayError) -> None:
    flow.response = with_reply(None, ClientReply(error.status, JSON, error.body()))
    if error.status == 407:
        flow.response.headers["proxy-authenticate"] = 'Basic realm="relaycore"'


def with_reply(upstreams: http.Response | None, reply: ClientReply) -> http.Response:
    """A new response, which keeps the upstream's other headers."""
    response = http.Response.make(reply.status, b"", http.Headers(upstreams.headers.fields if upstreams else ()))
    response.headers["content-type"] = reply.content_type
    set_body(response, reply.content)
    return response


def redirect_to_retry(flow: http.HTTPFlow, client_path: str, turn_id: str) -> None:
    """Where the relay cannot send a request again by itself, the client does."""
    flow.response = with_reply(None, ClientReply(307, JSON, error_body("relaycore: send this again.", "retry")))
    path = re.sub(rf"[?&]{RETRY_MARK}=\w*$", "", client_path)
    flow.response.headers["location"] = f"/{path.lstrip('/')}{'&' if '?' in path else '?'}{RETRY_MARK}={turn_id}"


def can_stream(response: http.Response) -> bool:
    """The ChatGPT backend names no content type. A compressed stream is left to be buffered and decoded."""
    kind = response.headers.get("content-type", "text/event-stream")
    encoding = response.headers.get("content-encoding", "identity")
    return response.status_code == 200 and kind.startswith("text/event-stream") and encoding == "identity"


def unframe(response: http.Response, client_request: http.Request) -> None:
    """Restoring changes the length. Chunked framing also lets the client tell a cut from an end."""
    response.headers.pop("content-length", None)
    if client_request.is_http11:
        response.http_version = "HTTP/1.1"
        response.headers["transfer-encoding"] = "chunked"
