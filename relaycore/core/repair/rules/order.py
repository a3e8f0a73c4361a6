"""Give each call a result and each result a call, and put them in the order that the upstream needs.

If the upstream accepts any order, they are only paired by `call_id`. Otherwise they are arranged in rounds: reasoning,
preamble, calls, results. That takes one pass and never looks ahead, so the start of the prompt stays the same, and
cached, as a thread grows.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field

from relaycore.core.repair.examples import example
from relaycore.core.repair.placeholders import PLACEHOLDER, output_as_message, unknown_result
from relaycore.core.repair.rule import NO_REASONING, Change, RepairContext, RepairedItem, Rule, always
from relaycore.core.repair.rules.reasoning import EmptyReasoning, is_sent_unchanged
from relaycore.core.repair.segments import RepairedSegment, ToolLoopState
from relaycore.core.wire.item_types import (
    CALL_TYPES,
    INSTRUCTING_ROLES,
    OUTPUT_TYPE_OF_CALL,
    OUTPUT_TYPES,
    is_from_model,
    may_be_from_model,
    type_of,
)
from relaycore.core.wire.items import Json, digest, has_stored_history, parts_of

MADE_WITHOUT_THINKING = "_ET_"
_FOUND_TOOLS = "tool_search_output"
_IN_ROUNDS: Json = {"order": "rounds"}
_UNANSWERED = "No tool output found for tool call <id>."
_EMPTY_ID = "Invalid '<path>call_id': empty string"
_NO_ID_FIELD = "<shape>missing field `call_id`"
_NO_ID_PARAMETER = "Missing required parameter: '<path>call_id'"
_PARTED = {
    "unanswered": _UNANSWERED,
    "not followed": "<start>'tool_calls' must be followed by tool messages<rest>",
    "not preceded": "<start>role 'tool' must be a response to a<rest>",
    "not right after": "<start>tool_result<a>immediately after<rest>",
    "not following": "<start>tool call result does not follow tool call<rest>",
    "no call": "No tool call found for tool output with call_id <id>.",
}


class LatePreamble(Rule, when=lambda profile: profile.order == "rounds"):
    fix = "An assistant message between a call and its result moves before the call."
    effect, evidence = "rejected", "converter, live"
    symptoms = _PARTED
    implies = _IN_ROUNDS
    example = example("U R C1 A O1")


class SplitBatch(Rule, when=lambda profile: profile.order == "rounds"):
    fix = "Whatever else stands between calls and their results moves behind them, or goes if it is empty."
    effect, evidence = "rejected", "converter, live"
    symptoms = _PARTED
    implies = _IN_ROUNDS
    example = example("U R C1 D C2 O2 O1")


class RepeatedOutput(Rule, when=lambda profile: profile.order == "rounds"):
    fix = "Several outputs for one call merge."
    effect, evidence = "rejected", "converter, live"
    symptoms = {
        "repeated": "Duplicate tool output for call_id: <id>.",
        "several": "<start>must have a single result<rest>",
    }
    implies = _IN_ROUNDS
    example = example("U R C1 O1 O1")


class MissingReasoning(Rule, when=lambda profile: profile.needs_reasoning):
    fix = "A turn that needs reasoning and has none opens with a single space."
    effect, evidence = "rejected", "docs, converter, live"
    symptoms = {
        "no reasoning": NO_REASONING,
        "not passed back": "<start>reasoning_content<a>must be passed back<rest>",
        "missing": "<start>reasoning_content is missing<rest>",
        "no thinking": "<start>content[].thinking<a>must be passed back<rest>",
    }
    implies = _IN_ROUNDS | {"needs_reasoning": True, "reasoning": "content"}
    example = example("U R C1 O1 C2 O2")


class KeptPlaceholder(Rule, when=MissingReasoning.is_on):
    fix = "A message that needed a placeholder while it ended the history keeps it, and so keeps the cache."
    effect, evidence = "adapted", "converter"
    example = example("U A R C1 O1 U")


class SplitTurn(Rule, when=lambda profile: profile.order == "rounds"):
    fix = "A developer notice between reasoning and what it led to moves behind the round."
    effect, evidence = "rejected", "converter, live"
    symptoms = {"no reasoning": NO_REASONING}
    implies = _IN_ROUNDS
    example = example("U R D C1 O1")


class MissingOutput(Rule, when=always):
    fix = "A call with no output gets one that says the result is unknown."
    effect, evidence = "rejected", "converter, live"
    symptoms = {"in a round": _UNANSWERED, "anywhere": "No tool output found for <kind> call <id>."}
    example = example("U R C1 C2 O1")


class OrphanOutput(Rule, when=always):
    fix = "An output with no call waiting for it becomes a user message."
    effect, evidence = "rejected", "converter, live"
    symptoms = {
        "no call": "No tool call found for tool output with call_id <id>.",
        "no id field": _NO_ID_FIELD,
        "answered": "Duplicate tool output for call_id: <id>.",
        "empty id": _EMPTY_ID,
        "no call anywhere": "No tool call found for <kind> call output with call_id <id>.",
        "no id parameter": _NO_ID_PARAMETER,
        "needs id": "<start>output requires call_id",
    }
    implies = {"outputs_without_call": False}
    example = example("U O1")


class ReusedCallId(Rule, when=always):
    fix = "An empty `call_id` is replaced by one of its own. So is a reused one, in rounds or if selected."
    effect, evidence = "rejected", "converter, live"
    symptoms = {
        "reused": "Duplicate 'call_id': <id>.",
        "answered twice": "Duplicate <a>output for call_id<rest>",
        "duplicate": "Duplicate <a>call<b>id<rest>",
        "duplicated": "<start>call<a>id<b>duplicate<rest>",
        "not unique": "<start>ids must be unique<rest>",
        "empty id": _EMPTY_ID,
        "no id field": _NO_ID_FIELD,
        "no id parameter": _NO_ID_PARAMETER,
    }
    example = example("U R C1 O1 R C1 O1")


def _may_answer_stored_call(position: int, run: RepairContext) -> bool:
    """Whether an output at this position may answer a call that only the upstream has stored."""
    if has_stored_history(run.given):
        return True
    return any(at < position for at in run.history_index.references())


def pair_calls(entries: Iterable[RepairedItem], before: RepairedSegment, run: RepairContext) -> RepairedSegment:
    """Give every call an output and every output a call, without reordering."""
    renames = ReusedCallId.name in run.profile.select and run.is_on(ReusedCallId)
    expected: set[object] = set()
    unanswered: dict[tuple[str, str | None], tuple[int, int]] = {}
    paired: list[Json] = []
    for position, _, item in entries:
        if item is None:
            continue
        kind, call_id = item.get("type"), item.get("call_id")
        if renames and call_id and (own := _unique_id(item, (expected, before.calls), unanswered)) != call_id:
            run.try_rule(ReusedCallId, position, call_id)
            item = {**item, "call_id": (call_id := own)}
        # Codex's automations deliver their task as the named output of no call.
        is_named_output = kind == "function_call_output" and call_id is None and item.get("name")
        if item.get("execution") == "server" or (is_named_output and run.profile.outputs_without_call):
            pass
        elif kind in CALL_TYPES:
            if not call_id and run.try_rule(ReusedCallId, position, symptom="no id parameter"):
                item = {**item, "call_id": (call_id := f"call_{position}")}
            expected.add((OUTPUT_TYPE_OF_CALL[kind], call_id))
            if call_id and not item.get("async"):
                unanswered[OUTPUT_TYPE_OF_CALL[kind], call_id] = len(paired), position
        elif kind in OUTPUT_TYPES:
            if (kind, call_id) in expected or (kind, call_id) in before.calls:
                unanswered.pop((kind, call_id), None)
            elif not (call_id and _may_answer_stored_call(position, run)):
                symptom = "no call anywhere" if call_id else "no id parameter"
                if run.try_rule(OrphanOutput, position, call_id or "", symptom):
                    item = run.repair_inserted(output_as_message(item))
        elif call_id:  # A kind of call that the relay does not know may be answered by a function's output.
            expected.add(("function_call_output", call_id))
        paired.append(item)

    lacking = {
        index
        for index, position in sorted(unanswered.values())
        if run.try_rule(MissingOutput, position, paired[index]["call_id"], "anywhere")
    }
    items = list(_with_missing_results(paired, lacking, run)) if lacking else paired
    # With an unanswered call the segment is not final: the output may still come, however much later.
    return RepairedSegment(items, run.changes, before.calls | expected, is_final=not unanswered)


def _unique_id(item: Json, calls: tuple[Container[object], ...], unanswered: Container[object]) -> str:
    """Return a unique `call_id`: for a call the first free variant, and for an output its waiting or last call's."""
    given: str = item["call_id"]
    used: list[str] = []
    form = given
    while any((kind, form) in known for kind in OUTPUT_TYPES for known in calls):
        used.append(form)
        form = f"call_{digest(given, 16)}_{len(used)}"
    if item.get("type") in OUTPUT_TYPES and used:
        return next((one for one in used if (item["type"], one) in unanswered), used[-1])
    return form if item.get("type") in CALL_TYPES else given


def _with_missing_results(items: list[Json], lacking: set[int], run: RepairContext) -> Iterator[Json]:
    """Insert a result for each call whose index is in `lacking`, after the rest of what the model wrote with it."""
    results: list[Json] = []
    for index, item in enumerate(items):
        belongs_to_reasoning = index and items[index - 1].get("type") == "reasoning" and may_be_from_model(item)
        if not (is_from_model(item) or belongs_to_reasoning):
            yield from results
            results = []
        yield item
        if index in lacking:
            results.append(run.repair_inserted(unknown_result(item)))
    yield from results


@dataclass(slots=True)
class _Round:
    position: int
    reasoning: list[Json] = field(default_factory=list)
    preamble: list[Json] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)
    """The results, and any item that stays among them because its rule is ignored."""
    after: list[Json] = field(default_factory=list)
    made_calls: int = 0
    has_message: bool = False
    user_replied: bool = False
    was_interrupted: bool = False
    """Whether a message from the client came in between. Items that repair turned into messages do not count."""
    split_at: int | None = None
    """The position where the round resumes, if a developer message followed its reasoning."""


@dataclass(slots=True)
class _Call:
    round: _Round
    position: int
    item: Json
    result_at: int = -1


def arrange_in_rounds(entries: Iterable[RepairedItem], before: RepairedSegment, run: RepairContext) -> RepairedSegment:
    builder = _RoundBuilder(before.calls, run)
    builder.read(entries)
    items: list[Json] = []
    follows_result, follows_given_result, had_reasoning = before.loop
    is_checked = run.thinking and run.profile.needs_reasoning and run.profile.accepts("items", "reasoning")
    has_tools = bool(run.tools) or any(late.added for late in run.late_tools.values())
    for round_ in builder.rounds:
        is_needed = (
            is_checked
            and (not round_.reasoning or round_.split_at is not None)
            and _needs_reasoning(round_, follows_result, has_tools)
        )
        # A tool search that repair inserted cannot be why the original request would be refused.
        has_given_calls = len(round_.calls) > round_.made_calls
        is_required = is_needed and (has_given_calls or follows_given_result)
        if round_.split_at is not None:
            call_id = round_.calls[0]["call_id"] if round_.calls else ""
            is_made = round_.split_at in run.late_tools
            run.try_rule(SplitTurn, round_.split_at, call_id, is_precaution=is_made or not is_required)
        if round_.reasoning:
            items += round_.reasoning
        elif is_needed:
            is_made = round_.position in run.late_tools
            rule = MissingReasoning if is_required else KeptPlaceholder
            if run.try_rule(rule, round_.position, is_precaution=had_reasoning or is_made):
                items.append(PLACEHOLDER)
        items += round_.preamble
        items += round_.calls
        items += round_.results
        items += round_.after
        follows_result = (follows_result or bool(round_.calls)) and not round_.user_replied
        follows_given_result = (follows_given_result or has_given_calls) and not round_.user_replied
        had_reasoning = bool(had_reasoning or round_.reasoning) and not (round_.calls or round_.was_interrupted)
    loop = ToolLoopState(follows_result, follows_given_result, had_reasoning)
    return RepairedSegment(items, run.changes, frozenset(builder.used_ids), loop, builder.is_answered)


def mark_required_reasoning(changes: list[Change], run: RepairContext) -> list[Change]:
    """Mark the reasoning repairs after the last user message as required, and not as precautions.

    Only there does a plain message need reasoning, and a cached segment cannot know where that part begins.
    """
    if not (run.profile.needs_reasoning and run.thinking and run.given.get("tools")):
        return changes
    items, users = run.items, ("user", "developer") if run.profile.developer_is_user else ("user",)
    latest_first = reversed(range(len(items)))
    last_user = next((at for at in latest_first if items[at].get("role") in users and "tools" not in items[at]), -1)

    def regraded(change: Change) -> Change:
        if change.position is None or change.position <= last_user:
            return change
        if change.rule is KeptPlaceholder:
            return change._replace(rule=MissingReasoning)
        if change.rule is SplitTurn and not change.detail and items[change.position].get("role"):
            return change._replace(is_precaution=False)
        return change

    return list(map(regraded, changes))


def _needs_reasoning(round_: _Round, follows_result: bool, has_tools: bool) -> bool:
    if round_.calls:
        return not any(MADE_WITHOUT_THINKING in call["call_id"] for call in round_.calls)
    return round_.has_message and (follows_result or (has_tools and not round_.user_replied))


class _RoundBuilder:
    """Sorts items into rounds, and matches outputs with their calls."""

    def __init__(self, used_ids: frozenset[object], run: RepairContext) -> None:
        self._run = run
        self._round = _Round(0)
        self.rounds = [self._round]
        self._round_is_over = True
        self._waiting: dict[str, list[_Call]] = {}
        self._just_answered: dict[str, _Call] = {}
        self.used_ids = set(used_ids)
        self.is_answered = True
        """Whether the history ends with no call waiting for its result."""

    def read(self, entries: Iterable[RepairedItem]) -> None:
        handlers: dict[object, Callable[[int, Json], None]] = {
            **dict.fromkeys(CALL_TYPES, self._call),
            **dict.fromkeys(OUTPUT_TYPES, self._output),
            "reasoning": self._reasoning,
            "web_search_call": self._preamble,
        }
        for position, given, item in entries:
            if item is not None:
                (handlers.get(item.get("type")) or self._handler_of_message(given, item))(position, item)
            elif given.get("type") == "reasoning":
                self._may_move(SplitBatch, position)  # The removed reasoning may have split a call from its result.
        self.is_answered = not self._waiting
        self._give_up_waiting()

    def _handler_of_message(self, given: Json, item: Json) -> Callable[[int, Json], None]:
        if item.get("role") == "assistant":
            return self._preamble
        if type_of(given) != "message" or given["role"] == "assistant":
            return self._inserted_message
        return self._notice if given["role"] in INSTRUCTING_ROLES else self._user

    def _may_move(self, rule: type[Rule], position: int) -> bool:
        """Whether the item may move. If not, it stands between a call and its result and the rule is off."""
        return not self._waiting or self._run.try_rule(rule, position, next(iter(self._waiting)))

    def _user(self, position: int, item: Json) -> None:
        self._give_up_waiting()
        self._just_answered.clear()
        self._round.was_interrupted = True
        self._inserted_message(position, item)

    def _inserted_message(self, position: int, item: Json) -> None:
        """Add a user message that repair made. Unlike a real one, it does not end the wait for results."""
        self._round.after.append(item)
        self._round.user_replied = self._round_is_over = True

    def _notice(self, position: int, item: Json) -> None:
        (self._round.after if self._may_move(SplitBatch, position) else self._round.results).append(item)
        self._round.was_interrupted = True
        if self._round.preamble and not self._waiting:
            self._round_is_over = True

    def _reasoning(self, position: int, item: Json) -> None:
        current = self._round
        # Stop waiting for results: an earlier request may have ended here, and its cached prompt calls them unknown.
        if self._just_answered or current.after:
            self._give_up_waiting()
        if not self._may_move(SplitBatch, position):
            current.results.append(item)
            return
        if current.preamble or current.calls or current.after:
            self._round_is_over = True
        reasoning = self._open_round(position).reasoning
        is_repeat = reasoning and item.get("content") and reasoning[-1].get("content") == item["content"]
        may_drop = is_repeat and not is_sent_unchanged(item, self._run)
        if not (may_drop and self._run.try_rule(EmptyReasoning, position, "a repeat")):
            reasoning.append(item)

    def _preamble(self, position: int, item: Json) -> None:
        current = self._open_round(position)
        if self._may_move(LatePreamble if current.calls else SplitBatch, position):
            current.preamble.append(item)
            current.has_message = current.has_message or "role" in item
        else:
            next(iter(self._waiting.values()))[0].round.results.append(item)

    def _call(self, position: int, item: Json) -> None:
        current = self._open_round(position)
        given = call_id = item.get("call_id") or ""
        is_faulty = not given or given in self.used_ids
        if is_faulty and self._run.try_rule(ReusedCallId, position, given, "reused" if given else "empty id"):
            stem, suffix = (given or "call")[: (self._run.profile.limits.id or len(given) + 12) - 8], len(self.used_ids)
            while (call_id := f"{stem}_{suffix}") in self.used_ids:
                suffix += 1
        if item.get("call_id") != call_id:
            item = {**item, "call_id": call_id}
        self.used_ids.add(call_id)
        current.calls.append(item)
        self._waiting.setdefault(given, []).append(_Call(current, position, item))

    def _output(self, position: int, item: Json) -> None:
        given = item.get("call_id")
        has_call = given in self._waiting and _answers(item, self._waiting[given][0].item)
        if item["type"] == _FOUND_TOOLS and not has_call:
            # Tools can be declared in the history only as the result of a search, so one is made up.
            given = f"call_tools_{len(self.used_ids)}"
            self._call(position, {"type": "tool_search_call", "call_id": given, "execution": "client", "arguments": {}})
            self._round.made_calls += 1
            has_call = True
        if has_call and given is not None:
            self._answer(given, item)
        elif given in self._just_answered and _answers(item, (call := self._just_answered[given]).item):
            results = call.round.results
            if self._run.try_rule(RepeatedOutput, position, given):
                parts = parts_of(results[call.result_at].get("output")) + parts_of(item.get("output"))
                results[call.result_at] = self._run.repair_inserted({**results[call.result_at], "output": parts})
            else:
                results.append(item)
        elif given and self._run.profile.stores_responses and _may_answer_stored_call(position, self._run):
            self._inserted_message(position, item)
        else:
            # Merging it into a round that the model has moved past would rewrite the cached prompt.
            if self._run.try_rule(OrphanOutput, position, given or "", self._orphan_symptom(given)):
                item = self._run.repair_inserted(output_as_message(item))
            self._inserted_message(position, item)

    def _orphan_symptom(self, call_id: str | None) -> str:
        if call_id is None:
            return "no id field"
        if call_id in self.used_ids:
            return "answered"
        return "no call" if call_id else "empty id"

    def _answer(self, given: str, item: Json) -> None:
        call = self._just_answered[given] = self._waiting[given].pop(0)
        if not self._waiting[given]:
            del self._waiting[given]
        kind, call_id = OUTPUT_TYPE_OF_CALL[call.item["type"]], call.item["call_id"]
        call.result_at = len(call.round.results)
        is_same = item["type"] == kind and item.get("call_id") == call_id
        call.round.results.append(item if is_same else {**item, "type": kind, "call_id": call_id})
        self._round_is_over = True

    def _open_round(self, position: int) -> _Round:
        is_split = self._round.after and not (self._round.preamble or self._round.calls)
        if self._round_is_over or (is_split and not self._run.is_on(SplitTurn)):
            self._round = _Round(position)
            self.rounds.append(self._round)
            self._round_is_over = False
            self._just_answered.clear()
        elif is_split:
            self._round.split_at = position
        return self._round

    def _give_up_waiting(self) -> None:
        for calls in self._waiting.values():
            for call in calls:
                if self._run.try_rule(MissingOutput, call.position, call.item["call_id"]):
                    results, result = call.round.results, unknown_result(call.item)
                    results.append(result if result["type"] == _FOUND_TOOLS else self._run.repair_inserted(result))
        self._waiting.clear()


def _answers(output: Json, call: Json) -> bool:
    return (type_of(output) == _FOUND_TOOLS) == (type_of(call) == "tool_search_call")
