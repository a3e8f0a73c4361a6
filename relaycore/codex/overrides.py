"""The command-line flags that point Codex at a relay, with no change to its files."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from relaycore.wire.items import Json

PROFILE = "relaycore"
"""Codex saves a choice made with `/model`. Under a profile, it goes to the profile's file instead of config.toml."""
OWN_PROVIDER = "relaycore"
_TAKE_NO_PROFILE = {
    "login",
    "logout",
    "mcp",
    "plugin",
    "app-server",
    "remote-control",
    "completion",
    "update",
    "doctor",
}
_TAKE_NO_PROFILE |= {"debug", "apply", "cloud", "exec-server", "features", "help", "migrate-rollouts", "migrate-nfs-db"}


def chosen_profile(arguments: Sequence[str]) -> str | None:
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument in ("-p", "--profile"):
            return following
        if argument.startswith(("--profile=", "-p")):
            return argument.removeprefix("--profile").removeprefix("-p").removeprefix("=")
    return None


def wants_own_profile(arguments: Sequence[str]) -> bool:
    return chosen_profile(arguments) is None and _TAKE_NO_PROFILE.isdisjoint(arguments)


def users_provider(configuration: Json) -> str | None:
    name = configuration.get("model_provider")
    return name if name in configuration["model_providers"] and name != OWN_PROVIDER else None


def former_base_url(configuration: Json) -> str | None:
    """Where Codex sends GPT requests without the relay, if not to OpenAI. Its key is for that place alone."""
    provider = users_provider(configuration)
    url = (
        configuration["model_providers"][provider].get("base_url") if provider else configuration.get("openai_base_url")
    )
    return str(url) if url else None


def flags(url: str, catalog: Path, configuration: Json, logged_in: bool) -> list[str]:
    """Codex ties a thread to its provider, so the user's provider stays and only its address changes."""
    values = {
        "model_catalog_json": str(catalog),
        "openai_base_url": url,
        # Always defined, so that threads begun without a login can be resumed with one.
        f"model_providers.{OWN_PROVIDER}.name": OWN_PROVIDER,
        f"model_providers.{OWN_PROVIDER}.base_url": url,
    }
    if provider := users_provider(configuration):
        values[f"model_providers.{provider}.base_url"] = url
    elif not logged_in:
        values["model_provider"] = OWN_PROVIDER  # The built-in one would open on the sign-in screen.
    return [
        word for name, value in values.items() for word in ("-c", f"{name}={json.dumps(value, ensure_ascii=False)}")
    ]


def environment() -> dict[str, str]:
    """A company proxy cannot reach this machine's loopback."""
    direct = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1")))
    return {**os.environ, "NO_PROXY": direct, "no_proxy": direct}
