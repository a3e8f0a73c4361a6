"""Make Codex compact a thread that has outgrown its model, and go on within the same turn.

Codex compacts when the last `total_tokens` is past its limit. `context_length_exceeded` does not make it compact: it
then sets that count to the window minus all that the thread has ever used, which leaves zero in any long thread.
"""

from collections.abc import Iterable

from cachetools import LRUCache

from relaycore.config.routing.side_jobs import CodexMetadata
from relaycore.core.answer.outcome import FULL_CONTEXT_TOKENS
from relaycore.core.repair.placeholders import is_own_notice
from relaycore.core.wire.item_types import COMPACTION_TYPES, is_from_model
from relaycore.core.wire.items import Json, input_items, parts_of, text_of
from relaycore.proxy.healing.lessons import Lesson, is_stale

_MOST_IN_A_TURN = 8
_CODEX_COMPACTS_AT = 0.9
_KEPT_BYTES = 80_000
"""How much of the user's messages Codex's own compaction keeps. It keeps none of their images."""


class ForcedCompactions:
    """Remembers which of Codex's turns were made to compact, so that none is made to compact endlessly."""

    def __init__(self) -> None:
        self._asked: LRUCache[str, list[str]] = LRUCache(1024)
        """For each of Codex's turns, the windows that it was asked to compact. Each compaction opens a new one."""

    def ask_to_compact(self, body: Json) -> str | None:
        """Return the notice to go with `full_window`, or None if the client must get the overflow as an error."""
        if not (place := _turn_and_window(body)):
            return None
        turn, window = place
        asked, items = self._asked.get(turn, []), input_items(body)
        can_shrink = _has_rounds(items) or (not asked and _has_bulk(items))
        if not can_shrink or window in asked or len(asked) == _MOST_IN_A_TURN:
            return None
        self._asked[turn] = [*asked, window]
        return "The thread no longer fits the model's context, so Codex will compact it and go on." + _at_risk(items)

    def trusted_window(self, body: Json, configured: int | None, lessons: Iterable[Lesson]) -> int | None:
        """Return the context window to use for making Codex compact early, before the upstream refuses a request.

        A learned window counts only for an hour, and only in a Codex turn that has already overflowed. Other turns grow
        until they are refused, or the relay would never notice that the user has enlarged the server's context.
        """
        learned = [one.window for one in lessons if one.window and not is_stale(one)]
        place = _turn_and_window(body) if learned else None
        windows = [configured, *(learned if place and place[0] in self._asked else ())]
        return min(filter(None, windows), default=None)


def full_window() -> Json:
    """Return the fields of a completed response after which Codex compacts, and then asks again."""
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    return {
        "end_turn": False,
        "usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": FULL_CONTEXT_TOKENS, **details},
    }


def compaction_threshold(body: Json, context: int | None) -> int | None:
    """Return the input token count from which an answer reports a full window, or None for never.

    If Codex knew the real window, it would have compacted before sending that many.
    """
    if not (context and _turn_and_window(body) and _has_rounds(input_items(body))):
        return None
    return int(context * _CODEX_COMPACTS_AT)


def _turn_and_window(body: Json) -> tuple[str, str] | None:
    """Return Codex's ids of the turn and its window, or None for a side job, which must not work from a summary.

    Every Codex that sends these ids also reads `end_turn`.
    """
    metadata = CodexMetadata.read(body.get("client_metadata") or {})
    if metadata.request_kind != "turn" or metadata.side_job(body["model"]):
        return None
    return (metadata.turn, metadata.window) if metadata.turn and metadata.window else None


def _has_rounds(items: list[Json]) -> bool:
    return any(is_from_model(item) and not is_own_notice(item) for item in reversed(items))


def _has_bulk(items: list[Json]) -> bool:
    """Whether the history has a compaction, or more user text before its last item than a compaction keeps."""
    earlier = items[:-1]
    has_compaction = any(item.get("type") in COMPACTION_TYPES for item in items)
    return has_compaction or sum(_size(item) for item in earlier if item.get("role") == "user") > _KEPT_BYTES


def _at_risk(items: list[Json]) -> str:
    """Return a warning of what a compaction may drop from the user's unanswered messages."""
    losses = set()
    for item in reversed(items):
        if is_from_model(item) and not is_own_notice(item):
            break
        if item.get("role") == "user":
            if _size(item) > _KEPT_BYTES:
                losses.add("the middle")
            if any(part.get("type") == "input_image" for part in parts_of(item.get("content"))):
                losses.add("the images")
    return f" It may drop {' and '.join(sorted(losses))} of your last message." if losses else ""


def _size(message: Json) -> int:
    return len(text_of(message.get("content")).encode(errors="replace"))
