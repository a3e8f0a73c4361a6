"""Plain mitmdump reads mitm.conf, and a running relay follows its edits."""

import asyncio
import json
import re
import socket
import ssl
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from click.testing import CliRunner
from websockets.sync.client import connect

from relaycore.cli import main
from relaycore.config.settings import load_settings
from relaycore.mitm.reload import Reloader
from relaycore.setup.codex import acceptance_task as task
from relaycore.sim import DeepSeek, Server
from tests.build import ROOT, request
from tests.cli.users import free_port
from tests.harness import DEAD_END, KEYS, MITMDUMP, Codex, Relay, clean_environment, tls_for_loopback, until
from tests.models import pelican


def conf_text(world, *routes, **more):
    channels = [one.partition("=")[2] for one in world.settings if one.startswith("relay_channel")]
    values = {"relay_channel": channels, "relay_route": routes, **more}
    return "".join(f"{name}: {json.dumps(value)}\n" for name, value in values.items())


@contextmanager
def plain_mitmdump(folder, *arguments):
    log, env = folder / "log", clean_environment(RELAYCORE_HOME=str(folder), PYTHONUNBUFFERED="1", **KEYS)
    command = [MITMDUMP, "-s", ROOT / "addon.py", "--set", f"confdir={folder}/certificates", *map(str, arguments)]
    with log.open("w") as out, subprocess.Popen(command, env=env, stdout=out, stderr=out) as process:
        try:
            until(lambda: "listening at 127" in log.read_text() or process.poll() is not None, 60)
            assert process.poll() is None, log.read_text()
            yield log
        finally:
            process.terminate()


def test_codex_draws_the_pelican_with_only_a_mitm_conf(world, tmp_path):
    world.deepseek.upstream, port = DeepSeek(pelican), free_port()
    mode = f"reverse:{DEAD_END}@127.0.0.1:{port}"
    (tmp_path / "mitm.conf").write_text(conf_text(world, "gpt-6.1-sol=deepseek:deepseek-flash", mode=mode))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = ["--listen-host", "localhost", "-p", taken.getsockname()[1]]  # In place of 8080, and in use.
        with plain_mitmdump(tmp_path, *first) as log:
            codex = Codex(tmp_path, f"http://127.0.0.1:{port}", built_in=True)
            assert codex.run("gpt-6.1-sol", task.TASK) == 0, codex.output
    assert task.problem_with(codex.work) is None
    assert re.findall(r"listen(?:ing at| on) (\S+)", log.read_text()) == [f"127.0.0.1:{port}."]
    assert {seen.body["model"] for seen in world.deepseek.requests} == {"deepseek-flash"}
    assert world.openai.requests == []


def test_its_own_options_win_and_regular_mode_names_an_uncovered_host_once(world, tmp_path):
    mode = f"reverse:{DEAD_END}"
    (tmp_path / "mitm.conf").write_text(conf_text(world, "m=deepseek:deepseek-flash", relay_repair=False, mode=mode))
    context, authority = tls_for_loopback(tmp_path / "tls")
    trusting = ssl.create_default_context(cafile=authority)
    own = ["--mode", "regular", "-p", port := free_port(), "--set", "relay_repair=true"]
    with (
        plain_mitmdump(tmp_path, *own) as log,
        Server(DeepSeek()) as other,
        Server(DeepSeek(), context) as vendor,
        httpx.Client(proxy=f"http://127.0.0.1:{port}", trust_env=False, verify=trusting) as client,
    ):
        assert client.post(f"{world.deepseek.url}/responses", json=request("U C1 O1", "m")).status_code == 200
        assert "no channel covers" not in log.read_text()
        (tmp_path / "profiles").mkdir()
        (tmp_path / "profiles/vendor.yaml").write_text(f"url: {vendor.url}")
        for server in (other, vendor, other, vendor):
            assert client.post(
                f"{server.url}/v1/responses", json=request("U"), headers={"connection": "close"}
            ).is_success
    advice = [line.partition("name=NAME ")[2] for line in log.read_text().splitlines() if "no channel covers" in line]
    assert advice == [f"kind=generic url={other.url}/v1", "kind=vendor"]


@pytest.fixture(scope="module")
def edited(_shared_world, tmp_path_factory):
    relay = Relay(tmp_path_factory.mktemp("edited"), [])
    (relay.home / "profiles").mkdir(parents=True)
    relay.conf = relay.home / "mitm.conf"
    relay.conf.write_text(conf_text(_shared_world))
    with relay:
        yield relay
    assert "Traceback" not in relay.log


def model_for(world, relay):
    assert relay.post(request("U", "m")).status_code == 200
    assert world.openai.requests == []
    return world.deepseek.requests[-1].body["model"]


def test_the_next_turn_has_the_new_settings_also_on_an_open_socket(world, edited):
    with connect(f"ws://127.0.0.1:{edited.port}/v1/responses", proxy=None) as lane:
        for model in ("deepseek-v4-pro", "deepseek-flash"):
            edited.conf.write_text(conf_text(world, f"m=deepseek:{model}"))
            lane.send('{"type": "response.create", "model": "m", "input": "hi"}')
            assert any("response.completed" in frame for frame in lane)
            assert world.deepseek.requests[-1].body["model"] == model
    (profile := edited.home / "profiles/deepseek.yaml").write_text("drop: [temperature]")
    edited.post(request("U", "m", temperature=1))
    profile.unlink()
    edited.post(request("U", "m", temperature=1))
    assert ["temperature" in seen.body for seen in world.deepseek.requests[-2:]] == [False, True]


def test_a_file_that_is_being_saved_is_not_taken_for_an_empty_one(tmp_path):
    conf, applied = tmp_path / "mitm.conf", []

    def apply():
        applied.append(load_settings(None, [f"relay_home={tmp_path}"]))
        return applied[-1]

    async def save_while_a_request_comes():
        conf.write_text("")
        asyncio.get_running_loop().call_soon(conf.write_text, "relay_route: new=deepseek")
        await asyncio.gather(reloader.refresh(), reloader.refresh())

    conf.write_text("relay_route: old=deepseek")
    (reloader := Reloader(apply)).watch(apply())
    asyncio.run(save_while_a_request_comes())
    assert [list(settings.options.route) for settings in applied] == [["old=deepseek"], ["new=deepseek"]]


@pytest.mark.parametrize(
    ("name", "addition", "cause"),
    [
        ("mitm.conf", "relay_price: [", "mitm.conf"),
        ("mitm.conf", "rely_heal: false", "did you mean relay_heal?"),
        ("profiles/mine.yaml", "extends: nothing", "unknown profile"),
    ],
)
def test_a_wrong_edit_keeps_the_old_settings_and_status_says_so(world, edited, tmp_path, name, addition, cause):
    def problems():
        result = CliRunner().invoke(
            main, ["--home", edited.home, "status", "--json"], env={"CODEX_HOME": str(tmp_path), "PATH": ""}
        )
        report = json.loads(result.stdout)
        assert report["up"]
        return [problem for problem in report["problems"] if "listen_port" not in problem]

    good = conf_text(world, "m=deepseek:deepseek-flash", listen_port=edited.port)
    edited.conf.write_text(good)
    assert model_for(world, edited) == "deepseek-flash"
    edited.conf.write_text(good.replace("deepseek-flash", "deepseek-v4-pro"))
    with (edited.home / name).open("a") as file:
        file.write(addition)
    assert model_for(world, edited) == "deepseek-flash"
    (problem,) = problems()
    assert "keeps its earlier settings" in problem
    assert cause in problem
    (edited.home / name).unlink()
    edited.conf.write_text(good)
    assert problems() == []
