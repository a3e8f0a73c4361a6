"""Expiry and deletion, in steps so short that no save waits long.

A thread goes at once, with its row in `heads`: nothing is found except through that table, and a conversation's number
is never used again. The rows that this orphans follow step by step, here or, after a crash, in the next clean-up.
The file shrinks as they go, and the write lock is free between steps. Blobs go last, after their own retention.
"""

import sqlite3
import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from itertools import accumulate, batched
from pathlib import Path
from typing import NamedTuple

from storage.log import SessionLog

_ROWS_A_STEP = 300
_BYTES_A_STEP = 512 * 1024
_BLOBS_A_STEP = 20
_IS_ORPHAN = "NOT EXISTS (SELECT 1 FROM responses_chat_heads AS heads WHERE heads.conversation = stored.conversation)"


class _Table(NamedTuple):
    name: str
    indexed: str
    """The column to walk along. Not every table has an index of conversations."""
    key: str = "rowid"
    size: str = "0"


_TABLES = (
    _Table("items", "conversation", size="length(data)"),
    _Table("sessions", "rowid", size="length(data)"),
    _Table("turns", "conversation"),
    _Table("checkpoints", "rowid"),
    _Table("marks", "key", "key"),
    _Table("blobs", "sha256", "sha256"),
)


class Removed(NamedTuple):
    threads: int
    blobs: int


def clean_up(log: SessionLog) -> Removed:
    """Delete expired threads, then the blobs that nothing has needed for their own retention."""
    now = log.clock()
    expired = ("updated_at <= ?", now - log.config.retention_seconds)
    for name, last_use in _blobs_of(log, *expired):
        log.blobs.touch(name, last_use)
    threads = _remove_threads(log, *expired)
    return Removed(threads, _remove_blobs(log, now - log.config.blob_retention_seconds, set()))


def delete_thread(log: SessionLog, thread: str) -> Removed:
    """Delete a thread, and at once the blobs that only it needed, since the user wants the content gone."""
    blobs = {name for name, _ in _blobs_of(log, "thread = ?", thread)}
    threads = _remove_threads(log, "thread = ?", thread)
    log.cache.clear()
    return Removed(threads, _remove_blobs(log, 0, blobs))


def _blobs_of(log: SessionLog, condition: str, value: object) -> list[sqlite3.Row]:
    tables = "responses_chat_blobs CROSS JOIN responses_chat_heads USING (conversation)"
    with log.database.reading() as connection:
        return connection.execute(f"SELECT sha256, updated_at FROM {tables} WHERE {condition}", (value,)).fetchall()


def _remove_threads(log: SessionLog, condition: str, value: object) -> int:
    removed = log.database.delete_rows("responses_chat_heads", condition, value)
    for table in _TABLES:
        _remove_orphans(log, table)
    log.database.shrink()
    return removed


def _remove_orphans(log: SessionLog, table: _Table) -> None:
    orphans = f"responses_chat_{table.name} AS stored WHERE {_IS_ORPHAN}"
    query = f"SELECT {table.key}, {table.size}, {table.indexed} FROM {orphans} AND {table.indexed} >= ? ORDER BY 3"
    reached, limit = 0, _ROWS_A_STEP
    while True:
        with log.database.reading() as connection:
            found = connection.execute(f"{query} LIMIT ?", (reached, limit)).fetchall()
        if not found:
            return
        fitting = max(1, sum(total <= _BYTES_A_STEP for total in accumulate(row[1] or 0 for row in found)))
        keys, reached, limit = (
            [row[0] for row in found[:fitting]],
            found[fitting - 1][2],
            min(2 * fitting, _ROWS_A_STEP),
        )
        with log.database.upkeep_step() as connection:
            connection.execute(f"DELETE FROM {orphans} AND {table.key} IN ({', '.join('?' * fitting)})", keys)


def _remove_blobs(log: SessionLog, unused_since: float, unwanted: set[str]) -> int:
    def unneeded(connection: sqlite3.Connection, paths: Iterable[Path]) -> list[Path]:
        query = "SELECT 1 FROM responses_chat_blobs WHERE sha256 = ?"
        return [path for path in paths if not connection.execute(query, (path.name,)).fetchone()]

    doomed, removed = [], 0
    with log.database.reading() as connection:
        for path in unneeded(connection, log.blobs.files()):
            with suppress(FileNotFoundError):
                if path.name in unwanted or path.stat().st_mtime <= unused_since:
                    doomed.append(path)
    for batch in batched(doomed, _BLOBS_A_STEP):
        # A save checks its blobs under this same lock, so no blob is deleted between that check and its row.
        with log.database.upkeep_step() as connection:
            for path in unneeded(connection, batch):
                # Windows removes no open file. The next upkeep finds it again.
                with suppress(PermissionError) if sys.platform == "win32" else nullcontext():
                    path.unlink(missing_ok=True)
                    removed += 1
    return removed
