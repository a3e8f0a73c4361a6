"""An error that measures the whole prompt against a limit: how it is known, and what its numbers say."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from relaycore.healing import wordings
from relaycore.healing.clues import Clues
from relaycore.healing.limits import TOO_MUCH
from relaycore.healing.remedy import Remedy
from relaycore.wire.items import Json

_RESERVE = "max_output_tokens"
_LEAST_WINDOW, _LEAST_RESERVE = 1000, 512
_MOST_BYTES_A_TOKEN = 8
_HALVINGS = 3


class Measures(NamedTuple):
    """In tokens."""

    window: int | None = None
    prompt: int | None = None


def measures_the_prompt(clues: Clues, size: int, names_a_part: bool) -> bool:
    """For one that lacks the usual words. `size` is that of the request, in bytes."""
    text = clues.text
    if any(place.path not in ("input", _RESERVE) for place in clues.places):
        return False
    is_of_whole = wordings.WHOLE_PROMPT.is_in(text)
    if wordings.RESERVE.is_in(text) and not re.search(r"prompt|context|input|window", text, re.IGNORECASE):
        return False
    if clues.say(TOO_MUCH) and wordings.IN_TOKENS.is_in(text):
        return True
    if names_a_part or wordings.PART_OF_THE_PROMPT.is_in(text):
        return False
    # In any language: one number is about as large as the prompt, and another is smaller.
    large = sorted(amount for amount in clues.amounts if amount >= _LEAST_WINDOW)
    compares = len(set(large)) > 1 and size / _MOST_BYTES_A_TOKEN <= large[-1] <= size
    return compares or (is_of_whole and clues.say(TOO_MUCH))


def measures_in(clues: Clues, body: Json, size: int) -> Measures:
    reserve = body.get(_RESERVE) or 0
    limits = [int(found) for found in re.findall(r"\d\D{0,12} > (\d{4,9})\b", clues.text)]
    limits += sorted((int(one) for one in clues.limits if one >= _LEAST_WINDOW), key=lambda one: one == reserve)
    # A window that this request cannot have filled is no window, and nor is a limit in other units.
    if not limits or limits[0] > size + reserve or clues.say(r"byte|charact|\d ?[km]i?b\b"):
        return Measures()
    window, counts = limits[0], sorted({int(one) for one in clues.amounts if one not in (limits[0], reserve)})
    over = [one for one in counts if one > window]
    if not (reserve in clues.amounts or wordings.RESERVE.is_in(clues.text)):
        return Measures(window, over[0] if over else None)
    if within := [one for one in counts if window - reserve < one < window]:
        return Measures(window, within[-1])
    is_sum = len(over) == 1 and clues.say("requested|total|sum")
    return Measures(window, over[0] - reserve if is_sum else next(iter(over), None))


def for_the_reserve(clues: Clues, measures: Measures, body: Json) -> Iterator[Remedy]:
    """The prompt fits, but not beside the room that the request asks for its answer."""
    reserve, (window, prompt) = body.get(_RESERVE) or 0, measures
    if window and prompt:
        rooms = [window - prompt]
    else:
        rooms = [reserve // 4**step for step in (1, 2)] if wordings.RESERVE.is_in(clues.text) else []
    for room in rooms:
        if _LEAST_RESERVE <= room < reserve:
            yield Remedy({"clamp": {_RESERVE: room}}, scope="turn")


def for_a_summary(measures: Measures, history_bytes: int) -> Iterator[Remedy]:
    """A compaction that overflows would leave the thread with no way out."""
    window, prompt = measures
    share = 0.9 * window / prompt if window and prompt and prompt > window else 0.5
    for halving in range(_HALVINGS + 1):
        limit = max(1, int(history_bytes * share) >> halving)
        yield Remedy({"limits": {"history_bytes": limit}}, scope="turn", may_cut=True)
