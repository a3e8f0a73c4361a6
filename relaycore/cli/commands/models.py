"""The command that lists the routed models, and their table, which `add` prints too."""

import time
from collections.abc import Sequence

import click

from relaycore.cli.common import chosen_settings, json_flag, settings_flags
from relaycore.cli.output import print_json, print_line
from relaycore.cli.table import print_table
from relaycore.config.costs import Price, rates_of
from relaycore.config.models import RoutedModel
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.routes import Router, is_literal_name
from relaycore.core.wire.items import Json
from relaycore.proxy.healing.lessons import models_with_lessons


@click.command()
@json_flag
@settings_flags
def models(as_json: bool) -> None:
    """List the routed models, each with its route, protocol, context, price and abilities. Nothing is sent."""
    settings = chosen_settings()
    routed = models_with_lessons(settings)
    if as_json:
        print_json(_rows(routed.listed(), settings.prices))
    else:
        print_models(routed.listed(), settings.prices)
        print_line(f"Other names: {'; '.join(_other_routes(routed.router))}")


def _other_routes(router: Router) -> list[str]:
    described = []
    for route in router.routes:
        if not is_literal_name(route.pattern):
            described.append(str(route))
        if route.pattern == "*":
            return described
    return [*described, "* -> Codex's provider"]


def _rows(models: list[RoutedModel], prices: Sequence[Price]) -> list[Json]:
    keys = Keys({model.destinations[0].channel for model in models})
    return [_row(model, keys, prices) for model in models]


def print_models(models: list[RoutedModel], prices: Sequence[Price]) -> None:
    headings = ("model", "route", "protocol", "context", "price", "abilities", "efforts", "")
    rows = _rows(models, prices)
    print_table(headings, map(_cells, rows))
    if any(row["price"]["currency"] for row in rows):
        click.echo("Prices are for a million tokens: input/cached/output. ~ marks a list price.")
    # Threads get no notice of these losses, because Codex sends both by default. So they are listed here.
    for what, lacking in (
        ("Codex's built-in web search", [row["model"] for row in rows if "search" not in row["abilities"]]),
        ("A reasoning effort", [row["model"] for row in rows if not row["efforts"]]),
    ):
        if lacking:
            print_line(f"{what} is left out for: {', '.join(lacking)}")


def _row(model: RoutedModel, keys: Keys, prices: Sequence[Price]) -> Json:
    profile, first = model.profile, model.destinations[0]
    abilities = {
        "tools": profile.reads_calls,
        "images": profile.reads_images,
        "reasoning": profile.reasoning != "none",
        "search": profile.accepts("tools", "web_search"),
    }
    return {
        "model": model.slug,
        "route": list(map(str, model.destinations)),
        "api": profile.api,
        "context": model.context,
        "context_is_assumed": model.context_is_assumed,
        "price": rates_of(prices, first, time.time()).as_json(),
        "abilities": [name for name, has_it in abilities.items() if has_it],
        "efforts": model.efforts,
        "missing_key": first.channel.key_source if keys.lacks_key(first.channel) else None,
    }


def _cells(row: Json) -> tuple[str, ...]:
    context = f"{row['context']:,}" if row["context"] else "Codex's"
    return (
        row["model"],
        ", ".join(row["route"]),
        row["api"],
        f"{context}, assumed" if row["context_is_assumed"] else context,
        row["price"]["text"],
        " ".join(row["abilities"]),
        " ".join(row["efforts"]),
        f"{row['missing_key']} is not set" if row["missing_key"] else "",
    )
