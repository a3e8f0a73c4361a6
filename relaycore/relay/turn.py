"""The response side of a turn: what the client gets, and what the relay learns."""

import secrets
import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import orjson

from relaycore.history.recall import Recalled
from relaycore.history.record import Record
from relaycore.history.store import HistoryStore
from relaycore.journal import JournalEntry
from relaycore.profiles.refusals import Cause, cause_of
from relaycore.repair import Change, Repaired, Target
from relaycore.restore.deepseek import Rewriter
from relaycore.restore.stream import MALFORMED, AnswerStream
from relaycore.routing.affinity import Affinity, is_channel_failure, successor
from relaycore.routing.credentials import Client, Credential, Redactor
from relaycore.routing.routes import Destination
from relaycore.wire.ciphertext import ciphertexts_in
from relaycore.wire.errors import ApiError, error_body, read_error
from relaycore.wire.events import Answer, response_events
from relaycore.wire.items import Json, input_items, json_or_none
from relaycore.wire.sse import BrokenStream, write_event

type Replay = Literal["client", "server"] | None

JSON, EVENT_STREAM = "application/json", "text/event-stream"


@dataclass(frozen=True)
class Plan:
    request: Json
    options: list[Destination]
    destination: Destination
    target: Target
    credential: Credential
    recalled: Recalled
    repaired: Repaired
    content: bytes | None
    """None forwards the client's own bytes."""

    @property
    def changes(self) -> list[Change]:
        """Recall shifts items, so repair's positions are mapped back to the client's."""
        if self.recalled.body is self.request:
            return self.repaired.changes
        given = {id(item): position for position, item in enumerate(input_items(self.request))}
        origins = dict(enumerate(given.get(id(item)) for item in input_items(self.recalled.body)))
        return self.recalled.changes + [
            change if change.position is None else change._replace(position=origins.get(change.position))
            for change in self.repaired.changes
        ]


class ClientReply(NamedTuple):
    status: int
    content_type: str
    content: bytes


class Turn:
    def __init__(
        self,
        client: Client,
        redactor: Redactor,
        history: HistoryStore,
        affinity: Affinity,
        replay: Replay,
        is_retry: bool,
    ) -> None:
        self.client, self.owner, self.redactor, self.replay = client, client.owner, redactor, replay
        self.entry = JournalEntry(secrets.token_hex(4), time.time(), client.thread)
        self.plan: Plan | None = None
        self.warnings: list[str] = []
        self._history, self._affinity, self._is_retry = history, affinity, is_retry
        self._rewriter: Rewriter | None = None
        self._stream = AnswerStream(None)
        self._concluded = False

    @property
    def answer(self) -> Answer:
        return self._stream.answer

    def follow(self, plan: Plan, recover_dsml: bool) -> None:
        self.plan = plan
        if plan.target.profile.lowers_tools:
            self._rewriter = Rewriter(plan.repaired, recover_dsml and plan.target.profile.leaks_dsml)
        self._stream = AnswerStream(self._rewriter, needs_created_first=self.client.is_openai_sdk)

    @property
    def streams(self) -> bool:
        return bool(self.plan and self.plan.request.get("stream"))

    def feed(self, chunk: bytes) -> bytes:
        """A piece of a streamed 200; an empty one is its end."""
        sent = self._stream.feed(chunk) if chunk else self._stream.close()
        if self._stream.answer.ending:
            # Before the client sees the last event, so that its next request finds this turn.
            self._conclude()
        return sent

    def fail(self, reason: str) -> bytes:
        return self._stream.fail(reason)

    def reply_to(self, status: int, body: bytes) -> ClientReply | None:
        """For an answer that came in one piece. None passes it on as it is."""
        if status >= 300:
            return self._error_reply(status, read_error(body))
        document = json_or_none(body)
        if isinstance(document, dict) and isinstance(document.get("output"), list):
            try:
                return self._whole_reply(document)
            except (BrokenStream, *MALFORMED) as error:
                return self.bad_gateway(f"the upstream's answer is unusable: {error}")
        if not body.lstrip().startswith((b"data:", b"event:", b":")):
            return self.bad_gateway(
                f"the upstream answered {status} with no response: {read_error(body).message[:200]}"
            )
        sent = self.feed(body) + self.feed(b"")
        return (
            ClientReply(200, EVENT_STREAM, sent)
            if self.streams
            else ClientReply(200, JSON, orjson.dumps(self.answer.whole()))
        )

    def bad_gateway(self, reason: str) -> ClientReply:
        self.entry.ending, self.entry.error = "error", reason
        return ClientReply(502, JSON, error_body(f"relaycore: {reason}", "bad_upstream_answer", status=502))

    def finish(self, status: int, interruption: str | None) -> JournalEntry:
        """`interruption` is why the exchange stopped early, if it did."""
        self._conclude()
        entry, answer, plan = self.entry, self.answer, self.plan
        entry.status, entry.seconds, entry.response_id = status, round(time.time() - entry.time, 3), answer.id
        entry.input_tokens, entry.cached_tokens, entry.output_tokens = answer.tokens()
        entry.ending = entry.ending or answer.ending or ("abandoned" if interruption == "client" else "cut")
        if answer.error or entry.ending == "cut":
            entry.error = entry.error or (answer.error.message if answer.error else interruption or "")
        if plan:
            changes = [*plan.recalled.changes, *plan.repaired.changes]
            entry.repairs = dict(Counter([change.rule.name for change in changes]))
            self.warnings += plan.recalled.warnings + (self._rewriter.leaks.warnings if self._rewriter else [])
            self.warnings += {one.rule.warning.format(one.detail) for one in changes if one.rule.warning and one.detail}
        if self._rewriter and self._rewriter.leaks.recovered:
            entry.repairs["leaked-dsml"] = len(self._rewriter.leaks.recovered)
        entry.error, entry.warnings = self.redactor.text(entry.error), "; ".join(self.warnings)
        return entry

    def _whole_reply(self, given: Json) -> ClientReply | None:
        response = self._rewriter.rewrite_whole(given) if self._rewriter else given
        events = response_events(response)
        for event in events:
            self.answer.take(event)
        if not self.answer.ending:
            self.entry.ending = str(response.get("status"))  # A background response.
        self._conclude()
        if self.streams:
            return ClientReply(200, EVENT_STREAM, b"".join(map(write_event, events)))
        return None if response is given else ClientReply(200, JSON, orjson.dumps(response))

    def _error_reply(self, status: int, error: ApiError) -> ClientReply | None:
        self.entry.ending, self.entry.error = "error", error.message
        if self._learn_from(status, error) and not self._is_retry:
            self.entry.ending = "retried"
            return ClientReply(307, JSON, error_body(f"relaycore: send this again. {error.message}", error.code))
        if self._rewriter and self.plan and cause_of(self.plan.target.profile, status, error) is Cause.OVERFLOW:
            return ClientReply(400, JSON, error_body(error.message, "context_length_exceeded", "input"))
        return None

    def _learn_from(self, status: int, error: ApiError) -> bool:
        """True if the same request can now do better."""
        if not (plan := self.plan) or self.replay:
            return False
        thread, destination = plan.recalled.thread, plan.destination
        if len(plan.options) > 1 and is_channel_failure(status, error, bool(plan.credential.key), self.client):
            following = successor(plan.options, destination)
            self._affinity.keep(self.owner, thread, plan.request["model"], following)
            self.warnings.append(f"channel {destination.channel.name} failed, so this thread moves to {following}")
        if (
            not plan.target.profile.reads_ciphertext
            or cause_of(plan.target.profile, status, error) is not Cause.CIPHERTEXT
        ):
            return False
        sent = frozenset(ciphertexts_in(input_items(plan.repaired.body)))
        self._history.refuse(thread, plan.credential.account, sent - plan.recalled.own or sent)
        return bool(sent)

    def _conclude(self) -> None:
        answer, plan = self.answer, self.plan
        if self._concluded or not plan:
            return
        self._concluded = True
        if answer.error:
            self._learn_from(200, answer.error)
        if self.replay or not (answer.id and answer.id.isprintable()):
            return
        # A stream that stopped early counts if it finished an item: the client keeps those.
        if not (answer.items or answer.ending in ("completed", "incomplete")):
            return
        recalled, account = plan.recalled, plan.credential.account
        resolvable = plan.target.profile.stores_responses and plan.repaired.body.get("store") is not False
        self._history.record(
            Record(
                owner=self.owner,
                thread=recalled.thread,
                body=recalled.whole,
                parent_id=recalled.parent_id,
                answer=answer,
                destination=plan.destination,
                account=account,
                is_resolvable=resolvable and answer.response.get("store") is not False,
                refused=self._history.refused(recalled.thread, account),
                redactor=self.redactor,
            )
        )
