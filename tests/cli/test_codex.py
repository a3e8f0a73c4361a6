"""`relaycore codex` and `relaycore doctor`, with the real Codex on PATH."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid

import httpx
import psutil
import pytest

from relaycore.cli.processes import ChildRelay, attached_relay
from relaycore.sim import DeepSeek, OpenAI
from relaycore.sim.script import Rejection
from tests.cli.users import Terminal, launcher, log_in_to_workspace, store_api_key, trusting
from tests.harness import (
    CLIENT_KEY,
    CODEX,
    CODEX_ON_PATH,
    DEAD_END,
    KEYS,
    Codex,
    as_flags,
    channels,
    relaycore,
    until,
)
from tests.models import errand_runner


@pytest.fixture
def flags(world, tmp_path):
    world.deepseek.upstream, world.openai.upstream = DeepSeek(errand_runner), OpenAI(errand_runner)
    world.chatgpt.upstream = OpenAI(errand_runner, chatgpt=True)
    return ["--home", str(tmp_path / "state"), *as_flags(world.settings)]


def user_files(codex):
    return {
        name: (codex.home / name).read_bytes() for name in ("config.toml", "auth.json") if (codex.home / name).exists()
    }


@pytest.mark.parametrize("login", ["key", "chatgpt"])
def test_an_existing_thread_is_resumed_on_deepseek_and_no_file_changes(world, flags, tmp_path, login):
    codex = Codex(tmp_path, world.relay.url, built_in=True, PATH=CODEX_ON_PATH, **KEYS)
    store_api_key(codex) if login == "key" else log_in_to_workspace(codex, world.chatgpt)
    (codex.work / "storage.py").write_text("raise SystemExit('a module of the project shadowed ours')")
    assert codex.run("gpt-6.1-sol", "errand 1") == 0
    before = user_files(codex)
    assert codex.run("deepseek-v4-pro", "errand 2", resume=True, command=launcher(flags)) == 0, codex.output
    output, last_line = codex.output.rstrip().rsplit("\n", 1)
    assert "Finished 2." in output
    assert "relaycore" not in output
    assert "fallback metadata" not in output
    assert last_line.startswith("relaycore: this run cost ~0.0")
    seen = world.deepseek.requests[-1]
    assert "fact-111" in seen.prompt
    assert '{"name": "apply_patch"' in seen.prompt
    assert user_files(codex) == before
    assert "deepseek-v4-pro 200 completed" in next((tmp_path / "state/logs").iterdir()).read_text()


def test_two_run_at_once_with_nothing_but_a_deepseek_key(world, flags, tmp_path):
    homes = [Codex(tmp_path / name, PATH=CODEX_ON_PATH, CODEX_API_KEY="", **KEYS) for name in "ab"]
    running = [codex.spawn(None, f"errand {number}", command=launcher(flags)) for number, codex in enumerate(homes, 1)]
    outputs = [process.communicate(timeout=90)[0] for process in running]
    assert ["Finished 1." in outputs[0], "Finished 2." in outputs[1]] == [True, True], outputs
    assert {seen.body["model"] for seen in world.deepseek.requests} == {"deepseek-flash"}


def test_the_secrets_of_a_users_own_provider_go_to_that_provider_alone(world, flags, tmp_path):
    extras = 'http_headers = { Pass = "own-header" }\nquery_params = { sig = "own-query" }'
    codex = Codex(tmp_path, world.openai.url, provider=extras, PATH=CODEX_ON_PATH, **KEYS)
    dump = tmp_path / "dump"
    only_deepseek = as_flags([*channels(world.deepseek.url)[:1], f"save_stream_file=+{dump}"])
    command = launcher(["--home", str(tmp_path / "state"), *only_deepseek])
    assert codex.run("gpt-6.1-sol", "errand 1", command=command) == 0, codex.output
    assert codex.run("deepseek-flash", "errand 2", resume=True, command=command) == 0, codex.output
    assert "Finished 2." in codex.output
    sent = [f"{server.requests[-1].path} {server.requests[-1].headers}" for server in (world.openai, world.deepseek)]
    saved = dump.read_text(errors="replace")
    found = [[one in text for one in (CLIENT_KEY, "own-header", "own-query")] for text in (*sent, saved)]
    assert found == [[True] * 3, [False] * 3, [False] * 3]
    assert "errand 1" in saved


def test_a_failure_gives_its_exit_status_and_the_command_that_explains_it(world, flags, tmp_path):
    world.deepseek.upstream = lambda _: Rejection("No.").reply()
    codex = Codex(tmp_path, PATH=CODEX_ON_PATH, **KEYS)
    assert codex.run("deepseek-flash", "hello", command=launcher(flags)) == 1
    assert "| relaycore explain " in codex.output.splitlines()[-1]


@pytest.mark.slow
def test_a_relay_that_cannot_start_says_why_in_the_codex_that_is_already_running(flags, tmp_path):
    codex = Codex(tmp_path, PATH=CODEX_ON_PATH, **KEYS)
    assert codex.run("deepseek-flash", "hello", command=launcher([*flags, "--set", "lisen_port=1"])) == 2
    *from_codex, ours = [line for line in codex.output.splitlines() if "did you mean listen_port?" in line]
    assert bool(from_codex) is True, codex.output
    assert ours.startswith("Error: The relay did not start") is True, codex.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_relay_ends_with_the_command(world, flags, tmp_path, number):
    world.deepseek.upstream = lambda _: time.sleep(5) or Rejection("No.").reply()
    with Codex(tmp_path, PATH=CODEX_ON_PATH, **KEYS).spawn(
        "deepseek-flash", "hello", command=launcher(flags)
    ) as process:
        until(lambda: world.deepseek.requests, 60)
        relay, codex = sorted(psutil.Process(process.pid).children(), key=lambda child: "serve" not in child.cmdline())
        process.send_signal(number)
        # Newer versions of Codex catch SIGTERM, and exit 1.
        assert process.wait(20) in ((128 + number, 1) if number == signal.SIGTERM else (-number,))
        until(lambda: not relay.is_running() or relay.status() == psutil.STATUS_ZOMBIE)
        if number == signal.SIGKILL:
            codex.kill()


def test_an_attached_relay_reports_the_users_thread_and_its_failure(world, tmp_path):
    world.deepseek.upstream = lambda _: Rejection("No.").reply()
    thread = str(uuid.uuid4())
    headers = {"thread-id": thread, "x-codex-turn-metadata": json.dumps({"thread_source": "user"})}
    with ChildRelay(["--home", str(tmp_path), *as_flags(world.settings)]) as relay:
        relay.begin(tmp_path, KEYS)
        body = {"model": "deepseek-flash", "input": "hello"}
        httpx.post(f"{relay.url}/responses", json=body, headers=headers, timeout=60, trust_env=False)
    assert relay.thread == thread
    assert "| relaycore explain " in relay.warnings[-1]
    assert '"kind"' not in relay.log.read_text()


def test_an_idle_relay_stops_by_itself_and_is_not_killed(world, tmp_path):
    with attached_relay(tmp_path, ["--home", str(tmp_path), *as_flags(world.settings)]) as relay:
        time.sleep(1)  # Until nothing is left that would wake its event loop.
    assert "session log: " in relay.log.read_text().splitlines()[-1]


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
@pytest.mark.slow
def test_model_switches_in_the_interactive_codex(world, flags, tmp_path):
    codex = Codex(tmp_path, config=trusting(tmp_path), PATH=CODEX_ON_PATH, **KEYS)
    store_api_key(codex)
    before = user_files(codex)
    with Terminal(codex, launcher(flags)) as terminal:
        terminal.press("", "GPT-")
        for keys, then_see in (
            ("errand 1", "errand 1"),
            ("Enter", "Finished 1."),
            ("/model", "/model"),
            ("Enter", "DeepSeek V4 Pro"),
            ("Down", "› 2. DeepSeek Flash"),
            ("Enter", "Thorough thinking"),
            ("Enter", "Model changed to deepseek-flash high"),
            ("errand 2", "errand 2"),
            ("Enter", "Finished 2."),
        ):
            terminal.press(keys, then_see)
    assert "fact-111" in world.deepseek.requests[-1].prompt
    assert user_files(codex) == before


def doctor(flags, tmp_path, *more, **env):
    codex = Codex(tmp_path / uuid.uuid4().hex, PATH=CODEX_ON_PATH, TMPDIR=str(tmp_path), **env)
    result = relaycore(*flags, "--set", "listen_port=0", "doctor", "--json", *more, env=codex.env)
    assert not any(key in result.stdout + result.stderr for key in KEYS.values())
    return result, {check["name"]: check["detail"] for check in json.loads(result.stdout) if not check["ok"]}


@pytest.mark.slow
def test_doctor_finds_each_kind_of_problem(world, flags, tmp_path):
    result, problems = doctor(flags, tmp_path, **KEYS)
    assert result.returncode == 0
    assert problems == {}
    assert f" at {CODEX}" in result.stdout
    (tmp_path / "state").chmod(0o755)
    bad = as_flags(
        ["allow_hosts=x", "relay_route=*=deepseek", "relay_route=a=openai", f"listen_port={world.openai.server_port}"]
    )
    codex = Codex(tmp_path / "no-codex", PATH=str(tmp_path))
    result = relaycore(*flags, *bad, "doctor", "--json", env=codex.env)
    names = {check["name"] for check in json.loads(result.stdout) if not check["ok"]}
    assert names == {"codex", "route", "channel deepseek", "channel second", "port", "state", "mitmproxy"}
    assert result.returncode == 1


def test_doctor_asks_the_channels_in_use_and_spends_nothing(world, flags, tmp_path, monkeypatch):
    monkeypatch.setitem(world.deepseek.other_paths, ("GET", "/models"), lambda _: Rejection("No.", status=401).reply())
    more = [f"relay_channel=name={name} kind=generic url={DEAD_END}" for name in ("down", "spare")]
    _, problems = doctor([*flags, *as_flags([*more, "relay_route=a=down"])], tmp_path, **KEYS)
    assert set(problems) == {"channel deepseek", "channel down"}
    assert "refuses the key" in problems["channel deepseek"]
    assert "be reached" in problems["channel down"]
    assert {seen.path for seen in world.deepseek.requests + world.openai.requests} == {"/models", "/v1/models"}


@pytest.mark.skipif(not os.environ.get("RELAYCORE_LIVE_KEY"), reason="spends tokens; set RELAYCORE_LIVE_KEY to opt in")
def test_the_pelican_on_the_real_service(tmp_path):
    environment = {**os.environ, "PATH": CODEX_ON_PATH, "DEEPSEEK_API_KEY": os.environ["RELAYCORE_LIVE_KEY"]}
    command = [sys.executable, "-m", "relaycore", "--home", tmp_path, "--set", "listen_port=0", "doctor", "--live"]
    assert subprocess.run(command, env=environment).returncode == 0
