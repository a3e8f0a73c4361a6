"""What a request becomes, and what an error about it is taken to mean."""

import json

import orjson
import pytest

from relaycore.config.routing.channels import parse_channel
from relaycore.core.dialects import DIALECTS
from relaycore.core.repair import Repaired, Target, repair
from relaycore.core.repair.examples import image
from relaycore.core.wire.ciphertext import ReasoningEnvelopes, ciphertexts_in, open_envelope
from relaycore.core.wire.errors import ApiError, RelayError, SettingError
from relaycore.profiles.library import ProfileLibrary
from relaycore.sim import ChatSimulator, MessagesSimulator, Say, ScriptedCall
from tests.build import CODE_MODE, FLASH, SHELL, call, namespace, output, reasoning, request, user
from tests.build import history as items_of
from tests.dialects.kit import each_api, encoded, sent, target, turn

CHAT, CLAUDE = target("chat"), target(profile="anthropic", model="claude-sonnet-5-5")
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
FORMAT = {"format": {"type": "json_schema", "name": "out", "schema": SCHEMA, "strict": True}}
MARK = {"type": "ephemeral"}


def shape(body, to):
    """Each message's role, with what it holds."""
    return [
        (one["role"], *(block["type"] for block in one["content"]))
        if to.profile.api == "messages"
        else (one["role"], *(name for name in one if name != "role" and one[name]))
        for one in sent(body, to)["messages"]
    ]


def test_one_answer_is_one_message_and_its_results_follow_it():
    body = request("U R C1 C2 A D O2 O1 R A U")
    assert shape(body, CHAT) == [
        ("user", "content"),
        ("assistant", "content", "reasoning_content", "tool_calls"),
        *[("tool", "tool_call_id", "content")] * 2,
        ("user", "content"),
        ("assistant", "content", "reasoning_content"),
        ("user", "content"),
    ]
    assert shape(body, CLAUDE) == [
        ("user", "text"),
        ("assistant", "text", "tool_use", "tool_use"),
        ("user", "tool_result", "tool_result", "text", "text"),
        ("assistant", "text"),
        ("user", "text"),
    ]


def test_a_tools_image_stays_an_image():
    body = request([user(), call("c1"), call("c2"), output("c1", [image()]), output("c2")])
    *_, first, second, after = sent(body, CHAT)["messages"]
    assert first["role"] == "tool"
    assert second["role"] == "tool"
    assert after["role"] == "user"
    assert after["content"][-1] == {"type": "image_url", "image_url": {"url": image()["image_url"]}}
    [block] = sent(body, CLAUDE)["messages"][-1]["content"][0]["content"]
    assert block["source"] == {"type": "base64", "media_type": "image/png", "data": image()["image_url"][22:]}


@pytest.mark.parametrize("api", each_api)
def test_codexs_own_kinds_of_tool_go_and_come_back(api):
    say = Say(calls=[ScriptedCall("functions_exec", "text(1)"), ScriptedCall("mcp__tiny_shell", {})])
    body = request([CODE_MODE, user()], tools=[namespace("mcp__tiny", SHELL)])
    seen, items = turn(body, target(api), (ChatSimulator if api == "chat" else MessagesSimulator)(lambda _: say))
    assert sorted(seen.tool_names) == ["functions_exec", "functions_wait", "mcp__tiny_shell"]
    assert [(one["type"], one["namespace"], one["name"]) for one in items[-2:]] == [
        ("custom_tool_call", "functions", "exec"),
        ("function_call", "mcp__tiny", "shell"),
    ]
    assert items[-2]["input"] == "text(1)"


SETTINGS = {"text": FORMAT, "max_output_tokens": 9000, "reasoning": {"effort": "high", "summary": "auto"}, "user": "u"}
SETTINGS |= {"store": False, "parallel_tool_calls": False, "tool_choice": {"type": "function", "name": "shell"}}
SETTINGS |= {"service_tier": "default", "provider": {"zdr": True}, "stream": True, "instructions": "Be brief."}


def test_settings_in_chat():
    form = sent(request("U", **SETTINGS), CHAT)
    assert form.pop("messages")[0] == {"role": "system", "content": "Be brief."}
    assert form == {
        **{name: SETTINGS[name] for name in ("store", "parallel_tool_calls", "service_tier", "provider", "user")},
        **{"model": "m", "stream": True, "stream_options": {"include_usage": True}},
        **{"max_tokens": 9000, "reasoning_effort": "high"},
        "response_format": {"type": "json_schema", "json_schema": {"name": "out", "schema": SCHEMA, "strict": True}},
        "tools": [{"type": "function", "function": {"name": "shell", "parameters": {"type": "object"}}}],
        "tool_choice": {"type": "function", "function": {"name": "shell"}},
    }


def test_settings_in_messages():
    form = sent(request("U", **SETTINGS), target("messages"))
    del form["messages"]
    assert form == {
        **{"model": "m", "stream": True, "max_tokens": 9000, "service_tier": "standard_only"},
        **{"provider": {"zdr": True}, "metadata": {"user_id": "u"}},
        "thinking": {"type": "enabled", "budget_tokens": 6750},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "system": [{"type": "text", "text": "Be brief.", "cache_control": MARK}],
        "tools": [{"name": "shell", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "shell", "disable_parallel_tool_use": True},
    }


@pytest.mark.parametrize(
    ("model", "effort", "thinking", "named"),
    [
        ("claude-sonnet-5-5", "xhigh", "adaptive", "xhigh"),
        ("claude-sonnet-5-5", None, "adaptive", None),
        ("claude-sonnet-5-5", "none", "disabled", None),
        ("claude-opus-5-5", "none", "adaptive", "low"),
        ("claude-haiku-4-5", "high", "enabled", None),
    ],
)
def test_claudes_effort(model, effort, thinking, named):
    form = sent(request("U", reasoning={"effort": effort}), target(profile="anthropic", model=model))
    assert form["thinking"]["type"] == thinking
    assert form.get("output_config", {}).get("effort") == named


def test_a_profile_reaches_the_protocols_own_fields():
    to = target("messages", set={"thinking": {"display": "omitted"}, "top_k": 5})
    form = sent(request("U", reasoning={"effort": "low"}), to)
    assert form["thinking"] == {"type": "enabled", "budget_tokens": 2048, "display": "omitted"}
    assert form["top_k"] == 5


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        *((api, {name: value}) for api in each_api for name, value in (("background", True), ("prompt", {"id": "p"}))),
        ("chat", {"conversation": "conv_1"}),
        ("messages", {"service_tier": "flex"}),
        ("messages", {"moderation": {"model": "m"}}),
        ("messages", {"text": {"format": {"type": "json_object"}}}),
    ],
)
def test_a_restriction_that_cannot_be_carried_is_refused(api, fields):
    with pytest.raises(RelayError, match="cannot carry") as refusal:
        sent(request("U", **fields), target(api))
    assert refusal.value.param.startswith(*fields)


@pytest.mark.parametrize(
    ("body", "loss"),
    [
        (request("U", tools=[SHELL, {"type": "web_search"}]), "tool"),
        (request("U", tools=[{**SHELL, "output_schema": SCHEMA}]), "tool"),
        (request("U", top_logprobs=2), "setting"),
        (request("U R A U"), "reasoning"),
        (request("U", max_output_tokens=500, reasoning={"effort": "high"}), "effort"),
        (request("U", include=["reasoning.encrypted_content"], reasoning={"summary": "auto"}, store=False), None),
    ],
)
def test_what_is_withheld_is_reported(body, loss):
    assert {change.loss for change in repair(body, target("messages")).changes} - {None} == {loss} - {None}


@pytest.mark.parametrize("api", each_api)
@pytest.mark.parametrize("body", [request([CODE_MODE, user()]), request("U", tools=[{"type": "web_search"}])])
def test_without_repair_nothing_is_dropped_in_silence(api, body):
    with pytest.raises(RelayError, match="cannot carry"):
        DIALECTS[api].encode(Repaired(body, []), target(api))


def test_claude_is_asked_to_cache_where_the_last_request_ended_too():
    upstream, items = MessagesSimulator(), items_of("D U C1 O1 C2 O2")
    turn(request(items[:4]), CLAUDE, upstream)
    seen, _ = turn(request(items), CLAUDE, upstream)
    marked = [one["content"][-1].get("cache_control") for one in seen.body["messages"]]
    assert seen.body["system"][-1]["cache_control"] == MARK
    assert marked == [None, None, MARK, None, MARK]
    assert "cache_control" not in json.dumps(sent(request(items), target("messages", messages={"cache": "none"})))


def signed_history(to, upstream):
    _, items = turn(request("U"), to, upstream(lambda _: Say("Hi", [ScriptedCall("shell", {})])))
    return [*items_of("U"), *items, output(items[-1]["call_id"])]


SIGNERS = {
    "claude": (CLAUDE, lambda script: MessagesSimulator(script, "adaptive")),
    "gemini": (target(profile="gemini", model="gemini-3"), lambda script: ChatSimulator(script, "gemini")),
    "openrouter": (
        target("chat", "openrouter", "anthropic/claude"),
        lambda script: ChatSimulator(script, "openrouter"),
    ),
}


@pytest.mark.parametrize("name", SIGNERS)
def test_a_signature_goes_back_to_its_maker_and_nowhere_else(name):
    to, upstream = SIGNERS[name]
    body = request(signed_history(to, upstream))
    assert "sig-" in turn(body, to, upstream(lambda _: Say("Done.")))[0].prompt
    api, kind = to.profile.api, to.profile.name
    others = [target(api, kind, to.model, origin="there"), target(api, kind, "other-vendors-model")]
    others += [target(other, model=to.model) for other in DIALECTS if other != api]
    others += [target(profile=responses, model=FLASH) for responses in ("openai", "deepseek", "ollama", "openrouter")]
    for other in others:
        content = encoded(body, other).content
        assert b"sig-" not in content and b"relaycore.reasoning" not in content, other
    assert b"sig-" not in DIALECTS[api].encode(Repaired(body, []), others[0]).content


def test_an_envelope_is_taken_for_no_summary_or_ciphertext():
    for item in (one for one in signed_history(*SIGNERS["gemini"]) if one["type"] == "reasoning"):
        assert open_envelope(item["encrypted_content"]) is None
        assert list(ciphertexts_in([item])) == []


def test_the_first_version_of_the_envelope_opens():
    stored = "relaycore.reasoning.1.0a1b2c3d-messages-claude.eyJzaWduYXR1cmUiOiJzaWcifQ=="
    signer = ReasoningEnvelopes("0a1b2c3d", "messages", "claude-opus-5-5")
    assert signer.open({"encrypted_content": stored}) == {"signature": "sig"}
    for other in (stored[:-5], stored.replace(".1.", ".2."), stored + "é", stored.partition("eyJ")[0] + "W10="):
        assert signer.open({"encrypted_content": other}) is None


@pytest.mark.parametrize("api", each_api)
def test_only_the_new_end_is_translated(api, monkeypatch):
    to, items = (
        target(api),
        [user(), *(one for n in range(50) for one in (reasoning(), call(f"c{n}"), output(f"c{n}")))],
    )
    earlier, counts, dumps = encoded(request(items[:-3]), to), [], orjson.dumps
    repaired = repair(request(items), to)
    monkeypatch.setattr(orjson, "dumps", lambda value: counts.append("role" in value) or dumps(value))
    DIALECTS[api].encode(repaired, to, earlier)
    assert 2 <= sum(counts) <= 5


@pytest.mark.parametrize(
    ("api", "theirs", "ours"),
    [
        ("chat", "messages[3].content: too long", "input[6].output: too long"),
        ("chat", "'messages[2].tool_calls[1].function.arguments'", "'input[5].arguments'"),
        ("chat", "messages.2.assistant.reasoning_content: no", "input[2].reasoning_content: no"),
        ("chat", "messages[1].content[0].image_url.detail", "input[1].content[0].detail"),
        ("chat", "at /messages/2/content", "at /input[3].content"),
        ("chat", "('body', 'messages', 2, 'tool_calls', 0, 'id')", "('body', 'input[4].call_id')"),
        ("chat", "tools[0].function.parameters.properties.user: no", "tools[0].parameters.properties.user: no"),
        ("chat", "'reasoning_effort' or 'response_format'", "'reasoning.effort' or 'text.format'"),
        ("chat", "too many messages. Sorry; see messages[99]", "too many messages. Sorry; see messages[99]"),
        ("messages", "messages.1.content.3.tool_use.id: no", "input[5].call_id: no"),
        ("messages", "messages.2.content.1.tool_result.content.0: no", "input[7].output[0]: no"),
        ("messages", "messages.0.content.0.text: no", "input[1].content[0].text: no"),
        ("messages", "tools.0.custom.input_schema.type: no", "tools[0].parameters.type: no"),
        ("messages", "max_tokens: 32000 > 8192", "max_output_tokens: 32000 > 8192"),
    ],
)
def test_an_errors_place_is_that_of_the_item(api, theirs, ours):
    request_sent = encoded(request("D U R A C1 C2 O1 O2"), target(api, needs_reasoning=True))
    assert DIALECTS[api].translate_error(ApiError("", theirs), request_sent).message == ours


@pytest.mark.parametrize(
    ("fields", "api", "url", "is_stated"),
    [
        ("kind=generic url=http://h/v1", "responses", "http://h/v1", False),
        ("kind=generic url=http://h/v1 api=responses", "responses", "http://h/v1", True),
        ("kind=generic url=http://h/v1 api=Chat", "chat", "http://h/v1", True),
        ("kind=generic url=http://h/v1/chat/completions/", "chat", "http://h/v1", True),
        ("kind=generic url=http://messages", "responses", "http://messages", False),
        ("kind=deepseek api=messages", "messages", "https://api.deepseek.com/anthropic/v1", True),
        ("kind=opencode-go", "messages", "https://opencode.ai/zen/go/v1", True),
        ("kind=opencode-go api=chat", "chat", "https://opencode.ai/zen/go/v1", True),
    ],
)
def test_a_channel_chooses_its_protocol(fields, api, url, is_stated):
    channel = parse_channel(f"name=c {fields}", ProfileLibrary())
    assert Target.of(channel.profile, "qwen4").profile.api == api
    assert channel.url == url
    assert channel.states_api("qwen4") == is_stated


def test_an_unknown_protocol_is_named():
    with pytest.raises(SettingError, match=r"unknown api 'message'.*messages"):
        parse_channel("name=c kind=openai api=message", ProfileLibrary())
