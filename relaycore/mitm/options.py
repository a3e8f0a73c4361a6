"""The relay's settings as mitmproxy options, and the mitmproxy options that the relay honours."""

import os
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mitmproxy import ctx, exceptions, options
from mitmproxy.addonmanager import Loader
from mitmproxy.net import server_spec

from relaycore.config.settings import OPTIONS, Settings, default_of, unknown_option
from relaycore.core.wire.errors import SettingError
from relaycore.mitm import internals
from relaycore.proxy.transport import ConnectionOptions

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
_INTERFACE_PREFIXES = ("web_", "console_")
"""Options that only mitmweb or mitmproxy has. All three programs read the one file."""


def declare(loader: Loader) -> None:
    for option in OPTIONS.values():
        try:
            default = default_of(option, os.environ)
        except ValueError:
            default = option.default  # `load_settings` reports the invalid variable later, in one line.
        if isinstance(default, tuple):
            loader.add_option(option.name, Sequence[str], list(default), option.help)
        else:
            loader.add_option(option.name, type(option.default), default, option.help)


def given_to_relay() -> dict[str, Any]:
    """Return the relay's options that were set inside mitmproxy: by its flags, its config.yaml or its interface."""
    for name in ctx.options.deferred:
        if name.startswith("relay"):
            raise unknown_option(name, "the options", OPTIONS)
    return {name: getattr(ctx.options, name) for name in OPTIONS if internals.is_option_given(name)}


def fill_in(from_settings: Mapping[str, Any]) -> None:
    """Give mitmproxy's own options the values from the settings, or safer defaults, unless they are set already."""
    safer = {name: value for name, value in SAFER_DEFAULTS.items() if not ctx.options.has_changed(name)}
    values = {name: value for name, value in safer.items() if name not in from_settings}
    update(values | {name: value for name, value in from_settings.items() if not internals.is_option_given(name)})


def update(values: Mapping[str, Any]) -> None:
    try:
        ctx.options.update(**values)
    except exceptions.OptionsError as error:
        raise SettingError(str(error)) from None


def typed_options(known: options.Options, settings: Settings) -> dict[str, Any]:
    """Return mitmproxy's own options among the settings, with their types checked."""
    typed = {}
    for name, value in settings.mitmproxy.items():
        source = settings.sources[name]
        if name not in known:
            if name.startswith(_INTERFACE_PREFIXES):
                continue
            raise unknown_option(name, source, {*known.keys(), *OPTIONS})
        scratch = options.Options()
        scratch.add_option(name, internals.option_type(known, name), known.default(name), "")
        try:
            if isinstance(value, bool | int):
                scratch.update(**{name: value})
            else:
                scratch.set(*(f"{name}={one}" for one in (value if isinstance(value, list) else [value])))
        except (exceptions.OptionsError, TypeError) as error:
            raise SettingError(f"{name} in {source}: {error}") from None
        typed[name] = getattr(scratch, name)
    return typed


def harmful_options(values: Mapping[str, Any]) -> dict[str, str]:
    """Return the options that let traffic past the addon, each with its reason."""
    found = {name: reason for name, reason in HARMFUL.items() if values.get(name)}
    if values.get("mode") and "reverse:" not in str(values["mode"]):  # No mode means reverse mode.
        found.pop("upstream_auth", None)
    if values.get("connection_strategy") == "eager":
        found["connection_strategy"] = "with eager, an unused upstream that is down fails every route"
    return found


_CERTIFICATES = {"ssl_verify_upstream_trusted_ca", "ssl_verify_upstream_trusted_confdir", "client_certs"}
_HANDSHAKE = {"tls_version_server_min", "tls_version_server_max", "ciphers_server", "tls_ecdh_curve_server"}
_TLS = _CERTIFICATES | _HANDSHAKE | {"ssl_insecure"}
CONNECTION_OPTIONS = _TLS | {"connect_addr", "mode", "upstream_auth"}

_VERSIONS = {"SSL3": "SSLv3", "TLS1": "TLSv1", "TLS1_1": "TLSv1_1", "TLS1_2": "TLSv1_2", "TLS1_3": "TLSv1_3"}


def current_connection_options(settings: Settings) -> ConnectionOptions:
    """Return how mitmproxy's options say to connect. Raises a `SettingError` for one that cannot be honoured."""
    current = ctx.options
    chosen = ConnectionOptions(
        is_insecure=current.ssl_insecure,
        authority_file=_expanded(current.ssl_verify_upstream_trusted_ca),
        authority_folder=_expanded(current.ssl_verify_upstream_trusted_confdir),
        client_certs=current.client_certs,
        least_version=ssl.TLSVersion[_VERSIONS.get(current.tls_version_server_min, "MINIMUM_SUPPORTED")],
        most_version=ssl.TLSVersion[_VERSIONS.get(current.tls_version_server_max, "MAXIMUM_SUPPORTED")],
        ciphers=current.ciphers_server,
        curve={"secp256r1": "prime256v1"}.get(current.tls_ecdh_curve_server, current.tls_ecdh_curve_server),
        local_address=current.connect_addr,
        proxy=_upstream_proxy(),
        silence_seconds=settings.options.silence_seconds,
        stall_seconds=settings.options.stall_seconds,
    )
    given = sorted(filter(current.has_changed, _TLS))
    try:
        if given:  # Loading the usual authorities would only slow the start.
            chosen.tls_context()
    except (OSError, ValueError) as error:
        raise SettingError(f"the options for upstream TLS ({', '.join(given)}) cannot be used: {error}") from None
    return chosen


def _expanded(path: str | None) -> str | None:
    return str(Path(path).expanduser()) if path else None


def _upstream_proxy() -> str | None:
    modes = [mode for mode in ctx.options.mode if mode.startswith("upstream:")]
    specs = {mode.removeprefix("upstream:").partition("@")[0] for mode in modes}
    if len(specs) > 1:
        raise SettingError("the relay sends through one upstream: proxy, and mode names several")
    if not specs:
        return None
    scheme, (host, port) = server_spec.parse(specs.pop(), default_scheme="http")
    login = f"{quote(ctx.options.upstream_auth, safe=':')}@" if ctx.options.upstream_auth else ""
    return f"{scheme}://{login}{f'[{host}]' if ':' in host else host}:{port}"


def connection_options_of(settings: Settings) -> ConnectionOptions:
    """Return the relay's connection options, for a command that runs no mitmproxy."""

    def read(known: options.Options) -> ConnectionOptions:
        update({name: value for name, value in typed_options(known, settings).items() if name in CONNECTION_OPTIONS})
        return current_connection_options(settings)

    return internals.with_default_options(read)
