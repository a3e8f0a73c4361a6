"""What `relaycore rules` shows: the profiles that use each rule, and what it does to its example."""

import asyncio
import difflib
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from relaycore.config.routing.credentials import ClientIdentity, Credential
from relaycore.config.routing.routes import Destination
from relaycore.config.settings import load_settings
from relaycore.core.repair import Repaired, Rule, Target, repair
from relaycore.core.repair.examples import FIRST_TURN, Example
from relaycore.core.repair.rules.answers import AnswerRule
from relaycore.core.wire.events import Answer
from relaycore.core.wire.items import Json, input_items, json_text, without
from relaycore.profiles.layers import for_model, with_remedy
from relaycore.profiles.library import BUILT_IN_NAMES, built_in
from relaycore.proxy.history.recall import RecallCache, Recalled
from relaycore.proxy.history.store import HistoryRecord, wait_for_write
from relaycore.proxy.turn.planner import ClientRequest, Planner


def profiles_with(rule: type[Rule] | AnswerRule) -> list[str]:
    """Return the built-in profiles in which a rule is on for any model."""
    return [
        profile.name
        for profile in map(built_in, BUILT_IN_NAMES)
        if any(rule.is_on(for_model(profile, model)) for model in ("", *profile.models))
    ]


def target_of(example: Example) -> Target:
    target = Target.of(built_in(example.profile), example.body["model"])
    return replace(target, profile=with_remedy(target.profile, example.overlay))


def run_example(example: Example) -> Repaired:
    if not example.logged:
        return repair(example.body, target_of(example))
    with tempfile.TemporaryDirectory() as home:
        return asyncio.run(_after_a_first_turn(example, home))


async def _after_a_first_turn(example: Example, home: str) -> Repaired:
    """Plan an example that needs the session log. Its first turn is another account's, so it must be recalled."""
    settings = load_settings(None, [f"relay_home={home}"])
    planner, client, target = Planner(settings, {}), ClientIdentity(thread="example"), target_of(example)
    destination = Destination(replace(settings.router.channels[example.profile], profile=target.profile), target.model)
    first = {**FIRST_TURN, "model": target.model}
    answer = Answer({"id": "resp_1"}, example.logged, "completed")
    recalled = Recalled(first, first, client.thread)
    record = HistoryRecord(client.owner, recalled, answer, destination, "another", False, frozenset(), bytes, True)
    await wait_for_write(planner.history.record(record, RecallCache()), 10)
    try:
        request = ClientRequest(client, client.owner, client.thread, example.body, 0, None)
        plan = await planner.plan(request, destination, Credential(None, "own"))
    finally:
        planner.history.close()
    return Repaired(plan.repaired.body, plan.changes)


def changed_lines(before: Json, after: Json) -> Iterator[tuple[str, str]]:
    """Yield the removed and added lines, where each item, tool and other field is one line."""
    for line in difflib.unified_diff(_lines(before), _lines(after), n=0, lineterm=""):
        if not line.startswith(("---", "+++", "@@")):
            yield line[0], line[1:]


def _lines(body: Json) -> list[str]:
    fields = [f"{name}: {json_text(value)}" for name, value in without(body, "input", "tools").items()]
    tools = [f"tool: {json_text(tool)}" for tool in body.get("tools") or ()]
    return sorted(fields) + tools + list(map(json_text, input_items(body)))
