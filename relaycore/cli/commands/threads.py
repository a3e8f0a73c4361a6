import json

import click

from relaycore.cli.common import chosen_settings, json_flag, settings_flags
from relaycore.cli.output import local_time, print_json, print_line, warn
from relaycore.cli.sources import saved_requests
from relaycore.cli.table import Column, print_table, terminal_width
from relaycore.config.routing.credentials import KeyRemover
from relaycore.config.routing.environment import codex_home
from relaycore.core.wire.items import Json
from relaycore.debug.rescue.upstream import judged_threads
from relaycore.debug.sources.codex_request import ThreadRequest
from relaycore.debug.sources.threads import CodexThread, short_thread
from relaycore.debug.tools.transcript import describe

_COLUMNS = (
    Column("thread"),
    Column("updated"),
    Column("next turn"),
    Column("model", min_width=14, drop_rank=1),
    Column("title", min_width=16),
    Column("folder", min_width=20, drop_rank=2),
    Column("last error", min_width=16),
)
_WIDTH_FOR_WHOLE_IDS = 160


@click.command()
@click.argument("thread", required=False)
@click.option("--model", help="Judge them for this model, instead of each for its own.")
@click.option("--all", "judge_all", is_flag=True, help="Judge every thread, however long that takes.")
@json_flag
@settings_flags
def threads(thread: str | None, model: str | None, judge_all: bool, as_json: bool) -> None:
    """List Codex's threads, and mark those that would be refused with no relay.

    With THREAD (any id of it or of a turn, or a rollout), number its items, as `rescue --without` takes them.
    """
    settings, home = chosen_settings(), codex_home()
    remover = settings.keys.remover()
    if thread:
        _print_items(saved_requests(settings).thread(thread), remover, as_json)
        return
    found, verdicts = judged_threads(settings, home, model, judge_all)
    rows = [_row(one, verdicts.get(one.id, {}), remover) for one in found]
    if as_json:
        click.echo("[" + ",\n ".join(map(json.dumps, rows)) + "]")  # Indenting thousands is slow.
    elif rows:
        _print_rows(rows)
    else:
        print_line(f"Codex has no threads in {home}.")
    if len(verdicts) < len(found):
        warn(f"{len(found) - len(verdicts)} older or very large threads were not judged; --all judges them too.")


def _row(thread: CodexThread, verdict: Json, remover: KeyRemover) -> Json:
    return {
        "id": thread.id,
        "title": remover.text(thread.title),
        "folder": thread.folder,
        "model": thread.model,
        "provider": thread.provider,
        "updated": thread.updated,
        "path": thread.file,
        "error": remover.text(thread.error) or None,
        "refused": None,
        "reasons": [],
        "unreadable": None,
        **verdict,
    }


def _print_rows(rows: list[Json]) -> None:
    is_narrow = (terminal_width() or _WIDTH_FOR_WHOLE_IDS) < _WIDTH_FOR_WHOLE_IDS
    print_table(_COLUMNS, [_cells(row, is_narrow) for row in rows])
    if any(row["refused"] for row in rows):
        warn("`relaycore explain THREAD` says why, and `relaycore rescue THREAD` makes a working copy.")


def _cells(row: Json, is_narrow: bool) -> list[str]:
    thread, updated = row["id"], local_time(row["updated"])[:16]
    if is_narrow:
        thread, updated = short_thread(thread), updated[5:]
    error = row["unreadable"] or row["error"] or ""
    return [thread, updated, _mark(row), row["model"][:40], row["title"][:60], row["folder"], error[:200]]


def _mark(row: Json) -> str:
    if row["unreadable"]:
        return "unreadable"
    if row["refused"]:
        return "refused"
    if row["refused"] is None:
        return "?"
    return "try again" if row["error"] else "ok"


def _print_items(request: ThreadRequest, remover: KeyRemover, as_json: bool) -> None:
    items = remover.json([item for item, _ in request.numbered])
    if as_json:
        print_json({"id": request.rollout.id, "model": request.rollout.state.model, "input": items})
    else:
        click.echo("".join(f"input[{at}]  {describe(item, 100)}\n" for at, item in enumerate(items)), nl=False)
