import sys

import click

from relaycore.cli.common import chosen_settings, json_flag, settings_flags
from relaycore.cli.output import print_json, print_line, print_yaml, warn
from relaycore.cli.sending import connection_options_for
from relaycore.cli.settings_diff import show_changes
from relaycore.core.wire.text import printable
from relaycore.setup.upstreams.probe import Probe
from relaycore.setup.upstreams.trials import TrialResult


@click.command()
@click.argument("model")
@click.option("--save", is_flag=True, help="Write what was found into the channel's profile.")
@click.option("--dry-run", is_flag=True, help="Only say what it would spend.")
@json_flag
@settings_flags
def probe(model: str, save: bool, dry_run: bool, as_json: bool) -> None:
    """Try on MODEL what Codex needs, in a few small requests. This spends tokens; --json is safe to publish."""
    settings = chosen_settings()
    run = Probe(settings, model, connection_options_for(settings))
    run.check_key()
    warn(f"The probe spends tokens on {run.destination}: {run.cost_ahead(settings.prices)}.")
    if dry_run:
        return
    for result in run.run():
        if not as_json:
            _print_row(result)
    if as_json:
        print_json(run.report())
    warn("It took {requests} requests, {input_tokens:,} input and {output_tokens:,} output tokens.".format(**run.spent))
    if run.change and save:
        changes = run.as_changes()
        changes.write()
        show_changes(changes, err=as_json)
    elif run.change and not as_json:
        print_yaml(run.change, "With --save, the model's profile gets these lines:")
    print_line(run.conclusion(save), err=as_json)
    sys.exit(any(result.is_problem for result in run.results))


def _print_row(result: TrialResult) -> None:
    """Print one trial as soon as it ends, since a model that thinks takes its time."""
    colour = {"yes": "green", "no": None}.get(result.verdict, "yellow")
    styled = click.style(f"{result.verdict:<8}", fg="red" if result.is_problem else colour)
    click.echo(f"{result.name:<18} {styled} {printable(result.text)}")
