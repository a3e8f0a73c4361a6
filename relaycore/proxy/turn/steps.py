"""Stands between a turn and the pure policy: gives it plain values, and plans the first step that can be taken."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b

import orjson

from relaycore.config.routing.routes import Destination
from relaycore.config.settings import Options
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.items import without
from relaycore.proxy.healing.remedy import added_losses, keeps_restrictions_and_tools, losses_in
from relaycore.proxy.healing.remedy_search import Resend, TryRemedies
from relaycore.proxy.turn.attempt import Attempt, Completed, Refused, Unreachable
from relaycore.proxy.turn.learning import TurnLearner
from relaycore.proxy.turn.planner import ClientRequest, Plan, Planner
from relaycore.proxy.turn.policy import (
    MAX_ATTEMPTS,
    Finish,
    GiveUp,
    Move,
    PastAttempt,
    Reconnect,
    RetryBudget,
    RetryContext,
    SendControl,
    Step,
    confirmed_suspicion,
    is_refused_like,
    next_steps,
)
from relaycore.proxy.turn.refused_images import image_sample, with_image_trials
from relaycore.proxy.turn.spending import BudgetGuard, BudgetRefusal, BudgetSpent
from relaycore.proxy.turn.threads import FailedRequest, RetryState, ThreadState, ThreadStore
from relaycore.proxy.turn.turn import Turn

_FAILURE_REMEMBERED_SECONDS = 120


class StepChooser:
    """Chooses each step of one turn, within its budget, and makes the plan that the step sends."""

    def __init__(
        self,
        turn: Turn,
        options: Options,
        planner: Planner,
        threads: ThreadStore,
        learner: TurnLearner,
        budgets: BudgetGuard,
    ) -> None:
        self._turn, self._options, self._planner = turn, options, planner
        self._threads, self._learner, self._budgets = threads, learner, budgets
        # A replay gets no retries, so that it shows the result of exactly one request.
        self._budget = RetryBudget(0 if turn.replay else MAX_ATTEMPTS - 1, options.retry_seconds)

    async def first_plan(self, request: ClientRequest, destination: Destination) -> Plan:
        """Plan the first attempt, at a later target if this one has no key or budget. Raises a `RelayError`."""
        try:
            return await self._plan_at(request, destination)
        except BudgetRefusal as error:
            return (await self._move_for_a_budget(request, destination, error))[1]
        except RelayError as error:
            for other in self._untried(destination) if error.code.endswith("_key") else ():
                if plan := await self._moved(request, destination, Move(other, "has no key"), str(error)):
                    return plan
            raise

    async def next_step(self) -> tuple[Step, Plan]:
        """Return the first of the policy's steps that can be taken, and what it sends. Raises a `BudgetRefusal`."""
        turn, last = self._turn, self._turn.attempts[-1]
        if last.status:
            self._threads.state_of(turn.owner, last.plan.recalled.thread).is_unreached = False
        if not isinstance(last.outcome, Unreachable):
            turn.waiting = None
        if isinstance(last.outcome, Completed):
            return Finish(), last.plan
        if confirmed := confirmed_suspicion([*map(_as_past, turn.attempts)], turn.control_result(last)):
            assert last.error
            last.outcome = Refused(last.error, confirmed)
        if not turn.replay:
            self._learner.learn_from_refusal(turn)

        earlier = await self._retry_state()
        turn.given_up_in = earlier.given_up_in
        attempts, context = [*map(_as_past, turn.attempts)], self._retry_context(earlier)
        for step in await asyncio.to_thread(_possible_steps, attempts, self._budget, context):
            if isinstance(step, GiveUp):
                turn.shown = turn.attempts[step.shown]
                await self._note_failure(earlier)
                return step, last.plan
            if plan := await self._plan_for(step):
                if not isinstance(step, Move) and (refusal := await self._budgets.refusal(turn, plan)):
                    step, plan = await self._move_for_a_budget(plan.request, plan.destination, refusal)
                self._budget = self._budget.after(step)
                return step, plan
        raise AssertionError("the policy's last step is to give up")

    def follows_a_failure(self) -> bool:
        """Tell whether an earlier request of this same Codex turn has just failed."""
        failure = self._thread_state().failure
        return bool(failure and failure.codex_turn and failure.codex_turn == self._turn.metadata.turn)

    def forget_failure(self) -> None:
        self._thread_state().failure = None

    def _thread_state(self) -> ThreadState:
        return self._threads.state_of(self._turn.owner, self._turn.attempts[0].plan.request.thread)

    async def _retry_state(self) -> RetryState:
        """Return what had been tried before the last attempt, in this turn and in the client's earlier tries."""
        turn = self._turn
        extra = sum(one.may_be_billed for one in turn.attempts[:-1])
        if not (failure := self._thread_state().failure):
            return RetryState(extra)
        is_recent = turn.began_at - failure.time < _FAILURE_REMEMBERED_SECONDS
        is_same_request = is_recent and failure.fingerprint == await _fingerprint_of(turn)
        # Codex's retry also holds the items that were finished before the failure, and their results.
        if self.follows_a_failure() or (is_same_request and not failure.codex_turn):
            extra += failure.state.extra_answers
        return failure.state._replace(extra_answers=extra) if is_same_request else RetryState(extra)

    async def _note_failure(self, earlier: RetryState) -> None:
        turn = self._turn
        if turn.replay:
            return
        has_retried = len(turn.attempts) > 1 or not self._budget.seconds
        state = RetryState(
            # The client's retry of an answer that only the relay rejects is an extra answer too.
            earlier.extra_answers + (1 if turn.attempts[-1].fails_only_with_the_relay else 0),
            earlier.given_up_in or (turn.id if has_retried else ""),
            earlier.has_tried_remedies or any(one.plan.remedies for one in turn.attempts),
        )
        self._thread_state().failure = FailedRequest(
            await _fingerprint_of(turn), turn.metadata.turn, time.time(), state
        )

    def _retry_context(self, earlier: RetryState) -> RetryContext:
        turn, last, first = self._turn, self._turn.attempts[-1], self._here()[0].plan
        accepted = first.cache.accepted
        images = image_sample(first.repaired.body) if turn.controls else None
        # This is a copy, since another turn of the thread may be recalling in a worker thread.
        origins = dict(first.cache.recall.is_own.get(first.credential.account, {}))
        return RetryContext(
            others=[] if turn.is_edited else self._untried(first.destination),
            has_output=turn.stream.has_output,
            repairs=self._planner.repairs and not turn.is_edited,
            heals=self._planner.heals and not turn.is_edited,
            is_established=turn.is_established,
            moves_in_an_outage=self._options.outage_failover,
            refreshes_login=bool(turn.client.chatgpt_account) and last.plan.credential.key is None,
            is_retry=bool(earlier.given_up_in),
            has_tried_remedies=earlier.has_tried_remedies,
            extra_answers=earlier.extra_answers,
            waits_for_network=turn.waits_for_network,
            outage_seconds=time.time() - turn.waiting.since if turn.waiting else 0,
            control=turn.control_result(last),
            is_control_newest=bool(turn.controls) and turn.controls[-1].after == len(turn.attempts),
            image_control=turn.control_result(last, images.kind) if images else None,
            may_be_billed=last.may_be_billed,
            fails_only_with_the_relay=last.fails_only_with_the_relay,
            is_codex=turn.client.is_codex,
            accepted=accepted if accepted and accepted["model"] == first.target.model else None,
            own_ciphertexts=frozenset(mark for mark, is_own in origins.items() if is_own),
        )

    def _here(self) -> list[Attempt]:
        """Return the attempts that went to the same destination as the last one."""
        attempts = self._turn.attempts
        return [one for one in attempts if one.plan.destination == attempts[-1].plan.destination]

    def _untried(self, current: Destination) -> list[Destination]:
        options = self._turn.destinations
        if current not in options:
            return []
        tried, start = {current, *(one.plan.destination for one in self._turn.attempts)}, options.index(current)
        return [one for one in options[start:] + options[:start] if one not in tried]

    async def _plan_for(self, step: Step) -> Plan | None:
        here = self._here()
        first, last = here[0].plan, here[-1]
        match step:
            case SendControl() | Reconnect():
                return last.plan
            case Resend(remedies):
                sent = next((one.plan for one in here if one.plan.remedies == remedies), None)
                return sent or await self._planner.amended(first, remedies)
            case TryRemedies():
                refused = [first, *(one.plan for one in here[1:] if is_refused_like(_as_past(one), _as_past(last)))]
                with suppress(RelayError, ValueError):
                    return _if_allowed(await self._planner.amended(first, step.remedies), step, refused)
            case Move():
                said = last.verdict.message if last.verdict else ""
                return await self._moved(last.plan.request, last.plan.destination, step, said)
        return None

    async def _move_for_a_budget(
        self, request: ClientRequest, left: Destination, error: BudgetRefusal
    ) -> tuple[Move, Plan]:
        """Move to a target that may still be paid for, or raise the error."""
        may_move = isinstance(error, BudgetSpent) and not self._turn.is_edited
        for other in self._untried(left) if may_move else ():
            # The limit may be raised at any time, so the user's next message tries the first target again.
            move = Move(other, "has spent its budget", back_in=0)
            if plan := await self._moved(request, left, move, ""):
                return move, plan
        raise error

    async def _moved(self, request: ClientRequest, left: Destination, move: Move, said: str) -> Plan | None:
        turn = self._turn
        try:
            plan = await self._plan_at(request, move.destination)
        except RelayError:
            return None
        why = turn.redactor.text(f"{move.why} ({said[:200]})" if said else move.why)
        turn.warnings.append(f"channel {left.channel.name} {why}, so this thread moves to {move.destination}")
        if left == turn.destinations[0]:
            turn.detour = {"why": why, "until": None if move.back_in is None else time.time() + move.back_in}
        elif move.destination == turn.destinations[0]:
            turn.detour = None
        return plan

    async def _plan_at(self, request: ClientRequest, destination: Destination) -> Plan:
        credential = await self._planner.credential(request, destination, is_offline=self._turn.replay == "server")
        plan = await self._planner.plan(request, destination, credential, may_recheck=not self._turn.replay)
        if refusal := await self._budgets.refusal(self._turn, plan):
            raise refusal
        return plan


def _as_past(attempt: Attempt) -> PastAttempt:
    plan = attempt.plan
    assert attempt.outcome is not None
    return PastAttempt(
        destination=plan.destination,
        profile=plan.target.profile,
        outcome=attempt.outcome,
        status=attempt.status,
        recalled=plan.recalled.body,
        sent=plan.repaired.body,
        remedies=plan.remedies,
        endpoint=plan.endpoint,
        is_summary=plan.is_summary,
        lessons=plan.lessons,
    )


def _possible_steps(attempts: list[PastAttempt], budget: RetryBudget, context: RetryContext) -> list[Step]:
    return with_image_trials([*next_steps(attempts, budget, context)], attempts, budget.attempts, context)


async def _fingerprint_of(turn: Turn) -> bytes:
    """Return a digest that is equal for a client's own retries, which differ at most in their metadata."""
    body = without(turn.attempts[0].plan.request.body, "client_metadata")
    return await asyncio.to_thread(lambda: blake2b(orjson.dumps(body)).digest())


def _if_allowed(plan: Plan, step: TryRemedies, earlier: list[Plan]) -> Plan | None:
    """Return the plan, noting what its newest remedy loses.

    Return None if the same request was refused before, or if the plan lifts a restriction or loses too much.
    """
    first, (*kept, newest) = earlier[0], plan.remedies
    if any(_as_sent(plan) == _as_sent(one) for one in earlier):
        return None
    if not (
        plan.repaired.summary
        or keeps_restrictions_and_tools(first.repaired.body, plan.repaired.body, plan.request.client.is_codex)
    ):
        return None
    before = losses_in(first.losses).union(*(one.loses for one in kept))
    loses = added_losses(newest.overlay, before, losses_in(plan.losses))
    if not {kind for kind, _ in loses} <= step.may_lose:
        return None
    return replace(plan, remedies=(*kept, newest._replace(loses=loses)))


def _as_sent(plan: Plan) -> tuple[str, bytes, bool]:
    is_compressed = plan.is_to_be_compressed or (plan.content is None and bool(plan.request.encoding))
    return plan.path, plan.content or plan.repaired.content, is_compressed
