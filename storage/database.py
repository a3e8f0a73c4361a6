"""A private, migrated SQLite file that several threads and processes can share.

A write waits for the lock for as long as other writers make progress, and gives up when none has for three seconds.
"""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path

import sqlite_utils

from storage.model import NewerFormat, StorageError

_BUSY_SECONDS = 3
# SQLite's own busy handler sleeps for up to 100 ms, and so misses every short gap between two other transactions.
_RETRY_SECONDS = 0.0005
# Upkeep pauses after each step, and retries less often than a save does, so that saves get the lock first.
_PAUSE_SECONDS = 0.003
_UPKEEP_RETRY_SECONDS = 0.01
_ROWS_A_STEP = 500
_PAGES_A_STEP = 512
# Small pages and a short WAL, because most rows are a kilobyte or two and the folder should stay small.
_SET_UP = ("page_size = 1024", "auto_vacuum = INCREMENTAL", "journal_mode = WAL")
_PER_CONNECTION = (
    "synchronous = NORMAL",
    "wal_autocheckpoint = 128",
    "journal_size_limit = 131072",
    "secure_delete = ON",
)


def sql_migrations(name: str, **scripts: str) -> sqlite_utils.Migrations:
    """Make a migration of each SQL script, in order. Files record these names, so released ones never change."""
    migrations = sqlite_utils.Migrations(name)
    for step, script in scripts.items():

        @migrations(name=step)
        def run(database: sqlite_utils.Database, script: str = script) -> None:
            for statement in script.split(";"):  # `executescript` would commit the transaction.
                database.execute(statement)

    return migrations


class Database:
    def __init__(self, path: Path, migrations: sqlite_utils.Migrations) -> None:
        """Nothing is opened until the first use, and a failed opening is tried again at the next."""
        self.path, self._migrations = path, migrations
        self._idle: list[sqlite3.Connection] = []
        self._opening = threading.Lock()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as connection, connection:
            connection.execute("BEGIN")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction that holds the write lock from its start, against writers in any process."""
        with self._connection() as connection, connection:
            _with_write_lock(connection, "BEGIN IMMEDIATE", _RETRY_SECONDS)
            yield connection

    @contextmanager
    def upkeep_step(self) -> Iterator[sqlite3.Connection]:
        """Open a write transaction for one step of a long job. Other writers go first, and freed pages are released."""
        with self._connection() as connection:
            with connection:
                _with_write_lock(connection, "BEGIN IMMEDIATE", _UPKEEP_RETRY_SECONDS)
                yield connection
            time.sleep(_PAUSE_SECONDS)
            # At once, because SQLite searches the whole list of free pages for each page that it gives back.
            _give_back_pages(connection, at_least=_PAGES_A_STEP // 2)

    def delete_rows(self, table: str, condition: str, *values: object) -> int:
        """Delete matching rows in small steps. A row that stops matching in the meantime stays."""
        with self.reading() as connection:
            found = [row[0] for row in connection.execute(f"SELECT rowid FROM {table} WHERE {condition}", values)]
        deleted = 0
        for batch in batched(found, _ROWS_A_STEP):
            statement = f"DELETE FROM {table} WHERE rowid IN ({', '.join('?' * len(batch))}) AND ({condition})"
            with self.upkeep_step() as connection:
                deleted += connection.execute(statement, (*batch, *values)).rowcount
        return deleted

    def shrink(self) -> None:
        with self._connection() as connection:
            _give_back_pages(connection, at_least=1)
            # Truncating blocks writers while it copies or waits for readers, so copy first and do not let it wait.
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
            _without_waiting(connection, "PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._opening:
                connection = self._idle.pop() if self._idle else self._open()
            try:
                yield connection
            except (sqlite3.Error, OSError):
                connection.close()  # The file may be replaced or repaired before the next use.
                raise
            except BaseException:
                self._idle.append(connection)
                raise
            self._idle.append(connection)
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"{self.path}: {error}") from error

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(mode=0o600)
        connection = sqlite3.connect(self.path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            # Of two processes that set up a new file, SQLite refuses one at once, without its busy handler.
            _retry(lambda: self._migrate(connection), _UPKEEP_RETRY_SECONDS)
            for pragma in _PER_CONNECTION:
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        connection.row_factory = sqlite3.Row
        return connection

    def _migrate(self, connection: sqlite3.Connection) -> None:
        database = sqlite_utils.Database(connection, execute_plugins=False)
        with closing(sqlite_utils.Database(memory=True, execute_plugins=False)) as empty:
            known = {migration.name for migration in self._migrations.pending(empty)}
        applied = {migration.name for migration in self._migrations.applied(database)}
        if unknown := sorted(applied - known):
            raise NewerFormat(
                f"{self.path} was written by a newer release (migration {unknown[0]}); upgrade to open it"
            )
        if applied == known:
            return
        for pragma in _SET_UP:
            connection.execute(f"PRAGMA {pragma}")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            self._migrations.apply(database)


def _give_back_pages(connection: sqlite3.Connection, at_least: int) -> None:
    free = connection.execute("PRAGMA freelist_count").fetchone()[0]
    for _ in range(0, free - at_least + 1, _PAGES_A_STEP):
        _with_write_lock(connection, f"PRAGMA incremental_vacuum({_PAGES_A_STEP})", _UPKEEP_RETRY_SECONDS)
        time.sleep(_PAUSE_SECONDS)


def _with_write_lock(connection: sqlite3.Connection, statement: str, interval: float) -> None:
    _retry(
        lambda: _without_waiting(connection, statement),
        interval,
        progress=lambda: connection.execute("PRAGMA data_version").fetchone()[0],
    )


def _without_waiting(connection: sqlite3.Connection, statement: str) -> None:
    restore = f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}"
    try:
        connection.executescript(f"PRAGMA busy_timeout = 0; {statement}; {restore}")
    except sqlite3.Error:
        connection.execute(restore)
        raise


def _retry(attempt: Callable[[], object], interval: float, progress: Callable[[], object] = bool) -> None:
    """Retry while the database is locked, and give up only if `progress` stops changing."""
    deadline, reached = 0.0, None
    while True:
        try:
            attempt()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
            if time.monotonic() > deadline:
                if reached == (reached := progress()):
                    raise
                deadline = time.monotonic() + _BUSY_SECONDS
            time.sleep(interval)
        else:
            return
