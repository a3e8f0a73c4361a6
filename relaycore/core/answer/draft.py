"""Build one output item from the versions of it that a stream gives, which may disagree."""

import re
from functools import reduce

from relaycore.core.answer.normalize import FIELDS_WITH_PARTS, item_text, text_in, with_fields
from relaycore.core.answer.pipeline import AnswerContext
from relaycore.core.answer.required_fields import complete_item, complete_part
from relaycore.core.repair.rules.answers import FULLEST_ITEM, MISSING_EVENT, REPEATED_EVENT
from relaycore.core.wire.events import FIELD_OF_CALL, FIELD_OF_PART, ITEM_ADDED, ITEM_DONE, TextField, item_events
from relaycore.core.wire.items import Json, is_json_object, json_or_none, without
from relaycore.core.wire.sse import BrokenStream

MAX_ITEMS = 1000
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_NO_OPEN_STRING = re.compile(rf'(?:[^"]++|{_STRING.pattern})*+', re.DOTALL)


def most_complete(stated: str, other: str) -> str:
    """Return `stated`, unless `other` continues it with more than a repetition of its end."""
    rest = other.removeprefix(stated)
    if not stated or (other.startswith(stated) and rest.strip() and not stated.endswith(rest)):
        return other
    return stated


def is_truncated_json(arguments: str) -> bool:
    """Whether the JSON stops inside a string, a list or an object."""
    if not arguments.lstrip().startswith(("{", "[", '"')) or json_or_none(arguments) is not None:
        return False
    if not _NO_OPEN_STRING.fullmatch(arguments):
        return True
    structure = _STRING.sub("", arguments)
    return sum(map(structure.count, "{[")) > sum(map(structure.count, "}]"))


def most_complete_arguments(versions: list[str]) -> str:
    """Return the first version that is a complete object. `{}` comes last, as servers use it as a placeholder."""
    filled = [text for text in dict.fromkeys(versions) if text.strip() and json_or_none(text) != {}]
    if len(filled) < 2:
        return next((text for text in (*filled, *versions) if text.strip()), "")
    objects = [text for text in filled if is_json_object(text)]
    return objects[0] if objects else min(filled, key=is_truncated_json)


def may_be_same(one: str, other: str) -> bool:
    """Whether two strings can be the same text or arguments, if either may be truncated."""
    one, other = one.strip(), other.strip()
    if one.startswith(other) or other.startswith(one) or "{}" in (one, other):
        return True
    return one.startswith("{") and (value := json_or_none(one)) is not None and value == json_or_none(other)


_SURELY_CUMULATIVE = 24
"""If four deltas each repeat the previous one and reach this length, they are cumulative."""


class TextPart:
    """One streaming text of an item: a content part, or a call's arguments."""

    def __init__(self, field: TextField, place: Json, upstream_index: object, context: AnswerContext) -> None:
        self.field, self.place, self.upstream_index, self._context = field, place, upstream_index, context
        self.pieces: list[str] = []
        """The deltas that have been passed on."""
        self.stated: Json = {}
        """The part as its done events have it."""
        self.has_text_done = self.has_part_done = False
        self._is_cumulative = False
        self._held: list[Json] = []
        """Deltas that each repeat the previous one, held until it is clear whether they are cumulative."""

    @property
    def streamed(self) -> str:
        return "".join(self.pieces)

    @property
    def is_done(self) -> bool:
        return self.has_text_done or self.has_part_done

    @property
    def takes_any_delta(self) -> bool:
        return len(self.pieces) > 1 and not self._is_cumulative

    def add(self, delta: Json) -> list[Json]:
        """Take a delta, and return the deltas that can be sent now."""
        text = delta["delta"]
        if self._is_cumulative:
            return self._emit([{**delta, "delta": text.removeprefix(self.streamed)}])
        last = self._held[-1]["delta"] if self._held else "".join(self.pieces[:1])
        if len(self.pieces) != 1 or not text.startswith(last) or (text == last and not self._held):
            return self._emit([*self._take_held(), delta]) if text or not self._held else []
        self._held.append(delta)
        is_harmless = len(self._held) >= 3 and len(text) >= _SURELY_CUMULATIVE and len(set(text)) > 3
        return self.flush("") if is_harmless else []

    def flush(self, stated: str) -> list[Json]:
        """Decide whether the held deltas are cumulative, using the complete text if known, and return them."""
        if not self._held:
            return []
        first, last = self.pieces[0], self._held[-1]["delta"]
        if stated:
            joined = first + "".join(delta["delta"] for delta in self._held)
            is_cumulative = not stated.startswith(joined)
        else:
            is_json = self.field.name == "arguments"
            is_cumulative = is_json or (len(set(last)) > 1 and (len(self._held) > 1 or len(first) > 3))
        self._is_cumulative = is_cumulative and self._context.use(REPEATED_EVENT)
        deltas = self._take_held()
        return self.add(deltas[-1]) if self._is_cumulative else self._emit(deltas)

    def rest_of(self, text: str) -> list[Json]:
        """Return a delta with the end of `text`, if the client has received only its beginning."""
        streamed = self.streamed
        if not streamed or text == streamed or not text.startswith(streamed):
            return []
        return self._emit([self.field.event("delta", self.place, text[len(streamed) :])])

    def _take_held(self) -> list[Json]:
        deltas, self._held = self._held, []
        return deltas

    def _emit(self, deltas: list[Json]) -> list[Json]:
        self.pieces += [delta["delta"] for delta in deltas if delta["delta"]]
        return deltas


class ItemDraft:
    """One output item, built from its added event, deltas, done event and the response's final output."""

    def __init__(self, kind: str, index: int, context: AnswerContext) -> None:
        self.kind, self.index, self._context = kind, index, context
        self.is_call = kind in FIELD_OF_CALL
        self.ids: Json = {}
        """The `id` and `call_id` that the client sees, once they are assigned."""
        self.upstream_ids: list[str] = []
        self.upstream_index: int | None = None
        self.opening: Json = {}
        self.closing: Json = {}
        self.final: Json = {}
        """The item as its added event, its done event and the terminal event's `output` have it."""
        self.parts: list[TextPart] = []
        self.has_stable_id = False
        """Whether its later deltas carried the id that it began with."""
        self.has_gap = False
        """Whether the sequence numbers show that a delta may have been lost."""
        self.is_announced = self.is_closed = False
        """Whether its added event, and its done event, have been passed on."""
        self._closing_event: Json = {}
        self._closed_item: Json = {}

    def stated(self, name: str) -> str:
        """Return the first value that the upstream gave for a field of the item."""
        return next((item[name] for item in (self.opening, self.closing, self.final) if item.get(name)), "")

    def open(self, event: Json | None = None) -> list[Json]:
        """Return the item's added event. `event` is the upstream's, if it sent one."""
        self.is_announced = True
        if event is None:
            self._context.need(MISSING_EVENT)
        item = self._with_required_fields(event["item"] if event else {"type": self.kind}, "in_progress", event is None)
        return [with_fields(event or {"type": ITEM_ADDED}, {"output_index": self.index, "item": item})]

    def take_text(self, event: Json, field: TextField) -> tuple[TextPart, list[Json]]:
        """Take a text or part event. Return its part, and the events to send for it."""
        step = event["type"].rpartition(".")[2]
        part, events = self._part_for(event, field, step)
        event = with_fields(event, part.place)
        if "part" in event:
            return part, events + self._take_part(event, part)
        if self._context.fills_defaults and field.extras and event.get("logprobs") is None:
            event = {**event, **field.extras}
        if step == "delta":
            return part, events + part.add(event)
        if part.has_text_done:
            return part, []
        text, before = self._final_text(part, event[field.key])
        # Some clients run a call at its done event, so that is sent only if the arguments are valid JSON.
        is_json = field.name == "arguments"
        part.has_text_done = json_or_none(text) is not None if is_json else bool(text or field.part_type)
        done = [with_fields(event, {field.key: text})] if part.has_text_done else []
        return part, events + before + done

    def _part_for(self, event: Json, field: TextField, step: str) -> tuple[TextPart, list[Json]]:
        """Return the event's part, with the added event that it needs if it is new."""
        upstream_index = event.get(field.index_name)
        same_field = [part for part in self.parts if part.field is field]
        numbered = [part for part in same_field if part.upstream_index == upstream_index]
        last = next(reversed(numbered or same_field), None)
        if last and (self.is_call or _continues(last, bool(numbered) or upstream_index is None, step)):
            return last, []
        if len(self.parts) >= MAX_ITEMS:
            raise BrokenStream(f"an item has more than the limit of {MAX_ITEMS} parts")
        place = {"item_id": self.ids.get("id"), "output_index": self.index}
        if not self.is_call:
            place[field.index_name] = sum(part.field.name == field.name for part in self.parts)
        self.parts.append(part := TextPart(field, place, upstream_index, self._context))
        if self.is_call:
            return part, []
        if step == "added":
            return part, [self._with_part(with_fields(event, place), event["part"])]
        if self.kind == "reasoning" and self.opening and not self._context.fills_defaults:
            return part, []  # No client needs the added event of a reasoning part.
        self._context.need(MISSING_EVENT)
        return part, [field.part_event("added", place, field.part(""))]

    def _take_part(self, event: Json, part: TextPart) -> list[Json]:
        if event["type"].endswith(".added") or part.has_part_done:
            return []
        key = part.field.key
        text, before = self._final_text(part, event["part"].get(key) or "")
        part.stated, part.has_part_done = {**event["part"], "type": part.field.part_type, key: text}, True
        return [*before, self._with_part(event, part.stated)]

    def _with_part(self, event: Json, part: Json) -> Json:
        return with_fields(event, {"part": complete_part(part) if self._context.fills_defaults else part})

    def _final_text(self, part: TextPart, stated: str) -> tuple[str, list[Json]]:
        """Return the text that a done event should carry, and the deltas that must precede it."""
        events, key = part.flush(stated), part.field.key
        versions = [stated, part.stated.get(key, ""), part.streamed]
        text = most_complete_arguments(versions) if key == "arguments" else reduce(most_complete, versions)
        if stated or not self.is_call:
            part.stated = {**part.stated, key: text}
        return text, events + ([] if part.has_text_done else part.rest_of(text))

    def take_done(self, event: Json) -> None:
        self.closing, self._closing_event = event["item"], event

    def flush(self) -> list[Json]:
        """Return the deltas that were held back, now that no more will come. An unannounced item sends none."""
        stated = item_text(self.closing or self.final or {"type": self.kind}) if len(self.parts) == 1 else ""
        deltas = [event for part in self.parts for event in part.flush(stated)]
        return deltas if self.is_announced else []

    def item(self) -> Json:
        """Return the item in the most complete form seen so far."""
        if self._closed_item:
            return self._closed_item
        versions = [item for item in (self.closing, self.final) if item]
        item = {**(versions[0] if versions else without(self.opening, "status")), "type": self.kind}
        for other in (*versions[1:], without(self.opening, "status")):
            item |= {name: value for name, value in other.items() if value and not item.get(name)}
        if field := FIELD_OF_CALL.get(self.kind):
            names = [str(version.get("name") or "") for version in (*versions, self.opening)]
            item["name"] = reduce(most_complete, names)
            item[field.name] = self._call_payload(field.name)
        for name in FIELDS_WITH_PARTS.get(self.kind, ()):
            if parts := self._fullest_parts(name):
                item[name] = parts
        return item

    def _call_payload(self, name: str) -> str:
        stated = [self.closing.get(name), self.final.get(name), *(part.stated.get(name) for part in self.parts)]
        opened, streamed = self.opening.get(name) or "", "".join(part.streamed for part in self.parts)
        versions = list(filter(None, stated))
        if name == "arguments":
            return most_complete_arguments([*versions, streamed, _joined(opened, streamed)])
        return reduce(most_complete, [*versions, _joined(opened, streamed)])

    def _fullest_parts(self, name: str) -> list[Json]:
        own = [part for part in self.parts if part.field.name == name]
        built = [{**part.field.part(part.streamed), **part.stated} for part in own]
        opened = self.opening.get(name) or []
        if len(built) == 1 and not own[0].stated:
            built[0][own[0].field.key] = _joined(text_in(opened), own[0].streamed)
        best: list[Json] = []
        for parts in (self.closing.get(name), self.final.get(name), built, opened):
            is_opaque = any(part["type"] not in FIELD_OF_PART for part in best)
            if parts and not is_opaque and (not best or most_complete(text_in(best), text_in(parts)) != text_in(best)):
                best = parts
        return best

    def is_unfinished(self, is_completed: bool) -> bool:
        """Whether, at the response's end, this is an incomplete call that the client must not run."""
        if self.is_call:
            return not self.is_whole_call(is_completed)
        return self.kind.endswith("_call") and bool(self.stated("call_id")) and not (self.closing or self.final)

    def is_whole_call(self, is_completed: bool) -> bool:
        """Whether the call is complete. Until the response `is_completed`, that must be beyond doubt."""
        item = self.item()
        payload, versions = item_text(item), list(filter(None, (self.closing, self.final)))
        is_stated = any(map(item_text, versions)) or any(part.stated for part in self.parts)
        # A call that was closed without a name is safe to pass on: Codex runs nothing, and tells the model so.
        if not (item["name"] or (versions and is_completed)) or (self.has_gap and not is_stated):
            return False
        if self.kind == "function_call" and isinstance(value := json_or_none(payload), dict):
            return bool(value) or is_stated or (is_completed and bool(versions))
        if item.get("status") == "incomplete" or (self.kind == "function_call" and is_truncated_json(payload)):
            return False
        if self.kind == "custom_tool_call" and item.get("status") != "in_progress" and item_text(self.closing or item):
            return is_completed or bool(self.closing)
        return is_completed and bool(payload or versions)

    def close(self, status: str) -> list[Json]:
        """Return the events that close the item. `status` applies if the upstream gave no final one."""
        self.is_closed = True
        item = self._closed_item = self.item()
        if self.closing and item != self.closing and not self._context.is_synthesized:
            self._context.need(FULLEST_ITEM)
        if not self.closing or not self.is_announced:
            self._context.need(MISSING_EVENT)
        if item.get("status") == "in_progress":
            item = {**item, "status": status}
        item = self._with_required_fields(item, status, not (self.closing or self.final))
        if not self.is_announced:
            return item_events(item, self.index)
        events = [event for part in self.parts for event in self._close_part(part, item)]
        done = with_fields(self._closing_event or {"type": ITEM_DONE}, {"output_index": self.index, "item": item})
        return [*events, done]

    def _close_part(self, part: TextPart, item: Json) -> list[Json]:
        field = part.field
        whole = {field.key: item[field.name]} if self.is_call else _part_at(item, part)
        text = whole[field.key]
        events = [] if part.has_text_done else part.rest_of(text)
        if self.closing and not self._context.is_synthesized and not self._context.fills_defaults:
            return events
        if not part.is_done:
            events.append(field.event("done", part.place, text))
        if not (part.has_part_done or self.is_call):
            events.append(field.part_event("done", part.place, whole))
        return events

    def _with_required_fields(self, item: Json, status: str, is_synthesized: bool) -> Json:
        return complete_item({**item, **self.ids}, status, self._context.fills_defaults or is_synthesized)


def _continues(part: TextPart, has_its_index: bool, step: str) -> bool:
    if step == "added":
        return has_its_index and not part.is_done
    # In a summary a new index begins a new paragraph. In other text, servers often just count deltas with it.
    is_new_paragraph = part.field.name == "summary" and not has_its_index
    return not is_new_paragraph and (step == "done" or not part.is_done)


def _joined(opened: str, streamed: str) -> str:
    """Join an added event's text with the deltas, which may repeat it or continue it."""
    if streamed.startswith(opened):
        return streamed
    return opened if opened.startswith(streamed) else opened + streamed


def _part_at(item: Json, part: TextPart) -> Json:
    parts, number = item.get(part.field.name) or [], part.place[part.field.index_name]
    if number < len(parts) and parts[number]["type"] == part.field.part_type:
        return dict(parts[number])
    return part.field.part(part.streamed)
