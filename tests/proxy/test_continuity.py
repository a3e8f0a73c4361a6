"""What the session log adds to a thread, through a real mitmdump."""

import json
import os
import sqlite3
import sysconfig
import uuid
from pathlib import Path

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relaycore.config.routing.credentials import ClientIdentity
from relaycore.proxy.history import compaction
from relaycore.sim import DeepSeek, OpenAI, Request, Say, ScriptedCall
from relaycore.sim.script import Rejection
from storage import Config, SessionLog, upkeep
from tests.build import SHELL, history, message, output, request, row_of, user
from tests.harness import CLIENT_KEY, KEYS, Relay, events_of, output_of, until
from tests.storage_log.turns import folder_bytes

CHATGPT = {"chatgpt-account-id": "acct-1"}
MODELS = ["deepseek-flash", "deepseek-v4-pro", "gpt-5.5", "second/x"]


def caller(request):
    return Say("Looking.", [ScriptedCall("shell", {"n": len(request.prompt)})], reasoning=f"Thought {uuid.uuid4()}.")


def sdk(relay, key=CLIENT_KEY, **options):
    return openai.OpenAI(api_key=key, base_url=f"{relay.url}/v1", max_retries=0, **options)


def log_of(relay):
    return SessionLog(Config(relay.home))


def step(relay, items, thread, model="deepseek-flash", **options):
    """One turn as Codex takes it: the whole history goes, and every call gets its result."""
    answer = relay.post(request(items, model, stream=True, store=False), thread, **options)
    said = output_of(answer)
    results = [output(item["call_id"], f"result {len(items)}") for item in said if "call_id" in item]
    return [*items, *said, *results], events_of(answer)[-1]["response"]["id"]


@pytest.mark.parametrize("headers", [{}, CHATGPT])
@pytest.mark.parametrize("first", MODELS[1:])
@pytest.mark.parametrize("second", MODELS[1:])
def test_the_sdk_chains_ids_in_every_direction(world, first, second, headers):
    gpt = world.chatgpt if headers else world.openai
    world.deepseek.upstream, world.openai.upstream = DeepSeek(caller), OpenAI(caller)
    world.chatgpt.upstream = OpenAI(caller, chatgpt=True)
    client = sdk(world.relay, default_headers=headers)
    answer = client.responses.create(model=first, input="the first question", instructions="old rules", tools=[SHELL])
    for number, (model, more) in enumerate([(second, {}), (first, {"instructions": "new rules"})]):
        result = [output(answer.output[-1].call_id, f"result {number}")]
        previous = answer.id
        answer = client.responses.create(
            model=model, previous_response_id=previous, input=result, tools=[SHELL], **more
        )
    seen = {"deepseek-v4-pro": world.deepseek, "gpt-5.5": gpt, "second/x": world.openai}[first].requests[-1]
    counts = [
        seen.prompt.count(text) for text in ("the first question", "result 0", "result 1", "new rules", "old rules")
    ]
    assert counts == [1, 1, 1, 1, 0]
    is_resolvable = first == second and (first == "second/x" or (first == "gpt-5.5" and not headers))
    assert seen.body.get("previous_response_id") == (previous if is_resolvable else None)


def test_an_id_works_after_a_restart_and_only_for_its_owner(world, tmp_path):
    with (
        Relay(tmp_path, world.settings) as relay,
        sdk(relay).responses.stream(model=MODELS[0], input="my secret", instructions="rules") as stream,
    ):
        known = stream.get_final_response().id
    with relay:
        sdk(relay).responses.create(model=MODELS[0], previous_response_id=known, input="and?")
        for key, unknown in (("sk-someone-else", known), (CLIENT_KEY, "resp_unknown")):
            with pytest.raises(
                openai.BadRequestError,
            ) as refusal:
                sdk(relay, key).responses.create(model=MODELS[0], previous_response_id=unknown, input="and?")
            assert refusal.value.code == "previous_response_not_found"
        assert relay.post(request("U", "gpt-5.5", previous_response_id="resp_unknown")).status_code == 400
    assert [(seen.prompt.count("my secret"), seen.prompt.count("rules")) for seen in world.deepseek.requests] == [
        (1, 1)
    ] * 2
    assert world.openai.requests[0].body["previous_response_id"] == "resp_unknown"


def test_a_chatgpt_login_keeps_its_threads_when_its_token_rotates(world):
    known = sdk(world.relay, "token-1", default_headers=CHATGPT).responses.create(model=MODELS[0], input="remember").id
    sdk(world.relay, "token-2", default_headers=CHATGPT).responses.create(
        model=MODELS[0], previous_response_id=known, input="?"
    )
    assert "remember" in world.deepseek.requests[-1].prompt


def test_retries_and_forks_branch_and_no_placeholder_is_stored(world, tmp_path):
    world.deepseek.upstream = DeepSeek(caller)
    with Relay(tmp_path, world.settings) as relay:
        one, first = step(relay, history("U C1 O1"), "t")
        _, second = step(relay, one, "t")
        two, retry = step(relay, one, "t")
        _, third = step(relay, [{name: value for name, value in item.items() if name != "id"} for item in two], "t")
        _, fork = step(relay, [*one, user("instead")], "fork")
    log = log_of(relay)
    parents = {name: log.header(None, name).parent_id for name in (first, second, retry, third, fork)}
    assert parents == {first: None, second: first, retry: first, third: retry, fork: first}
    stored = log.load(None, retry)
    assert stored.items == two[:-1]
    assert stored.pending_calls[0]["call_id"] == two[-1]["call_id"]
    assert " ph " in row_of(world.deepseek.requests[0].body["input"])


@pytest.mark.parametrize("emptied", [False, True])
def test_deepseeks_reasoning_is_put_back_only_in_its_own_thread(world, emptied):
    thread = str(uuid.uuid4())
    world.deepseek.upstream = DeepSeek(caller)
    items, _ = step(world.relay, [user()], thread)
    world.deepseek.upstream = DeepSeek(lambda _: Say("Done.", reasoning="Final thought."))
    items, _ = step(world.relay, items, thread)
    thoughts = [item["content"][0]["text"] for item in items if item["type"] == "reasoning"]
    hollow = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "gist"}]}
    items = [
        hollow if item["type"] == "reasoning" else item for item in items if emptied or item["type"] != "reasoning"
    ]
    for options, count in (
        ({"thread": thread}, 1),
        ({"thread": "other"}, 0),
        ({"thread": thread, "key": "sk-other"}, 0),
    ):
        step(world.relay, [*items, user()], **options)
        prompt = world.deepseek.requests[-1].prompt
        assert [prompt.count(thought) for thought in thoughts] == [count, count]
        assert ("gist" in prompt) == (emptied and not count)


def test_reasoning_is_not_repeated_when_a_client_parts_one_answer(world):
    world.deepseek.upstream = DeepSeek(
        lambda _: Say(calls=[ScriptedCall("shell", {}), ScriptedCall("shell", {})], reasoning="Both.")
    )
    thread = str(uuid.uuid4())
    (start, thought, one, two, first_result, second_result), _ = step(world.relay, [user()], thread)
    for kept in ([thought], []):
        step(world.relay, [start, *kept, one, first_result, two, second_result], thread)
        assert world.deepseek.requests[-1].prompt.count("Both.") == 1


@settings(max_examples=settings().max_examples // 8)
@given(st.lists(st.tuples(st.sampled_from(MODELS), st.sampled_from([False, False, True])), min_size=2, max_size=7))
def test_any_sequence_of_switches_and_compactions_is_accepted(world, legs):
    def model(request):
        facts = " ".join(fact for fact in ("result 1.",) if fact in request.prompt)
        return Say(f"We know: {facts}") if "your summary" in request.prompt else caller(request)

    world.deepseek.upstream, world.openai.upstream = DeepSeek(model), OpenAI(model)
    thread, items = str(uuid.uuid4()), [user("result 1.")]
    for name, compact in legs:
        if compact:
            items = [user("kept"), step(world.relay, [*items, {"type": "compaction_trigger"}], thread, name)[0][-1]]
        items, _ = step(world.relay, items, thread, name)
        own = [item["encrypted_content"] for item in items[-4:] if item["type"] == "reasoning"]
    step(world.relay, items, thread, legs[-1][0])
    last = (world.deepseek if legs[-1][0].startswith("deepseek") else world.openai).requests[-1]
    assert own[0] in last.raw.decode(), "an upstream gets its own reasoning back"
    assert {seen.status for seen in (*world.deepseek.requests, *world.openai.requests)} == {200}
    assert "cannot read" not in last.prompt
    assert "result 1." in last.prompt or '"compaction"' in last.prompt


def test_a_rejection_of_ciphertext_is_retried_without_it_and_never_loops(world):
    world.openai.upstream = lambda _: Rejection(
        "The upstream could not validate encrypted continuation context."
    ).reply()
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": f"gAAAAA{uuid.uuid4()}"}
    with pytest.raises(openai.BadRequestError, match="could not validate"):
        sdk(world.relay).responses.create(model="gpt-5.5", input=[user(), sealed, message("assistant", "hi"), user()])
    has_ciphertext = [b"gAAAAA" in seen.raw for seen in world.openai.requests]
    assert has_ciphertext[:2] == [True, False]
    assert sum(has_ciphertext) == 1
    assert len(has_ciphertext) <= 10


def test_a_compaction_that_the_log_never_saw_leaves_a_notice_and_a_warning(world):
    thread = str(uuid.uuid4())
    step(world.relay, [user(), {"type": "compaction", "encrypted_content": "gAAAAAunknown"}], thread)
    assert "Tell the user" in world.deepseek.requests[0].prompt
    assert world.relay.entries(thread)[0].warnings == "a compaction is sealed and was left out"


def test_a_restored_history_is_trimmed_by_whole_rounds_and_doubles_nothing():
    replaced = history("D U R C1 C2 O1 O2 R A U R C3 O3")
    kept = [replaced[0], replaced[1], replaced[9]]
    assert compaction.merge(kept, replaced, 10_000) == (replaced, 0)
    merged, trimmed = compaction.merge(kept, replaced, 800)
    assert row_of(merged) == "D U U R A U R C3 O3"
    assert trimmed == 6
    assert "oldest 6 items" in str(merged[2])


@pytest.mark.parametrize("ailment", ["rubbish", "locked", "full"])
def test_a_sick_log_fails_no_request(world, tmp_path, ailment):
    world.openai.upstream = OpenAI(caller)
    limit = tmp_path / "limit.py"
    limit.write_text("import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (90_000, 90_000))\n")
    with Relay(tmp_path, world.settings, *(["-s", limit] if ailment == "full" else [])) as relay:
        items, _ = step(relay, [user()], "t", "gpt-5.5")
        until(lambda: log_of(relay).head(ClientIdentity(CLIENT_KEY).owner, "t"))
        holder = sqlite3.connect(relay.home / "sessions.db", isolation_level=None)
        if ailment == "locked":
            holder.execute("BEGIN EXCLUSIVE")
        for path in relay.home.glob("sessions.db*") if ailment == "rubbish" else ():
            with path.open("r+b") as file:
                file.write(b"rubbish!" * (path.stat().st_size // 8))
        for model in ("gpt-5.5", "deepseek-flash"):
            items, _ = step(relay, [*items, user(os.urandom(100_000).hex())], "t", model)
        until(lambda: "is not recorded" in relay.log)
        holder.close()
    assert "Traceback" not in relay.log


def test_a_key_that_a_tool_prints_is_not_stored(world):
    _, response_id = step(world.relay, [user(f"env says {KEYS['DEEPSEEK_API_KEY']} and {CLIENT_KEY}")], "leaky")
    stored = until(lambda: log_of(world.relay).load(None, response_id))
    assert stored.items[0] == user("env says [redacted] and [redacted]")


def test_the_log_can_be_switched_off(world, tmp_path):
    with Relay(tmp_path, [*world.settings, "relay_session_log=false"]) as relay:
        step(relay, [user()], "t")
    assert list(relay.home.glob("sessions*")) == []


@pytest.mark.slow
def test_the_state_folder_is_smaller_than_the_transcript_and_grows_in_step(world, tmp_path):
    source = "".join(path.read_text("latin-1") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    pieces = (source[start : start + 4096] for start in range(0, len(source), 4096))
    world.openai.upstream = lambda request: OpenAI(
        lambda _: Say(calls=[ScriptedCall("shell", {"code": next(pieces)})])
    )(Request({"model": "gpt-5.5", "stream": True}))
    relay, items, sizes = Relay(tmp_path, world.settings), [user()], {}
    for turns in (30, 270):
        with relay:
            for _ in range(turns):
                items, _ = step(relay, items, "t", "gpt-5.5")
                items[-2] = {name: value for name, value in items[-2].items() if name != "status"}  # As Codex does.
                world.openai.requests.clear()
        sizes[turns] = folder_bytes(relay.home)
    assert upkeep.sizes(log_of(relay))["turns"] == 300
    assert sizes[270] <= len(json.dumps(items))
    assert sizes[270] <= 12 * sizes[30]
