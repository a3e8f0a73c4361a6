"""Which rules an upstream's error calls for."""

import re

from relaycore.repair.rule import Rule
from relaycore.repair.rules import RULES

_HOLE = re.compile(r"<\w+>")


def fits(symptom: str, message: str) -> bool:
    """Whether the message has the symptom's words, in order and in any case."""
    message, start = message.lower(), 0
    for words in _HOLE.split(symptom.lower()):
        if (found := message.find(words, start)) < 0:
            return False
        start = found + len(words)
    return True


def rules_for(message: str) -> list[type[Rule]]:
    """Those with a symptom that fits. The more of the message it spells out, the earlier a rule comes."""
    spelt_out = {
        rule: max((len(_HOLE.sub("", one)) for one in rule.symptoms.values() if fits(one, message)), default=0)
        for rule in RULES.values()
    }
    return sorted(filter(spelt_out.get, spelt_out), key=lambda rule: -spelt_out[rule])
