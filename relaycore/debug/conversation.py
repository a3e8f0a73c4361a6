"""A history in forms that a person can read: a compact row, one line an item, or the whole conversation."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from relaycore.repair.declarations import declarations
from relaycore.sources.exchange import assemble
from relaycore.wire.errors import read_error
from relaycore.wire.items import (
    CALL_TYPES,
    OUTPUT_TYPES,
    Json,
    input_items,
    json_or_none,
    json_text,
    text_of,
    type_of,
)
from relaycore.wire.text import printable

LEGEND = "U user, D developer, A assistant, R reasoning, r without text, ph placeholder, C call, O output, T tools"

_LETTERS = {"user": "U", "developer": "D", "system": "S", "assistant": "A", "additional_tools": "T"}
_LETTERS |= {"web_search_call": "W", "agent_message": "agent", "compaction_trigger": "trigger"}
_ROW_LIMIT, _CONTEXT = 48, 4


def symbols(items: list[Json]) -> list[str]:
    numbers: dict[str | None, int] = {}
    found = []
    for item in items:
        kind = type_of(item)
        if kind in CALL_TYPES or kind in OUTPUT_TYPES:
            number = numbers.setdefault(item["call_id"], len(numbers) + 1) if item.get("call_id") else "?"
            found.append(f"{'C' if kind in CALL_TYPES else 'O'}{number}")
        elif kind == "reasoning":
            text = text_of(item.get("content"))
            found.append("R" if text.strip() else "ph" if text else "r")
        else:
            name = item["role"] if kind == "message" else kind
            found.append(_LETTERS.get(name) or printable(name, 24))
    return found


def row(items: list[Json], marked: Collection[int] = (), around: Collection[int] | None = None) -> str:
    """Marked items stand in brackets. A long history shows only its end and what is near the first marks."""
    words = [f"[{word}]" if index in marked else word for index, word in enumerate(symbols(items))]
    centres = [*sorted(marked if around is None else around)[:3], len(words) - _CONTEXT]
    parts = []
    for is_shown, group in groupby(
        enumerate(words), lambda pair: len(words) <= _ROW_LIMIT or any(abs(pair[0] - at) <= _CONTEXT for at in centres)
    ):
        stretch = [word for _, word in group]
        if not is_shown:
            parts.append(f"({len(stretch)} more)")
            continue
        for word, repeats in groupby(stretch):
            count = len(list(repeats))
            parts += [f"{word}*{count}"] if count > 2 else [word] * count
    return " ".join(parts)


def describe(item: Json, limit: int = 60) -> str:
    heading, text = _heading_and_text(item)
    return printable(heading, 100) + (f": {printable(text, limit)}" if text else "")


def show_request(body: Json, changes: Sequence[Sequence[Any]]) -> str:
    """`changes` are `[rule, position, detail]`, as in a dump."""
    notes: dict[int | None, dict[str, None]] = {}
    for label, position, *_ in changes:
        notes.setdefault(position, {})[label] = None
    items = input_items(body)
    lines = [f"model: {printable(body['model'])}", f"history: {row(items)}"]
    for position, item in [(None, {}), *enumerate(items)]:
        if position is not None:
            lines += _block(f"input[{position}] ", item)
        if position in notes:
            lines.append(f"  # repaired: {printable(', '.join(notes[position]))}")
    return "\n".join(lines) + "\n"


def show_answer(body: bytes) -> str:
    document = json_or_none(body)
    if isinstance(document, dict) and "output" not in document:
        return f"error: {printable(read_error(body).message)}\n"
    answer = assemble(body)
    lines = [f"ending: {answer.ending}", "tokens: {} in, {} cached, {} out".format(*answer.tokens())]
    lines += [f"error: {printable(answer.error.message)}"] if answer.error else []
    for index, item in enumerate(answer.items):
        lines += _block(f"output[{index}] ", item)
    return "\n".join(lines) + "\n"


def _block(prefix: str, item: Json, max_lines: int = 12) -> list[str]:
    heading, text = _heading_and_text(item)
    lines = text.splitlines()
    shown = [printable(line, 200) for line in lines[:max_lines]]
    shown += [f"({len(lines) - max_lines} more lines)"] if len(lines) > max_lines else []
    return [f"{prefix}{printable(heading, 100)}: |", *(f"    {line}" for line in shown)]


def _heading_and_text(item: Json) -> tuple[str, str]:
    kind = type_of(item)
    if kind in CALL_TYPES:
        name = ".".join(str(item[field]) for field in ("namespace", "name") if item.get(field)) or "tool_search"
        payload = item.get("input") or item.get("arguments") or ""
        return f"call {name} ({item.get('call_id')})", payload if isinstance(payload, str) else json_text(payload)
    if kind in ("additional_tools", "tool_search_output"):
        return kind, ", ".join(declared.tool.name for declared in declarations(item.get("tools"), None))
    if kind in OUTPUT_TYPES:
        return f"output ({item.get('call_id')})", text_of(item.get("output"))
    return item["role"] if kind == "message" else kind, text_of(item.get("content")) or text_of(item.get("summary"))
