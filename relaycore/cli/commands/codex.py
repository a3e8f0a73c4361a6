import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from relaycore.cli.attached import Attached, attached_relay
from relaycore.cli.common import chosen_settings, settings_arguments, without_passwords
from relaycore.cli.failure import Failure
from relaycore.cli.output import warn, write_json
from relaycore.codex import direct, installation, overrides
from relaycore.codex.arguments import Arguments
from relaycore.codex.catalog import with_routed_models
from relaycore.codex.installed import BUILT_IN_PROVIDER, InstalledCodex, check_arguments, configuration
from relaycore.codex.pointing import OWN_PROVIDER, Pointing
from relaycore.models import RoutedModels
from relaycore.routing import providers
from relaycore.routing.environment import relay_environment
from relaycore.routing.keys import Keys
from relaycore.routing.routes import DEFAULT_DEEPSEEK_MODEL
from relaycore.sources.codex_home import THREAD_ID
from relaycore.sources.threads import Thread, list_threads
from relaycore.wire.items import Json

_SHOWN_WARNINGS = 3


class _PassThrough(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["arguments"] = args
        return []


@click.command(cls=_PassThrough)
def codex(arguments: list[str]) -> None:
    """Run Codex through a relay of its own. Every argument is Codex's; relaycore's flags go before `codex`."""
    installed = InstalledCodex()
    given = Arguments.read(arguments, installed.usage)
    if given.needs_relay:
        status = _run_relayed(installed, given)
    else:
        if given.runs_elsewhere and not installation.load(installed.home):
            warn("relaycore: these turns run on a server of Codex's and are NOT relayed; see `relaycore install`.")
        status = _run_in_foreground([installed.program, *arguments])
    sys.exit(status if status >= 0 else 128 - status)


def _run_relayed(installed: InstalledCodex, given: Arguments) -> int:
    if problem := direct.proxy_problem("127.0.0.1", overrides.environment()):
        raise Failure(problem)
    settings = chosen_settings()
    own_profile = overrides.PROFILE if given.takes_profile and not given.has("--profile") else None
    chosen = configuration(installed.home, given.options.get("--profile", own_profile), given.overrides)
    pointing = Pointing(settings, chosen, installed.login(reads_variable=given.command in ("exec", "review")))
    warnings = pointing.warnings()
    if given.has("--oss"):
        warnings.append("relaycore: --oss is NOT relayed; route the model to a channel of kind ollama or lmstudio.")
    warnings += pointing.look_up_workspace(installed.program, given.settings)
    environment = pointing.keys_for_channels() | {providers.VARIABLE: providers.as_text(pointing.providers.values())}
    warnings += _missing_key(pointing, environment)
    for line in warnings:
        warn(line)

    with (
        tempfile.TemporaryDirectory(prefix="relaycore-") as folder,
        attached_relay(settings.home, settings_arguments(), environment) as relay,
    ):
        catalog = Path(folder, "catalog.json")
        models = installed.models(chosen)
        write_json(catalog, with_routed_models(models, RoutedModels.of(settings), as_default=not pointing.has_gpt))
        values = pointing.values(relay.origin, catalog)
        if provider := _provider_to_resume(installed.home, given, pointing):
            values["model_provider",] = provider
        command = [installed.program, *overrides.flags(values, given.settings)]
        command += ["--profile", own_profile] if own_profile else []
        if given.is_interactive and "--no-daemon" in installed.usage and not given.has("--no-daemon"):
            command.append("--no-daemon")
        status = _run_in_foreground([*command, *given.words])

    # The interactive Codex has covered what was printed before it.
    for line in (*warnings * given.is_interactive, *_last_warnings(relay)):
        warn(line)
    if given.is_interactive and (hint := _resume_command(given, relay.thread)):
        warn("To continue through the relay, run:")
        warn(f"  {hint}")
    return status


def _missing_key(pointing: Pointing, environment: Json) -> list[str]:
    if pointing.chosen != OWN_PROVIDER or pointing.login:
        return []
    routed = RoutedModels.of(pointing.settings)
    channel = next(iter(routed.listed()), routed.get(DEFAULT_DEEPSEEK_MODEL)).destinations[0].channel
    if channel.key_source and not Keys([channel], relay_environment() | environment).has_key(channel):
        return [f"relaycore: {channel.key_source} is not set, and Codex has no login; no model will answer."]
    return []


def _provider_to_resume(home: Path, given: Arguments, pointing: Pointing) -> str | None:
    """`exec resume` refuses or skips a thread of any provider but the configured one, which a login changes."""
    if given.positional[:2] != ["exec", "resume"] or any("model_provider" in one for one in given.overrides):
        return None
    thread: Thread | None
    if given.has("--last"):
        ours = (BUILT_IN_PROVIDER, OWN_PROVIDER) if pointing.chosen == BUILT_IN_PROVIDER else ()
        folder = Path(given.options.get("--cd", ".")).resolve()
        listed = (one for one in list_threads(home) if one.provider in ours and "archived_sessions" not in one.file)
        thread = (
            next((one for one in listed if given.has("--all") or Path(one.folder) == folder), None) if ours else None
        )
    else:
        thread = next(iter(list_threads(home, filter(THREAD_ID.fullmatch, given.positional[2:3]))), None)
    known = (*pointing.tables, OWN_PROVIDER, BUILT_IN_PROVIDER)
    return thread.provider if thread and thread.provider in known else None


def _last_warnings(relay: Attached) -> list[str]:
    lines = [f"relaycore: {line}" for line in relay.warnings]
    return lines[-_SHOWN_WARNINGS:] + [f"relaycore: more in {relay.log}"] * (len(lines) > _SHOWN_WARNINGS)


def _resume_command(given: Arguments, thread: str) -> str:
    """The command that Codex prints would bypass the relay."""
    named = given.positional[1:2] if given.command == "resume" else []
    if not (thread or given.command):
        return ""
    profile = ["--profile", given.options["--profile"]] if given.has("--profile") else []
    target = [thread] if thread else named or ["--last"] * given.has("--last")
    return shlex.join(
        ["relaycore", *map(without_passwords, settings_arguments()), "codex", *profile, "resume", *target]
    )


def _run_in_foreground(command: list[str]) -> int:
    check_arguments(command[0], command[1:])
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
