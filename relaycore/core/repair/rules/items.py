"""Rules for items whose type or role the upstream does not read, or not where they stand."""

from relaycore.core.repair.examples import THOUGHT, example, selected_example
from relaycore.core.repair.losses import LossKind
from relaycore.core.repair.placeholders import (
    NOTICE_HEADING,
    as_user_message,
    is_own_notice,
    left_out,
    output_as_message,
)
from relaycore.core.repair.rule import NO_REASONING, NO_SUCH_ITEM, OMITTED, SILENTLY_DROPPED, Rule, always
from relaycore.core.repair.tools import function_call
from relaycore.core.wire.codex import METADATA
from relaycore.core.wire.item_types import (
    CALL_TYPES,
    COMPACTION_TYPES,
    INSTRUCTING_ROLES,
    OUTPUT_TYPES,
    TRIGGER,
    is_instruction,
    type_of,
)
from relaycore.core.wire.items import Json, is_text_part, json_text, message, parts_of, text_of, text_part, without
from relaycore.profiles import Profile

_WITH_RULES_OF_THEIR_OWN = {"message", "reasoning", "additional_tools", TRIGGER, *COMPACTION_TYPES}
_TEXT_FIELDS = ("content", "text", "input", "arguments", "action", "operation", "output")
_BOOKKEEPING = ("type", "id", "call_id", "status", METADATA)
_DRAWN_IMAGE = ("image_generation_call", "result")
_PLAIN_CALLS = ("function_call", "custom_tool_call")


class OwnNotice(Rule, when=always):
    fix = "A message in which the relay told the user something is not shown to the model."
    effect, evidence = "adapted", "Codex"
    example = example("U", message("assistant", f"{NOTICE_HEADING}Another model is answering."), "R A U")
    item_types = ("message",)

    def repair_item(self, item: Json) -> Json | None:
        if not is_own_notice(item):
            return item
        self.note()
        return None


class UnreadItem(Rule, when=lambda profile: profile.restricts("items")):
    fix = "An item type that the upstream skips or refuses becomes a message, a call or a setting."
    effect, evidence = "dropped", "converter, live, servers"
    symptoms = {
        "skipped": SILENTLY_DROPPED,
        "shape": "<shape>invalid input item",
        "no reasoning": NO_REASONING,
        "refused": "<start>item type<rest>",
        "unknown": "Cannot determine type of 'item'",
        "no variant": NO_SUCH_ITEM,
    }
    implies = {"refuses": {"items": ["agent_message", "configuration_update", "web_search_call", "local_shell_call"]}}
    example = example("U", {"type": "agent_message", "content": [text_part("Count the files.")]})

    @classmethod
    def acts_on(cls, kind: str, profile: Profile) -> bool:
        if kind in CALL_TYPES or kind in OUTPUT_TYPES:
            return not profile.reads_calls
        return not (kind in _WITH_RULES_OF_THEIR_OWN or profile.accepts("items", kind))

    def repair_request(self, body: Json) -> Json:
        for position in self.run.history_index.positions_of("configuration_update"):
            if "reasoning" in (item := self.run.items[position]) and not self.profile.accepts("items", item["type"]):
                update = {name: value for name, value in (item["reasoning"] or {}).items() if value is not None}
                body = {**body, "reasoning": (body.get("reasoning") or {}) | update}
        return body

    def repair_item(self, item: Json) -> Json | None:
        kind, reads_calls = type_of(item), self.profile.reads_calls
        self.note(kind, is_precaution=bool(self.run.summary) and not reads_calls, loss=_loss_as_message(item))
        if kind == "configuration_update":
            return None  # The request's `reasoning` field already carries this setting.
        if kind == "local_shell_call":
            item = function_call(item, self.run.names.flat("", "local_shell"), item.get("action"))
        elif kind == "local_shell_call_output":
            call_id = item.get("call_id") or item.get("id")
            item = {"type": "function_call_output", "call_id": call_id, "output": text_of(item.get("output"))}
        return item if kind.startswith("local_shell") and reads_calls else _as_message(item)


def _as_message(item: Json) -> Json:
    kind = type_of(item)
    if kind in _PLAIN_CALLS:
        payload = item.get("input") or item.get("arguments") or ""
        return message("user", f"[The assistant used the tool {item['name']} ({item.get('call_id')})]\n{payload}")
    if kind.removesuffix("_output") in _PLAIN_CALLS:
        return output_as_message(item)
    if kind == "agent_message":
        # Codex files a sub-agent's task under `encrypted_content` even when it is plain text.
        parts = [
            text_part(part.get("encrypted_content") or "") if part.get("type") == "encrypted_content" else part
            for part in parts_of(item.get("content"))
        ]
        return message("user", *parts)
    kept = "\n".join(filter(None, _texts_of(item)))
    return message("user", f"[{kind}]\n{kept}" if kept else left_out(f"an item of type {kind}"))


def _texts_of(item: Json) -> list[str]:
    """Return each non-empty field as text. Files and ciphertext are skipped, except for their text parts."""
    texts = []
    for name, value in without(item, *_BOOKKEEPING).items():
        if value:
            is_prose = isinstance(value, str) or (isinstance(value, list) and all(text_of([one]) for one in value))
            text = text_of(value) if is_prose else json_text(value)
            is_opaque = ";base64," in text or name == "encrypted_content" or (item.get("type"), name) == _DRAWN_IMAGE
            labelled = text if name in _TEXT_FIELDS else f"{name}: {text}"
            texts.append(text_of(value if isinstance(value, list) else None) if is_opaque else labelled)
    return texts


def _loss_as_message(item: Json) -> LossKind | None:
    kind = type_of(item)
    if kind == "item_reference":
        return "history"
    if kind == "configuration_update":  # Only its `reasoning` reaches the request.
        return "setting" if any(without(item, "reasoning", *_BOOKKEEPING).values()) else None
    if kind.removesuffix("_output") in _PLAIN_CALLS or kind == "agent_message":
        return None
    written = json_text(item)
    if "data:image/" in written or (kind == _DRAWN_IMAGE[0] and item.get(_DRAWN_IMAGE[1])):
        return "image"
    return "file" if ";base64," in written else None


class NullField(Rule):
    fix = "An item's fields that are null, as Codex writes those that reasoning lacks, are left out."
    effect, evidence = "rejected", "reports"
    symptoms = {
        "no variant": NO_SUCH_ITEM,
        "unreadable": "Could not decode the compaction blob<rest>",
        "null": "<start>invalid type: null<rest>",
    }
    example = selected_example("null-field", "U", {**THOUGHT, "encrypted_content": None}, "A U")

    def repair_item(self, item: Json) -> Json:
        if None not in item.values():
            return item
        self.note()
        return {name: value for name, value in item.items() if value is not None}


class SearchQueries(Rule):
    fix = "A web search's `query` is repeated as `queries`."
    effect, evidence = "rejected", "live"
    symptoms = {"missing": "<shape>missing field `queries`"}
    example = example("U", {"type": "web_search_call", "action": {"type": "search", "query": "pelicans"}})
    item_types = ("web_search_call",)

    def repair_item(self, item: Json) -> Json:
        action = item.get("action") or {}
        if action.get("type") != "search" or action.get("queries") is not None:
            return item
        self.note()
        return {**item, "action": {**action, "queries": [action["query"]] if action.get("query") else []}}


class LateSystem(Rule, when=lambda profile: profile.system_messages == "leading"):
    fix = "Where `system` messages are lifted to the top, which breaks the cache, later ones go as `developer`."
    effect, evidence = "adapted", "converter"
    example = example("S U R A S U", model="deepseek-v4-pro")
    item_types = ("message",)

    def repair_item(self, item: Json) -> Json:
        if item["role"] != "system":
            return item
        earlier = (self.run.items[position] for position in range(self.run.position or 0))
        if all(one.get("role") == "system" and type_of(one) == "message" for one in earlier):
            return item
        self.note()
        return {**item, "role": "developer"}


class OneSystemMessage(Rule, when=lambda profile: profile.system_messages == "one"):
    fix = "The opening instructions merge into one system message, and later ones go as headed user messages."
    effect, evidence = "rejected", "servers, reports"
    symptoms = {
        "not first": "<start>System message must be at the beginning<rest>",
        "first only": "<start>system<a>must be the first<rest>",
        "several": "<start>multiple system<rest>",
        "only one": "<start>only one system<rest>",
        "late": "Unexpected role 'system' after<rest>",
    }
    example = example("D D U A D U", profile="plain")
    item_types = ("message",)

    def repair_history(self, items: list[Json]) -> list[Json]:
        leading = []
        for position, item in enumerate(items):
            if is_instruction(item) and all(map(is_text_part, parts_of(item.get("content")))):
                leading.append(position)
            elif item.get("type") != "additional_tools":
                break
        instructions = self.run.given.get("instructions")
        texts = [instructions, *(text_of(items[at].get("content")) for at in leading)]
        texts += [text_of(notice["content"]) for notice in self.run.opening]
        if any(texts):
            if len(leading) + bool(instructions) > 1:
                self.note(at=leading[-1])
            self.run.opening = [message("system", "\n\n".join(filter(None, texts)))]
        items = items.copy()
        for position in leading:
            items[position] = OMITTED
        return items

    def repair_item(self, item: Json) -> Json:
        if item["role"] not in INSTRUCTING_ROLES or any(item is one for one in self.run.opening):
            return item
        self.note()
        return as_user_message(item)

    def repair_final_request(self, body: Json) -> Json:
        return without(body, "instructions") if "instructions" in body else body


class UnreadRole(Rule, when=lambda profile: profile.restricts("roles")):
    fix = "A role that the upstream refuses becomes the other of `system` and `developer`, else a headed user message."
    effect, evidence = "rejected", "reports"
    symptoms = {"refused": "<start>role<rest>", "no variant": "<start>unknown variant `developer`<rest>"}
    implies = {"refuses": {"roles": ["developer"]}}
    example = example("S U", profile="generic", overlay={"refuses": {"roles": ["system"]}})
    item_types = ("message",)

    def repair_history(self, items: list[Json]) -> list[Json]:
        if self.run.opening and not self.profile.accepts("roles", self.run.opening[0]["role"]):
            self.note(self.run.opening[0]["role"])
        return items

    def repair_item(self, item: Json) -> Json:
        role = item["role"]
        if role not in (*INSTRUCTING_ROLES, "assistant") or self.profile.accepts("roles", role):
            return item
        self.note(role)
        for other in INSTRUCTING_ROLES if role in INSTRUCTING_ROLES else ():
            if self.profile.accepts("roles", other):
                return {**item, "role": other}
        return as_user_message(item)
