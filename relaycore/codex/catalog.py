"""Codex's model catalog with DeepSeek's models added.

A catalog replaces the bundled one and holds Codex's prompts, so it is built at run time from the installed Codex's.
"""

from relaycore.wire.items import Json, without

_CONTEXT_TOKENS = 1_048_576
_EFFORTS = {"low": "Brief thinking", "high": "Thorough thinking", "max": "The longest thinking"}
# `comp_hash` would make Codex compact the thread on a change of model.
_ONLY_FOR_GPT = ("comp_hash", "upgrade", "availability_nux", "additional_speed_tiers", "service_tiers")
_ONLY_FOR_CODE_MODE = ("tool_mode", "use_responses_lite", "multi_agent_version", "multi_agent_reasoning_effort")


def with_deepseek(models: list[Json], as_default: bool) -> Json:
    """Codex's default is the listed model of lowest `priority`."""
    ranked = sorted(models, key=lambda model: (model.get("visibility") != "list", model.get("priority", 0)))
    classic = without(
        next((model for model in ranked if not model.get("use_responses_lite")), ranked[0]), *_ONLY_FOR_CODE_MODE
    )
    added = [
        _entry(classic, "deepseek-flash", "DeepSeek Flash", "Fast, and reads images.", images=True),
        _entry(classic, "deepseek-v4-pro", "DeepSeek V4 Pro", "Larger; text only.", images=False),
    ]
    if code_mode := next((model for model in ranked if model.get("use_responses_lite")), None):
        about = f"With the tools and prompt of {code_mode['slug']}."
        added.append(_entry(code_mode, f"ds/{code_mode['slug']}", "DeepSeek Flash, code mode", about, images=True))
    known = {model["slug"] for model in models}
    place = 0 if as_default else 1
    merged = [*ranked[:place], *(model for model in added if model["slug"] not in known), *ranked[place:]]
    return {"models": [{**model, "priority": priority} for priority, model in enumerate(merged)]}


def _entry(template: Json, slug: str, name: str, description: str, images: bool) -> Json:
    return without(template, *_ONLY_FOR_GPT, "multi_agent_reasoning_effort") | {
        "slug": slug,
        "display_name": name,
        "description": description,
        "visibility": "list",
        "supported_in_api": True,
        "context_window": _CONTEXT_TOKENS,
        "max_context_window": _CONTEXT_TOKENS,
        "default_reasoning_level": "high",
        "supported_reasoning_levels": [{"effort": effort, "description": text} for effort, text in _EFFORTS.items()],
        "input_modalities": ["text", "image"] if images else ["text"],
        "apply_patch_tool_type": "freeform",
        "support_verbosity": False,
        "supports_reasoning_effort_updates": False,
        # Each search would add tools, and so cost a cache miss. Without it, MCP tools are declared from the start.
        "supports_search_tool": False,
    }
