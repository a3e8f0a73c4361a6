"""Which to believe, of the several ways in which a stream tells one text."""

import re
from collections.abc import Iterable

from relaycore.wire.events import STRAND_OF_PART
from relaycore.wire.items import Json, json_or_none

_MARK = re.compile(r'["{}\[\]]')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)


def fullest(stated: str, other: str) -> str:
    """What is `stated` whole wins, unless the other goes on where it stops, and with more than a repeat."""
    rest = other.removeprefix(stated)
    if not stated or (other.startswith(stated) and rest.strip() and not stated.endswith(rest)):
        return other
    return stated


def text_in(parts: Iterable[Json] | None) -> str:
    return "".join(part[strand.key] for part in parts or () if (strand := STRAND_OF_PART.get(part["type"])))


def is_unfinished(arguments: str) -> bool:
    """JSON that stops inside a string, a list or an object."""
    if not arguments.lstrip().startswith(("{", "[", '"')) or json_or_none(arguments) is not None:
        return False
    depth, position = 0, 0
    while mark := _MARK.search(arguments, position):
        position = mark.end()
        if mark[0] in "{[":
            depth += 1
        elif mark[0] in "}]":
            depth -= 1
        elif string := _STRING.match(arguments, mark.start()):
            position = string.end()
        else:
            return True
    return depth > 0


def fullest_arguments(tellings: list[str]) -> str:
    """The first that is a whole object. `{}` is also what servers write before they know, so it comes last."""
    told = [text for text in dict.fromkeys(tellings) if text.strip() and json_or_none(text) != {}]
    if len(told) < 2:
        return next((text for text in (*told, *tellings) if text.strip()), "")
    return next((text for text in told if isinstance(json_or_none(text), dict)), None) or min(told, key=is_unfinished)


def may_be_same(one: str, other: str) -> bool:
    """Whether two tellings can be of one text or payload, either of them cut short."""
    one, other = one.strip(), other.strip()
    if one.startswith(other) or other.startswith(one) or "{}" in (one, other):
        return True
    return one.startswith("{") and (value := json_or_none(one)) is not None and value == json_or_none(other)
