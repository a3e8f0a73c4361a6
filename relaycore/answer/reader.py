"""One attempt's answer: the upstream's bytes in, the client's out. It ends in a response, or in a failure."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import orjson

from relaycore.answer.assembly import Assembly
from relaycore.answer.draft import changed, substance
from relaycore.answer.ledger import Ledger, is_blank
from relaycore.answer.mends import Mends
from relaycore.answer.spelling import spelt
from relaycore.answer.stages import stages_for
from relaycore.answer.usage import FULL, estimated, with_counts
from relaycore.dialects import Decoder
from relaycore.profiles import Profile
from relaycore.repair import Repaired
from relaycore.repair.rules.answers import (
    CHANGING_ID,
    ESTIMATED_USAGE,
    FINAL_OUTPUT,
    MISSING_ENDING,
    REPEATED_EVENT,
    SLOPPY_EVENT,
)
from relaycore.wire.errors import ApiError, RelayError, error_in
from relaycore.wire.events import ENDINGS, ITEM_DONE, OPENINGS, STRAND_OF_CALL, Answer, failure_of
from relaycore.wire.framing import DONE, Frame, Scanner
from relaycore.wire.items import Json, json_text, without
from relaycore.wire.request import check_item
from relaycore.wire.sse import BrokenStream, Verbatim

MALFORMED = (RelayError, LookupError, TypeError, AttributeError, ValueError)
"""What reading an answer of the wrong shape raises."""

type FailureKind = Literal["reported", "cut", "broken", "empty", "no_summary"]


class Failure(NamedTuple):
    kind: FailureKind
    error: ApiError


class _Run(NamedTuple):
    """Deltas that follow each other in one text. All but the first few skip the assembly and the stages."""

    like: tuple[object, ...]
    """The values of `_PLACE` that the upstream's deltas have."""
    size: int
    """How many fields they have."""
    pieces: list[str]
    fields: Json
    """What they lack, or have wrong."""


class Reader:
    def __init__(
        self,
        ledger: Ledger,
        repaired: Repaired,
        profile: Profile,
        decoder: Decoder | None,
        recovers_dsml: bool,
        full_from: int | None = None,
    ) -> None:
        """From `full_from` input tokens on, the client is told that the context is full."""
        ledger.begin_attempt()
        self.answer = Answer(items=ledger.items)
        """As the client gets it."""
        self.is_over = False
        self.failure: Failure | None = None
        self.model = ""
        """The one that the upstream says answered."""
        self._ledger, self._repaired, self._profile, self._decoder = ledger, repaired, profile, decoder
        self._full_from, self._is_cut = full_from, False
        self._mends = Mends(profile)
        self._mends.is_lean = decoder is not None
        self.mends: Counter[str] = self._mends.counts
        self.warnings: list[str] = self._mends.warnings
        self._scanner, self._assembly = Scanner(), Assembly(self._mends, ledger.new_id)
        think_mark = decoder.think_tags if decoder else ""
        self._stages = stages_for(repaired, self._mends, ledger, self._assembly.text_so_far, recovers_dsml, think_mark)
        self._sent: list[bytes] = []
        self._run: _Run | None = None
        self._number: int | None = None
        """The upstream's last sequence number."""
        self._seen: set[int] = set()
        """Hashes of the frames whose numbers rose."""
        self._their_ids: set[str] = set()
        self._ending: Json | None = None
        self._own_document, self._stranger = b"", ""
        self._has_events = False

    @property
    def is_upstreams_id(self) -> bool:
        return self._their_ids == {self.answer.id}

    def feed(self, chunk: bytes) -> bytes:
        """Any piece of a 200's body. Gives the events that the client may have now, but never the terminal one."""
        return self._read(self._scanner.feed(chunk), is_last=False)

    def close(self, is_cut: bool = False) -> bytes:
        """The body has ended; or, if it `is_cut`, its connection has broken."""
        self._is_cut = is_cut
        return self._read(self._scanner.close(), is_last=True)

    def last_event(self) -> bytes:
        if self._ending:
            return self._ledger.end(self._ending)
        return self._ledger.fail(self.failure.error) if self.failure else b""

    def document(self) -> bytes:
        """The answer for a client that does not stream."""
        return self._own_document or orjson.dumps(self.answer.whole())

    def _read(self, frames: Iterator[Frame], is_last: bool) -> bytes:
        if self.is_over:
            return b""
        try:
            for name, data, frame in frames:
                if self._decoder:
                    self._decode(self._decoder, name, data)
                elif not (self._run and frame and name in ("", data.get("type")) and self._pass(data, frame)):
                    self._take_data(name, data, frame)
                if self.is_over:
                    break
            if is_last and not self.is_over:
                self._end_body(saw_done=False)
        except BrokenStream as error:
            self._fail("broken", f"the upstream's stream broke: {error}")
        except MALFORMED as error:
            reason = f"an event has an unexpected shape ({type(error).__name__}: {error})"
            self._fail("broken", f"the upstream's stream broke: {reason}")
        sent, self._sent = b"".join(self._sent), []
        return sent

    def _pass(self, delta: Json, frame: bytes) -> bool:
        """Nearly every event is one more delta of the same text, and this short cut is all that it costs."""
        run, text, number = self._run, delta.get("delta"), delta.get("sequence_number")
        if not run or _place_of(delta) != run.like or len(delta) != run.size or type(text) is not str:
            return False
        if number is not None and (type(number) is not int or number - 1 != self._number):
            return False
        for stage in self._stages:
            if not stage.lets_pass(text):
                return False
        run.pieces.append(text)
        if number is not None:
            self._number = number
            self._seen.add(hash((number, text)))
        if run.fields:
            delta, frame = delta | run.fields, b""
        self._sent.append(self._ledger.send_delta(delta, frame))
        return True

    def _decode(self, decoder: Decoder, name: str, data: Json) -> None:
        if data is DONE:
            self._end_body(saw_done=True)
        elif self._scanner.is_document and not self._has_events and not _is_chunk(data):
            self._take_lean(decoder.document(data))
        else:
            self._take_lean(decoder.event({**data, "type": name} if name and "type" not in data else data))
        self._has_events = True

    def _take_lean(self, events: list[Json]) -> None:
        for lean in events:
            if not self.is_over and not self._pass(lean, b"") and (event := spelt("", lean)):
                self._take(event, lean)

    def _take_data(self, name: str, data: Json, frame: bytes) -> None:
        if data is DONE:
            self._end_body(saw_done=True)
            return
        if "type" not in data and name in ("", "message") and ("output" in data or data.get("object") == "response"):
            self._take_document(data, frame if self._scanner.is_document else b"")
            return
        event = spelt(name, data)
        if event is None:
            if self._scanner.is_document and data.keys() & {"message", "detail", "msg", "errors"}:
                self._report(error_in(data), {})
            self._stranger = self._stranger or json_text(data)[:200]
            return
        self._has_events = True
        if event is not data or not frame or self._scanner.is_document:
            if event["type"] != "error":
                self._mends.need(SLOPPY_EVENT)
        elif self._profile.complete_answers or "sequence_number" in event or not event["type"].startswith("response."):
            event = Verbatim(event, frame)
        self._take(event, data)

    def _take_document(self, document: Json, own_bytes: bytes) -> None:
        self._mends.is_lean = True
        if document.get("object") == "response.compaction":
            for item in document["output"]:
                check_item(item, "output")
            self._their_ids.add(str(document.get("id")))
            self.answer, self.is_over = Answer(document, document["output"], "completed"), True
        elif document.get("status") in ("queued", "in_progress"):
            self._take({"type": "response.created", "response": document}, {})
            self._own_document = own_bytes if document.get("background") else b""
            return
        elif ending := spelt("", {"type": "response.completed", "response": document}):
            self._take({"type": "response.created", "response": _as_opened(ending["response"])}, {})
            self._take(ending, {})
        if self.answer.whole() == document:
            self._own_document = own_bytes

    def _take(self, event: Json, given: Json) -> None:
        """`given` is the event before its spelling was mended."""
        kind, number, last, self._run = event["type"], event.get("sequence_number"), self._number, None
        if type(number) is int and "delta" in event:
            mark = hash((number, str(event["delta"])))
            if mark in self._seen and last is not None and number <= last and self._mends.use(REPEATED_EVENT):
                return
            if last is not None and number > last:
                self._seen.add(mark)
        number = number if type(number) is int else None
        self._number = last if number is None else number
        if kind == "error":
            self._report(error_in(event), {})
        elif kind in ENDINGS:
            self._end(event)
        elif kind in OPENINGS:
            self._open(event)
        else:
            follows_gap = number is not None and last is not None and number > last + 1
            events = self._hand_on(self._assembly.take(event, follows_gap))
            part = self._assembly.last_part
            if part and len(events) == 1 and events[0].get("delta") == given.get("delta") and self._ledger.has_output:
                sent = without(self._ledger.placed(events[0]), "delta", "sequence_number")
                fields = {name: value for name, value in sent.items() if name not in given or given[name] != value}
                if not isinstance(events[0], Verbatim):
                    fields["type"] = sent["type"]
                if (
                    sent["type"] == given.get("type")
                    and sent.keys() >= without(given, "delta", "sequence_number").keys()
                ):
                    self._run = _Run(_place_of(given), len(given), part.pieces, fields)

    def _hand_on(self, events: list[Json], status: str = "") -> list[Json]:
        """With a `status`, these are the last."""
        for stage in self._stages:
            events = [new for event in events for new in stage.take(event)]
            events += stage.end(status) if status else []
        for event in events:
            if event["type"] == ITEM_DONE:
                self._check(event["item"])
            self._sent.append(self._ledger.send(event))
        return events

    def _check(self, item: Json) -> None:
        check_item(item, "item")
        if self._scanner.has_bad_bytes and item["type"] in STRAND_OF_CALL and "\ufffd" in substance(item):
            raise BrokenStream("a call holds bytes that are not UTF-8")

    def _open(self, event: Json) -> None:
        response = event["response"]
        self._note(response)
        response = changed(response, {"output": []}) if response.get("output") else response
        if not self._profile.complete_answers:
            response = self._ledger.completed({**response, "status": response.get("status") or "in_progress"})
        self._hand_on(self._assembly.take(changed(event, {"response": response})))
        self.answer.response = self.answer.response or self._ledger.identified(response)
        if self.answer.is_in_background:
            self._sent.append(self._ledger.open())  # Its id is all that the client needs.

    def _note(self, response: Json) -> None:
        self.model = str(response.get("model") or self.model)
        if response.get("id"):
            self._their_ids.add(response["id"])
            if len(self._their_ids) > 1:
                self._mends.need(CHANGING_ID)

    def _end_body(self, saw_done: bool) -> None:
        if self._decoder:
            self._take_lean(self._decoder.end(saw_done) if saw_done or not self._is_cut else [])
        elif saw_done and self._has_events and self._assembly.is_all_closed:
            self._mends.need(MISSING_ENDING)
            self._end({"type": "response.completed", "response": {}})
        if self.is_over or self.answer.is_in_background:
            self.is_over = True
        elif stray := not self._has_events and (self._stranger or self._scanner.stray.decode(errors="replace")):
            self._fail("broken", f"the upstream answered 200 with no response: {stray.strip()}")
        else:
            self._fail("cut", "the upstream's stream broke: it ended before the response did")

    def _end(self, ending: Json) -> None:
        given, status = ending["response"], ENDINGS[ending["type"]]
        self._note(given)
        if status == "failed":
            self._report(error_in(given.get("error") or "no reason given"), ending)
            return
        output = given.get("output") or []
        self._hand_on(self._assembly.end(output, status), "incomplete" if self._assembly.unfinished else status)
        items = self.answer.items
        response = self._response(given, status)
        if not _agree(output, items) and (self._stages_changed(output) or self._mends.use(FINAL_OUTPUT)):
            response = {**response, "output": items}
        self.answer.response = response
        names = ", ".join(draft.stated("name") or "a tool" for draft in self._assembly.unfinished)
        if names and status == "completed":
            self._fail("cut", f"the upstream's answer holds an unfinished call of {names}")
        elif status == "completed" and not any(map(self._is_answer, items)):
            self._fail_as_empty()
        else:
            self.warnings += [f"an unfinished call of {names} was left out"] if names else []
            self._count_tokens()
            self._ending = changed(ending, {"response": self.answer.response})
            self.answer.ending, self.is_over = status, True

    def _stages_changed(self, output: list[Json]) -> bool:
        """The final output agrees with the upstream's own events, so it is no fault of its own that it is replaced."""
        return bool(output) and _agree(output, [draft.item() for draft in self._assembly.drafts])

    def _response(self, given: Json, status: str) -> Json:
        response = {**self.answer.response, **given} if self._mends.is_lean or not given.get("id") else given
        response = self._ledger.identified({**response, "status": status})
        if response.get("usage") is not None:
            response["usage"] = with_counts(response["usage"] if isinstance(response["usage"], dict) else {})
        return response if self._profile.complete_answers else self._ledger.completed(response)

    def _is_answer(self, item: Json) -> bool:
        if item["type"] == "message":  # GPT may end a turn with an empty one.
            return self._profile.reads_ciphertext or not is_blank(item)
        return bool(item["type"] != "reasoning")

    def _count_tokens(self) -> None:
        usage = self.answer.response.get("usage") or with_counts({})
        if not usage["input_tokens"] and self._mends.use(ESTIMATED_USAGE):
            usage = estimated(usage, self._repaired.content, self.answer.items)
            self.answer.response = self._response(
                {**self.answer.response, "usage": usage}, self.answer.response["status"]
            )
            self.answer.is_estimated = True
        if self._full_from and usage["input_tokens"] >= self._full_from:
            self.answer.response["usage"]["total_tokens"] = FULL

    def _fail_as_empty(self) -> None:
        if self._repaired.summary:
            self._fail("no_summary", "the model wrote no summary")
        elif any(item["type"] == "reasoning" for item in self.answer.items):
            self.warnings.append("the model thought, but gave no answer")
            self._fail("empty", "the model thought, but gave no answer")
        else:
            self._fail("empty", "the upstream's answer is empty")

    def _report(self, error: ApiError, ending: Json) -> None:
        given = ending.get("response") or {}
        self.answer.response = response = self._response(given, "failed")
        self._record_failure("reported", error)
        code = "server_error" if error.code in ("", "error") else error.code
        own = given["error"] if isinstance(given.get("error"), dict) else {}
        failure = failure_of({**response, "output": self.answer.items}, error.message, code)
        failure["response"]["error"] = own | failure["response"]["error"]
        self._ending = changed(ending, failure)

    def _fail(self, kind: FailureKind, reason: str) -> None:
        self._record_failure(kind, ApiError("server_error", f"relaycore: {reason}"))

    def _record_failure(self, kind: FailureKind, error: ApiError) -> None:
        if not self._ledger.has_output:
            self.answer.items.clear()
        self.failure, self.is_over = Failure(kind, error), True
        self.answer.ending, self.answer.error = "failed", error
        self.answer.response = {**self.answer.response, "status": "failed"}
        self.answer.response["error"] = {"code": error.code, "message": error.message}


def _place_of(delta: Json) -> tuple[object, ...]:
    get = delta.get
    return get("type"), get("item_id"), get("output_index"), get("content_index"), get("summary_index")


def _is_chunk(data: Json) -> bool:
    """A decoder's upstream may send its events as bare lines of JSON."""
    choices = data.get("choices")
    return data.get("type") in ("message_start", "ping") or (
        isinstance(choices, list) and "delta" in (choices or [{}])[0]
    )


def _as_opened(response: Json) -> Json:
    return {**without(response, "usage", "error", "incomplete_details"), "status": "in_progress", "output": []}


def _agree(output: list[Json], items: list[Json]) -> bool:
    """A sound final output may differ from the closings in its order, and in ciphertext."""

    def essence(item: Json) -> bytes:
        fields = without(item, "encrypted_content")
        return orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)

    return sorted(map(essence, output)) == sorted(map(essence, items))
