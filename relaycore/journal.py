"""One row for every turn, with no content but error text: what `relaycore log` and `stats` read."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import orjson
import sqlite_utils

from relaycore.wire.items import Json, json_text
from storage.database import Database

RETENTION_SECONDS = 90 * 86_400
UNCACHED_TOKENS = 512
"""No miss: upstreams cache in blocks, so the very end of the last prompt is never found."""
_SEARCHED = ("id", "response_id", "request_id", "thread", "error", "warnings", "attempts")
_FAILED = ("failed", "error", "cut", "refused")
_AS_JSON = ("repairs", "attempts")
_DELETED_AT_ONCE = 2000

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
        row = vars(entry) | {name: json_text(getattr(entry, name)) for name in _AS_JSON}
        with self._database.writing() as connection:
            connection.execute(f"INSERT INTO turns ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)

    def entries(
        self, search: str = "", since: float = 0, latest: int | None = None, only_failed: bool = False
    ) -> list[JournalEntry]:
        """Oldest first."""
        if not self._database.path.exists():
            return []
        conditions = ["time >= :since"]
        if search:
            conditions.append(f"({' OR '.join(f'instr(lower({column}), lower(:search))' for column in _SEARCHED)})")
        if only_failed:
            conditions.append(f"ending IN {_FAILED}")
        query = f"SELECT * FROM turns WHERE {' AND '.join(conditions)} ORDER BY time DESC, rowid DESC LIMIT :latest"
        with self._database.reading() as connection:
            rows = connection.execute(query, {"search": search, "since": since, "latest": latest or -1}).fetchall()
        return [JournalEntry(**dict(row) | {name: orjson.loads(row[name]) for name in _AS_JSON}) for row in rows[::-1]]

    def clean_up(self) -> None:
        """In small steps, so that other relays can write between them."""
        expired, deleted = "SELECT rowid FROM turns WHERE time < ? LIMIT ?", _DELETED_AT_ONCE
        while deleted == _DELETED_AT_ONCE:
            with self._database.writing() as connection:
                bounds = time.time() - RETENTION_SECONDS, _DELETED_AT_ONCE
                deleted = connection.execute(f"DELETE FROM turns WHERE rowid IN ({expired})", bounds).rowcount
        self._database.shrink()

    def close(self) -> None:
        self._database.close()
