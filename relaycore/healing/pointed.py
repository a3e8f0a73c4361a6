"""Remedies for what an error points at, the likeliest first."""

from collections.abc import Iterable, Iterator
from typing import Any

from relaycore.healing.clues import Clues, Place
from relaycore.healing.features import (
    CORE_ITEMS,
    PLAIN_KEYWORDS,
    Feature,
    Inventory,
    in_item,
    in_tool,
    without_feature,
)
from relaycore.healing.limits import TOO_MUCH, for_images, for_size_at, for_size_in_words, refuses_all_images
from relaycore.healing.remedy import Remedy, combined
from relaycore.profiles import Profile
from relaycore.profiles.paths import ABSENT, is_field_name
from relaycore.wire.items import Json, type_of

_PLAIN_SCHEMAS: Json = {"select": ["tool-schema", "simple-schema"], "reads": {"schema_keywords": PLAIN_KEYWORDS}}
_PLAIN_TOOLS: Json = {"refuses": {"tools": ["namespace"]}}
_WITHOUT_IDS: Json = {"drop": ["input[].id"]}
_USUAL_VALUES = {"status": "completed", "summary": [], "annotations": [], "logprobs": [], "strict": False}
_USUAL_VALUES |= {"detail": "auto", "store": False, "parallel_tool_calls": True, "partial": False}
_USUAL_VALUES |= {"description": "(no description)", "instructions": "Follow the messages."}
_SWITCHED_OFF = {"compression", "stores_responses", "outputs_without_call"}
_USUAL_EFFORTS = ["low", "medium", "high"]
_BY_WORDING: dict[str, Json] = {
    r"unterminated string|expecting (value|property|')|arguments.*(json|pars)|(json|pars|invalid tool call).*argum": {
        "json_arguments": True
    },
    r"(system|developer).{0,40}(beginning|first|start|only one|single)|(one|single|multiple) system": {
        "system_messages": "one"
    },
    r"reasoning_(content|text).*(passed back|missing|required)|missing.*reasoning_(content|text)": {
        "reasoning": "content",
        "needs_reasoning": True,
        "order": "rounds",
    },
    r"must (be followed|(directly |immediately )?follow)|no tool (output|call) found|duplicate\W+(tool|call)": {
        "order": "rounds"
    },
    r"(call|use)[ _.]id.{0,80}(pattern|match|a-z|alphanumeric|invalid)|invalid.{0,20}(call|use)[ _]id": {
        "select": ["plain-call-id"],
        "stores_responses": False,
    },
    r"(content|text|message|output).{0,80}(non-empty|not be empty|is empty|whitespace)|empty (content|text|message)": {
        "select": ["empty-content"]
    },
    r"alternat|(consecutive|successive).{0,30}(user|assistant|role|message)": {"select": ["alternating-roles"]},
    r"control char|\\[ux]0+[01]\w\b|\bnul\b|null (byte|char)": {"select": ["control-characters"]},
    r"instructions\W+(\w+ )?(required|missing)|(missing|required)[^.]{0,24}instructions": {
        "fill": {"instructions": _USUAL_VALUES["instructions"]}
    },
    r"(missing|requir).{0,40}call_id|call_id.{0,40}(missing|requir)": {"outputs_without_call": False},
    r"duplicate.{0,20}\bid\b|without its required": _WITHOUT_IDS,
    r"output.{0,40}(should|must) be.{0,12}(string|text)": {"reads": {"output_parts": []}},
    r"tool_choice.*think|think.*tool_choice": {"tool_choice": "auto"},
    r"\bstrict\b.*\bnon-strict": {"strict_tools": "all_or_none"},
    r"name.{0,60}(pattern|match|invalid char|unique)|invalid (tool|function) name": _PLAIN_TOOLS
    | {"limits": {"name": 64}},
    r"content.?(encoding|type)|zstd|gzip|utf-?8|decod\w+ (the )?(request )?body": {"compression": []},
}
# These are also plain English, so only quotes or a word beside them make them a name.
_ORDINARY_WORDS = {"type", "text", "message", "function", "user", "description", "required", "properties", "items"}
_ORDINARY_WORDS |= {"input", "tools", "model", "stream", "id", "default", "format", "not", "if", "then", "maximum"}
_ORDINARY_WORDS |= {
    "minimum",
    "pattern",
    "status",
    "detail",
    "include",
    "context",
    "title",
    "enum",
    "contains",
    "action",
}
_CATEGORY_NAMED_BY = {
    "roles": r"\brole",
    "tools": r"\btools?\b.{0,12}\btype|\btype.{0,30}\btools?\b|\btools? ['\"`]|['\"`] tools?\b",
    "items": r"\bitem",
    "schema_keywords": r"schema|keyword",
    "output_parts": r"\boutputs?\b",
    "parts": r"\bpart\b|content",
    "field": r"field|parameter|argument|property|\bkey\b",
}


def pointed_remedies(clues: Clues, sent: Inventory, profile: Profile, size: int, status: int) -> Iterator[Remedy]:
    pointer = _Pointer(clues, sent, profile)
    if status == 413 or (
        clues.say(r"(body|payload|entity|request)( size)?\W+(\w+ ){0,4}(too (large|big)|exceed|larger)")
        and not clues.places
    ):
        stated = clues.limit_below(size, 1000)
        yield Remedy({"limits": {"body_bytes": stated or size // 2}}, "channel" if stated else "thread")
        return
    for overlay in pointer.likeliest_first():
        if overlay and (all(overlay.values()) or overlay.keys() & _SWITCHED_OFF):
            yield Remedy(overlay, "thread" if _is_about_this_history(overlay, clues) else "channel")


def _is_about_this_history(overlay: Json, clues: Clues) -> bool:
    """Other threads must not lose a whole kind of thing for one that is at fault, unless the error names the kind."""
    refuses = overlay.get("refuses", {})
    core = set(refuses.get("items", ())) & set(CORE_ITEMS)
    has_images = any("input_image" in kinds for kinds in refuses.values())
    if has_images and "input_image" not in clues.words and not refuses_all_images(clues):
        return True
    return overlay is _WITHOUT_IDS or bool(core and not core & {*clues.words})


class _Pointer:
    def __init__(self, clues: Clues, sent: Inventory, profile: Profile) -> None:
        self._clues, self._sent, self._profile = clues, sent, profile

    def likeliest_first(self) -> Iterator[Json]:
        clues, sent = self._clues, self._sent
        exact = [place for place in clues.places if not self._is_container(place)]
        by_wording = [overlay for pattern, overlay in _BY_WORDING.items() if clues.say(pattern)]
        yield from for_images(clues, sent)
        yield from by_wording
        # A validator lists every fault at once. Under a union it also lists faults that are none, so few are trusted.
        firsts = [next(filter(None, self._at(place)), {}) for place in exact]
        if 1 < len(exact) <= 6 and clues.say("extra|unknown|unexpected|unrecognized|additional"):
            yield combined(overlay for overlay in firsts if "drop" in overlay)
        for place in exact[:3]:
            yield from self._at(place)
        # A number that is too large is no string that is too long.
        yield from self._named([word for word in clues.words if type(sent.settings.get(word)) in (int, float)])
        if clues.say(TOO_MUCH):
            yield from (for_size_at(place, clues, sent) for place in clues.places if place not in exact)
            yield from for_size_in_words(clues, sent)
        yield from self._named(clues.quoted)
        yield from self._named(
            [word for word in clues.words if "_" in word or "$" in word or word[1:] != word[1:].lower()]
        )
        yield from self._named([word.lower() for word in clues.words if self._is_meant(word.lower())])
        if clues.say("schema|parameters|function.declaration") and sent.tool_names:
            yield from (_PLAIN_SCHEMAS, _PLAIN_TOOLS | _PLAIN_SCHEMAS)
        if clues.say(r"\bthinking\b") and "reasoning" in sent.body:
            yield {"drop": ["reasoning"]}
        for place in [place for place in clues.places if place not in exact][:2]:
            yield from self._within(place)
        if not set(sent.tool_names).isdisjoint(clues.quoted):
            yield _PLAIN_TOOLS | _PLAIN_SCHEMAS | {"limits": {"name": 64}}

    def _is_container(self, place: Place) -> bool:
        """Such a place says less than a name in the error does."""
        is_list_or_element = place.path.endswith("[]") or place.path.rpartition(".")[2] in (
            "input",
            "tools",
            "content",
            "output",
        )
        if "parameters" in place.path:
            return Feature(
                "schema_keywords", place.path.rpartition(".")[2]
            ) not in self._sent.features or place.path.endswith((".type", ".properties"))
        return is_list_or_element and isinstance(place.value, dict | list)

    def _is_meant(self, word: str) -> bool:
        nouns = "field|parameter|keyword|property|key|role|type"
        return word not in _ORDINARY_WORDS or self._clues.say(rf"({nouns}):? {word}\b|\b{word} ({nouns})\b")

    def _without(self, features: Iterable[Feature]) -> Json:
        return combined(without_feature(feature, self._sent, self._profile) for feature in features)

    def _named(self, words: list[str]) -> Iterator[Json]:
        by_word, clues = self._sent.by_word(), self._clues
        for word in dict.fromkeys(words):
            features = by_word.get(word) or by_word.get(word.rpartition(".")[2], [])
            categories = sorted(
                dict.fromkeys(feature.category for feature in features),
                key=lambda name: (not clues.say(_CATEGORY_NAMED_BY.get(name, "$^")), name == "schema_keywords"),
            )
            for category in categories:
                found = [feature for feature in features if feature.category == category]
                if found[0].name in self._sent.settings:
                    yield from self._for_setting(found[0].name, self._sent.settings[found[0].name])
                else:
                    yield self._without([*found, *self._not_allowed(category)])
            for path, value in self._sent.settings.items():
                if value == word or (isinstance(value, list) and word in value):
                    yield from self._for_setting(path, value)

    def _not_allowed(self, category: str) -> list[Feature]:
        """By a list of allowed kinds, if the request has one of them and so the list is of this category."""
        present = [feature for feature in self._sent.features if feature.category == category]
        is_such_a_list = category in ("items", "tools", "roles") and any(
            one.name in self._clues.allowed for one in present
        )
        return [one for one in present if one.name not in self._clues.allowed] if is_such_a_list else []

    def _at(self, place: Place) -> Iterator[Json]:
        path, value, holders = place
        name, holder = path.rpartition(".")[2].removesuffix("[]"), holders[-1]
        # Tools are the same to a profile wherever they are declared.
        path = "tools[]" + path.rpartition("tools[]")[2] if "tools[]" in path else path
        if "parameters" in path:
            yield self._without([Feature("schema_keywords", name)])
            yield from self._within(place)
            return
        if not all(is_field_name(step.removesuffix("[]")) for step in path.split(".")):
            return
        if value is ABSENT:
            is_of_one_item = path.count("[]") == 1 and len(holders) > 1
            typed = path.replace("input[]", f"input[{type_of(holder)}]") if is_of_one_item else path
            yield {"fill": {typed: _USUAL_VALUES[name]}} if name in _USUAL_VALUES else {}
        elif self._clues.say(TOO_MUCH) and (shorter := for_size_at(place, self._clues, self._sent)):
            yield shorter
        elif name in ("type", "role") and "[]" in path:
            category = {"input[]": "items", "tools[]": "tools", "input[].output[]": "output_parts"}.get(
                path[:-5], "parts"
            )
            category = (
                "roles"
                if name == "role"
                else "reasoning_parts"
                if holders[1].get("type") == "reasoning" and category == "parts"
                else category
            )
            yield self._without([Feature(category, value), *self._not_allowed(category)])
        elif not path.startswith(("input[]", "tools[]")):
            yield from self._for_setting(path.partition("[]")[0], value)
        elif Feature("field", path) in self._sent.features:
            if self._clues.allowed and isinstance(value, str):
                yield {"clamp": {path: self._clues.allowed}}
            yield self._without([Feature("field", path)])
        elif (
            path.count(".") > 1
            and Feature("field", parent := path.rpartition(".")[0].removesuffix("[]")) in self._sent.features
        ):
            yield self._without([Feature("field", parent)])
        elif name == "arguments":
            yield {"json_arguments": True}
        elif name in ("name", "description"):
            yield _PLAIN_TOOLS | ({"limits": {"name": 64}} if name == "name" else {})
        if len(holders) > 1:
            yield from self._within(Place(path.rpartition(".")[0], holder, holders[:-1]))

    def _for_setting(self, path: str, value: Any) -> Iterator[Json]:
        clues = self._clues
        if type(value) in (int, float) and clues.say(
            r"[<>]|between|range|at (least|most)|than|max|min|limit|exceed|too"
        ):
            above, below = [one for one in clues.amounts if one > value], [one for one in clues.amounts if one < value]
            if above and (
                not below or (clues.say("at least|greater than or|too (small|low)|>=|below min") and not below)
            ):
                yield {"clamp": {path: {"min": type(value)(min(above))}}}
            elif below:
                yield {"clamp": {path: type(value)(max(below))}}
        if type(value) is bool and clues.say(rf"be (set to )?\W?{not value}") and path not in ("store", "stream"):
            yield {"set": {path: not value}}
        if isinstance(value, str) and clues.allowed and value not in clues.allowed and path != "tool_choice":
            yield {"clamp": {path: clues.allowed}}
        if path == "reasoning.effort" and value not in _USUAL_EFFORTS and (value in clues.words or clues.say("value")):
            yield {"clamp": {path: _USUAL_EFFORTS}}
        # The error may name a group, and mean one setting in it.
        yield from (
            self._without([Feature("field", f"{path}.{word}")])
            for word in clues.quoted
            if f"{path}.{word}" in self._sent.settings
        )
        while path and Feature("field", path) not in self._sent.features:
            path = path.rpartition(".")[0]
        yield self._without([Feature("field", path)] * bool(path))

    def _within(self, place: Place) -> Iterator[Json]:
        """The error names an item, a tool or a list, and not what is wrong there."""
        path, value, holders = place
        if "parameters" in path:
            steps = [step.removesuffix("[]") for step in path.partition("parameters")[2].split(".")]
            keywords = [Feature("schema_keywords", step) for step in steps if step not in PLAIN_KEYWORDS]
            yield self._without([one for one in keywords if one in self._sent.features][-1:])
            yield from (_PLAIN_SCHEMAS, _PLAIN_TOOLS | _PLAIN_SCHEMAS)
        elif path.endswith("tools[]") and isinstance(value, dict):
            yield self._without([Feature("tools", value["type"])])
            yield (
                self._without(one for one in in_tool(value, Inventory({})) if one.category == "field") | _PLAIN_SCHEMAS
            )
        elif path.startswith("input[]") and (item := value if path == "input[]" else holders[1]):
            yield from self._for_item(item, path, value)

    def _for_item(self, item: Json, path: str, value: Any) -> Iterator[Json]:
        kind, features = type_of(item), list(in_item(item, Inventory({})))
        parts = [one for one in features if one.category in ("parts", "output_parts")]
        if path.endswith(("content[]", "output[]")) and isinstance(value, dict):
            parts = [one for one in parts if one.name == value.get("type")]
        unusual = [one for one in parts if one.name not in ("input_text", "output_text")]
        if kind not in ("message", *CORE_ITEMS):
            yield self._without([Feature("items", kind)])
        if path == "input[]":
            yield self._without(
                [
                    *(one for one in features if one.category == "field"),
                    *[one for one in features if one == ("roles", "developer")],
                ]
            )
        yield self._without(unusual or parts)
        yield {"json_arguments": True} if kind == "function_call" else {}
        yield self._without(one for one in features if one.category in ("items", "roles"))
