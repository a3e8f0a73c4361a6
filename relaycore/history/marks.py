"""The keys under which the log remembers facts about items. They are stored, so their recipe is part of the format."""

import hashlib
import json
from collections.abc import Iterator

from relaycore.wire.ciphertext import ciphertext_of
from relaycore.wire.items import CALL_TYPES, COMPACTION_TYPES, Json, text_of


def _key(*parts: object) -> bytes:
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=12).digest()


def maker_key(ciphertext: str) -> bytes:
    """Marks the account that made a ciphertext. Its two ends tell it apart, and are quick to hash by the thousand."""
    return _key("maker", ciphertext[:48], ciphertext[-48:])


def refusal_key(account: str, ciphertext: str) -> bytes:
    return _key("refused", account, ciphertext[:48], ciphertext[-48:])


def item_key(item_id: str) -> bytes:
    """Marks the response that wrote an item, for an `item_reference`."""
    return _key("item", item_id)


def _in_one_spelling(arguments: object) -> object:
    """Clients parse arguments and write them again, with other spaces, escapes, order and forms of number."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.dumps(json.loads(arguments.strip() or "{}", parse_int=float), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


class Anchors:
    """Keys for the items that a model wrote, which survive a client's re-serialising and dropping of reasoning."""

    def __init__(self, items: list[Json]) -> None:
        self._items = items
        self._places: dict[int, tuple[int, Json]] | None = None

    def key(self, index: int) -> bytes | None:
        item = self._items[index]
        kind = item.get("type")
        if kind in CALL_TYPES:
            payload = item.get("input") or _in_one_spelling(item.get("arguments"))
            return _key("call", item.get("call_id"), item.get("name"), payload)
        if kind in COMPACTION_TYPES:
            return _key("compaction", ciphertext_of(item))
        if item.get("role") == "assistant":
            # "Done." is said many times, so where it was said counts too.
            return _key("message", *self._place(index), text_of(item.get("content")))
        return None

    def keys(self, index: int) -> list[bytes]:
        """All to look for. Logs that earlier releases wrote have a call under its arguments as the model spelt them."""
        item, key = self._items[index], self.key(index)
        if key and item.get("type") == "function_call":
            return [key, _key("call", item.get("call_id"), item.get("name"), item.get("arguments"))]
        return [key] if key else []

    def latest_first(self, end: int) -> Iterator[bytes]:
        return (key for index in reversed(range(end)) for key in self.keys(index))

    def _place(self, index: int) -> tuple[int, str]:
        """How many assistant messages stand before this one, and the last call id or user text before it."""
        if self._places is None:
            self._places = {}
            prompt: Json = {}
            for at, item in enumerate(self._items):
                if item.get("role") == "assistant":
                    self._places[at] = len(self._places), prompt
                if item.get("call_id") or item.get("role") == "user":
                    prompt = item
        ordinal, prompt = self._places[index]
        return ordinal, prompt.get("call_id") or text_of(prompt.get("content"))
