"""Rules for the tools that are declared: their kinds, their number, their schemas and `strict`."""

import functools

import orjson

from relaycore.core.repair.examples import SHELL, example, selected_example
from relaycore.core.repair.rule import PLAIN_FUNCTIONS, RepairContext, Rule, always
from relaycore.core.repair.schema import (
    fits_strict_mode,
    has_null_type,
    repair_schema,
    with_object_root,
    with_one_type_each,
    without_keywords,
)
from relaycore.core.repair.tools import ClientTool
from relaycore.core.wire.item_types import CALL_TYPES, TOOL_HOLDER_TYPES
from relaycore.core.wire.items import Json, asks_for_json, loads_exactly, message, object_at, value_at

_CLOSED = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}
_WITH_FORMAT = {"type": "object", "properties": {"page": {"type": "string", "format": "uri"}}}
_LIVE_WEB = "external_web_access"
_NEEDED_TO_WORK = ("exec", "exec_command", "shell", "apply_patch", "wait", "write_stdin")
_INVALID_SCHEMA = {
    "invalid": "Invalid schema for function '<name>': <detail>",
    "not valid": "<start>parameters<a>schema<rest>",
    "input": "<start>input_schema<rest>",
    "root": "<start>root<a>object<rest>",
    "declaration": "<start>function<a>declaration<rest>",
}


def _announce_withheld(what: str, run: RepairContext) -> None:
    notice = message("developer", f"[relaycore: not available on this upstream: {what}.]")
    if notice not in run.opening:
        run.opening.append(notice)


class UnreadTool(Rule, when=always):
    fix = "A built-in tool that the upstream lacks, such as `web_search`, is left out, and the model is told."
    effect, evidence, warning = "rejected", "servers, reports", "the tool {} is not available on this upstream"
    symptoms = {"unknown": "<start>tool type<rest>", "hosted": "Hosted tool '<name>' is not supported<rest>"}
    example = example("U", tools=[SHELL, {"type": "web_search"}], profile="plain")
    item_types = TOOL_HOLDER_TYPES

    def keeps(self, definition: Json) -> bool:
        """Whether a tool is sent. If it is not, the model is told."""
        kind = definition["type"]
        # Without this field, a search that the user has kept off the live web would reach it.
        would_go_live = definition.get(_LIVE_WEB) is False and _LIVE_WEB in (self.profile.refuses.item_fields or ())
        is_accepted = self.profile.accepts("tools", kind) and not would_go_live
        if is_accepted or not self.run.is_on(UnreadTool):
            return True
        self.note(kind, loss="tool")
        _announce_withheld(f"the tool {kind}", self.run)
        return False

    def repair_item(self, item: Json) -> Json:
        """Put the repaired tools back into the item that declares them, unless tools are flattened."""
        if self.profile.lowers_tools or self.run.position not in self.run.late_tools:
            return item
        return {**item, "tools": self.run.late_tools[self.run.position].added}


class ManyTools(Rule, when=lambda profile: profile.limits.tools is not None):
    fix = "Past the limit, the last tools that the thread has not called are left out, and the model is told."
    effect, evidence, warning = "rejected", "reports", "tools were left out, to keep within the upstream's limit: {}"
    symptoms = {"too many": "Invalid 'tools': array too long."}
    example = example(
        "U", tools=[SHELL, {**SHELL, "name": "clock"}], profile="generic", overlay={"limits": {"tools": 1}}
    )

    def kept(self, tools: list[ClientTool], others: int) -> list[ClientTool]:
        """Return the tools that fit beside a number of others."""
        room = max(1, (self.profile.limits.tools or len(tools) + others) - others)
        if len(tools) <= room or not self.run.is_on(ManyTools):
            return tools
        chosen = value_at(self.run.given, "tool_choice", "name")
        called = {item.get("name") for item in self.run.items if item.get("type") in CALL_TYPES} | {*_NEEDED_TO_WORK}
        ranked = sorted(tools, key=lambda tool: (tool.name != chosen, tool.name not in called))
        names = [".".join(filter(None, tool.key)) for tool in ranked[room:]]
        self.note(_first_of(names), loss="tool")
        _announce_withheld(f"the tools {', '.join(names)}", self.run)
        withheld = set(ranked[room:])
        return [tool for tool in tools if tool not in withheld]


def _first_of(names: list[str]) -> str:
    """List as many whole names as fit a notice, and count the rest."""
    shown = names[:1]
    while len(shown) < len(names) and len(", ".join(names[: len(shown) + 1])) <= 100:
        shown.append(names[len(shown)])
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if shown != names else "")


class ToolSchema(Rule, when=lambda profile: profile.lowers_tools):
    fix = "Invalid schema keywords are corrected, or move into the description."
    effect, evidence = "rejected", "converter, live"
    symptoms = _INVALID_SCHEMA
    example = example("U", tools=[{**SHELL, "parameters": {"type": "dict", "required": None}}])

    def repair_tool(self, definition: Json) -> Json:
        if definition["type"] != "function" or (schema := definition.get("parameters")) is None:
            return definition
        if (repaired := _repaired_schema(orjson.dumps(schema))) is None:
            return definition
        is_hidden = self.run.given_type == "additional_tools"
        self.note(definition["name"], is_precaution=is_hidden and self.profile.lowers_tools)
        return {**definition, "parameters": repaired}


class NullType(Rule, when=lambda profile: not ToolSchema.is_on(profile)):
    fix = "A schema in which a `type` is null is repaired for every upstream, since gateways answer it with a bare 502."
    effect, evidence = "rejected", "reports"
    symptoms = {"none": "Invalid schema for function '<name>': <detail>"}
    example = example(
        "U", tools=[{**SHELL, "parameters": {"type": None}}], profile="openai", overlay={"select": ["null-type"]}
    )

    def repair_tool(self, definition: Json) -> Json:
        schema = definition.get("parameters")
        if not (isinstance(schema, dict) and b'"type":null' in orjson.dumps(schema) and has_null_type(schema)):
            return definition
        self.note(definition.get("name") or "")
        return {**definition, "parameters": repair_schema(schema)}


@functools.lru_cache(maxsize=1024)
def _repaired_schema(written: bytes) -> Json | None:
    """Return the repaired schema, or None if it is valid. Cached, because every turn repeats its schemas."""
    schema = loads_exactly(written)
    return None if (repaired := repair_schema(schema)) is schema else repaired


class SimpleSchema(Rule):
    fix = "Each value gets one type, and each function, object and array its description, `properties` or `items`."
    effect, evidence = "rejected", "reports"
    symptoms = _INVALID_SCHEMA | {"union": "<start>anyOf<rest>", "one of": "<start>oneOf<rest>"}
    symptoms |= {"enum": "<start>only allowed for STRING type"}
    example = selected_example("simple-schema", "U")

    def repair_tool(self, definition: Json) -> Json:
        if definition["type"] != "function":
            return definition
        schema = without_keywords(definition.get("parameters") or {"type": "object"}, lambda word: word != "$ref")
        simple = {**definition, "parameters": with_one_type_each(with_object_root(schema))}
        simple["description"] = definition.get("description") or definition["name"]
        if simple == definition:
            return definition
        self.note(definition["name"])
        return _not_strict(self, simple)


class SchemaKeyword(Rule, when=lambda profile: profile.restricts("schema_keywords")):
    fix = "A schema keyword that the upstream refuses moves into the description; references are written out."
    effect, evidence = "rejected", "reports"
    symptoms = {"refused": "Invalid schema for function '<name>': <detail>"}
    example = example(
        "U",
        tools=[{**SHELL, "parameters": _WITH_FORMAT}],
        profile="generic",
        overlay={"refuses": {"schema_keywords": ["format"]}},
    )

    def repair_tool(self, definition: Json) -> Json:
        if not isinstance(schema := definition.get("parameters"), dict):
            return definition
        is_accepted = functools.partial(self.profile.accepts, "schema_keywords")
        plain = without_keywords(with_object_root(schema, is_accepted), is_accepted)
        if plain is schema:
            return definition
        has_room = self.profile.accepts("schema_keywords", "description")
        self.note(definition.get("name") or "", loss=None if has_room else "tool")
        return _not_strict(self, {**definition, "parameters": plain})


def _not_strict(rule: Rule, definition: Json) -> Json:
    """Turn `strict` off, because strict mode needs keywords that may have been removed."""
    if not definition.get("strict"):
        return definition
    rule.note(f"strict of {definition.get('name')}", loss="setting")
    return {**definition, "strict": False}


class StrictSchema(Rule, when=lambda profile: profile.strict_tools != "any"):
    fix = "`strict` is switched off where the upstream's strict mode might refuse the schema."
    effect, evidence = "adapted", "converter"
    example = example("U", tools=[{**SHELL, "strict": True}])

    def repair_request(self, body: Json) -> Json:
        wanted = object_at(body, "text", "format")
        if not wanted.get("strict") or fits_strict_mode(wanted.get("schema")):
            return body
        self.note("text.format.strict", loss="setting")
        return {**body, "text": {**body["text"], "format": {**wanted, "strict": False}}}

    def repair_tool(self, definition: Json) -> Json:
        if not definition.get("strict") or fits_strict_mode(definition.get("parameters"), may_be_empty=True):
            return definition
        return _not_strict(self, definition)


class StrictMix(Rule, when=lambda profile: profile.strict_tools == "all_or_none"):
    fix = "`strict` is switched off on every tool if one lacks it, or if an output format is asked for."
    effect, evidence = "rejected", "converter"
    symptoms = {
        "mixed": "Cannot use strict tool with non-strict tool in the same request",
        "with a format": "response_format should not be used with tools",
    }
    implies = PLAIN_FUNCTIONS | {"strict_tools": "all_or_none"}
    example = example("U", tools=[SHELL, {**SHELL, "name": "clock", "parameters": _CLOSED, "strict": True}])

    def apply(self, body: Json) -> None:
        """Apply the rule. It runs after tools are flattened, because that can itself create the mixture."""
        lists = [self.run.tools or [], *(late.added for late in self.run.late_tools.values())]
        strict = {bool(tool.get("strict")) for tools in lists for tool in tools if "name" in tool}
        is_mixed = len(strict) > 1
        if True in strict and (is_mixed or asks_for_json(body)) and self.run.is_on(StrictMix):
            self.note("tools[].strict", "mixed" if is_mixed else "with a format", loss="setting")
            for tools in lists:
                tools[:] = [{**tool, "strict": False} if tool.get("strict") else tool for tool in tools]
