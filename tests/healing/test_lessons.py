"""What is remembered of a healing, and the commands that show it."""

import json
import time

from relaycore.sim import DeepSeek
from tests.build import FLASH, PRO, message, reasoning, request, user
from tests.harness import Relay, as_flags, relaycore
from tests.healing.upstreams import error, refusing, statuses

SAID = "the marmalade is in drawer 7741"
BODY = request([user(SAID), reasoning(), {**message("assistant", "Noted."), "phase": "final_answer"}, user()])
NAMED = error(f"Unknown parameter: 'input[2].phase'. The request began: {SAID}")


def attempts(world, relay, body, thread=None):
    world.deepseek.requests.clear()
    assert relay.post(body, thread).status_code == 200
    return len(world.deepseek.requests)


def test_a_named_fault_holds_for_the_channel_and_model_until_it_is_forgotten(world, tmp_path):
    world.deepseek.upstream, home = refusing("phase", NAMED, DeepSeek()), world.relay.home
    assert [attempts(world, world.relay, {**BODY, "model": model}) for model in (FLASH, FLASH, PRO)] == [2, 1, 2]

    listed = json.loads(relaycore("--home", home, "lessons", "--json").stdout)
    assert [(one["model"], one["thread"], one["remedy"]) for one in listed] == [
        (model, "", {"drop": ["input[].phase"]}) for model in (FLASH, PRO)
    ]
    assert "Unknown parameter: 'input[2].phase'" in listed[0]["error"]
    stored = "".join(path.read_text() for path in home.glob("lessons/*"))
    assert [word for word in ("marmalade", "drawer", "7741") if word in stored] == []

    (tmp_path / "home/profiles").mkdir(parents=True)
    (tmp_path / "home/profiles/kept.yaml").write_text(relaycore("--home", home, "lessons", "profile").stdout)
    settings = [world.settings[0].replace("kind=deepseek", "kind=kept"), *world.settings[1:], "relay_heal=false"]
    with Relay(tmp_path, settings) as relay:
        assert [attempts(world, relay, {**BODY, "model": model}) for model in (FLASH, PRO)] == [1, 1]

    assert relaycore("--home", home, "lessons", "forget", listed[0]["id"]).returncode == 0
    assert [attempts(world, world.relay, {**BODY, "model": model}) for model in (FLASH, PRO)] == [2, 1]


def test_an_unnamed_fault_holds_for_its_thread_through_a_restart_and_a_named_one_expires(world, tmp_path):
    world.deepseek.upstream = refusing("phase", error("No."), refusing("novelty", error("No 'novelty'."), DeepSeek()))
    novel = request("U", novelty=1)
    with Relay(tmp_path, world.settings) as relay:
        assert (attempts(world, relay, novel), attempts(world, relay, BODY, "mine")) == (2, 2)
        learned_at = time.time()
    with Relay(tmp_path, [*world.settings, "relay_lesson_seconds=1"]) as relay:
        time.sleep(max(0, learned_at + 1 - time.time()))
        assert [attempts(world, relay, BODY, thread) for thread in ("mine", "another")] == [1, 2]
        assert attempts(world, relay, novel) == 2


def test_minimize_does_not_heal_and_names_the_line_that_cures(world, tmp_path):
    world.deepseek.upstream = refusing("phase", error("No."), DeepSeek())
    (tmp_path / "body.json").write_text(json.dumps(BODY))
    flags = ["--home", tmp_path, *as_flags(world.settings)]
    replayed = relaycore(*flags, "replay", "--raw", tmp_path / "body.json", env=world.relay.env)
    assert (replayed.returncode, statuses(world.deepseek)) == (1, [400])
    shrunk = relaycore(*flags, "minimize", "body.json", "-o", "small.json", env=world.relay.env, cwd=tmp_path).stdout
    assert "the field input[].phase" in shrunk
    assert "drop" in shrunk.partition("the field input[].phase")[2]
