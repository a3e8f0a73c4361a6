import json
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click

from relaycore.cli import sources
from relaycore.cli.commands.replay import prepared
from relaycore.cli.common import chosen_settings, json_flag
from relaycore.cli.output import print_field, print_json, warn, write_json
from relaycore.debug.conversation import row
from relaycore.debug.explain import cause_of, problems_in
from relaycore.debug.minimize import Shrinker, known_faults, signature
from relaycore.debug.refusal import cures
from relaycore.debug.send import Outcome
from relaycore.debug.targets import replay_target
from relaycore.profiles import refusals
from relaycore.profiles.layers import with_remedy
from relaycore.repair import Target, repair
from relaycore.wire.items import Json, input_items, json_text

# These say nothing about the request, so they can neither be shrunk nor guide the search.
_NO_VERDICT = (0, 401, 402, 403, 408, 429, 502, 503, 504)
_CURES_TRIED = 6


class _Stop(Exception):
    pass


@click.command()
@sources.source_flags
@sources.raw_flag
@sources.offline_flag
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
    exchange = sources.load_one(settings, source, flow)
    chosen = replay_target(settings, exchange, channel, model)
    send = sources.sender_for(settings, exchange, chosen, offline)
    limit, spent = budget or (5000 if offline else 99), 0
    if chosen.channel and not offline:
        warn(f"This sends at most {limit} requests to {chosen.channel.name}. Accepted ones cost their input tokens.")

    def ask(body: Json, target: Target | None = None) -> Outcome:
        nonlocal spent
        if spent == limit:
            raise _Stop("the budget is spent")
        spent += 1
        outcome = send(prepared(body, target or chosen.target, raw and not target), verdict_only=True)
        if outcome.status in _NO_VERDICT and outcome.error:
            raise _Stop(f"the upstream gave no verdict: {outcome.status} {outcome.error.message}")
        return outcome

    def still_fails(body: Json) -> bool:
        if raw and not known_faults(body, chosen.target) <= faults:
            return False
        status, error, _ = ask(body)
        if not error or signature(status, error, original) != wanted:
            return False
        write_json(output, {**body, "model": chosen.target.model})
        warn(f"request {spent} of {limit}: {len(input_items(body))} items, {len(json_text(body))} characters")
        return True

    original = exchange.body()
    try:
        status, error, _ = ask(original)
    except _Stop as stop:
        warn(f"Nothing was shrunk: {stop}")
        sys.exit(1)
    if error is None:
        warn("The request is accepted, so there is nothing to shrink." + ("" if raw else " --raw skips the repair."))
        sys.exit(1)
    wanted, faults, stopped = signature(status, error, original), known_faults(original, chosen.target), ""
    shrinker = Shrinker(original, still_fails)
    write_json(output, original)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if not offline and not original.get("stream") and still_fails({**original, "stream": True}):
            shrinker.best = {**original, "stream": True}
        shrinker.run()
    except (_Stop, KeyboardInterrupt) as stop:
        stopped = str(stop) or "interrupted"
    write_json(output, {**shrinker.best, "model": chosen.target.model})

    items, culprit, cure, is_proven = input_items(shrinker.best), None, None, False
    known = problems_in(repair(shrinker.best, chosen.target).changes) if raw else []
    if cause := cause_of(error.message, known):
        culprit, cure = f"what the rule {cause.rule.name} repairs", {"select": [cause.rule.name]}
    elif refusals.cause_of(chosen.target.profile, status, error) is refusals.Cause.MODERATION:
        culprit = "the text that is left, which the upstream's moderation refuses"
    elif suspects := cures(prepared(shrinker.best, chosen.target, raw), chosen.target.profile, status, error):
        culprit, cure = suspects[0]
        with suppress(_Stop, KeyboardInterrupt):
            for words, overlay in suspects[:_CURES_TRIED]:
                cured = replace(chosen.target, profile=with_remedy(chosen.target.profile, overlay))
                if is_proven := ask(shrinker.best, cured).error is None:
                    culprit, cure = words, overlay
                    break
    if as_json:
        report = {"error": error.message, "items": len(items), "requests": spent, "stopped": stopped or None}
        print_json(report | {"culprit": culprit, "cure": cure, "cure_was_accepted": is_proven})
    else:
        print_field("error", f"{status} {error.message}", indent=0)
        print_field("smallest", f"{row(items)} ({len(items)} of {len(input_items(original))} items)", indent=0)
        print_field("written", f"{output}, after {spent} requests" + (f"; {stopped}" if stopped else ""), indent=0)
        print_field("culprit", culprit or "nothing that a profile can change", indent=0)
        if cure:
            proof = "the relay has it on" if cause else "accepted with it" if is_proven else "not shown to work"
            for key, value in cure.items():
                print_field("cure", f"{key}: {json.dumps(value)}  # in a profile; {proof}", indent=0)
    sys.exit(bool(stopped))
