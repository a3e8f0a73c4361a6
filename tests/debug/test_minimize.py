import json
import re
import signal
import subprocess
import sys
import time
import uuid

import pytest

from relaycore.sim import DeepSeek, Reply
from relaycore.sim.script import Rejection
from tests.build import capture, history, request, row_of
from tests.harness import KEYS, as_flags, clean_environment, relaycore, until


def long_thread(bad_round, at):
    rounds = [f"R C{number} O{number}" for number in range(199)]
    rounds.insert(at, bad_round)
    lite = capture("lite_first")["body"]
    return {**lite, "model": "deepseek-flash", "input": lite["input"] + history(" ".join(rounds))}


@pytest.fixture
def minimize(world, tmp_path):
    def arguments(body, *flags):
        (tmp_path / "in.json").write_text(json.dumps(body))
        settings = as_flags([f"relay_home={tmp_path}", *world.settings])
        return ["minimize", str(tmp_path / "in.json"), "-o", str(tmp_path / "out.json"), *flags, *settings]

    def run(body, *flags):
        return relaycore(*arguments(body, *flags), env=clean_environment(**KEYS))

    run.arguments, run.result = arguments, lambda: json.loads((tmp_path / "out.json").read_text())
    return run


@pytest.mark.parametrize("at", [0, 77, 199])
def test_one_bad_round_among_600_items(world, minimize, at):
    result = minimize(long_thread("R Cx Cy Cz A Oz Ox Oy", at), "--raw")
    assert result.returncode == 0, result.stderr
    assert "at most 99 requests" in result.stderr.splitlines()[0], result.stderr
    assert len(world.deepseek.requests) < 100
    assert re.fullmatch(r"R C(.) A O\1", row_of(minimize.result()["input"]))
    with pytest.raises(Rejection, match="No tool output found for tool call"):
        DeepSeek().accept(minimize.result())


def planted_rule(body):
    if any("forbidden" in str(item.get("output")) for item in body["input"]):
        raise Rejection(f"Something went wrong. (request_id: {uuid.uuid4()})")


def test_a_rule_that_repair_does_not_know_is_found(world, minimize):
    world.deepseek.upstream = DeepSeek(check=planted_rule)
    body = long_thread("R Cx Ox", 120)
    next(item for item in body["input"] if item.get("call_id") == "cx" and "output" in item)["output"] = (
        "a forbidden word"
    )
    assert minimize(body).returncode == 0
    smallest = minimize.result()
    assert row_of(smallest["input"]) == "Cx Ox"
    assert smallest["input"][-1]["output"] == "forbidden"
    assert set(smallest) == {"model", "stream", "input"}


def test_it_shrinks_tools_down_to_the_keyword(minimize):
    body = capture("unknown_first")["body"]
    body["tools"][3]["parameters"]["properties"]["extra"] = {"description": "d", "type": "float"}
    assert minimize(body, "--raw", "--offline").returncode == 0
    (tool,) = minimize.result()["tools"]
    assert tool["parameters"] == {"type": "object", "properties": {"extra": {"type": "float"}}}


def test_an_accepted_request_is_dropped_at_once_and_not_shrunk(world, minimize):
    def slow(seen):
        frames = DeepSeek()(seen).chunks
        return Reply(200, (frame for frame in frames if frame is not frames[-1] or time.sleep(200)))

    world.deepseek.upstream = slow
    result = minimize(request("U", stream=True))
    assert result.returncode == 1
    assert "is accepted" in result.stderr


def test_the_best_result_is_kept_when_interrupted_or_out_of_budget(world, minimize):
    body = long_thread("R Cx A Ox", 50)
    assert "budget is spent" in minimize(body, "--raw", "--budget", "6").stdout
    assert len(world.deepseek.requests) == 6
    world.deepseek.upstream = lambda seen: time.sleep(20 * (len(world.deepseek.requests) > 12)) or DeepSeek()(seen)
    command = [sys.executable, "-m", "relaycore", *minimize.arguments(body, "--raw")]
    with subprocess.Popen(command, env=clean_environment(**KEYS), stdout=subprocess.PIPE, text=True) as process:
        until(lambda: len(world.deepseek.requests) > 12)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.communicate(timeout=15)[0]
    assert 4 < len(minimize.result()["input"]) < 300
    with pytest.raises(Rejection):
        DeepSeek().accept(minimize.result())
