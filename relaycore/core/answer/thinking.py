"""Move thinking that a model wrote in tags out of its message and into a reasoning item."""

import re
from dataclasses import dataclass

from relaycore.core.answer.markup import SUFFIX, outside_fences
from relaycore.core.answer.normalize import is_blank
from relaycore.core.answer.pipeline import AnswerContext, Stage, with_text
from relaycore.core.repair.rules.answers import THINKING_IN_TEXT
from relaycore.core.wire.events import ITEM_ADDED, ITEM_DONE, TEXT, TEXT_DELTA, THOUGHT, TextField, item_events
from relaycore.core.wire.item_types import is_from_model
from relaycore.core.wire.items import Json, input_items, text_of

_TAGS = ("<think>", "<thinking>", "<mm:think>", "<seed:think>", "[THINK]", "◁think▷")
_OPENER = re.compile(rf"\s*(<think{SUFFIX}>|{'|'.join(map(re.escape, _TAGS))})")
_UNFINISHED_OPENER = re.compile(r"<think:\w{0,32}")
_MAX_WAITING = 200
_LONE_CLOSER = re.compile(r"""^</think>\r?\n|(?<![`"'])</think:\w{1,32}>""", re.MULTILINE)


def _closer_of(opener: str) -> str:
    return f"{opener[0]}/{opener[1:]}"


def _closer_in(text: str, closer: str, start: int = 0) -> re.Match[str] | None:
    """Find the closing tag. One between quotes is only a mention, and is skipped."""
    return re.compile(f"(?<![`\"']){re.escape(closer)}|{re.escape(closer)}(?=[^`\"'])").search(text, start)


class _ItemWriter:
    """Streams an item that has a single text, and opens it at the first word."""

    def __init__(self, item: Json, index: int, field: TextField) -> None:
        self.item, self._index, self._field = item, index, field
        self._place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        self.pieces: list[str] = []

    def write(self, text: str) -> list[Json]:
        if not (text := text if self.pieces else text.lstrip("\r\n ")):
            return []
        opening = [] if self.pieces else item_events(self._with(self.item, ""), self._index)[:2]
        self.pieces.append(text)
        return [*opening, self._field.event("delta", self._place, text)]

    def close(self, item: Json, text: str) -> list[Json]:
        events = item_events(self._with(item, text), self._index)
        if not self.pieces:
            return events if text.strip() or len(item["content"]) > 1 else []
        written = "".join(self.pieces)
        rest = self.write(text[len(written) :]) if text.startswith(written) else []
        return [*rest, *events[3:]]

    def _with(self, item: Json, text: str) -> Json:
        first, *others = item["content"] or [{}]
        return {**item, "content": [{**self._field.part(""), **first, "text": text}, *others]}


@dataclass
class _ThinkingMessage:
    held: list[Json]
    """The events held back until it is clear whether the message begins with a tag."""
    text: str = ""
    """The text that has not been sent yet."""
    closer: str = ""
    thought: _ItemWriter | None = None
    """Writes the reasoning item while the tag is open."""
    answer: _ItemWriter | None = None
    """Writes the rest of the message, if it began with a tag."""


class SeparateThinking(Stage):
    def __init__(self, context: AnswerContext, mark: str) -> None:
        """`mark`, if any, becomes the reasoning's `encrypted_content`, and tells a dialect to send it back in tags."""
        self._context, self._mark = context, mark
        self._messages: dict[object, _ThinkingMessage] = {}
        self._is_plain = True
        self._has_reasoning = False
        """Whether the upstream has sent reasoning in its own field."""

    def without_thinking(self, text: str) -> str:
        parts = self._split(text)
        return parts[1] if parts else text

    def _split(self, text: str) -> tuple[str, str] | None:
        """Split a text into the thought and what follows it."""
        if opener := _OPENER.match(text):
            text = text[opener.end() :]
            closer = _closer_in(text + " ", _closer_of(opener[1]))
        else:
            closer = self._lone_closer(text)
        return (text[: closer.start()].strip(), text[closer.end() :].lstrip("\r\n ")) if closer else None

    def _lone_closer(self, text: str) -> re.Match[str] | None:
        """Find a closing think tag whose opening tag was in the prompt's template, unless it may be answer text."""
        if self._has_reasoning or "</think" not in text or "<think" in text:
            return None
        closer = next(outside_fences(_LONE_CLOSER, text), None)
        if not closer or not text[closer.end() :].strip():
            return None
        shown = (item for item in input_items(self._context.client.request) if not is_from_model(item))
        is_copied = any(closer[0].strip() in text_of(item.get("content") or item.get("output")) for item in shown)
        return None if is_copied else closer

    def allows_fast_path(self, text: str) -> bool:
        return self._is_plain

    def take(self, event: Json) -> list[Json]:
        kind, index = event["type"], event.get("output_index")
        if kind == ITEM_ADDED and event["item"]["type"] == "message":
            self._messages[index] = _ThinkingMessage([event])
            return []
        if not (message := self._messages.get(index)):
            self._is_plain = True
            self._has_reasoning = self._has_reasoning or _is_reasoning(event)
            return [event]
        if kind == ITEM_DONE:
            return self._close(self._messages.pop(index), event)
        is_text = kind == TEXT_DELTA and not event["content_index"]
        if message.answer:
            events = self._write(message, message.answer, event["delta"]) if is_text else []
        elif message.held:
            message.held.append(event)
            events = self._begin(message, event["delta"]) if is_text else []
        else:
            parts = self._split(event.get("text") or event.get("part", {}).get("text") or "")
            events = [with_text(event, parts[1]) if parts else event]
        self._is_plain = not (message.held or message.answer)
        return events

    def _begin(self, message: _ThinkingMessage, text: str) -> list[Json]:
        message.text = (message.text + text).lstrip()
        if opener := _OPENER.match(message.text):
            opening, message.held = message.held[0], []
            message.closer, message.thought = _closer_of(opener[1]), self._new_thought()
            message.answer = _ItemWriter({**opening["item"], "content": []}, opening["output_index"], TEXT)
            text, message.text = message.text[opener.end() :], ""
            return self._write(message, message.answer, text)
        if any(tag.startswith(message.text) for tag in _TAGS) or _UNFINISHED_OPENER.fullmatch(message.text):
            return []
        events, message.held = message.held, []
        return events

    def _write(self, message: _ThinkingMessage, answer: _ItemWriter, text: str) -> list[Json]:
        if not (thought := message.thought):
            return answer.write(text)
        message.text += text
        last = thought.pieces[-1][-1] if thought.pieces else " "
        if closer := _closer_in(last + message.text, message.closer, start=1):
            message.thought = None
            whole = ("".join(thought.pieces) + message.text[: closer.start() - 1]).strip()
            return thought.close(thought.item, whole) + answer.write(message.text[closer.end() - 1 :])
        # Hold back what may be the start of the closing tag, and the white space before it.
        safe = message.text[: -len(message.closer)]
        safe = safe.rstrip() if len(safe) < _MAX_WAITING else safe
        message.text = message.text[len(safe) :]
        return thought.write(safe)

    def _close(self, message: _ThinkingMessage, closing: Json) -> list[Json]:
        item = closing["item"]
        text = (item["content"] or [{}])[0].get("text") or ""
        parts = self._split(text)
        if not parts and item.get("status") == "incomplete" and (opener := _OPENER.match(text)):
            parts = text[opener.end() :].strip(), ""
        if parts:
            self._context.use(THINKING_IN_TEXT)
        elif not message.answer:
            return [*message.held, closing]
        # A tag that is never closed may have been the answer's first word, so the message keeps all its text.
        thinking, rest = parts or ("".join(message.thought.pieces if message.thought else ()), text)
        thought = message.thought if message.answer else self._new_thought()
        events = thought.close(thought.item, thinking) if thought else []
        if not (message.held or message.answer):
            return [*events, with_text(closing, rest)]
        return events + (message.answer or _ItemWriter(item, closing["output_index"], TEXT)).close(item, rest)

    def _new_thought(self) -> _ItemWriter:
        item: Json = {"type": "reasoning", "id": self._context.client.new_id("rs"), "summary": [], "content": []}
        envelope = {"encrypted_content": self._mark} if self._mark else {}
        return _ItemWriter(item | envelope, self._context.client.new_index(), THOUGHT)


def _is_reasoning(event: Json) -> bool:
    if event["type"] == ITEM_DONE:
        return event["item"]["type"] == "reasoning" and not is_blank(event["item"])
    return event["type"].startswith("response.reasoning") and bool(event.get("delta", "").strip())
