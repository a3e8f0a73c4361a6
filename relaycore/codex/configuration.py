"""Codex's configuration, with and without what `install` changed, and the record of those changes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from relaycore.codex.no_proxy import DotenvBefore
from relaycore.codex.toml_files import ConfigChange, Layout, is_same_file, parse, read_text, undone
from relaycore.config.routing import providers
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json, digest
from relaycore.files import replace_file

RECORD_NAME = "relaycore-install.json"
CATALOG_NAME = "catalog.json"
RESTART_CODEX = "Restart Codex's app and IDE extension, and run `codex app-server daemon restart`."
BUILT_IN_PROVIDER = "openai"
_SYSTEM_FOLDER = Path(os.environ.get("PROGRAMDATA", ""), "OpenAI/Codex") if os.name == "nt" else Path("/etc/codex")
SYSTEM_FILE = _SYSTEM_FOLDER / "config.toml"


class InstalledEdits(BaseModel):
    changes: list[ConfigChange] = []
    layout: Layout = Layout()
    existed: bool = True
    model_choice: dict[str, str | None] = {}
    """The model settings before `install`, to restore if the user has since picked a model that needs the relay."""


class Installation(BaseModel):
    """What `install` changed. It is kept in the Codex home, so that it is found with any state folder."""

    format: int = 1
    state: Path
    host: str
    port: int
    login: str = ""
    """The kind of login that Codex had, on which the settings depend."""
    files: dict[str, InstalledEdits] = {}
    dotenv: DotenvBefore | None = None
    own_models: list[str] = []
    routed_models: list[str] = []
    """The models that the catalog adds to Codex's own."""

    def folder(self, codex_home: Path) -> Path:
        return folder_for(self.state, codex_home)

    def original_text(self, path: Path) -> str:
        """Return the file's text without these changes, but with the user's later ones."""
        names = (name for name in self.files if is_same_file(path.with_name(name), path))
        done = self.files.get(next(names, path.name), InstalledEdits())
        return done.layout.restored(undone(read_text(path), path, done.changes))

    @classmethod
    def load(cls, codex_home: Path) -> Self | None:
        path = codex_home / RECORD_NAME
        try:
            found = cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise SettingError(f"{path} is damaged; undo its changes in config.toml by hand, and delete it") from None
        if found.format > 1:
            raise SettingError(f"{path} is from a newer release of relaycore; use that one")
        return found

    def save(self, codex_home: Path) -> None:
        replace_file(codex_home / RECORD_NAME, self.model_dump_json(indent=1) + "\n")


def folder_for(state: Path, codex_home: Path) -> Path:
    """Return the folder that holds this Codex home's catalog and providers."""
    return providers.folder_in(state) / digest(os.fsdecode(codex_home.resolve()), 12)


def layered(*layers: Json) -> Json:
    result: Json = {}
    for layer in layers:
        for name, value in layer.items():
            are_tables = isinstance(value, dict) and isinstance(result.get(name), dict)
            result[name] = layered(result[name], value) if are_tables else value
    return result


def configuration(home: Path, profile: str | None = None, overrides: Sequence[Json] = ()) -> Json:
    """Merge the system's and the user's configuration, a profile and overrides, without what `install` changed."""
    record = Installation.load(home)
    layers = [_as_written(SYSTEM_FILE)]
    for path in (home / "config.toml", *([home / f"{profile}.config.toml"] if profile else ())):
        layers.append(parse(record.original_text(path), path).unwrap() if record else _as_written(path))
    return layered(*layers, *overrides)


def configuration_in_force(home: Path) -> Json:
    """Return the configuration that plain Codex reads now."""
    return layered(_as_written(SYSTEM_FILE), _as_written(home / "config.toml"))


def _as_written(path: Path) -> Json:
    return parse(read_text(path), path).unwrap()


def default_provider(configuration: Json) -> str:
    return str(configuration.get("model_provider") or BUILT_IN_PROVIDER)


def provider_tables(configuration: Json) -> dict[str, Json]:
    given = configuration.get("model_providers")
    tables = given.items() if isinstance(given, dict) else ()
    return {name: table for name, table in tables if isinstance(table, dict)}


def provider_urls(configuration: Json) -> dict[str, str]:
    """Return each provider's base URL, the built-in one's included. It is empty where Codex's default applies."""
    given = {name: table.get("base_url") for name, table in provider_tables(configuration).items()}
    given[BUILT_IN_PROVIDER] = configuration.get("openai_base_url")
    return {name: str(url or "").strip().rstrip("/") for name, url in given.items()}
