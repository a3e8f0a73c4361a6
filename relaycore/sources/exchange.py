"""One saved request with what is known of its answer, whatever file it came from."""

from dataclasses import dataclass, field

from relaycore.repair import Target
from relaycore.restore.stream import AnswerStream
from relaycore.wire.errors import ApiError, read_error
from relaycore.wire.events import Answer, response_events
from relaycore.wire.items import Json, json_or_none
from relaycore.wire.request import parse_request
from relaycore.wire.sse import write_event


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
    document = json_or_none(body)
    if isinstance(document, dict) and isinstance(output := document.get("output"), list):
        items = [item for item in output if isinstance(item, dict) and isinstance(item.get("type"), str)]
        body = b"".join(map(write_event, response_events({**document, "output": items})))
    stream = AnswerStream(None)
    stream.feed(body)
    stream.close()
    return stream.answer
