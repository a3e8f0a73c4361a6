"""What mitmweb's rows and views say, read through its own HTTP API."""

import io
import json
import re
import socket
import threading
from contextlib import contextmanager

import httpx
import pytest
from mitmproxy import contentviews, http
from mitmproxy.io import FlowReader, FlowWriter
from mitmproxy.test import tflow
from rich.cells import cell_len

from relaycore.mitm.screen import ConversationView
from relaycore.sim import Reply, Say
from tests import processes
from tests.build import FLASH, request, user
from tests.harness import CLIENT_KEY, KEYS, as_flags, clean_environment, flows_in, until

FAILED_STREAM = (
    b'data: {"type":"response.created","response":{"id":"r1","output":[]}}\n\n'
    b'data: {"type":"response.failed","response":{"id":"r1","status":"failed","output":[],'
    b'"error":{"code":"invalid_prompt","message":"Not this one."}}}\n\n'
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Page:
    def __init__(self, client, log):
        self.http, self.log, self.relay_url = client, log, ""

    def rows(self):
        return self.http.get("/flows").json()

    def row(self, flow):
        return next(one for one in self.rows() if one["id"] == flow)

    def wait_for(self, flow, words):
        until(lambda: words in self.row(flow)["comment"])
        return self.row(flow)

    def send(self, model, text="first"):
        body = request([user(text)], stream=True) | {"model": model}
        headers = {"authorization": f"Bearer {CLIENT_KEY}"}
        return httpx.post(f"{self.relay_url}/v1/responses", json=body, headers=headers, trust_env=False, timeout=30)

    def turn(self, model):
        turn = self.send(model).headers["x-relay-turn"]
        flow = until(lambda: next((one["id"] for one in self.rows() if turn in one["comment"]), None))
        until(lambda: "\n" in self.body(flow))
        return flow

    def press(self, flow, button):
        return self.http.post(f"/flows/{flow}/{button}").raise_for_status().text

    def body(self, flow):
        return self.http.get(f"/flows/{flow}/request/content.data").text

    def edit(self, flow, old, new):
        assert old in self.body(flow)
        self.http.put(f"/flows/{flow}", json={"request": {"content": self.body(flow).replace(old, new)}})

    def answer(self, flow):
        return self.http.get(f"/flows/{flow}/response/content/Relaycore.json").json()["text"]

    def replay(self, flow, ending="completed"):
        """Press Replay until it is taken, which it is not while an earlier one is still stopping."""
        before = self.row(flow)["comment"]
        until(lambda: self.row(flow)["comment"] != before or self.press(flow, "replay"))
        return self.wait_for(flow, ending)

    def saved(self, flow):
        return next(
            one for one in FlowReader(io.BytesIO(self.http.get("/flows/dump").content)).stream() if one.id == flow
        )


@contextmanager
def mitmweb(folder, settings, *arguments):
    port, log = free_port(), folder / "web.log"
    flags = as_flags([f"relay_home={folder / 'home'}", "web_password=for-a-test", *settings])
    command = ["-m", "relaycore", *flags, "web", *map(str, arguments), "--no-browser", "--web-port", str(port)]
    process = processes.start(command, clean_environment(PYTHONUNBUFFERED="1", **KEYS), log, log)
    try:
        until(lambda: "mitmweb is at" in log.read_text(), 60)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client:
            client.get("/", params={"token": "for-a-test"})
            client.get("/updates")  # Where the page gets the cookie that its changes must repeat.
            client.headers["x-xsrftoken"] = client.cookies["_mitmproxy_xsrf"]
            yield Page(client, log)
    finally:
        process.terminate()
        process.wait(30)
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def _shared_page(_shared_desk, tmp_path_factory):
    port, settings = free_port(), [*_shared_desk.settings, "relay_route=other-chat=chat:other-model"]
    with mitmweb(tmp_path_factory.mktemp("web"), settings, "-p", port) as page:
        page.relay_url = f"http://127.0.0.1:{port}"
        yield page


@pytest.fixture
def page(_shared_page, desk):
    """Each upstream repeats the word that it was sent, once `page.gate` is open."""
    page = _shared_page
    page.gate = gate = threading.Event()

    def script(seen):
        gate.wait(30)
        return Say(f"I read {re.search('first|second', json.dumps(seen.body))[0]}.")

    for server in (desk.deepseek, desk.chat, desk.messages):
        server.upstream.script = script
    gate.set()
    page.http.post("/clear")
    yield page
    gate.set()


def slow_replay(page, server, model):
    """Return a flow that was answered for `first`, and is now being replayed with `second`."""
    flow = page.turn(model)
    page.edit(flow, "first", "second")
    page.gate.clear()
    page.replay(flow, "pending")
    until(lambda: len(server.requests) == 2)
    return flow


def test_a_running_replay_is_pending_on_the_page_and_in_a_dump(page, desk):
    flow = slow_replay(page, desk.deepseek, FLASH)
    assert "response" not in page.row(flow)
    assert page.saved(flow).response is None
    assert "upstream" not in page.saved(flow).metadata["relaycore"]
    page.press(flow, "replay")
    page.gate.set()
    page.wait_for(flow, "200 completed")
    assert "I read second." in page.answer(flow)
    assert len(desk.deepseek.requests) == 2


def test_revert_stops_a_replay_and_brings_back_the_first_pair(page, desk):
    flow = slow_replay(page, desk.chat, "chat")
    stopped = page.log.read_text().count("abandoned")
    page.press(flow, "revert")
    until(lambda: page.log.read_text().count("abandoned") > stopped)
    page.gate.set()
    assert "first" in page.body(flow)
    assert "I read first." in page.answer(flow)
    assert "200 completed" in page.row(flow)["comment"]
    assert "error" not in page.row(flow)


def test_an_edit_stops_a_replay_and_can_be_sent(page, desk):
    flow = slow_replay(page, desk.chat, "chat")
    page.edit(flow, "second", "first again")
    row = page.wait_for(flow, "no answer")
    assert not {"response", "error"} & row.keys()
    page.gate.set()
    page.replay(flow)
    assert "I read first." in page.answer(flow)


def test_abort_stops_a_replay(page, desk):
    flow = slow_replay(page, desk.chat, "chat")
    page.press(flow, "kill")
    assert "response" not in page.wait_for(flow, "abandoned")


def test_delete_stops_a_replay(page, desk):
    flow = slow_replay(page, desk.chat, "chat")
    stopped = page.log.read_text().count("abandoned")
    page.http.delete(f"/flows/{flow}")
    until(lambda: page.log.read_text().count("abandoned") > stopped)


@pytest.mark.slow
def test_a_queued_replay_can_be_reverted_and_a_running_one_is_saved_without_an_answer_at_exit(page, desk, tmp_path):
    port, dump = free_port(), tmp_path / "dump"
    settings = [*desk.settings, "client_replay_concurrency=1", f"save_stream_file={dump}"]
    with mitmweb(tmp_path, settings, "-p", port) as own:
        own.relay_url, own.gate = f"http://127.0.0.1:{port}", page.gate
        queued, running = own.turn("chat"), slow_replay(own, desk.deepseek, FLASH)
        own.replay(queued, "no answer yet")
        own.press(queued, "revert")
        own.press(running, "kill")
        own.wait_for(running, "abandoned")
        own.replay(running, "pending")
        assert "I read first." in own.answer(queued)
        assert len(desk.chat.requests) == 1
    assert [flow for flow in flows_in(dump) if flow.id == running][-1].response is None


def test_a_copy_of_a_running_replay_has_no_answer_and_runs_beside_it(page, desk):
    flow = slow_replay(page, desk.messages, "messages")
    copy = page.press(flow, "duplicate")
    assert page.row(copy)["comment"] == "no answer yet"
    page.edit(copy, "second", "first")
    page.replay(copy, "pending: messages -> messages:model-of-messages")
    page.gate.set()
    for one, word in ((flow, "second"), (copy, "first")):
        page.wait_for(one, "completed")
        assert f"I read {word}." in page.answer(one)


def test_an_answer_says_so_when_its_request_was_edited_later(page):
    flow = page.turn(FLASH)
    page.edit(flow, "first", "second")
    assert page.row(flow)["comment"].startswith("edited since this answer")
    assert "before your edit" in page.answer(flow)
    assert "edited" not in page.replay(flow, "")["comment"]


def test_an_edit_during_a_clients_turn_is_not_taken_for_what_was_sent(page, desk):
    page.gate.clear()
    (turn := threading.Thread(target=page.send, args=(FLASH,))).start()
    until(lambda: desk.deepseek.requests)
    page.edit(flow := page.rows()[0]["id"], "first", "second")
    page.gate.set()
    turn.join()
    assert page.wait_for(flow, "completed")["comment"].startswith("edited since this answer")


@pytest.mark.parametrize(
    ("start", "typed", "word", "channel", "model"),
    [
        ("chat", "messages", "first", "messages", "model-of-messages"),
        ("messages", FLASH, "first", "deepseek", FLASH),
        ("chat", "other-chat", "second", "chat", "other-model"),
        ("chat", "unrouted", "first", "chat", "unrouted"),
        ("messages", "unrouted", "second", "messages", "unrouted"),
    ],
)
def test_a_row_names_the_model_that_an_edit_was_sent_to(page, desk, start, typed, word, channel, model):
    flow = page.turn(start)
    page.edit(flow, f"model-of-{start}", typed)
    page.edit(flow, "first", word)
    for _ in range(2):
        page.replay(flow, "")
        assert f"-> {channel}:{model} 200" in page.wait_for(flow, "completed")["comment"]
        assert getattr(desk, channel).requests[-1].body["model"] == model
        assert f"I read {word}." in page.answer(flow)


def test_an_edit_that_the_new_models_protocol_cannot_take_is_refused_and_kept(page, desk):
    flow = page.turn("chat")
    page.edit(flow, "model-of-chat", "messages")
    page.edit(flow, "first", "second")
    assert "Change only the model" in page.replay(flow, "FAILED")["comment"]
    assert "second" in page.body(flow)
    assert not desk.messages.requests


@pytest.mark.slow
def test_a_stream_that_fails_stands_out_until_a_replay_succeeds(page, desk):
    working, desk.deepseek.upstream = desk.deepseek.upstream, lambda _: Reply(200, [FAILED_STREAM])
    flow = page.turn(FLASH)
    assert page.row(flow)["comment"].startswith("❌ FAILED")
    desk.deepseek.upstream = working
    assert page.replay(flow)["marked"] == ""


def test_a_cut_dump_gives_one_line_and_the_flows_before_the_cut(desk, tmp_path):
    flow, dump = tflow.tflow(), io.BytesIO()
    flow.request = http.Request.make("POST", "http://127.0.0.1:9/v1/responses", json.dumps(request([user("Hi")])))
    flow.response = http.Response.make(200, FAILED_STREAM)
    for one in (flow, flow.copy()):
        FlowWriter(dump).add(one)
    (tmp_path / "cut").write_bytes(dump.getvalue()[:-40])
    with mitmweb(tmp_path, desk.settings, tmp_path / "cut") as page:
        assert [row["comment"] for row in until(page.rows)] == ["❌ FAILED Not this one."]
        assert page.log.read_text().count("cut off or damaged") == 1
        page.http.post("/flows/dump", content=dump.getvalue()[:-40])  # File > Open.
        assert [row["comment"] for row in page.rows()] == ["❌ FAILED Not this one."]
    assert page.log.read_text().count("cut off or damaged") == 2

    (tmp_path / "cut").write_bytes(dump.getvalue()[:40])
    result = desk.run("web", tmp_path / "cut", "--no-browser")
    assert result.exit_code == 2
    assert "cut off or damaged" in result.stderr


def view_of(message):
    return ConversationView().prettify(message.content, contentviews.Metadata(flow=tflow.tflow(), http_message=message))


@pytest.mark.parametrize("body", ["Blocked in your region", "<html>Blocked</html>", '"Blocked"', '{"error":"Blocked"}'])
def test_an_error_of_any_form_is_shown_with_its_own_status(body):
    shown = view_of(http.Response.make(403, body))
    assert shown.startswith("status: 403\n")
    assert "Blocked" in shown


@pytest.mark.parametrize(
    "text", ["A long paragraph. " * 200, "鹈鹕骑自行车。" * 300, "x" * 999, "line\n" * 99, " " * 99 + "a"]
)
def test_prose_wraps_and_is_whole(text):
    asked = http.Request.make("POST", "http://127.0.0.1:9/responses", json.dumps(request([user(text)])))
    for message in (asked, http.Response.make(403, text.encode())):
        shown = view_of(message)
        assert max(map(cell_len, shown.splitlines())) <= 76
        assert "".join(text.split()) in "".join(shown.split())
