import os

import click

from relaycore.cli.common import chosen_settings, json_flag, settings_flags
from relaycore.cli.output import print_json, print_table
from relaycore.models import RoutedModel, RoutedModels, lacks_key
from relaycore.routing.keys import Keys
from relaycore.routing.routes import Router, is_one_model
from relaycore.wire.items import Json
from relaycore.wire.text import printable


@click.command()
@json_flag
@settings_flags
def models(as_json: bool) -> None:
    """List the routed models, each with its route, protocol, context and abilities. Nothing is sent."""
    settings = chosen_settings()
    keys = Keys(settings.router.channels.values(), os.environ)
    rows = [_row(model, keys) for model in RoutedModels.of(settings).listed()]
    if as_json:
        print_json(rows)
        return
    print_table(("model", "route", "protocol", "context", "abilities", "efforts", ""), map(_cells, rows))
    click.echo(printable(f"Other names: {'; '.join(_other_routes(settings.router))}"))


def _row(model: RoutedModel, keys: Keys) -> Json:
    profile = model.profile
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
        "context_is_assumed": model.context != profile.context,
        "abilities": [name for name, has_it in abilities.items() if has_it],
        "efforts": model.efforts,
        "missing_key": model.destinations[0].channel.key_source if lacks_key(model, keys) else None,
    }


def _cells(row: Json) -> tuple[str, ...]:
    context = f"{row['context']:,}" if row["context"] else "Codex's"
    return (
        row["model"],
        ", ".join(row["route"]),
        row["api"],
        f"{context}, assumed" if row["context_is_assumed"] else context,
        " ".join(row["abilities"]),
        " ".join(row["efforts"]),
        f"{row['missing_key']} is not set" if row["missing_key"] else "",
    )


def _other_routes(router: Router) -> list[str]:
    described = []
    for route in router.routes:
        if not is_one_model(route.pattern):
            targets = ", ".join(f"{channel.name}:{model}".rstrip(":") for channel, model in route.targets)
            described.append(f"{route.pattern} -> {targets}")
        if route.pattern == "*":
            return described
    return [*described, "* -> Codex's provider"]
