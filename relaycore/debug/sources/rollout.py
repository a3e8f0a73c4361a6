"""A thread's history and state, rebuilt from its rollout as Codex would load it."""

import math
import re
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from relaycore.core.wire.ciphertext import open_envelope
from relaycore.core.wire.codex import typed_text, without_context
from relaycore.core.wire.errors import ApiError, RelayError, error_in
from relaycore.core.wire.item_types import CALL_TYPES, COMPACTION_TYPES, OUTPUT_TYPES, is_from_model
from relaycore.core.wire.items import Json, json_or_none, message, text_of, text_part
from relaycore.core.wire.limits import MIB
from relaycore.core.wire.request import check_item
from relaycore.core.wire.usage import BYTES_PER_TOKEN
from relaycore.debug.sources.rollout_files import RolloutLine, RolloutLines

OUTPUT_LIMIT = "fallback_token_limit_override"
"""The key in a line's metadata that says how many tokens of its output the model gets."""

_TYPES = {*CALL_TYPES, *OUTPUT_TYPES, *COMPACTION_TYPES, "message", "agent_message", "reasoning", "additional_tools"}
_TYPES |= {"web_search_call", "local_shell_call", "image_generation_call", "configuration_update", "compaction_trigger"}
_USUAL_LIMIT = 12_000  # Tokens for a model in Codex's catalog, bytes for any other.


def is_known(item: Any) -> bool:
    """Whether Codex keeps this item when it loads a thread. It silently drops the others."""
    try:
        check_item(item, "item")
    except RelayError:
        return False
    if item.get("type") == "reasoning":
        return item.get("summary") is not None
    return item.get("type") in _TYPES and item.get("role") != "system"


def is_encrypted_compaction(item: Json) -> bool:
    """Whether this is a compaction that only its upstream can decrypt."""
    return item.get("type") in COMPACTION_TYPES and open_envelope(item.get("encrypted_content") or "") is None


def _as_loaded(item: Json, metadata: Any, is_in_catalog: bool) -> Json:
    """Return an item as Codex loads it. A long output is stored whole, and loses its middle here."""
    if not (output := item.get("output")) or item["type"] not in ("function_call_output", "custom_tool_call_output"):
        return item
    limit = metadata.get(OUTPUT_LIMIT) if isinstance(metadata, dict) else None
    if type(limit) is int and limit >= 0:
        room, unit = limit, BYTES_PER_TOKEN
    else:
        room, unit = _USUAL_LIMIT, BYTES_PER_TOKEN if is_in_catalog else 1
    if isinstance(output, str):
        return {**item, "output": _cut(output, room, unit)}
    parts, omitted = [], 0
    for part in filter(None, output):
        if (text := part.get("text")) is None:
            parts.append(part)
        elif text and room > 0:
            parts.append({**part, "text": _cut(text, room, unit)})
            room -= math.ceil(len(text.encode()) / unit)
        elif text:
            omitted += 1
    if omitted:
        parts.append(text_part(f"[omitted {omitted} text items ...]"))
    return {**item, "output": parts}


def _cut(text: str, room: int, unit: int) -> str:
    size, data = room * unit, text.encode()
    if len(data) <= size:
        return text
    head = data[: size // 2].decode(errors="ignore")
    tail = data[len(data) - (size - size // 2) :].decode(errors="ignore")
    lost = (
        f"{len(text) - len(head) - len(tail)} chars" if unit == 1 else f"{math.ceil((len(data) - size) / unit)} tokens"
    )
    return f"{head}…{lost} truncated…{tail}"


def last_that_fit[T](values: Iterable[T], room: int, size_of: Callable[[T], int]) -> tuple[list[T], int]:
    """Return the last values whose sizes fit in `room`, and how many came before. Only those are held in memory."""
    kept, dropped = deque[tuple[T, int]](), 0
    for value in values:
        kept.append((value, size := size_of(value)))
        room -= size
        while room < 0:
            room += kept.popleft()[1]
            dropped += 1
    return [value for value, _ in kept], dropped


_TURN_STARTS, _TURN_ENDS = ("task_started", "turn_started"), ("task_complete", "turn_complete")
_STATUS = re.compile(r"(?:unexpected status|.*last status:) (\d{3})[^:,]*(?:: )?(.*)", re.DOTALL)
# The address may have a key in its query.
_ADDRESS = re.compile(r", url: .*| for url \(.*", re.DOTALL)
_BROKEN_STREAM = "stream disconnected before completion: "
_CODES = {"context_window_exceeded": "context_length_exceeded", "usage_limit_exceeded": "usage_limit_reached"}


@dataclass
class RolloutState:
    """What a rollout says about its thread apart from the history: the model, the settings, the last error."""

    model: str = ""
    effort: str = ""
    settings: Json = field(default_factory=dict)
    """The thread's settings, as Codex last stored them."""
    status: int = 0
    error: ApiError | None = None
    """The last turn's error."""
    is_running: bool = False
    is_in_catalog: bool = False
    has_left_lite: bool = False
    """Whether tools go in `tools` again, though the history still has `additional_tools`."""

    def read(self, line: RolloutLine) -> None:
        payload = line.payload
        if line.type == "turn_context":
            self._set_model(payload.get("model"), payload.get("effort"))
            self.is_in_catalog = bool(payload.get("comp_hash"))
        elif line.type == "world_state" and isinstance(world := payload.get("state"), dict):
            if payload.get("full") or "top_level_tools" in world:
                self.has_left_lite = not world.get("top_level_tools")
        elif line.type != "event_msg":
            return
        elif (kind := payload.get("type")) == "thread_settings_applied":
            if isinstance(settings := payload.get("thread_settings"), dict):
                self.settings = settings
                self._set_model(settings.get("model"), settings.get("reasoning_effort"))
        elif kind in (*_TURN_STARTS, "user_message", "thread_rolled_back"):
            self.status, self.error = 0, None
            self.is_running = self.is_running or kind in _TURN_STARTS
        elif kind in (*_TURN_ENDS, "turn_aborted", "error"):
            self.is_running = False
            if error := payload if kind == "error" else payload.get("error"):
                self.status, self.error = _upstream_error(error)

    def _set_model(self, model: object, effort: object) -> None:
        if model and isinstance(model, str):
            self.model, self.effort = model, effort if isinstance(effort, str) else ""


def _upstream_error(error: Any) -> tuple[int, ApiError]:
    """Recover the upstream's status and error. Codex keeps the body of a 400, and rewords every other error."""
    fields = error if isinstance(error, dict) else {"message": error}
    text, info = str(fields.get("message") or ""), str(fields.get("codex_error_info"))
    if isinstance(body := json_or_none(text), dict):
        return 400, error_in(body)
    text = _ADDRESS.sub("", text)
    if found := _STATUS.match(text):
        return int(found[1]), error_in(json_or_none(found[2]) or found[2] or text)
    if text.startswith(_BROKEN_STREAM) or "connection" in info:
        return 200, ApiError("interrupted", text.removeprefix(_BROKEN_STREAM))
    return 500 if "server" in info else 200, ApiError(_CODES.get(info, ""), text)


_ITEM_LINES = ("response_item", "inter_agent_communication")
_KNOWN_LINES = {*_ITEM_LINES, "session_meta", "compacted", "event_msg", "turn_context", "world_state", "realtime_item"}
_KNOWN_LINES |= {"token_usage_record", "inter_agent_communication_metadata", "dynamic_tools_updated"}
_KNOWN_LINES |= {"security_risk_score", "retained_context"}
_BYTES_KEPT_BY_AN_OLD_COMPACTION = 80_000
# These items make up most of a large file. The first pass needs nothing from them, and validates only the early ones.
_BULKY, _CHECKED_BYTES = (*CALL_TYPES, *OUTPUT_TYPES, "reasoning"), 8 * MIB
_END = 2**63


@dataclass(eq=False, slots=True)
class StoredItem:
    item: Json
    position: int | None
    """The offset of its line, or None if a compaction put it there."""


class Compaction(NamedTuple):
    position: int
    has_history: bool
    """Whether it holds the history that follows it. Older ones hold only a summary."""
    is_encrypted_compaction: bool
    is_first: bool
    """Whether it comes before any model output, which means that the history it replaced is not in this rollout."""


class Rollout:
    """A thread's history, rebuilt from the file in which Codex stores it.

    The first pass keeps only the positions of compactions and rollbacks. Later passes keep only what they are asked
    for, so memory grows with the live history and not with the file.
    """

    def __init__(self, path: Path) -> None:
        """Raises `UnreadableSource` or `OSError`."""
        self.path, self._lines = path, RolloutLines(path)
        self.meta, self.warnings = self._lines.meta, self._lines.warnings
        self.id: str = self.meta["id"]
        self.state = RolloutState()
        self.compactions: list[Compaction] = []
        self._rolled_back: list[range] = []
        self._checkpoints = [0]
        """Where some lines start, about one for each MiB."""
        self._scan()
        self.base_prompt = self.prompt_source = ""
        match self.meta.get("base_instructions"):
            case {"text": str(text), "provenance": {"type": str(source)}}:
                self.base_prompt, self.prompt_source = text, source
            case {"text": str(text)}:
                self.base_prompt = text

    @property
    def provider(self) -> str:
        return str(self.meta.get("model_provider") or "")

    @property
    def folder(self) -> str:
        return str(self.state.settings.get("cwd") or self.meta.get("cwd") or "")

    def live(self) -> list[StoredItem]:
        """Return the history that Codex would load: the last compaction and all after it."""
        return list(self._from_compaction(len(self.compactions) - 1, _END))

    def behind_last_compaction(self, reach: int | None = None) -> Iterator[StoredItem]:
        """Yield what the last compaction replaced, back through encrypted ones, or about `reach` bytes back."""
        last = len(self.compactions) - 1
        if last >= 0 and not self.compactions[last].is_first:
            end = self.compactions[last].position
            readable = (
                at for at, one in enumerate(self.compactions[:last]) if one.is_first or not one.is_encrypted_compaction
            )
            not_before = max((at for at in self._checkpoints if reach and at <= end - reach), default=0)
            yield from self._from_compaction(max(readable, default=-1), end, not_before)

    def lines(self, start: int = 0, end: int | None = None, only_shown: bool = False) -> Iterator[RolloutLine]:
        """Yield the lines in a range, except for those of turns that were rolled back."""
        gaps = self._rolled_back[::-1]
        for line in self._lines.between(start, _END if end is None else end, only_shown):
            while gaps and gaps[-1].stop <= line.position:
                gaps.pop()
            if not (gaps and line.position in gaps[-1]):
                yield line

    def _from_compaction(self, index: int, end: int, not_before: int = 0) -> Iterator[StoredItem]:
        """Yield the history from this compaction, or for -1 from the start, as if no later one had been made."""
        start = self.compactions[index].position if index >= 0 else 0
        for line in self.lines(max(start, not_before), end):
            if index >= 0 and line.position == start:
                yield from (StoredItem(item, None) for item in self._replacement(index, line))
            elif item := _item_in(line):
                yield StoredItem(_as_loaded(item, line.metadata, self.state.is_in_catalog), line.position)

    def _replacement(self, index: int, line: RolloutLine) -> list[Json]:
        if self.compactions[index].has_history:
            return list(filter(is_known, line.payload["replacement_history"]))
        # From a summary alone, Codex makes a history of the user's latest messages and the summary.
        start = max((at for at in range(index) if self.compactions[at].has_history), default=-1)
        typed = filter(None, (typed_text(stored.item) for stored in self._from_compaction(start, line.position)))
        room = _BYTES_KEPT_BY_AN_OLD_COMPACTION
        texts, _ = last_that_fit(typed, room, lambda text: min(len(text.encode()), room))  # The last always fits.
        return [message("user", text) for text in (*texts, text_of(line.payload.get("message")))]

    def _scan(self) -> None:
        """Make the first pass: read the state, and find the compactions and the turns that were rolled back."""
        turns, skipped = array("q"), Counter[str]()
        opening: int | None = None  # Where the turn that has no message of the user's yet began.
        has_answer = False
        for line in self._lines.scan():
            self.state.read(line)
            if line.position > self._checkpoints[-1] + MIB:
                self._checkpoints.append(line.position)
            kind = line.payload.get("type")
            if line.type not in _KNOWN_LINES:
                skipped[line.type] += 1
            elif line.type == "compacted":
                history = line.payload.get("replacement_history")
                given = history if isinstance(history, list) else []
                items = list(filter(is_known, given))
                skipped.update(["an item in a compaction"] * (len(given) - len(items)))
                sealed = any(map(is_encrypted_compaction, items))
                self.compactions.append(Compaction(line.position, isinstance(history, list), sealed, not has_answer))
            elif line.type == "response_item" and has_answer and kind in _BULKY and line.position > _CHECKED_BYTES:
                opening = None
            elif item := _item_in(line):
                has_answer = has_answer or is_from_model(item)
                if typed_text(item) is not None:
                    # A turn begins with its context items, except the first turn: no rollback removes its context.
                    turns.append(line.position if opening is None or not turns else opening)
                is_context = item["type"] == "message" and without_context(item) is None
                opening = (opening or line.position) if is_context else None
            elif line.type == "response_item" and kind != "ghost_snapshot" and line.payload.get("role") != "system":
                skipped[str(kind)] += 1
            elif kind in _TURN_STARTS:
                opening = line.position
            elif kind == "thread_rolled_back" and turns and type(count := line.payload.get("num_turns")) is int:
                first = max(0, len(turns) - max(0, count))
                self._roll_back(range(turns[first] if first < len(turns) else line.position, line.position))
                del turns[first:]
                opening = None
        if skipped:
            listed = ", ".join(f"{name[:40]} ({count})" for name, count in skipped.most_common(5))
            self.warnings.append(f"Lines of an unknown type or shape were skipped: {listed}.")
        if self.state.is_running:
            self.warnings.append("The last turn has no end: it was cut off, or Codex is still writing it.")

    def _roll_back(self, gap: range) -> None:
        while self._rolled_back and self._rolled_back[-1].start >= gap.start:
            self._rolled_back.pop()
        while self.compactions and self.compactions[-1].position >= gap.start:
            self.compactions.pop()
        self._rolled_back.append(gap)


def _item_in(line: RolloutLine) -> Json | None:
    if line.type not in _ITEM_LINES:
        return None
    item = payload = line.payload
    if line.type == "inter_agent_communication":
        sealed = payload.get("encrypted_content")
        part = {"type": "encrypted_content", "encrypted_content": sealed}
        item = {"type": "agent_message", "author": payload.get("author"), "recipient": payload.get("recipient")}
        item["content"] = [part if sealed else text_part(text_of(payload.get("content")))]
    return item if is_known(item) else None
