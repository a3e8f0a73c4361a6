"""Rules that need the session log. `relaycore.proxy.history` applies them, before repair."""

from relaycore.core.repair.examples import example
from relaycore.core.repair.rule import Rule, always
from relaycore.core.wire.codex import COMPACTION_METADATA
from relaycore.core.wire.items import message

_COMPACTION = {"type": "compaction", "encrypted_content": "gAAAAAexample"}
_ANSWER = {**message("assistant", "On it."), "id": "msg_1"}


class RecalledHistory(Rule, when=always):
    fix = "A `previous_response_id` that the target cannot resolve is replaced by its history, with nothing twice."
    effect, evidence = "adapted", "docs, converter"
    example = example("O1", previous_response_id="resp_1", logged="R C1")


class RecalledItem(Rule, when=always):
    fix = "An `item_reference` that the target cannot resolve is replaced by the item."
    effect, evidence = "adapted", "converter"
    example = example("U", {"type": "item_reference", "id": "msg_1"}, "U", logged=_ANSWER)


class RecalledCompaction(Rule, when=always):
    fix = "A compaction that the target cannot open is replaced by the history behind it."
    effect, evidence, warning = "adapted", "converter, reports", "{} behind a compaction do not fit"
    example = example(_COMPACTION, "U", logged=_COMPACTION)


class RecalledReasoning(Rule, when=lambda profile: profile.needs_reasoning):
    fix = "The model's own reasoning is put back where the client dropped it."
    effect, evidence = "adapted", "docs"
    example = example("U C1 O1", logged="R C1")


class RecalledTools(Rule, when=lambda profile: not profile.accepts("items", "compaction_trigger")):
    fix = "The thread's opening tools are kept for the cache: in a compaction that has none, and when more are added."
    effect, evidence = "adapted", "converter"
    example = example("U R C1 O1 U", logged="R C1", tools=[], client_metadata=COMPACTION_METADATA)
