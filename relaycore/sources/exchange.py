"""One saved request with what is known of its answer, whatever file it came from."""

from dataclasses import dataclass, field

from relaycore.answer.stream import AnswerStream
from relaycore.repair import Target
from relaycore.wire.errors import ApiError, read_error
from relaycore.wire.events import Answer
from relaycore.wire.items import Json
from relaycore.wire.request import parse_request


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
    """The turn before it in its thread."""

    def body(self) -> Json:
        return parse_request(self.request)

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
