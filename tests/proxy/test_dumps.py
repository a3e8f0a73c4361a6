"""Capturing with `-w`, and mitmproxy's own `-r`, `-C` and `-S`."""

import json
import os
import stat
import threading
import time
from types import SimpleNamespace

import pytest
import zstandard
from click.testing import CliRunner
from mitmproxy import contentviews

from relaycore.cli import main
from relaycore.mitm.screen import ConversationView
from relaycore.records.failures import FailureDumps
from relaycore.sim import DeepSeek, OpenAI, Reply, Say, ScriptedCall, Server
from relaycore.sim.script import Rejection
from storage import Config, SessionLog, upkeep
from tests.build import CODE_MODE, history, request, user
from tests.harness import CLIENT_KEY, KEYS, Relay, as_flags, channels, clean_environment, flows_in, output_of, relaycore

BROKEN = request([CODE_MODE, *history("U R C1 A O1")], "ds/gpt-6.1-sol", stream=True)
PRIVATE = {"cookie": "session=cookie-secret", "chatgpt-account-id": "account-0123456789", "x-api-key": "another-secret"}
SECRETS = [CLIENT_KEY, *KEYS.values(), *PRIVATE.values(), "served-secret"]


def in_process(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), env={"COLUMNS": None}, catch_exceptions=False)


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    """A repaired turn, a failure that echoes its key, a hang-up, and a turn still in flight at shut-down."""
    folder, release = tmp_path_factory.mktemp("capture"), threading.Event()
    model = DeepSeek(lambda _: Say("Hi.", [ScriptedCall("functions_exec", "1")]))

    def upstream(seen):
        if seen.headers["thread-id"] == "echo":
            reply = Rejection(f"Bad key \x1b[2J{seen.headers['authorization']}", status=401).reply()
            return Reply(401, reply.chunks, {"set-cookie": "served-secret"})
        frames = model(seen).chunks
        return Reply(
            200,
            frames
            if seen.headers["thread-id"] == "whole"
            else (f for f in frames if f is not frames[-1] or release.wait(30)),
        )

    with Server(upstream) as deepseek, Server(OpenAI()) as openai:
        settings = channels(deepseek.url, openai.url)
        relay = Relay(
            folder, settings, "-w", folder / "flows", "--set", f"hardump={folder / 'flows.har'}", "--flow-detail", 2
        )
        with relay:
            answer = relay.post(BROKEN, "whole", PRIVATE)
            leaky = zstandard.compress(json.dumps(request([user(f"my key is {CLIENT_KEY}")], "gpt-5.5")).encode())
            relay.post(leaky, "gpt", {"content-encoding": "zstd"})
            relay.post(BROKEN, "echo", PRIVATE)
            for thread in ("hang-up", "in flight"):
                headers = {"thread-id": thread, "authorization": f"Bearer {CLIENT_KEY}", **PRIVATE}
                response = relay.http.send(
                    relay.http.build_request("POST", "/v1/responses?key=another-secret", json=BROKEN, headers=headers),
                    stream=True,
                )
                lines = response.iter_lines()
                next(line for line in lines if "custom_tool_call_input.done" in line)
                if thread == "hang-up":
                    response.close()
                    relay.entries(at_least=4)
            relay.process.terminate()
            relay.process.wait(30)
        release.set()
        yield SimpleNamespace(
            folder=folder, dump=folder / "flows", relay=relay, answer=answer, deepseek=deepseek, settings=settings
        )


def test_a_dump_holds_the_original_the_changes_and_both_streams(captured):
    whole, _, failed, hung_up, in_flight = flows_in(captured.dump)
    notes = whole.metadata["relaycore"]
    assert json.loads(notes["request"]) == BROKEN
    assert json.loads(whole.request.content) == captured.deepseek.requests[0].body
    assert ["late-preamble", 4, "c1"] in notes["changes"]
    assert whole.response.content == captured.answer.content
    for flow in (whole, hung_up, in_flight):
        assert b'"functions_exec"' in flow.metadata["relaycore"]["upstream"]
    assert "late-preamble" in whole.comment
    assert whole.marked == ""
    assert failed.marked == ":x:"


def test_no_file_holds_a_secret_and_all_are_private(captured):
    log = SessionLog(Config(captured.relay.home))
    turns = [log.load(None, row["response_id"]) for row in upkeep.threads(log)]
    unpacked = str(turns).encode() + b"".join(flow.request.content for flow in flows_in(captured.dump))
    files = [captured.dump, captured.folder / "flows.har", *(p for p in captured.relay.home.rglob("*") if p.is_file())]
    assert len(files) >= 6
    for name, content in [
        ("unpacked", unpacked),
        *((path, path.read_bytes()) for path in [*files, captured.relay.log_file]),
    ]:
        assert [secret for secret in SECRETS if secret.encode() in content] == [], name
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE(captured.relay.home.stat().st_mode) == 0o700


def test_a_failures_log_line_gives_a_command_that_explains_it(captured):
    line = next(line for line in captured.relay.log.splitlines() if " 401 error" in line)
    result = relaycore(*line.partition("| relaycore ")[2].split())
    assert result.returncode == 1
    assert "key, balance or quota" in result.stdout
    assert "\x1b" not in line + result.stdout


def test_the_log_is_searched_by_either_id_thread_or_error(captured):
    entry = captured.relay.entries("echo")[0]
    for search in (entry.id, entry.request_id, "echo", "bad KEY"):
        found = json.loads(in_process("log", search, "--json", "--home", captured.relay.home).stdout)
        assert entry.id in [row["id"] for row in found]
        assert len(found) == 1
    table = in_process("log", "--home", captured.relay.home).stdout
    assert "ds/gpt-6.1-sol -> deepseek:deepseek-flash" in table
    assert "\x1b" not in table


def test_every_kind_of_source_is_explained(captured, tmp_path):
    (tmp_path / "cut").write_bytes(captured.dump.read_bytes()[:-50])
    (tmp_path / "cut.har").write_bytes((captured.folder / "flows.har").read_bytes()[:-500])
    whole = captured.relay.entries("whole")[0]
    for source, count in ((captured.dump, 5), (tmp_path / "cut", 4), (whole.id, 1), (whole.response_id, 1), (None, 1)):
        result = in_process("explain", *filter(None, [source]), "--json", "--home", captured.relay.home)
        explanations = json.loads(result.stdout)
        assert len(explanations) == count
        assert explanations[0]["findings"][1]["where"] == "input[4]"
        assert ("cut off" in result.stderr) == (count == 4)
    result = in_process("explain", tmp_path / "cut.har", "--json", "--home", captured.relay.home)
    assert len(json.loads(result.stdout)) == 3
    assert "cut off" in result.stderr


def run_to_the_end(relay):
    try:
        assert relay.spawn().process.wait(30) == 0, relay.log
    finally:
        relay.process.kill()


def test_reading_a_dump_repairs_nothing_twice(captured, tmp_path):
    run_to_the_end(Relay(tmp_path, captured.settings, "-n", "-r", captured.dump, "-w", tmp_path / "copy"))
    original, copy = (
        {flow.id: (flow.request.content, flow.metadata) for flow in flows_in(path)}
        for path in (captured.dump, tmp_path / "copy")
    )
    assert copy == original


def test_a_client_replay_repairs_the_original_once_with_the_configured_key(captured, world, tmp_path):
    relay = Relay(tmp_path, world.settings, "-n", "-C", captured.dump)
    run_to_the_end(relay)
    assert world.deepseek.requests[0].raw == captured.deepseek.requests[0].raw
    assert {seen.headers["authorization"] for seen in world.deepseek.requests} == {f"Bearer {KEYS['DEEPSEEK_API_KEY']}"}
    assert "A replay has no key" in relay.log
    assert world.openai.requests == []
    assert upkeep.threads(SessionLog(Config(relay.home))) == []


def test_a_server_replay_stays_offline(captured, tmp_path):
    before = len(captured.deepseek.requests)
    with Relay(tmp_path, captured.settings, "-S", captured.dump, "--set", "keepserving", env={}) as relay:
        assert output_of(relay.post(BROKEN)) == output_of(captured.answer)
        answers = [relay.post(body) for body in (*[BROKEN] * 4, request("U"))]
    assert [answer.json()["error"]["code"] for answer in answers[-2:]] == ["not_recorded"] * 2
    assert len(captured.deepseek.requests) == before
    assert upkeep.threads(SessionLog(Config(relay.home))) == []


def test_replay_sends_keys_to_configured_channels_only(captured, world):
    before, flags = (
        len(captured.deepseek.requests),
        as_flags([f"relay_home={captured.folder / 'none'}", *world.settings]),
    )
    result = relaycore(
        "replay", captured.dump, "--flow", 1, "--compare", "--json", *flags, env=clean_environment(**KEYS)
    )
    (report,) = json.loads(result.stdout)
    assert report["raw"]["status"] == 400
    assert report["repaired"]["ending"] == "completed"
    assert result.returncode == 0
    assert len(world.deepseek.requests) == 2
    assert len(captured.deepseek.requests) == before

    moved = relaycore(
        "replay",
        captured.dump,
        "--flow",
        1,
        "--channel",
        "second",
        "--model",
        "gpt-5.5",
        *flags,
        env=clean_environment(**KEYS),
    )
    assert moved.returncode == 0
    assert world.openai.requests[0].headers["authorization"] == f"Bearer {KEYS['SECOND_KEY']}"
    keyless = relaycore("replay", captured.dump, "--flow", 2, *flags)
    assert keyless.returncode == 2
    assert "key_env" in keyless.stderr


def test_the_content_view_shows_a_conversation_and_assembled_items(captured):
    flow = flows_in(captured.dump)[0]
    asked, answered = (
        ConversationView().prettify(message.content, contentviews.Metadata(flow=flow, http_message=message))
        for message in (flow.request, flow.response)
    )
    assert "input[4] assistant: |\n    <text 3>\n  # repaired: late-preamble" in asked
    assert "ending: completed" in answered
    assert "output[2] call functions.exec" in answered


def test_kept_failures_are_bounded_in_count_size_and_age(tmp_path, monkeypatch):
    monkeypatch.setattr("relaycore.records.failures.MAX_TOTAL_BYTES", 100)
    failures = FailureDumps(tmp_path, max_count=3)

    def keep(name, size):
        time.sleep(0.02)
        failures.keep(name, b"x" * size)
        return sorted(path.stem for path in failures.folder.iterdir())

    assert [keep(name, 10) for name in "abcd"][-1] == ["b", "c", "d"]
    assert keep("e", 85) == ["d", "e"]
    os.utime(failures.find("d"), (0, 0))
    assert keep("f", 1) == ["e", "f"]
