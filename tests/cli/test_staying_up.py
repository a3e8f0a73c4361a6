"""No failed write ends the relay, and one that ends all the same comes back."""

import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from relaycore.cli import processes
from relaycore.setup.codex.running import relay_at
from relaycore.sim import DeepSeek
from tests.cli.users import free_port, launcher
from tests.harness import CODEX_ON_PATH, KEYS, Codex, Relay, as_flags, output_of, relaycore, until
from tests.models import errand_runner


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("program", ["serve", "mitmdump"])
def test_turns_go_on_when_nothing_can_be_written(world, tmp_path, program):
    relay, port = Relay(tmp_path, [*world.settings, f"save_stream_file={tmp_path}/dump"]), free_port()
    flags = as_flags([*world.settings, f"confdir={world.relay.confdir}"])
    command = [
        sys.executable,
        "-m",
        "relaycore",
        "serve",
        "--home",
        relay.home,
        "--port",
        str(port),
        "-w",
        "dump",
        *flags,
    ]
    output = Path("/dev/full")
    if program == "mitmdump":
        output = relay.log_file  # It prints before it loads a script, so its disk fills up later.
        command = [*relay.command, "--mode", f"{relay.mode}@127.0.0.1:{port}"]
    with (
        output.open("wb") as full,
        subprocess.Popen(command, cwd=tmp_path, env=relay.env, stdout=full, stderr=full) as process,
    ):
        try:
            until(lambda: relay_at("127.0.0.1", port) or process.poll() is not None, 60)
            psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (0, 0))
            relay.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30)
            for number in range(30):
                reply = relay.post({"model": "deepseek-flash", "input": f"turn {number}", "stream": True})
                assert output_of(reply)[-1]["content"][0]["text"] == "Done."
            assert process.poll() is None
        finally:
            process.terminate()


def test_a_relay_that_is_killed_comes_back_and_codex_finishes(world, tmp_path):
    def kill_the_first(request):
        if len(world.deepseek.requests) == 1:
            next(child for child in psutil.Process(process.pid).children() if "serve" in child.cmdline()).kill()
        return errand_runner(request)

    world.deepseek.upstream = DeepSeek(kill_the_first)
    (tmp_path / "state").mkdir()
    (tmp_path / "state/logs").write_text("A file, so that no log can be made.")
    codex = Codex(tmp_path, PATH=CODEX_ON_PATH, **KEYS)
    command = launcher(["--home", str(tmp_path / "state"), *as_flags(world.settings)])
    with codex.spawn("deepseek-flash", "errand 1", command=command) as process:
        output = process.communicate(timeout=90)[0]
    assert process.returncode == 0, output
    assert "is started again" in output, output
    assert (codex.work / "errand-1").read_text() == "fact-111\n"


def test_a_log_keeps_its_end_within_a_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "MAX_BYTES", 100)
    log = processes.LogFile(tmp_path / "logs/relay.log")
    for number in range(100):
        log.write(b"line %d\n" % number)
    assert sorted(path.stat().st_size <= 100 for path in log.path.parent.iterdir()) == [True, True]
    assert log.path.read_text().endswith("line 99\n")


def test_a_busy_port_says_who_holds_it(world, tmp_path):
    result = relaycore("serve", "--home", tmp_path, "--port", world.relay.port)
    assert result.returncode == 1
    assert f"process {world.relay.process.pid}" in result.stderr
    assert "--port" in result.stderr
