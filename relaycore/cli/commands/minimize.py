import json
import signal
import sys
from contextlib import suppress
from pathlib import Path

import click

from relaycore.cli import sending, sources
from relaycore.cli.common import chosen_settings, json_flag
from relaycore.cli.output import print_field, print_json, warn, write_json
from relaycore.config.settings import Settings
from relaycore.core.repair import Target
from relaycore.core.wire.errors import RelayError, SettingError
from relaycore.core.wire.items import Json, input_items, json_text
from relaycore.debug.rescue.history import chosen_items, notice_for
from relaycore.debug.sources.exchange import Exchange
from relaycore.debug.sources.threads import thread_ids
from relaycore.debug.tools.advice import CommandLines
from relaycore.debug.tools.minimize import BUDGET_SPENT, Culprit, Minimizer, RequestBudget, SearchStopped
from relaycore.debug.tools.sent import LoadedRequest, SentRequest
from relaycore.debug.tools.transcript import describe, heading_and_text, row

_PLACES_SHOWN = 10
_NOT_PROVEN = " The whole request was not seen to pass with it, and may have another fault."


@click.command()
@sources.source_flags
@sending.raw_flag
@sending.offline_flag
@click.option("-o", "--output", type=Path, required=True, metavar="OUT", help="Where the smallest body goes.")
@click.option("--budget", type=click.IntRange(1), help="The most requests to send; default: 99, or 5000 offline.")
@json_flag
def minimize(
    selection: sources.Selection, raw: bool, offline: bool, output: Path, budget: int | None, as_json: bool
) -> None:
    """Shrink a failing request to the smallest body that gives the same error."""
    settings = chosen_settings()
    request = sources.load_one(settings, selection).require_body()
    original, chosen = request.exchange.body(), request.replay_target()
    target, remover = chosen.target, request.remover
    requests = RequestBudget(sending.sender_for(settings, chosen, offline), budget or (5000 if offline else 99))
    if chosen.channel and not offline:
        name = chosen.channel.name
        warn(f"This sends at most {requests.limit} requests to {name}. Accepted ones cost their input tokens.")

    def keep_smaller(body: Json) -> None:
        write_json(output, {**body, "model": target.model})
        size = f"{len(input_items(body))} items, {len(json_text(body))} characters"
        warn(f"request {requests.spent} of {requests.limit}: {size}")

    try:
        first = requests.send(SentRequest.foreseen(original, target, not raw))
    except SearchStopped as stop:
        warn(f"Nothing was shrunk: {stop}")
        sys.exit(1)
    if first.error is None:
        warn("The request is accepted, so there is nothing to shrink." + ("" if raw else " --raw skips the repair."))
        sys.exit(1)
    minimizer = Minimizer(original, target, raw, requests, first, remover, notice_for, keep_smaller)
    shrinker, stopped = minimizer.shrinker, ""
    write_json(output, original)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        minimizer.shrink(asks_for_stream=not offline)
    except (SearchStopped, KeyboardInterrupt) as stop:
        stopped = str(stop) or "interrupted"
    smallest = shrinker.best
    write_json(output, {**smallest, "model": target.model})

    commands, items = sources.commands_for(request, thread_ids()), input_items(original)
    where = ["--channel", chosen.channel.name, "--model", target.model] if chosen.channel else []
    raw_flag = ["--raw"] if raw else []
    culprit, curl = Culprit(), None
    if stopped in ("", BUDGET_SPENT):
        culprit = minimizer.culprit()
        if chosen.channel and (raw or _fails_as_shown(settings, minimizer, output, chosen.channel.name)):
            curl = commands.plain("show", str(output), "--curl", *where, *raw_flag)
    if stopped and not culprit.description:
        flags = [*where, *raw_flag, *(["--offline"] if offline else [])]
        next_step = f"{commands.plain('minimize', str(output), '-o', str(output), *flags)} goes on from here."
    else:
        next_step = _next_step(settings, culprit, items, target, commands) or (
            f"{commands.plain('share', str(output), '-o', 'report.json', *where)} makes a copy for a bug report."
        )
    if as_json:
        report = {"error": first.error.message, "items": len(shrinker.places), "requests": requests.spent}
        report |= {"stopped": stopped or None, "culprit": culprit.description, "cure": culprit.remedy}
        report |= {"cure_was_accepted": bool(culprit.remedy), "places": culprit.places}
        print_json(report | {"next_step": next_step, "curl": curl and curl.strip("`")})
        sys.exit(bool(stopped))
    print_field("error", f"{first.status} {first.error.message}", indent=0)
    print_field("smallest", f"{row(input_items(smallest))} ({len(shrinker.places)} of {len(items)} items)", indent=0)
    print_field("written", f"{output}, after {requests.spent} requests" + (f"; {stopped}" if stopped else ""), indent=0)
    print_field("culprit", culprit.description or "not found: no change that was tried made it pass", indent=0)
    for place in culprit.places[:_PLACES_SHOWN]:
        print_field("place", f"input[{place}] {describe(remover.json(items[place]))}", indent=0)
    if culprit.remedy and not culprit.is_known:
        for key, value in culprit.remedy.items():
            print_field("fix", f"{key}: {json.dumps(value)}", indent=0)
    if curl:
        print_field("curl", f"{curl} prints the request for the upstream's support.", indent=0)
    print_field("next", next_step, "cyan", indent=0)
    sys.exit(bool(stopped))


def _fails_as_shown(settings: Settings, minimizer: Minimizer, output: Path, channel: str) -> bool:
    """Whether the smallest request still fails as `show` plans it, by today's profile and lessons."""
    saved = Exchange(str(output), output.read_bytes() if output.is_file() else b"")
    with suppress(SearchStopped, RelayError):
        sent = LoadedRequest(settings, saved, channel=channel, model=minimizer.target.model).sent()
        return minimizer.fails_alike(minimizer.budget.send(sent))
    return False


def _next_step(
    settings: Settings, culprit: Culprit, items: list[Json], target: Target, commands: CommandLines
) -> str | None:
    """Return advice on how to get past the culprit, or None if no way is known."""
    doubt = "" if culprit.is_only_fault else _NOT_PROVEN
    if culprit.is_known:
        return commands.through_the_relay() + doubt
    if culprit.remedy:
        name, profiles = target.profile.name, settings.profiles
        file = profiles.source(name) if profiles.is_own(name) else settings.home / "profiles" / f"{name}.yaml"
        return f"Add the fix to {file}.{doubt}"
    if not culprit.is_only_fault:
        return None
    them = "it" if len(culprit.places) == 1 else "them"
    if numbers := _rescue_numbers(settings, commands.thread, items, culprit.places):
        without = (word for number in numbers for word in ("--without", str(number)))
        return f"{commands.for_thread('rescue', *without)} goes on without {them}."
    return f"Leave {them} out of the request, which is then accepted."


def _rescue_numbers(settings: Settings, thread: str, items: list[Json], places: list[int]) -> list[int]:
    """Convert positions in the request to numbers for `rescue --without`. Return [] unless all can be converted."""
    if not thread:
        return []
    try:
        request = sources.saved_requests(settings).thread(thread)
        stored, found = [heading_and_text(item) for item, _ in request.numbered], []
        for place in places:  # A rollout may have more or fewer items than the request, so each is found by its text.
            wanted = heading_and_text(items[place])
            if alike := [at for at, text in enumerate(stored) if text == wanted]:
                found.append(min(alike, key=lambda at: abs(at - place)))
        numbers = list(chosen_items(request, found).values())
    except SettingError:
        return []
    return numbers if len(numbers) == len(places) else []
