import json
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click

from relaycore.cli import imports
from relaycore.cli.common import chosen_settings, settings_flags
from relaycore.cli.processes import LogFile, RelayReport

with imports.without_collection(), imports.without_unused_extras():
    from relaycore.cli.serving import check_ports_are_free, print_codex_setup
    from relaycore.mitm import launch, process


@click.command()
@click.option("-p", "--port", type=click.IntRange(0, 65535), help="Default: 8787. 0 picks a free one.")
@click.option("-w", "--save", metavar="FILE", help="Save every flow to a dump, with keys redacted.")
@click.option("--log", type=Path, metavar="FILE", help="Write output here, keeping the last 1 to 2 MiB.")
@click.option("--attached", type=int, hidden=True, help="The parent's listening socket.")
@click.option("--until-input-ends", is_flag=True, hidden=True, help="How the service is stopped on Windows.")
@settings_flags
def serve(port: int | None, save: str | None, log: Path | None, attached: int | None, until_input_ends: bool) -> None:
    """Start a relay that stays running, and print how to point Codex at it."""
    if log:
        process.print_to(LogFile(log).write)
    process.survive_failed_prints()
    if attached is not None:
        _serve_parent(attached)
        return
    settings = chosen_settings(*([f"save_stream_file={save}"] if save else []))
    check_ports_are_free(settings, port)

    def announce(listeners: list[launch.Listener], stop: Callable[[], None]) -> None:
        _print_listeners(listeners)
        print_codex_setup(settings, listeners)
        if until_input_ends:
            _stop_when_input_ends(stop)

    launch.serve(settings, launch.modes_of(settings, port), announce)


class _ParentLogHandler(logging.Handler):
    """Sends reports to the parent process on standard output. All other output then goes to standard error."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("[%(asctime)s.%(msecs)03d] %(message)s", "%H:%M:%S"))
        self._pipe = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def emit(self, record: logging.LogRecord) -> None:
        if thread := getattr(record, "users_thread", ""):
            self.send(RelayReport("thread", thread))
        elif getattr(record, "for_the_user", False):
            self.send(RelayReport("warning", self.format(record)))

    def send(self, report: RelayReport) -> None:
        with suppress(OSError):  # The parent has ended, and so will this process.
            os.write(self._pipe, json.dumps(report._asdict()).encode() + b"\n")


def _serve_parent(descriptor: int) -> None:
    """Serve until standard input closes, which happens even if the parent is killed.

    The first line of input holds environment variables, as JSON.
    """
    reporter = _ParentLogHandler()
    logging.getLogger("relaycore").addHandler(reporter)

    def announce(listeners: list[launch.Listener], stop: Callable[[], None]) -> None:
        _print_listeners(listeners)
        reporter.send(RelayReport("ready"))
        _stop_when_input_ends(stop)

    if variables := sys.stdin.readline():
        os.environ.update(json.loads(variables))
        if sys.platform == "win32":
            reporter.send(RelayReport("process", str(os.getpid())))
            listener = socket.fromshare(bytes.fromhex(sys.stdin.readline()))
        else:
            listener = socket.socket(fileno=descriptor)
        launch.serve(chosen_settings(), listener, announce)


def _stop_when_input_ends(stop: Callable[[], None]) -> None:
    # On Windows a waiting read blocks every other use of the pipe, and some libraries touch standard input on import.
    # So read from a copy, and point standard input at the null device.
    pipe = os.dup(sys.stdin.fileno())
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())

    def wait_and_stop() -> None:
        os.read(pipe, 1)
        stop()

    threading.Thread(target=wait_and_stop, daemon=True).start()


def _print_listeners(listeners: list[launch.Listener]) -> None:
    for mode, host, port in listeners:
        click.echo(f"relaycore listens on {host}:{port} ({mode})")
