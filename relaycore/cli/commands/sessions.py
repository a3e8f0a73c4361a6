import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress

import click
from rich.console import Console
from rich.progress import track

from relaycore.cli.common import CommandError, chosen_settings, json_flag, settings_flags
from relaycore.cli.output import local_time, print_json, print_line
from relaycore.cli.table import print_table
from relaycore.debug.sources.saved import IdMatch, look_up
from relaycore.debug.tools.transcript import describe
from relaycore.files import remove_file
from relaycore.records.failures import FailureDumps
from relaycore.records.journal import Journal
from storage import NewerFormat, SessionLog, StorageError, upkeep


@click.group()
@settings_flags
def sessions() -> None:
    """Inspect and tend the session log."""


def _open() -> SessionLog:
    log = SessionLog(chosen_settings().storage)
    click.get_current_context().call_on_close(log.close)
    return log


def _named(given: str) -> IdMatch:
    if not (named := look_up(chosen_settings(), given)):
        raise CommandError(f"{given!r} matches no thread; `relaycore sessions list` shows them.")
    return named


def _with_progress[T](log: SessionLog, checks: Iterable[T]) -> Iterable[T]:
    total = None
    with suppress(StorageError):  # The checks will say what is damaged.
        counts = upkeep.sizes(log)
        total = 1 + counts["turns"] + counts["snapshots"]
    return track(checks, "Verifying", total, console=Console(stderr=True), transient=True)


def _report(counts: Mapping[str, int], as_json: bool) -> None:
    if as_json:
        print_json(counts)
    else:
        print_table([name.replace("_", " ") for name in counts], [[f"{count:,}" for count in counts.values()]])


@sessions.command("list")
@json_flag
@settings_flags
def list_threads(as_json: bool) -> None:
    """List the threads, newest first."""
    threads = upkeep.threads(_open())
    if as_json:
        print_json(threads)
        return
    rows = (
        [row["thread"], local_time(row["updated_at"]), row["turns"], row["items"], row["channel"]] for row in threads
    )
    print_table(("thread", "updated", "turns", "items", "last channel"), rows)


@sessions.command()
@click.argument("thread")
@json_flag
@settings_flags
def show(thread: str, as_json: bool) -> None:
    """Show a thread's turns and its latest history. THREAD is its id, either end of that, or a turn's."""
    log, named = _open(), _named(thread)
    asked = log.header(None, named.response_id, named.thread) if named.is_turn else None
    if not (headers := upkeep.turns(log, named.thread)):
        raise CommandError(f"The session log does not have thread {named.thread}.")
    last = asked or log.head(headers[-1].owner, headers[-1].thread)
    if not last or not (turn := log.load(last.owner, last.response_id, last.thread)):
        raise CommandError("This thread has expired, or its client has deleted every response.")
    turns = [{"response_id": one.response_id, "parent": one.parent_id, "channel": one.channel} for one in headers]
    calls, items = chosen_settings().keys.remover().json([turn.pending_calls, turn.items])
    if as_json:
        print_json({"thread": last.thread, "turns": turns, "pending_calls": calls, "items": items})
        return
    print_table(("response", "parent", "channel"), ([value or "-" for value in one.values()] for one in turns))
    click.echo()
    for index, item in enumerate(items):
        click.echo(f"{index:>4}  {describe(item, 100)}")


@sessions.command()
@json_flag
@settings_flags
def verify(as_json: bool) -> None:
    """Rebuild every turn from disk and check it against its hashes."""
    results: list[tuple[str, str | None]] = []
    log = _open()
    try:
        checks = upkeep.verify(log)
        results.extend(_with_progress(log, checks) if sys.stderr.isatty() else checks)
    except NewerFormat:
        raise
    except StorageError as error:
        results.append(("the database", str(error)))
    problems = [f"{what}: {problem}" for what, problem in results if problem]
    if as_json:
        print_json({"checked": len(results) - 1, "problems": problems})
    else:
        for line in (*problems, f"{len(results) - 1} turns checked, {len(problems)} problems."):
            print_line(line)
    sys.exit(bool(problems))


@sessions.command()
@json_flag
@settings_flags
def prune(as_json: bool) -> None:
    """Delete expired threads and unused blobs now, and give the space back."""
    _report(upkeep.clean_up(_open())._asdict(), as_json)


@sessions.command()
@click.argument("thread")
@json_flag
@settings_flags
def delete(thread: str, as_json: bool) -> None:
    """Delete a thread, with its blobs and the dumps of its failed turns."""
    log = _open()
    thread = _named(thread).thread
    failures = FailureDumps(log.config.folder, 0)
    for entry in Journal(log.config.folder).entries(thread):
        if entry.thread == thread and (dump := failures.find(entry.id)):
            remove_file(dump)
    _report(upkeep.delete_thread(log, thread)._asdict(), as_json)


@sessions.command()
@json_flag
@settings_flags
def stats(as_json: bool) -> None:
    """Count what the log holds, and its size on disk."""
    _report(upkeep.sizes(_open()), as_json)
