"""Nothing is lost without proof, restrictions are never lifted, and the user is told."""

import json
from pathlib import Path

import pytest

from relaycore.core.repair.examples import image, user_with
from tests.build import SHELL, call, message, output, reasoning, request, user
from tests.harness import events_of
from tests.healing.in_process import InProcess, is_unchanged, notices_in
from tests.healing.upstreams import error, in_turn, inside_200, refusing

LONG = "".join(f"line {number} of the log\n" for number in range(120, 2000))
SEARCH = {"type": "web_search"}
ITEMS = [user("the marmalade is in drawer 7741"), reasoning(), call(), output(text=LONG), user_with(image())]
BODY = request(ITEMS, "m", stream=True, store=False, tools=[SHELL, SEARCH], prompt_cache_key="k")
BODY["reasoning"] = {"effort": "high"}
NO_IMAGES = error("This model does not support image input.")


@pytest.fixture
def relay(tmp_path):
    return InProcess(tmp_path)


def has(exchange, word):
    return word in json.dumps(exchange.sent[-1].body)


@pytest.mark.parametrize(
    "replies",
    [
        [error("The vision backend cannot be reached, please try again")],
        [error("Your plan allows at most 3 images per minute")] * 3,
        [error("Upstream worker crashed while thinking")] * 2,
        [NO_IMAGES],
        [error("Unsupported parameter: 'reasoning.effort'")],
        [inside_200("The request exceeds the maximum usage size allowed during peak load", "no_capacity")] * 6,
        [inside_200("Selected model is at capacity.", None)] * 3,
        [inside_200("No flex resources.", "flex_unavailable")],
        [inside_200("Etwas ist schiefgelaufen", None)] * 3,
        [error("Bad request")],
        [error("Bad request")] * 2,
    ],
    ids=lambda replies: f"{len(replies)}-{replies[0].chunks[-1][-40:]}",
)
def test_an_error_that_passes_changes_nothing_and_teaches_nothing(relay, replies):
    done = relay.ask(BODY | {"service_tier": "flex"}, in_turn(replies, relay.simulator))
    assert done.is_answered
    assert is_unchanged(done)
    assert relay.lessons == []
    assert notices_in(done) == []
    assert done.waits[0] > 0


def test_a_loss_follows_a_second_refusal_and_a_wait_and_takes_nothing_else(relay):
    done = relay.ask(BODY, refusing("input_image", NO_IMAGES, relay.simulator))
    first, again, healed = done.sent
    assert again.raw == first.raw
    assert done.waits[0] > 0
    assert {**healed.body, "input": healed.body["input"][:-1]} == {**first.body, "input": first.body["input"][:-1]}


@pytest.mark.parametrize("words", ["", "Nope.", "Unsupported parameter: 'reasoning.effort'"])
def test_a_wrong_guess_does_not_ride_along(relay, words):
    done = relay.ask(BODY, refusing("input_image", error(words), relay.simulator))
    assert done.is_answered
    assert all(has(done, word) for word in ("web_search", '"effort": "high"', "prompt_cache_key", "line 1000 "))
    assert [one.loses for one in relay.lessons if one.loses] == [("image",)]


def test_what_seemed_to_cure_a_passing_error_is_taken_back_for_the_lasting_one(relay):
    lasting = refusing("prompt_cache_key", error("Unknown parameter: 'prompt_cache_key'."), relay.simulator)
    done = relay.ask(BODY, in_turn([NO_IMAGES] * 2, lasting))
    assert done.is_answered is True
    assert has(done, "input_image") is True
    assert [one.remedy for one in relay.lessons] == [{"drop": ["prompt_cache_key"]}]


@pytest.mark.parametrize("words", ["Unsupported parameter: '{}'.", "Invalid value for {}", ""])
@pytest.mark.parametrize(
    "name, value",
    [
        ("service_tier", "flex"),
        ("tool_choice", "none"),
        ("tool_choice", {"type": "function", "name": "shell"}),
        ("max_output_tokens", 100),
        ("max_tool_calls", 1),
        ("store", False),
        ("provider", {"zdr": True}),
        ("x_no_training", True),
        ("prompt_cache_retention", "in_memory"),
        ("parallel_tool_calls", False),
        ("text", {"format": {"type": "json_schema", "name": "x", "schema": {"type": "object"}, "strict": True}}),
    ],
)
def test_a_restriction_is_never_lifted(relay, name, value, words):
    def upstream(seen):
        return error(words.format(name)) if seen.body.get(name) == value else relay.simulator(seen)

    done = relay.ask(BODY | {name: value}, upstream, is_codex=False)
    assert done.got.status == 400
    assert relay.lessons == []
    assert len(done.sent) <= 10
    if "'" in words and name != "text":
        assert len(done.sent) == 2
        assert "To allow it, add this to" in done.got.content.decode()


def test_the_line_that_the_error_gives_allows_it(tmp_path):
    body, refusal = BODY | {"service_tier": "flex"}, error("Unsupported parameter: 'service_tier'.")
    refused = InProcess(tmp_path).ask(body, lambda _: refusal, is_codex=False)
    (tmp_path / "profiles").mkdir()
    path, line = json.loads(refused.got.content)["error"]["message"].partition("add this to ")[2].split(":\n")
    Path(path).write_text(line.strip("`"))
    relay = InProcess(tmp_path)
    assert "service_tier" in notices_in(relay.ask(body, refusing("service_tier", refusal, relay.simulator)))[0]


def test_a_strict_tool_stays_strict(relay):
    schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
    body = BODY | {"tools": [{**SHELL, "strict": True, "parameters": schema}]}
    for words in ("", "Unknown field 'strict'", "Unknown keyword 'additionalProperties'"):
        done = relay.ask(body, lambda _, words=words: error(words), thread=words)
        assert {
            (one.body["tools"][0]["strict"], one.body["tools"][0]["parameters"] == schema) for one in done.sent
        } == {(True, True)}


def test_a_search_that_may_not_go_online_stays_behind_rather_than_lose_that(relay):
    body = BODY | {"tools": [SHELL, SEARCH | {"external_web_access": False}]}
    done = relay.ask(body, refusing("external_web", error('unknown field "external_web_access"'), relay.simulator))
    assert [tool["type"] for tool in done.sent[-1].body["tools"]] == ["function"]


def test_a_lesson_does_not_lift_another_requests_restriction(relay):
    upstream = refusing('"strict": false', error("Unknown parameter: 'tools[0].strict'."), relay.simulator)
    assert relay.ask(BODY | {"tools": [SHELL | {"strict": False}]}, upstream).is_answered
    assert relay.ask(BODY | {"tools": [SHELL | {"strict": True}]}, upstream).sent[0].body["tools"][0]["strict"]


@pytest.mark.parametrize(
    "refusal",
    [
        error(f"Invalid 'input[3].output': string too long: '{LONG[:60]}...'"),
        error("The tool output is too long."),
        error("Request declined (rule 4711)."),
        inside_200("Not this time.", "invalid_request_error"),
    ],
)
def test_no_text_is_cut_on_a_guess(relay, refusal):
    done = relay.ask(BODY, refusing("line 1000 ", refusal, relay.simulator))
    assert done.is_answered is False
    assert relay.lessons == []
    assert all(b"line 1000 " in one.raw for one in done.sent)


@pytest.mark.parametrize(
    "refusal",
    [error("Invalid 'input[3].output': string too long. The maximum length is 9000."), error("Too large", 413)],
)
def test_text_is_cut_for_a_stated_size_or_a_413(relay, refusal):
    done = relay.ask(BODY, lambda seen: refusal if len(seen.raw) > 12_000 else relay.simulator(seen))
    assert done.is_answered is True
    assert done.sent[0].raw == done.sent[1].raw
    assert has(done, "marmalade") is True
    assert "shortened" in notices_in(done)[0]


def test_nothing_that_an_error_quotes_is_stored(relay, tmp_path):
    key = "sk-other-0123456789abcdefgh"
    words = f"'reasoning.effort' must be one of 'low', '{key}', 'marmalade'. It began: the marmalade is in drawer 7741"
    done = relay.ask(BODY, refusing('"high"', error(words), relay.simulator))
    assert done.sent[-1].body["reasoning"] == {"effort": "low"}
    stored = str(done.record.entry) + "".join(path.read_text() for path in tmp_path.glob("lessons/*"))
    assert "reasoning.effort" in stored
    assert [word for word in (key, "marmalade", "7741") if word in stored] == []


def test_only_the_hosted_tool_that_is_named_stays_behind(relay):
    body = BODY | {"tools": [SHELL, SEARCH, {"type": "image_generation"}]}
    refusal = error("Hosted tool 'web_search_preview' is not supported with this model.")
    done = relay.ask(body, refusing('"web_search"', refusal, relay.simulator))
    assert [tool["type"] for tool in done.sent[-1].body["tools"]] == ["function", "image_generation"]
    assert len(done.sent) == 3
    assert has(done, "prompt_cache_key") is True


def test_a_call_id_that_two_rounds_share_is_renamed(tmp_path):
    relay = InProcess(tmp_path, "openai")

    def upstream(seen):
        ids = [item["call_id"] for item in seen.body["input"] if item["type"] == "function_call"]
        return error("Duplicate 'call_id': c1.") if len(set(ids)) < len(ids) else relay.simulator(seen)

    done = relay.ask(request([user(), call(), output(), call(), output()], "gpt-6"), upstream)
    assert [item["type"] for item in done.sent[-1].body["input"]].count("function_call") == 2
    assert done.is_answered


def test_codex_is_told_once_a_thread_before_the_answer_and_the_model_never_reads_it(relay, tmp_path):
    upstream = refusing("input_image", NO_IMAGES, relay.simulator)
    first = relay.ask(BODY, upstream)
    (notice,) = notices_in(first)
    assert all(words in notice for words in ("image", "relaycore lessons forget"))
    items = [one["item"] for one in events_of(first.got.content.decode()) if one["type"].endswith("item.done")]
    assert items[0]["phase"] == "partial_answer"
    assert items[-1]["content"][0]["text"] == "Done."

    later = BODY | {"input": [*ITEMS, *items, user()]}
    for same_or_restarted in (relay, InProcess(tmp_path)):
        second = same_or_restarted.ask(later, upstream)
        assert notices_in(second) == []
        assert "relaycore notice" not in second.sent[-1].prompt
    assert len(notices_in(relay.ask(BODY, upstream, "another"))) == 1


def test_a_profiles_loss_is_told_too_and_other_clients_get_a_header(tmp_path):
    relay = InProcess(tmp_path, "llamacpp")
    notice = "".join(notices_in(relay.ask(BODY)))
    assert "an image was left out" in notice
    other = relay.ask(BODY, thread="sdk", is_codex=False)
    assert notices_in(other) == []
    for told in (dict(other.got.headers)["x-relay-lost"], other.record.entry.warnings):
        assert all(word in told for word in ("image", "web_search"))


def test_what_a_compaction_lost_is_told_in_the_next_answer(tmp_path):
    relay = InProcess(tmp_path, "deepseek")
    too_long = error("This model's maximum context length is 3000 tokens.")
    body = request([*ITEMS[:4], {"type": "compaction_trigger"}], stream=True)
    summary = relay.ask(body, lambda seen: too_long if len(seen.raw) > 30_000 else relay.simulator(seen))
    assert summary.is_answered is True
    assert notices_in(summary) == []
    after = request([user(), message("assistant", "Hm."), user()], stream=True)
    assert [len(notices_in(relay.ask(after))) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("status", [400, 403, 422])
def test_a_final_refusal_keeps_its_status_and_ends_in_the_command(relay, status):
    done = relay.ask(BODY, lambda _: error("Content Exists Risk", status, code="risky"))
    told = json.loads(done.got.content)["error"]
    assert done.got.status == status
    assert told["code"] == ("invalid_prompt" if status == 400 else "risky")
    assert len(done.sent) == 1
    assert told["message"].startswith("Content Exists Risk")
    assert f"relaycore explain {done.record.entry.id} --home " in told["message"].splitlines()[-1]
    untouched = relay.ask(BODY, lambda _: error("Content Exists Risk", status), is_codex=False)
    assert bytes(untouched.got.content) == error("Content Exists Risk").chunks[0]
