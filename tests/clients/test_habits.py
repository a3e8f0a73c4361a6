"""What clients other than Codex send, checked by what the model reads."""

import base64
import io
import itertools
import json
import uuid

import pytest
from PIL import Image

from relaycore.sim import DeepSeek, OpenAI, Say, ScriptedCall
from relaycore.sim.deepseek import dsml
from tests.build import EXEC, FLASH, SHELL, output, user
from tests.clients.kinds import json_reply, simulator_of
from tests.harness import CLIENT_KEY

CLOSED = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}
STRICT = {"type": "function", "name": "exact", "strict": True, "parameters": CLOSED}
KINDS = ["deepseek", "generic", "openai"]


def ask(relay, model, given, key=CLIENT_KEY, **fields):
    """With no header that names a thread."""
    body = {"model": model, "input": given, "tools": [SHELL]} | fields
    return relay.http.post("/v1/responses", json=body, headers={"authorization": f"Bearer {key}"})


def first_turn(kinds, kind, calls=1, **fields):
    """Its question, which no other test asks, and the response."""
    say = Say("On it.", [ScriptedCall("shell", {"n": f"argument-{n}"}) for n in range(calls)], "A thought.")
    kinds.server.upstream = simulator_of(kind, lambda _: say)
    question = user(f"question {uuid.uuid4()}")
    return question, ask(kinds.relay, f"on-{kind}", [question], **fields).json()


def results_for(response):
    calls = [item for item in response["output"] if "call_id" in item]
    return [output(call["call_id"], f"result-{number}") for number, call in enumerate(calls)]


def counts(server, *texts):
    assert server.requests[-1].status == 200
    return [server.requests[-1].prompt.count(text) for text in texts]


def test_strict_tools_mix_with_anything(world):
    world.deepseek.upstream = DeepSeek(lambda _: Say('{"a": "b"}'))
    others = [[], [SHELL], [{**SHELL, "strict": False}], [EXEC], [{**SHELL, "strict": True}], [{"type": "web_search"}]]
    formats = [{"type": "text"}, {"type": "json_object"}, {"type": "json_schema", "name": "f", "schema": CLOSED}]
    formats.append({**formats[-1], "strict": True})
    for other, form in itertools.product(others, formats):
        answer = ask(world.relay, FLASH, "Answer in JSON.", tools=[STRICT, *other], text={"format": form})
        assert answer.status_code == 200, (other, form, answer.text)
        assert '"name": "exact"' in world.deepseek.requests[-1].prompt
    assert len(world.deepseek.requests) == len(others) * len(formats), "none needed healing"
    assert world.deepseek.requests[0].body["tools"][0]["strict"] is True, "alone, it stays strict"


@pytest.mark.parametrize("made_on", KINDS)
@pytest.mark.parametrize("typed", [{"type": "item_reference"}, {}])
def test_a_reference_stands_for_its_item(world, kinds, made_on, typed):
    question, first = first_turn(kinds, made_on)
    given = [question, *({**typed, "id": item["id"]} for item in first["output"]), *results_for(first), user("next")]
    ask(kinds.relay, FLASH, given)
    assert counts(world.deepseek, "A thought.", "On it.", "argument-0", "result-0", "next") == [1] * 5

    for key, items in (("sk-stranger-0123456789", given), (CLIENT_KEY, [question, {**typed, "id": "msg_unknown"}])):
        refused = ask(kinds.relay, FLASH, items, key)
        assert refused.status_code == 400
        assert refused.json()["error"]["code"] == "item_not_found"
    assert len(world.deepseek.requests) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("again", ["nothing", "the calls", "the answer", "everything", "everything without ids"])
def test_what_is_sent_again_beside_an_id_reaches_the_model_once(kinds, kind, again):
    question, first = first_turn(kinds, kind, calls=2)
    said = first["output"]
    bare = [{name: value for name, value in item.items() if name not in ("id", "status")} for item in said[1:]]
    repeated = {"nothing": [], "the calls": said[-2:], "the answer": said, "everything": [question, *said]}
    given = repeated.get(again, [question, *bare]) + results_for(first)
    ask(kinds.relay, f"on-{kind}", given, previous_response_id=first["id"])
    texts = ("question ", "A thought.", "On it.", "argument-0", "argument-1", "result-0", "result-1")
    assert counts(kinds.server, *texts) == [1] * 7


@pytest.mark.parametrize("kept", [slice(1, None), slice(2, None), slice(3, None)], ids=["A C C", "C C", "the last C"])
def test_dropped_reasoning_is_put_back(kinds, kept):
    question, first = first_turn(kinds, "deepseek", calls=2)
    items = [{name: value for name, value in item.items() if name != "id"} for item in first["output"][kept]]
    ask(kinds.relay, "on-deepseek", [question, *items, *results_for({"output": items})])
    assert counts(kinds.server, "A thought.", "argument-1") == [1, 1]


def test_a_tool_that_joins_stays_in_its_place_though_reasoning_is_dropped(kinds):
    question, answer = first_turn(kinds, "deepseek")
    given, prompts = [question], []
    for tools in ([SHELL], [SHELL, STRICT], [SHELL, STRICT]):
        items = [{name: value for name, value in item.items() if name != "id"} for item in answer["output"][1:]]
        given += [*items, *results_for({"output": items})]
        kinds.server.upstream = DeepSeek(
            lambda _: Say("", [ScriptedCall("shell", {"n": uuid.uuid4().hex})], "A thought.")
        )
        answer = ask(kinds.relay, "on-deepseek", given, tools=tools).json()
        prompts.append(kinds.server.requests[-1].prompt)
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(prompts))


@pytest.mark.parametrize(
    "following",
    [
        [
            {"type": "shell_call", "id": "sh_1", "call_id": "c", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "c", "output": []},
        ],
        [{"type": "mcp_call", "id": "mcp_1", "name": "a.b", "server_label": "s", "arguments": "{"}],
        [{"type": "computer_call", "id": "cu_1", "call_id": "c"}, {"type": "computer_call_output", "call_id": "c"}],
        [{"type": "not_invented_yet", "id": "new_1", "content": 5}],
        [{"type": "item_reference", "id": "fc_elsewhere"}, output("c")],
        [{"id": "fc_elsewhere"}, output("c")],
    ],
    ids=lambda items: items[0].get("type", "a bare id"),
)
def test_openai_gets_what_the_relay_does_not_know_byte_for_byte(world, following):
    world.openai.upstream = lambda _: json_reply({"id": f"resp_{uuid.uuid4()}", "status": "completed", "output": []})
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAAAsealed"}
    raw = json.dumps({"model": "gpt-5.5", "input": [user(), thought, *following, user()]}, indent=1).encode()
    assert world.relay.post(raw).status_code == 200
    assert [seen.raw for seen in world.openai.requests] == [raw]


def with_image(**fields):
    return [{"role": "user", "content": [{"type": "input_text", "text": "Look."}, {"type": "input_image", **fields}]}]


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_url_may_be_an_object(kinds, kind):
    Image.new("RGB", (64, 64), "red").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    kinds.server.upstream = simulator_of(kind, lambda _: Say("Red."))
    ask(kinds.relay, f"on-{kind}", with_image(image_url={"url": url, "detail": "low"}))
    (seen,) = kinds.server.requests
    assert seen.status == 200
    assert seen.body["input"][0]["content"][1]["image_url"] == url


def test_an_image_by_file_id_reaches_only_who_has_the_file(world):
    world.openai.upstream = OpenAI()
    for model in ("gpt-5.5", FLASH):
        ask(world.relay, model, with_image(file_id="file-abc"))
    assert counts(world.openai, "file-abc") == [1]
    assert [seen.status for seen in world.deepseek.requests] == [200]
    assert "image" in world.deepseek.requests[0].prompt.partition("Look.")[2], "the model is told what is missing"


@pytest.mark.parametrize("kind", ["deepseek", "generic"])
@pytest.mark.parametrize(
    "choice",
    [{"type": name} for name in ("shell", "apply_patch", "web_search", "image_generation")]
    + [{"type": "mcp", "server_label": "s"}, {"type": "custom", "name": "exec"}, {"type": "function", "name": "shell"}]
    + [{"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "shell"}]}],
    ids=lambda choice: choice["type"],
)
def test_any_tool_choice_is_understood(kinds, kind, choice):
    kinds.server.upstream = simulator_of(kind, lambda _: Say("Done."))
    declared = [] if choice["type"] in ("custom", "function", "allowed_tools") else [choice]
    ask(kinds.relay, f"on-{kind}", "hello", tools=[SHELL, EXEC, *declared], tool_choice=choice)
    (seen,) = kinds.server.requests
    sent = seen.body.get("tool_choice", "auto")
    assert seen.status == 200
    for chosen in [] if isinstance(sent, str) else sent.get("tools", [sent]):
        assert any(chosen.items() <= tool.items() for tool in seen.body["tools"])


@pytest.mark.parametrize("quoted", [['"shell"'], ['"n"', '"false"'], ['"shell"', '"n"', '"false"', '"true"']])
def test_leaked_markup_may_have_single_quotes(world, quoted):
    markup = dsml([ScriptedCall("shell", {"n": 1, "text": "it's"})]).replace("｜", "||")
    for word in quoted:
        markup = markup.replace(word, word.replace('"', "'"))
    world.deepseek.upstream = DeepSeek(lambda seen: Say(markup if "On it." in seen.prompt else f"On it.\n\n{markup}"))
    *_, said, call = ask(world.relay, FLASH, "hello").json()["output"]
    assert said["content"][0]["text"].strip() == "On it."
    assert call["name"] == "shell"
    assert json.loads(call["arguments"]) == {"n": 1, "text": "it's"}
