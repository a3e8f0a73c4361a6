import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from heapq import nlargest

import click

from relaycore.cli.common import json_flag, settings_flags, settings_for_reading
from relaycore.cli.output import local_time, print_json, print_line
from relaycore.cli.table import Column, print_table
from relaycore.config.costs import Bill, Price
from relaycore.config.settings import CONF_NAME, Settings
from relaycore.core.wire.items import Json
from relaycore.debug.sources.threads import short_thread, thread_titles
from relaycore.debug.tools.report import misses
from relaycore.records.journal import Journal, JournalEntry, group_retries, local_day

_GROUPS = ("channel", "model", "thread", "day")
_TOKENS = ("input_tokens", "cached_tokens", "output_tokens")
_COUNTS = (
    Column("turns", is_number=True),
    Column("failures", is_number=True, drop_rank=1),
    Column("input", is_number=True),
    Column("cached", is_number=True, drop_rank=3),
    Column("output", is_number=True, drop_rank=2),
    Column("cache hits", is_number=True),
    Column("cost", min_width=12, wraps=True),
)
_COSTLIEST_COLUMNS = (
    Column("costliest turns"),
    Column("time", drop_rank=3),
    Column("model", min_width=14, drop_rank=1, shrinks_last=True),
    Column("uncached", is_number=True),
    Column("output", is_number=True, drop_rank=2),
    Column("cost", is_number=True),
    Column("cache missed, because", min_width=21, wraps=True),
)
_SEARCH_COUNTS = ("searches", "fetches", "failures")
_COSTLIEST = 5
_BAR_WIDTH = 16


@click.command()
@click.option("--by", type=click.Choice(_GROUPS), multiple=True, help="Default: channel, model and day.")
@click.option("--days", type=click.IntRange(1), default=30, show_default=True, help="How far back to look.")
@json_flag
@settings_flags
def stats(by: tuple[str, ...], days: int, as_json: bool) -> None:
    """Turns, failures, repairs, tokens, cache hits, and cost. A ~ marks an estimate.

    A thread includes its sub-agents and reviews.
    """
    settings = settings_for_reading()
    entries, prices = Journal(settings.home).entries(since=time.time() - days * 86_400), settings.prices
    searches, entries = _searches(entries), [entry for entry in entries if not entry.is_search]
    groups = {name: _grouped(entries, name, settings) for name in by or ("channel", "model", "day")}
    missed = list(misses(entries))
    total = _summary(entries, prices) | {"missed_tokens": Counter[str]()}
    for _, tokens, cause in missed:
        total["missed_tokens"][cause] += tokens
    costliest = _costliest(entries, prices, {entry.id: cause for entry, _, cause in missed})
    if as_json:
        print_json({"total": total, **groups, "costliest": costliest, "searches": searches})
        return
    for name, summaries in groups.items():
        bars = _bars(summaries, total) if name == "day" else {}
        rows = [[*_row(key, one), bars.get(key, "")] for key, one in summaries.items()]
        columns = Column(name, min_width=20, shrinks_last=name != "thread"), *_COUNTS, Column("", drop_rank=4)
        _print_section(columns, [*rows, [*_row("total", total), ""]])
    _print_section(_COSTLIEST_COLUMNS, [_costly_row(turn) for turn in costliest])
    counts = [[channel, *map(str, counted.values())] for channel, counted in searches.items()]
    _print_section((Column("channel"), *(Column(name, is_number=True) for name in _SEARCH_COUNTS)), counts)
    repaired = [[rule, f"{count:,}"] for rule, count in total["repairs"].items()]
    _print_section((Column("rule"), Column("turns repaired", is_number=True)), repaired)
    lost = [[cause, f"{tokens:,}"] for cause, tokens in total["missed_tokens"].most_common()]
    _print_section((Column("cache misses, because"), Column("tokens lost", is_number=True)), lost)
    charges = (charge for entry in reversed(entries) for charge in entry.priced(prices))
    if unpriced := next((one for one in charges if one.source == "unknown"), None):
        print_line(f"For a cost, add the price of a million tokens to {settings.home / CONF_NAME}:")
        print_line(f'relay_price: ["model={unpriced.model} input=N cached=N output=N currency=USD"]')


def _grouped(entries: list[JournalEntry], by: str, settings: Settings) -> dict[str, Json]:
    parents = {entry.thread: entry.parent_thread for entry in entries if entry.parent_thread}
    keys: dict[str, Callable[[JournalEntry], str]] = {
        "channel": lambda entry: entry.channel,
        "model": lambda entry: entry.upstream_model,
        "thread": lambda entry: _root_of(entry.thread, parents),
        "day": lambda entry: local_day(entry.time),
    }
    members = defaultdict(list)
    for entry in entries:
        members[keys[by](entry) or "-"].append(entry)
    summaries = {key: _summary(members[key], settings.prices) for key in sorted(members)}
    if by == "thread":
        titles, remover = thread_titles(summaries), settings.keys.remover()
        for thread, summary in summaries.items():
            children = {entry.thread for entry in members[thread] if entry.thread} - {thread}
            summary |= {"title": remover.text(titles.get(thread, "")) or None, "children": sorted(children)}
    return summaries


def _searches(entries: list[JournalEntry]) -> dict[str, dict[str, int]]:
    counts: defaultdict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(_SEARCH_COUNTS, 0))
    for entry in entries:
        if entry.is_search:
            counts[entry.channel]["searches" if entry.label == "search" else "fetches"] += 1
            counts[entry.channel]["failures"] += entry.failed
    return counts


def _root_of(thread: str, parents: dict[str, str]) -> str:
    seen = set()
    while thread in parents and thread not in seen:
        seen.add(thread)
        thread = parents[thread]
    return thread


def _summary(entries: list[JournalEntry], prices: list[Price]) -> Json:
    tokens = {name: sum(getattr(entry, name) for entry in entries) for name in _TOKENS}
    turns = group_retries(entries)
    return {
        "turns": len(turns),
        "failures": sum(tries[-1].failed for tries in turns),
        **tokens,
        "cache_hit_rate": tokens["cached_tokens"] / tokens["input_tokens"] if tokens["input_tokens"] else None,
        **_cost_fields(Bill.of(entry.priced(prices) for entry in entries)),
        # A history is repaired anew on every turn, so turns are counted, not items.
        "repairs": dict(Counter(rule for tries in turns for rule in tries[-1].repairs).most_common()),
    }


def _cost_fields(bill: Bill) -> Json:
    return {
        "cost": dict(bill.amounts),
        "cost_is_estimate": bool(bill.estimated),
        "cost_text": str(bill),
        "unpriced_turns": bill.unpriced_turns,
    }


def _costliest(entries: list[JournalEntry], prices: list[Price], causes: dict[str, str]) -> list[Json]:
    """Return the costliest turns in each currency. Those with no price are ranked by uncached and output tokens."""
    by_currency: defaultdict[str, list[tuple[Decimal, JournalEntry]]] = defaultdict(list)
    for entry in entries:
        amounts = Bill.of([entry.priced(prices)]).amounts
        weights = amounts or {"": Decimal(entry.input_tokens - entry.cached_tokens + entry.output_tokens)}
        for currency, weight in weights.items():
            by_currency[currency] += [(weight, entry)] if weight else []
    return [
        {
            **{name: getattr(entry, name) for name in ("id", "time", "thread", "label", "upstream_model", *_TOKENS)},
            **_cost_fields(Bill.of([entry.priced(prices)])),
            "cache_miss": causes.get(entry.id),
        }
        for currency in sorted(by_currency, reverse=True)
        for _, entry in nlargest(_COSTLIEST, by_currency[currency], key=lambda pair: pair[0])
    ]


def _bars(summaries: dict[str, Json], total: Json) -> dict[str, str]:
    """Draw a bar for each row: of cost if one currency covers every turn, or else of tokens."""
    has_costs = len(total["cost"]) == 1 and not total["unpriced_turns"]
    sizes = {
        key: float(sum(one["cost"].values())) if has_costs else one["input_tokens"] + one["output_tokens"]
        for key, one in summaries.items()
    }
    largest = max(sizes.values(), default=0)
    return {key: "█" * max(1, round(_BAR_WIDTH * size / largest)) for key, size in sizes.items() if size > 0}


def _row(key: str, summary: Json) -> list[str]:
    rate = "-" if summary["cache_hit_rate"] is None else f"{summary['cache_hit_rate']:.0%}"
    name = f"{short_thread(key)} {summary['title'][:48]}" if summary.get("title") else key
    if children := summary.get("children"):
        name += f" (+{len(children)})"
    return [name, *(f"{summary[count]:,}" for count in ("turns", "failures", *_TOKENS)), rate, summary["cost_text"]]


def _costly_row(turn: Json) -> list[str]:
    return [
        turn["id"],
        local_time(turn["time"])[5:16],
        f"[{turn['label']}] {turn['upstream_model']}" if turn["label"] else turn["upstream_model"],
        f"{turn['input_tokens'] - turn['cached_tokens']:,}",
        f"{turn['output_tokens']:,}",
        turn["cost_text"],
        turn["cache_miss"] or "",
    ]


def _print_section(columns: Sequence[Column], rows: list[list[str]]) -> None:
    if rows:
        print_table(columns, rows)
        click.echo()
