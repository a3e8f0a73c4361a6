"""Requests and answers of any protocol as text: an item, a row of letters, or a whole conversation.

A body may have been edited by hand, so nothing here relies on its shape.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, Literal, NamedTuple

from relaycore.core.wire.ciphertext import open_envelope
from relaycore.core.wire.item_types import CALL_TYPES, OUTPUT_TYPES, TOOL_HOLDER_TYPES, type_of
from relaycore.core.wire.items import (
    Json,
    as_text,
    input_items,
    json_text,
    object_at,
    text_of,
    value_at,
    walk_tools,
    without,
)
from relaycore.core.wire.text import printable

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
_LONGEST_LINE = 400


class ItemText(NamedTuple):
    """An item as a heading and its text."""

    heading: str
    text: str


def history_of(body: Json) -> tuple[str, list[Any]]:
    """Return the name of a body's history, `input` or `messages`, and its items."""
    name = "messages" if "messages" in body and "input" not in body else "input"
    items = body["messages"] if name == "messages" else input_items(body)
    return name, items if isinstance(items, list) else [items]


def named_tools(tools: Any) -> Iterator[tuple[str, Any]]:
    """Yield each tool, of any protocol, with its full name."""
    for tool, groups in walk_tools(tools):
        if not (value_at(tool, "type") == "namespace" and tool.get("tools")):
            yield ".".join(map(_tool_name, (*groups, object_at(tool)))), tool


def _tool_name(tool: Json) -> str:
    return str(tool.get("name") or value_at(tool, "function", "name") or tool.get("type"))


def heading_and_text(item: Any) -> ItemText:
    if not isinstance(item, dict):
        return ItemText("?", json_text(item))
    kind = str(type_of(item))
    if kind in CALL_TYPES:
        name = ".".join(str(item[field]) for field in ("namespace", "name") if item.get(field)) or "tool_search"
        return ItemText(f"call {name} ({item.get('call_id')})", as_text(item.get("input") or item.get("arguments")))
    if kind in TOOL_HOLDER_TYPES:
        return ItemText(kind, ", ".join(name.removeprefix("functions.") for name, _ in named_tools(item.get("tools"))))
    if kind in OUTPUT_TYPES:
        return ItemText(f"output ({item.get('call_id')})", _content_text(item.get("output")))
    if kind == "message":
        answers = f" ({item['tool_call_id']})" if "tool_call_id" in item else ""
        return ItemText(f"{item.get('role')}{answers}", "\n".join(filter(None, _message_texts(item))))
    text = _content_text(item.get("content")) or _content_text(item.get("summary"))
    if not text and isinstance(item.get("encrypted_content"), str):
        text = _encrypted_text(item["encrypted_content"])
    others = {name: value for name, value in item.items() if value and name not in ("type", "id", "status", "content")}
    return ItemText(kind, text or (json_text(others) if others else ""))


def _content_text(content: Any) -> str:
    """Return the text of some content, with a note in brackets for each part that is not text."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_part_text, content)))
    return as_text(content)


def lines_of(text: str, most: int | None = None) -> list[str]:
    """Split a text into lines that are safe for a terminal. With `most`, long texts and long lines are shortened."""
    lines = text.replace("\t", "    ").split("\n") if text else []
    if most is None:
        return [line if line.isprintable() else printable(line) for line in lines]
    if len(lines) > most + 1:
        lines = [*lines[: most - most // 3], f"({len(lines) - most} more lines)", *lines[len(lines) - most // 3 :]]
    return [printable(line, _LONGEST_LINE) for line in lines]


def _message_texts(message: Json) -> Iterator[str]:
    """Yield a message's texts, including the reasoning and calls that Chat keeps in it."""
    for name in _REASONING_FIELDS:
        if message.get(name):
            yield f"[{name}] {as_text(message[name])}"
    yield _content_text(message.get("content"))
    calls = message.get("tool_calls")
    for call in map(object_at, calls if isinstance(calls, list) else ()):
        function = object_at(call, "function")
        yield f"[call {function.get('name')} ({call.get('id')})] {as_text(function.get('arguments'))}"


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    match kind := part.get("type"):
        case _ if isinstance(part.get("text"), str):
            return str(part["text"])
        case "input_image" | "image_url" | "image":
            return f"[image: {_source(part.get('image_url') or part.get('source') or part.get('file_id'))}]"
        case "input_file":
            source = _source(part.get("file_data") or part.get("file_url") or part.get("file_id"))
            return f"[file {part.get('filename') or ''}: {source}]"
        case "thinking":
            return f"[thinking] {_content_text(part.get('thinking'))}"
        case "tool_use":
            return f"[call {part.get('name')} ({part.get('id')})] {as_text(part.get('input'))}"
        case "tool_result":
            return f"[output ({part.get('tool_use_id')})] {_content_text(part.get('content'))}"
        case "encrypted_content" | "redacted_thinking":
            return _encrypted_text(str(part.get("encrypted_content") or part.get("data")))
    return f"[{kind}] {json_text(without(part, 'type'))[:200]}"


def _source(source: Any) -> str:
    if isinstance(source, dict) and isinstance(source.get("data"), str):
        return f"{source.get('media_type')}, {len(source['data']) * 3 // 4:,} bytes"
    address = str(source.get("url") if isinstance(source, dict) else source)
    if not address.startswith("data:"):
        return address
    header, _, data = address.removeprefix("data:").partition(",")
    return f"{header.partition(';')[0][:60]}, {len(data) * 3 // 4:,} bytes"


def _encrypted_text(text: str) -> str:
    """Return the readable text of an `encrypted_content`, or a placeholder with its length if it is ciphertext."""
    summary = open_envelope(text)
    return f"[encrypted, {len(text):,} characters]" if summary is None else summary


LEGEND = "U user, D developer, A assistant, R reasoning, r without text, ph placeholder, C call, O output, T tools"

_LETTERS = {"user": "U", "developer": "D", "system": "S", "assistant": "A", "additional_tools": "T"}
_LETTERS |= {"web_search_call": "W", "agent_message": "agent", "compaction_trigger": "trigger"}
_ROW_LIMIT, _CONTEXT = 48, 4


def _symbols(items: list[Json]) -> list[str]:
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
    """Write a history as a row of letters, with `marked` items in brackets.

    A long history shows only its end and the items near the first marks.
    """
    words = [f"[{word}]" if index in marked else word for index, word in enumerate(_symbols(items))]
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


def legend_for(*rows: str) -> str:
    used = set(re.findall(r"[A-Za-z]+", " ".join(rows)))
    return ", ".join(entry for entry in LEGEND.split(", ") if entry.split()[0] in used)


def describe(item: Json, limit: int = 60) -> str:
    """Describe an item in one line."""
    heading, text = heading_and_text(item)
    return printable(heading, 100) + (f": {printable(text, limit)}" if text else "")


type Notes = Mapping[int | None, Iterable[str]]
"""Notes by an item's position; those under None are about the whole request."""

SHORT_TEXT_LINES = 12
_PROMPT_FIELDS = ("instructions", "system")


class StyledLine(NamedTuple):
    kind: Literal["heading", "text", "note"]
    text: str


def request_lines(body: Json, notes: Notes, most: int | None) -> Iterator[StyledLine]:
    """Lay out a request as a conversation. Each text is cut to `most` lines, if that is given."""
    name, items = history_of(body)
    fields = without(body, name, "tools", "client_metadata", *_PROMPT_FIELDS)
    settings = "\n".join(f"{key}: {json_text(value)}" for key, value in fields.items())
    yield from _section("settings", settings, most, notes.get(None, ()))
    if tools := [tool for tool, _ in named_tools(body.get("tools"))]:
        yield from _section(f"tools ({len(tools)})", ", ".join(tools), most)
    for field in _PROMPT_FIELDS:
        if body.get(field):
            yield from _section(field, _content_text(body[field]), most)
    yield from item_lines(name, items, notes, most)


def item_lines(name: str, items: list[Any], notes: Notes, most: int | None) -> Iterator[StyledLine]:
    for position, item in enumerate(items):
        heading, text = heading_and_text(item)
        yield from _section(f"{name}[{position}] {heading}", text, most, notes.get(position, ()))


def _section(heading: str, text: str, most: int | None, notes: Iterable[str] = ()) -> Iterator[StyledLine]:
    yield StyledLine("heading", printable(heading, 200))
    if text:
        yield StyledLine("text", "    " + "\n    ".join(lines_of(text, most)))
    for note in dict.fromkeys(notes):
        yield StyledLine("note", f"  # {printable(note)}")
