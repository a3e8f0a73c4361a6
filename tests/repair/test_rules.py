"""Every rule, on its own example."""

import importlib
import json
import pkgutil

import pytest

from relaycore.core.dialects import DIALECTS
from relaycore.core.repair import RULES, repair, rules
from relaycore.core.repair.rule import Rule
from relaycore.debug.tools.rulebook import run_example, target_of
from relaycore.sim import Request, for_saved_requests
from tests.build import rules_of

each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=lambda rule: rule.name)


def sent(repaired, target):
    return json.loads(DIALECTS[target.profile.api].encode(repaired, target).content)


def status_of(body, target):
    return for_saved_requests(target.profile.simulator, target.profile.api)(Request(body)).status


def test_no_file_of_rules_is_left_unloaded():
    for module in pkgutil.iter_modules(rules.__path__):
        importlib.import_module(f"{rules.__name__}.{module.name}")
    assert set(Rule.__subclasses__()) == set(RULES.values())


@each_rule
def test_the_example_shows_the_rule_and_is_then_accepted(rule):
    target, repaired = target_of(rule.example), run_example(rule.example)
    assert rule.name in rules_of(repaired)
    assert status_of(sent(repaired, target), target) == 200
    assert repair(repaired.body, target).body == repaired.body


@each_rule
def test_it_can_be_ignored_by_name(rule):
    target = target_of(rule.example)
    ignoring = rule.example._replace(overlay=rule.example.overlay | {"ignore": [rule.name]})
    left, whole = run_example(ignoring), run_example(rule.example)
    assert rule.name not in rules_of(left)
    # Some rules only choose a form of the translation.
    assert left.body != whole.body or sent(left, target_of(ignoring)) != sent(whole, target)
    # A placeholder also cures a split turn, and no simulator has the limits of an overlay or of Ark.
    if rule.effect == "rejected" and not rule.example.overlay and rule.name not in ("split-turn", "unread-reasoning"):
        assert status_of(left.body, target) != 200, "without the rule, the simulator refuses the example"
