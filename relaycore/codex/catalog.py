"""Codex's model catalog with the routed models added.

A catalog replaces the bundled one and holds Codex's prompts, so it is built at run time from the installed Codex's.
"""

import os
from fnmatch import fnmatchcase

from relaycore.routing.keys import Keys
from relaycore.routing.routes import Destination, Router, is_one_model
from relaycore.wire.items import Json, without

_EFFORTS = {
    "none": "No thinking",
    "low": "Brief thinking",
    "medium": "Some thinking",
    "high": "Thorough thinking",
    "max": "The longest thinking",
}
_USUAL_EFFORTS = ("low", "medium", "high")
# `comp_hash` would make Codex compact the thread on a change of model.
_ONLY_FOR_GPT = (
    "comp_hash",
    "upgrade",
    "availability_nux",
    "auto_compact_token_limit",
    "additional_speed_tiers",
    "service_tiers",
)
_ONLY_FOR_CODE_MODE = ("tool_mode", "use_responses_lite", "multi_agent_version", "multi_agent_reasoning_effort")


def routed_models(router: Router) -> dict[str, Destination]:
    """Each model that a route names and a profile describes. Those whose channel lacks its key come last."""
    found: dict[str, Destination] = {}
    for route in sorted(router.routes, key=lambda route: route in router.own_routes):
        listed = [model for channel, _ in route.targets for model in channel.profile.models]
        for slug in filter(is_one_model, [route.pattern, *listed]):
            destination = router.destinations(slug)[0]
            if fnmatchcase(slug, route.pattern) and _is_described(slug, destination):
                found.setdefault(slug, destination)
    keys = Keys(router.channels.values(), os.environ)
    return dict(sorted(found.items(), key=lambda one: bool(one[1].channel.key_source) > keys.has_key(one[1].channel)))


def with_routed_models(models: list[Json], router: Router, as_default: bool) -> Json:
    """Codex's default is the listed model of lowest `priority`."""
    ranked = sorted(models, key=lambda model: (model.get("visibility") != "list", model.get("priority", 0)))
    classic = without(
        next((model for model in ranked if not model.get("use_responses_lite")), ranked[0]), *_ONLY_FOR_CODE_MODE
    )
    added = [_entry(classic, slug, destination) for slug, destination in routed_models(router).items()]
    if code_mode := next((model for model in ranked if model.get("use_responses_lite")), None):
        slug = f"ds/{code_mode['slug']}"
        entry = _entry(code_mode, slug, router.destinations(slug)[0], is_code_mode=True)
        added.append(entry | {"description": f"With the tools and prompt of {code_mode['slug']}."})
    ranked = [_redirected(model, router) for model in ranked]
    known = {model["slug"] for model in models}
    place = 0 if as_default else 1
    merged = [*ranked[:place], *(model for model in added if model["slug"] not in known), *ranked[place:]]
    return {"models": [{**model, "priority": priority} for priority, model in enumerate(merged)]}


def _redirected(model: Json, router: Router) -> Json:
    """One of Codex's own keeps its tools and prompt, and takes the limits of the model that really answers."""
    slug = model["slug"]
    destination = router.destinations(slug)[0]
    if router.route_for(slug) not in router.own_routes or destination.channel.profile.serves_codex_models:
        return model
    if not _is_described(slug, destination):
        return model
    entry = _entry(model, slug, destination)
    limits = ("description", "context_window", "max_context_window", "input_modalities")
    return without(model, *_ONLY_FOR_GPT) | {name: entry[name] for name in limits if name in entry}


def _is_described(slug: str, destination: Destination) -> bool:
    profile = destination.channel.profile
    return bool(profile.context or profile.entry_for(destination.model) or profile.entry_for(slug))


def _entry(template: Json, slug: str, destination: Destination, is_code_mode: bool = False) -> Json:
    profile = destination.target(slug).profile
    efforts, title = profile.efforts or _USUAL_EFFORTS, profile.title or destination.model
    sizes = dict.fromkeys(("context_window", "max_context_window"), profile.context) if profile.context else {}
    return without(template, *_ONLY_FOR_GPT, "multi_agent_reasoning_effort") | {
        "slug": slug,
        "display_name": f"{title}, code mode" if is_code_mode else title if slug == destination.model else slug,
        "description": f"On {destination}; {'reads images' if profile.reads_images else 'text only'}.",
        "visibility": "list",
        "supported_in_api": True,
        **sizes,
        "default_reasoning_level": "high" if "high" in efforts else efforts[-1],
        "supported_reasoning_levels": [{"effort": one, "description": _EFFORTS.get(one, one)} for one in efforts],
        "input_modalities": ["text", "image"] if profile.reads_images else ["text"],
        "apply_patch_tool_type": "freeform",
        "support_verbosity": False,
        "supports_reasoning_effort_updates": False,
        # MCP tools are then declared from the start, which needs no search and costs no cache miss.
        "supports_search_tool": False,
    }
