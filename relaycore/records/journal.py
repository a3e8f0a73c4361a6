"""The journal: one row for every turn, saying what happened. It holds no content but error text."""

import re
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson

from relaycore.config.costs import Charge, Price
from relaycore.core.wire.items import Json, digest, json_text, whole_characters
from storage.database import Database, sql_migrations

_DAY = 86_400
RETENTION_SECONDS = 90 * _DAY
STALLED_SECONDS = 30
UNCACHED_TOKENS = 512
"""Up to this many uncached tokens is not a cache miss: upstreams cache in blocks, and never a prompt's end."""
_IDS = ("id", "response_id", "request_id", "thread")
_TEXTS = ("error", "warnings", "attempts")
_FAILED = ("failed", "error", "cut", "refused")
_AS_JSON = ("repairs", "attempts", "effects", "lessons", "losses", "charges")
_SEARCHES = ("search", "fetch")
_LARGEST_INTEGER = 2**63 - 1
_BILLION = 10**9
# SQLite uses a partial index only for a query that repeats its condition.
_HAS_FAILED = f"ending IN {_FAILED}"
_IS_A_TURN = f"label NOT IN {_SEARCHES}"
_HAS_TEXT = "error || warnings || attempts != '[]'"
# The times let SQLite use an index.
_IS_ITS_TITLE = """label = 'title' AND parent_thread = :search AND time
    BETWEEN (SELECT min(time) - 60 FROM turns WHERE thread = :search)
    AND (SELECT max(time + seconds) + 60 FROM turns WHERE thread = :search)"""

migrations = sql_migrations(
    "journal",
    format_1="""CREATE TABLE turns (
            id TEXT, time REAL, thread TEXT, channel TEXT, client_model TEXT, upstream_model TEXT, status INTEGER,
            ending TEXT, repairs TEXT, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
            seconds REAL, response_id TEXT, request_id TEXT, error TEXT, warnings TEXT
        )""",
    format_2="""
        ALTER TABLE turns ADD COLUMN attempts TEXT NOT NULL DEFAULT '[]';
        ALTER TABLE turns ADD COLUMN cache_break TEXT NOT NULL DEFAULT '';
        CREATE INDEX turns_by_time ON turns (time)""",
    format_2_indexes="""
        CREATE INDEX turns_by_id ON turns (id, time);
        CREATE INDEX turns_by_response_id ON turns (response_id, time);
        CREATE INDEX turns_by_request_id ON turns (request_id, time);
        CREATE INDEX turns_by_thread ON turns (thread, time);
        CREATE INDEX failed_turns ON turns (time) WHERE ending IN ('failed', 'error', 'cut', 'refused');
        CREATE INDEX turns_with_text ON turns (time) WHERE error || warnings || attempts != '[]'""",
    format_3="""
        ALTER TABLE turns ADD COLUMN label TEXT NOT NULL DEFAULT '';
        ALTER TABLE turns ADD COLUMN parent_thread TEXT NOT NULL DEFAULT '';
        ALTER TABLE turns ADD COLUMN answered_by TEXT NOT NULL DEFAULT '';
        ALTER TABLE turns ADD COLUMN first_byte_ms INTEGER;
        ALTER TABLE turns ADD COLUMN longest_silence_ms INTEGER;
        ALTER TABLE turns ADD COLUMN last_event_ms INTEGER;
        ALTER TABLE turns ADD COLUMN effects TEXT NOT NULL DEFAULT '{}';
        ALTER TABLE turns ADD COLUMN lessons TEXT NOT NULL DEFAULT '[]';
        ALTER TABLE turns ADD COLUMN losses TEXT NOT NULL DEFAULT '[]';
        ALTER TABLE turns ADD COLUMN profile INTEGER;
        ALTER TABLE turns ADD COLUMN checksum INTEGER;
        ALTER TABLE turns ADD COLUMN own_items INTEGER;
        CREATE TABLE profiles (id INTEGER PRIMARY KEY, used_at REAL, document TEXT, origin TEXT)""",
    # The sums in `spending` are never pruned, since a thread and its budget can outlive the rows of its turns.
    format_4="""
        ALTER TABLE turns ADD COLUMN charges TEXT NOT NULL DEFAULT '[]';
        ALTER TABLE turns ADD COLUMN run TEXT NOT NULL DEFAULT '';
        CREATE TABLE spending (
            day TEXT, thread TEXT, channel TEXT, model TEXT, client_model TEXT, currency TEXT, billionths INTEGER,
            PRIMARY KEY (day, thread, channel, model, client_model, currency)
        ) WITHOUT ROWID;
        CREATE INDEX spending_by_thread ON spending (thread);
        CREATE TABLE parents (thread TEXT PRIMARY KEY, parent TEXT) WITHOUT ROWID;
        CREATE INDEX children ON parents (parent);
        CREATE TABLE budget_warnings (topic TEXT PRIMARY KEY) WITHOUT ROWID""",
)


class SpendingEntry(NamedTuple):
    """A request's charge, and what a budget needs to know about it."""

    time: float
    thread: str
    parent: str
    client_model: str
    charge: Charge
    is_counted: bool = False
    """Whether `Journal.spend` has already added it to the sums."""


type Sums = dict[tuple[str, str, str], Decimal]
"""Amounts by channel, upstream model and client's model."""


def local_day(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(moment))


class Recipe(NamedTuple):
    """What is needed, besides the session log, to rebuild a turn's upstream request and to check the result."""

    profile: str
    """As JSON, with the lessons and remedies that were applied."""
    origin: str
    """As in a `Target`."""
    checksum: int
    own_items: int | None = None
    """How many items a client that named a `previous_response_id` sent itself."""


@dataclass(frozen=True)
class JournalEntry:
    id: str
    time: float
    thread: str = ""
    channel: str = ""
    client_model: str = ""
    upstream_model: str = ""
    status: int = 0
    ending: str = ""
    """A value of the turn's `Ending`. Earlier releases also stored `retried`."""
    repairs: dict[str, int] = field(default_factory=dict)
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0
    response_id: str = ""
    request_id: str = ""
    error: str = ""
    warnings: str = ""
    attempts: list[Json] = field(default_factory=list)
    """Each upstream request of a turn that took several: its channel, model, remedy, status and error."""
    cache_break: str = ""
    """What changed early in the prompt, if the upstream found less of it cached than the last turn had sent."""
    label: str = ""
    """title, compaction, review, memory, sub-agent, search or fetch; empty for a turn of the user's own."""
    parent_thread: str = ""
    answered_by: str = ""
    """The model that the answer names, if that is not `upstream_model`."""
    first_byte_ms: int | None = None
    """Milliseconds from the client's request to the first byte of the attempt that the client got."""
    longest_silence_ms: int | None = None
    last_event_ms: int | None = None
    effects: dict[str, str] = field(default_factory=dict)
    """For each of the `repairs` that did more than change a form: rejected, dropped or lost."""
    lessons: list[Json] = field(default_factory=list)
    """The id and remedy of each lesson that was applied."""
    losses: list[str] = field(default_factory=list)
    """What the client gave or chose, and the model did not get."""
    charges: list[Json] = field(default_factory=list)
    """A `Charge` for each request that was billed."""
    run: str = ""
    """The id of the `relaycore codex` run, if one served the turn."""

    @classmethod
    def of(cls, values: Json) -> "JournalEntry":
        """Build an entry from a row or a dump, ignoring names that it does not have."""
        return cls(**{name: values[name] for name in _FIELDS if name in values})

    @property
    def failed(self) -> bool:
        return self.ending in _FAILED

    @property
    def is_retry(self) -> bool:
        """Whether the client sent this again by itself, after the thread's last turn had failed."""
        return bool(self.attempts and self.attempts[0].get("is_retry"))

    @property
    def has_stalled(self) -> bool:
        return (self.longest_silence_ms or 0) >= 1000 * STALLED_SECONDS

    @property
    def needs_dump(self) -> bool:
        """Whether the turn failed, or its client gave up in a long silence. Such a turn may be in no log."""
        return self.failed or (self.ending == "abandoned" and self.has_stalled)

    @property
    def is_search(self) -> bool:
        """Whether this is a request to a search service, and so no turn of a model's."""
        return self.label in _SEARCHES

    @property
    def served_by(self) -> str:
        return f"{self.channel}:{self.upstream_model}" if self.channel else "the relay"

    @property
    def other_warnings(self) -> str:
        """The warnings without the trailing losses, which are stored separately in `losses`."""
        return self.warnings.removesuffix("; ".join(self.losses)).removesuffix("; ")

    @property
    def repairs_text(self) -> str:
        return " ".join(f"{label}*{count}" if count > 1 else label for label, count in self.repairs.items())

    def priced(self, prices: Sequence[Price]) -> list[Charge]:
        """Return the stored charges. The user's present prices only fill in those that were not known."""
        charges = [Charge.from_json(one) for one in self.charges]
        tokens = self.input_tokens, self.cached_tokens, self.output_tokens, 0, 0
        if not charges and any(tokens):  # A dump, or a row from before format 4.
            charges = [Charge(self.channel, self.upstream_model, tokens)]
        return [one.at_own_price(prices) if one.source == "unknown" else one for one in charges]

    def mentions(self, search: str) -> bool:
        """Whether `Journal.entries(search)` would return this entry."""
        return any(search.lower() in str(getattr(self, name)).lower() for name in (*_IDS, *_TEXTS))

    def line(self) -> str:
        route = f"{self.client_model} -> {self.served_by} " if self.channel else ""
        cache = f" cache {self.cached_tokens}/{self.input_tokens}" if self.input_tokens else ""
        repairs = f" [{self.repairs_text}]" if self.repairs else ""
        attempts = f" {len(self.attempts)} attempts" if len(self.attempts) > 1 else ""
        return f"{self.id} {route}{self.status or '---'} {self.ending}{cache} {self.seconds:.1f}s{attempts}{repairs}"


_FIELDS = [one.name for one in fields(JournalEntry)]


def group_retries(entries: list[JournalEntry]) -> list[list[JournalEntry]]:
    """Group each failed turn with the client's retries that failed too. Any other turn is a group of one."""
    groups: list[list[JournalEntry]] = []
    latest: dict[tuple[str, str], list[JournalEntry]] = {}
    for entry in entries:
        tries = latest.get((entry.thread, entry.label))
        if tries and tries[-1].failed and entry.failed and entry.is_retry:
            tries.append(entry)
        else:
            groups.append([entry])
            latest[entry.thread, entry.label] = groups[-1]
    return groups


class Journal:
    """The file `turns.db`. Reading never creates it."""

    def __init__(self, home: Path) -> None:
        self._database = Database(home / "turns.db", migrations)

    def add(self, entry: JournalEntry, recipe: Recipe | None = None, spending: Sequence[SpendingEntry] = ()) -> None:
        if spending:
            entry = replace(entry, charges=[one.charge.as_json() for one in spending])
        row = _storable(vars(entry) | {"warnings": entry.other_warnings})
        row |= {name: json_text(row[name]) for name in _AS_JSON}
        with self._database.writing() as connection:
            if recipe:
                # Many turns share a profile row. Its `used_at` is rounded up to a day, so most turns need not write it.
                row["profile"] = int(digest(recipe.origin + recipe.profile, 12), 16)
                row |= {"checksum": recipe.checksum, "own_items": recipe.own_items}
                connection.execute(
                    "INSERT INTO profiles VALUES (?, ?, ?, ?) "
                    "ON CONFLICT DO UPDATE SET used_at = excluded.used_at WHERE used_at < excluded.used_at",
                    (row["profile"], (entry.time // _DAY + 1) * _DAY, recipe.profile, recipe.origin),
                )
            connection.execute(f"INSERT INTO turns ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)
            _add_to_sums(connection, spending)

    def spend(self, spending: Sequence[SpendingEntry]) -> None:
        """Add to the sums before the turn's row is written."""
        with self._database.writing() as connection:
            _add_to_sums(connection, spending)

    def spent_in(self, period: str, currency: str) -> Sums:
        """Return what was spent on a day (YYYY-MM-DD) or in a month (YYYY-MM)."""
        return self._sums("day BETWEEN :period AND :period || '-31'", period=period, currency=currency)

    def spent_by(self, thread: str, parent: str, currency: str) -> Sums:
        """Return what a thread has spent, together with its ancestors and all of their descendants."""
        family = """WITH RECURSIVE
            above(id) AS (
                VALUES (:thread), (:parent) UNION SELECT parent FROM parents JOIN above ON parents.thread = id
            ),
            family(id) AS (SELECT id FROM above UNION SELECT thread FROM parents JOIN family ON parent = id)
            SELECT id FROM family"""
        return self._sums(f"thread IN ({family})", thread=thread, parent=parent or thread, currency=currency)

    def is_first_warning(self, topic: str) -> bool:
        """Record a warning about a budget. Return False if any relay has given it before."""
        with self._database.writing() as connection:
            statement = "INSERT OR IGNORE INTO budget_warnings VALUES (?)"
            return bool(connection.execute(statement, (whole_characters(topic),)).rowcount)

    def entries(
        self, search: str = "", since: float = 0, latest: int | None = None, only_failed: bool = False
    ) -> list[JournalEntry]:
        """Return entries, oldest first. `search` is a whole id, or any part of an id, an error or a warning."""
        pattern = "%" + re.sub(r"[%_^]", r"^\g<0>", search) + "%"
        is_id = [f"{column} = :search" for column in _IDS]
        if not search:
            matches = ["TRUE"]
        elif self._rows(f"SELECT 1 FROM turns WHERE {' OR '.join(is_id)} LIMIT 1", search=search):
            # Each of these has an index. Only a part of an id takes a walk through the table.
            matches = [*is_id, f"{_HAS_TEXT} AND {_contains(_TEXTS)}", _IS_ITS_TITLE]
        else:
            matches = [_contains((*_IDS, *_TEXTS, "losses"))]
        latest_first = "ORDER BY time DESC, rowid DESC LIMIT :latest"
        wanted = f"time >= :since AND {_HAS_FAILED if only_failed else 'TRUE'}"
        found = " UNION ".join(
            f"SELECT * FROM (SELECT rowid FROM turns WHERE {match} AND {wanted} {latest_first})" for match in matches
        )
        query = f"SELECT * FROM turns WHERE rowid IN ({found}) {latest_first}"
        rows = self._rows(query, search=search, pattern=pattern, since=since, latest=latest or -1)
        return [_entry(row) for row in reversed(rows)]

    def turn(self, given: str) -> JournalEntry | None:
        """Find a turn by our id, or by the upstream's request or response id."""
        condition = "id = :given OR response_id = :given OR request_id = :given"
        return self._latest(condition, given=given) if given else None

    def latest_of(self, thread: str) -> JournalEntry | None:
        return self._latest(f"thread = :thread AND {_IS_A_TURN}", thread=thread)

    def accepted_before(self, entry: JournalEntry) -> JournalEntry | None:
        """Return the turn whose prompt the upstream could have had in its cache."""
        condition = f"thread = :thread AND time < :time AND ending IN ('completed', 'incomplete') AND {_IS_A_TURN}"
        return self._latest(condition, thread=entry.thread, time=entry.time)

    def recipe(self, turn_id: str) -> Recipe | None:
        query = "SELECT document, origin, checksum, own_items FROM turns JOIN profiles ON profile = profiles.id"
        return next((Recipe(*row) for row in self._rows(f"{query} WHERE turns.id = :id", id=turn_id)), None)

    def ids_with(self, part: str, column: Literal["id", "thread"]) -> list[str]:
        query = f"SELECT DISTINCT {column} FROM turns WHERE instr({column}, :part)"
        return [row[0] for row in self._rows(query, part=part)]

    def last_row(self) -> int:
        return next((row[0] or 0 for row in self._rows("SELECT max(rowid) FROM turns")), 0)

    def added_after(self, row: int) -> dict[int, JournalEntry]:
        """Return later entries by row, in the order in which they ended."""
        found = self._rows("SELECT rowid, * FROM turns WHERE rowid > :row ORDER BY rowid", row=row)
        return {one["rowid"]: _entry(one) for one in found}

    def clean_up(self) -> None:
        self._database.delete_rows("turns", "time < ?", time.time() - RETENTION_SECONDS)
        self._database.delete_rows("profiles", "used_at < ?", time.time() - RETENTION_SECONDS)
        self._database.shrink()

    def close(self) -> None:
        self._database.close()

    def _sums(self, condition: str, **values: object) -> Sums:
        query = "SELECT channel, model, client_model, total(billionths) FROM spending WHERE currency = :currency"
        rows = self._rows(f"{query} AND {condition} GROUP BY 1, 2, 3", **values)
        return {(row[0], row[1], row[2]): Decimal(row[3]) / _BILLION for row in rows}

    def _latest(self, condition: str, **values: object) -> JournalEntry | None:
        rows = self._rows(f"SELECT * FROM turns WHERE {condition} ORDER BY time DESC, rowid DESC LIMIT 1", **values)
        return next(map(_entry, rows), None)

    def _rows(self, query: str, **values: object) -> list[sqlite3.Row]:
        if not self._database.path.exists():
            return []
        with self._database.reading() as connection:
            return connection.execute(query, _storable(values)).fetchall()


def _add_to_sums(connection: sqlite3.Connection, spending: Sequence[SpendingEntry]) -> None:
    for one in spending:
        charge = one.charge
        if one.parent:
            connection.execute("INSERT OR REPLACE INTO parents VALUES (?, ?)", _storable([one.thread, one.parent]))
        if charge.amount and not one.is_counted:
            key = local_day(one.time), one.thread, charge.channel, charge.model, one.client_model, charge.currency
            connection.execute(
                "INSERT INTO spending VALUES (?, ?, ?, ?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE SET billionths = billionths + excluded.billionths",
                _storable([*key, round(charge.amount * _BILLION)]),
            )


def _entry(row: sqlite3.Row) -> JournalEntry:
    entry = JournalEntry.of(dict(row) | {name: orjson.loads(row[name]) for name in _AS_JSON})
    return replace(entry, warnings="; ".join(filter(None, (entry.warnings, *entry.losses))))


def _contains(columns: tuple[str, ...]) -> str:
    return "(" + " OR ".join(f"{column} LIKE :pattern ESCAPE '^'" for column in columns) + ")"


def _storable(value: Any) -> Any:
    """Make a value fit SQLite: a header may not be UTF-8, and an upstream can report any number of tokens."""
    if isinstance(value, dict):
        return {name: _storable(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_storable(inner) for inner in value]
    if isinstance(value, int):
        return min(value, _LARGEST_INTEGER)
    return whole_characters(value) if isinstance(value, str) else value
