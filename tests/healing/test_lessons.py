"""What is remembered of a healing, and the commands that show it."""

import json
import time

import pytest

from relaycore.core.repair.examples import image, user_with
from relaycore.core.wire.items import digest
from relaycore.files import replace_file
from relaycore.sim import DeepSeek
from tests.build import FLASH, PRO, message, reasoning, request, user
from tests.harness import DEAD_END, Relay, as_flags, relaycore
from tests.healing.in_process import InProcess
from tests.healing.upstreams import error, refusing, statuses

SAID = "the marmalade is in drawer 7741"
BODY = request([user(SAID), reasoning(), {**message("assistant", "Noted."), "phase": "final_answer"}, user()])
NAMED = error(f"Unknown parameter: 'input[2].phase'. The request began: {SAID}")
PICTURED = request([user(SAID), user_with(image())], "m", stream=True)
NO_IMAGES = error("This model does not support image input.")


def requests(relay, body, upstream, *threads):
    turns = [relay.ask(body, upstream, thread) for thread in threads]
    assert all(one.is_answered for one in turns)
    return [len(one.sent) for one in turns]


def test_a_named_lossless_remedy_holds_for_its_thread_at_once_and_for_the_channel_after_two(tmp_path):
    relay = InProcess(tmp_path, "deepseek")
    upstream = refusing("phase", NAMED, relay.simulator)
    assert requests(relay, BODY, upstream, "a", "a", "a", "b", "c") == [2, 1, 1, 2, 1]
    assert [(one.thread, one.remedy) for one in relay.lessons] == [("", {"drop": ["input[].phase"]})]
    assert requests(relay, BODY | {"model": PRO}, upstream, "a") == [2]
    assert requests(InProcess(tmp_path, "deepseek"), BODY, upstream, "d") == [1]
    assert requests(InProcess(tmp_path, "deepseek", url=f"{DEAD_END}/elsewhere"), BODY, upstream, "d") == [2]
    assert requests(InProcess(tmp_path, "deepseek", "relay_lesson_seconds=0"), BODY, upstream, "e") == [2]


def test_a_lossy_remedy_is_a_guess_until_the_next_turn_is_refused_too(tmp_path):
    relay = InProcess(tmp_path)
    upstream = refusing("input_image", NO_IMAGES, relay.simulator)
    assert requests(relay, PICTURED, upstream, "a", "a", "a", "b", "b", "c") == [3, 3, 1, 3, 3, 1]


def test_a_guess_that_was_wrong_is_gone_after_one_turn(tmp_path):
    relay = InProcess(tmp_path)
    upstreams = refusing("input_image", NO_IMAGES, relay.simulator), relay.simulator
    assert [b"input_image" in relay.ask(PICTURED, one).sent[-1].raw for one in upstreams] == [False, True]
    assert relay.lessons == []


def test_of_an_unnamed_remedy_only_the_part_that_is_needed_becomes_a_lesson(tmp_path):
    relay = InProcess(tmp_path, "deepseek")
    upstream = refusing("prompt_cache_key", error("No."), relay.simulator)
    body = BODY | {"prompt_cache_key": "k", "input": [*BODY["input"], user_with(image())], "temperature": 1}
    assert requests(relay, body, upstream, "a", "a", "a", "b", "b")[2] == 1
    assert [(one.thread, one.remedy) for one in relay.lessons] == [
        (one, {"drop": ["prompt_cache_key"]}) for one in "ab"
    ]


def test_one_bad_image_costs_other_threads_nothing(tmp_path):
    relay = InProcess(tmp_path)
    upstream = refusing("input_image", error("Could not process the image at input[1].content[0]."), relay.simulator)
    requests(relay, PICTURED, upstream, "a", "a", "b", "b")
    assert b"input_image" in relay.ask(PICTURED, thread="c").sent[0].raw


def test_a_refused_value_teaches_nothing_about_other_values(tmp_path):
    relay = InProcess(tmp_path)
    upstream = refusing("0.123", error("Unsupported value for 'temperature'."), relay.simulator)
    assert requests(relay, PICTURED | {"temperature": 0.123}, upstream, "a", "a", "b", "b", "c")[-1] == 1
    assert relay.ask(PICTURED | {"temperature": 1}, upstream, "a").sent[0].body["temperature"] == 1


def age_lessons(home, seconds):
    for path in home.glob("lessons/*.json"):
        lesson = json.loads(path.read_text())
        replace_file(path, json.dumps(lesson | {"learned_at": lesson["learned_at"] - seconds}))


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_lossy_lesson_is_tried_without_from_time_to_time_when_the_cache_is_cold(tmp_path, is_mended):
    relay = InProcess(tmp_path)
    upstream = refusing("input_image", NO_IMAGES, relay.simulator)
    requests(relay, PICTURED, upstream, "a", "a", "b", "b")
    age_lessons(tmp_path, 7200)
    now = relay.simulator if is_mended else upstream
    assert b"input_image" not in relay.ask(PICTURED, now, "a").sent[0].raw, "its cache is warm"
    assert b"input_image" in relay.ask(PICTURED, now, "new").sent[0].raw
    assert (b"input_image" in relay.ask(PICTURED, now, "newer").sent[0].raw) == is_mended


def test_a_lesson_of_the_last_release_is_unconfirmed(tmp_path):
    relay = InProcess(tmp_path, "deepseek")
    old = {"format": 1, "id": "0a", "learned_at": time.time(), "channel": "c", "address": digest(DEAD_END)}
    old |= {"model": FLASH, "remedy": {"drop": ["input[].phase"]}, "error": ""}
    replace_file(tmp_path / "lessons/0a.json", json.dumps(old))
    assert b"phase" in relay.ask(BODY).sent[0].raw
    assert requests(relay, BODY, refusing("phase", error("No."), relay.simulator), "a", "a") == [3, 1]


@pytest.mark.slow
def test_the_commands_list_print_and_forget_lessons(world, tmp_path):
    world.deepseek.upstream, home = refusing("phase", NAMED, DeepSeek()), world.relay.home

    def attempts(relay, model):
        world.deepseek.requests.clear()
        assert relay.post({**BODY, "model": model}).status_code == 200
        return len(world.deepseek.requests)

    assert [attempts(world.relay, model) for model in (FLASH, FLASH, FLASH, PRO, PRO)] == [2, 2, 1, 2, 2]
    listed = json.loads(relaycore("--home", home, "lessons", "--json").stdout)
    assert [(one["model"], one["thread"], one["remedy"], one["is_confirmed"]) for one in listed] == [
        (model, "", {"drop": ["input[].phase"]}, True) for model in (FLASH, PRO)
    ]
    assert "Unknown parameter: 'input[2].phase'" in listed[0]["error"]
    world.relay.entries(at_least=5)
    stored = b"".join(path.read_bytes() for path in (*home.glob("lessons/*"), *home.glob("turns.db*")))
    assert [word for word in (b"marmalade", b"drawer", b"drawer 7741") if word in stored] == []

    (tmp_path / "home/profiles").mkdir(parents=True)
    (tmp_path / "home/profiles/kept.yaml").write_text(relaycore("--home", home, "lessons", "profile").stdout)
    settings = [world.settings[0].replace("kind=deepseek", "kind=kept"), *world.settings[1:], "relay_heal=false"]
    with Relay(tmp_path, settings) as relay:
        assert [attempts(relay, model) for model in (FLASH, PRO)] == [1, 1]

    assert relaycore("--home", home, "lessons", "forget", listed[0]["id"]).returncode == 0
    assert [attempts(world.relay, model) for model in (FLASH, PRO)] == [2, 1]


def test_a_thread_is_named_as_the_log_prints_it(world):
    world.deepseek.upstream, home = refusing("phase", NAMED, DeepSeek()), world.relay.home
    assert world.relay.post(BODY, thread="0123456789-abcdefgh").status_code == 200
    world.relay.entries(at_least=1)
    assert relaycore("--home", home, "lessons", "forget", "abcdefgh").stdout == "Forgot 1 lesson.\n"


def test_minimize_does_not_heal_and_names_the_line_that_cures(world, tmp_path):
    world.deepseek.upstream = refusing("phase", error("No."), DeepSeek())
    (tmp_path / "body.json").write_text(json.dumps(BODY))
    flags = ["--home", tmp_path, *as_flags(world.settings)]
    replayed = relaycore(*flags, "replay", "--raw", tmp_path / "body.json", env=world.relay.env)
    assert replayed.returncode == 1
    assert statuses(world.deepseek) == [400]
    shrunk = relaycore(*flags, "minimize", "body.json", "-o", "small.json", env=world.relay.env, cwd=tmp_path).stdout
    assert "the field input[].phase" in shrunk
    assert "drop" in shrunk.partition("the field input[].phase")[2]
