"""The user's Codex and its configuration, which are only ever read."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

from relaycore.wire.errors import SettingError
from relaycore.wire.items import Json, json_or_none


class InstalledCodex:
    def __init__(self) -> None:
        if not (program := shutil.which("codex")):
            raise SettingError("codex is not on PATH; install it with: npm install -g @openai/codex")
        self.program = program
        self.home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")

    def version(self) -> str:
        return self._ask("--version").stdout.strip().rpartition(" ")[2]

    def is_logged_in(self) -> bool:
        return bool(os.environ.get("CODEX_API_KEY")) or self._ask("login", "status").returncode == 0

    def supported(self, *flags: str) -> list[str]:
        usage = self._ask("--help").stdout
        return [flag for flag in flags if flag in usage]

    def configuration(self, profile: str | None = None) -> Json:
        base = self._read("config.toml")
        layer = self._read(f"{profile}.config.toml") if profile else {}
        return base | layer | {"model_providers": base.get("model_providers", {}) | layer.get("model_providers", {})}

    def models(self, configuration: Json) -> list[Json]:
        """The user's own catalog if there is one, else the bundled one."""
        if own := configuration.get("model_catalog_json"):
            catalog = json_or_none((self.home / Path(own).expanduser()).read_text(encoding="utf-8-sig"))
        else:
            catalog = json_or_none(self._ask("debug", "models", "--bundled").stdout)
        if not isinstance(catalog, dict) or not catalog.get("models"):
            raise SettingError(
                f"{own or '`codex debug models --bundled`'} gives no model catalog; is Codex up to date?"
            )
        models: list[Json] = catalog["models"]
        return models

    def _ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8"
        )

    def _read(self, name: str) -> Json:
        try:
            return tomllib.loads((self.home / name).read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise SettingError(f"{self.home / name}: {error}") from None
