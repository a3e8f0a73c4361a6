"""Edit a user's YAML file, and leave every other byte as it is."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import Reader

from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json, value_at, without
from relaycore.files import replace_file
from relaycore.profiles.files import parse_yaml

_WORD = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)
_LINE = re.compile(r"[A-Za-z_][\w./@:=$+ -]*[\w/]", re.ASCII)
_NOT_TEXT = ("true", "false", "null")


class YamlFile:
    """A user's YAML file, edited so that all other bytes stay: comments, quotes, line ends and encoding."""

    def __init__(self, path: Path) -> None:
        """Read a file that is valid YAML, or missing."""
        self.path, self.original = path, path.read_bytes() if path.exists() else b""
        self.encoding: str = Reader(self.original).encoding or "utf-8"
        self.text = self.original_text = self.original.decode(self.encoding)

    @property
    def data(self) -> bytes:
        return self.text.encode(self.encoding)

    @property
    def document(self) -> Json:
        return parse_yaml(self.path, self.data) or {}

    def entries(self, key: str) -> list[str]:
        """Return the entries of a list, which may be missing or one bare entry."""
        given = self.document.get(key) or []
        return [given] if isinstance(given, str) else given

    def new_lines(self) -> list[str]:
        """Return the added lines, each under the keys that hold it."""
        return _lines_only_in(self.text, self.original_text)

    def old_lines(self) -> list[str]:
        """Return the removed lines, each under the keys that held it."""
        return _lines_only_in(self.original_text, self.text)

    def check_unchanged(self) -> None:
        if YamlFile(self.path).original != self.original:
            raise SettingError(f"{self.path} has changed meanwhile; run this again")

    def write(self) -> None:
        replace_file(self.path, self.data)

    def update(self, values: Json, place: Sequence[str] = ()) -> None:
        """Set values. Mappings are merged, and any other value replaces the old one."""
        for key, value in values.items():
            old = value_at(self.document, *place, key)
            if isinstance(value, dict) and isinstance(old, dict):
                self.update(value, (*place, key))
            elif value != old:
                self._set((*place, key), value)

    def extend(self, key: str, entries: list[str], first: bool = False) -> None:
        """Add entries to a list, which may so far be missing, empty or one bare entry."""
        if not entries:
            return
        old, pair = self.entries(key), self._pair((key,))
        whole = [*entries, *old] if first else [*old, *entries]
        if not (pair and old and isinstance(node := pair[1], SequenceNode)):
            self._set((key,), whole)
        elif node.flow_style:
            start = node.value[0].start_mark.index if first else _end_of(node.value[-1])
            listed = ", ".join(map(_inline, entries))
            self._splice(start, start, f"{listed}, " if first else f", {listed}", (key,), whole)
        else:
            start = self._line_end(pair[0].end_mark.index) if first else self._last_line_end(node)
            self._splice(start, start, _block(entries, node.start_mark.column), (key,), whole)

    def replace_entry(self, key: str, old: str, new: str) -> None:
        """Replace one entry of a list. Its quotes and line breaks stay, if they can hold the new text."""
        given, node = self.document[key], self._node((key,))
        assert node
        value: Any = new
        if isinstance(given, list):
            index = given.index(old)
            node, value = node.value[index], [*given[:index], new, *given[index + 1 :]]
        start, end = node.start_mark.index, self._text_end(node)
        if found := re.compile(r"(\s+)".join(map(re.escape, old.split()))).search(self.text, start, end):
            first, *others = new.split()
            gaps = chain((gap if "\n" in gap else " " for gap in found.groups()), repeat(" "))
            folded = first + "".join(gap + word for gap, word in zip(gaps, others, strict=False))
            with suppress(SettingError):
                self._splice(*found.span(), folded if "\n" in found[0] else new.strip(), (key,), value)
                return
        self._splice(start, end, _inline(new), (key,), value)

    def remove_entry(self, key: str, entry: str) -> None:
        """Remove one entry of a list, and the list with its last entry."""
        rest, node = self.entries(key), self._node((key,))
        index = rest.index(entry)
        del rest[index]
        if isinstance(node, SequenceNode):
            start, in_flow = node.value[index].start_mark.index, bool(node.flow_style)
            start = start if in_flow else self.text.rindex("-", 0, start)
            expected = self.document | {key: rest if rest or in_flow else None}
            self._cut(start, self._text_end(node.value[index]), in_flow, (key,), expected)
            emptied = self._node((key,))
            if emptied and "#" in self.text[emptied.start_mark.index : emptied.end_mark.index]:
                return
        if not rest:
            self.remove((key,))

    def remove(self, place: Sequence[str]) -> None:
        """Remove a key with its value."""
        holder, pair, document = self._node(place[:-1]), self._pair(place), self.document
        if not (pair and isinstance(holder, MappingNode)):
            raise self._unsupported(place)
        in_flow, rest = bool(holder.flow_style), without(value_at(document, *place[:-1]), place[-1])
        expected = _with(document, place[:-1], rest if rest or in_flow else None) if place[:-1] else rest
        end = self._text_end(pair[1]) or self.text.index(":", pair[0].end_mark.index) + 1
        self._cut(pair[0].start_mark.index, end, in_flow, place, expected)

    def _cut(self, start: int, end: int, in_flow: bool, place: Sequence[str], expected: Json) -> None:
        """Delete some text with its comma, and its line if that is then empty. A comment after it stays."""
        before, after = self.text[:start], self.text[end:]
        if in_flow and (comma := re.match(r"\s*,[ \t]*", after)):
            after = after[comma.end() :]
        elif in_flow:
            before = re.sub(r",[ \t]*\Z", "", before)
        margin = before.rstrip(" \t")
        if margin in ("", "\ufeff") or margin.endswith(("\r", "\n")):
            after = after.lstrip(" \t")
            if not after:
                before = re.sub(r"(\r\n|\r|\n)\Z", "", margin)
            elif line_end := re.match(r"\r\n|\r|\n", after):
                before, after = margin, after[line_end.end() :]
        self._accept(before + after, place, expected)

    def _set(self, place: Sequence[str], value: Any) -> None:
        holder, pair = self._node(place[:-1]), self._pair(place)
        in_flow = isinstance(holder, MappingNode) and holder.flow_style
        if pair:
            start = self.text.index(":", pair[0].end_mark.index) + 1
            end = _end_of(pair[1]) or start
            if in_flow or not _is_block(value):
                self._splice(start, end, f" {_inline(value)}", place, value)
            else:
                rest = self.text[end : self._line_end(end)]
                block = _block(value, pair[0].start_mark.column + 2)
                self._splice(start, end + len(rest), rest + block, place, value)
        elif in_flow and holder:
            start = self.text.index("{", holder.start_mark.index) + 1
            entry = f"{_inline(place[-1])}: {_inline(value)}"
            self._splice(start, start, f"{entry}, " if holder.value else entry, place, value)
        elif isinstance(holder, MappingNode):
            start = self._last_line_end(holder)
            self._splice(start, start, _block({place[-1]: value}, holder.value[0][0].start_mark.column), place, value)
        else:
            start = len(self.text.rstrip("\r\n"))
            block = _block({place[-1]: value}, 0)
            self._splice(start, len(self.text), (block if start else block[1:]) + "\n", place, value)

    def _splice(self, start: int, end: int, new: str, place: Sequence[str], value: Any) -> None:
        line_end = "\r\n" if "\r\n" in self.text else "\n"
        text = self.text[:start] + re.sub(r"\r?\n", line_end, new) + self.text[end:]
        self._accept(text, place, _with(self.document, place, value))

    def _accept(self, text: str, place: Sequence[str], expected: Json) -> None:
        """Take an edited text if it parses as expected. With anchors, an edit can change more than was meant."""
        with suppress(SettingError):
            if (parse_yaml(self.path, text.encode(self.encoding)) or {}) == expected:
                self.text = text
                return
        raise self._unsupported(place)

    def _unsupported(self, place: Sequence[str]) -> SettingError:
        return SettingError(f"{self.path}: {'.'.join(place)} is written in a form of YAML that must be edited by hand")

    def _node(self, place: Sequence[str]) -> Node | None:
        if not place:
            root: Node | None = YAML(typ="safe", pure=True).compose(self.text)
            return root
        pair = self._pair(place)
        return pair[1] if pair else None

    def _pair(self, place: Sequence[str]) -> tuple[Node, Node] | None:
        holder = self._node(place[:-1])
        pairs = holder.value if isinstance(holder, MappingNode) else ()
        return next((pair for pair in pairs if pair[0].value == place[-1]), None)

    def _last_line_end(self, node: Node) -> int:
        return self._line_end(self._text_end(node))

    def _text_end(self, node: Node) -> int:
        return len(self.text[: _end_of(node)].rstrip())

    def _line_end(self, index: int) -> int:
        found = re.compile(r"[\r\n]").search(self.text, index)
        return found.start() if found else len(self.text)


def _lines_only_in(text: str, other: str) -> list[str]:
    lines, others = (one.lstrip("\ufeff").splitlines() for one in (text, other))
    shown = {index for index, line in enumerate(lines) if line.strip() and line not in others}
    shown = {index for index in shown if not lines[index].lstrip().startswith("#")}
    for index in list(shown):
        indent = _indent_of(lines[index])
        for above in reversed(range(index)):
            if re.match(r" *[^#\s]", lines[above]) and _indent_of(lines[above]) < indent:
                shown.add(above)
                indent = _indent_of(lines[above])
    return [lines[index] for index in sorted(shown)]


def _with(document: Json, place: Sequence[str], value: Any) -> Json:
    return {**document, place[0]: _with(document[place[0]], place[1:], value) if place[1:] else value}


def _end_of(node: Node) -> int:
    """Return where a node's text ends, or 0 if it has none. A block's own end mark lies past trailing comments."""
    if isinstance(node, ScalarNode) or node.flow_style:  # type: ignore[attr-defined]
        return 0 if node.start_mark.index == node.end_mark.index else int(node.end_mark.index)
    last = node.value[-1]
    return max(map(_end_of, last)) if isinstance(node, MappingNode) else _end_of(last)


def _indent_of(line: str) -> int:
    """Return a line's indent. A list's dash counts as indent, since it may stand in its key's column."""
    return len(line) - len(line.lstrip(" -"))


def _is_block(value: Any) -> bool:
    """Whether a value is written in block style: a list of `key=value` lines, or a mapping of mappings."""
    if isinstance(value, list):
        return any("=" in str(entry) for entry in value)
    return isinstance(value, dict) and bool(value) and all(isinstance(inner, dict) for inner in value.values())


def _block(value: Json | list[str], indent: int) -> str:
    """Write a value in block style, with a line break before each line."""
    margin = "\n" + " " * indent
    if isinstance(value, list):
        return "".join(f"{margin}- {_as_line(entry)}" for entry in value)
    return "".join(
        f"{margin}{_inline(key)}:" + (_block(inner, indent + 2) if _is_block(inner) else f" {_inline(inner)}")
        for key, inner in value.items()
    )


def _as_line(text: str) -> str:
    return text if _LINE.fullmatch(text) and ": " not in text else _inline(text)


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(key)}: {_inline(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, str) and _WORD.fullmatch(value) and value.lower() not in _NOT_TEXT:
        return value
    return json.dumps(value, ensure_ascii=False)
