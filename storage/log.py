"""Save and load turns, in whichever form the mode asks for.

`incremental` writes deltas, and reads them before snapshots. `legacy` writes snapshots, and reads them first. `shadow`
does as `legacy`, and also writes a delta, which it rebuilds, compares, and drops if it differs.
"""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import batched
from operator import itemgetter

import orjson

from storage import deltas, rows, snapshots
from storage.blobs import Blobs
from storage.cache import StateCache
from storage.codec import ItemDecoder, ItemEncoder
from storage.database import Database
from storage.model import Config, Corrupt, Counters, DeltaBase, Header, Json, LoggedTurn, StorageError, entries_of
from storage.schema import migrations

logger = logging.getLogger(__name__)


class SessionLog:
    """The session log. It is safe to use from several threads, and from several processes on one folder."""

    def __init__(self, config: Config, clock: Callable[[], float] = time.time) -> None:
        self.config, self.clock = config, clock
        self.counters = Counters()
        self.database = Database(config.database, migrations)
        self.blobs = Blobs(config.blobs)
        self.cache = StateCache(config, self.counters, clock)

    def close(self) -> None:
        self.database.close()

    def save(
        self, turn: LoggedTurn, marks: Mapping[bytes, str] | None = None, censor: Callable[[bytes], bytes] = bytes
    ) -> None:
        """Save a turn.

        `marks` are facts to look up later, kept as long as the thread. `censor` filters all that is written.
        """
        header, mode, limit, now = turn.header, self.config.storage_mode, self.config.max_bytes, self.clock()
        rows.check_size(len(orjson.dumps(turn.pending_calls)), limit)
        encoder = ItemEncoder(self.blobs, self.config.blob_threshold_bytes, self.counters, censor)
        # Do the slow work, which is rebuilding the parent, hashing and compressing, before taking the write lock.
        base_id, base = self._base_for(header) if mode != "legacy" else (None, None)
        draft = deltas.draft(turn, base, encoder, limit) if mode != "legacy" else None
        snapshot = snapshots.draft(turn, encoder, limit) if mode != "incremental" else None
        with self.database.writing() as connection:
            conversation, head = connection.execute(
                "INSERT INTO responses_chat_heads (owner, thread, updated_at) VALUES (?, ?, ?) "
                "ON CONFLICT DO UPDATE SET updated_at = excluded.updated_at RETURNING conversation, response_id",
                (header.owner, header.thread, now),
            ).fetchone()
            if any(
                rows.fetch(connection, form, conversation, header.response_id) for form in (rows.TURNS, rows.SNAPSHOTS)
            ):
                raise StorageError(f"this thread already has a response {header.response_id}")

            def write_delta() -> DeltaBase:
                # The base's thread may have expired meanwhile.
                is_valid = base is None or base_id == conversation
                new = draft if draft and is_valid else deltas.draft(turn, None, encoder, limit)
                return deltas.write(connection, conversation, new, head == header.parent_id, limit, now)

            encoder.restore_blobs()
            state = snapshots.write(connection, conversation, snapshot, now) if snapshot else write_delta()
            if mode == "shadow":
                state = self._shadow(connection, conversation, header, write_delta) or state
            connection.execute(
                "UPDATE responses_chat_heads SET response_id = ? WHERE conversation = ?",
                (header.response_id, conversation),
            )
            connection.executemany(
                "INSERT OR REPLACE INTO responses_chat_marks VALUES (?, ?, ?)",
                [(key, conversation, value) for key, value in (marks or {}).items()],
            )
            connection.executemany(
                "INSERT OR IGNORE INTO responses_chat_blobs VALUES (?, ?)",
                [(name, conversation) for name in encoder.used_blobs],
            )
        # After a rewind, the old head is as unlikely to be asked for as the parent.
        superseded = {head, base.turn.header.response_id if base else None}
        self.cache.put((conversation, header.response_id), state, *((conversation, one) for one in superseded))

    def header(self, owner: str | None, response_id: str, thread: str | None = None) -> Header | None:
        """Return a turn's header. An owner of None matches any, which is for local commands and never for a client."""
        found = self._locate(owner, response_id, thread)
        return found[1] if found else None

    def head(self, owner: str, thread: str) -> Header | None:
        """Return the thread's latest turn that is not forgotten."""
        if not (found := self._locate_head(owner, thread)):
            return None
        return self.header(owner, found[1].response_id, thread) or self._latest_remembered(found[0])

    def forget(self, owner: str, response_id: str) -> bool:
        """Make an id stop resolving. Its items stay as long as the thread does, since later turns share them."""
        forgotten = False
        while found := self._locate(owner, response_id, None):
            with self.database.writing() as connection:
                forgotten |= rows.mark_forgotten(connection, found[0], response_id)
        return forgotten

    def load(self, owner: str | None, response_id: str, thread: str | None = None) -> LoggedTurn | None:
        found = self._locate(owner, response_id, thread)
        state = self._state(*found) if found else None
        return state.turn if state else None

    def last_items(self, header: Header, how_many: int) -> list[Json]:
        """Return a turn's last items, without rebuilding all of it."""
        found = self._locate(header.owner, header.response_id, header.thread)
        if not found or not how_many:
            return []
        with self.database.reading() as connection:
            if row := rows.fetch(connection, rows.TURNS, found[0], header.response_id):
                return self.decoder().decode(deltas.read_last_lines(connection, row, how_many, self.config.max_bytes))
        state = self._state(*found)
        return state.turn.items[-how_many:] if state else []

    def marks(self, keys: Iterable[bytes], owner: str | None = None, thread: str | None = None) -> dict[bytes, str]:
        found: dict[bytes, str] = {}
        with self.database.reading() as connection:
            for batch in batched(keys, 900):
                found.update(
                    connection.execute(
                        "SELECT key, value FROM responses_chat_marks CROSS JOIN responses_chat_heads "
                        f"USING (conversation) WHERE key IN ({', '.join('?' * len(batch))}) "
                        "AND owner = coalesce(?, owner) AND thread = coalesce(?, thread)",
                        (*batch, owner, thread),
                    )
                )
        return found

    def status_line(self) -> str:
        counters = self.counters
        hit_rate = counters.cache_hits / max(1, counters.cache_hits + counters.cache_misses)
        names = ("incremental_reads", "legacy_fallbacks", "shadow_read_errors", "shadow_write_errors", "blob_errors")
        return (
            f"shadow={counters.shadow_matches}/{counters.shadow_writes} cache_hit_rate={hit_rate:.2f} "
            + " ".join(f"{name}={getattr(counters, name)}" for name in names)
            + f" rebuild_active={counters.rebuild_active}/{self.config.rebuild_concurrency}"
        )

    def decoder(self) -> ItemDecoder:
        return ItemDecoder(self.blobs, self.config.max_bytes)

    def _locate(
        self, owner: str | None, response_id: str, thread: str | None, even_forgotten: bool = False
    ) -> tuple[int, Header] | None:
        with self.database.reading() as connection:
            for table in (rows.TURNS, rows.SNAPSHOTS):
                row = connection.execute(
                    f"{rows.select_headers(table)} "
                    "WHERE stored.response_id = ? AND owner = coalesce(?, owner) AND thread = coalesce(?, thread) "
                    f"AND updated_at > ? AND (? OR {rows.IS_REMEMBERED}) ORDER BY created_at DESC",
                    (response_id, owner, thread, self.clock() - self.config.retention_seconds, even_forgotten),
                ).fetchone()
                if row:
                    return row["conversation"], rows.header_of(row)
        return None

    def _locate_head(self, owner: str, thread: str) -> tuple[int, Header] | None:
        with self.database.reading() as connection:
            query = "SELECT response_id FROM responses_chat_heads WHERE thread = ? AND owner = ?"
            row = connection.execute(query, (thread, owner)).fetchone()
        return self._locate(owner, row[0], thread, even_forgotten=True) if row else None

    def _latest_remembered(self, conversation: int) -> Header | None:
        where = f"WHERE conversation = ? AND {rows.IS_REMEMBERED} ORDER BY stored.rowid DESC LIMIT 1"
        with self.database.reading() as connection:
            found = [
                row
                for table in (rows.TURNS, rows.SNAPSHOTS)
                for row in connection.execute(f"{rows.select_headers(table)} {where}", (conversation,))
            ]
        return rows.header_of(max(found, key=itemgetter("created_at"))) if found else None

    def _state(self, conversation: int, header: Header) -> DeltaBase | None:
        return self.cache.get((conversation, header.response_id), lambda: self._read(conversation, header))

    def _read(self, conversation: int, header: Header) -> DeltaBase | None:
        forms = [deltas.read, snapshots.read]
        if self.config.storage_mode != "incremental":
            forms.reverse()
        failure = None
        with self.database.reading() as connection:
            for read in forms:
                try:
                    state = read(connection, conversation, header, self.decoder())
                except (Corrupt, sqlite3.DatabaseError) as error:
                    failure = failure or Corrupt(f"turn {header.response_id}: {error}")
                    continue
                if state is None:
                    continue
                if read is deltas.read:
                    self.counters.incremental_reads += 1
                elif read is not forms[0]:
                    self.counters.legacy_fallbacks += 1
                if failure:
                    logger.warning("session log: %s; its other form was used", failure)
                return state
        if failure:
            raise failure
        return None

    def _base_for(self, header: Header) -> tuple[int | None, DeltaBase | None]:
        """Return the turn whose items a new one can share: its parent, else the thread's head."""
        try:
            parent = header.parent_id
            found = self._locate(header.owner, parent, header.thread, even_forgotten=True) if parent else None
            if not (found := found or self._locate_head(header.owner, header.thread)):
                return None, None
            state = self._state(*found)
            if not (state and state.numbers):
                with self.database.reading() as connection:
                    state = deltas.read(connection, *found, self.decoder())
        except StorageError as error:
            logger.warning("session log: the parent turn is unreadable, so this one is stored whole: %s", error)
            return None, None
        return found[0], state

    def _shadow(
        self, connection: sqlite3.Connection, conversation: int, header: Header, write_delta: Callable[[], DeltaBase]
    ) -> DeltaBase | None:
        """Write the incremental form beside the snapshot, and keep it only if both read back the same."""
        self.counters.shadow_writes += 1
        connection.execute("SAVEPOINT shadow")
        state = None
        try:
            state = write_delta()
            forms = [read(connection, conversation, header, self.decoder()) for read in (deltas.read, snapshots.read)]
            rebuilt, snapshot = (
                form and orjson.dumps([*entries_of(form.turn), form.turn.pending_calls]) for form in forms
            )
            if rebuilt == snapshot:
                self.counters.shadow_matches += 1
                return state
            problem = "it differs from the snapshot"
        except (StorageError, sqlite3.Error) as error:
            self.counters.shadow_read_errors += state is not None
            self.counters.shadow_write_errors += state is None
            problem = str(error)
        logger.warning("session log: the shadow of turn %s is dropped: %s", header.response_id, problem)
        connection.execute("ROLLBACK TO shadow")
        return None
