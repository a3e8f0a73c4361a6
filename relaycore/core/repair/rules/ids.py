"""Ids, and the names and arguments of past calls."""

from relaycore.core.repair.examples import call, example
from relaycore.core.repair.losses import has_readable_reasoning
from relaycore.core.repair.rule import Rule
from relaycore.core.repair.tools import MAX_LENGTH, ToolNames, is_valid_name
from relaycore.core.wire.item_types import type_of
from relaycore.core.wire.items import Json, digest, is_json_object, json_text, message, without

_TWIN = {**message("user", "Tidy up."), "id": "msg_1"}
_CHECKS_IDS: Json = {"id_prefixes": {"message": "msg", "function_call": "fc", "function_call_output": "fc"}}


class DuplicateId(Rule, when=lambda profile: bool(profile.id_prefixes)):
    fix = "Of two items with one id, the later loses it, or goes if the id is all that it has."
    effect, evidence = "rejected", "reports"
    symptoms = {"duplicate": "Duplicate item found with id <id>."}
    implies = _CHECKS_IDS
    example = example(_TWIN, _TWIN, profile="openai")

    def repair_item(self, item: Json) -> Json | None:
        item_id, position, first_with_id = item.get("id"), self.run.position, self.run.history_index.first_with_id
        if not item_id or position is None or (first := first_with_id.get(item_id, position)) == position:
            return item
        kind = type_of(item)
        is_only_an_id = kind == "item_reference" or (kind == "reasoning" and not item.get("encrypted_content"))
        # Other types need their id, and some share it with their call by design.
        if not (is_only_an_id or kind in self.profile.id_prefixes or kind == "agent_message"):
            return item
        is_lost = is_only_an_id and has_readable_reasoning(item) and item != self.run.items[first]
        self.note(item_id, loss="reasoning" if is_lost else None)
        return None if is_only_an_id else without(item, "id")


class ItemId(Rule, when=lambda profile: bool(profile.id_prefixes or profile.limits.id)):
    fix = "An id with the wrong prefix is left out; a `call_id` that is too long is replaced."
    effect, evidence = "rejected", "reports"
    symptoms = {"invalid": "Invalid '<path>id': <detail>"}
    implies = _CHECKS_IDS | {"limits": {"id": 64}}
    example = example("U", call(id="0c5351a3"), "O1", profile="openai")

    def repair_item(self, item: Json) -> Json:
        limit, item_id, call_id = self.profile.limits.id, item.get("id"), item.get("call_id")
        if item_id is not None:
            kind = type_of(item)
            is_too_long = limit and len(item_id) > limit and kind != "item_reference"
            if is_too_long or not item_id.startswith(self.profile.id_prefixes.get(kind, "")):
                self.note(item_id)
                item = without(item, "id")
        if limit and call_id and len(call_id) > limit:
            self.note(call_id)
            item = {**item, "call_id": f"call_{digest(call_id, 32)}"[-limit:]}
        return item


class CallName(Rule, when=lambda profile: profile.limits.name is not None and not profile.lowers_tools):
    fix = "A past call whose name is not valid, as a model sometimes writes it, gets one that is."
    effect, evidence = "rejected", "reports"
    symptoms = {"invalid": "Invalid '<path>name': <detail>", "namespace": "Invalid '<path>namespace': <detail>"}
    example = example("U", call(name="files.read"), "O1", profile="openai")
    item_types = ("function_call", "custom_tool_call", "function_call_output", "custom_tool_call_output")

    def repair_item(self, item: Json) -> Json:
        limit = self.profile.limits.name or MAX_LENGTH
        for field, symptom in (("name", "invalid"), ("namespace", "namespace")):
            name = item.get(field)
            if isinstance(name, str) and not is_valid_name(name, limit) and (name or field == "name"):
                self.note(name, symptom)
                item = {**item, field: ToolNames([], limit).flat("", name)}
        return item


class BadArguments(Rule, when=lambda profile: profile.json_arguments):
    fix = "Arguments that are no JSON object, such as those of a call that was cut off, go inside one."
    effect, evidence = "rejected", "servers, reports"
    symptoms = {
        "cut off": "Unterminated string<rest>",
        "invalid": "<start>arguments<rest>",
        "no value": "Expecting value<rest>",
        "no name": "Expecting property name<rest>",
        "ended": "<start>unexpected end of JSON input<rest>",
    }
    example = example("U", call(arguments='{"cmd": "ls /tm'), "O1", profile="generic")
    item_types = ("function_call",)

    def repair_item(self, item: Json) -> Json:
        if is_json_object(text := item.get("arguments") or ""):
            return item
        self.note(item["name"])
        return {**item, "arguments": json_text({"raw_arguments": text} if text.strip() else {})}
