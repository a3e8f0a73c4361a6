"""A remedy is a small overlay on a profile, in the words that users write."""

from collections.abc import Iterable
from functools import reduce
from typing import Literal, NamedTuple

from relaycore.profiles.layers import narrowed
from relaycore.repair import LossKind
from relaycore.wire.items import Json, json_text

type Loss = tuple[LossKind, object]
"""A kind, and which item, tool or field is meant."""
type Remedies = tuple[Remedy, ...]


class Remedy(NamedTuple):
    overlay: Json
    fallback: str = ""
    """For one that the error did not point at, which fallback it is."""
    scope: Literal["turn", "history", "thread", "channel"] = "thread"
    """What it is remembered for. One for a `thread` may reach the channel; one for its `history` never does."""
    may_cut: bool = False
    """The error has stated the size to which it cuts text."""
    sealed: frozenset[str] = frozenset()
    """Ciphertexts to leave out."""
    cures: str = ""
    """The complaint that it was tried for."""
    loses: frozenset[Loss] = frozenset()
    """Known once a request has been repaired with it."""

    @property
    def is_sure(self) -> bool:
        """Lossless, and the error named its object: a mistake would cost nothing."""
        return not (self.fallback or self.loses)

    def __str__(self) -> str:
        return self.fallback or ("without ciphertext that was refused" if self.sealed else json_text(self.overlay))


def combined(overlays: Iterable[Json]) -> Json:
    nothing: Json = {}
    return reduce(narrowed, overlays, nothing)
