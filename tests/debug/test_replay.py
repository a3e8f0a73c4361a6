"""Editing a request and sending it again: with `replay`, with mitmproxy's `-C`, and through mitmweb's own API."""

import json
import os
import pty
import re
import shlex
import socket
import subprocess
import sys

import httpx
import pytest
from mitmproxy import io

from relaycore.sim import Say
from tests.build import FLASH, PRO, ROOT, history, request, user
from tests.harness import KEYS, Relay, clean_environment, until

BODY = request([user("Say 鹈鹕 first."), *history("R C1 A O1")], stream=True)
EDITING_SCRIPT = """
def request(flow):
    flow.request.text = flow.request.text.replace("first", "second")
"""


def editor(tmp_path, change):
    """It checks that the request is readable, and then changes its `text`."""
    code = "import sys, pathlib; path = pathlib.Path(sys.argv[1]); text = path.read_text(encoding='utf-8')\n"
    (tmp_path / "editor.py").write_text(f"{code}assert '\\n  \"model\"' in text\npath.write_text({change}, 'utf-8')")
    command = shlex.join([sys.executable, str(tmp_path / "editor.py")])
    return {"EDITOR": command, "VISUAL": command}


def saved(desk, *turns):
    def read():
        with desk.dump.open("rb") as file:
            flows = {flow.metadata.get("relaycore", {}).get("turn"): flow for flow in io.FlowReader(file).stream()}
        return flows.keys() >= set(turns) and [flows[turn] for turn in turns]

    return until(read)


def client_replay(desk, tmp_path, flows, *scripts):
    with (tmp_path / "flows").open("wb") as file:
        for flow in flows:
            io.FlowWriter(file).add(flow)
    relay = Relay(tmp_path, desk.settings, "-n", "-C", tmp_path / "flows")
    relay.command[1:1] = [word for script in scripts for word in ("-s", str(script))]
    try:
        assert relay.spawn().process.wait(60) == 0, relay.log
    finally:
        relay.process.kill()
    return relay.log


def old_flow(number):
    with next((ROOT / f"fixtures/format-{number}/home/failures").iterdir()).open("rb") as file:
        return next(io.FlowReader(file).stream())


def test_an_edit_is_sent_and_kept(desk, tmp_path):
    turn = desk.turn(BODY)
    result = desk.run("replay", turn, "--edit", env=editor(tmp_path, "text.replace('鹈鹕 first', 'other')"))
    assert result.exit_code == 0
    assert "Say other." in desk.deepseek.requests[1].prompt
    assert desk.follow(re.search("`(.*)`", result.stderr)[1]).exit_code == 0
    assert desk.deepseek.requests[2].body == desk.deepseek.requests[1].body


@pytest.mark.parametrize(("change", "cause"), [("text[:-9]", "cut off"), ("1 / 0", "Editing failed")])
def test_an_edit_that_fails_sends_nothing_and_loses_nothing(desk, tmp_path, change, cause):
    result = desk.run("replay", desk.turn(BODY), "--edit", "-o", tmp_path / "edit.json", env=editor(tmp_path, change))
    assert result.exit_code == 2
    assert cause in result.stderr
    assert len(desk.deepseek.requests) == 1
    assert "鹈鹕" in (tmp_path / "edit.json").read_text()


@pytest.mark.parametrize(("model", "name"), [(FLASH, "deepseek"), ("chat", "chat"), ("messages", "messages")])
@pytest.mark.parametrize("side", ["--sent", "--client"])
def test_a_body_from_show_is_fit_for_replay(desk, tmp_path, model, name, side):
    (tmp_path / "body.json").write_text(desk.run("show", desk.turn(BODY | {"model": model}), side, "--json").stdout)
    assert "Done." in desk.run("replay", tmp_path / "body.json").stdout
    first, again = getattr(desk, name).requests
    assert again.body == first.body


def test_several_models_answer_side_by_side(desk):
    turn = desk.turn(BODY)
    for name in ("deepseek", "chat", "messages"):
        getattr(desk, name).upstream.script = lambda _, name=name: Say(f"Hello from {name}.")
    models = ["--model", PRO, "--model", "chat,messages"]
    printed = desk.run("replay", turn, *models, env={"COLUMNS": "120"}).stdout
    assert re.search(r"Hello from deepseek\. +Hello from chat\. +Hello from messages\.", printed)
    assert max(map(len, printed.splitlines())) <= 120
    reports = desk.report("replay", turn, *models, "--offline")
    assert [one["target"] for one in reports] == [f"simulator:{m}" for m in (PRO, "model-of-chat", "model-of-messages")]
    assert all(one["repaired"]["seconds"] > 0 and one["repaired"]["tokens"][:4] != "0 in" for one in reports)


@pytest.mark.parametrize(("typed", "status", "sent"), [(b"n\n", 1, 0), (b"y\n", 0, 2)])
def test_at_a_terminal_it_asks_before_paying_twice(desk, typed, status, sent):
    command = [sys.executable, "-m", "relaycore", *desk.flags, "replay", desk.turn(BODY), "--compare"]
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, env=clean_environment(**KEYS))
    for end in (keyboard, terminal):
        os.close(end)
    assert "Send 2 requests" in done.stderr
    assert done.returncode == status
    assert len(desk.deepseek.requests) - 1 == sent


def test_a_dump_is_replayed_as_edited_and_otherwise_as_before(desk, tmp_path):
    turns = [desk.turn(BODY | {"model": model}) for model in (FLASH, FLASH, FLASH, "chat", "messages")]
    plain, broken, moved, chat, messages = flows = saved(desk, *turns)
    for flow in (chat, messages):
        flow.request.text = flow.request.text.replace("first", "second")
    body = broken.request.json()
    broken.request.text = json.dumps(unanswered := body | {"input": body["input"][:-1]})
    moved.request.text = json.dumps(moved.request.json() | {"model": "second/any"})
    old = [old_flow(number) for number in (1, 2, 1, 2)]
    for flow in old[2:]:
        flow.request.text = json.dumps(flow.request.json() | {"user": "edited"})
    client_replay(desk, tmp_path, [*flows, *old])
    _, _, _, again, as_edited, *of_old = desk.deepseek.requests
    assert again.raw == plain.request.content
    assert as_edited.body == unanswered
    assert as_edited.status == 400
    assert [(seen.body.get("user"), seen.status) for seen in of_old] == [(None, 200)] * 2 + [("edited", 200)] * 2
    assert desk.openai.requests[0].body["model"] == "gpt-6.1-sol"
    assert desk.openai.requests[0].status == 200
    for server in (desk.chat, desk.messages):
        assert server.requests[1].raw == server.requests[0].raw.replace(b"first", b"second")
        assert server.requests[1].status == 200


def test_a_script_edits_a_replay_but_cannot_send_the_key_elsewhere(desk, tmp_path):
    moving = f"    if 'elsewhere' in flow.request.text:\n        flow.request.port = {desk.chat.server_port}\n"
    (tmp_path / "edit.py").write_text(EDITING_SCRIPT + moving)
    flows = saved(desk, desk.turn(BODY), desk.turn(request([user("elsewhere")])))
    log = client_replay(desk, tmp_path, flows, tmp_path / "edit.py")
    assert ["second" in seen.prompt for seen in desk.deepseek.requests] == [False, False, True]
    assert "goes only where the routes send it" in log
    assert desk.chat.requests == []


def test_mitmweb_opens_a_turn_as_readable_json_and_replays_each_edit(desk):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = ["web", desk.turn(BODY), "--no-browser", "--web-port", str(port), "--set", "web_password=for-a-test"]
    command = [sys.executable, "-u", "-m", "relaycore", *desk.flags, *arguments]
    with (
        subprocess.Popen(command, env=clean_environment(**KEYS), stdout=subprocess.PIPE, text=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as page,
    ):
        try:
            next(line for line in process.stdout if "mitmweb is at" in line)
            page.get("/", params={"token": "for-a-test"})
            page.get("/updates")  # Where the page gets the cookie that its changes must repeat.
            page.headers["x-xsrftoken"] = page.cookies["_mitmproxy_xsrf"]
            path = f"/flows/{until(lambda: page.get('/flows').json())[0]['id']}"

            def body():
                return until(lambda: "\n" in (text := page.get(f"{path}/request/content.data").text) and text)

            for count, edit in enumerate((None, ("first", "second"), None, ("second", "third")), 2):
                if edit:
                    assert page.put(path, json={"request": {"content": body().replace(*edit)}}).is_success
                assert page.post(f"{path}/replay").is_success
                until(lambda count=count: len(desk.deepseek.requests) == count)
                until(lambda: page.get("/flows").json()[0].get("response", {}).get("status_code") == 200)
            page.put(
                path, json={"request": {"port": desk.chat.server_port, "content": body().replace("third", "last")}}
            )
            page.post(f"{path}/replay")
            until(lambda: page.get("/flows").json()[0].get("response", {}).get("status_code") == 400)
            assert "last" in body()
            assert desk.chat.requests == []
            assert "Edited" in page.get(f"{path}/request/content/Relaycore.json").json()["text"]
        finally:
            process.terminate()
    said = [re.search(r"Say 鹈鹕 (\w+)", seen.prompt)[1] for seen in desk.deepseek.requests]
    assert said == ["first", "first", "second", "second", "third"]
    assert desk.deepseek.requests[1].body == desk.deepseek.requests[0].body
