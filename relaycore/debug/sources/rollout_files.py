"""Find the files of a rollout, and stream its lines after those of the files that it was forked or reverted from."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import orjson
import zstandard

from relaycore.config.routing.environment import codex_home
from relaycore.core.wire.items import Json, json_or_none, loads_exactly, text_of
from relaycore.core.wire.limits import MIB
from relaycore.debug.sources.exchange import UnreadableSource

THREAD_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_UUID = THREAD_ID.pattern
_ROLLOUT_NAME = re.compile(rf"rollout-.*?({_UUID})(?:_({_UUID}))?\.jsonl(?:\.zst)?")
_LAST_ID = re.compile(rf"({_UUID})\.jsonl(?:\.zst)?$")
_FOLDERS = ("sessions", "archived_sessions")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ROLLOUT_START = re.compile(rb'[^{\[]*\{(\s*"\w+"\s*:\s*("[^"]*"|[\d.]+)\s*,)*\s*"(payload"|type"\s*:\s*"session_meta)')
LINE_START = 400
"""Codex names a line's types within this many bytes, so most lines can be passed over without being parsed."""
_MAY_SHOW = re.compile(rb'_message"|Message"')
_MAX_LINE_BYTES = 512 * MIB
_CACHED_BYTES = 2 * MIB


def rollout_files(home: Path) -> dict[str, dict[str, str]]:
    """Return rollout paths by thread id, then by rollout id. A revert gives a thread a new file with its own id."""
    found: dict[str, dict[str, str]] = {}
    for top in _FOLDERS:
        for folder, _, names in os.walk(home / top, followlinks=True):
            for name in sorted(names):  # A plain file comes before its packed twin, and is the one Codex writes to.
                if match := _ROLLOUT_NAME.fullmatch(name):
                    found.setdefault(match[1], {}).setdefault(match[2] or match[1], f"{folder}{os.sep}{name}")
    return found


def home_holding(rollout: Path) -> Path | None:
    return next((folder.parent for folder in rollout.parents if folder.name in _FOLDERS), None)


class _RolloutFinder:
    """Finds a rollout by id: beside a given file, then in the Codex home that holds it, then in the user's."""

    def __init__(self, near: Path) -> None:
        self._known: dict[str, str] = {}
        self._unseen = self._candidates(near.absolute())

    def find(self, rollout_id: str) -> Path | None:
        while rollout_id not in self._known and (candidate := next(self._unseen, None)):
            self._known.setdefault(*candidate)
        return Path(self._known[rollout_id]) if rollout_id in self._known else None

    @staticmethod
    def _candidates(near: Path) -> Iterator[tuple[str, str]]:
        for name in sorted(os.listdir(near.parent)):  # noqa: PTH208
            if match := _LAST_ID.search(name):
                yield match[1], f"{near.parent}{os.sep}{name}"
        for home in dict.fromkeys(filter(None, (home_holding(near), codex_home()))):
            for files in rollout_files(home).values():
                yield from files.items()


class RolloutLine(NamedTuple):
    position: int
    """Its byte offset, counted through all of the thread's files."""
    type: str
    payload: Json
    metadata: Any


@dataclass
class _File:
    path: Path
    end: int | None = None
    """How much of it belongs to this thread. For the last file that is known only once it has been read."""
    end_ordinal: int | None = None


def open_rollout(path: str | Path) -> IO[bytes]:
    file = io.BufferedReader(io.FileIO(path), 32768)
    if not file.peek(4).startswith(_ZSTD_MAGIC):
        return file
    return io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True, closefd=True))


def parse_line(raw: bytes, position: int = 0, exactly: bool = False) -> RolloutLine | None:
    """Parse a line, or return None if it is invalid. `exactly` is slower, for lines that may be written again."""
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        line = loads_exactly(raw) if exactly else orjson.loads(raw)
        if exactly:
            orjson.dumps([[line]])  # It reads deeper nesting than it writes, and Codex reads neither.
    except (ValueError, RecursionError, orjson.JSONEncodeError):
        return None
    if type(line) is not dict or type(line.get("type")) is not str:
        return None
    payload = line.get("payload")
    return RolloutLine(position, line["type"], payload if type(payload) is dict else {}, line.get("metadata"))


def shown_message(line: RolloutLine) -> tuple[str, str] | None:
    """Return the role and text of the message that a line shows to the user, if any."""
    match line.payload if line.type == "event_msg" else None:
        case {"type": "user_message" | "agent_message" as kind, "message": str(text)}:
            return "user" if kind == "user_message" else "assistant", text
        case {"type": "item_completed", "item": {"type": "UserMessage" | "AgentMessage" as kind, "content": content}}:
            return "user" if kind == "UserMessage" else "assistant", text_of(content)
    return None


def is_rollout(start: bytes) -> bool:
    """Whether a file with these first bytes is a rollout."""
    return start.startswith(_ZSTD_MAGIC) or bool(_ROLLOUT_START.match(start.replace(b"\0", b"")))


def read_meta(file: IO[bytes], exactly: bool = False) -> Json:
    try:
        while (raw := file.readline(_MAX_LINE_BYTES)) and not raw.removeprefix(codecs.BOM_UTF8).strip():
            pass
    except zstandard.ZstdError as error:
        raise UnreadableSource(f"it cannot be unpacked ({error})") from None
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UnreadableSource("it was saved as UTF-16, and a rollout is UTF-8")
    if not raw:
        raise UnreadableSource("it is empty, or cut off before its first line ends")
    if not (line := parse_line(raw, exactly=exactly)):
        raise UnreadableSource("its first line is no rollout's: each is one whole JSON object, ended by LF or CRLF")
    if line.type != "session_meta" or not isinstance(line.payload.get("id"), str):
        raise UnreadableSource("its first line is no session_meta with an id, so it is no rollout in a known format")
    return line.payload


class RolloutLines:
    """The lines of a rollout and its parents, read as one file. Those of a small one are parsed only once."""

    def __init__(self, path: Path) -> None:
        self.warnings: list[str] = []
        self._files = [_File(path)]
        self._cached: list[RolloutLine] | None = None
        self.meta = meta = _checked_meta(path)
        finder, seen = _RolloutFinder(path), {path.resolve()}
        while base := meta.get("history_base"):
            parent = _parent(base, finder)
            if parent.path.resolve() in seen:
                raise UnreadableSource(f"its history leads back to {parent.path.name} in a circle")
            seen.add(parent.path.resolve())
            self._files.insert(0, parent)
            try:
                meta = _checked_meta(parent.path)
            except UnreadableSource as error:
                raise UnreadableSource(f"its parent {parent.path} cannot be read: {error}") from None

    def scan(self) -> Iterator[RolloutLine]:
        """Make the first pass. It fixes where each file ends, since Codex may still be writing."""
        cached: list[RolloutLine] | None = []
        offset = 0
        for file in self._files:
            for line in self._scan(file, offset):
                if line.position > _CACHED_BYTES:
                    cached = None
                elif cached is not None:
                    cached.append(line)
                yield line
            offset += file.end or 0
        self._cached = cached

    def between(self, start: int, end: int, only_shown: bool = False) -> Iterator[RolloutLine]:
        """Read a range again after `scan`. `only_shown` may skip lines that show no message, to save time."""
        if self._cached is not None:
            yield from (line for line in self._cached if start <= line.position < end)
            return
        offset = 0
        for file in self._files:
            stop = min(end, offset + (file.end or 0))
            if max(start, offset) < stop:
                for at, raw in _raw_lines(file.path, max(start - offset, 0)):
                    is_wanted = not only_shown or _MAY_SHOW.search(raw, 0, LINE_START)
                    if is_wanted and (line := parse_line(raw, offset + at, exactly=not only_shown)):
                        yield line
                    if offset + at + len(raw) >= stop:
                        break
            offset += file.end or 0

    def _scan(self, file: _File, offset: int) -> Iterator[RolloutLine]:
        wanted, name, damaged, file.end = file.end, file.path.name, [], 0
        # Changed line endings shift every byte offset. Then use the lines' ordinals, which stay the same.
        by_ordinal = wanted and file.end_ordinal is not None and not _starts_line(file.path, wanted)
        try:
            for number, (at, raw) in enumerate(_raw_lines(file.path), 1):
                if _ordinal(raw) >= (file.end_ordinal or 0) if by_ordinal else wanted is not None and at >= wanted:
                    break
                file.end = at + len(raw)
                if line := parse_line(raw, offset + at, exactly=offset + at <= _CACHED_BYTES):
                    yield line
                elif raw.strip() and raw.endswith(b"\n"):
                    damaged.append(number)
                elif raw.strip():
                    self.warnings.append(f"{name} is cut off or still being written; line {number} was skipped.")
            else:
                if wanted and file.end < wanted:
                    self.warnings.append(f"The parent {name} is cut off, so part of the history is missing.")
        except zstandard.ZstdError as error:
            self.warnings.append(f"{name} was read only up to where it is damaged ({error}).")
        if damaged:
            self.warnings.append(f"{name} has {len(damaged)} damaged lines, from line {damaged[0]}; they were skipped.")


def _raw_lines(path: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    with open_rollout(path) as file:
        at = file.seek(start) if file.seekable() else 0
        while at < start and (skipped := file.read(min(start - at, MIB))):
            at += len(skipped)
        while raw := file.readline(_MAX_LINE_BYTES):
            yield at, raw
            at += len(raw)


def _starts_line(path: Path, offset: int) -> bool:
    try:
        return next(_raw_lines(path, offset - 1), (0, b""))[1] == b"\n"
    except zstandard.ZstdError:
        return False


def _ordinal(raw: bytes) -> int:
    line = json_or_none(raw)
    ordinal = line.get("ordinal") if isinstance(line, dict) else None
    return ordinal if isinstance(ordinal, int) else -1


def _checked_meta(path: Path) -> Json:
    with open_rollout(path) as file:
        meta = read_meta(file, exactly=True)
    if (mode := meta.get("history_mode")) not in (None, "legacy", "paginated"):
        raise UnreadableSource(f"its history_mode is {mode!r}, a format that this release of relaycore does not know")
    return meta


def _parent(base: Any, finder: _RolloutFinder) -> _File:
    match base:
        case {"thread_id": str(rollout_id), "end_byte_offset": int(end)} if 0 <= end < 2**62:
            ordinal = base.get("end_ordinal_exclusive")
        case _:
            raise UnreadableSource("its history_base is in a format that this release of relaycore does not know")
    # Despite its name, `thread_id` holds a rollout's id: the last id in the file's name.
    if not (path := finder.find(rollout_id)):
        raise UnreadableSource(
            f"its parent, the rollout {rollout_id}, is missing: it is not beside it or in {codex_home()}"
        )
    return _File(path, end, ordinal if isinstance(ordinal, int) else None)
