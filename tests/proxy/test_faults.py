"""Upstreams that misbehave, clients that leave, and input past the limits, through a real mitmdump."""

import gzip
import json
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import brotli
import httpx
import psutil
import pytest
import zstandard

from relaycore.sim import DeepSeek, OpenAI, Reply, Request, Say, ScriptedCall
from storage import Config, SessionLog
from tests.build import CODE_MODE, EXEC, WAIT, for_deepseek, namespace, output, request, user
from tests.harness import Codex, Relay, channels, events_of, output_of, until

BODY = request([CODE_MODE, user()], stream=True)
FRAMES = DeepSeek(lambda _: Say("Hi.", [ScriptedCall("functions_exec", "1")]))(Request(for_deepseek(BODY).body)).chunks
WHOLE = b"".join(FRAMES)
SSE = {"content-type": "text/event-stream"}


def open_stream(relay, thread):
    return relay.http.stream("POST", "/v1/responses", json=BODY, headers={"thread-id": thread})


def test_32_threads_at_once_share_nothing(world):
    def model(request):
        tool = request.body["tools"][0]
        name = tool["tools"][0]["name"] if "tools" in tool else tool["name"]
        return Say(request.headers["thread-id"], [ScriptedCall(name, {"input": "x"}, tool["name"] * ("tools" in tool))])

    def converse(number):
        # All flatten to `a_b_c`, and each must come back as its own.
        group, tool = [("a", {**EXEC, "name": "b_c"}), ("a_b", {**WAIT, "name": "c"}), ("a", {**WAIT, "name": "b_c"})][
            number % 3
        ]
        thread, model = f"{run}-{number:02}", ("deepseek-flash", "gpt-5.5", "deepseek-v4-pro", "second/x")[number % 4]
        fields, new = {"model": model, "stream": True, "tools": [namespace(group, tool)]}, [user(thread)]
        for _ in range(3):
            answer = world.relay.post({**fields, "input": new}, thread)
            _, message, call = output_of(answer)
            assert message["content"][0]["text"] == thread
            assert call["namespace"] == group
            assert call["name"] == tool["name"]
            assert (call["type"] == "custom_tool_call") == (tool["type"] == "custom" and "deepseek" in model)
            fields["previous_response_id"], new = (
                events_of(answer)[-1]["response"]["id"],
                [output(call["call_id"], thread)],
            )

    run = uuid.uuid4().hex
    world.deepseek.upstream, world.openai.upstream = DeepSeek(model), OpenAI(model)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(converse, range(32)))
    for seen in (*world.deepseek.requests, *world.openai.requests):
        assert seen.prompt.count(run) == seen.prompt.count(seen.headers["thread-id"]) in (1, 3, 5)


@pytest.mark.parametrize(
    "reply",
    [
        Reply(200, [WHOLE[:900], WHOLE[900:]], {**SSE, "content-length": str(len(WHOLE))}),
        Reply(200, [gzip.compress(WHOLE)], {**SSE, "content-encoding": "gzip"}),
        Reply(200, [brotli.compress(WHOLE)], {**SSE, "content-encoding": "br"}),
        Reply(200, [*FRAMES[:3], b'data: {"type": "response.unheard_of"}\n\n', *FRAMES[3:], b"data: [DONE]\n\n"], {}),
        Reply(200, [WHOLE[index : index + 7] for index in range(0, len(WHOLE), 7)]),
        Reply(
            200, [json.dumps(events_of(WHOLE.decode())[-1]["response"]).encode()], {"content-type": "application/json"}
        ),
    ],
    ids=["content-length", "gzip", "brotli", "unknown event", "tiny chunks", "not streamed"],
)
def test_an_unusual_stream_is_still_restored(world, reply):
    world.deepseek.upstream = lambda _: reply
    answer = world.relay.post(BODY)
    assert output_of(answer)[-1]["name"] == "exec"
    assert events_of(answer)[-1]["type"] == "response.completed"


def cut_off():
    yield WHOLE[:2000]
    raise ConnectionResetError


BROKEN = {
    "ends early": lambda: Reply(200, FRAMES[:-1]),
    "ends inside an event": lambda: Reply(200, [WHOLE[:2000]]),
    "broken closing": lambda: Reply(200, [*FRAMES[:-2], b'data: {"type": \n\n', FRAMES[-1]]),
    "HTML": lambda: Reply(200, [b"<html>Sign in to the Wi-Fi</html>"], {"content-type": "text/html"}),
    "false gzip": lambda: Reply(200, [b"rubbish"], {**SSE, "content-encoding": "gzip"}),
    "empty": lambda: Reply(200, []),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_answer_is_an_error_and_never_completes(world, fault):
    world.deepseek.upstream = lambda _: BROKEN[fault]()
    thread = str(uuid.uuid4())
    answer = world.relay.post(BODY, thread)
    error = answer.json()["error"] if answer.status_code == 502 else events_of(answer)[-1]["response"]["error"]
    assert error["message"].startswith(("relaycore: the upstream", "relaycore: the connection to channel deepseek"))
    assert "response.completed" not in answer.text
    assert world.relay.entries(thread)[0].failed


def test_codex_retries_its_way_past_broken_answers(world, tmp_path):
    faults = [BROKEN["broken closing"](), BROKEN["HTML"](), Reply(200, cut_off())]
    world.deepseek.upstream = lambda request: faults.pop() if faults else DeepSeek()(request)
    codex = Codex(tmp_path, world.relay.url)
    assert codex.run("deepseek-flash", "hello") == 0
    assert "Done." in codex.output
    assert faults == []
    entries = world.relay.entries(world.deepseek.requests[0].headers["thread-id"], at_least=4)
    assert [entry.failed for entry in entries] == [True, True, True, False]


def test_a_refused_or_stalled_upstream_does_not_hang_the_client(world, tmp_path):
    world.deepseek.upstream = lambda _: time.sleep(4) or Reply(200, FRAMES)
    with Relay(tmp_path, [*channels(world.deepseek.url), "tcp_timeout=1"]) as relay:
        assert relay.post(request("U", "gpt-5.5")).status_code == 502
        with pytest.raises(httpx.RemoteProtocolError):
            relay.post(BODY)
        assert [entry.ending for entry in relay.entries(at_least=2)] == ["cut", "cut"]


@pytest.mark.parametrize("sent", [0, 4, len(FRAMES) - 1, len(FRAMES)])
def test_a_client_that_hangs_up_ends_the_upstream_request(world, sent):
    thread, ended = str(uuid.uuid4()), threading.Event()
    frames = [
        frame.replace(events_of(WHOLE.decode())[0]["response"]["id"].encode(), thread.encode()) for frame in FRAMES
    ]

    def lingering():
        try:
            yield from frames[:sent]
            for _ in range(400):
                time.sleep(0.05)
                yield b'data: {"type": "still here"}\n\n'
        except GeneratorExit:
            ended.set()

    world.deepseek.upstream = lambda _: Reply(200, lingering())
    with open_stream(world.relay, thread) as response:
        next(line for line in response.iter_lines() if "still here" in line or "response.completed" in line)
    assert ended.wait(10)
    assert world.relay.entries(thread)[0].ending == ("completed" if sent == len(FRAMES) else "abandoned")
    if sent > 4:
        assert until(lambda: SessionLog(Config(world.relay.home)).load(None, thread)).items[-1]["name"] == "exec"


@pytest.mark.slow
def test_a_zstd_bomb_is_refused_within_bounded_memory(world, tmp_path):
    compressor = zstandard.ZstdCompressor().compressobj()
    bomb = b"".join(compressor.compress(b" " * 2**20) for _ in range(1024)) + compressor.flush()
    with Relay(tmp_path, world.settings) as relay, ThreadPoolExecutor(1) as pool:
        answer, peak = pool.submit(relay.post, bomb, headers={"content-encoding": "zstd"}), 0
        while not answer.done():
            peak = max(peak, psutil.Process(relay.process.pid).memory_info().rss)
        assert answer.result().json()["error"]["code"] == "body_too_large"
        assert peak < 500e6
        assert relay.post(b" " * (128 * 2**20 + 1)).json()["error"]["code"] == "body_too_large"
