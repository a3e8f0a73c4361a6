"""The base class of rules, the record of a change, and the state of one repair, which calls the rules' hooks."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from relaycore.core.repair.compaction import SummaryForm
from relaycore.core.repair.examples import Example
from relaycore.core.repair.images import InlineImage
from relaycore.core.repair.losses import PHRASES, LossKind
from relaycore.core.repair.tools import LateTools, ToolNames
from relaycore.core.wire.incremental import HistoryIndex
from relaycore.core.wire.item_types import type_of
from relaycore.core.wire.items import Json
from relaycore.core.wire.text import printable
from relaycore.profiles import Profile

# Symptoms that several rules share.
NO_REASONING = "The `reasoning_text` in the thinking mode must be passed back to the API."
WRONG_SHAPE = "Failed to deserialize the JSON body into the target type: <detail>"
NO_SUCH_ITEM = "<start>did not match any variant of untagged enum ModelInput"
SILENTLY_DROPPED = "200, but the model never sees it"

PLAIN_FUNCTIONS: Json = {"refuses": {"tools": ["namespace"]}}
OMITTED: Json = {"type": "omitted by repair"}

type Effect = Literal["rejected", "dropped", "lost", "adapted"]
"""What happens without the rule: an error, a silent drop, a loss that no repair prevents, or nothing bad."""
type RepairedItem = tuple[int, Json, Json | None]
"""An item's position, the original item, and the repaired item (None if it was removed)."""
type _Hooks = list[tuple[int, Callable[[Any], Any]]]


def always(profile: Profile) -> bool:
    return True


class Rule:
    """The base class of rules. Healing, `explain`, `relaycore rules`, the docs and the tests read its attributes.

    A rule is on where a profile selects it, or meets the condition in `class Name(Rule, when=condition)`.
    It overrides hooks, which run in the order below and return the object that they were given if nothing changes.
    Rules that depend on each other, such as those about order, have no hooks: a shared pass calls `try_rule`.
    """

    name: ClassVar[str]
    fix: ClassVar[str]
    effect: ClassVar[Effect]
    evidence: ClassVar[str]
    example: ClassVar[Example]
    symptoms: ClassVar[Mapping[str, str]] = {}
    """The upstream's error text for each case; `<x>` matches any text. The first case is the usual one."""
    implies: ClassVar[Json] = {}
    """Profile keys that selecting this rule also sets, because it would do nothing without them."""
    warning: ClassVar[str] = ""
    """The warning for a loss, if the default for its kind says too little. `{}` is filled with the change's detail."""
    item_types: ClassVar[tuple[str, ...]] = ()
    """The item types that `repair_item` is called for. Empty means all."""
    apis: ClassVar[tuple[str, ...]] = ("responses", "chat", "messages")
    """The protocols to which the rule applies."""
    _is_needed: ClassVar[Callable[[Profile], bool]]

    def __init_subclass__(cls, when: Callable[[Profile], bool] = lambda profile: False) -> None:
        cls.name = re.sub(r"(?<!^)(?=[A-Z])", "-", cls.__name__).lower()
        cls._is_needed = when

    @classmethod
    def is_on(cls, profile: Profile) -> bool:
        is_allowed = profile.api in cls.apis and cls.name not in profile.ignore
        return is_allowed and (cls.name in profile.select or cls._is_needed(profile))

    @classmethod
    def acts_on(cls, kind: str, profile: Profile) -> bool:
        """Whether `repair_item` is called for this type of item."""
        return kind in cls.item_types or not cls.item_types

    def __init__(self, run: "RepairContext") -> None:
        self.run = run
        self.profile = run.profile

    def note(
        self,
        detail: str = "",
        symptom: str = "",
        is_precaution: bool = False,
        loss: LossKind | None = None,
        at: int | None = None,
    ) -> None:
        """Record a change to the item at position `at`, which by default is the one being repaired."""
        position = self.run.position if at is None else at
        self.run.changes.append(Change(type(self), position, detail, symptom, is_precaution, loss=loss))

    def repair_request(self, body: Json) -> Json:
        """Repair the request's top-level fields, before its tools and history."""
        return body

    def repair_tool(self, definition: Json) -> Json:
        """Repair one tool definition, wherever it is declared."""
        return definition

    def repair_history(self, items: list[Json]) -> list[Json]:
        """Repair the whole history, on every turn. Positions must not shift, so a removed item becomes `OMITTED`."""
        return items

    def repair_item(self, item: Json) -> Json | None:
        """Repair one item, or return None to remove it. The result is cached for the thread."""
        return item

    def repair_ordered_items(self, items: list[Json]) -> list[Json]:
        """Repair a segment of the history after it has been put in its final order."""
        return items

    def repair_final_request(self, body: Json) -> Json:
        """Repair the request just before it is sent."""
        return body


class Change(NamedTuple):
    """One change that a rule made to a request."""

    rule: type[Rule]
    position: int | None
    """The index of the item in the client's `input`; None for any other part of the request."""
    detail: str = ""
    """What was changed: a tool's name, an id or a field's path. Never conversation text or a field's value."""
    symptom: str = ""
    """Which of the rule's symptoms this case has, if not the usual one."""
    is_precaution: bool = False
    """Whether the upstream would have accepted the request without this change."""
    is_refusal: bool = False
    """Whether the upstream would have rejected this case, though the rule's usual effect is a silent drop."""
    loss: LossKind | None = None
    """What the model misses. None if it gets the same words, images, tools and settings in another form."""

    @property
    def loss_phrase(self) -> str:
        """A short line for the user, such as "an image was scaled down". Empty if nothing is lost."""
        return (self.rule.warning or PHRASES[self.loss]).format(printable(self.detail, 120)) if self.loss else ""

    @property
    def effect(self) -> Effect:
        return "adapted" if self.is_precaution else "rejected" if self.is_refusal else self.rule.effect

    @property
    def wording(self) -> str:
        return self.rule.symptoms[self.symptom] if self.symptom else next(iter(self.rule.symptoms.values()), "")


class RuleSet:
    """The rules that are on for a profile, by hook."""

    def __init__(self, rules: Iterable[type[Rule]], profile: Profile) -> None:
        self._rules = [rule for rule in rules if rule.is_on(profile)]
        self._profile = profile
        self.on = frozenset(self._rules)
        self.with_hook = functools.lru_cache(256)(self._with_hook)

    def _with_hook(self, hook: str, kind: str) -> list[tuple[int, type[Rule]]]:
        """Return the rules that have a hook, each with its index. A `kind` narrows them to one type of item."""
        rules = [(index, rule) for index, rule in enumerate(self._rules) if hook in vars(rule)]
        return [(index, rule) for index, rule in rules if not kind or rule.acts_on(kind, self._profile)]


@dataclass
class RepairContext:
    """The state of one repair: what rules can read, and where they record changes."""

    profile: Profile
    rules: RuleSet
    given: Json
    history_index: HistoryIndex
    foreign: frozenset[str]
    origin: str
    pictures: dict[str, InlineImage]
    body_share: float
    """The fraction of the body limit that images and text may each use. It drops below 1 if the body was too large."""
    thinking: bool = True
    summary: SummaryForm | None = None

    names: ToolNames = field(default_factory=ToolNames)
    tools: list[Json] | None = None
    late_tools: dict[int, LateTools] = field(default_factory=dict)
    namespace_of: dict[str, str] = field(default_factory=dict)
    opening: list[Json] = field(default_factory=list)
    """Messages that the relay inserts at the start of the history."""

    changes: list[Change] = field(default_factory=list)
    position: int | None = None
    previous: Json | None = None
    """The previous item, after repair."""
    follows_lost_reasoning: bool = False
    extra: list[Json] = field(default_factory=list)
    """Items that a rule wants inserted after the current one."""
    bound_hooks: dict[tuple[str, str], _Hooks] = field(default_factory=dict)

    @property
    def items(self) -> list[Json]:
        return self.history_index.items

    @property
    def given_type(self) -> str | None:
        """The type that the client gave the item being repaired."""
        return None if self.position is None else self.items[self.position].get("type")

    def is_on(self, rule: type[Rule]) -> bool:
        return rule in self.rules.on

    def try_rule(
        self, rule: type[Rule], at: int | None, detail: str = "", symptom: str = "", is_precaution: bool = False
    ) -> bool:
        """Record a change and return True if the rule is on; otherwise return False."""
        if is_on := rule in self.rules.on:
            self.changes.append(Change(rule, at, detail, symptom, is_precaution))
        return is_on

    def apply_hooks[T](self, hook: str, value: T) -> T:
        for _, apply in self._hooks(hook):
            value = apply(value)
        return value

    def repair_items(self, items: list[Json], positions: range) -> Iterator[RepairedItem]:
        """Run the items at these positions through `repair_item`, together with those that rules insert."""
        opening = self.opening if positions.start == 0 else []
        self.follows_lost_reasoning = False
        for position in positions:
            given = items[position]
            if opening and given.get("type") != "additional_tools":
                yield from ((position, made, self.repair_inserted(made)) for made in opening)
                opening = []
            if given is OMITTED:
                continue
            self.position = position
            self.previous = item = self._repair_item(given)
            yield position, given, item
            while self.extra:
                extra = self.extra.pop(0)
                yield position, extra if extra.get("role") == "developer" else OMITTED, self.repair_inserted(extra)
        yield from ((0, made, self.repair_inserted(made)) for made in opening)
        self.position = None

    def repair_inserted(self, made: Json) -> Json:
        """Repair an item that the relay itself made. Only changes that lose something are recorded."""
        changes, position = self.changes, self.position
        self.changes, self.position = [], None
        item = self._repair_item(made) or made
        changes += [change._replace(position=position) for change in self.changes if change.loss]
        self.changes, self.position = changes, position
        return item

    def _repair_item(self, item: Json, after: int = -1) -> Json | None:
        """Apply the hooks for an item's type. If one changes the type, go on with the later hooks for the new type."""
        kind = item.get("type") or type_of(item)
        for index, apply in self._hooks("repair_item", kind):
            if index > after and (new := apply(item)) is not item:
                if new is None or (new.get("type") != kind and type_of(new) != kind):
                    return new and self._repair_item(new, index)
                item = new
        return item

    def _hooks(self, hook: str, kind: str = "") -> _Hooks:
        if (hooks := self.bound_hooks.get((hook, kind))) is None:
            hooks = [(index, getattr(rule(self), hook)) for index, rule in self.rules.with_hook(hook, kind)]
            self.bound_hooks[hook, kind] = hooks
        return hooks
