"""Read one attempt's answer from the upstream's bytes, and produce the client's events.

The pipeline is: `SseParser`, a dialect's decoder or `normalize_event`, `ItemAssembler`, the stages, `ClientStream`.
"""

from collections.abc import Callable, Iterator

import orjson

from relaycore.core.answer.assembly import ItemAssembler
from relaycore.core.answer.client_stream import ClientEvent, ClientStream
from relaycore.core.answer.normalize import item_text, normalize_event
from relaycore.core.answer.outcome import NO_ENDING_NOTICE, AnswerFailure, FinishReasonTracker, ResponseBuilder
from relaycore.core.answer.pipeline import AnswerContext, DeltaFastPath
from relaycore.core.answer.stages import stages_for
from relaycore.core.answer.written_calls import ProposedCalls, RecoverCalls
from relaycore.core.dialects import AnswerDecoder, DecoderNotes
from relaycore.core.dialects.decoding import is_error
from relaycore.core.repair import Repaired
from relaycore.core.repair.rules.answers import (
    ARGUMENT_SYNTAX,
    ESTIMATED_USAGE,
    MISSING_ENDING,
    PATCH_MARKERS,
    REPEATED_EVENT,
    SLOPPY_EVENT,
)
from relaycore.core.wire.errors import RelayError, error_in
from relaycore.core.wire.events import ENDINGS, FIELD_OF_CALL, ITEM_DONE, OPENINGS, Answer
from relaycore.core.wire.items import Json, json_text, without
from relaycore.core.wire.request import check_item
from relaycore.core.wire.sse import DONE, INVALID_EVENT, BrokenStream, SseEvent, SseParser, VerbatimEvent
from relaycore.core.wire.usage import with_counts
from relaycore.profiles import Profile

_SHAPE_ERRORS = (RelayError, LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError)
"""The exceptions that an answer of the wrong shape can raise."""


class AnswerReader:
    """Turns the body of a 200 into the client's events, and ends with an `answer` or a `failure`."""

    def __init__(
        self,
        client: ClientStream,
        repaired: Repaired,
        profile: Profile,
        decoder: AnswerDecoder | None,
        recovers_dsml: bool,
        compaction_threshold: int | None = None,
        holds_written_calls: bool = False,
        finish_reasons: FinishReasonTracker | None = None,
    ) -> None:
        """From `compaction_threshold` input tokens on, the answer reports a full context, which makes Codex compact.

        With `holds_written_calls`, the caller must `settle` any `proposal`. Without it, unconfirmed calls stay text.
        """
        client.begin_attempt()
        self._client, self._decoder, self._holds_written_calls = client, decoder, holds_written_calls
        self._context = context = AnswerContext(client, repaired, profile, is_synthesized=decoder is not None)
        self._parser = SseParser(skips_invalid_events=decoder is None)
        self._assembly = ItemAssembler(context)
        think_mark = decoder.think_tags if decoder else ""
        self._stages = stages_for(context, self._assembly.text_so_far, recovers_dsml, think_mark)
        self._recovery = next((stage for stage in self._stages if isinstance(stage, RecoverCalls)), None)
        self._ending: Json = {}
        """The upstream's terminal event."""
        self._endings_seen = finish_reasons or FinishReasonTracker()
        notes = decoder.notes if decoder else DecoderNotes()
        self.notices = notes.notices
        """Notices for the user about this answer. The list grows as the answer is read."""
        self._deltas = DeltaFastPath(client, self._stages)
        self._outcome = ResponseBuilder(context, compaction_threshold, notes)
        self.answer: Answer = self._outcome.answer
        """The answer as the client gets it."""
        self.repairs = context.counts
        self._sent: list[ClientEvent] = []
        self._has_events = self._is_closed = False
        self._original_body = b""
        self._non_event: Json | None = None
        """The first JSON object that was not an event. For a decoder it is the whole answer, unless more follow."""

    @property
    def warnings(self) -> list[str]:
        return [*self._context.warnings, *self.notices]

    @property
    def is_over(self) -> bool:
        return self._is_closed or self._has_ended

    @property
    def _has_ended(self) -> bool:
        return bool(self.answer.ending or (self._recovery and self._recovery.proposal))

    @property
    def proposal(self) -> ProposedCalls | None:
        """The calls that the answer's text ends in, while they wait for `settle`."""
        return self._recovery.proposal if self._recovery else None

    @property
    def failure(self) -> AnswerFailure | None:
        return self._outcome.failure

    @property
    def model(self) -> str:
        """The model that the upstream says answered."""
        return self._outcome.model

    @property
    def usage(self) -> Json:
        """The usage so far, with the upstream's own fields. An answer that failed, or is not settled, may have one."""
        own = self._decoder.usage if self._decoder else {}
        given = self.answer.response.get("usage") or self._ending.get("response", {}).get("usage")
        return own | with_counts(given) if isinstance(given, dict) else own

    @property
    def has_upstream_id(self) -> bool:
        """Whether the client knows the answer by the upstream's own id."""
        return self._outcome.upstream_ids == {self.answer.id}

    def feed(self, chunk: bytes) -> list[ClientEvent]:
        """Take a chunk of the body. Return the events that are ready for the client, except the terminal one."""
        return self._events_from(self._read, self._parser.feed(chunk))

    def close(self, is_cut: bool = False) -> list[ClientEvent]:
        """Take the end of the body, and return the remaining events. `is_cut` means that the connection broke."""
        events = self._events_from(self._read, self._parser.close())
        return events if self.is_over else events + self._events_from(self._end_body, is_cut)

    def settle(self, is_meant: bool, extra_usage: Json | None = None) -> list[ClientEvent]:
        """End the answer with the proposal as calls or as text. The client's usage includes `extra_usage`."""
        self._outcome.extra_usage = extra_usage
        return self._events_from(self._settle, is_meant)

    def last_event(self) -> list[ClientEvent]:
        """Return the terminal event, or nothing for a background response that is still running."""
        if self._outcome.ending:
            return self._client.end(self._outcome.ending)
        return self._client.fail(self.failure.error) if self.failure else []

    def document(self) -> bytes:
        """Return the answer as one JSON body, for a client that does not stream."""
        return self._original_body or orjson.dumps(self._outcome.with_extra_usage(self.answer.whole()))

    def _events_from[T](self, step: Callable[[T], None], argument: T) -> list[ClientEvent]:
        """Run a step and return the client's new events. If the step cannot read the stream, the answer fails."""
        try:
            step(argument)
        except (BrokenStream, *_SHAPE_ERRORS) as error:
            shape = f"an event has an unexpected shape ({type(error).__name__}: {error})"
            cause = error if isinstance(error, BrokenStream) else shape
            self._outcome.fail("broken", f"the upstream's stream broke: {cause}")
        sent, self._sent = self._sent, []
        return sent

    def _read(self, frames: Iterator[SseEvent]) -> None:
        if self.is_over:
            return
        for name, data, frame in frames:
            if self._decoder is None and frame and (delta := self._deltas.try_fast_path(data, frame, name)):
                self._sent.append(delta)
                continue
            self._take_data(name, data, frame)
            if self.is_over:
                return

    def _take_data(self, name: str, data: Json, frame: bytes) -> None:
        if data is DONE:
            self._end_body(saw_done=True)
        elif self._decoder:
            self._decode(self._decoder, {**data, "type": name} if name and "type" not in data else data)
        elif "type" not in data and name in ("", "message") and ("output" in data or data.get("object") == "response"):
            self._take_document(data, frame if self._parser.is_document else b"")
        elif event := normalize_event(name, data):
            self._has_events = True
            self._take(self._with_frame(event, frame if event is data else b""), data)
        elif self._parser.is_document and (data.keys() & {"message", "detail", "msg", "errors"} or is_error(data)):
            self._outcome.report(error_in(data), {})
        else:
            self._non_event = self._non_event or data

    def _with_frame(self, event: Json, frame: bytes) -> Json:
        if not frame or self._parser.is_document:
            if event["type"] != "error":
                self._context.need(SLOPPY_EVENT)
            return event
        lacks_number = "sequence_number" not in event and event["type"].startswith("response.")
        return event if lacks_number and self._context.fills_defaults else VerbatimEvent(event, frame)

    def _decode(self, decoder: AnswerDecoder, data: Json) -> None:
        if self._parser.is_document and not (self._has_events or self._non_event):
            self._non_event = data
            return
        if not self._has_events and self._non_event:
            self._take_synthesized(decoder.event(self._non_event))
            if self._has_ended:
                return
        self._has_events = True
        self._take_synthesized(decoder.event(data))

    def _take_synthesized(self, events: list[Json]) -> None:
        for synthesized in events:
            if self._has_ended:
                break
            if delta := self._deltas.try_fast_path(synthesized, b"", ""):
                self._sent.append(delta)
            elif event := normalize_event("", synthesized):
                self._take(event, synthesized)

    def _take_document(self, document: Json, original_body: bytes) -> None:
        self._context.is_synthesized = True
        if document.get("object") == "response.compaction":
            for item in document["output"]:
                self._check(item)
            if not original_body:
                orjson.dumps(document)  # It will be written anew, and must fail here if it cannot be.
            self._outcome.note(document)
            self.answer.response, self.answer.items, self.answer.ending = document, document["output"], "completed"
        elif document.get("status") in ("queued", "in_progress"):
            self._take_synthesized([{"type": "response.created", "response": document}])
        else:
            opened = without(document, "usage", "error", "incomplete_details", "output")
            opening = {"type": "response.created", "response": {**opened, "status": "in_progress", "output": []}}
            self._take_synthesized([opening, {"type": "response.completed", "response": document}])
        if self.answer.is_in_background or self.answer.response == document:
            self._original_body = original_body

    def _take(self, event: Json, given: Json) -> None:
        """Handle a normalized event. `given` is the same event as the upstream sent it."""
        if self._deltas.is_repeat(event) and self._context.use(REPEATED_EVENT):
            return
        kind, follows_gap = event["type"], self._deltas.follows_gap(event)
        if kind == "error":
            self._outcome.report(error_in(event), {})
        elif kind == "response.failed":
            self._outcome.report(error_in(event["response"].get("error") or "no reason given"), event)
        elif kind in ENDINGS:
            self._end(event)
        elif kind in OPENINGS:
            self._run_stages(self._assembly.take(self._outcome.opened(event)))
            if self.answer.is_in_background:
                self._sent += self._client.open()  # A background response: the client needs only its id.
        else:
            events = self._assembly.take(event, follows_gap)
            if kind == ITEM_DONE and self._parser.skipped_types:
                self._assembly.check_closings(self._parser.skipped_types)  # Codex runs a call as soon as it is closed.
            events = self._run_stages(events)
            if (part := self._assembly.last_part) and self._client.has_output and len(events) == 1:
                self._deltas.open_fast_path(given, events[0], part.pieces)

    def _run_stages(self, events: list[Json], status: str = "") -> list[Json]:
        """Pass events through the stages to the client. A `status` marks them as the last."""
        for stage in self._stages:
            events = [new for event in events for new in stage.take(event)]
            if status:
                events += stage.end(status)
        return self._send(events)

    def _send(self, events: list[Json]) -> list[Json]:
        for event in events:
            if event["type"] == ITEM_DONE:
                self._check(event["item"])
            self._sent += self._client.send(event)
        return events

    def _check(self, item: Json) -> None:
        check_item(item, "item")
        if self._parser.has_bad_bytes and item["type"] in FIELD_OF_CALL and "\ufffd" in item_text(item):
            raise BrokenStream("a call holds bytes that are not UTF-8")

    def _check_nothing_lost(self, ending: Json) -> None:
        """Accept a stream with skipped events, as Codex does, but only if the other events show the whole answer."""
        drafts = self._assembly.drafts
        if ending["type"] != "response.completed" or not self._assembly.is_all_closed:
            raise BrokenStream(INVALID_EVENT)
        self._assembly.check_closings(self._parser.skipped_types)
        if not ending["response"].get("output"):
            # Without a final output, an item whose only event was skipped would go unnoticed.
            has_index_gap = any((draft.upstream_index or 0) >= len(drafts) for draft in drafts)
            if has_index_gap or ITEM_DONE in self._parser.skipped_types:
                raise BrokenStream(INVALID_EVENT)
        self._context.need(SLOPPY_EVENT)

    def _end(self, ending: Json) -> None:
        assembly, status = self._assembly, ENDINGS[ending["type"]]
        if self._parser.skipped_types:
            self._check_nothing_lost(ending)
        self._outcome.note(ending["response"])
        events = assembly.end(ending["response"].get("output") or [], status)
        self._run_stages(events, "incomplete" if assembly.unfinished else status)
        self._ending = ending
        if not (proposal := self.proposal):
            self._conclude()
        elif not self._holds_written_calls:
            self._settle(proposal.needs_no_confirmation(self._client.request, self._context.repaired.body))

    def _settle(self, is_meant: bool) -> None:
        assert self._recovery
        self._send(self._recovery.settle(is_meant))
        self._conclude()

    def _conclude(self) -> None:
        assembly = self._assembly
        unfinished = [draft.stated("name") or "a tool with no name" for draft in assembly.unfinished]
        self._outcome.end(self._ending, [draft.item() for draft in assembly.drafts], unfinished)

    def _end_decoded(self, decoder: AnswerDecoder, saw_done: bool) -> None:
        notes, seen = decoder.notes, self._endings_seen
        if saw_done or notes.has_ending:
            seen.note_ending()
        # What could not be read may have been another call, or an error.
        if not notes.has_ending and (self._parser.ended_mid_event or self._parser.stray):
            return
        self._take_synthesized(decoder.end(saw_done))
        if saw_done or not notes.lacks_only_ending:
            return
        was_known = seen.sends_none
        seen.note_missing_reason(self._client.request)
        if seen.sends_none and self._context.use(MISSING_ENDING):
            if not was_known:
                self.notices.append(NO_ENDING_NOTICE)
            self._take_synthesized(decoder.end(saw_done=True))

    def _end_body(self, is_cut: bool = False, saw_done: bool = False) -> None:
        if self._parser.skipped_types:
            raise BrokenStream(INVALID_EVENT)
        if self._decoder and self._non_event and not self._has_events:
            self._take_synthesized(self._decoder.document(self._non_event))
        elif self._decoder and not is_cut:
            self._end_decoded(self._decoder, saw_done)
        elif saw_done and self._has_events and self._assembly.is_all_closed:
            self._context.need(MISSING_ENDING)
            self._end({"type": "response.completed", "response": {}})
        self._is_closed = True
        if self._has_ended or self.answer.is_in_background:
            return
        stray = json_text(self._non_event) if self._non_event else self._parser.stray.decode(errors="replace")
        if stray and not self._has_events:
            self._outcome.fail("broken", f"the upstream answered 200 with no response: {stray[:200].strip()}")
        else:
            self._outcome.fail("cut", "the upstream's stream broke: it ended before the response did")


_AS_WRITTEN = Profile(
    complete_answers=True,
    reasoning="ciphertext",
    ignore=(ESTIMATED_USAGE.name, ARGUMENT_SYNTAX.name, PATCH_MARKERS.name),
)


def read_saved(body: bytes) -> AnswerReader:
    """Read a saved Responses answer, streamed or not, without repairing its arguments or estimating its usage."""
    request = {"model": ""}
    client = ClientStream(request, "", 0)
    reader = AnswerReader(client, Repaired(request, []), _AS_WRITTEN, decoder=None, recovers_dsml=False)
    reader.feed(body)
    reader.close()
    return reader
