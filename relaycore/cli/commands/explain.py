import sys
from contextlib import suppress
from dataclasses import asdict

import click

from relaycore.cli import sources
from relaycore.cli.common import chosen_settings, json_flag
from relaycore.cli.failure import Failure
from relaycore.cli.output import print_field, print_json
from relaycore.debug import explain as explaining
from relaycore.debug.conversation import LEGEND
from relaycore.debug.planning import plan_of
from relaycore.debug.refusal import RefusalFacts
from relaycore.routing.routes import Destination
from relaycore.settings import Settings
from relaycore.sources.exchange import Exchange
from relaycore.wire.errors import RelayError
from relaycore.wire.text import printable

_COLOURS = {"rejected": "red", "dropped": "yellow", "lost": "yellow"}
_SHOWN_PER_RULE = 10


@click.command()
@sources.source_flags
@json_flag
def explain(source: str | None, channel: str | None, model: str | None, flow: int | None, as_json: bool) -> None:
    """Say what the upstream rejects or drops in a request, item by item. Offline.

    Takes a flow dump, a HAR file, a request body, a capture, a rollout, or the id of a turn or a thread;
    with none, the latest failure.
    """
    settings = chosen_settings()
    explanations = [_explained(settings, one, channel, model) for one in sources.load(settings, source, flow)]
    if as_json:
        print_json([asdict(explanation) for explanation in explanations])
    else:
        for explanation in explanations:
            print_explanation(explanation)
        click.secho(LEGEND, dim=True)
    sys.exit(any(explanation.has_problem for explanation in explanations))


def _explained(
    settings: Settings, exchange: Exchange, channel: str | None, model: str | None
) -> explaining.Explanation:
    explanation = _explained_for(settings, exchange, channel, model)
    if (channel or model) and explanation.verdict:  # The recorded error is not that target's.
        with suppress(Failure, RelayError):
            as_recorded = _explained_for(settings, exchange, None, None)
            explanation.cause, explanation.verdict = as_recorded.cause, as_recorded.verdict
    return explanation


def _explained_for(
    settings: Settings, exchange: Exchange, channel: str | None, model: str | None
) -> explaining.Explanation:
    chosen = sources.replay_target(settings, exchange, channel, model)
    # A dump has what was sent at the time, and the profile that it was made with.
    if chosen.channel and exchange.target != chosen.target:
        with suppress(RelayError):
            plan = plan_of(settings, exchange, Destination(chosen.channel, chosen.target.model))
            return explaining.explain(exchange, plan.target, plan)
    return explaining.explain(exchange, chosen.target)


def _print_refusal(facts: RefusalFacts) -> None:
    if facts.place:
        print_field("place", facts.place, "red")
    share = (
        f", {facts.image_bytes / facts.body_bytes:.0%} of it in {facts.images} images"
        if facts.images
        else ", no images"
    )
    print_field("sent", f"{facts.body_bytes:,} bytes{share}" + f", to {facts.url}" * bool(facts.url))
    if len(facts.new_items) > _SHOWN_PER_RULE:
        print_field("new", f"{len(facts.new_items) - _SHOWN_PER_RULE} items, and these; --json lists them all")
    for item in facts.new_items[-_SHOWN_PER_RULE:]:
        print_field("new", item)
    for number, attempt in enumerate(facts.attempts, 1):
        tried = f"{attempt['channel']}:{attempt['model']}, {attempt['remedy'] or 'as repaired'}"
        print_field(f"attempt {number}", f"{tried} -> {attempt['status'] or 'no answer'} {attempt['error'][:120]}")


def print_explanation(explanation: explaining.Explanation) -> None:
    click.secho(printable(f"{explanation.label}: {explanation.model} -> {explanation.target}"), bold=True)
    if explanation.before:
        print_field("before", explanation.before)
        print_field("after", explanation.after)
    by_rule: dict[str, list[explaining.Finding]] = {}
    for finding in explanation.findings:
        by_rule.setdefault(finding.rule, []).append(finding)
    for rule, findings in by_rule.items():
        click.echo()
        print_field(findings[0].effect, rule, _COLOURS[findings[0].effect])
        for finding in findings[:_SHOWN_PER_RULE]:
            print_field(finding.where, finding.item, "cyan", indent=4)
        if len(findings) > _SHOWN_PER_RULE:
            print_field("", f"and {len(findings) - _SHOWN_PER_RULE} more; --json lists them", indent=4)
        for symptom in dict.fromkeys(finding.upstream for finding in findings[:_SHOWN_PER_RULE]):
            print_field("upstream", symptom, indent=4)
        print_field("fix", findings[0].fix, indent=4)
    click.echo()
    if explanation.adapted:
        print_field("adapted", ", ".join(f"{rule} ({count})" for rule, count in explanation.adapted.items()))
    if explanation.cache_break:
        print_field("cache", f"broke {explanation.cache_break}", "yellow")
    if explanation.error:
        print_field("recorded", f"{explanation.status or 'no answer:'} {explanation.error}", "red")
        cause = explanation.cause
        print_field("cause", f"{cause.where}, {cause.rule}" if cause else explanation.verdict, "red")
    if explanation.refusal:
        _print_refusal(explanation.refusal)
    if not explanation.has_problem:
        print_field("ok", "No findings.", "green")
    if explanation.adapted or explanation.cache_break or explanation.error or not explanation.findings:
        click.echo()
