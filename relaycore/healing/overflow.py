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
    is_of_whole = bool(wordings.WHOLE_PROMPT.search(text))
    if wordings.RESERVE.search(text) and not re.search(r"prompt|context|input|window", text, re.IGNORECASE):
        return False
    if clues.say(TOO_MUCH) and wordings.IN_TOKENS.search(text):
        return True
    if names_a_part or wordings.PART_OF_THE_PROMPT.search(text):
        return False
    # In any language: one number is about as large as the prompt, and another is smaller.
    large = sorted(amount for amount in clues.amounts if amount >= _LEAST_WINDOW)
    compares = len(set(large)) > 1 and size / _MOST_BYTES_A_TOKEN <= large[-1] <= size
    return compares or (is_of_whole and clues.say(TOO_MUCH))


def measures_in(clues: Clues, body: Json, size: int) -> Measures:
    reserve = body.get(_RESERVE) or 0
    numbers = [int(one) for one in clues.amounts if one != reserve]
    limits = [int(one) for one in clues.limits if one >= _LEAST_WINDOW and (one != reserve or len(clues.limits) == 1)]
    # A window that this request cannot have filled is no window, and nor is a limit in other units.
    if not limits or min(limits) > size + reserve or clues.say(r"byte|charact|\d ?[km]i?b\b"):
        return Measures()
    window = limits[0] if clues.say("max|context|limit") and limits[0] < max(numbers, default=0) else min(limits)
    is_with_reserve = reserve in clues.amounts or wordings.RESERVE.search(clues.text)
    if parts := [one for one in numbers if window - reserve < one < window and is_with_reserve]:
        return Measures(window, max(parts))
    total = max(numbers, default=0)
    is_sum = is_with_reserve and total > window and total - reserve not in (0, *(n for n in numbers if n > window))
    is_prompt_alone = total + reserve not in numbers and not clues.say("requested|total|sum")
    if total > window and (is_prompt_alone or not is_sum):
        return Measures(window, total)
    return Measures(window, total - reserve if is_sum else None)


def for_the_reserve(clues: Clues, measures: Measures, body: Json) -> Iterator[Remedy]:
    """The prompt fits, but not beside the room that the request asks for its answer."""
    reserve, (window, prompt) = body.get(_RESERVE) or 0, measures
    if window and prompt:
        rooms = [window - prompt]
    else:
        rooms = [reserve // 4**step for step in (1, 2)] if wordings.RESERVE.search(clues.text) else []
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
