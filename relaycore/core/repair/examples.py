"""Helpers for writing each rule's example request."""

from typing import Any, NamedTuple

from relaycore.core.wire.items import Json, message

SHELL: Json = {"type": "function", "name": "shell", "parameters": {"type": "object"}}
EXEC: Json = {"type": "custom", "name": "exec", "description": "Run JavaScript."}
THOUGHT: Json = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look first."}]}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
GIF = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"

_WORDS = {
    "U": message("user", "Tidy up."),
    "D": message("developer", "Be brief."),
    "S": message("system", "Be kind."),
    "A": message("assistant", "On it."),
    "R": THOUGHT,
}
FIRST_TURN: Json = {"input": [_WORDS["U"]], "tools": [SHELL]}


class Example(NamedTuple):
    profile: str
    body: Json
    overlay: Json
    """Profile keys that the example needs on top of the built-in profile."""
    logged: list[Json]
    """The answer to `FIRST_TURN`, which the session log has as `resp_1`."""


def example(
    *history: str | Json, profile: str = "deepseek", overlay: Json | None = None, logged: str | Json = "", **fields: Any
) -> Example:
    """Build an example. In a string, U, D, S and A are messages by role, R reasoning, C1 a call and O1 its output."""
    model = "deepseek-flash" if profile == "deepseek" else "some-model"
    body = {"model": model, "input": [item for piece in history for item in _items(piece)], "tools": [SHELL], **fields}
    return Example(profile, body, overlay or {}, _items(logged))


def selected_example(rule: str, *history: str | Json, **fields: Any) -> Example:
    return example(*history, profile="generic", overlay={"select": [rule]}, **fields)


def example_in(api: str, *history: str | Json, select: str = "", **fields: Any) -> Example:
    overlay = {"api": api, "select": [select]} if select else {"api": api}
    return example(*history, profile="generic", overlay=overlay, **fields)


def call(call_id: str = "c1", **fields: Any) -> Json:
    return {"type": "function_call", "call_id": call_id, "name": "shell", "arguments": "{}", **fields}


def output(call_id: str = "c1", result: Any = "Done.") -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": result}


def user_with(*parts: Json) -> Json:
    return message("user", *parts)


def image(url: Any = f"data:image/png;base64,{PIXEL}") -> Json:
    return {"type": "input_image", "image_url": url}


def namespace(name: str, *tools: Json) -> Json:
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}


def _items(piece: str | Json) -> list[Json]:
    if isinstance(piece, dict):
        return [piece]
    return [_WORDS.get(word) or (call if word[0] == "C" else output)(f"c{word[1:]}") for word in piece.split()]
