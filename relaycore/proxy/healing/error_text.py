"""What an error's text says: places in the request, names, numbers, quotations and how long to wait.

Upstreams write a place as `input[3].phase`, `body.input.3.phase`, `('body', 'input', 3)`, `/input/3` or "item 3".
All are a run of words with punctuation between them, so such runs are tried against the request itself.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import orjson

from relaycore.core.wire.errors import ApiError
from relaycore.core.wire.items import Json
from relaycore.core.wire.safe_words import API_WORDS, MASK
from relaycore.core.wire.text import replace_keys
from relaycore.profiles.paths import ABSENT

_TOKEN = re.compile(r"[A-Za-z0-9_$]+(?:-[A-Za-z0-9_]+)*")
# A lone apostrophe joins no path: "the model's context" is prose.
_JOINER = re.compile(r"""(?!'$)[.\[\]/'"(),]+|['"\]]?, ?['"]?| ?(?:->|>|→) ?""")
_END_OF_A_CLAUSE = re.compile(r"(?<= )(model|input|tools|instructions), (?=[a-z])")
_QUOTED = re.compile(r"""(?<![A-Za-z])['"`‘“«]+([^\s'"`’”»]{1,128})['"`’”»]""")
_ALLOWED = re.compile(
    r"(?:one of|(?<!un)(?:supported|allowed|valid|accepted|permitted|expected)(?: \w+){0,2}(?: are| is|:)"
    r"|expected tags|should be|must be|expected(?= ['\"`])|only(?= ['\"`]))"
    r"\W*?(?=['\"`\w\[])(.*?)(?:\.\s|\.$|;|$| but | got )",
    re.IGNORECASE,
)
_IN_WORDS = re.compile(
    r"\b(item|message|element|index|position|tool|function)s? (?:at )?(?:index |position )?#?(\d+)\b"
)
_COLUMN = re.compile(r"line 1,? column (\d+)")
_AMOUNT = re.compile(
    r"(?<![\w.\[-])(\d{1,3}(?:,\d{3})+|\d+(?:\.\d+)?)(?:x\d+)? ?([kmg]i?b\b|k\b|px)?(?![\w\]]|\.\w)", re.I
)
_CALLED_A_LIMIT = re.compile(
    r"(?:at most|max\w*|limit\w*|than|<=?|\d\D{0,12} >|exceed\w*|up to|only|allowed|under|within"
    r"|超过|上限|最[大多长]|限制)[^\d,;.]{0,32}(?=\d)",
    re.IGNORECASE,
)
_THEN_CALLED_A_LIMIT = re.compile(r"\d[\d,]*[ -](?:\w+ )?(?:is |are )?(?:max|limit|allowed|or (?:less|fewer))", re.I)
_NOISE = re.compile(
    r"line \d+,? column \d+|\(char \d+\)|(?:error|status|code|http)\W{1,3}4\d\d\b|^4\d\d\b|\b413\b", re.I
)
_UNITS = {"k": 1000, "kb": 1000, "kib": 1024, "mb": 10**6, "mib": 2**20, "gb": 10**9, "gib": 2**30}
_RANGE = re.compile(r"(?<= )[\[(](-?[\d.]+), ?([\d.]+)[\])]")
# A gateway to Chat Completions passes on errors in that API's words.
_OTHER_NAMES = {
    r"\bmax_(completion_|new_)?tokens\b": "max_output_tokens",
    r"\bmaximum tokens(?= you requested| value)": "max_output_tokens",
    r"\breasoning[ _]effort\b": "reasoning.effort",
    r"\breasoning summar(y|ies)\b": "reasoning.summary",
}
_TOO_MUCH = (
    r"too[ _](long|large|big|many|much)|exceed|at most|max(imum|_length|_items|_size)?\b|\blimit|above|oversize"
    r"|(longer|larger|bigger|greater|more) than|no more|up to|<=|过长|过大|过多|超长|太长|太大|超过|超出|超限"
)
_MISSING = re.compile(r"missing|required|must (?:have|include|provide)", re.IGNORECASE)


class Place(NamedTuple):
    """A location in the request that an error names."""

    path: str
    """The path as a profile writes it, with no indexes."""
    value: Any
    """`ABSENT` for a field that the error says is missing."""
    holders: tuple[Json, ...]
    """The objects on the way there, from the request down."""


@dataclass(frozen=True)
class ParsedError:
    """The places, names and numbers that an error's text mentions."""

    original: str
    """The error in its own words."""
    text: str
    """The same, with fields named as in the Responses API."""
    places: list[Place]
    quoted: list[str]
    words: list[str]
    allowed: list[str]
    """The values that the error lists as allowed."""
    amounts: list[float]
    limits: list[float]
    """The amounts that the error calls a limit."""

    def mentions(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.text, re.IGNORECASE))

    @property
    def says_too_much(self) -> bool:
        """Whether it calls something too long, too large or too many."""
        return self.mentions(_TOO_MUCH)

    def limit_below(self, actual: float, least: float = 1) -> int | None:
        """Return the largest number in the error that is below what was sent, and so may be the limit."""
        return max((int(one) for one in self.limits or self.amounts if least <= one < actual), default=None)


def parse_error(error: ApiError, body: Json) -> ParsedError:
    """Parse an error that has been through `without_echoes`."""
    text = (f"{error.param}: {error.message}" if error.param else error.message).replace('\\"', '"')
    original, text = text, _RANGE.sub(r"from \1 up to \2 ", text)
    for pattern, path in _OTHER_NAMES.items():
        if not any(re.fullmatch(pattern, name) for name in body):
            text = re.sub(pattern, path, text)
    allowed, rest = _allowed_values(text)
    quoted = [word.rstrip(".:,") for word in (error.param, *_QUOTED.findall(rest)) if word]
    places = list(_places(_END_OF_A_CLAUSE.sub(r"\1 ", rest), quoted, body))
    plain = _NOISE.sub("", _IN_WORDS.sub("", re.sub(r"(?<=[a-z])[./]\d+\b|\[\d+\]|', \d+", "", text)))
    amounts = {
        found.start(): float(found[1].replace(",", "")) * _UNITS.get((found[2] or "").lower(), 1)
        for found in _AMOUNT.finditer(plain)
    }
    starts = {found.end() for found in _CALLED_A_LIMIT.finditer(plain)}
    starts |= {found.start() for found in _THEN_CALLED_A_LIMIT.finditer(plain)}
    limits = [amount for start, amount in amounts.items() if start in starts]
    # A word in quotes may be a value that happens to be a field's name too.
    places = [place for place in places if "[]" in place.path or "." in place.path] or places
    allowed = [word for word in allowed if word in API_WORDS]  # Any other may be a key, or the user's.
    words = _TOKEN.findall(rest)
    return ParsedError(original, f"{text} {error.code}", places, quoted, words, allowed, [*amounts.values()], limits)


def _allowed_values(text: str) -> tuple[list[str], str]:
    """Return the values that the error lists as allowed, and its text without them."""
    for found in _ALLOWED.finditer(text):
        listed = _QUOTED.findall(found[1])
        if not listed and ("one of" in found[0] or not found[0].lower().startswith(("should", "must"))):
            unquoted = found[1].partition("one of")[2] or found[1]
            listed = [word.strip("[]{}() .:") for word in re.split(r",| or | and |\|", unquoted)]
        if listed and all(re.fullmatch(r"[\w.-]*", word) for word in listed) and not listed[0].isdecimal():
            return list(filter(None, listed)), text[: found.start(1)] + text[found.end(1) :]
    return [], text


def _places(text: str, quoted: list[str], body: Json) -> Iterator[Place]:
    tokens, index, is_missing = list(_TOKEN.finditer(text)), 0, bool(_MISSING.search(text))
    while index < len(tokens):
        end = index + 1
        while end < len(tokens) and _JOINER.fullmatch(text, tokens[end - 1].end(), tokens[end].start()):
            end += 1
        steps = [token[0] for token in tokens[index:end]]
        # A field's name alone may be plain English, unless it is quoted or heads the message.
        before, after = text[: tokens[index].start()], text[tokens[end - 1].end() :]
        is_set_off = after.startswith(": ") and before[-2:] in ("", ": ", "; ")
        root = next((at + 1 for at, step in enumerate(steps[:3]) if step in body), 0)
        if root and (len(steps) > root or steps[-1] in quoted or is_set_off):
            yield _follow_path(steps[root - 1 :], body, is_missing)
        index = end
    for noun, number in _IN_WORDS.findall(text.lower()):
        root_name = "tools" if noun in ("tool", "function") else "input"
        if isinstance(body.get(root_name), list) and int(number) < len(body[root_name]):
            yield _follow_path([root_name, number], body, False)
    if (column := _COLUMN.search(text)) and "char " not in text:
        yield from _item_at(int(column[1]), body)


def _follow_path(steps: list[str], body: Json, is_missing: bool) -> Place:
    """Follow a path into the request. Unknown steps are skipped, since validators also name a union's branches."""
    path, value, holders = "", body, []
    for step in steps:
        may_be_absent = is_missing and step is steps[-1]
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            path, value = f"{path}[]", value[int(step)]
        elif isinstance(value, dict) and step in value and not (step == value.get("type") and step != steps[-1]):
            holders.append(value)
            path, value = f"{path}.{step}", value[step]
        elif isinstance(value, dict) and may_be_absent and step.islower() and step != value.get("type"):
            holders.append(value)
            path, value = f"{path}.{step}", ABSENT
        elif isinstance(value, list) and may_be_absent and len(steps) == 2 and not step.isdecimal():
            path, value = f"{path}[].{step}", ABSENT
    return Place(path[1:], value, tuple(holders))


def _item_at(column: int, body: Json) -> Iterator[Place]:
    """Find the item at a column. For an item that fits no variant, serde reports where that item ends."""
    with suppress(ValueError, TypeError):
        offset = orjson.dumps(body).index(b'"input":[') + len(b'"input":[')
        for item in body["input"] if offset < column else ():
            if column <= (offset := offset + len(orjson.dumps(item)) + 1):
                yield Place("input[]", item, (body,))
                return


_VALIDATORS_ECHO = re.compile(
    r"""input_value=.*?(?=, input_type|$)|['"]input['"]: ?[\[{].*?(?=\{['"]type['"]: ['"]\w+['"], ['"]loc|$)"""
)
_OPENING_QUOTE = re.compile(r"""(?<![\w\]])(['"`“‘])""")
_CLOSING_QUOTE = {"“": "”", "‘": "’"}
_START_OF_A_QUOTATION = re.compile(r"[^\\'\"`”’…]{1,24}")
_WORD = re.compile(r"[\w@#$%&+/.-]*\w")
_MASKS = re.compile(r"\*\*\*(?: \*\*\*)+")
_HOLD_TEXT = ("input", "instructions", "content", "output", "summary", "text", "arguments")
# Text this long is seldom in both the error and the conversation by chance: words in a row, a word, a quotation.
_RUN_OF_WORDS, _DISTINCTIVE_LETTERS, _LEAST_QUOTATION = 4, 16, 8


def conversation_of(body: Json) -> str:
    """Return all the text of a request's conversation."""
    return "\n".join(_texts(body))


def without_echoes(message: str, conversation: str) -> str:
    """Mask each quotation of several words from the conversation, which says nothing about the upstream."""
    message, position = _VALIDATORS_ECHO.sub(MASK, message), 0
    while opening := _OPENING_QUOTE.search(message, position):
        position = opening.end()
        start = _START_OF_A_QUOTATION.match(message, position)
        words = start[0].rstrip(". ") if start else ""
        is_prose = " " in words or not words.isascii() or len(words) == 24
        if is_prose and len(words.encode(errors="replace")) >= _LEAST_QUOTATION and words in conversation:
            closing = re.compile(rf"(?<!\\){_CLOSING_QUOTE.get(opening[1], opening[1])}(?!\w)|$")
            end = closing.search(message, position)
            message = message[:position] + MASK + message[end.start() if end else len(message) :]
            position += len(MASK) + 1
    return message


def redact_error(message: str, conversation: str) -> str:
    """Mask what looks like a key, and whatever else may be from the conversation, quoted or not."""
    message = replace_keys(without_echoes(message, conversation), lambda _: MASK)
    words, masked = list(_WORD.finditer(message)), set[int]()
    for index, word in enumerate(words):
        run = words[index : index + _RUN_OF_WORDS]
        if len(run) == _RUN_OF_WORDS and message[word.start() : run[-1].end()] in conversation:
            masked.update(range(index, index + _RUN_OF_WORDS))
        elif _stands_out(word, message) and word[0] in conversation:
            masked.add(index)
    kept = iter(MASK if index in masked else word[0] for index, word in enumerate(words))
    return _MASKS.sub(MASK, _WORD.sub(lambda _: next(kept), message))


def _stands_out(word: re.Match[str], message: str) -> bool:
    text, before = word[0], message[max(0, word.start() - 2) : word.start()]
    if text in API_WORDS or text.isdecimal() or len(text) < 4:
        return False
    is_listed = before.endswith(("'", '"', "`", "[")) or message[word.end() : word.end() + 1] in (",", "]")
    is_long = len(text.encode(errors="replace")) >= _DISTINCTIVE_LETTERS
    return is_listed or is_long or any(letter.isdecimal() for letter in text)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for element in value:
            yield from _texts(element)
    elif isinstance(value, dict):
        for name in _HOLD_TEXT:
            yield from _texts(value.get(name))


_NUMBER = r"\d{1,10}(?:\.\d+)?"
_SECONDS_IN = {"ms": 0.001, "mil": 0.001, "s": 1, "秒": 1, "m": 60, "分": 60, "h": 3600, "小时": 3600, "d": 86_400}
_UNIT_ENDINGS = r"(?:li)?(?:ec(?:ond)?|second|in(?:ute)?|our|r|ay|钟)?s?(?![a-z])"
_PERIOD = rf"({_NUMBER}) ?(ms|mil|[smhd]|秒|分|小时){_UNIT_ENDINGS}"
_IN_A_WHILE = re.compile(
    rf"""(?:\bin|after|wait|retrydelay\W+|请) ?(?:about |~)?((?:{_PERIOD}[, ]*(?:and )?)+)""", re.I
)
_SECONDS_FIELD = re.compile(rf"""(?:resets?_in|reset_after|retry_after)(?:_seconds)?["']?: ?({_NUMBER})""")
_EPOCH_FIELD = re.compile(r"""resets?(?:_at|At|_time)?["']?: ?["']?(\d{10})""", re.IGNORECASE)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?(?:\.\d+)?(?: ?(?:Z|[+-]\d\d:?\d\d))?")
_ABOUT_A_RESET = re.compile(r"reset|again|until|renew|refresh|重置|恢复", re.IGNORECASE)
_CHINA = timezone(timedelta(hours=8))


def stated_wait(headers: Mapping[str, str], text: str, now: float) -> float | None:
    """Return the seconds that an upstream asks to wait, in a header or anywhere in the error's `text`."""
    wait = _in_headers(headers, now)
    if wait is None:
        wait = _in_text(text, now)
    return None if wait is None else max(0.0, wait)


def _in_headers(headers: Mapping[str, str], now: float) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(_NUMBER, value := headers.get(name, "").strip(), re.ASCII):
            return float(value) * unit
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - now
    return None


def _in_text(text: str, now: float) -> float | None:
    if found := _SECONDS_FIELD.search(text):
        return float(found[1])
    if found := _EPOCH_FIELD.search(text):
        return int(found[1]) - now
    if found := _IN_A_WHILE.search(text):
        periods = re.findall(_PERIOD, found[1].lower())
        return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in periods)
    if _ABOUT_A_RESET.search(text) and (found := _MOMENT.search(text)):
        with suppress(ValueError):
            moment = datetime.fromisoformat(found[0])
            # Vendors in China name no time zone. Take the earlier time: retrying too early costs only one refusal.
            zones = [moment.tzinfo] if moment.tzinfo else [_CHINA, UTC]
            waits = [moment.replace(tzinfo=zone).timestamp() - now for zone in zones]
            return min((wait for wait in waits if wait > 0), default=0)
    return None
