"""Rules that apply only to Chat Completions and Messages."""

import re
from itertools import groupby

from relaycore.core.repair.examples import THOUGHT, call, example, example_in, output
from relaycore.core.repair.losses import LossKind, has_readable_reasoning, losses_of_edit
from relaycore.core.repair.rule import RepairContext, Rule, always
from relaycore.core.wire.ciphertext import ReasoningEnvelopes
from relaycore.core.wire.item_types import is_from_model
from relaycore.core.wire.items import Json, digest, effort_of, input_items, message, without
from relaycore.profiles import Profile
from relaycore.profiles.layers import SMALLEST_BUDGET, UNFIT_SETTINGS
from relaycore.profiles.paths import ABSENT, edited, parse_path

CHAT, MESSAGES, BOTH = ("chat",), ("messages",), ("chat", "messages")

_UNKNOWN_FIELD = {
    "unsupported": "<start>{}' is unsupported<rest>",
    "not supported": "<start>{}' is not supported<rest>",
    "extra": "<start>{}: Extra inputs are not permitted<rest>",
    "unknown": "<start>unknown <noun>{}'<rest>",
    "unknown to JSON": '<start>unknown <noun>{}"<rest>',
    "unknown to serde": "<start>unknown field `{}`<rest>",
    "unsupported first": "<start>unsupported parameter<noun>{}<rest>",
    "unexpected": "<start>'{}' was unexpected<rest>",
    "keyword": "<start>unexpected keyword argument '{}'<rest>",
    "unrecognized": "<start>unrecognized <noun>{}<rest>",
}
_HIGH_EFFORT = {"effort": "high"}


def _refusals_of(field: str) -> dict[str, str]:
    """Return the ways in which servers report this field as unknown."""
    return {f"{field}, {case}": wording.format(field) for case, wording in _UNKNOWN_FIELD.items()}


# These rules choose between encodings. They have no hooks: the dialects check which of them are on.
class CompletionTokens(Rule):
    fix = "The limit on output goes as `max_completion_tokens`."
    effect, evidence, apis = "rejected", "reports", CHAT
    symptoms = {"use the other": "<start>max_tokens<between>max_completion_tokens<rest>"} | _refusals_of("max_tokens")
    example = example_in("chat", "U", select="completion-tokens", max_output_tokens=100)


class NoStreamOptions(Rule):
    fix = "Usage is not asked for with `stream_options`."
    effect, evidence, apis = "rejected", "reports", CHAT
    symptoms = {"named": "<start>stream_options<rest>", "its field": "<start>include_usage<rest>"}
    example = example_in("chat", "U", select="no-stream-options", stream=True)


class NoStoreField(Rule):
    fix = "`store: false` is not sent to a server that has no such store."
    effect, evidence, apis = "rejected", "reports", CHAT
    symptoms = _refusals_of("store")
    example = example_in("chat", "U", select="no-store-field", store=False)


class RenamedReasoning(Rule):
    fix = "Reasoning that another upstream wrote goes as `reasoning`."
    effect, evidence, apis = "rejected", "reports", CHAT
    symptoms = _refusals_of("reasoning_content")
    example = example_in("chat", "U R A U", select="renamed-reasoning")


class UnsignedCall(Rule):
    fix = "Calls that Gemini did not sign get the value that it takes in place of a signature."
    effect, evidence, apis = "rejected", "docs, reports", CHAT
    symptoms = {"missing": "<start>missing a thought_signature<rest>"}
    example = example_in("chat", "U C1 O1", select="unsigned-call")


class AdaptiveThinking(Rule):
    fix = "The effort goes as `output_config.effort`, with adaptive thinking."
    effect, evidence, apis = "rejected", "docs, reports", MESSAGES
    symptoms = {"no budget": "<start>thinking.type.enabled<quote> is not supported<rest>"}
    example = example_in("messages", "U", select="adaptive-thinking", reasoning=_HIGH_EFFORT)

    @classmethod
    def is_used(cls, profile: Profile) -> bool:
        return cls.is_on(profile) and not ThinkingBudget.is_on(profile)


class ThinkingBudget(Rule):
    fix = "The effort goes as a budget of tokens, even where `adaptive-thinking` is selected."
    effect, evidence, apis = "rejected", "reports", MESSAGES
    symptoms = {"not adaptive": "<start>adaptive<between> is not supported<rest>"}
    example = example("U", profile="anthropic", overlay={"select": ["thinking-budget"]}, reasoning=_HIGH_EFFORT)


class BoundThinking(Rule):
    fix = "Claude is asked to pass over thinking that it wrote under other tools or earlier messages."
    effect, evidence, apis = "rejected", "docs", MESSAGES
    implies = {"select": ["adaptive-thinking"]}
    symptoms = {"bound": "<start>Invalid `signature` in `thinking` block. The block is bound to a different<rest>"}
    example = example("U", profile="anthropic", overlay={"select": ["bound-thinking"]})


_ENCODING_RULES = (
    *(CompletionTokens, NoStreamOptions, NoStoreField, RenamedReasoning, UnsignedCall),
    *(AdaptiveThinking, ThinkingBudget, BoundThinking),
)
_NOT_OF_A_FUNCTION = ("allowed_callers", "async", "output_schema")
_TOOL_USE_ID = re.compile(r"[a-zA-Z0-9_-]+")


def _is_own(reasoning: Json, run: RepairContext) -> bool:
    return ReasoningEnvelopes(run.origin, run.profile.api, run.given["model"]).open(reasoning) is not None


def _note_withheld(rule: Rule, item: Json) -> None:
    symptom = "signature" if rule.profile.api == "messages" else ""
    rule.note(symptom=symptom, loss="reasoning" if has_readable_reasoning(item) else None)


class UnfitSetting(Rule, when=always):
    fix = "A setting that the upstream's protocol lacks is left out."
    effect, evidence, apis = "adapted", "docs", BOTH
    example = example_in("chat", "U", truncation="auto")

    def repair_tool(self, definition: Json) -> Json:
        unfit = [name for name in _NOT_OF_A_FUNCTION if name in definition]
        for name in unfit:
            self.note(f"tools[].{name}", loss="tool" if definition[name] else None)
        return without(definition, *unfit) if unfit else definition

    def repair_final_request(self, body: Json) -> Json:
        for rule in _ENCODING_RULES:
            self.run.try_rule(rule, None, is_precaution=True)
        paths = UNFIT_SETTINGS[self.profile.api]
        if self.profile.api == "messages" and _has_no_room_to_think(body, self.profile):
            paths += ("reasoning.effort",)
        for path in paths:
            group, _, name = path.rpartition(".")
            if name in (holder := (body.get(group) or {}) if group else body):
                self.note(path, loss=_loss_without(path, holder[name]))
                body = edited(body, parse_path(path), lambda _: ABSENT)
        return body


def _loss_without(path: str, value: object) -> LossKind | None:
    if path == "prompt_cache_retention":  # It changes no answer, but a longer one changes the bill.
        return None if value in (None, "in_memory", "in-memory") else "setting"
    return min(losses_of_edit(path.split("."), value), default=None)


def _has_no_room_to_think(body: Json, profile: Profile) -> bool:
    limit = body.get("max_output_tokens") or profile.messages.max_tokens
    return limit <= SMALLEST_BUDGET and effort_of(body) != "none" and not AdaptiveThinking.is_used(profile)


class OutputLimit(Rule, when=always):
    fix = "A request with no limit on its output gets the profile's, since Messages needs one."
    effect, evidence, apis = "adapted", "docs", MESSAGES
    example = example_in("messages", "U")

    def repair_request(self, body: Json) -> Json:
        """Set the limit here and not in the dialect, so that `clamp` and healing can lower it."""
        if body.get("max_output_tokens") is not None:
            return body
        self.note()
        return {**body, "max_output_tokens": self.profile.messages.max_tokens}


class ForeignSignature(Rule, when=always):
    fix = "Reasoning loses what another upstream signed or encrypted."
    effect, evidence, apis = "adapted", "docs", BOTH
    example = example_in(
        "chat", "U", {**THOUGHT, "encrypted_content": ReasoningEnvelopes("", "messages", "other").seal({})}, "A U"
    )
    item_types = ("reasoning",)

    def repair_item(self, item: Json) -> Json | None:
        if not item.get("encrypted_content") or _is_own(item, self.run):
            return item
        self.note()
        return without(item, "encrypted_content") if item.get("content") else None


class OthersReasoning(Rule, when=lambda profile: profile.api == "messages" and not profile.needs_reasoning):
    fix = "Reasoning that another upstream wrote is left out, for one that takes only its own."
    effect, evidence, apis = "rejected", "docs, reports", BOTH
    symptoms = RenamedReasoning.symptoms | {
        "signature": "<start>Invalid `signature` in `thinking` block<rest>",
        "renamed, unsupported": "<start>reasoning' is unsupported<rest>",
        "renamed, extra": "<start>].reasoning: Extra inputs are not permitted<rest>",
        "renamed, unknown": "<start>unknown <noun>].reasoning<rest>",
        "renamed, unknown name": '<start>unknown name "reasoning"<rest>',
    }
    example = example_in("messages", "U R A U")
    item_types = ("reasoning",)

    def repair_item(self, item: Json) -> Json | None:
        if _is_own(item, self.run):
            return item
        _note_withheld(self, item)
        return None


class RefusedReasoning(Rule):
    fix = "All reasoning is left out, for an upstream that refuses even its own, or its own signatures."
    effect, evidence, apis = "rejected", "reports", BOTH
    symptoms = OthersReasoning.symptoms | {
        "redacted": "<start>Invalid `data` in `redacted_thinking` block<rest>",
        "modified": "<start>blocks in the latest assistant message cannot be modified<rest>",
        "corrupted": "<start>Corrupted thought signature<rest>",
        "not valid": "<start>Thought signature is not valid<rest>",
    }
    example = example_in("chat", "U R A U", select="refused-reasoning")
    item_types = ("reasoning",)

    def repair_item(self, item: Json) -> None:
        _note_withheld(self, item)


class ToolUseId(Rule, when=always):
    fix = "A `call_id` with anything but letters, digits, `_` and `-` is replaced."
    effect, evidence, apis = "rejected", "docs, reports", MESSAGES
    symptoms = {"pattern": "<start>tool_use.id: String should match pattern<rest>"}
    example = example_in("messages", "U", call("functions.shell:0"), output("functions.shell:0"))

    def repair_item(self, item: Json) -> Json:
        if not (call_id := item.get("call_id")) or _TOOL_USE_ID.fullmatch(call_id):
            return item
        self.note(call_id)
        return {**item, "call_id": f"call_{digest(call_id, 24)}"[-(self.profile.limits.id or 0) :]}


class LoneReasoning(Rule, when=always):
    fix = "Reasoning that led to nothing is followed by a notice, since it cannot be a message alone."
    effect, evidence, apis = "rejected", "converter, reports", BOTH
    symptoms = {"last block": "<start>final block in an assistant message cannot be `thinking`<rest>"}
    example = example_in("chat", "U R U")

    def repair_ordered_items(self, items: list[Json]) -> list[Json]:
        repaired: list[Json] = []
        for _, group in groupby(items, is_from_model):
            repaired += (together := list(group))
            # In Chat a signature may follow the text, and is a field of the same message.
            ending = together if self.profile.api == "chat" else together[-1:]
            if all(item.get("type") == "reasoning" for item in ending):
                self.note()
                repaired.append(message("assistant", "[relaycore: this answer was interrupted.]"))
        return repaired


class UserAfterTool(Rule):
    fix = "A short assistant message stands between tools' results and the next user message."
    effect, evidence, apis = "rejected", "reports", CHAT
    symptoms = {"order": "<start>Unexpected role 'user' after role 'tool'<rest>"}
    example = example_in("chat", "U C1 O1 U", select="user-after-tool")

    def repair_ordered_items(self, items: list[Json]) -> list[Json]:
        repaired: list[Json] = []
        for item in items:
            if item.get("role") == "user" and repaired and repaired[-1].get("type") == "function_call_output":
                self.note()
                repaired.append(message("assistant", "I have the results."))
            repaired.append(item)
        return repaired


class ClosingMessage(Rule, when=always):
    fix = "A history that does not end with the user or a tool gets a closing message, or it would be a prefill."
    effect, evidence, apis = "rejected", "docs, Mistral's validator", BOTH
    symptoms = {
        "prefill": "<start>does not support assistant message prefill<rest>",
        "last role": "<start>Expected last role User or Tool<rest>",
    }
    example = example_in("messages", "U A")

    def repair_final_request(self, body: Json) -> Json:
        items = input_items(body)
        last = next((item for item in reversed(items) if item.get("role") != "system"), None)
        if last and not is_from_model(last):
            return body
        self.note()
        return {**body, "input": [*items, message("user", "Go on.")]}


class UnthoughtTurn(Rule):
    fix = "Thinking is off until the user speaks, if the calls since the user last did began with none."
    effect, evidence, apis = "rejected", "reports", MESSAGES
    symptoms = {"expected": "<start>Expected `thinking` or `redacted_thinking`, but found<rest>"}
    example = example_in("messages", "U C1 O1", select="unthought-turn", reasoning=_HIGH_EFFORT)

    def repair_final_request(self, body: Json) -> Json:
        first: Json | None = None
        is_users = False
        for item in reversed(input_items(body)):
            # What the user says after a result shares its message, and does not end the turn.
            if is_users and is_from_model(item):
                break
            is_users = item.get("role") == "user"
            first = item if is_from_model(item) else first
        effort = effort_of(body) or "none"
        if first is None or first.get("type") == "reasoning" or effort == "none":
            return body
        self.note(loss="effort")
        return {**body, "reasoning": {**body["reasoning"], "effort": "none"}}
