"""Recognise requests for a summary, and tell which compactions an upstream can read."""

from typing import Literal

from relaycore.core.wire.ciphertext import vendor_of
from relaycore.core.wire.codex import is_from_codex, request_kind
from relaycore.core.wire.item_types import TRIGGER
from relaycore.core.wire.items import Json
from relaycore.profiles import Profile

type SummaryForm = Literal["message", "compaction"]

# The remedy that sends a history as plain text, with no calls and no reasoning.
TRANSCRIPT: Json = {
    "refuses": {"items": ["function_call", "function_call_output", "web_search_call"]},
    "reasoning": "none",
}


def summary_wanted(body: Json, items: list[Json]) -> SummaryForm | None:
    """Return the form of summary that a request asks for, or None for an ordinary turn."""
    if any(item.get("type") == TRIGGER for item in items[-1:]):
        return "compaction"
    return "message" if request_kind(body) == "compaction" else None


def may_open_compaction(item: Json, body: Json, profile: Profile) -> bool:
    """Whether the upstream might decrypt this compaction, judging without the session log."""
    if not (profile.takes_ciphertext and profile.accepts("items", item["type"])):
        return False
    # Codex obtains a compaction by sending a trigger item. An upstream that accepts none cannot have made this one.
    is_out_of_reach = is_from_codex(body) and not profile.accepts("items", TRIGGER)
    return profile.reads_ciphertext or not (is_out_of_reach or vendor_of(item) in profile.foreign_ciphertext)
