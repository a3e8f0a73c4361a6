"""Every rule. Within each hook they apply in the order of these modules, and of the classes in each."""

import importlib
import re

from relaycore.core.repair.rule import Rule
from relaycore.core.repair.rules.answers import ANSWER_RULES

_MODULES = (
    *("order", "tools", "schemas", "ciphertext", "ids", "summary", "images", "reasoning", "items", "parts"),
    *("sizes", "settings", "precautions", "edits", "protocols", "caching", "recalled"),
)


def _rules_in(name: str) -> list[type[Rule]]:
    module = importlib.import_module(f"{__name__}.{name}")
    return [rule for rule in Rule.__subclasses__() if rule.__module__ == module.__name__]


RULES = {rule.name: rule for name in _MODULES for rule in _rules_in(name)}
RULE_NAMES = (*RULES, *ANSWER_RULES)
"""Every name that a profile can `select` or `ignore`."""

_WILDCARD = re.compile(r"<\w+>")


def fits(symptom: str, message: str) -> bool:
    """Whether the message contains the symptom's words in order, ignoring case."""
    message, start = message.lower(), 0
    for words in _WILDCARD.split(symptom.lower()):
        if (found := message.find(words, start)) < 0:
            return False
        start = found + len(words)
    return True


def rules_for(message: str) -> list[type[Rule]]:
    """Return the rules with a matching symptom, the longest match first."""
    match_lengths = {
        rule: max((len(_WILDCARD.sub("", one)) for one in rule.symptoms.values() if fits(one, message)), default=0)
        for rule in RULES.values()
    }
    return sorted(filter(match_lengths.get, match_lengths), key=lambda rule: -match_lengths[rule])
