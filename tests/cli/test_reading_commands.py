"""What `status`, `log`, `show` and `stats` do when the settings are wrong, or the upstream does not answer."""

import json
import socket
import time
import uuid

import pytest

from relaycore.sim import GenericSimulator, Server
from tests.build import request
from tests.cli.users import free_port
from tests.harness import DEAD_END, NO_CODEX_HOME
from tests.upstreams.servers import KEY, json_reply, run


@pytest.mark.parametrize("wrong", ["relay_route: m=nowhere\n", "relay_rout: x\n", "relay_route: [\n"])
def test_wrong_settings_do_not_stop_the_commands_that_only_read(world, tmp_path, wrong):
    response = world.relay.post(request("U", "deepseek-flash"), str(uuid.uuid4()))
    turn = world.relay.entries(response.headers["x-relay-turn"])[0].id
    (tmp_path / "conf").write_text(wrong)
    for words, shown in ((["log"], turn), (["show", turn], turn), (["stats"], "deepseek-flash")):
        result = run(world.relay.home, "--conf", tmp_path / "conf", *words)
        assert result.exit_code == 0, result.output
        assert shown in result.stdout
        assert "the settings have an error" in result.stderr


def status(home, url, *more, key="key_env=GW_KEY"):
    conf = f"listen_port: {free_port()}\nrelay_channel: name=deepseek kind=deepseek url={url} {key}\n"
    (home / "mitm.conf").write_text(conf)
    return run(home, "status", *more, env={"GW_KEY": KEY, "CODEX_HOME": NO_CODEX_HOME}).stdout


def test_status_shows_a_balance_but_runs_no_command_for_it(tmp_path):
    with Server(GenericSimulator()) as server:
        accounts = [{"total_balance": "4.20", "currency": "USD"}]
        server.other_paths["GET", "/user/balance"] = json_reply({"balance_infos": accounts})
        assert "deepseek: 4.20 USD" in status(tmp_path, server.url)
        assert json.loads(status(tmp_path, server.url, "--json", key="key_command=whoami"))["balances"] == {}


def test_status_does_not_wait_for_a_balance(tmp_path, monkeypatch):
    monkeypatch.setattr("relaycore.cli.commands.status._BALANCE_SECONDS", 0.2)
    assert "deepseek: unknown" in status(tmp_path, DEAD_END)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        start = time.monotonic()
        assert "deepseek: unknown" in status(tmp_path, f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert time.monotonic() - start < 10
