"""One step between the upstream's events and the client's."""

from collections.abc import Callable, Mapping

from relaycore.wire.items import Json

KEEP_ALIVE: Json = {}
"""Stands for an event whose only job is to reset the client's idle timer."""

type Events = list[Json] | None
"""The events to send instead of one, or None to send it untouched."""


class Transform:
    handlers: Mapping[str, Callable[[Json], Events]] = {}
    """By event type."""

    def rewrite(self, event: Json) -> Events:
        handler = self.handlers.get(event.get("type", ""))
        return handler(event) if handler else None

    def lets_pass(self, delta: Json) -> bool:
        """Whether this delta of text or reasoning surely needs no rewriting, and need not be seen."""
        return True


def with_output(ending: Json, output: list[Json]) -> Json:
    return {**ending, "response": {**ending["response"], "output": output}}
