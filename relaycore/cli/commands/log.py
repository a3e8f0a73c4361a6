import json
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from itertools import groupby

import click

from relaycore.cli.common import json_flag, settings_flags, settings_for_reading
from relaycore.cli.output import local_time, print_json
from relaycore.cli.table import Column, Table, terminal_width, truncated
from relaycore.config.costs import Bill, Price
from relaycore.config.settings import Settings
from relaycore.core.wire.text import printable
from relaycore.debug.sources.threads import short_thread
from relaycore.debug.tools.report import duration
from relaycore.records.in_flight import TurnInFlight, turns_in_flight
from relaycore.records.journal import Journal, JournalEntry, group_retries

_COLUMNS = (
    Column("time"),
    Column("id"),
    Column("thread", drop_rank=1),
    Column("route", min_width=14, shrinks_last=True),
    Column("ending"),
    Column("took", is_number=True),
    Column("in/cached/out", is_number=True, drop_rank=2),
    Column("cost", is_number=True),
    Column("request id", drop_rank=4),
    Column("repairs and errors", min_width=18, drop_rank=3),
)
# Sizes the columns for rows that arrive later.
_USUAL_START = ("00-00 00:00", "0" * 8, "0" * 8, "x" * 24)
_USUAL_ROW = (*_USUAL_START, "200 completed", "00.0s", "100k/100k/1.0k", "~0.0000 USD", "", "x" * 40)
_MAX_TRIES = 40
"""More than the number of times that Codex, by default, sends one request."""
_POLL_SECONDS = 0.2
_ERASE_LINE_ABOVE = "\x1b[A\x1b[2K"


@click.command()
@click.argument("search", default="")
@click.option("--failed", is_flag=True, help="Only failed turns.")
@click.option("-n", "--limit", type=click.IntRange(1), default=30, show_default=True, help="The latest N turns.")
@click.option("-f", "--follow", is_flag=True, help="Go on listing turns as they run and end; with --json, one a line.")
@json_flag
@settings_flags
def log(search: str, failed: bool, limit: int, follow: bool, as_json: bool) -> None:
    """List turns. SEARCH matches our id, the upstream's request or response id, the thread, or error text."""
    settings = settings_for_reading()
    with closing(Journal(settings.home)) as journal:
        last_row = journal.last_row()
        entries = journal.entries(search, latest=limit, only_failed=failed)
        if not as_json and any(entry.is_retry for entry in entries):
            entries = journal.entries(search, latest=limit * _MAX_TRIES, only_failed=failed)
            entries = [_as_one_row(tries) for tries in group_retries(entries)[-limit:]]
        if as_json and not follow:
            print_json([asdict(entry) for entry in entries])
            return
        running = [] if failed else _running(settings, search, entries)
        if not (entries or running or follow):
            click.echo("No turns found.")
            return
        printer = _JsonLines() if as_json else _TurnTable(settings.prices, entries, leaves_room=follow or bool(running))
        printer.show(entries, running)
        with suppress(KeyboardInterrupt):
            while follow:
                time.sleep(_POLL_SECONDS)
                added = journal.added_after(last_row)
                last_row, listed = max(added, default=last_row), {entry.id for entry in entries}
                new = [one for one in added.values() if one.id not in listed and one.mentions(search)]
                entries = (entries + new)[-1000:]
                running = [] if failed else _running(settings, search, entries)
                printer.show([one for one in new if one.failed or not failed], running)


def _as_one_row(tries: list[JournalEntry]) -> JournalEntry:
    """Return the last try of a request, with the tokens and charges of all."""
    first, last = tries[0], tries[-1]
    if first is last:
        return last
    note = f"the client tried {len(tries)} times, first as {first.id}"
    return replace(
        last,
        input_tokens=sum(one.input_tokens for one in tries),
        cached_tokens=sum(one.cached_tokens for one in tries),
        output_tokens=sum(one.output_tokens for one in tries),
        charges=[charge for one in tries for charge in one.charges],
        warnings="; ".join(filter(None, (note, last.warnings))),
    )


def _running(settings: Settings, search: str, ended: list[JournalEntry]) -> list[TurnInFlight]:
    ids = {entry.id for entry in ended}
    turns = turns_in_flight(settings.home)
    return [turn for turn in turns if turn.id not in ids and search.lower() in f"{turn.id} {turn.thread}".lower()]


class _RunningTurnFilter:
    """Picks the running turns to report in a pipe: each when it appears, stalls, or waits for something new."""

    def __init__(self) -> None:
        self._reported: set[tuple[str, bool, str]] = set()

    def among(self, running: list[TurnInFlight]) -> list[TurnInFlight]:
        states = {(turn.id, turn.is_stalled(), turn.activity): turn for turn in running}
        reported, self._reported = self._reported, set(states)
        return [turn for state, turn in states.items() if state not in reported]


class _JsonLines:
    def __init__(self) -> None:
        self._changes = _RunningTurnFilter()

    def show(self, ended: list[JournalEntry], running: list[TurnInFlight]) -> None:
        for report in (*map(asdict, ended), *(one.report() | {"ending": None} for one in self._changes.among(running))):
            click.echo(json.dumps(report))


class _TurnTable:
    """Prints turns as a table. At a terminal, the running ones stay at the bottom and are redrawn."""

    def __init__(self, prices: Sequence[Price], first: list[JournalEntry], leaves_room: bool) -> None:
        self._prices, self._width, self._changes = prices, terminal_width(), _RunningTurnFilter()
        self._drawn: list[str] = []
        self._is_following = False
        self._losses: dict[str, list[str]] = {}
        self._failing: dict[str, bool] = {}
        rows = [self._row(entry) for entry in first]
        self._table = Table(_COLUMNS, [*rows, _USUAL_ROW] if leaves_room else rows)
        click.echo(self._table.heading())

    def show(self, ended: list[JournalEntry], running: list[TurnInFlight]) -> None:
        lines = [line for entry in ended for line in self._lines(entry)]
        self._is_following = True
        if sys.stdout.isatty():
            drawn, self._drawn = self._drawn, [line for turn in running[:10] for line in self._running_lines(turn)]
            if lines or drawn != self._drawn:
                erased = _ERASE_LINE_ABOVE * len(drawn)
                click.echo(erased + "".join(f"{one}\n" for one in lines + self._drawn), nl=False)
        elif lines := lines + [line for turn in self._changes.among(running) for line in self._running_lines(turn)]:
            click.echo("\n".join(lines))

    def _lines(self, entry: JournalEntry) -> list[str]:
        was_failing, self._failing[entry.thread] = self._failing.get(entry.thread), entry.failed
        if self._is_following and was_failing and entry.failed and entry.is_retry:
            return []
        lines = [click.style(self._table.line(self._row(entry)), fg="red" if entry.failed else None)]
        # A thread loses the same things on every turn.
        is_new, self._losses[entry.thread] = self._losses.get(entry.thread) != entry.losses, entry.losses
        if self._width and (problems := "; ".join(_problems(entry, with_losses=is_new))):
            lines.append(click.style(truncated(f"  {printable(problems, self._width)}", self._width), dim=True))
        return lines

    def _row(self, entry: JournalEntry) -> list[str]:
        tokens = entry.input_tokens, entry.cached_tokens, entry.output_tokens
        notes = [entry.repairs_text] if self._width else [entry.repairs_text, *_problems(entry)]
        return [
            *self._first_cells(entry),
            f"{entry.status or '---'} {entry.ending}",
            duration(entry.seconds),
            "/".join(map(_abbreviated if self._width else str, tokens)),
            str(Bill.of([entry.priced(self._prices)])),
            entry.request_id,
            "; ".join(filter(None, notes)),
        ]

    def _running_lines(self, turn: TurnInFlight) -> list[str]:
        state = "stalled" if turn.is_stalled() else "waiting" if turn.activity else "running"
        note = f"attempt {turn.attempts}" if turn.attempts > 1 else ""
        silence = f"silent {turn.silence():.0f}s" if turn.silence() >= 2 else ""
        row = [*self._first_cells(turn), state, f"{time.time() - turn.time:.0f}s", silence, "", "", note]
        lines = [self._table.line(row if self._width or not turn.activity else [*row[:-1], turn.activity])]
        if self._width and turn.activity:
            lines.append(truncated(f"  {printable(turn.activity)}", self._width))
        return [click.style(line, fg="cyan" if state == "running" else "yellow") for line in lines]

    def _first_cells(self, turn: JournalEntry | TurnInFlight) -> list[str]:
        when, route = local_time(turn.time), f"{turn.client_model} -> {turn.channel}:{turn.upstream_model}"
        if self._width:
            when = when[11:] if when[:10] == local_time(time.time())[:10] else when[5:16]
            route = route if self._width >= 160 else turn.upstream_model or turn.channel
        label = f"[{turn.label}] " if turn.label else ""
        thread = turn.parent_thread if isinstance(turn, JournalEntry) and turn.label == "title" else ""
        return [when, turn.id, short_thread(thread or turn.thread), label + (route if turn.channel else "-")]


def _problems(entry: JournalEntry, with_losses: bool = True) -> list[str]:
    outcomes = (f"{one['channel']} {one['status'] or '---'} {one['error'][:60]}".strip() for one in entry.attempts)
    tried = [outcome for outcome, _ in groupby(outcomes)]
    is_mere_retry = entry.is_retry and len(entry.attempts) == 1
    attempts = f"{len(entry.attempts)} attempts: {' -> '.join(tried)}" if tried and not is_mere_retry else ""
    losses = f"lost: {', '.join(entry.losses)}" if entry.losses and with_losses else ""
    return [one for one in (entry.error[:200], losses, entry.other_warnings, attempts) if one]


def _abbreviated(tokens: int) -> str:
    if tokens < 1000:
        return str(tokens)
    return f"{tokens / 1000:.1f}k" if tokens < 10_000 else f"{tokens / 1000:.0f}k"
