"""Make a request acceptable to its upstream. Pure, deterministic and idempotent; the input is never changed."""

from relaycore.repair.losses import LossKind
from relaycore.repair.pipeline import repair
from relaycore.repair.rule import Change, Rule
from relaycore.repair.rules import RULES
from relaycore.repair.segments import RepairCache
from relaycore.repair.target import Repaired, Target

__all__ = ["RULES", "Change", "LossKind", "RepairCache", "Repaired", "Rule", "Target", "repair"]
