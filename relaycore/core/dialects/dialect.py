"""The interface of a dialect, and what Chat and Messages share in translating a request and the paths in its errors."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import orjson

from relaycore.core.dialects.decoding import AnswerDecoder
from relaycore.core.repair import Repaired, Target
from relaycore.core.repair.content import CACHE_MARK, cache_marks_outside_history, parts_in
from relaycore.core.repair.rules.caching import CacheMarks
from relaycore.core.wire.ciphertext import ReasoningEnvelopes
from relaycore.core.wire.errors import ApiError, RelayError
from relaycore.core.wire.incremental import shared_length
from relaycore.core.wire.item_types import is_from_model, type_of
from relaycore.core.wire.items import LITE_HEADER, Json, input_items, without, without_nulls
from relaycore.profiles.layers import UNFIT_SETTINGS

_TITLES = {"chat": "Chat Completions", "messages": "Messages"}
_MUST_BE_CARRIED = (
    *("previous_response_id", "conversation", "prompt", "background", "storage_routing"),
    *("moderation", "prompt_cache_options"),
)
"""Responses settings that cannot be dropped without changing the request's meaning."""


@dataclass(frozen=True)
class EncodedHistory:
    """An encoded history, kept so that the thread's next request encodes only its new messages."""

    context: object = None
    """Everything besides the items that the messages depend on."""
    items: list[Json] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """For each message, the position of its first item."""
    offsets: list[int] = field(default_factory=lambda: [0])
    """The byte offset in `text` of each message, and of the end."""
    text: memoryview | bytes = b""
    mark: Json | None = None
    """The cache mark that the relay added, if any. It adds one only if the client's items have none."""


class Encoded(NamedTuple):
    content: bytes
    memory: EncodedHistory | None = None
    """The dialect's private record of where each item went, which also speeds up the thread's next request."""


class Dialect:
    """The protocol that an upstream speaks. This base class is Responses, which needs no translation."""

    path = "/responses"
    """The endpoint's path, relative to the channel's URL."""

    def headers(self, given: Mapping[str, str], target: Target) -> dict[str, str]:
        """Convert the lower-case headers that a Responses upstream would get, including the key."""
        return dict(given)

    def encode(self, repaired: Repaired, target: Target, earlier: Encoded | None = None) -> Encoded:
        """Encode the request. `earlier`, from the thread's last request, only saves time."""
        return Encoded(repaired.content)

    def decoder(self, repaired: Repaired, target: Target) -> AnswerDecoder | None:
        """Return a decoder for the answer, or None if it needs none."""
        return None

    def translate_error(self, error: ApiError, encoded: Encoded) -> ApiError:
        """Rewrite the error's paths and field names to those of the repaired Responses request."""
        return error


def cannot_carry(api: str, what: str, param: str | None = None) -> RelayError:
    return RelayError(
        f"This channel speaks {_TITLES[api]}, which cannot carry {what}. Use a channel that speaks Responses.",
        "unsupported_by_protocol",
        param=param,
    )


class RequestSettings:
    """A request's top-level fields. A dialect takes those that it translates, and the rest pass through."""

    def __init__(self, body: Json, api: str) -> None:
        self._api = api
        self._remaining = without(body, "input")
        for group in ("reasoning", "text"):
            self._remaining[group] = dict(body.get(group) or {})

    def take(self, path: str) -> Any:
        group, _, name = path.rpartition(".")
        return (self._remaining[group] if group else self._remaining).pop(name, None)

    def take_all(self, *names: str) -> Json:
        """Take fields that keep their names."""
        return {name: self.take(name) for name in names}

    def tools(self) -> list[Json]:
        tools: list[Json] = self.take("tools") or []
        for tool in tools:
            if tool["type"] != "function":
                raise cannot_carry(self._api, f"a tool of type {tool['type']}", "tools")
        return tools

    def finish(self, translated: Json) -> Json:
        """Merge the remaining fields into the translated ones. Objects merge, null removes, and others replace."""
        for path in UNFIT_SETTINGS[self._api]:
            self.take(path)  # If repair is on, it has already removed and reported these.
        for name in (*_MUST_BE_CARRIED, "messages"):
            if self.take(name):
                raise cannot_carry(self._api, f"`{name}`", name)
        fields = dict(translated)
        for name, value in self._remaining.items():
            if isinstance(value, dict) and isinstance(fields.get(name), dict):
                fields[name] = fields[name] | value
            elif value != {}:
                fields[name] = value
        return without_nulls(fields)


BEFORE_ITEMS = -1
"""The position that stands for `instructions`."""

type PositionedMessage = tuple[int, Json]
"""The position of a message's first item, and the message."""


class HistoryEncoder(ABC):
    """Turns one request's items into messages, reusing those that the thread's last request has encoded."""

    def __init__(self, api: str, body: Json, target: Target, earlier: Encoded | None) -> None:
        self._target, self._items = target, input_items(body)
        self._envelopes = ReasoningEnvelopes(target.origin, api, target.model)
        self._cached = earlier.memory if earlier and earlier.memory else EncodedHistory()
        self._shared = shared_length(self._cached.items, self._items)
        self._upstream_mark = CacheMarks.mark_for(target.profile, target.model)
        self._mark = self._upstream_mark if self._upstream_mark and not self._has_own_marks(body) else None
        """The cache mark to add. It is None if the upstream gets none, or the client has placed its own."""

    def _has_own_marks(self, body: Json) -> bool:
        checked = self._shared if self._cached.mark else 0
        parts = parts_in(self._items[checked:])
        return bool(cache_marks_outside_history(body)) or any(CACHE_MARK in part for part in parts)

    @abstractmethod
    def _messages(self, start: int) -> list[PositionedMessage]:
        """Return the messages for the items from a position on. A message must begin there."""

    def _runs(self, start: int) -> Iterator[tuple[int, list[Json]]]:
        """Yield the position and items of each stretch of the history that one side wrote."""
        for _, group in groupby(self._items[start:], is_from_model):
            run = list(group)
            yield start, run
            start += len(run)

    def encode(self, fields: Json, instructions: str | None = None) -> Encoded:
        """Return the whole request. `instructions` are given if they are among the messages."""
        context, cached = (self._target.profile, self._target.model, self._target.origin, instructions), self._cached
        reused = self._reusable_messages() if (cached.context, cached.mark) == (context, self._mark) else 0
        messages = self._messages(cached.starts[reused] if reused else BEFORE_ITEMS)
        pieces = [b"," + orjson.dumps(message) for _, message in messages]
        if pieces and not reused:
            pieces[0] = pieces[0][1:]
        head = orjson.dumps(fields)[:-1] + b',"messages":['
        content = b"".join([head, cached.text[: cached.offsets[reused]], *pieces, b"]}"])
        starts = cached.starts[:reused] + [start for start, _ in messages]
        offsets = cached.offsets[:reused] + list(accumulate(map(len, pieces), initial=cached.offsets[reused]))
        text = memoryview(content)[len(head) : -2]
        return Encoded(content, EncodedHistory(context, self._items, starts, offsets, text, self._mark))

    def _reusable_messages(self) -> int:
        """Count the cached messages that stay as they are: not the last, nor those that had or may get the mark."""
        cached = self._cached
        count = bisect_left(cached.starts, self._shared) - 1
        if self._mark:  # Go back to the message before the model's last one.
            while count > 0 and not is_from_model(cached.items[cached.starts[count]]):
                count -= 1
            count -= 1
        return max(0, count)


def own_mark(*parts: Json) -> Json:
    """Return the field of the client's last cache mark on these parts, if there is one."""
    return next(({CACHE_MARK: part[CACHE_MARK]} for part in reversed(parts) if part.get(CACHE_MARK)), {})


def with_mark(parts: list[Json], mark: Json | None) -> list[Json]:
    return [*parts[:-1], parts[-1] | {CACHE_MARK: mark}] if parts and mark else parts


def request_ends(messages: list[PositionedMessage]) -> list[int]:
    """Return the index of the message that ends this request, and of the one that ended the request before it.

    Both get a cache mark: a hit needs one within 20 blocks of where the last request was cached.
    """
    answers = (at for at in reversed(range(len(messages))) if messages[at][1]["role"] == "assistant")
    ends = (len(messages) - 1, next(answers, 0) - 1)
    return [at for at in ends if at >= 0 and messages[at][1]["role"] in ("user", "tool")]


# Servers write `messages[3].content`, `messages.3.assistant.content`, `/messages/3` or `('messages', 3, 'content')`.
_STEPS = r"((?:(?:\[\d+\]|[./]\[?[\w$-]+\]?|'?, (?:\d+|'[\w$-]+(?=')))+))"
_IN_MESSAGES = re.compile(rf"\bmessages{_STEPS}")
_IN_TOOLS = re.compile(rf"\btools{_STEPS}")
_WRAPPERS = {"function", "custom", "source", "user", "assistant", "tool", "system"}
_FIELDS = {"input_schema": "parameters", "tool_call_id": "call_id", "tool_use_id": "call_id"}
_FIELDS_OF_CALL = {"id": "call_id", "input": "arguments"}


class TranslatingDialect(Dialect, ABC):
    """A protocol whose requests hold `messages` in place of items."""

    renamed: Mapping[str, str]
    """The Responses name for each setting that has another in this protocol."""

    def headers(self, given: Mapping[str, str], target: Target) -> dict[str, str]:
        return without(given, LITE_HEADER, "openai-beta", "x-codex-beta-features")

    def translate_error(self, error: ApiError, encoded: Encoded) -> ApiError:
        if not (memory := encoded.memory):  # A saved Chat or Messages body was sent as it stood.
            return error
        names = re.compile(rf"(?<![\w.])(?:body\.)?({'|'.join(map(re.escape, self.renamed))})\b")

        def translated(text: str) -> str:
            text = _IN_MESSAGES.sub(lambda found: self._in_history(_parse_path(found[1]), memory) or found[0], text)
            text = _IN_TOOLS.sub(lambda found: _format_path("tools", _parse_path(found[1])), text)
            return names.sub(lambda found: self.renamed[found[1]], text)

        return error._replace(message=translated(error.message), param=translated(error.param))

    @abstractmethod
    def _locate(self, items: list[Json], steps: list[str]) -> tuple[int, list[str]]:
        """Turn a path in the message that these items became into an item's index and the path in that item."""

    def _in_history(self, steps: list[str], memory: EncodedHistory) -> str | None:
        if not steps or not steps[0].isdecimal() or (number := int(steps[0])) >= len(memory.starts):
            return None
        start, end = [*memory.starts, len(memory.items)][number : number + 2]
        if start == BEFORE_ITEMS:
            return "instructions"
        items = memory.items[start:end]
        offset, rest = self._locate(items, steps[1:])
        kind = type_of(items[offset])
        if kind == "function_call":
            rest = [_FIELDS_OF_CALL.get(step, step) for step in rest]
        elif kind == "function_call_output" and rest[:1] == ["content"]:
            rest = ["output", *rest[1:]]
        if rest[-2:] == ["image_url", "detail"]:
            del rest[-2]
        return _format_path(f"input[{start + offset}]", rest)


def _parse_path(text: str) -> list[str]:
    """Split a path into steps, dropping union branches and wrappers that Responses does not have."""
    steps = re.findall(r"[\w$-]+", text)
    depth = next((at for at, step in enumerate(steps) if step in ("parameters", "input_schema")), len(steps))
    return [_FIELDS.get(step, step) for step in steps[: depth + 1] if step not in _WRAPPERS] + steps[depth + 1 :]


def _format_path(root: str, steps: list[str]) -> str:
    return root + "".join(f"[{step}]" if step.isdecimal() else f".{step}" for step in steps)
