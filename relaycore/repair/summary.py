"""Requests for a summary, which Codex sends to compact a thread.

With tools the model may call one instead of summarising; with calls in the history and no tools it writes
calls as text. A plain transcript invites neither, and is smaller than the history that may just have overflowed.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

from relaycore.repair.notices import output_as_message
from relaycore.repair.readable import Entry, Role
from relaycore.wire.items import Json, json_or_none, message


def summary_wanted(body: Json, items: list[Json]) -> Literal["message", "compaction"] | None:
    if items and items[-1].get("type") == "compaction_trigger":
        return "compaction"
    return "message" if request_kind(body) == "compaction" else None


def request_kind(body: Json) -> object:
    metadata = json_or_none(str((body.get("client_metadata") or {}).get("x-codex-turn-metadata")))
    return metadata.get("request_kind") if isinstance(metadata, dict) else None


def transcribe(entries: Iterable[Entry]) -> Iterator[Json]:
    for role, _, item in entries:
        if role is Role.CALL:
            payload = item["input"] if item["type"] == "custom_tool_call" else item["arguments"]
            yield message("user", f"[The assistant used the tool {item['name']} ({item.get('call_id')})]\n{payload}")
        elif role is Role.OUTPUT:
            yield output_as_message(item)
        elif role not in (Role.REASONING, Role.BLANK, Role.SEARCH):
            yield item
