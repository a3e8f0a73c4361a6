"""`install`, `status` and `uninstall` in a throw-away home, with the real Codex and a stand-in service manager."""

import json
import os
import plistlib
import shutil
import subprocess
import sys
import tomllib
from itertools import count
from pathlib import Path

import pytest

from relaycore.codex import configuration
from relaycore.codex.catalog import CatalogUpdater
from relaycore.config.models import RoutedModels
from relaycore.config.routing.routes import Router
from relaycore.setup.codex.service import Launchd, Systemd
from relaycore.sim import DeepSeek, OpenAI
from relaycore.sim.script import Rejection
from tests.cli.users import TOKEN, files_in, free_port, script, store_api_key
from tests.harness import CLIENT_KEY, KEYS, as_flags, until
from tests.models import errand_runner
from tests.threads.app_server import AppServer

OWN = f"""[model_providers.own]
name = "own"
base_url = 'http://127.0.0.1:9/v1'  # mine
experimental_bearer_token = "{TOKEN}"
"""


@pytest.mark.parametrize("manager", ["systemctl", "launchctl"])
@pytest.mark.slow
def test_the_app_server_goes_through_the_service_until_it_is_removed(world, user, tmp_path, manager):
    world.deepseek.upstream, world.openai.upstream = DeepSeek(errand_runner), OpenAI(errand_runner)
    user.add_manager(manager)
    user.config.write_text(f'{user.config.read_text()}openai_base_url = "{world.openai.url}/v1"\n{OWN}')
    assert user.codex.run("gpt-5.5", "errand 1") == 0, user.codex.output
    before, key = files_in(user.codex.home), KEYS["DEEPSEEK_API_KEY"]
    (tmp_path / "key").write_text(key)
    channel = f"relay_channel=name=keyed kind=deepseek url={world.deepseek.url} key_file={tmp_path}/key"
    routes = ["relay_route=deepseek-*=keyed", "relay_route=small=keyed:deepseek-v4-pro"]
    user.run("install", "--yes", "--port", free_port(), *as_flags([channel, *routes]))
    report = json.loads(user.run("status", "--json"))
    unit = Path(report["service"])
    assert report["providers"] == {"openai": True, "own": True}
    assert key not in unit.read_text()

    with AppServer(user.codex) as app:
        listed = {one["model"]: one["inputModalities"] for one in app.ask("model/list")["data"]}
        assert [listed.get(name) for name in ("deepseek-flash", "small")] == [["text", "image"], ["text"]]
        (thread,) = (one["id"] for one in app.ask("thread/list", sourceKinds=["exec"])["data"])
        app.ask("thread/resume", threadId=thread)
        app.turn(thread, "errand 2", model="deepseek-flash")
        app.turn(thread, "errand 3", model="gpt-5.5")
        app.ask("config/value/write", keyPath="model", value="deepseek-flash", mergeStrategy="replace")
    assert [(user.codex.work / f"errand-{n}").read_text() for n in (2, 3)] == ["fact-222\n", "fact-333\n"]
    seen = world.deepseek.requests[-1]
    assert "fact-111" in seen.prompt
    assert seen.headers["authorization"] == f"Bearer {key}"
    assert world.openai.requests[-1].headers["authorization"] == f"Bearer {CLIENT_KEY}"
    assert "keyed:deepseek-flash 200 completed" in (tmp_path / "my state/logs/service.log").read_text()

    assert thread in user.run("uninstall")
    assert files_in(user.codex.home) == before
    assert unit.exists() is False
    assert "down: nothing answers" in user.run("status", "--set", f"listen_port={report['url'][17:]}", status=1)
    assert "is not installed" in user.run("uninstall")


def test_nothing_changes_without_consent_or_a_relay_that_answers(world, user, tmp_path, monkeypatch):
    before = files_in(user.codex.home)
    assert "openai_base_url" in user.install("--dry-run")
    user.install(typed="n\n", status=1)
    assert "relaycore serve --home" in user.run("install", "--yes", "--port", free_port(), status=1)
    assert "another program" in user.run("install", "--yes", "--port", world.openai.server_port, status=1)
    user.add_manager("systemctl")
    assert "--no-service" in user.run("install", "--yes", "--port", world.relay.port, status=1)
    assert "holds a password" in user.run("install", "--port", free_port(), "--set", "proxyauth=a:b", status=2)
    monkeypatch.setenv("NO_BUS", "1")
    assert "Failed to connect to bus" in user.run("install", "--yes", "--port", free_port(), status=1)
    assert files_in(user.codex.home) == before
    assert list(tmp_path.rglob("*.service")) == []
    user.config.write_text("model = ")
    assert "config.toml is not valid TOML (at line 1" in user.install("--yes", status=2)


def test_later_edits_and_profiles_survive_and_the_model_is_put_back(world, user):
    user.config.write_text(f'model = "gpt-5.5"\nmodel_provider = "own"\n{OWN}')
    (profile := user.codex.home / "work.config.toml").write_text('openai_base_url = "http://127.0.0.1:9/work"')
    user.install("--yes")
    installed_files = files_in(user.codex.home)
    assert world.relay.url in tomllib.loads(profile.read_text())["openai_base_url"]
    assert "needs no change" in user.install()
    assert files_in(user.codex.home) == installed_files
    assert not any(TOKEN in path.read_text() for path in world.relay.home.glob("installed/*/*"))

    edited = user.config.read_text().replace("gpt-5.5", "ds/gpt-6").replace("reasoning = true", "reasoning = false")
    user.config.write_text(f"# Later.\n{edited}[tui]\nanimations = false\n")
    user.run("uninstall")
    top = '# Later.\nmodel = "gpt-5.5"\nmodel_provider = "own"\nshow_raw_agent_reasoning = false\n'
    assert user.config.read_text().replace("\n\n", "\n") == f"{top}{OWN}[tui]\nanimations = false\n"
    assert profile.read_text() == 'openai_base_url = "http://127.0.0.1:9/work"'


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_profile_that_links_to_the_configuration_stays_a_link(world, user, link):
    user.config.write_text(OWN)
    getattr(profile := user.codex.home / "work.config.toml", link)(user.config)
    user.install("--yes")
    assert world.relay.url in profile.read_text()
    assert "needs no change" in user.install()
    assert configuration.configuration(user.codex.home, "work") == tomllib.loads(OWN)
    user.run("uninstall")
    assert profile.samefile(user.config) is True
    assert profile.read_text() == OWN


def test_search_is_switched_on_in_codex_and_off_again(user):
    user.config.write_text(before := f"features.apps = false\n{OWN}")
    user.install("--yes", "--set", "relay_search=deepseek")
    written = tomllib.loads(user.config.read_text())
    assert written["features"] == {"apps": False, "standalone_web_search": True}
    assert written["model_providers"]["own"]["supports_standalone_web_search"] is True
    user.run("uninstall")
    assert user.config.read_text() == before


class Killed(BaseException):
    pass


@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_a_run_that_is_killed_before_any_write_can_be_undone(user, monkeypatch, command):
    user.config.write_text(OWN)
    (user.codex.home / "work.config.toml").write_text(OWN.replace("own", "other"))
    before, replace = files_in(user.codex.home), Path.replace
    for survived in count():
        if command == "uninstall":
            user.install("--yes")
        writes = iter(range(survived))

        def replace_or_die(draft, target, writes=writes):
            if next(writes, None) is None:
                raise Killed
            return replace(draft, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_die)
            try:
                user.install("--yes") if command == "install" else user.run("uninstall")
                break
            except Killed:
                pass
        user.run("uninstall")
        assert files_in(user.codex.home) == before
    assert survived >= 2


def test_status_shows_a_new_login_and_the_last_failure_and_lesson(world, user):
    def no_novelty(request):
        refusal = Rejection("Unknown parameter: 'novelty'.")
        return refusal.reply() if "novelty" in request.body else OpenAI()(request)

    user.config.unlink()
    (user.codex.home / "auth.json").unlink()
    user.install("--yes")
    assert tomllib.loads(user.config.read_text())["model_provider"] == "relaycore"
    world.openai.upstream = no_novelty
    world.deepseek.upstream = lambda _: Rejection("Out of \x1b[31mluck.", status=500).reply()
    world.relay.post({"model": "gpt-for-status", "input": "hi", "novelty": 1})
    turn = world.relay.post({"model": "deepseek-flash", "input": "hi"}).headers["x-relay-turn"]
    world.relay.entries(turn)
    shown = user.run("status")
    assert f"relaycore explain {turn}" in shown, shown
    assert "gpt-for-status on openai" in shown, shown
    assert "\x1b" not in shown
    store_api_key(user.codex)
    assert "login has changed" in user.run("status", status=1)
    user.install("--yes")
    user.run("status")
    user.run("uninstall")
    assert not user.config.exists()


def test_the_installed_relay_and_no_other_follows_an_upgrade_of_codex(world, user):
    user.install("--yes")
    catalog = Path(tomllib.loads(user.config.read_text())["model_catalog_json"])
    CatalogUpdater(
        world.relay.home, RoutedModels(Router(route_specs=["stray=deepseek:deepseek-flash"]), None), [1]
    ).refresh()
    assert '"stray"' not in catalog.read_text()
    newer = json.dumps({"models": [{"slug": "gpt-next", "visibility": "list"}]})
    script(user.tools / "codex", f"echo '{newer}'")
    until(lambda: '"gpt-next"' in catalog.read_text())
    assert [one["slug"] for one in json.loads(catalog.read_text())["models"]][:2] == ["gpt-next", "deepseek-flash"]


def test_a_provider_of_the_whole_machine_is_relayed_too(world, user, tmp_path, monkeypatch):
    monkeypatch.setattr(configuration, "SYSTEM_FILE", tmp_path / "machine.toml")
    configuration.SYSTEM_FILE.write_text(f'model_provider = "own"\n{OWN}')
    user.install("--yes")
    assert world.relay.url in tomllib.loads(user.config.read_text())["model_providers"]["own"]["base_url"]
    assert "goes through the relay" in user.run("status")
    configuration.SYSTEM_FILE.write_text(f'model_provider = "new"\n{OWN.replace("own", "new")}')
    assert "its provider new is direct" in user.run("status", status=1)


def test_launchd_does_not_throttle_the_relay_and_keeps_its_errors(tmp_path):
    agent = plistlib.loads(Launchd().text(["relaycore"], {}, tmp_path / "log").encode())
    assert agent["ProcessType"] == "Interactive"
    assert agent["StandardErrorPath"] == str(tmp_path / "log")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_reads_the_unit_and_its_words_stay_words(tmp_path):
    odd = 'a "b" %h $HOME \\n;\nExecStartPre=/bin/false'
    (unit := tmp_path / "relaycore.service").write_text(
        Systemd().text([sys.executable, odd, ";"], {"PATH": "/a b:%h"}, tmp_path)
    )
    environment = {"SYSTEMD_LOG_LEVEL": "debug", "XDG_RUNTIME_DIR": str(tmp_path), "PATH": os.defpath}
    run = subprocess.run(["systemd-analyze", "--user", "verify", unit], env=environment, capture_output=True, text=True)
    lines = [line.strip() for line in run.stdout.splitlines()]
    assert run.returncode == 0, run.stdout
    assert "Environment: PATH=/a b:%h" in lines, run.stdout
    (command,) = (line for line in lines if line.startswith("Command Line"))
    assert command.endswith(r''' "a \"b\" %h \$\$HOME \\n;\nExecStartPre=/bin/false" ";"''')
