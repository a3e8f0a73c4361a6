"""`relaycore replay`: send saved requests again, as they are, edited, or to other models."""

import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import click

from relaycore.cli import sending, sources
from relaycore.cli.common import CommandError, chosen_settings, json_flag, settings_flags
from relaycore.cli.output import print_heading, print_json, readable_json, warn
from relaycore.cli.table import Column, print_table
from relaycore.config.costs import money, price_of
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.items import Json, loads_exactly
from relaycore.core.wire.text import printable
from relaycore.debug.sources.exchange import Exchange, UnreadableSource, read_documents
from relaycore.debug.tools.report import duration
from relaycore.debug.tools.send import SendResult
from relaycore.debug.tools.sent import LoadedRequest, ReplayTarget
from relaycore.debug.tools.transcript import describe, heading_and_text, lines_of
from relaycore.files import replace_file


@dataclass
class _ReplayCase:
    """One request to one target, raw or repaired."""

    chosen: ReplayTarget
    form: str
    where: str
    report: Json = field(default_factory=dict)
    """The result, in the form that `--json` prints."""


@click.command()
@sources.source_argument
@sources.channel_flag
@click.option("--model", "models", multiple=True, help="Another model. Repeat it to see several side by side.")
@sources.flow_flag
@sending.raw_flag
@sending.offline_flag
@click.option("--compare", is_flag=True, help="Send both forms, raw and repaired.")
@click.option("--edit", is_flag=True, help="Open the request in $EDITOR first, and keep the edit.")
@click.option(
    "-o", "--output", type=Path, metavar="OUT", help="Where the edit is kept; default: edits/ in the state folder."
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask before sending several requests to a paid channel.")
@json_flag
@settings_flags
def replay(
    source: str | None,
    channel: str | None,
    models: tuple[str, ...],
    flow: int | None,
    raw: bool,
    offline: bool,
    compare: bool,
    edit: bool,
    output: Path | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Send saved requests again, to a configured channel or to the simulator."""
    if output and not edit:
        raise click.UsageError("-o says where an edit is kept, and needs --edit.")
    settings, selection = chosen_settings(), sources.Selection(source, flow, channel)
    if edit:
        requests = [_edit(sources.load_one(settings, selection).require_body(), output, models)]
    else:
        requests = [request.require_body() for request in sources.load(settings, selection)]
    forms = ["raw", "repaired"] if compare else ["raw" if raw else "repaired"]
    work = [(request, list(_cases(request, models, forms, offline))) for request in requests]
    if not (yes or offline) and sys.stdin.isatty():
        _confirm(settings, [case for _, cases in work for case in cases])

    reports, has_failed = [], False
    for request, cases in work:
        done, label = _send(request, cases, offline), request.exchange.label
        has_failed |= len(done) < len(cases) or any(one.report["error"] for one in done if one.form == forms[-1])
        for where in dict.fromkeys(case.where for case in done):
            by_form = {case.form: case.report for case in done if case.where == where}
            reports.append({"label": label, "target": where, **by_form})
        if done and not as_json:
            _print_side_by_side(label, done)
    if as_json:
        print_json(reports)
    sys.exit(has_failed)


def _edit(request: LoadedRequest, output: Path | None, models: tuple[str, ...]) -> LoadedRequest:
    exchange = request.exchange
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9]+', '-', exchange.label)[:48]}"
    paths = (request.settings.home / "edits" / f"{stem}-{number}.json" for number in range(1, 1000))
    path = output or next(path for path in paths if not path.exists())
    content = request.remover(exchange.request)
    if content != exchange.request:
        warn("A key in the request, or what looks like one, was replaced.")
    edited = _from_editor(content, path)
    changed = replace(exchange, request=edited.request, is_translation=edited.is_translation)
    if changed.text_field("model") != exchange.text_field("model"):
        changed = replace(changed, target=None, channel=None, url="")  # A new model is routed anew.
    flags = [word for model in models for word in ("--model", model)]
    if name := request.channel or (not models and changed.channel):
        flags += ["--channel", name]
    warn(f"The edit is kept: {sources.commands_for(request).plain('replay', str(path), *flags)} sends it again.")
    return replace(request, exchange=changed)


def _from_editor(content: bytes, path: Path) -> Exchange:
    """Open a request in the user's editor, as the file at `path`, and read the result."""
    try:
        content = readable_json(loads_exactly(content))
    except (ValueError, TypeError):
        warn("The request is not valid JSON, and is opened as it is.")
    replace_file(path, content)
    try:
        click.edit(filename=str(path))
        found = list(read_documents(path.read_bytes()))
    except click.ClickException as error:
        raise CommandError(f"{error.message}. Nothing was sent; the request is in {path}.") from None
    except UnreadableSource as error:
        raise CommandError(f"{path}: {error}. Nothing was sent; correct it, and replay that file.") from None
    if len(found) != 1:
        raise CommandError(f"{path} holds {len(found)} requests, so nothing was sent.")
    return found[0]


def _cases(request: LoadedRequest, models: tuple[str, ...], forms: list[str], offline: bool) -> Iterator[_ReplayCase]:
    names = dict.fromkeys(name.strip() for given in models for name in given.split(",") if name.strip())
    for model in list(names) or [""]:
        chosen = replace(request, model=model or None).replay_target()
        where = f"{'simulator' if offline or not chosen.channel else chosen.channel.name}:{chosen.target.model}"
        yield from (_ReplayCase(chosen, form, where) for form in forms)


def _confirm(settings: Settings, cases: list[_ReplayCase]) -> None:
    """Ask before several billed requests. A channel with neither a key nor a price is the user's own server."""
    paid = [
        channel.name
        for channel, model in ((case.chosen.channel, case.chosen.target.model) for case in cases)
        if channel and (channel.key_source or channel.headers or price_of(settings.prices, channel.name, model))
    ]
    if len(paid) > 1:
        question = f"Send {len(paid)} requests to {', '.join(dict.fromkeys(paid))}? They will be billed."
        click.confirm(printable(question), abort=True, err=True)


def _send(request: LoadedRequest, cases: list[_ReplayCase], offline: bool) -> list[_ReplayCase]:
    """Send the cases that the relay does not refuse, and return them with their reports."""
    ready, settings, exchange = [], request.settings, request.exchange
    for case in cases:
        is_raw = case.form == "raw" or exchange.is_translation
        try:
            sent = request.unrepaired(case.chosen.target) if is_raw else request.planned(case.chosen)
        except RelayError as error:
            warn(f"{exchange.label} is not sent to {case.where}: {error}")
            continue
        ready.append((case, sent, sending.sender_for(settings, replace(case.chosen, target=sent.target), offline)))
    # Send only after every case has its channel and key, so that a later error wastes no paid request.
    return [replace(case, report=_report(sender.send(sent), case, request)) for case, sent, sender in ready]


def _report(result: SendResult, case: _ReplayCase, request: LoadedRequest) -> Json:
    answer, channel, remover = result.answer, case.chosen.channel, request.remover
    items = remover.json(answer.items)
    is_billed, model = answer.ending and not case.where.startswith("simulator:"), case.chosen.target.model
    price = price_of(request.settings.prices, channel.name, model) if channel and is_billed else None
    return {
        "status": result.status,
        "ending": answer.ending or "",
        "error": remover.text(result.error.message) if result.error else "",
        "tokens": "{} in, {} cached, {} out".format(*answer.tokens()) if answer.ending else "",
        "output": "; ".join(describe(item, 40) for item in items),
        "items": items,
        "seconds": round(result.seconds, 3),
        "first_byte_seconds": None if result.first_byte is None else round(result.first_byte, 3),
        "cost": money(price.cost(*answer.tokens()), price.currency) if price else "",
        "model": result.model,
    }


def _print_side_by_side(label: str, cases: list[_ReplayCase]) -> None:
    if len({case.where for case in cases}) == 1:
        label, headings = f"{label} -> {cases[0].where}", [case.form for case in cases]
    else:
        has_both_forms = len({case.form for case in cases}) > 1
        headings = [f"{case.where}, {case.form}" if has_both_forms else case.where for case in cases]
    print_heading(label)
    columns = list(map(_cells, cases))
    rows = [(name, *(lines_of(column[name]) for column in columns)) for name in columns[0]]
    print_table((Column(""), *headings), [row for row in rows if any(row[1:])])


def _cells(case: _ReplayCase) -> dict[str, str]:
    report = case.report
    cells = {name: str(report[name]) for name in ("status", "ending", "error")}
    cells["time"] = duration(report["seconds"])
    if report["first_byte_seconds"] is not None and not report["error"]:
        cells["time"] += f", first byte {duration(report['first_byte_seconds'])}"
    cells["tokens"], cells["cost"] = report["tokens"], report["cost"]
    cells["answered by"] = report["model"] if report["model"] != case.chosen.target.model else ""
    cells["output"] = "\n".join(map(_output_text, report["items"]))
    return cells


def _output_text(item: Json) -> str:
    heading, text = heading_and_text(item)
    if heading == "reasoning":
        return describe(item)
    return text if heading == "assistant" else f"{heading}: {text}"
