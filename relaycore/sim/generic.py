"""Responses servers other than OpenAI and DeepSeek, with the refusals reported of local servers and vendors."""

import json
import re
import secrets
from collections.abc import Callable

from relaycore.sim.script import (
    Json,
    Rejection,
    Reply,
    Request,
    Say,
    Script,
    as_lines,
    ask,
    item_events,
    items_of,
    reply_with,
    say_done,
)

_FIELDS = "model input instructions tools tool_choice parallel_tool_calls stream store temperature top_p"
_FIELDS += " max_output_tokens reasoning text"
_ITEM_FIELDS = {
    "message": "type role content",
    "reasoning": "type summary content",
    "function_call": "type call_id name arguments",
    "function_call_output": "type call_id output",
}
_TOOLS_OF_CODEX = ("custom", "namespace", "tool_search")
_ITEMS_OF_CODEX = "additional_tools agent_message compaction_trigger configuration_update context_compaction"
_ITEMS_OF_CODEX += " custom_tool_call custom_tool_call_output local_shell_call tool_search_call tool_search_output"
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class GenericSimulator:
    """A server that refuses Codex's own types and a damaged history, and accepts anything else."""

    def __init__(self, script: Script = say_done, check: Callable[[Json], None] | None = None) -> None:
        """`check` is an extra check of each request, which may raise a `Rejection`."""
        self.script, self.check = script, check

    def __call__(self, request: Request) -> Reply:
        try:
            request.prompt = self.accept(request.body)
        except Rejection as rejection:
            return rejection.reply()
        return reply_with(plain_events(request, ask(self.script, request)), bool(request.body.get("stream")))

    def accept(self, body: Json) -> str:
        """Validate a request and return its prompt, with a line for each tool and item."""
        _check_tools(body.get("tools") or [])
        items = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        items += items_of(body)
        self.check_form(body, items)
        for index, item in enumerate(items):
            _check_item(item, index)
        _check_order(items)
        if self.check:
            self.check(body)
        return as_lines(*(body.get("tools") or ()), *items)

    def check_form(self, body: Json, items: list[Json]) -> None:
        pass


class PlainSimulator(GenericSimulator):
    """A server that accepts only the plainest requests."""

    def __init__(
        self, script: Script = say_done, check: Callable[[Json], None] | None = None, also_reads: str = ""
    ) -> None:
        """`also_reads` names further fields of items."""
        super().__init__(script, check)
        self._also_reads = also_reads

    def check_form(self, body: Json, items: list[Json]) -> None:
        _check_fields(body, _FIELDS, "")
        _check_fields(body.get("reasoning") or {}, "effort summary", "reasoning.")
        _check_fields(body.get("text") or {}, "format", "text.")
        for index, tool in enumerate(body.get("tools") or ()):
            if tool["type"] != "function":
                raise Rejection(f"tool type '{tool['type']}' is not supported")
            _check_fields(tool, "type name description parameters strict", f"tools[{index}].")
        for index, item in enumerate(items):
            _check_plain_item(item, index, self._also_reads)


def _check_fields(holder: Json, known: str, path: str) -> None:
    for name in holder.keys() - known.split():
        raise Rejection(f'json: unknown field "{path}{name}"')


def _check_tools(tools: list[Json]) -> None:
    for index, tool in enumerate(tools):
        if tool["type"] in _TOOLS_OF_CODEX:
            raise Rejection(f"tool type '{tool['type']}' is not supported")
        if tool["type"] != "function":
            continue
        if not _NAME.fullmatch(tool["name"]):
            raise Rejection(f"Invalid 'tools[{index}].name': string does not match pattern.")
        if (tool.get("parameters") or {"type": "object"}).get("type") != "object":
            raise Rejection(f"Invalid schema for function '{tool['name']}': the root must be an object.")
    names = [tool["name"] for tool in tools if tool["type"] == "function"]
    if len(set(names)) < len(names):
        raise Rejection("Tool names must be unique.")


def _check_plain_item(item: Json, index: int, also_reads: str) -> None:
    kind = item.get("type", "message")
    if kind not in _ITEM_FIELDS:
        raise Rejection(f'unknown input item type: "{kind}"')
    _check_fields(item, f"{_ITEM_FIELDS[kind]} {also_reads}", f"input[{index}].")
    if kind == "message":
        if item["role"] in ("system", "developer") and (index or item["role"] == "developer"):
            raise Rejection("System message must be at the beginning.")
        allowed = () if item["role"] == "assistant" else ("input_text", "input_image")
        if not isinstance(item["content"], str) and any(part.get("type") not in allowed for part in item["content"]):
            raise Rejection(f"Invalid type for 'input[{index}].content'.")
    elif kind == "reasoning" and not (item.get("content") or also_reads):
        raise Rejection("item['content'] is not an array")
    elif kind == "function_call_output" and not isinstance(item.get("output"), str):
        raise Rejection("Output of tool call should be a string")


def _check_item(item: Json, index: int) -> None:
    if item.get("type") in _ITEMS_OF_CODEX.split():
        raise Rejection(f'unknown input item type: "{item["type"]}"')
    if item.get("type") == "function_call":
        if not _NAME.fullmatch(item["name"]):
            raise Rejection(f"Invalid 'input[{index}].name': string does not match pattern.")
        try:
            if not isinstance(json.loads(item["arguments"]), dict):
                raise Rejection("Function arguments must be an object.")
        except ValueError as error:
            raise Rejection(str(error)) from None


def _check_order(items: list[Json]) -> None:
    waiting: list[str] = []
    for item in [*items, {}]:
        if item.get("type") == "function_call":
            waiting.append(item.get("call_id") or "")
        elif item.get("type") == "function_call_output":
            if item.get("call_id") not in waiting:
                raise Rejection(f"No tool call found for tool output with call_id {item.get('call_id')}.")
            waiting.remove(item["call_id"])
        elif waiting:
            raise Rejection(f"No tool output found for tool call {waiting[0]}.")


def plain_events(request: Request, say: Say) -> list[Json]:
    """Write a stream with only the fields that a client needs, as small servers do."""
    calls: list[Json] = [
        {"type": "function_call", "call_id": _id("call"), "name": call.name, "arguments": json.dumps(call.as_object)}
        for call in say.calls
    ]
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": say.text}]}
    output = say.in_order(said, calls)
    if say.reasoning:
        output.insert(0, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": say.reasoning}]})
    for item in output:
        item["id"] = _id({"function_call": "fc", "message": "msg", "reasoning": "rs"}[item["type"]])
    usage = {"input_tokens": len(request.prompt) // 4, "output_tokens": 9}
    usage["total_tokens"] = sum(usage.values())
    response = {"id": _id("resp"), "object": "response"}
    created = {"type": "response.created", "response": {**response, "status": "in_progress"}}
    ended = {**response, "status": "completed", "output": output, "usage": usage}
    return [created, *item_events(output), {"type": "response.completed", "response": ended}]


def _id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(8)}"
