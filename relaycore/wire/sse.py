"""Server-sent events: bytes in, whole frames out, wherever the chunks were cut."""

import json
import re
from typing import Any

import orjson

from relaycore.wire.exact import without_lone_surrogates
from relaycore.wire.items import Json
from relaycore.wire.limits import MAX_EVENT_BYTES, MIB

_BLANK_LINE = re.compile(rb"\n\r?\n")


class BrokenStream(Exception):
    """The upstream sent something that is not a Responses stream."""


class Verbatim(dict[str, Any]):
    """An event with the bytes that it came in. A changed copy is a plain `dict`, and so is written anew."""

    def __init__(self, event: Json, frame: bytes) -> None:
        super().__init__(event)
        self.frame = frame


class Splitter:
    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, chunk: bytes, split: bool = True) -> list[bytes]:
        """The frames that this chunk completes, each with its closing blank line."""
        pending = self.pending
        # Resuming the scan keeps a large event linear.
        position = max(0, len(pending) - 2)
        pending += chunk
        frames, start = [], 0
        for blank_line in _BLANK_LINE.finditer(pending, position) if split else ():
            frames.append(bytes(pending[start : blank_line.end()]))
            start = blank_line.end()
        self.pending = pending[start:] if start else pending
        if len(self.pending) > MAX_EVENT_BYTES:
            self.pending = bytearray()
            raise BrokenStream(f"an event is larger than the limit of {MAX_EVENT_BYTES // MIB} MiB")
        return frames


class EventReader:
    def __init__(self) -> None:
        self._first_half = ""

    def read(self, frame: bytes) -> tuple[Json | None, bool]:
        """The event, or None for a comment or another frame without one; and whether it differs from the frame."""
        data = data_of(frame)
        try:
            event, is_mended = orjson.loads(data), False
        except orjson.JSONDecodeError:
            if data in (b"", b"[DONE]"):
                return None, False
            try:
                event, is_mended = self._with_whole_characters(json.loads(data)), True
            except (ValueError, RecursionError):
                raise BrokenStream("an event is not valid JSON") from None
        if type(event) is not dict or type(event.get("type", "")) is not str:
            raise BrokenStream("an event is not an object with a type")
        return event, is_mended

    def _with_whole_characters(self, event: object) -> object:
        """A character that is cut in two between deltas goes whole in the second."""
        if isinstance(event, dict) and isinstance(event.get("delta"), str):
            delta, self._first_half = self._first_half + event["delta"], ""
            if "\ud800" <= delta[-1:] <= "\udbff":
                delta, self._first_half = delta[:-1], delta[-1]
            event["delta"] = delta
        return orjson.loads(without_lone_surrogates(json.dumps(event).encode()))


def data_of(frame: bytes) -> bytes:
    return b"\n".join([line[5:] for line in frame.split(b"\n") if line.startswith(b"data:")]).strip()


def write_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event.get("type", "").encode(), orjson.dumps(event))
