"""What repair takes and gives."""

import functools
from dataclasses import dataclass, field

from relaycore.profiles import Profile
from relaycore.profiles.fitting import fitted
from relaycore.profiles.layers import for_model, with_remedy
from relaycore.repair.change import Change
from relaycore.repair.names import ToolNames
from relaycore.repair.rules import RULES
from relaycore.repair.run import SummaryForm
from relaycore.repair.segments import RepairCache
from relaycore.wire.items import Json


@dataclass(frozen=True)
class Target:
    profile: Profile
    """That of this one model."""
    model: str
    foreign: frozenset[str] = frozenset()
    """Ciphertexts that another account made, or that this one has refused."""
    origin: str = ""
    """A hash of the upstream's address, with which what it signs or encrypts can be marked as its own."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "profile", _in_effect(self.profile))

    @classmethod
    def of(cls, profile: Profile, model: str, client_model: str = "") -> "Target":
        return cls(for_model(profile, model, client_model), model)

    def __str__(self) -> str:
        return f"{self.profile.name}:{self.model}"


@functools.lru_cache(maxsize=512)
def _in_effect(profile: Profile) -> Profile:
    """With what its selected rules imply, and without what its protocol cannot carry."""
    for name in profile.select:
        if name in RULES and RULES[name].is_on(profile):
            profile = with_remedy(profile, RULES[name].implies)
    return fitted(profile)


@dataclass
class Repaired:
    body: Json
    """The very object that was passed in, when nothing changed."""
    changes: list[Change]
    names: ToolNames = field(default_factory=ToolNames)
    summary: SummaryForm | None = None
    """The form in which the client expects a summary back, if the relay has asked the model for one."""
    cache: RepairCache = field(default_factory=RepairCache)

    @functools.cached_property
    def content(self) -> bytes:
        return self.cache.serialise(self.body)
