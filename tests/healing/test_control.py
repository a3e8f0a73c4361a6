"""Errors are settled by status, repeat and control request, whether or not their words are understood."""

import asyncio
import json

import pytest

from relaycore.core.repair.examples import image, user_with
from relaycore.debug.tools.report import attempts_report
from relaycore.proxy.turn import experiments
from relaycore.sim import ChatSimulator, GenericSimulator, MessagesSimulator, Reply
from tests.build import SHELL, request, user
from tests.harness import DEAD_END
from tests.healing.in_process import InProcess, is_unchanged, notices_in
from tests.healing.upstreams import error, in_turn, inside_200, refusing

BODY = request([user("marmalade " * 8000), user_with(image())], "m", stream=True, tools=[SHELL])
TWO_TARGETS = (f"relay_channel=name=d kind=generic url={DEAD_END}/d", "relay_route=m=c,d")
UNREADABLE = "მოთხოვნა ვერ შესრულდა"


@pytest.fixture
def relay(tmp_path):
    return InProcess(tmp_path, "generic", *TWO_TARGETS)


def keyed(folder, kind, *settings):
    return InProcess(folder, kind, *settings, url=f"{DEAD_END} key_env=KEY", environment={"KEY": "sk-test"})


def first_target(upstream):
    return lambda seen: GenericSimulator()(seen) if "/d/" in seen.path else upstream(seen)


def always(reply):
    return first_target(lambda _: reply)


def all_but_controls(reply):
    return first_target(refusing("marmalade", reply, GenericSimulator()))


def places(exchange):
    return "".join("d" if "/d/" in one.path else "c" for one in exchange.sent)


def is_overflow(exchange):
    return b"context_length_exceeded" in exchange.got.content


@pytest.mark.parametrize(
    "reply",
    [
        *(error(UNREADABLE, status) for status in (400, 403, 422, 429)),
        inside_200(UNREADABLE, None),
        error("Key limit exceeded (total limit)", 403),
        error("Your budget is used up.", 500),
        Reply(200, [b'{"base_resp": {"status_code": 4711, "status_msg": "This API key is invalid."}}'], {}),
    ],
    ids=lambda reply: reply.status,
)
def test_a_target_that_refuses_a_control_alike_gives_way_to_the_next(relay, reply):
    done = relay.ask(BODY, always(reply))
    assert places(done) == "cd"
    assert len(done.controls) == 1


def test_with_no_other_target_no_remedy_is_tried_and_the_user_is_told_why(tmp_path):
    done = InProcess(tmp_path).ask(BODY, lambda _: error(UNREADABLE))
    assert len(done.sent) == 2
    assert is_unchanged(done)
    assert b"the key, the account or the model" in done.got.content
    assert "refused alike, so the cause is not in the request" in str([*attempts_report(done.record.entry.attempts)])


def test_ids_in_an_error_do_not_make_it_another_error(relay):
    ids = iter(["a81f0", "77c2e"])
    assert places(relay.ask(BODY, first_target(lambda _: error(f"{UNREADABLE} ({next(ids)})")))) == "cd"


@pytest.mark.parametrize(
    "reply",
    [
        *(error(UNREADABLE, status) for status in (404, 500, 503)),
        error("Rate limit exceeded", 429, code="1300"),
        error(UNREADABLE, 429, code="rate_limit_exceeded"),
        inside_200(UNREADABLE, "server_error"),
    ],
    ids=lambda reply: reply.status,
)
def test_an_outage_a_rate_limit_or_a_wrong_address_moves_no_thread(relay, reply):
    done = relay.ask(BODY, always(reply))
    assert set(places(done)) == {"c"}
    assert is_unchanged(done)


@pytest.mark.parametrize(
    "reply",
    [
        *(error(UNREADABLE, status) for status in (400, 403, 404, 429, 499, 500)),
        error("context deadline exceeded", 504),
        error("The request exceeded the time limit of 60000 ms", 500),
        error("Your credit balance is too low.", 429),
        error("The prompt is too long."),
        error("Model m is not configured here", 502),
    ],
    ids=lambda reply: reply.status,
)
def test_an_error_that_comes_once_costs_only_a_repeat(relay, reply):
    done = relay.ask(BODY, in_turn([reply], GenericSimulator()))
    assert places(done) == "cc"
    assert is_unchanged(done)
    assert relay.lessons == []


@pytest.mark.parametrize("words", [UNREADABLE, "Authentication of an attachment failed", "The budget is used up"])
def test_a_request_that_is_at_fault_is_healed_where_it_is(relay, words):
    done = relay.ask(BODY, refusing("input_image", error(words), GenericSimulator()))
    assert done.is_answered
    assert set(places(done)) == {"c"}


@pytest.mark.parametrize("reply", [error("Slow down.", 429), error("Another matter."), Reply(200, [b"<html>"])])
def test_a_control_that_fails_differently_proves_nothing(relay, reply):
    done = relay.ask(BODY, refusing("input_image", error(UNREADABLE), lambda _: reply))
    assert set(places(done)) == {"c"}
    assert all(b"input_image" in one.raw for one in done.sent)
    assert 1 <= len(done.controls) <= 2


def test_a_server_that_refuses_the_controls_output_limit_gets_one_without(relay):
    strict = refusing("max_output_tokens", error("Unsupported parameter: max_output_tokens"), GenericSimulator())
    assert relay.ask(BODY, refusing("input_image", error(UNREADABLE), strict)).is_answered


@pytest.mark.parametrize(
    "kind, simulator, limit",
    [
        ("generic", GenericSimulator, "max_output_tokens"),
        ("mistral", ChatSimulator, "max_tokens"),
        ("anthropic", MessagesSimulator, "max_tokens"),
    ],
)
def test_a_control_is_tiny_and_in_the_channels_protocol(tmp_path, kind, simulator, limit):
    [sent] = keyed(tmp_path, kind).ask(BODY, in_turn([error(UNREADABLE)], simulator())).controls
    assert sent.status == 200
    assert sent.body[limit] == 16
    assert len(sent.raw) < 400


def test_a_control_is_dropped_at_its_first_output(relay):
    streams = []

    def upstream(seen):
        streams.append(iter(GenericSimulator()(seen).chunks))
        return Reply(200, streams[-1])

    relay.ask(BODY, in_turn([error(UNREADABLE)], upstream))
    assert b"response.completed" in b"".join(streams[0])


def test_a_control_that_hangs_does_not_hold_up_the_turn(relay, monkeypatch):
    make = experiments.Attempt.make

    async def hanging(attempt, *args):
        await (make(attempt, *args) if b"marmalade" in attempt.post.content else asyncio.Event().wait())

    monkeypatch.setattr(experiments.Attempt, "make", hanging)
    monkeypatch.setattr(experiments, "_TIMEOUT_SECONDS", 0.01)
    assert relay.ask(BODY, in_turn([error(UNREADABLE)], GenericSimulator())).is_answered


def test_a_result_is_reused_until_the_target_answers_again(tmp_path):
    relay = InProcess(tmp_path)

    def controls_sent(thread):
        return len(relay.ask(BODY, lambda _: error(UNREADABLE), thread).controls)

    assert [controls_sent("a"), controls_sent("b")] == [1, 0]
    relay.ask(BODY)
    assert controls_sent("c") == 1


@pytest.mark.parametrize(
    "reply",
    [
        error("messages.content.type 参数非法，取值范围 ['text']", code="1210"),
        inside_200("system error", None),
    ],
    ids=["GLM", "MiniMax"],
)
def test_an_image_that_is_refused_in_other_words_is_left_out_and_the_user_told(relay, reply):
    done = relay.ask(BODY, refusing("input_image", reply, GenericSimulator()))
    assert "image" in notices_in(done)[0]
    assert len(done.sent) <= (3 if reply.status == 400 else 10)


@pytest.mark.parametrize(
    "status, words",
    [
        (504, "context deadline exceeded"),
        (500, "The request exceeded the time limit of 60000 ms"),
        (403, "Key limit exceeded (total limit)"),
        (400, "Request body too large"),
        (400, "max_tokens must be at most 8192, which is less than the context window"),
        (400, "Invalid 'prompt_cache_key': string too long. The maximum length is 64."),
        (400, "Zeit abgelaufen: 60000 statt 30000"),
        (400, "The maximum tokens you requested exceeds what this model allows: up to 4096."),
    ],
)
def test_a_limit_on_something_else_compacts_nothing_however_long_it_lasts(relay, status, words):
    assert not is_overflow(relay.ask(BODY, all_but_controls(error(words, status))))
    assert relay.lessons == []


@pytest.mark.parametrize(
    "words, window",
    [
        ("Too many tokens: the limit was exceeded by 2500 tokens. The limit for this model is 16000 tokens.", 16000),
        ("The prompt has 20000 tokens, which exceeds the context by 4000.", None),
        ("prompt is too long: 20000 tokens > 16000 maximum", 16000),
        ("The context length is exceeded: your input has more than 20000 tokens", None),
        ("Input exceeds max length", None),
        ("The context window is over its limit (4711)", None),
        ("You sent 20000 input tokens, but the model's context length is only 16000 tokens at most.", 16000),
        ("Запрос занимает 20000 токенов из 16000", None),
    ],
)
def test_an_overflow_teaches_only_a_number_that_it_calls_the_limit(relay, words, window):
    done = relay.ask(BODY, all_but_controls(error(words, code="4711")))
    assert is_overflow(done)
    assert len(done.sent) + len(done.controls) <= 3
    assert [one.remedy["context"] for one in relay.lessons] == ([window] if window else [])


def test_a_limit_with_no_unit_is_no_window(tmp_path):
    relay = keyed(tmp_path, "kimi")
    assert is_overflow(relay.ask(BODY, all_but_controls(error("total message size 80000 exceeds limit 65536"))))
    assert relay.lessons == []


def test_a_reserve_is_not_halved_for_an_error_that_counts_another(relay):
    words = "The input and max_tokens exceed the context limit: 9000 + 8000 > 16000"
    done = relay.ask(BODY | {"max_output_tokens": 4096}, all_but_controls(error(words)))
    assert is_overflow(done)
    assert len(done.sent) == 1


@pytest.mark.parametrize("words", ["This plan does not support the model", "此分组不支持该模型"])
def test_a_5xx_that_refuses_the_model_is_not_waited_out_once_a_control_gets_it_too(relay, words):
    assert places(relay.ask(BODY, always(error(words, 503)))) == "c"


def test_a_hint_of_an_overflow_that_a_control_gets_too_is_none(relay):
    assert places(relay.ask(BODY, always(error("Token limit exceeded.")))) == "cd"


@pytest.mark.parametrize("kind", ["glm", "generic"])
def test_a_vendors_filter_is_known_through_a_gateway_too_and_gets_no_control(tmp_path, kind):
    done = keyed(tmp_path, kind, *TWO_TARGETS).ask(BODY, always(error(UNREADABLE, code="1301")))
    assert places(done) == "c"
    assert done.controls == []
    assert "does not evade" in json.loads(done.got.content)["error"]["message"]


@pytest.mark.parametrize(
    "reply", [error("Model m is not configured here", 502), error("Nothing serves POST /v1/responses", 400)]
)
def test_a_mistake_in_the_channel_is_passed_on_once_a_control_confirms_it(relay, reply):
    assert places(relay.ask(BODY, always(reply))) == "c"
