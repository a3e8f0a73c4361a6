"""`show --curl`, run by a real shell and curl against loopback."""

import json
import re
import shutil
import subprocess
from urllib.parse import parse_qsl, urlsplit

import pytest

from relaycore.sim import GenericSimulator, Server
from relaycore.sim.script import Rejection
from tests.build import FLASH, request, user
from tests.harness import KEYS, clean_environment

pytestmark = pytest.mark.skipif(not (shutil.which("sh") and shutil.which("curl")), reason="needs sh and curl")
AWKWARD = 'it\'s "$(touch made)" `touch made` $HOME %s \\c \\0101 !!\nEOF\n\x1b[2J\x00\x7f\x9b\u202e1 机密 😀'


def refuse(body):
    if "forbidden" in json.dumps(body):
        raise Rejection("Content Exists Risk")


def run_script(script, folder, shell="sh", **variables):
    (folder / "request.sh").write_bytes(script)
    environment = clean_environment(CURL_HOME=str(folder), **KEYS, **variables)
    subprocess.run([shell, "request.sh"], cwd=folder, env=environment, check=True, capture_output=True, timeout=30)


@pytest.mark.parametrize(("model", "upstream"), [(FLASH, "deepseek"), ("chat", "chat"), ("messages", "messages")])
def test_a_failed_turn_is_sent_again_byte_for_byte(desk, tmp_path, model, upstream):
    server = getattr(desk, upstream)
    server.upstream.check = refuse
    turn = desk.turn(request([user(f"forbidden {AWKWARD}")], model, stream=True), {"x-note": "$HOME `touch made` '"})
    sent = [seen for seen in server.requests if b"forbidden" in seen.raw][-1]
    printed = desk.run("show", turn, "--curl")
    run_script(printed.stdout_bytes, tmp_path)
    again = server.requests[-1]
    assert again is not sent
    assert again.raw == sent.raw
    assert again.path == sent.path
    assert {name: again.headers.get(name) for name in sent.headers} == sent.headers
    assert not (tmp_path / "made").exists()
    assert printed.stdout.replace("\n", "").isprintable()
    assert not any(key in printed.output for key in KEYS.values())


def test_an_accepted_turn_is_rebuilt_in_the_upstreams_protocol(desk, tmp_path):
    turn = desk.turn(request([user("it's $HOME")], "messages", stream=True))
    run_script(desk.run("show", turn, "--curl").stdout_bytes, tmp_path)
    first, again = desk.messages.requests
    assert again.raw == first.raw
    assert again.headers["x-api-key"] == KEYS["SECOND_KEY"]


@pytest.mark.parametrize("shell", [name for name in ("sh", "bash", "zsh") if shutil.which(name)])
@pytest.mark.parametrize(
    "text", [AWKWARD, "it's a long text. " * 125_000], ids=["awkward", "beyond the limit on arguments"]
)
def test_text_stays_text(desk, tmp_path, shell, text):
    (tmp_path / "in.json").write_text(json.dumps(request([user(text)])))
    desk.deepseek.upstream = lambda seen: Rejection("No.").reply()
    run_script(desk.run("show", tmp_path / "in.json", "--curl").stdout_bytes, tmp_path, shell)
    assert desk.deepseek.requests[0].body["input"][0]["content"][0]["text"] == text


@pytest.mark.parametrize("source", ["key_env=API_KEY", "key_file=never-read", "key_command=never-run"])
def test_secrets_in_headers_and_the_query_are_variables(desk, tmp_path, source):
    secrets = {"API_KEY": "own-0123456789abcdef", "TEAM": "team $x 0123456789", "IN_QUERY": "a+b&c=0123456789/"}
    (tmp_path / "in.json").write_text(json.dumps(request("U", "any")))
    with Server(GenericSimulator()) as server:
        channel = f"name=odd kind=generic api=responses url={server.url}/v1?v=1 {source}"
        channel += " header=x-team:${TEAM}s query=key=$IN_QUERY"
        flags = ["--channel", "odd", "--set", f"relay_channel={channel}"]
        printed = desk.run("show", tmp_path / "in.json", "--curl", *flags, env=secrets)
        run_script(printed.stdout_bytes, tmp_path, **secrets)
    (seen,) = server.requests
    assert "0123456789" not in printed.output
    assert seen.headers["authorization"] == f"Bearer {secrets['API_KEY']}"
    assert seen.headers["x-team"] == secrets["TEAM"] + "s"
    assert parse_qsl(urlsplit(seen.path).query) == [("v", "1"), ("key", secrets["IN_QUERY"])]


def test_a_key_in_the_text_is_not_printed_and_that_is_said(desk, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(request([user(KEYS["SECOND_KEY"])])))
    printed = desk.run("show", tmp_path / "in.json", "--curl")
    assert KEYS["SECOND_KEY"] not in printed.output
    assert "NOT EXACT" in printed.stderr


@pytest.mark.parametrize(
    ("body", "upstream", "flags"),
    [
        (request([user("a forbidden word")], "messages"), "messages", []),
        (request("U R C1 A O1"), "deepseek", ["--raw"]),
    ],
)
def test_the_command_that_minimize_points_to_is_refused_too(desk, tmp_path, body, upstream, flags):
    server = getattr(desk, upstream)
    server.upstream.check = refuse
    (tmp_path / "in.json").write_text(json.dumps(body))
    printed = desk.run("minimize", tmp_path / "in.json", "-o", tmp_path / "it's small.json", *flags).stdout
    server.requests.clear()
    run_script(desk.follow(re.search("curl +`(.*?)`", printed)[1]).stdout_bytes, tmp_path)
    assert [seen.status for seen in server.requests] == [400]
