"""Where a request declares its tools, and the reversible map between them and the flat names sent upstream."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from relaycore.core.wire.incremental import HistoryIndex
from relaycore.core.wire.item_types import CLIENT_TOOL_TYPES, TOOL_HOLDER_TYPES
from relaycore.core.wire.items import Json, digest, json_text, walk_tools

DEFAULT_NAMESPACE = "functions"
MAX_LENGTH = 128
_INVALID = re.compile(r"[^a-zA-Z0-9_-]")
_SEPARATORS = re.compile(r"[^a-z0-9]+")


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    namespace: str
    name: str
    kind: Literal["function", "custom", "tool_search"] = "function"
    encrypted_arguments: bool = False
    """Whether its schema has an encrypted argument, which other vendors' models write as plain text."""

    @property
    def key(self) -> tuple[str, str]:
        return self.namespace, self.name

    @property
    def is_apply_patch(self) -> bool:
        return self[:3] == ("", "apply_patch", "custom")


def is_valid_name(name: str, max_length: int = MAX_LENGTH) -> bool:
    return 0 < len(name) <= max_length and not _INVALID.search(name)


class ToolNames:
    """Maps namespaced tools to unique flat names and back. With `sanitize` off, names are only joined."""

    def __init__(
        self, tools: list[ClientTool] | None = None, max_length: int = MAX_LENGTH, sanitize: bool = True
    ) -> None:
        self._max_length, self._sanitize = max_length, sanitize
        self.declared: dict[str, ClientTool] = {}
        self._flat: dict[tuple[str, str], str] = {}
        # Tools with a valid name and no namespace go first, so that they keep their names.
        for tool in sorted(tools or (), key=lambda tool: bool(tool.namespace) or not self.is_valid(tool.name)):
            flat = self._flat[tool.namespace, tool.name] = self._free_name(tool.namespace, tool.name)
            self.declared[flat] = tool

    def is_valid(self, name: str) -> bool:
        return is_valid_name(name, self._max_length)

    def flat(self, namespace: str, name: str) -> str:
        """Return the flat name of a tool or past call. Codex treats no namespace and `functions` as the same."""
        if flat := self._flat.get((namespace, name)):
            return flat
        synonym = "" if namespace else DEFAULT_NAMESPACE
        if namespace in ("", DEFAULT_NAMESPACE) and (flat := self._flat.get((synonym, name))):
            return flat
        if not namespace and self.is_valid(name):
            return name
        return self._free_name(namespace, name)

    def resolve(self, called: str) -> ClientTool | None:
        """Return the declared tool that a called name refers to, if exactly one matches."""
        if called in self.declared:
            return self.declared[called]
        wanted = _normalized(called)
        for candidates in (
            [tool for flat, tool in self.declared.items() if _normalized(flat) == wanted],
            [tool for tool in self.declared.values() if tool.namespace == DEFAULT_NAMESPACE and tool.name == called],
            [tool for tool in self.declared.values() if _normalized(tool.name) == wanted.removeprefix("functions_")],
        ):
            if len(candidates) == 1:
                return candidates[0]
        return None

    def _free_name(self, namespace: str, name: str) -> str:
        joined = f"{namespace}_{name}" if namespace else name
        if not self._sanitize:
            return joined
        flat = plain = _INVALID.sub("_", joined)
        while flat in self.declared or not self.is_valid(flat):
            flat = f"{plain[: self._max_length - 9]}_{digest(f'{namespace} {name} {flat}', 8)}"
        return flat


def _normalized(name: str) -> str:
    return _SEPARATORS.sub("_", name.lower())


class LateTools(NamedTuple):
    """The tools that an item in the middle of a thread declares, in the form sent upstream."""

    added: list[Json]
    redefined: list[Json]


class ToolDeclaration(NamedTuple):
    tool: ClientTool
    definition: Json
    group_description: str
    position: int | None
    """The index of the item that declares it; None for the request's own `tools`."""


def declarations(tools: list[Json] | None, position: int | None) -> Iterator[ToolDeclaration]:
    """Yield the tools that a model calls by name."""
    for definition, groups in walk_tools(tools):
        if (kind := definition["type"]) in CLIENT_TOOL_TYPES:
            namespace = ".".join([group["name"] for group in groups if group["name"]])
            name = kind if kind == "tool_search" else definition["name"]
            about = (groups[-1].get("description") or "") if groups else ""
            tool = ClientTool(namespace, name, kind, _has_encrypted_argument(definition))
            yield ToolDeclaration(tool, definition, about, position)


def tool_lists(body: Json, history_index: HistoryIndex) -> Iterator[tuple[list[Json], int | None]]:
    yield body.get("tools") or [], None
    for position in history_index.positions_of(*TOOL_HOLDER_TYPES):
        yield history_index.items[position].get("tools") or [], position


def map_tools(tools: list[Json], change: Callable[[Json], Json | None]) -> list[Json]:
    """Apply `change` to every tool and namespace; None removes one. Return the same list if nothing changes."""
    mapped = []
    for tool in tools:
        if tool.get("type") == "namespace" and tool.get("tools"):
            members = map_tools(tool["tools"], change)
            tool = tool if members is tool["tools"] else {**tool, "tools": members}
        mapped.append(change(tool))
    return tools if all(new is old for new, old in zip(mapped, tools, strict=True)) else list(filter(None, mapped))


def _has_encrypted_argument(definition: Json) -> bool:
    # This runs for every tool in every turn, where `object_at` would show.
    schema = definition.get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return isinstance(properties, dict) and any(
        isinstance(argument, dict) and argument.get("encrypted") for argument in properties.values()
    )


def function_call(item: Json, name: str, arguments: object) -> Json:
    text = arguments if isinstance(arguments, str) else json_text(arguments or {})
    return {"type": "function_call", "call_id": item.get("call_id") or "", "name": name, "arguments": text}
