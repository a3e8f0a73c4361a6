"""What the log stores, how it is configured and how it fails."""

from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from storage.digests import Digests

type Json = dict[str, Any]

MIB = 1024 * 1024
MODES = ("incremental", "shadow", "legacy")


class StorageError(Exception):
    """The log could not do what was asked."""


class Corrupt(StorageError):
    """Stored data failed a check."""


class TooLarge(StorageError):
    """A turn is over the size limit."""


class NewerFormat(StorageError):
    """A later release wrote this database."""


@dataclass
class Config:
    folder: Path
    storage_mode: str = "incremental"
    retention_seconds: int = 604_800
    rebuild_concurrency: int = 2
    max_bytes: int = 128 * MIB
    cache_bytes: int = 80 * MIB
    blob_dir: str = ""
    blob_threshold_bytes: int = 262_144
    blob_retention_seconds: int = 2_592_000

    def __post_init__(self) -> None:
        if self.storage_mode not in MODES:
            raise ValueError(f"the storage mode must be one of: {', '.join(MODES)}")
        self.rebuild_concurrency = min(max(self.rebuild_concurrency, 1), 4)
        self.max_bytes = min(max(self.max_bytes, MIB), 1024 * MIB)

    @property
    def database(self) -> Path:
        return self.folder / "sessions.db"

    @property
    def blobs(self) -> Path:
        return Path(self.blob_dir).expanduser() if self.blob_dir else self.folder / "blobs"


class Header(NamedTuple):
    """A turn's metadata, without its content."""

    owner: str
    thread: str
    response_id: str
    parent_id: str | None = None
    channel: str = ""
    details: Json = {}  # noqa: RUF012
    """Small facts that the caller wants back without a rebuild."""


@dataclass(frozen=True)
class LoggedTurn:
    """A turn with its content. The log caches and shares these objects, so they must not be changed."""

    header: Header
    items: list[Json]
    settings: Json = field(default_factory=dict)
    pending_calls: list[Json] = field(default_factory=list)


@dataclass(frozen=True)
class DeltaBase:
    """A turn, with what its child needs in order to be stored as a delta."""

    turn: LoggedTurn
    size: int
    numbers: array[int] = field(default_factory=lambda: array("q"))
    """Each entry's number in the item store. Empty if only a snapshot holds this turn."""
    digests: Digests = field(default_factory=Digests)
    sizes: array[int] = field(default_factory=lambda: array("q"))


def entries_of(turn: LoggedTurn) -> list[Json]:
    """Return a turn's entries. The settings are entry 0, so they too are stored once while they stay the same."""
    return [turn.settings, *turn.items]


@dataclass
class Counters:
    shadow_matches: int = 0
    shadow_writes: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    incremental_reads: int = 0
    legacy_fallbacks: int = 0
    shadow_read_errors: int = 0
    shadow_write_errors: int = 0
    blob_errors: int = 0
    rebuild_active: int = 0
