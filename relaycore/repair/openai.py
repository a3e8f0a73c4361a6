"""The OpenAI profile: undo what other upstreams, and interrupted turns, left in a history."""

from collections.abc import Iterator
from dataclasses import dataclass

from relaycore.repair.names import DEFAULT_NAMESPACE
from relaycore.repair.notices import compaction_as_message, opened_part
from relaycore.repair.openai_pairing import Placed, mend_pairing
from relaycore.repair.rules import Change, Rule
from relaycore.repair.stretches import Settled, Stretch, mend_in_stretches
from relaycore.repair.target import Repaired, Target
from relaycore.repair.tools import declarations, tool_lists
from relaycore.wire.ciphertext import is_deepseek_ciphertext, seal_of
from relaycore.wire.envelope import is_envelope
from relaycore.wire.items import (
    COMPACTION_TYPES,
    OPENAI_CIPHERTEXT_PREFIX,
    Json,
    digest,
    input_items,
    is_from_model,
    parts_of,
    type_of,
    without,
)

_TRIGGER = "compaction_trigger"
_MAX_ID_LENGTH = 64
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fc",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "web_search_call": "ws",
    "tool_search_call": "tsc",
}


def repair_for_openai(body: Json, target: Target, settled: Settled | None) -> Repaired:
    changes: list[Change] = []
    items = input_items(body)
    if target.chatgpt:
        body = _for_chatgpt(body, items, changes)
    namespace_of, is_stored = _namespaces(body, items), body.get("store") is not False
    continues_stored_history = bool(body.get("previous_response_id") or body.get("conversation"))

    def mend(positions: range, before: Stretch) -> Stretch:
        found: list[Change] = []
        placed = _Mender(items, target, namespace_of, is_stored, found).mend(positions)
        return mend_pairing(placed, before, continues_stored_history, found)

    context = (target, namespace_of, is_stored, continues_stored_history)
    history, settled = mend_in_stretches(items, context, mend, settled)
    changes += history.changes
    if not changes:
        return Repaired(body, changes, settled=settled)
    triggers = [item for item in items if item.get("type") == _TRIGGER]
    return Repaired({**body, "input": history.items + triggers[-1:]}, changes, settled=settled)


def _namespaces(body: Json, items: list[Json]) -> dict[str, str]:
    """For each tool that is declared in one namespace alone, that namespace."""
    homes: dict[str, set[str]] = {}
    for tools, position in tool_lists(body, items):
        for declared in declarations(tools, position):
            homes.setdefault(declared.tool.name, set()).add(declared.tool.namespace or DEFAULT_NAMESPACE)
    return {name: found.pop() for name, found in homes.items() if len(found) == 1 and DEFAULT_NAMESPACE not in found}


def _for_chatgpt(body: Json, items: list[Json], changes: list[Change]) -> Json:
    for symptom, (name, value) in enumerate((("store", False), ("stream", True), ("input", items))):
        if body.get(name) is not value:
            changes.append(Change(Rule.CHATGPT_BACKEND, None, name, symptom))
            body = {**body, name: value}
    return body


@dataclass
class _Mender:
    _items: list[Json]
    _target: Target
    _namespace_of: dict[str, str]
    _stored: bool
    _changes: list[Change]

    def mend(self, positions: range) -> Iterator[Placed]:
        lost_its_reasoning = False
        for position in positions:
            item = self._items[position]
            kind = type_of(item)
            if kind == _TRIGGER:
                # It is put back after all else, the results that pairing may add too.
                if position != len(self._items) - 1:
                    self._note(Rule.TRIGGER_LAST, position)
                continue
            if kind == "reasoning":
                kept = self._reasoning(position, item)
                lost_its_reasoning = kept is None or (lost_its_reasoning and "id" not in kept)
                if kept:
                    yield position, kept
                continue
            if lost_its_reasoning:
                lost_its_reasoning = is_from_model(item)
                if lost_its_reasoning and item.get("id"):
                    self._note(Rule.BROKEN_PAIR, position, item["id"])
                    item = without(item, "id")
            yield position, self._with_valid_ids(position, kind, self._readable(position, kind, item))

    def _note(self, rule: Rule, position: int, detail: str = "", symptom: int = 0) -> None:
        self._changes.append(Change(rule, position, detail, symptom))

    def _reasoning(self, position: int, item: Json) -> Json | None:
        ciphertext = item.get("encrypted_content") or ""
        if ciphertext.startswith(OPENAI_CIPHERTEXT_PREFIX):
            foreign = False
        elif ciphertext:
            foreign = bool(item.get("content")) or is_deepseek_ciphertext(ciphertext)
        else:
            foreign = bool(item.get("content")) or not self._stored or not (item.get("id") or "").startswith("rs")
        if foreign or seal_of(item) in self._target.foreign:
            symptom = 0 if item.get("content") else 1 if ciphertext else 2
            self._note(Rule.FOREIGN_REASONING, position, item.get("id") or "", symptom)
            return None
        if item.get("content"):
            self._note(Rule.FOREIGN_REASONING, position, "its text")
            item = without(item, "content")
        if item.get("id") and not self._leads_on(position):
            self._note(Rule.BROKEN_PAIR, position, item["id"])
            return without(item, "id") if ciphertext else None
        return self._with_valid_ids(position, "reasoning", item)

    def _leads_on(self, position: int) -> bool:
        """Whether the model said or did anything after the reasoning at this position."""
        while position < len(self._items) and self._items[position].get("type") == "reasoning":
            position += 1
        return position < len(self._items) and is_from_model(self._items[position])

    def _readable(self, position: int, kind: str, item: Json) -> Json:
        if kind == "message":
            if self._target.chatgpt and item["role"] == "system":
                self._note(Rule.CHATGPT_BACKEND, position, "a system message", symptom=3)
                return {**item, "role": "developer"}
        elif kind in ("function_call", "custom_tool_call"):
            if not item.get("namespace") and item["name"] in self._namespace_of:
                self._note(Rule.MISSING_NAMESPACE, position, item["name"])
                return {**item, "namespace": self._namespace_of[item["name"]]}
        elif kind in COMPACTION_TYPES:
            if is_envelope(seal_of(item)) or seal_of(item) in self._target.foreign:
                return compaction_as_message(item, position, self._changes)
        elif kind == "agent_message" and isinstance(item.get("content"), list):
            return {**item, "content": [self._agent_part(position, part) for part in parts_of(item["content"])]}
        return item

    def _agent_part(self, position: int, part: Json) -> Json:
        if part.get("type") != "encrypted_content":
            return part
        text = part.get("encrypted_content") or ""
        if not text.startswith(OPENAI_CIPHERTEXT_PREFIX):
            self._note(Rule.PLAIN_TASK, position)
        elif text not in self._target.foreign:
            return part
        return opened_part(part, position, self._changes)

    def _with_valid_ids(self, position: int, kind: str, item: Json) -> Json:
        item_id = item.get("id")
        if item_id is not None and (
            len(item_id) > _MAX_ID_LENGTH or not item_id.startswith(_ID_PREFIXES.get(kind, ""))
        ):
            self._note(Rule.ITEM_ID, position, item_id)
            item = without(item, "id")
        if len(call_id := item.get("call_id") or "") > _MAX_ID_LENGTH:
            self._note(Rule.ITEM_ID, position, call_id)
            item = {**item, "call_id": f"call_{digest(call_id, 32)}"}
        return item
