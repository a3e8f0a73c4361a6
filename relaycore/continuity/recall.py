"""Add to a request what only the log knows. Every step leaves a valid request, so a failed one can be skipped."""

from dataclasses import dataclass, field

from relaycore.continuity import compaction
from relaycore.continuity.marks import Anchors, maker_key, refusal_key
from relaycore.repair import Change, Kind, Rule
from relaycore.wire.ciphertext import seal_of, seals_in
from relaycore.wire.envelope import is_envelope
from relaycore.wire.items import COMPACTION_TYPES, OUTPUT_TYPES, Json, input_items, is_from_model, text_of, without
from storage import Header, SessionLog

_NESTED_COMPACTIONS = 8


@dataclass
class Recalled:
    body: Json
    """What goes to repair."""
    whole: Json
    """What goes to the log: the client's request, with the history behind its response id."""
    thread: str
    parent_id: str | None = None
    foreign: frozenset[str] = frozenset()
    own: frozenset[str] = frozenset()
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def rounds_without_reasoning(items: list[Json]) -> list[tuple[int, int]]:
    """For each: where the round starts, and where its first message or call is."""
    found = []
    start, settled = None, False
    for index, item in enumerate(items):
        kind = item.get("type")
        if kind == "reasoning":
            start = index if start is None else start
            settled = settled or bool(item.get("content") and text_of(item["content"]).strip())
        elif kind in OUTPUT_TYPES or not is_from_model(item):
            start, settled = None, False
        elif not settled:
            found.append((index if start is None else start, index))
            settled = True
    return found


def has_sealed_compaction(items: list[Json]) -> bool:
    return any(item.get("type") in COMPACTION_TYPES and not is_envelope(seal_of(item)) for item in items)


def needs_log(body: Json, kind: Kind) -> bool:
    """Most turns need nothing, and should not wait for the disk."""
    items = input_items(body)
    if body.get("previous_response_id"):
        return True
    if kind == "openai":
        return any(seals_in(items))
    return has_sealed_compaction(items) or bool(rounds_without_reasoning(items))


class Recall:
    def __init__(self, log: SessionLog, owner: str, kind: Kind, account: str, result: Recalled) -> None:
        self._log, self._owner, self._kind, self._account = log, owner, kind, account
        self.result = result

    def history(self, keep_thread: bool) -> None:
        result = self.result
        header = self._log.header(self._owner, result.body["previous_response_id"])
        if header is None:
            return
        result.parent_id = header.response_id
        result.thread = result.thread if keep_thread else header.thread
        # A thread that began elsewhere is known only in part, and a part must not pass for the whole.
        if header.details.get("partial") or not (
            turn := self._log.load(self._owner, header.response_id, header.thread)
        ):
            return
        result.whole = {**without(result.body, "previous_response_id"), "input": turn.items + input_items(result.body)}
        if header.details.get("resolvable") and header.details["account"] == self._account:
            return
        if result.whole.get("instructions") is None and turn.settings.get("instructions"):
            result.whole["instructions"] = turn.settings["instructions"]
        result.body = result.whole
        result.changes.append(Change(Rule.RECALLED_HISTORY, None, f"{len(turn.items)} items"))

    def everything_else(self, known_reasoning: dict[bytes, list[Json]]) -> None:
        self._compactions()
        if self._kind == "openai":
            self._seals()
        else:
            self._reasoning(known_reasoning)

    def _seals(self) -> None:
        seals = {maker_key(seal): seal for seal in seals_in(input_items(self.result.body))}
        makers = {seals[key]: account for key, account in self._log.marks(seals).items()}
        refusals = {refusal_key(self._account, seal): seal for seal in seals.values()}
        refused = {refusals[key] for key in self._log.marks(refusals)}
        self.result.foreign |= refused | {seal for seal, account in makers.items() if account != self._account}
        self.result.own = frozenset(makers) - self.result.foreign

    def _compactions(self) -> None:
        items = input_items(self.result.body)
        if (opened := self._opened(items, _NESTED_COMPACTIONS)) is not items:
            self.result.body = {**self.result.body, "input": opened}
            self.result.changes.append(Change(Rule.RECALLED_COMPACTION, None))

    def _opened(self, items: list[Json], depth: int) -> list[Json]:
        for index in reversed([at for at, item in enumerate(items) if item.get("type") in COMPACTION_TYPES]):
            if depth and not self._can_read(items[index]) and (replaced := self._replaced_by(items[index])):
                budget = compaction.BUDGET_BYTES[self._kind]
                merged, trimmed = compaction.merge(items[:index], self._opened(replaced, depth - 1), budget)
                if trimmed and depth == _NESTED_COMPACTIONS:
                    self.result.warnings.append(f"the oldest {trimmed} items behind a compaction do not fit")
                return merged + items[index + 1 :]
        return items

    def _can_read(self, item: Json) -> bool:
        seal = seal_of(item)
        if is_envelope(seal):
            return True
        if self._kind != "openai" or seal in self.result.foreign:
            return False
        facts = self._log.marks([maker_key(seal), refusal_key(self._account, seal)])
        return all(value == self._account for value in facts.values())

    def _replaced_by(self, item: Json) -> list[Json]:
        made_by = self._log.marks(Anchors([item]).latest_first(1), self._owner)
        turn = next((self._log.load(self._owner, response_id) for response_id in made_by.values()), None)
        if turn is None or turn.header.details.get("partial"):
            return []
        return turn.items[: len(turn.items) - turn.header.details["outputs"]]

    def _reasoning(self, known: dict[bytes, list[Json]]) -> None:
        """`known` holds the answers so far for this thread, and gains the new ones."""
        items = input_items(self.result.body)
        anchors = Anchors(items)
        gaps = [(start, first, key) for start, first in rounds_without_reasoning(items) if (key := anchors.key(first))]
        unknown = [key for _, _, key in gaps if key not in known]
        made_by = self._log.marks(unknown, self._owner, self.result.thread)
        for key in unknown:
            header = self._log.header(self._owner, made_by[key], self.result.thread) if key in made_by else None
            known[key] = self._reasoning_of(header) if header else []
        restored = list(items)
        for start, first, key in reversed(gaps):
            if known[key]:
                restored[start:first] = known[key]
                self.result.changes.append(Change(Rule.RECALLED_REASONING, None, f"before item {first}"))
                self.result.body = {**self.result.body, "input": restored}

    def _reasoning_of(self, header: Header) -> list[Json]:
        if header.details["kind"] != "deepseek":
            return []
        return [item for item in self._log.last_items(header, header.details["outputs"]) if item["type"] == "reasoning"]
