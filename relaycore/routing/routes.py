"""Routes: which channels serve which models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from relaycore.profiles.library import Library
from relaycore.repair import Target
from relaycore.routing.channels import Channel, parse_channels
from relaycore.routing.credentials import Client
from relaycore.wire.errors import SettingError
from relaycore.wire.text import suggestion

DEFAULT_DEEPSEEK_MODEL = "deepseek-flash"
BUILT_IN_ROUTES = ("deepseek-*=deepseek", f"ds/*=deepseek:{DEFAULT_DEEPSEEK_MODEL}")


class Destination(NamedTuple):
    channel: Channel
    model: str

    def target(self, client_model: str = "") -> Target:
        return Target.of(self.channel.profile, self.model, client_model)

    def __str__(self) -> str:
        return f"{self.channel.name}:{self.model}"


@dataclass(frozen=True)
class Route:
    pattern: str
    targets: tuple[tuple[Channel, str], ...]
    """An empty model keeps the client's."""


class Router:
    def __init__(
        self, channel_specs: Sequence[str] = (), route_specs: Sequence[str] = (), library: Library | None = None
    ) -> None:
        self.channels = parse_channels(channel_specs, library or Library())
        self.own_routes = [parse_route(spec, self.channels) for spec in route_specs]
        self.routes = self.own_routes + [parse_route(spec, self.channels) for spec in BUILT_IN_ROUTES]
        # A channel serves the models that its profile lists, so that it needs no route of its own.
        for channel in self.channels.values():
            for model in filter(is_one_model, channel.profile.models):
                if not self.route_for(model):
                    self.routes.append(Route(model, ((channel, ""),)))

    def route_for(self, model: str) -> Route | None:
        return next((route for route in self.routes if fnmatchcase(model, route.pattern)), None)

    def destinations(self, model: str, default: Channel | None = None) -> list[Destination]:
        if route := self.route_for(model):
            return [Destination(channel, upstream or model) for channel, upstream in route.targets]
        return [Destination(default or self.channels["openai"], model)]

    def default_channel(self, client: Client, addressed: Sequence[Channel]) -> Channel:
        """For a model that no route names. A client that asked for a host with no default model stays there."""
        default = self.channels["chatgpt" if client.chatgpt_account else "openai"]
        suitable = (one for one in addressed if one.profile.default_model is None)
        return default if default in addressed else next(suitable, default)

    def catch_all(self) -> Channel | None:
        return next((route.targets[0][0] for route in self.routes if route.pattern == "*"), None)

    def names_exactly(self, model: str) -> bool:
        return any(route.pattern == model for route in self.routes)

    def channels_at(self, host: str, port: int) -> list[Channel]:
        return [channel for channel in self.channels.values() if channel.address == (host.lower(), port)]


def is_one_model(pattern: str) -> bool:
    return not set(pattern) & set("*?[")


def parse_route(spec: str, channels: Mapping[str, Channel]) -> Route:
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
