"""One item as one line of JSON, with its long strings moved to blobs."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from storage.blobs import Blobs
from storage.model import Corrupt, Counters, Json, TooLarge

MARKER = "cmsg_blob_v1"
_MARKER_BYTES = MARKER.encode()
# A user's key that looks like the marker gets one more tilde on the way in, and loses it on the way out.
_LIKE_MARKER = re.compile(f"{MARKER}~*")

logger = logging.getLogger(__name__)


@dataclass
class Encoder:
    """Encodes one turn's items, and notes the blobs that they need."""

    blobs: Blobs
    threshold: int
    counters: Counters
    censor: Callable[[bytes], bytes]
    used_blobs: set[str] = field(default_factory=set)

    def encode(self, item: Json) -> tuple[bytes, int]:
        """The line, and the item's size with its blobs."""
        line = self.censor(orjson.dumps(item))
        if len(line) <= self.threshold and _MARKER_BYTES not in line:
            return line, len(line)
        return orjson.dumps(self._outlined(orjson.loads(line))), len(line)

    def _outlined(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key + "~" * bool(_LIKE_MARKER.fullmatch(key)): self._outlined(inner) for key, inner in value.items()
            }
        if isinstance(value, list):
            return [self._outlined(inner) for inner in value]
        if isinstance(value, str) and len(data := value.encode()) > self.threshold:
            try:
                name = self.blobs.write(data)
            except OSError as error:
                self.counters.blob_errors += 1
                logger.warning("session log: a long string stays inline, since its blob cannot be written: %s", error)
            else:
                self.used_blobs.add(name)
                return {MARKER: {"length": len(data), "sha256": name}}
        return value


@dataclass
class Decoder:
    """Decodes one turn's items, within a budget of bytes."""

    blobs: Blobs
    limit: int
    sizes: list[int] = field(default_factory=list)
    _spent: int = 0

    def decode(self, lines: list[bytes]) -> list[Json]:
        self.sizes = list(map(len, lines))
        self._spend(sum(self.sizes))
        try:
            items: list[Json] = list(map(orjson.loads, lines))
            for index, line in enumerate(lines):
                if _MARKER_BYTES in line:
                    before = self._spent
                    items[index] = self._inlined(items[index])
                    self.sizes[index] += self._spent - before
        except (ValueError, LookupError, TypeError) as error:
            raise Corrupt(f"an item is damaged: {error}") from error
        return items

    def _spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self.limit:
            raise TooLarge(f"the turn is larger than the limit of {self.limit} bytes")

    def _inlined(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._inlined(inner) for inner in value]
        if not isinstance(value, dict):
            return value
        if MARKER in value:
            self._spend(value[MARKER]["length"] - len(orjson.dumps(value)))
            return self.blobs.read(value[MARKER]["sha256"], value[MARKER]["length"]).decode()
        return {key[:-1] if _LIKE_MARKER.fullmatch(key) else key: self._inlined(inner) for key, inner in value.items()}
