"""Send a request body to a configured channel, or to a simulator of one."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import httpx
import orjson

from relaycore.answer.stream import AnswerStream
from relaycore.repair import Target
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client
from relaycore.routing.keys import Keys
from relaycore.routing.proxies import proxy_for
from relaycore.sources.exchange import assemble
from relaycore.wire.errors import ApiError, read_error
from relaycore.wire.events import Answer
from relaycore.wire.items import LITE_HEADER, Json


class Outcome(NamedTuple):
    status: int
    """0 if no answer came."""
    error: ApiError | None
    answer: Answer


class Sender(Protocol):
    def __call__(self, body: Json, verdict_only: bool = False) -> Outcome:
        """With `verdict_only`, an accepted stream is dropped as soon as the model starts."""


def offline_sender(target: Target) -> Sender:
    from relaycore import sim  # An optional extra.

    upstream = sim.for_saved_requests(target.profile.simulator)

    def send(body: Json, verdict_only: bool = False) -> Outcome:
        reply = upstream(sim.Request(body))
        return _outcome(reply.status, reply.headers["content-type"], reply.chunks, verdict_only)

    return send


def live_sender(channel: Channel, keys: Keys, is_lite: bool = False) -> Sender:
    credential = keys.credential(channel, Client())
    headers = {"content-type": "application/json", **credential.all_headers(channel)}
    headers |= {LITE_HEADER: "true"} if is_lite and not channel.profile.lowers_tools else {}
    proxy = proxy_for(channel)
    transport = httpx.HTTPTransport(proxy=proxy.geturl() if proxy else None)
    client = httpx.Client(
        transport=transport, headers=headers, params=credential.query, timeout=httpx.Timeout(660, connect=30)
    )

    def send(body: Json, verdict_only: bool = False) -> Outcome:
        try:
            with client.stream("POST", f"{channel.url}/responses", content=orjson.dumps(body)) as response:
                kind = response.headers.get("content-type", "text/event-stream")
                outcome = _outcome(response.status_code, kind, response.iter_bytes(), verdict_only)
        except httpx.HTTPError as error:
            outcome = Outcome(0, ApiError("unreachable", f"{channel.url}: {error}"), Answer())
        if outcome.error:
            return outcome._replace(error=outcome.error._replace(message=keys.redactor().text(outcome.error.message)))
        return outcome

    return send


def _outcome(status: int, content_type: str, chunks: Iterable[bytes], verdict_only: bool) -> Outcome:
    if status >= 300:
        return Outcome(status, read_error(b"".join(chunks)), Answer())
    if not content_type.startswith("text/event-stream"):
        answer = assemble(b"".join(chunks))
        return Outcome(status, answer.error, answer)
    stream = AnswerStream()
    for chunk in chunks:
        if b'"response.output_item.added"' in stream.feed(chunk) and verdict_only and not stream.answer.ending:
            return Outcome(status, None, stream.answer)
    stream.close()
    return Outcome(status, stream.answer.error, stream.answer)
