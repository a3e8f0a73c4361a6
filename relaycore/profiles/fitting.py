"""Narrow a profile to what its protocol can carry, so that repair leaves nothing for a dialect to drop."""

import functools

from relaycore.profiles.layers import narrowed
from relaycore.profiles.schema import Profile
from relaycore.wire.items import Json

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
}


def fitted(profile: Profile) -> Profile:
    """`profile` is that of one model. Fitting it twice changes nothing."""
    return profile if profile.api == "responses" else _fitted(profile)


@functools.lru_cache(maxsize=512)
def _fitted(profile: Profile) -> Profile:
    document = narrowed(profile.document, _WITHOUT_RESPONSES) | {"id_prefixes": {}}
    if profile.reasoning != "none":
        document["reasoning"] = "content"
    # `leading` relies on the role `developer`, which neither protocol can be trusted to have.
    if profile.api == "messages" or profile.system_messages == "leading":
        document["system_messages"] = "one"
    if profile.api == "chat" and not profile.chat.tool_images:
        document = narrowed(document, {"reads": {"output_parts": ["input_text"]}})
    if profile.api == "chat" and profile.chat.id_length:
        document = narrowed(document, {"limits": {"id": profile.chat.id_length}})
    return Profile.model_validate(document)
