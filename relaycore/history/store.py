"""The relay's side of the session log. Disk work runs off the event loop, and a sick log fails no inline request."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from cachetools import LRUCache

from relaycore.history import record as recording
from relaycore.history.recall import Recall, RecallCache, Recalled, needs_log
from relaycore.profiles import Profile
from relaycore.routing.affinity import ThreadRoute
from relaycore.wire.errors import RelayError
from relaycore.wire.items import Json
from storage import SessionLog, StorageError, upkeep

logger = logging.getLogger(__name__)

_MAX_QUEUED_WRITES = 256
_PATIENCE_SECONDS = 1
_PATIENCE_FOR_AN_ID_SECONDS = 30
_PATIENCE_AT_EXIT_SECONDS = 10

type _Key = tuple[str, str]


class HistoryStore:
    def __init__(self, log: SessionLog | None) -> None:
        self.log = log
        self._writer = ThreadPoolExecutor(1, "relaycore-log")
        self._unwritten: dict[_Key, Future[None]] = {}
        self._queue: list[Future[None]] = []
        self._refused: LRUCache[_Key, frozenset[str]] = LRUCache(256)
        self._known: LRUCache[tuple[str, str, str], RecallCache] = LRUCache(64)

    async def recall(
        self, body: Json, owner: str, thread: str, named: bool, profile: Profile, account: str
    ) -> Recalled:
        """`named` says that the client named the thread itself."""
        result = Recalled(body, body, thread, foreign=self.refused(thread, account))
        previous = body.get("previous_response_id")
        if self.log and needs_log(body, profile):
            await self._written(
                (owner, previous or thread), _PATIENCE_FOR_AN_ID_SECONDS if previous else _PATIENCE_SECONDS
            )
            recall = Recall(self.log, owner, profile, account, result)
            if previous:
                await self._history(recall, named, must_succeed=not profile.stores_responses)
                result.foreign = self.refused(result.thread, account)
            known = self._known.setdefault((owner, result.thread, account), RecallCache())
            await self._try(lambda: recall.everything_else(known))
        if not profile.stores_responses and result.body.get("previous_response_id"):
            # DeepSeek would answer with a 200, as if there were no history.
            message = f"Previous response with id '{previous}' not found."
            raise RelayError(message, "previous_response_not_found", param="previous_response_id")
        if not profile.stores_responses and body.get("conversation"):
            message = "DeepSeek ignores 'conversation'; send the history, or use previous_response_id."
            raise RelayError(message, "unsupported_parameter", param="conversation")
        return result

    async def thread_of(self, owner: str, response_id: str) -> str:
        if not (log := self.log):
            return ""
        await self._written((owner, response_id), _PATIENCE_FOR_AN_ID_SECONDS)
        header = await self._try(lambda: log.header(owner, response_id))
        return header.thread if header else ""

    async def route_of(self, owner: str, thread: str) -> ThreadRoute | None:
        log = self.log
        header = await self._try(lambda: log.head(owner, thread)) if log else None
        if header is None:
            return None
        model: str = header.details["model"]
        return ThreadRoute(header.details.get("client_model") or model, header.channel, model)

    def refused(self, thread: str, account: str) -> frozenset[str]:
        return self._refused.get((thread, account), frozenset())

    def refuse(self, thread: str, account: str, ciphertexts: frozenset[str]) -> None:
        self._refused[thread, account] = self.refused(thread, account) | ciphertexts

    def record(self, record: recording.Record) -> None:
        if not (log := self.log):
            return
        self._queue = [write for write in self._queue if not write.done()]
        self._unwritten = {key: write for key, write in self._unwritten.items() if not write.done()}
        if len(self._queue) >= _MAX_QUEUED_WRITES:
            logger.warning("session log: turn %r is not recorded: too many writes are waiting", record.answer.id)
            return
        write = self._write(f"turn {record.answer.id!r} is not recorded", lambda: recording.save(log, record))
        self._queue.append(write)
        self._unwritten[record.owner, record.thread] = self._unwritten[record.owner, record.answer.id] = write

    def clean_up(self) -> None:
        if log := self.log:
            self._write("clean-up failed", lambda: upkeep.clean_up(log))

    def close(self) -> None:
        wait(self._queue, _PATIENCE_AT_EXIT_SECONDS)
        self._writer.shutdown(cancel_futures=True)
        if self.log:
            self.log.close()

    def _write(self, failure: str, work: Callable[[], object]) -> Future[None]:
        def run() -> None:
            try:
                work()
            except Exception as error:
                logger.warning("session log: %s: %s", failure, error, exc_info=not isinstance(error, StorageError))

        return self._writer.submit(run)

    async def _written(self, key: _Key, patience: float) -> None:
        if (write := self._unwritten.get(key)) and not write.done():
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(write)), patience)

    async def _history(self, recall: Recall, named: bool, must_succeed: bool) -> None:
        try:
            await asyncio.to_thread(recall.history, named)
        except StorageError as error:
            message = f"The history behind previous_response_id cannot be read: {error}"
            if must_succeed:
                raise RelayError(message, "previous_response_not_found", param="previous_response_id") from error
            logger.warning("session log: %s", message)

    async def _try[T](self, read: Callable[[], T]) -> T | None:
        try:
            return await asyncio.to_thread(read)
        except Exception as error:
            logger.warning("session log: going on without it: %s", error, exc_info=not isinstance(error, StorageError))
            return None
