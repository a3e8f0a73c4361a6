"""The flags and the error that every command shares. Imported by `--help`, so it imports little."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from relaycore.core.wire.text import printable

if TYPE_CHECKING:
    from relaycore.config.settings import Settings

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class CommandError(click.ClickException):
    """Wrong use or unreadable input, which is reported in one line."""

    exit_code = 2

    def format_message(self) -> str:
        return printable(self.message)


def _remember(context: click.Context, parameter: click.Parameter, value: Any) -> None:
    if parameter.name == "conf":
        context.meta["conf"] = value or context.meta.get("conf")
    elif value:
        context.meta.setdefault("flags", []).extend([f"relay_home={value}"] if parameter.name == "home" else value)


def settings_flags[F: Callable[..., Any]](command: F) -> F:
    """Add --home, --set and --conf, which work before a subcommand and after it."""
    shared: dict[str, Any] = {"expose_value": False, "callback": _remember}
    home = click.option("--home", metavar="DIR", help="The state folder.", **shared)
    option = click.option(
        "--set", metavar="OPTION=VALUE", multiple=True, help="Set an option; wins over the file.", **shared
    )
    conf = click.option(
        "--conf", type=Path, metavar="FILE", help="Settings; default: mitm.conf in the state folder.", **shared
    )
    return conf(option(home(command)))


def chosen_settings(*more_flags: str) -> "Settings":
    from relaycore.config.settings import load_settings

    meta = click.get_current_context().meta
    return load_settings(meta.get("conf"), [*meta.get("flags", ()), *more_flags])


def settings_arguments(*more_flags: str) -> list[str]:
    """Return the flags that give another relaycore process the same settings."""
    meta = click.get_current_context().meta
    conf = ["--conf", str(meta["conf"])] if meta.get("conf") else []
    return conf + [word for flag in (*meta.get("flags", ()), *more_flags) for word in ("--set", flag)]


def shown_settings_arguments() -> list[str]:
    """Return `settings_arguments` for a command that is printed."""
    return list(map(without_passwords, settings_arguments()))


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)\S*@(?!\d+$)", "***@", re.sub(r"^(\w*(?:auth|pass)\w*=).*", r"\1***", text))


def settings_despite_errors(check: Callable[["Settings"], object] = lambda _: None) -> tuple["Settings", str]:
    """Return the settings and their error, if any. After an error only the address and state folder are set."""
    from relaycore.config.settings import load_locations
    from relaycore.core.wire.errors import SettingError

    try:
        check(settings := chosen_settings())
        return settings, ""
    except SettingError as error:
        meta = click.get_current_context().meta
        return load_locations(meta.get("conf"), meta.get("flags", ())), str(error)


def settings_for_reading() -> "Settings":
    """Return the settings for a command that only reads records, which an error in them must not stop."""
    settings, error = settings_despite_errors()
    if error:
        warning = f"Reading {settings.home} without your channels and prices, as the settings have an error: {error}"
        click.echo(printable(warning), err=True)
    return settings
