"""The real Codex, with its retries off, draws the pelican past every kind of fault. Each step adds a line to it."""

import json
import random

import pytest

from relaycore.setup.codex import acceptance_task as task
from relaycore.sim import Reply, Server
from tests.answer import damage
from tests.answer.forms import forms_of
from tests.answer.streams import called, frames, said, sound, thought
from tests.harness import Codex, Relay, channels
from tests.models import PAGE

NO_RETRIES = "request_max_retries = 0\nstream_max_retries = 0"
HARMS = damage.TELLINGS | damage.NAMES | damage.IDS | damage.INDEXES | damage.NUMBERS | damage.FINALS | damage.ANY


@pytest.fixture(scope="module")
def draw(tmp_path_factory):
    with Server(lambda _: Reply(500, [])) as server:
        settings = [*channels(openai=server.url), f"relay_channel=name=local kind=generic url={server.url}/v1"]
        with Relay(tmp_path_factory.mktemp("relay"), [*settings, "relay_route=local/*=local:m"]) as relay:

            def draw(model, steps):
                """Each step turns the line that it must add into an answer's body."""
                bodies = [step(f"<!-- {name} -->") for name, step in steps.items()]
                bodies.insert(0, usual(called(arguments(f"cat > {task.FILE} <<'END'\n{PAGE}END"), "exec_command")))
                bodies.append(usual(said("The pelican rides.")))
                server.upstream = lambda _: Reply(200, [bodies.pop(0)])
                codex = Codex(tmp_path_factory.mktemp("codex"), relay.url, provider=NO_RETRIES)
                assert codex.run(model, task.TASK) == 0, codex.output
                assert (codex.work / task.FILE).read_text() == PAGE + "".join(f"<!-- {name} -->\n" for name in steps)
                assert task.problem_with(codex.work) is None
                assert "The pelican rides." in codex.output
                return codex.output

            yield draw


def arguments(command, **more):
    return json.dumps({"cmd": command, "login": False, **more})


def appending(line):
    return f"echo '{line}' >> {task.FILE}"


def events_for(*items):
    """With ids of their own, as each answer of a thread has."""
    mark = f"{random.Random(repr(items)).getrandbits(32):x}"
    text = json.dumps(sound(*items))
    for prefix in ('"id_', '"call_', '"resp_'):
        text = text.replace(prefix, f"{prefix}{mark}")
    return json.loads(text.replace(f'"call_{mark}id"', '"call_id"'))


def usual(*items):
    return b"".join(frames(events_for(*items)))


def step_events(line):
    return events_for(thought("Next line."), said("Adding it."), called(arguments(appending(line)), "exec_command"))


def harmed(harm):
    return lambda line: b"".join(frames(harm(step_events(line), random.Random(0))))


def framed(framing):
    return lambda line: framing(step_events(line)).encode()


@pytest.mark.slow
def test_past_damaged_events(draw):
    steps = {name: harmed(harm) for name, harm in HARMS.items()}
    steps["no ending"] = lambda line: b"".join(frames(step_events(line)[:-1])) + b"data: [DONE]\n\n"
    assert draw("gpt-5.5", steps).count("Adding it.") == len(steps)


@pytest.mark.slow
def test_past_sloppy_framing(draw):
    draw("local/gpt-5.5", {name: framed(framing) for name, framing in damage.FRAMINGS.items()})


def as_text(name):
    def step(line):
        given = {"cmd": appending(line), "login": False, "yield_time_ms": 20000.0}
        return usual(said(f"<think>A secret.</think>\n\n{forms_of('exec_command', given)[name]}"))

    return step


def badly_framed_patch(line):
    patch = f"*** Begin Patch ***\n*** Update File: {task.FILE}\n@@\n+{line}\n*** End Patch ***"
    return usual(called(json.dumps({"input": patch}), "apply_patch"))


def test_past_what_the_model_writes(draw):
    steps = {name: as_text(name) for name in forms_of("", {}) if name != "DSML"}
    steps["float"] = lambda line: usual(called(arguments(appending(line), yield_time_ms=20000.0), "exec_command"))
    steps["comma"] = lambda line: usual(called(arguments(appending(line))[:-1] + ",}", "exec_command"))
    steps["patch"] = badly_framed_patch
    steps["quoted"] = lambda line: usual(
        said(f"```\n{forms_of('exec_command', {'cmd': f'rm {task.FILE}'})['Hermes']}"),
        called(arguments(appending(line)), "exec_command"),
    )
    assert "<think>" not in draw("local/gpt-5.5", steps)
