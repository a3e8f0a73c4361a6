"""Describe the routed models, for `relaycore models`, `GET /v1/models` and Codex's catalog."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from relaycore.config.price_list import ContextWindowCache
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.routes import Destination, Router
from relaycore.config.settings import Settings
from relaycore.core.wire.items import Json
from relaycore.profiles import Profile
from relaycore.profiles.layers import fitted, with_remedy

CAUTIOUS_CONTEXT = 128_000
"""The context assumed where no profile or list gives one. Codex would assume more than twice as much."""

_USUAL_EFFORTS = ("low", "medium", "high")
_NAMED_AS_CODEX_DOES = re.compile(r"gpt-([5-9]|daybreak)|codex-")


class RoutedModel(NamedTuple):
    slug: str
    destinations: list[Destination]
    profile: Profile
    """The first destination's profile, with any lessons applied."""
    is_codex_own: bool
    """Whether the upstream's model is named like one of Codex's own, whose limits Codex already knows."""
    listed_context: int | None = None

    @property
    def context(self) -> int | None:
        """The size of the context in tokens, or None to leave it to Codex."""
        return self.profile.context or (None if self.is_codex_own else self.listed_context or CAUTIOUS_CONTEXT)

    @property
    def context_is_assumed(self) -> bool:
        return not (self.profile.context or self.is_codex_own or self.listed_context)

    @property
    def efforts(self) -> tuple[str, ...]:
        return _efforts_of(self.profile)

    @property
    def input_modalities(self) -> list[str]:
        return ["text", "image"] if self.profile.reads_images else ["text"]

    def as_listed(self) -> Json:
        """Return the model as an entry of `GET /v1/models`."""
        return {
            "id": self.slug,
            "object": "model",
            "created": 0,
            "owned_by": self.destinations[0].channel.name,
            "context_window": self.context,
            "input_modalities": self.input_modalities,
        }


class RoutedModels:
    """Describes a router's models. `learned` gives the overlay that lessons put on a destination's profile."""

    def __init__(
        self, router: Router, learned: Callable[[Destination], Json] | None = None, home: Path | None = None
    ) -> None:
        self.router, self._learned, self._sizes = router, learned, ContextWindowCache(home)

    @classmethod
    def of(cls, settings: Settings) -> "RoutedModels":
        """Describe the models as they are configured, for Codex's catalog.

        Lessons are left out. A catalog serves every key, and Codex stays within its limits, so it would never send
        the larger prompt or the image that disproves a lesson.
        """
        return cls(settings.router, home=settings.home)

    def get(self, slug: str) -> RoutedModel:
        destinations = self.router.destinations(slug)
        first = destinations[0]
        learned = self._learned(first) if self._learned else {}
        profile = fitted(with_remedy(first.target(slug).profile, learned))
        is_codex_own = is_named_as_codex_does(first.model.rpartition("/")[2])
        listed = None if profile.context or is_codex_own else self._sizes.look_up(first)
        return RoutedModel(slug, destinations, profile, is_codex_own, listed)

    def listed(self) -> list[RoutedModel]:
        """Return the models that a route or its channel's profile names. Those that lack a key come last."""
        keys = Keys(self.router.channels.values())
        models = map(self.get, self.router.model_names())
        return sorted(models, key=lambda model: keys.lacks_key(model.destinations[0].channel))


def _efforts_of(profile: Profile) -> tuple[str, ...]:
    """Return the efforts to offer for a model: none if it takes none, so that Codex sends one only when told to."""
    return profile.efforts or (_USUAL_EFFORTS if profile.takes_effort else ())


def default_effort(profile: Profile) -> str | None:
    efforts = _efforts_of(profile)
    return "high" if "high" in efforts else next(reversed(efforts), None)


def is_named_as_codex_does(model: str) -> bool:
    return bool(_NAMED_AS_CODEX_DOES.match(model))
