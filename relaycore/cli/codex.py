import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from relaycore.cli.attached import attached_relay
from relaycore.cli.common import chosen_settings, settings_arguments
from relaycore.cli.output import warn, write_json
from relaycore.codex import overrides
from relaycore.codex.catalog import routed_models, with_routed_models
from relaycore.codex.installed import InstalledCodex
from relaycore.routing.channels import parse_channel
from relaycore.routing.keys import Keys
from relaycore.routing.routes import DEFAULT_DEEPSEEK_MODEL
from relaycore.settings import Settings
from relaycore.wire.items import Json

_SHOWN_WARNINGS = 3


class _PassThrough(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["arguments"] = args
        return []


@click.command(cls=_PassThrough)
def codex(arguments: list[str]) -> None:
    """Run Codex through a relay of its own. Every argument is Codex's; relaycore's flags go before `codex`."""
    settings, installed = chosen_settings(), InstalledCodex()
    configuration = installed.configuration(overrides.chosen_profile(arguments) or overrides.PROFILE)
    logged_in = installed.is_logged_in()
    has_gpt = logged_in or bool(overrides.users_provider(configuration))
    channel = next(
        iter(routed_models(settings.router).values()), settings.router.destinations(DEFAULT_DEEPSEEK_MODEL)[0]
    ).channel
    if not has_gpt and channel.key_source and not Keys([channel], os.environ).has_key(channel):
        warn(f"relaycore: {channel.key_source} is not set, and Codex has no login; no model will answer.")

    relay_arguments = settings_arguments(*_channels_keeping_former_url(settings, configuration))
    with (
        tempfile.TemporaryDirectory(prefix="relaycore-") as folder,
        attached_relay(settings.home, relay_arguments) as relay,
    ):
        catalog = Path(folder, "catalog.json")
        write_json(
            catalog, with_routed_models(installed.models(configuration), settings.router, as_default=not has_gpt)
        )
        command = [installed.program, *overrides.flags(relay.url, catalog, configuration, logged_in)]
        if overrides.wants_own_profile(arguments):
            command += ["--profile", overrides.PROFILE, *installed.supported("--no-daemon")]
        status = _run_in_foreground([*command, *arguments])

    text = relay.log.read_text(encoding="utf-8", errors="replace")
    notable = re.findall(r"^.*(?:warning: |relaycore explain ).*$", text, re.MULTILINE)
    for line in notable[-_SHOWN_WARNINGS:]:
        warn(f"relaycore: {line}")
    if len(notable) > _SHOWN_WARNINGS:
        warn(f"relaycore: more in {relay.log}")
    sys.exit(status if status >= 0 else 128 - status)


def _channels_keeping_former_url(settings: Settings, configuration: Json) -> list[str]:
    if not (url := overrides.former_base_url(configuration)):
        return []
    own = settings["relay_channel"]
    taken = {parse_channel(spec, settings.profiles).name for spec in own}
    added = [f"name={name} kind=openai url={url}" for name in ("openai", "chatgpt") if name not in taken]
    # A flag replaces the file's list, so the file's channels are repeated.
    repeated = own if added and settings.sources.get("relay_channel") != "--set" else []
    return [f"relay_channel={spec}" for spec in (*repeated, *added)]


def _run_in_foreground(command: list[str]) -> int:
    process = subprocess.Popen(command, env=overrides.environment())

    def pass_on(number: int, frame: object) -> None:
        if number in (signal.SIGTERM, getattr(signal, "SIGHUP", None)) or not _has_the_terminal():
            process.send_signal(number)

    for name in ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), pass_on)
    return process.wait()


def _has_the_terminal() -> bool:
    """If so, the keyboard's signals reach Codex by themselves."""
    if not hasattr(os, "tcgetpgrp"):
        return True
    return any(os.isatty(descriptor) and os.tcgetpgrp(descriptor) == os.getpgrp() for descriptor in (0, 2))
