"""Tables that fit the terminal, one line a row, and are whole and plain in a pipe. Quick for thousands of rows."""

import os
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

import click
from rich.cells import cell_len, set_cell_size

from relaycore.wire.text import printable

_GAP = "  "


class Column(NamedTuple):
    heading: str
    is_number: bool = False
    least: int = 0
    """If set, its cells may be cut down to this width."""
    spare: int = 0
    """If set, it may be left out; the highest goes first."""


def terminal_width() -> int | None:
    """None in a pipe, unless `COLUMNS` says otherwise."""
    has_width = sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdigit()
    return shutil.get_terminal_size().columns if has_width else None


def fitted(text: str, width: int | None) -> str:
    if width is None or _width(text) <= width:
        return text
    return set_cell_size(text, max(0, width - 1)) + "…"


class Table:
    def __init__(self, columns: Sequence[Column], rows: Sequence[Sequence[str]]) -> None:
        """The widths come from these rows. A column that is empty in all of them is left out."""
        self._columns, self._limit = columns, terminal_width()
        wanted = {
            at: max(_width(text) for text in (column.heading, *(printable(row[at]) for row in rows)))
            for at, column in enumerate(columns)
            if any(row[at] for row in rows)
        }
        self._widths = wanted if self._limit is None else self._narrowed(wanted, self._limit)

    def heading(self) -> str:
        return click.style(self.line([column.heading for column in self._columns]), bold=True)

    def line(self, row: Sequence[str]) -> str:
        cells = []
        for at, width in self._widths.items():
            column, text = self._columns[at], printable(row[at])
            text = fitted(text, width) if column.least and self._limit else text
            padding = " " * (width - _width(text))
            cells.append(padding + text if column.is_number else text + padding)
        return fitted(_GAP.join(cells).rstrip(), self._limit)

    def _narrowed(self, wanted: dict[int, int], limit: int) -> dict[int, int]:
        widths = {at: min(width, self._columns[at].least or width) for at, width in wanted.items()}

        def room() -> int:
            return limit - sum(widths.values()) - len(_GAP) * (len(widths) - 1)

        for at in sorted(widths, key=lambda at: -self._columns[at].spare):
            if room() < 0 and self._columns[at].spare:
                del widths[at]
        while room() > 0 and (narrow := [at for at in widths if widths[at] < wanted[at]]):
            widths[min(narrow, key=widths.__getitem__)] += 1
        return widths


def print_rows(columns: Sequence[Column], rows: Sequence[Sequence[str]]) -> None:
    table = Table(columns, rows)
    click.echo("\n".join([table.heading(), *map(table.line, rows)]))


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
