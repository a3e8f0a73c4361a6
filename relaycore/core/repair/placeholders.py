"""The text that the relay puts into a history. Changing one costs every open thread a cache miss."""

from relaycore.core.wire.item_types import OUTPUT_TYPE_OF_CALL
from relaycore.core.wire.items import Json, is_text_part, message, parts_of, text_of

NOTICE_ID_PREFIX = "msg_relaycore_"
NOTICE_HEADING = "[relaycore notice] "

PLACEHOLDER: Json = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": " "}]}


def left_out(what: str, why: str = "this model cannot read it") -> str:
    return f"[relaycore: {what} was left out here, because {why}.]"


def unknown_result(call: Json) -> Json:
    output = {"type": OUTPUT_TYPE_OF_CALL[call["type"]], "call_id": call["call_id"]}
    if call["type"] == "tool_search_call":
        return {**output, "execution": "client", "status": "completed", "tools": []}
    return {**output, "output": "[relaycore: the result of this call is unknown. It may or may not have run.]"}


def output_as_message(output: Json) -> Json:
    source = " ".join(str(output[field]) for field in ("name", "call_id") if output.get(field))
    heading = f"[Tool output from {source}]" if source else "[Tool output]"
    return message("user", heading, *parts_of(output.get("output")))


def as_user_message(item: Json) -> Json:
    """Turn a message whose role the upstream rejects into a user message, with the role as its heading."""
    parts = [{**part, "type": "input_text"} if is_text_part(part) else part for part in parts_of(item.get("content"))]
    return message("user", f"[{item['role'].title()} message]", *parts)


def is_own_notice(item: Json) -> bool:
    """Whether an item is a notice from the relay. Some clients drop ids, so one line under our heading counts too."""
    if item.get("role") != "assistant":
        return False
    text, item_id = text_of(item.get("content")), item.get("id")
    return item_id.startswith(NOTICE_ID_PREFIX) if item_id else text.startswith(NOTICE_HEADING) and "\n" not in text
