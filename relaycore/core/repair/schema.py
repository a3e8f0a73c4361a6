"""Repair a tool's JSON Schema so that a strict validator, such as DeepSeek's, accepts it.

A keyword that cannot be repaired moves into the description, where the model still reads it.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from orjson import Fragment

from relaycore.core.wire.items import Json, json_text, object_at, without

_TYPES = {"object", "array", "string", "number", "integer", "boolean", "null"}
_TYPE_ALIASES = {"dict": "object", "list": "array", "str": "string", "float": "number", "int": "integer"}
_TYPE_ALIASES |= {"bool": "boolean", "none": "null"}
_DRAFTS = re.compile(r"https?://json-schema\.org/(draft-07|draft/2019-09|draft/2020-12)/schema#?")

_ONE_SCHEMA = {"items", "additionalProperties", "additionalItems", "unevaluatedProperties", "unevaluatedItems"}
_ONE_SCHEMA |= {"contains", "propertyNames", "not", "if", "then", "else", "contentSchema"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}

_STRICT_KEYWORDS = {"type", "description", "title", "enum", "const", "default", "properties", "required", "items"}
_STRICT_KEYWORDS |= {"additionalProperties", "anyOf", "$schema", "$defs", "$ref", "pattern", "format", "multipleOf"}
_STRICT_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_STRICT_FORMATS = (None, "email", "hostname", "ipv4", "ipv6", "uuid")

# References that point at references can double a schema at every step.
_MAX_INLINED = 100

_ESCAPE = re.compile(r"\\([pP]\{[A-Z][a-z]?\}|[^\w]|[_dDwWsSfnrtv]|x[0-9a-fA-F]{2}|u(?![dD])[0-9a-fA-F]{4})")
_CLASS = re.compile(r"\[\^?[^]^][^]]*\]")
_COUNT_OR_BOUNDARY = re.compile(r"\{\d{1,4}(,\d{0,4})?\}|\\[bB](?![*+?{])")
_ONLY_IN_PYTHON = re.compile(r"[\\{[]|\(\?[aL#(]|\(\?:\)|\(\?<?[=!].*\)[*+?]")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value) and len(set(value)) == len(value)


def is_portable_pattern(value: Any) -> bool:
    """Whether DeepSeek's regex engine will accept a pattern: it compiles in Python and uses only shared syntax."""
    if not isinstance(value, str):
        return False
    outline = _CLASS.sub(lambda found: "[" if "\\" in found[0] else "x", _ESCAPE.sub("x", value))
    if _ONLY_IN_PYTHON.search(_COUNT_OR_BOUNDARY.sub("+", outline)):
        return False
    as_python = re.sub(r"\\[pP]\{\w+\}", r"\\w", re.sub(r"\(\?<(?=\w)", "(?P<", value))
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(as_python)
    except (re.error, OverflowError, RecursionError):
        return False
    return True


def _each(check: Callable[[Any], bool], keywords: str) -> dict[str, Callable[[Any], bool]]:
    return dict.fromkeys(keywords.split(), check)


_VALID: dict[str, Callable[[Any], bool]] = {
    **_each(lambda value: isinstance(value, str), "title description format $comment contentEncoding contentMediaType"),
    **_each(lambda value: isinstance(value, bool), "uniqueItems deprecated readOnly writeOnly"),
    **_each(lambda value: isinstance(value, list), "enum examples"),
    **_each(lambda value: type(value) in (int, float, Fragment), "minimum maximum exclusiveMinimum exclusiveMaximum"),
    **_each(
        lambda value: _is_number(value) and value >= 0 and value == int(value),
        "minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains",
    ),
    **_each(lambda value: isinstance(value, dict | bool), " ".join(_ONE_SCHEMA)),
    **_each(lambda value: isinstance(value, list) and bool(value), " ".join(_SCHEMA_LISTS)),
    **_each(lambda value: isinstance(value, dict), " ".join(_SCHEMA_MAPS)),
    **_each(lambda value: isinstance(value, dict) and all(map(_is_names, value.values())), "dependentRequired"),
    **_each(lambda value: isinstance(value, dict) and all(map(_is_names, value.values())), "dependencies"),
    # These move the base of references, which are checked against the root alone.
    **_each(lambda value: False, "$id $anchor $dynamicRef $dynamicAnchor $recursiveRef $recursiveAnchor $vocabulary"),
    "$schema": lambda value: isinstance(value, str) and bool(_DRAFTS.fullmatch(value)),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "pattern": is_portable_pattern,
    "patternProperties": lambda value: isinstance(value, dict) and all(map(is_portable_pattern, value)),
    "required": _is_names,
}


def repair_schema(schema: Json) -> Json:
    """Return a valid object schema. Key order is kept, because it is part of the cached prompt."""
    repaired: Json = _repair(schema, schema)
    if repaired.get("type") != "object":
        repaired["type"] = "object"
    # A repair can remove the target of a reference, so repeat until nothing changes.
    return schema if repaired == schema else repair_schema(repaired)


def fits_strict_mode(schema: Any, may_be_empty: bool = False) -> bool:
    """Whether DeepSeek's strict mode is known to accept a schema. `may_be_empty` allows a root with no properties."""
    if not isinstance(schema, dict) or schema.get("type") != "object" or _repair(schema, schema) != schema:
        return False
    return all(_is_strict(node, may_be_empty and node is schema) for node in _subschemas(schema))


def _is_strict(node: Any, may_be_empty: bool) -> bool:
    if not isinstance(node, dict) or node.keys() - _STRICT_KEYWORDS or node.get("format") not in _STRICT_FORMATS:
        return False
    if "anyOf" in node or "$ref" in node:
        return "type" not in node and node.get("$ref", "#/$defs/").rpartition("/")[0] == "#/$defs"
    if node.get("type") == "object":
        properties = node.get("properties") or {}
        closed = node.get("additionalProperties") is False and set(node.get("required", ())) == set(properties)
        return closed and (may_be_empty or bool(properties))
    if node.get("type") == "array":
        return "items" in node
    return "type" in node and {"object", "array"}.isdisjoint(node["type"])


def has_null_type(schema: Json) -> bool:
    return any(isinstance(node, dict) and node.get("type", "") is None for node in _subschemas(schema))


def with_object_root(schema: Json, is_accepted: Callable[[str], bool] = lambda _: False) -> Json:
    """Replace an unsupported union at the root by its branches' properties, and move it into the description."""
    for union in ("anyOf", "oneOf", "allOf"):
        if is_accepted(union) or not isinstance(forms := schema.get(union), list):
            continue
        references = [one["$ref"] for one in forms if isinstance(one, dict) and isinstance(one.get("$ref"), str)]
        branches = [*forms, *(_resolved(reference, schema) for reference in references)]
        objects = [one for one in branches if isinstance(one, dict) and isinstance(one.get("properties"), dict)]
        root = without(schema, union) | {"type": "object", "properties": _properties_of([schema, *objects])}
        needed: list[list[str]] = [
            one["required"] if _is_names(one.get("required")) else [] for one in (schema, *objects)
        ]
        holds = any if union == "allOf" else all
        shared = [name for names in needed[1:] for name in names if holds(name in other for other in needed[1:])]
        required = list(dict.fromkeys([*needed[0], *shared]))
        schema = _described(root | ({"required": required} if required else {}), {union: forms})
    return schema


def _properties_of(objects: list[Json]) -> Json:
    """Merge the objects' properties. One that they define differently, such as a discriminator, becomes a union."""
    forms: dict[str, list[Any]] = {}
    for one in objects:
        for name, form in object_at(one, "properties").items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
    return {name: found[0] if len(found) == 1 else _any_of(found) for name, found in forms.items()}


def _any_of(forms: list[Any]) -> Json:
    tags = [[one["const"]] if "const" in one else one.get("enum") for one in forms if isinstance(one, dict)]
    if len(tags) == len(forms) and all(map(_is_names, tags)):
        return {"type": "string", "enum": list(dict.fromkeys(value for values in tags for value in values or ()))}
    return {"anyOf": forms}


def without_keywords(schema: Json, is_accepted: Callable[[str], bool]) -> Json:
    """Remove unsupported keywords: references are inlined, and the others move into the description."""
    inlines = not all(map(is_accepted, ("$ref", "$defs", "definitions")))
    room = _MAX_INLINED

    def plain(node: Any, references: tuple[str, ...]) -> Any:
        nonlocal room
        if not isinstance(node, dict):
            return node
        if inlines and isinstance(reference := node.get("$ref"), str):
            room -= 1
            target = _resolved(reference, schema) if room > 0 and reference not in references else None
            if isinstance(target, dict):
                return plain(target | without(node, "$ref"), (*references, reference))
        kept: Json = {}
        set_aside = {}
        for keyword, value in node.items():
            if inlines and keyword in ("$defs", "definitions"):
                continue
            if not is_accepted(keyword) or (inlines and keyword == "$ref"):
                set_aside[keyword] = value
            else:
                kept[keyword] = _map_children(keyword, value, lambda child: plain(child, references))
        set_aside.pop("$schema", None)
        return _described(kept, set_aside) if is_accepted("description") else kept

    simpler: Json = plain(schema, ())
    return schema if simpler == schema else simpler


def with_one_type_each(node: Any) -> Any:
    """Reduce each union to its first branch, and move the rest into the description. References must be inlined."""
    if not isinstance(node, dict):
        return node
    for union in ("anyOf", "oneOf"):
        forms = [one for one in node[union] if isinstance(one, dict)] if isinstance(node.get(union), list) else []
        if forms:
            first = next((one for one in forms if one.get("type") != "null"), forms[0])
            return with_one_type_each(_described(first | without(node, union), {union: forms}))
    simple, set_aside = dict(node), {}
    if isinstance(kinds := node.get("type"), list) and kinds:
        simple["type"], set_aside["type"] = next((one for one in kinds if one != "null"), "null"), kinds
    if isinstance(values := node.get("enum"), list) and not all(isinstance(one, str) and one for one in values):
        set_aside["enum"] = simple.pop("enum")
    if simple.get("type") == "array":
        simple["items"] = with_one_type_each(node.get("items") or {})
    if simple.get("type") == "object" and isinstance(properties := node.get("properties") or {}, dict):
        simple["properties"] = {name: with_one_type_each(child) for name, child in properties.items()}
    return _described(simple, set_aside)


def keywords_in(schema: Any) -> Iterator[str]:
    return (keyword for node in _subschemas(schema) if isinstance(node, dict) for keyword in node)


def _subschemas(node: Any) -> Iterator[Any]:
    """Yield the node and every schema inside it."""
    yield node
    for keyword, value in node.items() if isinstance(node, dict) else ():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            value = list(value.values())
        elif keyword == "additionalProperties" and value is False:
            continue
        if keyword in _ONE_SCHEMA or keyword in _SCHEMA_LISTS or keyword in _SCHEMA_MAPS:
            for child in value if isinstance(value, list) else [value]:
                yield from _subschemas(child)


def _map_children(keyword: str, value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each schema that a keyword's value holds."""
    if keyword in _SCHEMA_LISTS and isinstance(value, list):
        return [change(child) for child in value]
    if keyword in _SCHEMA_MAPS and isinstance(value, dict):
        return {name: change(child) for name, child in value.items()}
    return change(value) if keyword in _ONE_SCHEMA else value


def _repair(node: Any, root: Json) -> Any:
    if not isinstance(node, dict):
        return node if isinstance(node, bool) else {}
    repaired, set_aside = {}, {}
    for keyword, value in _modernised(node):
        if _is_valid(keyword, value, root):
            repaired[keyword] = _map_children(keyword, value, lambda child: _repair(child, root))
        elif value is not None and keyword not in ("$schema", "$id"):
            set_aside[keyword] = value
    return _described(repaired, set_aside)


def _described(node: Json, set_aside: Json) -> Json:
    said = f"{node.get('description', '')} {json_text(set_aside)}".lstrip()
    return {**node, "description": said} if set_aside else node


def _modernised(node: Json) -> Iterator[tuple[str, Any]]:
    for keyword, value in node.items():
        if keyword == "items" and isinstance(value, list):
            yield "prefixItems", value
        elif keyword == "type" and isinstance(value, str):
            yield keyword, _TYPE_ALIASES.get(value.lower(), value.lower())
        elif keyword == "required" and isinstance(value, list):
            yield keyword, list(dict.fromkeys(name for name in value if isinstance(name, str)))
        else:
            yield keyword, value


def _is_valid(keyword: str, value: Any, root: Json) -> bool:
    if keyword == "type":
        names = [value] if isinstance(value, str) else value
        return _is_names(names) and bool(names) and _TYPES.issuperset(names)
    if keyword == "$ref":
        return isinstance(value, str) and isinstance(_resolved(value, root), dict | bool)
    return keyword not in _VALID or _VALID[keyword](value)


def _resolved(reference: str, root: Json) -> Any:
    if not re.fullmatch(r"#(/([\w$~.:@!&'()*+,;=-]|%[0-9a-fA-F]{2})*)*", reference, re.ASCII):
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        children = {str(index): child for index, child in enumerate(node)} if isinstance(node, list) else node
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        node = children.get(name) if isinstance(children, dict) else None
    return node
