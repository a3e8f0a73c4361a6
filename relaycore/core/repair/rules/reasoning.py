"""Reasoning for an upstream that reads it as text, or not at all."""

from relaycore.core.repair.examples import example, selected_example
from relaycore.core.repair.losses import has_readable_reasoning
from relaycore.core.repair.rule import NO_REASONING, SILENTLY_DROPPED, WRONG_SHAPE, Change, RepairContext, Rule
from relaycore.core.wire.ciphertext import ciphertext_of, has_codex_id, is_opaque, is_signed, vendor_of
from relaycore.core.wire.item_types import CALL_TYPES, OUTPUT_TYPES
from relaycore.core.wire.items import Json, content_or_summary, message, text_of, without
from relaycore.profiles import Profile

_SUMMARY = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look first."}]}
_OWN = {**_SUMMARY, "id": "rs_1", "encrypted_content": "opaque"}


def keeps_reasoning(profile: Profile) -> bool:
    return profile.reasoning != "none" and profile.accepts("items", "reasoning")


def _reads_text(profile: Profile) -> bool:
    return keeps_reasoning(profile) and not profile.reads_ciphertext


def _reasoning_text(item: Json, run: RepairContext) -> str:
    if text := content_or_summary(item):
        return text
    own = (item.get("encrypted_content") or "") if run.profile.reasoning == "encrypted_content" else ""
    return "" if is_opaque(own) else own


def _is_foreign(item: Json, run: RepairContext) -> bool:
    """Whether the session log or the item's form shows that another upstream or account made this reasoning."""
    profile, ciphertext = run.profile, item.get("encrypted_content") or ""
    if run.foreign and ciphertext_of(item) in run.foreign:
        return True
    if ciphertext and (is_signed(item) or profile.api != "responses"):
        return profile.api == "responses" or not is_signed(item)
    if profile.takes_own_reasoning:
        return vendor_of(item) in profile.foreign_ciphertext or has_codex_id(item)
    if profile.reasoning == "encrypted_content":
        return is_opaque(ciphertext)
    return bool(ciphertext) and (vendor_of(item) == "openai" or not text_of(item.get("content")))


def is_sent_unchanged(item: Json, run: RepairContext) -> bool:
    """Whether reasoning is sent unchanged. If in doubt it is: a refusal can be healed, but a loss is silent."""
    profile = run.profile
    if not profile.takes_own_reasoning:
        return profile.api != "responses" and is_signed(item)
    has_own_form = profile.reasoning == "content" or not text_of(item.get("content"))
    return has_own_form and bool(ciphertext_of(item)) and not _is_foreign(item, run)


def _with_text(item: Json, text: str) -> Json:
    return {**item, "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


class PlainReasoning(Rule):
    fix = "Even what may be the upstream's own reasoning goes as text alone, with no id or ciphertext."
    effect, evidence = "rejected", "servers, reports"
    symptoms = {
        "ciphertext": "Encrypted content is not supported.",
        "no text": "item['content'] is not an array",
        "unreadable": "Could not decode the compaction blob<rest>",
        "not decrypted": "<start>not decrypt<rest>",
        "unknown id": "Item with id '<id>' not found.",
        "signature": "Invalid <a>signature<rest>",
    }
    example = selected_example("plain-reasoning", "U", _OWN, "A U")
    item_types = ("reasoning",)

    def repair_item(self, item: Json) -> Json:
        if not (self.profile.takes_own_reasoning and is_sent_unchanged(item, self.run)):
            return item
        is_lost = item.get("encrypted_content") and not text_of(item.get("content"))
        self.note(loss="reasoning" if is_lost else None)
        return without(item, "id", "encrypted_content")


class EmptyReasoning(Rule, when=_reads_text):
    fix = "Reasoning in which the upstream can read nothing, or an exact repeat, is left out."
    effect, evidence = "adapted", "converter"
    example = example("U", {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAAexample"}, "A U")
    item_types = ("reasoning",)

    def repair_item(self, item: Json) -> Json | None:
        content = item.get("content")
        is_plain = content and len(content) == 1 and (content[0] or {}).get("type") == "reasoning_text"
        if (is_plain and content and content[0].get("text")) or is_sent_unchanged(item, self.run):
            return item
        if content and not all(map(_is_reasoning_part, content)):
            self.run.try_rule(BadReasoning, self.run.position)
        if not _reasoning_text(item, self.run):
            self.note()
            return None
        return _with_text(item, text) if (text := text_of(content)) and self.run.is_on(BadReasoning) else item


def _is_reasoning_part(part: Json | None) -> bool:
    return bool(part and part.get("type") in ("reasoning_text", "text") and part.get("text") is not None)


class BadReasoning(Rule, when=_reads_text):
    fix = "Reasoning with parts that are empty or of another type becomes one `reasoning_text`."
    effect, evidence = "rejected", "converter"
    symptoms = {"shape": WRONG_SHAPE}
    example = example(
        "U",
        {"type": "reasoning", "content": [{"type": "reasoning_text"}, {"type": "text", "text": "Look first."}]},
        "A",
    )


class ForeignCiphertext(Rule, when=_reads_text):
    fix = "Another upstream's reasoning keeps its text, and loses its id and ciphertext."
    effect, evidence = "adapted", "reports"
    example = example("U", {**_OWN, "encrypted_content": "gAAAAAexample"}, "A U", profile="xai")
    item_types = ("reasoning",)

    def repair_item(self, item: Json) -> Json:
        if not _is_foreign(item, self.run):
            return item
        self.note()
        return without(item, "id", "encrypted_content")


class SummaryAsReasoning(Rule, when=_reads_text):
    fix = "Another upstream's reasoning that has only a summary gets that summary as its text."
    effect, evidence = "dropped", "converter, live"
    symptoms = {"skipped": SILENTLY_DROPPED, "no reasoning": NO_REASONING}
    example = example("U", _SUMMARY, "A U")
    item_types = ("reasoning",)

    def repair_item(self, item: Json) -> Json:
        if text_of(item.get("content")) or is_sent_unchanged(item, self.run):
            return item
        if not (text := _reasoning_text(item, self.run)):
            return item
        if self.profile.reasoning == "content":
            is_missed = self.profile.needs_reasoning and self.run.thinking and _is_in_a_tool_loop(self.run)
            symptom = "no reasoning" if is_missed else ""
            self.run.changes.append(Change(type(self), self.run.position, "", symptom, is_refusal=is_missed))
        return _with_text(item, text)


def _is_in_a_tool_loop(run: RepairContext) -> bool:
    """Whether the current reasoning follows a result, or leads to a call."""
    at = run.position or 0
    following = (run.items[later] for later in range(at + 1, len(run.items)))
    led_to = next((item for item in following if item.get("role") != "assistant"), {})
    return led_to.get("type") in CALL_TYPES or (at > 0 and run.items[at - 1].get("type") in OUTPUT_TYPES)


class UnreadReasoning(Rule, when=lambda profile: not keeps_reasoning(profile)):
    fix = "For an upstream that refuses reasoning items, their text goes as an assistant message."
    effect, evidence = "rejected", "reports"
    symptoms = {
        "refused": "<start>item type<a>reasoning<rest>",
        "unsupported": "<start>reasoning item<a>not supported<rest>",
    }
    implies = {"refuses": {"items": ["reasoning"]}}
    example = example("U R A U", profile="ark")
    item_types = ("reasoning",)

    def repair_item(self, item: Json) -> Json | None:
        text = _reasoning_text(item, self.run) if self.profile.reasoning != "none" else ""
        ciphertext, vendor = item.get("encrypted_content"), vendor_of(item)
        may_be_own = self.profile.reads_ciphertext or vendor is None
        is_encrypted_compaction = (
            ciphertext and may_be_own and ciphertext not in self.run.foreign and not item.get("content")
        )
        is_lost = is_encrypted_compaction or (not text and has_readable_reasoning(item))
        self.note(is_precaution=self.profile.accepts("items", "reasoning"), loss="reasoning" if is_lost else None)
        return message("assistant", f"[Earlier reasoning]\n{text}") if text.strip() else None
