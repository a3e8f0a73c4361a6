"""What turns took and cost, by the prices in `relay_price`."""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from relaycore.journal import JournalEntry
from relaycore.routing.prices import Price


class Cost(NamedTuple):
    amount: Decimal
    currency: str

    def __str__(self) -> str:
        return f"{self.amount:.4f} {self.currency}"


def price_of(prices: Sequence[Price], channel: str, model: str) -> Price | None:
    return next((price for price in prices if price.covers(channel, model)), None)


def cost_of(prices: Sequence[Price], entry: JournalEntry) -> Cost | None:
    price = price_of(prices, entry.channel, entry.upstream_model)
    tokens = entry.input_tokens, entry.cached_tokens, entry.output_tokens
    return Cost(price.cost(*tokens), price.currency) if price else None


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 100 else f"{seconds // 60:.0f}m{seconds % 60 // 1:02.0f}s"
