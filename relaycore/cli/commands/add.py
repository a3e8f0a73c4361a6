import re
from pathlib import Path

import click

from relaycore import shell
from relaycore.cli.commands.models import print_models
from relaycore.cli.common import CommandError, chosen_settings, settings_flags
from relaycore.cli.output import print_line, warn
from relaycore.cli.sending import connection_options_for
from relaycore.cli.settings_diff import show_changes, show_threads
from relaycore.codex.configuration import Installation
from relaycore.config.models import RoutedModel, RoutedModels
from relaycore.config.routing.environment import codex_home
from relaycore.config.settings import Settings
from relaycore.setup.upstreams.addition import AddArguments, Addition
from relaycore.setup.upstreams.removal import mark_threads_lost

_SMALL_CONTEXT = 16_384


@click.command()
@click.argument("name")
@click.option("--url", help="The server's address, if NAME is not a built-in vendor.")
@click.option("--key-env", metavar="VAR", help="The variable that holds the key.")
@click.option("--key-file", metavar="FILE", help="Or a file whose first line is the key.")
@click.option("--key-command", metavar="COMMAND", help="Or a command that prints it.")
@click.option("-m", "--model", "models", metavar="GLOB", multiple=True, help="Add these; default: all of a short list.")
@click.option("--drop", "dropped", metavar="GLOB", multiple=True, help="Take these models off the channel.")
@click.option("--context", type=click.IntRange(256, 10**8), metavar="TOKENS", help="The models' context size.")
@click.option("--kind", metavar="PROFILE", help="The profile to start from; default: found out.")
@click.option("--api", type=click.Choice(["responses", "chat", "messages"]), help="The protocol; default: found out.")
@click.option("--header", "headers", metavar="NAME:VALUE", multiple=True, help="Send it with every request.")
@click.option("--proxy", metavar="URL", help="Reach the server through it, or directly with `none`.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only show what would be written.")
@settings_flags
def add(
    name: str,
    models: list[str],
    dropped: list[str],
    context: int | None,
    headers: list[str],
    yes: bool,
    dry_run: bool,
    **given: str | None,
) -> None:
    """Add an upstream and its models, or change the channel NAME. It spends no tokens, and stores no key."""
    settings = chosen_settings()
    arguments = AddArguments(name, _fields(name, given), headers, models, context, dropped)
    addition = Addition(settings, connection_options_for(settings), arguments)
    changes = addition.changes
    routed = RoutedModels(changes.router())
    added = [routed.get(slug) for slug, _ in addition.models]
    print_models(added, settings.prices)
    show_changes(changes)
    show_threads(addition.threads)
    warn(*addition.notes, *_notes(settings, added))
    if not changes.files:
        click.echo("These are routed already, so nothing is written.")
    elif not dry_run:
        if not yes:
            click.confirm("Go ahead?", abort=True)
        if dropped:
            mark_threads_lost(changes, name)
        changes.write()
        RoutedModels(routed.router, home=settings.home).listed()  # Caches the models' context sizes on disk.
        if not addition.is_new:
            click.echo("Changed. A running relay follows at once; Codex reads the models when it starts.")
            return
        how = "Restart Codex" if Installation.load(codex_home()) else "Run `relaycore codex`"
        probe = f"relaycore probe {shell.quote(added[0].slug)}"
        print_line(f"Added. {how} to find them under /model. `{probe}` tests one.")


def _fields(name: str, given: dict[str, str | None]) -> dict[str, str]:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise CommandError("NAME has only letters, digits, dots, dashes and underscores; an address goes in --url.")
    fields = {field: value.strip() for field, value in given.items() if value is not None}
    if empty := [field for field, value in fields.items() if not value]:
        raise CommandError(f"--{empty[0].replace('_', '-')} is empty.")
    if "@" in fields.get("proxy", ""):
        raise CommandError("A proxy's password would be stored; put that proxy in HTTPS_PROXY.")
    if "url" in fields:
        fields["url"] = re.sub(r"/models/?(?=\?|$)", "", fields["url"])
    if "key_file" in fields and not fields["key_file"].startswith("~"):
        fields["key_file"] = str(Path(fields["key_file"]).absolute())  # The relay starts in other folders.
    return fields


def _notes(settings: Settings, added: list[RoutedModel]) -> list[str]:
    notes = [
        f"--set {option} takes the place of that list in mitm.conf, so leave it out to use these models."
        for option in ("relay_channel", "relay_route")
        if settings.sources.get(option) == "--set"
    ]
    if small := [model.slug for model in added if model.context and model.context < _SMALL_CONTEXT]:
        notes.append(f"Codex's own prompt will fill most of the context of {', '.join(small)}; raise it if you can.")
    if added and added[0].destinations[0].channel.key_variables and Installation.load(codex_home()):
        notes.append("A relay that runs as a service has no shell variables; it needs --key-file or --key-command.")
    return notes
