"""One row for every turn, with no content but error text: what `relaycore log` and `stats` read."""

import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson
import sqlite_utils

from relaycore.wire.exact import whole_characters
from relaycore.wire.items import Json, json_text
from storage.database import Database

RETENTION_SECONDS = 90 * 86_400
UNCACHED_TOKENS = 512
"""No miss: upstreams cache in blocks, so the very end of the last prompt is never found."""
_IDS = ("id", "response_id", "request_id", "thread")
_TEXTS = ("error", "warnings", "attempts")
_FAILED = ("failed", "error", "cut", "refused")
_AS_JSON = ("repairs", "attempts")
_LARGEST_INTEGER = 2**63 - 1
# SQLite uses a partial index only for a query that repeats its condition.
_HAS_FAILED = f"ending IN {_FAILED}"
_HAS_TEXT = "error || warnings || attempts != '[]'"

migrations = sqlite_utils.Migrations("journal")


@migrations(name="format_1")
def format_1(database: sqlite_utils.Database) -> None:
    database.execute(
        """CREATE TABLE turns (
            id TEXT, time REAL, thread TEXT, channel TEXT, client_model TEXT, upstream_model TEXT, status INTEGER,
            ending TEXT, repairs TEXT, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
            seconds REAL, response_id TEXT, request_id TEXT, error TEXT, warnings TEXT
        )"""
    )


@migrations(name="format_2")
def format_2(database: sqlite_utils.Database) -> None:
    database.execute("ALTER TABLE turns ADD COLUMN attempts TEXT NOT NULL DEFAULT '[]'")
    database.execute("ALTER TABLE turns ADD COLUMN cache_break TEXT NOT NULL DEFAULT ''")
    database.execute("CREATE INDEX turns_by_time ON turns (time)")


@migrations(name="format_2_indexes")
def format_2_indexes(database: sqlite_utils.Database) -> None:
    for column in ("id", "response_id", "request_id", "thread"):
        database.execute(f"CREATE INDEX turns_by_{column} ON turns ({column}, time)")
    database.execute("CREATE INDEX failed_turns ON turns (time) WHERE ending IN ('failed', 'error', 'cut', 'refused')")
    database.execute("CREATE INDEX turns_with_text ON turns (time) WHERE error || warnings || attempts != '[]'")


@dataclass
class JournalEntry:
    id: str
    time: float
    thread: str = ""
    channel: str = ""
    client_model: str = ""
    upstream_model: str = ""
    status: int = 0
    ending: str = ""
    """completed, incomplete, failed, error, cut, abandoned (by the client), refused (by the relay) or retried."""
    repairs: dict[str, int] = field(default_factory=dict)
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0
    response_id: str = ""
    request_id: str = ""
    error: str = ""
    warnings: str = ""
    attempts: list[Json] = field(default_factory=list)
    """Each upstream request of a turn that took several: its channel, model, remedy, status and error."""
    cache_break: str = ""
    """What changed early in the prompt, if the upstream found less of it cached than the last turn had sent."""

    @property
    def failed(self) -> bool:
        return self.ending in _FAILED

    @property
    def repairs_text(self) -> str:
        return " ".join(f"{label}*{count}" if count > 1 else label for label, count in self.repairs.items())

    def line(self) -> str:
        route = f"{self.client_model} -> {self.channel}:{self.upstream_model} " if self.channel else ""
        cache = f" cache {self.cached_tokens}/{self.input_tokens}" if self.input_tokens else ""
        repairs = f" [{self.repairs_text}]" if self.repairs else ""
        attempts = f" {len(self.attempts)} attempts" if self.attempts else ""
        return f"{self.id} {route}{self.status or '---'} {self.ending}{cache} {self.seconds:.1f}s{attempts}{repairs}"


class Journal:
    def __init__(self, home: Path) -> None:
        self._database = Database(home / "turns.db", migrations)

    def add(self, entry: JournalEntry) -> None:
        row = {name: _storable(value) for name, value in vars(entry).items()}
        row |= {name: json_text(row[name]) for name in _AS_JSON}
        with self._database.writing() as connection:
            connection.execute(f"INSERT INTO turns ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)

    def entries(
        self, search: str = "", since: float = 0, latest: int | None = None, only_failed: bool = False
    ) -> list[JournalEntry]:
        """Oldest first. `search` is a whole id, or any part of an id or of a turn's errors and warnings."""
        if not self._database.path.exists():
            return []
        search = whole_characters(search)
        pattern = "%" + re.sub(r"[%_^]", r"^\g<0>", search) + "%"
        values = {"search": search, "pattern": pattern, "since": since, "latest": latest or -1}
        with self._database.reading() as connection:
            is_id = " OR ".join(f"{column} = :search" for column in _IDS)
            if not search:
                matches = ["TRUE"]
            elif connection.execute(f"SELECT 1 FROM turns WHERE {is_id}", values).fetchone():
                # Each of these has an index. Only a part of an id takes a walk through the table.
                matches = [*(f"{column} = :search" for column in _IDS), f"{_HAS_TEXT} AND {_contains(_TEXTS)}"]
            else:
                matches = [_contains((*_IDS, *_TEXTS))]
            latest_first = "ORDER BY time DESC, rowid DESC LIMIT :latest"
            wanted = f"time >= :since AND {_HAS_FAILED if only_failed else 'TRUE'}"
            found = " UNION ".join(
                f"SELECT * FROM (SELECT rowid FROM turns WHERE {match} AND {wanted} {latest_first})"
                for match in matches
            )
            rows = connection.execute(f"SELECT * FROM turns WHERE rowid IN ({found}) {latest_first}", values).fetchall()
        return [JournalEntry(**dict(row) | {name: orjson.loads(row[name]) for name in _AS_JSON}) for row in rows[::-1]]

    def clean_up(self) -> None:
        self._database.delete_rows("turns", "time < ?", time.time() - RETENTION_SECONDS)
        self._database.shrink()

    def close(self) -> None:
        self._database.close()


def _contains(columns: tuple[str, ...]) -> str:
    return "(" + " OR ".join(f"{column} LIKE :pattern ESCAPE '^'" for column in columns) + ")"


def _storable(value: Any) -> Any:
    """A header can hold bytes that are not UTF-8, and an upstream can report any number of tokens."""
    if isinstance(value, dict):
        return {name: _storable(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_storable(inner) for inner in value]
    if isinstance(value, int):
        return min(value, _LARGEST_INTEGER)
    return whole_characters(value) if isinstance(value, str) else value
