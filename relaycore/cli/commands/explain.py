import sys
from contextlib import suppress
from dataclasses import asdict, replace

import click

from relaycore.cli import sources
from relaycore.cli.common import chosen_settings, json_flag
from relaycore.cli.explanation import print_explanation
from relaycore.cli.output import print_json
from relaycore.core.wire.errors import RelayError, SettingError
from relaycore.debug.sources.threads import thread_ids
from relaycore.debug.tools import explain as explaining
from relaycore.debug.tools.advice import CommandLines
from relaycore.debug.tools.sent import LoadedRequest


@click.command()
@sources.source_flags
@json_flag
def explain(selection: sources.Selection, as_json: bool) -> None:
    """Say what happened to a turn, or what the upstream would reject or drop in a request. Offline.

    Takes the id of a turn or a thread, a flow dump, a HAR file, a request body, a capture or a rollout;
    with none, the latest failure.
    """
    settings, threads = chosen_settings(), set(thread_ids())
    explanations = [_explained(one, sources.commands_for(one, threads)) for one in sources.load(settings, selection)]
    if as_json:
        print_json([asdict(explanation) for explanation in explanations])
    else:
        for number, explanation in enumerate(explanations):
            if number:
                click.echo()
            print_explanation(explanation, settings.prices)
    sys.exit(any(explanation.has_problem for explanation in explanations))


def _explained(request: LoadedRequest, commands: CommandLines) -> explaining.Explanation:
    saved, exchange, remover = sources.saved_requests(request.settings), request.exchange, request.remover
    earlier_turn, shown = saved.earlier_entry(exchange), request.shown
    if exchange.entry and not (exchange.is_kept or request.has_other_target):
        return explaining.explain_record(shown, exchange.entry, earlier_turn, commands)
    try:
        sent = request.require_body().sent().without_keys(remover)
    except RelayError as refusal:
        return explaining.explain_unreadable(shown, refusal, commands)
    earlier = None
    if before := saved.earlier(exchange):
        with suppress(RelayError, SettingError):
            earlier = replace(request, exchange=before).sent().without_keys(remover)
    explanation = explaining.explain(shown, sent, earlier, earlier_turn, commands)
    if request.has_other_target and explanation.verdict:  # The recorded error came from the original target.
        as_recorded = _explained(replace(request, channel=None, model=None), commands)
        explanation.cause, explanation.verdict = as_recorded.cause, as_recorded.verdict
        explanation.next_step = as_recorded.next_step
    return explanation
