"""A conversation's items, numbered and stored once, in compressed packs of lines."""

import sqlite3
from bisect import bisect_right
from collections.abc import Collection, Iterator
from typing import NamedTuple

from storage.compression import compress, decompress
from storage.model import Corrupt

# Packs are limited in size, so that a long history's last items can be read without the rest.
_PACK_BYTES = 512 * 1024


class Pack(NamedTuple):
    length: int
    data: bytes
    dictionary: int | None = None


def pack_of(lines: Collection[bytes]) -> Pack:
    return Pack(len(lines), compress(b"\n".join(lines)))


def split_into_packs(lines: dict[int, bytes]) -> Iterator[dict[int, bytes]]:
    pack: dict[int, bytes] = {}
    size = 0
    for index, line in lines.items():
        if pack and size + len(line) > _PACK_BYTES:
            yield pack
            pack, size = {}, 0
        pack[index], size = line, size + len(line)
    if pack:
        yield pack


class ItemStore:
    def __init__(self, connection: sqlite3.Connection, conversation: int, limit: int) -> None:
        self._connection, self._conversation, self._limit = connection, conversation, limit

    def pack_like(self, number: int, lines: Collection[bytes]) -> Pack:
        """Compress lines against the pack of item `number`, so that re-serialised items cost almost nothing."""
        source, dictionary = self._dictionary(number)
        return Pack(len(lines), compress(b"\n".join(lines), dictionary), source)

    def append(self, pack: Pack) -> int:
        """Store a pack, and return the number of its first item."""
        first: int = self._connection.execute(
            "INSERT INTO responses_chat_items VALUES (:conversation, coalesce((SELECT first + count "
            "FROM responses_chat_items WHERE conversation = :conversation ORDER BY first DESC LIMIT 1), 0), "
            ":length, :dictionary, :data) RETURNING first",
            {"conversation": self._conversation, **pack._asdict()},
        ).fetchone()[0]
        return first

    def read_pack(self, number: int) -> list[tuple[int, bytes]]:
        """Return the numbered lines of the pack that should hold this item."""
        if (row := self._row(number)) is None:
            return []
        first, count, source, frame = row
        dictionary = b"" if source is None else self._dictionary(source)[1]
        lines = decompress(frame, self._limit, f"item pack {first}", dictionary).split(b"\n")
        return list(enumerate(lines[:count], first))

    def read(self, numbers: list[int]) -> list[bytes]:
        wanted = sorted(set(numbers))
        rows = self._connection.execute(
            "SELECT first, count, dictionary, data FROM responses_chat_items "
            "WHERE conversation = :conversation AND first <= :highest AND first >= (SELECT max(first) "
            "FROM responses_chat_items WHERE conversation = :conversation AND first <= :lowest) ORDER BY first",
            {"conversation": self._conversation, "lowest": wanted[0], "highest": wanted[-1]},
        )
        packs: dict[int, bytes] = {}
        lines: dict[int, bytes] = {}
        for first, count, source, frame in rows:
            if wanted[bisect_right(wanted, first - 1)] < first + count:
                dictionary = b"" if source is None else packs.get(source) or self._dictionary(source)[1]
                packs[first] = decompress(frame, self._limit, f"item pack {first}", dictionary)
                lines.update(enumerate(packs[first].split(b"\n"), first))
        try:
            return [lines[number] for number in numbers]
        except KeyError as error:
            raise Corrupt(f"item {error} is missing") from None

    def _dictionary(self, number: int) -> tuple[int | None, bytes]:
        """Return an item's pack for use as a dictionary, unless it needs one itself: chains would grow without end."""
        row = self._row(number)
        if row is None or row["dictionary"] is not None:
            return None, b""
        return row["first"], decompress(row["data"], self._limit, f"item pack {row['first']}")

    def _row(self, number: int) -> sqlite3.Row | None:
        row: sqlite3.Row | None = self._connection.execute(
            "SELECT first, count, dictionary, data FROM responses_chat_items "
            "WHERE conversation = ? AND first <= ? ORDER BY first DESC LIMIT 1",
            (self._conversation, number),
        ).fetchone()
        return row
