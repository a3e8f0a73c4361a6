"""The features of a request that an upstream might refuse, and the smallest change that removes each."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from relaycore.core.repair.rule import PLAIN_FUNCTIONS
from relaycore.core.repair.schema import keywords_in
from relaycore.core.wire.item_types import TOOL_HOLDER_TYPES, type_of
from relaycore.core.wire.items import Json, input_items, walk_tools
from relaycore.profiles import Profile
from relaycore.profiles.paths import is_field_name

CORE_ITEMS = ("function_call", "function_call_output", "reasoning")
PLAIN_KEYWORDS = ["type", "description", "properties", "required", "items", "enum"]
TEXT_AS_STRINGS = {"parts": ["input_text"], "output_parts": ["input_text"]}
"""With these refused, messages and outputs both go as strings, and nothing is lost."""
NO_REASONING_ITEMS: Json = {"refuses": {"items": ["reasoning"]}}

_HOLD_THE_CONVERSATION = ("input", "instructions", "tools", "previous_response_id")
_NEEDED = {"model", "input", "tools", "stream", "conversation", "prompt"}
_NEEDED_IN_LISTS = {"type", "role", "content", "call_id", "name", "arguments", "input", "output", "text", "tools"}
_NEEDED_IN_LISTS |= {"image_url", "file_id", "file_data", "file_url", "refusal", "parameters", "description"}
_GROUPS_OF_SETTINGS = ("reasoning", "text", "stream_options")
_LIMIT_OF_FIELD = {"output": "output", "arguments": "arguments", "input": "arguments", "content": "text"}
_LIMIT_OF_FIELD |= {"name": "name", "call_id": "id", "id": "id", "description": "description", "summary": "text"}
_KINDS_THAT_STAY = {("items", "message"), ("tools", "function"), ("roles", "user")}
_KINDS_THAT_STAY |= {("schema_keywords", "properties"), ("schema_keywords", "type")}


class Feature(NamedTuple):
    """A kind of item, part, tool, role or schema keyword, or a field."""

    category: str
    """A category of `refuses`, or "field" for a path."""
    name: str

    @property
    def word(self) -> str:
        """The name by which an error would call it."""
        return self.name.rpartition(".")[2]


class RequestInventory:
    """The features, settings and sizes of one request."""

    def __init__(self, body: Json) -> None:
        self.body = body
        self.features: dict[Feature, None] = {}
        """An ordered set."""
        self.settings: dict[str, Any] = {}
        """The plain values outside the history and the tools, by path."""
        self.longest = Counter(text=len(body.get("instructions") or ""))
        """The length of the longest string under each key of `limits`."""
        self.tool_names: list[str] = []
        self.image_urls: list[str] = []
        self._add_settings(body, "")
        self._add_tools(body.get("tools"))
        for item in input_items(body):
            self._add_item(item)
        self._by_word: dict[str, list[Feature]] = {}
        for feature in self.features:
            self._by_word.setdefault(feature.word, []).append(feature)

    def features_named(self, word: str) -> list[Feature]:
        """Return the features that an error may mean by this word."""
        return self._by_word.get(word, [])

    def of(self, *categories: str) -> list[Feature]:
        return [feature for feature in self.features if feature.category in categories]

    def _add(self, category: str, name: str) -> None:
        self.features[Feature(category, name)] = None

    def _add_settings(self, holder: Json, prefix: str) -> None:
        for name in filter(is_field_name, holder):
            path, value = prefix + name, holder[name]
            self._add("field", path)
            if path in _GROUPS_OF_SETTINGS and isinstance(value, dict):
                self._add_settings(value, f"{path}.")
            elif path not in ("input", "tools", "instructions", "model"):
                self.settings[path] = value

    def _add_tools(self, tools: object) -> None:
        for tool, _ in walk_tools(tools):
            self._add("tools", tool["type"])
            self._add_fields(tool, "tools[]")
            for keyword in keywords_in(tool.get("parameters")):
                self._add("schema_keywords", keyword)
            if tool["type"] != "namespace":
                self.tool_names.append(tool.get("name") or tool["type"])

    def _add_item(self, item: Json) -> None:
        kind = type_of(item)
        self._add("items", kind)
        if kind == "message":
            self._add("roles", item["role"])
        self._add_fields(item, "input[]")
        for name, category, part in categorized_parts(item):
            self._add("reasoning_parts" if kind == "reasoning" else category, str(part.get("type")))
            self._add_fields(part, f"input[].{name}[]")
            self._measure(name, part.get("text"))
            if part.get("type") == "input_image":
                self.image_urls.append(str(part.get("image_url") or ""))
        if kind in TOOL_HOLDER_TYPES:
            self._add_tools(item.get("tools"))

    def _add_fields(self, holder: Json, path: str) -> None:
        for name, value in holder.items():
            self._measure(name, value)
            if name not in _NEEDED_IN_LISTS and is_field_name(name):
                self._add("field", f"{path}.{name}")

    def _measure(self, field: str, value: object) -> None:
        if isinstance(value, str) and (limit := _LIMIT_OF_FIELD.get(field)):
            self.longest[limit] = max(self.longest[limit], len(value))


def categorized_parts(item: Json) -> Iterator[tuple[str, str, Json]]:
    """List an item's parts, each after the field that holds it and its category in `refuses`."""
    for name, category in (("content", "parts"), ("output", "output_parts")):
        if isinstance(item.get(name), list):
            yield from ((name, category, part) for part in item[name] if isinstance(part, dict))


def settings_of(body: Json) -> Iterator[tuple[str, Any]]:
    """List the path and value of each field that holds no part of the conversation."""
    for name, value in body.items():
        if name in ("reasoning", "text") and isinstance(value, dict):
            yield from ((f"{name}.{inner}", setting) for inner, setting in value.items())
        elif name not in _HOLD_THE_CONVERSATION:
            yield name, value


def tools_in(body: Json) -> Iterator[Json]:
    """List a request's tools, wherever they are declared, without the namespaces around them."""
    items = body["input"] if isinstance(body.get("input"), list) else []
    for holder in (body, *(item for item in items if item.get("type") in TOOL_HOLDER_TYPES)):
        yield from (tool for tool, _ in walk_tools(holder.get("tools")) if tool["type"] != "namespace")


def limit_of(path: str) -> str | None:
    """Return the key under a profile's `limits` that applies to the string at this path."""
    names = [step.removesuffix("[]") for step in path.split(".")]
    name = names[-2] if names[-1] == "text" and len(names) > 1 else names[-1]
    return "text" if path in ("instructions", "input") else _LIMIT_OF_FIELD.get(name)


def without_feature(feature: Feature, inventory: RequestInventory, profile: Profile) -> Json:
    """Return the overlay that removes a feature. It is empty if the request cannot do without it."""
    category, name = feature
    if category == "field":
        return _without_field(name, inventory, profile)
    if feature in _KINDS_THAT_STAY:
        return {}
    if category == "reasoning_parts":
        return NO_REASONING_ITEMS
    refuses = dict(TEXT_AS_STRINGS) if name == "input_text" else {category: [name]}
    if category == "parts" and Feature("items", "agent_message") in inventory.features:
        refuses["items"] = ["agent_message"]  # Its parts are repaired only after it becomes a plain message.
    return {"refuses": refuses}


def _without_field(path: str, inventory: RequestInventory, profile: Profile) -> Json:
    value = inventory.settings.get(path)
    if path == "instructions":
        return {"system_messages": "one"}
    if path == "store" and value is not False:
        return {"set": {"store": False}}
    if path == "previous_response_id":
        return {"stores_responses": False}
    if path == "tool_choice" and value not in ("auto", "none"):
        return {"tool_choice": "auto"}
    if path == "input[].id" and Feature("items", "item_reference") in inventory.features:
        return {}
    if path == "text":
        return {"drop": [other for other in inventory.settings if other.startswith("text.") and "format" not in other]}
    if path == "tools[].format":
        return {"refuses": {"tools": ["custom"]}}
    if path in ("input[].namespace", "tools[].execution"):
        return PLAIN_FUNCTIONS
    if path == "input[].encrypted_content" and profile.reasoning != "content":
        return {"refuses": {"items": ["reasoning", "compaction"]}}
    if path == "input[].summary" and profile.reasoning != "content":
        return NO_REASONING_ITEMS
    if path.endswith("[].encrypted_content") and path != "input[].encrypted_content":
        return {"refuses": {"items": ["agent_message"]}}
    return {} if path in _NEEDED else {"drop": [path]}
