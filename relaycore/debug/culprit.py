"""Once a request has been shrunk: what in it is to blame, and what cures it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from relaycore.debug.explain import cause_of, problems_in
from relaycore.debug.minimize import SHORTENED
from relaycore.debug.refusal import cures
from relaycore.debug.transcript import passage_of
from relaycore.healing.classify import Cause, classify
from relaycore.profiles.layers import with_remedy
from relaycore.repair import Target, repair
from relaycore.wire.errors import ApiError
from relaycore.wire.items import Json, input_items, is_from_model

_CURES_TRIED = 6


@dataclass
class Culprit:
    words: str | None = None
    cure: Json | None = None
    """Lines for a profile."""
    is_known: bool = False
    """A rule repairs it."""
    is_proven: bool = False
    """The request was accepted with the cure."""
    items: list[int] = field(default_factory=list)
    """Those of the smallest request that are likeliest to be at fault."""


def culprit_in(
    smallest: Json, target: Target, is_raw: bool, status: int, error: ApiError, is_accepted: Callable[[Target], bool]
) -> Culprit:
    """`is_accepted` sends the smallest request again, repaired for another profile."""
    repaired, items = repair(smallest, target), _likeliest(input_items(smallest))
    if is_raw and (cause := cause_of(error.message, problems_in(repaired.changes))):
        name, places = cause.rule.name, [] if cause.position is None else [cause.position]
        return Culprit(f"what the rule {name} repairs", {"select": [name]}, is_known=True, items=places)
    if classify(target.profile, status, error, smallest).cause is Cause.MODERATION:
        return Culprit("the text that is left, which the upstream's moderation refuses", items=items)
    suspects = cures({**smallest, "model": target.model} if is_raw else repaired.body, target.profile, status, error)
    for words, cure in suspects[:_CURES_TRIED]:
        if is_accepted(replace(target, profile=with_remedy(target.profile, cure))):
            return Culprit(words, cure, is_proven=True, items=items)
    return Culprit(*suspects[0], items=items) if suspects else Culprit(items=items)


def number_in_thread(item: Json, thread: list[Json], hint: int) -> int | None:
    """Codex's own file may lack items that a request had, or have more, so the item is found by what it says."""
    wanted = passage_of(item)
    alike = (at for at, one in enumerate(thread) if passage_of(one) == wanted)
    return min(alike, key=lambda at: abs(at - hint), default=None)


def _likeliest(items: list[Json]) -> list[int]:
    """Those whose text could not be shortened. What the model wrote was accepted once, so it comes last."""
    worded = [at for at, item in enumerate(items) if passage_of(item).text not in ("", *SHORTENED)]
    return [at for at in worded if not is_from_model(items[at])] or worded or list(range(len(items)))[-1:]
