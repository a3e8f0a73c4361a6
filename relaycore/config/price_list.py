"""List prices and context sizes, from the data that comes with `genai-prices`. Nothing is fetched.

The first lookup imports that library, which takes half a second. Code on the event loop looks up in a worker thread.
"""

import functools
import ipaddress
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import orjson

from relaycore.config.routing.routes import Destination
from relaycore.core.wire.items import Json, digest, json_or_none
from relaycore.files import replace_file

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

type Billing = Literal["tokens", "local", "subscription"]

_CLOSED_WEIGHTS = re.compile(r"(claude-(opus|sonnet|haiku)|gemini|grok)-\d")
_PRIVATE_DOMAINS = (".localhost", ".local", ".lan", ".internal", ".home.arpa", ".ts.net")


class PriceListEntry(NamedTuple):
    provider: "Provider"
    model: "ModelInfo"


def billing_of(destination: Destination) -> Billing:
    """Return how a model is paid for. This needs only the profile, so it imports nothing."""
    profile, channel = destination.target().profile, destination.channel
    address = f"{channel.url}/{destination.model}"
    if profile.prices == "subscription" or any(fnmatchcase(address, glob) for glob in profile.subscriptions):
        return "subscription"
    # Vendors sell access to the same servers that people run at home.
    return "local" if profile.prices == "local" and _is_private(channel.address[0]) else "tokens"


def listing_of(destination: Destination) -> PriceListEntry | None:
    """Return the entry whose prices apply to a model. Behind a gateway, that is the entry of the model's maker."""
    named = destination.target().profile.prices
    if named in ("local", "unknown") or billing_of(destination) != "tokens":
        return None
    seller = _seller(named, destination.channel.url)
    if seller and re.match(seller.api_pattern, destination.channel.url):
        return _find(seller, destination.model)
    return (seller and _find(seller, destination.model)) or _makers_listing(destination.model)


def may_run_locally(destination: Destination) -> bool:
    """Whether the user may be serving this model. An unknown server nearby can also be a gateway to a closed model."""
    if destination.target().profile.prices or not _is_private(destination.channel.address[0]):
        return billing_of(destination) == "local"
    return not _CLOSED_WEIGHTS.match(destination.model.rpartition("/")[2])


def context_size(destination: Destination) -> int | None:
    """Return a model's listed context in tokens. A local server has none, since whoever runs it chooses the size."""
    if may_run_locally(destination):
        return None
    seller = _seller(destination.target().profile.prices, destination.channel.url)
    listings = (seller and _find(seller, destination.model), _makers_listing(destination.model))
    return next((one.model.context_window for one in listings if one and one.model.context_window), None)


@functools.cache
def _providers() -> "list[Provider]":
    from genai_prices.data import providers

    return providers


@functools.lru_cache(maxsize=1024)
def _seller(named: str, url: str) -> "Provider | None":
    """Return the price list's provider for this URL, or else the one whose id is `named`."""
    at_address = next((one for one in _providers() if re.match(one.api_pattern, url)), None)
    return at_address or next((one for one in _providers() if one.id == named), None)


def _find(provider: "Provider", model: str) -> PriceListEntry | None:
    """Find a model by its name, or else by the part after a prefix such as `models/` or `anthropic/`."""
    for name in dict.fromkeys((model, model.rpartition("/")[2])):
        if found := provider.find_model(name, all_providers=_providers()):
            return PriceListEntry(provider, found)
    return None


@functools.lru_cache(maxsize=1024)
def _makers_listing(model: str) -> PriceListEntry | None:
    name = model.rpartition("/")[2].lower()
    makers = (one for one in _providers() if one.model_match and one.model_match.is_match(name))
    return next(filter(None, (_find(maker, name) for maker in makers)), None)


def _is_private(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_DOMAINS)


class ContextWindowCache:
    """Caches `context_size` in the state folder, if given, so that start-up and turns need not import the list."""

    def __init__(self, home: Path | None = None) -> None:
        self._path = home and home / "sizes.json"

    def known(self, destination: Destination) -> int | None:
        """Return a size only if it has been looked up before."""
        size = self._sizes.get(_key_of(destination))
        return size if isinstance(size, int) and size > 0 else None

    def look_up(self, destination: Destination) -> int | None:
        """Return a model's listed size. For a model that is new, this takes half a second."""
        if (key := _key_of(destination)) not in self._sizes and not may_run_locally(destination):
            self._sizes[key] = context_size(destination)
            if self._path:
                with suppress(OSError):
                    replace_file(self._path, orjson.dumps({"edition": _edition(), "sizes": self._sizes}))
        return self.known(destination)

    @functools.cached_property
    def _sizes(self) -> Json:
        with suppress(OSError):
            stored = self._path and json_or_none(self._path.read_bytes())
            if isinstance(stored, dict) and stored.get("edition") == _edition() and type(stored.get("sizes")) is dict:
                return dict(stored["sizes"])
        return {}


def _key_of(destination: Destination) -> str:
    return digest(f"{destination.channel.url} {destination.target().profile.prices} {destination.model}")


def _edition() -> list[int]:
    """Return a value that changes when the list or the lookup is upgraded. Reading their versions would be slower."""
    library = find_spec("genai_prices")
    return [Path(path).stat().st_mtime_ns for path in (library and library.origin, __file__) if path]
