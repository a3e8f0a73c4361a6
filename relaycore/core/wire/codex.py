"""Recognize what Codex adds to a request by itself: turn metadata, account details and context."""

import re
from collections.abc import Mapping
from typing import Any

from relaycore.core.wire.items import Json, json_or_none, json_text, object_at, parts_of, value_at

TURN_METADATA = "x-codex-turn-metadata"
COMPACTION_METADATA = {TURN_METADATA: json_text({"request_kind": "compaction"})}
"""The least `client_metadata` that marks a request as a compaction."""

_ACCOUNT_FIELD = re.compile(
    r"chatgpt-.*|(x-)?oai-.*|openai-(organization|project)|x-codex-(installation-id|routing-hint)"
    r"|x-openai-(?!subagent$|memgen-request$|internal-codex-responses-lite$).*"
)
# Gateways route and cache by these. The rest names the installation, and the user's folders and git remotes.
_ROUTING_FIELD = re.compile(
    r"(\w+_)?(session|thread|turn|window)_id|request_kind|thread_source|subagent_kind|compaction"
)


def turn_metadata(fields: Mapping[str, object]) -> Json:
    """Parse the turn metadata in headers or in a body's `client_metadata`. It is empty if missing or unreadable."""
    text = fields.get(TURN_METADATA)
    return object_at(json_or_none(text)) if isinstance(text, str) else {}


def request_kind(body: Json) -> object:
    """Return what Codex says that a request is for: a turn, a compaction, a prewarm."""
    return turn_metadata(body.get("client_metadata") or {}).get("request_kind")


def without_account(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Remove account and machine details, meant for OpenAI alone, from lower-case headers or `client_metadata`."""
    kept = {name: value for name, value in fields.items() if not _ACCOUNT_FIELD.fullmatch(name)}
    turn = turn_metadata(kept)
    if not turn:
        kept.pop(TURN_METADATA, None)
    elif not all(map(_ROUTING_FIELD.fullmatch, turn)):
        kept[TURN_METADATA] = json_text({name: one for name, one in turn.items() if _ROUTING_FIELD.fullmatch(name)})
    return kept


METADATA = "internal_chat_message_metadata_passthrough"

# Codex labels each part of a message with a kind. Older files have no labels, so there the text decides.
_USER_CONTEXT_KIND = re.compile(r"(agents_md|environments|plugins)\.")
_DEVELOPER_EVENT_KIND = re.compile(r"^(user\.|hooks?\.|unknown$)|notification|notice|aborted|saved|selected|mention")
_USER_CONTEXT_TEXT = re.compile(
    r"\s*(# AGENTS\.md instructions.*</INSTRUCTIONS>"
    r"|<(environment_context|user_instructions|recommended_plugins)>.*</\2>)\s*",
    re.DOTALL,
)
_DEVELOPER_CONTEXT_TEXT = re.compile(r"\s*<(?!turn_aborted|\w*(notification|notice))[a-z_ ]+>")
_ADDED_TEXT = re.compile(
    r"\s*(<(turn_aborted|subagent_notification|user_shell_command|skill|hook_prompt|user_action)\b.*</\2>"
    r"|</?image\b[^<>]*>)\s*",
    re.DOTALL,
)


def is_from_codex(body: Json) -> bool:
    return "client_metadata" in body


def without_context(item: Json, base_prompt: str = "") -> Json | None:
    """Return the item without the context that Codex will add again, or None if nothing is left."""
    kind, role = item.get("type"), item.get("role")
    if kind in ("additional_tools", "configuration_update", "compaction_trigger"):
        return None
    if role not in ("user", "developer"):
        return item
    parts = _labelled(item)
    if role == "user":
        kept = [part for part, label in parts if not _is_user_context(part, label)]
    elif any(label for _, label in parts):
        kept = [part for part, label in parts if _DEVELOPER_EVENT_KIND.search(label or "unknown")]
    else:
        texts = [part.get("text") or "" for part, _ in parts]
        is_context = any(_DEVELOPER_CONTEXT_TEXT.match(text) or (base_prompt and text == base_prompt) for text in texts)
        kept = [] if is_context else [part for part, _ in parts]
    if len(kept) == len(parts):
        return item
    return {**item, "content": kept} if kept else None


def typed_text(item: Json) -> str | None:
    """Return what the user wrote in this item, or None if it is not their message."""
    if item.get("role") != "user":
        return None
    own = [
        part
        for part, label in _labelled(item)
        if (label.startswith("user.") or not (label or _is_user_context(part, label)))
        and not _ADDED_TEXT.fullmatch(part.get("text") or "")
    ]
    return "\n".join(part["text"] for part in own if part.get("text")) if own else None


def _labelled(item: Json) -> list[tuple[Json, str]]:
    parts, labels = parts_of(item.get("content")), value_at(item, METADATA, "content_item_kinds")
    if not isinstance(labels, list) or len(labels) != len(parts):
        return [(part, "") for part in parts]
    return [(part, "" if label == "unknown" else str(label)) for part, label in zip(parts, labels, strict=True)]


def _is_user_context(part: Json, label: str) -> bool:
    if label.startswith("user."):
        return False
    return bool(_USER_CONTEXT_KIND.match(label) or _USER_CONTEXT_TEXT.fullmatch(part.get("text") or ""))
