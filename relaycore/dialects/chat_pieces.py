"""What a Chat answer sends in pieces, put together again."""

from dataclasses import dataclass, field

from relaycore.dialects.answers import is_whole
from relaycore.wire.items import Json, json_text

ENTRY_FIELDS = ("reasoning_details", "thinking_blocks")
"""Where OpenRouter and LiteLLM list reasoning with its signatures."""
WORDS_OF_ENTRY = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking"}


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: Json | None = None

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)

    @property
    def is_whole(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip().endswith("}") and is_whole(self.arguments)


class Calls:
    """Servers leave out, repeat, reuse and renumber both ids and indexes, so neither is trusted alone."""

    def __init__(self) -> None:
        self.all: list[_Call] = []
        self._by_index: dict[object, _Call] = {}

    def add(self, piece: Json, stands_alone: bool) -> None:
        function = piece.get("function") or {}
        call_id, name, arguments = piece.get("id") or "", function.get("name") or "", function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json_text(arguments)
        call = None if stands_alone else self._continued(piece.get("index"), call_id, name, arguments)
        if call is None:
            if not (call_id or name or arguments):
                return
            self.all.append(call := _Call())
        self._by_index[piece.get("index")] = call
        call.id = call.id or call_id
        if name != call.name:
            call.name += name
        if arguments.lstrip().startswith("{") and call.is_whole:
            call.pieces.clear()  # `{}` and then the real arguments, or the same ones again.
        if arguments:
            call.pieces.append(arguments)
        call.extra = piece.get("extra_content") or call.extra

    def _continued(self, index: object, call_id: str, name: str, arguments: str) -> _Call | None:
        call = None if index is None else self._by_index.get(index)
        if call is None and index is not None and (name or call_id):
            return None
        if call_id and not (call and call.id == call_id):
            call = next((one for one in reversed(self.all) if one.id == call_id), call)
        if not self.all:
            return None
        call = call or self.all[-1]
        if call_id and call.id and call_id != call.id:
            is_new = bool(name) or call.is_whole
        elif name and call.name and name != call.name:
            is_new = bool(call.pieces or arguments)
        else:
            is_new = bool(name and not call_id and arguments) and call.is_whole
        return None if is_new else call


class Entries:
    """The list in one of `ENTRY_FIELDS`."""

    def __init__(self) -> None:
        self._entries: list[tuple[Json, list[str]]] = []

    def add(self, piece: Json) -> str:
        """Gives the text that is new."""
        name = WORDS_OF_ENTRY.get(piece.get("type") or "")
        text: str = (piece.get(name) or "") if name else ""
        entry, words = next((one for one in reversed(self._entries) if _is_part(piece, one[0])), ({}, []))
        if not (name and entry) or (text and entry.get("signature")):
            self._entries.append((dict(piece), [text] if text else []))
            return text
        entry |= {key: value for key, value in piece.items() if value}
        if piece.get("signature") and text == "".join(words):
            return ""
        # MiniMax repeats all so far. A first piece of a letter or two may well open the next by chance.
        is_known_to_repeat = str(entry.get("format")).startswith("MiniMax")
        if len(words) == 1 and text.startswith(words[0]) and (is_known_to_repeat or len(words[0].strip()) > 3):
            words[0], text = text, text[len(words[0]) :]
        elif text:
            words.append(text)
        return text

    def whole(self, shown: str) -> list[Json]:
        """`True` stands for the text that the reasoning item holds anyway."""
        entries = []
        for entry, words in self._entries:
            text = "".join(words)
            entries.append(entry | {WORDS_OF_ENTRY[entry["type"]]: text == shown or text} if text else entry)
        return entries


def _is_part(piece: Json, entry: Json) -> bool:
    return piece.get("type") == entry.get("type") and piece.get("index") in (None, entry.get("index") or 0)
