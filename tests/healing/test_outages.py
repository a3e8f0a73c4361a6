"""Waiting for the network, and the limit on answers that retries may add."""

import json
import socket
import uuid

import pytest

from relaycore.proxy.turn import run
from relaycore.proxy.turn.ports import Outage, TransportError
from relaycore.sim import ChatSimulator, GenericSimulator, Reply, Say, ScriptedCall, Server
from tests.build import SHELL, request, user
from tests.harness import DEAD_END, Relay, channels, events_of, until
from tests.healing.in_process import InProcess, notices_in
from tests.healing.upstreams import error, in_turn

BODY = request([user()], "m", stream=True)
TWO_TARGETS = (f"relay_channel=name=d kind=generic url={DEAD_END}/d", "relay_route=m=c,d")
AWAY = Outage("Network is unreachable")


def failing(times, failure=AWAY, then=None):
    left = iter(range(times))

    def upstream(seen):
        if next(left, None) is not None:
            raise failure
        return (then or GenericSimulator())(seen)

    return upstream


def last_event(exchange):
    return events_of(exchange.got.content.decode())[-1]


def in_codex_turn(name, **more):
    return BODY | {"client_metadata": {"x-codex-turn-metadata": json.dumps({"turn_id": name, **more})}}


@pytest.mark.parametrize("settings", [(), TWO_TARGETS], ids=["one target", "two targets"])
def test_a_long_outage_leaves_one_attempt_and_one_warning(tmp_path, settings):
    done = InProcess(tmp_path, "generic", *settings).ask(BODY, failing(200))
    assert last_event(done)["type"] == "response.completed"
    assert len(done.turn.attempts) == 1
    (warning,) = done.turn.warnings
    assert "Network is unreachable" in warning
    assert done.turn.waiting is None
    assert notices_in(done) == []


def test_an_outage_leaves_the_budget_for_later_errors_whole(tmp_path):
    busy = in_turn([error("Overloaded", 503)] * 6, GenericSimulator())
    assert InProcess(tmp_path, "generic", *TWO_TARGETS).ask(BODY, failing(40, then=busy)).is_answered


def test_a_new_thread_takes_whichever_target_returns(tmp_path):
    def only_the_second(seen):
        return (GenericSimulator() if "/d/" in seen.path else failing(1))(seen)

    done = InProcess(tmp_path, "generic", *TWO_TARGETS).ask(BODY, failing(10, then=only_the_second))
    assert done.record.entry.channel == "d"
    assert "d:m is answering" in notices_in(done)[0]


def test_a_thread_that_has_been_served_waits_for_its_own_target(tmp_path):
    relay = InProcess(tmp_path, "generic", *TWO_TARGETS)
    relay.ask(BODY)
    assert not any("/d/" in seen.path for seen in relay.ask(BODY, failing(5)).sent)


@pytest.mark.parametrize(
    ("settings", "is_codex", "failure"),
    [
        ((), False, AWAY),
        (("relay_wait_for_network=false",), True, AWAY),
        ((), True, TransportError("its proxy answered 407", was_reached=False)),
    ],
    ids=["another client", "turned off", "wrong password"],
)
def test_who_does_not_wait_gets_a_502_with_the_cause(tmp_path, settings, is_codex, failure):
    done = InProcess(tmp_path, "generic", *settings).ask(BODY, failing(1, failure), is_codex=is_codex)
    assert done.got.status == 502
    assert str(failure) in done.got.content.decode()


def test_a_refused_certificate_is_told_at_once_and_waited_out(tmp_path):
    done = InProcess(tmp_path).ask(BODY, failing(3, Outage("certificate verify failed", needs_attention=True)))
    (notice,) = notices_in(done)
    assert "certificate verify failed" in notice
    assert done.is_answered


def test_a_long_wait_is_told_once_and_the_model_never_reads_that(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_SECONDS_BEFORE_A_NOTICE", 0)
    relay = InProcess(tmp_path)
    done = relay.ask(BODY, failing(5))
    (notice,) = notices_in(done)
    assert "Network is unreachable" in notice
    items = [event["item"] for event in events_of(done.got.content.decode()) if event["type"].endswith("item.done")]
    assert "unreachable" not in relay.ask(BODY | {"input": [user(), *items, user()]}).sent[0].prompt


def test_a_side_job_gets_an_error_in_place_of_the_notice(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_SECONDS_BEFORE_A_NOTICE", 0)
    done = InProcess(tmp_path).ask(in_codex_turn("a", thread_source="thread_title"), failing(5))
    assert done.got.status == 502


@pytest.mark.parametrize(
    ("edit", "status"),
    [("relay_keep_failures=3", 200), ("relay_route=m=deepseek", 502)],
    ids=["unrelated", "another route"],
)
def test_an_edit_ends_the_wait_only_if_it_routes_the_request_elsewhere(tmp_path, edit, status):
    relay = InProcess(tmp_path)
    relay.engine.successor = InProcess(tmp_path, "generic", edit).engine
    assert relay.ask(BODY, failing(5)).got.status == status


def test_a_wait_that_an_open_stream_cannot_send_as_a_header_is_put_in_words(tmp_path):
    limited = Reply(429, error("Slow down.").chunks, {"retry-after": "90"})
    done = InProcess(tmp_path).ask(BODY, failing(1, Outage("certificate", needs_attention=True), lambda _: limited))
    failure = last_event(done)["response"]["error"]
    assert failure["code"] == "rate_limit_exceeded"
    assert failure["message"].startswith("Try again in 90.0s")


def call_then_error(seen):
    chunks = ChatSimulator(lambda _: Say(calls=[ScriptedCall(SHELL["name"], {"cmd": "ls"})], reasoning=""))(seen).chunks
    return Reply(200, [*chunks[:2], b'data: {"error": {"code": "server_error", "message": "Oops"}}\n\n'])


def test_one_codex_turn_buys_two_extra_answers_however_its_retries_differ(tmp_path):
    relay = InProcess(tmp_path, "generic api=chat")
    retries = [in_codex_turn("a") | {"input": [user(str(number))], "tools": [SHELL]} for number in range(4)]
    assert [len(relay.ask(body, call_then_error).sent) for body in retries] == [3, 1, 1, 1]
    assert len(relay.ask(in_codex_turn("b") | {"tools": [SHELL]}, call_then_error).sent) == 3


@pytest.mark.slow
def test_a_waiting_turn_follows_a_corrected_address_and_ends_when_its_client_leaves(tmp_path):
    def write_settings(url):
        listed = {"relay_channel": [one.partition("=")[2] for one in channels(url) if "name=" in one]}
        (tmp_path / "home/mitm.conf").write_text(json.dumps(listed))

    def headers():
        return {"originator": "codex_exec", "thread-id": str(uuid.uuid4()), "authorization": "Bearer sk-client"}

    (tmp_path / "home").mkdir()
    write_settings(DEAD_END)
    content = json.dumps(BODY | {"model": "deepseek-flash"}).encode()

    def begin(own):
        client = socket.create_connection(("127.0.0.1", relay.port), timeout=30)
        fields = {**own, "host": "127.0.0.1", "content-length": len(content)}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        client.sendall(f"POST /v1/responses HTTP/1.1\r\n{head}\r\n".encode() + content)
        return client

    leaving, staying = headers(), headers()
    with Server(GenericSimulator()) as server, Relay(tmp_path, []) as relay, begin(staying) as client:
        with begin(leaving):
            until(lambda: relay.log.count("waiting: channel deepseek") == 2)
        (left,) = relay.entries(leaving["thread-id"])
        assert left.ending == "abandoned"
        assert "the connection was refused" in left.warnings

        write_settings(server.url)
        assert any(b"response.completed" in line for line in client.makefile("rb"))
        assert [entry.ending for entry in relay.entries(staying["thread-id"])] == ["completed"]
    assert len(server.requests) == 1
