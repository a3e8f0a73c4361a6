"""Read Codex's TOML files, and edit them reversibly. No copy of a file is kept, since it may hold keys."""

import json
import re
import tomllib
from collections.abc import Callable, MutableMapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import ParseError, TOMLKitError
from tomlkit.items import InlineTable

from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import digest

BOM = "\ufeff"


def read_text(path: Path) -> str:
    """Return a file's text with its BOM and line ends intact. A missing file is empty."""
    try:
        return path.read_bytes().decode()
    except FileNotFoundError:
        return ""
    except UnicodeError:
        raise SettingError(f"{path} is not UTF-8 text") from None


def parse(text: str, path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(text.removeprefix(BOM))
    except ParseError as error:
        raise SettingError(f"{path} is not valid TOML (at line {error.line}, column {error.col + 1})") from None
    except TOMLKitError as error:
        raise SettingError(f"{path} is not valid TOML: {error}") from None


def is_same_file(one: Path, other: Path) -> bool:
    return one.resolve() == other.resolve() or (one.exists() and other.exists() and one.samefile(other))


type ConfigKey = tuple[str, ...]
type ConfigValue = str | bool

_TOKEN = re.compile(r"[\w-]+|.", re.DOTALL)


class ConfigChange(NamedTuple):
    key: ConfigKey
    new: ConfigValue
    old: str | None
    """The old value as it was written, quotes included. None if the key was absent."""


class Layout(NamedTuple):
    """What is needed to restore the spacing and order that tomlkit loses when changes are undone."""

    digest: str = ""
    pieces: Sequence[str | Sequence[int]] = ()
    """How to rebuild the original: ranges of tokens to copy from the undone text, and literal tokens.

    Only tokens that the undone text lacks are stored as literals, so they hold no secret.
    """

    @classmethod
    def between(cls, undone: str, original: str) -> "Layout":
        if undone == original:
            return cls()
        have, want = _TOKEN.findall(undone), _TOKEN.findall(original)
        places = {token: (index, index + 1) for index, token in enumerate(have)}
        pieces: list[str | Sequence[int]] = []
        for tag, start, end, first, last in SequenceMatcher(None, have, want).get_opcodes():
            pieces += [(start, end)] if tag == "equal" else [places.get(token, token) for token in want[first:last]]
        return cls(digest(undone, 64), pieces)

    def restored(self, undone: str) -> str:
        if digest(undone, 64) != self.digest:
            return undone
        tokens = _TOKEN.findall(undone)
        return "".join(one if isinstance(one, str) else "".join(tokens[one[0] : one[1]]) for one in self.pieces)


def as_toml(value: ConfigValue) -> str:
    return json.dumps(value, ensure_ascii=False)


def written_at(document: Any, key: ConfigKey) -> str | None:
    """Return a key's value as it is written, or None if the key is absent."""
    for name in key:
        if not isinstance(document, MutableMapping) or name not in document:
            return None
        document = document[name]
    return str(tomlkit.item(document).as_string())


def applied(text: str, path: Path, changes: Sequence[ConfigChange]) -> str:
    def apply(document: Any) -> None:
        dotted = {key.key for key, _ in document.body if key and key.is_dotted()}
        for change in changes:
            # tomlkit would open a table among the dotted keys, which would capture the lines after it.
            if change.key[0] in dotted and written_at(document, change.key[:-1]) is None:
                document.append(tomlkit.key(change.key), change.new)
                continue
            table = document
            for depth, name in enumerate(change.key[:-1], 2):
                if name not in table:
                    is_inline = isinstance(table, InlineTable)
                    table[name] = tomlkit.inline_table() if is_inline else tomlkit.table(depth < len(change.key))
                table = table[name]
            table[change.key[-1]] = change.new

    return edited(text, path, apply)


def undone(text: str, path: Path, changes: Sequence[ConfigChange]) -> str:
    """Undo the changes, except where the user has since changed the value."""

    def undo(document: Any) -> None:
        for change in changes:
            _undo(document, change.key, change)
            providers = document.get("model_providers")
            if change.old and change.key[-1] == "base_url" and isinstance(providers, MutableMapping):
                for name in list(providers):  # The user may have renamed the provider, or copied it.
                    _undo(providers, (name, "base_url"), change)

    return edited(text, path, undo)


def _undo(table: Any, key: ConfigKey, change: ConfigChange) -> None:
    name = key[0]
    if not isinstance(table, MutableMapping) or name not in table:
        return
    if len(key) > 1:
        was_filled = bool(table[name])
        _undo(table[name], key[1:], change)
        if was_filled and name in table and not table[name]:
            del table[name]
    elif table[name] == change.new:
        put_back(table, name, change.old)


def put_back(table: MutableMapping[str, Any], name: str, written: str | None) -> None:
    if written is None:
        del table[name]
    else:
        table[name] = tomlkit.value(written)


def edited(text: str, path: Path, edit: Callable[[Any], None]) -> str:
    is_crlf = text.count("\r\n") == text.count("\n") > 0
    lines = text.replace("\r\n", "\n") if is_crlf else text
    # tomlkit can append a key to an unterminated last line.
    document = parse(lines.removesuffix("\n") + "\n" if lines.removeprefix(BOM) else "", path)
    before = document.unwrap()
    edit(document)
    if document.unwrap() == before:
        return text
    if _values_in(result := tomlkit.dumps(document)) != _values_in(tomlkit.dumps(document.unwrap())):
        raise SettingError(f"{path} cannot be edited safely; write each provider as a [model_providers.NAME] table")
    if is_crlf:
        result = result.replace("\n", "\r\n")
    return BOM + result if text.startswith(BOM) else result


def _values_in(text: str) -> str | None:
    try:
        return json.dumps(tomllib.loads(text), sort_keys=True, default=str)
    except ValueError:
        return None
