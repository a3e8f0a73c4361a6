"""What repair takes and gives."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from relaycore.profiles import Profile
from relaycore.profiles.layers import for_model
from relaycore.repair.names import ToolNames
from relaycore.repair.rule import Change
from relaycore.repair.segments import RepairCache
from relaycore.wire.items import Json

type SummaryForm = Literal["message", "compaction"]


@dataclass(frozen=True)
class Target:
    profile: Profile
    """That of this one model."""
    model: str
    foreign: frozenset[str] = frozenset()
    """Ciphertexts that another account made, or that this one has refused."""
    origin: str = ""
    """A hash of the upstream's address, with which what it signs or encrypts can be marked as its own."""

    @classmethod
    def of(cls, profile: Profile, model: str, client_model: str = "") -> "Target":
        return cls(for_model(profile, model, client_model), model)

    def __str__(self) -> str:
        return f"{self.profile.name}:{self.model}"


@dataclass
class Repaired:
    body: Json
    """The very object that was passed in, when nothing changed."""
    changes: list[Change]
    names: ToolNames = field(default_factory=ToolNames)
    summary: SummaryForm | None = None
    """The form in which the client expects a summary back, if the relay has asked the model for one."""
    cache: RepairCache = field(default_factory=RepairCache)

    @cached_property
    def content(self) -> bytes:
        return self.cache.serialise(self.body)
