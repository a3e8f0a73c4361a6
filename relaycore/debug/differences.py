"""What differs between two requests: their fields, their tools by name, and their histories item by item."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any, Literal

import orjson

from relaycore.debug.align import Pair, align
from relaycore.debug.transcript import history_of, passage_of, tools_in
from relaycore.wire.items import CALL_TYPES, OUTPUT_TYPES, TOOL_HOLDER_TYPES, Json, json_text, without

type SignedLine = tuple[Literal["-", "+"], str]

_CONTEXT = 40
_LONG_LINE = 160


@dataclass
class Edit:
    """One value that differs. Each side is JSON, or None where the value is absent."""

    path: str
    old: str | None
    new: str | None


@dataclass
class Difference:
    kind: Literal["added", "removed", "changed", "moved"]
    old: str | None
    """Its place in the first request, such as `input[4]`, `tool shell` or `reasoning`."""
    new: str | None
    heading: str = ""
    text: str = ""
    """Of what was added or removed, or the start of what only moved."""
    edits: list[Edit] = field(default_factory=list)


def differences(old: Json, new: Json) -> list[Difference]:
    """`client_metadata` is left out: it changes on every turn, and never reaches the model."""
    old_fields, new_fields = (without(body, history_of(body)[0], "tools", "client_metadata") for body in (old, new))
    old_tools, new_tools = (_by_name(body.get("tools"), "tool ") for body in (old, new))
    found = [*_of_named(old_fields, new_fields), *_of_named(old_tools, new_tools)]
    if [name for name in old_tools if name in new_tools] != [name for name in new_tools if name in old_tools]:
        found.append(Difference("moved", "tools", "tools", "their order changed"))
    return [*found, *_of_history(old, new)]


def origins_of(old: list[Json], new: list[Json]) -> dict[int, int]:
    """The old position of each new item that has one."""
    return {pair.new: pair.old for pair in _aligned(old, new) if pair.new is not None and pair.old is not None}


def lines_of_edit(edit: Edit) -> Iterator[SignedLine]:
    """Texts are compared line by line, and a long line is shown only around what differs."""
    old, new = (_lines(side) for side in (edit.old, edit.new))
    gone: list[str] = []
    come: list[str] = []
    for pair in align(old, new, [str]):
        if pair.old is not None and pair.new is not None and not pair.has_moved:
            yield from _hunk(gone, come)
            gone, come = [], []
            continue
        gone += [] if pair.old is None else [old[pair.old]]
        come += [] if pair.new is None else [new[pair.new]]
    yield from _hunk(gone, come)


def _lines(side: str | None) -> list[str]:
    if side is None:
        return []
    is_text = side.startswith('"') and (len(side) > _CONTEXT or "\\n" in side)
    return str(orjson.loads(side)).split("\n") if is_text else [side]


def _hunk(gone: list[str], come: list[str]) -> Iterator[SignedLine]:
    if len(gone) == len(come) == 1 and max(len(gone[0]), len(come[0])) > _LONG_LINE:
        head = len(commonprefix(gone + come))
        tail = len(commonprefix([line[head:][::-1] for line in gone + come]))
        gone, come = ([_around(line[0], head, tail)] for line in (gone, come))
    yield from (("-", line) for line in gone)
    yield from (("+", line) for line in come)


def _around(line: str, head: int, tail: int) -> str:
    start, end = max(0, head - _CONTEXT), len(line) - max(0, tail - _CONTEXT)
    return ("..." if start else "") + line[start:end] + ("..." if end < len(line) else "")


def _by_name(tools: Any, prefix: str = "") -> Json:
    seen: Counter[str] = Counter()
    named = {}
    for name, tool in tools_in(tools):
        seen[name] += 1
        named[f"{prefix}{name} ({seen[name]})" if seen[name] > 1 else prefix + name] = tool
    return named


def _of_named(old: Json, new: Json) -> Iterator[Difference]:
    for name in old | new:
        if name not in new:
            yield Difference("removed", name, None, text=json_text(old[name]))
        elif name not in old:
            yield Difference("added", None, name, text=json_text(new[name]))
        elif edits := list(_edits("", old[name], new[name])):
            yield Difference("changed", name, name, edits=edits)


def _of_history(old_body: Json, new_body: Json) -> Iterator[Difference]:
    (old_name, old), (new_name, new) = history_of(old_body), history_of(new_body)
    for old_at, new_at, has_moved in _aligned(old, new):
        was, now = f"{old_name}[{old_at}]", f"{new_name}[{new_at}]"
        if old_at is not None and new_at is not None:
            if (edits := list(_edits("", old[old_at], new[new_at]))) or has_moved:
                heading, text = passage_of(new[new_at])
                yield Difference(
                    "moved" if has_moved else "changed", was, now, heading, "" if edits else text[:80], edits
                )
        elif old_at is not None:
            yield Difference("removed", was, None, *passage_of(old[old_at]))
        elif new_at is not None:
            yield Difference("added", None, now, *passage_of(new[new_at]))


def _aligned(old: list[Any], new: list[Any]) -> list[Pair]:
    return align(old, new, [orjson.dumps, _identity, _words], [_kind])


def _kind(item: Any) -> str:
    fields = item if isinstance(item, dict) else {}
    kind = str(fields.get("type") or "message")
    if kind in CALL_TYPES or kind in OUTPUT_TYPES:
        return f"{'call' if kind in CALL_TYPES else 'output'} {fields.get('call_id')}"
    return f"{kind} {fields.get('role')} {fields.get('tool_call_id')}"


def _identity(item: Any) -> Hashable:
    own_id = isinstance(item, dict) and (item.get("call_id") or item.get("tool_call_id") or item.get("id"))
    return (_kind(item), str(own_id)) if own_id else None


def _words(item: Any) -> Hashable:
    return passage_of(item).text or None


def _edits(path: str, old: Any, new: Any) -> Iterator[Edit]:
    before, after = json_text(old), json_text(new)
    if before == after:
        return
    edits: list[Edit] = []
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("type") in TOOL_HOLDER_TYPES and old.get("type") == new.get("type"):
            old, new = ({**item, "tools": _by_name(item.get("tools"))} for item in (old, new))
        for name in old | new:
            place = f"{path}.{name}" if path else name
            if name in old and name in new:
                edits += _edits(place, old[name], new[name])
            else:
                edits.append(Edit(place, *(json_text(side[name]) if name in side else None for side in (old, new))))
        # The order of a schema's properties reaches the prompt; that of an item's own fields does not.
        if not (edits or path):
            return
    elif isinstance(old, list) and isinstance(new, list):
        for old_at, new_at, has_moved in align(old, new, [orjson.dumps], [type]):
            if old_at is None or new_at is None or has_moved:
                edits += [] if old_at is None else [Edit(f"{path}[{old_at}]", json_text(old[old_at]), None)]
                edits += [] if new_at is None else [Edit(f"{path}[{new_at}]", None, json_text(new[new_at]))]
            else:
                edits += _edits(f"{path}[{new_at}]", old[old_at], new[new_at])
    yield from edits or [Edit(path, before, after)]
