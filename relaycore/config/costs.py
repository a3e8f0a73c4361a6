"""The user's prices and budgets, what a request costs, and how costs are added up and worded."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, Self

from relaycore.config.price_list import billing_of, listing_of
from relaycore.config.routing.channels import parse_fields
from relaycore.config.routing.routes import Destination
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json
from relaycore.core.wire.text import suggestion
from relaycore.core.wire.usage import Usage

type Source = Literal["relay_price", "upstream", "list", "local", "subscription", "unknown"]

# Each is a multiple of the input's price unless it is given. Those for writes to the cache are Anthropic's.
_OPTIONAL_RATES = {"cached": Decimal(1), "write": Decimal("1.25"), "write_1h": Decimal(2)}
_PERIODS = ("thread", "day", "month")
_SAMPLE_TOKENS = 1000


class Price(NamedTuple):
    """A price that the user has set for a million tokens. It wins over all others."""

    model: str
    channel: str
    currency: str
    input: Decimal
    output: Decimal
    cached: Decimal
    write: Decimal
    write_1h: Decimal

    def cost(self, prompt: int, cached: int, output: int, written: int = 0, written_1h: int = 0) -> Decimal:
        """Return the cost of these tokens, which are counted as in a `Usage`."""
        reading = (prompt - cached - written) * self.input + cached * self.cached
        writing = (written - written_1h) * self.write + written_1h * self.write_1h
        return (reading + writing + output * self.output) / 1_000_000


def price_of(prices: Sequence[Price], channel: str, model: str) -> Price | None:
    fitting = (one for one in prices if fnmatchcase(model, one.model) and fnmatchcase(channel, one.channel))
    return next(fitting, None)


def parse_prices(specs: Sequence[str]) -> list[Price]:
    prices = []
    for spec in specs:
        required = ("model", "input", "output", "currency")
        fields = parse_fields("relay_price", spec, required, (*_OPTIONAL_RATES, "channel"))
        given = (name for name in ("input", "output", *_OPTIONAL_RATES) if name in fields)
        rates = {name: _parse_amount("relay_price", fields[name]) for name in given}
        rates = {name: factor * rates["input"] for name, factor in _OPTIONAL_RATES.items()} | rates
        prices.append(Price(fields["model"], fields.get("channel", "*"), fields["currency"].upper(), **rates))
    return prices


def _parse_amount(option: str, text: str) -> Decimal:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        raise SettingError(f"{option}: write {text!r} as digits with a decimal point, such as 0.28")
    return Decimal(text)


class Budget(NamedTuple):
    """A limit that the user has set on spending."""

    limit: Decimal
    currency: str
    per: str
    channel: str = "*"
    model: str = "*"

    def covers(self, channel: str, model: str, client_model: str) -> bool:
        names = model.lower(), client_model.lower()
        return fnmatchcase(channel, self.channel) and any(fnmatchcase(name, self.model.lower()) for name in names)

    def __str__(self) -> str:
        """Return the entry as the user would write it."""
        fields = self._asdict() | {"limit": f"{self.limit:f}"}
        return " ".join(f"{name}={value}" for name, value in fields.items() if value != "*")


def parse_budget(spec: str, channels: Collection[str]) -> Budget:
    fields = parse_fields("relay_budget", spec, ("limit", "currency", "per"), ("channel", "model"))
    limit = _parse_amount("relay_budget", fields["limit"])
    if not re.fullmatch(r"[A-Z]{3,}", currency := fields["currency"].upper()):
        raise SettingError(f"relay_budget: write the currency {fields['currency']!r} as a code, such as USD")
    if (per := fields["per"].lower()) not in _PERIODS:
        raise SettingError(f"relay_budget: per={fields['per']} is not known; write per=thread, per=day or per=month")
    channel, model = fields.get("channel", "*"), fields.get("model", "*")
    # Refuse a budget that would match nothing, or the user would believe that it limits spending.
    if "," in channel + model:
        raise SettingError("relay_budget: channel= and model= take one name or glob; write an entry for each")
    if not any(fnmatchcase(name, channel) for name in channels):
        raise SettingError(f"relay_budget: unknown channel {channel!r}; {suggestion(channel, channels)}")
    return Budget(limit, currency, per, channel, model)


class Charge(NamedTuple):
    """The cost of one request."""

    channel: str
    model: str
    tokens: tuple[int, int, int, int, int]
    """As in `Usage.counts`."""
    source: Source = "unknown"
    amount: Decimal = Decimal(0)
    currency: str = ""
    """Empty if there is no amount."""
    is_estimate: bool = False

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        fields: Json = {**stored, "tokens": tuple(stored["tokens"]), "amount": Decimal(stored["amount"] or 0)}
        return cls(**fields)

    def as_json(self) -> Json:
        amount = f"{self.amount.normalize():f}" if self.currency else None
        return self._asdict() | {"tokens": list(self.tokens), "amount": amount}

    def at_own_price(self, prices: Sequence[Price]) -> Self:
        """Return the charge at the user's price, if there is one for its model."""
        if not (price := price_of(prices, self.channel, self.model)):
            return self
        return self._replace(source="relay_price", amount=price.cost(*self.tokens), currency=price.currency)


def charge_for(prices: Sequence[Price], destination: Destination, usage: Usage, sent_at: float) -> Charge:
    """Price a request. This may load the list prices, so it is not for the event loop."""
    charge = Charge(destination.channel.name, destination.model, usage.counts, is_estimate=usage.is_estimated)
    if (own := charge.at_own_price(prices)).currency:
        return own
    billing = billing_of(destination)
    if usage.dollars is not None and billing != "subscription":
        return charge._replace(source="upstream", amount=usage.dollars, currency="USD", is_estimate=False)
    if billing != "tokens":
        return charge._replace(source=billing, is_estimate=False)
    if (amount := _list_cost(destination, usage, sent_at)) is None:
        return charge
    return charge._replace(source="list", amount=amount, currency="USD", is_estimate=True)


class ModelRates(NamedTuple):
    """What a million tokens of a short prompt cost."""

    source: Source
    currency: str
    input: Decimal
    cached: Decimal
    output: Decimal

    @property
    def is_free(self) -> bool:
        return self.source != "unknown" and not (self.input or self.cached or self.output)

    def as_json(self) -> Json:
        amounts = {name: float(getattr(self, name)) if self.currency else None for name in self._fields[2:]}
        return {"source": self.source, "currency": self.currency, **amounts, "text": str(self)}

    def __str__(self) -> str:
        if not self.currency:
            return self.source
        amounts = "/".join(f"{round(one, 5).normalize():f}" for one in (self.input, self.cached, self.output))
        return f"{'~' if self.source == 'list' else ''}{amounts} {self.currency}"


def rates_of(prices: Sequence[Price], destination: Destination, at: float) -> ModelRates:
    samples = Usage(_SAMPLE_TOKENS), Usage(_SAMPLE_TOKENS, _SAMPLE_TOKENS), Usage(output=_SAMPLE_TOKENS)
    charges = [charge_for(prices, destination, usage, at) for usage in samples]
    return ModelRates(
        charges[0].source, charges[0].currency, *(one.amount * 1_000_000 / _SAMPLE_TOKENS for one in charges)
    )


def _list_cost(destination: Destination, usage: Usage, sent_at: float) -> Decimal | None:
    if not (listing := listing_of(destination)):
        return None
    counts = {
        "input_tokens": usage.input,
        "output_tokens": usage.output,
        "cache_read_tokens": usage.cached,
        "cache_write_tokens": usage.written,
        "cache_write_5m_tokens": usage.written - usage.written_1h,
        "cache_write_1h_tokens": usage.written_1h,
    }
    try:
        priced = listing.model.calc_price(
            counts,
            listing.provider,
            genai_request_timestamp=datetime.fromtimestamp(sent_at, UTC),
            price_context={"service_tier": usage.service_tier} if usage.service_tier else None,
        )
    except ValueError:  # The model is priced by something that is not counted here.
        return None
    # The list also has entries with no prices at all.
    is_priced = any(price is not None for price in vars(priced.model_price).values())
    return priced.total_price if is_priced or destination.model.endswith(":free") else None


def money(amount: Decimal, currency: str) -> str:
    """Write an amount with four decimals, or with as many as keep it from looking like zero."""
    return f"{amount:.{max(4, -amount.adjusted()) if amount else 4}f} {currency}"


@dataclass
class Bill:
    """The cost of some turns, with a sum for each currency."""

    amounts: dict[str, Decimal] = field(default_factory=lambda: defaultdict(Decimal))
    estimated: set[str] = field(default_factory=set)
    """The currencies whose sums hold an estimate."""
    unbilled: set[str] = field(default_factory=set)
    """Why some requests were not billed: "local", "subscription" or both."""
    turns: int = 0
    unpriced_turns: int = 0

    @classmethod
    def of(cls, turns: Iterable[Sequence[Charge]]) -> Self:
        bill = cls()
        for charges in turns:
            bill.turns += 1
            bill.unpriced_turns += any(one.source == "unknown" for one in charges)
            for charge in charges:
                if charge.currency:
                    bill.amounts[charge.currency] += charge.amount
                    if charge.is_estimate:
                        bill.estimated.add(charge.currency)
                elif charge.source != "unknown":
                    bill.unbilled.add(charge.source)
        return bill

    def as_sentence(self, subject: str) -> str:
        if self.amounts:
            return f"{subject} cost {self}{' (estimated)' if self.estimated else ''}"
        if self.unpriced_turns:
            return f"the cost of {subject} is unknown"
        return f"{subject} used a subscription" if "subscription" in self.unbilled else f"{subject} cost nothing"

    def __str__(self) -> str:
        parts = [
            ("~" if currency in self.estimated else "") + money(amount, currency)
            for currency, amount in sorted(self.amounts.items())
        ]
        parts += sorted(self.unbilled - {"local"} if parts else self.unbilled)
        if count := self.unpriced_turns:
            is_partial = parts and self.turns > 1
            parts.append(f"{count} turn{'s' * (count > 1)} with no price" if is_partial else "unknown")
        return " + ".join(parts)
