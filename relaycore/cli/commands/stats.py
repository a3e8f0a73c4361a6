import time
from collections import Counter, defaultdict
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import click

from relaycore.cli.common import chosen_settings, json_flag, settings_flags
from relaycore.cli.output import local_time, print_json, print_table
from relaycore.debug.cache_misses import misses
from relaycore.journal import Journal, JournalEntry
from relaycore.routing.prices import Price
from relaycore.settings import CONF_NAME
from relaycore.sources.threads import thread_titles
from relaycore.wire.text import printable

_GROUPS: dict[str, Callable[[JournalEntry], str]] = {
    "channel": lambda entry: entry.channel,
    "model": lambda entry: entry.upstream_model,
    "thread": lambda entry: entry.thread,
    "day": lambda entry: local_time(entry.time)[:10],
}
_HEADINGS = ("turns", "failures", "input", "cached", "output", "cache hits", "cost")


@click.command()
@click.option("--by", type=click.Choice(list(_GROUPS)), multiple=True, help="Default: channel, model and day.")
@click.option("--days", type=click.IntRange(1), default=30, show_default=True, help="How far back to look.")
@json_flag
@settings_flags
def stats(by: tuple[str, ...], days: int, as_json: bool) -> None:
    """Turns, failures, repairs, tokens, cache hits, and cost from the prices in relay_price."""
    settings = chosen_settings()
    entries = Journal(settings.home).entries(since=time.time() - days * 86_400)
    groups = {}
    for name in by or ("channel", "model", "day"):
        members = defaultdict(list)
        for entry in entries:
            members[_GROUPS[name](entry) or "-"].append(entry)
        groups[name] = {key: _summary(members[key], settings.prices) for key in sorted(members)}
    total = _summary(entries, settings.prices)
    total["missed_tokens"] = Counter[str]()
    for _, tokens, cause in misses(entries):
        total["missed_tokens"][cause] += tokens
    titles = thread_titles(groups["thread"]) if "thread" in groups else {}
    for thread, summary in groups.get("thread", {}).items():
        summary["title"] = titles.get(thread)
    if as_json:
        print_json({"total": total, **groups})
        return
    for name, summaries in groups.items():
        print_table((name, *_HEADINGS), (_row(key, one) for key, one in [*summaries.items(), ("total", total)]))
        click.echo()
    if total["repairs"]:
        print_table(("rule", "turns repaired"), total["repairs"].items())
    if total["missed_tokens"]:
        click.echo()
        lost = ((cause, f"{tokens:,}") for cause, tokens in total["missed_tokens"].most_common())
        print_table(("cache misses, because", "tokens lost"), lost)
    if total["unpriced_turns"]:
        model = next(
            entry.upstream_model
            for entry in reversed(entries)
            if entry.input_tokens and not _price_of(entry, settings.prices)
        )
        click.echo(printable(f"\nFor a cost, add the price of a million tokens to {settings.home / CONF_NAME}:"))
        click.echo(printable(f'relay_price: ["model={model} input=N cached=N output=N currency=USD"]'))


def _price_of(entry: JournalEntry, prices: list[Price]) -> Price | None:
    return next((price for price in prices if price.covers(entry.channel, entry.upstream_model)), None)


def _summary(entries: list[JournalEntry], prices: list[Price]) -> dict[str, Any]:
    cost: defaultdict[str, Decimal] = defaultdict(Decimal)
    unpriced = 0
    for entry in entries:
        if price := _price_of(entry, prices):
            cost[price.currency] += price.cost(entry.input_tokens, entry.cached_tokens, entry.output_tokens)
        elif entry.input_tokens:
            unpriced += 1
    tokens = {
        name: sum(getattr(entry, name) for entry in entries)
        for name in ("input_tokens", "cached_tokens", "output_tokens")
    }
    return {
        "turns": len(entries),
        "failures": sum(entry.failed for entry in entries),
        **tokens,
        "cache_hit_rate": tokens["cached_tokens"] / tokens["input_tokens"] if tokens["input_tokens"] else None,
        "cost": dict(cost),
        "unpriced_turns": unpriced,
        # A history is repaired anew on every turn, so turns are counted, not items.
        "repairs": dict(Counter(rule for entry in entries for rule in entry.repairs).most_common()),
    }


def _row(key: str, summary: dict[str, Any]) -> list[object]:
    costs = [f"{amount:.4f} {currency}" for currency, amount in summary["cost"].items()]
    costs += [f"{summary['unpriced_turns']} turns with no price"] if costs and summary["unpriced_turns"] else []
    rate = "-" if summary["cache_hit_rate"] is None else f"{summary['cache_hit_rate']:.0%}"
    counts = (f"{summary[name]:,}" for name in ("turns", "failures", "input_tokens", "cached_tokens", "output_tokens"))
    name = f"{summary['title'][:48]} ({key[-8:]})" if summary.get("title") else key
    return [name, *counts, rate, " + ".join(costs) or "-"]
