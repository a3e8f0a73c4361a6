"""Decode a Chat Completions answer into Responses events."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from relaycore.core.dialects import decoding
from relaycore.core.dialects.calls import CallAssembler, CallPiece, StreamedCall
from relaycore.core.dialects.decoding import REASONING_DELTA, AnswerDecoder, StopKind, StopReason
from relaycore.core.wire.ciphertext import ReasoningEnvelopes
from relaycore.core.wire.events import TEXT_DELTA, token_count
from relaycore.core.wire.items import Json, as_text, json_text, parts_of, text_of
from relaycore.core.wire.text import printable
from relaycore.profiles import Profile

ENTRY_FIELDS = ("reasoning_details", "thinking_blocks")
"""The fields in which OpenRouter and LiteLLM list reasoning with its signatures."""
TEXT_KEY_OF_ENTRY = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking"}


class ReasoningEntries:
    """Reassembles the streamed list in one of `ENTRY_FIELDS`."""

    def __init__(self) -> None:
        self._entries: list[tuple[Json, list[str]]] = []
        self._latest: dict[tuple[object, object], tuple[Json, list[str]]] = {}
        """The latest entry of each type and index. A piece with no index continues the last of its type."""

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, piece: Json) -> str:
        """Add a piece, and return the text that is new in it."""
        name = TEXT_KEY_OF_ENTRY.get(piece.get("type") or "")
        text: str = (piece.get(name) or "") if name else ""
        entry, words = self._latest.get((piece.get("type"), piece.get("index")), ({}, []))
        if not (name and entry) or (text and entry.get("signature")):
            self._entries.append((dict(piece), [text] if text else []))
            for index in (None, piece.get("index") or 0):
                self._latest[piece.get("type"), index] = self._entries[-1]
            return text
        entry |= {key: value for key, value in piece.items() if value}
        if text and piece.get("signature") and text == "".join(words):
            return ""
        # MiniMax's pieces are cumulative. Elsewhere, the second piece may start with a very short first one by chance.
        is_known_to_repeat = str(entry.get("format")).startswith("MiniMax")
        if len(words) == 1 and text.startswith(words[0]) and (is_known_to_repeat or len(words[0].strip()) > 3):
            words[0], text = text, text[len(words[0]) :]
        elif text:
            words.append(text)
        return text

    def whole(self, shown: str) -> list[Json]:
        """Return the entries. Text equal to `shown`, which the reasoning item holds anyway, is stored as `True`."""
        entries = []
        for entry, words in self._entries:
            if text := "".join(words):
                entry = entry | {TEXT_KEY_OF_ENTRY[entry["type"]]: True if text == shown else text}
            entries.append(entry)
        return entries


REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
_OPAQUE_FIELDS = ("reasoning_opaque", "extra_content")
_CITATION_FIELDS = ("search_results", "citations", "annotations", "web_search")
_READ_FIELDS = {"content", "refusal", "tool_calls", "function_call", *ENTRY_FIELDS, *_OPAQUE_FIELDS, *_CITATION_FIELDS}
_BOOKKEEPING_FIELDS = {"provider_specific_fields", "metadata", "usage", "logprobs", "token_ids", "tokens", "extra"}
_CACHED_TOKEN_FIELDS = ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens", "cache_read_input_tokens")
_OUTPUT_FIELDS = ("content", "refusal", "tool_calls", "function_call", *REASONING_FIELDS, *ENTRY_FIELDS)


@dataclass
class _Choice:
    calls: CallAssembler
    reason: StopReason = field(default_factory=StopReason)
    has_deltas: bool = False


class ChatDecoder(AnswerDecoder):
    def __init__(self, envelopes: ReasoningEnvelopes, tools: Mapping[str, Json], profile: Profile) -> None:
        """`tools` maps the names of the request's tools to their definitions."""
        super().__init__(envelopes)
        self._tools, self._profile = tools, profile
        self.think_tags = envelopes.seal({"field": "think_tags"})
        self._choices: dict[str, _Choice] = {}
        """The choices by index. The one that began first is the answer."""
        self._open_type = ""
        """The delta type of the item that is open."""
        self._streamed: dict[str, list[str]] = {TEXT_DELTA: [], REASONING_DELTA: []}
        self._thought: list[str] = []
        """The text of the last reasoning item."""
        self._preserved: Json = {}
        """The reasoning fields and signatures that must be sent back with this answer in later requests."""
        self._sealed: Json = {}
        self._entries = {name: ReasoningEntries() for name in ENTRY_FIELDS}

    def event(self, data: Json) -> list[Json]:
        choices = data.get("choices") or []
        error = data if decoding.is_error(data) else next((one for one in choices if one.get("error")), None)
        if error:
            return [decoding.failed_event(error)]
        events = [decoding.created_event(data)] if choices and not self._choices else []
        self._read_citations(data)
        for choice in choices:
            self._take_choice(choice, events)
            self._usage = choice.get("usage") or self._usage
        self._usage = data.get("usage") or (data.get("x_groq") or {}).get("usage") or self._usage
        return events

    def document(self, data: Json) -> list[Json]:
        if not data.get("choices"):
            return [decoding.failed_event(data)]
        choices = [choice | {"index": index} for index, choice in enumerate(data["choices"])]
        return self.event(data | {"choices": choices}) + self.end(saw_done=True)

    def end(self, saw_done: bool) -> list[Json]:
        """End the answer. That waits until here, since usage may follow the finish reason, and a signature its call."""
        if not self._choices:
            return []
        calls, reason = self._calls_and_reason()
        if reason.stop is StopKind.ABSENT and not self._looks_whole(calls, saw_done):
            self.notes.lacks_only_ending = not calls and self._open_type == TEXT_DELTA
            return []
        events: list[Json] = []
        self._close(events, is_last=True)
        return events + self._last_events(reason, calls, calls[-1] if calls else None, self._advice(reason))

    def _calls_done(self, calls: list[StreamedCall]) -> list[Json]:
        """Return the calls' done events, after a reasoning item for any signatures that have not been sent yet."""
        if any(call.extra for call in calls):
            self._preserved["calls"] = [call.extra for call in calls]
        preserved, events = self._all_preserved(), super()._calls_done(calls)
        return events if preserved == self._sealed else [self._reasoning_done(preserved), *events]

    def _counts(self) -> Json:
        usage = self._usage
        prompt, total = token_count(usage, "prompt_tokens", "input_tokens"), token_count(usage, "total_tokens")
        # xAI and Gemini leave reasoning out of `completion_tokens`.
        output = max(token_count(usage, "completion_tokens", "output_tokens"), total - prompt)
        cached = token_count(usage, "prompt_tokens_details.cached_tokens", *_CACHED_TOKEN_FIELDS)
        reasoning = token_count(usage, "completion_tokens_details.reasoning_tokens", "reasoning_tokens")
        return decoding.make_usage(prompt, cached, output, reasoning)

    def _advice(self, reason: StopReason) -> str:
        """Return the sentence that tells the user how to accept an unknown finish reason."""
        if reason.stop not in (StopKind.UNKNOWN, StopKind.PENDING) or printable(reason.given, 80) != reason.given:
            return ""
        words = json_text([*self._profile.chat.stop_reasons, reason.given])
        return (
            f" If this server means a normal stop by that, add this line to the profile {self._profile.name}: "
            f"chat: {{stop_reasons: {words}}}"
        )

    def _looks_whole(self, calls: list[StreamedCall], saw_done: bool) -> bool:
        """Whether an answer with no finish reason is complete. After a call, some servers omit even `[DONE]`."""
        if saw_done:
            return not any(call.arguments.is_truncated for call in calls)
        return bool(calls) and all(call.arguments.is_whole and not self._awaits_arguments(call) for call in calls)

    def _awaits_arguments(self, call: StreamedCall) -> bool:
        """Whether `{}` is only a placeholder, which some servers send before the real arguments."""
        parameters = self._tools.get(call.name, {}).get("parameters") or {}
        return call.is_empty and bool(parameters.get("required"))

    def _calls_and_reason(self) -> tuple[list[StreamedCall], StopReason]:
        """Merge the choices, since some gateways put the text in one and the calls in the next."""
        first, *others = self._choices.values()
        calls, reason = first.calls.finished(), first.reason
        own = {call.content for call in calls} if others else set()
        for other in others:
            other_calls = other.calls.finished()
            if other_calls and not own:
                calls += other_calls
                # A normal finish reason on the first choice does not show that this choice's calls are complete.
                reason = max(reason, other.reason) if other.reason.stop or reason.stop > StopKind.GOOD else other.reason
            elif any(call.content not in own for call in other_calls):
                self.notes.leave_out("tool calls in a second choice")
        return calls, reason

    def _take_choice(self, given: Json, events: list[Json]) -> None:
        index = str(given.get("index") or 0)
        if index not in self._choices:
            self._choices[index] = _Choice(CallAssembler(self._tools))
        choice = self._choices[index]
        delta, message = given.get("delta") or {"content": given.get("text")}, given.get("message") or {}
        has_delta = any(map(delta.get, _OUTPUT_FIELDS))
        choice.has_deltas |= has_delta
        pieces = _pieces_in(delta)
        if choice is next(iter(self._choices.values())):
            self._read(delta, events)
            if message and (given.get("finish_reason") or not has_delta):
                self._read(self._unseen_part_of(message, choice.has_deltas), events)
            if pieces and not choice.calls and self._open_type == TEXT_DELTA:
                self._close(events)  # Codex shows a message's last line only then, and a call can take minutes.
        elif delta.get("content") or message.get("content"):
            self.notes.leave_out("text in a second choice")
        for piece in pieces:
            choice.calls.add(piece)
        if message:
            choice.calls.add_list(_pieces_in(message))
        native = given.get("native_finish_reason")
        if given.get("finish_reason") or native:
            reason = decoding.reason_of(given.get("finish_reason"), native, self._profile.chat.stop_reasons)
            choice.reason = max(choice.reason, reason)
            self.notes.has_ending |= choice.reason.stop > StopKind.PENDING
            self.notes.ends_turn |= "end_turn" in (native, given.get("finish_reason"))

    def _unseen_part_of(self, message: Json, follows_deltas: bool) -> Json:
        """Return a whole message without the text already streamed. Perplexity sends one beside its deltas."""
        unseen = dict(message)
        for name in ("content", "refusal", *REASONING_FIELDS):
            text = message.get(name)
            streamed = self._streamed[REASONING_DELTA if name in REASONING_FIELDS else TEXT_DELTA]
            if text and streamed:
                if follows_deltas or len(text) >= len(streamed):
                    streamed[:] = ["".join(streamed)]
                if isinstance(text, str) and len(streamed) == 1 and text.startswith(streamed[0]):
                    unseen[name] = text[len(streamed[0]) :]
                elif follows_deltas:
                    del unseen[name]
        for name, entries in self._entries.items():
            if follows_deltas and entries:
                unseen.pop(name, None)
        return unseen

    def _read(self, delta: Json, events: list[Json]) -> None:
        # Some servers send the same reasoning under several names.
        name = next((name for name in REASONING_FIELDS if delta.get(name) and isinstance(delta[name], str)), None)
        listed = ["".join(map(entries.add, delta[one])) for one, entries in self._entries.items() if delta.get(one)]
        if name:
            self._preserved.setdefault("field", name)
            self._emit_text(REASONING_DELTA, delta[name], events)
        elif listed and "field" not in self._preserved:
            self._emit_text(REASONING_DELTA, listed[0], events)
        for name, value in delta.items():
            if value and name in _OPAQUE_FIELDS:
                self._preserved[name] = value
            elif _is_content(value) and name not in _READ_FIELDS and name not in _BOOKKEEPING_FIELDS:
                self.notes.leave_out("the field", name)
        self._read_citations(delta)
        content = delta.get("content")
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict):
                self._read_part(part, events)
            else:
                self._emit_text(TEXT_DELTA, part, events)
        self._emit_text(TEXT_DELTA, delta.get("refusal"), events)

    def _read_part(self, part: Json, events: list[Json]) -> None:
        if part.get("type") == "thinking":
            thinking = part.get("thinking") or part.get("text")
            if text := "".join(text_of([one]) for one in parts_of(thinking)):
                self._preserved.setdefault("field", "thinking_part")
                self._emit_text(REASONING_DELTA, text, events)
        elif words := part.get("text") or part.get("refusal"):
            self._emit_text(TEXT_DELTA, words, events)
        elif part.get("type") not in (None, "text", "output_text", "refusal", "tool_use"):
            self.notes.leave_out("content of type", part["type"])
        self._read_citations(part)

    def _read_citations(self, holder: Json) -> None:
        for name in _CITATION_FIELDS:
            if citations := holder.get(name):
                for citation in citations if isinstance(citations, list) else [citations]:
                    self._cite(citation)

    def _emit_text(self, kind: str, text: str | None, events: list[Json]) -> None:
        if not text:
            return
        if kind != self._open_type:
            self._close(events)
            self._open_type = kind
            if kind == REASONING_DELTA:
                self._thought.clear()
        (self._thought if kind == REASONING_DELTA else self._text).append(text)
        self._streamed[kind].append(text)
        events.append({"type": kind, "delta": text})

    def _close(self, events: list[Json], is_last: bool = False) -> None:
        if self._open_type == REASONING_DELTA:
            # The signature lists grow with the answer, so only the first and last reasoning items carry them.
            is_first = len(self._thought) == len(self._streamed[REASONING_DELTA])
            self._sealed = self._all_preserved() if is_last or is_first else dict(self._preserved)
            events.append(self._reasoning_done(self._sealed))
        elif self._open_type == TEXT_DELTA:
            events.append(self._message_done())
        self._open_type = ""

    def _all_preserved(self) -> Json:
        lists = {name: entries.whole("".join(self._thought)) for name, entries in self._entries.items() if entries}
        return self._preserved | lists


def _is_content(value: object) -> bool:
    """Whether an unknown field holds content. A single word or number is only a label."""
    return isinstance(value, list | dict) and any(value.values() if isinstance(value, dict) else value)


def _pieces_in(delta: Json) -> list[CallPiece]:
    calls = delta.get("tool_calls") or ([{"function": delta["function_call"]}] if delta.get("function_call") else [])
    if not calls and isinstance(content := delta.get("content"), list):
        calls = [part for part in content if isinstance(part, dict) and part.get("type") == "tool_use"]
    pieces = []
    for call in [calls] if isinstance(calls, dict) else calls:
        function = call.get("function") or call
        index = None if call.get("index") is None else str(call["index"])
        arguments = as_text(function.get("arguments", function.get("input")))
        call_id, name = str(call.get("id") or ""), function.get("name") or ""
        pieces.append(CallPiece(index, call_id, name, arguments, call.get("extra_content")))
    return pieces
