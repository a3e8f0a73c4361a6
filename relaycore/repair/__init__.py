"""Make a request acceptable to its upstream. Pure, deterministic and idempotent; the input is never changed."""

from relaycore.repair.change import Change, RuleFacts
from relaycore.repair.losses import LossKind
from relaycore.repair.pipeline import repair
from relaycore.repair.rule import Rule
from relaycore.repair.rules import RULE_NAMES, RULES
from relaycore.repair.run import SummaryForm
from relaycore.repair.segments import RepairCache
from relaycore.repair.target import Repaired, Target

__all__ = [
    "RULES",
    "RULE_NAMES",
    "Change",
    "LossKind",
    "RepairCache",
    "Repaired",
    "Rule",
    "RuleFacts",
    "SummaryForm",
    "Target",
    "repair",
]
