import json
from pathlib import Path

import pytest

from relaycore.codex.configuration import Installation
from relaycore.sim import DeepSeek, Say
from tests.harness import CODEX_ON_PATH, KEYS, Codex, as_flags, relaycore
from tests.models import pelican
from tests.upstreams.servers import able, json_reply


def doctor(world, codex, *more):
    flags = ["--home", codex.work / "state", *as_flags(world.settings)]
    result = relaycore(*flags, "doctor", "--json", *more, env=codex.env)
    assert not any(key in result.stdout + result.stderr for key in KEYS.values())
    return result, {check["name"] for check in json.loads(result.stdout) if not check["ok"]}


def codex_in(folder):
    return Codex(folder, PATH=CODEX_ON_PATH, TMPDIR=str(folder), **KEYS)


@pytest.mark.slow
def test_live_runs_the_task_and_the_probe_and_leaves_nothing(world, tmp_path, monkeypatch):
    world.deepseek.upstream = DeepSeek(lambda seen: pelican(seen) if "pelican" in seen.prompt else able(seen))
    balance = {"is_available": True, "balance_infos": [{"currency": "CNY", "total_balance": "12.34"}]}
    monkeypatch.setitem(world.deepseek.other_paths, ("GET", "/user/balance"), json_reply(balance))
    result, problems = doctor(world, codex_in(tmp_path), "--live", "--set", "listen_port=0")
    assert result.returncode == 0
    assert problems == set()
    assert "spends tokens" in result.stderr
    assert "12.34 CNY" in result.stdout
    assert result.stdout.count('"live ') == 12
    assert list(tmp_path.glob("relaycore-live-*")) == []


@pytest.mark.slow
def test_live_reports_an_idle_model(world, tmp_path):
    world.deepseek.upstream = DeepSeek(lambda _: Say("Done!"))
    result, problems = doctor(world, codex_in(tmp_path), "--live", "--set", "listen_port=0")
    failed = {"live file", "live instructions", "live tool round", "live apply_patch"}
    assert result.returncode == 1
    assert problems == failed


def test_the_port_that_counts_is_the_installed_one(world, tmp_path):
    codex = codex_in(tmp_path)
    Installation(state=Path(world.relay.home), host="127.0.0.1", port=world.relay.port).save(codex.home)
    result, problems = doctor(world, codex, "--set", f"listen_port={world.openai.server_port}")
    assert problems == set()
    assert f":{world.relay.port} has a relay running" in result.stdout
