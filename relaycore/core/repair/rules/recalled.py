"""Rules that need the session log. `relaycore.proxy.history` applies them, before repair."""

from relaycore.core.repair.examples import example
from relaycore.core.repair.rule import Rule
from relaycore.core.wire.codex import COMPACTION_METADATA
from relaycore.core.wire.items import message
from relaycore.profiles import Profile

_COMPACTION = {"type": "compaction", "encrypted_content": "gAAAAAexample"}
_ANSWER = {**message("assistant", "On it."), "id": "msg_1"}


class RecalledHistory(Rule):
    fix = "A `previous_response_id` that the target cannot resolve is replaced by its history, with nothing twice."
    effect, evidence = "adapted", "docs, converter"
    example = example("O1", previous_response_id="resp_1", logged="R C1")
    is_always_needed = True


class RecalledItem(Rule):
    fix = "An `item_reference` that the target cannot resolve is replaced by the item."
    effect, evidence = "adapted", "converter"
    example = example("U", {"type": "item_reference", "id": "msg_1"}, "U", logged=_ANSWER)
    is_always_needed = True


class RecalledCompaction(Rule):
    fix = "A compaction that the target cannot open is replaced by the history behind it."
    effect, evidence, warning = "adapted", "converter, reports", "{} behind a compaction do not fit"
    example = example(_COMPACTION, "U", logged=_COMPACTION)
    is_always_needed = True


class RecalledReasoning(Rule):
    fix = "The model's own reasoning is put back where the client dropped it."
    effect, evidence = "adapted", "docs"
    example = example("U C1 O1", logged="R C1")

    @classmethod
    def is_needed(cls, profile: Profile) -> bool:
        return profile.needs_reasoning


class RecalledTools(Rule):
    fix = "The thread's opening tools are kept for the cache: in a compaction that has none, and when more are added."
    effect, evidence = "adapted", "converter"
    example = example("U R C1 O1 U", logged="R C1", tools=[], client_metadata=COMPACTION_METADATA)

    @classmethod
    def is_needed(cls, profile: Profile) -> bool:
        return not profile.accepts("items", "compaction_trigger")
