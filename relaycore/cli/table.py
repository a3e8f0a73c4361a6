"""Tables that fit the terminal, and are whole and plain in a pipe. They are quick for thousands of rows."""

import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import click
from rich.cells import cell_len, set_cell_size

from relaycore.core.wire.text import printable

_GAP = "  "


class Column(NamedTuple):
    heading: str
    is_number: bool = False
    min_width: int = 0
    """If set, the column may be narrowed to this width."""
    drop_rank: int = 0
    """If set, the column may be left out; the highest goes first."""
    wraps: bool = False
    """A cell that is too wide continues on the next line, and is not cut."""
    shrinks_last: bool = False
    """The column is narrowed only if leaving out others is not enough."""


def terminal_width() -> int | None:
    """Return the width to fit. It is None in a pipe, unless `COLUMNS` says otherwise."""
    has_width = sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdigit()
    return shutil.get_terminal_size().columns if has_width else None


def truncated(text: str, width: int | None) -> str:
    if width is None or _width(text) <= width:
        return text
    return set_cell_size(text, max(0, width - 1)) + "…"


class Table:
    """The layout of a table. A cell is any value, or a list of lines."""

    def __init__(self, columns: Sequence[Column], rows: Sequence[Sequence[object]]) -> None:
        """Take the widths from these rows, and leave out a column that is empty in all of them."""
        self._columns, self._limit = columns, terminal_width()
        wanted = {
            at: max(_width(line) for cell in (column.heading, *(row[at] for row in rows)) for line in _lines(cell))
            for at, column in enumerate(columns)
            if any(row[at] for row in rows) or (column.wraps and column.heading)
        }
        self._widths = wanted if self._limit is None else self._narrowed(wanted, rows, self._limit)

    def heading(self) -> str:
        return click.style(self.line([column.heading for column in self._columns]), bold=True)

    def line(self, row: Sequence[object]) -> str:
        """Return a row as text, which has several lines if a cell has."""
        cells = [self._cell_lines(row[at], self._columns[at], width) for at, width in self._widths.items()]
        return "\n".join(map(self._joined, zip_longest(*cells, fillvalue="")))

    def _cell_lines(self, cell: object, column: Column, width: int) -> list[str]:
        lines = _lines(cell)
        if not (column.min_width and self._limit):
            return lines
        if column.wraps:
            return [piece for line in lines for piece in _wrapped(line, width)]
        return [truncated(line, width) for line in lines]

    def _joined(self, texts: Sequence[str]) -> str:
        cells = []
        for text, (at, width) in zip(texts, self._widths.items(), strict=True):
            padding = " " * (width - _width(text))
            cells.append(padding + text if self._columns[at].is_number else text + padding)
        return truncated(_GAP.join(cells).rstrip(), self._limit)

    def _narrowed(self, wanted: dict[int, int], rows: Sequence[Sequence[object]], limit: int) -> dict[int, int]:
        least = {at: min(width, self._columns[at].min_width or width) for at, width in wanted.items()}
        widths = {at: wanted[at] if self._columns[at].shrinks_last else width for at, width in least.items()}
        for at in (at for at in widths if self._columns[at].wraps):
            text = " ".join(line for row in rows for line in _lines(row[at]))
            widths[at] = max(widths[at], *map(_width, f"{self._columns[at].heading} {text}".split()), 0)

        def room() -> int:
            return limit - sum(widths.values()) - len(_GAP) * (len(widths) - 1)

        for at in sorted(widths, key=lambda at: -self._columns[at].drop_rank):
            if room() < 0 and self._columns[at].drop_rank:
                del widths[at]
        # Words and names are split last, and those in the first column, which names the row, last of all.
        while room() < 0 and (wide := [at for at in widths if widths[at] > least[at]]):
            widths[max(wide, key=lambda at: widths[at] / 2 if at == 0 else widths[at])] -= 1
        while room() > 0 and (narrow := [at for at in widths if widths[at] < wanted[at]]):
            widths[min(narrow, key=widths.__getitem__)] += 1
        return widths


def print_table(columns: Iterable[Column | str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A column that is given only as its heading wraps, so that none of its text is lost."""
    rows = list(rows)
    table = Table([Column(one, min_width=2, wraps=True) if isinstance(one, str) else one for one in columns], rows)
    click.echo("\n".join([table.heading(), *map(table.line, rows)]))


def _lines(cell: object) -> list[str]:
    return list(map(printable, cell if isinstance(cell, list) else [cell]))


def _wrapped(text: str, width: int) -> list[str]:
    if _width(text) <= width:
        return [text]
    from rich.console import Console  # Slow to import, and most tables fit.
    from rich.text import Text

    return [line.plain.rstrip() for line in Text(text).wrap(Console(), width, overflow="fold")]


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
