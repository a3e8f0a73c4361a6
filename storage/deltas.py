"""The incremental form: checkpoints and deltas that list item numbers.

Entry 0 of a turn is the request's other fields, and its items follow. A delta is
`[base length, [[index, item number], ...], [appended item numbers]]`. Turn 1, every 20th turn and each branch are
checkpoints, with an empty delta. A fork in another thread stores its own copy of the items.

A rebuild reads a checkpoint and its deltas in one query, then their packs. It checks the item count, the items' hash
and the pending calls' hash; a mismatch is an error.
"""

import sqlite3
from array import array
from dataclasses import dataclass
from itertools import accumulate, compress, count
from operator import is_not, sub

import orjson

from storage import compression, rows
from storage.codec import ItemDecoder, ItemEncoder
from storage.digests import Digests, sha256
from storage.items import ItemStore, Pack, pack_of, split_into_packs
from storage.model import Corrupt, DeltaBase, Header, LoggedTurn, entries_of

CHECKPOINT_EVERY = 20
MAX_DELTAS = 24
# Past this many, a rewrite is a new history, such as a compaction, and a checkpoint says it more briefly.
_MAX_REWRITTEN = 256


@dataclass(frozen=True)
class DeltaDraft:
    """The part of a save that is computed before the write lock is taken."""

    base: DeltaBase
    state: DeltaBase
    """Its new items have no numbers yet."""
    changed: list[int]
    rewritten: dict[int, bytes]
    appended: list[tuple[list[int], Pack]]


def draft(turn: LoggedTurn, base: DeltaBase | None, encoder: ItemEncoder, limit: int) -> DeltaDraft:
    """Prepare a save. `base` is a turn of the same conversation whose items can be shared, usually the parent."""
    base = base or DeltaBase(LoggedTurn(turn.header, []), 0)
    entries, old = entries_of(turn), entries_of(base.turn) if base.numbers else []
    shared = min(len(old), len(entries))
    blank = array("q", [0]) * (len(entries) - shared)
    numbers, sizes, digests = base.numbers[:shared] + blank, base.sizes[:shared] + blank, base.digests.copy()
    digests.truncate(shared)

    # Compared as JSON, since to Python 1, 1.0 and True are equal, and two `Fragment`s never are.
    others = compress(count(), map(is_not, old, entries))
    changed = [index for index in others if orjson.dumps(old[index]) != orjson.dumps(entries[index])]
    size = (base.size if shared else 0) - sum(base.sizes[shared:]) - sum(sizes[index] for index in changed)
    indices = [*changed, *range(shared, len(entries))]
    encoded = [(line, length, sha256(line)) for line, length in encoder.encode(entries[index] for index in indices)]
    known = base.digests.find(digest for _, _, digest in encoded) if changed else {}
    rewritten: dict[int, bytes] = {}
    appended: dict[int, bytes] = {}
    for index, (line, length, digest) in zip(indices, encoded, strict=True):
        sizes[index], size = length, size + length
        digests.put(index, digest)
        if digest in known:
            numbers[index] = base.numbers[known[digest]]
        else:
            (rewritten if index < shared else appended)[index] = line
    rows.check_size(size + len(sizes), limit)
    packs = [(list(lines), pack_of(lines.values())) for lines in split_into_packs(appended)]
    return DeltaDraft(base, DeltaBase(turn, size, numbers, digests, sizes), changed, rewritten, packs)


def write(
    connection: sqlite3.Connection, conversation: int, new: DeltaDraft, continues_head: bool, limit: int, now: float
) -> DeltaBase:
    base, state, header = new.base, new.state, new.state.turn.header
    store, numbers = ItemStore(connection, conversation, limit), state.numbers
    rewritten_packs = [
        (list(lines), store.pack_like(base.numbers[max(lines)], lines.values()))
        for lines in split_into_packs(new.rewritten)
    ]
    for indices, pack in (*rewritten_packs, *new.appended):
        for number, index in enumerate(indices, store.append(pack)):
            numbers[index] = number

    parent = rows.fetch(connection, rows.TURNS, conversation, header.parent_id or "")
    depth = parent["depth"] + 1 if parent else 1
    rewritten = [[index, numbers[index]] for index in new.changed if numbers[index] != base.numbers[index]]
    follows_parent = continues_head and base.numbers and base.turn.header.response_id == header.parent_id
    is_branch = not follows_parent or len(numbers) < len(base.numbers) or len(rewritten) > _MAX_REWRITTEN
    if parent is None or is_branch or depth % CHECKPOINT_EVERY == 0:
        steps = [numbers[0], *map(sub, numbers[1:], numbers)]
        checkpoint = connection.execute(
            "INSERT INTO responses_chat_checkpoints (conversation, depth, state) VALUES (?, ?, ?)",
            (conversation, depth, compression.compress(orjson.dumps(steps))),
        ).lastrowid
        delta = b""
    else:
        checkpoint = parent["checkpoint"]
        delta = orjson.dumps([len(base.numbers), rewritten, numbers[len(base.numbers) :].tolist()])
    own = {"depth": depth, "checkpoint": checkpoint, "delta": delta}
    rows.insert(connection, rows.TURNS, conversation, state.turn, state.digests, now, **own)
    return state


def read(connection: sqlite3.Connection, conversation: int, header: Header, decoder: ItemDecoder) -> DeltaBase | None:
    row = rows.fetch(connection, rows.TURNS, conversation, header.response_id)
    if row is None:
        return None
    numbers = numbers_of(chain_of(connection, row), decoder.limit)
    lines = ItemStore(connection, conversation, decoder.limit).read(numbers)
    digests = Digests([sha256(line) for line in lines])
    rows.check_items(row, len(lines), digests)
    settings, *items = decoder.decode(lines)
    turn = LoggedTurn(header, items, settings, rows.checked_pending_calls(row, decoder.limit))
    return DeltaBase(turn, sum(decoder.sizes), array("q", numbers), digests, array("q", decoder.sizes))


def read_last_lines(connection: sqlite3.Connection, row: sqlite3.Row, how_many: int, limit: int) -> list[bytes]:
    """Read a turn's last items.

    Only the packs' checksums are checked, since the turn's hash covers all of its items.
    """
    numbers = numbers_of(chain_of(connection, row), limit)[1:][-how_many:]
    return ItemStore(connection, row["conversation"], limit).read(numbers) if numbers else []


def chain_of(connection: sqlite3.Connection, row: sqlite3.Row) -> list[bytes]:
    """Return a turn's checkpoint, and the deltas that lead from there to the turn."""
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
    last = row["depth"]
    if not chain or type(last) is not int or [link[0] for link in chain] != [*range(last - len(chain) + 1, last + 1)]:
        raise Corrupt("its chain of deltas has a gap")
    return [link[1] for link in chain]


def numbers_of(chain: list[bytes], limit: int) -> list[int]:
    try:
        numbers: list[int] = list(accumulate(orjson.loads(compression.decompress(chain[0], limit, "the checkpoint"))))
        if not numbers:
            raise ValueError("it is empty")
        _check_numbers(numbers)
    except (ValueError, TypeError, OverflowError) as error:
        raise Corrupt(f"a checkpoint is damaged: {error}") from error
    for delta in chain[1:]:
        apply(numbers, delta)
    return numbers


def apply(numbers: list[int], delta: bytes) -> list[int]:
    """Apply a delta to `numbers` in place, and return the indices that were rewritten."""
    try:
        base_length, rewritten, appended = orjson.loads(delta)
        if base_length != len(numbers):
            raise Corrupt("a delta does not fit its parent")
        _check_numbers([*appended, *(number for pair in rewritten for number in pair)])
        for index, number in rewritten:
            numbers[index] = number
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise Corrupt(f"a delta is damaged: {error}") from error
    numbers += appended
    return [index for index, _ in rewritten]


def _check_numbers(numbers: list[int]) -> None:
    """Check that these are valid item numbers. Building an unsigned array does that far faster than a loop."""
    array("I", numbers)
