"""Supports mitmproxy's own replays, `-C` and `-S`. A saved turn that has been edited is replayed as edited."""

import asyncio
import functools
import zlib
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple
from urllib.parse import urlsplit

import orjson
from mitmproxy import http

from relaycore.config.routing.channels import address_of
from relaycore.config.routing.routes import Router
from relaycore.core.repair import repair
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.items import Json, exact_json_or_none, json_or_none, loads_exactly
from relaycore.mitm import internals
from relaycore.mitm.dumps import KEY, exchange_of, forget_answer, plain_body, set_body
from relaycore.profiles.library import from_stored
from relaycore.proxy.endpoints import Endpoint, endpoint_of
from relaycore.proxy.turn.planner import Plan
from relaycore.proxy.turn.ports import JSON

_UNSENT = "relaycore_unsent_edit"


class FlowEdit(NamedTuple):
    """The user's edit of a saved flow. It is applied once the relay has planned the client's original request."""

    content: bytes | None
    url: str | None
    model: str | None
    """The upstream's model, for which the edit was made. None if the edit names a route, which then gives it."""
    api: str

    def apply(self, flow: http.HTTPFlow, plan: Plan) -> None:
        if self.url is not None:
            if address_of(edited := urlsplit(self.url)) != plan.destination.channel.address:
                message = f"A replay goes only where the routes send it, with that channel's key: {plan.destination}."
                raise RelayError(
                    f"{message} `relaycore replay TURN --channel NAME` sends it to another.", "edited_host"
                )
            flow.request.path = edited.path + "".join(flow.request.path.partition("?")[1:])
        if self.content is not None:
            if plan.target.profile.api != self.api:
                message = f"This edit is in the {self.api.title()} form, which {plan.destination} does not take."
                advice = "Change only the model and replay, then edit the rest."
                raise RelayError(f"{message} Nothing was sent. {advice}", "edited_elsewhere")
            if self.model not in (None, plan.destination.model):
                message = f"This edit was made for {self.model}, and the routes now send it to {plan.destination}."
                raise RelayError(f"{message} Nothing was sent.", "edited_elsewhere")
            set_body(flow.request, self.content if self.model else _with_model(self.content, plan.destination.model))
        vars(flow).pop(_UNSENT, None)


def take_edit(flow: http.HTTPFlow, router: Router) -> FlowEdit | None:
    """Return a saved flow's edit. Call this before the flow is given its client's request back."""
    notes = flow.metadata.get(KEY, {})
    if "channel" not in notes:
        return None
    content = plain_body(flow.request) if is_edited(flow) else None
    unsent = flow.request.copy(), dict(notes)
    made_for, api = notes["model"], from_stored(notes).api
    model = model_in(content or b"") or made_for
    if content and model != made_for:
        if api == "responses" and (router.route_for(model) or "request" not in notes):
            notes.pop("request", None)  # The edit takes the place of the client's request, and is routed anew.
            content = None
        elif router.route_for(model) and "request" in notes:
            # A Chat or Messages body cannot be repaired, so the client's request is routed under the new name.
            notes["request"] = _with_model(notes["request"], model)
            if not notes.get("edited") and _matches_checksum(_with_model(content, made_for), notes):
                content = None
            made_for = None
    url, first = _address(flow.request), _backed_up_request(flow)
    has_new_url = first is not None and url not in (_address(first), notes.get("url"))
    if content is not None:
        vars(flow)[_UNSENT] = unsent
    return FlowEdit(content, url if has_new_url else None, made_for, api)


def is_edited(flow: http.HTTPFlow) -> bool:
    """Whether a flow's body differs from what the relay made. White space does not count."""
    notes = flow.metadata.get(KEY, {})
    if "channel" not in notes:
        return False
    if notes.get("edited"):
        return True
    if "checksums" in notes:
        return differs_from_sent(flow)
    content, first = plain_body(flow.request), _backed_up_request(flow)
    return bool(first and _compact(plain_body(first)) != _compact(content)) or _differs_from_its_repair(flow, content)


def differs_from_sent(flow: http.HTTPFlow) -> bool:
    """Whether a flow's body was edited after it was last sent."""
    notes = flow.metadata.get(KEY, {})
    return "checksums" in notes and not _matches_checksum(plain_body(flow.request), notes)


def was_reverted(flow: http.HTTPFlow) -> bool:
    """Whether a replay was reverted while it was queued. It has its old answer back, and so nothing is sent."""
    return bool(flow.response and KEY in flow.metadata and not flow.is_replay)


def make_readable(flow: http.HTTPFlow) -> None:
    """Leave a flow that has ended ready for editing. An edit that the relay refused to send is put back.

    The editors of mitmproxy and mitmweb show a body as it is, so there it is indented, once the flow has been saved.
    """
    if unsent := vars(flow).pop(_UNSENT, None):
        flow.request, flow.metadata[KEY] = unsent
        forget_answer(notes := flow.metadata[KEY])
        notes |= {"edited": True, "checksums": [zlib.crc32(plain_body(flow.request))]}  # Marks the edit as answered.
    if KEY in flow.metadata and internals.is_on_screen():
        asyncio.get_running_loop().call_soon(_indent, flow)


def _indent(flow: http.HTTPFlow) -> None:
    notes, content = flow.metadata.get(KEY, {}), plain_body(flow.request)
    try:
        indented = orjson.dumps(loads_exactly(content), option=orjson.OPT_INDENT_2)
    except (ValueError, TypeError):
        return
    if "channel" in notes and not differs_from_sent(flow):
        notes["edited"] = is_edited(flow)
        notes["checksums"] = [*notes.get("checksums", ()), zlib.crc32(indented), zlib.crc32(_compact(content))]
        notes.setdefault("request", content)
    set_body(flow.request, indented)
    flow.request.headers["content-type"] = JSON  # Or mitmweb would save an edit as Latin-1.
    internals.redraw(flow)


def model_in(content: bytes) -> str:
    body = json_or_none(content)
    return str(body.get("model") or "") if isinstance(body, dict) else ""


def _with_model(content: bytes, model: str) -> bytes:
    return orjson.dumps(loads_exactly(content) | {"model": model})


def _matches_checksum(content: bytes, notes: Json) -> bool:
    checksums = notes.get("checksums", ())
    return zlib.crc32(content) in checksums or zlib.crc32(_compact(content)) in checksums


def _backed_up_request(flow: http.HTTPFlow) -> http.Request | None:
    """Return the request as mitmproxy kept it when the flow was edited, or queued for replay."""
    backup = http.HTTPFlow.get_state(flow)["backup"]
    return http.Request.from_state(backup["request"]) if backup else None


def _address(request: http.Request) -> str:
    return request.url.partition("?")[0]


def _differs_from_its_repair(flow: http.HTTPFlow, content: bytes) -> bool:
    """Whether a dump with no checksum was edited: the same repairs then give another body."""
    with suppress(RelayError, ValueError):
        exchange = exchange_of(flow, "")
        if exchange.target and "request" in flow.metadata[KEY]:
            again = repair(exchange.body(), exchange.target)
            if {(one.rule.name, one.position) for one in again.changes} == {one[:2] for one in exchange.changes}:
                return bool(again.body != json_or_none(content))
    return False


def _compact(content: bytes) -> bytes:
    with suppress(ValueError, TypeError):
        return orjson.dumps(loads_exactly(content))
    return content


def endpoint_of_saved(path: str) -> Endpoint:
    """Return the client's endpoint for a saved turn, whose path is the upstream's and may be another protocol's."""
    return endpoint_of("POST", path if path.endswith("/responses/compact") else "/responses")


def check_destination(saved_url: str, plan: Plan) -> None:
    """Raise if a model with no route would now go to another host than its saved flow did."""
    channel = plan.destination.channel
    if address_of(urlsplit(saved_url)) != channel.address:
        message = f"This flow went to {urlsplit(saved_url).netloc}, and no route says where its model is now."
        raise RelayError(f"{message} Add a route for {plan.destination.model}.", "no_route")


def match_recording(flow: http.HTTPFlow, body: Json) -> None:
    """Make `-S` find a recording by the client's request, since one that was healed was sent in another form."""
    wanted = _fingerprint(body)
    for recorded in internals.recorded_flows():
        given = recorded.metadata.get(KEY, {}).get("request")
        if given and _fingerprint_of_saved(given) == wanted:
            flow.request = recorded.request.copy()
            return


def _fingerprint(body: object) -> bytes:
    return blake2b(orjson.dumps(body, option=orjson.OPT_SORT_KEYS)).digest()


@functools.cache
def _fingerprint_of_saved(content: bytes) -> bytes:
    return _fingerprint(exact_json_or_none(content.decode(errors="replace")))
