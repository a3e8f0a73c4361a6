"""The real Codex, with its retries off, finishes the pelican task whatever stands in its way."""

import dataclasses
import json

import pytest

from relaycore.setup.codex import acceptance_task as task
from relaycore.sim import DeepSeek, GenericSimulator, OpenAI, Say, ScriptedCall
from tests.harness import Codex
from tests.healing.upstreams import error, refusing, statuses
from tests.models import PAGE, pelican, shell

NO_RETRIES = "request_max_retries = 0\nstream_max_retries = 0\n"


def draw(world, folder, model, provider=NO_RETRIES, config=""):
    codex = Codex(folder, world.relay.url, config=config, provider=provider)
    assert codex.run(model, task.TASK) == 0, codex.output
    assert (codex.work / task.FILE).read_text() == PAGE
    assert "The pelican rides." in codex.output
    return codex


@pytest.mark.parametrize("model", ["generic/gpt-6.1-sol", "generic/gpt-5.5"], ids=["code mode", "classic"])
def test_on_the_strict_generic_simulator(world, tmp_path, model):
    world.generic.upstream = GenericSimulator(pelican)
    draw(world, tmp_path, model)
    assert statuses(world.generic) == [200] * 4
    assert ("functions_exec" in world.generic.requests[0].prompt) == ("sol" in model)


def test_past_two_unknown_refusals(world, tmp_path):
    behind = refusing("client_metadata", error(""), DeepSeek(pelican))
    world.deepseek.upstream = refusing("prompt_cache_key", error('json: unknown field "prompt_cache_key"'), behind)
    draw(world, tmp_path, "ds/gpt-6.1-sol")
    assert statuses(world.deepseek).count(200) == 4
    assert statuses(world.deepseek)[-3:] == [200] * 3, "the second turn has confirmed the guess"


def test_past_a_402_and_the_user_sees_who_answers(world, tmp_path):
    world.openai.upstream, world.deepseek.upstream = (
        lambda _: error("Insufficient Balance", 402),
        DeepSeek(pelican),
    )
    codex = draw(world, tmp_path, "gpt-5.5")
    assert statuses(world.openai) == [402]
    assert statuses(world.deepseek) == [200] * 4
    shown = [json.loads(line)["item"] for line in codex.output.splitlines() if '"agent_message"' in line]
    assert "deepseek:deepseek-flash is answering" in shown[0]["text"]
    assert not any("is answering" in seen.prompt for seen in world.deepseek.requests)


def with_first_answer(world, upstream, first, edit=lambda frame: frame):
    """The upstream begins with an answer that would poison the thread."""
    server, simulator = getattr(world, upstream), {"openai": OpenAI, "generic": GenericSimulator}[upstream]()

    def answer(seen):
        is_first = len(server.requests) == 1
        simulator.script = (lambda _: first) if is_first else pelican
        reply = simulator(seen)
        return dataclasses.replace(reply, chunks=[edit(frame) for frame in reply.chunks]) if is_first else reply

    server.upstream = answer
    return server


def test_after_calls_with_bad_names_and_long_arguments(world, tmp_path):
    calls = [ScriptedCall("files.read", {}), ScriptedCall("", {}), ScriptedCall("nothing", {"x": " " * 1_100_000})]
    server = with_first_answer(world, "openai", Say(calls=calls))
    draw(
        world,
        tmp_path,
        "gpt-6.1-sol",
        config="model_auto_compact_token_limit = 9000000\nmodel_context_window = 10000000",
    )
    assert set(statuses(server)) == {200}


def test_after_a_message_that_is_closed_twice(world, tmp_path):
    def twice(frame):
        return frame * 2 if b"output_item.done" in frame and b'"message"' in frame else frame

    server = with_first_answer(world, "openai", Say("Twice.", [ScriptedCall("nothing", {})]), twice)
    draw(world, tmp_path, "gpt-6.1-sol")
    assert set(statuses(server)) == {200}
    assert server.requests[1].prompt.count("Twice.") == 1


def test_after_cut_arguments_and_with_empty_counts(world, tmp_path):
    def damaged(frame):
        return frame.replace(b'/tmp\\"}', b"/tm").replace(b'"usage": {', b'"usage": {"output_tokens_details": {}, ')

    server = with_first_answer(world, "generic", Say(calls=[ScriptedCall("exec_command", {"cmd": "ls /tmp"})]), damaged)
    draw(world, tmp_path, "generic/gpt-5.5", provider="stream_max_retries = 1")
    assert set(statuses(server)) == {200}
    assert "ls /tm" not in server.requests[-1].prompt


def test_an_answer_of_reasoning_alone_is_asked_for_again(world, tmp_path):
    server = with_first_answer(world, "generic", Say())
    draw(world, tmp_path, "generic/gpt-5.5", provider="stream_max_retries = 1")
    assert len(server.requests) == 5


def test_past_a_compaction_that_overflows(world, tmp_path):
    def model(seen):
        if "replaced by your summary" in seen.prompt or "compaction" in seen.headers.get("x-codex-turn-metadata", ""):
            return Say("The logs were read.")
        if "The logs were read." in seen.prompt:
            return pelican(seen)
        return Say(calls=[shell(seen, f"seq {number}00000 {number}04000") for number in range(1, 9)])

    world.deepseek.upstream = DeepSeek(model, context_tokens=30_000)
    draw(world, tmp_path, "ds/gpt-5.5", config="model_auto_compact_token_limit = 28000")
    assert statuses(world.deepseek)[:2] == [200, 400]
