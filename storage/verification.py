"""Check every stored turn against its hashes, reading each item and each blob once."""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import compress, count, groupby
from operator import itemgetter, ne
from pathlib import Path
from typing import NamedTuple

from storage import deltas, rows, snapshots
from storage.blobs import Blobs
from storage.codec import ItemDecoder
from storage.digests import Digests, sha256
from storage.items import ItemStore
from storage.log import SessionLog
from storage.model import Corrupt, StorageError


def verify(log: SessionLog) -> Iterator[tuple[str, str | None]]:
    """Read every stored form from disk. Yields what was checked, and its problem if it has one."""
    with log.database.reading() as connection:
        verdict = connection.execute("PRAGMA quick_check").fetchone()[0]
    yield "the database", None if verdict == "ok" else verdict
    decoder = ItemDecoder(_BlobsReadOnce(log.blobs.folder), log.config.max_bytes)
    for table in (rows.TURNS, rows.SNAPSHOTS):
        with log.database.reading() as connection:
            headers = connection.execute(f"{rows.select_headers(table)} ORDER BY stored.rowid").fetchall()
        conversation_of = itemgetter("conversation")
        for conversation, turns in groupby(sorted(headers, key=conversation_of), conversation_of):
            # One transaction for each thread, since the WAL of a live relay grows for as long as one lasts.
            with log.database.reading() as connection:
                replay = _ChainVerifier(connection, conversation, decoder)
                for row in turns:
                    problem = None
                    try:
                        header = rows.header_of(row)
                        if table == rows.SNAPSHOTS:
                            snapshots.read(connection, conversation, header, ItemDecoder(decoder.blobs, decoder.limit))
                        elif stored := rows.fetch(connection, table, conversation, header.response_id):
                            replay.check(stored)
                    except (StorageError, sqlite3.DatabaseError) as error:
                        problem = str(error)
                    yield f"thread {row['thread']}, turn {row['response_id']}", problem


class _BlobsReadOnce(Blobs):
    """Blobs that are verified only once. One that has already passed is read as empty."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._whole: set[tuple[str, int]] = set()

    def read(self, name: str, length: int) -> bytes:
        data = b"" if (name, length) in self._whole else super().read(name, length)
        self._whole.add((name, length))
        return data


class _Item(NamedTuple):
    digest: bytes
    size: int = 0
    problem: str = ""


class _ChainVerifier:
    """One conversation's history, updated from turn to turn instead of being rebuilt."""

    def __init__(self, connection: sqlite3.Connection, conversation: int, decoder: ItemDecoder) -> None:
        self._connection, self._blobs, self._limit = connection, decoder.blobs, decoder.limit
        self._store = ItemStore(connection, conversation, decoder.limit)
        self._items: dict[int, _Item] = {}
        # The links that were applied, and the numbers that they gave.
        self._chain: list[bytes] = []
        self._numbers: list[int] = []
        # The item numbers that `_digests`, `_size` and `_problems` currently describe.
        self._counted: list[int] = []
        self._digests, self._size = Digests(), 0
        self._problems: dict[int, str] = {}

    def check(self, row: sqlite3.Row) -> None:
        self._follow(deltas.chain_of(self._connection, row))
        for problem in self._problems.values():
            raise Corrupt(problem)
        rows.check_items(row, len(self._counted), self._digests)
        rows.check_size(self._size, self._limit)
        rows.checked_pending_calls(row, self._limit)

    def _follow(self, chain: list[bytes]) -> None:
        applied, self._chain = self._chain, []  # After a failure, the next turn starts from its checkpoint.
        changed: Iterable[int]
        if applied and chain[: len(applied)] == applied:
            changed = [at for delta in chain[len(applied) :] for at in deltas.apply(self._numbers, delta)]
        else:
            self._numbers = deltas.numbers_of(chain, self._limit)
            changed = list(compress(count(), map(ne, self._counted, self._numbers)))
        while len(self._counted) > len(self._numbers):
            self._size -= self._items[self._counted.pop()].size
            self._problems.pop(len(self._counted), None)
        self._digests.truncate(length := len(self._counted))
        for index in (*(at for at in changed if at < length), *range(length, len(self._numbers))):
            self._count(index, self._numbers[index])
        self._chain = chain

    def _count(self, index: int, number: int) -> None:
        item = self._items.get(number) or self._read(number)
        self._size += item.size - sum(self._items[old].size for old in self._counted[index : index + 1])
        self._counted[index : index + 1] = [number]
        self._digests.put(index, item.digest)
        self._problems.pop(index, None)
        if item.problem:
            self._problems[index] = item.problem

    def _read(self, number: int) -> _Item:
        try:
            for neighbour, line in self._store.read_pack(number):
                self._items.setdefault(neighbour, self._judged(line))
            problem = f"item {number} is missing"
        except (StorageError, sqlite3.DatabaseError) as error:
            problem = str(error)
        return self._items.setdefault(number, _Item(sha256(b""), problem=problem))

    def _judged(self, line: bytes) -> _Item:
        decoder = ItemDecoder(self._blobs, self._limit)
        try:
            decoder.decode([line])
        except StorageError as error:
            return _Item(sha256(line), problem=str(error))
        return _Item(sha256(line), decoder.sizes[0])
