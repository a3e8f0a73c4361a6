from dataclasses import asdict

import click

from relaycore.cli.common import chosen_settings, json_flag, settings_flags
from relaycore.cli.output import local_time, print_json, print_table
from relaycore.journal import Journal, JournalEntry

_HEADINGS = ("time", "id", "thread", "route", "status", "ending", "in/cached/out", "request id", "repairs and errors")


@click.command()
@click.argument("search", default="")
@click.option("--failed", is_flag=True, help="Only failed turns.")
@click.option("-n", "--limit", type=click.IntRange(1), default=30, show_default=True, help="The latest N turns.")
@json_flag
@settings_flags
def log(search: str, failed: bool, limit: int, as_json: bool) -> None:
    """List turns. SEARCH matches our id, the upstream's request or response id, the thread, or error text."""
    entries = Journal(chosen_settings().home).entries(search, latest=limit, only_failed=failed)
    if as_json:
        print_json([asdict(entry) for entry in entries])
    elif entries:
        print_table(_HEADINGS, map(_row, entries))
    else:
        click.echo("No turns found.")


def _row(entry: JournalEntry) -> list[object]:
    return [
        local_time(entry.time),
        entry.id,
        entry.thread[-12:],
        f"{entry.client_model} -> {entry.channel}:{entry.upstream_model}" if entry.channel else "-",
        entry.status or "-",
        entry.ending,
        f"{entry.input_tokens}/{entry.cached_tokens}/{entry.output_tokens}",
        entry.request_id,
        "; ".join(filter(None, (entry.repairs_text, entry.error[:120], entry.warnings, _attempts(entry)))),
    ]


def _attempts(entry: JournalEntry) -> str:
    told = [f"{one['channel']} {one['status'] or '---'} {one['error'][:60]}".strip() for one in entry.attempts]
    return f"{len(told)} attempts: {' -> '.join(told)}" if told else ""
