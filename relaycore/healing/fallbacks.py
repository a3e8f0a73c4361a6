"""What is tried when an error points nowhere. Each adds to those before it, and loses a little more."""

from relaycore.healing.features import CORE_ITEMS, PLAIN_KEYWORDS, Feature, Inventory, without_feature
from relaycore.healing.remedy import Remedy, combined
from relaycore.profiles import Profile
from relaycore.profiles.library import most_cautious
from relaycore.wire.items import Json, without

_FEW_IMAGES, _SMALL_SIDE, _SMALL_IMAGE_BYTES = 4, 1024, 500_000
_SHORT = {"output": 8000, "arguments": 8000, "description": 1000, "text": 8000}
_SHORTEST: Json = {
    "limits": {"output": 500, "arguments": 500, "description": 200, "text": 2000, "name": 32, "items": 2, "tools": 8},
    "refuses": {"roles": ["assistant"], "schema_keywords": ["required", "enum", "items"]},
}
_BARE_FIELDS = ["model", "input", "tools", "stream", "store", "text", "conversation", "prompt"]
_BARE_ITEM_FIELDS = ["type", "role", "content", "summary", "call_id", "name", "arguments", "output", "text"]
_BARE_ITEM_FIELDS += ["image_url", "description", "parameters"]
_PRECAUTIONS = ["simple-schema", "empty-content", "control-characters", "alternating-roles", "png-or-jpeg"]
_PRECAUTIONS += ["plain-call-id"]
_USUAL = {*(Feature("items", kind) for kind in CORE_ITEMS), Feature("roles", "assistant")}
_USUAL |= {Feature(category, kind) for category in ("parts", "output_parts") for kind in ("input_text", "input_image")}
_USUAL |= {Feature("parts", "output_text"), Feature("reasoning_parts", "reasoning_text")}
_USUAL |= {Feature("field", f"input[].{name}") for name in ("summary", "encrypted_content")}

NEW, GENERIC, BARE = "without what is new", "the generic form", "only what is essential"
FEWER_IMAGES, SHORTER, NO_IMAGES = "fewer and smaller images", "shorter strings", "no images"
TRANSCRIPT, SHORT_TRANSCRIPT = "a transcript", "a short transcript"
_FIRST_TO_BE_JOINED = (SHORTER, NO_IMAGES, GENERIC, FEWER_IMAGES, NEW, BARE, TRANSCRIPT)
FALLBACK_NAMES = (*_FIRST_TO_BE_JOINED, SHORT_TRANSCRIPT)


def fallbacks(sent: Inventory, accepted: Inventory | None, profile: Profile, done: set[str], room: int) -> list[Remedy]:
    """Those still to try. If there is no `room` for all, some join the next one, so that the last is always reached."""
    shorter = {name: limit for name, limit in _SHORT.items() if sent.longest[name] > limit}
    overlays: dict[str, Json] = {
        NEW: without_what_is_new(sent, accepted, profile) if accepted and not done else {},
        GENERIC: _generic_form(profile),
        BARE: combined([_bare_form(profile), {"refuses": {"parts": ["input_text"]}}]),
        FEWER_IMAGES: _fewer_images(sent),
        SHORTER: {"limits": _SHORT} if shorter else {},
        NO_IMAGES: {"limits": {"images": 0}} if sent.image_urls else {},
        TRANSCRIPT: {"refuses": {"items": ["function_call", "function_call_output", "reasoning"]}},
    }
    # The last stands for all before it. It has parts again, into which a long text can be split.
    sweeping = [_generic_form(profile), _bare_form(profile), overlays[NO_IMAGES], overlays[TRANSCRIPT]]
    overlays[SHORT_TRANSCRIPT] = combined([*sweeping, _SHORTEST])
    names = list(overlays)
    passed = max((names.index(name) for name in done), default=-1)
    steps = [(name, overlays[name]) for name in names[passed + 1 :] if overlays[name]]
    for joined in _FIRST_TO_BE_JOINED:
        for index, (name, overlay) in enumerate(steps[:-1] if len(steps) > room else ()):
            if name == joined:
                following, its_overlay = steps[index + 1]
                joins = [its_overlay] if following == SHORT_TRANSCRIPT else [overlay, its_overlay]
                steps[index : index + 2] = [(following, combined(joins))]
                break
    return [Remedy(overlay, "thread", name) for name, overlay in steps]


def without_what_is_new(sent: Inventory, accepted: Inventory, profile: Profile) -> Json:
    """Leaves alone what every thread comes to have, since doing without that is the job of later fallbacks."""
    new = [feature for feature in sent.features if feature not in accepted.features and feature not in _USUAL]
    changed = [
        Feature("field", path)
        for path, value in sent.settings.items()
        if path != "client_metadata" and "format" not in path and accepted.settings.get(path, value) != value
    ]
    suspects = [one for one in (*new, *changed) if one.name not in ("previous_response_id", "compaction_trigger")]
    return combined(without_feature(feature, sent, profile) for feature in suspects)


def _generic_form(profile: Profile) -> Json:
    form = without(most_cautious().document, "name", "about", "proof")
    form |= {"stores_responses": False, "compression": [], "late_tools": False, "custom_apply_patch": False}
    if profile.tool_choice not in ("any", "named"):
        del form["tool_choice"]
    # An upstream that was taken to want ciphertext may want none, or text; a message suits both.
    return form | {"refuses": {"items": ["reasoning"]}} if profile.reads_ciphertext else form


def _bare_form(profile: Profile) -> Json:
    return {
        "reads": {"fields": _BARE_FIELDS, "item_fields": _BARE_ITEM_FIELDS, "schema_keywords": PLAIN_KEYWORDS},
        "refuses": {"roles": ["system", "developer"], "items": [] if profile.needs_reasoning else ["reasoning"]},
        "tool_choice": "auto",
        "select": _PRECAUTIONS,
    }


def _fewer_images(sent: Inventory) -> Json:
    images = max(1, min(_FEW_IMAGES, len(sent.image_urls) // 2))
    limits = {"images": images, "image_side": _SMALL_SIDE, "image_bytes": _SMALL_IMAGE_BYTES}
    return {"limits": limits} if sent.image_urls else {}
