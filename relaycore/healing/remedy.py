"""A remedy is a small overlay on a profile, in the words that users write."""

from collections.abc import Iterable
from functools import reduce
from typing import Literal, NamedTuple

from relaycore.profiles.layers import narrowed
from relaycore.wire.items import Json, json_text

type Scope = Literal["channel", "thread", "turn"]


class Remedy(NamedTuple):
    overlay: Json
    scope: Scope
    """How widely it holds once it has worked."""
    fallback: str = ""
    """For one that the error did not point at, which fallback it is."""

    def __str__(self) -> str:
        return self.fallback or json_text(self.overlay)


def combined(overlays: Iterable[Json]) -> Json:
    nothing: Json = {}
    return reduce(narrowed, overlays, nothing)


def keeps_the_essentials(given: Json, sent: Json) -> bool:
    """No remedy may remove all tools, a requested output format or `store: false`, or change the model."""

    def has_tools(body: Json) -> bool:
        items = body["input"] if isinstance(body.get("input"), list) else []
        return bool(body.get("tools")) or any(item.get("tools") for item in items)

    def format_of(body: Json) -> object:
        wanted = (body.get("text") or {}).get("format")
        return isinstance(wanted, dict) and wanted.get("type") != "text" and (wanted.get("type"), wanted.get("schema"))

    return (
        given["model"] == sent["model"]
        and (given.get("store") is not False or sent.get("store") is False)
        and (not format_of(given) or format_of(given) == format_of(sent))
        and (has_tools(sent) or not has_tools(given))
    )
