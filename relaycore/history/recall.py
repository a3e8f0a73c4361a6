"""Add to a request what only the log knows. Every step leaves a valid request, so a failed one can be skipped."""

from dataclasses import dataclass, field

from relaycore.history import compaction
from relaycore.history.marks import Anchors, maker_key, refusal_key
from relaycore.profiles import Profile
from relaycore.repair import Change
from relaycore.repair.rules.recalled import RecalledCompaction, RecalledHistory, RecalledReasoning
from relaycore.wire.ciphertext import ciphertext_of, ciphertexts_in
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


@dataclass
class RecallCache:
    """What the log has said about one thread, so that it is asked only about what is new."""

    reasoning: dict[bytes, list[Json]] = field(default_factory=dict)
    is_own: dict[str, bool | None] = field(default_factory=dict)


def rounds_without_reasoning(items: list[Json]) -> list[tuple[int, int]]:
    """For each: where the round starts, and where its first message or call is."""
    found = []
    start, settled = None, False
    for index, item in enumerate(items):
        kind = item.get("type")
        if kind == "reasoning":
            start = index if start is None else start
            first = (item.get("content") or (None,))[0]
            settled = settled or bool(first and first.get("text") not in (None, "", " "))
        elif kind in OUTPUT_TYPES or not is_from_model(item):
            start, settled = None, False
        elif not settled:
            found.append((index if start is None else start, index))
            settled = True
    return found


def has_sealed_compaction(items: list[Json]) -> bool:
    return any(item.get("type") in COMPACTION_TYPES and not is_envelope(ciphertext_of(item)) for item in items)


def needs_log(body: Json, profile: Profile) -> bool:
    """Most turns need nothing, and should not wait for the disk."""
    items = input_items(body)
    if body.get("previous_response_id"):
        return True
    if profile.reads_ciphertext:
        return any(ciphertexts_in(items))
    return has_sealed_compaction(items) or bool(rounds_without_reasoning(items))


class Recall:
    def __init__(self, log: SessionLog, owner: str, profile: Profile, account: str, result: Recalled) -> None:
        self._log, self._owner, self._profile, self._account = log, owner, profile, account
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
        result.changes.append(Change(RecalledHistory, None, f"{len(turn.items)} items"))

    def everything_else(self, known: RecallCache) -> None:
        self._compactions()
        if self._profile.reads_ciphertext:
            self._seals(known.is_own)
        else:
            self._reasoning(known.reasoning)

    def _seals(self, is_own: dict[str, bool | None]) -> None:
        ciphertexts = set(ciphertexts_in(input_items(self.result.body)))
        is_own.update(self._origins(ciphertexts - is_own.keys()))
        self.result.foreign |= {ciphertext for ciphertext in ciphertexts if is_own[ciphertext] is False}
        self.result.own = frozenset(filter(is_own.get, ciphertexts))

    def _origins(self, ciphertexts: set[str]) -> dict[str, bool | None]:
        """Whether this account can open each; None where the log does not know."""
        keys = {
            ciphertext: (refusal_key(self._account, ciphertext), maker_key(ciphertext)) for ciphertext in ciphertexts
        }
        facts = self._log.marks(key for pair in keys.values() for key in pair)
        is_own: dict[str, bool | None] = dict.fromkeys(ciphertexts)
        for ciphertext, (refusal, maker) in keys.items():
            if refusal in facts:
                is_own[ciphertext] = False
            elif maker in facts:
                is_own[ciphertext] = facts[maker] == self._account
        return is_own

    def _compactions(self) -> None:
        items = input_items(self.result.body)
        if (opened := self._opened(items, _NESTED_COMPACTIONS)) is not items:
            self.result.body = {**self.result.body, "input": opened}
            self.result.changes.append(Change(RecalledCompaction, None))

    def _opened(self, items: list[Json], depth: int) -> list[Json]:
        for index in reversed([at for at, item in enumerate(items) if item.get("type") in COMPACTION_TYPES]):
            if depth and not self._can_read(items[index]) and (replaced := self._replaced_by(items[index])):
                budget = compaction.budget_for(self._profile)
                merged, trimmed = compaction.merge(items[:index], self._opened(replaced, depth - 1), budget)
                if trimmed and depth == _NESTED_COMPACTIONS:
                    self.result.warnings.append(f"the oldest {trimmed} items behind a compaction do not fit")
                return merged + items[index + 1 :]
        return items

    def _can_read(self, item: Json) -> bool:
        ciphertext = ciphertext_of(item)
        if is_envelope(ciphertext):
            return True
        return (
            self._profile.reads_ciphertext
            and ciphertext not in self.result.foreign
            and self._origins({ciphertext})[ciphertext] is not False
        )

    def _replaced_by(self, item: Json) -> list[Json]:
        made_by = self._log.marks(Anchors([item]).latest_first(1), self._owner)
        turn = next((self._log.load(self._owner, response_id) for response_id in made_by.values()), None)
        if turn is None or turn.header.details.get("partial"):
            return []
        return turn.items[: len(turn.items) - turn.header.details["outputs"]]

    def _reasoning(self, known: dict[bytes, list[Json]]) -> None:
        items = input_items(self.result.body)
        anchors = Anchors(items)
        gaps = [(start, first, key) for start, first in rounds_without_reasoning(items) if (key := anchors.key(first))]
        unknown = {key: items[first] for _, first, key in gaps if key not in known}
        made_by = self._log.marks(unknown, self._owner, self.result.thread)
        for key, item in unknown.items():
            header = self._log.header(self._owner, made_by[key], self.result.thread) if key in made_by else None
            known[key] = self._reasoning_before(item, header) if header else []
        restored = list(items)
        for start, first, key in reversed(gaps):
            if known[key]:
                restored[start:first] = known[key]
                self.result.changes.append(Change(RecalledReasoning, None, f"before item {first}"))
                self.result.body = {**self.result.body, "input": restored}

    def _reasoning_before(self, item: Json, header: Header) -> list[Json]:
        output = self._log.last_items(header, header.details["outputs"])
        # A client may part one answer into several rounds. Only the first gets the reasoning, or it would repeat.
        opener = next((one for one in output if one.get("type") != "reasoning"), {})
        is_same_call = opener.get("call_id") == item.get("call_id")
        if not is_same_call or text_of(opener.get("content")) != text_of(item.get("content")):
            return []
        return [one for one in output if one.get("type") == "reasoning" and text_of(one.get("content"))]
