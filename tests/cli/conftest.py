import os
import shutil
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from relaycore.cli import main
from tests.cli import service_manager
from tests.cli.users import TOKEN, script, store_api_key
from tests.harness import CODEX, Codex, as_flags


@pytest.fixture
def user(world, tmp_path, monkeypatch):
    """`run` runs a command in this process. PATH has only what a test puts in `bin`, so no real service is touched."""
    (tools := tmp_path / "bin").mkdir()
    script(tools / "codex", f'exec "{CODEX}" "$@"')
    codex = Codex(tmp_path, RELAYCORE_HOME=str(tmp_path / "my state"))
    codex.env.pop("XDG_CONFIG_HOME", None)
    store_api_key(codex)
    for name in os.environ.keys() - codex.env.keys():
        monkeypatch.delenv(name)
    for name, value in (codex.env | {"PATH": str(tools)}).items():
        monkeypatch.setenv(name, value)

    def run(*arguments, status=0, typed=None, flags=None):
        result = CliRunner().invoke(main, [*(flags or as_flags(world.settings)), *map(str, arguments)], input=typed)
        assert result.exit_code == status, (result.output, result.exception)
        assert TOKEN not in result.output
        return result.stdout if "--json" in arguments else result.output

    yield SimpleNamespace(
        codex=codex,
        config=codex.home / "config.toml",
        tools=tools,
        run=run,
        install=lambda *more, **options: run("install", "--no-service", "--port", world.relay.port, *more, **options),
        add_manager=lambda name: script(tools / name, f'exec "{sys.executable}" "{service_manager.__file__}" "$@"'),
    )
    service_manager.stop(tmp_path / "service.pid")
    shutil.rmtree(world.relay.home / "installed", ignore_errors=True)
