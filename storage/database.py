"""A private, migrated SQLite file that several threads and processes can share."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlite_utils

from storage.model import NewerFormat, StorageError

_BUSY_SECONDS = 3
# Small pages and a short WAL, because most rows are a kilobyte or two and the folder should stay small.
_SET_UP = ("page_size = 1024", "auto_vacuum = INCREMENTAL", "journal_mode = WAL")
_PER_CONNECTION = (
    "synchronous = NORMAL",
    "wal_autocheckpoint = 128",
    "journal_size_limit = 131072",
    "secure_delete = ON",
)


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
        """Holds SQLite's write lock from the start, which shuts out every other writer, in any process."""
        with self._connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def shrink(self) -> None:
        with self._connection() as connection:
            connection.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")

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
                connection.close()  # The file may be replaced or mended before the next use.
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
            self._migrate(connection)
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
