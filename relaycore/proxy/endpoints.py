"""Requests that are not turns: searches, model lists, and stored responses, which the session log may answer."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

import orjson
from pydantic import ValidationError

from relaycore.config.models import RoutedModels
from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import KEY_HEADERS, Client, Credential
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.routes import Destination
from relaycore.core.answer.outcome import with_counts
from relaycore.core.answer.required import as_listed_item, complete_response
from relaycore.core.wire.codex import turn_metadata
from relaycore.core.wire.errors import RelayError, read_error
from relaycore.core.wire.events import response_events
from relaycore.core.wire.items import Json, exact_json_or_none, input_items, json_or_none
from relaycore.core.wire.limits import decode_body
from relaycore.core.wire.request import leaves_model_to_prompt
from relaycore.core.wire.sse import write_event
from relaycore.proxy.history.record import request_of
from relaycore.proxy.search.request import SearchRequest
from relaycore.proxy.search.tool import PageCache, SearchError, WebOperation, WebToolCall
from relaycore.proxy.transport import WholeReply, fetch_whole
from relaycore.proxy.turn.planner import ClientRequest
from relaycore.proxy.turn.ports import (
    EVENT_STREAM,
    JSON,
    ClientReply,
    IncomingRequest,
    Post,
    Transport,
    TransportError,
    post_to,
)
from relaycore.proxy.turn.run import Engine
from relaycore.records.journal import JournalEntry
from storage import Header, LoggedTurn, StorageError

SEARCH_PATH = "/alpha/search"

_SEARCH_SECONDS, _SECONDS_FOR_OPENAI = 30, 300
_NO_ENDPOINT = (404, 405, 501)


class SearchContext(NamedTuple):
    """What the relay needs for requests of its own."""

    transport: Transport
    report: Callable[[JournalEntry], None]
    pages: PageCache


class SearchCall:
    """One `POST /alpha/search`, which Codex sends when a model calls its web tool."""

    def __init__(
        self, keys: Keys, client: Client, addressed: Sequence[Channel], incoming: IncomingRequest, body: Json
    ) -> None:
        self._keys, self._client, self._addressed = keys, client, addressed
        self._incoming, self._body = incoming, body
        self._redactor = keys.redactor(client.key, client.chatgpt_account)
        self._model = str(body.get("model") or "")
        # The body's id is the session's, which sub-agents share.
        named = turn_metadata(incoming.headers).get("thread_id")
        self.thread = str(named or client.thread or body.get("id") or "")

    async def answer(self, channel: Channel, own: Post | None, context: SearchContext) -> ClientReply:
        """Answer through the search `channel`, unless the thread's upstream answers its `own` request."""
        try:
            if own:
                reply = await self._send("search", own, context, _SECONDS_FOR_OPENAI, may_lack_it=True)
                if reply.status not in _NO_ENDPOINT:
                    return ClientReply(reply.status, JSON, self._redactor(reply.content))
            request = SearchRequest.model_validate(self._body)
            assert channel.profile.web  # The settings have checked that.
            ask, thread = partial(self._ask, channel, context), f"{self._client.owner} {self.thread}"
            output = await WebToolCall(request, channel.profile.web, ask, context.pages, thread).output()
        except SearchError as error:
            output = f"The search failed: {error}"
        except ValidationError as errors:
            first = errors.errors(include_input=False)[0]
            output = f"Nothing was searched. {'.'.join(map(str, first['loc']))}: {first['msg']}"
        # Codex would send a failure again four times, and then show it as a status.
        return ClientReply(200, JSON, self._redactor(orjson.dumps({"output": output})))

    async def _ask(
        self, channel: Channel, context: SearchContext, kind: WebOperation, path: str, document: Json
    ) -> Json:
        """Ask the search channel. The client's key goes along only if the client itself asked for that host."""
        is_addressed = channel in self._addressed
        client, addressed = (self._client, self._addressed) if is_addressed else (Client(), ())
        try:
            credential = await self._keys.credential_when_ready(channel, client, addressed)
        except RelayError as error:
            context.report(self._entry(kind, channel, "refused", str(error)))
            raise SearchError(str(error)) from None
        given = self._incoming.headers if is_addressed else {}
        incoming = IncomingRequest(
            {"user-agent": "relaycore", **{name: given[name] for name in KEY_HEADERS if name in given}}
        )
        path = f"{channel.path.removesuffix('/v1')}/{path.lstrip('/')}"
        post = post_to(channel, credential, path, incoming, orjson.dumps(document))
        reply = await self._send(kind, post, context, _SEARCH_SECONDS)
        if reply.status == 401:
            self._keys.forget(channel)
        if reply.status >= 300:
            raise SearchError(f"{channel.name} answered {reply.status}: {read_error(reply.content).message[:300]}")
        if not isinstance(found := json_or_none(reply.content), dict):
            raise SearchError(f"{channel.name} did not answer with a JSON object.")
        return found

    async def _send(
        self, kind: WebOperation, post: Post, context: SearchContext, seconds: int, may_lack_it: bool = False
    ) -> WholeReply:
        """Send a request and report it. The journal gets none of the upstream's words, which may repeat the query."""
        began_at, start = time.time(), time.monotonic()

        def report(status: int, error: str) -> None:
            entry = self._entry(kind, post.channel, "error" if error else "completed", error)
            context.report(replace(entry, time=began_at, status=status, seconds=time.monotonic() - start))

        try:
            reply = await fetch_whole(context.transport, post, seconds)
        except TransportError as error:
            report(0, message := self._redactor.text(f"{post.channel.name} gave no answer: {error}"))
            raise SearchError(message) from None
        if reply.status < 300:
            is_object = isinstance(json_or_none(reply.content), dict)
            report(reply.status, "" if is_object else f"the {kind} was not answered with a JSON object")
        elif not (may_lack_it and reply.status in _NO_ENDPOINT):
            report(reply.status, f"the {kind} was answered with {reply.status}")
        return reply

    def _entry(self, kind: WebOperation, channel: Channel, ending: str, error: str) -> JournalEntry:
        where = self.thread[:200], channel.name, self._model[:200]
        return JournalEntry(secrets.token_hex(4), time.time(), *where, label=kind, ending=ending, error=error)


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
    ("POST", re.compile(rf"{SEARCH_PATH}()$"), Handling.SEARCH),
    ("GET", re.compile(r"(?:^|/v1|/codex)/models(?:/|$)(.*)"), Handling.MODELS),
]
_LISTING_SECONDS = 3
_PAGE, _LARGEST_PAGE = 20, 100


class Endpoint(NamedTuple):
    handling: Handling
    method: str = ""
    rest: str = ""
    """What follows `/responses/` or `/models/`."""


class Forward(NamedTuple):
    channel: Channel
    credential: Credential
    content: bytes | None = None
    """None forwards the client's own bytes."""


def endpoint_of(method: str, path: str) -> Endpoint:
    for its_method, pattern, handling in _ENDPOINTS:
        if method == its_method and (found := pattern.search(path)):
            return Endpoint(handling, method, found[1])
    return Endpoint(Handling.ROUTED, method)


def uses_stored_prompt(incoming: IncomingRequest) -> bool:
    return leaves_model_to_prompt(_document(incoming.content, incoming.encoding))


def _document(raw: bytes, encoding: str) -> object:
    return exact_json_or_none(decode_body(raw, encoding).decode(errors="replace")) if raw else None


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
        self._client = Client.from_headers(incoming.headers)
        self._default = engine.router.default_channel(self._client, addressed)

    async def route(self, endpoint: Endpoint, query: Mapping[str, str]) -> Forward | ClientReply:
        raw, encoding = self._incoming.content, self._incoming.encoding
        if endpoint.handling is Handling.BY_RESPONSE:
            return await self._by_response(endpoint, query)
        if endpoint.handling is Handling.MODELS and (models := await self._models(unquote(endpoint.rest), query)):
            return ClientReply(200, JSON, orjson.dumps(models))
        body = _document(raw, encoding)
        if endpoint.handling is Handling.SEARCH:
            return await self._search(body)
        if leaves_model_to_prompt(body):
            return await self._to(self._with_stored_prompts())
        if not (isinstance(body, dict) and isinstance(body.get("model"), str)):
            return await self._to(self._without_model())
        router = self._router
        destination = router.destinations(body["model"], self._default)[0]
        threads = [self._client.thread, self._client.parent_thread]
        await self._destinations.check(threads, body["model"], destination)
        if self._addressed and not router.route_for(body["model"]):
            return await self._to(self._without_model())
        if endpoint.handling is Handling.REPAIRED:
            return await self._repaired(destination, endpoint, raw, encoding)
        return await self._renamed(destination, body)

    async def _renamed(self, destination: Destination, body: Json) -> Forward:
        forward, readable = await self._to(destination.channel), ("", *destination.channel.profile.compression)
        if destination.model == body.get("model") and self._incoming.encoding in readable:
            return forward
        return forward._replace(content=orjson.dumps({**body, "model": destination.model}))

    async def _search(self, body: object) -> Forward | ClientReply:
        if not (isinstance(body, dict) and isinstance(body.get("model"), str)):
            raise RelayError("A search must be a JSON object that names its model.", "invalid_request", param="model")
        search = SearchCall(self._keys, self._client, self._addressed, self._incoming, body)
        own = await self._destinations.last_destination(self._client.owner, search.thread, body["model"], self._default)
        chosen = self._settings.options.search
        if not (chosen and self._context):
            return await self._renamed(own, body)
        has_search = own.channel.profile.serves_codex_models
        post = self._post(await self._renamed(own, body), SEARCH_PATH) if has_search else None
        return await search.answer(self._router.channels[chosen], post, self._context)

    async def _models(self, name: str, query: Mapping[str, str]) -> Json | None:
        """List the models, or return None to pass on Codex's request for its catalog and any for a provider's."""
        if "client_version" in query or any(channel.provider for channel in self._addressed):
            return None
        routed = RoutedModels.with_lessons(self._settings, self._client, self._keys)
        as_listed_item = {model.slug: model.as_listed() for model in await asyncio.to_thread(routed.listed)}
        if name:
            return as_listed_item.get(name)
        others = [one for one in await self._upstreams_models() if one["id"] not in as_listed_item]
        return {"object": "list", "data": [*as_listed_item.values(), *others]}

    async def _upstreams_models(self) -> list[Json]:
        """Return the models that the upstream for unrouted names lists."""
        if not self._context:
            return []
        try:
            post = self._post(await self._to(self._without_model()), "/models")
            document = json_or_none((await fetch_whole(self._context.transport, post, _LISTING_SECONDS)).content)
        except (RelayError, TransportError):
            return []
        if not (isinstance(document, dict) and isinstance(document.get("data"), list)):
            return []
        return [one for one in document["data"] if isinstance(one, dict) and isinstance(one.get("id"), str)]

    def _post(self, forward: Forward, path: str) -> Post:
        return post_to(
            forward.channel, forward.credential, forward.channel.path + path, self._incoming, forward.content
        )

    def _without_model(self) -> Channel:
        if self._addressed:
            return min(self._addressed, key=lambda channel: bool(channel.key_source))
        return self._router.catch_all() or self._keys.channel_of(self._client.key) or self._default

    def _with_stored_prompts(self) -> Channel:
        """Return a channel that stores prompts, since any other would ignore the request's."""
        channel = self._without_model()
        return channel if channel.profile.stores_responses else self._default

    async def _to(self, channel: Channel) -> Forward:
        request = ClientRequest(self._client, self._client.owner, "", {}, 0, "", self._addressed)
        return Forward(channel, await self._planner.credential(request, Destination(channel, "")))

    async def _repaired(self, destination: Destination, endpoint: Endpoint, raw: bytes, encoding: str) -> Forward:
        planner, forward = self._planner, await self._to(destination.channel)
        request = await planner.read(self._client, self._client.owner, raw, encoding)
        plan = await planner.plan(replace(request, endpoint=endpoint.rest), destination, forward.credential)
        return forward._replace(content=plan.content)

    async def _by_response(self, endpoint: Endpoint, query: Mapping[str, str]) -> Forward | ClientReply:
        owner = self._client.owner
        quoted_id, _, action = endpoint.rest.partition("/")
        response_id = unquote(quoted_id)
        header = await self._history.header(owner, response_id)
        channel = self._response_channels.get((owner, response_id)) or self._router.channels.get(
            header.channel if header else ""
        )
        if header and not header.details.get("resolvable"):
            return await self._from_log(header, endpoint.method, action, query)
        if header and endpoint.method == "DELETE":
            await self._forget(header)
        is_anothers = not (header or channel) and await self._history.header(None, response_id)
        channel = channel or self._without_model()
        if is_anothers or not channel.profile.stores_responses:
            raise _not_found(response_id)
        return await self._to(channel)

    async def _from_log(self, header: Header, method: str, action: str, query: Mapping[str, str]) -> ClientReply:
        if action == "cancel":
            raise RelayError("Only a background response can be cancelled, and this one has ended.", "invalid_request")
        if method == "DELETE":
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
    events = [{**event, "sequence_number": number} for number, event in enumerate(response_events(response))]
    return b"".join(map(write_event, events[int(starting_after or -1) + 1 :]))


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
