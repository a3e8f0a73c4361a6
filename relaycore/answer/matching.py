"""Which item an event is about, when ids change, repeat or are missing, and indexes are wrong."""

from collections import Counter

from relaycore.answer.draft import Draft, substance
from relaycore.answer.fullest import may_be_same
from relaycore.wire.events import Strand
from relaycore.wire.items import Json, json_or_none


def for_opening(drafts: list[Draft], item: Json, index: int | None) -> Draft | None:
    """The item that is opened a second time, or late."""
    for draft in reversed(drafts):
        if draft.kind != item["type"] or draft.closing or _is_other_call(draft, item):
            continue
        is_named = item.get("id") in draft.their_ids
        is_placed = index is not None and index == draft.their_index
        if not draft.opening:
            if is_named or is_placed:
                return draft
        elif is_named or (item.get("call_id") and is_placed):
            is_well_under_way = not draft.is_call and any(len(part.pieces) > 1 for part in draft.parts)
            if index == draft.their_index and not is_well_under_way:
                return draft
        elif item == draft.opening and index == draft.their_index and not draft.parts:
            return draft
    return None


def for_text(drafts: list[Draft], kind: str | None, event: Json) -> Draft | None:
    """For an event between an item's opening and its closing. `kind` is None if any item can have that event."""
    item_id, index = event.get("item_id") or event.get("call_id"), event.get("output_index")
    alike = [draft for draft in drafts if kind in (None, draft.kind)]
    if kind and not event["type"].endswith(".done"):
        alike = [draft for draft in alike if draft.closing or not _is_left_behind(draft, event, draft is drafts[-1])]
    unclosed = [draft for draft in alike if not draft.closing]
    named = [draft for draft in alike if item_id in draft.their_ids and not _has_passed_on_its_id(draft, event)]
    placed = [draft for draft in unclosed if index is not None and draft.their_index == index]
    if named:
        return next((draft for draft in reversed(placed) if draft in named), named[-1])
    if placed:
        return placed[-1]
    if not kind or not unclosed:
        return None
    last = unclosed[-1]
    return None if _begins_another(last, event, is_latest=last is drafts[-1]) else last


def _is_left_behind(draft: Draft, event: Json, is_latest: bool) -> bool:
    """Whether an item that was never closed can have no more text, or none under this id."""
    starts_anew = draft.kind == "message" and not is_latest and not event.get("content_index")
    if draft.parts and all(part.is_done for part in draft.parts) and (draft.is_call or starts_anew):
        return True
    is_named_otherwise = draft.has_steady_id and event.get("item_id") not in (None, "", *draft.their_ids)
    return is_named_otherwise and not is_latest


def _begins_another(last: Draft, event: Json, is_latest: bool) -> bool:
    """Of an event whose id and index are both unknown."""
    index = event.get("output_index")
    is_elsewhere = bool(last.parts) and index is not None and last.their_index not in (None, index)
    if last.is_call:
        is_second_object = event.get("delta", "").startswith("{") and last.kind == "function_call"
        return is_elsewhere or (is_second_object and bool(json_or_none(substance(last.item()))))
    if event["type"].endswith(".done"):
        return False
    is_past_its_text = event["type"].endswith(".added") or all(part.is_done for part in last.parts)
    return not is_latest or (is_elsewhere and (last.has_steady_id or is_past_its_text))


def for_closing(drafts: list[Draft], item: Json, index: int | None) -> Draft | None:
    """One that has been closed already if the closing is a repeat."""
    alike = [draft for draft in drafts if draft.kind == item["type"]]
    unclosed = [draft for draft in alike if not draft.closing]
    fitting = [draft for draft in unclosed if _fits(draft, item)]
    repeated = [draft for draft in alike if draft.closing and _is_repeat(draft, item, index)]
    same = [draft for draft in repeated if draft.closing == item and index is not None and draft.their_index == index]
    placed = [draft for draft in unclosed if index is not None and draft.their_index == index]
    replayed = [draft for draft in unclosed if draft.opening and not draft.is_announced]
    return _first(
        [draft for draft in replayed if any(draft.opening == twin.opening for twin in same)],
        [draft for draft in same if substance(item) or item.get("call_id")],
        [draft for draft in fitting if _is_named(draft, item)],
        [draft for draft in unclosed if _is_named(draft, item) and not _is_other_call(draft, item)],
        [draft for draft in repeated if _is_named(draft, item)],
        [draft for draft in reversed(placed) if draft in fitting],
        [draft for draft in reversed(placed) if not _is_other_call(draft, item)],
        same,
        fitting,
        repeated,
    )


def for_final(drafts: list[Draft], output: list[Json]) -> list[Draft | None]:
    """For each item of the final output."""
    found: dict[int, Draft] = {}
    left = {draft: _gist(draft.item()) for draft in drafts}
    surplus = Counter(item["type"] for item in output)
    surplus.subtract(draft.kind for draft in drafts)
    # By id and text, by id, by text; and last by order, if there are as many of a type as were streamed.
    for by_id, by_text in ((True, True), (True, False), (False, True), (False, False)):
        for position, item in enumerate(output):
            if position in found or not (by_id or by_text or surplus[item["type"]] == 0):
                continue
            gist = _gist(item)
            for draft, known in left.items():
                is_alike = draft.kind == item["type"] and (not by_id or _is_named(draft, item))
                if is_alike and (not by_text or all(map(may_be_same, known, gist))):
                    found[position] = draft
                    del left[draft]
                    break
    return [found.get(position) for position in range(len(output))]


def is_straggler(drafts: list[Draft], strand: Strand, event: Json) -> bool:
    """A done event that comes after its item's closing, and has nothing new."""
    if not (drafts and event["type"].endswith(".done") and drafts[-1].kind == strand.item_type):
        return False
    return event.get("part", event).get(strand.key, "") in substance(drafts[-1].item())


def is_other_form(draft: Draft, call: Json) -> bool:
    """Of the same call, under another type."""
    is_retyped = draft.kind != call["type"] and draft.kind.endswith("_call") and call["type"].endswith("_call")
    return is_retyped and bool(call.get("call_id")) and draft.stated("call_id") == call["call_id"]


def _has_passed_on_its_id(draft: Draft, event: Json) -> bool:
    """Some servers give every item the same id."""
    if not draft.closing:
        return False
    is_elsewhere = event.get("output_index") not in (None, draft.their_index) and draft.their_index is not None
    text = substance(draft.item())
    return is_elsewhere or (bool(text) and event.get("delta", "") not in text)


def _first(*choices: list[Draft]) -> Draft | None:
    return next((choice[0] for choice in choices if choice), None)


def _is_named(draft: Draft, item: Json) -> bool:
    return item.get("id") in draft.their_ids or item.get("call_id") in draft.their_ids


def _is_other_call(draft: Draft, item: Json) -> bool:
    return any(item.get(key) and draft.stated(key) not in ("", item[key]) for key in ("call_id", "name"))


def _gist(item: Json) -> tuple[str, str]:
    return item.get("name") or "", substance(item)


def _fits(draft: Draft, item: Json) -> bool:
    return all(map(may_be_same, _gist(draft.item()), _gist(item)))


def _is_repeat(draft: Draft, item: Json, index: int | None) -> bool:
    if item == draft.closing:
        return _is_named(draft, item) or index == draft.their_index
    if draft.is_call:
        return bool(item.get("call_id")) and not _is_other_call(draft, item) and _fits(draft, item)
    return bool(substance(item)) and (_is_named(draft, item) or index == draft.their_index) and _fits(draft, item)
