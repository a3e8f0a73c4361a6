"""A Chat Completions answer, as Responses events."""

from relaycore.dialects import answers
from relaycore.dialects.answers import REASONING, TEXT, count
from relaycore.dialects.chat_pieces import ENTRY_FIELDS, Calls, Entries
from relaycore.wire.items import Json, parts_of, text_of
from relaycore.wire.signatures import Signer

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
_OPAQUE_FIELDS = ("reasoning_opaque", "extra_content")
_AT_THE_LIMIT = {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
_FILTERED = {"content_filter", "sensitive", "refusal", "safety", "prohibited_content", "recitation"}
_BROKEN_OFF = {"error", "network_error", "insufficient_system_resource", "abort", "malformed_function_call"}
_UNFINISHED = _AT_THE_LIMIT | _FILTERED | _BROKEN_OFF


class ChatDecoder:
    def __init__(self, signer: Signer) -> None:
        self._signer = signer
        self.think_tags = signer.seal({"field": "think_tags"})
        self._has_begun = self._has_ended = self._has_deltas = False
        self._index = 0
        self._open = ""
        """The type of the deltas of the item that is open."""
        self._thought: list[str] = []
        self._kept: Json = {}
        """What must go back with this answer."""
        self._sealed: Json = {}
        self._calls = Calls()
        self._entries = {name: Entries() for name in ENTRY_FIELDS}
        self._reason = ""
        self._usage: Json = {}

    def event(self, data: Json) -> list[Json]:
        if self._has_ended:
            return []
        choice = self._choice_in(data.get("choices") or [])
        if data.get("error") or choice.get("error") or "error" in (data.get("type"), data.get("object")):
            self._has_ended = True
            return [answers.failed(choice if choice.get("error") else data)]
        events: list[Json] = []
        if choice and not self._has_begun:
            self._has_begun = True
            events.append(answers.created(data))
        if delta := choice.get("delta"):
            self._has_deltas = True
            self._read(delta, events, is_piece=True)
        elif choice.get("message") and not self._has_deltas:
            self._read(choice["message"], events, is_piece=False)
        if (reason := choice.get("finish_reason")) and self._reason not in _UNFINISHED:
            # OpenRouter calls a cut call `tool_calls`, and gives the true reason beside it.
            native = str(choice.get("native_finish_reason")).lower()
            self._reason = native if native in _AT_THE_LIMIT else str(reason).lower()
        self._usage = data.get("usage") or choice.get("usage") or (data.get("x_groq") or {}).get("usage") or self._usage
        return events

    def document(self, data: Json) -> list[Json]:
        if not data.get("choices"):
            self._has_ended = True
            return [answers.failed(data)]
        events = self.event(data)
        # Some gateways put an answer's text in one choice and its calls in the next.
        for other in [] if self._calls.all else data["choices"][1:]:
            for call in (other.get("message") or {}).get("tool_calls") or ():
                self._calls.add(call, stands_alone=True)
        return events + self.end(saw_done=True)

    def end(self, saw_done: bool) -> list[Json]:
        """Usage may follow the finish reason, and a signature its call, so the answer ends only here."""
        calls = self._calls.all
        if self._has_ended or not self._has_begun or not (self._reason or self._looks_whole(saw_done)):
            return []
        self._has_ended = True
        ending = self._ending()
        events: list[Json] = []
        self._close(events)
        if ending["type"] == "response.failed":
            return [*events, ending]
        if ending["type"] == "response.incomplete":
            calls = [call for call in calls if call.is_whole or (call is not calls[-1] and not call.pieces)]
        if any(call.extra for call in calls):
            self._kept["calls"] = [call.extra for call in calls]
        if self._to_keep() != self._sealed:
            events.append(answers.reasoning_done(self._signer.seal(self._to_keep())))
        return [*events, *answers.calls_done((call.id, call.name, call.arguments) for call in calls), ending]

    def _looks_whole(self, saw_done: bool) -> bool:
        """Some servers give no finish reason, and some after a call not even `[DONE]`."""
        calls = self._calls.all
        if saw_done:
            return all(call.is_whole or not call.pieces for call in calls)
        return bool(calls) and all(call.is_whole for call in calls)

    def _choice_in(self, choices: list[Json]) -> Json:
        """Of several answers, the one that began first."""
        for choice in choices:
            if not self._has_begun:
                self._index = choice.get("index") or 0
            if (choice.get("index") or 0) == self._index:
                return choice
        return {}

    def _read(self, delta: Json, events: list[Json], is_piece: bool) -> None:
        # Some servers send the same reasoning under several names.
        name = next((name for name in REASONING_FIELDS if delta.get(name) and isinstance(delta[name], str)), None)
        listed = ["".join(map(entries.add, delta[one])) for one, entries in self._entries.items() if delta.get(one)]
        if name:
            self._kept.setdefault("field", name)
            self._say(REASONING, delta[name], events)
        elif listed and "field" not in self._kept:
            self._say(REASONING, listed[0], events)
        for name in _OPAQUE_FIELDS:
            if delta.get(name):
                self._kept[name] = delta[name]
        content = delta.get("content")
        for part in content if isinstance(content, list) else [{"text": content}]:
            if part.get("type") == "thinking":
                thinking = part.get("thinking") or part.get("text")
                if text := "".join(text_of([one]) for one in parts_of(thinking)):
                    self._kept.setdefault("field", "thinking_part")
                    self._say(REASONING, text, events)
            else:
                self._say(TEXT, part.get("text") or part.get("refusal"), events)
        self._say(TEXT, delta.get("refusal"), events)
        pieces = delta.get("tool_calls") or (
            [{"function": delta["function_call"]}] if delta.get("function_call") else []
        )
        if pieces and not self._calls.all and self._open == TEXT:
            self._close(events)  # Codex shows a message's last line only then, and a call can take minutes.
        for piece in pieces:
            self._calls.add(piece, stands_alone=not is_piece)

    def _say(self, kind: str, text: str | None, events: list[Json]) -> None:
        if not text:
            return
        if kind != self._open:
            self._close(events)
            self._open = kind
            if kind == REASONING:
                self._thought.clear()
        if kind == REASONING:
            self._thought.append(text)
        events.append({"type": kind, "delta": text})

    def _close(self, events: list[Json]) -> None:
        if self._open == REASONING:
            self._sealed = self._to_keep()
            events.append(answers.reasoning_done(self._signer.seal(self._sealed)))
        elif self._open == TEXT:
            events.append(answers.message_done())
        self._open = ""

    def _to_keep(self) -> Json:
        lists = {name: entries.whole("".join(self._thought)) for name, entries in self._entries.items()}
        return self._kept | {name: entries for name, entries in lists.items() if entries}

    def _ending(self) -> Json:
        counted = _usage(self._usage) if self._usage else None
        if self._reason in _AT_THE_LIMIT:
            return answers.at_the_limit(counted)
        if self._reason in _FILTERED:
            return answers.filtered(self._reason, counted)
        if self._reason in _BROKEN_OFF:
            return answers.broken_off(self._reason, counted)
        return answers.ending("completed", counted)


def _usage(given: Json) -> Json:
    prompt = count(given, "prompt_tokens", "input_tokens")
    # xAI and Gemini leave reasoning out of `completion_tokens`.
    output = max(count(given, "completion_tokens", "output_tokens"), count(given, "total_tokens") - prompt)
    cached = count(
        given,
        *("prompt_tokens_details.cached_tokens", "prompt_cache_hit_tokens", "cached_tokens"),
        *("num_cached_tokens", "cache_read_input_tokens"),
    )
    reasoning = count(given, "completion_tokens_details.reasoning_tokens", "reasoning_tokens")
    return answers.usage(prompt, cached, output, reasoning)
