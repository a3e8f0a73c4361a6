"""Healing selects the rules whose symptom fits an error, so each must work on a profile that did not call for it."""

import pytest

from relaycore.core.repair import RULES, repair
from relaycore.core.repair.rules import rules_for
from tests.build import SHELL, call, history, output, request, row_of, rules_of, target_for, user

# These need a number or a name, which healing takes from the error.
WITH_A_PARAMETER = {"image-limits", "long-string", "long-history", "many-items", "many-tools", "bad-setting"}
WITH_A_PARAMETER |= {"unread-field", "unread-tool", "schema-keyword"}
# These have no symptom but a 200.
SILENT = {"sealed", "reasoning-field"}
ON_REASONING_TEXT = {"plain-reasoning", "bad-reasoning", "summary-as-reasoning", "null-field", "split-turn"}
CURES = [rule for rule in RULES.values() if rule.symptoms and rule.name not in WITH_A_PARAMETER | SILENT]


@pytest.mark.parametrize("rule", CURES, ids=lambda rule: rule.name)
def test_a_rule_works_when_it_is_only_selected(rule):
    body = rule.example.body | ({"input": history("D U")} if rule.name == "unread-role" else {})
    base = "generic" if rule.name in ON_REASONING_TEXT or "responses" not in rule.apis else "openai"
    assert rule.name in rules_of(repair(body, target_for(base, api=rule.apis[0], select=[rule.name])))


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ("an assistant message with 'tool_calls' must be followed by tool messages responding to each", "split-batch"),
        ('tool type "tool_search" is not supported', "tool-search"),
        ("unknown tool type: namespace", "flat-name"),
        ("No endpoints found that support the native `namespace` tool type", "flat-name"),
        ("tools[0].type: unknown variant `custom`, expected one of `function`", "custom-tool"),
        ("Custom tools with a grammar format are not supported; use a function", "custom-tool"),
        ('unknown input item type: "additional_tools"', "hidden-tools"),
        ("data did not match any variant of untagged enum ModelInput", "null-field"),
        ("Encrypted content is not supported.", "plain-reasoning"),
        ("Invalid type for 'input'.", "plain-content"),
        ("Output of tool call should be 'Input text'", "plain-content"),
        ("Jinja Exception: System message must be at the beginning.", "one-system-message"),
        ("No endpoints found that support image input", "unread-part"),
        ("messages.3: `tool_use` ids must be unique", "reused-call-id"),
        ("thinking is enabled but reasoning_content is missing in assistant tool call message", "missing-reasoning"),
        ("tool parameter root must be an object type (root schema is an anyOf/oneOf union)", "simple-schema"),
        ("Invalid 'input[2].content': array too long. Expected an array with maximum length 0", "foreign-reasoning"),
    ],
)
def test_a_real_wording_leads_to_its_rule(message, name):
    assert name in [rule.name for rule in rules_for(message)[:3]]


@pytest.mark.parametrize("message", ["Bad request", "The vision backend cannot be reached, please try again", ""])
def test_an_error_that_names_nothing_leads_to_none(message):
    assert rules_for(message) == []


@pytest.mark.parametrize("profile", ["openai", "generic"])
def test_a_call_id_that_two_rounds_share_is_replaced(profile):
    items = [user(), call(), output("c1", "a"), call(), call(), output("c1", "b"), output("c1", "c")]
    sent = repair(request(items), target_for(profile, select=["reused-call-id"])).body["input"]
    calls = [item["call_id"] for item in sent if item["type"] == "function_call"]
    assert calls[0] == "c1"
    assert len(set(calls)) == 3
    assert [(item["call_id"], item["output"]) for item in sent if "output" in item] == list(
        zip(calls, "abc", strict=True)
    )
    assert row_of(repair(request(items), target_for("openai")).body["input"]) == "U C1 O1 C1 C1 O1 O1"


def branch(tag, name):
    properties = {"mode": {"const": tag}, name: {"type": "string"}}
    return {"type": "object", "properties": properties, "required": ["mode", name]}


@pytest.mark.parametrize("overlay", [{"select": ["simple-schema"]}, {"refuses": {"schema_keywords": ["anyOf"]}}])
@pytest.mark.parametrize("profile", ["openai", "generic"])
def test_a_union_at_the_root_keeps_its_objects(profile, overlay):
    forms = [{"type": "string"}, branch("read", "path"), {"$ref": "#/$defs/write"}]
    tool = {**SHELL, "parameters": {"anyOf": forms, "$defs": {"write": branch("write", "text")}}}
    schema = repair(request("U", tools=[tool]), target_for(profile, **overlay)).body["tools"][0]["parameters"]
    assert schema["type"] == "object"
    assert list(schema["properties"]) == ["mode", "path", "text"]
    assert schema["required"] == ["mode"]
    assert schema["properties"]["mode"]["enum"] == ["read", "write"]
    assert "anyOf" not in schema


@pytest.mark.parametrize("profile", ["openai", "chatgpt", "generic", "deepseek"])
def test_a_null_type_is_mended_but_not_a_default_that_looks_like_one(profile):
    broken = {"type": None, "properties": {"a": {"type": None}}}
    valid = {"type": "object", "properties": {"a": {"type": "object", "default": {"type": None}}}}
    tools = [{**SHELL, "parameters": broken}, {**SHELL, "name": "other", "parameters": valid}]
    sent = [tool["parameters"] for tool in repair(request("U", tools=tools), target_for(profile)).body["tools"]]
    assert sent == [{"type": "object", "properties": {"a": {}}}, valid]
