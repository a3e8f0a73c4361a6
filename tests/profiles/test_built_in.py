"""What holds for every built-in profile."""

import hashlib
import json
import re

import pytest
from hypothesis import given, settings

from relaycore.core.repair import RULES, Target, repair
from relaycore.profiles.library import BUILT_IN_NAMES, built_in
from relaycore.sim import GenericSimulator, PlainSimulator, Request, for_saved_requests
from tests.build import CAPTURES, ROOT, SHELL, capture, prompt_of, reasoning, request, target_for, user
from tests.dialects.kit import sent
from tests.strategies import histories, schemas, tool_lists

MODELS = [
    (name, model.replace("*", "x"))
    for name in BUILT_IN_NAMES
    for model in [one for one in built_in(name).models if one == "*" or "*" not in one] or ["m"]
]
# Models that differ only in size or name are repaired alike.
TARGETS = {
    target.profile.model_dump_json(exclude={"context", "title"}): pytest.param(target, id=f"{name}:{model}")
    for name, model in MODELS
    for target in [Target.of(built_in(name), model)]
}
each_target = pytest.mark.parametrize("target", TARGETS.values())
few = settings(max_examples=max(25, settings().max_examples // 10))


def texts_in(value):
    return sorted(re.findall(r"<t\d+>", json.dumps(value)))


@each_target
@few
@given(histories(), tool_lists)
def test_no_text_is_lost_and_a_second_repair_changes_nothing(target, items, tools):
    once = repair(request(items, tools=tools, store=False), target).body
    # Reasoning is the model's own, and an upstream that did not write it may not take it.
    thoughts = texts_in([item for item in items if item.get("type") == "reasoning"])
    assert [text for text in texts_in(once) if text not in thoughts] == [
        text for text in texts_in(items) if text not in thoughts
    ]
    assert repair(once, target).body == once


@each_target
@few
@given(histories(), histories())
def test_a_longer_thread_keeps_what_was_sent_before(target, earlier, later):
    earlier = [*earlier, user("and now?")]
    # A result that comes after its call was given up answers for it, where order is free.
    later = [
        {**item, "call_id": f"later{item['call_id']}"} if "call_id" in item else item
        for item in later[1:]
        if item.get("type") != "additional_tools"
    ]
    before = repair(request(earlier, store=False), target).body
    after = repair(request([*earlier, reasoning("next"), *later], store=False), target).body
    assert {**after, "input": after["input"][: len(before["input"])]} == before


@few
@given(histories(), tool_lists)
def test_the_precautions_lose_no_text_on_any_upstream(items, tools):
    unasked = [rule.name for rule in RULES.values() if rule.example.overlay.get("select") == [rule.name]]
    for name in ("deepseek", "openai", "generic"):
        body = request(items, tools=tools, store=False)
        usual, cautious = (repair(body, target_for(name, select=rules)).body for rules in ([], unasked))
        assert texts_in(cautious) == texts_in(usual)
        reply = for_saved_requests(name)(Request(cautious))
        assert reply.status == 200, (name, reply.chunks)


@few
@given(schemas)
def test_any_schema_can_be_made_simple(schema):
    target = target_for("deepseek", select=["simple-schema"])
    once = repair(request("U", tools=[{**SHELL, "parameters": schema}]), target).body
    assert prompt_of(once)
    assert repair(once, target).body == once


@few
@given(histories(), tool_lists)
def test_the_simulators_accept_the_generic_and_the_plain_form(items, tools):
    assert PlainSimulator().accept(repair(request(items, tools=tools), target_for("plain")).body)
    assert GenericSimulator().accept(repair(request(items, tools=tools), target_for("generic")).body)


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_every_capture_is_accepted(name):
    for path in CAPTURES:
        target = target_for(name)
        reply = for_saved_requests(target.profile.simulator, target.profile.api)(
            Request(sent(capture(path.stem)["body"], target))
        )
        assert reply.status == 200, (path.stem, reply.chunks)


@pytest.mark.parametrize("model", ["deepseek-flash", "deepseek-v4-pro"])
def test_withholding_the_account_changes_only_metadata_that_is_in_no_prompt(model):
    for path in CAPTURES:
        body = capture(path.stem)["body"]
        withheld = repair(body, target_for("deepseek", model)).body
        kept = repair(body, target_for("deepseek", model, ignore=["account-field"])).body
        assert json.dumps(withheld | {"client_metadata": None}) == json.dumps(kept | {"client_metadata": None})
        assert prompt_of(withheld) == prompt_of(kept)


def test_what_the_first_release_sent_is_still_sent():
    """Or a user's cache would not survive the upgrade. Each exception is a fault that has been mended.

    That release also sent the account's metadata, which the test above shows to be outside the cached prompt.
    """

    def digest_of(name, place):
        target = target_for(*place.split(":"), ignore=["account-field"])
        return hashlib.sha256(repair(capture(name)["body"], target).content).hexdigest()

    changed = [
        (name, place.partition(":")[0] if place.endswith(":g") else place.rpartition("-")[2])
        for name, digests in json.loads((ROOT / "fixtures/released/sent.json").read_text()).items()
        for place, digest in digests.items()
        if not digest_of(name, place).startswith(digest)
    ]
    late_tools = [(name, "flash") for name in ("classic_tool_search_mcp_images", "lite_incremental_tools")]
    summaries = [
        (name, model)
        for name in ("compact_local_request", "compact_remote_trigger", "switch_comp_hash_compaction")
        for model in ("flash", "pro")
    ]
    invalid_names = [("lite_bad_dispatch", name) for name in ("openai", "chatgpt")]
    foreign_ids = [("lite_reasoning_variants", model) for model in ("flash", "pro")]
    assert sorted(changed) == sorted(late_tools + summaries + invalid_names + foreign_ids)
