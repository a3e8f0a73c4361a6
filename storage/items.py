"""A conversation's items, numbered and stored once, in compressed packs of lines."""

import sqlite3
from bisect import bisect_right

from storage.compression import compress, decompress
from storage.model import Corrupt


class ItemStore:
    def __init__(self, connection: sqlite3.Connection, conversation: int, limit: int) -> None:
        self._connection, self._conversation, self._limit = connection, conversation, limit

    def append(self, lines: list[bytes], similar_to: int | None = None) -> range:
        """Store a pack. Re-serialised items cost almost nothing, given `similar_to`, their old form."""
        last = self._connection.execute(
            "SELECT first + count FROM responses_chat_items WHERE conversation = ? ORDER BY first DESC LIMIT 1",
            (self._conversation,),
        ).fetchone()
        first = last[0] if last else 0
        if lines:
            source, dictionary = (None, b"") if similar_to is None else self._dictionary(similar_to)
            self._connection.execute(
                "INSERT INTO responses_chat_items VALUES (?, ?, ?, ?, ?)",
                (self._conversation, first, len(lines), source, compress(b"\n".join(lines), dictionary)),
            )
        return range(first, first + len(lines))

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
        """The pack that holds an item, unless it needs a dictionary itself: chains would grow without end."""
        row = self._connection.execute(
            "SELECT first, dictionary, data FROM responses_chat_items "
            "WHERE conversation = ? AND first <= ? ORDER BY first DESC LIMIT 1",
            (self._conversation, number),
        ).fetchone()
        if row is None or row["dictionary"] is not None:
            return None, b""
        return row["first"], decompress(row["data"], self._limit, f"item pack {row['first']}")
