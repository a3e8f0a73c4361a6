"""Work out what the model loses when a field, part or item is changed or left out."""

from typing import Any, Literal

from relaycore.core.wire.item_types import type_of
from relaycore.core.wire.items import Json, text_of
from relaycore.profiles.paths import ABSENT

type LossKind = Literal["image", "file", "tool", "reasoning", "text", "history", "effort", "setting"]

EFFORTS = {"none": 0, "minimal": 2, "low": 4, "medium": 6, "high": 8, "xhigh": 10, "ultra": 11, "max": 12}
"""Reasoning efforts on a numeric scale, for finding the nearest one."""

PHRASES: dict[LossKind, str] = {
    "image": "an image was left out",
    "file": "a file was left out",
    "tool": "a tool was left out or changed ({})",
    "reasoning": "earlier reasoning was left out",
    "text": "some text was left out ({})",
    "history": "a part of the history was left out ({})",
    "effort": "the reasoning effort was lowered or left out",
    "setting": "a setting was changed or left out ({})",
}

_NO_EFFECT_ON_THE_ANSWER = {
    *("client_metadata", "metadata", "user", "safety_identifier", "stream", "stream_options"),
    *("access_programs", "cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("reasoning.summary", "reasoning.generate_summary", "reasoning.context"),
    *("tools.defer_loading", "tools.search_content_types"),
}
_DEFAULT_VALUES: dict[str, tuple[object, ...]] = {
    "background": (False,),
    "include": (["reasoning.encrypted_content"], "reasoning.encrypted_content"),
    "parallel_tool_calls": (True,),
    "service_tier": ("auto",),
    "store": (True,),
    "text.format": ({"type": "text"},),
    "text.verbosity": ("medium",),
    "tool_choice": ("auto",),
    "tools.external_web_access": (True,),
    "tools.strict": (False,),
    "truncation": ("disabled",),
}
_OF_REQUEST_FIELD: dict[str, LossKind] = {
    "instructions": "text",
    "prompt": "text",
    "tools": "tool",
    "tools.description": "tool",
    "tools.format": "tool",
    "tools.parameters": "tool",
    "tools.tools": "tool",
    "previous_response_id": "history",
    "conversation": "history",
}
_OF_ITEM_FIELD: dict[str, LossKind] = {
    **dict.fromkeys(("content", "text", "refusal", "output", "arguments", "input"), "text"),
    **dict.fromkeys(("action", "operation", "code", "outputs", "queries", "result", "results"), "history"),
    **dict.fromkeys(("file_data", "file_id", "file_url"), "file"),
    **dict.fromkeys(("summary", "encrypted_content"), "reasoning"),
    "image_url": "image",
    "tools": "tool",
}
_OF_TYPE: dict[object, LossKind] = {
    **dict.fromkeys(("input_image", "computer_screenshot", "image_generation_call"), "image"),
    **dict.fromkeys(("input_file", "input_audio", "input_video"), "file"),
    **dict.fromkeys(("reasoning", "reasoning_text", "summary_text"), "reasoning"),
    **dict.fromkeys(("additional_tools", "tool_search_output"), "tool"),
}


def is_effort(value: object) -> bool:
    return isinstance(value, str) and value in EFFORTS


def has_readable_reasoning(item: Json) -> bool:
    return bool(text_of(item.get("content")).strip() or text_of(item.get("summary")).strip())


def loss_of_part(part: Json) -> LossKind:
    return _OF_TYPE.get(str(part.get("type")), "text")


def losses_of_edit(names: list[str], old: Any, new: Any = ABSENT) -> set[LossKind]:
    """Return what the model loses by an edit. `names` is the path without indexes, such as `["tools", "strict"]`."""
    if old is ABSENT or old == new or old in (None, "", [], {}):
        return set()
    if names[0] == "input":
        return _losses_in_history(names[1:], old)
    path, field = ".".join(names), ".".join(names[:2])
    if {names[0], field} & _NO_EFFECT_ON_THE_ANSWER or (new is ABSENT and old in _DEFAULT_VALUES.get(path, ())):
        return set()
    if path in ("reasoning", "text") and isinstance(old, dict):
        kept = new if isinstance(new, dict) else {}
        return {loss for name in old for loss in losses_of_edit([path, name], old[name], kept.get(name, ABSENT))}
    if path == "reasoning.effort" and old != "none":
        is_raised = is_effort(old) and is_effort(new) and EFFORTS[new] > EFFORTS[old]
        return set() if is_raised else {"effort"}
    return {_OF_REQUEST_FIELD.get(field if names[0] == "tools" else names[0], "setting")}


def _losses_in_history(names: list[str], old: Any) -> set[LossKind]:
    """Return what an edit inside `input` loses. Unlisted fields, such as ids, never reach the prompt."""
    kinds = [_OF_ITEM_FIELD[name] for name in names if name in _OF_ITEM_FIELD]
    if names and (not kinds or (len(names) > 1 and names[-1] not in _OF_ITEM_FIELD and kinds[0] == "text")):
        return set()
    if not names:
        return {_OF_TYPE.get(type_of(old), "history")}
    parts = [part for part in (old if isinstance(old, list) else [old]) if isinstance(part, dict)]
    return set(map(loss_of_part, parts)) if parts and kinds[-1] == "text" else {kinds[-1]}
