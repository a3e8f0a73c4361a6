"""Our imitation of DeepSeek's converter, for where that is not installed. It knows the common refusals, not all."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from relaycore.sim.chat import ChatSimulator
from relaycore.sim.generic import plain_events
from relaycore.sim.hosted import CALLS, MISSING_REASONING, OUTPUTS, SHAPE_ERROR, check_reasoning, check_shapes
from relaycore.sim.images import check_for_deepseek, images_in, size_of
from relaycore.sim.messages import MessagesSimulator
from relaycore.sim.script import (
    CHARACTERS_PER_TOKEN,
    Json,
    Rejection,
    Reply,
    Request,
    Say,
    as_lines,
    items_of,
    reply_with,
)

_MODELS = ("deepseek-flash", "deepseek-v4-flash", "deepseek-v4-pro")
_CHOICES = {
    ("reasoning", "effort"): "none minimal low medium high xhigh ultra max",
    ("reasoning", "summary"): "auto concise detailed",
    ("text", "verbosity"): "low medium high",
    ("tool_choice", "type"): "function web_search web_search_2025_08_26 custom",
}
_RANGES = {
    "max_output_tokens": (1, 393216, "max_tokens value, the valid range of max_tokens is [1, 393216]"),
    "temperature": (0, 2, "temperature value, the valid range of temperature is [0, 2]"),
    "top_p": (1e-300, 1, "top_p value, the valid range of top_p is (0, 1.0]"),
    "top_logprobs": (0, 20, "top_logprobs value, the valid range of top_logprobs is [0, 20]."),
}
_SCHEMA_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_NAME = "^[a-zA-Z0-9_-]+$"


class Imitation:
    name = "relaycore's imitation of DeepSeek's request converter"

    def __init__(self, api: str) -> None:
        self.api = api

    def read(self, body: Json, context_tokens: int) -> tuple[None, str]:
        if (model := body.get("model")) not in _MODELS:
            raise Rejection(f"The supported API model names are {', '.join(_MODELS)}, but you passed {model}.")
        try:
            prompt = _read_responses(body) if self.api == "responses" else self._read_messages(body)
        except (AttributeError, KeyError, TypeError):
            raise Rejection(f"{SHAPE_ERROR}a field is missing or has the wrong type") from None
        if len(prompt) // CHARACTERS_PER_TOKEN > context_tokens:
            raise Rejection(f"This model's maximum context length is {context_tokens} tokens.")
        return None, prompt

    def reply(self, request: Request, parsed: None, say: Say, cached: int) -> Reply:
        if self.api != "responses":
            return self._simulator(say)(request)

        events = plain_events(request, say)
        events[-1]["response"]["usage"]["input_tokens_details"] = {"cached_tokens": cached // CHARACTERS_PER_TOKEN}
        return reply_with(events, bool(request.body.get("stream")))

    def _simulator(self, say: Say) -> ChatSimulator | MessagesSimulator:
        if self.api == "chat":
            return ChatSimulator(lambda _: say, vendor="deepseek")
        return MessagesSimulator(lambda _: say, trusting=True)

    def _read_messages(self, body: Json) -> str:
        """Check Chat and Messages as any server of theirs would, and then for reasoning."""
        prompt = self._simulator(Say()).accept(body)
        if (body.get("thinking") or {}).get("type") == "disabled" or body.get("reasoning_effort") == "none":
            return prompt
        for message in reversed(body["messages"]):
            kinds = [part["type"] for part in message["content"]] if isinstance(message.get("content"), list) else []
            if message["role"] == "user" and "tool_result" not in kinds:
                break
            has_thought = message.get("reasoning_content") or "thinking" in kinds
            if (message.get("tool_calls") or "tool_use" in kinds) and not has_thought:
                name = "reasoning_content" if self.api == "chat" else "content[].thinking"
                raise Rejection(MISSING_REASONING.replace("reasoning_text", name))
        return prompt


def _read_responses(body: Json) -> str:
    skipped = ("tool_search_call", "tool_search_output") if body["model"].endswith("pro") else ()
    read = {"message", "reasoning", "web_search_call", *CALLS, *OUTPUTS}.difference(skipped)
    for item in items_of(body):
        _check_item(item)
    check_shapes(body)
    _check_settings(body)
    items = [item for item in items_of(body) if (item.get("type") or "message") in read]
    if not (items_of(body) or body.get("instructions")):
        raise Rejection("Input items array must not be empty")
    found = [tool for item in items if item.get("type") == "tool_search_output" for tool in item.get("tools") or ()]
    tools = _checked_tools([*(body.get("tools") or ()), *found], body)
    _check_pairs(items)
    if (body.get("reasoning") or {}).get("effort") != "none":
        if tools and body.get("tool_choice") not in (None, "auto", "none"):
            raise Rejection("Thinking mode does not support this tool_choice")
        _check_last_turns(items, bool(tools) and body.get("tool_choice") != "none")
        check_reasoning(body)
    prompt = as_lines(body.get("instructions"), *(body.get("tools") or ()), *map(_as_read, items))
    _check_images(body, prompt)
    return prompt


def _as_read(item: Json) -> Json:
    """Return the part of an item that reaches the model. An image counts for little."""
    read = {name: item[name] for name in ("role", "name", "arguments", "input", "tools") if name in item}
    parts = item.get("content") or item.get("output") or ""
    return read | {"text": parts if isinstance(parts, str) else "".join(part.get("text") or "" for part in parts)}


def _check_choice(value: object, choices: str) -> None:
    if value not in choices.split():
        expected = ", ".join(f"`{choice}`" for choice in choices.split())
        raise Rejection(f"{SHAPE_ERROR}unknown variant `{value}`, expected one of {expected}")


def _check_settings(body: Json) -> None:
    for (holder, name), choices in _CHOICES.items():
        if isinstance(body.get(holder), dict) and body[holder].get(name) is not None:
            _check_choice(body[holder][name], choices)
    if isinstance(body.get("tool_choice"), str):
        _check_choice(body["tool_choice"], "none auto required")
    if (body.get("text") or {}).get("format", {}) is None:
        raise Rejection(f"{SHAPE_ERROR}invalid type: null, expected internally tagged enum ResponsesTextFormat")
    for name, (lowest, highest, complaint) in _RANGES.items():
        if body.get(name) is not None and not lowest <= body[name] <= highest:
            raise Rejection(f"Invalid {complaint}")


def _check_item(item: Json) -> None:
    kind = item.get("type") or "message"
    if kind == "function_call" and not isinstance(item["arguments"], str):
        raise TypeError
    if kind == "reasoning" and not all(isinstance(part["text"], str) for part in item.get("content") or ()):
        raise TypeError
    if kind == "message":
        _check_choice(item["role"], "user assistant system developer")
        parts, choices = item["content"], "input_text output_text input_image input_file"
    elif kind in OUTPUTS[:2]:
        parts, choices = item["output"], "input_text input_image input_file"
    else:
        return
    for part in () if isinstance(parts, str) else parts:
        _check_choice(part["type"], choices)
        if part["type"] == "input_image" and item.get("role") == "assistant":
            raise Rejection("Image in assistant message is unsupported")


def _checked_tools(declared: list[Json], body: Json) -> list[Json]:
    """Check the tools, and return those that the model can call."""
    tools: dict[tuple[str, str], Json] = {}
    for index, outer in enumerate(declared):
        is_namespace = outer["type"] == "namespace"
        for tool in (outer, *outer["tools"]) if is_namespace else (outer,):
            if tool["type"] not in ("function", "custom", "namespace"):
                continue
            name = tool["name"]
            if tool["type"] == "custom" and is_namespace:
                raise Rejection(f"Currently custom tools are not allowed inside a namespace. Found '{name}'.")
            if tool["type"] == "custom" and name != "apply_patch":
                raise Rejection(f"Unsupported custom tool: '{name}'. Only 'apply_patch' is supported.")
            if not re.fullmatch(_NAME, name) or len(name) > 128:
                expected = f"Expected a string that matches the pattern '{_NAME}'."
                raise Rejection(f"Invalid 'tools[{index}].name': string does not match pattern. {expected}")
            if tool["type"] == "namespace":
                if tool is not outer:
                    _check_choice("namespace", "function custom")
                continue
            if (key := (outer["name"], name)) in tools:
                raise Rejection("Tool names must be unique.")
            tools[key] = tool
            if (schema := tool.get("parameters")) is not None:
                is_object = schema.get("type") == "object"
                for fault in _schema_faults(schema, schema) if is_object else ["the root must be an object"]:
                    raise Rejection(f"Invalid schema for function '{name}': {fault}")
    strict = {bool(tool.get("strict")) for tool in tools.values()}
    if len(strict) > 1:
        raise Rejection("Cannot use strict tool with non-strict tool in the same request")
    if True in strict and (body.get("text") or {}).get("format", {}).get("type", "text") != "text":
        raise Rejection("response_format should not be used with tools")
    return list(tools.values())


def _schema_faults(schema: Any, root: Json) -> Iterator[str]:
    if not isinstance(schema, dict):
        yield from () if isinstance(schema, bool) else ["a schema must be an object"]
        return
    kinds = schema.get("type", [])
    if any(kind not in _SCHEMA_TYPES for kind in (kinds if isinstance(kinds, list) else [kinds])):
        yield f"{kinds} is not a type"
    for name, kind in (("required", list), ("enum", list), ("properties", dict), ("description", str)):
        if not isinstance(schema.get(name, kind()), kind):
            yield f"`{name}` has the wrong type"
    if schema.get("$ref", "").startswith("#/"):
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else target
        if target is None:
            yield f"Pointer '{schema['$ref'][1:]}' does not exist"
    inner = [one for name in ("properties", "$defs") for one in schema.get(name, {}).values()]
    inner += [one for name in ("anyOf", "oneOf", "allOf") for one in schema.get(name, ())]
    for one in (*inner, schema.get("items", True)):
        yield from _schema_faults(one, root)


def _check_pairs(items: list[Json]) -> None:
    seen: set[str] = set()
    waiting: list[str] = []
    for item in [*items, {}]:
        call_id = item.get("call_id") or ""
        if item.get("type") in CALLS:
            if not call_id:
                raise Rejection("Invalid 'call_id': empty string.")
            if call_id in seen:
                raise Rejection(f"Duplicate 'call_id': {call_id}.")
            seen.add(call_id)
            waiting.append(call_id)
        elif item.get("type") in OUTPUTS:
            if call_id not in seen:
                raise Rejection(f"No tool call found for tool output with call_id {call_id}.")
            if call_id not in waiting:
                raise Rejection(f"Duplicate tool output for call_id: {call_id}.")
            waiting.remove(call_id)
        elif waiting:
            raise Rejection(f"No tool output found for tool call {waiting[0]}.")


@dataclass
class _AssistantTurn:
    has_thought: bool = False
    has_spoken: bool = False
    calls: list[str] = field(default_factory=list)


def _check_last_turns(items: list[Json], has_tools: bool) -> None:
    """Require reasoning at the start of the model's turns since the last user message."""
    turns = [_AssistantTurn()]
    for item in items:
        kind, role = item.get("type"), item.get("role")
        if role == "user":
            turns = [_AssistantTurn()]
        elif role == "assistant":
            turns[-1].has_spoken = True
        elif kind in CALLS:
            turns[-1].calls.append(item["call_id"])
        elif kind == "reasoning":
            if any(part.get("text") for part in item.get("content") or ()):
                turns.append(_AssistantTurn(has_thought=True))
        elif kind != "web_search_call":
            turns.append(_AssistantTurn())
    for turn in turns:
        is_needed = not any("_ET_" in call for call in turn.calls) if turn.calls else turn.has_spoken and has_tools
        if is_needed and not turn.has_thought:
            raise Rejection(MISSING_REASONING)


def _check_images(body: Json, prompt: str) -> None:
    check_for_deepseek(body, prompt)
    for place, part in images_in(body):
        url = part.get("image_url") or ""
        if not url.startswith(("data:", "http://", "https://")):
            raise Rejection(f"{place}: Unsupported image_url format")
        if url.startswith("data:") and not body["model"].endswith("pro") and not size_of(url):  # Pro ignores images.
            raise Rejection("You have uploaded an unsupported image.")
