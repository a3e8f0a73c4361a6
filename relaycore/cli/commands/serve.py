import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import click

from relaycore.cli.common import chosen_settings, settings_flags
from relaycore.cli.log_file import LogFile
from relaycore.cli.pointers import print_pointers
from relaycore.cli.running import why_taken
from relaycore.mitm import launch, output


@click.command()
@click.option("-p", "--port", type=click.IntRange(0, 65535), help="Default: 8787. 0 picks a free one.")
@click.option("-w", "--save", metavar="FILE", help="Save every flow to a dump, with keys redacted.")
@click.option("--log", type=Path, metavar="FILE", help="Write output here, keeping the last 1 to 2 MiB.")
@click.option("--attached", is_flag=True, hidden=True, help="Stop when standard input closes.")
@settings_flags
def serve(port: int | None = None, save: str | None = None, log: Path | None = None, attached: bool = False) -> None:
    """Start a relay that stays running, and print how to point Codex at it."""
    if log:
        output.print_to(LogFile(log).write)
    output.survive_failed_prints()
    settings = chosen_settings(*([f"save_stream_file={save}"] if save else []))
    if not attached:
        for mode, host, wanted in launch.listeners_of(settings, port):
            if wanted and mode in ("reverse", "regular", "upstream") and (problem := why_taken(host, wanted)):
                raise click.ClickException(problem)

    def announce(listeners: list[launch.Listener], stop: Callable[[], None]) -> None:
        for mode, host, bound in listeners:
            click.echo(f"relaycore listens on {host}:{bound} ({mode})")
        if attached:
            threading.Thread(target=_stop_with_parent, args=(stop,), daemon=True).start()
        else:
            print_pointers(settings, listeners)

    launch.serve(settings, launch.modes_of(settings, port), announce)


def _stop_with_parent(stop: Callable[[], None]) -> None:
    """The pipe closes however the parent ends, even by `kill -9`."""
    os.read(sys.stdin.fileno(), 1)
    stop()
