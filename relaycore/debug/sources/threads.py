"""List Codex's threads. Only the two ends of each rollout are read, and less if Codex's database has the thread."""

import io
import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import zstandard

from relaycore.codex.configuration import configuration
from relaycore.config.routing.environment import codex_home
from relaycore.core.wire.codex import typed_text
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json, json_or_none
from relaycore.debug.sources.exchange import UnreadableSource
from relaycore.debug.sources.rollout import Rollout, RolloutState, is_known
from relaycore.debug.sources.rollout_files import (
    LINE_START,
    open_rollout,
    parse_line,
    read_meta,
    rollout_files,
    shown_message,
)

_COLUMNS = ("id", "rollout_path", "name", "title", "preview", "cwd", "model", "model_provider")
_TITLE_LENGTH = 200
_HEAD_LINES = 200
_TAIL_BYTES = (4096, 32_768, 262_144, 2_097_152)
_UNPACKED_BYTES = 262_144
_NAMES_MODEL = rb"turn_context|thread_settings_applied"
_IN_HEAD = re.compile(rb'"(?:user_message|UserMessage|(?P<item>user)|(?P<model>%b))"' % _NAMES_MODEL)
_IN_TAIL = re.compile(rb'"(?:(%b)|(?:task|turn)_(?:complete|started|aborted)|user_message|error)"' % _NAMES_MODEL)


@dataclass
class CodexThread:
    id: str
    file: str
    updated: float
    size: int
    title: str = ""
    folder: str = ""
    model: str = ""
    provider: str = ""
    error: str = ""
    """The last turn's error."""


def list_threads(home: Path | None = None, prefixes: Iterable[str] = ("",)) -> list[CodexThread]:
    """Return threads newest first, archived ones too. An unreadable file is listed with what is known of it."""
    home, wanted = home or codex_home(), tuple(prefix.lower() for prefix in prefixes)
    index, threads = _index(home), []
    for thread_id, paths in rollout_files(home).items():
        if thread_id.startswith(wanted):
            with suppress(FileNotFoundError):  # Codex may be packing or archiving it.
                threads.append(_thread(thread_id, paths, index[thread_id]))
    return sorted(threads, key=lambda thread: (thread.updated, thread.id), reverse=True)


def thread_ids() -> list[str]:
    return list(rollout_files(codex_home()))


def title_of(rollout: Rollout) -> str:
    """Return the title of a rollout's thread. The file may be from anywhere."""
    return _thread(rollout.id, {rollout.id: str(rollout.path)}, _index(codex_home())[rollout.id]).title


def thread_titles(ids: Iterable[str], home: Path | None = None) -> dict[str, str]:
    """Return the titles of the threads that Codex knows. Never raises."""
    try:
        home, wanted = home or codex_home(), set(ids)
        index = _index(home)
        titles = {one: _listed_title(index[one]) for one in wanted}
        if unlisted := [one for one in wanted if one and not titles[one]]:
            titles |= {thread.id: thread.title for thread in list_threads(home, unlisted) if thread.id in wanted}
    except (OSError, RuntimeError, ValueError):
        return {}
    return {one: title for one, title in titles.items() if title}


def short_thread(thread: str) -> str:
    """Shorten a thread's id to its end, since Codex's ids start with the time."""
    return thread if len(thread) <= 12 else thread.removesuffix("-memories")[-8:]


def as_title(text: object) -> str:
    return " ".join(str(text or "")[: _TITLE_LENGTH * 4].split())[:_TITLE_LENGTH]


def _index(home: Path) -> defaultdict[str, Json]:
    """Return each thread's row in Codex's database, with the latest name that the user has given it."""
    rows = defaultdict(dict, _database_rows(home))
    with suppress(OSError):
        for entry in map(json_or_none, (home / "session_index.jsonl").read_bytes().splitlines()):
            if isinstance(entry, dict):
                rows[str(entry.get("id"))]["given_name"] = entry.get("thread_name")
    return rows


def _database_rows(home: Path) -> dict[str, Json]:
    """Return the rows of Codex's thread database by id, or none if it is unreadable. It lags behind the files."""
    folder = Path(os.environ.get("CODEX_SQLITE_HOME") or home)
    with suppress(SettingError, OSError):
        folder = home / Path(str(configuration(home).get("sqlite_home") or folder)).expanduser()
    database = max(folder.glob("state_*.sqlite"), key=lambda path: (len(path.name), path.name), default=None)
    if database is None:
        return {}
    # With `mode=ro` alone, SQLite would still create and rewrite the files beside the database.
    access = "readonly_shm=1" if Path(f"{database}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro&{access}", uri=True, timeout=0.2)) as connection:
            present = {row[1] for row in connection.execute("PRAGMA table_info(threads)")}
            columns = [name for name in _COLUMNS if name in present]
            rows = connection.execute(f"SELECT {', '.join(columns)} FROM threads")
            return {row[0]: dict(zip(columns, row, strict=True)) for row in rows}
    except sqlite3.Error:
        return {}


def _listed_title(row: Json) -> str:
    return as_title(row.get("name") or row.get("given_name") or row.get("title") or row.get("preview"))


def _thread(thread_id: str, paths: dict[str, str], row: Json) -> CodexThread:
    # The ids of later rollouts sort by time, but the path in Codex's database wins.
    live = paths[max(paths.keys() - {thread_id}, default=thread_id)]
    if len(paths) > 1 and (listed := Path(str(row.get("rollout_path") or "")).name.removesuffix(".zst")):
        live = next((path for path in paths.values() if listed in path), live)
    folder, model, provider = (str(row.get(key) or "") for key in ("cwd", "model", "model_provider"))
    status = os.stat(live)  # noqa: PTH116
    thread = CodexThread(thread_id, live, status.st_mtime, status.st_size, _listed_title(row), folder, model, provider)
    state = RolloutState(model)
    with suppress(OSError, UnreadableSource, zstandard.ZstdError), open_rollout(live) as opened:
        # A packed file has no end to jump to, so only a small one has its end read.
        start = None if opened.seekable() else opened.read(_UNPACKED_BYTES)
        file = opened if start is None else io.BytesIO(start)
        model_line = b"" if thread.title and folder else _read_head(file, thread)
        if len(start or b"") < _UNPACKED_BYTES:
            _read_tail(file, state, needs_model=not model)
        if not state.model and (line := parse_line(model_line)):
            state.read(line)
    thread.model, thread.error = state.model, state.error.message if state.error else ""
    if not thread.title and live != paths.get(thread_id, live):
        thread.title = _thread(thread_id, {thread_id: paths[thread_id]}, {}).title
    return thread


def _read_head(file: IO[bytes], thread: CodexThread) -> bytes:
    """Fill in a thread's folder, provider and title. Returns the last line that names the model before the title."""
    meta, items, model_line = read_meta(file), [], b""
    thread.folder, thread.provider = str(meta.get("cwd") or ""), str(meta.get("model_provider") or "")
    for raw in islice(file, _HEAD_LINES):
        if not (found := _IN_HEAD.search(raw, 0, LINE_START)):
            continue
        if found.lastgroup == "model":
            model_line = raw
        elif found.lastgroup == "item":
            items.append(raw)
        elif (line := parse_line(raw)) and (said := shown_message(line)) and said[1]:
            thread.title = thread.title or as_title(said[1])
            return model_line
    # Telling the user's words from Codex's context is slow, and needed only for a file that shows nothing.
    texts = (typed_text(line.payload) for line in map(parse_line, items) if line and is_known(line.payload))
    thread.title = thread.title or as_title(next(filter(None, texts), ""))
    return model_line


def _read_tail(file: IO[bytes], state: RolloutState, needs_model: bool) -> None:
    """Give `state` the last line that starts or ends a turn, and the last that names the model."""
    needs_ending = True
    for raw in _last_lines(file):
        found = _IN_TAIL.search(raw, 0, LINE_START)
        if found and (needs_model if found[1] else needs_ending) and (line := parse_line(raw)):
            state.read(line)
            needs_model, needs_ending = needs_model and not found[1], needs_ending and bool(found[1])
            if not (needs_model or needs_ending):
                return


def _last_lines(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a file's last lines, the last one first."""
    size = end = file.seek(0, os.SEEK_END)
    partial = b""
    for length in _TAIL_BYTES:
        start = file.seek(max(0, size - length))
        block = file.read(end - start) + partial
        stop = len(block)
        while (at := block.rfind(b"\n", 0, stop)) >= 0:  # Not `split`: the last few lines are usually enough.
            yield block[at + 1 : stop]
            stop = at
        partial, end = block[:stop], start
