"""Whole-log jobs: listing, checking, expiry and deletion."""

import sqlite3
from collections.abc import Iterator

from storage import deltas, rows, snapshots
from storage.log import SessionLog
from storage.model import Header, Json, StorageError
from storage.removal import Removed, clean_up, delete_thread

__all__ = ["Removed", "clean_up", "delete_thread", "sizes", "threads", "turns", "verify"]

_STORED = "SELECT conversation, response_id, parent_response_id, channel, details, created_at, item_count FROM "
_EITHER_FORM = f"({_STORED}{rows.TURNS} UNION {_STORED}{rows.SNAPSHOTS})"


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
