"""What the relay knows of each thread between its turns."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.routes import ThreadRoute
from relaycore.config.settings import Settings
from relaycore.core.answer.receipt import ReceiptChecker
from relaycore.core.dialects import Encoded
from relaycore.core.repair import RepairCache, Target
from relaycore.core.repair.rules.caching import CacheMarks
from relaycore.core.wire.incremental import RequestChecksums
from relaycore.core.wire.items import Json
from relaycore.core.wire.request import ParsedPrefix
from relaycore.core.wire.text import printable
from relaycore.proxy.history.recall import RecallCache
from relaycore.proxy.turn.overflow import ForcedCompactions
from relaycore.records.routes import LostRouteGuard

logger = logging.getLogger("relaycore")

_MOST_CACHES = 64
_SEEN_THREADS = 64
_MOST_THREADS = 4096
_LONG_TOKENS = 8192
"""Cache misses count only for prompts this long: twice the longest prompt that any Claude leaves uncached."""
_MISSES_IN_A_ROW = 3
_SHORTEST_LIFE_SECONDS = 300


@dataclass
class CacheMisses:
    """Counts the turns in a row whose unchanged prompt missed the cache of one model and account."""

    addressee: object = None
    sent_at: float = 0
    input_tokens: int = 0
    count: int = 0
    has_hit: bool = False

    def note(self, addressee: object, sent_at: float, input_tokens: int, cached_tokens: int, is_broken: bool) -> None:
        """Take in one answer's usage. `is_broken` says that the request did not just add to the last one."""
        if addressee != self.addressee:
            self.count, self.has_hit = 0, False
        elif is_broken or cached_tokens >= self.input_tokens / 2 or self.input_tokens < _LONG_TOKENS:
            self.count = 0
        elif sent_at - self.sent_at < _SHORTEST_LIFE_SECONDS:
            self.count += 1
        self.addressee, self.sent_at, self.input_tokens = addressee, sent_at, input_tokens
        self.has_hit |= cached_tokens > 0

    def warning(self, target: Target, name: str) -> str:
        """Return what to tell the user, or nothing if the misses are few or the model may have no cache."""
        if self.count < _MISSES_IN_A_ROW:
            return ""
        profile, model = target.profile, target.model
        is_switched_off = "none" in (profile.cache.ttl, profile.messages.cache)
        is_automatic = any(fnmatchcase(model, glob) for glob in profile.cache.automatic)
        if is_switched_off or not (self.has_hit or is_automatic or profile.cache.needs_marks(model)):
            return ""
        if not profile.cache.needs_marks(model):
            cause = "A gateway that spreads requests over several accounts or servers has this effect."
        elif CacheMarks.mark_for(profile, model):
            cause = "It is asked to cache, but a gateway may drop the marks, or their counts."
        else:
            cause = "It is not asked to cache, because of its profile or a lesson."
        return (
            f"By its own counts, {name} has missed its cache {self.count} times in a row on an unchanged prompt, "
            f"now of {self.input_tokens:,} tokens. That costs several times as much as a hit. {cause}"
        )


@dataclass
class ThreadCache:
    """The last turn's work, which the next one reuses. It is as large as the thread's history."""

    size: int = 0
    parsed: ParsedPrefix | None = None
    recall: RecallCache = field(default_factory=RecallCache)
    repair: RepairCache = field(default_factory=RepairCache)
    accepted: Json | None = None
    """The last request that an upstream took, as it was sent."""
    accepted_at: float = 0
    input_tokens: int = 0
    misses: CacheMisses = field(default_factory=CacheMisses)
    receipts: ReceiptChecker = field(default_factory=ReceiptChecker)
    encoded: Encoded | None = None
    """What a dialect made of the last request."""
    suspected: frozenset[str] = frozenset()
    """The upstream's own ciphertexts that it refused in the last turn."""
    checksums: RequestChecksums = field(default_factory=RequestChecksums)
    """Only the recorder's worker thread uses these."""


class RetryState(NamedTuple):
    """What has been tried for a request so far, in this turn and in the client's earlier tries."""

    extra_answers: int = 0
    given_up_in: str = ""
    """The earlier turn that has already waited and retried for this same request."""
    has_tried_remedies: bool = False
    """Whether remedies have already been tried for this request."""


class FailedRequest(NamedTuple):
    fingerprint: bytes
    codex_turn: str
    time: float
    state: RetryState


@dataclass
class ThreadState:
    """The few facts that a thread's turns leave for each other."""

    is_unreached: bool = False
    """No target has replied to the thread yet, so it is bound to none."""
    failure: FailedRequest | None = None
    """Its last request, if that failed. This keeps the client's retries and the relay's from multiplying."""
    told: frozenset[str] = frozenset()
    """The topics of the losses that the user has been told of."""
    untold: dict[str, str] = field(default_factory=dict)
    """Notices by topic, from answers that could hold none, such as a summary."""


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
        self.routes: LRUCache[tuple[str, str], ThreadRoute] = LRUCache(_MOST_THREADS)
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
            # `relaycore codex` reads this log record, to print the command that resumes the thread.
            logger.info("now serving thread %s", printable(thread, 80), extra={"users_thread": thread})

    def recent_turns(self, owner: str) -> list[SeenTurn]:
        """Return the last turn of each of this owner's threads, newest first."""
        turns = [turn for (its_owner, _), turn in list(self._seen.items()) if its_owner == owner]
        return sorted(turns, key=lambda turn: turn.time, reverse=True)


class ThreadStore:
    """Holds what is known of threads, apart from the session log."""

    def __init__(self, settings: Settings, earlier: "ThreadStore | None" = None) -> None:
        """`earlier` is the store from before a reload of the settings."""
        # These outlive a reload: without them a thread, or its side jobs, could go to another upstream.
        self.affinity: Affinity = earlier.affinity if earlier else Affinity()
        self.route_guard: LostRouteGuard = (
            earlier.route_guard
            if earlier and earlier.route_guard.home == settings.home
            else LostRouteGuard(settings.home)
        )

        # These are caches. They start empty, since new settings may change what they say.
        self.compactions = ForcedCompactions()
        self.response_channels: LRUCache[tuple[str, str], Channel] = LRUCache(_MOST_THREADS)
        """Where each response was made, by owner and id, for when the session log is off or behind."""
        self._refused: LRUCache[tuple[str, str], frozenset[str]] = LRUCache(256)
        self._states: LRUCache[tuple[str, str], ThreadState] = LRUCache(_MOST_THREADS)
        budget = max(settings.options.cache_bytes, _MOST_CACHES)
        self._caches: LRUCache[tuple[str, str], ThreadCache] = LRUCache(budget, getsizeof=attrgetter("size"))

    def state_of(self, owner: str, thread: str) -> ThreadState:
        return self._states.setdefault((owner, thread), ThreadState())

    def refused_ciphertexts(self, thread: str, account: str) -> frozenset[str]:
        return self._refused.get((thread, account), frozenset())

    def note_refused(self, thread: str, account: str, ciphertexts: frozenset[str]) -> None:
        self._refused[thread, account] = self.refused_ciphertexts(thread, account) | ciphertexts

    def cache_of(self, owner: str, thread: str, size: int, adds: bool = False) -> ThreadCache:
        """Return a thread's cache, and set its weight to the request's `size`. With `adds`, add to the weight."""
        cache = self._caches.pop((owner, thread), None) or ThreadCache()
        # Cap the weight, so that an oversized thread is still cached, and evicts all others.
        cache.size = int(min(size + (cache.size if adds else 0), self._caches.maxsize))
        self._caches[owner, thread] = cache
        if len(self._caches) > _MOST_CACHES:
            self._caches.popitem()
        return cache
