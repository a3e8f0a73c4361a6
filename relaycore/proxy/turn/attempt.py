"""One request to an upstream, and how it can end. The relay and the commands send in no other way."""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, NamedTuple, Self

import zstandard

from relaycore.config.routing.channels import Pairs
from relaycore.core.answer.client_stream import ClientEvent, ClientStream
from relaycore.core.answer.outcome import FinishReasonTracker
from relaycore.core.answer.reader import AnswerReader
from relaycore.core.dialects import DIALECTS
from relaycore.core.wire.errors import ApiError, read_error
from relaycore.core.wire.events import Answer
from relaycore.core.wire.items import LITE_HEADER
from relaycore.core.wire.limits import MIB
from relaycore.core.wire.usage import COST_HEADER, Usage, estimate_prompt_tokens, read_usage, streamed_tokens
from relaycore.proxy.healing.classify import Cause, Verdict, classify
from relaycore.proxy.turn.planner import Plan
from relaycore.proxy.turn.ports import (
    IncomingRequest,
    Outage,
    Post,
    Silence,
    Transport,
    TransportError,
    UpstreamReply,
    post_to,
    read_at_most,
)


class Completed(NamedTuple):
    """The upstream has answered."""


class Refused(NamedTuple):
    """The upstream has sent an error, under an error status or inside a 200."""

    error: ApiError
    verdict: Verdict


class Unreachable(NamedTuple):
    """No connection has carried the request to the upstream."""

    error: ApiError
    may_be_temporary: bool = False
    """Whether the failure may end by itself, as a network outage does."""
    needs_attention: bool = False
    """A wrong setting is the likelier cause."""


class Cut(NamedTuple):
    """The upstream's answer broke off or cannot be used."""

    error: ApiError
    kind: Literal["connection", "silence", "cut", "broken", "empty", "no_summary"]


type Outcome = Completed | Refused | Unreachable | Cut


_LONGEST_ERROR_BYTES = MIB
# Calls are held back until they are whole, so what the client got does not show whether the model has worked.
_MODEL_OUTPUT = re.compile(
    rb'response\.output_item\.added|content_block_start|"(?:content|reasoning\w*)": ?"[^"]'
    rb'|"(?:tool_calls|function_call|output)":\s*\[?\s*\{'
)

type PassOn = Callable[[list[ClientEvent]], Awaitable[None]]
"""Takes the client's events for each piece of an answer, but never the answer's last event."""


class Purpose(StrEnum):
    """Why a request is sent."""

    ANSWER = auto()
    CONTROL = auto()
    CONFIRMATION = auto()
    """It asks the model whether the markup in its answer is a call."""
    COMMAND = auto()


class _OutputBegan(Exception):
    """Raised at the model's first output, to leave the transport's block and so end the request at once."""


async def _discard(events: list[ClientEvent]) -> None:
    pass


@dataclass
class Timing:
    """When an answer's bytes came, in seconds from `start`, which is on the monotonic clock."""

    waited: float = 0
    """The pause before the request."""
    start: float = field(default_factory=time.monotonic)
    first_byte: float | None = None
    last_byte: float = 0
    longest_silence: float = 0

    def hear(self) -> None:
        now = time.monotonic() - self.start
        if self.first_byte is None:
            self.first_byte = now
        elif now - self.last_byte > self.longest_silence:
            self.longest_silence = now - self.last_byte
        self.last_byte = now

    @property
    def silent_for(self) -> float:
        return time.monotonic() - self.start - self.last_byte


@dataclass
class Attempt:
    """One request to an upstream, and its answer so far. Build it with `of`."""

    purpose: Purpose
    plan: Plan
    post: Post
    reader: AnswerReader
    timing: Timing = field(default_factory=Timing)
    status: int = 0
    """0 until the upstream answers."""
    headers: Pairs = ()
    received: list[bytes] = field(default_factory=list)
    outcome: Outcome | None = None
    """None until the attempt has ended, which it never does if it is cancelled."""
    confirmation: "Attempt | None" = None
    """The request that asked the model whether its answer's markup is a call."""
    is_confirmed: bool = False
    is_counted: bool = False
    """Whether its cost has been added to the journal's spending, for a budget."""
    likely_cached: int = 0
    """The tokens of the thread's last prompt to this model."""

    @classmethod
    def of(
        cls,
        plan: Plan,
        incoming: IncomingRequest,
        purpose: Purpose,
        *,
        stream: ClientStream | None = None,
        post: Post | None = None,
        recovers_dsml: bool = True,
        compaction_threshold: int | None = None,
        finish_reasons: FinishReasonTracker | None = None,
    ) -> Self:
        """Build the request for a plan, and the reader of its answer.

        Without the turn's `stream`, nothing of the answer reaches a client. A `post` that was sent before is reused.
        """
        profile = plan.target.profile
        reader = AnswerReader(
            stream or ClientStream(plan.request.body, secrets.token_hex(8), int(time.time())),
            plan.repaired,
            profile,
            DIALECTS[profile.api].decoder(plan.repaired, plan.target),
            recovers_dsml,
            compaction_threshold,
            holds_written_calls=purpose in (Purpose.ANSWER, Purpose.CONFIRMATION),
            finish_reasons=finish_reasons,
        )
        is_same_model = (plan.cache.accepted or {}).get("model") == plan.target.model
        likely_cached = plan.cache.input_tokens if is_same_model else 0
        return cls(purpose, plan, post or _post_of(plan, incoming), reader, likely_cached=likely_cached)

    @property
    def answer(self) -> Answer:
        return self.reader.answer

    @property
    def error(self) -> ApiError | None:
        return None if isinstance(self.outcome, Completed | None) else self.outcome.error

    @property
    def verdict(self) -> Verdict | None:
        """How the relay reads the upstream's error, if it sent one."""
        return self.outcome.verdict if isinstance(self.outcome, Refused) else None

    @property
    def cause(self) -> Cause | None:
        return self.verdict.cause if self.verdict else None

    @property
    def may_be_billed(self) -> bool:
        """Whether the model may have worked for this attempt, although it failed."""
        return isinstance(self.outcome, Cut) or (200 <= self.status < 300 and self._has_model_output())

    @property
    def fails_only_with_the_relay(self) -> bool:
        """Whether the relay rejected an answer that the client, without the relay, would have accepted."""
        match self.outcome:
            case Cut(kind="empty" | "no_summary"):
                return True
            case Cut(kind="broken"):
                return self._has_model_output()
            case Cut(kind="cut"):
                return b'"response.completed"' in b"".join(self.received) and self.received[-1].endswith(b"\n")
        return False

    def billed_usage(self) -> Usage | None:
        """Return what the upstream bills for this request, if anything. Counts that never came are estimated."""
        if not 200 <= self.status < 300:
            return None
        usage = read_usage(self.reader.usage, dict(self.headers).get(COST_HEADER, ""), self.plan.content or b"")
        tier = self.answer.response.get("service_tier")
        usage = usage._replace(is_estimated=self.answer.is_estimated, service_tier=tier if type(tier) is str else "")
        if usage.input and isinstance(self.outcome, Completed):
            return usage
        has_begun = bool(self.answer.id) and not isinstance(self.outcome, Refused)
        if not (usage.input or has_begun or self._has_model_output()):
            return None
        if not usage.input:
            prompt = estimate_prompt_tokens(self.plan.repaired.content)
            usage = usage._replace(input=prompt, cached=min(prompt, self.likely_cached), is_estimated=True)
        if usage.output <= 1:  # A Messages stream reports one output token at its start.
            output = streamed_tokens(b"".join(self.received))
            usage = usage._replace(output=output, is_estimated=True) if output > 1 else usage
        return usage

    async def make(self, transport: Transport, pass_on: PassOn = _discard) -> None:
        """Send the request, read its answer and set `outcome`, unless the answer ends in calls written as text."""
        self.timing.start = time.monotonic()
        broke = None
        try:
            async with transport.send(self.post) as reply:
                self.status, self.headers = reply.status, reply.headers
                if reply.status >= 300:
                    self.received = [await read_at_most(reply, _LONGEST_ERROR_BYTES)]
                    self.timing.hear()
                else:
                    await self._read(reply, pass_on)
        except TransportError as error:
            broke = error
        if self.status >= 300:
            self.outcome = await self._refused(read_error(b"".join(self.received)))
            return
        if self.status and not self.reader.is_over and (rest := self.reader.close(is_cut=bool(broke))):
            await pass_on(rest)
        if not self.reader.proposal:
            self.outcome = await self._outcome_of(broke)

    async def make_until_output(self, transport: Transport) -> None:
        """Send the request, and drop it as `Completed` at the model's first output. A 200 may still hold an error."""

        async def stop_at_output(events: list[ClientEvent]) -> None:
            if events and not self.reader.failure:
                raise _OutputBegan

        try:
            await self.make(transport, stop_at_output)
        except _OutputBegan:
            self.outcome = Completed()

    async def settle(self, is_meant: bool, pass_on: PassOn) -> None:
        """End an answer that `make` has left waiting, because its text ends in calls."""
        reply = self.confirmation.answer if self.confirmation else None
        usage = reply.response.get("usage") if reply and reply.ending else None
        await pass_on(self.reader.settle(is_meant, usage))
        self.outcome = await self._outcome_of(None)

    def _has_model_output(self) -> bool:
        return bool(_MODEL_OUTPUT.search(b"".join(self.received)))

    async def _read(self, reply: UpstreamReply, pass_on: PassOn) -> None:
        async for chunk in reply.chunks:
            self.timing.hear()
            self.received.append(chunk)
            await pass_on(self.reader.feed(chunk))
            if self.reader.is_over:
                return

    async def _outcome_of(self, broke: TransportError | None) -> Outcome:
        failure = self.reader.failure
        if self.status and not failure:
            return Completed()
        if failure and failure.kind == "reported":
            return await self._refused(failure.error)
        if failure and failure.kind != "reported" and not broke:
            return Cut(failure.error, failure.kind)
        assert broke
        where = f"channel {self.plan.destination.channel.name} at {self.plan.url}"
        if not broke.was_reached:
            error = ApiError("upstream_unreachable", f"relaycore: {where} cannot be reached: {broke}")
            return Unreachable(error, True, broke.needs_attention) if isinstance(broke, Outage) else Unreachable(error)
        error = ApiError("upstream_cut", f"relaycore: the connection to {where} broke: {broke}")
        return Cut(error, "silence" if isinstance(broke, Silence) else "connection")

    async def _refused(self, error: ApiError) -> Refused:
        plan, profile = self.plan, self.plan.target.profile
        placed = DIALECTS[profile.api].translate_error(error, plan.encoded)
        verdict = await asyncio.to_thread(
            classify, profile, self.status, placed, plan.repaired.body, dict(self.headers), time.time()
        )
        return Refused(error, verdict)


def _post_of(plan: Plan, incoming: IncomingRequest) -> Post:
    """Build the post from the client's own request, so that nothing of another target's stays in it."""
    channel, profile = plan.destination.channel, plan.target.profile
    post = post_to(channel, plan.credential, channel.path + plan.path, incoming, plan.content)
    headers = DIALECTS[profile.api].headers(post.headers, plan.target)
    if profile.lowers_tools and plan.is_repaired:
        headers.pop(LITE_HEADER, None)
    if plan.is_to_be_compressed:
        return post._replace(
            headers=headers | {"content-encoding": "zstd"}, content=zstandard.compress(post.content, 1)
        )
    return post._replace(headers=headers)
