"""Send a request from a command: one of the relay's attempts, with no healing, retry or record."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, Self

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import ClientIdentity, Credential, Redactor
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.routes import Destination
from relaycore.core.repair import Target
from relaycore.core.wire.errors import ApiError
from relaycore.core.wire.events import Answer
from relaycore.core.wire.items import LITE_HEADER, input_items
from relaycore.debug.tools.sent import SentRequest
from relaycore.proxy.healing.classify import Verdict
from relaycore.proxy.history.recall import Recalled
from relaycore.proxy.transport import ConnectionOptions, HttpTransport
from relaycore.proxy.turn.attempt import Attempt, Completed, Cut, Outcome, Purpose, Refused, Unreachable
from relaycore.proxy.turn.planner import ClientRequest, Plan
from relaycore.proxy.turn.ports import IncomingRequest, Post, UpstreamReply

_SESSION = str(uuid.uuid4())


class SendResult(NamedTuple):
    """What came of one request."""

    status: int
    """0 if no answer came."""
    outcome: Outcome
    answer: Answer
    """The answer as a client would get it, with the client's names for tools."""
    seconds: float
    first_byte: float | None
    model: str
    """The model that the answer names."""

    @property
    def error(self) -> ApiError | None:
        return None if isinstance(self.outcome, Completed) else self.outcome.error

    @property
    def verdict(self) -> Verdict | None:
        """How the relay classifies the upstream's error, if it sent one."""
        return self.outcome.verdict if isinstance(self.outcome, Refused) else None


def attempt_for(sent: SentRequest, channel: Channel, credential: Credential) -> Attempt:
    target, request = sent.target, ClientRequest(ClientIdentity(), "", "", sent.client)
    recalled = Recalled(sent.client, sent.client, "")
    plan = Plan(request, Destination(channel, target.model), target, credential, recalled, sent.repaired, sent.encoded)
    is_lite = any(item.get("type") == "additional_tools" for item in input_items(sent.body)[:1])
    # Codex always names its session, and some upstreams refuse a request that does not.
    headers = {"session-id": _SESSION} | ({LITE_HEADER: "true"} if is_lite else {})
    return Attempt.of(plan, IncomingRequest(headers), Purpose.COMMAND)


class Sender:
    """Sends requests for a command, which has no event loop. They share a connection until it is closed."""

    def __init__(
        self,
        channel: Channel,
        credential: Credential,
        redactor: Redactor,
        transport: "SimulatorTransport | HttpTransport",
    ) -> None:
        self._channel, self._credential, self._redactor, self._transport = channel, credential, redactor, transport
        self._runner = asyncio.Runner()

    @classmethod
    def to(cls, channel: Channel, keys: Keys, options: ConnectionOptions | None = None) -> Self:
        """Return a sender that uses the channel's own key. Raises `RelayError` if the key cannot be read."""
        return cls(channel, keys.credential(channel, ClientIdentity()), keys.redactor(), HttpTransport(options))

    @classmethod
    def offline(cls, target: Target) -> Self:
        channel = Channel("simulator", target.profile, "http://simulator.invalid")
        return cls(channel, Credential("any-key", ""), Redactor(), SimulatorTransport(target))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._runner.run(self._transport.close())
        self._runner.close()

    def send(self, sent: SentRequest, until_output: bool = False, seconds: float | None = None) -> SendResult:
        """Send a request once. `until_output` drops an accepted stream when the model starts to answer."""
        attempt = attempt_for(sent, self._channel, self._credential)
        outcome = self._runner.run(self._make(attempt, until_output, seconds))
        if not isinstance(outcome, Completed):
            outcome = outcome._replace(error=outcome.error._replace(message=self._redactor.text(outcome.error.message)))
        timing, model = attempt.timing, attempt.reader.model
        return SendResult(
            attempt.status, outcome, attempt.answer, time.monotonic() - timing.start, timing.first_byte, model
        )

    async def _make(self, attempt: Attempt, until_output: bool, seconds: float | None) -> Outcome:
        try:
            async with asyncio.timeout(seconds):
                await (attempt.make_until_output if until_output else attempt.make)(self._transport)
        except TimeoutError:
            error = ApiError("timeout", f"{self._channel.url}: no whole answer in {seconds:g} seconds")
            return Cut(error, "silence") if attempt.status else Unreachable(error)
        assert attempt.outcome is not None
        # An empty answer, say under a low limit on tokens, still shows that the request was accepted.
        is_empty = isinstance(attempt.outcome, Cut) and attempt.outcome.kind in ("empty", "no_summary")
        return Completed() if until_output and is_empty else attempt.outcome


class SimulatorTransport:
    """A transport whose upstream is in this process."""

    def __init__(self, target: Target) -> None:
        from relaycore import sim  # Only --offline needs it.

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
