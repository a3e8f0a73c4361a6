"""Put back the history that a sealed compaction replaced."""

import re
from collections import Counter

import orjson

from relaycore.profiles import Profile
from relaycore.wire.codex_context import without_context
from relaycore.wire.items import Json, message, split_rounds, text_of, type_of

MAX_NESTED = 8
"""How many compactions are opened, each inside the one before."""

_MOST_BYTES, _BYTES_FOR_AN_UNKNOWN_CONTEXT = 1_500_000, 400_000
_IMAGE = re.compile(rb"data:image/[^\"]+")
_INSTRUCTING = ("developer", "system")
_IMAGE_COST = 4000
_TRIMMED = "[relaycore: the oldest {} items of this thread were left out to fit this model's context.]"


def budget_for(profile: Profile) -> int:
    """About half of the context, at three bytes a token. Fixed, so that every later turn gets the same history."""
    return min(profile.context * 3 // 2, _MOST_BYTES) if profile.context else _BYTES_FOR_AN_UNKNOWN_CONTEXT


def without_old_context(replaced: list[Json]) -> list[Json]:
    """After a compaction Codex writes its base prompt and the rest of its context anew, for the model of the day."""
    opening = next((at for at, item in enumerate(replaced) if item.get("role") not in _INSTRUCTING), len(replaced))
    return [kept for item in replaced[opening:] if (kept := without_context(item))]


def merge(kept: list[Json], replaced: list[Json], budget: int) -> tuple[list[Json], int]:
    """`kept` stands before the compaction. Gives what should stand for both, and how many items did not fit."""
    context = {_identity(item) for item in kept if item.get("role") != "user"}
    rounds = split_rounds(
        [
            item
            for item in replaced
            if type_of(item) not in ("compaction_trigger", "additional_tools")
            and not (item.get("role") in _INSTRUCTING and _identity(item) in context)
        ]
    )
    start = len(rounds)
    while start and (budget := budget - _size(rounds[start - 1])) >= 0:
        start -= 1
    restored = [item for round_ in rounds[start:] for item in round_]

    # A message that Codex kept returns to its place among the rounds. Of twins, the latest is the one restored.
    returning = Counter(_identity(item) for item in restored if type_of(item) in ("message", "agent_message"))
    front: list[Json] = []
    for item in reversed(kept):
        if returning[identity := _identity(item)] > 0:
            returning[identity] -= 1
        else:
            front.append(item)
    trimmed = sum(map(len, rounds[:start]))
    notice = [message("user", _TRIMMED.format(trimmed))] if trimmed else []
    return [*reversed(front), *notice, *restored], trimmed


def _identity(item: Json) -> tuple[str, str | None, str]:
    return type_of(item), item.get("role"), text_of(item.get("content"))


def _size(items: list[Json]) -> int:
    text, images = _IMAGE.subn(b"", orjson.dumps(items))
    return len(text) + images * _IMAGE_COST
