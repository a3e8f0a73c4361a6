"""One request to an upstream, and what came of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from relaycore.answer.chain import Chain
from relaycore.answer.endings import OVERFLOW_CODE, with_counts
from relaycore.answer.required import complete_usage, listed
from relaycore.answer.stream import AnswerStream
from relaycore.answer.summary import NO_SUMMARY
from relaycore.healing.next_step import Refused
from relaycore.profiles.refusals import Cause, cause_of
from relaycore.turn.plan import Plan
from relaycore.wire.errors import ApiError, error_body, read_error
from relaycore.wire.items import Json, input_items, json_or_none

JSON, EVENT_STREAM = "application/json", "text/event-stream"


class ClientReply(NamedTuple):
    status: int
    content_type: str
    content: bytes


@dataclass
class Attempt:
    plan: Plan
    chain: Chain
    stream: AnswerStream
    status: int = 0
    """0 until the upstream answers."""
    error: ApiError | None = None
    is_unreachable: bool = False
    unsent: list[bytes] = field(default_factory=list)
    """Events that the client has not had."""
    reply: ClientReply | None = None
    """For an answer that came in one piece, what the client gets instead of it."""

    @property
    def cause(self) -> Cause | None:
        """Of a refusal that came before any output."""
        if not self.error or not self.status or self.stream.has_output or self.error.message.startswith("relaycore:"):
            return None
        return cause_of(self.plan.target.profile, self.status, self.error)

    @property
    def lacks_summary(self) -> bool:
        return bool(self.error and self.error.message == NO_SUMMARY)

    def as_refused(self) -> Refused:
        plan, error = self.plan, self.error or ApiError("", "")
        return Refused(
            plan.remedies, plan.target.profile, plan.repaired.body, len(plan.repaired.content), self.status, error
        )

    def notes(self) -> Json:
        """For the journal and dumps."""
        plan = self.plan
        return {
            "channel": plan.destination.channel.name,
            "model": plan.destination.model,
            "remedy": "; ".join(map(str, plan.remedies)),
            "status": self.status,
            "error": self.error.message[:500] if self.error else "",
        }

    def take_whole(self, body: bytes) -> None:
        """An answer that was not streamed to the client as it came."""
        if self.status >= 300:
            self.error = read_error(body)
            self.reply = self._error_reply(self.error)
            return
        stream, document = self.stream, json_or_none(body)
        if isinstance(document, dict) and (isinstance(document.get("output"), list) or document.get("error")):
            events = stream.feed_document(document)
        elif body.lstrip().startswith((b"data:", b"event:", b":")):
            events, document = stream.feed(body) + stream.close(), None
        else:
            self.fail(f"the upstream answered {self.status} with no response: {read_error(body).message[:200]}")
            return
        self.error, self.unsent = stream.answer.error, [events]
        if self.plan.request.body.get("stream"):
            self.reply = ClientReply(200, EVENT_STREAM, events)
        elif self.error and (
            self.error.message.startswith("relaycore:") or (not (document or {}).get("id") and not stream.answer.id)
        ):
            self.reply = _bad_gateway(self.error.message.removeprefix("relaycore: "), "bad_upstream_answer")
        elif self.plan.request.endpoint and not self.plan.endpoint and not self.error:
            self.reply = ClientReply(200, JSON, orjson.dumps(self._as_compacted(stream.answer.whole())))
        elif document is None or (stream.is_changed and stream.answer.ending and stream.answer.whole() != document):
            self.reply = ClientReply(200, JSON, orjson.dumps(stream.answer.whole()))

    def fail(self, reason: str, code: str = "bad_upstream_answer") -> None:
        self.error, self.reply = ApiError(code, f"relaycore: {reason}"), _bad_gateway(reason, code)
        self.unsent = [self.stream.fail(reason)]

    def _error_reply(self, error: ApiError) -> ClientReply | None:
        if self.cause is Cause.OVERFLOW and error.code != OVERFLOW_CODE:
            return ClientReply(400, JSON, error_body(error.message, OVERFLOW_CODE, "input"))
        if self.status == 404:
            message = f"{error.message} (relaycore sent this to {self.plan.url})".lstrip()
            return ClientReply(404, JSON, error_body(message, error.code or "not_found", error.param or None))
        return None

    def _as_compacted(self, response: Json) -> Json:
        """As `/responses/compact` answers: the user's messages, then the compaction."""
        kept = [item for item in input_items(self.plan.recalled.whole) if item.get("role") == "user"]
        messages = [listed(item, f"{response['id']} {index}") for index, item in enumerate(kept)]
        fields = {name: response.get(name) for name in ("id", "created_at")}
        usage = complete_usage(with_counts(response.get("usage") or {}))
        return fields | {"object": "response.compaction", "output": [*messages, *response["output"]], "usage": usage}


def _bad_gateway(reason: str, code: str) -> ClientReply:
    return ClientReply(502, JSON, error_body(f"relaycore: {reason}", code, status=502))
