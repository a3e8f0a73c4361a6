"""The features of a request that an upstream might refuse, and the smallest change that removes each."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from relaycore.core.repair.schema import keywords_in
from relaycore.core.wire.items import TOOL_HOLDER_TYPES, Json, input_items, type_of, walk_tools
from relaycore.profiles import Profile
from relaycore.profiles.paths import is_field_name

CORE_ITEMS = ("function_call", "function_call_output", "reasoning")
PLAIN_KEYWORDS = ["type", "description", "properties", "required", "items", "enum"]
TEXT_AS_STRINGS = {"parts": ["input_text"], "output_parts": ["input_text"]}
"""With these refused, messages and outputs both go as strings, and nothing is lost."""
OWN_TOOLS = ("function", "custom", "tool_search")
"""The types of tool that the client runs. The upstream runs the rest."""

_HOLD_THE_CONVERSATION = ("input", "instructions", "tools", "previous_response_id")
_NEEDED = {"model", "input", "tools", "stream", "conversation", "prompt"}
_NEEDED_IN_LISTS = {"type", "role", "content", "call_id", "name", "arguments", "input", "output", "text", "tools"}
_NEEDED_IN_LISTS |= {"image_url", "file_id", "file_data", "file_url", "refusal", "parameters", "description"}
_GROUPS_OF_SETTINGS = ("reasoning", "text", "stream_options")
_LIMIT_OF_FIELD = {"output": "output", "arguments": "arguments", "input": "arguments", "content": "text"}
_LIMIT_OF_FIELD |= {"name": "name", "call_id": "id", "id": "id", "description": "description", "summary": "text"}
_KINDS_THAT_STAY = {("items", "message"), ("tools", "function"), ("roles", "user")}


class Feature(NamedTuple):
    """A kind of item, part, tool, role or schema keyword, or a field."""

    category: str
    """A category of `refuses`, or "field" for a path."""
    name: str

    @property
    def word(self) -> str:
        """The name by which an error would call it."""
        return self.name.rpartition(".")[2]


@dataclass
class RequestInventory:
    """The features, settings and sizes of one request."""

    body: Json
    features: dict[Feature, None] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """The plain values outside the history and the tools, by path."""
    longest: Counter[str] = field(default_factory=Counter)
    """The length of the longest string under each key of `limits`."""
    tool_names: list[str] = field(default_factory=list)
    image_urls: list[str] = field(default_factory=list)

    def by_word(self) -> dict[str, list[Feature]]:
        found = defaultdict(list)
        for feature in self.features:
            found[feature.word].append(feature)
        return found


def inventory_of(body: Json) -> RequestInventory:
    inventory = RequestInventory(body)
    inventory.longest["text"] = len(body.get("instructions") or "")
    inventory.features = dict.fromkeys(_settings(body, "", inventory))
    for tool in body.get("tools") or ():
        inventory.features.update(dict.fromkeys(in_tool(tool, inventory)))
    for item in input_items(body):
        inventory.features.update(dict.fromkeys(in_item(item, inventory)))
    return inventory


def _settings(holder: Json, prefix: str, inventory: RequestInventory) -> Iterator[Feature]:
    for name, value in holder.items():
        if is_field_name(name):
            yield Feature("field", path := prefix + name)
            if path in _GROUPS_OF_SETTINGS and isinstance(value, dict):
                yield from _settings(value, f"{path}.", inventory)
            elif path not in ("input", "tools", "instructions", "model"):
                inventory.settings[path] = value


def in_tool(tool: Json, inventory: RequestInventory) -> Iterator[Feature]:
    for one, _ in walk_tools([tool]):
        yield Feature("tools", one["type"])
        yield from _fields(one, "tools[]", inventory)
        yield from (Feature("schema_keywords", keyword) for keyword in keywords_in(one.get("parameters")))
        if one["type"] != "namespace":
            inventory.tool_names.append(one.get("name") or one["type"])


def in_item(item: Json, inventory: RequestInventory) -> Iterator[Feature]:
    kind = type_of(item)
    yield Feature("items", kind)
    if kind == "message":
        yield Feature("roles", item["role"])
    yield from _fields(item, "input[]", inventory)
    for name in ("content", "output"):
        for part in item[name] if isinstance(item.get(name), list) else ():
            if isinstance(part, dict):
                yield from in_part(part, name, kind, inventory)
    if kind in ("additional_tools", "tool_search_output"):
        yield from (one for tool in item.get("tools") or () for one in in_tool(tool, inventory))


def in_part(part: Json, holder: str, item_type: str, inventory: RequestInventory) -> Iterator[Feature]:
    if item_type == "reasoning":
        yield Feature("reasoning_parts", str(part.get("type")))
    else:
        yield Feature("parts" if holder == "content" else "output_parts", str(part.get("type")))
    yield from _fields(part, f"input[].{holder}[]", inventory)
    if isinstance(part.get("text"), str):
        limit = _LIMIT_OF_FIELD[holder]
        inventory.longest[limit] = max(inventory.longest[limit], len(part["text"]))
    if part.get("type") == "input_image":
        inventory.image_urls.append(str(part.get("image_url") or ""))


def _fields(holder: Json, path: str, inventory: RequestInventory) -> Iterator[Feature]:
    for name, value in holder.items():
        if isinstance(value, str) and (limit := _LIMIT_OF_FIELD.get(name)):
            inventory.longest[limit] = max(inventory.longest[limit], len(value))
        if name not in _NEEDED_IN_LISTS and is_field_name(name):
            yield Feature("field", f"{path}.{name}")


def settings_of(body: Json) -> Iterator[tuple[str, Any]]:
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
    if feature in _KINDS_THAT_STAY or feature in (("schema_keywords", "properties"), ("schema_keywords", "type")):
        return {}
    if category == "reasoning_parts":
        return {"refuses": {"items": ["reasoning"]}}
    refuses = dict(TEXT_AS_STRINGS) if name == "input_text" else {category: [name]}
    if category == "parts" and Feature("items", "agent_message") in inventory.features:
        refuses["items"] = ["agent_message"]  # Its parts are repaired once it is a message.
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
        return {"refuses": {"tools": ["namespace"]}}
    if path == "input[].encrypted_content" and profile.reasoning != "content":
        return {"refuses": {"items": ["reasoning", "compaction"]}}
    if path == "input[].summary" and profile.reasoning != "content":
        return {"refuses": {"items": ["reasoning"]}}
    if path.endswith("[].encrypted_content") and path != "input[].encrypted_content":
        return {"refuses": {"items": ["agent_message"]}}
    return {} if path in _NEEDED else {"drop": [path]}
