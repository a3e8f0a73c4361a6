"""`explain` against the vendor's converter and the simulators."""

import json
from itertools import islice, product

import orjson
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from relaycore.core.repair import RULES, repair
from relaycore.core.wire.errors import error_body
from relaycore.debug.sources.exchange import Exchange, read_documents
from relaycore.debug.tools.explain import explain
from relaycore.debug.tools.send import Sender
from relaycore.debug.tools.sent import SentRequest, as_saved
from relaycore.debug.tools.share import findings_of, share
from tests.build import (
    CAPTURES,
    CODE_MODE,
    FLASH,
    PRO,
    ROOT,
    SHELL,
    call,
    history,
    message,
    namespace,
    output,
    prompt_of,
    reasoning,
    request,
    target_for,
    user,
)
from tests.strategies import histories, tool_lists

TARGETS = [target_for("deepseek", FLASH), target_for("deepseek", PRO), target_for("openai", "gpt-5.5")]
SHARED = sorted((ROOT / "fixtures").glob("*.json"))


def sent_offline(sent):
    with Sender.offline(sent.target) as sender:
        return sender.send(sent, until_output=True)


def explained_after_sending(body, target):
    body = {**body, "model": target.model}
    result = sent_offline(SentRequest.foreseen(body, target, repairs=False))
    status, error = result.status, result.error
    answer = error_body(error.message, error.code) if error else b""
    exchange = Exchange("-", orjson.dumps(body), status=status, answer=answer)
    return explain(exchange, SentRequest.foreseen(exchange.body(), target))


def check_agreement(body, target):
    explanation = explained_after_sending(body, target)
    if explanation.error:
        assert explanation.cause, (explanation.error, explanation.findings)
    else:
        assert [finding for finding in explanation.findings if finding.effect == "rejected"] == []


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.model)
@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
def test_explain_agrees_with_the_upstream_on_captures(path, target):
    check_agreement(json.loads(path.read_text())["body"], target)


@given(histories(), tool_lists, st.sampled_from(TARGETS))
@example([user(), *[{**history("r")[0], "id": "rs_1"}] * 2], [], target_for("openai", "gpt-5.5"))
def test_explain_agrees_with_the_upstream_on_random_histories(items, tools, target):
    check_agreement(request(items, tools=tools, store=False), target)


@pytest.mark.parametrize("target", TARGETS[:2], ids=lambda target: target.model)
@pytest.mark.slow
def test_explain_agrees_with_the_converter_on_every_order_of_three_items_and_many_of_four(target):
    kinds = ("U", "D", "A", "R", "r", "G", "C1", "C2", "O1")
    for words in [*product(kinds, repeat=3), *islice(product(kinds, repeat=4), 0, None, 11)]:
        check_agreement(request(" ".join(("U", *words))), target)


@pytest.mark.parametrize(
    ("rule", "where"),
    [
        *[(name, "input[3]") for name in ("split-turn", "late-preamble", "split-batch", "missing-output")],
        *[(name, "input[4]") for name in ("missing-reasoning", "repeated-output")],
        *[(name, "request") for name in ("custom-tool", "tool-name", "tool-schema", "bad-setting", "forced-tool")],
        ("orphan-output", "input[1]"),
        ("reused-call-id", "input[5]"),
        ("bad-part", "input[0]"),
        ("search-queries", "input[1]"),
    ],
)
def test_a_rule_predicts_the_error_and_names_the_item(rule, where):
    explanation = explained_after_sending(RULES[rule].example.body, TARGETS[0])
    assert explanation.cause.rule == rule
    assert explanation.cause.where == where
    assert all(piece in explanation.error for piece in explanation.cause.upstream.split("..."))


@pytest.mark.parametrize(
    ("item", "rule"),
    [
        ({**CODE_MODE, "tools": [namespace("n", {**SHELL, "name": "needle"})]}, "hidden-tools"),
        ({"type": "agent_message", "content": [{"type": "input_text", "text": "needle"}]}, "unread-item"),
        ({"type": "reasoning", "summary": [{"type": "summary_text", "text": "needle"}]}, "summary-as-reasoning"),
        ({"role": "user", "content": [{"type": "input_file", "filename": "needle"}]}, "unread-part"),
    ],
)
def test_what_is_reported_as_dropped_is_missing_from_the_prompt(item, rule):
    body = request([user(), item, user()])
    assert [(one.rule, one.effect) for one in explained_after_sending(body, TARGETS[0]).findings] == [(rule, "dropped")]
    assert "needle" not in prompt_of(body)
    assert "needle" in prompt_of(repair(body, TARGETS[0]).body)


def test_an_error_is_not_blamed_on_what_the_relay_had_already_repaired():
    body = request("U R C1 A O1")
    exchange = Exchange("-", orjson.dumps(body), sent=orjson.dumps(repair(body, TARGETS[0]).body), target=TARGETS[0])
    exchange.status, exchange.answer = 400, error_body("No tool output found for tool call c1.", "x")
    exchange.changes = [("late-preamble", 3, "c1")]
    explanation = explain(exchange, as_saved(exchange))
    assert [(one.rule, one.was_repaired) for one in explanation.findings] == [("late-preamble", True)]
    assert explanation.cause is None
    assert explanation.verdict[:13] == "No known rule"


@pytest.mark.parametrize(
    ("later", "why"),
    [
        (request("U R C1 O1 R A U"), None),
        (request("U R C1 O1", reasoning={"effort": "max"}), "the effort changed from None to max"),
        (request([CODE_MODE, *history("U R C1 O1")]), "at the tools: functions_exec was added"),
        (
            request([*history("U R C1"), output("c1", "cut short")]),
            "at item 3 of 4 as sent: an earlier item was rewritten",
        ),
    ],
)
def test_a_broken_cache_is_placed_and_the_renderer_agrees(later, why):
    earlier = request("U R C1 O1")
    before, after = (SentRequest.foreseen(body, TARGETS[0]) for body in (earlier, later))
    found = explain(Exchange("-", orjson.dumps(later)), after, before).cache_break
    assert why in found if why else found is None
    assert prompt_of(repair(later, TARGETS[0]).body).startswith(prompt_of(earlier)) == (why is None)


def kind_of_error(explanation):
    """Ids are replaced, and of several unanswered calls the converter may name any, so only the wording can match."""
    return explanation.cause and next(iter(RULES[explanation.cause.rule].symptoms.values()))


@given(histories(), tool_lists, st.sampled_from(TARGETS))
def test_a_shared_copy_has_no_text_and_fails_in_the_same_way(items, tools, target):
    body = request(items, tools=tools, store=False)
    document, is_faithful = share(Exchange("-", orjson.dumps(body)), target)
    assert is_faithful
    assert "<t" not in json.dumps(document)
    before, after = (explained_after_sending(one, target) for one in (body, document["body"]))
    assert before.status == after.status
    assert kind_of_error(before) == kind_of_error(after)


def test_nothing_private_survives_sharing():
    schema = {"type": "object", "properties": {"acme": {"const": "acme", "pattern": "acme"}}, "required": ["acme"]}
    image = {"type": "input_image", "image_url": "https://acme.example/a.png"}
    items = [
        message("user", "open /home/acme/plan.md"),
        {"role": "user", "content": [image], "id": "msg_acme"},
        reasoning("acme 机密", encrypted_content="gAAAAAacme"),
        call("call_acme", "get", namespace="mcp__acme", arguments='{"acme": ["acme", 8675309]}'),
        {
            "type": "agent_message",
            "author": "/root/acme",
            "content": [{"type": "encrypted_content", "encrypted_content": "acme"}],
        },
    ]
    body = request(items, tools=[namespace("mcp__acme", {**SHELL, "parameters": schema})], metadata={"acme": "acme"})
    body |= {"user": "ann@acme.example", "prompt_cache_key": "acme", "client_metadata": {"thread_id": "acme"}}
    error = error_body("No tool output found for tool call call_acme. 机密 org-Secret1 bob@corp.example", "x")
    text = json.dumps(
        share(Exchange("-", orjson.dumps(body), {"cookie": "acme"}, status=400, answer=error), TARGETS[0])[0]
    )
    assert [word for word in ("acme", "8675309", "\\u673a", "Secret1", "corp", "plan") if word in text] == []
    assert "No tool output found for tool call call_" in text


@pytest.mark.parametrize("path", SHARED, ids=lambda path: path.stem)
def test_shared_fixtures(path):
    """Whatever `relaycore share` writes into fixtures/ keeps its findings, and is accepted once repaired."""
    (exchange,) = read_documents(path.read_bytes())
    recorded = json.loads(path.read_text())["relaycore"]["findings"]
    assert [finding for finding in recorded if finding not in findings_of(exchange.body(), exchange.target)] == []
    assert sent_offline(SentRequest.foreseen(exchange.body(), exchange.target)).error is None
