from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

import click

from relaycore.cli import sources
from relaycore.cli.common import CommandError, chosen_settings, json_flag, settings_flags
from relaycore.cli.explanation import full_flag, most_lines
from relaycore.cli.output import print_body, print_field, warn
from relaycore.config.settings import Settings
from relaycore.core.wire.items import Json
from relaycore.core.wire.text import printable
from relaycore.debug.tools.differences import Difference, differences, lines_of_edit
from relaycore.debug.tools.report import cache_break
from relaycore.debug.tools.sent import DOUBTFUL, PROVENANCES, LoadedRequest, SentRequest
from relaycore.debug.tools.transcript import lines_of

_MARKS = {"added": "+", "removed": "-", "changed": "~", "moved": ">"}
_COLOURS = {"+": "green", "-": "red", "~": "yellow", ">": "cyan"}
_ALIKE_SHOWN = 3


@click.command()
@click.argument("first", required=False, metavar="[A]")
@click.argument("second", required=False, metavar="[B]")
@click.option("--flow", "flows", type=click.IntRange(1), multiple=True, metavar="N", help="The Nth request; A's first.")
@click.option("--client", is_flag=True, help="Compare two requests as the client wrote them.")
@sources.channel_flag
@sources.model_flag
@full_flag
@json_flag
@settings_flags
def diff(
    first: str | None,
    second: str | None,
    flows: tuple[int, ...],
    client: bool,
    channel: str | None,
    model: str | None,
    full: bool,
    as_json: bool,
) -> None:
    """Show what changed from turn A to turn B, or with one turn, what the relay changed in it.

    Each is an id or a file, as for `show`. --flow twice compares two requests of one file.
    """
    if len(flows) > 2:
        raise click.UsageError("--flow can be given once for each side.")
    settings, numbers = chosen_settings(), [*flows, None, None]
    one = last = _load(settings, sources.Selection(first, numbers[0], channel, model))
    label = one.exchange.label
    if second or len(flows) == 2:
        last = _load(settings, sources.Selection(second or first, numbers[1], channel, model))
        labels = label, last.exchange.label
        old, new = _compared(one, last, client), _compared(last, one, client)
        before, after = (None, None) if client else (one.shown_sent, last.shown_sent)
    elif (after := one.shown_sent) and not client:
        labels = f"{label}, from the client", f"{label}, to {after.target}"
        old, new = after.client, after.body
        before = None if channel or model else _sent_before(one)
    else:
        raise CommandError("Name a second turn." if client else f"{label}: only one side of it is known.")

    found = differences(old, new)
    broke = cache_break(before.body, after.body) if before and after else None
    if as_json:
        print_body({"old": labels[0], "new": labels[1], "differences": list(map(asdict, found)), "cache_break": broke})
        return
    click.secho(f"--- {printable(labels[0])}\n+++ {printable(labels[1])}", bold=True)
    click.echo("\n".join(_lines(found, most_lines(full))) or "No differences.")
    if broke:
        print_field("cache", f"broke {broke}", "yellow", indent=0)
    elif before and after:
        print_field("cache", "the earlier prompt is kept whole", indent=0)
    if after and after.translation and new is after.body:
        show = sources.commands_for(last).for_request("show", "--sent")
        print_field("note", f"It went as {after.target.profile.api}; {show} prints that form.", indent=0)


def _load(settings: Settings, selection: sources.Selection) -> LoadedRequest:
    request = sources.load_one(settings, selection, prefers_turns=True).require_body()
    if (sent := request.shown_sent) and sent.proof in DOUBTFUL:
        warn(f"{request.exchange.label} is {PROVENANCES[sent.proof]}.")
    return request


def _compared(request: LoadedRequest, other: LoadedRequest, client: bool) -> Json:
    """Return the body of `request` to compare with `other`.

    With `client`, that is the client's. Otherwise it is what was sent, in the Responses form if both were sent.
    """
    sent = request.shown_sent
    has_happened = [one is not None and one.proof != "foreseen" for one in (sent, other.shown_sent)]
    if client:
        body = request.client_body()
    elif sent and all(has_happened):
        body = sent.body
    else:
        body = request.upstream_body() if has_happened[0] else request.client_body() or request.upstream_body()
    if body is None:
        raise CommandError(f"{request.exchange.label}: that side of it is not there as a JSON object.")
    return body


def _sent_before(request: LoadedRequest) -> SentRequest | None:
    earlier = sources.saved_requests(request.settings).earlier(request.exchange)
    sent = LoadedRequest(request.settings, earlier).shown_sent if earlier else None
    return sent if sent and sent.proof != "mismatch" else None


def _lines(found: list[Difference], most: int | None) -> Iterator[str]:
    """Yield the diff's lines. With `most`, shorten long texts, and sum up a change that repeats in many items."""
    alike: Counter[str] = Counter()
    for difference in found:
        paths = ", ".join(edit.path for edit in difference.edits if None in (edit.old, edit.new))
        if most and paths and all(None in (edit.old, edit.new) for edit in difference.edits):
            alike[paths] += 1
            if alike[paths] > _ALIKE_SHOWN and difference.kind != "moved":
                continue
        yield from _lines_of(difference, most)
    for paths, count in alike.items():
        if count > _ALIKE_SHOWN:
            more = f"~ {count - _ALIKE_SHOWN} more lose or gain {paths}; --full lists them"
            yield click.style(printable(more), fg="yellow")


def _lines_of(difference: Difference, most: int | None) -> Iterator[str]:
    mark = _MARKS[difference.kind]
    place = " -> ".join(dict.fromkeys(filter(None, (difference.old, difference.new))))
    yield click.style(printable(f"{mark} {place} {difference.heading}".rstrip(), 200), fg=_COLOURS[mark], bold=True)
    if difference.text:
        yield click.style("\n".join(f"    {line}" for line in lines_of(difference.text, most)), fg=_COLOURS[mark])
    for edit in difference.edits:
        changed = [f"{sign} {text}" for sign, text in lines_of_edit(edit)]
        lines = [click.style(line, fg=_COLOURS.get(line[0])) for line in lines_of("\n".join(changed), most)]
        path = [printable(f"{edit.path}:", 200)] if edit.path else []
        yield "    " + (" " if len(lines) == 1 else "\n    ").join(path + lines)
