"""Reasoning for an upstream that reads it as text, or not at all."""

from relaycore.profiles import Profile
from relaycore.repair.change import Change
from relaycore.repair.examples import example
from relaycore.repair.losses import has_readable_reasoning
from relaycore.repair.rule import BEHIND_200, NO_REASONING, WRONG_SHAPE, Rule
from relaycore.repair.run import Run
from relaycore.wire.items import (
    CALL_TYPES,
    OPENAI_CIPHERTEXT_PREFIX,
    OUTPUT_TYPES,
    Json,
    digest,
    message,
    text_of,
    without,
)

_SUMMARY = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look first."}]}


def keeps_reasoning(profile: Profile) -> bool:
    return profile.reasoning != "none" and profile.accepts("items", "reasoning")


def _reads_text(profile: Profile) -> bool:
    return keeps_reasoning(profile) and not profile.reads_ciphertext


def reasoning_text(item: Json, run: Run) -> str:
    if text := text_of(item.get("content")) or text_of(item.get("summary")):
        return text
    own = (item.get("encrypted_content") or "") if run.profile.reasoning == "encrypted_content" else ""
    return "" if own.startswith(OPENAI_CIPHERTEXT_PREFIX) else own


def _with_text(item: Json, text: str) -> Json:
    return {**item, "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


class EmptyReasoning(Rule):
    fix = "Reasoning with no readable text, or an exact repeat, is left out."
    effect, evidence = "adapted", "converter"
    example = example("U", {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAAexample"}, "A U")
    item_types = ("reasoning",)

    @classmethod
    def is_needed(cls, profile: Profile) -> bool:
        return _reads_text(profile)

    @classmethod
    def item(cls, item: Json, run: Run) -> Json | None:
        content = item.get("content")
        is_plain = content and len(content) == 1 and (content[0] or {}).get("type") == "reasoning_text"
        if not (is_plain and content and content[0].get("text")):
            if content and not all(map(_is_reasoning_part, content)):
                run.use(BadReasoning, run.position)
            if not reasoning_text(item, run):
                run.note(cls)
                return None
            if (text := text_of(content)) and run.is_on(BadReasoning):
                item = _with_text(item, text)
        if (item.get("encrypted_content") or "").startswith(OPENAI_CIPHERTEXT_PREFIX) and text_of(content):
            item = without(item, "encrypted_content")
        return item


def _is_reasoning_part(part: Json | None) -> bool:
    return bool(part and part.get("type") in ("reasoning_text", "text") and part.get("text") is not None)


class BadReasoning(Rule):
    fix = "Reasoning with parts that are empty or of another type becomes one `reasoning_text`."
    effect, evidence = "rejected", "converter"
    symptoms = {"shape": WRONG_SHAPE}
    example = example(
        "U",
        {"type": "reasoning", "content": [{"type": "reasoning_text"}, {"type": "text", "text": "Look first."}]},
        "A",
    )

    @classmethod
    def is_needed(cls, profile: Profile) -> bool:
        return _reads_text(profile)


class SummaryAsReasoning(Rule):
    fix = "Reasoning that has only a summary gets that summary as its text."
    effect, evidence = "dropped", "converter, live"
    symptoms = {"skipped": BEHIND_200, "no reasoning": NO_REASONING}
    example = example("U", _SUMMARY, "A U")
    item_types = ("reasoning",)

    @classmethod
    def is_needed(cls, profile: Profile) -> bool:
        return _reads_text(profile)

    @classmethod
    def item(cls, item: Json, run: Run) -> Json:
        if text_of(item.get("content")) or not (text := reasoning_text(item, run)):
            return item
        if run.profile.reasoning == "content":
            is_missed = run.profile.needs_reasoning and run.thinking and _is_in_a_tool_loop(run)
            run.changes.append(Change(cls, run.position, "", "no reasoning" * is_missed, is_refusal=is_missed))
        is_encrypted = (item.get("encrypted_content") or "").startswith(OPENAI_CIPHERTEXT_PREFIX)
        return without(_with_text(item, text), *["encrypted_content"] * is_encrypted)


def _is_in_a_tool_loop(run: Run) -> bool:
    """Whether the current reasoning follows a result, or leads to a call."""
    at = run.position or 0
    following = (run.items[later] for later in range(at + 1, len(run.items)))
    led_to = next((item for item in following if item.get("role") != "assistant"), {})
    return led_to.get("type") in CALL_TYPES or (at > 0 and run.items[at - 1].get("type") in OUTPUT_TYPES)


class UnreadReasoning(Rule):
    fix = "For an upstream that refuses reasoning items, their text goes as an assistant message."
    effect, evidence = "rejected", "reports"
    symptoms = {"refused": "<start>item type<rest>"}
    example = example("U R A U", profile="ark")
    item_types = ("reasoning",)

    @classmethod
    def is_needed(cls, profile: Profile) -> bool:
        return not keeps_reasoning(profile)

    @classmethod
    def item(cls, item: Json, run: Run) -> Json | None:
        text = reasoning_text(item, run) if run.profile.reasoning != "none" else ""
        could_open = run.profile.reads_ciphertext and item.get("encrypted_content") not in (None, "", *run.foreign)
        is_lost = could_open or (not text and has_readable_reasoning(item))
        run.note(cls, is_precaution=run.profile.accepts("items", "reasoning"), loss="reasoning" if is_lost else None)
        return message("assistant", f"[Earlier reasoning]\n{text}") if text.strip() else None


def in_own_field(item: Json, profile: Profile) -> Json:
    """Reasoning with its text where this upstream looks for it."""
    if not (text := text_of(item.get("content"))):
        return item
    if profile.reasoning == "encrypted_content":
        return {"type": "reasoning", "summary": [], "encrypted_content": text}
    return {"type": "reasoning", "id": f"rs_{digest(text, 24)}", "summary": [{"type": "summary_text", "text": text}]}
