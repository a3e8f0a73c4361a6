"""Decides what follows an attempt. It is pure: from plain values it lists the possible steps, the best first."""

from collections.abc import Iterator, Sequence
from enum import Enum
from itertools import takewhile
from typing import NamedTuple

from relaycore.config.routing.routes import Destination
from relaycore.core.repair.compaction import TRANSCRIPT
from relaycore.core.repair.content import text_bytes
from relaycore.core.wire.ciphertext import ciphertexts_and_ids_in
from relaycore.core.wire.errors import NO_ENDPOINT_STATUSES
from relaycore.core.wire.items import Json, input_items
from relaycore.profiles import Profile
from relaycore.proxy.healing import overflow
from relaycore.proxy.healing.classify import Cause, Verdict
from relaycore.proxy.healing.lessons import TurnLessons
from relaycore.proxy.healing.remedy import WHEN_MEASURED, WHEN_NAMED, Remedies, Remedy
from relaycore.proxy.healing.remedy_search import Refusal, RemedySearch, Resend, TryRemedies
from relaycore.proxy.turn.attempt import Completed, Cut, Outcome, Refused, Unreachable

MAX_ATTEMPTS = 10
MAX_EXTRA_ANSWERS = 2
"""How many answers the relay may add to those that the client would have paid for without it."""
AS_TRANSCRIPT = Remedy(TRANSCRIPT, "the summary from a transcript", "turn")

_WAITS = (0.5, 1, 2, 4, 8, 8)
_SERVER_ERRORS_BEFORE_HEALING = 4
_REFUSALS_BEFORE_HEALING = 3
"""Used for an error that describes a server failure, but has no 5xx status."""
_LAST_CHANCE_SECONDS = 2
"""The wait before the request that decides whether an unexplained error lasts."""
_RECONNECT_SECONDS = 0.5, 5
"""The shortest and the longest pause between two tries to connect."""
_OUTAGE_SECONDS = 60
_WAIT_BEFORE_MOVING_SECONDS = 30
_WITHOUT_COMPACT = Remedy({"endpoints": []}, scope="channel")
_AS_RESPONSES = Remedy({"api": "responses"}, scope="turn")
_AS_CHAT = Remedy({"api": "chat"}, scope="channel")
_REFUSES_EVERYTHING = "refuses every request for this key and model"
_WHY_IT_MOVES = {Cause.KEY: "refused its key", Cause.ACCOUNT: "has no balance or quota left"}


class PastAttempt(NamedTuple):
    """An attempt that has ended, as plain values."""

    destination: Destination
    profile: Profile
    """With the lessons and remedies that were applied."""
    outcome: Outcome
    status: int
    recalled: Json
    """The request before repair."""
    sent: Json
    """The request after repair."""
    remedies: Remedies = ()
    endpoint: str = ""
    is_summary: bool = False
    lessons: TurnLessons = TurnLessons()

    @property
    def cause(self) -> Cause | None:
        """Why the upstream refused it, if it did."""
        return self.outcome.verdict.cause if isinstance(self.outcome, Refused) else None


class ControlResult(Enum):
    PASSED = "passed"
    REFUSED_ALIKE = "refused alike"
    INCONCLUSIVE = "inconclusive"


class ControlSample(NamedTuple):
    """Harmless content of one kind, which shows whether the upstream refuses that whole kind."""

    kind: str
    parts: tuple[Json, ...] = ()
    """Added to the control's message."""
    fields: Json = {}  # noqa: RUF012
    """Added to its body."""


class Move(NamedTuple):
    """Send the request to another target of its route."""

    destination: Destination
    why: str
    back_in: float | None = None
    """The seconds after which the thread may return."""
    wait: float = 0


class SendControl(NamedTuple):
    """Send a control request, and decide again with its result."""

    wait: float = 0
    sample: ControlSample | None = None


class Reconnect(NamedTuple):
    """Try the unreachable targets again, from the first. Attempts that reached nobody do not use up the budget."""

    attempts: int
    """How many attempts reached nobody: one for each target that was tried."""
    wait: float


class Finish(NamedTuple):
    wait: float = 0


class GiveUp(NamedTuple):
    shown: int
    """The index of the attempt whose error the client gets."""
    forbidden: Remedy | None = None
    """A remedy that would end the refusal, but lifts a restriction, so only the user may allow it."""
    is_final: bool = False
    """The client must not retry, since each retry would buy one more answer that the relay rejects."""
    wait: float = 0


type Step = Resend | TryRemedies | Move | SendControl | Reconnect | Finish | GiveUp


class RetryBudget(NamedTuple):
    attempts: int
    """How many more requests may be sent."""
    seconds: float
    """How much longer transient errors may be waited out."""

    def after(self, step: Step) -> "RetryBudget":
        if isinstance(step, Reconnect):
            return RetryBudget(self.attempts + step.attempts - 1, self.seconds)
        attempts = self.attempts if isinstance(step, SendControl) else self.attempts - 1
        return RetryBudget(attempts, self.seconds - step.wait)


class RetryContext(NamedTuple):
    """All that the policy knows besides the attempts and the budget."""

    others: Sequence[Destination]
    """The route's targets that have not been tried."""
    has_output: bool = False
    repairs: bool = True
    heals: bool = True
    is_established: bool = True
    """Its thread has been served before, and so keeps its target through an outage."""
    moves_in_an_outage: bool = False
    refreshes_login: bool = False
    """Whether the client's ChatGPT login is forwarded. Codex refreshes that token after a 401."""
    is_retry: bool = False
    """The client is sending a request again on which an earlier turn has given up."""
    has_tried_remedies: bool = False
    """Whether that earlier turn already tried remedies."""
    control: ControlResult | None = None
    """What a control request has shown about the last error. None until one has been sent."""
    is_control_newest: bool = False
    """No real request has followed that control yet."""
    extra_answers: int = 0
    """How many more answers have been paid for than the client would have asked for without the relay."""
    waits_for_network: bool = False
    outage_seconds: float = 0
    """How long the turn has been waiting for the network."""
    image_control: ControlResult | None = None
    """What a control with harmless images has shown about the last error."""
    may_be_billed: bool = False
    """The model may have worked for the last attempt."""
    fails_only_with_the_relay: bool = False
    """Whether the relay rejected the last answer, though the client would have accepted it without the relay."""
    is_codex: bool = False
    accepted: Json | None = None
    """The thread's last request that this model accepted."""
    own_ciphertexts: frozenset[str] = frozenset()
    """The ciphertexts that this account is known to have made."""

    @property
    def may_heal(self) -> bool:
        return self.heals and not self.has_tried_remedies


def next_steps(attempts: Sequence[PastAttempt], budget: RetryBudget, context: RetryContext) -> Iterator[Step]:
    """List the steps that may follow, the best first. The last can always be taken."""
    last = attempts[-1]
    if isinstance(last.outcome, Completed):
        yield Finish()
        return
    here = at_last_target(attempts)
    may_buy_another = context.extra_answers < MAX_EXTRA_ANSWERS or not context.may_be_billed
    if budget.attempts and may_buy_another and not context.has_output:
        match last.outcome:
            case Unreachable():
                if context.moves_in_an_outage or not context.is_established:
                    back_in = _OUTAGE_SECONDS if context.is_established else None
                    yield from (Move(other, "cannot be reached", back_in) for other in context.others)
            case Cut(_, kind):
                yield from _after_a_cut(kind, here, budget, context)
            case Refused(_, verdict):
                yield from _after_a_refusal(verdict, here, budget, context)
    if context.waits_for_network:
        yield from _wait_for_the_network(attempts, context)
    is_final = not may_buy_another and context.fails_only_with_the_relay
    yield GiveUp(len(attempts) - 1, is_final=True) if is_final else _giving_up(attempts, here, context)


def at_last_target(attempts: Sequence[PastAttempt]) -> list[PastAttempt]:
    return [one for one in attempts if one.destination == attempts[-1].destination]


def _wait_for_the_network(attempts: Sequence[PastAttempt], context: RetryContext) -> Iterator[Step]:
    failures = list(takewhile(lambda one: isinstance(one, Unreachable), (one.outcome for one in reversed(attempts))))
    if any(isinstance(one, Unreachable) and one.may_be_temporary for one in failures):
        shortest, longest = _RECONNECT_SECONDS
        yield Reconnect(len(failures), min(max(context.outage_seconds, shortest), longest))


def _after_a_cut(kind: str, here: list[PastAttempt], budget: RetryBudget, context: RetryContext) -> Iterator[Step]:
    last = here[-1]
    if kind == "no_summary":
        yield TryRemedies((*last.remedies, AS_TRANSCRIPT), WHEN_MEASURED)
        return
    cuts = sum(isinstance(one.outcome, Cut) for one in here)
    moves = [Move(other, "gave no answer", _OUTAGE_SECONDS) for other in context.others if context.moves_in_an_outage]
    # Only one more paid answer is allowed, and another target is likelier to give it.
    if context.extra_answers == MAX_EXTRA_ANSWERS - 1:
        yield from moves
    if kind != "silence":
        # A pooled connection may have been closed just as it was taken.
        wait = 0 if cuts == 1 and not last.status else _WAITS[min(cuts, len(_WAITS)) - 1]
        if wait <= max(budget.seconds, 0):
            yield Resend(last.remedies, wait)
    yield from moves


def confirmed_suspicion(attempts: Sequence[PastAttempt], control: ControlResult | None) -> Verdict | None:
    """Return what the last error's words hinted at, if the experiments so far have confirmed it."""
    last = attempts[-1]
    if not (isinstance(last.outcome, Refused) and (suspicion := last.outcome.verdict.suspicion)):
        return None
    is_repeated = _times_seen(attempts) > 1
    if suspicion.cause is Cause.OVERFLOW:
        is_confirmed = is_repeated and control is ControlResult.PASSED
    elif last.status == 429:  # A control proves nothing here: it may fit in what is left of a quota.
        is_confirmed = is_repeated
    else:
        is_confirmed = control is ControlResult.REFUSED_ALIKE
    return suspicion if is_confirmed else None


def _after_a_refusal(
    verdict: Verdict, here: list[PastAttempt], budget: RetryBudget, context: RetryContext
) -> Iterator[Step]:
    last, cause = here[-1], verdict.cause
    if verdict.suspicion:
        yield from _test_suspicion(verdict.suspicion, here, context)
    if cause is Cause.ACCOUNT or (cause is Cause.KEY and not context.refreshes_login):
        yield from (Move(other, _WHY_IT_MOVES[cause], verdict.wait) for other in context.others)
    elif cause in (Cause.BUSY, Cause.SERVER_ERROR):
        yield from _after_a_transient_error(verdict, here, budget, context)
    elif not context.repairs:
        return
    elif cause is Cause.OVERFLOW:
        yield from _for_an_overflow(verdict, here, context)
    elif cause is Cause.NO_ENDPOINT or (last.endpoint == "compact" and last.status in NO_ENDPOINT_STATUSES):
        yield from _for_a_missing_endpoint(here, context)
    elif cause is Cause.CIPHERTEXT:
        yield from _without_ciphertext(here, context)
    if cause in (Cause.REQUEST, Cause.CIPHERTEXT) and context.may_heal:
        yield from _heal(verdict, here, budget, context)
    elif context.repairs and (cause is Cause.REQUEST or (cause is Cause.OTHER and not verdict.is_understood)):
        yield from _find_who_is_at_fault(here, context)


def _test_suspicion(suspicion: Verdict, here: list[PastAttempt], context: RetryContext) -> Iterator[Step]:
    """List the experiments that `confirmed_suspicion` still needs."""
    last = here[-1]
    if last.status != 429 and context.control is None:
        yield SendControl()
    needs_repeat = context.control is ControlResult.PASSED if suspicion.cause is Cause.OVERFLOW else last.status == 429
    if needs_repeat and _times_seen(here) == 1 and not (context.is_retry and last.status == 429):
        yield Resend(last.remedies, _WAITS[0])


def _find_who_is_at_fault(here: list[PastAttempt], context: RetryContext) -> Iterator[Step]:
    """List the steps after a refusal for which no remedy will be tried."""
    last = here[-1]
    if context.is_retry or not (context.heals or context.others):
        return
    if context.control is None and last.status not in NO_ENDPOINT_STATUSES:
        yield SendControl(_WAITS[0])
    if context.control is ControlResult.REFUSED_ALIKE:
        yield from _when_all_is_refused(here, context)
    elif context.heals and _times_seen(here) == 1:
        yield Resend(last.remedies, _WAITS[0])


def _when_all_is_refused(here: list[PastAttempt], context: RetryContext) -> Iterator[Step]:
    """List the steps after a control got the same error, which shows that no remedy can help."""
    if here[-1].status not in NO_ENDPOINT_STATUSES:  # A wrong address is for the user to correct.
        yield from (Move(other, _REFUSES_EVERYTHING) for other in context.others)
    if _times_seen(here) == 1 and not context.is_retry:
        yield Resend(here[-1].remedies, _LAST_CHANCE_SECONDS)


def _heal(verdict: Verdict, here: list[PastAttempt], budget: RetryBudget, context: RetryContext) -> Iterator[Step]:
    last, search = here[-1], _search(here, budget, context)
    if context.control is ControlResult.REFUSED_ALIKE:
        if last.status < 500:
            yield from _when_all_is_refused(here, context)
        # Treat it as transient: a server that blames something the control lacks is failing, and may recover.
        if last.status >= 500 or (verdict.remedies and last.status != 401):
            yield from _after_a_transient_error(verdict, here, budget, context)
        return
    if last.status >= 500 and len(here) == 1:
        yield Resend(last.remedies, _WAITS[0])
    if context.control is None:
        # A lossless remedy costs no more than a control, and may end the turn.
        if _times_seen(here) == 1 or last.status >= 500:
            yield from search.lossless_named_steps()
        yield SendControl(_WAITS[0])
    yield from search.named_steps()
    if last.status >= 500 and not search.forbidden:
        yield from _after_a_transient_error(verdict, here, budget, context)
    elif last.status < 500 and last.status not in (401, 403, 404):
        yield from search.fallback_steps(may_lose=context.control is ControlResult.PASSED)


def _after_a_transient_error(
    verdict: Verdict, here: list[PastAttempt], budget: RetryBudget, context: RetryContext
) -> Iterator[Step]:
    """List the steps after a transient error: wait and retry, but first move or heal if the error has lasted."""
    # Retry without unproven remedies.
    remedies = _search(here, budget, context).proven
    failed = here if context.control is ControlResult.REFUSED_ALIKE else filter(_may_be_transient, here)
    failures = sum(1 for one in failed if one.remedies == remedies)
    backoff = _WAITS[min(max(failures, 1), len(_WAITS)) - 1]
    wait = max(verdict.wait or 0, backoff)
    can_wait = not context.is_retry and failures <= len(_WAITS) and budget.seconds >= wait
    back_in = max(wait, _OUTAGE_SECONDS)

    if context.moves_in_an_outage and (failures > 1 or not can_wait or wait > _WAIT_BEFORE_MOVING_SECONDS):
        why = "is overloaded or rate-limited" if verdict.cause is Cause.BUSY else "keeps failing"
        yield from (Move(other, why, back_in) for other in context.others)

    # A spent account has the same status as a rate limit, so an error that does not say which it is may be either.
    awaits_stated_time = bool(verdict.wait) and can_wait and failures == 1
    if not verdict.is_understood and context.others and context.repairs and not awaits_stated_time:
        if context.control is None:
            yield SendControl(min(_LAST_CHANCE_SECONDS, max(budget.seconds, 0)))
        elif context.control is ControlResult.REFUSED_ALIKE:
            yield from (Move(other, _REFUSES_EVERYTHING, back_in) for other in context.others)

    if verdict.cause is not Cause.BUSY and context.may_heal:
        yield from _heal_a_server_error(here, failures, can_wait, budget, context)
    if can_wait:
        yield Resend(remedies, wait)


def _heal_a_server_error(
    here: list[PastAttempt], failures: int, can_wait: bool, budget: RetryBudget, context: RetryContext
) -> Iterator[Step]:
    """List the remedies to try when the server keeps failing on this request, although it answers a control."""
    last = here[-1]
    is_5xx = last.status >= 500
    if can_wait and not last.lessons.guesses:
        has_lasted = failures >= (_SERVER_ERRORS_BEFORE_HEALING if is_5xx else _REFUSALS_BEFORE_HEALING)
    else:
        has_lasted = failures > 1 or context.is_retry
    if not has_lasted or context.control is ControlResult.REFUSED_ALIKE:
        return
    if context.control is None:
        yield SendControl()
    if context.control is ControlResult.PASSED and context.is_control_newest and not is_5xx:
        # The control may have passed because the errors have ended.
        yield Resend(_search(here, budget, context).proven)

    # A 5xx may be an outage that hits only large requests, so allow no loss, and reserve attempts for its retries.
    may_lose = not is_5xx and context.control is ControlResult.PASSED
    retries_left = len(_WAITS) + 1 - failures if can_wait and not may_lose else 0
    if budget.attempts <= retries_left:
        return
    search = _search(here, budget._replace(attempts=budget.attempts - retries_left), context)
    for step in (*search.named_steps(), *search.fallback_steps(may_lose)):
        if isinstance(step, TryRemedies) and (may_lose or not step.may_lose):
            yield step


def _times_seen(attempts: Sequence[PastAttempt]) -> int:
    """Count the attempts at the last one's target that got its error."""
    last = attempts[-1]
    assert isinstance(last.outcome, Refused)
    fingerprint = last.outcome.verdict.fingerprint
    here = (one.outcome for one in at_last_target(attempts))
    return sum(1 for one in here if isinstance(one, Refused) and one.verdict.fingerprint == fingerprint)


def _for_an_overflow(verdict: Verdict, here: list[PastAttempt], context: RetryContext) -> Iterator[Step]:
    last = here[-1]
    if context.heals:
        yield from (TryRemedies((*last.remedies, remedy), WHEN_NAMED) for remedy in verdict.remedies)
    if last.is_summary:
        size = last.profile.limits.history_bytes or max(
            text_bytes(input_items(body)) for body in (last.recalled, last.sent)
        )
        for remedy in (*overflow.shorter_history_remedies(verdict.token_counts, size), AS_TRANSCRIPT):
            yield TryRemedies((*last.remedies, remedy), WHEN_MEASURED)


def _for_a_missing_endpoint(here: list[PastAttempt], context: RetryContext) -> Iterator[Step]:
    last = here[-1]
    channel = last.destination.channel
    has_learned_chat = any("api" in one.remedy for one in last.lessons.applied)
    # If the endpoint has worked before, retry: a proxy may report it missing while the server behind it restarts.
    has_answered = last.lessons.endpoint_has_answered or has_learned_chat
    if has_answered and len(here) < _REFUSALS_BEFORE_HEALING and not context.is_retry:
        yield Resend(last.remedies, _WAITS[len(here) - 1])
    # A profile with its own URL describes a known server, so its protocol is not in doubt.
    is_unknown_server = channel.profile.url is None and not channel.states_api(last.destination.model)
    if last.endpoint == "compact":
        yield TryRemedies((*last.remedies, _WITHOUT_COMPACT), WHEN_NAMED)
    elif is_unknown_server and context.heals and last.profile.api == "responses":
        yield TryRemedies((*last.remedies, _AS_CHAT), WHEN_NAMED)
    elif is_unknown_server and has_learned_chat:
        yield TryRemedies((*last.remedies, _AS_RESPONSES), WHEN_NAMED)


def _without_ciphertext(here: list[PastAttempt], context: RetryContext) -> Iterator[Step]:
    """List steps that drop ciphertext: first what may be another account's, then, after a repeat, all of it."""
    first = here[0]
    sent = frozenset(ciphertexts_and_ids_in(input_items(first.sent))) if first.profile.takes_ciphertext else frozenset()
    kept = tuple(one for one in here[-1].remedies if not one.refused_ciphertexts)
    if doubtful := sent - context.own_ciphertexts:
        yield TryRemedies((*kept, Remedy({}, refused_ciphertexts=doubtful)), WHEN_MEASURED)
    if sent != doubtful:
        if sum(one.remedies == kept for one in here) < 2:
            yield Resend(kept, _WAITS[0])
        yield TryRemedies((*kept, Remedy({}, "without its own ciphertext", refused_ciphertexts=sent)), WHEN_MEASURED)


def _giving_up(attempts: Sequence[PastAttempt], here: list[PastAttempt], context: RetryContext) -> GiveUp:
    """Choose the client's error: the first, unless the last one tells it what to do (wait, compact or stop)."""
    last, newest, cause = attempts[-1], len(attempts) - 1, attempts[-1].cause
    if context.has_output:
        return GiveUp(newest)
    if cause is Cause.REQUEST and (forbidden := _search(here, RetryBudget(0, 0), context).forbidden):
        return GiveUp(newest, forbidden)
    is_of_the_target = context.control is ControlResult.REFUSED_ALIKE and not _is_transient(last)
    if is_of_the_target or cause in (Cause.KEY, Cause.ACCOUNT) or isinstance(last.outcome, Unreachable):
        has_moved = attempts[0].destination != last.destination
        return GiveUp(0 if has_moved else newest)
    if cause in (Cause.REQUEST, Cause.CIPHERTEXT, Cause.NO_ENDPOINT):
        is_lasting = [isinstance(one.outcome, Refused) and not _is_transient(one) for one in attempts]
        return GiveUp(is_lasting.index(True))
    return GiveUp(newest)


def is_refused_like(attempt: PastAttempt, last: PastAttempt) -> bool:
    """Whether `attempt` failed the way `last` did. A transient error counts only if that is what is being healed."""
    if not isinstance(attempt.outcome, Refused):
        return isinstance(last.outcome, Cut)
    return not _is_transient(attempt) or (attempt.cause is Cause.SERVER_ERROR and _is_transient(last))


def _is_transient(attempt: PastAttempt) -> bool:
    return attempt.cause in (Cause.BUSY, Cause.SERVER_ERROR)


def _may_be_transient(attempt: PastAttempt) -> bool:
    return _is_transient(attempt) or attempt.status >= 500


def _search(here: list[PastAttempt], budget: RetryBudget, context: RetryContext) -> RemedySearch:
    refusals = [
        Refusal(one.remedies, one.profile, one.sent, one.outcome.verdict, context.is_codex)
        for one in here
        if isinstance(one.outcome, Refused) and (one is here[-1] or one.cause is not Cause.BUSY)
    ]
    return RemedySearch(refusals, here[0].lessons.as_remedies(), context.accepted, budget.attempts)
