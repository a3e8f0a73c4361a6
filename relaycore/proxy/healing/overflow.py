"""Context overflows: how one is recognized, which window it states, and its remedies.

The "reserve" is the room that a request keeps for its answer, `max_output_tokens`.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from relaycore.core.wire.items import Json, json_text
from relaycore.proxy.healing import phrases
from relaycore.proxy.healing.error_text import ParsedError
from relaycore.proxy.healing.remedy import Remedy

_RESERVE = "max_output_tokens"
_LEAST_WINDOW, _LEAST_RESERVE = 1000, 512
_HALVINGS = 3

_NUMBER = r"(?<![\d.,])(\d{1,3}(?:,\d{3})+|[1-9]\d{3,8})(?![.,]?\d)"
_LIMIT = r"max[a-z]*|limit|context.(?:length|window|size)|n_ctx|at most|up to|上限|最大|限制"
_FILLER = (
    r"is|of|the|for|this|model|only|tokens?|allowed|number|input|prompt|context|sequence|seq|length|len|size|window"
)
_INDEXED = re.compile(r"[a-z](\[\d+\]|\.\d+\.)")
_COMPARED = re.compile(rf"\d\D{{0,12}} > {_NUMBER}")
_AFTER_A_LIMIT = re.compile(
    rf"(?:{_LIMIT})(?:[ _:=(\"'：（]|{_FILLER}|上下文|长度|为|是){{0,24}}{_NUMBER}", re.IGNORECASE
)
_BEFORE_A_LIMIT = re.compile(rf"{_NUMBER}[ -](?:tokens? )?(?:max[a-z]*|limit)\b(?! is|:| of)", re.IGNORECASE)


class TokenCounts(NamedTuple):
    """The context window and the prompt's size that an error states, in tokens."""

    window: int | None = None
    prompt: int | None = None


class OverflowEvidence(Enum):
    """How far an error's words show that the prompt is too large."""

    NONE = auto()
    HINT = auto()
    """They say that the prompt is too long, or compare numbers of tokens."""
    EXPLICIT = auto()
    """They name the context's length, or measure the prompt in tokens."""


def evidence_in(error: ParsedError, status: int, names_a_part: bool) -> OverflowEvidence:
    """Weigh an error's words. `names_a_part` says that they name something in the request."""
    text = error.text
    if _is_only_about_the_reserve(text):
        return OverflowEvidence.NONE
    if phrases.OVERFLOW.is_in(text):
        return OverflowEvidence.HINT if phrases.LOADING.is_in(text) else OverflowEvidence.EXPLICIT
    names_a_place = _INDEXED.search(text) or any(place.path not in ("input", _RESERVE) for place in error.places)
    if names_a_place or status in (401, 402, 403, 429) or phrases.SHORT_PERIOD.is_in(text):
        return OverflowEvidence.NONE
    is_of_prompt, is_in_tokens = phrases.PROMPT.is_in(text), phrases.TOKENS.is_in(text)
    is_of_part = names_a_part or phrases.PART_OF_THE_PROMPT.is_in(text)
    if is_in_tokens and error.says_too_much and (is_of_prompt or not is_of_part):
        is_clear = is_of_prompt and status < 500 and not phrases.ABOUT_A_QUOTA.is_in(text)
        return OverflowEvidence.EXPLICIT if is_clear else OverflowEvidence.HINT
    # A body with too many bytes is no overflow: smaller images may fix it, and a compaction would not.
    if is_of_part or phrases.BYTES.is_in(text) or phrases.SERVER_ERROR.is_in(error.original):
        return OverflowEvidence.NONE
    large = {amount for amount in error.amounts if amount >= _LEAST_WINDOW}
    has_measures = (is_in_tokens and len(large) > 1) or (large and phrases.CONTEXT.is_in(text))
    is_too_long = is_of_prompt and phrases.TOO_LONG.is_in(text) and (error.says_too_much or error.mentions("overflow"))
    return OverflowEvidence.HINT if is_too_long or (has_measures and status < 500) else OverflowEvidence.NONE


def _is_only_about_the_reserve(text: str) -> bool:
    """Tell whether the error limits the room asked for the answer, and says nothing of the prompt."""
    of_the_prompt = r"""prompt|input|message(?!["']:)|requested(?! exceeds)|request has|total|输入"""
    return phrases.RESERVE.is_in(text) and not re.search(of_the_prompt, text, re.IGNORECASE)


def _stated_window(error: ParsedError) -> int | None:
    """Return the one number that the error gives as the limit. A wrong window is worse than none."""
    if error.mentions(r"byte|charact|\d ?[km]i?b\b") or phrases.SHORT_PERIOD.is_in(error.text):
        return None
    # A number with no unit may be a size in bytes, and one that stands alone in brackets may be the error's code.
    may_be_a_code = len(error.amounts) == 1 and error.mentions(r"\(\d+\)")
    is_a_length = error.mentions("context|length|_len|n_ctx|上下文|长度") and not may_be_a_code
    if not (is_a_length or phrases.TOKENS.is_in(error.original)):
        return None
    text = re.sub(r"max_(\w+_)?tokens\W*(?:is |of )?\d+", "", error.original.replace("max_input_", "max input "))
    text = re.sub(r"(?<= )\[\d, ?(?=\d+\])", "up to ", text)  # A range, such as [1, 8192].
    found = _COMPARED.findall(text) or [*_AFTER_A_LIMIT.findall(text), *_BEFORE_A_LIMIT.findall(text)]
    limits = {int(one.replace(",", "")) for one in found}
    return limits.pop() if len(limits) == 1 else None


def token_counts_in(error: ParsedError, body: Json) -> TokenCounts:
    """Read the window and the prompt's size from an error."""
    reserve, window = body.get(_RESERVE) or 0, _stated_window(error)
    # A token takes at least a byte, so a larger number is not a limit that this request has reached.
    if not window or window > len(json_text(body).encode()) + reserve:
        return TokenCounts()
    counts = sorted({int(one) for one in error.amounts if one not in (window, reserve)})
    over = [one for one in counts if one > window]
    if not (reserve in error.amounts or phrases.RESERVE.is_in(error.text)):
        return TokenCounts(window, over[0] if over else None)
    if within := [one for one in counts if window - reserve < one < window]:
        return TokenCounts(window, within[-1])
    is_sum = len(over) == 1 and error.mentions("requested|total|sum")
    return TokenCounts(window, over[0] - reserve if is_sum else next(iter(over), None))


def output_limit_remedies(error: ParsedError, counts: TokenCounts, body: Json) -> Iterator[Remedy]:
    """List lower output limits, for a prompt that fits the window but not beside its reserve."""
    reserve, (window, prompt) = body.get(_RESERVE) or 0, counts
    if window and prompt:
        rooms = [window - prompt]
    elif phrases.RESERVE.is_in(error.text) and not _counts_another_reserve(error, reserve):
        rooms = [reserve // 4, reserve // 16]
    else:
        rooms = []
    for room in rooms:
        if _LEAST_RESERVE <= room < reserve:
            yield Remedy({"clamp": {_RESERVE: room}}, scope="turn")


def _counts_another_reserve(error: ParsedError, reserve: int) -> bool:
    """Whether the error adds up a prompt and a reserve that is not the request's, so that lowering ours cannot help."""
    counts = {amount for amount in error.amounts if amount >= _LEAST_RESERVE}
    return len(counts) > 2 and reserve not in counts


def shorter_history_remedies(counts: TokenCounts, history_bytes: int) -> Iterator[Remedy]:
    """List ever shorter histories for a compaction that overflows, which would otherwise end the thread."""
    window, prompt = counts
    share = 0.9 * window / prompt if window and prompt and prompt > window else 0.5
    for halving in range(_HALVINGS + 1):
        limit = max(1, int(history_bytes * share) >> halving)
        yield Remedy({"limits": {"history_bytes": limit}}, scope="turn", may_cut=True)
