"""What is known of a rule without running it, and the record of one change that it made."""

import re
from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

from relaycore.profiles import Profile
from relaycore.repair.examples import Example
from relaycore.repair.losses import PHRASES, LossKind
from relaycore.wire.items import Json
from relaycore.wire.text import printable

type Effect = Literal["rejected", "dropped", "lost", "adapted"]
"""What happens without the rule: an error, a silent drop, a loss that no repair prevents, or nothing bad."""


class RuleFacts:
    """Repair, healing, `explain`, `relaycore rules`, the docs' table and a test of each example all read these."""

    name: ClassVar[str]
    fix: ClassVar[str]
    effect: ClassVar[Effect]
    evidence: ClassVar[str]
    example: ClassVar[Example]
    symptoms: ClassVar[Mapping[str, str]] = {}
    """The upstream's words for each case, in which `<x>` stands for any text. The first is the usual one."""
    implies: ClassVar[Json] = {}
    """The lines of a profile that `select` adds with it, since it would have nothing to do without them."""
    warning: ClassVar[str] = ""
    """What the user is told of a loss, where the usual words for its kind say too little. `{}` is a change's detail."""
    item_types: ClassVar[tuple[str, ...]] = ()
    """Those that its `item` hook is called for; none means all."""
    apis: ClassVar[tuple[str, ...]] = ("responses", "chat", "messages")
    """The protocols that it is for."""

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"(?<!^)(?=[A-Z])", "-", cls.__name__).lower()

    @classmethod
    def is_needed(cls, profile: Profile) -> bool:
        """Whether the profile's capabilities call for it. If not, only `select` does."""
        return False

    @classmethod
    def acts_on(cls, kind: str, profile: Profile) -> bool:
        """Whether its `item` hook is called for this type of item."""
        return kind in cls.item_types or not cls.item_types

    @classmethod
    def is_on(cls, profile: Profile) -> bool:
        is_allowed = profile.api in cls.apis and cls.name not in profile.ignore
        return is_allowed and (cls.name in profile.select or cls.is_needed(profile))


class Change(NamedTuple):
    rule: type[RuleFacts]
    position: int | None
    """The index of the item in the client's `input`; None for any other part of the request."""
    detail: str = ""
    """Names the thing: tools, an id or a field's path. Never the conversation's text, or a field's value."""
    symptom: str = ""
    """Which of the rule's symptoms this case has, if not the usual one."""
    is_precaution: bool = False
    """The upstream would have accepted this case."""
    is_refusal: bool = False
    """It would have refused this case, though it only drops most."""
    loss: LossKind | None = None
    """What the model misses. None if it gets the same words, images, tools and settings in another form."""

    @property
    def loss_phrase(self) -> str:
        """One short line for the user, such as "an image was scaled down". Empty if nothing is lost."""
        return (self.rule.warning or PHRASES[self.loss]).format(printable(self.detail, 120)) if self.loss else ""

    @property
    def effect(self) -> Effect:
        return "adapted" if self.is_precaution else "rejected" if self.is_refusal else self.rule.effect

    @property
    def wording(self) -> str:
        return self.rule.symptoms[self.symptom] if self.symptom else next(iter(self.rule.symptoms.values()), "")
