"""The types of item: which are calls and their outputs, who writes each, and how they form rounds."""

from relaycore.core.wire.items import Json

OUTPUT_TYPE_OF_CALL = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
    "tool_search_call": "tool_search_output",
}
CALL_TYPES = frozenset(OUTPUT_TYPE_OF_CALL)
OUTPUT_TYPES = frozenset(OUTPUT_TYPE_OF_CALL.values())
COMPACTION_TYPES = frozenset({"compaction", "context_compaction"})

TOOL_HOLDER_TYPES = ("additional_tools", "tool_search_output")
CLIENT_TOOL_TYPES = ("function", "custom", "tool_search")
"""The tools that a model calls by name and the client runs. The upstream runs the rest."""
INSTRUCTING_ROLES = ("system", "developer")
TRIGGER = "compaction_trigger"

_WRITTEN_BY_MODEL = CALL_TYPES | {"reasoning", "web_search_call", "local_shell_call", "image_generation_call"}
_WRITTEN_BY_CLIENT = OUTPUT_TYPES | {"message", "agent_message", "additional_tools", "configuration_update", TRIGGER}


def type_of(item: Json) -> str:
    """Return an item's type, which the API lets messages and references omit."""
    return item.get("type") or ("message" if "role" in item else "item_reference")


def is_instruction(item: Json) -> bool:
    return type_of(item) == "message" and item["role"] in INSTRUCTING_ROLES


def is_from_model(item: Json) -> bool:
    return item.get("type") in _WRITTEN_BY_MODEL or item.get("role") == "assistant"


def may_be_from_model(item: Json) -> bool:
    """Like `is_from_model`, but also true for references and for item types that the relay does not know."""
    return is_from_model(item) or type_of(item) not in _WRITTEN_BY_CLIENT or item.get("execution") == "server"


def split_rounds(items: list[Json]) -> list[list[Json]]:
    """Split a history wherever that separates no call from its result, and no reasoning from what follows it."""
    rounds: list[list[Json]] = []
    waiting: set[str | None] = set()
    model_is_speaking = False
    for item in items:
        kind, from_model = type_of(item), is_from_model(item)
        if item.get("role") == "user" or (kind == "reasoning" and not model_is_speaking):
            waiting.clear()
        if not rounds or not (waiting or kind in OUTPUT_TYPES or (from_model and model_is_speaking)):
            rounds.append([])
        rounds[-1].append(item)
        if kind in CALL_TYPES:
            waiting.add(item.get("call_id"))
        elif kind in OUTPUT_TYPES:
            waiting.discard(item.get("call_id"))
        model_is_speaking = from_model
    return rounds
