"""The real Codex, on a model whose window is smaller than Codex believes. Nobody tells it to compact."""

import json
import re
import uuid
from types import SimpleNamespace

import pytest

from relaycore.proxy.healing.lessons import LessonStore
from relaycore.sim import DeepSeek, GenericSimulator, Say, ScriptedCall, Server
from relaycore.sim.script import Rejection
from tests.build import request
from tests.harness import CLIENT_KEY, Codex, Relay, channels, until
from tests.threads.app_server import AppServer

STEPS = 6
ROOM = 6000
"""In tokens, beside Codex's own prompt. A step takes over a third of it."""


def worker(request):
    """Takes one step at a time, each with a long output, and carries its count through a summary."""
    done = max(map(int, re.findall(r"step-(\d+)-done", request.prompt)), default=0)
    last = json.dumps(request.body["input"][-1].get("content"))
    if "summary" in last and "So far" not in last:
        return Say(f"So far: step-{done}-done.")
    if done >= int(re.findall(r"work to (\d+)", request.prompt)[-1]):
        return Say("All done.")
    lines = 150 if "in small steps" in request.prompt else 1300
    command = f"seq 10000 {10_000 + lines}; echo step-$(({done} + 1))-done | tee -a steps"
    return Say(calls=[ScriptedCall("exec_command", {"cmd": command})])


class SmallWindow:
    def __init__(self, room=ROOM):
        self.room, self.window, self.overflows = room, None, 0

    def __call__(self, request):
        size = len(GenericSimulator().accept(request.body)) // 4
        self.window = self.window or size + self.room
        if size <= self.window:
            return GenericSimulator(worker)(request)
        self.overflows += 1
        words = f"This model's maximum context length is {self.window} tokens. However, you requested {size} tokens."
        return Rejection(words).reply()


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    with Server(GenericSimulator()) as server:
        settings = [
            *channels(deepseek=server.url),
            f"relay_channel=name=small kind=generic url={server.url}",
            "relay_route=small-*=small",
        ]
        with Relay(tmp_path_factory.mktemp("relay"), settings) as relay:
            yield server, relay


@pytest.fixture
def small(_shared):
    """With a model of its own, since its window is remembered."""
    server, relay = _shared
    server.upstream = SmallWindow()
    server.requests.clear()
    return SimpleNamespace(server=server, relay=relay, model=f"small-{uuid.uuid4().hex[:8]}")


def steps_of(codex):
    return [int(number) for number in re.findall(r"\d+", (codex.work / "steps").read_text())]


@pytest.mark.parametrize("built_in", [False, True], ids=["http, local", "socket, remote"])
def test_it_compacts_in_mid_turn_and_finishes(small, tmp_path, built_in):
    codex = Codex(tmp_path, small.relay.url, built_in=built_in)
    assert codex.run(small.model, f"work to {STEPS}") == 0, codex.output
    assert steps_of(codex) == list(range(1, STEPS + 1))
    assert "All done." in codex.output
    assert "no longer fits" in codex.output
    assert not any("no longer fits" in seen.prompt for seen in small.server.requests)
    counted = sum(len(seen.prompt) // 4 for seen in small.server.requests)
    spent = json.loads(codex.output.splitlines()[-1])["usage"]["input_tokens"]
    assert 0 < spent <= counted
    until(lambda: sum(one.input_tokens for one in small.relay.entries() if one.client_model == small.model) == counted)


@pytest.mark.slow
def test_a_window_is_remembered_so_that_the_thread_then_compacts_in_time(small, tmp_path):
    small.server.upstream = SmallWindow(room=2500)
    codex = Codex(tmp_path, small.relay.url)
    assert codex.run(small.model, "work to 16 in small steps") == 0, codex.output
    assert steps_of(codex) == list(range(1, 17))
    last_window = int(small.server.requests[-1].headers["x-codex-window-id"].rpartition(":")[2])
    assert codex.output.count("no longer fits") == 1
    assert last_window >= 2


@pytest.mark.slow
@pytest.mark.parametrize("room", [-1000, 2500], ids=["nothing fitted", "a few steps fitted"])
def test_codex_stops_compacting_once_the_servers_context_is_enlarged(small, tmp_path, room):
    def windows():
        return [
            one.window for one in LessonStore(small.relay.home).all() if one.model == small.model and not one.thread
        ]

    small.server.upstream = upstream = SmallWindow(room)
    for name in ("first", "second"):
        Codex(tmp_path / name, small.relay.url).run(small.model, "work to 2")
    assert windows() == [upstream.window]

    upstream.window *= 10
    small.server.requests.clear()
    codex = Codex(tmp_path / "third", small.relay.url)
    assert codex.run(small.model, "work to 9 in small steps") == 0, codex.output
    assert steps_of(codex) == list(range(1, 10))
    assert {seen.headers["x-codex-window-id"].rpartition(":")[2] for seen in small.server.requests} == {"0"}
    assert windows() == []


def test_a_resumed_turn_compacts_at_its_start(small, tmp_path):
    codex = Codex(tmp_path, small.relay.url)
    assert codex.run(small.model, "work to 2") == 0
    assert small.server.upstream.overflows == 0
    assert codex.run(small.model, "work to 3. " + "Take care. " * 900, resume=True) == 0, codex.output
    assert steps_of(codex) == [1, 2, 3]
    assert small.server.upstream.overflows > 0


@pytest.mark.slow
def test_the_app_server_compacts_too(small, tmp_path):
    codex = Codex(tmp_path, small.relay.url, built_in=True)
    (codex.home / "auth.json").write_text(json.dumps({"OPENAI_API_KEY": CLIENT_KEY}))
    with AppServer(codex) as app:
        app.turn(app.ask("thread/start", model=small.model)["thread"]["id"], f"work to {STEPS}")
    assert steps_of(codex) == list(range(1, STEPS + 1))


@pytest.mark.slow
def test_it_compacts_on_deepseeks_own_converter(small, tmp_path):
    codex = Codex(tmp_path, small.relay.url, built_in=True)
    small.server.upstream = upstream = DeepSeek(worker)
    assert codex.run("deepseek-flash", "work to 0") == 0
    upstream.context_tokens = len(small.server.requests[0].prompt) // 4 + ROOM
    assert codex.run("deepseek-flash", f"work to {STEPS}", resume=True) == 0, codex.output
    assert steps_of(codex) == list(range(1, STEPS + 1))
    assert "no longer fits" in codex.output


def test_a_prompt_that_can_never_fit_fails_at_once(small, tmp_path):
    small.server.upstream = SmallWindow(room=-1000)
    codex = Codex(tmp_path, small.relay.url)
    assert codex.run(small.model, "work to 1") == 1
    assert "ran out of room" in codex.output
    assert len(small.server.requests) == 1


def test_another_client_gets_the_error(small):
    small.server.upstream = SmallWindow(room=-1)
    reply = small.relay.post(request("U A U", small.model))
    assert reply.status_code == 400
    assert reply.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "usage",
    [
        '"usage": {"input_tokens": 0, "output_tokens": 9, "total_tokens": 9}',
        pytest.param('"usage": null', marks=pytest.mark.slow),
    ],
)
def test_it_compacts_in_time_where_the_upstream_counts_nothing(small, tmp_path, usage):
    def uncounted(request):
        reply = GenericSimulator(worker)(request)
        reply.chunks = [re.sub(rb'"usage": \{.*?\}', usage.encode(), chunk) for chunk in reply.chunks]
        return reply

    small.server.upstream = uncounted
    codex = Codex(tmp_path, small.relay.url, config="model_auto_compact_token_limit = 1000000")
    assert codex.run(small.model, "work to 0") == 0
    limit = len(small.server.requests[0].prompt) // 4 + ROOM
    path = codex.home / "config.toml"
    path.write_text(path.read_text().replace("1000000", str(limit)))
    assert codex.run(small.model, f"work to {STEPS}", resume=True) == 0, codex.output
    assert steps_of(codex) == list(range(1, STEPS + 1))
    assert max(len(seen.prompt) // 4 for seen in small.server.requests) < limit + ROOM
