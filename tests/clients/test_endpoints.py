"""Every row of the table of endpoints."""

import json

import openai
import pytest
from openai.types.responses import CompactedResponse, Response, ResponseItemList

from relaycore.sim import DeepSeek, OpenAI, Reply, Say, ScriptedCall
from tests.build import FLASH, SHELL, history, output, user
from tests.clients.kinds import KINDS, json_reply, model_of, sdk, simulator_of, strictly
from tests.clients.sockets import socket_to
from tests.harness import CLIENT_KEY, KEYS, Relay

SIGNED = {"authorization": f"Bearer {CLIENT_KEY}"}
SECOND = f"Bearer {KEYS['SECOND_KEY']}"


@pytest.fixture
def paths(world, monkeypatch):
    """The other paths of OpenAI and of ChatGPT's backend, for this test alone."""
    paths = {}
    for server in (world.openai, world.chatgpt):
        monkeypatch.setattr(server, "other_paths", paths)
    return paths


@pytest.mark.parametrize("kind", KINDS)
def test_compaction_works_where_the_upstream_has_no_such_path(kinds, kind):
    kinds.server.upstream = simulator_of(kind, lambda seen: Say("The gist." if "<text 3>" in seen.prompt else "Hm."))
    body = {"model": f"on-{kind}", "input": history("U R C1 O1 A U"), "instructions": "Be brief."}
    answer = kinds.relay.http.post("/v1/responses/compact", json=body, headers=SIGNED)
    assert answer.status_code == 200, answer.text
    compacted = answer.json()
    assert [item["type"] for item in compacted["output"]] == ["message", "message", "compaction"]
    # The SDK's type leaves out the user's messages, which the API does return.
    strictly(CompactedResponse, {**compacted, "output": compacted["output"][-1:]})

    following = kinds.relay.post({"model": f"on-{kind}", "input": [*compacted["output"], user("next")], "stream": True})
    assert "response.completed" in following.text
    prompt = kinds.server.requests[-1].prompt
    assert [text in prompt for text in ("<text 0>", "The gist.", "<text 3>", "next")] == [True, True, False, True]
    assert {seen.body["model"] for seen in kinds.server.requests} == {model_of(kind)}


@pytest.mark.parametrize("kind", ["openai", "chatgpt"])
def test_compaction_goes_to_an_upstream_that_has_it_and_deepseek_can_go_on(world, paths, kind):
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": f"gAAAAA{kind}"}
    document = {"id": f"resp_{kind}", "object": "response.compaction", "created_at": 1, "output": [user("kept"), item]}
    paths["POST", "/responses/compact"] = lambda _: json_reply(document)
    model, login = ("second/x", {}) if kind == "openai" else ("gpt-6.1-sol", {"chatgpt-account-id": "account"})
    body = {"model": model, "input": history("U R C1 O1 C2")}
    assert world.relay.http.post("/v1/responses/compact", json=body, headers=SIGNED | login).json() == document
    (seen,) = getattr(world, kind).requests
    assert seen.body["model"] == "gpt-6.1-sol"
    assert seen.body["input"][-1]["type"] == "function_call_output", "the last call has got a result"
    assert not seen.body.keys() & {"stream", "store"}
    world.relay.post({"model": FLASH, "input": [*document["output"], user("next")]}, headers=login)
    assert "<text 3>" in world.deepseek.requests[-1].prompt


def test_a_compaction_too_deep_to_write_is_the_upstreams_fault(world, paths):
    item = {"type": "compaction", "encrypted_content": "gAAAAAdeep", "deep": json.loads("[" * 300 + "]" * 300)}
    document = json.dumps({"id": "resp_deep", "object": "response.compaction", "output": [item]})
    paths["POST", "/responses/compact"] = lambda _: Reply(200, [f"data: {document}\n\n".encode()])
    answer = world.relay.http.post("/v1/responses/compact", json={"model": "second/x", "input": "hi"}, headers=SIGNED)
    assert answer.json()["error"]["code"] == "bad_upstream_answer"


def test_compaction_takes_a_response_id_and_needs_a_model(world):
    with sdk(world.relay) as client:
        first = client.responses.create(model=FLASH, input="remember 17")
        compacted = client.responses.compact(model=FLASH, previous_response_id=first.id)
        assert "remember 17" in world.deepseek.requests[-1].prompt
        assert compacted.output[-1].type == "compaction"
    assert world.relay.http.post("/v1/responses/compact", json={"input": "hello"}).json()["error"]["param"] == "model"


def test_tokens_are_counted_for_the_request_that_would_be_sent(world, paths):
    paths["POST", "/responses/input_tokens"] = lambda _: json_reply({"input_tokens": 7})
    with sdk(world.relay) as client:
        assert client.responses.input_tokens.count(model="second/x", input=history("U C1")).input_tokens == 7
    (seen,) = world.openai.requests
    assert seen.body["model"] == "gpt-6.1-sol"
    assert seen.headers["authorization"] == SECOND
    assert seen.body["input"][-1]["type"] == "function_call_output"


@pytest.mark.parametrize("path", ["/chat/completions", "/embeddings", "/not/invented"])
def test_an_alias_is_rewritten_on_any_other_path(world, paths, path):
    paths["POST", path] = lambda _: json_reply({"fine": True})
    as_given = b'{ "model": "gpt-5.5", "seed": 1e2 }'
    for content in (b'{"model":"second/x","seed":%d}' % 2**70, as_given):
        assert world.relay.http.post(f"/v1{path}", content=content, headers=SIGNED).json() == {"fine": True}
    assert [(seen.raw, seen.headers["authorization"]) for seen in world.openai.requests] == [
        (b'{"model":"gpt-6.1-sol","seed":%d}' % 2**70, SECOND),
        (as_given, SIGNED["authorization"]),
    ]


@pytest.mark.parametrize("kind", ["deepseek", "generic"])
def test_the_log_answers_for_an_upstream_that_stores_nothing(kinds, kind):
    kinds.server.upstream = simulator_of(kind, lambda _: Say("On it.", [ScriptedCall("shell", {})]))
    with sdk(kinds.relay) as client, sdk(kinds.relay, "sk-stranger-0123456789") as stranger:
        first = client.responses.create(model=f"on-{kind}", input="one", tools=[SHELL])
        given = [output(first.output[-1].call_id), {"role": "user", "content": "two"}]
        made = client.responses.create(model=f"on-{kind}", input=given, tools=[SHELL], previous_response_id=first.id)
        for ask in (stranger.responses.retrieve, stranger.responses.input_items.list, stranger.responses.delete):
            with pytest.raises(openai.NotFoundError):
                ask(made.id)

        read = strictly(Response, kinds.relay.http.get(f"/v1/responses/{made.id}", headers=SIGNED).json())
        assert [item.to_dict() for item in read.output] == [item.to_dict() for item in made.output]
        assert read.id == made.id
        assert read.created_at == made.created_at
        assert read.status == "completed"
        assert read.usage.total_tokens == made.usage.total_tokens
        assert read.previous_response_id == first.id

        page = kinds.relay.http.get(f"/v1/responses/{made.id}/input_items", headers=SIGNED).json()
        newest_first = strictly(ResponseItemList, page).data
        paged = list(client.responses.input_items.list(made.id, order="asc", limit=2))
        assert [item.id for item in paged] == [item.id for item in reversed(newest_first)]
        assert [item.content[0].text for item in paged if item.type == "message"] == ["one", "On it.", "two"]
        for wrong in ({"limit": 0}, {"limit": 101}, {"after": "msg_unknown"}):
            with pytest.raises(openai.BadRequestError, match=next(iter(wrong))):
                client.responses.input_items.list(made.id, **wrong)
        with pytest.raises(openai.BadRequestError, match="background"):
            client.responses.cancel(made.id)

        client.responses.delete(first.id)
        for ask in (client.responses.retrieve, client.responses.input_items.list, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                ask(first.id)
        with pytest.raises(openai.BadRequestError, match="not found"):
            client.responses.create(model=f"on-{kind}", input="three", previous_response_id=first.id)
        assert len(list(client.responses.input_items.list(made.id))) == len(paged), "a later response stays whole"
    assert len(kinds.server.requests) == 2


def test_a_stored_response_is_streamed_again_from_the_log(world):
    with sdk(world.relay) as client:
        made = client.responses.create(model=FLASH, input="hello")
        events = list(client.responses.retrieve(made.id, stream=True))
        later = list(client.responses.retrieve(made.id, stream=True, starting_after=2))
    assert events[0].type == "response.created"
    assert events[-1].response.output_text == "Done."
    assert later == events[3:]


@pytest.mark.parametrize("stream", [False, True])
def test_a_background_response_is_found_where_it_was_made(world, paths, stream):
    queued = {"id": f"resp_{stream}", "object": "response", "status": "queued", "background": True, "output": []}
    world.openai.upstream = lambda _: json_reply(queued)
    below = f"/responses/{queued['id']}"
    asked = [("GET", below), ("GET", f"{below}/input_items"), ("POST", f"{below}/cancel"), ("DELETE", below)]
    paths |= dict.fromkeys(asked, lambda _: json_reply(queued))
    made = world.relay.post({"model": "second/x", "input": "hello", "background": True, "stream": stream})
    assert queued["id"] in made.text
    assert "failed" not in made.text
    stranger = world.relay.http.get(f"/v1{below}", headers={"authorization": "Bearer sk-stranger-0123456789"})
    assert stranger.status_code == 404
    for method, path in asked:
        assert world.relay.http.request(method, f"/v1{path}?x=1", headers=SIGNED).json() == queued
    assert [(seen.path, seen.headers["authorization"]) for seen in world.openai.requests[1:]] == [
        (f"/v1{path}?x=1", SECOND) for _, path in asked
    ]


def test_a_stored_prompt_may_name_the_model_even_when_all_else_goes_to_deepseek(world, tmp_path):
    def with_its_model(seen):
        return OpenAI()(type(seen)({**seen.body, "model": "gpt-5.5"}, seen.headers))

    world.openai.upstream, world.deepseek.upstream = with_its_model, DeepSeek()
    raw = b'{"prompt": {"id": "pmpt_1"}, "input": "hello"}'
    with Relay(tmp_path, [*world.settings, "relay_route=*=deepseek:deepseek-flash"]) as relay:
        assert relay.post(raw).json()["status"] == "completed"
        with socket_to(relay) as socket:
            first = socket.turn("remember 17", model=None, prompt={"id": "pmpt_1"})
            socket.turn("go on", first, model=None, prompt={"id": "pmpt_1"})
    assert world.openai.requests[0].raw == raw
    assert world.openai.requests[0].path == "/v1/responses"
    assert "remember 17" in str(world.openai.requests[-1].body["input"])
    assert world.deepseek.requests == []
