"""Fallbacks: remedies for an error that names nothing. No fallback cuts text, or drops more than one kind of thing."""

from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Any, NamedTuple

from relaycore.core.repair import LossKind
from relaycore.core.repair.content import CACHE_MARK
from relaycore.core.repair.rules.caching import CacheMarks, NoCacheControl, NoCacheTtl
from relaycore.core.wire.item_types import CLIENT_TOOL_TYPES
from relaycore.core.wire.items import Json, input_items
from relaycore.profiles import Profile
from relaycore.profiles.paths import is_field_name
from relaycore.proxy.healing.candidates import NO_IMAGES, PLAIN_SCHEMAS, PLAIN_TOOLS, USUAL_EFFORTS
from relaycore.proxy.healing.features import (
    CORE_ITEMS,
    NO_REASONING_ITEMS,
    TEXT_AS_STRINGS,
    Feature,
    RequestInventory,
    settings_of,
    tools_in,
    without_feature,
)
from relaycore.proxy.healing.remedy import LOSSLESS, ON_A_GUESS, Remedies, Remedy, combined, is_inert, is_restriction

OPTIONAL, CACHE_KEY, TOOLS, HISTORY = "without optional fields", "without the cache key", "plain tools", "plain items"
STRINGS, TRANSCRIPT, ONE_MESSAGE = "plain strings", "a transcript", "a transcript in one message"
ONE_IMAGE, WITHOUT_IMAGES, WITHOUT_HOSTED = "one small image", "no images", "no hosted tools"
WITHOUT_ENCRYPTED, USUAL_EFFORT, WITHOUT_EFFORT = "no encrypted reasoning", "a usual effort", "no effort"
WITHOUT_TUNING, FEWER_TOOLS = "no tuning", "fewer tools"
PLAIN_IMAGES, SMALL_IMAGES, WITHOUT_REFUSED_IMAGES = "plain images", "small images", "without refused images"
SHORT_CACHE, WITHOUT_MARKS = "a five-minute cache", "without cache marks"
FALLBACK_NAMES = (
    *(OPTIONAL, CACHE_KEY, TOOLS, HISTORY, STRINGS, TRANSCRIPT, ONE_MESSAGE, ONE_IMAGE, WITHOUT_IMAGES, WITHOUT_HOSTED),
    *(WITHOUT_ENCRYPTED, USUAL_EFFORT, WITHOUT_EFFORT, WITHOUT_TUNING, FEWER_TOOLS),
    *(PLAIN_IMAGES, SMALL_IMAGES, WITHOUT_REFUSED_IMAGES, SHORT_CACHE, WITHOUT_MARKS),
)

_PLAIN_HISTORY: Json = {
    "order": "rounds",
    "system_messages": "one",
    "json_arguments": True,
    "outputs_without_call": False,
    "stores_responses": False,
    "compression": [],
    "reads": {"items": ["message", *CORE_ITEMS], "output_parts": []},
    "refuses": {"roles": ["system", "developer"], "parts": ["output_text"]},
    "select": ["empty-content", "control-characters", "alternating-roles", "png-or-jpeg", "plain-call-id"],
}
_PLAINEST_TOOLS: Json = PLAIN_TOOLS | {"late_tools": False, "custom_apply_patch": False}
_AS_TEXT: Json = {"refuses": {"items": ["function_call", "function_call_output"]}}
_AS_ONE_MESSAGE = Remedy({"limits": {"items": 4, "text": 2000}}, ONE_MESSAGE)
_EFFORT = "reasoning.effort"
_COMMON_TOOL_LIMIT, _FEW_TOOLS = 128, 8


class Priority(IntEnum):
    """Which batches to send when too few requests are left for all. Earlier members win."""

    COMBINED = auto()
    """Several changes at once, which are the likeliest to pass, and also get past a second fault."""
    TRANSCRIPT = auto()
    OPTIONAL_FIELDS = auto()
    ONE_LOSS = auto()
    MILD_LOSS = auto()
    ONE_FORM = auto()
    LAST_RESORT = auto()


class FallbackBatch(NamedTuple):
    """Fallbacks that are tried together, in one request."""

    remedies: Remedies
    may_lose: frozenset[LossKind]
    priority: Priority


def batches_for(body: Json, profile: Profile, accepted: Json, may_lose: bool) -> list[FallbackBatch]:
    """List the batches for a refused request in the order of sending. The first to pass is kept, so small ones lead."""
    sent = RequestInventory(body)
    forms = _lossless_forms(sent, profile)
    # Cache marks are the relay's own addition, so they are the first suspect.
    cache_forms = _cache_forms(body, profile)
    batches = [
        *(FallbackBatch((one,), LOSSLESS, Priority.OPTIONAL_FIELDS) for one in (*cache_forms, forms[0])),
        *(FallbackBatch((one,), LOSSLESS, Priority.ONE_FORM) for one in forms[1:]),
        FallbackBatch(forms, LOSSLESS, Priority.COMBINED),
        *(FallbackBatch((*forms, unmarked), LOSSLESS, Priority.COMBINED) for unmarked in cache_forms[-1:]),
    ]
    if not may_lose:
        return batches
    losses, transcript = _lossy_fallbacks(sent, RequestInventory(accepted)), _transcript(body)
    keeping_the_cache = [one for one in forms if one.fallback != CACHE_KEY]
    # Sending one message needs content parts, to split a long text into, so leave out the strings fallback.
    one_message = (*(one for one in forms if one.fallback != STRINGS), transcript, _AS_ONE_MESSAGE)
    return [
        *batches,
        *(FallbackBatch((one,), ON_A_GUESS, Priority.MILD_LOSS) for one in _mildly_lossy_fallbacks(sent)),
        *(FallbackBatch((one,), ON_A_GUESS, Priority.ONE_LOSS) for one in losses),
        FallbackBatch((*forms, transcript), LOSSLESS, Priority.TRANSCRIPT),
        FallbackBatch(one_message, ON_A_GUESS, Priority.COMBINED),
        *(FallbackBatch((*keeping_the_cache, one), ON_A_GUESS, Priority.COMBINED) for one in losses),
        *(FallbackBatch((*one_message, one), ON_A_GUESS, Priority.LAST_RESORT) for one in reversed(losses)),
    ]


def _lossless_forms(sent: RequestInventory, profile: Profile) -> Remedies:
    """Return the lossless fallbacks. Together they make the plainest request that still has tool calls."""
    body = sent.body
    inert = [
        path for path, value in _editable_settings(body) if path not in ("stream", CACHE_MARK) and is_inert(path, value)
    ]
    optional = [Feature("field", path) for path in inert if path != "prompt_cache_key"]
    optional += [one for one in sent.of("field") if _is_optional_in_a_list(one, body)]
    overlays = {
        OPTIONAL: combined(without_feature(feature, sent, profile) for feature in optional),
        CACHE_KEY: {"drop": ["prompt_cache_key"]} if "prompt_cache_key" in inert else {},
        TOOLS: combined([_PLAINEST_TOOLS, {} if _is_strict(body) else PLAIN_SCHEMAS]) if sent.tool_names else {},
        HISTORY: combined([_PLAIN_HISTORY, {} if profile.needs_reasoning else _reasoning_as_text(body)]),
        STRINGS: {"refuses": TEXT_AS_STRINGS},
    }
    return tuple(Remedy(overlay, name) for name, overlay in overlays.items() if overlay)


def _cache_forms(body: Json, profile: Profile) -> Remedies:
    """Return the fallbacks for a request that asks for caching, the one that keeps a cache first."""
    mark = CacheMarks.mark_for(profile, body["model"]) or {}
    shorter = [Remedy({"select": [NoCacheTtl.name]}, SHORT_CACHE)] if "ttl" in mark else []
    return (*shorter, Remedy({"select": [NoCacheControl.name]}, WITHOUT_MARKS)) if mark or CACHE_MARK in body else ()


def _transcript(body: Json) -> Remedy:
    """Return the fallback that sends the history as text. It loses nothing, but a model reads it less well."""
    bare_schemas = {} if _is_strict(body) else {"refuses": {"schema_keywords": ["required", "enum", "items"]}}
    overlay = combined([_AS_TEXT, {"refuses": {"roles": ["assistant"]}}, _reasoning_as_text(body), bare_schemas])
    return Remedy(overlay, TRANSCRIPT)


def makes_a_transcript(overlay: Json) -> bool:
    return not {*overlay.get("refuses", {}).get("items", ())}.isdisjoint(_AS_TEXT["refuses"]["items"])


def _lossy_fallbacks(sent: RequestInventory, accepted: RequestInventory) -> list[Remedy]:
    """Return fallbacks that each drop one kind of thing. Kinds that the `accepted` request also had come last."""
    likely: list[Remedy] = []
    unlikely: list[Remedy] = []

    def add(name: str, overlay: Json, was_accepted: bool) -> None:
        (unlikely if was_accepted else likely).append(Remedy(overlay, name))

    def is_as_accepted(*paths: str) -> bool:
        return all(accepted.settings.get(path) == sent.settings.get(path) for path in paths)

    if hosted := sorted({tool["type"] for tool in tools_in(sent.body) if tool["type"] not in CLIENT_TOOL_TYPES}):
        add(WITHOUT_HOSTED, {"refuses": {"tools": hosted}}, set(hosted) <= set(accepted.tool_names))
    if tuning := [path for path, value in _editable_settings(sent.body) if _is_tuning(path, value)]:
        add(WITHOUT_TUNING, {"drop": tuning}, is_as_accepted(*tuning))
    if sent.settings.get(_EFFORT):
        add(WITHOUT_EFFORT, {"drop": [_EFFORT]}, is_as_accepted(_EFFORT))
    if sent.image_urls:
        add(WITHOUT_IMAGES, NO_IMAGES, set(sent.image_urls) <= set(accepted.image_urls))
    if _has_encrypted_reasoning(sent.body):
        add(WITHOUT_ENCRYPTED, NO_REASONING_ITEMS, was_accepted=False)
    if (count := len(sent.tool_names)) > _FEW_TOOLS:
        limit = _COMMON_TOOL_LIMIT if count > _COMMON_TOOL_LIMIT else _FEW_TOOLS
        add(FEWER_TOOLS, combined([PLAIN_TOOLS, {"limits": {"tools": limit}}]), count <= len(accepted.tool_names))
    return likely + unlikely


def _mildly_lossy_fallbacks(sent: RequestInventory) -> Iterator[Remedy]:
    if sent.image_urls:
        yield Remedy({"limits": {"images": 1, "image_side": 1024, "image_bytes": 500_000}}, ONE_IMAGE)
    if sent.settings.get(_EFFORT):
        yield Remedy({"clamp": {_EFFORT: USUAL_EFFORTS}}, USUAL_EFFORT)


def _editable_settings(body: Json) -> list[tuple[str, Any]]:
    """Return the settings whose paths can be written in a profile."""
    return [(path, value) for path, value in settings_of(body) if all(map(is_field_name, path.split(".")))]


def _is_tuning(path: str, value: Any) -> bool:
    return not (path == _EFFORT or is_restriction(path, value) or is_inert(path, value))


def _is_optional_in_a_list(field: Feature, body: Json) -> bool:
    if field.name.startswith("tools[]."):
        return all(is_inert(f"tools.{field.word}", tool.get(field.word)) for tool in tools_in(body))
    return field.name.startswith("input[].") and is_inert(field.name.replace("[]", ""), "a value")


def _is_strict(body: Json) -> bool:
    return any(tool.get("strict") for tool in tools_in(body))


def _reasoning_as_text(body: Json) -> Json:
    return {} if _has_encrypted_reasoning(body) else NO_REASONING_ITEMS


def _has_encrypted_reasoning(body: Json) -> bool:
    reasoning = (item for item in input_items(body) if item.get("type") == "reasoning")
    return any(item.get("encrypted_content") and not item.get("content") for item in reasoning)
