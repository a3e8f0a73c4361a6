"""One saved request with what is known of its answer, whatever it was read from, and the removal of keys from it."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from relaycore.config.routing.credentials import Redactor
from relaycore.config.routing.keys import Keys
from relaycore.config.settings import Settings
from relaycore.core.answer.reader import read_saved
from relaycore.core.repair import Target
from relaycore.core.wire.errors import ApiError, SettingError, read_error
from relaycore.core.wire.events import Answer
from relaycore.core.wire.items import Json, json_or_none, loads_exactly
from relaycore.core.wire.request import parse_request
from relaycore.core.wire.text import replace_keys
from relaycore.records.journal import JournalEntry, Recipe
from storage import LoggedTurn


@dataclass
class KeyRemover:
    """Removes known keys, and whatever looks like a key, from text that the relay did not write and will print."""

    known: Redactor = field(repr=False)

    @classmethod
    def of(cls, settings: Settings, *others: str) -> "KeyRemover":
        own = (os.environ.get(name, "") for name in ("CODEX_API_KEY", "OPENAI_API_KEY"))
        return cls(Keys(settings.router.channels.values()).redactor(*own, *others))

    def __call__(self, data: bytes) -> bytes:
        return replace_keys(self.known(data).decode("latin-1"), lambda prefix: f"{prefix}...").encode("latin-1")

    def text(self, text: str) -> str:
        return text and self(text.encode(errors="replace")).decode()

    def json(self, value: Any) -> Any:
        return loads_exactly(self(orjson.dumps(value)))


class UnreadableSource(Exception):
    """The input, or the rest of it, cannot be read."""


@dataclass
class Exchange:
    """A saved request, with what is known of its answer."""

    label: str
    request: bytes
    """The body as the client wrote it."""
    headers: dict[str, str] = field(default_factory=dict)
    url: str = ""
    sent: bytes | None = None
    """What the relay sent instead, if the request went through one."""
    channel: str | None = None
    target: Target | None = None
    status: int = 0
    answer: bytes = b""
    failure: ApiError | None = None
    """What went wrong, where the upstream's answer does not say."""
    attempts: list[Json] = field(default_factory=list)
    """Each upstream request, if there were several."""
    owner: str = ""
    accepted_items: int | None = None
    """How many items it shares with the thread's last accepted request, if that is known."""
    earlier: "Exchange | None" = None
    """The request before it of the same thread, in the same file."""
    reply: bytes = b""
    """The answer as the client got it, if that is not `answer`."""
    entry: JournalEntry | None = None
    """What the relay recorded of the turn."""
    recipe: Recipe | None = None
    logged: LoggedTurn | None = None
    changes: list[tuple[str, int | None, str]] = field(default_factory=list)
    """The rule, position and detail of each repair that a dump lists."""
    repaired: bytes | None = None
    """The Responses form of `sent`, if that is in another protocol."""
    number: int = 0
    """Its number in a file that has several requests."""
    is_from_rollout: bool = False
    is_translation: bool = False
    """`request` is a Chat or Messages body, and the client's own is not known."""

    @classmethod
    def of_record(cls, entry: JournalEntry) -> "Exchange":
        """Return the exchange of a journal entry, which has neither request nor answer."""
        codes = {"refused": "relay_refused", "cut": "interrupted"}
        failure = ApiError(codes.get(entry.ending, ""), entry.error) if entry.failed else None
        return cls(entry.id, b"", status=entry.status, failure=failure, attempts=entry.attempts, entry=entry)

    @property
    def is_kept(self) -> bool:
        """Whether the request is still stored, and not only the turn's row in the journal."""
        return bool(self.request or self.entry is None)

    @property
    def thread(self) -> str:
        return self.entry.thread if self.entry else self.headers.get("thread-id", "")

    def body(self) -> Json:
        if self.is_translation:
            raise SettingError(
                f"{self.label} is in Chat or Messages form, which can only be shown, compared and replayed; "
                "name its turn or the relay's own dump instead."
            )
        return parse_request(self.request)

    def without_keys(self, remover: KeyRemover) -> "Exchange":
        failure = self.failure and self.failure._replace(message=remover.text(self.failure.message))
        copy = replace(self, request=remover(self.request), answer=remover(self.answer), reply=remover(self.reply))
        copy.sent, copy.repaired = (body and remover(body) for body in (self.sent, self.repaired))
        return replace(copy, failure=failure)

    def text_field(self, name: str) -> str:
        """Return a field of the request as text, even if the request is invalid."""
        body = json_or_none(self.request)
        return str(body.get(name) or "") if isinstance(body, dict) else ""

    def recorded_error(self) -> ApiError | None:
        if self.failure:
            return self.failure
        if self.status >= 300:
            return read_error(self.answer)
        # The client's side is in the Responses form whatever the upstream speaks, but has words of the relay's added.
        is_translated = self.repaired is not None or self.is_translation
        content = self.reply if is_translated else self.answer
        if not content or not (failure := read_saved(content).failure):
            return None
        if failure.kind == "reported":
            return failure.error
        # A stream also stops early when the client leaves, which is no failure.
        return None if self.entry and not self.entry.failed else failure.error._replace(code="interrupted")


def assemble(body: bytes) -> Answer:
    """Return the answer in the body of a 200, streamed or whole."""
    return read_saved(body).answer
