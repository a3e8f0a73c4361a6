"""The requests that simulators receive, the scripted model's answers, and the HTTP replies."""

import hashlib
import json
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

type Json = dict[str, Any]

CHARACTERS_PER_TOKEN = 4


@dataclass
class Request:
    body: Json
    headers: dict[str, str] = field(default_factory=dict)
    path: str = "/responses"
    raw: bytes = b""
    prompt: str = ""
    """What the model would read. Set once the request is accepted."""
    status: int = 0

    @property
    def is_control(self) -> bool:
        """Whether this is the tiny request with which the relay checks a key and a model."""
        messages = self.body.get("input") or self.body.get("messages") or ()
        return len(messages) == 1 and "This is a connection check." in json.dumps(messages)

    @property
    def tool_names(self) -> list[str]:
        """The names of the request's top-level tools, in any protocol."""
        return [tool.get("function", tool).get("name") for tool in self.body.get("tools") or ()]


class ScriptedCall(NamedTuple):
    name: str
    arguments: Json | str
    """A string is a custom tool's input."""
    namespace: str = ""

    @property
    def as_object(self) -> Json:
        return {"input": self.arguments} if isinstance(self.arguments, str) else self.arguments


@dataclass
class Say:
    text: str = ""
    calls: list[ScriptedCall] = field(default_factory=list)
    reasoning: str = "Let me think."
    text_last: bool = False
    """Put the text after the calls, as the hosted models sometimes do."""

    def in_order(self, text: Json, calls: list[Json]) -> list[Json]:
        """Arrange this answer's text and calls, given in a protocol's own form. Empty text is left out."""
        if not self.text:
            return calls
        return [*calls, text] if self.text_last else [text, *calls]


@dataclass
class Reply:
    status: int
    chunks: Iterable[bytes]
    headers: dict[str, str] = field(default_factory=lambda: {"content-type": "text/event-stream"})


type Script = Callable[[Request], Say]


class Rejection(Exception):
    def __init__(self, message: str, code: str = "invalid_request_error", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status

    def reply(self, content_type: str = "application/json") -> Reply:
        error = {"message": str(self), "type": "invalid_request_error", "param": None, "code": self.code}
        return Reply(self.status, [json.dumps({"error": error}).encode()], {"content-type": content_type})


def say_done(request: Request) -> Say:
    return Say("Done.")


def ask(script: Script, request: Request) -> Say:
    """Ask the scripted model. A control request does not use up a line of the script."""
    return Say("OK") if request.is_control else script(request)


def item_events(output: list[Json]) -> list[Json]:
    """Return the Responses events that add and finish each item, with no deltas."""
    return [
        {"type": f"response.output_item.{stage}", "output_index": index, "item": item}
        for index, item in enumerate(output)
        for stage in ("added", "done")
    ]


def reply_with(events: list[Json], stream: bool) -> Reply:
    if not stream:
        return json_reply(events[-1]["response"])
    return event_stream({**event, "sequence_number": number} for number, event in enumerate(events))


def json_reply(document: object, status: int = 200) -> Reply:
    return Reply(status, [json.dumps(document).encode()], {"content-type": "application/json"})


def event_stream(events: Iterable[Json]) -> Reply:
    frames = (f"event: {event['type']}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)
    return Reply(200, [frame.encode() for frame in frames])


def chunk_stream(chunks: Iterable[Json]) -> Reply:
    """Write chunks as a Chat Completions stream: no event names, and `[DONE]` at the end."""
    lines = [*(json.dumps(chunk, ensure_ascii=False) for chunk in chunks), "[DONE]"]
    return Reply(200, [f"data: {line}\n\n".encode() for line in lines])


def dsml(calls: list[ScriptedCall], pro: bool = False) -> str:
    tag, block = ("｜DSML｜", "tool_calls") if pro else ("｜DSML｜ ", "calls")
    lines = [f"<{tag}{block}>"]
    for call in calls:
        lines.append(f'<{tag}invoke name="{call.name}">')
        for name, value in call.as_object.items():
            is_text, text = ("true", value) if isinstance(value, str) else ("false", json.dumps(value))
            lines.append(f'<{tag}parameter name="{name}" string="{is_text}">{text}</{tag}parameter>')
        lines.append(f"</{tag}invoke>")
    return "\n".join([*lines, f"</{tag}{block}>"])


def pieces(text: str) -> list[str]:
    return [text[start : start + 24] for start in range(0, len(text), 24)]


def as_lines(*values: object) -> str:
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def signature_of(text: object) -> str:
    return f"sig-{hashlib.sha256(str(text).encode()).hexdigest()[:24]}"


class Cache:
    def __init__(self) -> None:
        self._prompts: deque[str] = deque(maxlen=8)

    def hit(self, prompt: str) -> int:
        """Return the longest prefix, in characters, that this prompt shares with a recent one, and remember it."""
        length = max((common_length(prompt, old) for old in list(self._prompts)), default=0)
        self._prompts.append(prompt)
        return length


def common_length(one: str, other: str) -> int:
    """Return the length of two prompts' common prefix. It bisects, since prompts run to megabytes."""
    lengths = range(min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.startswith(other[:length])) - 1


def items_of(body: Json) -> list[Json]:
    given = body.get("input") or []
    return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
