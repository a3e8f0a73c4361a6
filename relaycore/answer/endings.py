"""Failures that would hide behind a 200, from any upstream."""

from collections.abc import Callable

from relaycore.answer.transform import Events, Transform
from relaycore.wire.errors import ApiError, error_in
from relaycore.wire.events import ENDINGS, failure_of, item_events
from relaycore.wire.items import Json, text_of

OVERFLOW_CODE = "context_length_exceeded"
_DETAILS = {"input_tokens_details": "cached_tokens", "output_tokens_details": "reasoning_tokens"}


class LateItems(Transform):
    """Codex acts on item events alone, so items that only the last event holds get theirs before it."""

    def __init__(self) -> None:
        self._has_items = False
        self.handlers = {"response.output_item.done": self._item_done, **dict.fromkeys(ENDINGS, self._ended)}

    def _item_done(self, event: Json) -> None:
        self._has_items = True

    def _ended(self, event: Json) -> Events:
        if self._has_items or not (output := event["response"].get("output")):
            return None
        return [*(late for index, item in enumerate(output) for late in item_events(item, index)), event]


class CheckEnding(Transform):
    def __init__(self, is_overflow: Callable[[ApiError], bool], warnings: list[str], allows_empty_text: bool) -> None:
        self._is_overflow, self._warnings, self._allows_empty_text = is_overflow, warnings, allows_empty_text
        self._has_reasoning = self._has_answer = False
        self.handlers = {"response.output_item.done": self._item_done, **dict.fromkeys(ENDINGS, self._ended)}

    def _item_done(self, event: Json) -> None:
        item = event["item"]
        if item.get("type") == "reasoning":
            self._has_reasoning = True
        elif item.get("type") != "message" or self._allows_empty_text or not _is_blank(item):
            self._has_answer = True

    def _ended(self, event: Json) -> Events:
        response = given = event["response"]
        if isinstance(usage := response.get("usage"), dict) and (counted := with_counts(usage)) != usage:
            response = {**response, "usage": counted}
        if event["type"] == "response.completed" and self._has_reasoning and not self._has_answer:
            self._warnings.append("the model thought, but gave no answer")
            return [failure_of(response, "relaycore: the model thought, but gave no answer")]
        if event["type"] == "response.failed":
            error = error_in(response.get("error"))
            if error.code != OVERFLOW_CODE and self._is_overflow(error):
                response = {**response, "error": {"code": OVERFLOW_CODE, "message": error.message}}
        return None if response is given else [{**event, "response": response}]


def _is_blank(item: Json) -> bool:
    content = item.get("content") or []
    is_text = isinstance(content, str) or all(part.get("type") == "output_text" for part in content)
    return is_text and not text_of(content).strip()


def with_counts(usage: Json) -> Json:
    """Codex fails a turn whose usage lacks a count."""
    usage = _with_integers(usage, "input_tokens", "output_tokens")
    if type(usage.get("total_tokens")) is not int:
        usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
    for group, name in _DETAILS.items():
        if (details := usage.get(group)) is not None:
            extra = ["cache_write_tokens"] if isinstance(details, dict) and "cache_write_tokens" in details else []
            usage[group] = _with_integers(details if isinstance(details, dict) else {}, name, *extra)
    return usage


def _with_integers(counts: Json, *names: str) -> Json:
    return counts | {name: int(counts[name]) if type(counts.get(name)) in (int, float) else 0 for name in names}
