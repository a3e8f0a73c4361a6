"""Decides which traffic is the relay's, and who may use it."""

import base64
import hmac
import ipaddress
import re
from contextlib import suppress

from mitmproxy import connection, http
from mitmproxy.net.http.url import hostport
from mitmproxy.proxy.mode_specs import ReverseMode

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import PROBE_HEADER, TOKEN_HEADER
from relaycore.config.routing.providers import PREFIX
from relaycore.config.routing.routes import Router
from relaycore.core.wire.errors import RelayError

_CLIENT_BASE = re.compile(
    rf"""(?:{PREFIX}(?P<provider>[^/?]+))?
    (?: [^?]*? (?=/responses(?:[/?]|$)) | (?:/backend-api/codex | [^?]*?/v\d\w*) (?=/) )?""",
    re.VERBOSE,
)


def is_reverse(client: connection.Client) -> bool:
    return isinstance(client.proxy_mode, ReverseMode)


def path_of(request: http.Request) -> str:
    return request.path.partition("?")[0].rstrip("/")


def path_below_base(request: http.Request) -> str:
    """Return a reverse-mode path without its query, and without the part that belongs to the client's base URL."""
    return _CLIENT_BASE.sub("", request.path.partition("?")[0], count=1)


def is_turn(request: http.Request) -> bool:
    return request.method == "POST" and path_of(request).endswith("/responses")


def opens_socket(request: http.Request) -> bool:
    is_upgrade = request.headers.get("upgrade", "").lower() == "websocket"
    return is_upgrade and request.method == "GET" and path_of(request).endswith("/responses")


def is_probe(flow: http.HTTPFlow) -> bool:
    """Whether a local command asks for the relay's status. No web page can send these two headers together."""
    request, client = flow.request, flow.client_conn
    if PROBE_HEADER not in request.headers or request.headers.get("origin") != "null" or flow.is_replay:
        return False
    return request.method == "GET" and is_loopback(client.peername[0])


def addressed_channels(router: Router, flow: http.HTTPFlow) -> list[Channel] | None:
    """Return the channels that the client itself asked for, or None for other people's traffic.

    In reverse mode they are those of the provider that the base URL names, else those of the reverse target.
    An unknown provider is a `RelayError`.
    """
    if isinstance(mode := flow.client_conn.proxy_mode, ReverseMode):
        base = _CLIENT_BASE.match(flow.request.path)
        assert base  # All its parts are optional.
        if base["provider"]:
            return router.channels_via(base["provider"])
        return router.channels_behind(_target_of(mode), base[0], flow.request.path)
    at_host = router.channels_at(flow.request.host, flow.request.port)
    under = [channel for channel in at_host if f"{path_of(flow.request)}/".startswith(f"{channel.path}/")]
    return under or (at_host if is_turn(flow.request) or opens_socket(flow.request) else None) or None


def _target_of(mode: ReverseMode) -> str:
    scheme, (host, port) = "http" if mode.scheme in ("http", "tcp") else "https", mode.address
    name = f"[{host}]" if ":" in host else host
    return f"{scheme}://{hostport(scheme, name, port)}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def refuse_browsers(request: http.Request) -> None:
    # Any web page can post to a loopback port. A same-origin GET, after DNS rebinding, has no Origin.
    if "origin" in request.headers or "sec-fetch-site" in request.headers:
        raise RelayError("Requests from a browser (with an Origin) are refused.", "browser_origin", status=403)


class Gate:
    """Admits clients on this machine, and others that have the token."""

    def __init__(self) -> None:
        self.token = ""
        self._tunnels: set[str] = set()

    def is_admitted(self, client: connection.Client) -> bool:
        return is_loopback(client.peername[0]) or client.id in self._tunnels

    def admit(self, flow: http.HTTPFlow) -> None:
        """Raise unless the client is on this machine or has the token. The token goes no further."""
        headers, presented = flow.request.headers, False
        for name in (TOKEN_HEADER, "proxy-authorization", "authorization"):
            if self.token and hmac.compare_digest(_secret_in(headers.get(name, "")), self.token.encode()):
                presented = True
                del headers[name]
        if presented and flow.request.method == "CONNECT":
            self._tunnels.add(flow.client_conn.id)
        if not (presented or self.is_admitted(flow.client_conn)):
            message = f"Other machines need the token named by relay_token_env, in {TOKEN_HEADER}."
            raise RelayError(message, "token_required", status=407 if flow.request.method == "CONNECT" else 403)

    def forget(self, client: connection.Client) -> None:
        self._tunnels.discard(client.id)


def _secret_in(header: str) -> bytes:
    scheme, _, secret = header.encode(errors="replace").rpartition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(secret).partition(b":")[2]
    return secret
