"""The one response that the client receives in a turn, however many attempts it takes."""

from collections.abc import Callable, Iterable
from itertools import count

import orjson

from relaycore.core.answer.normalize import HEARTBEATS, is_blank, with_fields
from relaycore.core.answer.required_fields import complete_response
from relaycore.core.repair.placeholders import NOTICE_HEADING, NOTICE_ID_PREFIX
from relaycore.core.wire.errors import ApiError
from relaycore.core.wire.events import ENDINGS, ITEM_ADDED, ITEM_DONE, OPENINGS, SUMMARY, TEXT, failure_of, item_events
from relaycore.core.wire.item_types import CALL_TYPES
from relaycore.core.wire.items import Json, digest
from relaycore.core.wire.sse import VerbatimEvent, write_event

_ACCOUNT_EVENTS = ("response.metadata", "codex.rate_limits", "codex.response.metadata")
"""Events about the account, which Codex reads even before `response.created`."""
_PREAMBLE = (*OPENINGS, *_ACCOUNT_EVENTS)

type ClientEvent = tuple[Json, bytes]
"""An event for the client, and the same as a frame of server-sent events."""


def as_sse(events: Iterable[ClientEvent]) -> bytes:
    return b"".join([frame for _, frame in events])


class ClientStream:
    """Numbers and serializes the client's events, and holds them back until the model's first output."""

    def __init__(self, request: Json, unique: str, now: int) -> None:
        """`request` is the client's. `unique` seeds generated ids, and `now` is the default creation time."""
        self.request, self._unique, self._now = request, unique, now
        self.has_output = False
        """Whether the client has received model output, after which no other attempt may follow."""
        self.take_notices: Callable[[], list[str]] = list
        """Returns the lines that the user has yet to see. It is called wherever Codex can show them."""
        self.notice_phase = "partial_answer"
        """Codex folds commentary away when a turn ends, but not a message of this phase."""
        self.holds_messages = False
        """Whether a message's closing event waits for the next event, so that a notice can still go before it.

        Codex takes the last message to close as the answer, and folds away or discards one that a notice follows.
        """
        self.held_message: Json | None = None
        self.shows_status = False
        """Whether a person is watching Codex's status line."""
        self._status, self._status_count, self._status_index = "", 0, 0
        self.response: Json = {}
        """The response as the client first saw it. It is empty until then."""
        self.items: list[Json] = []
        """The items that the current attempt has closed."""
        self.sequence = -1
        self._held: list[Json] = []
        self._indexes: dict[object, int] = {}
        """The client's `output_index` for each of the attempt's."""
        self._id_numbers, self._own_indexes = count(1), count(-1, -1)

    def begin_attempt(self) -> None:
        self._held, self.items = [], []

    def new_id(self, prefix: str) -> str:
        return f"{prefix}_{digest(f'{self._unique} {next(self._id_numbers)}', 24)}"

    def new_index(self) -> int:
        """Return a placeholder index for an item that the relay creates. It is replaced on sending."""
        return next(self._own_indexes)

    def with_client_id(self, response: Json) -> Json:
        """Return the response with the id that the client sees."""
        response_id = self._opening_response(response).get("id") or f"resp_{digest(self._unique, 32)}"
        return with_fields(response, {"id": response_id})

    def completed(self, response: Json) -> Json:
        """Return the response with every field that the protocol requires."""
        if response.get("created_at") is None:
            response = {**response, "created_at": self._opening_response({}).get("created_at") or self._now}
        return complete_response(self.with_client_id(response), self.request)

    def _opening_response(self, otherwise: Json) -> Json:
        held = (event["response"] for event in self._held if event["type"] in OPENINGS)
        return self.response or next(held, otherwise)

    def send(self, event: Json) -> list[ClientEvent]:
        """Return what to send for a well-formed event. Until the model's first output, events are held."""
        if not self.has_output or event["type"] == ITEM_DONE:
            # An unserializable event must fail before it is stored. An item lies two levels deeper in the last event.
            orjson.dumps([[event]] if event["type"] == ITEM_DONE else event)
        if event["type"] == ITEM_DONE:
            self.items.append(event["item"])
        if self.has_output:
            return self.release_message() + self._write_output(event)
        if not _is_output(event):
            if event["type"] not in HEARTBEATS:
                self._held.append(event)
            return []
        self.has_output = True
        return self.open() + self.show_status("") + self._notices() + self._release() + self._write_output(event)

    def _write_output(self, event: Json) -> list[ClientEvent]:
        if event["type"] == ITEM_DONE and event["item"]["type"] == "message" and self.holds_messages:
            self.held_message = event
            return []
        opens_a_call = event["type"] == ITEM_ADDED and event["item"]["type"] in CALL_TYPES
        return (self._notices() if opens_a_call else []) + self._write(event)

    def release_message(self) -> list[ClientEvent]:
        """Close the message that is held, if any, after the notices that have arisen since it began."""
        event, self.held_message = self.held_message, None
        return self._notices() + self._write(event) if event else []

    def show_status(self, text: str) -> list[ClientEvent]:
        """Put a text in Codex's status line, or give the line back with an empty one.

        Codex shows a reasoning summary there. The item is never closed, so it does not enter the history.
        """
        if text == self._status or not self.shows_status:
            return []
        events, item_id = [], f"rs_relaycore_{digest(self._unique, 24)}"
        if not self._status_count:
            self._status_index = self.new_index()
            item = {"type": "reasoning", "id": item_id, "summary": []}
            events.append({"type": ITEM_ADDED, "output_index": self._status_index, "item": item})
        place = {"item_id": item_id, "output_index": self._status_index, "summary_index": self._status_count}
        line = f"**{text.replace('*', '') or 'Working'}**"
        events.append(SUMMARY.part_event("added", place, SUMMARY.part("")))
        events += [SUMMARY.event(step, place, line) for step in ("delta", "done")]
        self._status, self._status_count = text, self._status_count + 1
        return self.open() + self._write_all(events)

    def _notices(self) -> list[ClientEvent]:
        # Each line is an item of its own, because only then is it recognized in a history without ids.
        return [event for line in self.take_notices() for event in self._write_item(self.notice(line))]

    def notice(self, text: str) -> Json:
        """Return a message from the relay to the user."""
        item = {"type": "message", "role": "assistant", "content": [TEXT.part(NOTICE_HEADING + text)]}
        item_id = self.new_id(NOTICE_ID_PREFIX.removesuffix("_"))
        return item | {"id": item_id, "phase": self.notice_phase, "status": "completed"}

    def _write_item(self, item: Json) -> list[ClientEvent]:
        return self._write_all(item_events(item, self.new_index()))

    def send_delta(self, delta: Json, frame: bytes) -> ClientEvent:
        """Send a delta on the fast path. `frame` is its original bytes, or empty if it was changed."""
        number = delta.get("sequence_number")
        if frame and (number is None or number > self.sequence):
            self.sequence = number or self.sequence
            return delta, frame
        delta["sequence_number"] = self.sequence = self.sequence + 1
        return delta, write_event(delta)

    def with_client_index(self, event: Json) -> Json:
        """Return the event with the client's `output_index`."""
        index = event.get("output_index")
        if type(index) is not int or self._indexes.get(index, index) == index:
            return event
        return {**event, "output_index": self._indexes[index]}

    def open(self, response: Json | None = None) -> list[ClientEvent]:
        """Send the events that open the response, creating one from `response` if the upstream sent none."""
        events = [event for event in self._held if event["type"] in _PREAMBLE]
        self._held = [event for event in self._held if event["type"] not in _PREAMBLE]
        first = next((event for event in events if event["type"] in OPENINGS), {})
        if not self.response and first.get("type") != "response.created":
            created = self._minimal_response(first.get("response") or response or {}) | {"status": "in_progress"}
            events.insert(0, {"type": "response.created", "response": created})
        return self._write_all(events)

    def send_notice(self, notice: Json) -> list[ClientEvent]:
        """Send a message from the relay at once. It is not model output, so other attempts may follow."""
        return self.open() + self.release_message() + self._write_item(notice)

    def keep_alive(self) -> list[ClientEvent]:
        """Send an event that resets Codex's idle timer, which an SSE comment would not do."""
        opening = self.open()
        response: Json = {**self.response, "tools": [], "instructions": None}
        return opening or self._write({"type": "response.in_progress", "response": response})

    def end(self, ending: Json) -> list[ClientEvent]:
        """Send the held events and the terminal one. A failure drops the held items."""
        opening = self.open(ending["response"]) + self.release_message()
        return opening + ([] if ending["type"] == "response.failed" else self._release()) + self._write(ending)

    def fail(self, error: ApiError) -> list[ClientEvent]:
        opening = self.open() + self.release_message()
        response = self._minimal_response(self.response) | {"output": self.items if self.has_output else []}
        return opening + self._write(failure_of(response, error.message, error.code or "server_error"))

    def _minimal_response(self, response: Json) -> Json:
        return self.completed({name: response.get(name) for name in ("id", "model", "created_at")})

    def _release(self) -> list[ClientEvent]:
        events, self._held = self._held, []
        return self._write_all(events)

    def _write_all(self, events: list[Json]) -> list[ClientEvent]:
        return [written for event in events for written in self._write(event)]

    def _write(self, event: Json) -> list[ClientEvent]:
        kind = event["type"]
        if kind in OPENINGS or kind in ENDINGS:
            if self.response and kind == "response.created":
                return []
            event = with_fields(event, {"response": self.with_client_id(event["response"])})
            self.response = self.response or event["response"]
        elif kind == ITEM_ADDED:
            self._indexes[event["output_index"]] = len(self._indexes)
        event = self.with_client_index(event)
        number = event.get("sequence_number")
        is_in_order = type(number) is int and number > self.sequence
        if isinstance(event, VerbatimEvent) and (is_in_order or number is None):
            self.sequence = event["sequence_number"] if is_in_order else self.sequence
            return [(event, event.frame)]
        self.sequence = event["sequence_number"] if is_in_order else self.sequence + 1
        event = {**event, "sequence_number": self.sequence}
        return [(event, write_event(event))]


def _is_output(event: Json) -> bool:
    """Whether the event carries model output. Empty text, or just opening a message, does not count."""
    kind = event["type"]
    if kind in (ITEM_ADDED, ITEM_DONE) and event["item"]["type"] in ("message", "reasoning"):
        return kind == ITEM_DONE and not is_blank(event["item"])
    if kind.startswith(("response.output_text.", "response.reasoning_", "response.content_part.")):
        return bool((event.get("delta") or event.get("text") or "").strip())
    return kind not in _PREAMBLE and kind not in HEARTBEATS
