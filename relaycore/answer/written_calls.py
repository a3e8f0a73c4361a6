"""Calls that a model wrote as text: real calls where that is surely meant, else text and a warning."""

from collections.abc import Callable
from dataclasses import dataclass, field

from relaycore.answer import markup
from relaycore.answer.arguments import read, typed, written
from relaycore.answer.call_events import runnable
from relaycore.answer.draft import substance
from relaycore.answer.ledger import Ledger, is_blank
from relaycore.answer.mends import Mends
from relaycore.answer.quoting import MAX_MENTIONS, first_unquoted, is_announced_as_quotation
from relaycore.answer.stage import Stage, retold
from relaycore.answer.toolbox import Toolbox
from relaycore.repair.rules.answers import CALL_IN_TEXT, LEAKED_DSML
from relaycore.wire.events import ITEM_ADDED, ITEM_DONE, TEXT_DELTA, item_events
from relaycore.wire.items import CALL_TYPES, Json, is_from_model, json_text, text_of


@dataclass
class _Message:
    held: list[Json]
    """Its events, from where a call may be starting."""
    tail: list[str] = field(default_factory=list)
    """The text of the deltas among them."""
    is_in_markup: bool = False
    mentions: int = 0

    @property
    def is_unseen(self) -> bool:
        return bool(self.held) and self.held[0]["type"] == ITEM_ADDED

    def release(self) -> list[Json]:
        events, self.held, self.tail = self.held, [], []
        return events


@dataclass
class _Candidate:
    """A closed message that ends in calls, which count if it proves to be the answer's last word."""

    message: _Message
    prose: str
    calls: list[markup.WrittenCall]
    later: list[Json] = field(default_factory=list)


class RecoverCalls(Stage):
    def __init__(
        self,
        forms: tuple[markup.Form, ...],
        toolbox: Toolbox,
        mends: Mends,
        ledger: Ledger,
        text_of: Callable[[int], str],
    ) -> None:
        """`text_of` gives a message's text so far. With no `forms`, it only warns of DSML."""
        self._forms, self._opener = forms, markup.opener_of(forms or (markup.DSML,))
        self._toolbox, self._mends, self._ledger, self._text_of = toolbox, mends, ledger, text_of
        self._messages: dict[object, _Message] = {}
        self._candidate: _Candidate | None = None
        self._real_calls: list[Json] = []
        self._is_holding = False

    def lets_pass(self, text: str) -> bool:
        return not (self._is_holding or "<" in text or "[" in text)

    def take(self, event: Json) -> list[Json]:
        if event["type"] == ITEM_DONE and event["item"]["type"] in CALL_TYPES:
            self._real_calls.append(event["item"])
        events = self._take_later(self._candidate, event) if self._candidate else self._take(event)
        self._is_holding = bool(self._candidate) or any(message.held for message in self._messages.values())
        return events

    def _take(self, event: Json) -> list[Json]:
        kind, index = event["type"], event.get("output_index")
        if kind == ITEM_ADDED and event["item"]["type"] == "message":
            self._messages[index] = _Message([event])
            return []
        if not (message := self._messages.get(index)):
            return [event]
        message.held.append(event)
        if kind == ITEM_DONE:
            return self._close(self._messages.pop(index), event["item"])
        if kind == TEXT_DELTA:
            message.tail.append(event["delta"])
            return [] if self._must_wait(message, event["output_index"]) else message.release()
        text = event.get("text") or event.get("part", {}).get("text") or ""
        return [] if len(message.held) > 1 or self._opener.search(text) else message.release()

    def _must_wait(self, message: _Message, index: int) -> bool:
        if message.is_in_markup or not self._forms:
            return message.is_in_markup
        tail = "".join(message.tail)
        if self._opener.search(tail):
            message.mentions += 1
            text = tail if message.is_unseen else self._text_of(index)
            message.is_in_markup = message.mentions > MAX_MENTIONS or first_unquoted(self._opener, text) is not None
        is_unsure = markup.may_end_in_opener(tail) or (message.is_unseen and not tail.strip())
        return message.is_in_markup or (is_unsure and len(message.tail) < MAX_MENTIONS)

    def _close(self, message: _Message, item: Json) -> list[Json]:
        text = substance(item)
        start = first_unquoted(self._opener, text)
        is_one_text = [part["type"] for part in item["content"]] == ["output_text"]
        if start is not None and is_one_text and (calls := self._meant_calls(text, start)):
            self._candidate = _Candidate(message, text[:start], calls)
            return []
        if start is not None or markup.DSML_TAG.search(text):
            self._warn(text)
        return message.release()

    def _meant_calls(self, text: str, start: int) -> list[markup.WrittenCall]:
        calls = markup.calls_from(text, start, self._forms)
        if not calls or self._ledger.request.get("tool_choice") == "none":
            return []
        is_declared = all(self._toolbox.names.resolve(call.name) for call in calls)
        # DSML is made of special tokens, which a model does not use to give an example.
        is_example = not markup.DSML_TAG.match(text, start) and is_announced_as_quotation(text[:start])
        return calls if is_declared and not is_example and not self._is_in_request(text[start:]) else []

    def _is_in_request(self, block: str) -> bool:
        """A model that is asked to show a file or a page repeats whatever that holds."""
        items = [item for item in self._toolbox.outline.items if not is_from_model(item)]
        texts = (text_of(item.get("content") or item.get("output")) for item in items)
        plain = "".join(block.split())
        escaped = "".join(json_text(block.strip())[1:-1].split())
        return any(plain in (squeezed := "".join(text.split())) or escaped in squeezed for text in texts)

    def _take_later(self, candidate: _Candidate, event: Json) -> list[Json]:
        candidate.later.append(event)
        is_message = event["type"] == ITEM_DONE and event["item"]["type"] == "message" and not is_blank(event["item"])
        if not (is_message or (event["type"] == TEXT_DELTA and event["delta"].strip())):
            return []
        self._candidate = None
        return self._as_text(candidate) + [new for later in candidate.later for new in self._take(later)]

    def end(self, status: str) -> list[Json]:
        if not (candidate := self._candidate):
            return []
        made = [_essence(call) for call in self._real_calls]
        uncounted = Mends(self._mends.profile)
        # Some servers read the call, and leave its markup in the text as well.
        new = [call for call in candidate.calls if _essence(self._item(call, uncounted)) not in made]
        is_followed = any(
            event["type"] == ITEM_DONE and event["item"]["type"] in CALL_TYPES for event in candidate.later
        )
        if status != "completed" or (new and is_followed):
            return self._as_text(candidate) + candidate.later
        closing = candidate.message.held[-1]
        mend = LEAKED_DSML if markup.DSML_TAG.match(substance(closing["item"]), len(candidate.prose)) else CALL_IN_TEXT
        self._mends.counts[mend.name] += len(candidate.calls)
        events = _as_prose(candidate) + candidate.later
        for call in new:
            events += item_events(self._item(call, self._mends), self._ledger.new_index())
        return events

    def _item(self, call: markup.WrittenCall, mends: Mends) -> Json:
        tool = self._toolbox.names.resolve(call.name)
        properties = self._toolbox.schema(*tool[:2]).get("properties") if tool else None
        arguments = {
            name: typed(str(value), properties.get(name) if isinstance(properties, dict) else None, name)
            if isinstance(value, markup.Untyped)
            else value
            for name, value in call.arguments.items()
        }
        item = {"type": "function_call", "id": self._ledger.new_id("fc"), "call_id": self._ledger.new_id("call")}
        item |= {"status": "completed", "name": call.name, "arguments": written(arguments)}
        return runnable(item, self._toolbox, mends, has_flat_name=True)

    def _as_text(self, candidate: _Candidate) -> list[Json]:
        self._warn(substance(candidate.message.held[-1]["item"]))
        return candidate.message.release()

    def _warn(self, text: str) -> None:
        what = "DSML markup" if markup.DSML_TAG.search(text) else "the markup of a call"
        self._mends.warnings.append(f"the answer holds {what}, which stays text")


def _as_prose(candidate: _Candidate) -> list[Json]:
    """The message's remaining events, without the markup. If that is all that it has, there is no message."""
    message, prose = candidate.message, candidate.prose
    if message.is_unseen and not prose.strip():
        return []
    unsent = prose[len(substance(message.held[-1]["item"]).removesuffix("".join(message.tail))) :]
    events = []
    for event in message.held:
        if event["type"] != TEXT_DELTA:
            events.append(retold(event, prose))
        elif unsent:
            events.append({**event, "delta": unsent})
            unsent = ""
    return events


def _essence(call: Json) -> object:
    payload = substance(call) or json_text(call.get("arguments"))
    return call.get("namespace"), call.get("name"), read(payload) or payload.strip()
