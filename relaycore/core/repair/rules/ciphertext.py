"""What only one upstream or account can read: encrypted reasoning, compactions and sub-agents' tasks."""

from relaycore.core.repair.compaction import may_open_compaction
from relaycore.core.repair.examples import THOUGHT, example
from relaycore.core.repair.losses import LossKind, has_readable_reasoning
from relaycore.core.repair.placeholders import left_out
from relaycore.core.repair.rule import NO_REASONING, SILENTLY_DROPPED, Rule, always
from relaycore.core.wire.ciphertext import (
    ciphertext_of,
    is_deepseek_ciphertext,
    is_envelope,
    is_signed,
    make_envelope,
    open_envelope,
)
from relaycore.core.wire.item_types import COMPACTION_TYPES, TRIGGER, is_from_model, may_be_from_model
from relaycore.core.wire.items import OPENAI_CIPHERTEXT_PREFIX, Json, message, parts_of, text_part, without

_UNVERIFIED = "The encrypted content<rest>"
_ENCRYPTED = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAAAexample"}
_TASK = {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Count the files."}]}


class Envelope(Rule, when=always):
    fix = "A summary in the relay's envelope becomes a user message."
    effect, evidence = "dropped", "converter, reports"
    symptoms = {"skipped": SILENTLY_DROPPED, "unverified": _UNVERIFIED, "no reasoning": NO_REASONING}
    example = example("U", {"type": "compaction", "encrypted_content": make_envelope("We chose blue.")})
    item_types = tuple(COMPACTION_TYPES)

    def repair_item(self, item: Json) -> Json:
        if (summary := open_envelope(item.get("encrypted_content") or "")) is None:
            return item
        self.note()
        return message("user", f"[Summary of the conversation so far]\n{summary}")


class Sealed(Rule, when=always):
    fix = "An encrypted compaction or sub-agent task that cannot be recovered leaves a notice."
    effect, evidence, warning = "lost", "reports", "{} is sealed and was left out"
    symptoms = {"unreadable": "only the account that encrypted it can read it", "no reasoning": NO_REASONING}
    example = example("U", {"type": "compaction", "encrypted_content": "gAAAAAexample"})
    item_types = (*COMPACTION_TYPES, "agent_message")

    def repair_item(self, item: Json) -> Json:
        if item["type"] == "agent_message":
            parts = parts_of(item.get("content"))
            opened = [self.readable_part(part) for part in parts]
            return item if opened == parts else {**item, "content": opened}
        ciphertext = ciphertext_of(item)
        is_readable = ciphertext not in self.run.foreign and may_open_compaction(item, self.run.given, self.profile)
        if (is_readable and not is_envelope(ciphertext)) or open_envelope(ciphertext) is not None:
            return item
        self.note("a compaction", loss="history")
        return message(
            "user",
            "[relaycore: earlier work in this thread was compacted into a form that this model cannot read. "
            "Tell the user so, and check the workspace before relying on anything from before this point.]",
        )

    def readable_part(self, part: Json) -> Json:
        """Return the part, or a notice if it is ciphertext that the upstream cannot read."""
        text = part.get("encrypted_content") or ""
        can_open = self.profile.reads_ciphertext and text not in self.run.foreign
        is_readable = can_open and self.profile.accepts("items", "agent_message")
        is_encrypted_compaction = text.startswith(OPENAI_CIPHERTEXT_PREFIX)
        if not is_encrypted_compaction or (is_readable and self.profile.accepts("parts", part["type"])):
            return part
        self.note("a message from another agent", loss="text")
        return text_part(left_out("an encrypted message") + " Ask its sender to repeat it another way.")


class PlainTask(Rule, when=lambda profile: profile.accepts("items", "agent_message")):
    fix = "A sub-agent's plain-text task moves out of its `encrypted_content` part."
    effect, evidence = "rejected", "Codex, reports"
    symptoms = {"unverified": _UNVERIFIED}
    example = example("U", _TASK, profile="openai")
    item_types = ("agent_message",)

    def repair_item(self, item: Json) -> Json:
        parts = parts_of(item.get("content"))
        if not any(map(_is_plain_task, parts)):
            return item
        self.note()
        opened = [text_part(part.get("encrypted_content") or "") if _is_plain_task(part) else part for part in parts]
        return {**item, "content": opened}


def _is_plain_task(part: Json) -> bool:
    text = part.get("encrypted_content") or ""
    return part.get("type") == "encrypted_content" and not text.startswith(OPENAI_CIPHERTEXT_PREFIX)


class ForeignReasoning(Rule, when=lambda profile: profile.reads_ciphertext and profile.accepts("items", "reasoning")):
    fix = "Reasoning from another upstream or account is left out whole."
    effect, evidence = "rejected", "reports"
    symptoms = {
        "has text": "Invalid '<path>content': array too long.",
        "unverified": _UNVERIFIED,
        "unknown id": "Item with id '<id>' not found.",
        "reworded": "The upstream could not validate encrypted continuation context.",
        "invalid id": "Invalid '<path>id': <detail>",
    }
    implies = {"reasoning": "ciphertext"}
    example = example("U", THOUGHT, "C1 O1", profile="openai")
    item_types = ("reasoning",)

    def repair_item(self, item: Json) -> Json | None:
        ciphertext, has_text = item.get("encrypted_content") or "", bool(item.get("content"))
        if ciphertext.startswith(OPENAI_CIPHERTEXT_PREFIX):
            is_foreign = False
        elif ciphertext:
            is_foreign = has_text or is_signed(item) or is_deepseek_ciphertext(ciphertext)
        else:
            is_stored = self.run.given.get("store") is not False and self.profile.stores_responses
            is_foreign = has_text or not is_stored or not (item.get("id") or "").startswith("rs")
        if is_foreign or ciphertext_of(item) in self.run.foreign:
            symptom = "unverified" if ciphertext else "unknown id"
            loss: LossKind | None = "reasoning" if has_readable_reasoning(item) else None
            self.note(item.get("id") or "", "has text" if has_text else symptom, loss=loss)
            return None
        if has_text:
            self.note("its text", loss="reasoning")
            return without(item, "content")
        return item


class BrokenPair(Rule, when=lambda profile: profile.reads_ciphertext):
    fix = "When reasoning and the item after it are parted, the one that stays loses its id."
    effect, evidence = "rejected", "reports"
    symptoms = {
        "parted": "Item '<id>' of type '<type>' was provided without its required <other> item",
        "also a repeat": "Duplicate item found with id <id>.",
    }
    example = example("U", _ENCRYPTED, "U", profile="openai")

    def repair_item(self, item: Json) -> Json | None:
        run = self.run
        if run.position is None:
            return item
        if run.position and run.items[run.position - 1].get("type") == "reasoning":
            is_gone = run.previous is None or run.previous.get("type") != "reasoning"
            run.follows_lost_reasoning = is_gone or (run.follows_lost_reasoning and "id" not in (run.previous or ()))
        if item.get("type") == "reasoning":
            if not item.get("id") or _is_followed_by_model(run.items, run.position):
                return item
            self.note(item["id"], loss=None if item.get("encrypted_content") else "reasoning")
            return without(item, "id") if item.get("encrypted_content") else None
        if run.follows_lost_reasoning and item.get("type") != TRIGGER:
            run.follows_lost_reasoning = is_from_model(item)
            if run.follows_lost_reasoning and item.get("id"):
                self.note(item["id"])
                return without(item, "id")
        return item


def _is_followed_by_model(items: list[Json], position: int) -> bool:
    """Whether the model said or did anything after the reasoning at this position."""
    while position < len(items) and items[position].get("type") == "reasoning":
        position += 1
    if position == len(items):
        return False
    following = items[position]
    is_rewritten = following.get("type") in COMPACTION_TYPES and is_envelope(ciphertext_of(following))
    return may_be_from_model(following) and not is_rewritten
