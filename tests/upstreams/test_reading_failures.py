"""`minimize`, `probe` and `replay` read an upstream's failure as the relay does."""

import json

import pytest

from relaycore.sim import ChatSimulator, GenericSimulator, MessagesSimulator, Reply
from relaycore.sim.script import Rejection
from tests.build import request
from tests.upstreams.servers import able, json_reply, run

LONG_ID = "call_" + "a" * 50


def serve(home, gateway, upstream, api):
    gateway.upstream = upstream
    upstream.path = {"responses": "/responses", "chat": "/chat/completions", "messages": "/messages"}[api]
    (home / "profiles").mkdir()
    (home / "profiles" / "acme.yaml").write_text(f"extends: generic\napi: {api}\n")
    channel = f"name=acme kind=acme url={gateway.url}/v1 key_env=GW_KEY"
    (home / "mitm.conf").write_text(f"relay_channel: {channel}\nrelay_route: mine=acme:coder\n")


def saved(home, **fields):
    (home / "in.json").write_text(json.dumps({**request("U A U", stream=True), "model": "mine", **fields}))
    return home / "in.json"


def minimize(home, **fields):
    return run(home, "minimize", saved(home, **fields), "-o", home / "out.json", "--json")


def first_check(home):
    return json.loads(run(home, "probe", "mine", "--json").stdout)["checks"][0]


def cut_after_its_first_event(upstream):
    def chunks(seen):
        yield next(iter(upstream(seen).chunks))[:40]
        raise OSError("cut")

    return lambda seen: Reply(200, chunks(seen))


def refusing_the_effort(body):
    if body.get("reasoning_effort") == "high":
        raise Rejection("Invalid value for 'reasoning_effort': 'high'. Supported values are: 'low' and 'medium'.")


def refusing_long_ids(path):
    def check(body):
        for number, message in enumerate(body["messages"]):
            if message["role"] == "assistant" and LONG_ID in json.dumps(message):
                raise Rejection(f"messages.{number}.{path}: String should have at most 40 characters")

    return check


@pytest.mark.parametrize(
    ("simulator", "api", "path"),
    [(ChatSimulator, "chat", "tool_calls.0.id"), (MessagesSimulator, "messages", "content.0.tool_use.id")],
)
def test_minimize_finds_the_item_that_an_error_of_another_protocol_names(home, gateway, simulator, api, path):
    serve(home, gateway, simulator(check=refusing_long_ids(path)), api)
    call = {"type": "function_call", "call_id": LONG_ID, "name": "shell", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": LONG_ID, "output": "done"}
    report = json.loads(minimize(home, input=[{"role": "user", "content": "Go."}, call, output]).stdout)
    assert "call_id, in call shell" in report["culprit"]
    assert report["cure"] == {"limits": {"id": 40}}
    assert report["cure_was_accepted"]


@pytest.mark.parametrize(("status", "kind"), [(529, "overloaded_error"), (400, "insufficient_quota")])
def test_minimize_does_not_shrink_by_an_error_that_is_not_about_the_request(home, gateway, status, kind):
    serve(home, gateway, json_reply({"type": "error", "error": {"type": kind, "message": "No."}}, status), "messages")
    assert "Nothing was shrunk" in minimize(home).stderr
    assert len(gateway.requests) == 1


@pytest.mark.parametrize(("simulator", "api"), [(ChatSimulator, "chat"), (MessagesSimulator, "messages")])
def test_probe_takes_a_500_that_names_a_part_of_the_request_for_a_refusal(home, gateway, simulator, api):
    def refusing_images(body):
        if "iVBOR" in json.dumps(body):
            raise Rejection("messages.0.content.1.type: Input should be 'text'", "", 500)

    serve(home, gateway, simulator(able, check=refusing_images), api)
    report = json.loads(run(home, "probe", "mine", "--json").stdout)
    assert next(one["result"] for one in report["checks"] if one["name"] == "image") == "refused"


def test_replay_shows_the_error_for_a_saved_chat_body(home, gateway):
    serve(home, gateway, ChatSimulator(check=refusing_the_effort), "chat")
    body = {"model": "mine", "messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "high"}
    (home / "in.json").write_text(json.dumps(body))
    (report,) = json.loads(run(home, "replay", home / "in.json", "--json").stdout)
    assert report["repaired"]["error"].startswith("Invalid value for 'reasoning_effort'")


@pytest.mark.parametrize(
    ("simulator", "api"), [(GenericSimulator, "responses"), (ChatSimulator, "chat"), (MessagesSimulator, "messages")]
)
class TestAStreamThatIsCut:
    @pytest.fixture(autouse=True)
    def _cutting(self, home, gateway, simulator, api):
        serve(home, gateway, cut_after_its_first_event(simulator(able)), api)

    def test_minimize_says_that_the_connection_broke(self, home):
        assert "no verdict: 200 relaycore: the connection to channel acme" in minimize(home).stderr

    def test_probe_does_not_say_that_no_answer_came(self, home):
        assert first_check(home)["detail"] == "status 200"

    def test_replay_shows_the_status(self, home):
        (report,) = json.loads(run(home, "replay", saved(home), "--json").stdout)
        assert report["repaired"]["status"] == 200
