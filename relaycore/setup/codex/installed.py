"""Codex's configuration, as it is and as it would be without the relay."""

import os
from collections.abc import Sequence
from pathlib import Path

from relaycore.config.routing.environment import codex_home as codex_home
from relaycore.core.wire.items import Json
from relaycore.setup.codex import installation, toml_files

BUILT_IN_PROVIDER = "openai"
_SYSTEM_FOLDER = Path(os.environ.get("PROGRAMDATA", ""), "OpenAI/Codex") if os.name == "nt" else Path("/etc/codex")
SYSTEM_FILE = _SYSTEM_FOLDER / "config.toml"


def layered(*layers: Json) -> Json:
    result: Json = {}
    for layer in layers:
        for name, value in layer.items():
            are_tables = isinstance(value, dict) and isinstance(result.get(name), dict)
            result[name] = layered(result[name], value) if are_tables else value
    return result


def configuration(home: Path, profile: str | None = None, overrides: Sequence[Json] = ()) -> Json:
    """Merge the system's and the user's configuration, a profile and overrides, without what `install` changed."""
    record = installation.load(home)
    layers = [_as_written(SYSTEM_FILE)]
    for path in (home / "config.toml", *([home / f"{profile}.config.toml"] if profile else ())):
        layers.append(toml_files.parse(record.original_text(path), path).unwrap() if record else _as_written(path))
    return layered(*layers, *overrides)


def configuration_in_force(home: Path) -> Json:
    """Return the configuration that plain Codex reads now."""
    return layered(_as_written(SYSTEM_FILE), _as_written(home / "config.toml"))


def _as_written(path: Path) -> Json:
    return toml_files.parse(toml_files.read_text(path), path).unwrap()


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
