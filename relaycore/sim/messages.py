"""Anthropic's Messages, with the refusals that are documented or reported of Claude."""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any, Literal

from relaycore.sim.script import (
    Cache,
    Json,
    Rejection,
    Reply,
    Request,
    Say,
    Script,
    as_lines,
    ask,
    event_stream,
    json_reply,
    pieces,
    say_done,
    signature_of,
)

_FIELDS = "model messages system max_tokens tools tool_choice stream temperature top_p top_k stop_sequences thinking"
_FIELDS += " output_config metadata service_tier cache_control"
_BLOCKS = {
    "user": ("text", "image", "document", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_BINDING_BETA = "thinking-binding-controls-2026-08-01"


class MessagesSimulator:
    path = "/messages"

    def __init__(
        self,
        script: Script = say_done,
        thinking: Literal["adaptive", "enabled", "either"] = "either",
        trusting: bool = False,
        check: Callable[[Json], None] | None = None,
    ) -> None:
        """An `adaptive` model binds thinking to everything before it. A `trusting` one accepts any signature or key."""
        self.script, self.thinking, self.trusting, self.check = script, thinking, trusting, check
        self._cache = Cache()

    def __call__(self, request: Request) -> Reply:
        body = request.body
        try:
            if request.headers and not self.trusting:
                _check_headers(request.headers, body)
            request.prompt = self.accept(body)
        except Rejection as rejection:
            error = {"type": "error", "error": {"type": rejection.code, "message": str(rejection)}}
            return json_reply(error, rejection.status)
        cached = self._cache.hit(request.prompt) // 4 if _marks_in(body) else 0
        usage = {"input_tokens": len(request.prompt) // 4 - cached, "cache_read_input_tokens": cached}
        say = ask(self.script, request)
        message = {"id": f"msg_{secrets.token_hex(8)}", "type": "message", "role": "assistant", "model": body["model"]}
        message |= {"content": _content(say, request), "stop_reason": "tool_use" if say.calls else "end_turn"}
        message["usage"] = usage | {"output_tokens": 9}
        return event_stream(_events(message)) if body.get("stream") else json_reply(message)

    def accept(self, body: Json) -> str:
        """Validate a request and return its prompt, with a line for the system blocks and for each tool and message."""
        self._check_settings(body)
        _check_tools(body.get("tools") or [])
        messages = [{**message, "content": _blocks(message["content"])} for message in body["messages"]]
        if not messages:
            raise Rejection("messages: at least one message is required")
        if messages[-1]["role"] == "assistant":
            raise Rejection("This model does not support assistant message prefill.")
        prompt = as_lines(*_unmarked(body.get("tools") or []), _unmarked(_blocks(body.get("system") or [])))
        for index, message in enumerate(messages):
            _check_blocks(message, index)
            _check_results(message, messages[index - 1] if index else {"content": []}, index)
            for at, block in enumerate(message["content"]):
                if block["type"] == "thinking" and not self.trusting:
                    self._check_signature(block, prompt, f"messages.{index}.content.{at}", body)
            prompt += as_lines(_unmarked(message))
        if (body.get("thinking") or {}).get("type") == "enabled" == self.thinking:
            _check_open_turn(messages)
        if self.check:
            self.check(body)
        return prompt

    def _check_settings(self, body: Json) -> None:
        for name in body.keys() - _FIELDS.split():
            raise Rejection(f"{name}: Extra inputs are not permitted")
        for name in {"max_tokens", "messages"} - body.keys():
            raise Rejection(f"{name}: Field required")
        thinking = body.get("thinking") or {}
        if (thinking.get("type"), self.thinking) == ("enabled", "adaptive"):
            raise Rejection('"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive".')
        if (thinking.get("type"), self.thinking) == ("adaptive", "enabled"):
            raise Rejection("adaptive thinking is not supported on this model")
        if thinking.get("type") == "enabled" and not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
            raise Rejection("`max_tokens` must be greater than `thinking.budget_tokens`, which is at least 1024.")
        if _marks_in(body) > 4:
            raise Rejection("A maximum of 4 blocks with cache_control may be provided.")

    def _check_signature(self, block: Json, before: str, place: str, body: Json) -> None:
        of_text, _, of_prefix = block.get("signature", "").partition(":")
        invalid = f"{place}: Invalid `signature` in `thinking` block"
        if of_text != signature_of(block["thinking"]):
            raise Rejection(invalid)
        binding = (body.get("thinking") or {}).get("block_binding") or {}
        is_bound = self.thinking == "adaptive" and binding.get("prefix_mismatch_behavior") != "drop_block"
        if is_bound and of_prefix != signature_of(before):
            raise Rejection(f"{invalid}. The block is bound to a different conversation.")


def _check_headers(headers: dict[str, str], body: Json) -> None:
    if not headers.keys() & {"x-api-key", "authorization"}:
        raise Rejection("x-api-key header is required", "authentication_error", 401)
    if "anthropic-version" not in headers:
        raise Rejection("anthropic-version: header is required")
    if "block_binding" in (body.get("thinking") or {}) and _BINDING_BETA not in headers.get("anthropic-beta", ""):
        raise Rejection("thinking.block_binding: Extra inputs are not permitted")


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _unmarked(value: Any) -> Any:
    """Remove `cache_control` markers, which are not part of the prompt."""
    if isinstance(value, list):
        return list(map(_unmarked, value))
    kept = {name: inner for name, inner in value.items() if name != "cache_control"}
    return kept | {"content": _unmarked(kept["content"])} if isinstance(kept.get("content"), list) else kept


def _marks_in(body: Json) -> int:
    lists = [body.get("tools") or [], body.get("system") or [], *(message["content"] for message in body["messages"])]
    return sum("cache_control" in one for one in (body, *(block for blocks in lists for block in _blocks(blocks))))


def _check_tools(tools: list[Json]) -> None:
    for index, tool in enumerate(tools):
        if not _NAME.fullmatch(tool.get("name", "")):
            raise Rejection(f"tools.{index}.custom.name: String should match pattern '^{_NAME.pattern}$'")
        if tool.get("input_schema", {}).get("type") != "object":
            raise Rejection(f"tools.{index}.custom.input_schema.type: Input should be 'object'")
        if tool["input_schema"].keys() & {"oneOf", "anyOf", "allOf"}:
            reason = "input_schema does not support oneOf, allOf, or anyOf at the top level"
            raise Rejection(f"tools.{index}.custom.input_schema: {reason}")
    if len({tool["name"] for tool in tools}) < len(tools):
        raise Rejection("tools: Tool names must be unique.")


def _check_blocks(message: Json, index: int) -> None:
    if message["role"] not in _BLOCKS:
        raise Rejection(f"messages.{index}.role: Input should be 'user' or 'assistant'")
    if not message["content"]:
        raise Rejection(f"messages.{index}: all messages must have non-empty content")
    if message["content"][-1]["type"] == "thinking":
        raise Rejection(f"messages.{index}: The final block in an assistant message cannot be `thinking`.")
    for at, block in enumerate(message["content"]):
        place = f"messages.{index}.content.{at}"
        if block["type"] not in _BLOCKS[message["role"]]:
            raise Rejection(f"{place}: Input tag '{block['type']}' does not match any of the expected tags")
        if block["type"] == "tool_use" and not _NAME.fullmatch(block["id"]):
            raise Rejection(f"{place}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")
        if block["type"] == "tool_use" and not isinstance(block["input"], dict):
            raise Rejection(f"{place}.tool_use.input: Input should be a valid dictionary")
        for one in (block, *_blocks(block.get("content") or [])):
            if one["type"] == "text" and not one["text"].strip():
                raise Rejection("messages: text content blocks must be non-empty")


def _check_results(message: Json, before: Json, index: int) -> None:
    asked = [block["id"] for block in before["content"] if block["type"] == "tool_use"]
    given = [block.get("tool_use_id") for block in message["content"]]
    if len(set(asked)) < len(asked):
        raise Rejection(f"messages.{index - 1}: `tool_use` ids must be unique")
    if set(given[: len(asked)]) != set(asked):
        raise Rejection(
            f"messages.{index - 1}: `tool_use` ids were found without `tool_result` blocks immediately after"
        )
    if any(given[len(asked) :]):
        raise Rejection(f"messages.{index}: unexpected `tool_use_id` found in `tool_result` blocks")


def _check_open_turn(messages: list[Json]) -> None:
    """Check the current turn, which starts at the last user message that has no tool result."""
    opens = [one["role"] == "user" and one["content"][0]["type"] != "tool_result" for one in messages]
    index = max((at for at, is_opening in enumerate(opens) if is_opening), default=-1) + 1
    if index < len(messages) and "thinking" not in (kind := messages[index]["content"][0]["type"]):
        raise Rejection(
            f"messages.{index}.content.0.type: Expected `thinking` or `redacted_thinking`, but found `{kind}`."
        )


def _content(say: Say, request: Request) -> list[Json]:
    calls: list[Json] = [
        {"type": "tool_use", "id": f"toolu_{secrets.token_hex(8)}", "name": call.name, "input": call.as_object}
        for call in say.calls
    ]
    blocks = say.in_order({"type": "text", "text": say.text}, calls)
    if say.reasoning and (request.body.get("thinking") or {}).get("type") in ("adaptive", "enabled"):
        signature = f"{signature_of(say.reasoning)}:{signature_of(request.prompt)}"
        blocks.insert(0, {"type": "thinking", "thinking": say.reasoning, "signature": signature})
    return blocks


def _events(message: Json) -> Iterator[Json]:
    opening = {**message, "content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    yield from ({"type": "message_start", "message": opening}, {"type": "ping"})
    for index, block in enumerate(message["content"]):
        if (kind := block["type"]) == "tool_use":
            empty: Json = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": one} for one in pieces(json.dumps(block["input"]))]
        else:
            empty = dict.fromkeys(block.keys() - {"type"}, "")
            deltas = [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block[kind])]
        if kind == "thinking":
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    usage = {"output_tokens": message["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}
