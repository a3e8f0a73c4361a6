"""What a relay remembers must never change what it sends, and what a client was told must stay true."""

import asyncio
import json
import random
import threading
import uuid

import pytest

from relaycore.config.settings import load_settings
from relaycore.core.wire.items import without
from relaycore.proxy.turn import Engine, TurnRunner
from relaycore.proxy.turn.ports import IncomingRequest
from relaycore.sim import DeepSeek, OpenAI, Reply, Request, Say, ScriptedCall
from tests.build import FLASH, PRO, SHELL, WAIT, call, for_deepseek, output, reasoning, request, user
from tests.harness import KEYS, Relay, channels, events_of
from tests.healing.in_process import run_turn

SSE = {"content-type": "text/event-stream"}


def evolved(chance, body, answer):
    """What a client might send next."""
    items, step = body["input"], chance.choice(["go on"] * 5 + ["again", "again", "rewind", "edit", "switch", "tool"])
    if step == "again":
        return body
    if step == "rewind":
        return {**body, "input": items[: chance.randrange(1, len(items) + 1)]}
    if step == "edit":
        at = chance.randrange(len(items))
        return {**body, "input": [*items[:at], {**items[at], "mark": chance.choice([1, True, 1.0])}, *items[at + 1 :]]}
    kept = answer if chance.random() < 0.3 else [without(item, "id") for item in answer if item["type"] != "reasoning"]
    replies = [output(item["call_id"]) for item in answer if "call_id" in item] or [user("Again.")]
    changed = {"switch": {"model": chance.choice([FLASH, PRO, "gpt-5.5"])}, "tool": {"tools": [SHELL, WAIT]}}
    return {**body, "input": [*items, *kept, *replies], **changed.get(step, {})}


@pytest.mark.parametrize("seed", range(8))
def test_a_warm_relay_sends_what_a_cold_one_does(tmp_path, seed):
    chance, settings = random.Random(seed), load_settings(None, [f"relay_home={tmp_path}", *channels()])

    def model(_):
        calls = [ScriptedCall("shell", {})] * (chance.random() < 0.3)
        return Say("Done.", calls, reasoning=f"Thought {chance.random()}.")

    async def converse():
        warm, body, deepseek, openai = Engine(settings, KEYS), request("U"), DeepSeek(model), OpenAI(model)
        for _ in range(40):
            cold = Engine(settings, KEYS)
            headers = {"authorization": "Bearer sk-bench", "thread-id": "t", "originator": "codex"}
            runner = TurnRunner(cold, IncomingRequest(headers, json.dumps(body, separators=(",", ":")).encode()))
            await runner.prepare()
            afresh = runner.turn
            cold.history.close()
            done = await run_turn(warm, openai if "gpt" in body["model"] else deepseek, body)
            assert [(one.raw, one.status) for one in done.sent] == [(afresh.attempt.post.content, 200)]
            body = evolved(chance, body, done.turn.attempt.answer.items)
        warm.history.close()

    asyncio.run(converse())


def test_a_regenerated_answer_gets_its_own_reasoning_back(world):
    thoughts = iter(["abandoned", "chosen", "", "", ""])
    world.deepseek.upstream = DeepSeek(lambda _: Say("Done.", reasoning=next(thoughts) or "later"))
    thread, said = str(uuid.uuid4()), {"role": "assistant", "content": "Done."}
    for items in ([user()], [user()], [user(), said, user("And?")]):
        assert world.relay.post(request(items), thread).status_code == 200
    assert "chosen" in world.deepseek.requests[-1].prompt


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_integers_beyond_64_bits_stay_whole_in_a_repaired_request(world, separators):
    thread, large = str(uuid.uuid4()), 123456789012345678901234567890
    tool = {**SHELL, "parameters": {"type": "object", "properties": {"n": {"type": "integer", "maximum": large}}}}
    items = [user(), call(count=large + 1), output()]
    for more in ([], [reasoning(), call("c2", count=-large), output("c2")]):
        raw = json.dumps(request(items + more, tools=[tool]), separators=separators).encode()
        assert world.relay.post(raw, thread).status_code == 200
    sent = world.deepseek.requests[-1].body
    assert [item["count"] for item in sent["input"] if "count" in item] == [large + 1, -large]
    assert sent["tools"] == [tool]


@pytest.mark.parametrize("headers", [SSE, {"content-type": "application/json"}])
def test_a_json_error_under_a_200_keeps_its_message(world, headers):
    said = {"error": {"message": "The night shift is overloaded.", "code": "server_error"}}
    world.deepseek.upstream = lambda _: Reply(200, [json.dumps(said, indent=1).encode()], headers)
    last = events_of(world.relay.post(request("U", stream=True)))[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"] == said["error"]


def test_a_broken_event_ends_the_upstream_request(world):
    frames, hung_up = DeepSeek()(Request(for_deepseek(request("U", stream=True)).body)).chunks, threading.Event()

    def endless():
        try:
            yield from [*frames[:5], b'data: {"type": "response.in_progress", "response": 7}\n\n']
            while not hung_up.wait(0.01):
                yield b": still billing\n\n"
        finally:
            hung_up.set()

    world.deepseek.upstream = lambda _: Reply(200, endless())
    assert events_of(world.relay.post(request("U", stream=True)))[-1]["type"] == "response.failed"
    assert hung_up.wait(10)


def test_an_id_resolves_from_another_relay_and_after_a_kill(world, tmp_path):
    def turn(relay, number, previous):
        body = request([user(f"say {number}.")], stream=True, previous_response_id=previous)
        with relay.http.stream("POST", "/v1/responses", json=body) as response:
            assert response.status_code == 200
            ending = next(line for line in response.iter_lines() if '"response.completed"' in line)
        return events_of(ending)[0]["response"]["id"]

    other = Relay(tmp_path / "other", [*world.settings, f"relay_home={world.relay.home}"])
    other.command.remove(f"relay_home={other.home}")
    other.command.remove("--set")
    with other:
        previous = None
        for number in range(30):
            previous = turn((world.relay, other)[number % 2], number, previous)
        other.process.kill()
    turn(world.relay, 30, previous)
    assert all(world.deepseek.requests[-1].prompt.count(f"say {number}.") == 1 for number in range(31))
