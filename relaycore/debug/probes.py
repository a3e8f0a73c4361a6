"""The few history shapes on which DeepSeek's order and reasoning rules rest, to test them against a service."""

from collections.abc import Iterator

from relaycore.debug.send import Sender
from relaycore.repair.notices import PLACEHOLDER
from relaycore.wire.items import Json, message

_NO_REASONING, _NO_OUTPUT = "reasoning_text", "No tool output found"
_SHAPES = {
    "U R C1 O1": None,
    "U R A C1 C2 O2 O1": None,
    "U ph C1 O1": None,
    "U R C1 O1 ph A": None,
    "U A U": None,
    "U C1 O1": _NO_REASONING,
    "U R C1 O1 A": _NO_REASONING,
    "U R C1 O1 C2 O2": _NO_REASONING,
    "U R C1 A O1": _NO_OUTPUT,
    "U R C1 D O1": _NO_OUTPUT,
}
_TOOL = {"type": "function", "name": "clock", "description": "Tell the time.", "parameters": {"type": "object"}}


def probe(send: Sender, model: str) -> Iterator[tuple[str, bool, str]]:
    """Each shape, whether the service treats it as the rules say, and what it did."""
    for shape, expected in _SHAPES.items():
        items = [_item(word) for word in shape.split()]
        body = {"model": model, "stream": True, "max_output_tokens": 16, "tools": [_TOOL], "input": items}
        status, error, _ = send(body, verdict_only=True)
        as_expected = expected in error.message if expected and error else not (expected or error)
        happened = f"{status} {error.message}" if error else "accepted"
        wanted = f"rejected with {expected!r}" if expected else "accepted"
        yield shape, as_expected, happened if as_expected else f"{happened}, but the rules say it is {wanted}"


def _item(word: str) -> Json:
    items: dict[str, Json] = {
        "U": message("user", "What time is it?"),
        "A": message("assistant", "Checking."),
        "D": message("developer", "Be brief."),
        "R": {**PLACEHOLDER, "content": [{"type": "reasoning_text", "text": "Ask the clock."}]},
        "p": PLACEHOLDER,
        "C": {"type": "function_call", "call_id": f"call_{word[1:]}", "name": "clock", "arguments": "{}"},
        "O": {"type": "function_call_output", "call_id": f"call_{word[1:]}", "output": "noon"},
    }
    return items[word[0]]
