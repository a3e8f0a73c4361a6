"""The life of a turn, from its request to its record, with its wait for an upstream that cannot be reached."""

import logging
import time
from asyncio import sleep
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Self

from cachetools import LRUCache

from relaycore import shell
from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import ClientIdentity
from relaycore.config.routing.routes import Router
from relaycore.config.settings import Settings, home_flags
from relaycore.core.answer.client_stream import ClientStream
from relaycore.core.answer.outcome import FinishReasonTracker
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.text import printable
from relaycore.proxy.history.store import wait_for_write
from relaycore.proxy.turn.attempt import Attempt, Completed, Purpose, Unreachable
from relaycore.proxy.turn.destinations import DestinationChooser, own_thread
from relaycore.proxy.turn.experiments import ControlSender, settle_written_calls
from relaycore.proxy.turn.learning import TurnLearner
from relaycore.proxy.turn.notices import Notices, activity_of, error_message
from relaycore.proxy.turn.overflow import compaction_threshold
from relaycore.proxy.turn.planner import ClientRequest, Plan, Planner
from relaycore.proxy.turn.policy import Finish, GiveUp, Reconnect, SendControl
from relaycore.proxy.turn.ports import IncomingRequest, Post, Receiver, Transport
from relaycore.proxy.turn.response import ResponseWriter
from relaycore.proxy.turn.spending import BudgetGuard, BudgetRefusal
from relaycore.proxy.turn.steps import StepChooser
from relaycore.proxy.turn.threads import ThreadStore
from relaycore.proxy.turn.turn import Ending, Replay, Turn, TurnRecord, Waiting, ending_of, record_of

logger = logging.getLogger("relaycore")

_PATIENCE_FOR_THE_LOG_SECONDS = 3


class Engine:
    """Builds the parts that all turns share under one version of the settings."""

    def __init__(self, settings: Settings, environment: Mapping[str, str], earlier: "Engine | None" = None) -> None:
        """`earlier` is the engine that this one replaces at a reload. All that outlives one is handed over here."""
        self.settings, self.router = settings, settings.router
        self.threads: ThreadStore = ThreadStore(settings, earlier.threads if earlier else None)
        self.planner = planner = Planner(settings, environment, self.threads)
        self.keys, self.history = planner.keys, planner.history
        if earlier:
            self.keys.take_over(earlier.keys)
        self.destinations = DestinationChooser(settings, self.threads, self.history)
        self.budgets = BudgetGuard(settings, self.destinations.thread_behind)
        self.controls = ControlSender(planner, self.budgets)
        self.notices = Notices(settings.home, self.threads)
        self.learner = TurnLearner(self.keys, self.history, self.threads, planner.lessons if planner.heals else None)
        self.finish_reasons: LRUCache[tuple[str, str, str], FinishReasonTracker] = LRUCache(1024)
        """By channel, URL and model."""
        self.running: dict[str, Turn] = {}
        """By id. Each `TurnRunner` adds its turn, and takes it out again."""
        self.successor: Engine | None = None
        """The engine that has replaced this one. A turn that waits for the network follows its addresses."""

    def newest(self) -> tuple[Router, Planner]:
        engine = self
        while engine.successor:
            engine = engine.successor
        return engine.router, engine.planner

    def close(self) -> None:
        """Close what no successor takes over. This waits for the session log's last writes."""
        self.history.close()
        self.budgets.close()


class TurnRunner:
    """Owns one turn. Creating the runner begins the turn; then call `prepare`, `run` and `end`.

    As a context manager it calls `end` on exit. A caller whose turn spans several callbacks calls `end` itself.
    """

    def __init__(
        self, engine: Engine, incoming: IncomingRequest, replay: Replay = None, owner: str | None = None
    ) -> None:
        """`owner` is given for a saved request, which has lost its key."""
        client = ClientIdentity.from_headers(incoming.headers)
        redactor = engine.keys.redactor(client.key, client.chatgpt_account)
        self.turn = turn = Turn(client, owner or client.owner, client.thread, incoming, redactor, replay)
        self.record: TurnRecord | None = None
        self._engine, self._options, self._threads = engine, engine.settings.options, engine.threads
        self._steps = StepChooser(turn, self._options, engine.planner, engine.threads, engine.learner, engine.budgets)
        self._status = 0
        self._own_ending: tuple[Ending, str] | None = None
        self._has_learned = False
        engine.running[turn.id] = turn

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RelayError):
            self.set_ending(Ending.REFUSED, str(error))
        self.end(self._status)

    @property
    def explain_command(self) -> str:
        return shell.join(["relaycore", "explain", self.turn.id, *home_flags(self._engine.settings.home)])

    async def prepare(self, addressed: Sequence[Channel] = (), endpoint: str = "") -> None:
        """Plan the first attempt, or raise a `RelayError`. `addressed` are the channels at the host asked for."""
        turn, incoming = self.turn, self.turn.incoming
        request = await self._engine.planner.read(turn.client, turn.owner, incoming.content, incoming.encoding)
        await self.prepare_parsed(replace(request, addressed=addressed, endpoint=endpoint))

    async def prepare_parsed(self, request: ClientRequest) -> None:
        turn, router = self.turn, self._engine.router
        body, request = request.body, replace(request, thread=own_thread(request))
        turn.client_model, turn.thread = body["model"], request.thread
        turn.stream = ClientStream(body, f"{turn.id} {turn.began_at}", int(turn.began_at))

        turn.destinations = router.destinations(body["model"], router.default_channel(turn.client, request.addressed))
        destination, last = await self._engine.destinations.choose(request, turn.destinations)
        turn.is_established = last is not None and not self._threads.state_of(turn.owner, turn.thread).is_unreached
        if not turn.is_established and last and destination in turn.destinations:
            destination = turn.destinations[0]
        turn.destination = destination
        turn.detour = last.detour if last and destination in turn.destinations[1:] else None

        plan = await self._steps.first_plan(request, destination)
        if not turn.is_established and len(turn.destinations) > 1:
            self._threads.state_of(turn.owner, plan.recalled.thread).is_unreached = True
        self._begin_attempt(plan)
        turn.follows_a_failure = self._steps.follows_a_failure()
        is_codex_waiting = turn.client.is_codex and bool(body.get("stream")) and not turn.replay
        turn.waits_for_network = is_codex_waiting and self._options.wait_for_network

    def edit(self, post: Post) -> None:
        """Send this in place of the first attempt's post, which another addon or the user has changed."""
        first = self.turn.attempts[0]
        self.turn.is_edited = (post.url, post.content) != (first.post.url, first.post.content)
        first.post = post

    async def run(self, transport: Transport, receiver: Receiver) -> None:
        """Make attempts until the client has an answer or an error. Cancelling this ends the upstream's request."""
        writer = ResponseWriter(self.turn, receiver, self._options.keep_alive_seconds)
        async with writer.kept_alive():
            step = await self._make_attempts(transport, writer)
            if isinstance(step, Finish):
                await self._engine.controls.check_guesses(self.turn, transport)
            self._warn(await self._engine.budgets.settle(self.turn))
            # This comes before the last event, so that the client's next request finds this turn.
            await wait_for_write(self._learn(), _PATIENCE_FOR_THE_LOG_SECONDS)
        if isinstance(step, Finish):
            await writer.end_in_answer()
        elif isinstance(step, BudgetRefusal):
            self.set_ending(Ending.REFUSED, str(step))
            await writer.end_in_refusal(step)
        else:
            message = error_message(self.turn, step, self.explain_command, self._engine.settings.home)
            await writer.end_in_error(step, self._threads.compactions, message)
        self._status = writer.status

    def set_ending(self, ending: Ending, error: str = "") -> None:
        """Note that the client's reply does not come from an attempt. The first such ending stands."""
        self._own_ending = self._own_ending or (ending, error.replace("\n", " "))

    def end(self, status: int, interruption: str | None = None) -> TurnRecord:
        """End the turn. `status` is the client's, and `interruption` why the exchange stopped early, if it did."""
        self.discard()
        self._learn()
        attempts = self.turn.attempts
        works_for = self._engine.destinations.thread_behind(attempts[-1].plan) if attempts else ""
        ending, error = self._own_ending or ending_of(self.turn, status, interruption)
        self.record = record_of(self.turn, status, ending, error, works_for)
        return self.record

    def discard(self) -> None:
        """End without a record, for a request that has proved to be no turn."""
        del self._engine.running[self.turn.id]

    async def _make_attempts(self, transport: Transport, writer: ResponseWriter) -> Finish | GiveUp | BudgetRefusal:
        turn, planner, controls = self.turn, self._engine.planner, self._engine.controls
        outage = OutageWait(turn, writer, planner, self._engine.newest)
        while True:
            attempt = turn.attempts[-1]
            if attempt.outcome is None:  # After a control there is no new attempt, only more to decide on.
                await attempt.make(transport, writer.pass_on)
                await settle_written_calls(
                    turn, planner, self._engine.budgets, transport, writer.pass_on, self._options.recover_dsml
                )

            try:
                step, plan = await self._steps.next_step()
            except BudgetRefusal as error:
                return error
            match step:
                case Finish() | GiveUp():
                    return step
                case SendControl():
                    await writer.report(activity_of(turn, step))
                    await sleep(step.wait)
                    await controls.send(turn, attempt, transport, step.sample)
                case Reconnect():
                    await outage.begin_pause(step)
                    await sleep(step.wait)
                    self._begin_attempt(*await outage.end_pause(step))
                    del turn.attempts[-step.attempts - 1 : -1]  # The new attempt replaces the failed ones.
                case _:
                    await writer.report(activity_of(turn, step))
                    await sleep(step.wait)
                    self._begin_attempt(plan, step.wait)

    def _begin_attempt(self, plan: Plan, waited: float = 0) -> None:
        turn, engine, body = self.turn, self._engine, plan.request.body
        window = self._threads.compactions.trusted_window(body, plan.configured_profile.context, plan.lessons.applied)
        server = plan.destination.channel.name, plan.url, plan.target.model
        attempt = Attempt.of(
            plan,
            turn.incoming,
            Purpose.ANSWER,
            stream=turn.stream,
            post=next((one.post for one in turn.attempts if one.plan is plan), None),
            recovers_dsml=self._options.recover_dsml,
            compaction_threshold=compaction_threshold(body, window) if plan.is_repaired else None,
            finish_reasons=engine.finish_reasons.setdefault(server, FinishReasonTracker()),
        )
        attempt.timing.waited = waited
        turn.attempts.append(attempt)
        turn.thread, turn.destination = plan.recalled.thread, plan.destination
        engine.notices.attach_to_stream(turn, attempt)
        if not turn.replay:
            engine.destinations.bind_thread(turn, plan)

    def _learn(self) -> Future[None] | None:
        """Store what the answer has shown, once. Return the log's write if the client's next request may need it."""
        turn, engine = self.turn, self._engine
        if self._has_learned or turn.replay or not turn.attempts:
            return None
        self._has_learned, attempt = True, turn.attempts[-1]
        # An interrupted answer counts if it has finished an item, since the client keeps those.
        if not (isinstance(attempt.outcome, Completed) or (turn.stream.has_output and attempt.answer.items)):
            return None
        if attempt.answer.ending == "completed":
            self._steps.forget_failure()
        engine.controls.note_answer(attempt)
        engine.notices.note_answer(turn, attempt)
        self._check_receipt(attempt)
        engine.learner.learn_from_answer(turn)
        if warning := attempt.plan.cache.misses.warning(attempt.plan.target, str(attempt.plan.destination)):
            engine.notices.tell(turn, "cache misses", warning)
        return engine.learner.log(turn)

    def _check_receipt(self, attempt: Attempt) -> None:
        turn, plan = self.turn, attempt.plan
        if turn.is_edited or plan.endpoint:  # Then the usage does not measure the planned prompt.
            return
        sent, profile, server = plan.repaired.body, plan.target.profile, str(plan.destination)
        self._warn(plan.cache.receipts.check(sent, attempt.answer, attempt.reader.model, profile, server))

    def _warn(self, warnings: Mapping[str, str]) -> None:
        """Put warnings into the turn's record, and tell the user of each topic once."""
        for topic, text in warnings.items():
            self.turn.warnings.append(text)
            self._engine.notices.tell(self.turn, topic, text)


_SECONDS_BEFORE_A_NOTICE = 60


class OutageWait:
    """Shows the user that a turn is waiting for the network, and keeps its record from growing with each retry."""

    def __init__(
        self, turn: Turn, writer: ResponseWriter, planner: Planner, newest: Callable[[], tuple[Router, Planner]]
    ) -> None:
        """`newest` gives the router and the planner of the settings that are now in force."""
        self._turn, self._writer, self._planner, self._newest = turn, writer, planner, newest
        self._warning = ""
        self._has_told = False

    async def begin_pause(self, step: Reconnect) -> None:
        turn, failed = self._turn, self._turn.attempts[-step.attempts :]
        what = turn.redactor.text("; ".join(map(_cause_of, failed)))
        if not turn.waiting:
            logger.warning("%s waiting: %s", turn.id, printable(what, 600))
        turn.waiting = Waiting(what, turn.waiting.since if turn.waiting else time.time())
        await self._writer.report(f"Waiting to connect: {printable(what, 300)}")
        # Drop the warnings about this round's moves, since the next round starts again at the first target.
        del turn.warnings[len(turn.warnings) - (step.attempts - 1) :]
        is_long = self._note_the_wait() >= _SECONDS_BEFORE_A_NOTICE
        plan = failed[0].plan
        if plan.is_summary or turn.is_side_job:
            # No user sees a notice here, so end a long wait with an error that gives the cause.
            turn.waits_for_network = turn.waits_for_network and not is_long
        elif (is_long or any(map(_needs_attention, failed))) and plan.is_repaired and not self._has_told:
            self._has_told = True
            words = f"Waiting, because {printable(what, 600)}. This turn goes on once that is over."
            await self._writer.tell(words)

    async def end_pause(self, step: Reconnect) -> tuple[Plan, float]:
        """Return the plan of the next try, and the seconds that the turn has waited so far."""
        turn, seconds = self._turn, self._note_the_wait()
        plan = turn.attempts[-step.attempts].plan
        if corrected := await self._under_newest_settings(plan):
            plan = corrected
        else:
            turn.waits_for_network = False  # Codex gets an error, and its retry is routed anew.
        if plan.destination == turn.destinations[0]:
            turn.detour = None
        return plan, seconds

    def _note_the_wait(self) -> float:
        """Bring the turn's one warning about its wait up to date, and return the seconds so far."""
        turn = self._turn
        assert turn.waiting
        seconds = time.time() - turn.waiting.since
        others = [one for one in turn.warnings if one != self._warning]
        self._warning = f"waited {seconds:.0f} s, because {turn.waiting.what}"
        turn.warnings = [*others, self._warning]
        return seconds

    async def _under_newest_settings(self, plan: Plan) -> Plan | None:
        """Return the plan with its channel as it now is, or None if more has changed than a running turn can follow."""
        turn, old = self._turn, plan.destination
        router, planner = self._newest()
        if planner is self._planner or turn.is_edited or old.channel.provider:
            return plan
        new = old._replace(channel=router.channels.get(old.channel.name, old.channel))
        options = [new if one == old else one for one in turn.destinations]
        if options != router.destinations(turn.client_model, options[0].channel):
            return None
        try:
            credential = await planner.credential(plan.request, new)
            if replace(credential, account=plan.credential.account) != plan.credential:
                return None  # The turn's redactors know only the keys that it began with.
            plan = plan if new == old else await self._planner.plan(plan.request, new, credential)
        except RelayError:
            return None
        turn.destinations = options
        return plan


def _cause_of(attempt: Attempt) -> str:
    assert attempt.error
    return attempt.error.message.removeprefix("relaycore: ")


def _needs_attention(attempt: Attempt) -> bool:
    return isinstance(attempt.outcome, Unreachable) and attempt.outcome.needs_attention
