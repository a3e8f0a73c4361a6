"""The history of a copy: what was said and done, in a form that the upstream accepts from plain Codex."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate

import orjson

from relaycore.core.repair import Target, repair
from relaycore.core.repair.content import text_bytes
from relaycore.core.repair.placeholders import left_out
from relaycore.core.repair.tools import declarations, function_call
from relaycore.core.wire.ciphertext import ciphertexts_in
from relaycore.core.wire.codex import METADATA, typed_text, without_context
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.item_types import is_from_model, split_rounds
from relaycore.core.wire.items import Json, json_text, message, text_of, without
from relaycore.core.wire.limits import MIB
from relaycore.debug.sources.codex_request import ThreadRequest
from relaycore.debug.sources.rollout import Rollout, StoredItem, is_encrypted_compaction, is_known, last_that_fit
from relaycore.profiles import Profile
from relaycore.profiles.layers import with_remedy
from relaycore.proxy.healing.classify import Cause, cause_of
from relaycore.proxy.history.compaction import MAX_NESTED, budget_for, merge, without_old_context
from relaycore.proxy.history.marks import replaced_by
from storage import SessionLog, StorageError

NOTICE = left_out("an item", "the user asked for that")
ORIGIN = "relaycore_origin"
"""A temporary field that says where an item came from, since repair moves and copies items."""

# A rollout stores only history. These rules change other parts of a request, or make items that Codex cannot store.
_TOOL_RULES = ["flat-name", "hidden-tools", "tool-search", "kept-tools", "unread-tool", "many-tools"]
_NOT_FOR_A_ROLLOUT = [*_TOOL_RULES, "one-system-message", "late-system", "unread-role", "unread-field", "profile-edit"]
_BYTES_PER_TOKEN = 3
_SMALLEST_ROOM = 16_000
_TAIL_BYTES = 16 * MIB
_IMAGE_BYTES_PER_TEXT_BYTE = 32


def chosen_items(request: ThreadRequest, numbers: Iterable[int]) -> dict[StoredItem, int]:
    """Return the items that `--without` names, with their numbers."""
    chosen = {}
    for number in numbers:
        if number >= len(request.numbered):
            raise SettingError(f"--without {number}: this thread's items go from 0 to {len(request.numbered) - 1}.")
        stored = request.numbered[number][1]
        if stored is None or without_context(stored.item, request.rollout.base_prompt) is None:
            raise SettingError(
                f"--without {number}: Codex adds that item itself, and would add it to the copy too. "
                "`relaycore threads THREAD` numbers the items."
            )
        chosen[stored] = number
    return chosen


def notice_for(item: Json) -> Json:
    """Return a notice in place of a left-out item. It has the item's type, so that calls stay paired."""
    kind = item["type"]
    same: Json = {name: item[name] for name in ("type", "call_id", "name", "namespace") if name in item}
    if kind == "function_call":
        return {**same, "arguments": json_text({"notice": NOTICE})}
    if kind == "custom_tool_call":
        return {**same, "input": NOTICE}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return {**same, "output": NOTICE}
    if kind == "reasoning":
        return {**same, "summary": [], "content": [{"type": "reasoning_text", "text": NOTICE}]}
    return message("assistant" if kind == "web_search_call" else item.get("role") or "user", NOTICE)


@dataclass
class CopyChange:
    rule: str
    where: str
    detail: str


@dataclass
class CopiedHistory:
    items: list[Json] = field(default_factory=list)
    changes: list[CopyChange] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    left_out: set[str] = field(default_factory=set)
    """The texts and ids of the items that the user left out."""


def copied_history(
    request: ThreadRequest, target: Target, log: SessionLog, leave_out: Iterable[int], keeps_provider: bool
) -> CopiedHistory:
    """Return a thread's history without Codex's context, with its compactions opened, and repaired for a target."""
    copy, state = CopiedHistory(), request.rollout.state
    cause = cause_of(target.profile, state.status, state.error) if state.error else None
    items = _conversation_items(request, leave_out, copy)
    size, budget = text_bytes(items), budget_for(target.profile)
    did_overflow = cause is Cause.OVERFLOW and (state.model == target.model or not target.profile.context)
    room = _history_limit(target, size, did_overflow)
    if room is None and size > 2 * budget:
        copy.warnings.append(f"The history has {size // 1000} kB of text, which may be more than the model takes.")
    budget = size // 4 if did_overflow else max(0, min(budget, 2 * budget - size))
    items = _CompactionOpener(request.rollout, log, budget, copy).open_all(items)

    # It is unknown which key will send the copy. Reasoning is cheap to lose, so it goes. A compaction or a task that
    # could not be opened stays, unless there is a sign that the upstream cannot decrypt it.
    may_open = keeps_provider and cause is not Cause.CIPHERTEXT
    foreign = frozenset(ciphertexts_in([item for item in items if item["type"] == "reasoning" or not may_open]))
    profile = _profile_for_a_rollout(target.profile, room)
    body = without(request.body(target.model), "reasoning", "text")
    if profile.lowers_tools:
        body["tools"] = [{"type": "function", "name": "exec_command", "parameters": {"type": "object"}}]
    else:
        declared = (item.get("tools") or [] for item, _ in request.numbered if item["type"] == "additional_tools")
        body["tools"] = [*body.get("tools", ()), *(tool for tools in declared for tool in tools)]
    # The history is judged as it will be sent, with the user's next message behind it.
    asked = [*items, message("user", "Go on.") | {ORIGIN: {"is_next": True}}]
    repaired = repair({**body, "input": asked}, replace(target, profile=profile, foreign=foreign))

    copy.items = [item for item in repaired.body["input"] if "is_next" not in item.get(ORIGIN, ())]
    for change in repaired.changes:
        if change.position is not None or change.effect != "adapted":
            origin = {} if change.position is None else asked[change.position].get(ORIGIN, {})
            where = f"input[{origin['number']}]" if origin.get("number") is not None else "history"
            copy.changes.append(CopyChange(change.rule.name, where, change.rule.fix))
        if change.loss not in (None, "reasoning"):  # Lost reasoning is normal in a copy, and is listed as a change.
            copy.warnings.append(f"In the copy, {change.loss_phrase}.")
    copy.warnings = list(dict.fromkeys(copy.warnings))
    return copy


def _conversation_items(request: ThreadRequest, leave_out: Iterable[int], copy: CopiedHistory) -> list[Json]:
    chosen = chosen_items(request, leave_out)
    numbers = {stored: number for number, (_, stored) in enumerate(request.numbered)}
    items = []
    for stored in request.stored:
        if item := _copied(stored, request.rollout.base_prompt, numbers.get(stored)):
            if stored in chosen:
                copy.changes.append(CopyChange("without", f"input[{chosen[stored]}]", "A notice takes its place."))
                copy.left_out |= set(filter(None, (text_of(item.get("content")), typed_text(item), item.get("id"))))
                item = _left_out(item)
            items.append(item)
    if context := len(request.stored) - len(items):
        copy.changes.append(CopyChange("context", "history", f"{context} items are left for Codex to add again."))
    return items


def _copied(stored: StoredItem, base_prompt: str, number: int | None = None) -> Json | None:
    if (item := without_context(stored.item, base_prompt)) is None:
        return None
    # A message that a compaction kept is shown where it was first said.
    is_shown = stored.position is not None and (item.get("role") == "assistant" or typed_text(item) is not None)
    origin = {"number": number, "position": stored.position, "is_shown": is_shown}
    return without(_without_found_tools(item), METADATA) | {ORIGIN: origin}


def _left_out(item: Json) -> Json:
    kept = (ORIGIN, "id") if item["type"] == "message" else (ORIGIN,)
    return notice_for(item) | {name: item[name] for name in kept if name in item}


def _without_found_tools(item: Json) -> Json:
    """Turn a tool search into a plain call and text. Its result declares tools, and declaring one twice is refused."""
    if item["type"] == "tool_search_call":
        return function_call(item, "tool_search", item.get("arguments"))
    if item["type"] != "tool_search_output":
        return item
    names = [".".join(filter(None, found.tool[:2])) for found in declarations(item.get("tools"), None)]
    text = f"Found: {', '.join(names)}. Search again if they are not declared." if names else "Found no tools."
    return {"type": "function_call_output", "call_id": item.get("call_id") or "", "output": text}


@dataclass
class _CompactionOpener:
    """Replaces encrypted compactions by the history behind them, within a `budget` of bytes."""

    rollout: Rollout
    log: SessionLog
    budget: int
    copy: CopiedHistory
    opened: int = 0
    restored: int = 0
    trimmed: int = 0

    def open_all(self, items: list[Json]) -> list[Json]:
        items = self._open_from_log(self._open_from_rollout(items))
        if self.opened:
            detail = f"A sealed compaction is replaced by the {self.restored} items behind it."
            self.copy.changes.append(CopyChange("recalled-compaction", "history", detail))
        if self.trimmed:
            self.copy.warnings.append("The oldest items behind a compaction do not fit, and were left out.")
        return list(map(_without_found_tools, items))

    def _open_from_rollout(self, items: list[Json]) -> list[Json]:
        for at, item in enumerate(items):
            if is_encrypted_compaction(item) and item[ORIGIN]["position"] is None:
                # Only the end of a large file can fit, so the rest is read only if that end is too little.
                is_large = self.rollout.compactions[-1].position > 2 * _TAIL_BYTES
                totals = accumulate(map(_cost, self._stored_behind(_TAIL_BYTES)))
                is_enough = is_large and any(total > self.budget for total in totals)
                return self._open(items, at, self._stored_behind(_TAIL_BYTES if is_enough else None))
        return items

    def _open_from_log(self, items: list[Json]) -> list[Json]:
        for _ in range(MAX_NESTED):
            at = next((at for at, item in enumerate(items) if is_encrypted_compaction(item)), None)
            if at is None:
                break
            if any(map(is_from_model, items[:at])):  # It follows the history that it summarises, so just drop it.
                items, self.opened = items[:at] + items[at + 1 :], self.opened + 1
            elif (opened := self._open(items, at, self._logged_behind(items[at]))) is not items:
                items = opened
            else:
                break
        return items

    def _open(self, items: list[Json], at: int, behind: Iterable[Json]) -> list[Json]:
        """Replace the item at `at` by as much of the end of `behind` as fits. Return `items` if there is nothing."""
        restored, trimmed = last_that_fit(map(self._unless_left_out, behind), self.budget, _cost)
        if not (restored or trimmed):
            return items
        self.budget -= sum(map(_cost, restored))
        if trimmed and restored and restored[0].get("role") != "user":
            partial = len(split_rounds(restored)[0])
            restored, trimmed = restored[partial:], trimmed + partial
        self.opened += 1
        self.restored += len(restored)
        self.trimmed += trimmed
        # A compaction may keep a long message only in part, so its text does not always identify it.
        ids = {item.get("id") for item in restored} - {None}
        kept = [item for item in items[:at] if item.get("id") not in ids]
        notice = [message("user", left_out("the oldest part of this thread", "it does not fit"))] if trimmed else []
        return merge(kept, notice + restored, sys.maxsize)[0] + items[at + 1 :]

    def _stored_behind(self, reach: int | None) -> Iterator[Json]:
        behind = self.rollout.behind_last_compaction(reach)
        return filter(None, (_copied(stored, self.rollout.base_prompt) for stored in behind))

    def _logged_behind(self, compaction: Json) -> list[Json]:
        with suppress(StorageError):
            if self.log.config.database.exists():
                return without_old_context(list(filter(is_known, replaced_by(self.log, None, compaction))))
        return []

    def _unless_left_out(self, item: Json) -> Json:
        """Return the item, or a notice if it is the original of a message that the user left out."""
        is_twin = item["type"] == "message" and {text_of(item.get("content")), item.get("id")} & self.copy.left_out
        return _left_out(item) if is_twin else item


def _cost(item: Json) -> int:
    """Return an item's size against the budget. An image counts for far less than its bytes."""
    text = text_bytes([item])
    return text + (len(orjson.dumps(item)) - text) // _IMAGE_BYTES_PER_TEXT_BYTE


def _history_limit(target: Target, size: int, did_overflow: bool) -> int | None:
    """Return how many bytes of history the model takes, if that is known."""
    limits = [target.profile.context * _BYTES_PER_TOKEN] if target.profile.context else []
    if did_overflow:
        limits.append(max(size * 2 // 3, _SMALLEST_ROOM))
    return min(limits, default=None)


def _profile_for_a_rollout(profile: Profile, room: int | None) -> Profile:
    reads_custom_calls = profile.custom_apply_patch or not profile.lowers_tools
    ignored = [*_NOT_FOR_A_ROLLOUT, "custom-tool"] if reads_custom_calls else _NOT_FOR_A_ROLLOUT
    return with_remedy(profile, {"ignore": ignored, "limits": {"history_bytes": room} if room else {}})
