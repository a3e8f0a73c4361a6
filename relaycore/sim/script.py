"""What a simulator is asked, what its scripted model says, and what goes back."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

type Json = dict[str, Any]


@dataclass
class Request:
    body: Json
    headers: dict[str, str] = field(default_factory=dict)
    path: str = "/responses"
    raw: bytes = b""
    prompt: str = ""
    """What the model would read. Set once the request is accepted."""
    status: int = 0


class Call(NamedTuple):
    name: str
    arguments: Json | str
    """A string is a custom tool's input."""
    namespace: str = ""


@dataclass
class Say:
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    reasoning: str = "Let me think."
    text_last: bool = False
    """Put the text after the calls, as the hosted models sometimes do."""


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


def reply_with(events: list[Json], stream: bool) -> Reply:
    if not stream:
        return Reply(200, [json.dumps(events[-1]["response"]).encode()], {"content-type": "application/json"})
    numbered = ({**event, "sequence_number": number} for number, event in enumerate(events))
    frames = (f"event: {event['type']}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n" for event in numbered)
    return Reply(200, [frame.encode() for frame in frames])


def common_length(one: str, other: str) -> int:
    """Of the opening that two prompts share. By halving, since prompts run to megabytes."""
    lengths = range(min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.startswith(other[:length])) - 1


def items_of(body: Json) -> list[Json]:
    given = body.get("input") or []
    return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
