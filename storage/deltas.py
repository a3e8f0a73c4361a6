"""The incremental form: checkpoints and deltas that list item numbers."""

import sqlite3
from itertools import accumulate, compress, count, pairwise
from operator import ne

import orjson

from storage import compression, rows
from storage.codec import Decoder, Encoder
from storage.items import ItemStore
from storage.model import Corrupt, Header, State, Turn, entries_of

CHECKPOINT_EVERY = 20
MAX_DELTAS = 24
# Past this many, a rewrite is a new history, such as a compaction, and a checkpoint says it more briefly.
_MAX_REWRITTEN = 256


def write(
    connection: sqlite3.Connection,
    conversation: int,
    turn: Turn,
    base: State | None,
    continues_head: bool,
    encoder: Encoder,
    limit: int,
    now: float,
) -> State:
    """`base` is a turn of the same conversation whose items can be shared: the parent, if there is one."""
    base = base or State(Turn(turn.header, []), 0)
    state = _store_items(ItemStore(connection, conversation, limit), turn, base, encoder, limit)

    parent = rows.fetch(connection, rows.TURNS, conversation, turn.header.parent_id or "")
    depth = parent["depth"] + 1 if parent else 1
    base_length = min(len(base.numbers), len(state.numbers))
    rewritten = [[index, state.numbers[index]] for index in compress(count(), map(ne, base.numbers, state.numbers))]
    follows_parent = continues_head and base.numbers and base.turn.header.response_id == turn.header.parent_id
    is_branch = not follows_parent or base_length < len(base.numbers) or len(rewritten) > _MAX_REWRITTEN
    if parent is None or is_branch or depth % CHECKPOINT_EVERY == 0:
        steps = [after - before for before, after in pairwise([0, *state.numbers])]
        checkpoint = connection.execute(
            "INSERT INTO responses_chat_checkpoints (conversation, depth, state) VALUES (?, ?, ?)",
            (conversation, depth, compression.compress(orjson.dumps(steps))),
        ).lastrowid
        delta = b""
    else:
        checkpoint, delta = parent["checkpoint"], orjson.dumps([base_length, rewritten, state.numbers[base_length:]])
    own = {"depth": depth, "checkpoint": checkpoint, "delta": delta}
    rows.insert(connection, rows.TURNS, conversation, turn, state.digests, now, **own)
    return state


def _store_items(store: ItemStore, turn: Turn, base: State, encoder: Encoder, limit: int) -> State:
    entries = entries_of(turn)
    old = entries_of(base.turn) if base.numbers else []
    shared = min(len(old), len(entries))
    blank = len(entries) - shared
    numbers, sizes = base.numbers[:shared] + [0] * blank, base.sizes[:shared] + [0] * blank
    digests = base.digests[:shared] + [b""] * blank

    changed = [
        index for index in range(shared) if old[index] is not entries[index] and not _same(old[index], entries[index])
    ]
    known = dict(zip(base.digests, base.numbers, strict=True)) if changed else {}
    rewritten: dict[int, bytes] = {}
    appended: dict[int, bytes] = {}
    for index in (*changed, *range(shared, len(entries))):
        line, sizes[index] = encoder.encode(entries[index])
        digests[index] = rows.sha256(line)
        if digests[index] in known:
            numbers[index] = known[digests[index]]
        else:
            (rewritten if index < shared else appended)[index] = line
    rows.check_size(size := sum(sizes) + len(sizes), limit)

    for pack, similar_to in ((rewritten, base.numbers[max(rewritten)] if rewritten else None), (appended, None)):
        for index, number in zip(pack, store.append(list(pack.values()), similar_to), strict=True):
            numbers[index] = number
    return State(turn, size, numbers, digests, sizes)


def _same(old: object, new: object) -> bool:
    # To Python 1, 1.0 and True are equal; to JSON they are not.
    return old == new and orjson.dumps(old) == orjson.dumps(new)


def read(connection: sqlite3.Connection, conversation: int, header: Header, decoder: Decoder) -> State | None:
    row = rows.fetch(connection, rows.TURNS, conversation, header.response_id)
    if row is None:
        return None
    numbers = _numbers(connection, row, decoder.limit)
    lines = ItemStore(connection, conversation, decoder.limit).read(numbers)
    digests = rows.checked_digests(row, lines)
    settings, *items = decoder.decode(lines)
    turn = Turn(header, items, settings, rows.checked_pending_calls(row, decoder.limit))
    return State(turn, sum(decoder.sizes), numbers, digests, decoder.sizes)


def read_last_lines(connection: sqlite3.Connection, row: sqlite3.Row, how_many: int, limit: int) -> list[bytes]:
    """Checked only by the packs' checksums, since the turn's hash covers all of its items."""
    return ItemStore(connection, row["conversation"], limit).read(_numbers(connection, row, limit)[1:][-how_many:])


def _numbers(connection: sqlite3.Connection, row: sqlite3.Row, limit: int) -> list[int]:
    chain = connection.execute(
        """
        SELECT depth, state FROM responses_chat_checkpoints WHERE checkpoint = :checkpoint
        UNION ALL
        SELECT depth, delta FROM responses_chat_turns
        WHERE conversation = :conversation AND depth BETWEEN :depth - :most AND :depth
            AND checkpoint = :checkpoint AND length(delta) > 0
        ORDER BY depth
        """,
        {name: row[name] for name in ("checkpoint", "conversation", "depth")} | {"most": MAX_DELTAS - 1},
    ).fetchall()
    try:
        if [link[0] for link in chain] != list(range(chain[0][0], row["depth"] + 1)):
            raise Corrupt("its chain of deltas has a gap")
        numbers: list[int] = list(
            accumulate(orjson.loads(compression.decompress(chain[0][1], limit, "the checkpoint")))
        )
        for _, delta in chain[1:]:
            base_length, rewritten, appended = orjson.loads(delta)
            if base_length != len(numbers):
                raise Corrupt("a delta does not fit its parent")
            for index, number in rewritten:
                numbers[index] = number
            numbers += appended
        if not numbers or not all(type(number) is int and 0 <= number < 2**62 for number in numbers):
            raise Corrupt("a checkpoint or delta lists something that is no item")
    except (ValueError, TypeError, LookupError) as error:
        raise Corrupt(f"a checkpoint or delta is damaged: {error}") from error
    return numbers
