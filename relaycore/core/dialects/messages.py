"""Encode a request for Anthropic's Messages API."""

import base64
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile

import orjson

from relaycore.core.dialects import dialect
from relaycore.core.dialects.dialect import Encoded, PositionedMessage, RequestSettings, cannot_carry
from relaycore.core.dialects.messages_answer import MessagesDecoder
from relaycore.core.repair import Repaired, Target
from relaycore.core.repair.content import CACHE_MARK
from relaycore.core.repair.rules.protocols import AdaptiveThinking, BoundThinking
from relaycore.core.wire.ciphertext import ReasoningEnvelopes
from relaycore.core.wire.item_types import is_from_model, is_instruction, type_of
from relaycore.core.wire.items import (
    MEDIA_TYPES,
    Json,
    content_or_summary,
    is_json_object,
    is_text_part,
    parts_of,
    without,
    without_nulls,
)
from relaycore.profiles import Profile
from relaycore.profiles.layers import SMALLEST_BUDGET

_VERSION = "2023-06-01"
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576, "max": 49_152}
_EFFORTS = {"minimal": "low", "ultra": "max"}
_TIERS = {"default": "standard_only", "auto": "auto", "priority": "auto", "fast": "auto"}
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_RENAMED = {"output_config.effort": "reasoning.effort", "output_config.format": "text.format"}
_RENAMED |= {"max_tokens": "max_output_tokens"}
_EMPTY_TEXT = {"type": "text", "text": "(empty)"}
_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,")

type _SourcedBlock = tuple[int, list[str], Json]
"""An item's index, the path within that item, and the block made from it."""


class MessagesDialect(dialect.TranslatingDialect):
    path, renamed = "/messages", _RENAMED

    def headers(self, given: Mapping[str, str], target: Target) -> dict[str, str]:
        """Send a bearer key in both headers, since servers differ in which they read."""
        headers = {"anthropic-version": _VERSION} | super().headers(given, target)
        scheme, _, key = given.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            headers["x-api-key"] = key
        if BoundThinking.is_on(target.profile):
            headers["anthropic-beta"] = ",".join(filter(None, (given.get("anthropic-beta"), _BINDING_BETA)))
        return headers

    def encode(self, repaired: Repaired, target: Target, earlier: Encoded | None = None) -> Encoded:
        settings = RequestSettings(repaired.body, "messages")
        history = _MessagesHistory("messages", repaired.body, target, earlier)
        system = history.system_blocks(settings.take("instructions"))
        return history.encode(settings.finish(_fields(settings, target.profile) | {"system": system or None}))

    def decoder(self, repaired: Repaired, target: Target) -> MessagesDecoder:
        return MessagesDecoder(ReasoningEnvelopes(target.origin, "messages", target.model))

    def _locate(self, items: list[Json], steps: list[str]) -> tuple[int, list[str]]:
        sourced = _sourced_blocks(items, ReasoningEnvelopes("", "", ""))
        if len(steps) < 2 or not steps[1].isdecimal() or int(steps[1]) >= len(sourced):
            return 0, steps[:1]
        index, to_part, block = sourced[int(steps[1])]
        return index, to_part + steps[3 if steps[2:3] == [block["type"]] and steps[3:] else 2 :]


def _fields(settings: RequestSettings, profile: Profile) -> Json:
    fields = settings.take_all("model", "stream", "temperature", "top_p")
    fields["max_tokens"] = settings.take("max_output_tokens") or profile.messages.max_tokens
    settings.take("store")  # The protocol has no store.
    effort = settings.take("reasoning.effort")
    if effort is not None and effort not in ("none", "ultra", *_BUDGETS):
        raise cannot_carry("messages", "this effort", "reasoning.effort")
    fields["thinking"] = _thinking(effort, fields["max_tokens"], profile)
    named = _EFFORTS.get(effort, effort) if AdaptiveThinking.is_used(profile) and effort != "none" else None
    fields["output_config"] = without_nulls({"effort": named, "format": _format(settings.take("text.format"))}) or None
    if user := next(filter(None, settings.take_all("safety_identifier", "user").values()), None):
        fields["metadata"] = {"user_id": user}
    if tier := settings.take("service_tier"):
        if str(tier) not in _TIERS:
            raise cannot_carry("messages", "this `service_tier`", "service_tier")
        fields["service_tier"] = _TIERS[tier]
    choice, is_parallel = settings.take("tool_choice"), settings.take("parallel_tool_calls")
    if tools := settings.tools():
        fields["tools"] = list(map(_tool, tools))
        fields["tool_choice"] = _tool_choice(choice or "auto", is_parallel is not False)
    return fields


def _thinking(effort: str | None, limit: int, profile: Profile) -> Json | None:
    if effort == "none":
        return {"type": "disabled"}
    if AdaptiveThinking.is_used(profile):
        thinking: Json = {"type": "adaptive", "display": "summarized"}
    elif effort and limit > SMALLEST_BUDGET:
        # The limit counts thinking too, and the answer needs its share.
        budget = min(_BUDGETS.get(effort, _BUDGETS["max"]), limit * 3 // 4)
        thinking = {"type": "enabled", "budget_tokens": max(budget, SMALLEST_BUDGET)}
    else:
        return None
    if BoundThinking.is_on(profile):
        thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
    return thinking


def _format(wanted: object) -> Json | None:
    if not isinstance(wanted, dict) or wanted.get("type") == "text":
        return None
    if wanted.get("type") != "json_schema":
        raise cannot_carry("messages", "an output format with no schema", "text.format")
    described = without_nulls({"description": wanted.get("description")})
    return {"type": "json_schema", "schema": described | (wanted.get("schema") or {})}


def _tool(tool: Json) -> Json:
    schema = {"type": "object", **(tool.get("parameters") or {"properties": {}})}
    translated = {"input_schema": schema, "strict": tool.get("strict") or None}
    return without_nulls(without(tool, "type", "parameters") | translated)


def _tool_choice(choice: Json | str, is_parallel: bool) -> Json | None:
    if isinstance(choice, dict) and choice["type"] == "function":
        chosen: Json = {"type": "tool", "name": choice.get("name")}
    elif isinstance(choice, str) and choice in _CHOICES:
        chosen = {"type": _CHOICES[choice]}
    else:
        raise cannot_carry("messages", "this `tool_choice`", "tool_choice")
    if not is_parallel and choice != "none":
        return chosen | {"disable_parallel_tool_use": True}
    return None if choice == "auto" else chosen


class _MessagesHistory(dialect.HistoryEncoder):
    @cached_property
    def _opening(self) -> list[Json]:
        """The instructions with which the history begins. They go into `system`."""
        return list(takewhile(is_instruction, self._items))

    def system_blocks(self, instructions: str | None) -> list[Json]:
        contents = [instructions, *(item.get("content") for item in self._opening)]
        return dialect.with_mark([block for content in contents for block in _blocks(content)], self._mark)

    def _messages(self, start: int) -> list[PositionedMessage]:
        messages: list[PositionedMessage] = []
        for position, run in self._runs(max(start, len(self._opening))):
            blocks = [block for _, _, block in _sourced_blocks(run, self._envelopes)] or [_EMPTY_TEXT]
            messages.append((position, {"role": "assistant" if is_from_model(run[0]) else "user", "content": blocks}))
        for _, message in (messages[at] for at in dialect.request_ends(messages)):
            message["content"] = dialect.with_mark(message["content"], self._mark)
        return messages


def _sourced_blocks(items: list[Json], envelopes: ReasoningEnvelopes) -> list[_SourcedBlock]:
    """Return one message's blocks. Thinking that came between an answer's calls is put back there."""
    sourced: list[_SourcedBlock] = []
    waiting: list[tuple[int, _SourcedBlock]] = []
    calls = 0
    for index, item in enumerate(items):
        kind = type_of(item)
        if kind == "reasoning":
            envelope = envelopes.open(item) or {}
            waiting.append((envelope.get("calls_before", 0), (index, [], _thinking_block(item, envelope))))
        elif kind == "message":
            parts = enumerate(parts_of(item.get("content")))
            sourced += [(index, ["content", str(at)], block) for at, part in parts for block in _blocks([part])]
        elif kind == "function_call":
            sourced.append((index, [], _tool_use(item)))
            calls += 1
        elif kind == "function_call_output":
            result = {"type": "tool_result", "tool_use_id": item.get("call_id")}
            blocks = _blocks(item.get("output"))
            # A mark belongs on the result, and not inside it.
            result |= {"content": [without(block, CACHE_MARK) for block in blocks] or None} | dialect.own_mark(*blocks)
            sourced.append((index, [], without_nulls(result)))
        else:
            raise cannot_carry("messages", f"an item of type {kind}", "input")
        while waiting and waiting[0][0] <= calls:
            sourced.append(waiting.pop(0)[1])
    return sourced


def _thinking_block(item: Json, envelope: Json) -> Json:
    if "data" in envelope:
        return {"type": "redacted_thinking", "data": envelope["data"]}
    return {"type": "thinking", "thinking": content_or_summary(item), "signature": envelope.get("signature", "")}


def _tool_use(call: Json) -> Json:
    if not is_json_object(arguments := call.get("arguments") or "{}"):
        raise cannot_carry("messages", "arguments that are no JSON object", "input")
    return {"type": "tool_use", "id": call.get("call_id"), "name": call["name"], "input": orjson.Fragment(arguments)}


def _blocks(content: str | list[Json | None] | None) -> list[Json]:
    """Convert content to blocks, dropping blank text, which the API refuses."""
    parts = [part for part in parts_of(content) if not is_text_part(part) or (part["text"] or "").strip()]
    return [_block(part) | dialect.own_mark(part) for part in parts]


def _block(part: Json) -> Json:
    if is_text_part(part):
        return {"type": "text", "text": part["text"]}
    kind = part.get("type")
    url = part.get("image_url") or part.get("file_url") or part.get("file_data")
    if kind not in MEDIA_TYPES or not isinstance(url, str):
        raise cannot_carry("messages", f"this part of type {kind}", "input")
    if header := _DATA_URL.match(url):
        source = {"type": "base64", "media_type": header[1], "data": url[header.end() :]}
    elif part.get("file_data"):
        source = {"type": "base64", "media_type": "application/pdf", "data": url}
    else:
        source = {"type": "url", "url": url}
    if kind == "input_image":
        return {"type": "image", "source": source}
    if source.get("media_type", "application/pdf") != "application/pdf":
        source = {"type": "text", "media_type": "text/plain", "data": _text_in(source["data"])}
    return without_nulls({"type": "document", "source": source, "title": part.get("filename")})


def _text_in(data: str) -> str:
    try:
        return base64.b64decode(data).decode()
    except ValueError:
        raise cannot_carry("messages", "a file that is neither a PDF nor text", "input") from None
