"""The repair pipeline: run a request through the rules, in order."""

import functools
from dataclasses import dataclass, field, replace

from relaycore.core.repair.compaction import SummaryForm
from relaycore.core.repair.placeholders import is_own_notice
from relaycore.core.repair.rule import Change, RepairContext, RuleSet
from relaycore.core.repair.rules import RULES
from relaycore.core.repair.rules.order import arrange_in_rounds, mark_required_reasoning, pair_calls
from relaycore.core.repair.rules.settings import is_thinking
from relaycore.core.repair.rules.summary import profile_for_summary
from relaycore.core.repair.rules.tools import gather_tools
from relaycore.core.repair.segments import RepairCache, RepairedSegment, repair_in_segments
from relaycore.core.repair.tools import ToolNames
from relaycore.core.wire.codex import is_from_codex
from relaycore.core.wire.incremental import index_of
from relaycore.core.wire.item_types import CALL_TYPES, type_of
from relaycore.core.wire.items import Json, has_stored_history, input_items, text_of
from relaycore.profiles import Profile
from relaycore.profiles.layers import fitted, for_model, with_remedy


@dataclass(frozen=True)
class Target:
    """The upstream model that a request is repaired for."""

    profile: Profile
    """The profile, already resolved for this model."""
    model: str
    foreign: frozenset[str] = frozenset()
    """Ciphertexts that another account made, or that this one has refused."""
    origin: str = ""
    """A hash of the upstream's address, used to recognise what it signed or encrypted."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "profile", _effective_profile(self.profile))

    @classmethod
    def of(cls, profile: Profile, model: str, client_model: str = "") -> "Target":
        return cls(for_model(profile, model, client_model), model)

    def __str__(self) -> str:
        return f"{self.profile.name}:{self.model}"


@functools.lru_cache(maxsize=512)
def _effective_profile(profile: Profile) -> Profile:
    """Add what the selected rules imply to a profile, and remove what its protocol cannot carry."""
    for name in profile.select:
        if name in RULES and RULES[name].is_on(profile):
            profile = with_remedy(profile, RULES[name].implies)
    return fitted(profile)


@dataclass
class Repaired:
    """A repaired request, with its changes and what is needed to restore the answer."""

    body: Json
    """The original object if nothing changed."""
    changes: list[Change]
    names: ToolNames = field(default_factory=ToolNames)
    summary: SummaryForm | None = None
    """The form in which the client expects a summary back, if the relay has asked the model for one."""
    cache: RepairCache = field(default_factory=RepairCache)

    @functools.cached_property
    def content(self) -> bytes:
        return self.cache.serialise(self.body)


_BODY_SHARES = (1, 7 / 8, 3 / 4, 1 / 2, 1 / 4, 1 / 8)


def repair(body: Json, target: Target, cache: RepairCache | None = None) -> Repaired:
    """Repair a request that has passed `check_request`. The thread's `cache` affects speed only, never the result."""
    if body["model"] != target.model:
        body = {**body, "model": target.model}
    cache, limit = cache or RepairCache(), target.profile.limits.body_bytes
    for share in _BODY_SHARES:
        repaired = _repair(body, target, cache, share)
        if limit is None or _size(repaired, target) <= limit:
            break
        cache = repaired.cache
    return repaired


def _size(repaired: Repaired, target: Target) -> int:
    """Return the request's size. A translated request is about as long, so it is measured without being serialised."""
    return len(repaired.content) if target.profile.api == "responses" else repaired.cache.size(repaired.body)


@functools.lru_cache(maxsize=256)
def _rules_for(profile: Profile) -> RuleSet:
    return RuleSet(RULES.values(), profile)


def _repair(given: Json, target: Target, cache: RepairCache, body_share: float) -> Repaired:
    history_index = index_of(input_items(given), cache.history_index)
    profile = profile_for_summary(given, history_index, target.profile)
    run = RepairContext(
        profile, _rules_for(profile), given, history_index, target.foreign, target.origin, cache.pictures, body_share
    )
    body = run.apply_hooks("repair_request", given)
    run.thinking = is_thinking(body, profile)
    gather_tools(body, run)
    items = run.apply_hooks("repair_history", history_index.items)
    history, cache = _repair_history(items, run, replace(cache, history_index=history_index, pictures=run.pictures))
    run.changes += mark_required_reasoning(history.changes, run)

    if run.changes or profile.lowers_tools or profile.order == "rounds":
        body = {**body, "input": history.items}
        if run.tools or (run.tools is not None and "tools" in body):
            body["tools"] = run.tools
    body = run.apply_hooks("repair_final_request", body)
    run.bound_hooks.clear()  # They refer back to `run`, which would keep the request until a garbage collection.
    return Repaired(body, run.changes, run.names, run.summary, cache)


def _repair_history(items: list[Json], run: RepairContext, cache: RepairCache) -> tuple[RepairedSegment, RepairCache]:
    put_in_order = arrange_in_rounds if run.profile.order == "rounds" else pair_calls

    def repair_segment(positions: range, before: RepairedSegment) -> RepairedSegment:
        # Collect the segment's changes apart from the request's, because they are cached with the segment.
        request_changes, run.changes = run.changes, []
        segment = put_in_order(run.repair_items(items, positions), before, run)
        segment = replace(segment, items=run.apply_hooks("repair_ordered_items", segment.items))
        run.changes = request_changes
        return segment

    def opens_round(item: Json) -> bool:
        if item.get("type") in CALL_TYPES:
            return run.profile.reads_calls
        if item.get("role") != "assistant" or type_of(item) != "message" or is_own_notice(item):
            return False
        return run.profile.accepts("roles", "assistant") and bool(text_of(item.get("content")).strip())

    is_stateless = run.given.get("store") is False
    settings = has_stored_history(run.given), is_stateless, is_from_codex(run.given), run.thinking, bool(run.tools)
    addressee = run.foreign, run.origin, run.given["model"]
    context = (run.profile, addressee, run.names.declared, run.late_tools, run.namespace_of, run.opening, settings)
    return repair_in_segments(items, context, repair_segment, cache, opens_round)
