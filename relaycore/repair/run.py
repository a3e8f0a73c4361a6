"""One repair in progress: what its rules can ask, and where they report."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from relaycore.profiles import Profile
from relaycore.repair.change import Change, RuleFacts
from relaycore.repair.declarations import LateTools
from relaycore.repair.images import Picture
from relaycore.repair.losses import LossKind
from relaycore.repair.names import ToolNames
from relaycore.wire.items import Json, type_of
from relaycore.wire.outline import Outline

OMITTED: Json = {"type": "omitted by repair"}

type SummaryForm = Literal["message", "compaction"]
type Normalized = tuple[int, Json, Json | None]
"""A position, the item as given there, and what it has become."""
type _ItemHook = tuple[int, Callable[[Json, "Run"], Json | None]]


class RuleSet:
    """The rules that are on for a profile, by hook."""

    def __init__(self, rules: Sequence[type[RuleFacts]], profile: Profile) -> None:
        self._rules = [rule for rule in rules if rule.is_on(profile)]
        self._profile = profile
        self.on = frozenset(self._rules)
        self.hooks = functools.cache(self._hooks)
        self.item_hooks = functools.lru_cache(256)(self._item_hooks)

    def _hooks(self, name: str) -> list[Callable[[Any, "Run"], Any]]:
        return [hook for rule in self._rules if (hook := _own_hook(rule, name))]

    def _item_hooks(self, kind: str, after: int) -> list[_ItemHook]:
        return [
            (index, hook)
            for index, rule in enumerate(self._rules)
            if index > after and rule.acts_on(kind, self._profile) and (hook := _own_hook(rule, "item"))
        ]


def _own_hook(rule: type[RuleFacts], name: str) -> Callable[[Any, "Run"], Any] | None:
    return getattr(rule, name) if name in vars(rule) else None


@dataclass
class Run:
    profile: Profile
    rules: RuleSet
    given: Json
    outline: Outline
    foreign: frozenset[str]
    origin: str
    pictures: dict[str, Picture]
    body_share: float
    """Of the limit on a body, what images and text may each take. Below 1 once the whole has proved too large."""
    thinking: bool = True
    summary: SummaryForm | None = None

    names: ToolNames = field(default_factory=ToolNames)
    tools: list[Json] | None = None
    late_tools: dict[int, LateTools] = field(default_factory=dict)
    namespace_of: dict[str, str] = field(default_factory=dict)
    opening: list[Json] = field(default_factory=list)
    """Messages of the relay's making that open the history."""

    changes: list[Change] = field(default_factory=list)
    position: int | None = None
    previous: Json | None = None
    """What the item before this one has become."""
    follows_lost_reasoning: bool = False
    extra: list[Json] = field(default_factory=list)
    """Items that the current one gives rise to, and that follow it."""

    @property
    def items(self) -> list[Json]:
        return self.outline.items

    def is_on(self, rule: type[RuleFacts]) -> bool:
        return rule in self.rules.on

    def note(
        self,
        rule: type[RuleFacts],
        detail: str = "",
        symptom: str = "",
        is_precaution: bool = False,
        loss: LossKind | None = None,
    ) -> None:
        self.changes.append(Change(rule, self.position, detail, symptom, is_precaution, loss=loss))

    def use(
        self,
        rule: type[RuleFacts],
        position: int | None,
        detail: str = "",
        symptom: str = "",
        is_precaution: bool = False,
        loss: LossKind | None = None,
    ) -> bool:
        """For a pass: whether to apply the rule here. If so, the change is noted."""
        if rule in self.rules.on:
            self.changes.append(Change(rule, position, detail, symptom, is_precaution, loss=loss))
        return rule in self.rules.on

    def through[T](self, hook: str, value: T) -> T:
        for apply in self.rules.hooks(hook):
            value = apply(value, self)
        return value


class ItemNormalizer:
    """Takes each item, on its own, through the rules for its type."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def normalize(self, items: list[Json], positions: range) -> Iterator[Normalized]:
        run, opening = self._run, self._run.opening if positions.start == 0 else []
        run.follows_lost_reasoning = False
        for position in positions:
            given = items[position]
            if opening and given.get("type") != "additional_tools":
                yield from ((position, made, self.conform(made)) for made in opening)
                opening = []
            if given is OMITTED:
                continue
            run.position = position
            run.previous = item = self._apply(given)
            yield position, given, item
            while run.extra:
                extra = run.extra.pop(0)
                yield position, extra if extra.get("role") == "developer" else OMITTED, self.conform(extra)
        yield from ((0, made, self.conform(made)) for made in opening)
        run.position = None

    def conform(self, made: Json) -> Json:
        """An item of the relay's making, in the form that the upstream reads. Only a loss is a change to report."""
        run = self._run
        saved = run.changes, run.position, run.follows_lost_reasoning
        run.changes, run.position = [], None
        item = self._apply(made) or made
        losses = [change._replace(position=saved[1]) for change in run.changes if change.loss]
        run.changes, run.position, run.follows_lost_reasoning = saved
        run.changes += losses
        return item

    def _apply(self, item: Json, after: int = -1) -> Json | None:
        run, kind = self._run, item.get("type") or type_of(item)
        for index, apply in run.rules.item_hooks(kind, after):
            if (new := apply(item, run)) is not item:
                if new is None or (new.get("type") != kind and type_of(new) != kind):
                    return new and self._apply(new, index)
                item = new
        return item
