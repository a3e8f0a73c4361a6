"""The proxy and the extra certificate authorities for a channel, read from where Codex reads them."""

import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from relaycore.config.routing.channels import Channel, address_of, checked_url
from relaycore.config.routing.environment import AUTHORITY_VARIABLES, PROXY_VARIABLES, plain_codex_environment

_THIS_MACHINE = ("localhost", "127.0.0.0/8", "::1")
_INTERNET_SETTINGS = r"Software\Microsoft\Windows\CurrentVersion\Internet Settings"
_LOGIN = re.compile(r"^(?P<scheme>\w+://)?[^:]*(?::(?P<password>.*))?@")


def proxy_for(channel: Channel) -> SplitResult | None:
    """Return the channel's own `proxy`, else the one that plain Codex would use for its address."""
    if channel.proxy:
        return None if channel.proxy == "none" else urlsplit(channel.proxy)
    environment = plain_codex_environment()
    name = proxy_variable_for(channel.url, environment)
    # In Codex the system's proxy comes after the scheme's own variable, and before ALL_PROXY.
    if name in (None, "ALL_PROXY") and (proxy := _system_proxy_for(channel, environment)):
        return checked_url(proxy, "the system's proxy")
    if not name:
        return None
    proxy = proxy_setting(name, environment)
    return checked_url(proxy if "://" in proxy else f"http://{proxy}", f"{name} (SOCKS is not supported)")


def proxy_variable_for(url: str, environment: Mapping[str, str]) -> str | None:
    """Return the name of the variable that sets this URL's proxy, or None if it is reached directly."""
    parts = urlsplit(url)
    if _is_exempt(*address_of(parts), environment):
        return None
    return next(
        (name for name in (f"{parts.scheme.upper()}_PROXY", "ALL_PROXY") if proxy_setting(name, environment)), None
    )


def system_proxies() -> dict[str, str]:
    """Return the HTTP proxies in the settings of Windows or macOS, by the scheme that they serve."""
    found: dict[str, str] = _from_system("getproxies") or {}
    return {scheme: url for scheme, url in found.items() if url.startswith(("http://", "https://"))}


def hosts_to_exempt(relay: str) -> str:
    """Return the hosts to add to Codex's NO_PROXY.

    On Windows NO_PROXY replaces the system's proxy exceptions, so those are included.
    """
    hosts = [relay]
    if sys.platform == "win32" and not proxy_setting("NO_PROXY", plain_codex_environment()):
        with suppress(OSError, ImportError):
            import winreg

            with winreg.OpenKey(winreg.HKEY_CURRENT_USER, _INTERNET_SETTINGS) as key:
                entries = str(winreg.QueryValueEx(key, "ProxyOverride")[0]).replace("*.", "").split(";")
            hosts[:0] = filter(re.compile(r"[\w.:/-]+").fullmatch, map(str.strip, entries))
    return ",".join(hosts)


def _system_proxy_for(channel: Channel, environment: Mapping[str, str]) -> str | None:
    proxy, (host, port) = system_proxies().get(urlsplit(channel.url).scheme), channel.address
    is_local = any(_covers(entry, host, port) for entry in _THIS_MACHINE)
    if not proxy or is_local or _is_exempt(host, port, environment) or _from_system("proxy_bypass", host):
        return None
    return proxy


def _from_system(function: str, *arguments: str) -> Any:
    """Call urllib's reader for this system. Its portable one ignores the system once any variable is set."""
    source = {"win32": "registry", "darwin": "macosx_sysconf"}.get(sys.platform)
    return getattr(import_module("urllib.request"), f"{function}_{source}")(*arguments) if source else None


def proxy_setting(name: str, environment: Mapping[str, str]) -> str:
    """Return a proxy variable's value. The upper-case name wins, even if it is empty."""
    return environment.get(name, environment.get(name.lower(), "")).strip()


def without_login(proxy: str) -> str:
    return _LOGIN.sub(r"\g<scheme>", proxy)


def proxy_passwords(channels: Iterable[Channel], environment: Mapping[str, str]) -> set[str]:
    proxies = [channel.proxy or "" for channel in channels]
    proxies += [value for name, value in environment.items() if name.upper() in PROXY_VARIABLES]
    written = {found["password"] for found in map(_LOGIN.match, proxies) if found and found["password"]}
    return written | set(map(unquote, written))


def _is_exempt(host: str, port: int, environment: Mapping[str, str]) -> bool:
    return any(_covers(entry, host, port) for entry in proxy_setting("NO_PROXY", environment).split(","))


def _covers(entry: str, host: str, port: int) -> bool:
    entry = entry.strip().lower()
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    domain = entry.removesuffix(f":{port}").removeprefix(".")
    return entry == "*" or (bool(domain) and f".{host}".endswith(f".{domain}"))


def authorities_for(channel: Channel) -> tuple[str, ...]:
    """Return the extra CA bundle to trust, if any. Like Codex, use the first of these variables that is set."""
    environment = plain_codex_environment()
    return tuple(environment[name] for name in AUTHORITY_VARIABLES if environment.get(name))[:1]
