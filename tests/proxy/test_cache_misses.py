"""The notice of a thread that keeps missing the cache, and the misses that need none."""

import json

import pytest

from relaycore.proxy.turn.threads import CacheMisses
from relaycore.sim.script import chunk_stream
from tests.build import history, request, target_for, user
from tests.healing.in_process import InProcess, notices_in

CLAUDE = "anthropic/claude-sonnet-5.5"


def notices(folder, model=CLAUDE, cached=lambda turn: 0, tokens=20_000, fields=lambda turn: {}, kind="generic"):
    """The notices of misses in seven turns of one thread. A `cached` of None reports no such count."""
    relay, told = InProcess(folder, f"{kind} api=chat"), []
    for turn in range(7):
        usage = {"prompt_tokens": tokens + turn, "completion_tokens": 1}
        if cached(turn) is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached(turn)}
        chunk = {"choices": [{"index": 0, "delta": {"content": "Done."}, "finish_reason": "stop"}], "usage": usage}
        body = request(history("U" + " A U" * turn), model, stream=True) | fields(turn)
        done = relay.ask(body, lambda _, chunk=chunk: chunk_stream([chunk]))
        assert done.is_answered
        told += [text for text in notices_in(done) if "missed its cache" in text]
    return told


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"cached": lambda turn: None},
        {"cached": lambda turn: 3000},
        {"model": "deepseek-flash", "kind": "deepseek"},
        {"model": "unknown", "cached": lambda turn: 20_000 * (turn == 1)},
    ],
    ids=["Claude", "Claude, no counts", "only the instructions hit", "DeepSeek", "a model that has hit before"],
)
def test_the_user_is_told_once(tmp_path, case):
    assert len(notices(tmp_path, **case)) == 1


@pytest.mark.parametrize(
    "case",
    [
        {"cached": lambda turn: 19_000 * bool(turn)},
        {"cached": lambda turn: 19_000 * (turn % 3 == 0)},
        {"tokens": 3000},
        {"model": "unknown"},
        {"model": "unknown", "cached": lambda turn: None},
        {"fields": lambda turn: {"model": f"claude-{turn // 3}"}},
        {"fields": lambda turn: {"input": [user(json.dumps(["summary", turn]))]}},
        {"fields": lambda turn: {"reasoning": {"effort": ("low", "high")[turn % 2]}}},
    ],
    ids=["hits", "stray misses", "short", "no known cache", "no counts", "switches", "compactions", "efforts"],
)
def test_other_misses_raise_no_alarm(tmp_path, case):
    assert notices(tmp_path, **case) == []


@pytest.mark.parametrize(("pause", "is_told"), [(60, True), (400, False)])
def test_a_miss_counts_only_within_the_life_of_the_cache(pause, is_told):
    misses = CacheMisses()
    for turn in range(5):
        misses.note("here", turn * pause, 20_000, 0, is_broken=False)
    assert bool(misses.warning(target_for("generic", CLAUDE), "Claude")) == is_told
