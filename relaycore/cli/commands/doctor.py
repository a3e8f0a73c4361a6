import os
import sys
from collections.abc import Iterator
from contextlib import suppress

import click

from relaycore.cli.common import chosen_settings, json_flag, settings_arguments, settings_flags
from relaycore.cli.output import print_field, print_json, warn
from relaycore.cli.processes import attached_relay
from relaycore.cli.sending import connection_options_for
from relaycore.codex.configuration import configuration
from relaycore.codex.program import CodexProgram
from relaycore.config.routing.environment import codex_home
from relaycore.config.routing.routes import DEFAULT_DEEPSEEK_MODEL
from relaycore.core.wire.errors import RelayError, SettingError
from relaycore.setup.codex.relay_config import CodexOverrides
from relaycore.setup.doctor import Check, check_balance, check_live, setup_checks
from relaycore.setup.upstreams.probe import Probe
from storage import StorageError


@click.command()
@click.option("--live", is_flag=True, help="Also run a task on the real service. This spends tokens.")
@click.option(
    "--model", default=DEFAULT_DEEPSEEK_MODEL, show_default=True, help="The model for --live, as Codex names it."
)
@json_flag
@settings_flags
def doctor(live: bool, model: str, as_json: bool) -> None:
    """Check Codex, its providers, keys, upstreams, the port, routes, the state folder and mitmproxy's options."""
    settings = chosen_settings()
    checks: list[Check] = []
    relay_config = CodexOverrides(settings, {}, "")
    with suppress(SettingError, OSError):  # `check_codex` reports it.
        relay_config.configuration = configuration(codex_home())
        relay_config.login = CodexProgram().login()
    # Channels borrow the keys of Codex's providers, as in `relaycore codex`. The checks and --live both need them.
    os.environ.update(borrowed := relay_config.keys_for_channels())

    def run(name: str, group: Iterator[Check]) -> None:
        try:
            for check in group:
                report(check)
        except (SettingError, RelayError, StorageError, OSError) as error:
            report(Check(name, False, str(error)))

    def report(check: Check) -> None:
        checks.append(check)
        if not as_json:
            label, colour = ("ok", "green") if check.ok else ("PROBLEM", "red")
            print_field(label, f"{check.name}: {check.detail}", colour, 0)

    for name, group in setup_checks(relay_config, borrowed).items():
        run(name, group)
    if live:
        probe = Probe(settings, model, connection_options_for(settings))
        warn(f"--live now spends tokens on {probe.destination}: one small task, then {probe.cost_ahead(())}.")
        run("balance", check_balance(settings, probe.destination.channel))
        run("live", check_live(settings, probe, attached_relay(settings.home, settings_arguments())))
    if as_json:
        print_json([check._asdict() for check in checks])
    sys.exit(not all(check.ok for check in checks))
