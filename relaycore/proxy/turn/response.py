"""Writes a turn's response to the client: its status, its events and keep-alives, and its end or error."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import orjson

from relaycore.config.routing.channels import Pairs
from relaycore.core.answer.client_stream import ClientEvent, as_sse
from relaycore.core.answer.required_fields import as_listed_item, complete_response, complete_usage
from relaycore.core.wire.errors import (
    OVERFLOW_CODE,
    PLAIN_CODE,
    ApiError,
    RelayError,
    codex_acts_on,
    error_body,
    error_object,
    read_error,
)
from relaycore.core.wire.events import failure_of
from relaycore.core.wire.items import Json, input_items, json_or_none, value_at, without
from relaycore.core.wire.usage import with_counts
from relaycore.proxy.healing.classify import Cause
from relaycore.proxy.turn.attempt import Attempt, Cut, Refused
from relaycore.proxy.turn.notices import own_headers
from relaycore.proxy.turn.overflow import ForcedCompactions, full_window
from relaycore.proxy.turn.policy import GiveUp
from relaycore.proxy.turn.ports import EVENT_STREAM, JSON, ClientReply, Receiver, deliver, for_the_client
from relaycore.proxy.turn.turn import Turn

# How long to delay opening the client's stream, after and before the upstream's 200. Until it opens, an error can still
# be sent with its own HTTP status.
_HOLD_SECONDS, _HOLD_FOR_A_STATUS_SECONDS = 5, 10
# Codex retries an error status five times as often as a failed stream. So when it is retrying, delay for long enough to
# get a gateway's timeout error, but for less than Codex's own five-minute timeout.
_HOLD_FOR_A_RETRY_SECONDS = 150
_OF_THE_BODY = ("content-type", "content-length")
# Showing Codex's status line opens the stream. Wait first, so that brief trouble keeps the HTTP status and headers.
_SECONDS_BEFORE_A_STATUS = 3
# A response's end, with the usage that a notice may depend on, follows its last message at once.
_HOLD_A_MESSAGE_SECONDS = 1
# In a failed stream, Codex retries `rate_limit_exceeded` after the stated wait. It gives up on the overload codes,
# although it would retry them under a 5xx status.
_RATE_LIMIT_CODE = "rate_limit_exceeded"
_OVERLOAD_CODES = ("server_is_overloaded", "slow_down")


class ResponseWriter:
    """Writes the client's response. It delays the HTTP status while that may change, and keeps a stream alive."""

    def __init__(self, turn: Turn, receiver: Receiver, keep_alive_seconds: float) -> None:
        self._turn, self._receiver, self._interval = turn, receiver, keep_alive_seconds
        self._streams = bool(turn.attempts[0].plan.request.body.get("stream"))
        self.status = 0
        """The status that the client has got."""
        self._is_open = False
        self._last_sent = time.monotonic()
        self._sending = asyncio.Lock()
        self._timers: dict[Callable[[], list[ClientEvent]], asyncio.Task[None]] = {}

    async def pass_on(self, events: list[ClientEvent]) -> None:
        """Pass on the events of one piece of the answer. A piece that is only a comment becomes a keep-alive."""
        turn = self._turn
        turn.waiting, turn.activity = None, ""
        if not self._streams:
            return
        if events := events or turn.stream.show_status(""):
            await self._send(events)
        elif self._is_open and turn.attempts[-1].received[-1].startswith(b":"):
            await self._send(turn.stream.keep_alive())
        if turn.stream.held_message:
            self._send_later(_HOLD_A_MESSAGE_SECONDS, self._held_message)

    async def report(self, activity: str) -> None:
        """Say what the turn is waiting for, until the upstream answers."""
        self._turn.activity = activity
        if self._is_open:
            if events := self._status():
                await self._send(events)
        elif self._interval and not self._turn.follows_a_failure:
            self._send_later(_SECONDS_BEFORE_A_STATUS, self._status)

    async def tell(self, text: str) -> None:
        """Show the user a message now, without waiting for the model's output."""
        await self._send(self._turn.stream.send_notice(self._turn.stream.notice(text)))

    @asynccontextmanager
    async def kept_alive(self) -> AsyncIterator[None]:
        timer = asyncio.create_task(self._keep_alive()) if self._streams and self._interval else None
        try:
            yield
            async with self._sending:  # No keep-alive is cut in half.
                pass
        finally:
            for task in filter(None, (timer, *self._timers.values())):
                task.cancel()

    async def end_in_answer(self) -> None:
        attempt = self._turn.attempts[-1]
        plan = attempt.plan
        if self._streams:
            await self._end_stream(attempt.reader.last_event())
        elif plan.request.endpoint and not plan.endpoint:
            await self._reply(ClientReply(200, JSON, orjson.dumps(_as_compacted(attempt))))
        else:
            await self._reply(ClientReply(attempt.status, JSON, attempt.reader.document()))

    async def end_in_error(self, step: GiveUp, compactions: ForcedCompactions, message: str) -> None:
        """End in an error that the client can act on, or make Codex compact after an overflow."""
        turn = self._turn
        shown, plan = turn.attempts[step.shown], turn.attempts[-1].plan
        given = shown.error
        assert given
        is_overflow = shown.cause is Cause.OVERFLOW
        can_compact = self._streams and plan.is_repaired and not (turn.replay or plan.request.endpoint)
        if is_overflow and can_compact and (words := compactions.ask_to_compact(plan.recalled.whole)):
            await self._end_stream(_completing_with_notice(turn, words, full_window()))
            return
        error = given._replace(message=message)
        if step.is_final and turn.client.is_codex and self._streams:
            await self._end_stream(_ending_retries(turn, error))
            return
        if is_overflow:
            error = error._replace(code=OVERFLOW_CODE, param=error.param or "input")
        status = 400 if error.code == OVERFLOW_CODE else shown.status
        if turn.client.is_codex and not is_overflow:
            status, error = _as_shown_by_codex(shown, error)
        is_as_given = error[:2] == given[:2]
        # A 200 that held no response becomes a 502, except for Codex, which would retry a 502 far more often.
        is_stream = turn.client.is_codex or bool(shown.answer.id) or isinstance(shown.outcome, Refused)
        is_response = 0 < shown.status < 300 and is_stream
        if self._is_open or (self._streams and is_response):
            is_upstreams_own = (
                is_as_given and shown is turn.attempts[-1] and is_response and isinstance(shown.outcome, Refused)
            )
            await self._end_stream(
                shown.reader.last_event() if is_upstreams_own else turn.stream.fail(_as_event(shown, error))
            )
        elif shown.status >= 300:
            await self._reply(_error_reply(shown, status, error, is_as_given))
        elif isinstance(shown.outcome, Refused) and shown.answer.id:
            failure = failure_of(shown.answer.whole(), error.message, error.code or "server_error")
            await self._reply(ClientReply(200, JSON, orjson.dumps(failure["response"])))
        else:
            code = error.code if error.code.startswith("upstream_") or is_overflow else "bad_upstream_answer"
            status = 400 if is_overflow else 502
            await self._reply(ClientReply(status, JSON, error_body(error.message, code, status=status)))

    async def end_in_refusal(self, error: RelayError) -> None:
        """End in the relay's own error, which the client must not retry."""
        turn = self._turn
        if self._is_open:
            await self._end_stream(turn.stream.fail(read_error(error.body(turn.client.is_codex))))
        else:
            await self._reply(ClientReply(error.status, JSON, error.body(turn.client.is_codex)))

    async def _end_stream(self, events: list[ClientEvent]) -> None:
        await self._send(events)
        await self._receiver.end()

    async def _reply(self, reply: ClientReply) -> None:
        self.status = reply.status
        await deliver(reply, self._receiver, self._headers())

    def _send_later(self, seconds: float, make_events: Callable[[], list[ClientEvent]]) -> None:
        async def send() -> None:
            await asyncio.sleep(seconds)
            if events := make_events():
                await self._send(events)

        if make_events not in self._timers or self._timers[make_events].done():
            self._timers[make_events] = asyncio.create_task(send())

    def _status(self) -> list[ClientEvent]:
        return self._turn.stream.show_status(self._turn.activity)

    def _held_message(self) -> list[ClientEvent]:
        return [] if self._turn.attempts[-1].reader.is_over else self._turn.stream.release_message()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(min(self._interval, max(0, self._seconds_left())))
            if self._seconds_left() <= 0:
                await self._send(self._turn.stream.keep_alive())

    def _seconds_left(self) -> float:
        if self._is_open:
            return self._last_sent + self._interval - time.monotonic()
        attempt = self._turn.attempts[-1]
        if waiting := self._turn.waiting:
            return waiting.since + _HOLD_FOR_A_STATUS_SECONDS - time.time()
        if attempt.outcome or attempt.status >= 300:
            return self._interval  # The relay itself is waiting, for no longer than its budget.
        if attempt.status:
            hold = _HOLD_SECONDS
        else:
            hold = _HOLD_FOR_A_RETRY_SECONDS if self._turn.follows_a_failure else _HOLD_FOR_A_STATUS_SECONDS
        return attempt.timing.start + hold - time.monotonic()

    async def _send(self, events: list[ClientEvent]) -> None:
        async with self._sending:
            if not self._is_open:
                self._is_open, self.status = True, 200
                await self._receiver.begin(200, (*self._headers(), ("content-type", EVENT_STREAM)))
            await self._receiver.send(as_sse(events), events)
            self._last_sent = time.monotonic()

    def _headers(self) -> Pairs:
        attempt = self._turn.attempt
        assert attempt
        own = own_headers(self._turn)
        is_of_a_refusal = self._is_open and attempt.status >= 300  # A refusal's Retry-After does not apply here.
        upstreams = () if is_of_a_refusal else for_the_client(attempt.headers, attempt.plan.credential)
        return (*(pair for pair in upstreams if pair[0] not in own and pair[0] not in _OF_THE_BODY), *own.items())


def _as_shown_by_codex(attempt: Attempt, error: ApiError) -> tuple[int, ApiError]:
    """Return the status and error under which Codex shows the message, and retries as it would have."""
    if codex_acts_on(error):
        return attempt.status, error
    if attempt.status == 400 or (attempt.status == 429 and "retry-after" not in dict(attempt.headers)):
        return 400, error._replace(code=PLAIN_CODE)
    return 502 if attempt.status == 500 else attempt.status, error  # Codex hides a 500's message.


def _as_event(shown: Attempt, error: ApiError) -> ApiError:
    if not (verdict := shown.verdict):
        return error._replace(code="server_error")
    # The status and its Retry-After can no longer be sent, so the event says what they would have.
    if verdict.cause is Cause.BUSY and verdict.wait and "retry-after" in dict(shown.headers):
        return error._replace(code=_RATE_LIMIT_CODE, message=f"Try again in {verdict.wait:.1f}s. {error.message}")
    if shown.status >= 500 and error.code in _OVERLOAD_CODES:
        return error._replace(code="server_error")
    return error._replace(code=error.code or ("invalid_request_error" if 400 <= shown.status < 500 else "server_error"))


def _error_reply(shown: Attempt, status: int, error: ApiError, is_as_given: bool) -> ClientReply:
    body = b"".join(shown.received)
    if is_as_given:
        return ClientReply(shown.status, dict(shown.headers).get("content-type", JSON), body)
    # Clients read more of an error than its message: a plan's reset time, for one.
    fields = value_at(json_or_none(body), "error")
    if not isinstance(fields, dict):
        fields = error_object("", error.code or f"http_{status}", error.param or None, status)
    if error.code == OVERFLOW_CODE:
        fields |= {"code": OVERFLOW_CODE, "param": error.param}
    elif error.code == PLAIN_CODE:
        fields["code"] = PLAIN_CODE
    return ClientReply(status, JSON, orjson.dumps({"error": without(fields, "message") | {"message": error.message}}))


def _ending_retries(turn: Turn, error: ApiError) -> list[ClientEvent]:
    """End the stream so that Codex does not retry. An empty answer ends its turn, as it would without the relay."""
    attempt = turn.attempts[-1]
    is_empty = isinstance(attempt.outcome, Cut) and attempt.outcome.kind == "empty"
    if is_empty and attempt.plan.is_repaired and not turn.is_side_job:
        words = f"This turn ends with no answer, after three tries: {error.message.removeprefix('relaycore: ')}"
        return _completing_with_notice(turn, words, {})
    return turn.stream.fail(error._replace(code=PLAIN_CODE))


def _completing_with_notice(turn: Turn, words: str, fields: Json) -> list[ClientEvent]:
    stream, notice = turn.stream, turn.stream.notice(words)
    sent = stream.items if stream.has_output else []  # The window can also fill while the model writes.
    stream.begin_attempt()
    stream.take_notices = list
    events = stream.send_notice(notice)
    response = complete_response({**stream.response, "status": "completed", "output": [*sent, notice]}, stream.request)
    return events + stream.end({"type": "response.completed", "response": response | fields})


def _as_compacted(attempt: Attempt) -> Json:
    """Return the answer as `/responses/compact` gives it: the user's messages, then the compaction."""
    response = attempt.answer.whole()
    kept = [item for item in input_items(attempt.plan.recalled.whole) if item.get("role") == "user"]
    messages = [as_listed_item(item, f"{response['id']} {index}") for index, item in enumerate(kept)]
    fields = {name: response.get(name) for name in ("id", "created_at")}
    usage = complete_usage(with_counts(response.get("usage") or {}))
    return fields | {"object": "response.compaction", "output": [*messages, *response["output"]], "usage": usage}
