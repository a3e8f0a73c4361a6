"""The words that repair puts into a history. Changing one costs every open thread a cache miss."""

from relaycore.repair.rules import Change, Rule
from relaycore.wire.envelope import unseal
from relaycore.wire.items import OPENAI_CIPHERTEXT_PREFIX, OUTPUT_TYPE_OF_CALL, Json, message, parts_of, text_part

SUMMARY_PROMPT = (
    "The conversation above is about to be replaced by your summary of it, and the work will continue from that "
    "summary alone. Write it now: the user's goals and constraints, what has been done and learned (exact paths, "
    "names, values and errors), and what is left to do. Answer in prose. No tools are available."
)


def left_out(what: str) -> str:
    return f"[relaycore: {what} was left out here, because this model cannot read it.]"


def unknown_result(call: Json) -> Json:
    output = {"type": OUTPUT_TYPE_OF_CALL[call["type"]], "call_id": call["call_id"]}
    if call["type"] == "tool_search_call":
        return {**output, "execution": "client", "status": "completed", "tools": []}
    return {**output, "output": "[relaycore: the result of this call is unknown. It may or may not have run.]"}


def output_as_message(output: Json) -> Json:
    source = " ".join(str(output[field]) for field in ("name", "call_id") if output.get(field))
    heading = text_part(f"[Tool output{f' from {source}' if source else ''}]")
    return {"type": "message", "role": "user", "content": [heading, *parts_of(output.get("output"))]}


def compaction_as_message(item: Json, position: int, changes: list[Change]) -> Json:
    summary = unseal(item.get("encrypted_content") or "")
    if summary is not None:
        changes.append(Change(Rule.ENVELOPE, position))
        return message("user", f"[Summary of the conversation so far]\n{summary}")
    changes.append(Change(Rule.SEALED, position, "a compaction"))
    return message(
        "user",
        "[relaycore: earlier work in this thread was compacted into a form that this model cannot read. "
        "Tell the user so, and check the workspace before relying on anything from before this point.]",
    )


def opened_part(part: Json, position: int, changes: list[Change]) -> Json:
    """Codex files a sub-agent's task under `encrypted_content` even when it is plain text."""
    text = part.get("encrypted_content") or ""
    if not text.startswith(OPENAI_CIPHERTEXT_PREFIX):
        return text_part(text)
    changes.append(Change(Rule.SEALED, position, "a message from another agent"))
    return text_part(left_out("an encrypted message") + " Ask its sender to repeat it another way.")
