"""The relay's async interface to the session log. A broken log fails no request that carries its own history."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from relaycore.config.routing.routes import Destination, ThreadRoute
from relaycore.core.repair.compaction import summary_wanted
from relaycore.core.repair.rules.recalled import (
    RecalledCompaction,
    RecalledHistory,
    RecalledItem,
    RecalledReasoning,
    RecalledTools,
)
from relaycore.core.repair.rules.tools import KeptTools
from relaycore.core.wire.ciphertext import ciphertexts_made
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.events import Answer
from relaycore.core.wire.item_types import CALL_TYPES
from relaycore.core.wire.items import Json, has_stored_history, input_items, without
from relaycore.profiles.library import stored_form
from relaycore.proxy.history.marks import ItemFingerprints, item_key, maker_key, refusal_key, request_of
from relaycore.proxy.history.recall import (
    DroppedReasoning,
    HistoryScan,
    Recall,
    RecallCache,
    RecallContext,
    Recalled,
    recall_previous_response,
    scan_history,
)
from relaycore.proxy.history.tools import PreviousRequest, late_names, with_late_tools
from storage import Header, LoggedTurn, SessionLog, StorageError, upkeep

logger = logging.getLogger(__name__)

_MAX_QUEUED_WRITES = 256
_HEAD_START_SECONDS = 0.002
_WRITE_TIMEOUT_SECONDS = 1
_ID_TIMEOUT_SECONDS = 30
_EXIT_TIMEOUT_SECONDS = 10
_WAITS_FOR_ANOTHER_RELAY_SECONDS = (0.02, 0.08, 0.15)
# A cut-off turn can leave a few items that the log never saw.
_FINGERPRINTS_TRIED = 16

type _Key = tuple[str, str]


@dataclass(frozen=True)
class HistoryRecord:
    """A finished turn, as it goes into the session log."""

    owner: str
    recalled: Recalled
    answer: Answer
    destination: Destination
    account: str
    is_resolvable: bool
    """Whether the upstream stores this response, and so can resolve its id."""
    refused: frozenset[str]
    redactor: Callable[[bytes], bytes]
    uses_ids: bool
    """Whether the client may later refer to this response or its items by id."""
    detour: Json | None = None
    """Why the thread left its first target, and until when."""


class HistoryStore:
    """Recalls from the session log and records to it, doing the disk work off the event loop."""

    def __init__(self, log: SessionLog | None) -> None:
        self.log = log
        self._writer = ThreadPoolExecutor(1, "relaycore-log")
        self._cleaner = ThreadPoolExecutor(1, "relaycore-clean-up")
        self._unwritten: dict[_Key, Future[None]] = {}
        self._queue: list[Future[None]] = []

    async def recall_by_id(self, body: Json, context: RecallContext) -> Recalled:
        """Resolve `previous_response_id`. This comes first, as it also finds the thread of a client that names none."""
        result, previous = Recalled(body, body, context.thread), body.get("previous_response_id")
        if not RecalledHistory.is_on(context.profile):
            return result
        if self.log and previous:
            await self.header(context.owner, previous, is_expected=not context.profile.stores_responses)
            try:
                await asyncio.to_thread(recall_previous_response, self.log, context, result)
            except StorageError as error:
                message = f"The history behind previous_response_id cannot be read: {error}"
                if not context.profile.stores_responses:
                    raise RelayError(message, "previous_response_not_found", param="previous_response_id") from error
                logger.warning("session log: %s", message)
        # An upstream that stores nothing may answer with a 200, as if there were no history.
        if not context.profile.stores_responses and result.body.get("previous_response_id"):
            message = f"Previous response with id '{previous}' not found."
            raise RelayError(message, "previous_response_not_found", param="previous_response_id")
        if not context.profile.stores_responses and body.get("conversation"):
            message = "This upstream keeps no 'conversation'; send the history, or use previous_response_id."
            raise RelayError(message, "unsupported_parameter", param="conversation")
        return result

    async def recall_remaining(
        self, result: Recalled, context: RecallContext, cache: RecallCache, repairs: bool
    ) -> HistoryScan:
        """Recall references, compactions, reasoning and tools, and scan the result. Most turns need no disk read."""
        profile, account = context.profile, context.account
        scan = cache.scan = scan_history(input_items(result.body), profile.takes_own_reasoning, cache.scan)
        has_references = RecalledItem.is_on(profile) and scan.history_index.references()
        is_own = cache.is_own.setdefault(account, {})
        compactions = scan.encrypted_compactions
        unreadable = [one for one in compactions if not is_own.get(one) or one in result.foreign]
        has_unknown = profile.api == "responses" and not is_own.keys() >= scan.marks
        to_open = unreadable if profile.accepts("items", "compaction") else compactions
        has_compactions = RecalledCompaction.is_on(profile) and bool(to_open)
        wants_reasoning = RecalledReasoning.is_on(profile) and not profile.reads_ciphertext
        cache.dropped = cache.dropped.still_known(scan.history_index.items)
        has_gaps = wants_reasoning and len(scan.gaps) > cache.dropped.gaps

        def look_up(log: SessionLog) -> None:
            recall = Recall(log, context, result, cache)
            if has_references:
                recall.resolve_references()
            if has_compactions:
                recall.open_compactions()
            current = cache.rescanned(result.body, scan)
            recall.learn_origins(current.marks)
            if wants_reasoning:
                recall.find_reasoning(current)

        is_current = True
        if has_references or has_compactions or has_unknown or has_gaps:
            is_current = await self._written((context.owner, result.thread), _WRITE_TIMEOUT_SECONDS)
            await self._read(look_up)
        if wants_reasoning:
            cache.dropped.restore(result)
        if not is_current:
            cache.dropped = DroppedReasoning()  # The last turn is not logged yet, so look again next time.
        if repairs and RecalledTools.is_on(profile):
            await self._recall_tools(result, context, cache)
        scan = cache.rescanned(result.body, scan) if isinstance(result.body.get("input"), list) else scan
        if False in is_own.values():
            result.foreign |= {one for one in scan.marks if is_own.get(one) is False}
        if has_references and not profile.stores_responses:
            for position in scan.history_index.references():
                item_id = scan.history_index.items[position].get("id")
                message = f"Item with id '{item_id}' not found. This upstream stores none; send the item."
                raise RelayError(message, "item_not_found", param="input")
        return scan

    async def header(self, owner: str | None, response_id: str, is_expected: bool = False) -> Header | None:
        """Return a response's header. If it `is_expected`, wait briefly in case another relay is still writing it."""
        if not self.log:
            return None
        await self._written((owner or "", response_id), _ID_TIMEOUT_SECONDS)
        for seconds in (*(_WAITS_FOR_ANOTHER_RELAY_SECONDS if is_expected else ()), 0):
            if header := await self._read(lambda log: log.header(owner, response_id)):
                return header
            await asyncio.sleep(seconds)
        return None

    async def load(self, header: Header) -> LoggedTurn | None:
        return await self._read(lambda log: log.load(header.owner, header.response_id, header.thread))

    async def forget(self, header: Header) -> None:
        if log := self.log:
            await asyncio.to_thread(log.forget, header.owner, header.response_id)

    async def thread_of(self, owner: str, response_id: str) -> str:
        header = await self.header(owner, response_id)
        return header.thread if header else ""

    async def route_of(self, owner: str, thread: str) -> ThreadRoute | None:
        header = await self._read(lambda log: log.head(owner, thread))
        if header is None:
            return None
        model: str = header.details["model"]
        client_model = header.details.get("client_model") or model
        return ThreadRoute(client_model, header.channel, model, header.details.get("detour"))

    def record(self, record: HistoryRecord, cache: RecallCache) -> Future[None] | None:
        """Queue a turn for writing, and return the write for a caller that must wait for it."""
        cache.last = PreviousRequest(record.recalled.whole, record.recalled.late_tools)
        made = dict.fromkeys(ciphertexts_made(record.answer.items), True)
        cache.is_own.setdefault(record.account, {}).update(made)
        if not (log := self.log):
            return None
        self._queue = [write for write in self._queue if not write.done()]
        self._unwritten = {key: write for key, write in self._unwritten.items() if not write.done()}
        if len(self._queue) >= _MAX_QUEUED_WRITES:
            logger.warning("session log: turn %r is not recorded: too many writes are waiting", record.answer.id)
            return None
        failure = f"turn {record.answer.id!r} is not recorded"
        # If the answer does not wait for the write, delay the write so that they do not compete for the GIL.
        start = time.monotonic() + (0 if record.uses_ids else _HEAD_START_SECONDS)
        write = self._writer.submit(_logging_failure, failure, partial(_save_later, log, record, start))
        self._queue.append(write)
        for name in (record.recalled.thread, record.answer.id):
            self._unwritten[record.owner, name] = write
        return write

    def clean_up(self) -> None:
        if log := self.log:
            self._cleaner.submit(_logging_failure, "clean-up failed", lambda: upkeep.clean_up(log))

    def close(self) -> None:
        wait(self._queue, _EXIT_TIMEOUT_SECONDS)
        for executor in (self._writer, self._cleaner):
            executor.shutdown(cancel_futures=True)
        if self.log:
            self.log.close()

    async def _recall_tools(self, result: Recalled, context: RecallContext, cache: RecallCache) -> None:
        body, keeps_tools = result.body, KeptTools.is_on(context.profile)
        lacks_tools = not body.get("tools") and summary_wanted(body, input_items(body))
        if not (lacks_tools or (body.get("tools") and keeps_tools)):
            return
        if cache.last is None and self.log:
            await self._written((context.owner, result.thread), _WRITE_TIMEOUT_SECONDS)
            cache.last = await self._read(lambda log: _read_last_turn(log, context.owner, result.thread))
        if not (last := cache.last):
            return
        if lacks_tools and last.request.get("tools") and last.request["model"] == body["model"]:
            body = {**body, "tools": last.request["tools"]}
        if keeps_tools and (late := late_names(result.whole, body, last)):
            result.late_tools, body = late, with_late_tools(body, late)
        result.update(body, RecalledTools)

    async def _written(self, key: _Key, seconds: float) -> bool:
        await wait_for_write(write := self._unwritten.get(key), seconds)
        return write is None or write.done()

    async def _read[T](self, read: Callable[[SessionLog], T]) -> T | None:
        """Read the log in a worker thread. Return None if there is no log, or it fails."""
        if not self.log:
            return None
        return await asyncio.to_thread(_logging_failure, "going on without it", partial(read, self.log))


async def wait_for_write(write: Future[None] | None, seconds: float) -> None:
    if write and not write.done():
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(write)), seconds)


def _save_later(log: SessionLog, record: HistoryRecord, not_before: float) -> None:
    time.sleep(max(0, not_before - time.monotonic()))
    save(log, record)


def save(log: SessionLog, record: HistoryRecord) -> None:
    answer, recalled, body = record.answer, record.recalled, record.recalled.whole
    given = input_items(body)
    items = given + answer.items
    fingerprints = ItemFingerprints(items)
    details: Json = {
        **stored_form(record.destination.channel.profile, whole=False),
        "model": record.destination.model,
        "account": record.account,
        "outputs": len(answer.items),
    }
    if body["model"] != record.destination.model:
        details["client_model"] = body["model"]
    if record.is_resolvable:
        details["resolvable"] = True
    # The log lacks this turn's earlier history or, for a background response, its output.
    if has_stored_history(body) or answer.is_in_background:
        details["partial"] = True
    if record.detour:
        details["detour"] = record.detour
    if recalled.late_tools:
        details["late_tools"] = recalled.late_tools
    if record.uses_ids and not record.is_resolvable:
        details["ending"], details["tokens"] = answer.ending, answer.tokens()
        details["created_at"] = answer.response.get("created_at")
        details |= {"names_parent": True} if recalled.parent_id else {}

    marks = dict.fromkeys(map(maker_key, ciphertexts_made(answer.items)), record.account)
    marks |= {refusal_key(record.account, ciphertext): "" for ciphertext in record.refused}
    marks |= {key: answer.id for index in range(len(given), len(items)) if (key := fingerprints.key(index))}
    if record.uses_ids:
        marks |= {item_key(item["id"]): answer.id for item in answer.items if item.get("id")}
    latest = (key for index in reversed(range(len(given))) for key in fingerprints.keys(index))
    parent_id = recalled.parent_id or _find_parent(log, record, list(islice(latest, _FINGERPRINTS_TRIED)))
    header = Header(record.owner, recalled.thread, answer.id, parent_id, record.destination.channel.name, details)
    pending = [
        {name: item.get(name) for name in ("type", "call_id", "name")}
        for item in answer.items
        if item.get("type") in CALL_TYPES
    ]
    # `client_metadata` changes every turn and says nothing to the model.
    settings = without(body, "input", "client_metadata")
    log.save(LoggedTurn(header, items, settings, pending), marks, record.redactor)


def _find_parent(log: SessionLog, record: HistoryRecord, fingerprints: list[bytes]) -> str | None:
    """Return the turn that produced the request's last model item: in this thread or, for a fork, in another."""
    for thread in (record.recalled.thread, None):
        made_by = log.marks(fingerprints, record.owner, thread)
        if parent := next((made_by[one] for one in fingerprints if one in made_by), None):
            return parent
    return None


def _read_last_turn(log: SessionLog, owner: str, thread: str) -> PreviousRequest | None:
    header = log.head(owner, thread)
    if not header or not (turn := log.load(owner, header.response_id, thread)):
        return None
    return PreviousRequest(request_of(turn), header.details.get("late_tools", []))


def _logging_failure[T](failure: str, work: Callable[[], T]) -> T | None:
    try:
        return work()
    except Exception as error:
        logger.warning("session log: %s: %s", failure, error, exc_info=not isinstance(error, StorageError))
        return None
