"""Requests that are not turns: searches, model lists, and stored responses, which the session log may answer."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import unquote

import orjson

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import ClientIdentity, Credential
from relaycore.config.routing.routes import Destination
from relaycore.core.answer.required_fields import as_listed_item, complete_response
from relaycore.core.wire.codex import turn_metadata
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.events import response_events
from relaycore.core.wire.items import Json, exact_json_or_none, input_items, json_or_none, value_at
from relaycore.core.wire.limits import decode_body
from relaycore.core.wire.request import leaves_model_to_prompt
from relaycore.core.wire.sse import write_event
from relaycore.core.wire.usage import with_counts
from relaycore.proxy.healing.lessons import models_with_lessons
from relaycore.proxy.history.marks import request_of
from relaycore.proxy.search.tool import SearchContext, SearchRequestHandler
from relaycore.proxy.transport import fetch_whole
from relaycore.proxy.turn.ports import EVENT_STREAM, JSON, ClientReply, IncomingRequest, Post, TransportError, post_to
from relaycore.proxy.turn.run import Engine
from storage import Header, LoggedTurn, StorageError

_SEARCH_PATH = "/alpha/search"
_LISTING_SECONDS = 3
_PAGE, _LARGEST_PAGE = 20, 100


class Handling(Enum):
    TURN = auto()
    """Routed by its model, repaired, healed and recorded."""
    REPAIRED = auto()
    """Routed by its model and repaired."""
    BY_RESPONSE = auto()
    """Sent to where the response was made, or answered from the log."""
    SEARCH = auto()
    """Sent to its thread's upstream, or answered by the search channel."""
    MODELS = auto()
    """Answered with the routed models."""
    ROUTED = auto()
    """Routed by its model, if it has one."""


_ENDPOINTS = [
    ("POST", re.compile(r"/responses()$"), Handling.TURN),
    ("POST", re.compile(r"/responses/(compact)$"), Handling.TURN),
    ("POST", re.compile(r"/responses/(input_tokens)$"), Handling.REPAIRED),
    ("POST", re.compile(r"/responses/([^/]+/cancel)$"), Handling.BY_RESPONSE),
    ("GET", re.compile(r"/responses/([^/]+(?:/input_items)?)$"), Handling.BY_RESPONSE),
    ("DELETE", re.compile(r"/responses/([^/]+)$"), Handling.BY_RESPONSE),
    ("POST", re.compile(rf"{_SEARCH_PATH}()$"), Handling.SEARCH),
    ("GET", re.compile(r"(?:^|/v1|/codex)/models(?:/|$)(.*)"), Handling.MODELS),
]


class Endpoint(NamedTuple):
    handling: Handling
    rest: str = ""
    """What follows `/responses/` or `/models/`."""


class Forward(NamedTuple):
    """The decision to send a request on to a channel."""

    channel: Channel
    credential: Credential
    content: bytes | None = None
    """None forwards the client's own bytes."""


def endpoint_of(method: str, path: str) -> Endpoint:
    for its_method, pattern, handling in _ENDPOINTS:
        if method == its_method and (found := pattern.search(path)):
            return Endpoint(handling, found[1])
    return Endpoint(Handling.ROUTED)


def uses_stored_prompt(incoming: IncomingRequest) -> bool:
    return leaves_model_to_prompt(_parsed_body(incoming))


def _parsed_body(incoming: IncomingRequest) -> object:
    plain = decode_body(incoming.content, incoming.encoding) if incoming.content else b""
    return exact_json_or_none(plain.decode(errors="replace"))


class EndpointHandler:
    """Routes or answers one request that is not a turn."""

    def __init__(
        self, engine: Engine, incoming: IncomingRequest, addressed: Sequence[Channel], context: SearchContext | None
    ) -> None:
        """With no `context`, the relay sends nothing of its own."""
        self._settings, self._router, self._planner = engine.settings, engine.router, engine.planner
        self._keys, self._history, self._destinations = engine.keys, engine.history, engine.destinations
        self._response_channels = engine.threads.response_channels
        self._incoming, self._addressed, self._context = incoming, addressed, context
        self._client = ClientIdentity.from_headers(incoming.headers)
        self._default = engine.router.default_channel(self._client, addressed)

    async def route(self, endpoint: Endpoint, query: Mapping[str, str]) -> Forward | ClientReply:
        if endpoint.handling is Handling.BY_RESPONSE:
            return await self._stored_response(endpoint.rest, query)
        if endpoint.handling is Handling.MODELS and (models := await self._models(unquote(endpoint.rest), query)):
            return ClientReply(200, JSON, orjson.dumps(models))
        body = _parsed_body(self._incoming)
        if endpoint.handling is Handling.SEARCH:
            return await self._search(body)
        if leaves_model_to_prompt(body):
            return await self._forward_to(self._channel_for_stored_prompt())
        if not (isinstance(body, dict) and isinstance(body.get("model"), str)):
            return await self._forward_to(self._channel_without_model())
        destination = self._router.destinations(body["model"], self._default)[0]
        threads = [self._client.thread, self._client.parent_thread]
        await self._destinations.check(threads, body["model"], destination)
        if self._addressed and not self._router.route_for(body["model"]):
            return await self._forward_to(self._channel_without_model())
        if endpoint.handling is Handling.REPAIRED:
            return await self._repaired(destination, endpoint.rest)
        return await self._with_upstream_model(destination, body)

    async def _with_upstream_model(self, destination: Destination, body: Json) -> Forward:
        forward, readable = await self._forward_to(destination.channel), ("", *destination.channel.profile.compression)
        if destination.model == body.get("model") and self._incoming.encoding in readable:
            return forward
        return forward._replace(content=orjson.dumps({**body, "model": destination.model}))

    async def _search(self, body: object) -> Forward | ClientReply:
        if not (isinstance(body, dict) and isinstance(body.get("model"), str)):
            raise RelayError("A search must be a JSON object that names its model.", "invalid_request", param="model")
        client, headers = self._client, self._incoming.headers
        # The body's id is the session's, which sub-agents share.
        thread = str(turn_metadata(headers).get("thread_id") or client.thread or body.get("id") or "")
        own = await self._destinations.last_destination(client.owner, thread, body["model"], self._default)
        chosen = self._settings.options.search
        if not (chosen and self._context):
            return await self._with_upstream_model(own, body)
        has_search = own.channel.profile.serves_codex_models
        post = self._post(await self._with_upstream_model(own, body), _SEARCH_PATH) if has_search else None
        channel = self._router.channels[chosen]
        return await SearchRequestHandler(
            self._context, self._keys, channel, headers, self._addressed, thread, body
        ).answer(post)

    async def _models(self, name: str, query: Mapping[str, str]) -> Json | None:
        """List the models, or return None to pass on Codex's request for its catalog and any for a provider's."""
        if "client_version" in query or any(channel.provider for channel in self._addressed):
            return None
        routed = models_with_lessons(self._settings, self._client, self._keys)
        listed = {model.slug: model.as_listed() for model in await asyncio.to_thread(routed.listed)}
        if name:
            return listed.get(name)
        others = [one for one in await self._upstreams_models() if one["id"] not in listed]
        return {"object": "list", "data": [*listed.values(), *others]}

    async def _upstreams_models(self) -> list[Json]:
        """Return the models that the upstream for unrouted names lists."""
        if not self._context:
            return []
        try:
            post = self._post(await self._forward_to(self._channel_without_model()), "/models")
            reply = await fetch_whole(self._context.transport, post, _LISTING_SECONDS)
        except (RelayError, TransportError):
            return []
        listed = value_at(json_or_none(reply.content), "data")
        return [one for one in listed if isinstance(value_at(one, "id"), str)] if isinstance(listed, list) else []

    def _post(self, forward: Forward, path: str) -> Post:
        channel, credential, content = forward
        return post_to(channel, credential, channel.path + path, self._incoming, content)

    def _channel_without_model(self) -> Channel:
        if self._addressed:
            return min(self._addressed, key=lambda channel: bool(channel.key_source))
        return self._router.catch_all() or self._keys.channel_of(self._client.key) or self._default

    def _channel_for_stored_prompt(self) -> Channel:
        """Return a channel that stores prompts, since any other would ignore the request's."""
        channel = self._channel_without_model()
        return channel if channel.profile.stores_responses else self._default

    async def _forward_to(self, channel: Channel) -> Forward:
        return Forward(channel, await self._keys.credential_when_ready(channel, self._client, self._addressed))

    async def _repaired(self, destination: Destination, endpoint: str) -> Forward:
        planner, forward = self._planner, await self._forward_to(destination.channel)
        request = await planner.read(self._client, self._client.owner, self._incoming.content, self._incoming.encoding)
        plan = await planner.plan(replace(request, endpoint=endpoint), destination, forward.credential)
        return forward._replace(content=plan.content)

    async def _stored_response(self, path: str, query: Mapping[str, str]) -> Forward | ClientReply:
        owner = self._client.owner
        quoted_id, _, action = path.partition("/")
        response_id = unquote(quoted_id)
        header = await self._history.header(owner, response_id)
        if header and not header.details.get("resolvable"):
            return await self._from_log(header, action, query)
        logged_channel = self._router.channels.get(header.channel) if header else None
        channel = self._response_channels.get((owner, response_id)) or logged_channel
        if header and self._incoming.method == "DELETE":
            await self._forget(header)
        is_anothers = not (header or channel) and await self._history.header(None, response_id)
        channel = channel or self._channel_without_model()
        if is_anothers or not channel.profile.stores_responses:
            raise _not_found(response_id)
        return await self._forward_to(channel)

    async def _from_log(self, header: Header, action: str, query: Mapping[str, str]) -> ClientReply:
        if action == "cancel":
            raise RelayError("Only a background response can be cancelled, and this one has ended.", "invalid_request")
        if self._incoming.method == "DELETE":
            await self._forget(header)
            document = {"id": header.response_id, "object": "response.deleted", "deleted": True}
        elif not (turn := await self._history.load(header)):
            raise _not_found(header.response_id)
        elif action:
            document = _page_of_input(turn, query)
        elif query.get("stream") == "true":
            return ClientReply(200, EVENT_STREAM, _as_stream(_response(turn), query.get("starting_after", "")))
        else:
            document = _response(turn)
        return ClientReply(200, JSON, orjson.dumps(document))

    async def _forget(self, header: Header) -> None:
        try:
            await self._history.forget(header)
        except StorageError as error:
            raise RelayError(f"The session log cannot be written: {error}", "log_unavailable", status=503) from error


def _not_found(response_id: str) -> RelayError:
    return RelayError(f"Response with id '{response_id}' not found.", "not_found", status=404)


def _response(turn: LoggedTurn) -> Json:
    header, request = turn.header, request_of(turn)
    details = header.details
    input_tokens, cached_tokens, output_tokens = details.get("tokens") or (0, 0, 0)
    counts = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    response = {
        "id": header.response_id,
        "created_at": details.get("created_at") or 0,
        "status": details.get("ending") or ("incomplete" if "ending" in details else "completed"),
        "model": details["model"],
        "previous_response_id": header.parent_id if details.get("names_parent") else None,
        "output": turn.items[len(request["input"]) :],
        "usage": with_counts(counts | {"input_tokens_details": {"cached_tokens": cached_tokens}}),
    }
    given = {name: request[name] for name in ("tools", "tool_choice", "store") if request.get(name) is not None}
    return complete_response(response | given, request)


def _as_stream(response: Json, starting_after: str) -> bytes:
    if not re.fullmatch(r"[0-9]{0,9}", starting_after):
        raise RelayError("'starting_after' must be a sequence number.", "invalid_value", param="starting_after")
    return b"".join(map(write_event, response_events(response)[int(starting_after or -1) + 1 :]))


def _page_of_input(turn: LoggedTurn, query: Mapping[str, str]) -> Json:
    given = input_items(request_of(turn))
    items = [as_listed_item(item, f"{turn.header.thread} {index}") for index, item in enumerate(given)]
    if query.get("order", "desc") != "asc":
        items.reverse()
    limit, ids = query.get("limit", str(_PAGE)), [item["id"] for item in items]
    if not (limit.isdecimal() and len(limit) < 4 and 1 <= int(limit) <= _LARGEST_PAGE):
        raise RelayError(f"'limit' must be from 1 to {_LARGEST_PAGE}.", "invalid_value", param="limit")
    if (after := query.get("after")) and after not in ids:
        raise RelayError(f"'after' names no item of this response: {after}.", "invalid_value", param="after")
    start = len(ids) - ids[::-1].index(after) if after else 0
    page = items[start : start + int(limit)]
    first_id, last_id = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    has_more = start + len(page) < len(items)
    return {"object": "list", "data": page, "first_id": first_id, "last_id": last_id, "has_more": has_more}
