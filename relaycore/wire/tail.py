"""Parse only what a request adds to the one before it.

Codex resends its whole history every turn. Items that were parsed before come back as the same
objects, which also makes later comparisons free. So nothing may change a parsed item in place.
"""

from typing import NamedTuple

import orjson
from cachetools import LRUCache

from relaycore.wire.errors import RelayError
from relaycore.wire.items import Json
from relaycore.wire.limits import MIB
from relaycore.wire.request import parse_request

REMEMBERED_BYTES = 24 * MIB
"""Of recent requests in all; a single larger one is remembered alone."""


class _Seen(NamedTuple):
    prefix: memoryview
    """The raw body, up to the end of its last input item."""
    fields: Json
    """The fields in that prefix, `input` last."""


class TailParser:
    def __init__(self, max_bytes: int = REMEMBERED_BYTES) -> None:
        self._seen: LRUCache[str, _Seen] = LRUCache(max_bytes, getsizeof=lambda seen: min(len(seen.prefix), max_bytes))

    def parse(self, thread: str, raw: bytes) -> Json:
        """The same result as `parse_request(raw)`."""
        seen = self._seen.pop(thread, None)
        body = (seen and _extend(seen, raw)) or parse_request(raw)
        if seen := _prefix_of(body, raw):
            self._seen[thread] = seen
        return body


def _extend(seen: _Seen, raw: bytes) -> Json | None:
    if not raw.startswith(seen.prefix):
        return None
    stand_in = {"id": "the items that were parsed before"}
    opening = orjson.dumps({**seen.fields, "input": [stand_in]}).removesuffix(b"]}")
    try:
        body = parse_request(opening + raw[len(seen.prefix) :])
    except RelayError:
        return None  # A whole parse reports the error with the right index.
    if not isinstance(body["input"], list) or body["input"][:1] != [stand_in]:
        return None
    body["input"] = seen.fields["input"] + body["input"][1:]
    return body


def _prefix_of(body: Json, raw: bytes) -> _Seen | None:
    """Find where `input` ends by writing its end again. This works for compact JSON, such as Codex's."""
    items = body.get("input")
    if not items or not isinstance(items, list):
        return None
    names = list(body)
    cut = names.index("input") + 1
    later = orjson.dumps({name: body[name] for name in names[cut:]})[1:]
    ending = b"]" + (later if later == b"}" else b"," + later)
    if not raw.endswith(orjson.dumps(items[-1]) + ending):
        return None
    return _Seen(memoryview(raw)[: -len(ending)], {name: body[name] for name in names[:cut]})
