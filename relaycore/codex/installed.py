"""The user's Codex and its configuration, as they would be without the relay."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

from relaycore.codex import files, installation
from relaycore.routing.environment import codex_home as codex_home
from relaycore.wire.errors import SettingError
from relaycore.wire.items import Json, json_or_none

type Login = Literal["chatgpt", "key", ""]

BUILT_IN_PROVIDER = "openai"
SYSTEM_FILE = Path("/etc/codex/config.toml")
_ANSWER_SECONDS = 60
_BATCH_FILES = (".cmd", ".bat")


def layered(*layers: Json) -> Json:
    result: Json = {}
    for layer in layers:
        for name, value in layer.items():
            are_tables = isinstance(value, dict) and isinstance(result.get(name), dict)
            result[name] = layered(result[name], value) if are_tables else value
    return result


def configuration(home: Path, profile: str | None = None, overrides: Sequence[Json] = ()) -> Json:
    """The machine's, the user's, a profile and overrides, without what `install` changed."""
    record = installation.load(home)
    layers = [_as_written(SYSTEM_FILE)]
    for path in (home / "config.toml", *([home / f"{profile}.config.toml"] if profile else ())):
        layers.append(files.parse(record.original_text(path), path).unwrap() if record else _as_written(path))
    return layered(*layers, *overrides)


def configuration_in_force(home: Path) -> Json:
    """What plain Codex reads."""
    return layered(_as_written(SYSTEM_FILE), _as_written(home / "config.toml"))


def _as_written(path: Path) -> Json:
    return files.parse(files.read_text(path), path).unwrap()


def default_provider(configuration: Json) -> str:
    return str(configuration.get("model_provider") or BUILT_IN_PROVIDER)


def provider_tables(configuration: Json) -> dict[str, Json]:
    given = configuration.get("model_providers")
    tables = given.items() if isinstance(given, dict) else ()
    return {name: table for name, table in tables if isinstance(table, dict)}


def provider_urls(configuration: Json) -> dict[str, str]:
    """Of each provider that it defines, and the built-in one. An address is empty where Codex's default applies."""
    given = {name: table.get("base_url") for name, table in provider_tables(configuration).items()}
    given[BUILT_IN_PROVIDER] = configuration.get("openai_base_url")
    return {name: str(url or "").strip().rstrip("/") for name, url in given.items()}


def _behind_batch_file(program: str) -> str:
    """On Windows npm puts `codex.cmd` on PATH, and cmd.exe would run what follows a `&` in a prompt."""
    if not program.lower().endswith(_BATCH_FILES):
        return program
    folder = Path(program).parent
    places = (folder / "node_modules/@openai", folder.parent / "@openai")  # Installed globally, or in a project.
    found = [path for place in places for path in place.glob("codex*/**/vendor/*/*/codex.exe")]
    processor = "aarch64" if platform.machine().lower() == "arm64" else "x86_64"
    return str(next((path for path in found if path.parts[-3].startswith(processor)), program))


def check_arguments(program: str, arguments: Sequence[str]) -> None:
    if program.lower().endswith(_BATCH_FILES) and (found := re.search(r"[&|<>^%!\r\n]", " ".join(arguments))):
        advice = "Put the folder of codex.exe first on PATH, or give the prompt on standard input"
        raise SettingError(f"{program} is run by cmd.exe, which would act on {found[0]!r} in an argument. {advice}.")


class InstalledCodex:
    def __init__(self, program: str | None = None, home: Path | None = None) -> None:
        if not (program := program or shutil.which("codex")):
            raise SettingError("codex is not on PATH; install it with: npm install -g @openai/codex")
        self.program = _behind_batch_file(program)
        self.home = home or codex_home()

    def version(self) -> str:
        return self._ask("--version").stdout.strip().rpartition(" ")[2]

    def login(self, reads_variable: bool = False) -> Login:
        """`codex exec` prefers the key in `CODEX_API_KEY` to a stored login."""
        from_variable: Login = "key" if os.environ.get("CODEX_API_KEY") else ""
        if from_variable and reads_variable:
            return from_variable
        status = self._ask("login", "status")
        if status.returncode:
            return from_variable
        return "chatgpt" if "using ChatGPT" in status.stdout + status.stderr else "key"

    @cached_property
    def usage(self) -> str:
        return self._ask("--help").stdout

    def own_catalog(self, configuration: Json) -> Path | None:
        own = configuration.get("model_catalog_json")
        return self.home / Path(str(own)).expanduser() if own else None

    def models(self, configuration: Json) -> list[Json]:
        """The user's own catalog if there is one, else the bundled one."""
        if own := self.own_catalog(configuration):
            catalog = json_or_none(files.read_text(own).removeprefix(files.BOM))
        else:
            catalog = json_or_none(self._ask("debug", "models", "--bundled").stdout)
        models = catalog.get("models") if isinstance(catalog, dict) else None
        if not (models and isinstance(models, list) and all(isinstance(one, dict) and "slug" in one for one in models)):
            advice = "" if own else "; is Codex up to date?"
            raise SettingError(f"{own or '`codex debug models --bundled`'} gives no model catalog{advice}")
        return models

    def _ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.program, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_ANSWER_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise SettingError(f"`codex {' '.join(arguments)}` did not end in {_ANSWER_SECONDS} seconds") from None
