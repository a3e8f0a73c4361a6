"""A request and its attempts: what the client gets, and when."""

import secrets
import time
from collections import Counter
from concurrent.futures import Future
from typing import Literal

from relaycore.answer.chain import Chain
from relaycore.answer.stream import AnswerStream
from relaycore.journal import UNCACHED_TOKENS, JournalEntry
from relaycore.repair.rules.items import NOTICE_HEADING, NOTICE_ID_PREFIX
from relaycore.routing.credentials import Client, Redactor
from relaycore.routing.routes import Destination
from relaycore.turn.attempt import EVENT_STREAM, Attempt, ClientReply
from relaycore.turn.plan import Plan
from relaycore.wire.items import Json, message
from relaycore.wire.prefix import first_difference

type Replay = Literal["client", "server"] | None


class Turn:
    def __init__(self, client: Client, redactor: Redactor, replay: Replay = None) -> None:
        self.client, self.owner, self.redactor, self.replay = client, client.owner, redactor, replay
        self.entry = JournalEntry(secrets.token_hex(4), time.time(), client.thread)
        self.attempts: list[Attempt] = []
        self.options: list[Destination] = []
        self.is_established = True
        """Its thread has been served before, and so keeps its target through an outage."""
        self.warnings: list[str] = []
        self.can_wait = False
        """The transport can hold bytes back, and ask again. If not, events go to the client as they come."""
        self.is_committed = False
        """The client has had its status line."""
        self.is_decided = False
        """There will be no further attempt."""
        self.is_concluded = False
        self.searched_in = ""
        """The earlier turn that tried every remedy on this same request."""
        self.write: Future[None] | None = None
        self.shown: Attempt | None = None
        """The attempt whose answer the client gets, once that is decided."""

    @property
    def attempt(self) -> Attempt | None:
        return self.shown or (self.attempts[-1] if self.attempts else None)

    @property
    def is_blocked(self) -> bool:
        """The last attempt has ended, and the client must not see that before the engine has."""
        return not self.is_decided and bool(self.attempts[-1].stream.answer.ending)

    @property
    def headers(self) -> dict[str, str]:
        """For the client."""
        headers = {"x-relay-turn": self.entry.id}
        if (attempt := self.attempt) and not attempt.error and 200 <= attempt.status < 300:
            if len(self.attempts) > 1 and self.attempts[-2].plan.destination == attempt.plan.destination:
                headers["x-relay-healed"] = f"attempts={len(self.attempts)}"
            if attempt.plan.destination in self.options[1:]:
                headers["x-relay-failover"] = str(attempt.plan.destination).encode("unicode_escape").decode()
        return headers

    def begin_attempt(self, plan: Plan, recovers_dsml: bool, notice: str = "") -> None:
        profile, unique = plan.target.profile, f"{self.entry.id} {self.entry.time}"
        chain = Chain(plan.request.body, plan.repaired, profile, recovers_dsml, unique, int(self.entry.time))
        stream = AnswerStream(chain.transforms, not profile.complete_answers, self.client.is_openai_sdk)
        if self.is_committed:
            stream.continue_after(self.attempts[-1].stream)
        if notice:
            stream.notice = self._notice(notice)
        self.attempts.append(Attempt(plan, chain, stream))
        self.entry.thread = plan.recalled.thread
        self.entry.channel, self.entry.upstream_model = plan.destination.channel.name, plan.destination.model

    def feed(self, chunk: bytes) -> bytes:
        """A piece of a streamed 200; an empty one is its end. Gives what the client may have now."""
        attempt = self.attempts[-1]
        stream = attempt.stream
        restored = stream.feed(chunk) if chunk else stream.close()
        if not stream.answer.ending:
            if self.is_committed and not attempt.unsent:
                return restored
            attempt.unsent.append(restored)
            is_answering = stream.has_output or stream.is_waiting
            return self.release() if is_answering or self.is_committed or not self.can_wait else b""
        attempt.error = stream.answer.error
        attempt.unsent.append(restored)
        return self.release() if self.is_decided or not self.can_wait else b""

    def show(self, refused: Attempt) -> None:
        """The client is to get this attempt's error."""
        last = self.attempts[-1]
        if not self.is_committed:
            self.shown = refused
        elif refused is not last and refused.error:
            last.unsent = [last.stream.fail_as_reported(refused.error)]

    def release(self) -> bytes:
        """The events that were held back."""
        attempt = self.attempts[-1]
        events, attempt.unsent, self.is_committed = b"".join(attempt.unsent), [], True
        return events

    def last_events(self) -> bytes:
        """For a client that has had its status line, and so can be told of an error only in an event."""
        attempt = self.attempts[-1]
        if attempt.error and not attempt.stream.answer.ending:
            attempt.unsent.append(attempt.stream.fail_as_reported(attempt.error))
        return self.release()

    def reply(self) -> ClientReply | None:
        """For a client that has had nothing yet. None passes on the shown attempt's own answer."""
        attempt = self.attempt
        if attempt and not attempt.reply and attempt.status < 300 and attempt.plan.request.body.get("stream"):
            return ClientReply(200, EVENT_STREAM, b"".join(attempt.unsent))
        return attempt.reply if attempt else None

    def finish(self, status: int, interruption: str | None) -> JournalEntry:
        """`interruption` is why the exchange stopped early, if it did."""
        entry, attempt = self.entry, self.attempt
        entry.status, entry.seconds = status, round(time.time() - entry.time, 3)
        if attempt and not entry.ending:
            entry.ending = _ending_of(attempt) or ("abandoned" if interruption == "client" else "cut")
            entry.error = (
                attempt.error.message if attempt.error else interruption or "" if entry.ending == "cut" else ""
            )
        entry.ending = entry.ending or "abandoned"
        if attempt:
            self._describe(attempt)
        entry.error, entry.warnings = self.redactor.text(entry.error), self.redactor.text("; ".join(self.warnings))
        return entry

    def _describe(self, attempt: Attempt) -> None:
        entry, plan = self.entry, attempt.plan
        entry.channel, entry.upstream_model = plan.destination.channel.name, plan.destination.model
        entry.response_id = attempt.stream.answer.id
        counts = [one.stream.answer.tokens() for one in self.attempts]
        entry.input_tokens, entry.cached_tokens, entry.output_tokens = map(sum, zip(*counts, strict=True))
        changes = [*plan.recalled.changes, *plan.repaired.changes]
        entry.repairs = dict(Counter([change.rule.name for change in changes]))
        if attempt.chain.recovered_calls:
            entry.repairs["leaked-dsml"] = len(attempt.chain.recovered_calls)
        if len(self.attempts) > 1 or self.searched_in:
            entry.attempts = [
                {**notes, "error": self.redactor.text(notes["error"])} for notes in map(Attempt.notes, self.attempts)
            ]
        if self.searched_in:
            entry.attempts[-1]["remedy"] = f"no remedy, since none worked in turn {self.searched_in}"
        losses = {
            (change.rule.warning.format(change.detail), change.position)
            for change in changes
            if change.rule.warning and change.detail
        }
        self.warnings += [*plan.recalled.warnings, *attempt.chain.warnings]
        self.warnings += sorted({text for text, _ in losses - plan.state.warnings})
        plan.state.warnings = losses

    def note_acceptance(self, attempt: Attempt) -> None:
        state, sent = attempt.plan.state, attempt.plan.repaired.body
        input_tokens, cached_tokens, _ = attempt.stream.answer.tokens()
        if state.accepted and cached_tokens + UNCACHED_TOKENS < min(state.input_tokens, input_tokens):
            found = first_difference(state.accepted, sent)
            self.entry.cache_break = "healing" if len(self.attempts) > 1 else found.cause if found else "upstream"
        state.accepted, state.input_tokens = sent, input_tokens

    def _notice(self, text: str) -> Json:
        notice = message("assistant", NOTICE_HEADING + text)
        return notice | {"id": NOTICE_ID_PREFIX + self.entry.id, "phase": "commentary", "status": "completed"}


def _ending_of(attempt: Attempt) -> str | None:
    answer = attempt.stream.answer
    if attempt.error and attempt.error.code in ("upstream_unreachable", "upstream_cut"):
        return "cut"
    if attempt.error and (attempt.status >= 300 or (attempt.reply and attempt.reply.status >= 300)):
        return "error"
    return (
        str(answer.response.get("status"))
        if answer.is_in_background and attempt.reply is None and attempt.unsent
        else answer.ending
    )
