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
from relaycore.debug.tools.culprit import Culprit, CulpritFinder, number_in_thread
from relaycore.debug.tools.minimize import Shrinker, depends_on_request, known_faults, signature
from relaycore.debug.tools.refusal import CommandLines
from relaycore.debug.tools.send import Sender, SendResult
from relaycore.debug.tools.sent import SentRequest, replay_target, sent_of
from relaycore.debug.tools.transcript import describe, row
from relaycore.proxy.healing.classify import Cause

_PLACES_SHOWN = 10
_SHARE_FOR_PROOF = 12
"""One request in so many is kept back from the search, to test its result."""
_SPENT = "the budget is spent"


class _Stop(Exception):
    """Ends the search: the budget is spent, or the upstream's failure says nothing about the request."""


class _Budget:
    """Sends requests up to a limit, and none twice."""

    def __init__(self, sender: Sender, limit: int) -> None:
        self._sender, self.limit, self.spent = sender, limit, 0
        self._results: dict[int, SendResult] = {}

    def ask(self, sent: SentRequest, kept_back: int = 0) -> SendResult:
        if (fingerprint := hash((sent.content, sent.target.profile.api))) not in self._results:
            if self.spent >= self.limit - kept_back:
                raise _Stop(_SPENT)
            self.spent += 1
            self._results[fingerprint] = self._sender.send(sent, until_output=True)
        result = self._results[fingerprint]
        if result.error and not depends_on_request(result):
            raise _Stop(f"the upstream gave no verdict: {result.status} {result.error.message}")
        return result

    def is_accepted(self, body: Json, target: Target, repairs: bool) -> bool:
        with suppress(_Stop, RelayError):
            return self.ask(SentRequest.foreseen(body, target, repairs)).error is None
        return False


@click.command()
@sources.source_flags
@sending.raw_flag
@sending.offline_flag
@click.option("-o", "--output", type=Path, required=True, metavar="OUT", help="Where the smallest body goes.")
@click.option("--budget", type=click.IntRange(1), help="The most requests to send; default: 99, or 5000 offline.")
@json_flag
def minimize(
    source: str | None,
    channel: str | None,
    model: str | None,
    flow: int | None,
    raw: bool,
    offline: bool,
    output: Path,
    budget: int | None,
    as_json: bool,
) -> None:
    """Shrink a failing request to the smallest body that gives the same error."""
    settings = chosen_settings()
    exchange = sources.with_request(sources.load_one(settings, source, flow))
    original, chosen = exchange.body(), replay_target(settings, exchange, channel, model)
    target, remover = chosen.target, sources.key_remover(settings, exchange)
    requests = _Budget(sending.sender_for(settings, chosen, offline), budget or (5000 if offline else 99))
    if chosen.channel and not offline:
        name = chosen.channel.name
        warn(f"This sends at most {requests.limit} requests to {name}. Accepted ones cost their input tokens.")

    def fails_alike(result: SendResult) -> bool:
        return result.error is not None and signature(result.status, result.error, original) == wanted

    def still_fails(body: Json) -> bool:
        if raw and not known_faults(body, target) <= faults:
            return False
        try:
            sent = SentRequest.foreseen(body, target, not raw)
        except RelayError:  # The upstream's protocol cannot carry what is left.
            return False
        if not fails_alike(result := requests.ask(sent, requests.limit // _SHARE_FOR_PROOF)):
            return False
        failures.append(result)
        write_json(output, {**body, "model": target.model})
        size = f"{len(input_items(body))} items, {len(json_text(body))} characters"
        warn(f"request {requests.spent} of {requests.limit}: {size}")
        return True

    try:
        first = requests.ask(SentRequest.foreseen(original, target, not raw))
    except _Stop as stop:
        warn(f"Nothing was shrunk: {stop}")
        sys.exit(1)
    if first.error is None:
        warn("The request is accepted, so there is nothing to shrink." + ("" if raw else " --raw skips the repair."))
        sys.exit(1)
    wanted, faults, stopped = signature(first.status, first.error, original), known_faults(original, target), ""
    shrinker, failures = Shrinker(original, still_fails), [first]
    write_json(output, original)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if not offline and not original.get("stream") and still_fails({**original, "stream": True}):
            shrinker.best = {**original, "stream": True}
        shrinker.run(cuts_texts=not (first.verdict and first.verdict.cause is Cause.OVERFLOW))
    except (_Stop, KeyboardInterrupt) as stop:
        stopped = str(stop) or "interrupted"
    smallest = shrinker.best
    write_json(output, {**smallest, "model": target.model})

    commands, items = sources.commands_for(settings, exchange, source, thread_ids()), input_items(original)
    where = ["--channel", chosen.channel.name, "--model", target.model] if chosen.channel else []
    culprit, curl = Culprit(), None
    if stopped in ("", _SPENT):
        finder = CulpritFinder(original, shrinker, target, raw, requests.is_accepted, remover, notice_for)
        culprit = finder.find(failures[-1])
        # `show` goes by today's profile and lessons, which may not be those of the turn.
        with suppress(_Stop, RelayError):
            saved = Exchange(str(output), output.read_bytes() if output.is_file() else b"")
            if chosen.channel and (
                raw or fails_alike(requests.ask(sent_of(settings, saved, chosen.channel.name, target.model)))
            ):
                curl = commands.plain("show", str(output), "--curl", *where, *["--raw"] * raw)
    if stopped and not culprit.description:
        flags = [*where, *["--raw"] * raw, *["--offline"] * offline]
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
        print_field("place", f"input[{place}] {describe(json.loads(remover.text(json_text(items[place]))))}", indent=0)
    if culprit.remedy and not culprit.is_known:
        for key, value in culprit.remedy.items():
            print_field("fix", f"{key}: {json.dumps(value)}", indent=0)
    if curl:
        print_field("curl", f"{curl} prints the request for the upstream's support.", indent=0)
    print_field("next", next_step, "cyan", indent=0)
    sys.exit(bool(stopped))


def _next_step(
    settings: Settings, culprit: Culprit, items: list[Json], target: Target, commands: CommandLines
) -> str | None:
    """Return the step that gets past the culprit, if one is known to."""
    doubt = (
        "" if culprit.is_only_fault else " The whole request was not seen to pass with it, and may have another fault."
    )
    if culprit.is_known:
        return commands.through_the_relay() + doubt
    if culprit.remedy:
        name, profiles = target.profile.name, settings.profiles
        file = profiles.source(name) if profiles.is_own(name) else settings.home / "profiles" / f"{name}.yaml"
        return f"Add the fix to {file}.{doubt}"
    if not culprit.is_only_fault:
        return None
    them = "it" if len(culprit.places) == 1 else "them"
    if numbers := _numbers(settings, commands.thread, items, culprit.places):
        without = (word for number in numbers for word in ("--without", str(number)))
        return f"{commands.for_thread('rescue', *without)} goes on without {them}."
    return f"Leave {them} out of the request, which is then accepted."


def _numbers(settings: Settings, thread: str, items: list[Json], places: list[int]) -> list[int]:
    """Convert positions in the request to the numbers for `rescue --without`; none, unless it takes them all."""
    if not thread:
        return []
    try:
        request = sources.saved_requests(settings).thread(thread)
        stored = [item for item, _ in request.numbered]
        found = (number_in_thread(items[place], stored, place) for place in places)
        numbers = list(chosen_items(request, (number for number in found if number is not None)).values())
    except SettingError:
        return []
    return numbers if len(numbers) == len(places) else []
