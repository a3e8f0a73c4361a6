"""Server-sent events: bytes in, whole frames out, wherever the chunks were cut."""

import re

import orjson

from relaycore.wire.items import Json
from relaycore.wire.limits import MAX_EVENT_BYTES, MIB

_BLANK_LINE = re.compile(rb"\n\r?\n")


class BrokenStream(Exception):
    """The upstream sent something that is not a Responses stream."""


class Splitter:
    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The frames that this chunk completes, each with its closing blank line."""
        pending = self.pending
        # Resuming the scan keeps a large event linear.
        position = max(0, len(pending) - 2)
        pending += chunk
        frames, start = [], 0
        for blank_line in _BLANK_LINE.finditer(pending, position):
            frames.append(bytes(pending[start : blank_line.end()]))
            start = blank_line.end()
        self.pending = pending[start:] if start else pending
        if len(self.pending) > MAX_EVENT_BYTES:
            self.pending = bytearray()
            raise BrokenStream(f"an event is larger than the limit of {MAX_EVENT_BYTES // MIB} MiB")
        return frames


def read_event(frame: bytes) -> Json | None:
    """The event in a frame, or None for a comment or another frame without one."""
    data = b"\n".join([line[5:] for line in frame.split(b"\n") if line.startswith(b"data:")])
    try:
        event = orjson.loads(data)
    except orjson.JSONDecodeError:
        if data.strip() in (b"", b"[DONE]"):
            return None
        raise BrokenStream("an event is not valid JSON") from None
    if type(event) is not dict or type(event.get("type", "")) is not str:
        raise BrokenStream("an event is not an object with a type")
    return event


def write_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event.get("type", "").encode(), orjson.dumps(event))
