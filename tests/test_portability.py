"""What differs on Windows and macOS. These run on every system, and `scripts/test-windows` runs them under Wine."""

import json
import os
import subprocess
import sys
import threading
import urllib.request
from types import SimpleNamespace

import pytest

from relaycore.cli.processes import MAX_BYTES, LogFile
from relaycore.codex.no_proxy import proxy_problem
from relaycore.config.routing import network
from relaycore.config.routing.keys import Keys, start_fetching
from relaycore.config.routing.routes import Router
from relaycore.config.settings import read_conf
from relaycore.core.wire.errors import SettingError
from relaycore.debug.tools.send import Sender
from relaycore.debug.tools.sent import SentRequest
from relaycore.files import remove_file, replace_file
from relaycore.records.failures import FailureDumps
from relaycore.sim import Server
from relaycore.sim.script import Rejection
from tests.build import request, target_for, user
from tests.harness import clean_environment


def test_output_is_utf_8_and_no_file_is_read_in_the_systems_encoding(tmp_path):
    (home := tmp_path / "状态 folder").mkdir()
    (home / "mitm.conf").write_text("# 设置\nrelay_route: ['模型=deepseek:deepseek-flash']\n", encoding="utf-8")
    body = request([user("画一只鹈鹕")], model="模型")
    (home / "in.json").write_text(json.dumps(body, ensure_ascii=False), encoding="utf-8")
    strict = ["-X", "warn_default_encoding", "-W", "error::EncodingWarning"]
    command = [sys.executable, *strict, "-m", "relaycore", "show", "--home", home, home / "in.json"]
    done = subprocess.run(command, env=clean_environment(PYTHONIOENCODING="cp1252"), capture_output=True)
    assert done.returncode == 0, done.stderr
    assert "画一只鹈鹕" in done.stdout.decode()


def test_a_file_that_stays_open_gets_its_new_content(tmp_path):
    (path := tmp_path / "file").write_bytes(b"the old one")
    with path.open("rb"):
        replace_file(path, "new")
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


def test_removal_waits_for_a_reader(tmp_path):
    (path := tmp_path / "file").touch()
    with path.open("rb") as file:
        threading.Timer(0.1, file.close).start()
        remove_file(path)
    assert not path.exists()


def test_an_open_dump_does_not_stop_the_pruning(tmp_path):
    dumps = FailureDumps(tmp_path, 5)
    for name in "abc":
        dumps.keep(name, b"dump")
    dumps.max_count = 0
    with dumps.find("b").open("rb"):
        dumps.prune()
    assert {path.stem for path in dumps.folder.iterdir()} <= {"b"}
    dumps.prune()
    assert not dumps.latest()


def test_a_full_log_that_is_being_read_loses_no_line(tmp_path):
    (path := tmp_path / "log").write_bytes(bytes(MAX_BYTES))
    with path.open("rb"):
        LogFile(path).write(b"line")
    assert path.read_bytes().endswith(b"line")


@pytest.mark.parametrize("form", ['key_file="{key}"', 'key_command="{program}"', """key_command='"{program}" more'"""])
def test_a_keys_path_may_have_spaces_and_chinese(tmp_path, form):
    (folder := tmp_path / "我的 keys").mkdir()
    key, program = folder / "new key", folder / "the key.cmd"
    key.write_bytes(b"sk-found\r\n")
    program.write_bytes(b"@echo sk-found\r\n" if os.name == "nt" else b"#!/bin/sh\necho sk-found\n")
    program.chmod(0o700)
    line = "name=a kind=deepseek " + form.format(key=key, program=program)
    (tmp_path / "mitm.conf").write_text(f"relay_channel:\n  - {line}\n", encoding="utf-8")
    channel = Router(read_conf(tmp_path / "mitm.conf")["relay_channel"]).channels["a"]
    assert start_fetching(channel).result(60) == "sk-found"


def test_a_backslash_in_double_quotes_gets_advice(tmp_path):
    (tmp_path / "mitm.conf").write_bytes(rb'relay_home: "C:\Users\ann"')
    with pytest.raises(SettingError, match="single quotes"):
        read_conf(tmp_path / "mitm.conf")


@pytest.fixture(params=[("win32", "registry"), ("darwin", "macosx_sysconf")], ids=["windows", "macos"])
def system(request, monkeypatch):
    """The system's proxies, which exempt the host `inside`."""
    (platform, source), proxies = request.param, {}
    monkeypatch.setattr(network, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(urllib.request, f"getproxies_{source}", lambda: proxies, raising=False)
    monkeypatch.setattr(urllib.request, f"proxy_bypass_{source}", lambda host: host == "inside", raising=False)
    return proxies


@pytest.mark.parametrize(
    ("variables", "channel", "expected"),
    [
        ({}, "url=https://api.example", "system"),
        ({"NO_PROXY": "other"}, "url=https://api.example", "system"),
        ({"ALL_PROXY": "all"}, "url=https://api.example", "system"),
        ({"HTTPS_PROXY": "own"}, "url=https://api.example", "own"),
        ({"NO_PROXY": "example"}, "url=https://api.example", None),
        ({}, "url=https://api.example proxy=none", None),
        ({}, "url=https://inside", None),
        ({}, "url=https://127.0.0.1:11434", None),
        ({}, "url=http://api.example", None),
    ],
)
def test_the_systems_proxy_stands_where_codex_puts_it(system, monkeypatch, variables, channel, expected):
    system.update(https="http://system:1", http="socks4://system:2")
    monkeypatch.setattr(network, "plain_codex_environment", lambda: variables)
    proxy = network.proxy_for(Router([f"name=a kind=generic {channel}"]).channels["a"])
    assert (proxy and proxy.hostname) == expected


def test_a_change_of_the_systems_proxy_is_followed(system, monkeypatch):
    monkeypatch.setattr(network, "plain_codex_environment", dict)
    monkeypatch.setattr(network, "_THIS_MACHINE", ())
    sent, refusal = SentRequest.foreseen(request("U"), target_for("generic")), Rejection("No.").reply()
    with Server(lambda _: refusal) as upstream, Server(lambda _: refusal) as proxy:
        channel = Router([f"name=a kind=generic url={upstream.url}"]).channels["a"]
        with Sender.to(channel, Keys([channel])) as sender:
            system["http"] = proxy.url
            sender.send(sent)
            system.clear()
            sender.send(sent)
    assert [seen.path for seen in proxy.requests] == [f"{upstream.url}/responses"]
    assert [seen.path for seen in upstream.requests] == ["/responses"]


def test_a_system_proxy_between_codex_and_the_relay_is_a_problem(system):
    system["http"] = "http://system:1"
    assert "the system's settings" in proxy_problem("127.0.0.1", {}, "NO_PROXY=corp")
    assert proxy_problem("127.0.0.1", {}, "NO_PROXY=corp,127.0.0.1") is None
