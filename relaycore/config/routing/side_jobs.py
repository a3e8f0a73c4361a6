"""Codex's side jobs: reviews, titles and memories. Each names a GPT model of its own, and carries a thread's text.

Only a review says which thread it serves. The others are known by the text that they quote, or by when they come.
"""

import html
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from relaycore.core.wire.codex import turn_metadata
from relaycore.core.wire.items import Json, text_of

REVIEW_MODEL = "codex-auto-review"

type SideJobKind = Literal["review", "title", "extraction", "consolidation"]

_LAST_ITEMS = 12
_KEPT_CHARACTERS = 20_000
_QUOTED_CHARACTERS = 400
_DISTINCTIVE_CHARACTERS = 24
_ROLLOUT = re.compile(r"rollout_path: *(.+?[/\\]rollout-[\dT-]{19}-([0-9a-f-]{36})[\w.-]*)")


class CodexMetadata(NamedTuple):
    """The metadata that Codex attaches to a request."""

    subagent: str = ""
    source: str = ""
    request_kind: str = ""
    parent: str = ""
    turn: str = ""
    """Codex's id for everything that follows one user message."""
    forked_from: str = ""
    window: str = ""
    """Codex's id for the history since its last compaction."""

    @classmethod
    def read(cls, fields: Mapping[str, object]) -> "CodexMetadata":
        """From headers, or from a body's `client_metadata`."""
        turn = turn_metadata(fields)
        parent = fields.get("x-codex-parent-thread-id") or turn.get("parent_thread_id")
        given = fields.get("x-openai-subagent"), turn.get("thread_source"), turn.get("request_kind"), parent
        ids = turn.get("turn_id"), turn.get("forked_from_thread_id"), turn.get("window_id")
        return cls(*(one if isinstance(one, str) else "" for one in (*given, *ids)))

    def merged_with(self, body: Json) -> "CodexMetadata":
        """Merge in the body's `client_metadata`. Its values win, since a header may be left out for its length."""
        own = CodexMetadata.read(body.get("client_metadata") or {})
        return CodexMetadata(*(one or other for one, other in zip(own, self, strict=True)))

    def side_job(self, model: str) -> SideJobKind | None:
        if self.request_kind == "memory":
            return "extraction"
        if "memory_consolidation" in (self.subagent, self.source):
            return "consolidation"
        if self.source == "thread_title":
            return "title"
        if model == REVIEW_MODEL or self.subagent.startswith("guardian") or self.source.startswith("guardian"):
            return "review"
        return None


def is_quoted(typed: tuple[str, ...], quotes: list[str]) -> bool:
    """Whether any quote is from the typed messages, which an editor may prefix and a job may quote only in part."""
    return any(
        quote in text if len(quote) >= _DISTINCTIVE_CHARACTERS else text.rstrip().endswith(quote)
        for quote in quotes
        for text in typed
    )


def typed_texts(body: Json) -> tuple[str, ...]:
    given = body.get("input") or []
    if isinstance(given, str):
        return (given[:_KEPT_CHARACTERS],)
    mine = [item for item in given[-_LAST_ITEMS:] if item.get("role") == "user"]
    return tuple(text_of(item.get("content"))[:_KEPT_CHARACTERS] for item in mine[-3:])


def quotes_in(title_job: Json) -> list[str]:
    """Return the user's words that a title job quotes. They follow a paragraph of instructions and a heading."""
    subject = "".join(typed_texts(title_job)[-1:]).split("\n\n", 1)[-1].split("\n", 1)[-1]
    marked = re.findall(r'<message role="user">(.*?)</message>', subject, re.DOTALL)
    return [
        quote for text in [*map(html.unescape, marked)] or [subject] if (quote := text.strip()[:_QUOTED_CHARACTERS])
    ]


def rollout_in(extraction: Json) -> tuple[str, str] | None:
    """Return the path and thread id of the rollout that a memory extraction summarises."""
    found = next(filter(None, map(_ROLLOUT.search, typed_texts(extraction))), None)
    return (found[1], found[2]) if found else None
