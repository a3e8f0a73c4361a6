"""One item, known from its opening, its deltas, its closing and the final output, and told to the client once."""

from functools import reduce

from relaycore.answer.fullest import fullest, fullest_arguments, is_unfinished, text_in
from relaycore.answer.mends import Mends
from relaycore.answer.part import Part
from relaycore.answer.required import complete_item, complete_part
from relaycore.repair.rules.answers import FULLEST_ITEM, MISSING_EVENT
from relaycore.wire.events import ITEM_ADDED, ITEM_DONE, STRAND_OF_CALL, STRAND_OF_PART, Strand, item_events
from relaycore.wire.items import Json, json_or_none, without
from relaycore.wire.sse import BrokenStream

MAX_ITEMS = 1000
_FIELDS_WITH_PARTS = {"message": ("content",), "reasoning": ("summary", "content")}


def changed(event: Json, fields: Json) -> Json:
    """The same object if it has these values already."""
    return event if all(event.get(name) == value for name, value in fields.items()) else {**event, **fields}


def substance(item: Json) -> str:
    """All that the model wrote in an item."""
    if strand := STRAND_OF_CALL.get(item["type"]):
        return item.get(strand.field) or ""
    return "".join(text_in(item.get(name)) for name in _FIELDS_WITH_PARTS.get(item["type"], ()))


class Draft:
    def __init__(self, kind: str, index: int, mends: Mends) -> None:
        self.kind, self.index, self._mends = kind, index, mends
        self.ids: Json = {}
        """The `id` and `call_id` by which the client knows it, once it does."""
        self.their_ids: list[str] = []
        self.their_index: int | None = None
        self.opening: Json = {}
        self.closing: Json = {}
        self.final: Json = {}
        """The item in the last event's output."""
        self.parts: list[Part] = []
        self.has_steady_id = False
        """Its later deltas have had the id that it began with."""
        self.has_gap = False
        """The sequence numbers show that a delta may have been lost."""
        self.is_announced = self.is_closed = False
        self._closing_event: Json = {}
        self._as_closed: Json = {}
        self._call = STRAND_OF_CALL.get(kind)
        self._fills = not mends.profile.complete_answers

    @property
    def is_call(self) -> bool:
        return self._call is not None

    def stated(self, name: str) -> str:
        return next((item[name] for item in (self.opening, self.closing, self.final) if item.get(name)), "")

    def open(self, event: Json | None = None) -> list[Json]:
        """With no event, the upstream has sent none."""
        self.is_announced = True
        if event is None:
            self._mends.need(MISSING_EVENT)
        item = self._completed(event["item"] if event else {"type": self.kind}, "in_progress", event is None)
        return [changed(event or {"type": ITEM_ADDED}, {"output_index": self.index, "item": item})]

    def take_text(self, event: Json, strand: Strand) -> tuple[Part, list[Json]]:
        """Takes an event of one of its texts, and gives those that the client may have for it."""
        step = event["type"].rpartition(".")[2]
        part, events = self._part_for(event, strand, step)
        event = changed(event, part.place)
        if "part" in event:
            return part, events + self._take_part(event, part)
        if self._fills and strand.extras and event.get("logprobs") is None:
            event = {**event, **strand.extras}
        if step == "delta":
            return part, events + part.add(event)
        if part.has_text_done:
            return part, []
        text, before = self._conclude(part, event[strand.key])
        # Some clients run a call at this event.
        part.has_text_done = (
            json_or_none(text) is not None if strand.field == "arguments" else bool(text or strand.part_type)
        )
        return part, [*events, *before, changed(event, {strand.key: text})] if part.has_text_done else events + before

    def _part_for(self, event: Json, strand: Strand, step: str) -> tuple[Part, list[Json]]:
        """With the event that opens it, if it is new and the upstream's own does not."""
        theirs = event.get(strand.index_name)
        alike = [part for part in self.parts if part.strand is strand]
        numbered = [part for part in alike if part.their_index == theirs]
        last = next(reversed(numbered or alike), None)
        if last and (self.is_call or _continues(last, bool(numbered) or theirs is None, step)):
            return last, []
        if len(self.parts) >= MAX_ITEMS:
            raise BrokenStream(f"an item has more than the limit of {MAX_ITEMS} parts")
        place = {"item_id": self.ids.get("id"), "output_index": self.index}
        if not self.is_call:
            place[strand.index_name] = sum(part.strand.field == strand.field for part in self.parts)
        self.parts.append(part := Part(strand, place, theirs, self._mends))
        if self.is_call:
            return part, []
        opening = {"type": f"{strand.part_stem}.added", **place, "part": strand.part("")}
        if step == "added":
            given = complete_part(event["part"]) if self._fills else event["part"]
            return part, [changed(event, {**place, "part": given})]
        if self.kind == "reasoning" and self.opening and not self._fills:
            return part, []  # No client needs it.
        self._mends.need(MISSING_EVENT)
        return part, [opening]

    def _take_part(self, event: Json, part: Part) -> list[Json]:
        if event["type"].endswith(".added") or part.has_part_done:
            return []
        key = part.strand.key
        text, before = self._conclude(part, event["part"].get(key) or "")
        part.stated, part.has_part_done = {**event["part"], "type": part.strand.part_type, key: text}, True
        return [*before, changed(event, {"part": complete_part(part.stated) if self._fills else part.stated})]

    def _conclude(self, part: Part, stated: str) -> tuple[str, list[Json]]:
        """The text that a done event should have, and the deltas that must go before it."""
        events, key = part.settle(stated), part.strand.key
        tellings = [stated, part.stated.get(key, ""), part.streamed]
        text = fullest_arguments(tellings) if key == "arguments" else reduce(fullest, tellings)
        if stated or not self.is_call:
            part.stated = {**part.stated, key: text}
        return text, events + ([] if part.has_text_done else part.rest_of(text))

    def take_closing(self, event: Json) -> None:
        self.closing, self._closing_event = event["item"], event

    def settle(self) -> list[Json]:
        """No more deltas will come."""
        stated = substance(self.closing or self.final or {"type": self.kind}) if len(self.parts) == 1 else ""
        return [event for part in self.parts for event in part.settle(stated)]

    def item(self) -> Json:
        """In its fullest form so far."""
        if self._as_closed:
            return self._as_closed
        tellings = [item for item in (self.closing, self.final) if item]
        item = {**(tellings[0] if tellings else without(self.opening, "status")), "type": self.kind}
        for other in (*tellings[1:], without(self.opening, "status")):
            item |= {name: value for name, value in other.items() if value and not item.get(name)}
        if self._call:
            names = [str(told.get("name") or "") for told in (*tellings, self.opening)]
            item |= {"name": reduce(fullest, names), self._call.field: self._payload(self._call.field)}
        for name in _FIELDS_WITH_PARTS.get(self.kind, ()):
            if parts := self._fullest_parts(name):
                item[name] = parts
        return item

    def _payload(self, name: str) -> str:
        stated = [self.closing.get(name), self.final.get(name), *(part.stated.get(name) for part in self.parts)]
        opened, streamed = self.opening.get(name) or "", "".join(part.streamed for part in self.parts)
        tellings = [text for text in stated if text]
        if name == "arguments":
            return fullest_arguments([*tellings, streamed, _joined(opened, streamed)])
        return reduce(fullest, [*tellings, _joined(opened, streamed)])

    def _fullest_parts(self, name: str) -> list[Json]:
        own = [part for part in self.parts if part.strand.field == name]
        built = [{**part.strand.part(part.streamed), **part.stated} for part in own]
        opened = self.opening.get(name) or []
        if len(built) == 1 and not own[0].stated:
            built[0][own[0].strand.key] = _joined(text_in(opened), own[0].streamed)
        best: list[Json] = []
        for parts in (self.closing.get(name), self.final.get(name), built, opened):
            is_opaque = any(part["type"] not in STRAND_OF_PART for part in best)
            if parts and not is_opaque and (not best or fullest(text_in(best), text_in(parts)) != text_in(best)):
                best = parts
        return best

    def is_unfinished(self, is_completed: bool) -> bool:
        """At the response's end: whether it is a call that the client must not run."""
        if self.is_call:
            return not self.is_whole_call(is_completed)
        return self.kind.endswith("_call") and bool(self.stated("call_id")) and not (self.closing or self.final)

    def is_whole_call(self, is_completed: bool) -> bool:
        """`is_completed` is said of the response. Before its end, only a call that leaves no doubt is whole."""
        item = self.item()
        payload, told = substance(item), [told for told in (self.closing, self.final) if told]
        is_stated = any(map(substance, told)) or any(part.stated for part in self.parts)
        # One that is closed with no name runs nothing, and Codex tells the model so.
        if not (item["name"] or (told and is_completed)) or (self.has_gap and not is_stated):
            return False
        if self.kind == "function_call" and payload.strip() and isinstance(value := json_or_none(payload), dict):
            return bool(value) or is_stated or (is_completed and bool(told))
        if item.get("status") == "incomplete" or (self.kind == "function_call" and is_unfinished(payload)):
            return False
        if self.kind == "custom_tool_call" and item.get("status") != "in_progress" and substance(self.closing or item):
            return is_completed or bool(self.closing)
        return is_completed and bool(payload or told)

    def close(self, status: str) -> list[Json]:
        """`status` is for an item that the upstream has not closed."""
        self.is_closed = True
        item = self._as_closed = self.item()
        if self.closing and item != self.closing and not self._mends.is_lean:
            self._mends.need(FULLEST_ITEM)
        if not self.closing or not self.is_announced:
            self._mends.need(MISSING_EVENT)
        if item.get("status") == "in_progress":
            item = {**item, "status": status}
        item = self._completed(item, status, not (self.closing or self.final))
        if not self.is_announced:
            return item_events(item, self.index)
        events = [event for part in self.parts for event in self._close_part(part, item)]
        return [
            *events,
            changed(self._closing_event or {"type": ITEM_DONE}, {"output_index": self.index, "item": item}),
        ]

    def _close_part(self, part: Part, item: Json) -> list[Json]:
        strand = part.strand
        whole = {strand.key: item[strand.field]} if self.is_call else _part_at(item, part)
        text = whole[strand.key]
        events = [] if part.has_text_done else part.rest_of(text)
        if self.closing and not self._mends.is_lean and not self._fills:
            return events
        if not part.is_done:
            events.append(part.event("done", text))
        if not (part.has_part_done or self.is_call):
            events.append({"type": f"{strand.part_stem}.done", **part.place, "part": whole})
        return events

    def _completed(self, item: Json, status: str, is_made_up: bool) -> Json:
        return complete_item({**item, **self.ids}, status, self._fills or is_made_up)


def _continues(part: Part, has_its_index: bool, step: str) -> bool:
    if step == "added":
        return has_its_index and not part.is_done
    if has_its_index:
        return step == "done" or not part.is_done
    # A new number begins a new paragraph of a summary. In other text it is more often a count of the deltas.
    return part.strand.field != "summary" and (step == "done" or not part.is_done)


def _joined(opened: str, streamed: str) -> str:
    """An opening holds the text's beginning, which the deltas repeat or do not, or else all of it."""
    if streamed.startswith(opened):
        return streamed
    return opened if opened.startswith(streamed) else opened + streamed


def _part_at(item: Json, part: Part) -> Json:
    parts, number = item.get(part.strand.field) or [], part.place[part.strand.index_name]
    if number < len(parts) and parts[number]["type"] == part.strand.part_type:
        return dict(parts[number])
    return part.strand.part(part.streamed)
