"""What both decoders share: stop reasons, of which only known good ones complete an answer, and Responses events."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from relaycore.core.dialects.calls import StreamedCall
from relaycore.core.wire.ciphertext import ReasoningEnvelopes
from relaycore.core.wire.errors import OVERFLOW_CODE, error_in
from relaycore.core.wire.events import ITEM_DONE, token_count
from relaycore.core.wire.items import Json
from relaycore.core.wire.text import printable

REASONING_DELTA = "response.reasoning_text.delta"
_SUCCESS_CODES = {"0", "200", "ok", "success"}
_HEARTBEATS = ("ping", "heartbeat", "keepalive", "keep-alive")
_MAX_NOTICES = 8


class StopKind(IntEnum):
    """The kinds of stop reason. If an answer has several the highest counts, as gateways add their own `stop`."""

    ABSENT = 0
    PENDING = 1
    """Some servers write a word for "not yet" in every chunk. If no other follows, the answer has failed."""
    GOOD = 2
    UNKNOWN = 3
    LIMIT = 4
    FAULT = 5
    OVERFLOW = 6
    FILTER = 7


# Reasons are compared in lower case, with only their letters and digits.
_CALLS = {"toolcalls", "toolcall", "tooluse", "functioncall", "functioncalls"}
_GOOD = _CALLS | {
    *("stop", "stopped", "stopsequence", "stopword", "stoptoken", "stopcriteriamet"),
    *("end", "endturn", "endofturn", "endoftext", "endofsequence", "eos", "eostoken", "eosfound", "eot", "eogtoken"),
    *("complete", "completed", "finish", "finished", "done", "normal", "success"),
}
_REASONS = {
    StopKind.ABSENT: {"", "null", "none"},
    StopKind.PENDING: {"notfinished", "unspecified", "unknown"},
    StopKind.GOOD: _GOOD,
    StopKind.LIMIT: {"length", "maxtokens", "maxoutputtokens", "maxlength", "modellength", "tokenlimit", "errorlimit"},
    StopKind.OVERFLOW: {"modelcontextwindowexceeded", "contextwindowexceeded", "contextlengthexceeded"},
}
_FILTER = re.compile(
    r"contentfilter|^filter|safety|sensitive|refusal|prohibited|recitation|blocklist|blacklist|blocked|spii"
    r"|guardrail|toxic|moderat|policy|censor|^language$"
)
_FAULT = re.compile(r"error|fail|malformed|unexpected|abort|cancel|timeout|timelimit|insufficient|toomany|^other$")


class StopReason(NamedTuple):
    stop: StopKind = StopKind.ABSENT
    given: str = ""


def reason_of(given: object, native: object = None, stop_reasons: tuple[str, ...] = ()) -> StopReason:
    """Classify a finish reason. OpenRouter's `native` one overrides it only if it is a known failure."""
    words = [str(one or "") for one in (given, native)]
    standard, providers = (StopReason(_stop_of(word, stop_reasons), word) for word in words)
    return max(standard, providers) if providers.stop > StopKind.UNKNOWN else standard


def _normalized(reason: str) -> str:
    return re.sub(r"[\W_]", "", reason.lower()).removeprefix("finishreason")


def _stop_of(reason: str, stop_reasons: tuple[str, ...]) -> StopKind:
    word = _normalized(reason)
    if word not in _REASONS[StopKind.ABSENT] and word in map(_normalized, stop_reasons):
        return StopKind.GOOD
    for stop, words in _REASONS.items():
        if word in words:
            return stop
    if _FILTER.search(word):
        return StopKind.FILTER
    return StopKind.FAULT if _FAULT.search(word) else StopKind.UNKNOWN


def _ending_for(reason: StopReason, usage: Json | None, advice: str) -> Json:
    """Return the terminal event. An absent reason completes, so the caller must know that the answer is whole."""
    given = printable(reason.given, 80)
    match reason.stop:
        case StopKind.GOOD | StopKind.ABSENT:
            return _terminal_event("completed", usage)
        case StopKind.LIMIT:
            return _terminal_event("incomplete", usage, incomplete_details={"reason": "max_output_tokens"})
        case StopKind.OVERFLOW:
            code, message = OVERFLOW_CODE, f"The answer exceeded the model's context window ({given})."
        case StopKind.FILTER:  # Codex would retry after `server_error`, but not after this code.
            code, message = "invalid_prompt", f"The upstream's content filter stopped the answer ({given})."
        case _:
            code, message = "server_error", f"The upstream broke off its answer ({given}).{advice}"
    return _terminal_event("failed", usage, error={"code": code, "message": message})


def is_error(data: Json) -> bool:
    """Whether an event reports an error. Many servers stream one without an `error` key."""
    if data.get("error") or "error" in (data.get("type"), data.get("object")):
        return True
    if isinstance(status := data.get("base_resp"), dict) and status.get("status_code"):
        return True
    if code := data.get("code") or data.get("status_code") or data.get("error_code"):
        return str(code).lower() not in _SUCCESS_CODES
    if data.get("choices") or data.get("usage") or "code" in data or data.get("type") in _HEARTBEATS:
        return False
    words = data.get("message") or data.get("msg")
    return bool(data.get("detail") or data.get("errors")) or (isinstance(words, str) and words not in _HEARTBEATS)


def failed_event(document: Json) -> Json:
    """Return the terminal event for an error that the upstream reported."""
    error = error_in(document)
    fields = {"code": error.code, "message": error.message, "type": error.kind, "param": error.param}
    return _terminal_event("failed", None, error={name: value for name, value in fields.items() if value})


def _terminal_event(status: str, usage: Json | None, **details: Json) -> Json:
    response = {"status": status, **details}
    return {"type": f"response.{status}", "response": response | {"usage": usage} if usage else response}


def created_event(answer: Json) -> Json:
    """Return the opening event. It omits the upstream's id, which may be empty or the same for every answer."""
    model = answer.get("model")
    return {"type": "response.created", "response": {"model": model} if model else {}}


def make_usage(prompt: int, cached: int, output: int, reasoning: int) -> Json:
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + output,
    }


@dataclass
class DecoderNotes:
    """What a decoder saw in an answer but cannot express in Responses events."""

    notices: list[str] = field(default_factory=list)
    """Sentences for the user."""
    has_ending: bool = False
    """Whether the upstream gave a reason for stopping."""
    lacks_only_ending: bool = False
    """Whether the body ended in text, with no call and no stop reason. It may be complete or truncated."""
    ends_turn: bool = False
    """Whether the reason is Claude's `end_turn`, with which an empty reply to a tool's result is valid."""

    def leave_out(self, what: str, name: object = "") -> None:
        """Note something that Responses cannot carry. `name` is the upstream's own word for it."""
        named = f"{what} `{printable(str(name), 40)}`" if name else what
        self.note(f"The upstream's answer held {named}, which Responses cannot carry and which was left out.")

    def note(self, notice: str) -> None:
        if notice not in self.notices and len(self.notices) < _MAX_NOTICES:
            self.notices.append(notice)


class AnswerDecoder(ABC):
    """Turns one answer into Responses events, and is given nothing more after its terminal event.

    The reader fills in ids, indexes and whatever else the events omit.
    """

    think_tags = ""
    """The `encrypted_content` that marks reasoning read from think tags, so that it is sent back in tags."""

    def __init__(self, envelopes: ReasoningEnvelopes) -> None:
        self.notes = DecoderNotes()
        self._envelopes = envelopes
        self._usage: Json = {}
        self._text: list[str] = []
        """The text of the message that is open. `_annotations` has the web pages that it cites."""
        self._annotations: list[Json] = []
        self._cited: set[tuple[str, int, int]] = set()

    @abstractmethod
    def event(self, data: Json) -> list[Json]:
        """Decode the data of one server-sent event."""

    @abstractmethod
    def document(self, data: Json) -> list[Json]:
        """Decode a whole answer that was not streamed."""

    @abstractmethod
    def end(self, saw_done: bool) -> list[Json]:
        """Finish at `[DONE]` or at the end of the body. A truncated answer gets no terminal event."""

    @abstractmethod
    def _counts(self) -> Json:
        """Return the upstream's usage as the Responses API counts it."""

    @property
    def usage(self) -> Json:
        """The upstream's own usage so far, with the Responses API's counts over it."""
        return self._usage | self._counts() if isinstance(self._usage, dict) else {}

    def _cite(self, citation: object) -> None:
        """Add a citation, given as a URL or an object with one. Some servers repeat them all in every chunk."""
        given = citation.get("url_citation") or citation if isinstance(citation, dict) else {"url": citation}
        url = given.get("url") or given.get("link")
        if not isinstance(url, str):
            self.notes.leave_out("a citation that names no web page")
            return
        start, end = token_count(given, "start_index"), token_count(given, "end_index")
        if (url, start, end) not in self._cited:
            self._cited.add((url, start, end))
            title, span = str(given.get("title") or url), {"start_index": start, "end_index": end}
            self._annotations.append({"type": "url_citation", "url": url, "title": title, **span})

    def _message_done(self) -> Json:
        """Return the event that closes the message, and start the next message."""
        item: Json = {"type": "message", "role": "assistant"}
        if self._annotations:
            item["content"] = [{"type": "output_text", "text": "".join(self._text), "annotations": self._annotations}]
        self._text, self._annotations = [], []
        return {"type": ITEM_DONE, "item": item}

    def _reasoning_done(self, preserved: Json) -> Json:
        """Return the event that closes a reasoning item, with what later requests must send back sealed in it."""
        item = {"type": "reasoning", "summary": [], "encrypted_content": self._envelopes.seal(preserved)}
        return {"type": ITEM_DONE, "item": item}

    def _calls_done(self, calls: list[StreamedCall]) -> list[Json]:
        """Return the calls' done events. The index keeps identical calls apart."""
        items = (
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments.text or "{}"}
            for call in calls
        )
        return [{"type": ITEM_DONE, "item": item, "output_index": index} for index, item in enumerate(items)]

    def _last_events(
        self, reason: StopReason, calls: list[StreamedCall], last: StreamedCall | None, advice: str = ""
    ) -> list[Json]:
        """Return the calls that may run, and the terminal event. `last` was in progress when the answer stopped."""
        ending = _ending_for(reason, self._counts() if self._usage else None, advice)
        if ending["type"] == "response.failed":
            return [ending]
        if reason.stop is StopKind.LIMIT:
            calls = [call for call in calls if not call.arguments.is_truncated]
            calls = [call for call in calls if call is not last or call.arguments.is_whole]
        elif not calls and _normalized(reason.given) in _CALLS:
            self.notes.note("The upstream said that the model had called a tool, but its list of calls was empty.")
        if self._annotations:
            self.notes.leave_out("citations that belong to no text")
        return [*self._calls_done(calls), ending]
