"""Encode a request for Chat Completions."""

from itertools import islice, takewhile

from relaycore.core.dialects import dialect
from relaycore.core.dialects.chat_answer import ENTRY_FIELDS, REASONING_FIELDS, TEXT_KEY_OF_ENTRY, ChatDecoder
from relaycore.core.dialects.dialect import Encoded, PositionedMessage, RequestSettings, cannot_carry
from relaycore.core.repair import Repaired, Target
from relaycore.core.repair.rules import protocols
from relaycore.core.wire.ciphertext import ReasoningEnvelopes
from relaycore.core.wire.item_types import is_from_model, type_of
from relaycore.core.wire.items import Json, content_or_summary, is_text_part, parts_of, text_of, without, without_nulls
from relaycore.profiles import Profile

_UNCHANGED_FIELDS = ("model", "stream", "temperature", "top_p", "moderation", "prompt_cache_options")
_RENAMED = {"reasoning_effort": "reasoning.effort", "response_format": "text.format", "verbosity": "text.verbosity"}
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatDialect(dialect.TranslatingDialect):
    path, renamed = "/chat/completions", _RENAMED

    def encode(self, repaired: Repaired, target: Target, earlier: Encoded | None = None) -> Encoded:
        settings = RequestSettings(repaired.body, "chat")
        fields = settings.finish(_fields(settings, target.profile))
        return _ChatHistory(repaired.body, target, earlier).encode(fields, repaired.body.get("instructions"))

    def decoder(self, repaired: Repaired, target: Target) -> ChatDecoder:
        tools = {tool.get("name"): tool for tool in repaired.body.get("tools") or ()}
        return ChatDecoder(ReasoningEnvelopes(target.origin, "chat", target.model), tools, target.profile)

    def _locate(self, items: list[Json], steps: list[str]) -> tuple[int, list[str]]:
        kind, skipped = "message", 0
        if steps[:1] == ["tool_calls"]:
            skipped = int(steps[1]) if steps[1:] and steps[1].isdecimal() else 0
            kind, steps = "function_call", steps[2:]
        elif steps and steps[0] in (*REASONING_FIELDS, *ENTRY_FIELDS):
            kind = "reasoning"
        found = [index for index, item in enumerate(items) if type_of(item) == kind]
        return found[skipped] if skipped < len(found) else 0, steps


def _fields(settings: RequestSettings, profile: Profile) -> Json:
    fields = settings.take_all(*_UNCHANGED_FIELDS)
    settings.take("instructions")  # They become the first message.
    limit = "max_completion_tokens" if protocols.CompletionTokens.is_on(profile) else "max_tokens"
    fields[limit] = settings.take("max_output_tokens")
    fields["reasoning_effort"] = settings.take("reasoning.effort")
    fields["verbosity"] = settings.take("text.verbosity")
    fields["response_format"] = _response_format(settings.take("text.format"))
    # `store: true` would mean something else here: keeping the answer for training and evaluation.
    if settings.take("store") is False and not protocols.NoStoreField.is_on(profile):
        fields["store"] = False
    if fields["stream"] and not protocols.NoStreamOptions.is_on(profile):
        fields["stream_options"] = {"include_usage": True}
    choice, is_parallel = settings.take("tool_choice"), settings.take("parallel_tool_calls")
    if tools := settings.tools():
        fields["tools"] = [{"type": "function", "function": _function(tool)} for tool in tools]
        # Defaults are omitted, since some servers refuse them.
        fields["tool_choice"] = None if choice == "auto" else _tool_choice(choice)
        fields["parallel_tool_calls"] = False if is_parallel is False else None
    return fields


def _function(tool: Json) -> Json:
    function = without_nulls(without(tool, "type", "strict"))
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return function | {"strict": True} if tool.get("strict") else function


def _tool_choice(choice: Json | str | None) -> Json | str | None:
    if not isinstance(choice, dict):
        return choice
    if choice["type"] != "function":
        raise cannot_carry("chat", f"a tool_choice of type {choice['type']}", "tool_choice")
    return {"type": "function", "function": {"name": choice.get("name")}}


def _response_format(wanted: object) -> object:
    if not isinstance(wanted, dict) or wanted.get("type") not in ("text", "json_schema"):
        return wanted
    return None if wanted["type"] == "text" else {"type": "json_schema", "json_schema": without(wanted, "type")}


class _ChatHistory(dialect.HistoryEncoder):
    def __init__(self, body: Json, target: Target, earlier: Encoded | None) -> None:
        super().__init__("chat", body, target, earlier)
        profile, self._instructions = target.profile, body.get("instructions")
        self._default_field = "reasoning" if protocols.RenamedReasoning.is_on(profile) else profile.chat.reasoning_field
        self._signs_calls = protocols.UnsignedCall.is_on(profile)

    def _messages(self, start: int) -> list[PositionedMessage]:
        messages: list[PositionedMessage] = []
        if start == dialect.BEFORE_ITEMS and self._instructions:
            messages.append((start, {"role": "system", "content": self._instructions}))
        start, takes_marks = max(start, 0), self._upstream_mark is not None
        for position, run in self._runs(start):
            if is_from_model(run[0]):
                messages.append((position, self._assistant_message(run)))
            else:
                messages += [(at, _message(item, takes_marks)) for at, item in enumerate(run, position)]
        if self._mark:
            is_opening = all(item.get("role") == "system" for item in islice(self._items, start))
            _add_marks(messages, self._mark, is_opening)
        return messages

    def _assistant_message(self, items: list[Json]) -> Json:
        """Merge reasoning, text and calls into one message. Otherwise the model learns to stop after its text."""
        texts: list[str] = []
        calls: list[Json] = []
        thoughts: list[str] = []
        preserved: Json = {}
        signatures: list[Json | None] = []
        field = self._default_field
        for item in items:
            if (kind := type_of(item)) == "function_call":
                function = {"name": item["name"], "arguments": item.get("arguments") or "{}"}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                calls.append(without_nulls(call | {"extra_content": signatures.pop(0) if signatures else None}))
            elif kind == "reasoning":
                if thought := content_or_summary(item):
                    thoughts.append(thought)
                if (envelope := self._envelopes.open(item)) is not None:
                    field, signatures = envelope.get("field", "" if thought else field), envelope.get("calls", [])
                    preserved |= _with_text(without(envelope, "field", "calls"), thoughts[-1] if thoughts else "")
            elif kind == "message":
                if not all(map(is_text_part, parts_of(item.get("content")))):
                    raise cannot_carry("chat", "anything but text in an assistant's message", "input")
                texts.append(text_of(item.get("content")))
            else:
                raise cannot_carry("chat", f"an item of type {kind}", "input")
        text = "\n\n".join(filter(None, texts))
        answer = {"role": "assistant", "content": text or (None if calls else ""), **preserved}
        if thoughts:
            answer |= _with_reasoning(field, "".join(thoughts), text)
        if calls and self._signs_calls:
            calls[0].setdefault("extra_content", _UNSIGNED)
        return answer | {"tool_calls": calls} if calls else answer


def _with_text(preserved: Json, thought: str) -> Json:
    for field in ENTRY_FIELDS:
        for entry in preserved.get(field, ()):
            entry |= {name: thought for name in TEXT_KEY_OF_ENTRY.values() if entry.get(name) is True}
    return preserved


def _with_reasoning(field: str, thought: str, text: str) -> Json:
    """Return the message fields that carry reasoning. `field` is empty if one of `ENTRY_FIELDS` carries it."""
    if field == "think_tags":
        return {"content": f"<think>{thought}</think>{text}"}
    if field == "thinking_part":
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
        return {"content": [thinking, {"type": "text", "text": text}] if text else [thinking]}
    return {field: thought} if field else {}


def _add_marks(messages: list[PositionedMessage], mark: Json, is_opening: bool) -> None:
    """Put cache marks on the instructions and on the last messages of this request and the previous one.

    String content becomes parts even where it gets no mark, so that only the marks change between turns.
    """
    instructions = list(takewhile(lambda at: messages[at][1]["role"] == "system", range(len(messages))))
    marked = {*(instructions[-1:] if is_opening else ()), *dialect.request_ends(messages)}
    for at, (_, message) in enumerate(messages):
        content = message["content"]
        if message["role"] != "assistant" and isinstance(content, str) and content.strip():
            message["content"] = content = [{"type": "text", "text": content}]
        if at in marked and isinstance(content, list):  # Blank text cannot be marked.
            message["content"] = dialect.with_mark(content, mark)


def _message(item: Json, takes_marks: bool) -> Json:
    kind = type_of(item)
    if kind == "function_call_output":
        content = _content(item.get("output"), takes_marks)
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
    if kind != "message":
        raise cannot_carry("chat", f"an item of type {kind}", "input")
    return {"role": item["role"], "content": _content(item.get("content"), takes_marks)}


def _content(content: str | list[Json | None] | None, takes_marks: bool) -> str | list[Json]:
    """Convert content. Pure text becomes one string, which every server accepts."""
    parts = parts_of(content)
    if takes_marks and dialect.own_mark(*parts):
        return [_part(part) | dialect.own_mark(part) for part in parts]
    return text_of(content) if all(map(is_text_part, parts)) else list(map(_part, parts))


def _part(part: Json) -> Json:
    if is_text_part(part):
        return {"type": "text", "text": part["text"] or ""}
    if part.get("type") == "input_image" and part.get("image_url"):
        detail = part.get("detail") if part.get("detail") in ("low", "high", "original") else None
        return {"type": "image_url", "image_url": without_nulls({"url": part["image_url"], "detail": detail})}
    if part.get("type") == "input_file" and not part.get("file_url"):
        file = without_nulls({name: part.get(name) for name in ("filename", "file_data", "file_id")})
        return {"type": "file", "file": file}
    raise cannot_carry("chat", f"this part of type {part.get('type')}", "input")
