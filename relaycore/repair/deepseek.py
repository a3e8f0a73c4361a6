"""The DeepSeek profile."""

from relaycore.repair.notices import SUMMARY_PROMPT
from relaycore.repair.readable import Reader
from relaycore.repair.rounds import arrange
from relaycore.repair.rules import Change, Rule
from relaycore.repair.settings import is_thinking, mend_settings, mend_tool_choice
from relaycore.repair.summary import summary_wanted, transcribe
from relaycore.repair.target import Repaired, Target
from relaycore.repair.tools import flatten_tools
from relaycore.wire.items import Json, input_items, message, without


def repair_for_deepseek(given: Json, target: Target) -> Repaired:
    changes: list[Change] = []
    items = input_items(given)
    body = mend_settings(given, items, changes)
    tools, names = flatten_tools(body, items, changes)
    entries = Reader(names, is_pro="-pro" in target.model, changes=changes).read(items)

    if summary := summary_wanted(body, items):
        body = without(body, "tools", "tool_choice", "parallel_tool_calls", "text")
        body["input"] = list(transcribe(entries))
        if summary == "compaction":
            body["input"].append(message("user", SUMMARY_PROMPT))
        if body != given:
            changes.append(Change(Rule.SUMMARY_REQUEST, len(items) - 1))
        return Repaired(body, changes, summary=summary)

    body, demands = mend_tool_choice(body, names, changes)
    body["input"] = arrange(entries, is_thinking(body), bool(tools), changes) + demands
    if tools or "tools" in body:
        body["tools"] = tools
    return Repaired(body, changes, names)
