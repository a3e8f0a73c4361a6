"""Recover calls that a model wrote as text. Their markup is held back until they are confirmed or rejected."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from relaycore.core.answer import markup
from relaycore.core.answer.calls import DeclaredTools, parse_arguments, patch_in_command, serialize_arguments
from relaycore.core.answer.normalize import is_blank, item_text
from relaycore.core.answer.pipeline import AnswerContext, Stage, with_text
from relaycore.core.repair.rules.answers import CALL_IN_TEXT, LEAKED_DSML
from relaycore.core.repair.tools import DEFAULT_NAMESPACE
from relaycore.core.wire.events import ITEM_ADDED, ITEM_DONE, TEXT_DELTA, Answer, item_events
from relaycore.core.wire.item_types import CALL_TYPES
from relaycore.core.wire.items import Json, json_text
from relaycore.core.wire.items import message as message_item


class ProposedCalls(NamedTuple):
    """The calls with which an answer's text ends, before any of them has gone to the client."""

    calls: list[Json]
    answer: list[Json]
    """The answer's items, with the markup still in them."""
    is_alone: bool
    """Whether the answer, apart from thinking, is nothing but this markup."""
    bare_names: list[str]
    """The tools that are called in bare JSON."""

    def needs_no_confirmation(self, given: Json, sent: Json) -> bool:
        """Whether the calls need no confirmation, since the model said nothing else and had nothing to copy."""
        return self.is_alone and not markup.may_hold_markup(given, sent, self.bare_names)

    def is_confirmed_by(self, reply: Answer) -> bool:
        """Whether a reply is these same calls, in any order, and nothing else."""
        replied, proposed = list(map(_identity, _visible_items(reply.items))), list(map(_identity, self.calls))
        has_each_call = all(replied.count(call) == proposed.count(call) for call in proposed)
        return reply.ending == "completed" and len(replied) == len(proposed) and has_each_call


@dataclass
class _HeldMessage:
    held: list[Json]
    """The events held back, from where a call may be starting."""
    tail: list[str] = field(default_factory=list)
    """The text of the held deltas."""
    is_in_markup: bool = False
    mentions: int = 0

    @property
    def is_unsent(self) -> bool:
        return bool(self.held) and self.held[0]["type"] == ITEM_ADDED

    def release(self) -> list[Json]:
        events, self.held, self.tail = self.held, [], []
        return events


@dataclass
class _Candidate:
    """A closed item that ends in call markup. The calls count only if nothing else follows."""

    item: Json
    prose: str
    calls: list[markup.WrittenCall]
    message: _HeldMessage | None = None
    """The message's held events. It is None for reasoning, which is never held back or changed."""
    later: list[Json] = field(default_factory=list)


class RecoverCalls(Stage):
    """The last stage. If its `end` leaves a `proposal`, the rest of the answer waits for `settle`."""

    def __init__(
        self,
        context: AnswerContext,
        tools: DeclaredTools,
        forms: tuple[markup.CallSyntax, ...],
        text_of: Callable[[int], str],
    ) -> None:
        """`text_of` returns a message's text so far. With no `forms`, the stage only warns of DSML."""
        self._context, self._tools, self._text_of = context, tools, text_of
        self._forms, self._opener = forms, markup.opener_of(forms or (markup.DSML,))
        self._messages: dict[object, _HeldMessage] = {}
        self._candidate: _Candidate | None = None
        self._items: list[Json] = []
        self._is_holding = False
        self.proposal: ProposedCalls | None = None

    def allows_fast_path(self, text: str) -> bool:
        return not (self._is_holding or "<" in text or "[" in text or "{" in text)

    def take(self, event: Json) -> list[Json]:
        if event["type"] == ITEM_DONE:
            self._items.append(event["item"])
        events = self._take_later(self._candidate, event) if self._candidate else self._take(event)
        self._is_holding = bool(self._candidate) or any(message.held for message in self._messages.values())
        return events

    def _take(self, event: Json) -> list[Json]:
        kind, index = event["type"], event.get("output_index")
        if kind == ITEM_ADDED and event["item"]["type"] == "message":
            self._messages[index] = _HeldMessage([event])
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

    def _must_wait(self, message: _HeldMessage, index: int) -> bool:
        if message.is_in_markup or not self._forms:
            return message.is_in_markup
        tail = "".join(message.tail)
        if self._opener.search(tail):
            message.mentions += 1
            text = tail if message.is_unsent else self._text_of(index)
            has_opener = next(markup.openers_in(text, self._forms), None) is not None
            message.is_in_markup = has_opener or message.mentions > markup.MAX_OPENERS
        is_unsure = markup.may_end_in_opener(tail) or (message.is_unsent and not tail.strip())
        return message.is_in_markup or (is_unsure and len(message.tail) < markup.MAX_OPENERS)

    def _close(self, message: _HeldMessage, item: Json) -> list[Json]:
        is_one_text = [part["type"] for part in item["content"]] == ["output_text"]
        self._candidate = self._candidate_in(item, message) if is_one_text else None
        if self._candidate:
            return []
        text, tagged = item_text(item), tuple(form for form in self._forms if form is not markup.BARE_JSON)
        if markup.DSML_TAG.search(text) or (tagged and next(markup.openers_in(text, tagged), None) is not None):
            self._warn(text)
        return message.release()

    def _candidate_in(self, item: Json, message: _HeldMessage | None = None) -> _Candidate | None:
        if not self._forms or self._context.client.request.get("tool_choice") == "none":
            return None
        prose, found = markup.final_calls(item_text(item), self._forms)
        calls = [declared for call in found if (declared := self._declared(call))]
        return _Candidate(item, prose, calls, message) if found and len(calls) == len(found) else None

    def _declared(self, call: markup.WrittenCall) -> markup.WrittenCall | None:
        """Return the call if its tool is declared. A patch for an older Codex's shell tool goes to `apply_patch`."""
        if not self._tools.names.resolve(call.name) and (patch := patch_in_command(call.arguments)):
            call = call._replace(name="apply_patch", arguments={"input": patch})
        return call if self._tools.names.resolve(call.name) else None

    def _take_later(self, candidate: _Candidate, event: Json) -> list[Json]:
        candidate.later.append(event)
        is_message = event["type"] == ITEM_DONE and event["item"]["type"] == "message" and not is_blank(event["item"])
        if not (is_message or (event["type"] == TEXT_DELTA and event["delta"].strip())):
            return []
        self._candidate = None
        return self._as_text(candidate) + [new for later in candidate.later for new in self._take(later)]

    def end(self, status: str) -> list[Json]:
        visible = _visible_items(self._items)
        if not visible and (thoughts := [item for item in self._items if item_text(item).strip()]):
            self._candidate = self._candidate_in(thoughts[-1])
        if not (candidate := self._candidate):
            return []
        if status != "completed":
            return self.settle(is_meant=False)
        if not (new := self._new_calls(candidate)):
            return self.settle(is_meant=True)  # The calls were also sent properly, so just drop the markup.
        if visible and visible[-1] is not candidate.item:
            return self.settle(is_meant=False)
        # Servers drop earlier reasoning from prompts, so the confirmation request shows it as a message.
        thought = [] if candidate.message else [message_item("assistant", item_text(candidate.item))]
        self.proposal = ProposedCalls(
            calls=[self._item(call) for call in new],
            answer=[*self._items, *thought],
            is_alone=len(visible) == 1 and not candidate.prose.strip() and not _has_citations(candidate.item),
            bare_names=[call.name for call in new if call.is_bare],
        )
        return []

    def settle(self, is_meant: bool) -> list[Json]:
        """Return the events that were held back, with the markup as calls or as text."""
        candidate, self._candidate, self.proposal = self._candidate, None, None
        assert candidate
        if not is_meant:
            return self._as_text(candidate) + candidate.later
        is_dsml = markup.DSML_TAG.match(item_text(candidate.item), len(candidate.prose))
        self._context.counts[(LEAKED_DSML if is_dsml else CALL_IN_TEXT).name] += len(candidate.calls)
        events = _as_prose(candidate) + candidate.later
        for call in self._new_calls(candidate):
            events += item_events(self._item(call, is_counted=True), self._context.client.new_index())
        return events

    def _new_calls(self, candidate: _Candidate) -> list[markup.WrittenCall]:
        """Return the written calls that the server has not also sent as real calls."""
        made = [_identity(item) for item in self._items if item["type"] in CALL_TYPES]
        return [call for call in candidate.calls if _identity(self._item(call)) not in made]

    def _item(self, call: markup.WrittenCall, is_counted: bool = False) -> Json:
        arguments = dict(call.arguments)
        for name, value in call.arguments.items():
            if isinstance(value, markup.Untyped):
                arguments[name] = self._tools.typed_argument(call.name, name, str(value))
        new_id = self._context.client.new_id
        item = {"type": "function_call", "id": new_id("fc"), "call_id": new_id("call"), "status": "completed"}
        item |= {"name": call.name, "arguments": serialize_arguments(arguments)}
        return self._tools.repair(item, is_counted=is_counted, has_flat_name=True)

    def _as_text(self, candidate: _Candidate) -> list[Json]:
        self._warn(item_text(candidate.item))
        return candidate.message.release() if candidate.message else []

    def _warn(self, text: str) -> None:
        what = "DSML markup" if markup.DSML_TAG.search(text) else "the markup of a call"
        self._context.warnings.append(f"the answer holds {what}, which stays text")


def _as_prose(candidate: _Candidate) -> list[Json]:
    """Return the message's remaining events without the markup, or none if it held only markup."""
    message, prose = candidate.message, candidate.prose
    if not message or (message.is_unsent and not prose.strip()):
        return []
    unsent = prose[len(item_text(candidate.item).removesuffix("".join(message.tail))) :]
    events = []
    for event in message.held:
        if event["type"] != TEXT_DELTA:
            events.append(with_text(event, prose))
        elif unsent:
            events.append({**event, "delta": unsent})
            unsent = ""
    return events


def _visible_items(items: list[Json]) -> list[Json]:
    """Return all that an answer says or does, which leaves out its reasoning and its empty messages."""
    shown = (item for item in items if item["type"] != "reasoning")
    return [item for item in shown if item["type"] != "message" or not is_blank(item)]


def _has_citations(item: Json) -> bool:
    """Whether the item cites web results, which some upstreams fetch unseen and the model may have copied."""
    return any(part.get("annotations") for part in item.get("content") or ())


def _identity(call: Json) -> object:
    payload = item_text(call) or json_text(call.get("arguments"))
    namespace = call.get("namespace") or DEFAULT_NAMESPACE
    return call["type"], namespace, call.get("name"), parse_arguments(payload) or payload.strip()
