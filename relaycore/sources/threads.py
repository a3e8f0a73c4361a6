"""Codex's threads. Only the two ends of each rollout are read, and less where Codex's own list has the thread."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import zstandard

from relaycore.sources.codex_context import typed_text
from relaycore.sources.codex_home import FOLDERS, codex_home, given_names, indexed_threads, rollout_files
from relaycore.sources.exchange import Unreadable
from relaycore.sources.rollout_lines import Line, open_rollout, parse_line, read_meta
from relaycore.sources.rollout_state import ThreadState
from relaycore.wire.items import Json, text_of

_TITLE_LENGTH = 200
_HEAD_LINES = 200
_TAIL_BYTES = (8192, 131_072, 2_097_152)
_UNPACKED_FOR_A_TAIL = 262_144
_LINE_START = 256
_IN_HEAD = re.compile(rb'"(?:user|user_message|UserMessage|turn_context|thread_settings_applied)"')
_MODEL_MARKS = (b'"turn_context"', b'"thread_settings_applied"')
_TURN_MARKS = (b'"task_complete"', b'"turn_complete"', b'"task_started"', b'"user_message"', b'"error"')


@dataclass
class Thread:
    id: str
    file: str
    updated: float
    title: str = ""
    folder: str = ""
    model: str = ""
    provider: str = ""
    error: str = ""
    """That of its last turn."""

    @property
    def path(self) -> Path:
        return Path(self.file)


def list_threads(home: Path | None = None, prefixes: Iterable[str] = ("",)) -> list[Thread]:
    """Newest first, archived ones too. A file that cannot be read is listed with what is known of it."""
    home, wanted = home or codex_home(), tuple(prefix.lower() for prefix in prefixes)
    files = rollout_files(*(home / name for name in FOLDERS))
    rows, names, threads = indexed_threads(home), given_names(home), []
    for thread_id, paths in files.items():
        if thread_id.startswith(wanted):
            with suppress(FileNotFoundError):  # Codex may be packing or archiving it.
                threads.append(_thread(thread_id, paths, rows.get(thread_id, {}), names.get(thread_id, "")))
    return sorted(threads, key=lambda thread: (thread.updated, thread.id), reverse=True)


def thread_titles(ids: Iterable[str], home: Path | None = None) -> dict[str, str]:
    """The titles of those that Codex knows. Never raises."""
    try:
        home, wanted = home or codex_home(), set(ids)
        rows, names = indexed_threads(home), given_names(home)
        titles = {one: _listed_title(rows.get(one, {}), names.get(one, "")) for one in wanted}
        if unlisted := [one for one in wanted if one and not titles[one]]:
            titles |= {thread.id: thread.title for thread in list_threads(home, unlisted) if thread.id in wanted}
    except (OSError, RuntimeError, ValueError):
        return {}
    return {one: title for one, title in titles.items() if title}


def as_title(text: object) -> str:
    return " ".join(str(text or "")[: _TITLE_LENGTH * 4].split())[:_TITLE_LENGTH]


def _listed_title(row: Json, name: str) -> str:
    return as_title(row.get("name") or name or row.get("title") or row.get("preview"))


def _thread(thread_id: str, paths: dict[str, str], row: Json, name: str) -> Thread:
    # The ids of later rollouts sort by time, and Codex's list has the last word.
    live = paths[max(paths, key=lambda rollout: (rollout != thread_id, rollout))]
    if len(paths) > 1 and (listed := Path(str(row.get("rollout_path") or "")).name.removesuffix(".zst")):
        live = next((path for path in paths.values() if listed in path), live)
    thread = Thread(thread_id, live, os.stat(live).st_mtime, _listed_title(row, name))  # noqa: PTH116
    thread.folder, thread.model, thread.provider = (
        str(row.get(key) or "") for key in ("cwd", "model", "model_provider")
    )
    with suppress(OSError, Unreadable, zstandard.ZstdError), open_rollout(live) as file:
        state = ThreadState(thread.model)
        if not (thread.title and thread.folder):
            _read_head(file, thread, state)
        _read_tail(file, state, needs_model=not row.get("model"))
        thread.model, thread.error = state.model, state.error.message if state.error else ""
    if not thread.title and live != paths.get(thread_id, live):
        thread.title = _thread(thread_id, {thread_id: paths[thread_id]}, {}, "").title
    return thread


def _read_head(file: IO[bytes], thread: Thread, state: ThreadState) -> None:
    meta = read_meta(file)
    thread.folder, thread.provider = str(meta.get("cwd") or ""), str(meta.get("model_provider") or "")
    for _, raw in zip(range(_HEAD_LINES), file, strict=False):
        if _IN_HEAD.search(raw, 0, _LINE_START) and (line := parse_line(raw)):
            state.read(line)
            if text := _users_words(line):
                thread.title = thread.title or as_title(text)
                return


def _users_words(line: Line) -> str | None:
    match line.type, line.payload:
        case "event_msg", {"type": "user_message", "message": str(text)}:
            return text
        case "event_msg", {"item": {"type": "UserMessage", "content": content}}:
            return text_of(content)
        case "response_item", item:
            with suppress(TypeError, AttributeError):
                return typed_text(item)
    return None


def _read_tail(file: IO[bytes], state: ThreadState, needs_model: bool) -> None:
    if file.seekable():
        size = file.seek(0, os.SEEK_END)
        for length in _TAIL_BYTES:
            file.seek(max(0, size - length))
            tail = file.read()
            if length >= size or any(mark in tail for mark in (_MODEL_MARKS if needs_model else _TURN_MARKS)):
                break
    elif len(tail := file.read(_UNPACKED_FOR_A_TAIL)) == _UNPACKED_FOR_A_TAIL:
        return  # A packed file has no end to jump to.
    for marks in (_MODEL_MARKS, _TURN_MARKS):
        start = tail.rfind(b"\n", 0, max(0, *map(tail.rfind, marks))) + 1
        if line := parse_line(tail[start:].partition(b"\n")[0]):
            state.read(line)
