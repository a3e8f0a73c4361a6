"""Trouble that passes, refusals under other statuses, and where a thread goes meanwhile."""

import json
import time

import pytest

from relaycore.core.repair.examples import image, user_with
from relaycore.sim import ChatSimulator, GenericSimulator, Reply, Say
from tests.build import SHELL, call, output, request, user
from tests.harness import DEAD_END, events_of
from tests.healing.in_process import InProcess, is_unchanged, notices_in
from tests.healing.upstreams import error, in_turn, inside_200, refusing

BODY = request([user(), user_with(image())], "m", stream=True, prompt_cache_key="k")
OVERLOADED = inside_200("Our servers are currently overloaded.", "server_is_overloaded")
EMPTY = Reply(200, [b'data: {"type": "response.completed", "response": {"id": "r", "output": []}}\n\n'])
TWO_TARGETS = (f"relay_channel=name=d kind=generic url={DEAD_END}/d", "relay_route=m=c,d")


@pytest.fixture
def relay(tmp_path):
    return InProcess(tmp_path)


def with_wait(reply, seconds):
    return Reply(reply.status, reply.chunks, {"retry-after": str(seconds)})


def first_target(reply):
    return lambda seen: GenericSimulator()(seen) if "/d/" in seen.path else reply


def places(exchange):
    return "".join("d" if "/d/" in one.path else "c" for one in exchange.sent)


@pytest.mark.parametrize("reply", [OVERLOADED, EMPTY, error("Slow down.", 429), error("Oops", 500), Reply(200, [])])
def test_it_is_asked_again_and_the_client_sees_one_answer(relay, reply):
    done = relay.ask(BODY, in_turn([reply] * 2, relay.simulator))
    kinds = [event["type"] for event in events_of(done.got.content.decode())]
    assert kinds.count("response.created") == 1
    assert kinds[-1] == "response.completed"
    assert "response.failed" not in kinds
    assert len(done.sent) == 3
    assert is_unchanged(done) is True
    assert done.waits == [0.5, 1]


def test_a_stated_wait_is_kept_to_and_a_long_one_goes_to_the_client(relay):
    limited = error("Rate limit reached.", 429)
    assert relay.ask(BODY, in_turn([with_wait(limited, 60)], relay.simulator)).waits == [60]
    in_words = inside_200("Rate limit reached. Please try again in 1.5s.", "rate_limit_exceeded")
    assert relay.ask(BODY, in_turn([in_words], relay.simulator)).waits == [1.5]
    long = relay.ask(BODY, lambda _: with_wait(limited, 61))
    assert long.got.status == 429
    assert dict(long.got.headers)["retry-after"] == "61"
    assert len(long.sent) == 1


@pytest.mark.parametrize("seconds", [0, 3, 30])
def test_the_budget_holds_and_the_clients_retries_are_not_multiplied(tmp_path, seconds):
    relay = InProcess(tmp_path, "generic", f"relay_retry_seconds={seconds}")
    first = relay.ask(BODY, lambda _: error("Overloaded", 503))
    assert first.got.status == 503
    assert is_unchanged(first) is True
    assert seconds / 3 <= sum(first.waits) <= seconds
    retries = [relay.ask(BODY | {"client_metadata": {"n": n}}, lambda _: error("Overloaded", 503)) for n in "abc"]
    assert [len(one.sent) for one in retries] == [1, 1, 1]


def test_after_an_answer_the_same_request_is_waited_for_again(relay):
    relay.ask(BODY, lambda _: OVERLOADED)
    assert relay.ask(BODY).is_answered
    assert relay.ask(BODY, in_turn([OVERLOADED], relay.simulator)).is_answered


def test_codex_is_told_of_an_answer_that_stays_empty_and_asks_no_more(relay):
    done = relay.ask(BODY, lambda _: EMPTY)
    assert len(done.sent) == 3
    assert events_of(done.got.content.decode())[-1]["type"] == "response.completed"
    assert "no answer" in notices_in(done)[0]


def test_an_answer_that_stays_empty_is_bought_three_times_and_then_fails(relay):
    done = relay.ask(BODY, lambda _: EMPTY, is_codex=False)
    assert len(done.sent) == 3
    assert events_of(done.got.content.decode())[-1]["type"] == "response.failed"


@pytest.mark.parametrize(
    "reply",
    [
        error("No endpoints found that support image input", 404),
        error("image input is not supported - hint: provide the mmproj", 500, type="server_error"),
        error("Your key may not use 'input_image'.", 403),
        error("Unsupported content type 'input_image'", 401),
    ],
    ids=lambda reply: reply.status,
)
def test_a_refusal_under_another_status_heals_by_the_same_rules(relay, reply):
    done = relay.ask(BODY, refusing("input_image", reply, relay.simulator))
    assert [one.status for one in done.sent] == [reply.status] * 2 + [200]
    assert len(notices_in(done)) == 1


@pytest.mark.parametrize("seconds", [30, 0])
def test_a_5xx_that_keeps_coming_gets_the_lossless_remedies_once(tmp_path, seconds):
    relay, failed = (
        InProcess(tmp_path, "generic", f"relay_retry_seconds={seconds}"),
        error("Upstream request failed", 502),
    )
    body = BODY | {"tools": [SHELL | {"parameters": {"type": "object", "properties": {"a": {"format": "uri"}}}}]}
    tries = [relay.ask(body, refusing('"format":', failed, relay.simulator)) for _ in range(2)]
    assert tries[-1].is_answered
    hopeless = [relay.ask(BODY, refusing("input_image", failed, relay.simulator), "other") for _ in range(4)]
    assert [one.got.status for one in hopeless] == [502] * 4
    assert sum(not is_unchanged(one) for one in hopeless) == 1


@pytest.mark.parametrize(
    "reply",
    [
        Reply(403, [b"<html><title>Attention Required! | Cloudflare</title>image</html>"], {}),
        error("Request blocked by the web application firewall: unsupported image", 403),
        inside_200("Denied.", "inference_hook_denied"),
        error("Input data may contain something.", code="IPInfringementSuspect"),
        error("...", code="1300"),
    ],
)
def test_a_firewall_or_a_policy_is_explained_and_not_evaded(tmp_path, reply):
    done = InProcess(tmp_path, "generic", *TWO_TARGETS).ask(BODY, first_target(reply))
    assert places(done) == "c"
    assert b"does not evade" in done.got.content


def test_a_model_that_does_not_exist_takes_one_request(relay):
    assert [len(relay.ask(BODY, lambda _, s=status: error("Model not found: m", s)).sent) for status in (400, 404)] == [
        1,
        1,
    ]


def test_a_thread_keeps_its_target_in_an_outage_unless_the_option_says_otherwise(tmp_path):
    down = first_target(error("Service Unavailable", 503))
    assert set(places(InProcess(tmp_path, "generic", *TWO_TARGETS).ask(BODY, down))) == {"c"}
    moved = InProcess(tmp_path, "generic", *TWO_TARGETS, "relay_outage_failover=true").ask(BODY, down)
    assert places(moved) == "ccd"
    assert "because c:m is overloaded" in notices_in(moved)[0]


def test_a_thread_goes_back_after_the_stated_reset_when_the_user_next_speaks(tmp_path):
    relay = InProcess(tmp_path, "generic", *TWO_TARGETS)
    spent = first_target(with_wait(error("You've reached your usage limit for this billing cycle.", 403), 0.5))
    moved = relay.ask(BODY, spent)
    assert places(moved) == "cd"
    assert "reached your usage limit" in notices_in(moved)[0]
    assert places(relay.ask(BODY)) == "d"
    time.sleep(0.5)
    assert places(relay.ask(BODY | {"input": [user(), call(), output()]})) == "d"
    back = relay.ask(BODY)
    assert places(back) == "c"
    assert notices_in(back) == []


def test_with_no_stated_reset_it_stays(tmp_path):
    relay = InProcess(tmp_path, "generic", *TWO_TARGETS)
    assert [places(relay.ask(BODY, first_target(error("No.", 402)))) for _ in range(2)] == ["cd", "d"]


@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 32768 tokens. However, you requested 50000 tokens "
        "(20000 in the messages, 30000 in the completion).",
        "input length and `max_tokens` exceed context limit: 20000 + 30000 > 32768",
        "'max_tokens' is too large: 30000. This model's maximum context length is 32768 tokens and your request has "
        "20000 input tokens (30000 > 32768 - 20000).",
        "Requested token count exceeds the model's maximum context length of 32768 tokens. You requested a total of "
        "50000 tokens including the completion.",
    ],
)
def test_a_prompt_that_fits_but_not_beside_its_reserve(relay, words):
    body = request([user("word " * 16_000)], "m", stream=True, max_output_tokens=30_000)
    done = relay.ask(
        body, lambda seen: error(words) if seen.body["max_output_tokens"] > 12_768 else GenericSimulator()(seen)
    )
    assert [one.body["max_output_tokens"] for one in done.sent] == [30_000, 12_768]
    assert "max_output_tokens" in notices_in(done)[0]
    assert [one.remedy for one in relay.lessons] == [{"context": 32768}]


@pytest.mark.parametrize(
    "reply",
    [
        Reply(404, [b"404 page not found"], {}),
        Reply(404, [b'{"detail":"Not Found"}']),
        error("not implemented", 500, code="convert_request_failed"),
    ],
)
def test_an_unknown_server_with_no_responses_path_gets_chat_and_that_is_remembered(tmp_path, reply):
    relay, chat = InProcess(tmp_path), ChatSimulator(lambda _: Say("By Chat."))

    def upstream(seen):
        return chat(seen) if seen.path.endswith("/chat/completions") else reply

    turns = [relay.ask(BODY, upstream, thread) for thread in ("one", "two")]
    assert [(len(one.sent), b"By Chat." in one.got.content) for one in turns] == [(2, True), (1, True)]
    known = InProcess(tmp_path / "known", "vllm").ask(BODY, upstream, is_codex=False)
    assert len(known.sent) == 1
    assert known.got.status == reply.status


def test_a_wrong_address_gets_its_first_404_and_teaches_nothing(relay):
    done = relay.ask(BODY, lambda _: Reply(404, [b"Not Found"], {}))
    assert done.got.status == 404
    assert len(done.sent) == 2
    assert relay.lessons == []
    assert f"{DEAD_END}/responses" in json.loads(done.got.content)["error"]["message"]
