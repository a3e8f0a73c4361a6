"""A flow that the relay sends on by itself: a turn, or any other request to a channel."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import orjson
from mitmproxy import ctx, http
from mitmproxy.flow import Error

from relaycore.config.routing.channels import Channel, Pairs
from relaycore.config.routing.credentials import Credential
from relaycore.core.answer.client_stream import ClientEvent
from relaycore.core.wire.errors import RelayError
from relaycore.mitm import dumps, internals, messages, process, redact, replays, rows
from relaycore.mitm.front import FlowReceiver, response_of
from relaycore.mitm.recorder import Service
from relaycore.proxy.turn import TurnRunner
from relaycore.proxy.turn.planner import ClientRequest, unnamed_thread
from relaycore.proxy.turn.ports import (
    JSON,
    ClientReply,
    Collector,
    Post,
    Receiver,
    Transport,
    TransportError,
    deliver,
    for_the_client,
)
from relaycore.proxy.turn.turn import Ending, Replay, Turn, TurnRecord
from relaycore.proxy.websocket import ParsedBody
from relaycore.records.journal import JournalEntry

logger = logging.getLogger("relaycore")

_KEEP_ALIVE = b"event: response.in_progress\n"


@dataclass
class RelayedFlow:
    """Ties a flow to its turn. It passes the answer on to a receiver, and keeps what the client got."""

    flow: http.HTTPFlow
    service: Service
    runner: TurnRunner | None = None
    """None for a request that is not a turn."""
    sent: list[bytes] = field(default_factory=list)
    task: asyncio.Task[None] | None = None
    _post: Post = field(init=False)
    _credential: Credential = field(init=False)
    _shown: tuple[object, ...] = ()
    _as_sent: http.Request | None = None
    """On a screen, a copy of the request that is being answered: the user can edit the flow's own meanwhile."""
    _request: http.Request | None = None
    """The flow's own request at that time. Revert puts another object in its place."""
    _receiver: Receiver = field(init=False)
    _has_begun: bool = False
    _before_kill: tuple[http.Response | None, Error | None] | None = None

    def __post_init__(self) -> None:
        self.is_replay = bool(self.flow.is_replay)  # Revert changes the flow's own.

    @property
    def turn(self) -> Turn | None:
        return self.runner.turn if self.runner else None

    @property
    def is_changed(self) -> bool:
        """Whether the user has edited or reverted the flow since its request was sent."""
        if not self._as_sent:
            return False
        is_reverted = self.flow.request is not self._request
        return is_reverted or messages.state_of(self.flow.request) != messages.state_of(self._as_sent)

    async def begin_turn(self, addressed: list[Channel], endpoint: str, parsed: ParsedBody | None) -> None:
        """Begin the flow's turn and propose its first request. A socket's turn comes `parsed`."""
        flow, (engine, recorder) = self.flow, self.service
        saved_url = flow.request.url if flow.is_replay and dumps.KEY in flow.metadata else ""
        replay: Replay = "server" if ctx.options.server_replay else "client" if flow.is_replay else None
        edit, recorded_owner = replays.take_edit(flow, engine.router), dumps.rewind(flow)
        self.runner = runner = TurnRunner(engine, messages.incoming_of(flow.request), replay, recorded_owner)
        redact.hide(flow)
        recorder.watch(engine.running)
        if parsed:
            await self._prepare_parsed(runner, parsed, addressed)
        else:
            await runner.prepare(addressed, endpoint)

        attempt = runner.turn.attempts[0]
        if saved_url and not engine.router.route_for(runner.turn.client_model):
            replays.check_destination(saved_url, attempt.plan)
        self.propose(attempt.post, attempt.plan.credential)
        if edit:
            edit.apply(flow, attempt.plan)
        if replay == "server":
            replays.match_recording(flow, attempt.plan.request.body)

    def end_turn(self, interruption: str | None) -> TurnRecord:
        """End the flow's turn, show its record in the flow, and have it written."""
        assert self.runner
        flow, runner, turn = self.flow, self.runner, self.runner.turn
        if turn.replay == "server":
            runner.set_ending(Ending.REPLAYED if flow.is_replay else Ending.REFUSED)
        record = runner.end(flow.response.status_code if flow.response else 0, interruption)

        entry = _with_model_as_sent(record.entry, turn)
        is_shown, is_saved = internals.is_on_screen() or ctx.options.hardump, ctx.options.save_stream_file
        if not (turn.replay and self.is_changed):  # Such a flow is no longer this turn's.
            self._show_last_request()
            if is_shown or is_saved or entry.needs_dump:
                dumps.annotate_request(flow, turn, self._as_sent or flow.request)
                dumps.annotate_answer(flow, turn, entry, self.sent)
            rows.show_ended(flow, entry)

        report = partial(
            self.service.recorder.report, turn, record, flow, runner.explain_command if entry.failed else ""
        )
        if entry.failed or interruption:
            report()
        else:
            after_the_answer(report)
        if is_saved and not is_shown:
            asyncio.get_running_loop().call_later(1, _release, flow, turn)  # Once later addons have seen it.
        elif not is_shown:
            after_the_answer(partial(_release, flow, turn))
        return record

    def propose(self, post: Post, credential: Credential) -> None:
        """Put the request into the flow, where later addons and the user may change it."""
        messages.put(self.flow, post)
        self._post, self._credential, self._shown = post, credential, messages.state_of(self.flow.request)
        redact.hide(self.flow)

    def start(self, transport: Transport, receiver: FlowReceiver) -> None:
        async def serve() -> None:
            if reason := await self.serve(transport, receiver):
                await receiver.abort(reason)  # Or the client would wait for ever.

        self.task = asyncio.create_task(serve())

    async def serve_whole(self, transport: Transport) -> None:
        """Serve a replay, which has no client to stream to. Its flow has no response until the answer is whole."""
        flow, collected = self.flow, Collector()
        placeholder, flow.response = flow.response, None

        async def serve() -> None:
            await self.serve(transport, collected)

        self.task = asyncio.create_task(serve())
        try:
            await asyncio.wait([self.task])
        finally:
            self.task.cancel()
        if flow.live and not self.is_changed:
            self.task.result()  # Raises if the relay is stopping, and the flow is then saved with no response.
            flow.response = response_of(collected.status, collected.headers)
            flow.response.content = bytes(collected.content)
        else:
            # Only a killed flow can end with no response, and until then later addons expect one.
            self._before_kill, flow.response = (flow.response, flow.error), placeholder
            flow.error = Error(Error.KILLED_MESSAGE)

    def stop_if_changed(self) -> None:
        """Stop a running replay that was edited, reverted, aborted or deleted: its answer has no row to go to."""
        if self.task and self.is_replay and (self.is_changed or not self.flow.live):
            self.task.cancel()

    def undo_kill(self) -> None:
        """Leave a stopped replay's flow as the user did."""
        if self._before_kill:
            self.flow.response, self.flow.error = self._before_kill

    async def serve(self, transport: Transport, receiver: Receiver) -> str | None:
        """Send the request and pass its answer on. Return the reason if that has begun and cannot be ended."""
        self._receiver = receiver
        try:
            post = self._post_with_edits()
            self._show_pending()
            if self.runner:
                await self.runner.run(transport, self)
            else:
                await self._pass_on(post, transport)
            return None
        except TransportError as error:
            where = f"channel {self._post.channel.name} at {self._post.url.partition('?')[0]}"
            failure = RelayError(f"{where} gave no answer: {error}", "upstream_unreachable", status=502)
        except Exception as error:
            logger.exception("relaycore failed on an answer")
            failure = RelayError(f"Internal fault: {type(error).__name__}", "relay_fault", status=502)
        if self._has_begun:
            return str(failure)
        if self.runner:
            self.runner.set_ending(Ending.ERROR, str(failure))
        await deliver(ClientReply(failure.status, JSON, failure.body()), self)
        return None

    async def begin(self, status: int, headers: Pairs) -> None:
        self._has_begun = True
        if self._show_last_request():
            self._show_pending()
        await self._receiver.begin(status, headers)

    async def send(self, data: bytes, events: Sequence[ClientEvent] = ()) -> None:
        # A wait has no limit, so its keep-alives are not kept.
        if self.turn and not (self.turn.waiting and data.startswith(_KEEP_ALIVE)):
            self.sent.append(data)
        await self._receiver.send(data, events)

    async def end(self) -> None:
        await self._receiver.end()

    def _show_last_request(self) -> bool:
        """Show in the flow the attempt that the client's answer came from. Return whether that changed the flow."""
        attempt = self.turn.attempt if self.turn else None
        if not (attempt and self._shown) or attempt.post is self._post or self.is_changed:
            return False
        self._post = attempt.post
        messages.put(self.flow, attempt.post)
        redact.redact_sent(self.flow)
        self._as_sent = self._as_sent and self.flow.request.copy()
        return True

    def _show_pending(self) -> None:
        """Show on a screen where the request has gone. With its notes, a copy that is made now can be replayed."""
        if not internals.is_on_screen():
            return
        flow, turn = self.flow, self.turn
        self._request, self._as_sent = flow.request, flow.request.copy()
        if turn and turn.attempt:
            dumps.annotate_request(flow, turn, flow.request)
            redact.redact_notes(flow)
            model = _edited_model(turn) or turn.attempt.plan.destination.model
            rows.show_pending(flow, f"{turn.client_model} -> {self._post.channel.name}:{model}")
        internals.redraw(flow)

    async def _prepare_parsed(self, runner: TurnRunner, parsed: ParsedBody, addressed: list[Channel]) -> None:
        client, owner = runner.turn.client, runner.turn.owner
        thread = client.thread or unnamed_thread(parsed.body)
        try:
            await runner.prepare_parsed(ClientRequest(client, owner, thread, parsed.body, parsed.size, None, addressed))
        except Exception:
            self.flow.request.content = orjson.dumps(parsed.body)  # For its dump.
            raise

    def _post_with_edits(self) -> Post:
        redact.reveal(self.flow)
        if messages.state_of(self.flow.request) != self._shown:
            self._post = messages.as_edited(self._post, self.flow.request)
            if self.runner:
                self.runner.edit(self._post)
        redact.redact_sent(self.flow)
        return self._post

    async def _pass_on(self, post: Post, transport: Transport) -> None:
        async with transport.send(post) as reply:
            await self.begin(reply.status, for_the_client(reply.headers, self._credential))
            async for chunk in reply.chunks:
                await self.send(chunk)
        await self.end()


def _edited_model(turn: Turn) -> str:
    """Return the model that an edited request names, which the turn's plan does not know of."""
    attempt = turn.attempt
    return turn.redactor.text(replays.model_in(attempt.post.content)) if attempt and turn.is_edited else ""


def _with_model_as_sent(entry: JournalEntry, turn: Turn) -> JournalEntry:
    if not (model := _edited_model(turn)):
        return entry
    return replace(entry, upstream_model=model, answered_by="" if entry.answered_by == model else entry.answered_by)


def after_the_answer(work: Callable[[], object]) -> None:
    """Run `work` after mitmproxy has written the answer's end, which it does in the loop's next round."""
    loop = asyncio.get_running_loop()
    loop.call_soon(loop.call_soon, work)


def _release(flow: http.HTTPFlow, turn: Turn) -> None:
    """Free a flow's megabytes, which its reference cycles would hold until the next full collection."""
    flow.metadata.pop(dumps.KEY, None)
    flow.request.raw_content = b""
    turn.release()
    process.collect_after_turn()
