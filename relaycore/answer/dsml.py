"""Read DSML, the markup in which DeepSeek's tool calls sometimes leak into a message's text."""

import re
from typing import NamedTuple

from relaycore.wire.exact import loads_exactly
from relaycore.wire.items import Json

# Live leaks have doubled or ASCII bars.
_TAG = r"[｜|]{1,2} ?DSML ?[｜|]{1,2} ?"
_BLOCK_NAMES = ("calls", "tool_calls", "function_calls")
_BLOCK = f"(?:{'|'.join(_BLOCK_NAMES)})"
_LONGEST_OPENER = 32

OPENER = re.compile(f"<{_TAG}{_BLOCK}>")
ANY_TAG = re.compile(f"</?{_TAG}")
_CLOSER = re.compile(rf"\s*</{_TAG}{_BLOCK}>\s*\Z")
_NAME = r"""name=(?P<quote>["'])(?P<name>(?:(?!(?P=quote)).)+)(?P=quote)"""
_INVOKE = re.compile(rf"\s*<{_TAG}invoke {_NAME}>")
_INVOKE_END = re.compile(rf"\s*</{_TAG}invoke>")
_PARAMETER = re.compile(rf"""\s*<{_TAG}parameter {_NAME} string=["'](?P<is_text>true|false)["']>""")
_PARAMETER_END = re.compile(f"</{_TAG}parameter>")
_FENCE = re.compile(r"^ {0,3}(`{3,}|~{3,})", re.MULTILINE)


class Leak(NamedTuple):
    prose: str
    calls: list[tuple[str, Json]]


def find_leak(text: str) -> Leak | None:
    """A well-formed block of calls that ends the text, outside any code fence."""
    openers = list(OPENER.finditer(text))
    # The first, or the last if the prose only mentions the markup. Trying each would be quadratic.
    for opener in openers[:1] + openers[1:][-1:]:
        prose = text[: opener.start()]
        if not ends_inside_fence(prose) and (calls := _read_calls(text, opener.end())):
            return Leak(prose, calls)
    return None


def ends_inside_fence(text: str) -> bool:
    opening = ""
    for fence in _FENCE.findall(text):
        if not opening:
            opening = fence
        elif fence.startswith(opening):
            opening = ""
    return bool(opening)


def unfinished_opener(text: str) -> int | None:
    """Where the text's end starts to look like an opener."""
    start = text.rfind("<", -_LONGEST_OPENER)
    tail = text[start + 1 :]
    if start < 0 or tail[:1] not in "｜|":
        return None
    letters = re.sub("[｜| ]", "", tail)
    return start if any(f"DSML{name}".startswith(letters) for name in _BLOCK_NAMES) else None


def _read_calls(text: str, position: int) -> list[tuple[str, Json]] | None:
    calls = []
    while invoke := _INVOKE.match(text, position):
        arguments: Json = {}
        position = invoke.end()
        while parameter := _PARAMETER.match(text, position):
            # The very next tag must close it, or a lost closer would swallow the parameters after it.
            tag = ANY_TAG.search(text, parameter.end())
            end = _PARAMETER_END.match(text, tag.start()) if tag else None
            if not end or parameter["name"] in arguments:
                return None
            value = text[parameter.end() : end.start()]
            try:
                arguments[parameter["name"]] = (
                    value if parameter["is_text"] == "true" else loads_exactly(value.encode())
                )
            except ValueError:
                return None
            position = end.end()
        if not (closed := _INVOKE_END.match(text, position)):
            return None
        calls.append((invoke["name"], arguments))
        position = closed.end()
    return calls if _CLOSER.match(text, position) else None
