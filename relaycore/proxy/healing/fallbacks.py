"""Fallbacks: the remedies for an error that names nothing. None cuts text or withholds two kinds of thing."""

from relaycore.core.repair.rules.caching import MARK, NoCacheControl, NoCacheTtl, cache_mark
from relaycore.core.wire.items import Json, input_items
from relaycore.profiles import Profile
from relaycore.profiles.paths import is_field_name
from relaycore.proxy.healing.candidates import NO_IMAGES, PLAIN_SCHEMAS, PLAIN_TOOLS, USUAL_EFFORTS
from relaycore.proxy.healing.features import (
    CORE_ITEMS,
    OWN_TOOLS,
    TEXT_AS_STRINGS,
    Feature,
    RequestInventory,
    settings_of,
    tools_in,
    without_feature,
)
from relaycore.proxy.healing.remedy import Remedies, Remedy, combined, is_inert, restrictions_in

OPTIONAL, CACHE_KEY, TOOLS, HISTORY = "without optional fields", "without the cache key", "plain tools", "plain items"
STRINGS, TRANSCRIPT, ONE_MESSAGE = "plain strings", "a transcript", "a transcript in one message"
ONE_IMAGE, WITHOUT_IMAGES, WITHOUT_HOSTED = "one small image", "no images", "no hosted tools"
WITHOUT_SEALED, USUAL_EFFORT, WITHOUT_EFFORT = "no encrypted reasoning", "a usual effort", "no effort"
WITHOUT_TUNING, FEWER_TOOLS = "no tuning", "fewer tools"
PLAIN_IMAGES, SMALL_IMAGES, WITHOUT_REFUSED_IMAGES = "plain images", "small images", "without refused images"
SHORT_CACHE, WITHOUT_MARKS = "a five-minute cache", "without cache marks"
FALLBACK_NAMES = (
    *(OPTIONAL, CACHE_KEY, TOOLS, HISTORY, STRINGS, TRANSCRIPT, ONE_MESSAGE, ONE_IMAGE, WITHOUT_IMAGES, WITHOUT_HOSTED),
    *(WITHOUT_SEALED, USUAL_EFFORT, WITHOUT_EFFORT, WITHOUT_TUNING, FEWER_TOOLS),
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
_AS_ONE_MESSAGE: Json = {"limits": {"items": 4, "text": 2000}}
_SMALL_IMAGE: Json = {"limits": {"images": 1, "image_side": 1024, "image_bytes": 500_000}}
_COMMON_TOOL_LIMIT, _FEW_TOOLS = 128, 8


def lossless_forms(sent: RequestInventory, profile: Profile) -> Remedies:
    """Return the lossless fallbacks. Together they make the plainest request that still has tool calls."""
    body = sent.body
    inert = [path for path, value in settings_of(body) if path not in ("stream", MARK) and is_inert(path, value)]
    inert = [path for path in inert if all(map(is_field_name, path.split(".")))]
    in_lists = [one for one in sent.features if one.category == "field" and _is_optional_in_a_list(one, body)]
    overlays = {
        OPTIONAL: combined(
            without_feature(feature, sent, profile)
            for feature in (*(Feature("field", path) for path in inert if path != "prompt_cache_key"), *in_lists)
        ),
        CACHE_KEY: {"drop": ["prompt_cache_key"]} if "prompt_cache_key" in inert else {},
        TOOLS: combined([_PLAINEST_TOOLS, {} if _is_strict(body) else PLAIN_SCHEMAS]) if sent.tool_names else {},
        HISTORY: combined([_PLAIN_HISTORY, {} if profile.needs_reasoning else _reasoning_as_text(body)]),
        STRINGS: {"refuses": TEXT_AS_STRINGS},
    }
    return tuple(Remedy(overlay, name) for name, overlay in overlays.items() if overlay)


def cache_forms(sent: RequestInventory, profile: Profile) -> Remedies:
    """Return the fallbacks for a request that asks for caching, the one that keeps a cache first."""
    mark = cache_mark(profile, sent.body["model"]) or {}
    shorter = [Remedy({"select": [NoCacheTtl.name]}, SHORT_CACHE)] if "ttl" in mark else []
    return (*shorter, Remedy({"select": [NoCacheControl.name]}, WITHOUT_MARKS)) if mark or MARK in sent.body else ()


def transcripts(sent: RequestInventory) -> Remedies:
    """Return the fallbacks that send the history as text. They lose nothing, but a model reads them less well."""
    bare_schemas = {} if _is_strict(sent.body) else {"refuses": {"schema_keywords": ["required", "enum", "items"]}}
    as_text = combined([_AS_TEXT, {"refuses": {"roles": ["assistant"]}}, _reasoning_as_text(sent.body), bare_schemas])
    return Remedy(as_text, TRANSCRIPT), Remedy(_AS_ONE_MESSAGE, ONE_MESSAGE)


def makes_a_transcript(overlay: Json) -> bool:
    return not {*overlay.get("refuses", {}).get("items", ())}.isdisjoint(_AS_TEXT["refuses"]["items"])


def lossy_suspects(sent: RequestInventory, accepted: RequestInventory) -> tuple[Remedies, Remedies]:
    """Return the fallbacks that each withhold one kind of thing, and milder ones to try if requests are left.

    A kind that the thread's last `accepted` request also had comes last.
    """
    body, settings, count = sent.body, sent.settings, len(sent.tool_names)
    hosted = sorted({tool["type"] for tool in tools_in(body) if tool["type"] not in OWN_TOOLS})
    restrictions = restrictions_in(body)
    tuning = [
        path
        for path, value in settings_of(body)
        if not (path == "reasoning.effort" or path in restrictions or is_inert(path, value))
        and all(map(is_field_name, path.split(".")))
    ]
    effort = settings.get("reasoning.effort")
    has_same_tuning = all(accepted.settings.get(one) == settings.get(one) for one in tuning)
    suspects: list[tuple[str, object, Json, object]] = [
        (WITHOUT_HOSTED, hosted, {"refuses": {"tools": hosted}}, set(hosted) <= set(accepted.tool_names)),
        (WITHOUT_TUNING, tuning, {"drop": tuning}, has_same_tuning),
        (WITHOUT_EFFORT, effort, {"drop": ["reasoning.effort"]}, accepted.settings.get("reasoning.effort") == effort),
        (WITHOUT_IMAGES, sent.image_urls, NO_IMAGES, set(sent.image_urls) <= set(accepted.image_urls)),
        (WITHOUT_SEALED, _has_encrypted_reasoning(body), {"refuses": {"items": ["reasoning"]}}, False),
        (FEWER_TOOLS, count > _FEW_TOOLS, _at_most(count), count <= len(accepted.tool_names)),
    ]
    present = [(bool(is_known), Remedy(overlay, name)) for name, has, overlay, is_known in suspects if has]
    milder = [
        *([Remedy(_SMALL_IMAGE, ONE_IMAGE)] if sent.image_urls else []),
        *([Remedy({"clamp": {"reasoning.effort": USUAL_EFFORTS}}, USUAL_EFFORT)] if effort else []),
    ]
    return tuple(remedy for _, remedy in sorted(present, key=lambda pair: pair[0])), tuple(milder)


def _is_optional_in_a_list(field: Feature, body: Json) -> bool:
    if field.name.startswith("tools[]."):
        return all(is_inert(f"tools.{field.word}", tool.get(field.word)) for tool in tools_in(body))
    return field.name.startswith("input[].") and is_inert(field.name.replace("[]", ""), "a value")


def _is_strict(body: Json) -> bool:
    return any(tool.get("strict") for tool in tools_in(body))


def _at_most(count: int) -> Json:
    limit = _COMMON_TOOL_LIMIT if count > _COMMON_TOOL_LIMIT else _FEW_TOOLS
    return combined([PLAIN_TOOLS, {"limits": {"tools": limit}}])


def _reasoning_as_text(body: Json) -> Json:
    return {} if _has_encrypted_reasoning(body) else {"refuses": {"items": ["reasoning"]}}


def _has_encrypted_reasoning(body: Json) -> bool:
    reasoning = (item for item in input_items(body) if item.get("type") == "reasoning")
    return any(item.get("encrypted_content") and not item.get("content") for item in reasoning)
