import glob
import json
import re
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from relaycore import shell
from relaycore.cli.common import CommandError, chosen_settings, json_flag, settings_flags, shown_settings_arguments
from relaycore.cli.output import print_field, print_heading, print_json, print_line, warn
from relaycore.cli.sources import saved_requests
from relaycore.codex.configuration import configuration
from relaycore.config.routing.environment import codex_home
from relaycore.config.settings import Settings
from relaycore.core.repair import Target
from relaycore.debug.rescue.history import CopyChange, copied_history
from relaycore.debug.rescue.upstream import ProviderResolver, is_misspelling, nearest_model
from relaycore.debug.rescue.writer import RescuedThread
from relaycore.debug.sources.threads import list_threads
from relaycore.proxy.healing.classify import Cause, cause_of
from relaycore.records.routes import LostRouteGuard
from storage import SessionLog

_PLACES_SHOWN = 8


def _check_name(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value is not None and not (value.strip() and value.isprintable() and not value.startswith("-")):
        raise click.BadParameter("expected a name")
    return value


def _parse_positions(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[int]:
    found = [re.fullmatch(r"(?:input\[)?(\d{1,9})]?", word.strip()) for value in values for word in value.split(",")]
    if not all(found):
        raise click.BadParameter("expected an item's number, as in input[N]")
    return [int(match[1]) for match in found if match]


@click.command()
@click.argument("thread", required=False)
@click.option("--last", is_flag=True, help="Take the thread that was used last.")
@click.option("--model", callback=_check_name, help="The model that the copy will go on with; default: the thread's.")
@click.option("--provider", callback=_check_name, help="Move the copy to this provider of Codex's.")
@click.option("--channel", help="Fit the copy to this channel's upstream, if no route names the model.")
@click.option(
    "--without", multiple=True, metavar="N", callback=_parse_positions, help="Leave out input[N]; can be repeated."
)
@click.option("--dry-run", is_flag=True, help="Show the changes, and write nothing.")
@json_flag
@settings_flags
def rescue(
    thread: str | None,
    last: bool,
    model: str | None,
    provider: str | None,
    channel: str | None,
    without: list[int],
    dry_run: bool,
    as_json: bool,
) -> None:
    """Copy a thread into a new one that plain Codex, with no relay, can continue.

    THREAD is a thread's id or either end of it, the id of one of its turns, or a rollout. It is left as it is.
    """
    if last == (thread is not None):
        raise click.UsageError("Name a THREAD, or use --last.")
    settings, home = chosen_settings(), codex_home()
    request = saved_requests(settings).thread(_last_thread(home) if thread is None else thread)
    rollout, upstreams = request.rollout, ProviderResolver(settings, home)
    if not (model := model or rollout.state.model):
        raise CommandError(f"{rollout.path}: this thread names no model; choose one with --model.")
    nearest = None if channel else nearest_model(model, rollout.state.model, settings, home)
    if nearest and is_misspelling(model, nearest):
        raise CommandError(
            f"Unknown model {model!r}; did you mean {nearest}? With --channel, a name is taken as it is."
        )
    target = upstreams.target(model, provider or (rollout.provider if model == rollout.state.model else ""), channel)
    if not (channel or provider):
        _check_route(settings, rollout.id, model)
    route = settings.router.route_for(model)
    routed_to = route.targets[0][0] if route else None
    relays_to = settings.router.channels[channel] if channel else routed_to
    is_chosen, provider = bool(provider), provider or upstreams.provider_for(target, rollout.provider)
    needs_relay = bool(relays_to) and not is_chosen and upstreams.needs_relay(provider, target, relays_to)
    log = SessionLog(settings.storage)
    history = copied_history(request, target, log, without, keeps_provider=rollout.provider in (provider, ""))
    if not history.items:
        raise CommandError(f"{rollout.path}: this thread has no history to rescue.")

    warnings = history.warnings + ([] if needs_relay else _provider_warnings(upstreams, provider, target))
    if nearest:
        warnings.append(f"Neither the routes nor Codex know the model {model}; did you mean {nearest}?")
    error = rollout.state.error
    if error and not without and cause_of(target.profile, rollout.state.status, error) is Cause.MODERATION:
        warnings.append("Moderation refused this thread. `relaycore threads THREAD` numbers its items, for --without.")
    approval_policy = configuration(home).get("approval_policy") or "on-request"
    resumed_model = model if needs_relay else target.model
    copy = RescuedThread(rollout, history, resumed_model, provider, approval_policy)
    try:
        written = None if dry_run else copy.write(home)
    except OSError as error:
        raise CommandError(f"No copy was made in {home / 'sessions'}: {error}.") from None
    words = ["codex", "resume", copy.id, "-m", resumed_model]
    if needs_relay:
        new_route = f"relay_route={glob.escape(model)}={channel}:{target.model}"
        flags = [] if routed_to == relays_to else ["--set", new_route]
        words = ["relaycore", *flags, *shown_settings_arguments(), *words]
    if provider != upstreams.default_provider:
        words += ["-c", f"model_provider={provider if provider.isidentifier() else json.dumps(provider)}"]

    for warning in warnings:
        warn(f"Warning: {warning}")
    if as_json:
        made = {"thread": copy.id, "path": written, "command": shell.join(words)}
        about = {"original": rollout.id, "title": copy.title, "model": target.model, "provider": provider}
        changes = {"changes": list(map(asdict, history.changes)), "warnings": rollout.warnings + warnings}
        print_json((made if written else dict.fromkeys(made)) | about | changes)
        return
    print_heading(f"{copy.title} -> {target}, provider {provider}")
    _print_changes(history.changes)
    if written:
        print_line(f"Wrote {written}. Continue it with:")
        click.echo(f"  {shell.join(words)}")
    else:
        click.echo(f"The copy would have {len(history.items)} items. Nothing was written.")


def _last_thread(home: Path) -> str:
    if not (threads := list_threads(home)):
        raise CommandError(f"Codex has no threads in {home}.")
    return threads[0].file


def _check_route(settings: Settings, thread: str, model: str) -> None:
    """Fail if the model has lost its route. A copy is a new thread, so the relay's own guard would miss it."""
    with closing(LostRouteGuard(settings.home)) as guard:
        routing = guard.read(thread, model)
    if routing and routing.is_lost(settings.router):
        raise CommandError(
            f"This thread's model {model} went to channel {routing.channel}, and the settings for that are gone. "
            "Put them back, or say where the copy is to go with --model, --channel or --provider."
        )


def _provider_warnings(upstreams: ProviderResolver, provider: str, target: Target) -> list[str]:
    if not upstreams.is_defined(provider):
        return [f"Codex's config.toml has no [model_providers.{provider}]; add it before you resume the copy."]
    if upstreams.leads_elsewhere(provider, target):
        return [
            f"Codex's provider {provider} does not lead to {target.profile.name}. Add one for "
            f"{target.profile.url or 'that upstream'} to config.toml, and name it with --provider."
        ]
    return []


def _print_changes(changes: list[CopyChange]) -> None:
    places: dict[tuple[str, str], list[str]] = {}
    for change in changes:
        places.setdefault((change.rule, change.detail), []).append(change.where)
    for (rule, detail), where in places.items():
        listed = [one for one in dict.fromkeys(where) if one != "history"]
        more = f" and {len(listed) - _PLACES_SHOWN} more" if len(listed) > _PLACES_SHOWN else ""
        suffix = f" ({', '.join(listed[:_PLACES_SHOWN])}{more})" if listed else ""
        print_field(f"{rule:<20}", detail + suffix, "cyan")
