"""Make a request acceptable to its upstream. Pure, deterministic and idempotent; the input is never changed."""

from relaycore.core.repair.compaction import SummaryForm
from relaycore.core.repair.losses import LossKind
from relaycore.core.repair.pipeline import Repaired, Target, repair
from relaycore.core.repair.rule import Change, Rule
from relaycore.core.repair.rules import RULE_NAMES, RULES
from relaycore.core.repair.segments import RepairCache

__all__ = [
    "RULES",
    "RULE_NAMES",
    "Change",
    "LossKind",
    "RepairCache",
    "Repaired",
    "Rule",
    "SummaryForm",
    "Target",
    "repair",
]
