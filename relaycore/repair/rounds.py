"""Lay a history out as the rounds that DeepSeek accepts: reasoning, preamble, calls, results.

One pass that never looks ahead, so a longer thread leaves the earlier prompt, and its cache, as it was.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from relaycore.repair.notices import output_as_message, unknown_result
from relaycore.repair.readable import Entry, Role
from relaycore.repair.rules import Change, Rule
from relaycore.repair.stretches import Stretch
from relaycore.wire.items import OUTPUT_TYPE_OF_CALL, Json, parts_of

PLACEHOLDER: Json = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": " "}]}
_MADE_WITHOUT_THINKING = "_ET_"


@dataclass(slots=True)
class _Round:
    position: int
    reasoning: list[Json] = field(default_factory=list)
    preamble: list[Json] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)
    after: list[Json] = field(default_factory=list)
    has_message: bool = False
    user_replied: bool = False
    was_interrupted: bool = False
    """By a message of the client's. Unrepaired, DeepSeek skips the items that became asides."""
    split_at: int | None = None
    """Where it goes on after a notice that stood behind its reasoning."""


@dataclass(slots=True)
class _Call:
    round: _Round
    position: int
    item: Json
    result_at: int = -1


def arrange(
    entries: Iterable[Entry], before: Stretch, thinking: bool, has_tools: bool, changes: list[Change]
) -> Stretch:
    history = _History(set(before.calls), changes)
    history.read(entries)
    items: list[Json] = []
    follows_result, had_reasoning = before.follows_result, False
    for round_ in history.rounds:
        is_needed = thinking and _needs_reasoning(round_, follows_result, has_tools)
        is_required = is_needed and bool(round_.calls or follows_result)
        if round_.split_at is not None:
            call_id = round_.calls[0]["call_id"] if round_.calls else ""
            changes.append(Change(Rule.SPLIT_TURN, round_.split_at, call_id, is_precaution=not is_required))
        if round_.reasoning:
            items += round_.reasoning
        elif is_needed:
            rule = Rule.MISSING_REASONING if is_required else Rule.KEPT_PLACEHOLDER
            changes.append(Change(rule, round_.position, is_precaution=had_reasoning))
            items.append(PLACEHOLDER)
        items += round_.preamble
        items += round_.calls
        items += round_.results
        items += round_.after
        follows_result = (follows_result or bool(round_.calls)) and not round_.user_replied
        had_reasoning = bool(had_reasoning or round_.reasoning) and not (round_.calls or round_.was_interrupted)
    return Stretch(items, changes, frozenset(history.used_ids), follows_result)


def _needs_reasoning(round_: _Round, follows_result: bool, has_tools: bool) -> bool:
    if round_.calls:
        return not any(_MADE_WITHOUT_THINKING in call["call_id"] for call in round_.calls)
    return round_.has_message and (follows_result or (has_tools and not round_.user_replied))


class _History:
    def __init__(self, used_ids: set[object], changes: list[Change]) -> None:
        self._changes = changes
        self._round = _Round(0)
        self.rounds = [self._round]
        self._round_is_over = True
        self._waiting: dict[str, list[_Call]] = {}
        self._just_answered: dict[str, _Call] = {}
        self.used_ids = used_ids

    def read(self, entries: Iterable[Entry]) -> None:
        handlers = {
            Role.USER: self._user,
            Role.NOTICE: self._notice,
            Role.ASIDE: self._aside,
            Role.REASONING: self._reasoning,
            Role.BLANK: self._blank,
            Role.ASSISTANT: self._preamble,
            Role.SEARCH: self._preamble,
            Role.CALL: self._call,
            Role.OUTPUT: self._output,
        }
        for role, position, item in entries:
            handlers[role](position, item)
        self._give_up_waiting()

    def _note(self, rule: Rule, position: int, detail: str = "", symptom: int = 0) -> None:
        self._changes.append(Change(rule, position, detail, symptom))

    def _note_if_waiting(self, rule: Rule, position: int) -> None:
        """The item at `position` stands between a call and its result."""
        if self._waiting:
            self._note(rule, position, next(iter(self._waiting)))

    def _user(self, position: int, item: Json) -> None:
        self._give_up_waiting()
        self._just_answered.clear()
        self._round.was_interrupted = True
        self._aside(position, item)

    def _aside(self, position: int, item: Json) -> None:
        self._round.after.append(item)
        self._round.user_replied = self._round_is_over = True

    def _notice(self, position: int, item: Json) -> None:
        self._round.after.append(item)
        self._round.was_interrupted = True
        self._note_if_waiting(Rule.SPLIT_BATCH, position)
        if self._round.preamble and not self._waiting:
            self._round_is_over = True

    def _reasoning(self, position: int, item: Json) -> None:
        current = self._round
        # A request may have ended here, and its prompt has said that these results are unknown.
        if self._just_answered or current.after:
            self._give_up_waiting()
        self._note_if_waiting(Rule.SPLIT_BATCH, position)
        if current.preamble or current.calls or current.after:
            self._round_is_over = True
        reasoning = self._open_round(position).reasoning
        if reasoning and reasoning[-1]["content"] == item["content"]:
            self._note(Rule.EMPTY_REASONING, position, "a repeat")
        else:
            reasoning.append(item)

    def _blank(self, position: int, _: Json) -> None:
        self._note_if_waiting(Rule.SPLIT_BATCH, position)

    def _preamble(self, position: int, item: Json) -> None:
        current = self._open_round(position)
        self._note_if_waiting(Rule.LATE_PREAMBLE if current.calls else Rule.SPLIT_BATCH, position)
        current.preamble.append(item)
        current.has_message = current.has_message or "role" in item

    def _call(self, position: int, item: Json) -> None:
        current = self._open_round(position)
        given = call_id = item.get("call_id") or ""
        if not given or given in self.used_ids:
            self._note(Rule.REUSED_CALL_ID, position, given, symptom=0 if given else 1)
            suffix = len(self.used_ids)
            while (call_id := f"{given or 'call'}_{suffix}") in self.used_ids:
                suffix += 1
            item = {**item, "call_id": call_id}
        self.used_ids.add(call_id)
        current.calls.append(item)
        self._waiting.setdefault(given, []).append(_Call(current, position, item))

    def _output(self, position: int, item: Json) -> None:
        given = item.get("call_id")
        if given in self._waiting:
            call = self._just_answered[given] = self._waiting[given].pop(0)
            if not self._waiting[given]:
                del self._waiting[given]
            kind, call_id = OUTPUT_TYPE_OF_CALL[call.item["type"]], call.item["call_id"]
            call.result_at = len(call.round.results)
            same = item["type"] == kind and given == call_id
            call.round.results.append(item if same else {**item, "type": kind, "call_id": call_id})
            self._round_is_over = True
        elif given in self._just_answered:
            self._note(Rule.REPEATED_OUTPUT, position, given)
            call = self._just_answered[given]
            first = call.round.results[call.result_at]
            call.round.results[call.result_at] = {
                **first,
                "output": parts_of(first["output"]) + parts_of(item["output"]),
            }
        else:
            # Merging it into a round that the model has moved past would rewrite the cached prompt.
            symptom = 1 if given is None else 2 if given in self.used_ids else 0 if given else 3
            self._note(Rule.ORPHAN_OUTPUT, position, given or "", symptom)
            self._aside(position, output_as_message(item))

    def _open_round(self, position: int) -> _Round:
        if self._round_is_over:
            self._round = _Round(position)
            self.rounds.append(self._round)
            self._round_is_over = False
            self._just_answered.clear()
        elif self._round.after and not (self._round.preamble or self._round.calls):
            self._round.split_at = position
        return self._round

    def _give_up_waiting(self) -> None:
        for calls in self._waiting.values():
            for call in calls:
                self._note(Rule.MISSING_OUTPUT, call.position, call.item["call_id"])
                call.round.results.append(unknown_result(call.item))
        self._waiting.clear()
