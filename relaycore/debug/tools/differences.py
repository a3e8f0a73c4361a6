"""What differs between two requests: their fields, their tools by name, and their histories item by item."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from os.path import commonprefix
from typing import Any, Literal, NamedTuple

import orjson

from relaycore.core.wire.item_types import CALL_TYPES, OUTPUT_TYPES, TOOL_HOLDER_TYPES
from relaycore.core.wire.items import Json, json_text, without
from relaycore.debug.tools.transcript import heading_and_text, history_of, named_tools
from relaycore.profiles.paths import ABSENT

type MatchKey[T] = Callable[[T], Hashable | None]
"""Gives the key by which elements are paired, or None for an element that has no such key."""


class AlignedPair(NamedTuple):
    """An element's index in the old and the new list; None where it is absent."""

    old: int | None
    new: int | None
    has_moved: bool = False


def align[T](
    old: Sequence[T], new: Sequence[T], keys: Sequence[MatchKey[T]], nearby: Sequence[MatchKey[T]] = ()
) -> list[AlignedPair]:
    """Pair the elements of two lists, and return all of them in reading order.

    `keys` go from the strictest to the loosest. Elements whose key is unique are paired wherever they are, as in
    patience diff. The rest are paired in order between those, also by the keys in `nearby`. Unlike difflib, this is
    never quadratic.
    """
    old_of = _common_ends(old, new, keys[0])
    for key in keys:
        left, right = _unpaired(old, new, old_of, key)
        old_counts, new_counts = Counter(left.values()), Counter(right.values())
        place = {value: at for at, value in left.items() if old_counts[value] == new_counts[value] == 1}
        old_of |= {at: place[value] for at, value in right.items() if value in place}
    for key in (*keys, *nearby):
        new_anchors = _in_order(old_of)
        old_anchors = [old_of[at] for at in new_anchors]
        left, right = _unpaired(old, new, old_of, key)
        waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for at, value in left.items():
            waiting[bisect_left(old_anchors, at), value].append(at)
        for at, value in right.items():
            if queue := waiting.get((bisect_left(new_anchors, at), value)):
                old_of[at] = queue.popleft()
    return list(_in_reading_order(len(old), len(new), old_of))


def _common_ends[T](old: Sequence[T], new: Sequence[T], key: MatchKey[T]) -> dict[int, int]:
    shorter = min(len(old), len(new))
    head = next((at for at in range(shorter) if key(old[at]) != key(new[at])), shorter)
    tail = next((at for at in range(shorter - head) if key(old[-1 - at]) != key(new[-1 - at])), shorter - head)
    return {at: at for at in range(head)} | {len(new) - 1 - at: len(old) - 1 - at for at in range(tail)}


def _unpaired[T](
    old: Sequence[T], new: Sequence[T], old_of: dict[int, int], key: MatchKey[T]
) -> tuple[dict[int, Hashable], dict[int, Hashable]]:
    def keyed(elements: Sequence[T], paired: set[int]) -> dict[int, Hashable]:
        values = ((at, key(element)) for at, element in enumerate(elements) if at not in paired)
        return {at: value for at, value in values if value is not None}

    return keyed(old, set(old_of.values())), keyed(new, set(old_of))


def _in_order(old_of: dict[int, int]) -> list[int]:
    """Return the new indexes of the longest run of pairs that kept their order."""
    ends: list[int] = []
    before: dict[int, int | None] = {}
    for at in sorted(old_of):
        length = bisect_left(ends, old_of[at], key=old_of.__getitem__)
        before[at] = ends[length - 1] if length else None
        ends[length : length + 1] = [at]
    run = ends[-1:]
    while run and (earlier := before[run[-1]]) is not None:
        run.append(earlier)
    return run[::-1]


def _in_reading_order(old_length: int, new_length: int, old_of: dict[int, int]) -> Iterator[AlignedPair]:
    paired, old_start, new_start = set(old_of.values()), 0, 0
    for old_end, new_end in [*((old_of[at], at) for at in _in_order(old_of)), (old_length, new_length)]:
        yield from (AlignedPair(at, None) for at in range(old_start, old_end) if at not in paired)
        yield from (AlignedPair(old_of.get(at), at, at in old_of) for at in range(new_start, new_end))
        if new_end < new_length:
            yield AlignedPair(old_end, new_end)
        old_start, new_start = old_end + 1, new_end + 1


type SignedLine = tuple[Literal["-", "+"], str]

_CONTEXT = 40
_LONG_LINE = 160


@dataclass
class ValueChange:
    """One value that differs. Each side is JSON, or None where the value is absent."""

    path: str
    old: str | None
    new: str | None


@dataclass
class Difference:
    """A field, tool or item that differs between two requests."""

    kind: Literal["added", "removed", "changed", "moved"]
    old: str | None
    """Its place in the first request, such as `input[4]`, `tool shell` or `reasoning`."""
    new: str | None
    heading: str = ""
    text: str = ""
    """The text that was added or removed, or the start of an item that only moved."""
    edits: list[ValueChange] = field(default_factory=list)


def differences(old: Json, new: Json) -> list[Difference]:
    """Compare two requests, except for `client_metadata`, which changes on every turn and never reaches the model."""
    old_fields, new_fields = (without(body, history_of(body)[0], "tools", "client_metadata") for body in (old, new))
    old_tools, new_tools = (_by_name(body.get("tools"), "tool ") for body in (old, new))
    found = [*_named_differences(old_fields, new_fields), *_named_differences(old_tools, new_tools)]
    if [name for name in old_tools if name in new_tools] != [name for name in new_tools if name in old_tools]:
        found.append(Difference("moved", "tools", "tools", "their order changed"))
    return [*found, *_history_differences(old, new)]


def origins_of(old: list[Json], new: list[Json]) -> dict[int, int]:
    """Map the position of each new item to its old one, if it has one."""
    return {pair.new: pair.old for pair in _aligned(old, new) if pair.new is not None and pair.old is not None}


def lines_of_edit(edit: ValueChange) -> Iterator[SignedLine]:
    """Yield the removed and added lines of a value. A long line is shown only around what differs."""
    old, new = (_lines(side) for side in (edit.old, edit.new))
    for has_changed, run in groupby(align(old, new, [str]), lambda pair: None in pair or pair.has_moved):
        if has_changed:
            pairs = list(run)
            removed = [old[pair.old] for pair in pairs if pair.old is not None]
            yield from _hunk(removed, [new[pair.new] for pair in pairs if pair.new is not None])


def _lines(side: str | None) -> list[str]:
    if side is None:
        return []
    is_text = side.startswith('"') and (len(side) > _CONTEXT or "\\n" in side)
    return str(orjson.loads(side)).split("\n") if is_text else [side]


def _hunk(removed: list[str], added: list[str]) -> Iterator[SignedLine]:
    if len(removed) == len(added) == 1 and max(len(removed[0]), len(added[0])) > _LONG_LINE:
        head = len(commonprefix(removed + added))
        tail = len(commonprefix([line[head:][::-1] for line in removed + added]))
        removed, added = ([_around(line[0], head, tail)] for line in (removed, added))
    yield from (("-", line) for line in removed)
    yield from (("+", line) for line in added)


def _around(line: str, head: int, tail: int) -> str:
    start, end = max(0, head - _CONTEXT), len(line) - max(0, tail - _CONTEXT)
    return ("..." if start else "") + line[start:end] + ("..." if end < len(line) else "")


def _by_name(tools: Any, prefix: str = "") -> Json:
    seen: Counter[str] = Counter()
    named = {}
    for name, tool in named_tools(tools):
        seen[name] += 1
        named[f"{prefix}{name} ({seen[name]})" if seen[name] > 1 else prefix + name] = tool
    return named


def _named_differences(old: Json, new: Json) -> Iterator[Difference]:
    for name in old | new:
        if name not in new:
            yield Difference("removed", name, None, text=json_text(old[name]))
        elif name not in old:
            yield Difference("added", None, name, text=json_text(new[name]))
        elif edits := list(_edits("", old[name], new[name])):
            yield Difference("changed", name, name, edits=edits)


def _history_differences(old_body: Json, new_body: Json) -> Iterator[Difference]:
    (old_name, old), (new_name, new) = history_of(old_body), history_of(new_body)
    for old_at, new_at, has_moved in _aligned(old, new):
        was, now = f"{old_name}[{old_at}]", f"{new_name}[{new_at}]"
        if old_at is not None and new_at is not None:
            if (edits := list(_edits("", old[old_at], new[new_at]))) or has_moved:
                heading, text = heading_and_text(new[new_at])
                excerpt = "" if edits else text[:80]
                yield Difference("moved" if has_moved else "changed", was, now, heading, excerpt, edits)
        elif old_at is not None:
            yield Difference("removed", was, None, *heading_and_text(old[old_at]))
        elif new_at is not None:
            yield Difference("added", None, now, *heading_and_text(new[new_at]))


def _aligned(old: list[Any], new: list[Any]) -> list[AlignedPair]:
    return align(old, new, [orjson.dumps, _identity, _text], [_kind])


def _kind(item: Any) -> str:
    fields = item if isinstance(item, dict) else {}
    kind = str(fields.get("type") or "message")
    if kind in CALL_TYPES or kind in OUTPUT_TYPES:
        return f"{'call' if kind in CALL_TYPES else 'output'} {fields.get('call_id')}"
    return f"{kind} {fields.get('role')} {fields.get('tool_call_id')}"


def _identity(item: Any) -> Hashable:
    own_id = isinstance(item, dict) and (item.get("call_id") or item.get("tool_call_id") or item.get("id"))
    return (_kind(item), str(own_id)) if own_id else None


def _text(item: Any) -> Hashable:
    return heading_and_text(item).text or None


def _edits(path: str, old: Any, new: Any) -> Iterator[ValueChange]:
    """Yield the innermost values that differ. Either side may be `ABSENT`."""
    before, after = (None if side is ABSENT else json_text(side) for side in (old, new))
    if before == after:
        return
    edits: list[ValueChange] = []
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("type") in TOOL_HOLDER_TYPES and old.get("type") == new.get("type"):
            old, new = ({**item, "tools": _by_name(item.get("tools"))} for item in (old, new))
        for name in old | new:
            edits += _edits(f"{path}.{name}" if path else name, old.get(name, ABSENT), new.get(name, ABSENT))
        # The order of a schema's properties reaches the prompt; that of an item's own fields does not.
        if not (edits or path):
            return
    elif isinstance(old, list) and isinstance(new, list):
        for old_at, new_at, has_moved in align(old, new, [orjson.dumps], [type]):
            if old_at is None or new_at is None or has_moved:
                edits += [] if old_at is None else [ValueChange(f"{path}[{old_at}]", json_text(old[old_at]), None)]
                edits += [] if new_at is None else [ValueChange(f"{path}[{new_at}]", None, json_text(new[new_at]))]
            else:
                edits += _edits(f"{path}[{new_at}]", old[old_at], new[new_at])
    yield from edits or [ValueChange(path, before, after)]
