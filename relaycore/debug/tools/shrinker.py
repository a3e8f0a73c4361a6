"""Delta debugging for requests: remove items, fields and words for as long as a test still fails."""

import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import orjson

from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.item_types import split_rounds
from relaycore.core.wire.items import Json, input_items, json_or_none, json_text, without
from relaycore.core.wire.request import check_request

type _Path = tuple[str | int, ...]

# Without these a request means something else; `stream` lets an accepted one be dropped at once.
_ESSENTIAL = {"model", "input", "stream", "type", "role", "call_id", "name", "content", "output", "arguments", "text"}
_LONG_TEXT = 24
_PROSE = ("text", "content", "output", "input", "arguments", "instructions", "description", "refusal")
# From Thai on, Unicode has the scripts that put no spaces between words. Each of their characters counts as one.
_WORD = re.compile(r"(?:[^\W\u0e00-\U0010ffff]{1,32}|\S)\s*|\s+")
_MOST_PIECES_KEPT = 8
SHORTENED = ("x", "{}")
"""What replaces a text, and a call's arguments, that did not matter."""


class Shrinker:
    """Removes parts of a request for as long as it still fails (delta debugging)."""

    def __init__(self, body: Json, still_fails: Callable[[Json], bool]) -> None:
        """An exception from `still_fails` ends the search, and `best` stays valid."""
        self.best, self._still_fails = body, still_fails
        self.places = list(range(len(input_items(body))))
        """Where each item of `best` was in the original."""
        self.is_finished = False
        self._has_tried_texts = False
        self._tried: set[int] = set()

    def run(self, cuts_texts: bool) -> None:
        if isinstance(self.best.get("input"), list):
            self._drop_rounds()
            self._drop_calls()
        self._shrink(())
        self._shorten_texts()
        self._has_tried_texts = cuts_texts
        for path in self.needed_texts():
            self._cut_text(path)
        while not self.is_finished:  # Repeat, since removing one part can make another removable.
            before = self.best
            self._shrink(())
            self.is_finished = self.best is before

    def needed_texts(self) -> dict[_Path, str]:
        """Return the texts that the error depends on, as far as the search has found."""
        paths = _texts(self.best, ()) if self._has_tried_texts else []
        return {path: _text_at(self.best, path) for path in paths if path[-1] in _PROSE}

    def _drop_rounds(self) -> None:
        _reduce(split_rounds(self.best["input"]), lambda kept: self._try_at(("input",), list(chain(*kept))))

    def _drop_calls(self) -> None:
        """Drop calls together with their outputs."""
        items = self.best["input"]

        def fails(kept: list[str]) -> bool:
            return self._try_at(("input",), [one for one in items if not one.get("call_id") or one["call_id"] in kept])

        _reduce(list(dict.fromkeys(item["call_id"] for item in items if item.get("call_id"))), fails)

    def _shrink(self, path: _Path) -> None:
        """Remove elements or fields of the container at `path`, then of those that remain."""
        value = _at(self.best, path)
        if isinstance(value, list):
            _reduce(value, lambda kept: self._try_at(path, kept))
        elif isinstance(value, dict):
            optional = [name for name in value if not _is_essential(path, name)]
            _reduce(optional, lambda kept: self._try_at(path, without(value, *set(optional).difference(kept))))
        for key, _ in _children(_at(self.best, path)):
            self._shrink((*path, key))

    def _shorten_texts(self) -> None:
        base = self.best
        paths = _texts(base, ())

        def fails(kept: list[_Path]) -> bool:
            body = base
            for path in set(paths) - set(kept):
                body = _replaced(body, path, "{}" if path[-1] == "arguments" else "x")
            return self._try(body)

        _reduce(paths, fails)

    def _cut_text(self, path: _Path) -> None:
        """Cut a text down to the part that is refused: by words, and then by characters at its ends."""
        base = self.best

        def fails(pieces: Iterable[str]) -> bool:
            return self._try(with_text(base, path, "".join(pieces)))

        words = words_of(_text_at(base, path))
        words = words[: len(words) - _most(len(words) - 1, lambda n: fails(words[:-n]))]
        # The refused words are now the last ones, and usually few.
        too_few = _most(len(words) - 1, lambda n: not fails(words[-n:]), expects_few=True)
        first, *rest = words[-too_few - 1 :] or [""]
        # If the text's length is at fault, no word of it can go, and trying each would spend the budget.
        middle = _reduce(rest[:-1], lambda kept: fails([first, *kept, *rest[-1:]]), _MOST_PIECES_KEPT)
        text = "".join([first, *middle, *rest[-1:]])
        text = text[: len(text) - _most(len(text) - 1, lambda n: fails(text[:-n]), expects_few=True)]
        _most(len(text) - 1, lambda n: fails(text[n:]), expects_few=True)

    def _try_at(self, path: _Path, value: Any) -> bool:
        return self._try(_replaced(self.best, path, value))

    def _try(self, body: Json) -> bool:
        """Test a body, unless it is invalid or was tested before. If it still fails, it becomes `best`."""
        if (fingerprint := hash(orjson.dumps(body))) in self._tried:
            return False
        self._tried.add(fingerprint)
        try:
            check_request(body)
        except RelayError:
            return False
        if body.get("input") == [] or not self._still_fails(body):
            return False
        # A step either removes items and keeps the others as they are, or changes items where they stand.
        if len(items := input_items(body)) < len(self.places):
            kept = set(map(id, items))
            self.places = [at for at, item in zip(self.places, input_items(self.best), strict=True) if id(item) in kept]
        self.best = body
        return True


def _is_essential(path: _Path, name: str) -> bool:
    """Whether a field must stay. A request's own `text` is only a setting, and a schema's properties have any names."""
    return name in _ESSENTIAL and (path[-1] != "properties" if path else name != "text")


def _reduce[T](units: list[T], fails: Callable[[list[T]], bool], most_kept: int | None = None) -> list[T]:
    """Drop ever smaller runs of units while the rest still fails. One culprit among n costs about 2 log n tries.

    It gives up once `most_kept` runs of one size have proved to be needed.
    """
    size = len(units)
    while units and size:
        start = 0
        while start < len(units):
            rest = units[:start] + units[start + size :]
            if fails(rest):
                units = rest
            else:
                start += size
        is_hopeless = most_kept is not None and len(units) > size * (most_kept - 1)
        size = (min(size, len(units)) + 1) // 2 if size > 1 and not is_hopeless else 0
    return units


def _most(limit: int, holds: Callable[[int], bool], expects_few: bool = False) -> int:
    """Return the largest number up to `limit` for which `holds` is true, by bisection. It is taken to hold for 0."""
    low, high = 0, limit
    while low < high:
        guess = (low + high + 1) // 2
        if expects_few:
            guess = min(guess, max(1, 2 * low))
        low, high = (guess, high) if holds(guess) else (low, guess - 1)
    return low


def words_of(text: str) -> list[str]:
    """Split a text into words, each with the white space after it."""
    return _WORD.findall(text)


def with_text(body: Json, path: _Path, text: str) -> Json:
    """Replace the text at a path. A call's arguments stay a JSON object."""
    replaced: Json = _replaced(body, path, json_text({"x": text}) if path[-1] == "arguments" else text)
    return replaced


def _text_at(body: Json, path: _Path) -> str:
    text: str = _at(body, path)
    arguments = json_or_none(text.encode()) if path[-1] == "arguments" else None
    if not isinstance(arguments, dict):
        return text
    return " ".join(value if isinstance(value, str) else json_text(value) for value in arguments.values())


def _at(value: Any, path: _Path) -> Any:
    return _at(value[path[0]], path[1:]) if path else value


def _replaced(value: Any, path: _Path, new: Any) -> Any:
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = _replaced(value[path[0]], path[1:], new)
    return copy


def _texts(value: Any, path: _Path) -> list[_Path]:
    """Return the paths of the prose and of other long strings, unless they have been shortened."""
    if isinstance(value, str):
        is_long = len(value) > _LONG_TEXT and path[-1] not in ("model", "type", "call_id", "name")
        return [path] if is_long or (path[-1] in _PROSE and value not in ("", *SHORTENED)) else []
    return [found for key, child in _children(value) for found in _texts(child, (*path, key))]


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
