"""Pair calls with outputs as OpenAI does: by `call_id`, whatever stands between them."""

from collections.abc import Iterable

from relaycore.repair.notices import output_as_message, unknown_result
from relaycore.repair.rules import Change, Rule
from relaycore.repair.stretches import Stretch
from relaycore.wire.items import CALL_TYPES, OUTPUT_TYPE_OF_CALL, OUTPUT_TYPES, Json, is_from_model

type Placed = tuple[int, Json]


def mend_pairing(
    placed: Iterable[Placed], before: Stretch, continues_stored_history: bool, changes: list[Change]
) -> Stretch:
    expected = set(before.calls)
    unanswered: dict[tuple[str, str | None], int] = {}
    paired: list[Placed] = []
    for position, item in placed:
        kind, call_id = item.get("type"), item.get("call_id")
        if item.get("execution") == "server":
            pass
        elif kind in CALL_TYPES:
            if not call_id:
                changes.append(Change(Rule.REUSED_CALL_ID, position, symptom=3))
                item = {**item, "call_id": (call_id := f"call_{position}")}
            expected.add((OUTPUT_TYPE_OF_CALL[kind], call_id))
            unanswered[OUTPUT_TYPE_OF_CALL[kind], call_id] = len(paired)
        elif kind == "local_shell_call":
            expected.add(("function_call_output", call_id))
        elif kind in OUTPUT_TYPES:
            if (kind, call_id) in expected:
                unanswered.pop((kind, call_id), None)
            elif not (call_id and continues_stored_history):
                changes.append(Change(Rule.ORPHAN_OUTPUT, position, call_id or "", symptom=4 if call_id else 5))
                item = output_as_message(item)
        paired.append((position, item))

    for index in sorted(unanswered.values(), reverse=True):
        position, call = paired[index]
        changes.append(Change(Rule.MISSING_OUTPUT, position, call["call_id"], symptom=1))
        while index < len(paired) and is_from_model(paired[index][1]):
            index += 1
        paired.insert(index, (position, unknown_result(call)))
    # An output may yet come for a call that has none, however much later.
    return Stretch([item for _, item in paired], changes, frozenset(expected), is_final=not unanswered)
