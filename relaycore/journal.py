"""One row for every turn, with no content but error text: what `relaycore log` and `stats` read."""

import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import orjson
import sqlite_utils

from storage.database import Database

RETENTION_SECONDS = 90 * 86_400
_SEARCHED = ("id", "response_id", "request_id", "thread", "error", "warnings")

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

    @property
    def failed(self) -> bool:
        return self.ending in ("failed", "error", "cut", "refused")

    @property
    def repairs_text(self) -> str:
        return " ".join(f"{label}*{count}" if count > 1 else label for label, count in self.repairs.items())

    def line(self) -> str:
        route = f"{self.client_model} -> {self.channel}:{self.upstream_model} " if self.channel else ""
        cache = f" cache {self.cached_tokens}/{self.input_tokens}" if self.input_tokens else ""
        repairs = f" [{self.repairs_text}]" if self.repairs else ""
        return f"{self.id} {route}{self.status or '---'} {self.ending}{cache} {self.seconds:.1f}s{repairs}"


class Journal:
    def __init__(self, home: Path) -> None:
        self._database = Database(home / "turns.db", migrations)

    def add(self, entry: JournalEntry) -> None:
        row = asdict(entry) | {"repairs": orjson.dumps(entry.repairs).decode()}
        with self._database.writing() as connection:
            connection.execute(f"INSERT INTO turns ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)

    def entries(self, search: str = "", since: float = 0) -> list[JournalEntry]:
        """Oldest first."""
        if not self._database.path.exists():
            return []
        matches = " OR ".join(f"instr(lower({column}), lower(:search))" for column in _SEARCHED)
        with self._database.reading() as connection:
            query = f"SELECT * FROM turns WHERE time >= :since AND (:search = '' OR {matches}) ORDER BY time"
            rows = connection.execute(query, {"search": search, "since": since}).fetchall()
        return [JournalEntry(**{**dict(row), "repairs": orjson.loads(row["repairs"])}) for row in rows]

    def clean_up(self) -> None:
        with self._database.writing() as connection:
            connection.execute("DELETE FROM turns WHERE time < ?", (time.time() - RETENTION_SECONDS,))
        self._database.shrink()

    def close(self) -> None:
        self._database.close()
