import click

from relaycore.cli.common import chosen_settings, settings_flags
from relaycore.cli.output import warn
from relaycore.cli.settings_diff import show_changes, show_threads
from relaycore.setup.upstreams.removal import Removal


@click.command()
@click.argument("name")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@settings_flags
def remove(name: str, yes: bool, dry_run: bool) -> None:
    """Remove the channel NAME, with its routes, budgets and lessons, and the profile that `add` wrote."""
    removal = Removal(chosen_settings(), name)
    show_changes(removal.changes)
    if count := len(removal.lessons):
        click.echo("Its lesson is forgotten." if count == 1 else f"Its {count} lessons are forgotten.")
    show_threads(removal.threads)
    warn(*removal.notes)
    if dry_run:
        return
    if not yes:
        click.confirm("Go ahead?", abort=True)
    removal.carry_out()
    click.echo("Removed. A running relay follows within 10 seconds; Codex lists the models until it starts again.")
