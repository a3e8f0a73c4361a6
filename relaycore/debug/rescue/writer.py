"""Write a copy as a rollout in Codex's legacy form, which has the fewest fields and which Codex indexes by itself."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import orjson

from relaycore.core.repair.placeholders import left_out
from relaycore.core.wire.codex import METADATA, typed_text
from relaycore.core.wire.item_types import CALL_TYPES, OUTPUT_TYPES
from relaycore.core.wire.items import Json, text_of, text_part, without
from relaycore.core.wire.limits import MIB
from relaycore.core.wire.usage import BYTES_PER_TOKEN
from relaycore.debug.rescue.history import NOTICE, ORIGIN, CopiedHistory
from relaycore.debug.sources.rollout import OUTPUT_LIMIT, Rollout, last_that_fit
from relaycore.debug.sources.rollout_files import shown_message
from relaycore.debug.sources.threads import as_title, title_of
from relaycore.files import replacing

_HEADING, _NOTE = "Rescued: ", "relaycore copied this thread from "
_SHOWN_BYTES = 4 * MIB
# An id ties an item to reasoning that may be gone, or to another upstream.
_NEED_NO_ID = {*CALL_TYPES, *OUTPUT_TYPES, "message", "reasoning", "web_search_call", "agent_message"}
_READ_ONLY = {"path": {"type": "special", "value": {"kind": "root"}}, "access": "read"}


@dataclass
class RescuedThread:
    """A rescued thread, ready to be written as a new rollout."""

    original: Rollout
    history: CopiedHistory
    model: str
    provider: str
    approval_policy: object
    """The configured approval policy, used if the original stored none."""
    id: str = field(default_factory=lambda: str(uuid.uuid4()))

    @cached_property
    def title(self) -> str:
        title = as_title(title_of(self.original)).removeprefix(_HEADING)
        is_left_out = any(as_title(text).startswith(title) for text in self.history.left_out)
        return _HEADING + (self.original.id if is_left_out or not title else title)

    def write(self, codex_home: Path) -> Path:
        now = datetime.now().astimezone()
        path = codex_home / f"sessions/{now:%Y/%m/%d}/rollout-{now:%Y-%m-%dT%H-%M-%S}-{self.id}.jsonl"
        stamp = now.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        # Codex must never see half a thread, so the file gets its name only once it is whole.
        with replacing(path) as file:
            for line in self._lines(stamp):
                file.write(orjson.dumps({"timestamp": stamp, **line}, option=orjson.OPT_APPEND_NEWLINE))
        return path

    def _lines(self, stamp: str) -> Iterator[Json]:
        yield {"type": "session_meta", "payload": self._meta(stamp)}
        yield _event({"type": "thread_settings_applied", "thread_settings": self._settings()})
        # Codex takes a title from the first message shown. The model reads no events.
        yield _shown("user", self.title)
        yield _shown("assistant", f"{_NOTE}{self.original.id}, for {self.model}.")
        yield from (_shown(role, text) for role, text in self._shown_before_the_history())
        for item in self.history.items:
            yield _item_line(item)
            if said := _as_shown(item):
                yield _shown(*said)

    def _meta(self, stamp: str) -> Json:
        given = self.original.meta
        meta = {name: given[name] for name in ("git", "dynamic_tools") if given.get(name)}
        if self.original.prompt_source == "custom":
            meta["base_instructions"] = given["base_instructions"]
        return {
            "id": self.id,
            "timestamp": stamp,
            "cwd": self.original.folder or str(Path.cwd()),
            "originator": "relaycore",
            "cli_version": version("relaycore"),
            "source": "cli",
            "model_provider": self.provider,
            **meta,
        }

    def _settings(self) -> Json:
        """Return the settings that open the copy on its model. Codex needs every key, and permissions never widen."""
        state, files = self.original.state, {"type": "restricted", "entries": [_READ_ONLY]}
        effort = state.effort if state.effort and state.model == self.model else None
        cautious = {
            "approval_policy": self.approval_policy,
            "approvals_reviewer": "user",
            "permission_profile": {"type": "managed", "file_system": files, "network": "restricted"},
        }
        stored = without(state.settings, "service_tier", "reasoning_summary")
        return (cautious | stored) | {
            "model": self.model,
            "model_provider_id": self.provider,
            "cwd": self.original.folder or str(Path.cwd()),
            "reasoning_effort": effort,
            "collaboration_mode": {"mode": "default", "settings": {"model": self.model, "reasoning_effort": effort}},
        }

    def _shown_before_the_history(self) -> Iterable[tuple[str, str]]:
        """Return the messages that a summary replaced for the model, which the user should still see."""
        items = self.history.items
        positions = (item.get(ORIGIN, {}).get("position") for item in items)
        history_start = min((position for position in positions if position is not None), default=None)
        shown = filter(None, map(shown_message, self.original.lines(0, history_start, only_shown=True)))
        messages = (
            (role, NOTICE if text in self.history.left_out else text)
            for role, text in shown
            if not text.startswith((_HEADING, _NOTE))
        )
        latest, dropped = last_that_fit(messages, _SHOWN_BYTES, lambda said: len(said[1]) + 100)
        notice = [("assistant", left_out("the start of this thread", "it is too long to show"))] if dropped else []
        # A message's event can stand before its item.
        if latest and latest[-1][0] == "assistant" and latest[-1] == next(filter(None, map(_as_shown, items)), None):
            latest.pop()
        return [*notice, *latest]


def _as_shown(item: Json) -> tuple[str, str] | None:
    if not item.get(ORIGIN, {}).get("is_shown"):
        return None
    text = typed_text(item) or text_of(item.get("content"))
    # Codex counts turns by the user's messages, so one that is only an image is shown too.
    return (item["role"], text or "[image]") if text or item["role"] == "user" else None


def _event(payload: Json) -> Json:
    return {"type": "event_msg", "payload": payload}


def _shown(role: str, text: str) -> Json:
    return _event({"type": "agent_message" if role == "assistant" else "user_message", "message": text})


def _item_line(given: Json) -> Json:
    """Return an item's rollout line. Codex silently drops an item that is not in its own form."""
    item = without(given, ORIGIN, METADATA)
    if item["type"] in _NEED_NO_ID:
        item.pop("id", None)
    line = {"type": "response_item", "payload": item}
    if item["type"] == "message" and not isinstance(item.get("content"), list):
        item["content"] = [text_part(item.get("content") or "", item["role"])]
    elif item["type"] == "reasoning":
        item["summary"] = item.get("summary") or []
    elif output := item.get("output"):
        # Set a limit that keeps Codex from truncating this output again. Each part rounds up to whole tokens.
        tokens = len(text_of(output).encode()) // BYTES_PER_TOKEN + (len(output) if isinstance(output, list) else 1)
        line["metadata"] = {OUTPUT_LIMIT: tokens + 1}
    return line
