"""Turn each item, on its own, into one of the few forms that DeepSeek reads."""

from collections.abc import Iterator
from enum import IntEnum, auto

from relaycore.repair.names import ToolNames
from relaycore.repair.notices import compaction_as_message, left_out, opened_part
from relaycore.repair.parts import readable_content
from relaycore.repair.rules import Change, Rule
from relaycore.repair.tools import declarations
from relaycore.wire.items import (
    COMPACTION_TYPES,
    OPENAI_CIPHERTEXT_PREFIX,
    Json,
    json_text,
    message,
    parts_of,
    text_of,
    type_of,
    without,
)


class Role(IntEnum):
    """The part that an item plays in a round."""

    USER = auto()
    NOTICE = auto()
    """A developer or system message."""
    ASIDE = auto()
    """A user message that repair made. Unlike the user's own, it does not cut a call off from its result."""
    REASONING = auto()
    BLANK = auto()
    """Reasoning with no text. It is left out, but as given it would have cut a call off from its result."""
    ASSISTANT = auto()
    SEARCH = auto()
    CALL = auto()
    OUTPUT = auto()


type Entry = tuple[Role, int, Json]

_ROLES = {"user": Role.USER, "assistant": Role.ASSISTANT, "developer": Role.NOTICE, "system": Role.NOTICE}


class Reader:
    def __init__(self, names: ToolNames, is_pro: bool, changes: list[Change]) -> None:
        self._names, self._is_pro, self._changes = names, is_pro, changes
        self._opening_length = 0

    def read(self, items: list[Json], positions: range) -> Iterator[Entry]:
        readers = {
            "message": self._message,
            "reasoning": self._reasoning,
            "function_call": self._call,
            "custom_tool_call": self._call,
            "function_call_output": self._output,
            "custom_tool_call_output": self._output,
            "tool_search_call": self._tool_search_call,
            "tool_search_output": self._tool_search_output,
            "web_search_call": self._web_search,
        }
        for position in positions:
            item = items[position]
            if entry := readers.get(type_of(item), self._unread)(position, item):
                yield entry

    def _note(self, rule: Rule, position: int, detail: str = "") -> None:
        self._changes.append(Change(rule, position, detail))

    def _message(self, position: int, item: Json) -> Entry:
        if item["role"] not in _ROLES:
            self._note(Rule.BAD_PART, position, f"the role {item['role']}")
            item = {**item, "role": "user"}
        elif item["role"] == "system" and self._is_pro:
            if position == self._opening_length:
                self._opening_length += 1
            else:
                self._note(Rule.LATE_SYSTEM, position)
                item = {**item, "role": "developer"}
        return _ROLES[item["role"]], position, self._with_readable(item, "content", item["role"], position)

    def _output(self, position: int, item: Json) -> Entry:
        return Role.OUTPUT, position, self._with_readable(item, "output", "tool", position)

    def _with_readable(self, item: Json, field: str, role: str, position: int) -> Json:
        given = item.get(field)
        content = readable_content(given, role, not self._is_pro, position, self._changes)
        return item if content is given else {**item, field: content}

    def _reasoning(self, position: int, item: Json) -> Entry:
        content = item.get("content")
        if not (content and len(content) == 1 and _is_reasoning_text(content[0])):
            text = text_of(content)
            if content and not all(map(_is_reasoning_part, content)):
                self._note(Rule.BAD_PART, position, "reasoning content")
            if not text and (text := text_of(item.get("summary"))):
                self._note(Rule.SUMMARY_AS_REASONING, position)
            if not text:
                self._note(Rule.EMPTY_REASONING, position)
                return Role.BLANK, position, item
            item = {**item, "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        if (item.get("encrypted_content") or "").startswith(OPENAI_CIPHERTEXT_PREFIX):
            item = without(item, "encrypted_content")
        return Role.REASONING, position, item

    def _call(self, position: int, item: Json) -> Entry:
        name = self._names.flat(item.get("namespace") or "", item["name"])
        is_custom = item["type"] == "custom_tool_call"
        field = "input" if is_custom else "arguments"
        if item.get(field) is None:
            self._note(Rule.BAD_PART, position, f"a call without {field}")
            item = {**item, field: "" if is_custom else "{}"}
        lower = is_custom and not ((tool := self._names.declared.get(name)) and tool.is_native_patch)
        if lower or name != item["name"] or "namespace" in item:
            if name not in self._names.declared:  # A declared tool's change covers its calls.
                self._note(Rule.FLAT_NAME, position, name)
            item = {**item, "name": name}
            item.pop("namespace", None)
        if lower:
            item["type"], item["arguments"] = "function_call", json_text({"input": item.pop("input")})
        return Role.CALL, position, item

    def _tool_search_call(self, position: int, item: Json) -> Entry:
        self._note(Rule.TOOL_SEARCH, position)
        return Role.CALL, position, self._function_call(item, "tool_search", item.get("arguments"))

    def _tool_search_output(self, position: int, item: Json) -> Entry:
        self._note(Rule.TOOL_SEARCH, position)
        found = [self._names.flat(*declared.tool[:2]) for declared in declarations(item.get("tools"), position)]
        text = f"These tools can now be called: {', '.join(found)}" if found else "No tools were found."
        return (
            Role.OUTPUT,
            position,
            {"type": "function_call_output", "call_id": item.get("call_id") or "", "output": text},
        )

    def _function_call(self, item: Json, name: str, arguments: object) -> Json:
        return {
            "type": "function_call",
            "call_id": item.get("call_id") or "",
            "name": self._names.flat("", name),
            "arguments": arguments if isinstance(arguments, str) else json_text(arguments or {}),
        }

    def _web_search(self, position: int, item: Json) -> Entry:
        action = item.get("action") or {}
        if action.get("type") == "search" and action.get("queries") is None:
            self._note(Rule.SEARCH_QUERIES, position)
            item = {**item, "action": {**action, "queries": [action["query"]] if action.get("query") else []}}
        return Role.SEARCH, position, item

    def _unread(self, position: int, item: Json) -> Entry | None:
        kind = type_of(item)
        if kind in COMPACTION_TYPES:
            return Role.ASIDE, position, compaction_as_message(item, position, self._changes)
        if kind == "compaction_trigger":
            return None
        self._note(Rule.HIDDEN_TOOLS if kind == "additional_tools" else Rule.UNREAD_ITEM, position, kind)
        if kind in ("additional_tools", "configuration_update"):
            return None  # These reach the request as `tools` and `reasoning`.
        if kind == "local_shell_call":
            return Role.CALL, position, self._function_call(item, "local_shell", item.get("action"))
        if kind == "local_shell_call_output":
            call_id = item.get("call_id") or item.get("id")
            output = {"type": "function_call_output", "call_id": call_id, "output": text_of(item.get("output"))}
            return Role.OUTPUT, position, output
        if kind == "agent_message":
            parts = [
                opened_part(part, position, self._changes) if part.get("type") == "encrypted_content" else part
                for part in parts_of(item.get("content"))
            ]
            task = {
                "type": "message",
                "role": "user",
                "content": readable_content(parts, "user", not self._is_pro, position, []),
            }
            return Role.ASIDE, position, task
        return Role.ASIDE, position, message("user", _described(item))


def _is_reasoning_text(part: Json | None) -> bool:
    return bool(part and part.get("type") == "reasoning_text" and part.get("text"))


def _is_reasoning_part(part: Json | None) -> bool:
    return bool(part and part.get("type") in ("reasoning_text", "text") and part.get("text") is not None)


def _described(item: Json) -> str:
    """An item of a type that we do not know: keep what is likely to be text."""
    values = (item.get(name) for name in ("content", "text", "input", "arguments", "action", "operation", "output"))
    texts = [text_of(value) or json_text(value) for value in values if value]
    kept = "\n".join(text for text in texts if ";base64," not in text)
    return f"[{type_of(item)}]\n{kept}" if kept else left_out(f"an item of type {type_of(item)}")
