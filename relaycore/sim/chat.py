"""A simulated Chat Completions server, with the refusals and quirks that users report of several vendors."""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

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
    chunk_stream,
    json_reply,
    pieces,
    say_done,
    signature_of,
)

_FIELDS = "model messages tools tool_choice parallel_tool_calls stream temperature top_p max_tokens response_format"
_FIELDS += " reasoning_effort"
_MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id")
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_SKIP = "skip_thought_signature_validator"


class _Vendor(NamedTuple):
    reasoning: str
    """The field in which it writes reasoning, and the only one in which it takes it back."""
    also_reads: str | None
    """The request fields that it accepts besides the common ones. None means that it ignores unknown fields."""
    unknown: str = "property '{}' is unsupported"


VENDORS = {
    "any": _Vendor("reasoning_content", None),
    "deepseek": _Vendor("reasoning_content", None),
    "openrouter": _Vendor("reasoning_details", None),
    "groq": _Vendor("reasoning", "stream_options store prompt_cache_key"),
    "mistral": _Vendor("", "prompt_cache_key", "{}: Extra inputs are not permitted"),
    "gemini": _Vendor("", "stream_options", 'Invalid JSON payload received. Unknown name "{}": Cannot find field.'),
    "openai": _Vendor(
        "", "stream_options store prompt_cache_key verbosity max_completion_tokens", "Unknown parameter: '{}'."
    ),
}


class ChatSimulator:
    path = "/chat/completions"

    def __init__(
        self, script: Script = say_done, vendor: str = "any", check: Callable[[Json], None] | None = None
    ) -> None:
        """`check` is an extra check of each request, which may raise a `Rejection`."""
        self.script, self.vendor, self.check = script, vendor, check
        self._cache = Cache()

    def __call__(self, request: Request) -> Reply:
        try:
            request.prompt = self.accept(request.body)
        except Rejection as rejection:
            return self._refusal(rejection)
        usage: Json = {"prompt_tokens": len(request.prompt) // 4, "completion_tokens": 9}
        usage["total_tokens"] = sum(usage.values())
        usage["prompt_tokens_details"] = {"cached_tokens": self._cache.hit(request.prompt) // 4}
        say, body = ask(self.script, request), request.body
        reason = "tool_calls" if say.calls and self.vendor != "gemini" else "stop"
        answer = {"id": f"chatcmpl-{secrets.token_hex(8)}", "model": body["model"], "created": 0}
        if not body.get("stream"):
            choice = {"index": 0, "message": self._whole(say), "finish_reason": reason}
            return json_reply({**answer, "object": "chat.completion", "choices": [choice], "usage": usage})
        choices = [{"delta": delta, "finish_reason": None} for delta in self._deltas(say)]
        chunks: list[Json] = [{"choices": [{"index": 0, **one}]} for one in choices]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
        if self.vendor == "mistral" or (body.get("stream_options") or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        return chunk_stream({**answer, "object": "chat.completion.chunk", **chunk} for chunk in chunks)

    def accept(self, body: Json) -> str:
        """Validate a request and return its prompt, with a line for each tool and message."""
        self._check_fields(body)
        _check_tools(body)
        if not (messages := body.get("messages")):
            raise Rejection("'messages' must not be empty.")
        for index, message in enumerate(messages):
            self._check_message(message, index)
        _check_order(messages)
        if self.vendor == "mistral":
            _check_as_mistral(messages)
        elif self.vendor == "gemini":
            _check_as_gemini(messages)
        if self.check:
            self.check(body)
        return as_lines(*(tool["function"] for tool in body.get("tools") or ()), *map(_as_read, messages))

    def _refusal(self, rejection: Rejection) -> Reply:
        if self.vendor != "gemini":
            return rejection.reply()
        error = {"code": rejection.status, "message": str(rejection), "status": "INVALID_ARGUMENT"}
        return json_reply([{"error": error}], rejection.status)

    def _check_fields(self, body: Json) -> None:
        vendor = VENDORS[self.vendor]
        if self.vendor == "openai" and "max_tokens" in body:
            raise Rejection("'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
        if "stream_options" in body and not body.get("stream"):
            raise Rejection("stream_options should be set along with stream = true")
        for name in body:
            if vendor.also_reads is not None and name not in f"{_FIELDS} {vendor.also_reads}".split():
                raise Rejection(vendor.unknown.format(name))

    def _check_message(self, message: Json, index: int) -> None:
        vendor, role, content = VENDORS[self.vendor], message.get("role"), message.get("content")
        if role not in ("system", "user", "assistant", "tool"):
            raise Rejection(f"messages[{index}].role: unknown variant `{role}`")
        for name in message:
            if vendor.also_reads is not None and name not in (*_MESSAGE_FIELDS, vendor.reasoning):
                raise Rejection(vendor.unknown.format(f"messages.{index}.{role}.{name}"))
        if role == "assistant" and (message.get("tool_calls") == [] or not (content or message.get("tool_calls"))):
            raise Rejection(f"messages[{index}]: an assistant message needs content or tool_calls")
        parts = {"user": ("text", "image_url", "file"), "assistant": ("text", "thinking")}.get(role, ("text",))
        if (role, self.vendor) == ("tool", "deepseek"):
            parts = ("text", "image_url")
        for at, part in enumerate(content if isinstance(content, list) else ()):
            if part["type"] not in parts or (part["type"] == "thinking" and self.vendor != "mistral"):
                raise Rejection(f"Invalid 'messages[{index}].content[{at}].type': '{part['type']}' for role '{role}'.")
        for detail in message.get("reasoning_details") or ():
            if self.vendor == "openrouter" and detail.get("signature") != signature_of(detail.get("text")):
                raise Rejection(f"messages.{index}.content.0: Invalid `signature` in `thinking` block")
        for at, call in enumerate(message.get("tool_calls") or ()):
            try:
                is_object = isinstance(json.loads(call["function"]["arguments"]), dict)
            except ValueError:
                is_object = False
            if not is_object:
                raise Rejection(f"messages[{index}].tool_calls[{at}].function.arguments: invalid JSON object")

    def _thinking(self, text: str) -> Json:
        if self.vendor == "mistral":
            return {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]}
        if self.vendor == "openrouter":
            return {"reasoning": text, "reasoning_details": [{"type": "reasoning.text", "index": 0, "text": text}]}
        return {field: text} if (field := VENDORS[self.vendor].reasoning) else {}

    def _calls(self, say: Say) -> list[Json]:
        calls: list[Json] = []
        for call in say.calls:
            function = {"name": call.name, "arguments": json.dumps(call.as_object)}
            calls.append({"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": function})
        if calls and self.vendor == "gemini":
            calls[0]["extra_content"] = {"google": {"thought_signature": signature_of(calls[0]["id"])}}
        return calls

    def _whole(self, say: Say) -> Json:
        message: Json = {"role": "assistant", "content": say.text}
        message |= self._thinking(say.reasoning) if say.reasoning else {}
        if isinstance(message["content"], list):
            message["content"] = [*message["content"], {"type": "text", "text": say.text}]
        for detail in message.get("reasoning_details", ()):
            detail["signature"] = signature_of(say.reasoning)
        return message | {"tool_calls": self._calls(say)} if say.calls else message

    def _deltas(self, say: Say) -> Iterator[Json]:
        yield {"role": "assistant", "content": ""}
        yield from map(self._thinking, pieces(say.reasoning))
        if say.reasoning and self.vendor == "openrouter":
            signed = {"type": "reasoning.text", "index": 0, "signature": signature_of(say.reasoning)}
            yield {"reasoning_details": [signed]}
        text = [{"content": piece} for piece in pieces(say.text)]
        yield from [] if say.text_last else text
        for index, call in enumerate(self._calls(say)):
            if self.vendor in ("gemini", "mistral"):
                yield {"tool_calls": [call]}
                continue
            yield {"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]}
            for piece in pieces(call["function"]["arguments"]):
                yield {"tool_calls": [{"index": index, "id": "", "function": {"arguments": piece}}]}
        yield from text if say.text_last else []


def _check_tools(body: Json) -> None:
    tools = body.get("tools") or []
    for name in ("tool_choice", "parallel_tool_calls"):
        if name in body and not tools:
            raise Rejection(f"'{name}' is only allowed when 'tools' are specified.")
    for index, tool in enumerate(tools):
        if tool["type"] != "function":
            raise Rejection(f"tools[{index}].type: unknown variant `{tool['type']}`, expected `function`")
        if not _NAME.fullmatch(name := tool["function"]["name"]):
            raise Rejection(f"Invalid 'tools[{index}].function.name': string does not match pattern.")
        if tool["function"].get("parameters", {"type": "object"}).get("type") != "object":
            raise Rejection(f"Invalid schema for function '{name}': the root must be an object.")
    if len({tool["function"]["name"] for tool in tools}) < len(tools):
        raise Rejection("Tool names must be unique.")


def _check_order(messages: list[Json]) -> None:
    waiting: list[str] = []
    for index, message in enumerate([*messages, {"role": None}]):
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                raise Rejection(f"messages[{index}]: role 'tool' must be a response to a preceding 'tool_calls'.")
            waiting.remove(message["tool_call_id"])
        elif waiting:
            raise Rejection("An assistant message with 'tool_calls' must be followed by tool messages.")
        else:
            waiting = [call["id"] for call in message.get("tool_calls") or ()]


def _check_as_mistral(messages: list[Json]) -> None:
    roles = [message["role"] for message in messages]
    for before, role in pairwise(roles):
        if role == "system" and before in ("assistant", "tool"):
            raise Rejection(f"Unexpected role 'system' after role '{before}'")
    if roles[-1] not in ("user", "tool"):
        raise Rejection(f"Expected last role User or Tool for serving but got {roles[-1]}")


def _check_as_gemini(messages: list[Json]) -> None:
    for call in (message["tool_calls"][0] for message in messages if message.get("tool_calls")):
        signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
        if not signature:
            raise Rejection("Function call is missing a thought_signature in functionCall parts.")
        if signature not in (_SKIP, signature_of(call["id"])):
            raise Rejection("Corrupted thought signature.")


def _as_read(message: Json) -> Json:
    """Return a message as the model reads it: cache marks are no part of it, and a lone text part is its text."""
    if not isinstance(content := message.get("content"), list):
        return message
    parts = [{name: value for name, value in part.items() if name != "cache_control"} for part in content]
    return message | {"content": parts[0]["text"] if [part.get("type") for part in parts] == ["text"] else parts}
