"""What follows an attempt. Pure: from the attempts so far, the steps that may come next, the best first."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from relaycore.healing import harm, overflow
from relaycore.healing.classify import Cause, Verdict
from relaycore.healing.remedy import Remedy
from relaycore.healing.search import Again, Amend, Refusal, RemedySearch
from relaycore.repair.rules.sizes import text_bytes
from relaycore.repair.rules.summary import TRANSCRIPT
from relaycore.routing.routes import Destination
from relaycore.turn.attempt import Attempt
from relaycore.turn.outcome import Completed, Cut, Refused, Unreachable
from relaycore.wire.ciphertext import marks_in
from relaycore.wire.items import input_items

MAX_ATTEMPTS = 10
AS_TRANSCRIPT = Remedy(TRANSCRIPT, "the summary from a transcript", "turn")

_WAITS = (0.5, 1, 2, 4, 8, 8)
_MISHAPS_BEFORE_HEALING = 4
_BILLED_REPEATS = 2
"""An answer that was empty or broke off may have been paid for."""
_OUTAGE_SECONDS = 60
_WITHOUT_COMPACT = Remedy({"endpoints": []}, scope="channel")
_AS_CHAT = Remedy({"api": "chat"}, scope="channel")
_WHY_IT_MOVES = {Cause.KEY: "refused its key", Cause.ACCOUNT: "has no balance or quota left"}


class Move(NamedTuple):
    destination: Destination
    why: str
    back_in: float | None = None
    """The seconds after which the thread may return."""
    wait: float = 0


class Finish(NamedTuple):
    wait: float = 0


class GiveUp(NamedTuple):
    shown: Attempt
    """The client gets its error."""
    forbidden: Remedy | None = None
    """It would cure the refusal, but only the user may allow it."""
    wait: float = 0


type Step = Again | Amend | Move | Finish | GiveUp


class Budget(NamedTuple):
    attempts: int
    """How many more requests may be sent."""
    seconds: float
    """How much longer passing trouble may be waited for."""

    def after(self, step: Step) -> "Budget":
        return Budget(self.attempts - 1, self.seconds - step.wait)


class Circumstances(NamedTuple):
    others: Sequence[Destination]
    """The route's targets that have not been tried."""
    has_output: bool = False
    repairs: bool = True
    heals: bool = True
    is_established: bool = True
    """Its thread has been served before, and so keeps its target through an outage."""
    moves_in_an_outage: bool = False
    refreshes_login: bool = False
    """Codex answers a 401 for a ChatGPT login by refreshing its token."""
    is_retry: bool = False
    """The client is sending a request again on which an earlier turn has given up."""
    was_searched: bool = False
    """That turn has tried other forms of it."""


def next_steps(attempts: Sequence[Attempt], budget: Budget, given: Circumstances) -> Iterator[Step]:
    """The last step can always be taken."""
    last = attempts[-1]
    if isinstance(last.outcome, Completed):
        yield Finish()
        return
    here = [one for one in attempts if one.plan.destination == last.plan.destination]
    if budget.attempts and not given.has_output:
        match last.outcome:
            case Unreachable():
                if given.moves_in_an_outage or not given.is_established:
                    back_in = _OUTAGE_SECONDS if given.is_established else None
                    yield from (Move(other, "cannot be reached", back_in) for other in given.others)
            case Cut(_, kind):
                yield from _after_a_cut(kind, here, budget, given)
            case Refused(_, verdict):
                yield from _after_a_refusal(verdict, here, budget, given)
    yield _giving_up(attempts, here, given)


def _after_a_cut(kind: str, here: list[Attempt], budget: Budget, given: Circumstances) -> Iterator[Step]:
    last = here[-1]
    if kind == "no_summary":
        yield Amend((*last.plan.remedies, AS_TRANSCRIPT), harm.WHEN_MEASURED)
    elif kind != "silence" and not given.is_retry:
        cuts = sum(isinstance(one.outcome, Cut) for one in here)
        # A pooled connection may have been closed just as it was taken.
        wait = 0 if cuts == 1 and not last.status else _WAITS[min(cuts, len(_WAITS)) - 1]
        if cuts <= _BILLED_REPEATS and wait <= max(budget.seconds, 0):
            yield Again(last.plan.remedies, wait)
    if given.moves_in_an_outage and kind != "no_summary":
        yield from (Move(other, "gave no answer", _OUTAGE_SECONDS) for other in given.others)


def _after_a_refusal(verdict: Verdict, here: list[Attempt], budget: Budget, given: Circumstances) -> Iterator[Step]:
    last, cause = here[-1], verdict.cause
    if cause is Cause.ACCOUNT or (cause is Cause.KEY and not given.refreshes_login):
        yield from (Move(other, _WHY_IT_MOVES[cause], verdict.wait) for other in given.others)
    elif cause in (Cause.BUSY, Cause.MISHAP):
        yield from _through_trouble(verdict, here, budget, given)
    elif not given.repairs:
        return
    elif cause is Cause.OVERFLOW:
        yield from _for_an_overflow(verdict, here, given)
    elif cause is Cause.NO_ENDPOINT or (last.plan.endpoint == "compact" and last.status in (404, 405, 501)):
        yield from _for_a_missing_endpoint(last, given)
    elif cause is Cause.CIPHERTEXT:
        yield from _without_ciphertext(here)
    if cause in (Cause.REQUEST, Cause.CIPHERTEXT) and given.heals and not given.was_searched:
        search = _search(here, budget)
        yield from search.named()
        if last.status >= 500 and not search.forbidden:
            yield from _through_trouble(verdict, here, budget, given)
        elif last.status < 500 and last.status not in (401, 403, 404):
            yield from search.blind(may_lose=True)


def _through_trouble(verdict: Verdict, here: list[Attempt], budget: Budget, given: Circumstances) -> Iterator[Step]:
    last = here[-1]
    # A loss that has not been seen to help is taken back, and so is a guess at this very trouble.
    unchanged = _search(here, budget).trusted
    troubles = sum((_is_trouble(one) or one.status >= 500) and one.plan.remedies == unchanged for one in here)
    wait = max(verdict.wait or 0, _WAITS[min(max(troubles, 1), len(_WAITS)) - 1])
    can_wait = not given.is_retry and troubles <= len(_WAITS) and 0 < budget.seconds >= wait
    if given.moves_in_an_outage and (troubles > 1 or not can_wait):
        why = "is overloaded or rate-limited" if verdict.cause is Cause.BUSY else "keeps failing"
        yield from (Move(other, why, max(wait, _OUTAGE_SECONDS)) for other in given.others)
    keeps_coming = troubles >= _MISHAPS_BEFORE_HEALING or (not can_wait and (troubles > 1 or given.is_retry))
    was_guessed = bool(last.plan.knowledge.guesses) and troubles > 1
    if verdict.cause is not Cause.BUSY and given.heals and not given.was_searched and (keeps_coming or was_guessed):
        # A mishap that came as a 400 is a refusal, once it has proved lasting.
        may_lose = 400 <= last.status < 500
        room = budget.attempts if may_lose or not can_wait else budget.attempts - (len(_WAITS) + 1 - troubles)
        search = _search(here, budget._replace(attempts=room))
        steps = [*search.named(), *search.blind(may_lose)] if room > 0 else []
        yield from (step for step in steps if isinstance(step, Amend) and (may_lose or not step.may_lose))
    if can_wait:
        yield Again(unchanged, wait)


def _for_an_overflow(verdict: Verdict, here: list[Attempt], given: Circumstances) -> Iterator[Step]:
    plan = here[-1].plan
    if given.heals:
        yield from (Amend((*plan.remedies, remedy), harm.WHEN_NAMED) for remedy in verdict.remedies)
    if plan.is_summary:
        size = plan.target.profile.limits.history_bytes or max(
            text_bytes(input_items(body)) for body in (plan.recalled.body, plan.repaired.body)
        )
        for remedy in (*overflow.for_a_summary(verdict.measures, size), AS_TRANSCRIPT):
            yield Amend((*plan.remedies, remedy), harm.WHEN_MEASURED)


def _for_a_missing_endpoint(last: Attempt, given: Circumstances) -> Iterator[Step]:
    plan = last.plan
    channel = plan.destination.channel
    # A profile that has an address describes a server that is known to have the protocol.
    is_unknown_server = channel.profile.url is None and not channel.states_api(plan.destination.model)
    if plan.endpoint == "compact":
        yield Amend((*plan.remedies, _WITHOUT_COMPACT), harm.WHEN_NAMED)
    elif is_unknown_server and given.heals and plan.target.profile.api == "responses":
        yield Amend((*plan.remedies, _AS_CHAT), harm.WHEN_NAMED)


def _without_ciphertext(here: list[Attempt]) -> Iterator[Step]:
    """What another account may have made goes first. The upstream's own goes only if it is refused again."""
    plan = here[0].plan
    sent = frozenset(marks_in(input_items(plan.repaired.body))) if plan.target.profile.takes_ciphertext else frozenset()
    is_own = plan.state.recall.is_own.get(plan.credential.account, {})
    kept = tuple(one for one in here[-1].plan.remedies if not one.sealed)
    if doubtful := frozenset(one for one in sent if not is_own.get(one)):
        yield Amend((*kept, Remedy({}, sealed=doubtful)), harm.WHEN_MEASURED)
    if sent != doubtful:
        if sum(one.plan.remedies == kept for one in here) < 2:
            yield Again(kept, _WAITS[0])
        yield Amend((*kept, Remedy({}, "without its own ciphertext", sealed=sent)), harm.WHEN_MEASURED)


def _giving_up(attempts: Sequence[Attempt], here: list[Attempt], given: Circumstances) -> GiveUp:
    """The client gets the first error, unless the last one tells it what to do: wait, compact or stop."""
    last = attempts[-1]
    cause = last.outcome.verdict.cause if isinstance(last.outcome, Refused) else None
    if given.has_output:
        return GiveUp(last)
    if cause is Cause.REQUEST and (forbidden := _search(here, Budget(0, 0)).forbidden):
        return GiveUp(last, forbidden)
    if cause in (Cause.KEY, Cause.ACCOUNT) or isinstance(last.outcome, Unreachable):
        return GiveUp(attempts[0] if attempts[0] is not here[0] else last)
    if cause in (Cause.REQUEST, Cause.CIPHERTEXT, Cause.NO_ENDPOINT):
        return GiveUp(next(one for one in attempts if isinstance(one.outcome, Refused) and not _is_trouble(one)))
    return GiveUp(last)


def is_refused_like(attempt: Attempt, last: Attempt) -> bool:
    """A form that only met passing trouble has not been judged, unless that trouble is what is being healed."""
    if not isinstance(attempt.outcome, Refused):
        return isinstance(last.outcome, Cut)
    return not _is_trouble(attempt) or (attempt.outcome.verdict.cause is Cause.MISHAP and _is_trouble(last))


def _is_trouble(attempt: Attempt) -> bool:
    if not isinstance(attempt.outcome, Refused):
        return False
    return attempt.outcome.verdict.cause in (Cause.BUSY, Cause.MISHAP)


def _search(here: list[Attempt], budget: Budget) -> RemedySearch:
    is_codex = here[0].plan.request.client.is_codex
    refusals = [
        Refusal(one.plan.remedies, one.plan.target.profile, one.plan.repaired.body, one.outcome.verdict, is_codex)
        for one in here
        if isinstance(one.outcome, Refused) and (one is here[-1] or one.outcome.verdict.cause is not Cause.BUSY)
    ]
    plan = here[0].plan
    accepted = (
        plan.state.accepted if plan.state.accepted and plan.state.accepted["model"] == plan.target.model else None
    )
    return RemedySearch(refusals, plan.knowledge.as_remedies(), accepted, budget.attempts)
