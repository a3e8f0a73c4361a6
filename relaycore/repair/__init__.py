"""Make a request acceptable to its upstream. Pure, deterministic and idempotent; the input is never changed."""

from relaycore.repair.deepseek import repair_for_deepseek
from relaycore.repair.openai import repair_for_openai
from relaycore.repair.rules import Change, Rule
from relaycore.repair.stretches import Settled
from relaycore.repair.target import Kind, Repaired, Target
from relaycore.wire.items import Json

__all__ = ["Change", "Kind", "Repaired", "Rule", "Settled", "Target", "repair"]


def repair(body: Json, target: Target, settled: Settled | None = None) -> Repaired:
    """`body` must have passed `check_request`. `settled`, from the thread's last turn, only saves time."""
    if body["model"] != target.model:
        body = {**body, "model": target.model}
    return (repair_for_deepseek if target.kind == "deepseek" else repair_for_openai)(body, target, settled)
