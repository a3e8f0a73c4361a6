import pytest

from relaycore.core.wire.ciphertext import make_envelope
from relaycore.sim import OpenAI, Request
from tests.build import WAIT, call, capture, for_openai, message, namespace, output, reasoning, request, rules_of, user

SEALED = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAAAmine"}
UUID = "0c5351a3-b9a0-57a2-8f9d-895e7e157641"


def gpt(items, **fields):
    return request(items, "gpt-5.5", store=False, **fields)


def verdict(body, chatgpt=False):
    return OpenAI(chatgpt=chatgpt, trusting=True)(Request(body)).status


@pytest.mark.parametrize(
    ("items", "rule"),
    [
        ([reasoning(id="rs_1", encrypted_content=f"{UUID}-0"), call(), output()], "foreign-reasoning"),
        ([{**SEALED, "encrypted_content": f"{UUID}-0"}, call(), output()], "foreign-reasoning"),
        ([{**SEALED, "encrypted_content": None}, call(), output()], "foreign-reasoning"),
        ([call(id=UUID), output()], "item-id"),
        ([call("c" * 65), output("c" * 65)], "item-id"),
        ([SEALED, user()], "broken-pair"),
        ([call(), user()], "missing-output"),
        ([output()], "orphan-output"),
        ([call(name="sleep"), output()], "missing-namespace"),
        ([{"type": "compaction", "encrypted_content": make_envelope("so far")}], "envelope"),
        ([{"type": "compaction_trigger"}, user()], "trigger-last"),
        (
            [{"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "do"}]}],
            "plain-task",
        ),
    ],
)
def test_a_rejected_history_is_accepted_after_repair(items, rule):
    body = gpt([user(), *items], tools=[namespace("clock", {**WAIT, "name": "sleep"})])
    repaired = for_openai(body)
    assert verdict(body) >= 400
    assert verdict(repaired.body) == 200
    assert rules_of(repaired) == {rule}


def test_dropped_reasoning_takes_the_ids_of_its_round():
    body = gpt([user(), SEALED, {**message("assistant", "hi"), "id": "msg_1"}, call(id="fc_1"), output()])
    repaired = for_openai(body, foreign=frozenset({"gAAAAAmine"})).body
    assert repaired["input"] == [user(), message("assistant", "hi"), call(), output()]


@pytest.mark.parametrize(
    "body",
    [
        gpt([user(), SEALED, call(id="fc_1"), message("assistant", "late"), output(), output()]),
        gpt([output()], previous_response_id="resp_1"),
        request([user(), {"type": "reasoning", "id": "rs_1", "summary": []}, call(), output()], "gpt-5.5"),
        capture("lite_first")["body"],
        capture("openai_builtin_forward_proxy")["body"],
    ],
)
def test_a_request_that_needs_nothing_is_the_same_object(body):
    assert for_openai(body).body is body


def test_the_chatgpt_backend_gets_what_it_insists_on():
    body = request([message("system", "be kind"), user()], "gpt-5.5")
    assert verdict(body, chatgpt=True) == 400
    assert verdict(for_openai(body, chatgpt=True).body, chatgpt=True) == 200
