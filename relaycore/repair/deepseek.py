"""The DeepSeek profile."""

from relaycore.repair.notices import SUMMARY_PROMPT
from relaycore.repair.readable import Reader
from relaycore.repair.rounds import arrange
from relaycore.repair.rules import Change, Rule
from relaycore.repair.settings import is_thinking, mend_settings, mend_tool_choice
from relaycore.repair.stretches import Settled, Stretch, mend_in_stretches
from relaycore.repair.summary import summary_wanted, transcribe
from relaycore.repair.target import Repaired, Target
from relaycore.repair.tools import flatten_tools
from relaycore.wire.items import Json, input_items, message, text_of, without


def repair_for_deepseek(given: Json, target: Target, settled: Settled | None) -> Repaired:
    changes: list[Change] = []
    items = input_items(given)
    body = mend_settings(given, items, changes)
    tools, names = flatten_tools(body, items, changes)
    is_pro, thinking = "-pro" in target.model, is_thinking(body)

    if summary := summary_wanted(body, items):
        body = without(body, "tools", "tool_choice", "parallel_tool_calls", "text")
        body["input"] = list(transcribe(Reader(names, is_pro, changes).read(items, range(len(items)))))
        if summary == "compaction":
            body["input"].append(message("user", SUMMARY_PROMPT))
        if body != given:
            changes.append(Change(Rule.SUMMARY_REQUEST, len(items) - 1))
        return Repaired(body, changes, summary=summary)

    def mend(positions: range, before: Stretch) -> Stretch:
        found: list[Change] = []
        return arrange(Reader(names, is_pro, found).read(items, positions), before, thinking, bool(tools), found)

    context = (target, names.declared, thinking, bool(tools))
    history, settled = mend_in_stretches(items, context, mend, settled, counts=_has_text)
    is_checked = thinking and given.get("tools")
    changes += [_graded(change, items, is_pro) for change in history.changes] if is_checked else history.changes
    body, demands = mend_tool_choice(body, names, changes)
    body["input"] = history.items + demands
    if tools or "tools" in body:
        body["tools"] = tools
    return Repaired(body, changes, names, settled=settled)


def _has_text(reasoning: Json) -> bool:
    return bool(text_of(reasoning.get("content")) or text_of(reasoning.get("summary")))


def _graded(change: Change, items: list[Json], is_pro: bool) -> Change:
    """A plain message must have reasoning only after the last user message. To Pro, a developer is a user."""
    if change.rule is Rule.KEPT_PLACEHOLDER:
        required = change._replace(rule=Rule.MISSING_REASONING)
    elif change.rule is Rule.SPLIT_TURN and not change.detail and items[change.position or 0].get("role"):
        required = change._replace(is_precaution=False)
    else:
        return change
    users = ("user", "developer") if is_pro else ("user",)
    later = (items[at] for at in range(change.position or 0, len(items)))
    was_answered = any(item.get("role") in users and "tools" not in item for item in later)
    return change if was_answered else required
