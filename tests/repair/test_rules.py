"""Every rule, on its own example."""

import pytest

from relaycore.debug.rulebook import run_example, target_of
from relaycore.debug.send import offline_sender
from relaycore.repair import RULES, repair
from tests.build import rules_of

each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=lambda rule: rule.name)


@each_rule
def test_the_example_shows_the_rule_and_is_then_accepted(rule):
    target, repaired = target_of(rule.example), run_example(rule.example)
    assert rule.name in rules_of(repaired)
    assert offline_sender(target)(repaired.body).error is None
    assert repair(repaired.body, target).body == repaired.body


@each_rule
def test_it_can_be_ignored_by_name(rule):
    target = target_of(rule.example)
    left = run_example(rule.example._replace(overlay=rule.example.overlay | {"ignore": [rule.name]}))
    assert rule.name not in rules_of(left)
    assert left.body != run_example(rule.example).body
    # A placeholder also cures a split turn, and no simulator has the limits of an overlay or of Ark.
    if rule.effect == "rejected" and not rule.example.overlay and rule.name not in ("split-turn", "unread-reasoning"):
        assert offline_sender(target)(left.body).error, "without the rule, the simulator refuses the example"
