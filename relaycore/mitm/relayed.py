"""A flow that the relay sends on by itself: a turn, or any other request to a channel."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

import orjson
from mitmproxy import ctx, http
from mitmproxy.flow import Error

from relaycore.config.routing.channels import VARIABLE, Channel, Pairs, address_of
from relaycore.config.routing.credentials import Credential
from relaycore.core.answer.client_stream import ClientEvent
from relaycore.core.wire.errors import RelayError
from relaycore.mitm import dumps, internals, process, redact, replays, screen
from relaycore.mitm.fake_server import FlowReceiver, response_of
from relaycore.mitm.reload import Runtime
from relaycore.proxy.turn import TurnRunner
from relaycore.proxy.turn.planner import ClientRequest, unnamed_thread
from relaycore.proxy.turn.ports import (
    JSON,
    ClientReply,
    Collector,
    IncomingRequest,
    Post,
    Receiver,
    Transport,
    TransportError,
    deliver,
    for_the_client,
)
from relaycore.proxy.turn.turn import CLIENT_LEFT, Ending, Replay, Turn, TurnRecord
from relaycore.proxy.websocket import ParsedBody

logger = logging.getLogger("relaycore")

_KEEP_ALIVE = b"event: response.in_progress\n"
_HOP_HEADERS = ("host", "content-length", "transfer-encoding", "proxy-authorization")


@dataclass
class RelayedFlow:
    """Ties a flow to its turn. It passes the answer on to a receiver, and keeps what the client got."""

    flow: http.HTTPFlow
    runtime: Runtime
    transport: Transport
    runner: TurnRunner | None = None
    """None for a request that is not a turn."""
    sent: list[bytes] = field(default_factory=list)
    task: asyncio.Task[object] | None = None
    _post: Post = field(init=False)
    _credential: Credential = field(init=False)
    _proposed: tuple[object, ...] = ()
    """The state of the flow's request before other addons and the user could edit it."""
    _as_sent: http.Request | None = None
    """In mitmweb or mitmproxy, a copy of the request being answered, since the user can edit the flow meanwhile."""
    _request: http.Request | None = None
    """The flow's own request at that time. Revert puts another object in its place."""
    _receiver: Receiver = field(init=False)
    _has_begun: bool = False
    _placeholder: http.Response | None = None
    _state_before_kill: tuple[http.Response | None, Error | None] | None = None

    def __post_init__(self) -> None:
        self.is_replay = bool(self.flow.is_replay)  # Copied, because a revert resets `flow.is_replay`.

    @property
    def turn(self) -> Turn | None:
        return self.runner.turn if self.runner else None

    @property
    def is_changed(self) -> bool:
        """Whether the user has edited or reverted the flow since its request was sent."""
        if not self._as_sent:
            return False
        is_reverted = self.flow.request is not self._request
        return is_reverted or _state_of(self.flow.request) != _state_of(self._as_sent)

    async def begin_turn(self, addressed: list[Channel], endpoint: str, parsed: ParsedBody | None) -> None:
        """Begin the flow's turn and propose its first request. A socket's turn comes `parsed`."""
        flow, runtime = self.flow, self.runtime
        saved_url = flow.request.url if flow.is_replay and dumps.KEY in flow.metadata else ""
        replay: Replay = "server" if ctx.options.server_replay else "client" if flow.is_replay else None
        edit, recorded_owner = replays.take_edit(flow, runtime.router), dumps.rewind(flow)
        self.runner = runner = TurnRunner(runtime.engine, incoming_of(flow.request), replay, recorded_owner)
        redact.hide(flow)
        runtime.recorder.watch()
        if parsed:
            await self._prepare_parsed(runner, parsed, addressed)
        else:
            await runner.prepare(addressed, endpoint)

        attempt = runner.turn.attempts[0]
        if saved_url and not runtime.router.route_for(runner.turn.client_model):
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

        entry = record.entry
        if model := _edited_model(turn):
            answered_by = "" if entry.answered_by == model else entry.answered_by
            entry = replace(entry, upstream_model=model, answered_by=answered_by)
        is_shown, is_saved = internals.is_on_screen() or ctx.options.hardump, ctx.options.save_stream_file
        if not (turn.replay and self.is_changed):  # An edited or reverted flow no longer shows this turn.
            self._show_last_request()
            if is_shown or is_saved or entry.needs_dump:
                dumps.annotate_request(flow, turn, self._as_sent or flow.request)
                dumps.annotate_answer(flow, turn, entry, self.sent)
            screen.show_ended(flow, entry)

        command = runner.explain_command if entry.failed else ""
        report = partial(self.runtime.recorder.report, turn, record, flow, command)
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
        self._show(post)
        self._credential, self._proposed = credential, _state_of(self.flow.request)
        redact.hide(self.flow)

    def start(self, receiver: FlowReceiver) -> None:
        async def serve() -> None:
            if reason := await self.serve(receiver):
                await receiver.abort(reason)  # Or the client would wait for ever.

        self.task = asyncio.create_task(serve())

    def hold_replay(self) -> None:
        """Give a replay a response, which keeps mitmproxy from dialling. `serve_replay` takes it away again."""
        self._placeholder = self.flow.response = http.Response.make(HTTPStatus.PROCESSING.value)

    async def serve_replay(self) -> None:
        """Serve a held replay, unless another addon has answered it. It has no response until the answer is whole."""
        flow, collected, placeholder = self.flow, Collector(), self._placeholder
        if not placeholder or flow.response is not placeholder:
            return
        flow.response = None
        self.task = asyncio.create_task(self.serve(collected))
        try:
            await asyncio.wait([self.task])
        finally:
            self.task.cancel()
        if flow.live and not self.is_changed:
            self.task.result()  # Raises if the relay is stopping, and the flow is then saved with no response.
            flow.response = response_of(collected.status, collected.headers)
            flow.response.content = bytes(collected.content)
        else:
            # Kill the flow, the only way to end it with no response. Until then later addons need the placeholder.
            self._state_before_kill, flow.response = (flow.response, flow.error), placeholder
            flow.error = Error(Error.KILLED_MESSAGE)

    def stop_if_changed(self) -> None:
        """Cancel a running replay whose flow was edited, reverted, aborted or deleted, since its answer cannot show."""
        if self.task and self.is_replay and (self.is_changed or not self.flow.live):
            self.task.cancel()

    def take_error(self) -> str:
        """Return why mitmproxy has ended the flow early. A replay that was stopped is left as the user left it."""
        flow, attempt = self.flow, self.turn.attempt if self.turn else None
        reason = flow.error.msg if flow.error else "unknown"
        if self._state_before_kill:
            flow.response, flow.error = self._state_before_kill
        # mitmproxy reports its own timeout as the client's leaving.
        if attempt and attempt.timing.silent_for > 0.9 * ctx.options.tcp_timeout:
            return f"the upstream was silent for {ctx.options.tcp_timeout} seconds (tcp_timeout)"
        has_left = reason.startswith(("Client disconnected", "stream reset by client"))
        return CLIENT_LEFT if has_left or self.is_replay or not flow.client_conn.connected else reason

    async def serve(self, receiver: Receiver) -> str | None:
        """Send the request and pass its answer on. If an answer breaks off after it began, return the reason."""
        self._receiver = receiver
        try:
            self._take_edits()
            self._show_pending()
            if self.runner:
                await self.runner.run(self.transport, self)
            else:
                await self._pass_on()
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

    def _show(self, post: Post) -> None:
        """Make the flow show the request as it is sent."""
        self._post = post
        request, url, channel = self.flow.request, urlsplit(post.url), post.channel
        names = [name for name, value in (*channel.headers, *channel.query) if VARIABLE.search(value)]
        redact.add_secret_names(self.flow, names)
        fields = {**post.headers, "content-length": str(len(post.content))} if post.content else post.headers
        request.headers = http.Headers([(name.encode("latin-1"), value.encode()) for name, value in fields.items()])
        request.scheme, (request.data.host, request.data.port) = url.scheme, address_of(url)
        request.host_header = url.netloc
        if request.authority and not (request.is_http2 or request.is_http3):
            request.authority = ""
        request.path, request.raw_content = f"{url.path}?{url.query}" if url.query else url.path, post.content

    def _show_last_request(self) -> bool:
        """Show in the flow the attempt that the client's answer came from. Return whether that changed the flow."""
        attempt = self.turn.attempt if self.turn else None
        if not (attempt and self._proposed) or attempt.post is self._post or self.is_changed:
            return False
        self._show(attempt.post)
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
            screen.show_pending(flow, f"{turn.client_model} -> {self._post.channel.name}:{model}")
        internals.redraw(flow)

    async def _prepare_parsed(self, runner: TurnRunner, parsed: ParsedBody, addressed: list[Channel]) -> None:
        client, owner = runner.turn.client, runner.turn.owner
        thread = client.thread or unnamed_thread(parsed.body)
        try:
            await runner.prepare_parsed(ClientRequest(client, owner, thread, parsed.body, parsed.size, None, addressed))
        except Exception:
            self.flow.request.content = orjson.dumps(parsed.body)  # For its dump.
            raise

    def _take_edits(self) -> None:
        redact.reveal(self.flow)
        if _state_of(request := self.flow.request) != self._proposed:
            headers = {name: value for name, value in headers_of(request).items() if name not in _HOP_HEADERS}
            content = request.raw_content or b""
            self._post = self._post._replace(url=request.url, headers=headers, content=content, method=request.method)
            if self.runner:
                self.runner.edit(self._post)
        redact.redact_sent(self.flow)

    async def _pass_on(self) -> None:
        async with self.transport.send(self._post) as reply:
            await self.begin(reply.status, for_the_client(reply.headers, self._credential))
            async for chunk in reply.chunks:
                await self.send(chunk)
        await self.end()


def headers_of(request: http.Request) -> dict[str, str]:
    """Return the headers as a dict, since mitmproxy's are searched from the start at every look-up."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in request.headers.fields:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode(errors="replace")
        headers[name] = f"{headers[name]}{'; ' if name == 'cookie' else ', '}{value}" if name in headers else value
    return headers


def incoming_of(request: http.Request) -> IncomingRequest:
    query = request.path.partition("?")[2]
    return IncomingRequest(headers_of(request), request.raw_content or b"", query, request.method)


def _state_of(request: http.Request) -> tuple[object, ...]:
    """Return a value that stays equal for as long as nobody edits the request."""
    data = request.data
    return data.method, data.scheme, data.host, data.port, data.path, data.headers.fields, data.content


def _edited_model(turn: Turn) -> str:
    """Return the model that an edited request names, which the turn's plan does not know of."""
    attempt = turn.attempt
    return turn.redactor.text(replays.model_in(attempt.post.content)) if attempt and turn.is_edited else ""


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
