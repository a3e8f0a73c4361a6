"""Keep a thread on the channel that last served it."""

from typing import NamedTuple

from cachetools import LRUCache

from relaycore.routing.credentials import Client
from relaycore.routing.routes import Destination, Router
from relaycore.wire.errors import ApiError

REVIEW_MODEL = "codex-auto-review"
_OUT_OF_QUOTA = ("insufficient_quota", "usage_limit_reached", "usage_not_included", "billing_hard_limit_reached")


class ThreadRoute(NamedTuple):
    """Where a thread was last served."""

    client_model: str
    channel: str
    upstream_model: str


class Affinity:
    def __init__(self) -> None:
        self._routes: LRUCache[tuple[str, str], ThreadRoute] = LRUCache(4096)

    def route_of(self, owner: str, thread: str) -> ThreadRoute | None:
        return self._routes.get((owner, thread))

    def keep(self, owner: str, thread: str, client_model: str, destination: Destination) -> None:
        self._routes[owner, thread] = ThreadRoute(client_model, destination.channel.name, destination.model)


def follows_parent(router: Router, model: str) -> bool:
    return model == REVIEW_MODEL and not router.names_exactly(model)


def choose(router: Router, model: str, options: list[Destination], last: ThreadRoute | None) -> Destination:
    if last and follows_parent(router, model) and (channel := router.channels.get(last.channel)):
        return Destination(channel, model if channel.profile.serves_codex_models else last.upstream_model)
    if last and last.client_model == model:
        return next((option for option in options if (option.channel.name, option.model) == last[1:]), options[0])
    return options[0]


def successor(options: list[Destination], failed: Destination) -> Destination:
    return options[(options.index(failed) + 1) % len(options)] if failed in options else failed


def is_channel_failure(status: int, error: ApiError, channel_has_key: bool, client: Client) -> bool:
    """A bad key, an empty balance or a spent quota. An outage is none: it passes, and the cache is worth the wait."""
    if status == 401:
        # Codex answers this by refreshing a ChatGPT login's token.
        return channel_has_key or not client.chatgpt_account
    return status == 402 or error.code in _OUT_OF_QUOTA
