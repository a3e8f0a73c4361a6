import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click
from rich.cells import cell_len, set_cell_size

from relaycore.cli.common import chosen_settings, json_flag, settings_flags
from relaycore.cli.failure import Failure
from relaycore.cli.output import local_time, print_json, warn
from relaycore.codex.installed import codex_home
from relaycore.debug.conversation import describe
from relaycore.rescue.upstream import Upstreams
from relaycore.rescue.verdict import reasons_to_refuse
from relaycore.routing.keys import Keys
from relaycore.settings import Settings
from relaycore.sources.codex_request import ThreadRequest, logged_turn
from relaycore.sources.exchange import Unreadable
from relaycore.sources.rollout import Rollout
from relaycore.sources.threads import Thread, find_thread, list_threads
from relaycore.wire.errors import RelayError
from relaycore.wire.items import Json
from relaycore.wire.limits import MIB
from relaycore.wire.text import printable
from storage import SessionLog

# Judging a thread means reading all of it, which for thousands takes longer than a list should.
_SECONDS = 0.9
_NEWEST, _BYTES_ALWAYS_JUDGED = 50, 2 * MIB
_LARGEST, _PACKING = 32 * MIB, 8
_KEY = re.compile(r"\bsk-[\w-]{16,}")


@click.command()
@click.argument("thread", required=False)
@click.option("--model", help="Judge them for this model, instead of each for its own.")
@click.option("--all", "judge_all", is_flag=True, help="Judge every thread, however long that takes.")
@json_flag
@settings_flags
def threads(thread: str | None, model: str | None, judge_all: bool, as_json: bool) -> None:
    """List Codex's threads, and mark those that would be refused with no relay.

    With THREAD (an id, a prefix of one or a rollout), number its items, as `rescue --without` takes them.
    """
    settings, home = chosen_settings(), codex_home()
    if thread:
        _print_items(settings, read_rollout(rollout_path(thread)), as_json)
        return
    (found, verdicts), hide_keys = judged_threads(settings, home, model, judge_all), without_keys(settings)
    rows = [_row(one, verdicts.get(one.id, {}), hide_keys) for one in found]
    if as_json:
        click.echo("[" + ",\n ".join(map(json.dumps, rows)) + "]")  # Indenting thousands is slow.
    elif rows:
        _print_rows(rows)
    else:
        click.echo(printable(f"Codex has no threads in {home}."))
    if len(verdicts) < len(found):
        warn(f"{len(found) - len(verdicts)} older or very large threads were not judged; --all judges them too.")


def rollout_path(given: str) -> Path:
    if Path(given).exists() or not re.fullmatch(r"[\w-]*", given):
        return Path(given)
    if thread := find_thread(given):
        return thread.path
    raise Failure(f"{given} is neither a file nor a thread in {codex_home()}; `relaycore threads` lists them.")


def read_rollout(path: Path) -> Rollout:
    try:
        if path.exists() and not path.is_file():
            raise Unreadable("it is not a regular file")
        rollout = Rollout(path)
    except Unreadable as error:
        raise Failure(f"{path}: {error}.") from None
    except OSError as error:
        raise Failure(f"{error.filename or path}: {error.strerror}.") from None
    for warning in rollout.warnings:
        warn(f"Warning: {warning}")
    return rollout


def without_keys(settings: Settings) -> Callable[[str], str]:
    """Codex stores an upstream's error as it came, and some repeat the key."""
    own = (os.environ.get(name, "") for name in ("CODEX_API_KEY", "OPENAI_API_KEY"))
    redactor = Keys(settings.router.channels.values(), os.environ).redactor(*own)
    return lambda text: text and _KEY.sub("sk-...", redactor.text(text))


def judged_threads(
    settings: Settings, home: Path, model: str | None = None, judge_all: bool = False
) -> tuple[list[Thread], dict[str, Json]]:
    """All threads, and by id the verdicts for which there was time."""
    deadline = time.monotonic() + _SECONDS
    found, upstreams = list_threads(home), Upstreams(settings, home)
    chosen = found if judge_all else _in_time(found, deadline)
    return found, {one.id: _verdict(one, upstreams, model) for one in chosen}


def _in_time(found: list[Thread], deadline: float) -> Iterator[Thread]:
    """The newest, then those that ended in an error, then the rest. A busy machine still judges the first few."""
    newest, older = (sorted(part, key=lambda one: not one.error) for part in (found[:_NEWEST], found[_NEWEST:]))
    total = 0
    for rank, thread in enumerate(newest + older):
        size = thread.size * (_PACKING if thread.file.endswith(".zst") else 1)
        if size <= _LARGEST:
            total += size
            if time.monotonic() > deadline and (rank >= _NEWEST or total > _BYTES_ALWAYS_JUDGED):
                return
            yield thread


def _verdict(thread: Thread, upstreams: Upstreams, model: str | None) -> Json:
    try:
        rollout = Rollout(thread.path)
        state = rollout.state
        thread.model, thread.error = state.model or thread.model, state.error.message if state.error else ""
        state.model = thread.model
        if not (model or thread.model):
            return {}
        is_own_model = model in (None, thread.model)
        target = upstreams.target(model or thread.model, thread.provider if is_own_model else "")
        reasons = reasons_to_refuse(rollout, target, is_own_model)
    except (Unreadable, OSError, RelayError) as error:
        return {"unreadable": str(error)}
    return {"refused": bool(reasons), "reasons": reasons}


def _row(thread: Thread, verdict: Json, hide_keys: Callable[[str], str]) -> Json:
    return {
        "id": thread.id,
        "title": thread.title,
        "folder": thread.folder,
        "model": thread.model,
        "provider": thread.provider,
        "updated": thread.updated,
        "path": thread.file,
        "error": hide_keys(thread.error) or None,
        "refused": None,
        "reasons": [],
        "unreadable": None,
        **verdict,
    }


def _print_rows(rows: list[Json]) -> None:
    """Not `print_table`, which takes seconds for thousands of rows."""
    table = [["thread", "updated", "next turn", "model", "title", "folder", "last error"]]
    for row in rows:
        mark = "unreadable" if row["unreadable"] else {None: "?", False: "ok", True: "refused"}[row["refused"]]
        texts = printable(row["model"], 40), printable(row["title"], 60), printable(row["folder"])
        error = printable(row["unreadable"] or row["error"] or "", 200)
        table.append([row["id"], local_time(row["updated"])[:16], mark, *texts, error])
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(_padded, cells, widths)).rstrip() for cells in table)
    click.echo("\n".join(lines))
    if any(row["refused"] for row in rows):
        warn("`relaycore explain THREAD` says why, and `relaycore rescue THREAD --model MODEL` makes a working copy.")


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _padded(text: str, width: int) -> str:
    return text.ljust(width) if text.isascii() else set_cell_size(text, width)


def _print_items(settings: Settings, rollout: Rollout, as_json: bool) -> None:
    request = ThreadRequest(rollout, logged_turn(SessionLog(settings.storage), rollout))
    items = [item for item, _ in request.numbered]
    if as_json:
        print_json({"id": rollout.id, "model": rollout.state.model, "input": items})
    else:
        click.echo("".join(f"input[{at}]  {describe(item, 100)}\n" for at, item in enumerate(items)), nl=False)
