"""The request that Codex posts to `/alpha/search`, and which hosts in it are public and may be sent on."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, ConfigDict, Field

_LONGEST_URL = 8192


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class SearchQuery(_FrozenModel):
    q: str
    recency: Annotated[int, Field(ge=0)] | None = None
    """In days."""
    domains: list[str] | None = None


class OpenCommand(_FrozenModel):
    ref_id: str
    lineno: Annotated[int, Field(ge=0)] | None = None


class FindCommand(_FrozenModel):
    ref_id: str
    pattern: str


class WebCommands(_FrozenModel, extra="allow"):
    search_query: list[SearchQuery] | None = None
    open: list[OpenCommand] | None = None
    find: list[FindCommand] | None = None
    response_length: str | None = None

    @property
    def unsupported(self) -> list[str]:
        return [name for name, given in (self.model_extra or {}).items() if given]


class DomainFilters(_FrozenModel):
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None

    def allow(self, url: str) -> bool:
        is_allowed = not self.allowed_domains or is_within(url, self.allowed_domains)
        return is_allowed and not is_within(url, self.blocked_domains or ())


class SearchSettings(_FrozenModel):
    external_web_access: bool | str = False
    filters: DomainFilters = Field(default_factory=DomainFilters)

    @property
    def mode(self) -> Literal["cached", "indexed", "live"]:
        """The search mode that Codex's `web_search` setting asks for. An unknown one counts as the strictest."""
        if self.external_web_access is True or self.external_web_access == "live":
            return "live"
        return "indexed" if self.external_web_access == "indexed" else "cached"


class SearchRequest(_FrozenModel):
    commands: WebCommands = Field(default_factory=WebCommands)
    settings: SearchSettings = Field(default_factory=SearchSettings)
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None


def host_of(url: str) -> str:
    """Return the host of a plain web address, or else "". Parsers disagree on a backslash, so it is refused."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    is_plain = parts.scheme in ("http", "https") and not set(parts.netloc) & set("@\\ ") and url.isprintable()
    return (parts.hostname or "").rstrip(".") if is_plain and len(url) <= _LONGEST_URL else ""


def domain_of(given: str) -> str:
    """Return the domain that is meant. Models and users also write one as a URL, or with a star."""
    return host_of(given.strip() if "://" in given else f"https://{given.strip().lstrip('*.')}")


def is_within(url: str, domains: Iterable[str]) -> bool:
    return any(f".{host_of(url)}".endswith(f".{domain}") for domain in map(domain_of, domains) if domain)


_PRIVATE_DOMAINS = ("arpa", "onion", "fritz.box", "ts.net", "nip.io", "sslip.io", "localtest.me", "lvh.me")
"""Domains under a public suffix whose hosts are private."""
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_IN_A_QUERY = re.compile(
    r"""(?:-?\bsite:|\b(?=https?://))(?P<address>[^\s"'<>(),;]+)"""
    # Other private endings are also names in code, as in `threading.local` and `Path.home`.
    r"|(?<![\w.-])[\w.-]+\.(?:corp|lan|intranet|localdomain|home\.arpa)(?![\w-]|\.\w)\S*",
    re.IGNORECASE,
)


def is_public(host: str) -> bool:
    """Whether a host is public. A name needs a registered top-level domain, which rules out `127.1` too."""
    from publicsuffix2 import get_tld  # It reads its list, which few runs need.

    try:
        name = unquote(host).encode("idna").decode().lower().rstrip(".")
    except UnicodeError:
        return False
    try:
        return _is_public_address(ipaddress.ip_address(name))
    except ValueError:
        pass
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)+", name) or f".{name}".endswith(tuple(f".{d}" for d in _PRIVATE_DOMAINS)):
        return False
    return name.endswith(".example") or get_tld(name, strict=True) is not None


def is_public_domain(given: str) -> bool:
    """Whether a search filter's domain is public. It may be a whole top-level domain."""
    domain = domain_of(given)
    return is_public(domain) or (domain.isalpha() and is_public(f"any.{domain}"))


def without_private_hosts(query: str) -> str:
    return _IN_A_QUERY.sub(lambda found: found[0] if is_public_domain(found["address"] or "") else "", query)


def _is_public_address(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        inner = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped
        if inner := inner or address.sixtofour:
            return _is_public_address(inner)
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)
