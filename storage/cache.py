"""A cache of recent turns. Concurrent requests for an uncached turn share one read."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from cachetools import TTLCache

from storage.model import Config, Counters, DeltaBase

# Each item's number, size and digest.
_BOOKKEEPING_BYTES = 56
# Few threads are in use at once. Without this bound, thousands of short ones that have ended would fill the cache.
_MOST_TURNS = 128


class StateCache:
    def __init__(self, config: Config, counters: Counters, clock: Callable[[], float]) -> None:
        self._least_weight = config.cache_bytes // _MOST_TURNS
        self._states: TTLCache[Hashable, DeltaBase] = TTLCache(
            config.cache_bytes, config.retention_seconds, clock, getsizeof=self._weight
        )
        self._superseded: deque[Hashable] = deque()
        self._counters = counters
        self._lock = threading.Lock()
        self._reads: dict[Hashable, Future[DeltaBase | None]] = {}
        self._slots = threading.Semaphore(config.rebuild_concurrency)

    def put(self, key: Hashable, state: DeltaBase, *supersedes: Hashable) -> None:
        """Cache a turn. Turns that have a child are seldom needed again, so they are evicted first."""
        with self._lock:
            self._superseded += [old for old in supersedes if old in self._states]
            if (room := self._states.maxsize - self._weight(state)) < 0:
                return
            while self._superseded and (self._states.currsize > room or len(self._superseded) > len(self._states)):
                self._states.pop(self._superseded.popleft(), None)
            self._states[key] = state

    def clear(self) -> None:
        with self._lock:
            self._states.clear()

    def get(self, key: Hashable, read: Callable[[], DeltaBase | None]) -> DeltaBase | None:
        with self._lock:
            if state := self._states.get(key):
                self._counters.cache_hits += 1
                return state
            self._counters.cache_misses += 1
            under_way = self._reads.get(key)
            future = self._reads.setdefault(key, Future())
        if under_way is None:
            try:
                future.set_result(self._read(key, read))
            except BaseException as error:
                future.set_exception(error)
            with self._lock:
                del self._reads[key]
        return future.result()

    def _read(self, key: Hashable, read: Callable[[], DeltaBase | None]) -> DeltaBase | None:
        with self._slots:
            self._count_active(+1)
            try:
                state = read()
            finally:
                self._count_active(-1)
        if state:
            self.put(key, state)
        return state

    def _count_active(self, step: int) -> None:
        with self._lock:
            self._counters.rebuild_active += step

    def _weight(self, state: DeltaBase) -> int:
        return max(state.size + _BOOKKEEPING_BYTES * len(state.turn.items), self._least_weight)
