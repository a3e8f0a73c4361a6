"""One turn with no relay around it: repair, encode, a simulator, and the reader."""

import json
from dataclasses import replace

from relaycore.core.answer.client_stream import ClientStream, as_sse
from relaycore.core.answer.reader import AnswerReader
from relaycore.core.dialects import DIALECTS
from relaycore.core.repair import repair
from relaycore.core.wire.request import check_request
from relaycore.sim import Request
from tests.build import request, target_for

each_api = ["chat", "messages"]


def target(api=None, profile="generic", model="m", origin="here", **overlay):
    return replace(target_for(profile, model, **overlay | ({"api": api} if api else {})), origin=origin)


def encoded(body, to, earlier=None):
    return DIALECTS[to.profile.api].encode(repair(check_request(body), to), to, earlier)


def sent(body, to):
    """The request as the upstream reads it."""
    return json.loads(encoded(body, to).content)


def read(chunks, to, body=None):
    """The reader, once it has had a whole body. Its `sent` is what the client got."""
    body = body or request("U")
    repaired = repair(body, to)
    decoder = DIALECTS[to.profile.api].decoder(repaired, to)
    reader = AnswerReader(ClientStream(body, "turn", 0), repaired, to.profile, decoder, True)
    events = [event for chunk in chunks for event in reader.feed(chunk)]
    reader.sent = as_sse(events + reader.close() + reader.last_event()).decode()
    return reader


def turn(body, to, upstream):
    """What the upstream saw, and the items that the client got."""
    seen = Request(sent({**body, "stream": body.get("stream", True)}, to))
    reply = upstream(seen)
    assert reply.status == 200, reply.chunks
    reader = read(reply.chunks, to, body)
    assert reader.failure is None, reader.failure
    return seen, reader.answer.items


def calls_in(items):
    return [(item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call"]


def text_in(items, kind="message"):
    return "".join(part["text"] for item in items if item["type"] == kind for part in item.get("content") or ())
