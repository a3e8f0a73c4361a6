"""Send one request and read its answer, as a turn's attempt does: but with no healing, no retry and no record."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, Self

from relaycore.answer.ledger import Ledger
from relaycore.answer.reader import Reader
from relaycore.debug.sent import Sent
from relaycore.dialects import DIALECTS
from relaycore.repair import Target
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client, Credential, Redactor
from relaycore.routing.keys import Keys
from relaycore.transport import Dialling, HttpTransport
from relaycore.turn.attempt import Timing
from relaycore.turn.ports import Post, Transport, TransportError, UpstreamReply, read_at_most
from relaycore.turn.posting import Incoming, post_to
from relaycore.wire.errors import ApiError, read_error
from relaycore.wire.events import Answer
from relaycore.wire.items import LITE_HEADER, input_items
from relaycore.wire.limits import MIB

_OUTPUT_BEGINS = b"response.output_item.added"


class Result(NamedTuple):
    status: int
    """0 if no answer came."""
    error: ApiError | None
    answer: Answer
    """As a client would get it, with its own names for tools."""
    seconds: float
    first_byte: float | None
    model: str
    """The one that the answer names."""


class Sender:
    """For commands, which have no event loop. Its requests share a connection until it is closed."""

    def __init__(
        self, channel: Channel, credential: Credential, redactor: Redactor, transport: "Simulator | HttpTransport"
    ) -> None:
        self._channel, self._credential, self._redactor, self._transport = channel, credential, redactor, transport
        self._runner = asyncio.Runner()

    @classmethod
    def to(cls, channel: Channel, keys: Keys, dialling: Dialling | None = None) -> Self:
        """With the channel's own key. Raises a `RelayError` if that cannot be had."""
        return cls(channel, keys.credential(channel, Client()), keys.redactor(), HttpTransport(dialling))

    @classmethod
    def offline(cls, target: Target) -> Self:
        channel = Channel("simulator", target.profile, "http://simulator.invalid")
        return cls(channel, Credential("any-key", ""), Redactor(), Simulator(target))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._runner.run(self._transport.close())
        self._runner.close()

    def send(self, sent: Sent, verdict_only: bool = False, seconds: float | None = None) -> Result:
        """With `verdict_only`, an accepted stream is dropped as soon as the model starts. `seconds` limits it all."""
        result = self._runner.run(_exchange(self._transport, self._post(sent), sent, verdict_only, seconds))
        if result.error:
            return result._replace(error=result.error._replace(message=self._redactor.text(result.error.message)))
        return result

    def _post(self, sent: Sent) -> Post:
        channel, dialect = self._channel, DIALECTS[sent.target.profile.api]
        is_lite = not sent.target.profile.lowers_tools and any(
            item.get("type") == "additional_tools" for item in input_items(sent.body)[:1]
        )
        incoming = Incoming({LITE_HEADER: "true"} if is_lite else {})
        post = post_to(channel, self._credential, channel.path + dialect.path, incoming, sent.content)
        return post._replace(headers=dialect.headers(post.headers, sent.target))


class Simulator:
    """A transport whose upstream is in this process."""

    def __init__(self, target: Target) -> None:
        from relaycore import sim  # An optional extra.

        self._upstream = sim.for_saved_requests(target.profile.simulator, target.profile.api)
        self._request = sim.Request

    @asynccontextmanager
    async def send(self, post: Post) -> AsyncIterator[UpstreamReply]:
        reply = self._upstream(self._request(json.loads(post.content), dict(post.headers), raw=post.content))

        async def chunks() -> AsyncIterator[bytes]:
            for chunk in reply.chunks:
                yield chunk

        yield UpstreamReply(reply.status, tuple(reply.headers.items()), chunks())

    async def close(self) -> None:
        pass


class _Accepted(Exception):
    """Leaving a transport's block by an exception ends the request at once."""


async def _exchange(transport: Transport, post: Post, sent: Sent, verdict_only: bool, seconds: float | None) -> Result:
    target, ledger = sent.target, Ledger(sent.client, secrets.token_hex(8), int(time.time()))
    decoder = DIALECTS[target.profile.api].decoder(sent.repaired, target)
    reader = Reader(ledger, sent.repaired, target.profile, decoder, recovers_dsml=True)
    status, error, timing = 0, None, Timing()
    try:
        async with asyncio.timeout(seconds), transport.send(post) as reply:
            if (status := reply.status) >= 300:
                error = read_error(await read_at_most(reply, MIB))
            else:
                async for chunk in reply.chunks:
                    timing.hear()
                    reader.feed(chunk)
                    if reader.is_over:
                        break
                    if verdict_only and (ledger.has_output or _OUTPUT_BEGINS in chunk):
                        raise _Accepted
                reader.close()
    except _Accepted:
        pass
    except TimeoutError:
        status, error = 0, ApiError("unreachable", f"{post.channel.url}: no whole answer in {seconds:g} seconds")
    except TransportError as broke:
        status, error = 0, ApiError("unreachable", f"{post.channel.url}: {broke}")
    failure = reader.failure
    # An answer that is empty, say for a low limit on its tokens, still shows that the request was accepted.
    if failure and not error and not (verdict_only and failure.kind in ("empty", "no_summary")):
        error = failure.error
    return Result(status, error, reader.answer, time.monotonic() - timing.start, timing.first_byte, reader.model)
