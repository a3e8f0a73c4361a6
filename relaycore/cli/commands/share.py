import sys
from pathlib import Path

import click

from relaycore.cli import sources
from relaycore.cli.common import chosen_settings
from relaycore.cli.output import print_line, warn, write_json
from relaycore.debug.tools import share as sharing


@click.command()
@sources.source_flags
@click.option("-o", "--output", type=Path, required=True, metavar="OUT", help="Where the copy goes.")
@click.option("--keep", multiple=True, metavar="WORD", help="A name or value that is not private. Repeatable.")
def share(selection: sources.Selection, output: Path, keep: tuple[str, ...]) -> None:
    """Write a copy for a bug report. All but its structure and the API's own words is replaced."""
    request = sources.load_one(chosen_settings(), selection).require_body()
    document, is_faithful = sharing.share(request.exchange, request.replay_target().target, keep)
    write_json(output, document)
    print_line(f"Wrote {output}. It keeps the request's structure and the API's own words: read it first.")
    if error := document["relaycore"].get("error"):
        print_line(f"The error reads: {error['message']}")
        click.echo("If a name that matters was replaced, and is not private, add --keep NAME.")
    if not is_faithful:
        warn("The copy does not have the same findings as the original: some depend on what was replaced.")
        sys.exit(1)
