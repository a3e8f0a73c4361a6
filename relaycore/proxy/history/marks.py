"""The keys under which the session log stores facts about items, as marks, and the requests that they lead back to.

How a key is computed is part of the log's format.
"""

import hashlib
import json
from functools import cached_property

from relaycore.core.wire.ciphertext import ciphertext_of
from relaycore.core.wire.item_types import CALL_TYPES, COMPACTION_TYPES
from relaycore.core.wire.items import Json, input_items, text_of
from storage import LoggedTurn, SessionLog


def _key(*parts: object) -> bytes:
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=12).digest()


def maker_key(ciphertext: str) -> bytes:
    """Return the key for the account that made a ciphertext. Only its ends are hashed, which is enough and is fast."""
    return _key("maker", ciphertext[:48], ciphertext[-48:])


def refusal_key(account: str, ciphertext: str) -> bytes:
    return _key("refused", account, ciphertext[:48], ciphertext[-48:])


def item_key(item_id: str) -> bytes:
    """Return the key for the response that produced an item, to resolve an `item_reference`."""
    return _key("item", item_id)


def _normalized_arguments(arguments: object) -> object:
    """Normalise arguments, since clients rewrite them with other spacing, escapes, key order and number forms."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.dumps(json.loads(arguments.strip() or "{}", parse_int=float), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


class ItemFingerprints:
    """Computes keys for the model's items that stay the same when a client re-serialises them or drops reasoning."""

    def __init__(self, items: list[Json]) -> None:
        self._items = items

    def key(self, index: int) -> bytes | None:
        item = self._items[index]
        kind = item.get("type")
        if kind in CALL_TYPES:
            payload = item.get("input") or _normalized_arguments(item.get("arguments"))
            return _key("call", item.get("call_id"), item.get("name"), payload)
        if kind in COMPACTION_TYPES:
            return _key("compaction", ciphertext_of(item))
        if item.get("role") == "assistant":
            # The same text, such as "Done.", can occur many times, so its place is part of the key.
            ordinal, prompt = self._places[index]
            after = prompt.get("call_id") or text_of(prompt.get("content"))
            return _key("message", ordinal, after, text_of(item.get("content")))
        return None

    def keys(self, index: int) -> list[bytes]:
        """Return every key to look up for an item. Earlier releases stored a call under its raw arguments."""
        item, key = self._items[index], self.key(index)
        if key and item.get("type") == "function_call":
            return [key, _key("call", item.get("call_id"), item.get("name"), item.get("arguments"))]
        return [key] if key else []

    @cached_property
    def _places(self) -> dict[int, tuple[int, Json]]:
        """For each assistant message: how many precede it, and the last call, output or user message before it."""
        places: dict[int, tuple[int, Json]] = {}
        prompt: Json = {}
        for index, item in enumerate(self._items):
            if item.get("role") == "assistant":
                places[index] = len(places), prompt
            if item.get("call_id") or item.get("role") == "user":
                prompt = item
        return places


def request_of(turn: LoggedTurn) -> Json:
    return {**turn.settings, "input": turn.items[: len(turn.items) - turn.header.details["outputs"]]}


def replaced_by(log: SessionLog, owner: str | None, compaction: Json) -> list[Json]:
    """Return the history that a compaction replaced, or an empty list unless the log has all of it."""
    made_by = log.marks(ItemFingerprints([compaction]).keys(0), owner)
    turn = next((log.load(owner, response_id) for response_id in made_by.values()), None)
    if turn is None or turn.header.details.get("partial"):
        return []
    return input_items(request_of(turn))
