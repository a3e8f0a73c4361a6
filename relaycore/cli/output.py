"""Print lines, fields, JSON and YAML. All text passes through `printable`, and none is read as markup."""

import io
import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import click
import orjson
from ruamel.yaml import YAML

from relaycore.core.wire.text import printable

# JSON escapes the other control characters itself.
_ACTS_ON_A_TERMINAL = re.compile(r"[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def print_line(text: str, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def print_heading(text: str) -> None:
    click.secho(printable(text), bold=True)


def warn(*lines: str) -> None:
    for line in lines:
        print_line(line, err=True)


def _plain(value: object) -> object:
    return int(orjson.dumps(value)) if isinstance(value, orjson.Fragment) else str(value)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, default=_plain))


def readable_json(value: Any) -> bytes:
    """Format JSON for reading. Unlike `print_json`, it is quick for megabytes and does not escape other scripts."""
    text = orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE).decode()
    return _ACTS_ON_A_TERMINAL.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def print_body(value: Any) -> None:
    click.echo(readable_json(value), nl=False)


def print_yaml(value: Any, *comments: str) -> None:
    """Print lines that can be pasted into a profile. The writer escapes whatever a terminal would act on."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.sort_base_mapping_type_on_output, writer.width = False, 120  # type: ignore[assignment]
    writer.dump(value, text)
    for line in (*(f"# {comment}" for comment in comments), *text.getvalue().splitlines()):
        print_line(line)


def print_field(label: str, text: object, colour: str | None = None, indent: int = 2) -> None:
    click.echo(" " * indent + click.style(f"{label:<9} ", fg=colour, dim=colour is None) + printable(text))


def local_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M:%S")


def write_json(path: Path, value: Any) -> None:
    with open(path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(json.dumps(value, indent=1, default=_plain) + "\n")
