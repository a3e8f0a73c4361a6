"""Turn sloppy item events into well-formed ones, so that each item is opened, streamed and closed exactly once.

An event is matched to its item even if ids change, repeat or are missing, and indexes are wrong.
"""

from collections import Counter, deque
from itertools import chain

from relaycore.core.answer.draft import MAX_ITEMS, ItemDraft, TextPart, may_be_same, most_complete
from relaycore.core.answer.normalize import FIELD_OF_EVENT, PART_EVENTS, item_text, with_fields
from relaycore.core.answer.pipeline import AnswerContext
from relaycore.core.answer.required_fields import ID_PREFIXES
from relaycore.core.repair.rules.answers import CHANGING_ID, FULLEST_ITEM, REPEATED_EVENT, SLOPPY_EVENT
from relaycore.core.wire.events import FIELD_OF_CALL, FIELD_OF_PART, ITEM_ADDED, ITEM_DONE, TEXT, THOUGHT, TextField
from relaycore.core.wire.items import Json, json_or_none
from relaycore.core.wire.sse import INVALID_EVENT, BrokenStream


class ItemAssembler:
    """Matches an attempt's events to its items, and releases the events in an order that Codex can use."""

    def __init__(self, context: AnswerContext) -> None:
        self._context = context
        self.drafts: list[ItemDraft] = []
        self.unfinished: list[ItemDraft] = []
        """Calls that were incomplete when the response ended. The client does not get them."""
        self.last_part: TextPart | None = None
        """The part that the last delta extended, if further deltas for it may take the fast path."""
        self._queue: deque[Json | ItemDraft] = deque()
        """Events and items that wait behind an item that cannot close yet. Codex orders items as they close."""
        self._overdue: set[ItemDraft] = set()
        """Queued items that the upstream left open although it closed a later one."""
        self._skipped_empty: set[ItemDraft] = set()
        """Empty items that are no longer waited for, because later text has arrived."""
        self._unconfirmed_calls: set[ItemDraft] = set()
        """Closed calls that may be truncated, and so wait for the response's terminal event."""
        self._taken_ids: set[str] = set()
        self._last: ItemDraft | None = None

    def take(self, event: Json, follows_gap: bool = False) -> list[Json]:
        kind, self.last_part = event["type"], None
        if kind == ITEM_ADDED:
            self._take_added(event)
        elif kind == ITEM_DONE:
            self._take_done(event)
        elif kind in FIELD_OF_EVENT or (kind in PART_EVENTS and event["part"]["type"] in FIELD_OF_PART):
            self._take_text(event, follows_gap)
        elif draft := _match_text(self.drafts, None, event):
            place = {"output_index": draft.index, "item_id": draft.ids.get("id")}
            place = {name: value for name, value in place.items() if name in event}
            if draft.is_announced:
                self._queue.append(with_fields(event, place))
        else:
            self._queue.append(event)
        events = self._drain()
        if self._queue:
            self.last_part = None
        return events

    @property
    def is_all_closed(self) -> bool:
        return all(draft.closing for draft in self.drafts)

    def check_closings(self, skipped_types: set[str]) -> None:
        """Fail if a closed item depends on its deltas, since some of its text may have been in a skipped event."""
        may_lack_delta = any(not kind or kind.endswith(".delta") for kind in skipped_types)
        for draft in self.drafts:
            if draft.closing:
                text = item_text(draft.closing)
                needs_text = draft.is_call or (may_lack_delta and draft.kind == "message")
                if text != item_text(draft.item()) or (needs_text and not text):
                    raise BrokenStream(INVALID_EVENT)

    def text_so_far(self, index: int) -> str:
        return "".join(part.streamed for draft in self.drafts if draft.index == index for part in draft.parts)

    def end(self, output: list[Json], status: str) -> list[Json]:
        """Close the remaining items, filling them in from the response's final `output`."""
        found = _match_final(self.drafts, output)
        for position, (item, draft) in enumerate(zip(output, found, strict=True)):
            if draft and draft.is_closed:
                self._add_trailing_text(draft, item, len(output) == len(self.drafts))
            elif draft:
                draft.final = item
            elif not any(_is_retyped_duplicate(other, item) for other in self.drafts):
                self._add_late(item, next(filter(None, found[position:]), None))
        self._queue += [draft for draft in self.drafts if not draft.is_closed and draft not in self._queue]
        events: list[Json] = []
        for entry in self._queue:
            if not isinstance(entry, ItemDraft):
                if not (self.unfinished and status == "completed"):
                    events.append(entry)
                continue
            deltas = entry.flush()
            if entry.is_unfinished(status == "completed"):
                self.unfinished.append(entry)
            elif not (self.unfinished and status == "completed"):
                events += deltas + self._close(entry, status if entry is self.drafts[-1] else "completed")
        return events

    def _add_late(self, item: Json, successor: ItemDraft | None) -> None:
        """Add an item that only the final output has, before its `successor` there if that is still open."""
        draft = self._new_draft(item["type"], item.get("id"), None)
        draft.final = item
        if successor and successor in self._queue:
            self._queue.insert(self._queue.index(successor), draft)
        elif successor and not successor.is_closed:
            self.drafts.insert(self.drafts.index(successor), self.drafts.pop())

    def _add_trailing_text(self, draft: ItemDraft, final: Json, is_one_to_one: bool) -> None:
        """Add a new message for text that the final output has beyond an already closed message."""
        sent = item_text(draft.item())
        if draft.kind == "message" and is_one_to_one and (rest := most_complete(sent, item_text(final))[len(sent) :]):
            self._context.need(FULLEST_ITEM)
            self._add_late({**final, "id": None, "content": [TEXT.part(rest)]}, None)

    def _take_added(self, event: Json) -> None:
        item, index = event["item"], event.get("output_index")
        draft = _match_added(self.drafts, item, index) or self._new_draft(item["type"], item.get("id"), index)
        self._record(draft, item.get("id"), index, item.get("call_id"))
        draft.opening = draft.opening or item
        if draft.is_announced:
            self._context.need(REPEATED_EVENT)
            return
        # A call's name and id cannot change once the client has them. Without them, it is sent when it closes.
        is_known = not draft.is_call or (item.get("name") and item.get("call_id"))
        if is_known and not draft.parts and not self._replayed_original(draft):
            self._assign_ids(draft)
            self._queue += draft.open(event)

    def _take_text(self, event: Json, follows_gap: bool) -> None:
        field = self._field_of(event)
        if (named := FIELD_OF_EVENT.get(event["type"], field)) is not field:
            self._context.need(SLOPPY_EVENT)
            event = {field.key if key == named.key else key: value for key, value in event.items()}
            event["type"] = event["type"].replace(named.event_prefix, field.event_prefix)
        draft = _match_text(self.drafts, field.item_type, event)
        is_delta = event["type"].endswith(".delta")
        if draft and (draft.is_closed or (draft.closing and item_text(draft.closing))):
            self._context.need(REPEATED_EVENT)
            return
        if not draft:
            if _is_late_done(self.drafts, field, event):
                return
            draft = self._new_draft(field.item_type, event.get("item_id"), event.get("output_index"))
            if not draft.is_call:
                self._assign_ids(draft)
                self._queue += draft.open()
        draft.has_gap = draft.has_gap or (follows_gap and is_delta and draft is self._last)
        if is_delta and (draft.opening or draft.parts):
            draft.has_stable_id = event.get("item_id") in draft.upstream_ids[:1]
        self._record(draft, event.get("item_id"), event.get("output_index"))
        if draft.is_call:
            draft.opening = {key: event[key] for key in ("name", "call_id") if event.get(key)} | draft.opening
        if is_delta and not draft.is_call and self._queue:
            # Stop waiting for the final output to fill in empty items, since that would hold up the text that follows.
            self._skipped_empty.update(other for other in self.drafts if other.closing)
        part, events = draft.take_text(event, field)
        if draft.is_announced:
            self._queue += events
            self.last_part = part if is_delta and part.takes_any_delta else None

    def _field_of(self, event: Json) -> TextField:
        """Return the event's field. Servers confuse the two call types, and label reasoning `output_text`."""
        field = FIELD_OF_EVENT.get(event["type"]) or FIELD_OF_PART[event["part"]["type"]]
        last = self._last
        if not last or last.closing or event.get("item_id") not in last.upstream_ids:
            return field
        if event.get("output_index") != last.upstream_index:
            return field
        if last.is_call and not field.part_type:
            return FIELD_OF_CALL[last.kind]
        return THOUGHT if field is TEXT and "part" in event and last.kind == "reasoning" else field

    def _take_done(self, event: Json) -> None:
        item, index = event["item"], event.get("output_index")
        draft = _match_done(self.drafts, item, index) or self._new_draft(item["type"], item.get("id"), index)
        if draft.closing:
            self._context.need(REPEATED_EVENT)
            if not draft.is_closed:
                draft.final = item
            return
        self._record(draft, item.get("id"), index, item.get("call_id"))
        draft.take_done(event)
        self._drop_retyped_duplicates(draft)
        if (original := self._replayed_original(draft)) and item_text(original.item()) == item_text(draft.item()):
            self._context.need(REPEATED_EVENT)
            self.drafts.remove(draft)
            return
        self._queue += draft.flush()
        earlier = self.drafts[: self.drafts.index(draft)]
        overdue = [other for other in earlier if not other.closing and other not in self._overdue]
        self._overdue.update(overdue)
        self._queue += [*overdue, draft]

    def _drop_retyped_duplicates(self, call: ItemDraft) -> None:
        """Drop a call that was opened as one type and closed as another, so that it runs only once."""
        for other in self.drafts[:]:
            if not other.closing and _is_retyped_duplicate(other, call.closing):
                self._stop_waiting_for(other)
                self.drafts.remove(other)

    def _stop_waiting_for(self, draft: ItemDraft) -> None:
        if draft in self._overdue:
            self._overdue.remove(draft)
            self._queue.remove(draft)

    def _replayed_original(self, draft: ItemDraft) -> ItemDraft | None:
        """Return an earlier, closed item that began identically, and that this one may be a replay of."""
        if draft.is_announced or not draft.opening.get("id"):
            return None
        closed = (other for other in self.drafts if other is not draft and other.closing)
        return next((other for other in closed if other.opening == draft.opening), None)

    def _new_draft(self, kind: str, item_id: str | None, index: int | None) -> ItemDraft:
        if len(self.drafts) >= MAX_ITEMS:
            raise BrokenStream(f"it has more than the limit of {MAX_ITEMS} items")
        draft = ItemDraft(kind, max((other.index for other in self.drafts), default=-1) + 1, self._context)
        draft.upstream_ids, draft.upstream_index = [item_id] if item_id else [], index
        self.drafts.append(draft)
        return draft

    def _record(self, draft: ItemDraft, item_id: str | None, index: int | None, call_id: str | None = None) -> None:
        """Record that an event arrived for this item, which shows that the upstream has not abandoned it."""
        self._last = draft
        self._stop_waiting_for(draft)
        if item_id and item_id not in draft.upstream_ids:
            draft.upstream_ids[2:] = [item_id]
        if call_id:
            draft.upstream_ids.append(call_id)
        if (item_id and item_id != draft.upstream_ids[0]) or index not in (None, draft.index):
            self._context.need(CHANGING_ID)

    def _assign_ids(self, draft: ItemDraft) -> None:
        if draft.ids:
            return
        item_id, prefix = draft.stated("id") or next(iter(draft.upstream_ids), ""), ID_PREFIXES.get(draft.kind)
        if item_id or prefix:
            draft.ids["id"] = self._unique_id("id", item_id, prefix or "item")
        if draft.is_call:
            draft.ids["call_id"] = self._unique_id("call_id", draft.stated("call_id"), "call")

    def _unique_id(self, key: str, given: str, prefix: str) -> str:
        """Return the upstream's id, or a new one if it gave none or another item has it."""
        if given and f"{key} {given}" not in self._taken_ids:
            self._taken_ids.add(f"{key} {given}")
            return given
        if given:
            self._context.need(CHANGING_ID)
        return self._context.client.new_id(prefix)

    def _can_close(self, draft: ItemDraft) -> bool:
        if not draft.closing:
            return False
        if draft.is_call:
            if draft not in self._unconfirmed_calls and not draft.is_whole_call(is_completed=False):
                self._unconfirmed_calls.add(draft)
            return draft not in self._unconfirmed_calls
        item = draft.item()
        is_empty = draft.kind in ("message", "reasoning") and not (item_text(item) or item.get("encrypted_content"))
        return not is_empty or draft in self._skipped_empty or self._context.is_synthesized

    def _drain(self) -> list[Json]:
        events: list[Json] = []
        while self._queue:
            entry = self._queue[0]
            if not isinstance(entry, ItemDraft):
                events.append(entry)
            elif self._can_close(entry):
                events += self._close(entry, "completed")
            else:
                break
            self._queue.popleft()
        return events

    def _close(self, draft: ItemDraft, status: str) -> list[Json]:
        self._assign_ids(draft)
        return draft.close(status)


def _match_added(drafts: list[ItemDraft], item: Json, index: int | None) -> ItemDraft | None:
    """Return the existing item for an added event that is repeated or late."""
    for draft in reversed(drafts):
        if draft.kind != item["type"] or draft.closing or _is_other_call(draft, item):
            continue
        has_same_id = item.get("id") in draft.upstream_ids
        has_same_index = _has_index(draft, index)
        if not draft.opening:
            if has_same_id or has_same_index:
                return draft
        elif has_same_id or (item.get("call_id") and has_same_index):
            has_streamed = not draft.is_call and any(len(part.pieces) > 1 for part in draft.parts)
            if index == draft.upstream_index and not has_streamed:
                return draft
        elif item == draft.opening and index == draft.upstream_index and not draft.parts:
            return draft
    return None


def _match_text(drafts: list[ItemDraft], kind: str | None, event: Json) -> ItemDraft | None:
    """Return the item for an event between added and done. `kind` is None if any item type can have the event."""
    item_id, index = event.get("item_id") or event.get("call_id"), event.get("output_index")
    same_type = [draft for draft in drafts if kind in (None, draft.kind)]
    if kind and not event["type"].endswith(".done"):
        latest = drafts[-1] if drafts else None
        same_type = [draft for draft in same_type if draft.closing or not _is_abandoned(draft, event, draft is latest)]
    unclosed = [draft for draft in same_type if not draft.closing]
    had_id = [draft for draft in same_type if item_id in draft.upstream_ids]
    same_id = [draft for draft in had_id if not _has_passed_on_its_id(draft, event)]
    same_index = [draft for draft in unclosed if _has_index(draft, index)]
    if same_id:
        return next((draft for draft in reversed(same_index) if draft in same_id), same_id[-1])
    if same_index:
        return same_index[-1]
    if not kind or not unclosed:
        return None
    last = unclosed[-1]
    return None if _begins_another(last, event, is_latest=last is drafts[-1]) else last


def _is_abandoned(draft: ItemDraft, event: Json, is_latest: bool) -> bool:
    """Whether an unclosed item is finished in effect, so that this event cannot belong to it."""
    starts_anew = draft.kind == "message" and not is_latest and not event.get("content_index")
    if draft.parts and all(part.is_done for part in draft.parts) and (draft.is_call or starts_anew):
        return True
    has_other_id = draft.has_stable_id and event.get("item_id") not in (None, "", *draft.upstream_ids)
    return has_other_id and not is_latest


def _begins_another(last: ItemDraft, event: Json, is_latest: bool) -> bool:
    """Whether an event with an unknown id and index starts a new item instead of continuing `last`."""
    index = event.get("output_index")
    has_other_index = bool(last.parts) and index is not None and last.upstream_index not in (None, index)
    if last.is_call:
        is_second_object = event.get("delta", "").startswith("{") and last.kind == "function_call"
        return has_other_index or (is_second_object and bool(json_or_none(item_text(last.item()))))
    if event["type"].endswith(".done"):
        return False
    is_past_its_text = event["type"].endswith(".added") or all(part.is_done for part in last.parts)
    return not is_latest or (has_other_index and (last.has_stable_id or is_past_its_text))


def _match_done(drafts: list[ItemDraft], item: Json, index: int | None) -> ItemDraft | None:
    """Return the item for a done event, trying the strongest evidence first. A repeat matches a closed item."""
    same_type = [draft for draft in drafts if draft.kind == item["type"]]
    unclosed = [draft for draft in same_type if not draft.closing]
    same_content = [draft for draft in unclosed if _has_same_content(draft, item)]
    repeated = [draft for draft in same_type if draft.closing and _is_repeat(draft, item, index)]
    identical = [draft for draft in repeated if draft.closing == item and _has_index(draft, index)]
    same_index = [draft for draft in unclosed if _has_index(draft, index)]
    unannounced = [draft for draft in unclosed if draft.opening and not draft.is_announced]
    candidates = (
        [draft for draft in unannounced if any(draft.opening == original.opening for original in identical)],
        [draft for draft in identical if item_text(item) or item.get("call_id")],
        [draft for draft in same_content if _has_same_id(draft, item)],
        [draft for draft in unclosed if _has_same_id(draft, item) and not _is_other_call(draft, item)],
        [draft for draft in repeated if _has_same_id(draft, item)],
        [draft for draft in reversed(same_index) if draft in same_content],
        [draft for draft in reversed(same_index) if not _is_other_call(draft, item)],
        identical,
        same_content,
        repeated,
    )
    return next(chain(*candidates), None)


def _match_final(drafts: list[ItemDraft], output: list[Json]) -> list[ItemDraft | None]:
    """Return the streamed item, if any, for each item of the final output."""
    found: dict[int, ItemDraft] = {}
    unmatched = {draft: _name_and_text(draft.item()) for draft in drafts}
    surplus = Counter(item["type"] for item in output)
    surplus.subtract(draft.kind for draft in drafts)
    # Match by id and text, then by id, then by text, and last by order if the counts of that type agree.
    for by_id, by_text in ((True, True), (True, False), (False, True), (False, False)):
        for position, item in enumerate(output):
            if position in found or not (by_id or by_text or surplus[item["type"]] == 0):
                continue
            content = _name_and_text(item)
            for draft, known in unmatched.items():
                is_alike = draft.kind == item["type"] and (not by_id or _has_same_id(draft, item))
                if is_alike and (not by_text or all(map(may_be_same, known, content))):
                    found[position] = draft
                    del unmatched[draft]
                    break
    return [found.get(position) for position in range(len(output))]


def _is_late_done(drafts: list[ItemDraft], field: TextField, event: Json) -> bool:
    """Whether this done event comes after its item was closed, and adds nothing."""
    if not (drafts and event["type"].endswith(".done") and drafts[-1].kind == field.item_type):
        return False
    return event.get("part", event).get(field.key, "") in item_text(drafts[-1].item())


def _is_retyped_duplicate(draft: ItemDraft, call: Json) -> bool:
    """Whether the draft is the same call under another type."""
    is_retyped = draft.kind != call["type"] and draft.kind.endswith("_call") and call["type"].endswith("_call")
    return is_retyped and bool(call.get("call_id")) and draft.stated("call_id") == call["call_id"]


def _has_passed_on_its_id(draft: ItemDraft, event: Json) -> bool:
    """Whether the event belongs to a new item that reuses this closed item's id, as some servers do."""
    if not draft.closing:
        return False
    has_other_index = event.get("output_index") not in (None, draft.upstream_index) and draft.upstream_index is not None
    text = item_text(draft.item())
    return has_other_index or (bool(text) and event.get("delta", "") not in text)


def _has_index(draft: ItemDraft, index: int | None) -> bool:
    return index is not None and draft.upstream_index == index


def _has_same_id(draft: ItemDraft, item: Json) -> bool:
    return item.get("id") in draft.upstream_ids or item.get("call_id") in draft.upstream_ids


def _is_other_call(draft: ItemDraft, item: Json) -> bool:
    return any(item.get(key) and draft.stated(key) not in ("", item[key]) for key in ("call_id", "name"))


def _name_and_text(item: Json) -> tuple[str, str]:
    return item.get("name") or "", item_text(item)


def _has_same_content(draft: ItemDraft, item: Json) -> bool:
    return all(map(may_be_same, _name_and_text(draft.item()), _name_and_text(item)))


def _is_repeat(draft: ItemDraft, item: Json, index: int | None) -> bool:
    """Whether a done event closes an already closed item once more."""
    is_same_item = _has_same_id(draft, item) or index == draft.upstream_index
    if item == draft.closing:
        return is_same_item
    if draft.is_call:
        return bool(item.get("call_id")) and not _is_other_call(draft, item) and _has_same_content(draft, item)
    return bool(item_text(item)) and is_same_item and _has_same_content(draft, item)
