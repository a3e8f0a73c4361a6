"""`relaycore replay`: send saved requests again, as they are, edited, or to other models."""

import re
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from relaycore.cli import sending, sources
from relaycore.cli.common import CommandError, chosen_settings, json_flag, settings_flags
from relaycore.cli.explanation import readable_json
from relaycore.cli.output import print_json, warn
from relaycore.cli.table import Column, print_table
from relaycore.config.costs import money, price_of
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.items import json_text, loads_exactly
from relaycore.core.wire.text import printable
from relaycore.debug.sources.documents import read_documents
from relaycore.debug.sources.exchange import Exchange, KeyRemover, UnreadableSource
from relaycore.debug.tools.report import duration
from relaycore.debug.tools.send import SendResult
from relaycore.debug.tools.sent import ReplayTarget, SentRequest, planned, replay_target
from relaycore.debug.tools.transcript import describe, heading_and_text, lines_of
from relaycore.files import replace_file


def path_for_an_edit(home: Path, exchange: Exchange) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9]+', '-', exchange.label)[:48]}"
    paths = (home / "edits" / f"{stem}-{number}.json" for number in range(1, 1000))
    return next(path for path in paths if not path.exists())


def edited(exchange: Exchange, path: Path, remover: KeyRemover) -> Exchange:
    content = remover(exchange.request)
    if content != exchange.request:
        warn("A key in the request, or what looks like one, was replaced.")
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
    return replace(exchange, request=found[0].request, is_translation=found[0].is_translation)


_ROWS = ("status", "ending", "error", "time", "tokens", "cost", "answered by", "output")


class _Trial(NamedTuple):
    chosen: ReplayTarget
    form: str
    where: str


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
    settings = chosen_settings()
    loaded = [sources.load_one(settings, source, flow)] if edit else sources.load(settings, source, flow)
    exchanges = [sources.with_request(exchange) for exchange in loaded]
    if edit:
        exchanges = [_edit(settings, exchanges[0], output, channel, models)]
    forms = ["raw", "repaired"] if compare else ["raw" if raw else "repaired"]
    work = [(one, list(_trials(settings, one, channel, models, forms, offline))) for one in exchanges]
    if not (yes or offline) and sys.stdin.isatty():
        _confirm(settings, [trial for _, trials in work for trial in trials])

    reports: list[dict[str, Any]] = []
    has_failed = False
    for exchange, trials in work:
        results = _send(settings, exchange, trials, offline)
        has_failed |= len(results) < len(trials)
        has_failed |= any(result["error"] for trial, result in results if trial.form == forms[-1])
        for where in dict.fromkeys(trial.where for trial, _ in results):
            by_form = {trial.form: result for trial, result in results if trial.where == where}
            reports.append({"label": exchange.label, "target": where, **by_form})
        if results and not as_json:
            _print_side_by_side(exchange.label, results)
    if as_json:
        print_json(reports)
    sys.exit(has_failed)


def _edit(
    settings: Settings, exchange: Exchange, output: Path | None, channel: str | None, models: tuple[str, ...]
) -> Exchange:
    path = output or path_for_an_edit(settings.home, exchange)
    changed = edited(exchange, path, sources.key_remover(settings, exchange))
    if changed.text_field("model") != exchange.text_field("model"):
        changed = replace(changed, target=None, channel=None, url="")  # It goes by the routes.
    flags = [word for model in models for word in ("--model", model)]
    if name := channel or (not models and changed.channel):
        flags += ["--channel", name]
    again = sources.commands_for(settings, exchange, None, ()).plain("replay", str(path), *flags)
    warn(f"The edit is kept: {again} sends it again.")
    return changed


def _trials(
    settings: Settings,
    exchange: Exchange,
    channel: str | None,
    models: tuple[str, ...],
    forms: list[str],
    offline: bool,
) -> Iterator[_Trial]:
    names = dict.fromkeys(name.strip() for given in models for name in given.split(",") if name.strip())
    for model in list(names) or [""]:
        chosen = replay_target(settings, exchange, channel, model or None)
        where = f"{'simulator' if offline or not chosen.channel else chosen.channel.name}:{chosen.target.model}"
        yield from (_Trial(chosen, form, where) for form in forms)


def _confirm(settings: Settings, trials: list[_Trial]) -> None:
    """Ask before several billed requests. A channel with neither a key nor a price is the user's own server."""
    paid = [
        channel.name
        for channel, model in ((trial.chosen.channel, trial.chosen.target.model) for trial in trials)
        if channel and (channel.key_source or channel.headers or price_of(settings.prices, channel.name, model))
    ]
    if len(paid) > 1:
        question = f"Send {len(paid)} requests to {', '.join(dict.fromkeys(paid))}? They will be billed."
        click.confirm(printable(question), abort=True, err=True)


def _send(
    settings: Settings, exchange: Exchange, trials: list[_Trial], offline: bool
) -> list[tuple[_Trial, dict[str, Any]]]:
    ready, remover = [], sources.key_remover(settings, exchange)
    for trial in trials:
        try:
            sent = _prepared(settings, exchange, trial)
        except RelayError as error:
            warn(f"{exchange.label} is not sent to {trial.where}: {error}")
            continue
        ready.append((trial, sent, sending.sender_for(settings, replace(trial.chosen, target=sent.target), offline)))
    # Nothing is sent, and paid for, until every request has its channel and its key.
    return [(trial, _report(sender.send(sent), trial, settings, remover)) for trial, sent, sender in ready]


def _prepared(settings: Settings, exchange: Exchange, trial: _Trial) -> SentRequest:
    target = trial.chosen.target
    if exchange.is_translation:
        return SentRequest.translated(exchange.request, target)
    if trial.form == "raw":
        return SentRequest.foreseen(exchange.body(), target, repairs=False)
    return planned(settings, exchange, trial.chosen)


def _report(result: SendResult, trial: _Trial, settings: Settings, remover: KeyRemover) -> dict[str, Any]:
    answer, channel = result.answer, trial.chosen.channel
    items = loads_exactly(remover(json_text(answer.items).encode()))
    is_billed = answer.ending and not trial.where.startswith("simulator:")
    price = price_of(settings.prices, channel.name, trial.chosen.target.model) if channel and is_billed else None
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


def _print_side_by_side(label: str, results: list[tuple[_Trial, dict[str, Any]]]) -> None:
    trials = [trial for trial, _ in results]
    targets, forms = ({getattr(trial, name) for trial in trials} for name in ("where", "form"))
    if len(targets) == 1:
        label, headings = f"{label} -> {trials[0].where}", [trial.form for trial in trials]
    else:
        headings = [f"{trial.where}, {trial.form}" if len(forms) > 1 else trial.where for trial in trials]
    click.secho(printable(label), bold=True)
    columns = [map(lines_of, _cells(trial, result)) for trial, result in results]
    rows = [(name, *cells) for name, *cells in zip(_ROWS, *columns, strict=True) if any(cells)]
    print_table((Column(""), *headings), rows)


def _cells(trial: _Trial, result: dict[str, Any]) -> list[str]:
    took = duration(result["seconds"])
    if result["first_byte_seconds"] is not None and not result["error"]:
        took += f", first byte {duration(result['first_byte_seconds'])}"
    other_model = result["model"] if result["model"] != trial.chosen.target.model else ""
    output = "\n".join(map(_said, result["items"]))
    return [
        str(result["status"]),
        result["ending"],
        result["error"],
        took,
        result["tokens"],
        result["cost"],
        other_model,
        output,
    ]


def _said(item: dict[str, Any]) -> str:
    heading, text = heading_and_text(item)
    if heading == "reasoning":
        return describe(item)
    return text if heading == "assistant" else f"{heading}: {text}"
