"""Merge a profile with its parent, a model's entry or a remedy, and narrow it to what its protocol can carry."""

import functools

import orjson

from relaycore.core.wire.items import Json, without
from relaycore.profiles.schema import Profile

_ACCUMULATED = ("select", "ignore", "drop", "refuses", "refused_images", "errors")
_REPLACED_BY_KEY = ("set", "fill", "clamp")
_OPPOSITES = {"select": "ignore", "ignore": "select"}

SMALLEST_BUDGET = 1024
_NOT_IN_EITHER = (
    *("include", "client_metadata", "stream_options", "truncation", "context_management", "top_logprobs"),
    *("max_tool_calls", "access_programs", "background_options", "image", "generate"),
    *("reasoning.summary", "reasoning.generate_summary", "reasoning.context", "reasoning.mode"),
)
_NOT_IN_MESSAGES = ("metadata", "prompt_cache_key", "prompt_cache_retention", "text.verbosity")
UNFIT_SETTINGS = {"chat": _NOT_IN_EITHER, "messages": _NOT_IN_EITHER + _NOT_IN_MESSAGES}
"""Optional settings that each protocol lacks. `max_tool_calls` counts only hosted tools, which neither has."""

_WITHOUT_RESPONSES: Json = {
    "reads": {
        "tools": ["function"],
        "items": ["message", "reasoning", "function_call", "function_call_output"],
        "roles": ["system", "user", "assistant"],
        "parts": ["input_text", "output_text", "input_image", "input_file"],
        "output_parts": ["input_text", "input_image"],
    },
    "order": "rounds",
    "json_arguments": True,
    "developer_is_user": False,
    "custom_apply_patch": False,
    "late_tools": False,
    "outputs_without_call": False,
    "stores_responses": False,
    "complete_answers": False,
    "file_id_prefix": None,
    "compression": [],
    "endpoints": [],
    "ignore": ["chatgpt-backend"],
}


def merged(base: Json, layer: Json, adds: bool = False) -> Json:
    """Merge a layer into a profile. Mappings merge, the `_ACCUMULATED` lists add up, and other values replace."""
    result = _without_refusals_of(layer["reads"], base) if isinstance(layer.get("reads"), dict) else dict(base)
    for key, new in layer.items():
        old = result.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            result[key] = old | new if key in _REPLACED_BY_KEY else merged(old, new, key in _ACCUMULATED)
        elif isinstance(old, list) and isinstance(new, list) and (adds or key in _ACCUMULATED):
            result[key] = list(dict.fromkeys(old + new))
        else:
            result[key] = new
    for key, opposite in _OPPOSITES.items():
        if isinstance(layer.get(key), list) and result.get(opposite):
            kept = layer.get(opposite) or ()
            result[opposite] = [name for name in result[opposite] if name not in layer[key] or name in kept]
    return result


def _without_refusals_of(reads: Json, base: Json) -> Json:
    """Remove from `refuses` whatever a layer lists under `reads`. Null stands for a whole category."""
    refuses = {
        category: [kind for kind in kinds or () if kind not in reads.get(category, ())]
        for category, kinds in base.get("refuses", {}).items()
        if reads.get(category, ()) is not None
    }
    return base | ({"refuses": refuses} if "refuses" in base else {})


def narrowed(base: Json, remedy: Json) -> Json:
    """Merge like `merged`, but never loosen the base's limits or `reads`."""
    result = merged(base, without(remedy, "reads"))
    for name, limit in remedy.get("limits", {}).items():
        if (old := base.get("limits", {}).get(name)) is not None:
            result["limits"][name] = min(old, limit)
    for name, kinds in remedy.get("reads", {}).items():
        old = base.get("reads", {}).get(name)
        result["reads"] = result.get("reads", {}) | {name: [kind for kind in kinds if old is None or kind in old]}
    return result


@functools.lru_cache(maxsize=512)
def for_model(profile: Profile, model: str, client_model: str = "") -> Profile:
    """Resolve a profile for one model. If it has no entry, that of the client's name for it is used."""
    entry = profile.entry_for(model) or profile.entry_for(client_model)
    return Profile.model_validate(merged(without(profile.document, "models"), model_entry(profile, entry)))


def model_entry(profile: Profile, entry: str | None, seen: tuple[str, ...] = ()) -> Json:
    """Return a model's keys merged over those of the model that it is `like`. Raise `ValueError` for a cycle."""
    if entry is None:
        return {}
    if entry in seen:
        raise ValueError(f"these models are like each other: {' -> '.join((*seen, entry))}")
    own: Json = profile.document["models"][entry]
    like = profile.entry_for(own["like"]) if own.get("like") else None
    return merged(without(model_entry(profile, like, (*seen, entry)), "title"), without(own, "like"))


def with_remedy(profile: Profile, remedy: Json) -> Profile:
    return _with_remedy(profile, orjson.dumps(remedy)) if remedy else profile


@functools.lru_cache(maxsize=512)
def _with_remedy(profile: Profile, remedy: bytes) -> Profile:
    return Profile.model_validate(narrowed(profile.document, orjson.loads(remedy)))


@functools.lru_cache(maxsize=512)
def fitted(profile: Profile) -> Profile:
    """Narrow one model's profile to its protocol, so that repair leaves a dialect nothing to drop.

    This is idempotent.
    """
    if profile.api == "responses":
        return profile
    document: Json = narrowed(profile.document, _WITHOUT_RESPONSES) | {"id_prefixes": {}}
    if profile.reasoning != "none":
        document["reasoning"] = "content"
    # Many servers refuse a later system message, or lift it to the top behind a 200.
    if not (profile.api == "chat" and profile.chat.late_system and profile.system_messages == "anywhere"):
        document["system_messages"] = "one"
    if profile.api == "chat" and not profile.chat.tool_images:
        document = narrowed(document, {"reads": {"output_parts": ["input_text"]}})
    if profile.api == "chat":
        limits = {"name": 64, "id": profile.chat.id_length} if profile.chat.id_length else {"name": 64}
        document = narrowed(document, {"limits": limits})
    return Profile.model_validate(document)
