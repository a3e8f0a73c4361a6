"""Routes: which channels serve which models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import urlsplit

from relaycore.config.routing.channels import BUILT_IN_CHANNELS, Channel, address_of, parse_channel
from relaycore.config.routing.credentials import ClientIdentity
from relaycore.config.routing.providers import REGION_HEADER, CodexProvider, CodexProviders
from relaycore.core.repair import Target
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json
from relaycore.core.wire.text import suggestion
from relaycore.profiles.library import ProfileLibrary, built_in

DEFAULT_DEEPSEEK_MODEL = "deepseek-flash"
BUILT_IN_ROUTES = ("deepseek-*=deepseek", f"ds/*=deepseek:{DEFAULT_DEEPSEEK_MODEL}")
NO_TARGET = "http://127.0.0.1:9"
"""The placeholder reverse target of a relay that goes by its routes alone. It is never connected to."""
_USUAL_BASES = ("/v1", "/backend-api/codex")


class Destination(NamedTuple):
    channel: Channel
    model: str

    def target(self, client_model: str = "") -> Target:
        return Target.of(self.channel.profile, self.model, client_model)

    def __str__(self) -> str:
        return f"{self.channel.name}:{self.model}"


class ThreadRoute(NamedTuple):
    """Where a thread was last served."""

    client_model: str
    channel: str
    upstream_model: str
    detour: Json | None = None
    """If the thread has left its first target: `why`, and `until` (Unix time) if the upstream said so."""
    thread: str = ""
    """The thread's id. Set only on a route that was found for a side job."""


@dataclass(frozen=True)
class Route:
    pattern: str
    targets: tuple[tuple[Channel, str], ...]
    """Channels with their upstream models. An empty model keeps the client's."""

    def __str__(self) -> str:
        targets = (f"{channel.name}:{model}".rstrip(":") for channel, model in self.targets)
        return f"{self.pattern} -> {', '.join(targets)}"


class Router:
    """Maps a model's name, and the address that the client asked for, to channels."""

    def __init__(
        self, channel_specs: Sequence[str] = (), route_specs: Sequence[str] = (), library: ProfileLibrary | None = None
    ) -> None:
        self._library = library or ProfileLibrary()
        self._providers: CodexProviders | None = None
        self._has_key: Callable[[Channel], bool] = lambda _: True
        self._via: dict[str, list[Channel]] = {}
        own = [parse_channel(spec, self._library) for spec in channel_specs]
        names = [channel.name for channel in own]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise SettingError(f"relay_channel: two channels are named {twice}")
        usual = [parse_channel(spec, self._library) for spec in BUILT_IN_CHANNELS]
        self.channels = {channel.name: channel for channel in (*usual, *own)}
        self.own_channels, self.own_names = set(own), set(names)
        self.own_routes = [_parse_route(spec, self.channels) for spec in route_specs]
        self.routes = self.own_routes + [_parse_route(spec, self.channels) for spec in BUILT_IN_ROUTES]
        # A channel serves the models that its profile lists, so that it needs no route of its own.
        for channel in self.channels.values():
            for model in filter(is_literal_name, channel.profile.models):
                if not self.route_for(model):
                    self.routes.append(Route(model, ((channel, ""),)))

    def channel_named(self, name: str) -> Channel:
        """Return the channel that a command's flag names. Raises `SettingError` if there is none."""
        if name not in self.channels:
            raise SettingError(f"Unknown channel {name!r}; {suggestion(name, self.channels)}")
        return self.channels[name]

    def route_for(self, model: str) -> Route | None:
        return next((route for route in self.routes if fnmatchcase(model, route.pattern)), None)

    def model_names(self) -> list[str]:
        """Return the models that a route or its channel's profile names, with those of the user's routes last."""
        slugs = []
        for route in sorted(self.routes, key=lambda route: route in self.own_routes):
            names = [route.pattern, *(model for channel, _ in route.targets for model in channel.profile.models)]
            slugs += [name for name in names if is_literal_name(name) and fnmatchcase(name, route.pattern)]
        return list(dict.fromkeys(slugs))

    def serve_providers(self, providers: CodexProviders, has_key: Callable[[Channel], bool]) -> None:
        self._providers, self._has_key = providers, has_key

    def destinations(self, model: str, default: Channel | None = None) -> list[Destination]:
        if not (route := self.route_for(model)):
            return [Destination(default or self.channels["openai"], model)]
        routed = [Destination(channel, upstream or model) for channel, upstream in route.targets]
        if default and default.provider and route not in self.own_routes:
            return [self._route_or_provider(routed[0], default)]
        return routed

    def default_channel(self, client: ClientIdentity, addressed: Sequence[Channel]) -> Channel:
        """Return the channel for a model with no route: an addressed one that takes any model, or else OpenAI's."""
        if addressed and addressed[0].provider:
            return addressed[0]
        default = self.channels["chatgpt" if client.chatgpt_account else "openai"]
        suitable = (one for one in addressed if one.profile.default_model is None)
        return default if default in addressed else next(suitable, default)

    def channels_via(self, key: str) -> list[Channel]:
        """Return a channel for the provider with this key, followed by the configured channels at its host."""
        if key not in self._via and self._providers:
            provider = self._providers.get(key)
            at_host = self.channels_at(*address_of(urlsplit(provider.url)))
            self._via[key] = [self.channel_for(provider), *at_host]
        return self._via.get(key, [])

    def channels_behind(self, origin: str, base: str, path: str) -> list[Channel]:
        """Like `channels_via`, for a reverse proxy to `origin`. `path` is the request's, and begins with `base`.

        Return [] for OpenAI's address, whose channels are the defaults anyway, one for each kind of login.
        """
        parts, url = urlsplit(origin), origin + base
        usual = (NO_TARGET, self.channels["openai"].url, built_in("openai").url or "")
        if any(address_of(parts) == address_of(urlsplit(one)) for one in usual):
            return []
        at_host, known = self.channels_at(*address_of(parts)), self.channel_at(url)
        if not known and at_host and base in _USUAL_BASES:
            known = at_host[0]
        if known:
            url = known.url
        else:
            known = next((one for one in at_host if one.path and path.startswith(f"{one.path}/")), None)
        provider = CodexProvider(parts.netloc, url, "" if known else self.kind_at(url))
        return [replace(known, url=url, provider=provider) if known else self.channel_for(provider), *at_host]

    def kind_at(self, url: str) -> str:
        """Return the name of the profile with this address, if any. Built-in profiles win over the user's."""
        for kind in sorted(self._library.names, key=self._library.is_own):
            if (its_url := self._library.get(kind).url) and is_same_address(its_url, url):
                return kind
        return ""

    def channel_for(self, provider: CodexProvider) -> Channel:
        """Return a channel for a provider. It has no key of its own, since Codex sends the provider's."""
        if provider.account:
            usual = self.channels["chatgpt"]
            region = ((REGION_HEADER, provider.region),) if provider.region else ()
            return replace(usual, url=provider.url, headers=usual.headers + region, provider=provider)
        if same := self.channel_at(provider.url):
            return replace(same, url=provider.url, key_variables=(), key_file=None, key_command=None, provider=provider)
        name = provider.key if provider.name in self.channels else provider.name
        kind = provider.kind if provider.kind in self._library.names else "openai"
        return Channel(name, self._library.for_channel(kind, name, provider.url), provider.url, provider=provider)

    def channel_at(self, url: str) -> Channel | None:
        """Return the channel with this base URL, with or without `/v1`."""
        parts = urlsplit(url)
        path = parts.path.removesuffix("/v1")
        same = [one for one in self.channels_at(*address_of(parts)) if one.path.removesuffix("/v1") == path]
        return min(same, key=lambda one: bool(one.key_source), default=None)

    def _route_or_provider(self, routed: Destination, own: Channel) -> Destination:
        """Choose a built-in route over the provider only if the model clearly belongs to the route's channel."""
        assert own.provider
        if routed.model in own.profile.models or own.profile == routed.channel.profile:
            return Destination(own, routed.model)
        is_known = bool(own.provider.kind or self.channel_at(own.url))
        is_named = routed.model in routed.channel.profile.models
        can_answer = not routed.channel.key_source or self._has_key(routed.channel)
        if is_named and (is_known or can_answer):
            return routed
        # An unknown server is assumed to be a reseller, which has the rules of the model's own vendor.
        return Destination(own if is_known else replace(own, profile=routed.channel.profile), routed.model)

    def catch_all(self) -> Channel | None:
        return next((route.targets[0][0] for route in self.routes if route.pattern == "*"), None)

    def is_codex_model(self, model: str, options: Sequence[Destination]) -> bool:
        """Whether a side job may have got this model from Codex, and not from the user's choice or route."""
        route = self.route_for(model)
        if route is None:
            return model not in options[0].channel.profile.models
        is_built_in = any(fnmatchcase(model, one.pattern) for one in self.routes[len(self.own_routes) :])
        return route in self.own_routes and route.pattern != model and not is_built_in

    def channels_at(self, host: str, port: int) -> list[Channel]:
        return [channel for channel in self.channels.values() if channel.address == (host.lower(), port)]

    def channels_in_use(self, has_key: Callable[[Channel], bool]) -> list[Channel]:
        """Return the channels that the user defined or routed to, and built-in ones with a key or no alternative."""
        reached = [route for route in self.routes if self.route_for(route.pattern) in (route, None)]
        routed = {channel: None for route in reached for channel, _ in route.targets}
        chosen = {channel for route in self.own_routes for channel, _ in route.targets}
        chosen |= self.own_channels & routed.keys()
        return [channel for channel in routed if channel in chosen or has_key(channel) or not chosen]


def is_same_address(url: str, other: str) -> bool:
    try:
        places = [address_of(urlsplit(one)) for one in (url, other)]
    except ValueError:
        return False
    return len({(host.replace("localhost", "127.0.0.1"), port) for host, port in places}) == 1


def is_literal_name(pattern: str) -> bool:
    return not set(pattern) & set("*?[")


def _parse_route(spec: str, channels: Mapping[str, Channel]) -> Route:
    pattern, _, listed = (part.strip() for part in spec.partition("="))
    if not pattern or not listed or "=" in listed:
        raise SettingError(f"relay_route {spec!r}: write it as MODEL_GLOB=CHANNEL[:UPSTREAM_MODEL][,CHANNEL...]")
    targets = []
    for target in listed.split(","):
        name, _, model = (part.strip() for part in target.partition(":"))
        if name not in channels:
            raise SettingError(f"relay_route {spec!r}: unknown channel {name!r}; {suggestion(name, channels)}")
        targets.append((channels[name], model))
    return Route(pattern, tuple(targets))
