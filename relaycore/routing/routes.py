"""Routes: which channels serve which models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from relaycore.repair import Target
from relaycore.routing.channels import Channel, SettingError, parse_channels, suggestion
from relaycore.routing.credentials import Client

DEFAULT_DEEPSEEK_MODEL = "deepseek-flash"
BUILT_IN_ROUTES = ("deepseek-*=deepseek", f"ds/*=deepseek:{DEFAULT_DEEPSEEK_MODEL}")


class Destination(NamedTuple):
    channel: Channel
    model: str

    def target(self, foreign: frozenset[str] = frozenset()) -> Target:
        return Target(self.channel.kind, self.model, self.channel.is_chatgpt, foreign)

    def __str__(self) -> str:
        return f"{self.channel.name}:{self.model}"


@dataclass(frozen=True)
class Route:
    pattern: str
    targets: tuple[tuple[Channel, str], ...]
    """An empty model keeps the client's."""


class Router:
    def __init__(self, channel_specs: Sequence[str] = (), route_specs: Sequence[str] = ()) -> None:
        self.channels = parse_channels(channel_specs)
        self.routes = [parse_route(spec, self.channels) for spec in (*route_specs, *BUILT_IN_ROUTES)]

    def route_for(self, model: str) -> Route | None:
        return next((route for route in self.routes if fnmatchcase(model, route.pattern)), None)

    def destinations(self, model: str, default: Channel | None = None) -> list[Destination]:
        if route := self.route_for(model):
            return [Destination(channel, upstream or model) for channel, upstream in route.targets]
        return [Destination(default or self.channels["openai"], model)]

    def default_channel(self, client: Client, addressed: Sequence[Channel]) -> Channel:
        """For a model that no route names. A client that asked for an OpenAI channel's host stays there."""
        default = self.channels["chatgpt" if client.chatgpt_account else "openai"]
        return default if default in addressed else next((one for one in addressed if one.kind == "openai"), default)

    def catch_all(self) -> Channel | None:
        return next((route.targets[0][0] for route in self.routes if route.pattern == "*"), None)

    def names_exactly(self, model: str) -> bool:
        return any(route.pattern == model for route in self.routes)

    def channels_at(self, host: str, port: int) -> list[Channel]:
        return [channel for channel in self.channels.values() if channel.address == (host.lower(), port)]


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
