"""The legacy form: a whole transcript for every turn."""

import sqlite3
from typing import NamedTuple

from storage import rows
from storage.codec import ItemDecoder, ItemEncoder
from storage.compression import compress, decompress
from storage.digests import Digests, sha256
from storage.model import DeltaBase, Header, LoggedTurn, entries_of


class Snapshot(NamedTuple):
    state: DeltaBase
    data: bytes


def draft(turn: LoggedTurn, encoder: ItemEncoder, limit: int) -> Snapshot:
    lines, sizes = zip(*encoder.encode(entries_of(turn)), strict=True)
    rows.check_size(sum(sizes) + len(sizes), limit)
    digests = Digests([sha256(line) for line in lines])
    return Snapshot(DeltaBase(turn, sum(sizes), digests=digests), compress(b"\n".join(lines)))


def write(connection: sqlite3.Connection, conversation: int, new: Snapshot, now: float) -> DeltaBase:
    rows.insert(connection, rows.SNAPSHOTS, conversation, new.state.turn, new.state.digests, now, data=new.data)
    return new.state


def read(connection: sqlite3.Connection, conversation: int, header: Header, decoder: ItemDecoder) -> DeltaBase | None:
    row = rows.fetch(connection, rows.SNAPSHOTS, conversation, header.response_id)
    if row is None:
        return None
    lines = decompress(row["data"], decoder.limit, "the snapshot").split(b"\n")
    rows.check_items(row, len(lines), Digests([sha256(line) for line in lines]))
    settings, *items = decoder.decode(lines)
    turn = LoggedTurn(header, items, settings, rows.checked_pending_calls(row, decoder.limit))
    return DeltaBase(turn, sum(decoder.sizes))
