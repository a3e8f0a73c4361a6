"""What an upstream says that a request used and cost, in any of the three protocols, and estimates of it."""

import math
import re
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from relaycore.core.wire.events import token_count
from relaycore.core.wire.items import Json, object_at

_DETAILS = {"input_tokens_details": "cached_tokens", "output_tokens_details": "reasoning_tokens"}
_CHAT_NAMES = {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens"}
_CHAT_NAMES |= {f"{name}_details": f"{other}_details" for name, other in _CHAT_NAMES.items()}
_NO_TEXT = (b";base64,", b'"encrypted_content":"')
"""These begin data that runs to the end of its string, and that does not count as text."""
BYTES_PER_TOKEN = 4
"""A rough count, and the one that Codex uses."""
_TOKENS_PER_IMAGE = 1500
COST_HEADER = "x-litellm-response-cost"
_WRITES = (
    "input_tokens_details.cache_write_tokens",
    "prompt_tokens_details.cache_write_tokens",
    "prompt_tokens_details.cache_creation_tokens",
    "prompt_tokens_details.cache_creation_input_tokens",
    "cache_creation_input_tokens",
)
_WRITES_BY_LIFETIME = ("cache_creation", "prompt_tokens_details.cache_creation_token_details")
_TICKS_IN_A_DOLLAR = 10**10
_MOST_TOKENS, _MOST_DOLLARS = 10**9, 10**6
_DELTA = re.compile(rb'"delta": ?"((?:[^"\\]++|\\.)*+)"')
_PIECE = re.compile(
    rb'"(?:content|text|thinking|reasoning(?:_content)?|arguments|partial_json)": ?"((?:[^"\\]++|\\.)*+)"'
)


class Usage(NamedTuple):
    input: int = 0
    """The whole prompt, with the tokens that were read from the cache or written to it."""
    cached: int = 0
    output: int = 0
    written: int = 0
    """Written to the cache, for any lifetime."""
    written_1h: int = 0
    dollars: Decimal | None = None
    """The cost that the upstream itself reports."""
    is_estimated: bool = False
    service_tier: str = ""

    @property
    def counts(self) -> tuple[int, int, int, int, int]:
        return self.input, self.cached, self.output, self.written, self.written_1h


def read_usage(usage: Json, cost_header: str = "", request: bytes = b"") -> Usage:
    """Read usage that has the Responses API's counts beside the upstream's own fields. No part exceeds its whole."""

    def count(most: int, *paths: str) -> int:
        return max(0, min(token_count(usage, *paths), most))

    prompt = count(_MOST_TOKENS, "input_tokens")
    cached = count(prompt, "input_tokens_details.cached_tokens")
    written = count(prompt - cached, *_WRITES)
    short, long = (
        count(written, *(f"{group}.ephemeral_{lifetime}_input_tokens" for group in _WRITES_BY_LIFETIME))
        for lifetime in ("5m", "1h")
    )
    if written and not (short or long) and b'"ttl":"1h"' in request:  # Gateways do not split writes by lifetime.
        long = written
    return Usage(prompt, cached, count(_MOST_TOKENS, "output_tokens"), written, long, _dollars(usage, cost_header))


def streamed_tokens(received: bytes) -> int:
    """Estimate the model's output in a stream that ended before its usage."""
    return sum(map(len, _DELTA.findall(received) or _PIECE.findall(received))) // BYTES_PER_TOKEN


def _dollars(usage: Json, cost_header: str) -> Decimal | None:
    given = usage.get("cost")
    cost = _amount(given.get("total_cost") if isinstance(given, dict) else given)
    if cost is not None and "is_byok" in usage:
        # With the user's own key, OpenRouter's cost is only its fee.
        details = usage.get("cost_details") if usage["is_byok"] else None
        return cost + (_amount(details.get("upstream_inference_cost")) or 0) if isinstance(details, dict) else cost
    # Other gateways report zero for a model whose price they do not know.
    ticks = Decimal(max(0, token_count(usage, "cost_in_usd_ticks")))
    return cost or _amount(ticks / _TICKS_IN_A_DOLLAR) or _amount(cost_header) or None


def _amount(value: object) -> Decimal | None:
    with suppress(InvalidOperation):
        if 0 <= (amount := Decimal(str(value))) < _MOST_DOLLARS:
            return round(amount, 12)
    return None


def with_counts(usage: Json) -> Json:
    """Return usage with every count as an integer. Codex fails a turn whose usage lacks one."""
    usage = usage | {name: usage[chat] for name, chat in _CHAT_NAMES.items() if chat in usage and not usage.get(name)}
    usage = _with_integers(usage, "input_tokens", "output_tokens", "total_tokens")
    usage["total_tokens"] = max(usage["total_tokens"], usage["input_tokens"] + usage["output_tokens"])
    for group, name in _DETAILS.items():
        if usage.get(group) is not None:
            details = object_at(usage, group)
            extra = ["cache_write_tokens"] if "cache_write_tokens" in details else []
            usage[group] = _with_integers(details, name, *extra)
    return usage


def with_extra(usage: Json, extra: Json) -> Json:
    """Add the `extra` usage to this one, except to `total_tokens`, which Codex takes for the size of its context."""
    added: Json = {name: usage[name] + extra[name] for name in ("input_tokens", "output_tokens")}
    for group in _DETAILS:
        if more := extra.get(group):
            own = usage.get(group) or {}
            counts = {name: count for name, count in more.items() if type(count) is int}
            added[group] = own | {name: _integer(own.get(name)) + count for name, count in counts.items()}
    return usage | added


def estimate_prompt_tokens(request: bytes) -> int:
    size = len(request) - sum(_size_after(opening, request) for opening in _NO_TEXT)
    return estimate_tokens(size) + _TOKENS_PER_IMAGE * request.count(b'"input_image"')


def _size_after(opening: bytes, request: bytes) -> int:
    size = end = 0
    while (start := request.find(opening, end)) >= 0:
        end = request.index(b'"', start + len(opening))
        size += end - start
    return size


def estimate_tokens(size: int) -> int:
    return math.ceil(size / BYTES_PER_TOKEN)


def _with_integers(counts: Json, *names: str) -> Json:
    return counts | {name: _integer(counts.get(name)) for name in names}


def _integer(count: Any) -> int:
    digits = re.fullmatch(r"(\d{1,15})(\.\d*)?", str(count))
    return int(digits[1]) if digits else 0
