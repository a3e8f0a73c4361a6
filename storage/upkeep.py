"""Whole-log jobs: listing, checking, expiry and deletion."""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from storage import deltas, rows, snapshots
from storage.log import SessionLog
from storage.model import Header, Json, StorageError
from storage.schema import CONVERSATION_TABLES

_STORED = "SELECT conversation, response_id, parent_response_id, channel, details, created_at, item_count FROM "
_EITHER_FORM = f"({_STORED}{rows.TURNS} UNION {_STORED}{rows.SNAPSHOTS})"


class Removed(NamedTuple):
    threads: int
    blobs: int


def threads(log: SessionLog) -> list[Json]:
    with log.database.reading() as connection:
        found = connection.execute(
            "SELECT thread, owner, heads.response_id, updated_at, count(*) AS turns, "
            "max(iif(stored.response_id = heads.response_id, channel, '')) AS channel, "
            "max(iif(stored.response_id = heads.response_id, item_count, 0)) AS items "
            f"FROM responses_chat_heads AS heads JOIN {_EITHER_FORM} AS stored USING (conversation) "
            "GROUP BY conversation ORDER BY updated_at DESC"
        )
        return [dict(row) for row in found]


def turns(log: SessionLog, thread: str) -> list[Header]:
    with log.database.reading() as connection:
        found = connection.execute(
            f"{rows.select_headers(_EITHER_FORM)} WHERE thread = ? ORDER BY created_at",
            (thread,),
        )
        return [rows.header_of(row) for row in found]


def sizes(log: SessionLog) -> dict[str, int]:
    with log.database.reading() as connection:
        tables = {"threads": "heads", "turns": "turns", "checkpoints": "checkpoints", "snapshots": "sessions"}
        counts = {
            name: connection.execute(f"SELECT count(*) FROM responses_chat_{table}").fetchone()[0]
            for name, table in tables.items()
        }
    blobs = [path.stat().st_size for path in log.blobs.files()]
    files = log.config.folder.glob(f"{log.config.database.name}*")
    return counts | {
        "blobs": len(blobs),
        "database_bytes": sum(f.stat().st_size for f in files),
        "blob_bytes": sum(blobs),
    }


def verify(log: SessionLog) -> Iterator[tuple[str, str | None]]:
    """Read every stored form from disk. Yields what was checked, and its problem if it has one."""
    with log.database.reading() as connection:
        verdict = connection.execute("PRAGMA quick_check").fetchone()[0]
        yield "the database", None if verdict == "ok" else verdict
        for table, read in ((rows.TURNS, deltas.read), (rows.SNAPSHOTS, snapshots.read)):
            for row in connection.execute(rows.select_headers(table)).fetchall():
                problem = None
                try:
                    read(connection, row["conversation"], rows.header_of(row), log.decoder())
                except (StorageError, sqlite3.DatabaseError) as error:
                    problem = str(error)
                yield f"thread {row['thread']}, turn {row['response_id']}", problem


def clean_up(log: SessionLog) -> Removed:
    """Delete expired threads, then the blobs that nothing has needed for their own retention."""
    now, deleted = log.clock(), 0
    while True:
        # Picked under the write lock, so a save that renews the thread comes wholly before or after.
        with log.database.writing() as connection:
            expired = connection.execute(
                "SELECT conversation, updated_at FROM responses_chat_heads WHERE updated_at <= ? LIMIT 1",
                (now - log.config.retention_seconds,),
            ).fetchone()
            if expired is None:
                break
            for name in _delete_conversation(connection, expired["conversation"]):
                log.blobs.touch(name, expired["updated_at"])
        deleted += 1
    return Removed(deleted, _sweep(log, now - log.config.blob_retention_seconds, set()))


def delete_thread(log: SessionLog, thread: str) -> Removed:
    """The blobs that only this thread needed go at once: the user wants the content gone."""
    with log.database.writing() as connection:
        found = connection.execute(
            "SELECT conversation FROM responses_chat_heads WHERE thread = ?", (thread,)
        ).fetchall()
        blobs = {name for row in found for name in _delete_conversation(connection, row[0])}
    log.cache.clear()
    return Removed(len(found), _sweep(log, 0, blobs))


def _delete_conversation(connection: sqlite3.Connection, conversation: int) -> list[str]:
    blobs = connection.execute(
        "SELECT sha256 FROM responses_chat_blobs WHERE conversation = ?", (conversation,)
    ).fetchall()
    for table in CONVERSATION_TABLES:
        connection.execute(f"DELETE FROM {table} WHERE conversation = ?", (conversation,))
    return [row[0] for row in blobs]


def _sweep(log: SessionLog, unused_since: float, unwanted: set[str]) -> int:
    # Saves write their blobs under the same lock, so none is caught between its file and its row.
    with log.database.writing() as connection:
        needed = {row[0] for row in connection.execute("SELECT sha256 FROM responses_chat_blobs")}
        unneeded = [path for path in log.blobs.files() if path.name not in needed]
        doomed = [path for path in unneeded if path.name in unwanted or path.stat().st_mtime <= unused_since]
        for path in doomed:
            path.unlink()
    log.database.shrink()
    return len(doomed)
