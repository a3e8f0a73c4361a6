"""What repair takes and gives."""

from dataclasses import dataclass, field
from typing import Literal

from relaycore.repair.names import ToolNames
from relaycore.repair.rules import Change
from relaycore.repair.stretches import Settled
from relaycore.wire.items import Json

type Kind = Literal["deepseek", "openai"]


@dataclass(frozen=True)
class Target:
    kind: Kind
    model: str
    chatgpt: bool = False
    foreign: frozenset[str] = frozenset()
    """Seals that another account made, or that this one has refused."""


@dataclass
class Repaired:
    body: Json
    """The very object that was passed in, when nothing changed."""
    changes: list[Change]
    names: ToolNames = field(default_factory=ToolNames)
    summary: Literal["message", "compaction"] | None = None
    """The form in which the client expects a summary back, if it asked for one."""
    settled: Settled = field(default_factory=Settled)

    def serialised(self) -> bytes:
        return self.settled.serialise(self.body)
