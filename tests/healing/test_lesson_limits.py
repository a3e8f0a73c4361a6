"""A lesson holds for one key, takes no more than a control has shown to be refused, and ends at a contrary fact."""

import json
import shutil
import sys
import time
from base64 import b64encode
from io import BytesIO

import pytest
from click.testing import CliRunner
from PIL import Image

from relaycore.cli import main
from relaycore.codex.catalog import with_routed_models
from relaycore.config.models import RoutedModels
from relaycore.core.repair.examples import SHELL, image, user_with
from relaycore.debug.sources.exchange import Exchange
from relaycore.debug.tools.sent import planned_for_destination
from relaycore.files import replace_file
from relaycore.proxy.healing.lessons import models_with_lessons
from relaycore.sim import GenericSimulator, OpenAI, Reply
from relaycore.sim.chat import ChatSimulator
from tests.build import ROOT, call, message, output, request, user
from tests.harness import DEAD_END, as_flags
from tests.healing.in_process import InProcess, notices_in
from tests.healing.upstreams import error, in_turn, refusing


def picture(shade):
    Image.new("L", (8, 8), shade).save(file := BytesIO(), "PNG")
    return image(f"data:image/png;base64,{b64encode(file.getvalue()).decode()}")


def body_of(*items, **fields):
    return request(list(items), "m", stream=True, **fields)


def images_sent(exchange):
    parts = [part for item in exchange.sent[-1].body["input"] for part in item.get("content") or item.get("output", ())]
    return [part for part in parts if isinstance(part, dict) and part["type"] == "input_image"]


def age_lessons(home):
    for path in home.glob("lessons/*.json"):
        replace_file(path, json.dumps(json.loads(path.read_text()) | {"learned_at": time.time() - 7200}))


def teach(relay, body, upstream, threads="aabb"):
    for thread in threads:
        relay.ask(body, upstream, thread)


BAD, GOOD, OTHER, LATER = map(picture, range(4))
ANSWER = message("assistant", "Seen.")
PICTURED, PLAIN = body_of(user_with(GOOD)), body_of(user())
LONG = body_of(user("word " * 6000))
BLIND = refusing("input_image", error("This model does not support image input."), GenericSimulator())
NOT_FOUND = Reply(404, [b"<html><h1>404 Not Found</h1></html>"], {})


def filtering(words, *images):
    urls = [one["image_url"].encode() for one in images]
    return lambda seen: error(words) if any(url in seen.raw for url in urls) else GenericSimulator()(seen)


def overflowing(window):
    return lambda _: error(f"This model's maximum context length is {window} tokens. However, you requested 9999.")


def only_chat(seen):
    return ChatSimulator()(seen) if seen.path.endswith("/chat/completions") else NOT_FOUND


def both_protocols(seen):
    return (ChatSimulator() if seen.path.endswith("/chat/completions") else GenericSimulator())(seen)


def test_another_clients_key_keeps_its_images(world):
    world.generic.upstream, body = BLIND, PICTURED | {"model": "generic/m"}
    for thread in "aabb":
        world.relay.post(body, thread)
    world.generic.upstream = GenericSimulator()
    world.relay.post(body, "c")
    assert b"input_image" not in world.generic.requests[-1].raw
    world.relay.post(body, "d", key="sk-another-clients-key")
    assert b"input_image" in world.generic.requests[-1].raw


def test_a_new_key_in_a_file_starts_afresh_and_the_commands_know_which_is_there(tmp_path):
    url, key = f"{DEAD_END} key_file={tmp_path / 'key'}", tmp_path / "key"
    flags = as_flags([f"relay_home={tmp_path}", f"relay_channel=name=c kind=generic url={url}", "relay_route=m=c"])

    def abilities():
        rows = json.loads(CliRunner().invoke(main, [*flags, "models", "--json"]).stdout)
        return next(row["abilities"] for row in rows if row["model"] == "m")

    def replayed():
        settings = InProcess(tmp_path, url=url).engine.settings
        return planned_for_destination(
            settings, Exchange("-", json.dumps(PICTURED).encode()), *settings.router.destinations("m")
        ).content

    key.write_text("sk-the-first-key")
    teach(InProcess(tmp_path, url=url), PICTURED, BLIND)
    assert "images" not in abilities()
    assert b"input_image" not in replayed()
    assert not any("first-key" in path.read_text() for path in tmp_path.glob("lessons/*"))
    key.write_text("sk-the-second-key")
    assert "images" in abilities()
    assert b"input_image" in replayed()
    assert images_sent(InProcess(tmp_path, url=url).ask(PICTURED)) == [GOOD]


def test_the_tokens_of_one_command_share_their_lessons(tmp_path):
    (tmp_path / "token.py").write_text("import os; print(os.urandom(9).hex())")
    url = f'{DEAD_END} key_command="{sys.executable} -I {tmp_path / "token.py"}"'
    teach(InProcess(tmp_path, url=url), PICTURED, BLIND)
    assert len(InProcess(tmp_path, url=url).ask(PICTURED, BLIND, "c").sent) == 1


def test_the_catalog_lets_codex_send_what_would_end_a_lesson(tmp_path):
    relay = InProcess(tmp_path, "generic", "relay_route=m=c", url=f"{DEAD_END} key_command='echo key'")
    teach(relay, PICTURED, BLIND)
    teach(relay, LONG, overflowing(4096), "ab")
    assert models_with_lessons(relay.engine.settings).get("m").context == 4096
    catalog = with_routed_models([{"slug": "gpt-5.5"}], RoutedModels.of(relay.engine.settings), as_default=True)
    (entry,) = (one for one in catalog["models"] if one["slug"] == "m")
    assert entry["context_window"] == 128_000
    assert "image" in entry["input_modalities"]


@pytest.mark.parametrize("threads", ["a", "ab"])
def test_a_window_ends_when_any_thread_has_a_larger_prompt_accepted(tmp_path, threads):
    teach(relay := InProcess(tmp_path), LONG, overflowing(4096), threads)
    relay.ask(PLAIN, thread="c")
    assert [one.window for one in relay.lessons] == [4096]
    relay.ask(LONG, thread="c")
    assert relay.lessons == []


def test_a_window_gives_way_to_a_larger_one_that_is_stated(tmp_path):
    teach(relay := InProcess(tmp_path), LONG, overflowing(4096), "ab")
    relay.ask(LONG, overflowing(8192))
    assert [one.window for one in relay.lessons] == [8192]


@pytest.mark.parametrize(
    ("body", "upstream"),
    [
        (PICTURED, BLIND),
        (PICTURED, refusing("input_image", error("Nein."), GenericSimulator())),
        (
            PLAIN | {"temperature": 0.3},
            refusing("temperature", error("Unsupported: 'temperature'."), GenericSimulator()),
        ),
        (
            PLAIN | {"tools": [SHELL, {"type": "web_search"}]},
            refusing('"web_search"', error("Tool 'web_search' is not supported."), OpenAI()),
        ),
    ],
    ids=["image", "image, unnamed", "setting", "tool"],
)
def test_a_threads_lesson_ends_when_another_thread_has_that_kind_accepted(tmp_path, body, upstream):
    teach(relay := InProcess(tmp_path, "openai"), body, upstream, "aaa")
    assert [one.is_confirmed for one in relay.lessons if one.loses] == [True]
    relay.ask(body, thread="b")
    assert [one for one in relay.lessons if one.loses] == []


@pytest.mark.parametrize(
    ("fields", "word"),
    [({"temperature": 0.3}, "temperature"), ({"tools": [SHELL, {"type": "web_search"}]}, "web_search")],
)
def test_no_lesson_takes_away_what_a_control_gets_through_with(tmp_path, fields, word):
    refusal = refusing(f'"{word}"', error(f"'{word}' is not supported."), OpenAI())
    relay, body = InProcess(tmp_path, "openai"), body_of(user("this history"), **fields)
    teach(relay, body, lambda seen: (refusal if b"this history" in seen.raw else OpenAI())(seen))
    assert [one.is_confirmed for one in relay.lessons] == [False, False]
    assert word.encode() in relay.ask(PLAIN | fields, thread="c").sent[0].raw


@pytest.mark.parametrize("words", ["NSFW detected", "This image is not supported.", "Bild abgelehnt"])
@pytest.mark.parametrize("images", [[BAD], [BAD, GOOD, OTHER], [GOOD, OTHER, BAD]], ids=["alone", "first", "last"])
def test_only_the_refused_image_is_left_out_and_only_in_its_thread(tmp_path, words, images):
    relay, upstream = InProcess(tmp_path), filtering(words, BAD)
    others, items = [one for one in images if one != BAD], [user_with(*images)]
    for thread in "ab":
        first = relay.ask(body_of(*items), upstream, thread)
        assert images_sent(first) == others
    assert "an image was refused" in notices_in(first)[0]
    assert "cannot read" not in first.sent[-1].prompt
    later = InProcess(tmp_path).ask(body_of(*items, ANSWER, user_with(LATER)), upstream, "a")
    assert len(later.sent) == 1
    assert images_sent(later) == [*others, LATER]
    assert images_sent(relay.ask(body_of(*items), thread="c")) == images
    assert relay.lessons == []


def test_two_refused_images_cost_the_third_nothing_and_a_later_one_is_told_of_too(tmp_path):
    relay, upstream = InProcess(tmp_path), filtering("The image was rejected.", BAD, OTHER, LATER)
    items = [user_with(BAD, GOOD, OTHER)]
    assert images_sent(relay.ask(body_of(*items), upstream)) == [GOOD]
    second = relay.ask(body_of(*items, ANSWER, user(), call("c"), output("c", [LATER])), upstream)
    assert images_sent(second) == [GOOD]
    assert "".join(notices_in(second)).count("an image was refused") == 1


def test_a_refused_image_among_many_earlier_ones_is_found(tmp_path):
    relay, earlier = InProcess(tmp_path), [picture(shade) for shade in range(10, 40)]
    done = relay.ask(body_of(user_with(*earlier), ANSWER, user_with(BAD, GOOD)), filtering("NSFW detected", BAD))
    assert images_sent(done) == [*earlier, GOOD]


def test_an_image_is_not_blamed_for_errors_that_have_ended(tmp_path):
    relay = InProcess(tmp_path)
    bursts = in_turn([error("NSFW detected")] * 2, GenericSimulator())
    assert images_sent(relay.ask(PICTURED, lambda seen: (GenericSimulator() if seen.is_control else bursts)(seen))) == [
        GOOD
    ]


def test_an_image_is_not_blamed_for_its_place(tmp_path):
    def upstream(seen):
        is_in_output = any("input_image" in json.dumps(item.get("output")) for item in seen.body["input"])
        return error("Nein.") if is_in_output else GenericSimulator()(seen)

    done = InProcess(tmp_path, "openai").ask(body_of(user(), call("c"), output("c", [GOOD]), tools=[SHELL]), upstream)
    assert images_sent(done) == [GOOD]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_server_that_has_answered_keeps_its_endpoint_through_a_few_404s_and_a_restart(tmp_path, count):
    InProcess(tmp_path).ask(PLAIN)
    relay = InProcess(tmp_path)
    assert relay.ask(PLAIN, in_turn([NOT_FOUND] * count, both_protocols)).is_answered
    assert [one.path for one in relay.ask(PLAIN, both_protocols).sent] == [f"{DEAD_END}/responses"]
    assert relay.lessons == []


def test_a_server_that_has_really_lost_its_endpoint_gets_chat_after_two_turns(tmp_path):
    (relay := InProcess(tmp_path)).ask(PLAIN)
    assert [len(relay.ask(PLAIN, only_chat, thread).sent) for thread in "abc"] == [4, 4, 1]


@pytest.mark.parametrize("has_chat", [True, False])
def test_chat_is_forgotten_when_responses_answers(tmp_path, has_chat):
    (relay := InProcess(tmp_path)).ask(PLAIN, only_chat)
    if has_chat:
        age_lessons(tmp_path)
    done = relay.ask(PLAIN, lambda seen: both_protocols(seen) if has_chat or "input" in seen.body else NOT_FOUND, "b")
    assert done.sent[-1].path.endswith("/responses")
    assert relay.lessons == []


def up_to(size):
    return lambda seen: (
        Reply(413, [b"Request Entity Too Large"], {}) if len(seen.raw) > size else GenericSimulator()(seen)
    )


def worked(rounds):
    items = [item for n in range(rounds) for item in (call(f"c{n}"), output(f"c{n}", "x" * 10_000))]
    return body_of(user(), *items, tools=[SHELL])


def test_a_413_with_no_size_is_remembered_while_the_thread_grows(tmp_path):
    relay = InProcess(tmp_path)
    assert [len(relay.ask(worked(rounds), up_to(55_000)).sent) for rounds in range(10, 15)] == [3, 3, 1, 1, 1]


def test_a_guessed_size_grows_with_what_is_accepted_and_ends_at_the_size_that_was_refused(tmp_path):
    teach(relay := InProcess(tmp_path), worked(10), up_to(90_000), "aa")
    accepted = relay.ask(worked(8), up_to(90_000), "b").sent[0].raw
    assert [one.body_limit for one in relay.lessons] == [len(accepted)]
    relay.ask(worked(11), thread="b")
    assert relay.lessons == []


@pytest.fixture
def upgraded(tmp_path):
    """A relay with the lessons that 0.3.0 wrote, for the models `window`, `blind`, `plain` and `chat`."""
    shutil.copytree(ROOT / "fixtures/lessons-2/lessons", tmp_path / "lessons")
    return InProcess(tmp_path, "generic", f"relay_lesson_seconds={10**12}")


def test_lessons_of_format_2_open_whole_and_only_their_window_is_unconfirmed(upgraded, tmp_path):
    assert len(upgraded.lessons) == 4
    for lesson in upgraded.lessons:
        stored = json.loads((tmp_path / f"lessons/{lesson.id}.json").read_text())
        expected = stored | {"is_confirmed": lesson.model != "window"}
        assert lesson.model_dump(mode="json", include=set(stored)) == expected


def test_lessons_of_format_3_still_hold_for_their_key(tmp_path, monkeypatch):
    home = shutil.copytree(ROOT / "fixtures/lessons-3", tmp_path / "home")
    monkeypatch.setattr("relaycore.proxy.healing.lessons.THREAD_LESSON_SECONDS", 10**12)
    monkeypatch.setattr("relaycore.proxy.healing.lessons.RECHECK_SECONDS", 10**12)
    relay = InProcess(home, "generic", f"relay_lesson_seconds={10**12}")
    assert len(relay.ask(PLAIN, only_chat).sent) == 4
    assert images_sent(relay.ask(PICTURED | {"model": "blind"})) == []
    assert [one.remedy.keys() for one in relay.lessons if one.model == "filtered"] == [{"refused_images"}]
    assert len(relay.ask(worked(10) | {"model": "small"}, up_to(90_000), "a").sent) == 1


def test_the_lessons_of_one_key_can_be_forgotten(tmp_path):
    for key in ("one", "two"):
        teach(relay := InProcess(tmp_path, url=f"{DEAD_END} key_command='echo {key}'"), LONG, overflowing(4096), "a")
    first, second = relay.lessons
    CliRunner().invoke(main, ["--home", str(tmp_path), "lessons", "forget", first.key], catch_exceptions=False)
    assert relay.lessons == [second]


def test_a_lesson_with_no_key_is_applied_only_if_it_costs_nothing(upgraded):
    assert "prompt_cache_key" not in upgraded.ask(PLAIN | {"model": "plain", "prompt_cache_key": "k"}).sent[0].body
    assert images_sent(upgraded.ask(PICTURED | {"model": "blind"})) == [GOOD]
    assert upgraded.ask(PLAIN | {"model": "chat"}, both_protocols).sent[0].path.endswith("/responses")


@pytest.mark.parametrize(("model", "upstream"), [("blind", BLIND), ("chat", only_chat)])
def test_a_lesson_with_no_key_passes_to_the_key_that_is_refused_again(upgraded, model, upstream):
    upgraded.ask(PICTURED | {"model": model}, upstream)
    assert len(upgraded.ask(PICTURED | {"model": model}, upstream).sent) == 1
    assert [bool(one.key) for one in upgraded.lessons if one.model == model] == [True]


def test_an_unknown_item_with_a_list_of_strings_is_answered_beside_another_threads_lesson(tmp_path):
    relay = InProcess(tmp_path)
    teach(relay, PICTURED, BLIND, threads="aa")
    body = body_of(user(), {"type": "program_output", "output": ["a line"]})
    accepting = GenericSimulator()

    def ignoring_the_item(seen):
        seen.body["input"] = seen.body["input"][:1]
        return accepting(seen)

    exchange = relay.ask(body, ignoring_the_item, "b")
    assert exchange.sent[-1].raw.count(b'["a line"]') == 1
    assert b"response.completed" in exchange.got.content
