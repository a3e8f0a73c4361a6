"""The legacy form: a whole transcript for every turn."""

import sqlite3

from storage import rows
from storage.codec import Decoder, Encoder
from storage.compression import compress, decompress
from storage.model import Header, State, Turn, entries_of


def write(
    connection: sqlite3.Connection, conversation: int, turn: Turn, encoder: Encoder, limit: int, now: float
) -> State:
    lines, sizes = zip(*map(encoder.encode, entries_of(turn)), strict=True)
    rows.check_size(size := sum(sizes) + len(sizes), limit)
    digests = list(map(rows.sha256, lines))
    rows.insert(connection, rows.SNAPSHOTS, conversation, turn, digests, now, data=compress(b"\n".join(lines)))
    return State(turn, size)


def read(connection: sqlite3.Connection, conversation: int, header: Header, decoder: Decoder) -> State | None:
    row = rows.fetch(connection, rows.SNAPSHOTS, conversation, header.response_id)
    if row is None:
        return None
    lines = decompress(row["data"], decoder.limit, "the snapshot").split(b"\n")
    rows.checked_digests(row, lines)
    settings, *items = decoder.decode(lines)
    return State(Turn(header, items, settings, rows.checked_pending_calls(row, decoder.limit)), sum(decoder.sizes))
