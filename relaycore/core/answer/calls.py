"""Give calls back the names and types that the client declared, in a form that it can run.

Arguments and a patch's markers are repaired only where one meaning is possible. Their content never changes.
"""

import ast
import json
import re
from decimal import Decimal
from functools import cached_property
from typing import Any

import orjson

from relaycore.core.answer.normalize import with_fields
from relaycore.core.answer.pipeline import AnswerContext, Stage
from relaycore.core.repair.rules.answers import ARGUMENT_SYNTAX, ARGUMENT_TYPE, PATCH_MARKERS, AnswerRule
from relaycore.core.repair.tools import (
    DEFAULT_NAMESPACE,
    ClientTool,
    ToolDeclaration,
    ToolNames,
    declarations,
    tool_lists,
)
from relaycore.core.wire.events import FIELD_OF_CALL, ITEM_ADDED, ITEM_DONE, payload_events
from relaycore.core.wire.items import Json, exact_json_or_none, is_json_object, value_at, without


class DeclaredTools:
    """Fits calls to the client's declared tools, which are looked up only when an answer has a call."""

    def __init__(self, context: AnswerContext) -> None:
        self._context, self.is_lowered = context, context.profile.lowers_tools

    @cached_property
    def _declared(self) -> dict[tuple[str, str], ToolDeclaration]:
        lists = tool_lists(self._context.client.request, self._context.repaired.cache.history_index)
        found = (one for tools, at in lists for one in declarations(tools, at))
        return {(one.tool.namespace or DEFAULT_NAMESPACE, one.tool.name): one for one in found}

    @cached_property
    def names(self) -> ToolNames:
        if self.is_lowered:
            return self._context.repaired.names
        return ToolNames([declared.tool for declared in self._declared.values()])

    def _schema(self, namespace: str | None, name: str) -> Json:
        """Return a tool's parameter schema, or `{}` if it has none or is not declared."""
        declared = self._declared.get((namespace or DEFAULT_NAMESPACE, name))
        return (declared.definition.get("parameters") if declared else None) or {}

    def typed_argument(self, called: str, name: str, text: str) -> Any:
        """Convert an argument that was written without a type to the type in its tool's schema."""
        tool = self.names.resolve(called)
        schema = self._schema(tool.namespace, tool.name) if tool else {}
        return _coerce_to_schema(text, value_at(schema, "properties", name), name)

    def repair(self, call: Json, *, is_counted: bool, has_flat_name: bool = False) -> Json:
        """Return the call in the form in which the client can run it."""

        def repaired(field: str, text: str, rule: AnswerRule) -> Json:
            if text == call[field] or not rule.is_on(self._context.profile):
                return call
            if is_counted:
                self._context.use(rule)
            return {**call, field: text}

        if call["type"] == "function_call":
            call = repaired("arguments", _as_object(call["arguments"]), ARGUMENT_SYNTAX)
        if has_flat_name or self.is_lowered:
            call = restore_item(call, self.names)
        if call["type"] == "function_call":
            schema = self._schema(call.get("namespace"), call["name"])
            arguments = _with_patch_as_script(_with_schema_types(call["arguments"], schema), schema)
            return repaired("arguments", arguments, ARGUMENT_TYPE)
        if call["type"] == "custom_tool_call" and call["name"] == "apply_patch":
            return repaired("input", _with_usual_markers(call["input"]), PATCH_MARKERS)
        return call


# In code mode Codex runs it although no request declares it.
_UNDECLARED_PATCH = ClientTool("", "apply_patch", "custom")


def restore_item(item: Json, names: ToolNames) -> Json:
    """Give a call the name and type that the client declared. Return the same object if nothing changes."""
    called = f"{item['namespace']}_{item['name']}" if item.get("namespace") else item["name"]
    tool = names.resolve(called) or (_UNDECLARED_PATCH if called == "apply_patch" else None)
    if tool is None:
        return item
    call = {**without(item, "namespace"), "name": tool.name}
    if tool.namespace:
        call["namespace"] = tool.namespace
    if tool.encrypted_arguments:
        call["encrypted_function_args"] = []  # Otherwise Codex passes the plain text on as ciphertext.
    if item["type"] == "function_call" and tool.kind == "custom":
        call = _retyped(call, "custom_tool_call", "ctc", input=_raw_input(item.get("arguments") or ""))
    elif item["type"] == "function_call" and tool.kind == "tool_search":
        arguments = exact_json_or_none(text := item.get("arguments") or "{}")
        arguments = arguments if isinstance(arguments, dict) else {"query": text}
        call = _retyped(without(call, "name"), "tool_search_call", "tsc", execution="client", arguments=arguments)
    return item if call == item else call


def _raw_input(arguments: str) -> str:
    """Return the text that the model meant for a custom tool or, if that is unclear, all that it wrote."""
    text = _only_value(parse_arguments(arguments))
    return _unfenced(arguments if text is None else text)


def _only_value(value: Any) -> str | None:
    """Return the arguments' only value. With a second one, such as `workdir`, unwrapping would lose it."""
    for _ in range(4):
        if not isinstance(value, dict):
            break
        if patch := patch_in_command(value):
            return patch
        given = [(key, inner) for key, inner in value.items() if inner is not None]
        if len(given) != 1:
            return None
        ((key, value),) = given
        if key == "input" and not isinstance(value, str | dict):
            return serialize_arguments(value)
        if key == "arguments" and isinstance(value, str):
            value = parse_arguments(value) or value
    return value if isinstance(value, str) else None


def _retyped(call: Json, kind: str, id_prefix: str, **fields: Any) -> Json:
    call = {**without(call, "arguments"), "type": kind, **fields}
    if call.get("id"):
        # OpenAI checks an id's prefix against its type, long after this turn.
        call["id"] = f"{id_prefix}_{call['id'].removeprefix('fc_')}"
    return call


class RestoreCalls(Stage):
    """Restores each call's declared name and type and repairs its arguments, the same way in all its events."""

    def __init__(self, tools: DeclaredTools) -> None:
        self._tools = tools
        self._added_items: dict[object, Json] = {}
        self._retyped: set[object] = set()
        """Function calls that the client sees as another type. Their input is known only once they are complete."""

    def take(self, event: Json) -> list[Json]:
        kind, index = event["type"], event.get("output_index")
        if kind == ITEM_ADDED and event["item"]["type"] in FIELD_OF_CALL:
            return [self._open(event)]
        if index not in self._added_items:
            return [event]
        if kind == ITEM_DONE:
            call = self._tools.repair(event["item"], is_counted=True)
            before = payload_events(call, event["output_index"]) if index in self._retyped else []
            return [*before, with_fields(event, {"item": call})]
        if index in self._retyped:
            return []
        field = FIELD_OF_CALL[self._added_items[index]["type"]]
        if kind != f"{field.event_prefix}.done":
            return [event]
        call = self._tools.repair({**self._added_items[index], field.name: event[field.key]}, is_counted=False)
        return [with_fields(event, {field.key: call[field.name]} | ({"name": call["name"]} if "name" in event else {}))]

    def _open(self, event: Json) -> Json:
        item = self._added_items[event["output_index"]] = event["item"]
        opening = restore_item(item, self._tools.names) if self._tools.is_lowered else item
        if opening["type"] != item["type"]:
            self._retyped.add(event["output_index"])
            opening |= {"input": ""} if "input" in opening else {}
        return with_fields(event, {"item": opening})


_FENCED = re.compile(r"\s*```[\w-]*\r?\n(.*)\n```\s*", re.DOTALL)
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|,(?=\s*[}\]])', re.DOTALL)
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,3})?")
_SCHEMA_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", Decimal: "number", type(None): "null"}
_INTEGER_ARGUMENT = re.compile(r".*_(ms|tokens|id)|limit")
"""Codex declares these arguments of its own tools as numbers, but parses them as integers."""
_WRAPPERS = ({"arguments"}, {"parameters"}, {"args"}, {"input"})
_MAX_LITERAL = 100_000


def _unique_keys(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is given twice")
    return value


# Decimals keep every digit. Strings may hold raw line ends.
READER = json.JSONDecoder(strict=False, parse_float=Decimal, parse_int=Decimal, object_pairs_hook=_unique_keys)
JSON_ERRORS = (ValueError, ArithmeticError, RecursionError)


def parse_arguments(text: str) -> Any:
    """Parse JSON without losing digits. Return None if it is invalid."""
    try:
        return READER.decode(text)
    except JSON_ERRORS:
        return None


def serialize_arguments(value: Any) -> str:
    return orjson.dumps(value, default=lambda number: orjson.Fragment(str(number))).decode()


def _unfenced(text: str) -> str:
    """Return a text without the code fence around it, if it has one."""
    return fenced[1] if (fenced := _FENCED.fullmatch(text)) else text


def _as_object(arguments: str) -> str:
    """Return the arguments as one JSON object, or unchanged if they cannot be read as one."""
    if is_json_object(arguments):
        return arguments
    if not arguments.strip():
        return "{}"
    text = _unfenced(arguments)
    text = inner if isinstance(inner := parse_arguments(text), str) else text
    value = _only_object(_STRING_OR_TRAILING_COMMA.sub(lambda found: found[1] or "", text))
    try:
        return serialize_arguments(_python_dict(text) if value is None else value)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return arguments


def _only_object(text: str) -> Json | None:
    """Return the text's one object, which may be repeated, follow `{}`, or have extra closing braces."""
    found: list[Json] = []
    rest = text.strip()
    while rest.startswith("{") and len(found) < 3:
        try:
            value, end = READER.raw_decode(rest)
        except JSON_ERRORS:
            return None
        found.append(value)
        rest = rest[end:].lstrip()
    filled = [value for value in found if value] or found
    return filled[0] if filled and not rest.strip("} \n") and all(value == filled[0] for value in filled) else None


def _python_dict(text: str) -> Json:
    # A backslash means one thing to Python, and maybe another to the model.
    if "\\" in text or len(text) > _MAX_LITERAL or not text.lstrip().startswith("{'"):
        raise ValueError("no plain literal")
    tree = ast.parse(text.strip(), mode="eval")
    if not isinstance(tree.body, ast.Dict) or re.search(r"\0\s*\0", re.sub("'[^']*'|\"[^\"]*\"", "\0", text)):
        raise ValueError("no dict, or strings that Python would join")
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict) and len({ast.literal_eval(key) for key in node.keys if key}) < len(node.keys):
            raise ValueError("a key is given twice")
    return dict(ast.literal_eval(tree))


def _with_schema_types(arguments: str, schema: Json) -> str:
    given = parse_arguments(arguments)
    if not isinstance(given, dict) or not schema:
        return arguments
    value = _coerce_to_schema(_unwrap_arguments(given, schema), schema)
    return arguments if repr(value) == repr(given) else serialize_arguments(value)


def _unwrap_arguments(arguments: Json, schema: Json) -> Json:
    required, properties = schema.get("required"), schema.get("properties")
    if set(arguments) not in _WRAPPERS or not required:
        return arguments
    if not isinstance(required, list) or not isinstance(properties, dict):
        return arguments
    ((name, inner),) = arguments.items()
    inner = parse_arguments(inner) if isinstance(inner, str) else inner
    is_wrapper = name not in properties and isinstance(inner, dict) and all(str(key) in inner for key in required)
    return inner if is_wrapper else arguments


def _coerce_to_schema(value: Any, schema: Any, name: str = "") -> Any:
    """Convert the value of the argument `name` to the types that its schema asks for."""
    if not isinstance(schema, dict):
        return value
    schema = _only_branch(schema)
    given = schema.get("type")
    allowed = {str(kind) for kind in (given if isinstance(given, list) else [given]) if kind}
    if allowed == {"number"} and _INTEGER_ARGUMENT.fullmatch(name):
        allowed = {"integer"}
    if allowed and _SCHEMA_TYPES.get(type(value)) not in allowed:
        value = _convert(value, allowed)
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        return {key: _coerce_to_schema(inner, properties.get(key), key) for key, inner in value.items()}
    return [_coerce_to_schema(inner, schema.get("items")) for inner in value] if isinstance(value, list) else value


def _only_branch(schema: Json) -> Json:
    """Return the non-null branch of an optional argument's schema."""
    branches = schema.get("anyOf") or schema.get("oneOf")
    if "type" in schema or not isinstance(branches, list):
        return schema
    others = [branch for branch in branches if branch != {"type": "null"}]
    return others[0] if len(others) == 1 and isinstance(others[0], dict) else schema


def _convert(value: Any, allowed: set[str]) -> Any:
    parsed = value
    if isinstance(value, str):
        text = value.strip()
        parsed = parse_arguments(text.lower() if text in ("True", "False") else text)
    if isinstance(parsed, Decimal) and _NUMBER.fullmatch(str(parsed)):
        if "integer" in allowed and parsed == parsed.to_integral_value() and parsed.adjusted() < 20:
            return Decimal(int(parsed))
        if allowed - {"null"} == {"string"} and str(value).isdigit():
            return str(value)
    return parsed if parsed is not None and _SCHEMA_TYPES.get(type(parsed)) in allowed else value


_BEGIN, _END = "*** Begin Patch", "*** End Patch"
_DELIMITER = "END_OF_THE_PATCH"
_BEGINNING = re.compile(r"\s*\*{2,4} ?begin patch[ *:]*\r?", re.IGNORECASE)
_ENDING = re.compile(r"\*{2,4} ?end(?: of)? patch[ *]*\r?", re.IGNORECASE)
_FILE = re.compile(r"\*\*\* (?:(?:Add|Update|Delete) File|Move to): .+")


def _with_usual_markers(patch: str) -> str:
    """Normalize a patch's first and last lines. One with no end marker may be truncated, and is left alone."""
    text = _unfenced(patch)
    lines = text.strip().split("\n")
    first, last = 0, len(lines)
    while first < last and _BEGINNING.fullmatch(lines[first]):
        first += 1
    while first < last and _ENDING.fullmatch(lines[last - 1]):
        last -= 1
    body = lines[first:last]
    if last == len(lines) or not body or not _FILE.fullmatch(body[0]):
        return patch
    if first and lines[0].rstrip().endswith(" ***"):  # Then a file line's trailing stars are not part of its name.
        body = [line.removesuffix(" ***") if _FILE.fullmatch(line) else line for line in body]
    has_one_of_each = (first, last) == (1, len(lines) - 1)
    is_usual = text is patch and has_one_of_each and (lines[0].strip(), lines[-1]) == (_BEGIN, _END)
    return patch if is_usual else "\n".join([_BEGIN, *body, _END, ""])


def patch_in_command(arguments: Any) -> str | None:
    """Return the patch of arguments that are just `{"command": ["apply_patch", PATCH]}`, or the same with `cmd`."""
    if not isinstance(arguments, dict) or len(arguments) != 1:
        return None
    return _patch_in_array(arguments.get("command", arguments.get("cmd")))


def _with_patch_as_script(arguments: str, schema: Json) -> str:
    """Write `"cmd": ["apply_patch", PATCH]` as a here-document, for a tool that takes its command as a string."""
    given = parse_arguments(arguments) if "apply_patch" in arguments else None
    if not isinstance(given, dict) or not (patch := _patch_in_array(given.get("cmd"))):
        return arguments
    if value_at(schema, "properties", "cmd", "type") != "string" or _DELIMITER in patch:
        return arguments
    return serialize_arguments(given | {"cmd": f"apply_patch <<'{_DELIMITER}'\n{patch.strip()}\n{_DELIMITER}"})


def _patch_in_array(command: Any) -> str | None:
    match command:
        case ["apply_patch", str(patch)] if _BEGINNING.match(patch):
            return patch
    return None
