"""The policy by itself: plain attempts in, steps out."""

import pytest

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.routes import Destination
from relaycore.core.wire.errors import ApiError
from relaycore.profiles import Profile
from relaycore.proxy.healing.classify import Cause, Verdict
from relaycore.proxy.healing.remedy import Remedy
from relaycore.proxy.healing.remedy_search import Resend, TryRemedies
from relaycore.proxy.turn.attempt import Completed, Cut, Refused, Unreachable
from relaycore.proxy.turn.policy import (
    ControlResult,
    Finish,
    GiveUp,
    Move,
    PastAttempt,
    Reconnect,
    RetryBudget,
    RetryContext,
    SendControl,
    confirmed_suspicion,
    next_steps,
)

PROFILE = Profile(name="plain")
FIRST, SECOND = (Destination(Channel(name, PROFILE, "http://127.0.0.1:9"), "m") for name in ("first", "second"))
BODY = {"model": "m", "input": [{"role": "user", "content": "Hello"}]}
ERROR = ApiError("code", "words")
PLENTY = RetryBudget(attempts=9, seconds=60)
PASSED, REFUSED_ALIKE = ControlResult.PASSED, ControlResult.REFUSED_ALIKE


def attempt(outcome, status):
    return PastAttempt(FIRST, PROFILE, outcome, status, BODY, BODY)


def refused(status, cause, **verdict):
    return attempt(Refused(ERROR, Verdict(cause, fingerprint=cause.name, **verdict)), status)


def at_second(one):
    return one._replace(destination=SECOND)


def case(name, attempts, step, budget=PLENTY, others=(), **context):
    return pytest.param(attempts, budget, RetryContext(others, **context), step, id=name)


AWAY = attempt(Unreachable(ERROR, may_be_temporary=True), 0)
CLOSED, CUT = attempt(Cut(ERROR, "connection"), 0), attempt(Cut(ERROR, "cut"), 200)
BAD_KEY, BUSY, FAILING = refused(401, Cause.KEY), refused(429, Cause.BUSY), refused(500, Cause.SERVER_ERROR)
UNEXPLAINED = refused(400, Cause.REQUEST)
SUSPECT = refused(400, Cause.REQUEST, suspicion=Verdict(Cause.OVERFLOW))

CASES = [
    case("an answer", [attempt(Completed(), 200)], Finish()),
    case("no requests left", [BUSY], GiveUp(0), RetryBudget(0, 60)),
    case("output has gone out", [CUT], GiveUp(0), has_output=True),
    case("a stale pooled connection", [CLOSED], Resend((), 0)),
    case("a cut stream", [CUT], Resend((), 0.5)),
    case("a silent upstream", [attempt(Cut(ERROR, "silence"), 200)], GiveUp(0)),
    case("enough answers bought", [CUT], GiveUp(0), extra_answers=2, may_be_billed=True),
    case(
        "enough answers bought that only the relay rejects",
        [CUT],
        GiveUp(0, is_final=True),
        extra_answers=2,
        may_be_billed=True,
        fails_only_with_the_relay=True,
    ),
    case("unreachable", [AWAY], GiveUp(0), others=[SECOND]),
    case("unreachable, new thread", [AWAY], Move(SECOND, "cannot be reached"), others=[SECOND], is_established=False),
    case("unreachable, may wait", [AWAY], Reconnect(1, 0.5), waits_for_network=True),
    case("a long outage of both", [AWAY, at_second(AWAY)], Reconnect(2, 5), waits_for_network=True, outage_seconds=99),
    case("a bad key", [BAD_KEY], Move(SECOND, "refused its key"), others=[SECOND]),
    case("a login that Codex refreshes", [BAD_KEY], GiveUp(0), others=[SECOND], refreshes_login=True),
    case("two bad keys show the first", [BAD_KEY, at_second(BAD_KEY)], GiveUp(0)),
    case("a rate limit backs off", [BUSY] * 3, Resend((), 2)),
    case("a stated wait", [refused(429, Cause.BUSY, wait=7)], Resend((), 7)),
    case("a stated wait past the budget", [refused(429, Cause.BUSY, wait=61)], GiveUp(0)),
    case("the client's retry is not waited out", [BUSY], GiveUp(0), is_retry=True),
    case("a server error", [FAILING], Resend((), 0.5)),
    case("a server error that lasts", [FAILING] * 4, SendControl()),
    case("failover", [FAILING] * 2, Move(SECOND, "keeps failing", 60), others=[SECOND], moves_in_an_outage=True),
    case(
        "failover does not sit out a long wait",
        [refused(429, Cause.BUSY, wait=45)],
        Move(SECOND, "is overloaded or rate-limited", 60),
        others=[SECOND],
        moves_in_an_outage=True,
    ),
    case("an unexplained refusal", [UNEXPLAINED], SendControl(0.5)),
    case(
        "a control refused alike",
        [UNEXPLAINED],
        Move(SECOND, "refuses every request for this key and model"),
        others=[SECOND],
        control=REFUSED_ALIKE,
    ),
    case("a control refused alike, no other target", [UNEXPLAINED], Resend((), 2), control=REFUSED_ALIKE),
    case("the first lasting error is shown", [BUSY, UNEXPLAINED, UNEXPLAINED], GiveUp(1), RetryBudget(0, 0)),
    case("repair is off", [UNEXPLAINED], GiveUp(0), repairs=False, heals=False),
    case("moderation", [refused(400, Cause.MODERATION)], GiveUp(0), others=[SECOND]),
    case("a hint of an overflow", [SUSPECT], SendControl()),
    case("a hint of an overflow, control passed", [SUSPECT], Resend((), 0.5), control=PASSED),
]


@pytest.mark.parametrize(("attempts", "budget", "context", "step"), CASES)
def test_the_best_step(attempts, budget, context, step):
    best = next(next_steps(attempts, budget, context))
    assert type(best) is type(step)
    assert best == step


def test_a_missing_compaction_endpoint_is_done_without():
    best = next(next_steps([refused(404, Cause.NO_ENDPOINT)._replace(endpoint="compact")], PLENTY, RetryContext(())))
    assert isinstance(best, TryRemedies)
    assert best.remedies == (Remedy({"endpoints": []}, scope="channel"),)


@pytest.mark.parametrize(
    ("times", "control", "is_confirmed"), [(2, PASSED, True), (1, PASSED, False), (2, REFUSED_ALIKE, False)]
)
def test_a_hint_of_an_overflow_needs_a_repeat_and_a_control_that_passes(times, control, is_confirmed):
    assert (confirmed_suspicion([SUSPECT] * times, control) is not None) is is_confirmed
