import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import click

from relaycore.cli.common import CommandError, json_flag, settings_for_reading
from relaycore.cli.explanation import full_flag, most_lines, print_facts, print_title
from relaycore.cli.output import print_body, print_field, warn
from relaycore.cli.sources import Selection, load_one, saved_requests, source_flags
from relaycore.config.routing.credentials import REDACTED
from relaycore.debug.tools.curl import curl_command
from relaycore.debug.tools.report import attempts_report, turn_report
from relaycore.debug.tools.sent import DOUBTFUL, PROVENANCES, LoadedRequest, SentRequest
from relaycore.debug.tools.transcript import StyledLine, item_lines, request_lines

_STYLES: dict[str, dict[str, Any]] = {"heading": {"fg": "cyan", "bold": True}, "note": {"fg": "yellow"}}


@click.command()
@source_flags
@click.option("--sent", is_flag=True, help="Only the request, as the upstream got it.")
@click.option("--client", is_flag=True, help="Only the request, as the client wrote it.")
@click.option("--answer", is_flag=True, help="Only the answer, as the client got it.")
@click.option("--curl", is_flag=True, help="Print a curl command that sends what was sent, with the key as a variable.")
@click.option("--raw", is_flag=True, help="With --curl: the request as the client wrote it, with no repair.")
@full_flag
@json_flag
def show(
    selection: Selection, sent: bool, client: bool, answer: bool, curl: bool, raw: bool, full: bool, as_json: bool
) -> None:
    """Print a turn as a conversation, with its repairs, losses, attempts and timings.

    With no id or file, the latest turn. With one side and --json, that body alone.
    """
    chosen = [side for side, is_set in (("sent", sent), ("client", client), ("answer", answer)) if is_set]
    if len(chosen) > 1:
        raise click.UsageError("Choose one of --sent, --client and --answer.")
    if curl and (as_json or client or answer):
        raise click.UsageError("--curl prints the request as it was sent, and takes no --json, --client or --answer.")
    if raw and not curl:
        raise click.UsageError("--raw needs --curl.")
    request, most = load_one(settings_for_reading(), selection, prefers_turns=True), most_lines(full)
    if curl:
        _show_curl(request.require_body(), raw)
    elif chosen:
        _show_side(request.require_body(), chosen[0], most, as_json)
    elif as_json:
        print_body(_report(request))
    else:
        _show_whole(request, most)


def _show_curl(request: LoadedRequest, raw: bool) -> None:
    exchange = request.exchange
    if request.was_refused:
        raise CommandError(f"{exchange.label}: The relay refused it, so nothing was sent.")
    chosen = request.replay_target()
    if chosen.channel is None:
        raise CommandError("The channel of this request is not in the settings; pick one with --channel.")
    if raw or exchange.is_translation:
        sent = request.unrepaired(chosen.target)
    else:
        sent = request.sent()
        if sent.proof != "saved":
            warn(f"This is {PROVENANCES[sent.proof]}.")
    saved = exchange if sent.proof == "saved" and exchange.sent else None
    if saved and not saved.url.startswith(chosen.channel.url):
        warn(f"Channel {chosen.channel.name} had another address then. The command uses today's.")
    content = (saved and saved.sent) or sent.content
    if (clean := request.remover(content)) != content or REDACTED.encode() in clean:
        warn("NOT EXACT: a key in the request's text, or what looks like one, was replaced.")
    command, variables = curl_command(sent, clean, chosen.channel, saved)
    if variables:
        click.echo(f"# Set {', '.join(variables)} first.")
    click.echo(f"{command}\n".encode(), nl=False)


def _show_side(request: LoadedRequest, side: str, most: int | None, as_json: bool) -> None:
    sent = request.shown_sent
    body, if_missing = {
        "sent": (request.upstream_body(), "The relay refused it, so nothing was sent"),
        "client": (request.client_body(), "The client's request is not there as a JSON object"),
        "answer": (request.answer_body(), "No answer is saved"),
    }[side]
    if body is None:
        raise CommandError(f"{request.exchange.label}: {if_missing}.")
    if side == "sent" and sent and sent.proof != "saved":
        warn(f"This is {PROVENANCES[sent.proof]}.")
    if as_json:
        print_body(body)
    elif side == "answer":
        _print_answer(request, most)
    else:
        _print_lines(request_lines(body, {}, most))


def _show_whole(request: LoadedRequest, most: int | None) -> None:
    settings, exchange = request.settings, request.exchange
    entry, sent = exchange.entry, request.shown_sent
    if entry:
        print_title(exchange.label, f"{entry.client_model or '?'} -> {entry.served_by}", entry)
    else:
        print_title(exchange.label, f"{sent.client['model']} -> {sent.target}" if sent else "a request", None)
    if body := request.client_body() or request.upstream_body():
        _print_lines(request_lines(body, _notes(sent) if sent else {}, most))
    _print_answer(request, most)
    click.echo()
    if repairs := entry.repairs if entry else Counter(one.rule.name for one in (sent.changes if sent else ())):
        print_field("repairs", ", ".join(f"{rule} ({count})" for rule, count in repairs.items()))
    if entry:
        print_facts(turn_report(entry, saved_requests(settings).earlier_entry(exchange), settings.prices))
    print_facts(attempts_report(exchange.attempts))
    if not exchange.is_kept:
        print_field("request", "no longer kept", "yellow")
    elif sent:
        print_field("sent", PROVENANCES[sent.proof], "yellow" if sent.proof in DOUBTFUL else None)


def _notes(sent: SentRequest) -> dict[int | None, list[str]]:
    notes, mood = defaultdict(list), "would be " if sent.proof == "foreseen" else ""
    for change in sent.changes:
        verb, rule = "adapted" if change.effect == "adapted" else "repaired", change.rule.name
        note = f"lost: {change.loss_phrase} ({rule})" if change.loss else f"{verb}: {rule}"
        notes[change.position].append(mood + note)
    return notes


def _report(request: LoadedRequest) -> dict[str, Any]:
    exchange, sent = request.exchange, request.shown_sent
    changes = sent.changes if sent else []
    return {
        "label": exchange.label,
        "turn": asdict(exchange.entry) if exchange.entry else None,
        "proof": sent.proof if sent else None,
        "changes": [
            {"rule": one.rule.name, "position": one.position, "effect": one.effect, "loss": one.loss_phrase or None}
            for one in changes
        ],
        "client": request.client_body(),
        "sent": request.upstream_body(),
        "answer": request.answer_body(),
    }


def _print_answer(request: LoadedRequest, most: int | None) -> None:
    _print_lines(item_lines("output", (request.answer_body() or {}).get("output", []), {}, most))
    if (error := request.shown.recorded_error()) and error.message:
        print_field("error", error.message, "red", indent=0)


def _print_lines(lines: Iterable[StyledLine]) -> None:
    # A turn can have tens of thousands of lines, so write them in one call, and style them only for a terminal.
    styles = _STYLES if sys.stdout.isatty() else {}
    texts = (click.style(text, **styles[kind]) if kind in styles else text for kind, text in lines)
    click.echo("".join(f"{text}\n" for text in texts), nl=False)
