"""relaycore on Windows' Python under Wine, with the simulator and Codex outside. `scripts/test-windows` runs these."""

import json
import os
import re
import subprocess
import tempfile
import tomllib
import zipfile
from pathlib import Path, PureWindowsPath

import pytest

from relaycore.setup.codex.running import relay_at
from relaycore.sim import DeepSeek, Say, Server
from relaycore.sim.script import json_reply
from tests.build import FLASH, ROOT
from tests.cli.users import files_in, free_port
from tests.harness import CODEX, KEYS, Codex, as_flags, channels, clean_environment, until

WINE, PYTHON = os.environ.get("TEST_WINE"), os.environ.get("TEST_WINDOWS_PYTHON")
PACKAGES = Path(PYTHON or "").parent / "Lib/site-packages"
RUN_KEY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Run"
INTERNET_KEY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Internet Settings"

pytestmark = pytest.mark.skipif(not WINE, reason="needs Wine; see scripts/test-windows")


def windows_path(path):
    return str(PureWindowsPath("Z:", path))


def wine(*command, env=None, status=0):
    # Into files, since Wine's server and the service would hold a pipe open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": errors}
        done = subprocess.run([WINE, *map(str, command)], env=env or clean_environment(), timeout=400, **streams)
        out.seek(0), errors.seek(0)
        said = out.read().decode()
        assert done.returncode == status, said + errors.read().decode(errors="replace")
    return said


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """That of a virtual environment, as pipx and uv make, whose python.exe only launches the real one."""
    folder = tmp_path_factory.mktemp("windows") / "my 工具"
    wine(PYTHON, "-m", "venv", "--system-site-packages", "--without-pip", windows_path(folder))
    (folder / "Lib/site-packages/checkout.pth").write_text(windows_path(ROOT))
    return folder / "Scripts/python.exe"


@pytest.fixture(scope="module")
def npm_folder(tmp_path_factory, python):
    """Codex as npm lays it out. The stand-in is made into a program as pip makes its scripts."""
    folder = tmp_path_factory.mktemp("npm")
    program = folder / "node_modules/@openai/codex-win32-x64/vendor/x86_64-pc-windows-msvc/bin/codex.exe"
    program.parent.mkdir(parents=True)
    launcher = (PACKAGES / "pip/_vendor/distlib/t64.exe").read_bytes()
    with tempfile.TemporaryFile() as script:
        with zipfile.ZipFile(script, "w") as archive:
            archive.write(Path(__file__).with_name("stand_in.py"), "__main__.py")
        script.seek(0)
        program.write_bytes(launcher + f'#!"{windows_path(python)}"\n'.encode() + script.read())
    (folder / "codex.cmd").write_text("@exit 9\n")
    return folder


@pytest.fixture
def user(tmp_path, python):
    """A Codex home, with `run` for relaycore's commands on Windows."""
    codex = Codex(tmp_path / "张 三")
    state = windows_path(tmp_path / "张 三/state folder")
    env = clean_environment(CODEX_HOME=windows_path(codex.home), WINEPATH=windows_path(PACKAGES / "codex_cli_bin/bin"))

    def run(*arguments, status=0, **variables):
        return wine(python, "-P", "-m", "relaycore", "--home", state, *arguments, env=env | variables, status=status)

    codex.relaycore = run
    return codex


def test_from_add_to_uninstall(user, tmp_path):
    (program := tmp_path / "张 三/my key.cmd").write_text("@echo sk-from-a-command-0123456789\n")
    (state := tmp_path / "张 三/state folder").mkdir()
    (state / "mitm.conf").write_text(f"relay_channel: {[one.partition('=')[2] for one in channels()[:3]]}\n")
    before, port = files_in(user.home), free_port()
    with Server(DeepSeek(lambda _: Say("鹈鹕来了。"))) as upstream:
        upstream.other_paths["GET", "/models"] = lambda _: json_reply({"data": [{"id": FLASH}]})
        key = ["--key-command", windows_path(program)]
        user.relaycore("add", "mine", "--kind", "deepseek", "--url", upstream.url, *key, "--yes")
        model = re.search(r"([\w/-]+)=mine:", (state / "mitm.conf").read_text())[1]
        try:
            assert "Codex now goes through the relay" in user.relaycore("install", "--yes", "--port", port)
            assert "pythonw.exe" in wine("reg", "query", RUN_KEY, "/v", "relaycore")

            # The Linux Codex needs only the catalog's path in its own spelling.
            catalog = tomllib.loads((user.home / "config.toml").read_text())["model_catalog_json"]
            setting = f'model_catalog_json="{PureWindowsPath(catalog).as_posix().removeprefix("Z:")}"'
            assert user.run(model, "画一只鹈鹕", command=(CODEX, "-c", setting)) == 0, user.output
            assert "鹈鹕来了。" in user.output
            assert "画一只鹈鹕" in upstream.requests[-1].prompt
            assert upstream.requests[-1].headers["authorization"] == "Bearer sk-from-a-command-0123456789"

            turn = json.loads(user.relaycore("log", "--json"))[-1]["id"]
            assert turn in user.relaycore("explain", turn)
            assert "鹈鹕来了。" in user.relaycore("show", turn)
            assert "mine" in user.relaycore("stats")

            first = relay_at("127.0.0.1", port).pid
            wine("taskkill", "/f", "/pid", first)
            until(lambda: (again := relay_at("127.0.0.1", port)) and again.pid != first, 120)
            assert "goes through the relay" in user.relaycore("status")
        finally:
            user.relaycore("uninstall")
    assert relay_at("127.0.0.1", port) is None
    wine("reg", "query", RUN_KEY, "/v", "relaycore", status=1)
    assert (user.home / "config.toml").read_bytes() == before["config.toml"]
    assert not (user.home / ".env").exists()


def test_one_run_of_codex_gets_its_prompt_as_text_and_outlives_its_relay(user, npm_folder):
    prompt = 'fix "a b" & echo %PATH% $PATH * 鹈鹕 C:\\'
    with Server(DeepSeek()) as upstream:
        said = user.relaycore(
            *as_flags(channels(upstream.url)), "codex", "exec", prompt, WINEPATH=windows_path(npm_folder), **KEYS
        )
    report = json.loads(said.splitlines()[-1])
    assert report["arguments"][-1] == prompt
    assert report["turns"] == ["completed", "completed"]


def test_the_proxy_in_the_registry_is_read(python):
    code = "from relaycore.config.routing.network import system_proxies; print(system_proxies().get('https'))"
    wine("reg", "add", INTERNET_KEY, "/f", "/v", "ProxyServer", "/d", "127.0.0.1:9")
    for is_on, expected in ((1, "http://127.0.0.1:9"), (0, "None")):
        wine("reg", "add", INTERNET_KEY, "/f", "/v", "ProxyEnable", "/t", "REG_DWORD", "/d", is_on)
        assert wine(python, "-c", code).strip() == expected


def test_codex_keeps_the_systems_exceptions(python):
    code = "from relaycore.codex.no_proxy import direct_environment; print(direct_environment()['NO_PROXY'])"
    wine("reg", "add", INTERNET_KEY, "/f", "/v", "ProxyOverride", "/d", "localhost; *.corp;10.*;<local>")
    assert wine(python, "-c", code).strip() == "localhost,corp,127.0.0.1"
