import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

import click

from relaycore.cli.common import chosen_settings, json_flag, settings_arguments, settings_flags
from relaycore.cli.output import print_field, print_json, warn
from relaycore.cli.processes import attached_relay
from relaycore.cli.sending import dialling_for
from relaycore.config.models import RoutedModels
from relaycore.config.routing.routes import DEFAULT_DEEPSEEK_MODEL
from relaycore.core.wire.errors import RelayError, SettingError
from relaycore.mitm import launch
from relaycore.mitm.options import harmful_options
from relaycore.setup.codex.installed import codex_home, configuration
from relaycore.setup.codex.program import CodexProgram
from relaycore.setup.codex.relay_config import RelayConfig
from relaycore.setup.doctor import (
    Check,
    check_balance,
    check_budgets,
    check_channels,
    check_codex,
    check_live,
    check_mitmproxy,
    check_ports,
    check_routes,
    check_state,
)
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
    relay_config = RelayConfig(settings, {}, "")
    with suppress(SettingError, OSError):  # `check_codex` reports it.
        relay_config.configuration = configuration(codex_home())
        relay_config.login = CodexProgram().login()
    # As `relaycore codex` does, for the checks and for the relay that --live starts.
    os.environ.update(borrowed := relay_config.keys_for_channels())

    def run(name: str, group: Callable[[], Iterator[Check]]) -> None:
        try:
            for check in group():
                report(check)
        except (SettingError, RelayError, StorageError, OSError) as error:
            report(Check(name, False, str(error)))

    def report(check: Check) -> None:
        checks.append(check)
        if not as_json:
            print_field(
                "ok" if check.ok else "PROBLEM", f"{check.name}: {check.detail}", "green" if check.ok else "red", 0
            )

    run("codex", lambda: check_codex(relay_config.login))
    run("routes", lambda: check_routes(settings))
    run("budgets", lambda: check_budgets(settings))
    run("channels", lambda: check_channels(settings, dialling_for(settings), relay_config, borrowed))
    run("port", lambda: check_ports(lambda: [listener[1:] for listener in launch.listeners_of(settings)]))
    run("state", lambda: check_state(settings))
    run("mitmproxy", lambda: check_mitmproxy(launch.check_options(settings), harmful_options))
    if live:
        probe = Probe(RoutedModels.with_lessons(settings).get(model), dialling_for(settings))
        warn(f"--live now spends tokens on {probe.destination}: one small task, then {probe.cost_ahead(())}.")
        run("balance", lambda: check_balance(probe.destination.channel, dialling_for(settings)))
        run("live", lambda: check_live(settings, probe, attached_relay(settings.home, settings_arguments())))
    if as_json:
        print_json([check._asdict() for check in checks])
    sys.exit(not all(check.ok for check in checks))
