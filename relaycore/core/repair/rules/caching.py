"""Rules that ask an upstream to cache the prompt, for models that cache nothing unless they are asked."""

from relaycore.core.repair.content import CACHE_MARK, cache_marks_in, cache_marks_outside_history, map_parts
from relaycore.core.repair.examples import example
from relaycore.core.repair.rule import Rule
from relaycore.core.wire.codex import is_from_codex
from relaycore.core.wire.items import Json, input_items, without
from relaycore.profiles import Profile

_MOST_MARKS = 4


class NoCacheTtl(Rule):
    fix = "The upstream is asked to cache for its default five minutes, and not for an hour."
    effect, evidence = "rejected", "reports"
    symptoms = {
        "in the mark": "<start>cache_control<between>ttl<rest>",
        "before the mark": "<start>ttl<between>cache_control<rest>",
    }
    example = example("U", profile="anthropic", overlay={"select": ["no-cache-ttl"], "cache": {"ttl": "1h"}})

    def repair_final_request(self, body: Json) -> Json:
        self.note(is_precaution=True)
        return body


class NoCacheControl(Rule):
    fix = "The upstream is not asked to cache."
    effect, evidence = "rejected", "reports"
    symptoms = {"named": "<start>cache_control<rest>", "in words": "<start>prompt caching<rest>"}
    example = example("U", profile="anthropic", overlay={"select": ["no-cache-control"]})

    def repair_tool(self, definition: Json) -> Json:
        return without(definition, CACHE_MARK) if CACHE_MARK in definition else definition

    def repair_item(self, item: Json) -> Json:
        if not cache_marks_in([item]):
            return item
        self.note(CACHE_MARK)
        return map_parts(item, lambda part: without(part, CACHE_MARK))

    def repair_final_request(self, body: Json) -> Json:
        self.note(is_precaution=CACHE_MARK not in body)
        return without(body, CACHE_MARK) if CACHE_MARK in body else body


class CacheMarks(Rule, when=lambda profile: bool(profile.cache.models) or profile.api == "messages"):
    """Adds the mark for Responses. Chat and Messages put theirs on parts, as they encode the history."""

    fix = "Claude is asked to cache, unless the client has marks of its own; of those the last four stay."
    effect, evidence = "adapted", "docs"
    example = example("U", profile="openrouter", model="anthropic/claude-sonnet-5.5")

    @classmethod
    def mark_for(cls, profile: Profile, model: str) -> Json | None:
        """Return the mark that the relay adds to a request that has none, or None if it adds none."""
        ttl = (profile.messages.cache if profile.api == "messages" else None) or profile.cache.ttl
        is_refused = NoCacheControl.is_on(profile) or CACHE_MARK in profile.drop or not cls.is_on(profile)
        if profile.api == "chat":  # A mark sits on a part, which a plain string lacks.
            is_refused |= not profile.accepts("parts", "input_text")
        elif profile.api == "responses":
            is_refused |= not profile.accepts("fields", CACHE_MARK)
        if ttl == "none" or is_refused or not (profile.api == "messages" or profile.cache.needs_marks(model)):
            return None
        return {"type": "ephemeral"} | ({"ttl": "1h"} if ttl == "1h" and not NoCacheTtl.is_on(profile) else {})

    def repair_final_request(self, body: Json) -> Json:
        if self.profile.api != "messages" and not self.profile.cache.needs_marks(body["model"]):
            return body
        # Codex marks nothing, which spares the walk through its history.
        in_history = 0 if is_from_codex(self.run.given) else cache_marks_in(input_items(body))
        count = in_history + cache_marks_outside_history(body)
        if in_history and count > _MOST_MARKS:
            self.note(CACHE_MARK)
            return body | {"input": _without_first_marks(input_items(body), count - _MOST_MARKS)}
        if count or self.profile.api != "responses" or not (mark := self.mark_for(self.profile, body["model"])):
            return body
        self.note(CACHE_MARK)
        return body | {CACHE_MARK: mark}


def _without_first_marks(items: list[Json], count: int) -> list[Json]:
    def unmarked(part: Json) -> Json:
        nonlocal count
        if not count or CACHE_MARK not in part:
            return part
        count -= 1
        return without(part, CACHE_MARK)

    return [map_parts(item, unmarked) if count else item for item in items]
