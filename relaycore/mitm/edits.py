"""Whether a flow's request has been edited since the relay sent it: in mitmproxy, in mitmweb or by a script."""

import zlib
from contextlib import suppress

import orjson
from mitmproxy import http

from relaycore.mitm.dumps import KEY, exchange_of, plain_body
from relaycore.repair import repair
from relaycore.wire.errors import RelayError
from relaycore.wire.exact import loads_exactly


def is_edited(flow: http.HTTPFlow) -> bool:
    """White space does not count."""
    notes = flow.metadata.get(KEY, {})
    if "channel" not in notes:
        return False
    content = plain_body(flow.request)
    if "checksum" in notes:
        return bool(notes["checksum"] != zlib.crc32(content) and notes["checksum"] != zlib.crc32(_compact(content)))
    # An older dump. mitmproxy keeps a flow's first state when it is edited or queued for replay.
    if backup := http.HTTPFlow.get_state(flow)["backup"]:
        first = plain_body(http.Request.from_state(backup["request"]))
        if _compact(first) != _compact(content):
            return True
    return _differs_from_its_repair(flow, content)


def _differs_from_its_repair(flow: http.HTTPFlow, content: bytes) -> bool:
    """For an older dump that was edited on disk: if the same repairs give another body, someone has changed it."""
    exchange = exchange_of(flow, "")
    if exchange.target is None or "request" not in flow.metadata[KEY]:
        return False
    with suppress(RelayError):
        again = repair(exchange.body(), exchange.target)
        if {(one.rule.name, one.position) for one in again.changes} == {one[:2] for one in exchange.changes}:
            return again.content != _compact(content)
    return False


def _compact(content: bytes) -> bytes:
    with suppress(ValueError, TypeError):
        return orjson.dumps(loads_exactly(content))
    return content
