"""With `--mode reverse:GATEWAY`, what no route claims goes to the gateway, and its key goes nowhere else."""

import pytest
from mitmproxy.proxy.mode_specs import ProxyMode
from mitmproxy.test import tflow
from websockets.sync.client import connect

from relaycore.config.routing.credentials import ClientIdentity
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.routes import Router
from relaycore.core.wire.errors import RelayError
from relaycore.mitm import gate
from relaycore.sim import OpenAI, Server
from tests.build import request
from tests.cli.users import json_reply
from tests.harness import CLIENT_KEY, KEYS, Relay

GATEWAY, DEEPSEEK, OPENAI = "https://gateway.example", "https://api.deepseek.com", "https://api.openai.com"
MINE = f"name=mine kind=generic url={GATEWAY}/api/v3 key_env=SECOND_KEY"


def decided(target, model="m", path="/v1/responses", channels=(), routes=(), account=""):
    """The base URL, the profile and the key. Nothing is sent."""
    router, flow, client = Router(channels, routes), tflow.tflow(), ClientIdentity(CLIENT_KEY, account)
    flow.client_conn.proxy_mode, flow.request.path = ProxyMode.parse(f"reverse:{target}"), path
    addressed = gate.addressed_channels(router, flow)
    channel = router.destinations(model, router.default_channel(client, addressed))[0].channel
    try:
        key = Keys(router.channels.values(), KEYS).credential(channel, client, addressed).key
    except RelayError as error:
        return error.code
    return channel.url, channel.profile.name, "the client's" if key is None else key


@pytest.mark.parametrize(
    ("target", "given", "expected"),
    [
        (GATEWAY, {}, (f"{GATEWAY}/v1", "openai", "the client's")),
        (GATEWAY, {"account": "acct"}, (f"{GATEWAY}/v1", "openai", "the client's")),
        ("http://[::1]:81", {"path": "/team/responses?v=1"}, ("http://[::1]:81/team", "openai", "the client's")),
        ("https://api.x.ai", {}, ("https://api.x.ai/v1", "xai", "the client's")),
        (GATEWAY, {"channels": [MINE]}, (f"{GATEWAY}/api/v3", "generic", KEYS["SECOND_KEY"])),
        (GATEWAY, {"channels": [MINE], "path": "/b/v1/responses"}, (f"{GATEWAY}/b/v1", "openai", "the client's")),
        (GATEWAY, {"model": "deepseek-flash"}, (DEEPSEEK, "deepseek", KEYS["DEEPSEEK_API_KEY"])),
        (GATEWAY, {"routes": ["m=openai"]}, "wrong_key"),
        (GATEWAY, {"routes": ["m=o"], "channels": ["name=o kind=generic url=http://o"]}, ("http://o", "generic", "")),
        (DEEPSEEK, {"model": "deepseek-flash"}, (DEEPSEEK, "deepseek", KEYS["DEEPSEEK_API_KEY"])),
        (DEEPSEEK, {"model": "gpt-6"}, (DEEPSEEK, "deepseek", KEYS["DEEPSEEK_API_KEY"])),
        (OPENAI, {}, (f"{OPENAI}/v1", "openai", "the client's")),
        (OPENAI, {"account": "acct"}, ("https://chatgpt.com/backend-api/codex", "chatgpt", "the client's")),
        (OPENAI, {"channels": [MINE.replace("mine", "openai")]}, (f"{GATEWAY}/api/v3", "generic", KEYS["SECOND_KEY"])),
        ("http://127.0.0.1:9", {}, (f"{OPENAI}/v1", "openai", "the client's")),
    ],
)
def test_where_a_request_goes(target, given, expected):
    assert decided(target, **given) == expected


def test_in_regular_mode_a_key_for_one_vendor_does_not_follow_a_model_to_openai():
    router = Router()
    keys, addressed = Keys(router.channels.values(), KEYS), router.channels_at("api.deepseek.com", 443)
    with pytest.raises(RelayError, match="key of channel deepseek"):
        keys.credential(router.channels["openai"], ClientIdentity("sk-another-key-for-deepseek"), addressed)


def test_turns_sockets_and_other_paths_reach_the_gateway(world, tmp_path):
    with Server(OpenAI()) as gateway, Relay(tmp_path, world.settings, mode=f"reverse:{gateway.url}") as relay:
        key = {"authorization": f"Bearer {CLIENT_KEY}"}
        gateway.other_paths["POST", "/api/v1/embeddings"] = json_reply({})
        assert relay.post(request("U", "unrouted")).status_code == 200
        assert relay.http.post("/api/v1/embeddings?a=b", json={"model": "e", "input": "x"}, headers=key).is_success
        assert relay.http.get("/v1/models", headers=key).is_success
        with connect(f"ws://127.0.0.1:{relay.port}/v1/responses", additional_headers=key, proxy=None) as socket:
            socket.send('{"type": "response.create", "model": "unrouted", "input": "hi"}')
            assert any("response.completed" in frame for frame in socket)
    assert [seen.path for seen in gateway.requests] == [
        "/v1/responses",
        "/api/v1/embeddings?a=b",
        "/v1/models",
        "/v1/responses",
    ]
    assert {seen.headers["authorization"] for seen in gateway.requests} == {key["authorization"]}
    assert world.openai.requests == world.chatgpt.requests == []
