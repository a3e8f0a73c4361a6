"""One saved request with what is known of its answer, whatever file it came from."""

from dataclasses import dataclass, field

from relaycore.answer.stream import AnswerStream
from relaycore.journal import JournalEntry, Recipe
from relaycore.repair import Target
from relaycore.wire.errors import ApiError, read_error
from relaycore.wire.events import Answer
from relaycore.wire.items import Json, json_or_none
from relaycore.wire.request import parse_request
from storage import Turn


class Unreadable(Exception):
    """The input, or the rest of it, cannot be read."""


@dataclass
class Exchange:
    label: str
    request: bytes
    """As the client wrote it."""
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
    logged: Turn | None = None
    is_from_rollout: bool = False

    @classmethod
    def of_record(cls, entry: JournalEntry) -> "Exchange":
        """With no request and no answer."""
        codes = {"refused": "relay_refused", "cut": "interrupted"}
        failure = ApiError(codes.get(entry.ending, ""), entry.error) if entry.failed else None
        return cls(entry.id, b"", status=entry.status, failure=failure, attempts=entry.attempts, entry=entry)

    @property
    def is_kept(self) -> bool:
        """False if only the turn's row in the journal is left."""
        return bool(self.request or self.entry is None)

    @property
    def thread(self) -> str:
        return self.entry.thread if self.entry else self.headers.get("thread-id", "")

    def body(self) -> Json:
        return parse_request(self.request)

    def text_field(self, name: str) -> str:
        """Also of a request that is not valid."""
        body = json_or_none(self.request)
        return str(body.get(name) or "") if isinstance(body, dict) else ""

    def recorded_error(self) -> ApiError | None:
        if self.failure:
            return self.failure
        if self.status >= 300:
            return read_error(self.answer)
        error = assemble(self.answer).error if self.answer else None
        return error._replace(code="interrupted") if error and error.message.startswith("relaycore:") else error


def assemble(body: bytes) -> Answer:
    """The items of a 200, streamed or whole."""
    stream = AnswerStream()
    stream.feed(body)
    stream.close()
    return stream.answer
