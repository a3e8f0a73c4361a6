import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click
import tomlkit

from relaycore.cli.common import settings_despite_errors, settings_flags
from relaycore.cli.output import print_line, warn
from relaycore.cli.table import print_table
from relaycore.codex import toml_files
from relaycore.codex.configuration import (
    BUILT_IN_PROVIDER,
    RECORD_NAME,
    RESTART_CODEX,
    Installation,
    InstalledEdits,
    configuration,
    folder_for,
)
from relaycore.codex.no_proxy import Dotenv, DotenvBefore
from relaycore.config.routing import providers
from relaycore.config.routing.environment import codex_home
from relaycore.config.settings import Settings
from relaycore.debug.rescue.upstream import judged_threads
from relaycore.files import remove_drafts, remove_file, replace_file
from relaycore.setup.codex.plan import EFFORT_KEY, MODEL_KEYS, config_files
from relaycore.setup.codex.relay_config import OWN_PROVIDER, CodexOverrides
from relaycore.setup.codex.service import ServiceError, service_manager


@click.command()
@click.option("-y", "--yes", is_flag=True, hidden=True, expose_value=False)
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@settings_flags
def uninstall(dry_run: bool) -> None:
    """Point Codex back where it was, and remove the service. Your later edits stay, and so does the session log."""
    home = codex_home()
    record = Installation.load(home)
    settings, problem = settings_despite_errors()  # Settings that no longer load are one reason to uninstall.
    if problem:
        warn(f"The settings are not used: {problem}")
    state = record.state if record else settings.home
    if record:
        for path in config_files(home):
            _restore(path, record, settings, dry_run)
        dotenv, before = Dotenv(), record.dotenv or DotenvBefore()
        if (text := dotenv.original_text(before)) != dotenv.text:
            _put_back(dotenv.path, text, before.existed, dry_run)
        _list_threads(home, record, settings)
    else:
        print_line(f"relaycore is not installed in {home}.")

    folder = folder_for(state, home)
    others = [one for one in providers.folder_in(state).glob("*") if one != folder]
    manager, status = service_manager(), 0
    is_ours = manager and manager.runs_with(str(state))
    if manager and is_ours and others:
        click.echo("The service stays, since another Codex home uses it.")
    elif manager and is_ours:
        print_line(f"{'Would remove' if dry_run else 'Removing'} {manager.path}.")
        try:
            if not dry_run:
                manager.remove()
        except ServiceError as error:
            warn(f"The relay may run until you log out: {error}")
            status = 1
    if not dry_run:
        shutil.rmtree(folder, ignore_errors=True)
        remove_drafts(home / RECORD_NAME)
        remove_file(home / RECORD_NAME)  # Last, so that a run that is killed can be repeated.
        if record:
            click.echo(f"Codex no longer goes through the relay. {RESTART_CODEX}")
    sys.exit(status)


def _restore(path: Path, record: Installation, settings: Settings, dry_run: bool) -> None:
    done, profile = record.files.get(path.name, InstalledEdits()), path.name.removesuffix("config.toml").rstrip(".")
    relay_config = CodexOverrides(settings, configuration(path.parent, profile), "key")
    text = toml_files.edited(record.original_text(path), path, partial(_reset_models, done, record, relay_config))
    text = done.layout.restored(text)  # Gives the original bytes if only the model had changed.
    if not dry_run:
        remove_drafts(path)
    if text != toml_files.read_text(path):
        _put_back(path, text, done.existed, dry_run)


def _put_back(path: Path, text: str, existed: bool, dry_run: bool) -> None:
    print_line(f"{'Would restore' if dry_run else 'Restoring'} {path}.")
    if dry_run:
        return
    if text.strip() or existed:
        replace_file(path, text.encode(errors="surrogateescape"))
    else:
        remove_file(path.resolve())


def _reset_models(done: InstalledEdits, record: Installation, relay_config: CodexOverrides, document: Any) -> None:
    for name in MODEL_KEYS:
        model, written = document.get(name), done.model_choice.get(name)
        if not isinstance(model, str) or not _needs_relay(model, relay_config.chosen, record, relay_config):
            continue
        before = str(tomlkit.value(written)) if written else None
        if before == model:
            warn(f'{name} = "{model}" was there before `install`, and stays. It may need a relay.')
            continue
        is_usable = before and not _needs_relay(before, relay_config.chosen, record, relay_config)
        toml_files.put_back(document, name, written if is_usable else None)
        outcome = before if is_usable else "left to Codex"
        print_line(f"{model} needs the relay, so {name} is {outcome} again.")
        if name == "model" and EFFORT_KEY in document:  # Codex saves the two together.
            toml_files.put_back(document, EFFORT_KEY, done.model_choice.get(EFFORT_KEY))


def _needs_relay(model: str, provider: str, record: Installation, relay_config: CodexOverrides) -> bool:
    """Whether a model works only through the relay, because the provider itself does not serve it by that name."""
    router = relay_config.settings.router
    if model not in record.routed_models and (model in record.own_models or not router.route_for(model)):
        return False
    if not (own := relay_config.providers.get(provider)):
        return True
    destination = router.destinations(model, router.channel_for(own))[0]
    is_known_there = router.route_for(model) and destination.channel.url == own.url and destination.model == model
    return not is_known_there


def _list_threads(home: Path, record: Installation, settings: Settings) -> None:
    relay_config = CodexOverrides(settings, configuration(home), "key")
    found, verdicts = judged_threads(settings, home)
    stranded = [
        thread
        for thread in found
        if thread.provider == OWN_PROVIDER
        or verdicts.get(thread.id, {}).get("refused")
        or (thread.model and _needs_relay(thread.model, thread.provider or BUILT_IN_PROVIDER, record, relay_config))
    ]
    if stranded:
        click.echo("These threads need `relaycore codex`, or `relaycore rescue THREAD --model MODEL`:")
        print_table(("thread", "model", "title"), ((one.id, one.model, one.title) for one in stranded))
    if len(verdicts) < len(found):
        click.echo("Older threads were judged only by their last model; `relaycore threads --all` reads them whole.")
