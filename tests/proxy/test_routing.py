"""Routes, credentials and access, through a real mitmdump."""

import base64
import json
import socket
import ssl

import httpx
import psutil
import pytest
import zstandard

from relaycore.sim import DeepSeek, Reply, Server
from relaycore.sim.script import Rejection
from tests.build import capture, request
from tests.harness import CLIENT_KEY, KEYS, Relay, channels, output_of, tls_for_loopback, until

ACCOUNT = {"chatgpt-account-id": "acct-1", "cookie": "a=b", "openai-organization": "org-1", "x-api-key": "k"}


@pytest.mark.parametrize(
    ("model", "headers", "server", "upstream_model", "key"),
    [
        ("deepseek-v4-pro", ACCOUNT, "deepseek", "deepseek-v4-pro", KEYS["DEEPSEEK_API_KEY"]),
        ("ds/gpt-6.1-sol", {}, "deepseek", "deepseek-flash", KEYS["DEEPSEEK_API_KEY"]),
        ("gpt-5.5", {}, "openai", "gpt-5.5", CLIENT_KEY),
        ("gpt-5.5", ACCOUNT, "chatgpt", "gpt-5.5", CLIENT_KEY),
        ("second/x", ACCOUNT, "openai", "gpt-6.1-sol", KEYS["SECOND_KEY"]),
    ],
)
def test_models_reach_their_channel_with_its_credential(world, model, headers, server, upstream_model, key):
    answer = world.relay.post(request("U", model), headers=headers)
    assert answer.json()["output"][-1]["content"][0]["text"] == "Done."
    (seen,) = getattr(world, server).requests
    assert seen.body["model"] == upstream_model
    assert seen.headers["authorization"] == f"Bearer {key}"
    assert set(ACCOUNT) & set(seen.headers) == (set(headers) if key == CLIENT_KEY else set())


@pytest.mark.parametrize("encoding", [{}, {"content-encoding": "zstd"}])
def test_a_gpt_request_that_needs_no_change_goes_byte_for_byte(world, encoding):
    raw = json.dumps(capture("lite_first")["body"], indent=3).encode()
    raw = zstandard.compress(raw) if encoding else raw
    assert output_of(world.relay.post(raw, headers=encoding))
    assert world.openai.requests[0].raw == raw


def test_other_paths_reach_the_right_upstream(world):
    for key, more in ((CLIENT_KEY, {}), (CLIENT_KEY, ACCOUNT), (KEYS["DEEPSEEK_API_KEY"], {})):
        assert world.relay.http.get("/v1/models?v=1", headers={"authorization": f"Bearer {key}", **more}).is_success
    seen = [
        (one.path, one.headers["authorization"][7:])
        for s in (world.openai, world.chatgpt, world.deepseek)
        for one in s.requests
    ]
    assert seen == [
        ("/v1/models?v=1", CLIENT_KEY),
        ("/backend-api/codex/models?v=1", CLIENT_KEY),
        ("/models?v=1", KEYS["DEEPSEEK_API_KEY"]),
    ]


@pytest.mark.parametrize(
    ("body", "options", "status", "cause"),
    [
        (request("U", "gpt-5.5"), {"key": KEYS["DEEPSEEK_API_KEY"]}, 400, "key of channel deepseek"),
        (request("U"), {"headers": {"origin": "http://127.0.0.1:1"}}, 403, "browser"),
        (request("U"), {"headers": {"upgrade": "websocket", "connection": "upgrade"}}, 426, "WebSocket"),
        (b'{"model": ', {}, 400, "not valid JSON"),
        (b"{}", {"headers": {"content-encoding": "zstd"}}, 400, "not valid zstd"),
        (request([{"role": 5}]), {}, 400, "input[0].role"),
        (request("U", conversation="conv_1"), {}, 400, "conversation"),
    ],
)
def test_a_refusal_names_its_cause_and_forwards_nothing(world, body, options, status, cause):
    answer = world.relay.post(body, **options)
    assert answer.status_code == status, answer.text
    assert cause in answer.json()["error"]["message"], answer.text
    assert world.deepseek.requests == world.openai.requests == []


def test_an_upstream_error_arrives_unchanged(world):
    reply = Rejection("Insufficient Balance", status=402).reply("application/octet-stream")
    world.deepseek.upstream = lambda _: reply
    answer = world.relay.post(request("U", stream=True))
    assert (answer.status_code, answer.content, answer.headers["content-type"]) == (
        402,
        *reply.chunks,
        "application/octet-stream",
    )


def test_a_fault_of_our_own_fails_closed(world, tmp_path):
    saboteur = tmp_path / "saboteur.py"
    saboteur.write_text("import relaycore.proxy.turn.planner as planner\nplanner.repair = lambda *_: 1 / 0\n")
    with Relay(tmp_path, world.settings, "-s", saboteur, mode=f"reverse:{world.openai.url}") as relay:
        answer = relay.post(request("U"))
    assert answer.status_code == 400
    assert "ZeroDivisionError" in answer.json()["error"]["message"]
    assert world.deepseek.requests == world.openai.requests == []


def test_regular_mode_touches_only_the_channels_hosts(world, tmp_path):
    context, authority = tls_for_loopback(tmp_path / "tls")
    with Server(DeepSeek(), context) as other, Relay(tmp_path, world.settings, mode="regular", env={}) as relay:
        own_key = {"authorization": f"Bearer {CLIENT_KEY}"}
        # Trusting only the server's own authority proves that the connection was not intercepted.
        with httpx.Client(
            proxy=relay.url, verify=ssl.create_default_context(cafile=authority), headers=own_key
        ) as client:
            assert client.post(f"{other.url}/responses", json=request("U C1 O1")).status_code == 400
            assert client.post(f"{world.deepseek.url}/v1/responses", json=request("U C1 O1")).status_code == 200
            elsewhere = client.post(f"{world.openai.url}/v1/responses", json=request("U"))
            strayed = client.post(f"{world.deepseek.url}/responses", json=request("U", "gpt-5.5"))
    assert [seen.headers["authorization"] for seen in world.deepseek.requests] == [f"Bearer {CLIENT_KEY}"]
    assert elsewhere.status_code == 400
    assert "DEEPSEEK_API_KEY" in elsewhere.text
    assert strayed.json()["error"]["code"] == "wrong_key"
    assert world.openai.requests == []


def test_it_listens_on_loopback_unless_told_otherwise(tmp_path):
    relay = Relay(tmp_path, channels())
    relay.host = ""
    with relay:
        until(lambda: "listening at 127.0.0.1:" in relay.log)
        sockets = psutil.Process(relay.process.pid).net_connections()
        assert [one.laddr.ip for one in sockets if one.status == "LISTEN"] == ["127.0.0.1"]


def test_options_change_while_it_runs_and_a_bad_one_is_refused(world, tmp_path):
    changer = tmp_path / "changer.py"
    changer.write_text(
        "from contextlib import suppress\n"
        "from mitmproxy import ctx, exceptions\n"
        "def requestheaders(flow):\n"
        "    print('tcp_timeout', ctx.options.tcp_timeout)\n"
        "    with suppress(exceptions.OptionsError):\n"
        "        ctx.options.relay_route = [flow.request.headers['route']]\n"
    )
    with Relay(tmp_path, world.settings, "-s", changer) as relay:
        for route in ("m=deepseek:deepseek-flash", "m=deepseek:deepseek-v4-pro", "m=nowhere"):
            assert relay.post(request("U", "m"), headers={"route": route}).status_code == 200
    assert [seen.body["model"] for seen in world.deepseek.requests] == ["deepseek-flash", *["deepseek-v4-pro"] * 2]
    assert "tcp_timeout 3600" in relay.log, "a long silent think must outlast mitmproxy's ten minutes"


def test_other_machines_need_the_token(world, tmp_path):
    afar = tmp_path / "afar.py"
    afar.write_text("def client_connected(client):\n    client.peername = ('192.168.0.9', 1)\n")  # Only a label.
    settings, env = [*world.settings, "relay_token_env=TOKEN"], {**KEYS, "TOKEN": "open-sesame-0123"}
    with Relay(tmp_path, settings, "-s", afar, env=env) as relay:
        gpt = request("U", "gpt-5.5")
        assert [relay.post(gpt, headers={"x-relay-token": token}).status_code for token in ("", "wrong")] == [403, 403]
        assert relay.post(gpt, headers={"x-relay-token": env["TOKEN"]}).status_code == 200
        assert relay.post(gpt, key=env["TOKEN"]).status_code == 200
    assert len(world.openai.requests) == 2
    assert "sesame" not in str([seen.headers for seen in world.openai.requests])
    with Relay(tmp_path, settings, "-s", afar, env=env, mode="regular") as relay:
        for login, status in ((b"a:wrong", b"407"), (b"a:" + env["TOKEN"].encode(), b"200")):
            with socket.create_connection(("127.0.0.1", relay.port)) as tunnel:
                connect = b"CONNECT 127.0.0.1:%d HTTP/1.1\r\nproxy-authorization: Basic %b\r\n\r\n"
                tunnel.sendall(connect % (world.openai.server_port, base64.b64encode(login)))
                assert tunnel.recv(100).split()[1] == status


@pytest.mark.parametrize(
    ("setting", "line"),
    [
        ("relay_rout=a=b", "did you mean relay_route?"),
        ("relay_route=a=deepsek", "did you mean deepseek?"),
        ("stream_large_bodies=1m", "unset stream_large_bodies"),
    ],
)
def test_a_bad_setting_stops_mitmdump(tmp_path, setting, line):
    relay = Relay(tmp_path, [*channels(), setting]).spawn()
    try:
        assert relay.process.wait(30) == 1
    finally:
        relay.process.kill()
    assert line in relay.log
    assert "Traceback" not in relay.log


def served_by(world):
    counts = len(world.deepseek.requests), len(world.openai.requests)
    world.deepseek.requests.clear()
    world.openai.requests.clear()
    return {(1, 0): "deepseek", (0, 1): "openai"}[counts]


def test_a_thread_stays_through_an_outage_and_leaves_a_failed_channel(world, tmp_path):
    def turn(relay, thread="t", model="either", **headers):
        return relay.post(request("U", model), thread, headers).status_code, served_by(world)

    with Relay(tmp_path, world.settings) as relay:
        world.deepseek.upstream = lambda _: Reply(503, [b"busy"])
        assert [turn(relay), turn(relay)] == [(503, "deepseek")] * 2
        world.deepseek.upstream = lambda _: Rejection("Insufficient Balance", status=402).reply()
        assert relay.post(request("U", "either"), "t").status_code == 200
        assert len(world.deepseek.requests) == 1
        world.deepseek.requests.clear()
        assert served_by(world) == "openai"
        assert turn(relay) == (200, "openai")
        world.deepseek.upstream = DeepSeek()
        assert [turn(relay), turn(relay, "another")] == [(200, "openai"), (200, "deepseek")]
    with relay:
        assert turn(relay) == (200, "openai")
        assert turn(relay, model="deepseek-flash") == (200, "deepseek")
        assert turn(relay, "review", "codex-auto-review", **{"x-codex-parent-thread-id": "t"}) == (200, "deepseek")
        assert turn(relay, "lone review", "codex-auto-review") == (200, "openai")
