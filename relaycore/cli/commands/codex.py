import sys

import click

from relaycore.cli import imports
from relaycore.cli.common import settings_arguments
from relaycore.cli.processes import ChildRelay, run_in_foreground
from relaycore.codex.program import HELP, LOGIN, MODELS, CodexArguments, CodexProgram


class _PassThrough(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["arguments"] = args
        return []


@click.command(cls=_PassThrough)
def codex(arguments: list[str]) -> None:
    """Run Codex through a relay of its own. Every argument is Codex's; relaycore's flags go before `codex`."""
    program = CodexProgram()
    usage = program.ask(HELP).stdout
    given = CodexArguments.read(arguments, usage)
    if given.needs_relay:
        # The relay takes longest to start, so it does that beside everything else, the imports included.
        with ChildRelay(settings_arguments()) as relay:
            program.ask_ahead(LOGIN, MODELS)
            with imports.without_collection():
                from relaycore.cli.launcher import run_relayed
            status = run_relayed(program, given, relay, has_daemon="--no-daemon" in usage)
    else:
        if given.runs_elsewhere:
            _warn_unless_installed()
        status = run_in_foreground(program.command(arguments))
    sys.exit(status if status >= 0 else 128 - status)


def _warn_unless_installed() -> None:
    from relaycore.codex.configuration import Installation
    from relaycore.config.routing.environment import codex_home

    if not Installation.load(codex_home()):
        message = "relaycore: these turns run on a server of Codex's and are NOT relayed; see `relaycore install`."
        click.echo(message, err=True)
