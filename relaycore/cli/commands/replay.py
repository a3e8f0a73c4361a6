import sys

import click

from relaycore.cli import sources
from relaycore.cli.common import chosen_settings, json_flag
from relaycore.cli.output import print_json, print_table, warn
from relaycore.debug.conversation import describe
from relaycore.debug.planning import plan_of
from relaycore.debug.send import Outcome
from relaycore.debug.targets import replay_target
from relaycore.repair import Target, repair
from relaycore.routing.routes import Destination
from relaycore.wire.errors import RelayError
from relaycore.wire.items import Json


@click.command()
@sources.source_flags
@sources.raw_flag
@sources.offline_flag
@click.option("--compare", is_flag=True, help="Send both forms, raw and repaired.")
@json_flag
def replay(
    source: str | None,
    channel: str | None,
    model: str | None,
    flow: int | None,
    raw: bool,
    offline: bool,
    compare: bool,
    as_json: bool,
) -> None:
    """Send saved requests again, to a configured channel or to the simulator."""
    settings = chosen_settings()
    forms = ["raw", "repaired"] if compare else ["raw" if raw else "repaired"]
    reports, failed = [], False
    for exchange in sources.load(settings, source, flow):
        try:
            body, chosen = exchange.body(), replay_target(settings, exchange, channel, model)
            bodies = {"raw": prepared(body, chosen.target, raw=True)}
            if "repaired" in forms and chosen.channel:
                destination = Destination(chosen.channel, chosen.target.model)
                bodies["repaired"] = plan_of(settings, exchange, destination).repaired.body
            elif "repaired" in forms:
                bodies["repaired"] = prepared(body, chosen.target, raw=False)
        except RelayError as error:
            warn(f"{exchange.label} is not sent: {error}")
            failed = True
            continue
        send = sources.sender_for(settings, exchange, chosen, offline)
        results = {form: _result(send(bodies[form])) for form in forms}
        failed |= bool(results[forms[-1]]["error"])
        where = f"{'simulator' if offline or not chosen.channel else chosen.channel.name}:{chosen.target.model}"
        reports.append({"label": exchange.label, "target": where, **results})
        if not as_json:
            rows = [[name, *(result[name] for result in results.values())] for name in results[forms[0]]]
            print_table([f"{exchange.label} -> {where}", *forms], (row for row in rows if any(row[1:])))
    if as_json:
        print_json(reports)
    sys.exit(failed)


def prepared(body: Json, target: Target, raw: bool) -> Json:
    return {**body, "model": target.model} if raw else repair(body, target).body


def _result(outcome: Outcome) -> dict[str, object]:
    answer = outcome.answer
    return {
        "status": outcome.status,
        "ending": answer.ending or "",
        "error": outcome.error.message if outcome.error else "",
        "tokens": "{} in, {} cached, {} out".format(*answer.tokens()) if answer.ending else "",
        "output": "; ".join(describe(item, 40) for item in answer.items),
    }
