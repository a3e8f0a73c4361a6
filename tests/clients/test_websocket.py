"""The WebSocket protocol, through a real mitmdump."""

import json
import re

import httpx
import psutil
import pytest
from mitmproxy import io
from websockets.exceptions import ConnectionClosed, InvalidStatus

from relaycore.config.routing import providers
from relaycore.core.wire.limits import MAX_BODY_BYTES
from relaycore.proxy.websocket import MAX_LANES, MAX_WAITING_FRAMES
from relaycore.sim import DeepSeek, OpenAI, Reply, Say, ScriptedCall
from relaycore.sim.script import Rejection
from tests.build import FLASH, output, request, user
from tests.clients.sockets import Stalling, socket_to
from tests.harness import CLIENT_KEY, DEAD_END, KEYS, Relay, output_of, relaycore, until

CHINESE = "鹈鹕骑自行车。" * 3000
TOKEN = "open-sesame-0123"


def counting(seen):
    number = seen.prompt.count("result-") + 1
    return Say(f"Step {number}.", [ScriptedCall("shell", {"step": number})], f"Thought {number}.")


def result_for(response, text):
    return output(response["output"][-1]["call_id"], text)


def test_a_socket_gives_the_model_the_prompts_that_http_does(world):
    world.deepseek.upstream = DeepSeek(counting)
    items = [user(CHINESE)]
    for number in range(3):
        items += output_of(world.relay.post(request(items, stream=True, store=False)))
        items.append(output(items[-1]["call_id"], f"result-{number}"))
    with socket_to(world.relay) as socket:
        response = socket.turn([], socket.turn([user(CHINESE)], generate=False))
        for number in range(2):
            response = socket.turn([result_for(response, f"result-{number}")], response)
    prompts = [seen.prompt for seen in world.deepseek.requests]
    assert prompts[3:] == prompts[:3]
    assert CHINESE in prompts[-1]
    assert "Thought 2." in prompts[-1]
    assert [entry.ending for entry in world.relay.entries(socket.thread, at_least=3)] == ["completed"] * 3
    last = world.deepseek.requests[-1]
    assert last.headers["authorization"] == f"Bearer {KEYS['DEEPSEEK_API_KEY']}"
    assert not [name for name in last.headers if "websocket" in name or name in ("upgrade", "x-relay-ticket")]


def test_a_long_answer_arrives_whole(world):
    world.openai.upstream = OpenAI(lambda _: Say(CHINESE * 20))
    with socket_to(world.relay) as socket:
        assert socket.turn("hello", model="gpt-5.5")["output"][-1]["content"][0]["text"] == CHINESE * 20


@pytest.fixture(scope="module")
def forgetful(_shared_world, tmp_path_factory):
    """A regular proxy that has no log, saves its flows, and takes its clients to be on another machine."""
    folder = tmp_path_factory.mktemp("forgetful")
    afar = folder / "afar.py"
    afar.write_text("def client_connected(client):\n    client.peername = ('192.168.0.9', 1)\n")  # Only a label.
    settings = [*_shared_world.settings, "relay_session_log=false", "relay_token_env=TOKEN"]
    arguments = ["-w", folder / "flows", "-s", afar, "--mode", f"reverse:{DEAD_END}@localhost:0"]
    with Relay(folder, settings, *arguments, mode="regular", env=KEYS | {"TOKEN": TOKEN}) as relay:
        until(lambda: relay.log.count("listening at") == 2)
        relay.port = int(re.search(r"reverse proxy .* 127\.0\.0\.1:(\d+)", relay.log)[1])
        relay.proxy = "http://me:{}@{}".format(TOKEN, re.search(r"\) proxy listening at (\S+:\d+)", relay.log)[1])
        yield relay
    assert "Traceback" not in relay.log


def test_another_machine_needs_the_token(world, forgetful):
    with pytest.raises(InvalidStatus, match="403"), socket_to(forgetful, headers={"x-relay-token": "wrong"}):
        pass
    with socket_to(forgetful, headers={"x-relay-token": TOKEN}) as socket:
        socket.turn("hello", model="gpt-5.5")
    assert TOKEN not in str([seen.headers for seen in world.openai.requests])


def test_a_chain_crosses_models_and_channels_without_the_log(world, forgetful):
    world.deepseek.upstream, world.openai.upstream = DeepSeek(counting), OpenAI(counting)
    url = world.openai.url.replace("http", "ws") + "/v1/responses"
    with socket_to(forgetful, url, proxy=forgetful.proxy) as socket:
        response = socket.turn("set out")
        for number, model in enumerate(["gpt-5.5", "second/x", FLASH]):
            response = socket.turn([result_for(response, f"result-{number}")], response, model)
    assert response["output"][1]["content"][0]["text"].strip() == "Step 4."
    for text in ("set out", "Thought 1.", "Step 2.", "Step 3.", "result-2"):
        assert world.deepseek.requests[-1].prompt.count(text) == 1

    forgetful.entries(socket.thread, at_least=4)
    dump = forgetful.home.parent / "flows"
    with dump.open("rb") as file:
        flows = [(flow.request.method, flow.response.status_code) for flow in io.FlowReader(file).stream()]
    assert flows[-5:] == [("GET", 101)] + [("POST", 200)] * 4
    assert not [secret for secret in (CLIENT_KEY, TOKEN, *KEYS.values()) if secret.encode() in dump.read_bytes()]


def test_a_providers_path_leads_to_that_provider(world):
    provider = providers.CodexProvider("own", f"{world.chatgpt.url}/openai/v1")
    folder = providers.folder_in(world.relay.home) / "socket"
    folder.mkdir(parents=True)
    (folder / providers.FILE_NAME).write_text(providers.as_text([provider]))
    world.chatgpt.upstream = OpenAI()
    with socket_to(world.relay, f"/via/{provider.key}/v1/responses?api-version=1") as socket:
        socket.turn("hello", model="gpt-5.5")
    assert [seen.path for seen in world.chatgpt.requests] == ["/openai/v1/responses?api-version=1"]


def test_an_id_from_elsewhere_is_refused_unless_it_was_to_be_stored(world):
    with socket_to(world.relay) as socket:
        first = socket.turn("remember 17", store=True)
    with socket_to(world.relay) as socket:
        for previous, store in ((first, False), ({"id": "resp_unknown"}, True)):
            error = socket.last_event("go on", previous, store=store)
            assert error["status"] == 400
            assert error["error"]["code"] == "previous_response_not_found"
        assert len(world.deepseek.requests) == 1
        second = socket.turn("then 18", socket.turn([], first, store=True, generate=False), store=True)
        socket.turn("then 19", second)
    prompt = world.deepseek.requests[-1].prompt
    assert [prompt.count(text) for text in ("remember 17", "then 18", "then 19", "Done.")] == [1, 1, 1, 2]


def test_a_repeated_call_reaches_the_model_once(world):
    world.deepseek.upstream = DeepSeek(counting)
    with socket_to(world.relay) as socket:
        first = socket.turn("set out")
        socket.turn([*first["output"], result_for(first, "result-0")], first)
    assert world.deepseek.requests[-1].prompt.count("Step 1.") == 1


def test_long_integers_stay_exact_in_both_directions(world):
    big = 2**70 + 1
    search = {"type": "tool_search_call", "call_id": "c", "execution": "server", "arguments": {"n": big}}
    response = {"id": "resp_big", "status": "completed", "output": []}
    events = [
        {"type": "response.output_item.done", "item": search},
        {"type": "response.completed", "response": response},
    ]
    world.openai.upstream = lambda _: Reply(200, [f"data: {json.dumps(event)}\n\n".encode() for event in events])
    with socket_to(world.relay) as socket:
        socket.create([{"type": "new_kind", "n": -big}], model="gpt-5.5")
        *_, done, last = socket.until()
        assert done["item"].items() >= search.items()
        socket.turn("go on", last["response"], "gpt-5.5")
    assert world.openai.requests[-1].body["input"][:2] == [{"type": "new_kind", "n": -big}, search]


def test_each_turns_metadata_becomes_its_headers(world):
    metadata = {"x-codex-turn-metadata": '{"request_kind":"turn"}', "x-codex-window-id": "a\r\nx-more: 1", "own": "1"}
    moved = {"x-codex-turn-state": "state", "ws_request_header_x_openai_internal_codex_responses_lite": "true"}
    stays = {"ws_request_header_authorization": "Bearer other", "ws_request_header_content_length": "1"}
    handshake = {"x-codex-turn-metadata": "old", "x-codex-window-id": "old", "openai-beta": "responses_websockets=1"}
    with socket_to(world.relay, headers=handshake) as socket:
        socket.turn("hello", model="gpt-5.5", client_metadata=metadata | moved | stays)
    (seen,) = world.openai.requests
    assert seen.body["client_metadata"] == metadata | stays
    assert {name: value for name, value in seen.headers.items() if name.startswith(("x-", "openai", "auth"))} == {
        "authorization": f"Bearer {CLIENT_KEY}",
        "x-codex-turn-metadata": '{"request_kind":"turn"}',
        "x-codex-turn-state": "state",
        "x-openai-internal-codex-responses-lite": "true",
    }


def test_a_refusal_is_healed_and_a_spent_channel_is_left(world, forgetful):
    def check(body):
        if "top_p" in body:
            raise Rejection("Unsupported parameter: 'top_p' is not supported with this model.")

    world.deepseek.upstream = DeepSeek(check=check)
    with socket_to(forgetful, headers={"x-relay-token": TOKEN}) as socket:
        first = socket.turn("remember 17", top_p=0.5)
        # Leaving out `top_p` is a loss, so a control and a second refusal come first.
        assert [seen.status for seen in world.deepseek.requests] == [400, 200, 400, 200]
        assert [seen.is_control for seen in world.deepseek.requests] == [False, True, False, False]
        world.deepseek.upstream = lambda _: Rejection("Insufficient Balance", status=402).reply()
        socket.turn("go on", first, "either")
    assert "remember 17" in world.openai.requests[-1].prompt


def test_an_error_keeps_its_status_and_leaves_a_dump_and_the_history(world):
    body = json.dumps({"error": {"type": "usage_limit_reached", "message": "Later.", "resets_at": 5}}).encode()
    with socket_to(world.relay) as socket:
        first = socket.turn("remember 17")
        world.deepseek.upstream = lambda _: Reply(429, [body], {"retry-after": "7"})
        event = socket.last_event("go on", first)
        assert event["type"] == "error"
        assert event["status"] == 429
        assert event["headers"]["retry-after"] == "7"
        assert event["error"].items() >= json.loads(body)["error"].items()
        world.deepseek.upstream = DeepSeek()
        socket.turn("try again", first)
    assert "remember 17" in world.deepseek.requests[-1].prompt
    assert "go on" not in world.deepseek.requests[-1].prompt
    turn = event["headers"]["x-relay-turn"]
    (dump,) = until(lambda: list(world.relay.home.glob(f"failures/{turn}.*")))
    world.relay.entries(turn)
    assert b"remember 17" in dump.read_bytes()
    assert "Later." in relaycore("explain", turn, "--home", world.relay.home).stdout


@pytest.mark.parametrize("ending", ["cut", "early end", "error event"])
def test_a_broken_stream_ends_in_one_event(world, ending):
    def broken(seen):
        yield from DeepSeek()(seen).chunks[:5]
        if ending == "cut":
            raise OSError
        yield b'data: {"type": "error", "code": "server_error", "message": "Oh."}\n\n' * (ending == "error event")

    with socket_to(world.relay) as socket:
        world.deepseek.upstream = lambda seen: Reply(200, broken(seen))
        last = socket.last_event("hello")
        assert last["type"] == "response.failed"
        world.deepseek.upstream = DeepSeek()
        socket.turn("again")


@pytest.mark.parametrize("is_abrupt", [False, True])
def test_a_closed_socket_ends_the_upstream_request(world, is_abrupt):
    upstream = world.deepseek.upstream = Stalling(counting)
    with socket_to(world.relay) as socket:
        socket.create("set out")
        socket.until("response.output_text.delta")
        if is_abrupt:
            socket.connection.socket.shutdown(2)
    assert upstream.was_closed.wait(20)
    assert world.relay.entries(socket.thread)[0].ending == "abandoned"


def test_an_upstream_that_lingers_does_not_hold_up_the_next_turn(world):
    upstream = world.deepseek.upstream = Stalling(counting, "response.completed")
    with socket_to(world.relay) as socket:
        first = socket.turn("set out")
        socket.turn([result_for(first, "result-0")], first)
        assert upstream.was_closed.wait(20)


def test_an_interrupted_response_keeps_its_finished_items(world):
    upstream = world.deepseek.upstream = Stalling(counting)
    with socket_to(world.relay) as socket:
        socket.create("set out")
        response = socket.until("response.output_text.delta")[0]["response"]
        socket.send(type="response.interrupt", response_id=response["id"], mode="discard_partial_items")
        accepted, last = socket.until()
        assert accepted["type"] == "response.interrupt.accepted"
        assert last["type"] == "response.incomplete"
        assert [item["type"] for item in last["response"]["output"]] == ["reasoning"]
        assert upstream.was_closed.wait(20)
        socket.send(type="response.interrupt", response_id=response["id"])
        socket.until("response.interrupt.failed")
        socket.turn("stop that", response)
    prompt = world.deepseek.requests[-1].prompt
    assert "set out" in prompt
    assert "Step 1." not in prompt
    assert "stop that" in prompt


def test_lanes_run_side_by_side_and_only_so_much_may_wait(world):
    with socket_to(world.relay) as socket:
        shared = socket.turn("remember 17")
        world.deepseek.upstream = Stalling(counting)
        socket.create("slow", shared, stream_id="a")
        assert {event["stream_id"] for event in socket.until("response.output_text.delta")} == {"a"}
        socket.create("quick", shared, stream_id="b")
        assert {event["stream_id"] for event in socket.until()} == {"b"}
        prompt = world.deepseek.requests[-1].prompt
        assert "remember 17" in prompt
        assert "slow" not in prompt

        ends = [socket.last_event([], generate=False, stream_id=str(number)) for number in range(MAX_LANES - 2)]
        assert [event["type"] for event in ends[-2:]] == ["response.completed", "error"]
        for _ in range(MAX_WAITING_FRAMES + 1):
            socket.create("waits", stream_id="a")
        assert socket.until()[-1]["status"] == 429
    assert len(world.deepseek.requests) == 3


def test_a_bad_frame_gets_a_clear_error_and_the_socket_goes_on(world):
    deep = "[" * 300 + "]" * 300
    bad = {
        '{"type": ': "not valid JSON",
        "[]": "expected an object",
        '{"type": "response.create", "input": "hi"}': "'model'",
        '{"type": "response.create", "model": "m", "input": [{"role": 5}]}': "input[0].role",
        '{"type": "response.create", "model": "m", "stream_id": 5}': "stream_id",
        '{"type": "response.create", "model": "m", "input": ' + deep + "}": "nested",
        '{"type": "response.steer", "input": ' + deep + "}": "nested",
        '{"type": "session.update"}': "session.update",
        '{"model": "m"}': "response.create",
    }
    with socket_to(world.relay) as socket:
        first = socket.turn("remember 17")
        for frame, cause in bad.items():
            socket.connection.send(frame)
            (event,) = socket.until()
            assert event["status"] == 400, event
            assert cause in event["error"]["message"], event
        socket.send(type="response.steer", input="left", previous_response_id=first["id"])
        assert socket.until("response.steer.failed")[0]["steer"]["input"] == "left"
        frame = {"type": "response.create", "model": FLASH, "previous_response_id": first["id"], "input": "half \ud83d"}
        socket.connection.send(json.dumps(frame))
        socket.until("response.completed")
    assert ["remember 17" in seen.prompt for seen in world.deepseek.requests] == [True, True]
    assert "half \ufffd" in world.deepseek.requests[-1].prompt


def test_a_frame_past_the_limit_is_refused_by_its_header(world):
    with socket_to(world.relay) as socket:
        socket.connection.socket.sendall(b"\x81\xff" + (MAX_BODY_BYTES + 1).to_bytes(8) + b"mask" + b"x")
        with pytest.raises(ConnectionClosed, match="1009"):
            socket.until()


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/v1/responses", {"origin": "http://127.0.0.1:1"}, 403),
        ("/v1/realtime", {}, 426),
        ("/via/unknown/v1/responses", {}, 400),
    ],
)
def test_an_upgrade_has_the_guards_of_a_request(world, path, headers, status):
    with pytest.raises(InvalidStatus, match=str(status)), socket_to(world.relay, path, headers):
        pass


def test_the_inner_server_serves_nobody_without_a_ticket(world):
    with socket_to(world.relay):
        connections = psutil.Process(world.relay.process.pid).net_connections()
    (inner,) = (one.laddr for one in connections if one.status == "LISTEN" and one.laddr.port != world.relay.port)
    assert inner.ip == "127.0.0.1"
    assert httpx.get(f"http://127.0.0.1:{inner.port}/v1/responses", trust_env=False).status_code == 403
