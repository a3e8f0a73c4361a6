"""The rules as their readers meet them: where each is on, and what it does to its example."""

import difflib
from collections.abc import Iterator
from dataclasses import replace

from relaycore.profiles.layers import for_model, with_remedy
from relaycore.profiles.library import BUILT_IN_NAMES, built_in
from relaycore.repair import Repaired, Rule, Target, repair
from relaycore.repair.examples import Example
from relaycore.wire.items import Json, input_items, json_text, without


def profiles_with(rule: type[Rule]) -> list[str]:
    """The built-in profiles that have it on, for any of their models."""
    return [
        profile.name
        for profile in map(built_in, BUILT_IN_NAMES)
        if any(rule.is_on(for_model(profile, model)) for model in ("", *profile.models))
    ]


def target_of(example: Example) -> Target:
    target = Target.of(built_in(example.profile), example.body["model"])
    return replace(target, profile=with_remedy(target.profile, example.overlay))


def run_example(example: Example) -> Repaired:
    return repair(example.body, target_of(example))


def differences(before: Json, after: Json) -> Iterator[tuple[str, str]]:
    """The lines that go and come, with one for each item, tool and other field."""
    for line in difflib.unified_diff(_lines(before), _lines(after), n=0, lineterm=""):
        if not line.startswith(("---", "+++", "@@")):
            yield line[0], line[1:]


def _lines(body: Json) -> list[str]:
    fields = [f"{name}: {json_text(value)}" for name, value in without(body, "input", "tools").items()]
    tools = [f"tool: {json_text(tool)}" for tool in body.get("tools") or ()]
    return sorted(fields) + tools + list(map(json_text, input_items(body)))
