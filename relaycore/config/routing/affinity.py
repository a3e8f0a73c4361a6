"""Keep a thread on the channel that last served it."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from relaycore.core.wire.items import Json
from relaycore.core.wire.text import printable

logger = logging.getLogger("relaycore")


_SEEN_THREADS = 64


class ThreadRoute(NamedTuple):
    """Where a thread was last served."""

    client_model: str
    channel: str
    upstream_model: str
    detour: Json | None = None
    """If the thread has left its first target: `why`, and `until` (Unix time) if the upstream said so."""
    thread: str = ""
    """The thread's id. Set only on a route that was found for a side job."""


class SeenTurn(NamedTuple):
    route: ThreadRoute
    time: float
    typed: tuple[str, ...]
    """The user's latest messages."""


class Affinity:
    """Remembers where each thread was served, and its recent turns, by which side jobs are matched to threads."""

    def __init__(self) -> None:
        self.saved_model: Callable[[str, str], str] = lambda rollout, thread: ""
        """Looks up a thread's model in Codex's own files."""
        self.routes: LRUCache[tuple[str, str], ThreadRoute] = LRUCache(4096)
        self.memory_routes: TTLCache[str, ThreadRoute] = TTLCache(_SEEN_THREADS, ttl=6 * 3600)
        """By owner, where extractions of memories went instead of OpenAI. Their consolidation must go there too."""
        self._seen: LRUCache[tuple[str, str], SeenTurn] = LRUCache(_SEEN_THREADS)
        self._users_thread = ""

    def record_turn(self, owner: str, thread: str, route: ThreadRoute, typed: tuple[str, ...], is_users: bool) -> None:
        """Record an arriving turn, so that its side jobs can be matched to it."""
        before = self._seen.get((owner, thread))
        self._seen[owner, thread] = SeenTurn(route, time.monotonic(), typed or (before.typed if before else ()))
        if is_users and thread != self._users_thread:
            self._users_thread = thread
            # `relaycore codex` offers to resume this thread.
            logger.info("now serving thread %s", printable(thread, 80), extra={"users_thread": thread})

    def recent_turns(self, owner: str) -> list[SeenTurn]:
        """Return the last turn of each of this owner's threads, newest first."""
        turns = [turn for (its_owner, _), turn in list(self._seen.items()) if its_owner == owner]
        return sorted(turns, key=lambda turn: turn.time, reverse=True)
