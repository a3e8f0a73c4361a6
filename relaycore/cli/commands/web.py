import re
import socket
from pathlib import Path

import click

from relaycore.cli import sources
from relaycore.cli.common import chosen_settings, settings_flags
from relaycore.cli.output import warn
from relaycore.cli.serving import check_ports_are_free, print_codex_setup
from relaycore.config.settings import Settings
from relaycore.debug.tools.sent import DOUBTFUL, PROVENANCES
from relaycore.mitm import launch
from relaycore.mitm import web as mitmweb
from relaycore.records.failures import FailureDumps

_USUAL_WEB_PORT = 8081


@click.command()
@click.argument("source", required=False, metavar="[DUMP | TURN_ID]")
@click.option("-p", "--port", type=click.IntRange(0, 65535), help="The relay's. Default: 8787. 0 picks a free one.")
@click.option("--web-port", type=click.IntRange(1, 65535), help="The page's. Default: 8081, or else a free one.")
@click.option("--no-browser", is_flag=True, help="Only print the page's address.")
@settings_flags
def web(source: str | None, port: int | None, web_port: int | None, no_browser: bool) -> None:
    """Start mitmweb with the addon: as a relay, or on saved turns, which can be edited and replayed there."""
    if source and port is not None:
        raise click.UsageError("With a dump or a turn no relay listens, so --port has no use.")
    settings = chosen_settings()
    flags = ["web_open_browser=false"] if no_browser else []
    if web_port or "web_port" not in settings.mitmproxy:
        flags.append(f"web_port={web_port or _free_port()}")
    settings = chosen_settings(*flags)

    def announce(listeners: list[launch.Listener], page: str) -> None:
        print_codex_setup(settings, listeners)
        click.echo(f"mitmweb is at {page}")

    if source:
        # In reverse mode, mitmproxy would give every flow that it reads its own target's address.
        mitmweb.serve(settings, ["regular"], _flows_of(settings, source), announce)
        return
    check_ports_are_free(settings, port)
    mitmweb.serve(settings, launch.modes_of(settings, port), [], announce)


def _flows_of(settings: Settings, source: str) -> list[mitmweb.Flow]:
    if Path(source).is_file():
        with Path(source).open("rb") as file:
            if re.match(rb"\d+:", file.read(16)):
                return mitmweb.read_flows(Path(source), warn)
    requests = sources.load(settings, sources.Selection(source), prefers_turns=True)
    first = requests[0].exchange
    if kept := first.entry and FailureDumps(settings.home, 0).find(first.label):
        return mitmweb.read_flows(kept, warn)
    flows: list[mitmweb.Flow] = []
    for request in requests:
        exchange = request.require_body().shown
        sent = request.sent().without_keys(request.remover)
        if sent.proof in DOUBTFUL:
            warn(f"{exchange.label} is {PROVENANCES[sent.proof]}.")
        flows.append(mitmweb.flow_of(exchange, sent, request.replay_target().channel))
    return flows


def _free_port() -> int:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", _USUAL_WEB_PORT))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
