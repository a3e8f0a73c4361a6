import shutil
import sys
import time
from contextlib import suppress
from itertools import batched
from pathlib import Path

import click

from relaycore import shell
from relaycore.cli.common import CommandError, chosen_settings, settings_arguments, settings_flags, without_passwords
from relaycore.cli.output import print_line, warn
from relaycore.codex import no_proxy
from relaycore.codex.configuration import RESTART_CODEX, Installation, configuration
from relaycore.codex.program import CodexProgram
from relaycore.codex.toml_files import as_toml
from relaycore.config.routing.environment import codex_home, dotenv_path
from relaycore.config.settings import Settings
from relaycore.core.wire.text import printable
from relaycore.debug.sources.threads import list_threads
from relaycore.files import make_private_folder
from relaycore.mitm import launch
from relaycore.setup.codex.plan import InstallPlan
from relaycore.setup.codex.relay_config import OWN_PROVIDER, CodexOverrides
from relaycore.setup.codex.running import RunningRelay, relay_at, why_taken
from relaycore.setup.codex.service import ServiceError, ServiceManager, service_manager, service_variables

_LOG = Path("logs/service.log")
_START_SECONDS = 120 if sys.platform == "win32" else 30  # Windows scans each new module for viruses.


@click.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@click.option("--no-service", is_flag=True, help="Use a relay that you start yourself.")
@click.option("-p", "--port", type=click.IntRange(1, 65535), help="Default: 8787.")
@settings_flags
def install(yes: bool, dry_run: bool, no_service: bool, port: int | None) -> None:
    """Start the relay at log-in, and point Codex's providers at it. `relaycore uninstall` undoes it."""
    settings, program, home = chosen_settings(), CodexProgram(), codex_home()
    earlier = Installation.load(home)
    host, port = _address(settings, port, earlier)
    running, manager = relay_at(host, port), None if no_service else service_manager()
    if not running and (problem := why_taken(host, port)):
        raise click.ClickException(printable(problem))
    if running and manager and running.home != settings.home and not manager.runs_with(str(running.home)):
        problem = f"A relay with the state folder {running.home} has port {port}. Stop it, or give --no-service."
        raise click.ClickException(printable(problem))

    relay_config = CodexOverrides(settings, configuration(home), program.login())
    warnings = relay_config.warnings() + relay_config.look_up_workspace(program)
    # A relay that the user runs looks for the providers in its own state folder.
    state = running.home if running and not manager else settings.home
    record = Installation(state=state, host=host, port=port, login=relay_config.login)
    has_own_threads = any(thread.provider == OWN_PROVIDER for thread in list_threads(home))
    plan = InstallPlan(home, record, program, relay_config, has_own_threads)
    command = _serve_command(settings, port)
    unit = _service_text(manager, command, relay_config) if manager else ""

    is_new = _show(plan, manager, unit, command)
    warn(*warnings)
    if dry_run:
        return
    if is_new and not yes:
        click.confirm("Go ahead?", abort=True)
    if manager:
        _start_service(manager, unit, record)
        if running and manager.read() and relay_at(host, port) == running:
            warn(f"A relay that you started (process {running.pid}) has the port. Stop it, and the service takes over.")
    if not (running := relay_at(host, port)) or running.home != state:
        warn(f"No relay answers on {host}:{port}, so Codex's configuration is not changed. Keep this running:")
        warn(f"  {_shown(command)}")
        warn(f"Then run this command again{', with --no-service' if manager else ''}.")
        sys.exit(1)
    plan.write()
    if earlier and earlier.folder(home) != record.folder(home):
        shutil.rmtree(earlier.folder(home), ignore_errors=True)
    _warn_of_keys(running, relay_config)
    if manager and manager.advice:
        click.echo(manager.advice)
    click.echo(f"Codex now goes through the relay on {host}:{port}. {RESTART_CODEX}")


def _address(settings: Settings, port: int | None, earlier: Installation | None) -> tuple[str, int]:
    if port is None and earlier and settings.mitmproxy.keys().isdisjoint(("listen_port", "mode")):
        port = earlier.port
    for mode, host, bound in launch.listeners_of(settings, port):
        if mode == "reverse" and bound:
            return host, bound
    raise CommandError("Codex needs a relay in reverse mode on a fixed port; give one with --port.")


def _serve_command(settings: Settings, port: int) -> list[str]:
    """Return the service's command, with every setting spelled out: it lacks this shell's variables and folder."""
    from_shell = [
        f"{name}={value}"
        for name, value in settings.options.by_name().items()
        if settings.sources.get(name, "").startswith("$")
    ]
    words = []
    for flag, value in batched(settings_arguments(*from_shell), 2):
        if not value.startswith("relay_home="):
            words += [flag, str(Path(value).absolute()) if flag == "--conf" else value]
    modes = launch.modes_of(settings)
    has_port = "mode" in settings.mitmproxy and any(mode.endswith((f"@{port}", f":{port}")) for mode in modes)
    address = [] if has_port else ["--port", str(port)]
    return [sys.executable, "-P", "-m", "relaycore", "serve", "--home", str(settings.home), *address, *words]


def _shown(command: list[str]) -> str:
    return shell.join(["relaycore", *map(without_passwords, command[command.index("serve") :])])


def _service_text(manager: ServiceManager, command: list[str], relay_config: CodexOverrides) -> str:
    settings = relay_config.settings
    redactor = settings.keys.redactor()
    if any(without_passwords(word) != word or redactor.text(word) != word for word in command):
        raise CommandError("A setting given with --set holds a password or a key. Move it to mitm.conf.")
    for channel in settings.router.channels.values():
        if channel.key_file and not Path(channel.key_file).expanduser().is_absolute():
            raise CommandError(
                f"A service starts in another folder, so channel {channel.name} needs a full key_file path."
            )
    log = settings.home / _LOG
    return manager.text([*command, "--log", str(log)], service_variables(relay_config), log)


def _show(plan: InstallPlan, manager: ServiceManager | None, unit: str, command: list[str]) -> bool:
    """Print what would change, and return whether anything would. Other lines may hold secrets, and are left out."""
    for path in plan.edits:
        print_line(f"In {path}:")
        for change in plan.record.files[path.name].changes:
            was = f"   (was {change.old})" if change.old else ""
            print_line(f"  {'.'.join(change.key)} = {as_toml(change.new)}{was}")
    if plan.adds_direct_line:
        print_line(f"In {dotenv_path()}, so that no proxy comes between Codex and the relay:")
        print_line(f"  {no_proxy.direct_line(plan.direct_host)}")
    has_new_unit = bool(manager and manager.read() != unit)
    if manager and has_new_unit:
        print_line(f"{manager.path} has {manager.name} run this at log-in:")
    elif not manager:
        click.echo("No service is set up, so keep this running yourself:")
    if has_new_unit or not manager:
        print_line(f"  {_shown(command)}")
    if not (is_new := has_new_unit or plan.adds_direct_line or bool(plan.edits)):
        click.echo("Codex's configuration needs no change.")
    return is_new


def _start_service(manager: ServiceManager, unit: str, record: Installation) -> None:
    """Start the service. If no relay answers, put it back as it was, since Codex may be using it."""
    before = manager.read()
    make_private_folder(record.state / _LOG.parent)
    manager.write(unit)
    try:
        manager.restart()  # Even if the service is unchanged, so that it reads the settings again.
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            if relay_at(record.host, record.port):
                return
            time.sleep(0.1)
        warn(f"The service did not answer in {_START_SECONDS} seconds; see {record.state / _LOG}.")
    except ServiceError as error:
        warn(f"The relay will not start at log-in: {error}")
    with suppress(ServiceError):
        if before:
            manager.write(before)
            manager.restart()
        else:
            manager.remove()


def _warn_of_keys(running: RunningRelay, relay_config: CodexOverrides) -> None:
    own = relay_config.chosen_channel
    for channel in relay_config.settings.channels_in_use():
        if channel.name in running.missing_keys and not (own and own.name == channel.name):
            warn(
                f"The relay has no {running.missing_keys[channel.name]} for channel {channel.name}: a service has no "
                f"shell variables. Set it in {dotenv_path()}, or give the channel key_file= or key_command=."
            )
