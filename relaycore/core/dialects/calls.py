"""Assemble an answer's tool calls from their streamed pieces.

Servers omit, repeat, reuse and renumber both ids and indexes, so neither is trusted alone. Arguments that begin after
complete ones always start another call. Duplicates are dropped only at the end.
"""

import json
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from relaycore.core.wire.items import Json, is_json_object

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


@dataclass(slots=True)
class CallPiece:
    index: str | None = None
    id: str = ""
    name: str = ""
    arguments: str = ""
    extra: Json | None = None
    """The thought signature that Gemini attaches to a call."""


class ArgumentBuffer:
    """Accumulates one call's arguments, and tracks whether they are complete while reading each character once."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._is_closed = False
        """Whether the first brace has been closed."""
        self.is_whole = False
        """Whether the joined pieces are a JSON object."""
        self._snapshot = ""
        """The last piece, if it repeated everything before it."""
        self._length = self._depth = 0
        self._is_in_string = self._is_escaped = False
        self._is_whole_snapshot = False

    def add(self, piece: str) -> None:
        if not (piece if self.pieces else piece.strip()):
            return
        if piece.strip() or not self._is_whole_snapshot:
            self._snapshot = piece if self._is_repeated_in(piece) else ""
            self._is_whole_snapshot = bool(self._snapshot) and is_json_object(piece)
        self.pieces.append(piece)
        self._length += len(piece)
        if self._is_closed:
            self.is_whole = self.is_whole and not piece.strip()
        elif self._closes(piece):
            self._is_closed, self.is_whole = True, is_json_object("".join(self.pieces))

    @property
    def has_ended(self) -> bool:
        """Whether the joined pieces or the snapshot are complete. A snapshot may still be only an inner object."""
        return self.is_whole or self._is_whole_snapshot

    @property
    def is_truncated(self) -> bool:
        return bool(self.pieces) and not self.has_ended

    @property
    def is_malformed(self) -> bool:
        """Whether the braces have closed around something other than JSON, such as a Python dict."""
        return self._is_closed and not self.is_whole and not self._snapshot

    @property
    def text(self) -> str:
        return (self._snapshot if self._is_whole_snapshot and not self.is_whole else "".join(self.pieces)).strip()

    def _is_repeated_in(self, piece: str) -> bool:
        if self._snapshot:
            return piece.startswith(self._snapshot)
        return 0 < self._length <= len(piece) and piece.startswith("".join(self.pieces))

    def _closes(self, piece: str) -> bool:
        start = 1 if self._is_escaped else 0
        self._is_escaped = False
        for mark in _STRUCTURE.findall(piece, start):
            if mark == '"':
                self._is_in_string = not self._is_in_string
            elif mark == "\\":
                self._is_escaped = True
            elif mark in "{}" and not self._is_in_string:
                self._depth += 1 if mark == "{" else -1
                if self._depth <= 0:
                    return True
        return False


@dataclass(eq=False)
class StreamedCall:
    index: str | None = None
    id: str = ""
    name: str = ""
    arguments: ArgumentBuffer = field(default_factory=ArgumentBuffer)
    extra: Json | None = None
    original: "StreamedCall | None" = None
    """The first call with the same identity, which this one may merely repeat."""
    has_next_header: bool = False
    """Whether its name came again after its arguments, so that more arguments would start another call."""

    @property
    def is_empty(self) -> bool:
        return "".join(self.arguments.text.split()) in ("", "{}")

    @property
    def content(self) -> tuple[str, str]:
        """A key that is equal for calls that do the same, however their JSON is formatted."""
        text = self.arguments.text or "{}"
        return self.name, json.dumps(json.loads(text), sort_keys=True) if is_json_object(text) else text


class CallAssembler:
    """Sorts streamed pieces into calls."""

    def __init__(self, tool_names: Collection[str] = ()) -> None:
        self._tool_names = tool_names
        self._all: list[StreamedCall] = []
        self._by_index: dict[str | None, StreamedCall] = {}
        self._by_id: dict[str, StreamedCall] = {}
        self._lists: list[list[StreamedCall]] = []

    def __len__(self) -> int:
        """Count the calls that have begun in pieces, repeats included."""
        return len(self._all)

    def add(self, piece: CallPiece) -> None:
        """Take a piece that may begin a call or continue one."""
        call = self._find_call(piece)
        if call is None or self._starts_new_call(call, piece):
            if not (piece.id or piece.name or piece.arguments.strip()):
                return
            call = self._append(StreamedCall(piece.index))
        call = self.extend(call, piece)
        self._by_index[piece.index] = call
        if call.id:
            self._by_id[call.id] = call

    def begin(self, piece: CallPiece) -> StreamedCall:
        """Take a piece that is known to begin a call."""
        call, earlier = StreamedCall(piece.index, piece.id, piece.name), self._by_id.get(piece.id)
        if piece.id and earlier and earlier.index == piece.index:
            call.original = earlier.original or earlier
        self._by_id[piece.id] = call
        return self._append(call)

    def extend(self, call: StreamedCall, piece: CallPiece) -> StreamedCall:
        """Add a piece to a call, or to a new call if that one has ended. Return the call that got it."""
        has_ended = call.arguments.has_ended or (bool(piece.name) and call.arguments.is_malformed)
        if has_ended and piece.arguments.lstrip().startswith("{"):
            call = self._successor(call, piece)
        elif has_ended and piece.name:
            call.has_next_header = True
        call.id = call.id or piece.id
        call.name = piece.name if piece.name.startswith(call.name) else call.name + piece.name
        call.extra = piece.extra or call.extra
        call.arguments.add(piece.arguments)
        return call

    def add_list(self, pieces: list[CallPiece]) -> None:
        """Take the calls of a whole message, which may repeat calls that have come already."""
        calls = []
        for piece in pieces:
            if piece.id or piece.name or piece.arguments:
                calls.append(call := StreamedCall(piece.index, piece.id, piece.name, extra=piece.extra))
                call.arguments.add(piece.arguments)
        if calls:
            self._lists.append(calls)

    def finished(self) -> list[StreamedCall]:
        """Return each call once, in order."""
        streamed = _without_duplicates(self._all)
        if streamed and self._lists:
            return _merged(streamed, self._lists[-1])
        calls: list[StreamedCall] = []
        seen: Counter[object] = Counter()
        for listed in self._lists:
            in_this_list: Counter[object] = Counter()
            for call in listed:
                in_this_list[key := (call.id, call.content)] += 1
                is_partial = listed is not self._lists[-1] and not call.arguments.is_whole
                if in_this_list[key] > seen[key] and not (is_partial and call.id == self._lists[-1][-1].id):
                    seen[key] += 1
                    calls.append(call)
        return streamed or calls

    def _append(self, call: StreamedCall) -> StreamedCall:
        self._all.append(call)
        return call

    def _find_call(self, piece: CallPiece) -> StreamedCall | None:
        call = None if piece.index is None else self._by_index.get(piece.index)
        if call is None and piece.index is not None and (piece.name or piece.id):
            return None
        if piece.id and not (call and call.id == piece.id):
            call = self._by_id.get(piece.id, call)
        return call or (self._all[-1] if self._all else None)

    def _starts_new_call(self, call: StreamedCall, piece: CallPiece) -> bool:
        if piece.id and call.id and piece.id != call.id:
            # Some servers give every piece an id of its own.
            opens = piece.arguments.lstrip().startswith("{")
            is_midway = call.arguments.is_truncated and not call.arguments.is_malformed
            if piece.name == call.name and is_midway and piece.arguments and not opens:
                return False
            return bool(piece.name) or (call.arguments.has_ended and opens)
        if not (piece.name and call.name) or piece.name == call.name:
            return False
        if call.arguments.pieces or call.name in self._tool_names:
            return bool(call.arguments.pieces) or call.name + piece.name not in self._tool_names
        return bool(piece.arguments) and not {piece.name, call.name + piece.name} & {*self._tool_names}

    def _successor(self, call: StreamedCall, piece: CallPiece) -> StreamedCall:
        """Return the call for arguments that begin after those of `call` have ended."""
        is_named, text = bool(piece.name) or call.has_next_header, call.arguments.text
        repeats_pieces = len(call.arguments.pieces) > 1 and piece.arguments.strip() == text
        is_same = bool(call.id) or not is_named or repeats_pieces
        # A server that parses the arguments as they grow sends `{"cmd": "l"}` and then `{"cmd": "ls"}`.
        has_grown = not is_named and is_json_object(piece.arguments) and piece.arguments.startswith(text.rstrip('"]} '))
        if has_grown or (is_same and call.is_empty):
            call.arguments, call.has_next_header = ArgumentBuffer(), False
            return call
        original = (call.original or call) if is_same else None
        return self._append(StreamedCall(call.index, call.id, call.name, original=original))


def _without_duplicates(calls: list[StreamedCall]) -> list[StreamedCall]:
    """Drop what repeats a call under the same identity, and the `{}` that servers send before or after arguments."""
    originals = {call.original for call in calls if call.original}
    has_arguments = {(call.original or call, call.name) for call in calls if originals and not call.is_empty}
    kept: dict[object, StreamedCall] = {}
    for call in calls:
        original = call.original or call
        if original not in originals:
            kept[call] = call
        elif not (call.is_empty and (original, call.name) in has_arguments):
            first = kept.setdefault((original, call.content), call)
            first.extra = first.extra or call.extra
    return list(kept.values())


def _merged(streamed: list[StreamedCall], listed: list[StreamedCall]) -> list[StreamedCall]:
    """Add to the streamed calls what only a closing message has."""
    unmatched = Counter(call.content for call in streamed)
    by_id, calls = {call.id: call for call in streamed if call.id}, list(streamed)
    for call in listed:
        same = by_id.get(call.id)
        if unmatched[call.content]:
            unmatched[call.content] -= 1
        elif same and (same.is_empty or not same.arguments.has_ended):
            same.arguments = call.arguments
        elif not same or (call.arguments.is_whole and not call.is_empty):
            calls.append(call)
    return calls
