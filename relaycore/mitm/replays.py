"""What mitmproxy's own replays, `-C` and `-S`, need of the relay."""

import functools
from hashlib import blake2b
from urllib.parse import urlsplit

import orjson
from mitmproxy import ctx, http

from relaycore.mitm import dumps, gate
from relaycore.routing.channels import address_of
from relaycore.turn.endpoints import Endpoint, endpoint_of
from relaycore.turn.plan import Plan
from relaycore.wire.errors import RelayError
from relaycore.wire.items import Json, exact_json_or_none


def endpoint_of_saved(flow: http.HTTPFlow) -> Endpoint:
    """A saved turn has the upstream's path, which in another protocol is not the client's."""
    is_compaction = gate.path_of(flow.request).endswith("/responses/compact")
    return endpoint_of("POST", "/responses/compact" if is_compaction else "/responses")


def check_destination(saved_url: str, plan: Plan) -> None:
    """For a model with no route, which went to a provider or a reverse target that a replay does not have."""
    channel = plan.destination.channel
    if address_of(urlsplit(saved_url)) != channel.address:
        message = f"This flow went to {urlsplit(saved_url).netloc}, and no route says where its model is now."
        raise RelayError(f"{message} Add a route for {plan.destination.model}.", "no_route")


def match_recording(flow: http.HTTPFlow, body: Json) -> None:
    """`-S` compares requests as they were sent. One that was healed, or repaired by another release, differs."""
    wanted = _fingerprint(body)
    for flows in ctx.master.addons.get("serverplayback").flowmap.values():
        for recorded in flows:
            given = recorded.metadata.get(dumps.KEY, {}).get("request")
            if given and _fingerprint_of_saved(given) == wanted:
                flow.request = recorded.request.copy()
                return


def _fingerprint(body: object) -> bytes:
    return blake2b(orjson.dumps(body, option=orjson.OPT_SORT_KEYS)).digest()


@functools.cache
def _fingerprint_of_saved(content: bytes) -> bytes:
    return _fingerprint(exact_json_or_none(content.decode(errors="replace")))
