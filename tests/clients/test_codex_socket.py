"""The real Codex over WebSocket."""

import json
import re
from itertools import pairwise

import pytest

from relaycore.setup.codex import acceptance_task as task
from relaycore.sim import DeepSeek, OpenAI, Say, Server
from relaycore.sim.script import Rejection
from tests.clients.kinds import json_reply
from tests.clients.sockets import Stalling
from tests.errands import summarising
from tests.harness import Codex, Relay, log_in_with_chatgpt
from tests.models import PAGE, errand_runner, pelican
from tests.threads.app_server import AppServer

CHINESE = "鹈鹕骑自行车。" * 2000
# Only the turns of a socket reach the first hook with no body of their own.
WITNESS = """
import logging

def requestheaders(flow):
    if flow.request.method == "POST":
        logging.warning("came by %s", "socket" if flow.request.headers["content-length"] == "0" else "http")
"""


def watched_relay(folder, settings):
    (folder / "witness.py").write_text(WITNESS)
    return Relay(folder, settings, "-s", folder / "witness.py")


@pytest.fixture(scope="module")
def _watched(_shared_world, tmp_path_factory):
    with watched_relay(tmp_path_factory.mktemp("watched"), _shared_world.settings) as relay:
        yield relay


@pytest.fixture
def relay(_watched):
    """Every turn of the test must come over a socket."""
    start = len(_watched.log)
    yield _watched
    assert set(re.findall(r"came by (\w+)", _watched.log[start:])) == {"socket"}
    assert "Traceback" not in _watched.log


@pytest.mark.parametrize("model", ["ds/gpt-6.1-sol", "deepseek-flash"])
def test_codex_draws_the_pelican(world, relay, tmp_path, model):
    world.deepseek.upstream = DeepSeek(pelican)
    codex = Codex(tmp_path, relay.url, built_in=True)
    assert codex.run(model, task.TASK + CHINESE) == 0, codex.output
    assert (codex.work / task.FILE).read_text() == PAGE
    assert [seen.status for seen in world.deepseek.requests] == [200] * 4, "a prewarm is no request"
    prompts = [seen.prompt for seen in world.deepseek.requests]
    assert all(later.startswith(earlier) for earlier, later in pairwise(prompts))
    assert prompts[-1].count(CHINESE) == 1


def test_one_session_switches_models_and_compacts(world, relay, tmp_path):
    world.deepseek.upstream, world.openai.upstream = DeepSeek(summarising), OpenAI(errand_runner)
    codex = Codex(tmp_path, relay.url, built_in=True)
    with AppServer(codex) as server:
        thread = server.ask("thread/start", model="gpt-6.1-sol")["thread"]["id"]
        server.turn(thread, f"errand 1 {CHINESE}")
        server.turn(thread, "errand 2", model="ds/gpt-6.1-sol")
        assert all(text in world.deepseek.requests[-1].prompt for text in (CHINESE, "fact-111", "fact-222"))
        server.compact(thread)
        server.turn(thread, "errand 3")
    assert (codex.work / "errand-3").read_text() == "fact-333\n"
    assert {seen.status for seen in world.deepseek.requests + world.openai.requests} == {200}
    prompt = world.deepseek.requests[-1].prompt
    assert "So far: fact-111 fact-222." in prompt
    assert "Planning 2." not in prompt
    assert CHINESE in prompt


def test_a_message_typed_during_an_answer_interrupts_it(world, relay, tmp_path):
    upstream = world.deepseek.upstream = Stalling(lambda _: Say("A long speech."))
    upgrades = relay.log.count("<< 101")
    with AppServer(Codex(tmp_path, relay.url, built_in=True)) as server:
        thread = server.ask("thread/start", model="ds/gpt-6.1-sol")["thread"]["id"]
        turn = server.ask("turn/start", threadId=thread, input=[{"type": "text", "text": "set out"}])["turn"]["id"]
        assert upstream.has_stalled.wait(60)
        server.ask("turn/steer", threadId=thread, expectedTurnId=turn, input=[{"type": "text", "text": "turn left"}])
        assert upstream.was_closed.wait(20)
        assert [entry.ending for entry in relay.entries(thread, at_least=2)] == ["abandoned", "completed"]
    assert relay.log.count("<< 101") == upgrades + 1, "the socket outlives the interruption"
    prompt = world.deepseek.requests[-1].prompt
    assert [prompt.count(text) for text in ("set out", "A long speech.", "turn left")] == [1, 0, 1]


def test_with_the_option_off_codex_posts_the_same_turns_and_learns_the_same(world, relay, tmp_path):
    def backend(seen):
        reply = OpenAI(errand_runner, chatgpt=True)(seen)
        quota = {"primary-used-percent": "12.5", "primary-window-minutes": "300", "primary-reset-at": "4000000000"}
        quota |= {"credits-has-credits": "True", "credits-unlimited": "False", "credits-balance": "7"}
        reply.headers |= {f"x-codex-{name}": value for name, value in (quota | {"turn-state": "sticky"}).items()}
        return reply

    def run(url, name):
        codex = Codex(tmp_path / name, url, built_in=True)
        log_in_with_chatgpt(codex)
        world.chatgpt.requests.clear()
        assert codex.run("gpt-6.1-sol", "errand 1") == 0, codex.output
        (rollout,) = codex.home.glob("sessions/**/*.jsonl")
        payloads = [json.loads(line)["payload"] for line in rollout.read_text().splitlines()]
        last = [seen for seen in world.chatgpt.requests if seen.body][-1]
        turn = json.loads(last.headers["x-codex-turn-metadata"])
        return {
            "quota": [payload["rate_limits"] for payload in payloads if "rate_limits" in payload][-1],
            "headers": sorted(last.headers),
            "values": (last.headers["x-codex-turn-state"], last.headers["content-encoding"], turn["request_kind"]),
            "fields": (sorted(last.body), sorted(last.body["client_metadata"])),
            "items": [item["type"] for item in last.body["input"]],
        }

    world.chatgpt.upstream = backend
    over_socket = run(relay.url, "socket")
    assert over_socket["quota"]["primary"]["used_percent"] == 12.5
    with watched_relay(tmp_path, [*world.settings, "relay_websocket=false"]) as without_sockets:
        assert run(without_sockets.url, "http") == over_socket
    assert re.findall(r"<< (426)|came by (\w+)", without_sockets.log)[:2] == [("426", ""), ("", "http")]


def test_an_expired_login_is_refreshed_without_leaving_the_socket(world, relay, tmp_path):
    def backend(seen):
        if seen.headers["authorization"].endswith("expired"):
            return Rejection("The token has expired.", "token_expired", 401).reply()
        return OpenAI(chatgpt=True)(seen)

    world.chatgpt.upstream = backend
    with Server(backend) as issuer:
        codex = Codex(tmp_path, relay.url, built_in=True, CODEX_REFRESH_TOKEN_URL_OVERRIDE=f"{issuer.url}/token")
        log_in_with_chatgpt(codex)
        login = json.loads((codex.home / "auth.json").read_text())
        fresh = login["tokens"].copy()
        login["tokens"]["access_token"] += "expired"
        (codex.home / "auth.json").write_text(json.dumps(login))
        issuer.other_paths["POST", "/token"] = lambda _: json_reply(fresh)
        assert codex.run("gpt-6.1-sol", "hello") == 0, codex.output
    assert [seen.status for seen in world.chatgpt.requests if seen.body] == [401, 200]
