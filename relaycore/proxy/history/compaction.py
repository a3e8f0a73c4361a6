"""Put back the history that an encrypted compaction replaced."""

import re
from collections import Counter
from itertools import takewhile

import orjson

from relaycore.core.wire.codex import without_context
from relaycore.core.wire.item_types import INSTRUCTING_ROLES, split_rounds, type_of
from relaycore.core.wire.items import Json, message, parts_of, text_of
from relaycore.profiles import Profile

MAX_NESTED = 8
"""The greatest depth to which nested compactions are opened."""

_MAX_BYTES, _BYTES_FOR_AN_UNKNOWN_CONTEXT = 1_500_000, 400_000
_IMAGE = re.compile(rb"data:image/[^\"]+")
_IMAGE_COST = 4000
_TRIMMED = "[relaycore: the oldest {} items of this thread were left out to fit this model's context.]"


def budget_for(profile: Profile) -> int:
    """Return the bytes allowed for restored history: half the context, fixed so that every turn gets the same."""
    return min(profile.context * 3 // 2, _MAX_BYTES) if profile.context else _BYTES_FOR_AN_UNKNOWN_CONTEXT


def without_old_context(replaced: list[Json]) -> list[Json]:
    """Remove the old base prompt and context, which Codex writes anew after a compaction."""
    opening = next((at for at, item in enumerate(replaced) if item.get("role") not in INSTRUCTING_ROLES), len(replaced))
    return [kept for item in replaced[opening:] if (kept := without_context(item))]


def with_one_base_prompt(items: list[Json], replaced: list[Json]) -> list[Json]:
    """Keep only the current base prompt. At each change of model, Codex adds the new prompt and keeps the old.

    An opening prompt is removed only if a model-switch message has the same text, so the user's own prompts are safe.
    """
    if not (switches := _switches_in(items)):
        return items
    opening = [item for item in takewhile(lambda item: item.get("role") != "user", items) if item.get("role")]
    texts = [part["text"] for item in opening for part in parts_of(item.get("content")) if part.get("text")]
    announced = switches + _switches_in(replaced)
    prompts = [text for text in texts if any(_announces(switch, text) for switch in announced)]
    current = next((text for text in prompts if _announces(switches[-1], text)), switches[-1])
    kept, waiting = [], {current}
    for item in items:
        given = parts_of(item.get("content")) if item.get("role") == "developer" else []
        parts = []
        for part in given:
            if (text := part.get("text") or "") in waiting or text not in (*prompts, *switches):
                parts.append(part)
                waiting.discard(text)
        if len(parts) == len(given):
            kept.append(item)
        elif parts:
            kept.append({**item, "content": parts})
    return kept


def _switches_in(items: list[Json]) -> list[str]:
    parts = (part for item in items if item.get("role") == "developer" for part in parts_of(item.get("content")))
    return [text for part in parts if (text := part.get("text") or "").startswith("<model_switch>")]


def _announces(switch: str, prompt: str) -> bool:
    """Whether a model-switch message holds exactly this prompt after its introduction."""
    return switch.removesuffix("</model_switch>").partition("\n\n")[2].strip() == prompt.strip()


def merge(kept: list[Json], replaced: list[Json], budget: int) -> tuple[list[Json], int]:
    """Merge the items `kept` before a compaction with those it `replaced`, and count those that do not fit."""
    context = {_identity(item) for item in kept if item.get("role") != "user"}
    items = [item for item in replaced if type_of(item) not in ("compaction_trigger", "additional_tools")]
    items = [item for item in items if not (item.get("role") in INSTRUCTING_ROLES and _identity(item) in context)]
    rounds = split_rounds(items)
    start = len(rounds)
    while start and (budget := budget - _size(rounds[start - 1])) >= 0:
        start -= 1
    restored = [item for round_ in rounds[start:] for item in round_]

    # A message that Codex kept moves back to its place among the rounds. Of duplicates, the latest one moves.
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
