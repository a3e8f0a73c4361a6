"""Remedies for what an error names: rules whose symptom fits, fields, kinds of content and limits.

A count that the error does not state is halved until it passes. Text is cut only to a size that it states.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from relaycore.core.repair import Rule
from relaycore.core.repair.rule import PLAIN_FUNCTIONS
from relaycore.core.repair.rules import rules_for
from relaycore.core.wire.item_types import CLIENT_TOOL_TYPES, type_of
from relaycore.core.wire.items import Json, input_items, json_text
from relaycore.profiles import Profile
from relaycore.profiles.paths import ABSENT, is_field_name
from relaycore.proxy.healing.error_text import ParsedError, Place
from relaycore.proxy.healing.features import (
    CORE_ITEMS,
    PLAIN_KEYWORDS,
    Feature,
    RequestInventory,
    limit_of,
    tools_in,
    without_feature,
)
from relaycore.proxy.healing.remedy import Remedy, combined, is_restriction

NO_IMAGES: Json = {"refuses": {"parts": ["input_image"], "output_parts": ["input_image"]}}
USUAL_EFFORTS = ["low", "medium", "high"]
PLAIN_SCHEMAS: Json = {"select": ["tool-schema", "simple-schema"], "reads": {"schema_keywords": PLAIN_KEYWORDS}}
PLAIN_TOOLS: Json = PLAIN_FUNCTIONS | {"limits": {"name": 64}}

_IMAGE = r"image|vision|multi-?modal|text[- ]only|picture|图片|图像"
_LEAST_LENGTH = {"name": 16, "id": 8}
_LEAST_TEXT = 64
_LOSSLESS_LENGTH = {"name": 64, "id": 40}
_WORDS_FOR_STRINGS = {
    "description": "description",
    "arguments": r"argument",
    "output": r"output|result",
    "name": r"\bnames?\b",
    "id": r"\bids?\b|call_id",
    "text": r"\btext|message|content|instruction",
}
_ONE_BAD_IMAGE = r"\b(format|mime|media.type|webp|gif)"
_SMALLER_SIDE = 1024
_USUAL_VALUES: Json = {
    "status": "completed", "summary": [], "annotations": [], "logprobs": [], "strict": False, "detail": "auto",
    "store": False, "parallel_tool_calls": True, "partial": False, "description": "(no description)",
    "instructions": "Follow the messages.",
}  # fmt: skip
# These are also plain English, so only quotes or a word beside them make them a name.
_ORDINARY_WORDS = {
    "type", "text", "message", "function", "user", "description", "required", "properties", "items", "input", "tools",
    "model", "stream", "id", "default", "format", "not", "if", "then", "maximum", "minimum", "pattern", "status",
    "detail", "include", "context", "title", "enum", "contains", "action", "provider", "route", "stop", "system",
    "prompt",
}  # fmt: skip
_CATEGORY_NAMED_BY = {
    "roles": r"\brole",
    "tools": r"\btools?\b.{0,12}\btype|\btype.{0,30}\btools?\b|\btools? ['\"`]|['\"`] tools?\b",
    "items": r"\bitem",
    "schema_keywords": r"schema|keyword",
    "output_parts": r"\boutputs?\b",
    "parts": r"\bpart\b|content",
    "field": r"field|parameter|argument|property|\bkey\b",
}
_CATEGORY_AT = {"input[]": "items", "tools[]": "tools", "input[].output[]": "output_parts"}
_ABOUT_A_SCHEMA = r"schema|function.declaration|function.{0,20}parameters"
_ABOUT_A_BOUND = r"[<>]|between|range|at (least|most)|than|max|min|limit|exceed|too"
_ABOUT_THE_ENCODING = r"content.?encoding|zstd|gzip|utf-?8|(decod|pars)\w+ (the )?(request |json )?body|invalid json"


def body_limit_remedies(error: ParsedError, body: Json) -> Iterator[Remedy]:
    """List body limits to try after a 413. Repair meets one with the images first, then the oldest outputs."""
    size = len(json_text(body).encode())
    if stated := error.limit_below(size, 1000):
        yield Remedy({"limits": {"body_bytes": stated}}, may_cut=True)
    # A guessed limit may be far below the real one, so it applies to this thread only.
    for limit in (size * 3 // 4, size // 2, size // 4, size // 16):
        yield Remedy({"limits": {"body_bytes": max(1, limit)}}, scope="history", may_cut=True)


def _for_size_at(place: Place, error: ParsedError, sent: RequestInventory) -> Iterator[Remedy]:
    path, value = place.path, place.value
    if isinstance(value, str) and (name := limit_of(path)) and "parameters" not in path:
        yield from _shorter(name, len(value), error)
    elif isinstance(value, list) and path.endswith("tools"):
        yield from _fewer("tools", len(sent.tool_names), error)
    elif isinstance(value, list) and path == "input" and not error.mentions(f"character|bytes|string|tool|{_IMAGE}"):
        yield from _fewer("items", len(value), error)


def _for_unnamed_size(containers: list[Place], error: ParsedError, sent: RequestInventory) -> Iterator[Remedy]:
    """List the limits to try for an error that names no exact place: for the lists that it names, then by its words."""
    for place in containers:
        yield from _for_size_at(place, error, sent)
    is_of_strings = error.mentions(r"long|length|char|bytes|size|large")
    is_of_count = not is_of_strings or error.mentions(r"array|list|many|\d (tools|functions|items|messages)")
    if error.mentions(r"\b(tools|functions)\b") and is_of_count:
        yield from _fewer("tools", len(sent.tool_names), error)
    if error.mentions(r"\b(items|messages|turns|entries)\b") and is_of_count:
        yield from _fewer("items", len(input_items(sent.body)), error)
    for name, pattern in _WORDS_FOR_STRINGS.items():
        if sent.longest[name] and error.mentions(pattern) and not error.mentions("token"):
            yield from _shorter(name, sent.longest[name], error)


def _for_images(error: ParsedError, sent: RequestInventory) -> Iterator[Json]:
    if not (sent.image_urls and error.mentions(_IMAGE)) or error.mentions("detail|image_generation"):
        return
    count, longest = len(sent.image_urls), max(map(len, sent.image_urls))
    is_about_outputs = error.mentions(r"output|tool|function") or any("output" in place.path for place in error.places)
    if error.mentions(_ONE_BAD_IMAGE):
        yield {"select": ["png-or-jpeg"]}
    elif error.mentions(r"pixel|px\b|dimension|resolution|width|height|\bside") and not error.mentions(
        "small|at least"
    ):
        sides = [one for one in error.amounts if 16 <= one <= 65_536]
        areas = [int(one**0.5) for one in error.amounts if one > 65_536]
        yield {"limits": {"image_side": int(min(sides or areas or [_SMALLER_SIDE]))}}
    elif error.says_too_much and error.mentions(r"[kmg]i?b\b|bytes|size|large|big|long"):
        yield {"limits": {"image_bytes": error.limit_below(longest * 3 / 4, 500) or max(500, longest // 2)}}
        yield {"limits": {"image_side": _SMALLER_SIDE}}
    elif error.says_too_much or error.mentions(r"only (one|\d+)|single|multiple"):
        stated = 1 if error.mentions(r"\bone\b|single|multiple") else error.limit_below(count, 0)
        yield from ({"limits": {"images": fewer}} for fewer in _counts_below(count, stated))
    elif Feature("output_parts", "input_image") in sent.features and is_about_outputs:
        yield {"refuses": {"output_parts": ["input_image"]}}
    yield NO_IMAGES


def _shorter(name: str, length: int, error: ParsedError) -> Iterator[Remedy]:
    least = _LEAST_LENGTH.get(name, _LEAST_TEXT)
    stated = error.limit_below(length, least) if error.limits else None  # Ignore errors that state no limit.
    if not stated and error.mentions("byte"):  # A character may take three bytes.
        stated = min((int(one) // 3 for one in error.limits if length <= one < length * 4), default=None)
    # Shortened tool names are restored in the answer only if tools are flattened, so flatten them too.
    restores_names = PLAIN_FUNCTIONS if name == "name" else {}
    if stated and stated >= least:
        yield Remedy({"limits": {name: stated}} | restores_names, may_cut=True)
    elif name in _LOSSLESS_LENGTH:
        yield Remedy({"limits": {name: min(_LOSSLESS_LENGTH[name], max(least, length // 2))}} | restores_names)
    elif name == "text":  # This limit splits a message into parts, and loses no text.
        yield from (Remedy({"limits": {"text": size}}) for size in (length // 2, length // 8) if size >= least)


def _fewer(name: str, count: int, error: ParsedError) -> list[Remedy]:
    """List limits on the number of tools or items. Tools are counted outside their namespaces."""
    flat = PLAIN_FUNCTIONS if name == "tools" else {}
    return [Remedy(flat | {"limits": {name: fewer}}) for fewer in _counts_below(count, error.limit_below(count))]


def _counts_below(count: int, stated: int | None) -> list[int]:
    """Return the counts to try: the stated one, or else ever smaller fractions."""
    return [stated] if stated is not None else sorted({max(1, count // part) for part in (2, 4, 16)}, reverse=True)


def _category_at(path: str, holders: tuple[Json, ...]) -> str:
    """Return the category of `refuses` for the `type` or `role` at this path."""
    holder, _, name = path.rpartition(".")
    if name == "role":
        return "roles"
    return _CATEGORY_AT.get(holder, "reasoning_parts" if holders[1].get("type") == "reasoning" else "parts")


class RemedyFinder:
    """Finds the remedies for one error, from its text and the request that was refused."""

    def __init__(self, error: ParsedError, sent: RequestInventory, profile: Profile) -> None:
        self._error, self._sent, self._profile = error, sent, profile
        self._exact = [place for place in error.places if not self._is_container(place)]

    @cached_property
    def is_exact(self) -> bool:
        """Whether the error names a path in the request, or a name that cannot be ordinary prose."""
        return bool(self._exact) or any(self._sent.features_named(word.rpartition(".")[2]) for word in self._names())

    def remedies(self) -> list[Remedy]:
        """Return the remedies without duplicates, the likeliest first."""
        found: list[Remedy] = []
        for remedy in self._likeliest_first():
            if remedy.overlay and remedy not in found:
                found.append(remedy)
        return found

    def _likeliest_first(self) -> Iterator[Remedy]:
        error, sent, exact = self._error, self._sent, self._exact
        containers = [place for place in error.places if place not in exact]
        yield from map(Remedy, _for_images(error, sent))
        # In any language, a list of content types that holds only `text` leaves no room for an image.
        if sent.image_urls and error.mentions(r"content\S*type\b.*\[\W?text\W?\]"):
            yield Remedy(NO_IMAGES)
        if error.says_too_much:
            yield from (remedy for place in exact[:3] for remedy in _for_size_at(place, error, sent))
        yield from (Remedy({"select": [rule.name]}) for rule in rules_for(error.original) if self._can_select(rule))
        # A validator lists every fault at once. A long list comes from the branches of a union, and misleads.
        if 1 < len(exact) <= 6 and error.mentions("extra|unknown|unexpected|unrecognized|additional"):
            firsts = [next(filter(None, self._for_place(place)), {}) for place in exact]
            yield Remedy(combined(overlay for overlay in firsts if "drop" in overlay))
        # Each way of reading the error is less sure than the one before, and is used only if that finds nothing.
        readings: list[Iterable[Remedy]] = [
            (Remedy(overlay) for place in exact[:3] for overlay in self._for_place(place)),
            # Numeric settings come before sizes, since "too large" may describe either.
            self._for_names(word for word in error.words if type(sent.settings.get(word)) in (int, float)),
            _for_unnamed_size(containers, error, sent) if error.says_too_much else (),
            self._for_names(self._names()),
            self._for_names(word.lower() for word in error.words if self._is_used_as_name(word.lower())),
            (Remedy(overlay) for place in containers[:2] for overlay in self._for_container(place)),
        ]
        for reading in readings[:2] if error.says_too_much and exact else readings:
            if found := [remedy for remedy in reading if remedy.overlay]:
                yield from found
                break
        yield from map(Remedy, self._by_topic())

    def _can_select(self, rule: type[Rule]) -> bool:
        return self._profile.api in rule.apis and rule.name not in (*self._profile.select, *self._profile.ignore)

    def _names(self) -> list[str]:
        """Return the error's words that are quoted, or spelled like identifiers."""
        error = self._error
        return [*error.quoted, *(one for one in error.words if "_" in one or "$" in one or not one[1:].islower())]

    def _by_topic(self) -> Iterator[Json]:
        error, sent = self._error, self._sent
        names_a_tool = not set(sent.tool_names).isdisjoint(error.quoted)
        if names_a_tool or (sent.tool_names and error.mentions(_ABOUT_A_SCHEMA)):
            yield from (PLAIN_SCHEMAS, combined([PLAIN_TOOLS, PLAIN_SCHEMAS]))
        if error.mentions(r"instructions\W+(\w+ )?(required|missing)|(missing|required)[^.]{0,24}instructions"):
            yield {"fill": {"instructions": _USUAL_VALUES["instructions"]}}
        if error.mentions("without its required"):  # The item's id links it to an item that the client dropped.
            yield self._without([Feature("field", "input[].id")])
        if error.mentions(_ABOUT_THE_ENCODING) and self._profile.compression:
            yield {"compression": []}
        if error.mentions(r"\bthinking\b") and "reasoning.effort" in sent.settings:
            yield from ({"drop": ["reasoning.effort"]}, {"drop": ["reasoning"]})

    def _is_container(self, place: Place) -> bool:
        """Whether a place is a whole list, item or schema, which says less than a name in the error does."""
        last = place.path.rpartition(".")[2]
        if "parameters" in place.path:
            return Feature("schema_keywords", last) not in self._sent.features or last in ("type", "properties")
        is_list_or_element = last.endswith("[]") or last in ("input", "tools", "content", "output")
        return is_list_or_element and isinstance(place.value, dict | list)

    def _is_used_as_name(self, word: str) -> bool:
        """Whether the error uses a word as a name, and not as ordinary English."""
        nouns = "field|parameter|keyword|property|key|role|type"
        is_called_a_name = rf"({nouns}):? {word}\b|\b{word} ({nouns})\b|\b{word} is (\w+ ){{0,5}}(not|un)"
        return word not in _ORDINARY_WORDS or self._error.mentions(is_called_a_name)

    def _without(self, features: Iterable[Feature]) -> Json:
        return combined(without_feature(feature, self._sent, self._profile) for feature in features)

    def _for_names(self, words: Iterable[str]) -> Iterator[Remedy]:
        sent, settings = self._sent, self._sent.settings
        for word in dict.fromkeys(words):
            features = (
                sent.features_named(word) or sent.features_named(word.rpartition(".")[2]) or self._tools_like(word)
            )
            for category in sorted({feature.category for feature in features}, key=self._rank):
                found = [feature for feature in features if feature.category == category]
                if found[0].name in settings:
                    yield from map(Remedy, self._for_setting(found[0].name, settings[found[0].name]))
                elif category == "field":
                    yield from map(Remedy, self._for_field(found))
                else:
                    yield Remedy(self._without([*found, *self._not_allowed(category)]))
            for path, value in settings.items():
                if path != "client_metadata" and (value == word or (isinstance(value, list) and word in value)):
                    yield from map(Remedy, self._for_setting(path, value))

    def _rank(self, category: str) -> tuple[bool, bool, str]:
        """Sort the categories that a word may belong to: those that the error names first, schema keywords last."""
        is_named = category in _CATEGORY_NAMED_BY and self._error.mentions(_CATEGORY_NAMED_BY[category])
        return not is_named, category == "schema_keywords", category

    def _tools_like(self, word: str) -> list[Feature]:
        """Return the hosted tools that a word names by an older or newer name, such as `web_search_preview`."""
        hosted = [one for one in self._sent.of("tools") if one.name not in CLIENT_TOOL_TYPES]
        return [one for one in hosted if "_" in word and (word.startswith(one.name) or one.name.startswith(word))]

    def _not_allowed(self, category: str) -> list[Feature]:
        """Return the request's kinds in a category that the error's list of allowed values leaves out."""
        present, allowed = self._sent.of(category), self._error.allowed
        is_such_a_list = category in ("items", "tools", "roles") and any(one.name in allowed for one in present)
        return [one for one in present if one.name not in allowed] if is_such_a_list else []

    def _for_place(self, place: Place) -> Iterator[Json]:
        """List the overlays for an error that names this exact place."""
        path, value, holders = place
        name = path.rpartition(".")[2].removesuffix("[]")
        if "tools[]" in path:  # A profile uses the same path for tools wherever they are declared.
            path = "tools[]" + path.rpartition("tools[]")[2]
        if "parameters" in path:
            yield self._without([Feature("schema_keywords", name)])
            yield from self._for_container(place)
        elif not all(is_field_name(step.removesuffix("[]")) for step in path.split(".")):
            return
        elif value is ABSENT or (value == "" and name in _USUAL_VALUES):
            is_of_one_item = path.count("[]") == 1 and len(holders) > 1
            typed = path.replace("input[]", f"input[{type_of(holders[-1])}]") if is_of_one_item else path
            yield {"fill": {typed: _USUAL_VALUES[name]}} if name in _USUAL_VALUES else {}
        elif name in ("type", "role") and path.startswith(("input[]", "tools[]")) and isinstance(value, str):
            category = _category_at(path, holders)
            yield self._without([Feature(category, value), *self._not_allowed(category)])
        elif not path.startswith(("input[]", "tools[]")):
            yield from self._for_setting(path.partition("[]")[0], value)
        elif field := self._field_around(path):
            if self._error.allowed and isinstance(value, str) and field.name == path:
                yield {"clamp": {path: self._error.allowed}}
            yield from self._for_field([field])
        elif name == "arguments":
            yield {"json_arguments": True}
        elif name == "name":
            yield PLAIN_TOOLS
        elif not self._error.says_too_much:
            yield from self._for_container(Place(path.rpartition(".")[0], holders[-1], holders[:-1]))

    def _field_around(self, path: str) -> Feature | None:
        while path and Feature("field", path) not in self._sent.features:
            path = path.rpartition(".")[0].removesuffix("[]")
        return Feature("field", path) if path and path not in ("input", "tools") else None

    def _for_field(self, fields: list[Feature]) -> Iterator[Json]:
        """List the overlay that drops these fields, or else the hosted tool that one of them restricts."""
        names = {field.word for field in fields if field.name.startswith("tools[].")}
        hosted = (tool for tool in tools_in(self._sent.body) if tool["type"] not in CLIENT_TOOL_TYPES)
        restricted = [
            Feature("tools", tool["type"])
            for tool in hosted
            if any(is_restriction(f"tools.{one}", tool.get(one)) for one in names)
        ]
        yield self._without(restricted or fields)

    def _for_setting(self, path: str, value: Any) -> Iterator[Json]:
        error = self._error
        if type(value) in (int, float) and error.mentions(_ABOUT_A_BOUND):
            above, below = [one for one in error.amounts if one > value], [one for one in error.amounts if one < value]
            if below:
                yield {"clamp": {path: type(value)(max(below))}}
            elif above:
                yield {"clamp": {path: {"min": type(value)(min(above))}}}
        if type(value) is bool and error.mentions(rf"be (set to )?\W?{not value}") and path != "stream":
            yield {"set": {path: not value}}
        if isinstance(value, str) and error.allowed and value not in error.allowed and path != "tool_choice":
            yield {"clamp": {path: error.allowed}}
        is_unusual_effort = path == "reasoning.effort" and value not in USUAL_EFFORTS
        if is_unusual_effort and (value in error.words or error.mentions("value")):
            yield {"clamp": {path: USUAL_EFFORTS}}
        # The error may name a group, and mean one setting in it.
        inner = [f"{path}.{word}" for word in error.quoted if f"{path}.{word}" in self._sent.settings]
        yield from (self._without([Feature("field", one)]) for one in inner)
        if field := self._field_around(path):
            yield self._without([field])

    def _for_container(self, place: Place) -> Iterator[Json]:
        """List the overlays for an error that names an item, a tool or a list, but not what is wrong with it."""
        path, value, holders = place
        if "parameters" in path:
            steps = [step.removesuffix("[]") for step in path.partition("parameters")[2].split(".")]
            keywords = [Feature("schema_keywords", step) for step in steps if step not in PLAIN_KEYWORDS]
            yield self._without([one for one in keywords if one in self._sent.features][-1:])
            yield from (PLAIN_SCHEMAS, combined([PLAIN_TOOLS, PLAIN_SCHEMAS]))
        elif path.endswith("tools[]") and isinstance(value, dict):
            yield self._without([Feature("tools", value["type"])]) or PLAIN_SCHEMAS
        elif path.startswith("input[]") and isinstance(item := value if path == "input[]" else holders[1], dict):
            kind, in_item = type_of(item), RequestInventory({"input": [item]})
            parts = in_item.of("parts", "output_parts")
            if path.endswith(("content[]", "output[]")) and isinstance(value, dict):
                parts = [one for one in parts if one.name == value.get("type")]
            if kind not in ("message", *CORE_ITEMS):
                yield self._without([Feature("items", kind)])
            if path == "input[]":
                yield self._without(
                    one for one in in_item.features if one.category == "field" or one == ("roles", "developer")
                )
            yield self._without([one for one in parts if one.name not in ("input_text", "output_text")] or parts)
            yield {"json_arguments": True} if kind == "function_call" else {}
            yield self._without(in_item.of("items", "roles"))
