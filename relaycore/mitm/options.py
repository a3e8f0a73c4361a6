"""The relay's settings as mitmproxy options, and the mitmproxy options that matter to the relay."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader

from relaycore.settings import OPTIONS, Settings, default_of, unknown_option
from relaycore.wire.errors import SettingError

SAFER_DEFAULTS = {
    # The relay spends the user's keys.
    "listen_host": "127.0.0.1",
    # Eager dials the default upstream even when no route uses it, and drops every client if it is down.
    "connection_strategy": "lazy",
    # DeepSeek alone may queue a request for ten minutes.
    "tcp_timeout": 3600,
    # mitmproxy buffers a body before any addon can refuse it. This backstop lies above our own limit.
    "body_size_limit": "160m",
}
HARMFUL = {
    "stream_large_bodies": "large requests would reach the default upstream unrepaired",
    "upstream_auth": "in reverse mode it replaces the API key; use a channel's proxy= instead",
    "allow_hosts": "hosts that do not match are tunnelled past the relay, on the reverse port too",
    "ignore_hosts": "hosts that match are tunnelled past the relay, on the reverse port too",
}


def declare(loader: Loader) -> None:
    for option in OPTIONS.values():
        is_list = isinstance(option.default, tuple)
        loader.add_option(
            option.name, Sequence[str] if is_list else type(option.default), _default(option.name), option.help
        )
    ctx.options.update(**{name: value for name, value in SAFER_DEFAULTS.items() if not ctx.options.has_changed(name)})


async def move_listeners_to_loopback() -> None:
    """mitmproxy opens its ports a moment before it loads a script, and so before our `listen_host` applies."""
    for server in ctx.master.addons.get("proxyserver").servers:
        is_open_to_all = any(address[0] in ("0.0.0.0", "::") for address in server.listen_addrs)
        if is_open_to_all and server.mode.listen_host(ctx.options.listen_host) == SAFER_DEFAULTS["listen_host"]:
            await server.stop()
            await server.start()


def _default(name: str) -> Any:
    try:
        default = default_of(OPTIONS[name], os.environ)
    except ValueError:
        default = OPTIONS[name].default  # `current_settings` reports it, in one line.
    return list(default) if isinstance(default, tuple) else default


def current_settings() -> Settings:
    for option in OPTIONS.values():
        default_of(option, os.environ)
    if ctx.options.stream_large_bodies:
        raise SettingError(f"unset stream_large_bodies: {HARMFUL['stream_large_bodies']}")
    for name in ctx.options.deferred:
        if name.startswith("relay"):
            raise unknown_option(name, "the options", OPTIONS)
    return Settings({name: getattr(ctx.options, name) for name in OPTIONS})


def harmful_options(values: Mapping[str, Any]) -> dict[str, str]:
    """Options that let traffic past the addon, each with its reason."""
    found = {name: reason for name, reason in HARMFUL.items() if values.get(name)}
    if values.get("connection_strategy") == "eager":
        found["connection_strategy"] = "with eager, an unused upstream that is down fails every route"
    return found
