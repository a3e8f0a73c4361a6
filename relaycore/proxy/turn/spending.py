"""Keeps turns within the user's budgets.

What has been spent is read from the journal before each request, so it holds for every relay of the state folder.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from decimal import Decimal

from relaycore import shell
from relaycore.config.costs import Budget, ModelRates, Price, charge_for, money, rates_of
from relaycore.config.routing.routes import Destination
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import RelayError
from relaycore.proxy.turn.planner import Plan
from relaycore.proxy.turn.turn import RequestUsage, Turn
from relaycore.records.journal import Journal, JournalEntry, SpendingEntry, local_day
from storage import StorageError

logger = logging.getLogger("relaycore")

_WARNING_SHARE = Decimal("0.8")
_PERIOD_WORDS = {"thread": "this thread", "day": "today", "month": "this month"}


class BudgetRefusal(RelayError):
    """A budget forbids a request."""


class BudgetSpent(BudgetRefusal):
    """A budget is used up. Unlike after other refusals by a budget, the route's next target may answer."""


class BudgetGuard:
    """Counts a turn's requests as they end, and refuses those that a spent budget covers."""

    def __init__(self, settings: Settings, parent_of: Callable[[Plan], str]) -> None:
        """`parent_of` gives the thread that a sub-agent or a side job works for."""
        self._settings, self._parent_of = settings, parent_of
        self._journal = Journal(settings.home)
        self._unstored: list[SpendingEntry] = []
        self._storing = threading.Lock()

    async def refusal(self, turn: Turn, plan: Plan) -> BudgetRefusal | None:
        """Return why no request may be sent to a plan's target now, if a budget forbids it."""
        if turn.replay == "server" or not (budgets := self._covering(turn, plan.destination)):
            return None
        try:
            await self._count(turn)
            family = plan.recalled.thread, self._parent_of(plan)
            return await asyncio.to_thread(self._refusal, budgets, plan.destination, *family)
        except StorageError as error:
            cause = f"Nothing was sent, because relay_budget cannot keep count: {error}."
            return BudgetRefusal(f"{cause}\nMake that file usable again, or remove the budget.", "budget_unknown")

    async def settle(self, turn: Turn) -> dict[str, str]:
        """Count a turn before its client can send the next. Return the warnings that are due, by topic."""
        if not self._settings.budgets:
            return {}
        plan = turn.attempts[-1].plan
        try:
            await self._count(turn)
            if turn.label or turn.replay:  # No user may see a warning here, and each is given only once.
                return {}
            budgets = self._covering(turn, plan.destination)
            return await asyncio.to_thread(self._warnings, budgets, plan.recalled.thread)
        except StorageError as error:
            logger.warning("the state folder cannot be written: %s", error)
            return {}

    def close(self) -> None:
        self._journal.close()

    def _covering(self, turn: Turn, destination: Destination) -> list[Budget]:
        names = destination.channel.name, destination.model, turn.client_model
        return [budget for budget in self._settings.budgets if budget.covers(*names)]

    async def _count(self, turn: Turn) -> None:
        new = [one for one in turn.sent() if one.status and not one.is_counted]
        if not (new or self._unstored):
            return
        requests = [RequestUsage.of(one) for one in new]
        for attempt in new:
            attempt.is_counted = True
        parent = self._parent_of(turn.attempts[-1].plan)

        def store() -> None:
            with self._storing:
                self._unstored += spending_of(self._settings.prices, turn, parent, requests)
                self._journal.spend(self._unstored)
                self._unstored = []

        # Shielded, so that the spending is stored even if the client disconnects.
        await asyncio.shield(asyncio.to_thread(store))

    def _refusal(
        self, budgets: list[Budget], destination: Destination, thread: str, parent: str
    ) -> BudgetRefusal | None:
        rates = rates_of(self._settings.prices, destination, time.time())
        if rates.is_free:
            return None
        if problem := price_problem(self._settings, budgets, destination, rates):
            return BudgetRefusal(f"Nothing was sent. {problem}", "budget_without_price")
        for budget in budgets:
            if (spent := self._spent(budget, thread, parent)) >= budget.limit:
                cause = f"{_state_of(budget, spent)}, so nothing more is sent to {destination}."
                return BudgetSpent(f"{cause}\n{self._how_to_raise(budget, spent)}", "budget_spent")
        return None

    def _warnings(self, budgets: list[Budget], thread: str) -> dict[str, str]:
        warnings = {}
        for budget in budgets:
            spent, topic = self._spent(budget, thread), f"{budget} {_period_of(budget) or thread}"
            if spent and spent >= _WARNING_SHARE * budget.limit and self._journal.is_first_warning(topic):
                warnings[topic] = f"{_state_of(budget, spent)}. Requests stop at the limit of `relay_budget`."
        return warnings

    def _spent(self, budget: Budget, thread: str, parent: str = "") -> Decimal:
        if period := _period_of(budget):
            sums = self._journal.spent_in(period, budget.currency)
        else:
            sums = self._journal.spent_by(thread, parent, budget.currency)
        return sum((amount for names, amount in sums.items() if budget.covers(*names)), Decimal(0))

    def _how_to_raise(self, budget: Budget, spent: Decimal) -> str:
        steps = round(spent / budget.limit) + 1 if budget.limit else 0
        raised = budget._replace(limit=steps * budget.limit or Decimal(math.floor(spent) + 1))
        if not _is_in_the_file(self._settings, "relay_budget"):
            return f"To go on, start the relay again with a higher limit:\n  {_flag('relay_budget', raised)}"
        return f"To go on, raise that entry of relay_budget in {self._settings.conf}, and send again:\n  {raised}"


def price_problem(settings: Settings, budgets: list[Budget], destination: Destination, rates: ModelRates) -> str:
    """Say why one of the budgets that cover a model cannot count it, and what to add. Empty if all can."""
    if rates.is_free or not (budget := next((one for one in budgets if one.currency != rates.currency), None)):
        return ""
    known = f"its price is in {rates.currency}" if rates.currency else "its price is not known"
    entry = f"model={destination.model} channel={destination.channel.name} input=N cached=N output=N"
    entry += f" currency={budget.currency}"
    if _is_in_the_file(settings, "relay_price"):
        step = f"make this the first entry of relay_price in {settings.conf}:\n  {entry}"
    elif "relay_price" in settings.sources:
        step = f"start the relay with this before other prices:\n  {_flag('relay_price', entry)}"
    else:
        step = f'add this line to {settings.conf}:\nrelay_price: ["{entry}"]'
    cause = f"A budget in {budget.currency} covers {destination}, and {known}."
    return f"{cause}\nWith each N the price of a million tokens, {step}"


def spending_of(
    prices: Sequence[Price], turn: Turn | JournalEntry, parent: str, requests: Sequence[RequestUsage]
) -> list[SpendingEntry]:
    """Price those of a turn's requests that were billed. This is for a worker thread."""
    return [
        SpendingEntry(
            one.sent_at,
            turn.thread,
            parent,
            turn.client_model,
            charge_for(prices, one.destination, one.usage, one.sent_at),
            one.is_counted,
        )
        for one in requests
        if one.usage
    ]


def _is_in_the_file(settings: Settings, option: str) -> bool:
    return settings.sources.get(option) == str(settings.conf)


def _flag(option: str, entry: object) -> str:
    return shell.join(["--set", f"{option}={entry}"])


def _period_of(budget: Budget) -> str:
    """Return the budget's present day or month, or nothing if it is for a thread."""
    today = local_day(time.time())
    return {"day": today, "month": today[:7]}.get(budget.per, "")


def _state_of(budget: Budget, spent: Decimal) -> str:
    scope = "".join(f" on {name}" for name in (budget.model, budget.channel) if name != "*")
    state = "is spent" if spent >= budget.limit else f"is {math.floor(100 * spent / budget.limit)}% spent"
    amounts = f"{money(spent, budget.currency)} of {budget.limit:f} {budget.currency}"
    return f"The budget for {_PERIOD_WORDS[budget.per]}{scope} {state}: {amounts}"
