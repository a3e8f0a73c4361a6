import sys
from pathlib import Path

import click

from relaycore.cli import sources
from relaycore.cli.common import chosen_settings
from relaycore.cli.output import warn, write_json
from relaycore.debug import share as sharing
from relaycore.wire.text import printable


@click.command()
@sources.source_flags
@click.option("-o", "--output", type=Path, required=True, metavar="OUT", help="Where the copy goes.")
def share(source: str | None, channel: str | None, model: str | None, flow: int | None, output: Path) -> None:
    """Write a copy for a bug report, with text, paths, images and identifiers replaced."""
    settings = chosen_settings()
    exchange = sources.load_one(settings, source, flow)
    document, is_faithful = sharing.share(exchange, sources.replay_target(settings, exchange, channel, model).target)
    write_json(output, document)
    click.echo(printable(f"Wrote {output}. Model names, field names and the error's wording are kept: read it first."))
    if not is_faithful:
        warn("The copy does not have the same findings as the original: some depend on what was replaced.")
        sys.exit(1)
