"""Write a finished turn to the session log, and read earlier ones back.

Facts about items are stored as marks, under keys. How a key is computed is part of the log's format.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from relaycore.config.routing.routes import Destination
from relaycore.core.wire.ciphertext import ciphertext_of, ciphertexts_made
from relaycore.core.wire.events import Answer
from relaycore.core.wire.item_types import CALL_TYPES, COMPACTION_TYPES
from relaycore.core.wire.items import Json, has_stored_history, input_items, text_of, without
from relaycore.profiles.library import stored_form
from relaycore.proxy.history.tools import LateToolNames, PreviousRequest
from storage import Header, LoggedTurn, SessionLog

# A cut-off turn can leave a few items that the log never saw.
_FINGERPRINTS_TRIED = 16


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


@dataclass(frozen=True)
class HistoryRecord:
    owner: str
    thread: str
    body: Json
    """The client's request, before any repair, with the history behind its `previous_response_id` if that is known."""
    parent_id: str | None
    answer: Answer
    destination: Destination
    account: str
    is_resolvable: bool
    """Whether the upstream stores this response, and so can resolve its id."""
    refused: frozenset[str]
    redactor: Callable[[bytes], bytes]
    late_tools: LateToolNames
    uses_ids: bool
    """Whether the client may later refer to this response or its items by id."""
    detour: Json | None = None
    """Why the thread left its first target, and until when."""


def save(log: SessionLog, record: HistoryRecord) -> None:
    answer, given = record.answer, input_items(record.body)
    items = given + answer.items
    fingerprints = ItemFingerprints(items)
    details: Json = {
        **stored_form(record.destination.channel.profile, whole=False),
        "model": record.destination.model,
        "account": record.account,
        "outputs": len(answer.items),
    }
    if record.body["model"] != record.destination.model:
        details["client_model"] = record.body["model"]
    if record.is_resolvable:
        details["resolvable"] = True
    # A background response is recorded for where it went, before it has any output.
    if has_stored_history(record.body) or answer.is_in_background:
        details["partial"] = True
    if record.detour:
        details["detour"] = record.detour
    if record.late_tools:
        details["late_tools"] = record.late_tools
    if record.uses_ids and not record.is_resolvable:
        details["ending"], details["tokens"] = answer.ending, answer.tokens()
        details["created_at"] = answer.response.get("created_at")
        details |= {"names_parent": True} if record.parent_id else {}

    marks = dict.fromkeys(map(maker_key, ciphertexts_made(answer.items)), record.account)
    marks |= {refusal_key(record.account, ciphertext): "" for ciphertext in record.refused}
    marks |= {key: answer.id for index in range(len(given), len(items)) if (key := fingerprints.key(index))}
    if record.uses_ids:
        marks |= {item_key(item["id"]): answer.id for item in answer.items if item.get("id")}
    latest = (key for index in reversed(range(len(given))) for key in fingerprints.keys(index))
    parent_id = record.parent_id or _find_parent(log, record, list(islice(latest, _FINGERPRINTS_TRIED)))
    header = Header(record.owner, record.thread, answer.id, parent_id, record.destination.channel.name, details)
    pending = [
        {name: item.get(name) for name in ("type", "call_id", "name")}
        for item in answer.items
        if item.get("type") in CALL_TYPES
    ]
    # `client_metadata` changes every turn and says nothing to the model.
    settings = without(record.body, "input", "client_metadata")
    log.save(LoggedTurn(header, items, settings, pending), marks, record.redactor)


def read_last_turn(log: SessionLog, owner: str, thread: str) -> PreviousRequest | None:
    header = log.head(owner, thread)
    if not header or not (turn := log.load(owner, header.response_id, thread)):
        return None
    return PreviousRequest(request_of(turn), header.details.get("late_tools", []))


def request_of(turn: LoggedTurn) -> Json:
    return {**turn.settings, "input": turn.items[: len(turn.items) - turn.header.details["outputs"]]}


def replaced_by(log: SessionLog, owner: str | None, compaction: Json) -> list[Json]:
    """Return the history that a compaction replaced, or an empty list unless the log has all of it."""
    made_by = log.marks(ItemFingerprints([compaction]).keys(0), owner)
    turn = next((log.load(owner, response_id) for response_id in made_by.values()), None)
    if turn is None or turn.header.details.get("partial"):
        return []
    return input_items(request_of(turn))


def _find_parent(log: SessionLog, record: HistoryRecord, fingerprints: list[bytes]) -> str | None:
    """Return the turn that produced the request's last model item: in this thread or, for a fork, in another."""
    for thread in (record.thread, None):
        made_by = log.marks(fingerprints, record.owner, thread)
        if parent := next((made_by[one] for one in fingerprints if one in made_by), None):
            return parent
    return None
