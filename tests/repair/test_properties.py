"""Random damaged histories and schemas, judged by DeepSeek's own converter and the OpenAI simulator."""

import copy
import json
import re
from collections import Counter
from dataclasses import replace

import orjson
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from relaycore.core.repair import RepairCache, repair
from relaycore.core.repair.examples import image, user_with
from relaycore.core.repair.schema import repair_schema
from relaycore.sim import OpenAI, Request
from tests.build import (
    CODE_MODE,
    FLASH,
    PRO,
    SHELL,
    WAIT,
    call,
    for_deepseek,
    for_openai,
    history,
    namespace,
    output,
    prompt_of,
    reasoning,
    request,
    target_for,
    user,
)
from tests.strategies import histories, patterns, schemas, tool_lists

models = st.sampled_from([FLASH, PRO])


def texts_in(items):
    return re.findall(r"<t\d+>", json.dumps(items))


@given(histories(), models)
def test_deepseek_accepts_it_and_reads_every_text_once(items, model):
    prompt = prompt_of(for_deepseek(request(items), model).body)
    assert sorted(re.findall(r"<t\d+>", prompt)) == sorted(texts_in(items))


@given(histories(), tool_lists, models)
@example([*history("U A"), CODE_MODE, *history("U A")], [], FLASH)
def test_repair_is_idempotent_and_leaves_its_input_alone(items, tools, model):
    body = request(items, tools=tools)
    original = copy.deepcopy(body)
    once = for_deepseek(body, model).body
    twice = for_deepseek(once, model)
    assert prompt_of(once)
    assert twice.body == once
    assert twice.changes == []
    assert body == original


@given(histories(), histories(), models)
def test_a_longer_thread_keeps_the_earlier_prompt(earlier, later, model):
    # A request ends where the model is to speak, and the next one goes on with what it thought.
    earlier = earlier if earlier[-1].get("type", "").endswith("_output") else [*earlier, user("and now?")]
    later = [item for item in later[1:] if item.get("type") != "additional_tools"]
    repaired = for_deepseek(request(earlier), model).body
    # The renderer itself joins reasoning that led to nothing with the next.
    assume([item.get("type") for item in repaired["input"] if item.get("type") != "web_search_call"][-1] != "reasoning")
    before = prompt_of(repaired)
    after = prompt_of(for_deepseek(request([*earlier, reasoning("next"), *later]), model).body)
    assert after.startswith(before)


@given(histories(), st.booleans())
@example(
    [*history("U C1"), {**history("r")[0], "id": "rs_1"}, {"type": "compaction", "encrypted_content": "gAAAAAz"}], False
)
def test_openai_accepts_it_with_every_text_but_reasoning(items, chatgpt):
    repaired = for_openai(request(items, "gpt-5.5", store=False), chatgpt=chatgpt)
    seen = Request(repaired.body)
    reply = OpenAI(chatgpt=chatgpt, trusting=True)(seen)
    assert reply.status == 200, reply.chunks
    assert set(texts_in([item for item in items if item.get("type") != "reasoning"])) <= set(texts_in(seen.prompt))
    assert for_openai(repaired.body, chatgpt=chatgpt).changes == []


@given(schemas, st.booleans())
def test_any_schema_is_mended(schema, strict):
    tool = {**SHELL, "parameters": schema, "strict": strict}
    assert '"name": "shell"' in prompt_of(for_deepseek(request("U", tools=[tool])).body)
    assert repair_schema(repair_schema(schema)) == repair_schema(schema)


@given(patterns)
@example("a{,3}")
def test_any_pattern_is_accepted_and_still_shown(pattern):
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": pattern}}}
    assert "pattern" in prompt_of(for_deepseek(request("U", tools=[{**SHELL, "parameters": schema}])).body)


TARGETS = [
    target_for("deepseek", FLASH),
    target_for("deepseek", PRO),
    target_for("openai", FLASH),
    target_for("chatgpt", FLASH),
    *(target_for(name, FLASH) for name in ("generic", "xai", "ark", "ollama", "mistral", "anthropic")),
    target_for("openai", FLASH, select=["reused-call-id"]),
    target_for("deepseek", FLASH, select=["empty-content"], refuses={"roles": ["assistant"]}),
]


@given(
    st.lists(st.tuples(histories(), st.integers(0, 20)), min_size=2, max_size=4), st.sampled_from(TARGETS), tool_lists
)
def test_repairing_only_what_is_new_gives_the_same_request(turns, target, tools):
    items, settled = [user()], RepairCache()
    for added, change in turns:
        items = [*items[: -1 if change == 0 else None], *[reasoning()] * (change % 2), *added[1:]]
        body = request(items, tools=[] if change == 1 else tools, store=False)
        whole, quick = repair(body, target), repair(body, target, settled)
        assert quick.content == orjson.dumps(whole.body)
        assert Counter(quick.changes) == Counter(whole.changes)
        settled = quick.cache


def test_settled_rounds_are_not_repaired_again():
    first = repair(request("U C1 O1 R C2 O2"), TARGETS[0], RepairCache())
    second = repair(request("U C1 O1 R C2 O2 R A"), TARGETS[0], first.cache)
    assert len(first.cache.given) == 3
    assert len(second.cache.given) == 6
    assert second.cache.written[0] is first.cache.written[0]


@pytest.mark.parametrize("target", TARGETS[:5], ids=str)
@pytest.mark.parametrize("row", ["U C1 O1 C2 O2", "U A U A U", "U C1 O1 r C2 O2"])
def test_rounds_settle_without_readable_reasoning(target, row):
    assert len(repair(request(row), target).cache.given) == 3


SEALED = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAAx"}
CLOCK = {**CODE_MODE, "tools": [namespace("clock", {**SHELL, "name": "sleep"})]}
DEEPSEEK, OPENAI = TARGETS[0], TARGETS[2]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param((OPENAI, {}), (replace(OPENAI, foreign=frozenset(["gAAAAAx"])), {}), id="foreign"),
        pytest.param((DEEPSEEK, {}), (DEEPSEEK, {"reasoning": {"effort": "none"}}), id="thinking"),
        pytest.param((DEEPSEEK, {}), (DEEPSEEK, {"tools": [SHELL, namespace("functions", WAIT)]}), id="tools' names"),
        pytest.param((OPENAI, {}), (OPENAI, {"tools": [namespace("clock", WAIT)]}), id="tools' namespaces"),
        pytest.param((DEEPSEEK, {}), (TARGETS[1], {}), id="profile"),
    ],
)
def test_settled_rounds_are_repaired_again_when_what_they_depend_on_changes(first, second):
    items = [user_with(image()), SEALED, call(name="wait"), output(), *history("R C2 O2")]
    earlier = repair(request(items, **first[1]), first[0])
    target, body = second[0], request(items, **second[1])
    whole = repair(body, target).body["input"]
    assert len(earlier.cache.given) == 4
    assert whole[:3] != earlier.body["input"][:3]
    assert repair(body, target, earlier.cache).body["input"] == whole


def test_and_when_the_tools_go_or_the_late_ones_change():
    spoken = history("U A D R C1 O1 U R C2 O2")
    late = [*history("U R A"), CLOCK, *history("U R C1 O1")]
    for items, tools in ((spoken, []), (late, [SHELL, *CLOCK["tools"]])):
        earlier = repair(request(items, tools=[{"type": "web_search"}] if not tools else [SHELL]), DEEPSEEK)
        body = request(items, tools=tools)
        whole = repair(body, DEEPSEEK).body["input"]
        assert earlier.cache.given and whole != earlier.body["input"]
        assert repair(body, DEEPSEEK, earlier.cache).body["input"] == whole
