"""Our imitation of DeepSeek's converter, held against the real one."""

import itertools
import json
import subprocess
import sys

import pytest

from relaycore.core.answer.reader import read_saved
from relaycore.core.dialects import DIALECTS
from relaycore.core.repair import RULES, repair
from relaycore.core.wire.request import check_request
from relaycore.sim import DeepSeek, Request, Say, ScriptedCall
from relaycore.sim.imitation import Imitation
from relaycore.sim.script import Rejection
from tests.build import CAPTURES, FLASH, PRO, capture, request, target_for
from tests.harness import clean_environment

converter = pytest.importorskip("relaycore.sim.converter", reason="needs deepseek-recipe")

BODIES = {name: rule.example.body for name, rule in RULES.items()}
BODIES |= {one.stem: capture(one.stem)["body"] for one in CAPTURES}


def refusal(judge, body):
    try:
        judge.read(body, 1_048_576)
    except Rejection as rejection:
        return str(rejection)
    return None


def accepts(kind, api, body):
    return refusal(kind(api), body) is None


@pytest.mark.parametrize("model", [FLASH, PRO])
def test_both_refuse_the_same_examples_and_captures(model):
    bodies = {name: body | {"model": model} for name, body in BODIES.items()}
    refused = {name for name, body in bodies.items() if not accepts(converter.Converter, "responses", body)}
    assert len(refused) > 20
    assert {name for name, body in bodies.items() if not accepts(Imitation, "responses", body)} == refused


@pytest.mark.parametrize("api", DIALECTS)
def test_both_accept_them_once_they_are_repaired(api):
    target = target_for("deepseek", api=api)
    for name, body in BODIES.items():
        if body.get("previous_response_id") or "item_reference" in str(body):  # They need the session log.
            continue
        repaired = repair(check_request(body | {"model": FLASH}), target)
        sent = json.loads(DIALECTS[api].encode(repaired, target).content)
        assert refusal(Imitation(api), sent) == refusal(converter.Converter(api), sent), name


def test_both_say_the_same_of_every_short_history():
    for words in itertools.product(["U", "D", "A", "R", "C1", "O1"], repeat=4):
        body = request(" ".join(["U", *words]))
        assert refusal(Imitation("responses"), body) == refusal(converter.Converter("responses"), body), words


@pytest.mark.slow
def test_the_demo_and_offline_work_without_the_converter_and_say_so(tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(request("U R C1")))
    code = "import sys; sys.modules['deepseek_recipe'] = None; from relaycore.cli import main; main()"
    command, options = [sys.executable, "-c", code], {"env": clean_environment(), "capture_output": True, "text": True}
    demo = subprocess.run([*command, "demo"], check=True, **options)
    assert Imitation.name in demo.stdout
    assert "No tool output found for tool call call_1." in demo.stdout
    replay = subprocess.run([*command, "replay", "--home", tmp_path, "--offline", tmp_path / "in.json"], **options)
    assert replay.returncode == 0
    assert Imitation.name in replay.stderr


def test_the_imitation_answers_with_the_scripted_call():
    upstream = DeepSeek(lambda _: Say("Hello.", [ScriptedCall("shell", {"cmd": "ls"})]))
    upstream.judge = Imitation("responses")
    answer = read_saved(b"".join(upstream(Request(request("U", stream=True))).chunks)).answer
    assert answer.ending == "completed"
    assert json.loads(answer.items[-1]["arguments"]) == {"cmd": "ls"}
