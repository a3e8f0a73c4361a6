"""What the relay knows of each thread between its turns."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from cachetools import LRUCache

from relaycore.config.routing.affinity import Affinity
from relaycore.config.routing.channels import Channel
from relaycore.config.settings import Settings
from relaycore.core.answer.receipt import CacheMisses, ReceiptChecker
from relaycore.core.dialects import Encoded
from relaycore.core.repair import RepairCache
from relaycore.core.wire.items import Json
from relaycore.core.wire.outline import Checksums
from relaycore.core.wire.request import ParsedPrefix
from relaycore.proxy.history.recall import RecallCache
from relaycore.proxy.turn.overflow import Overflows
from relaycore.records.routes import RouteGuard

_MOST_CACHES = 64
_MOST_THREADS = 4096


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
    encoded: tuple[str, Encoded] | None = None
    """The last request's protocol, and what its dialect made of it."""
    suspected: frozenset[str] = frozenset()
    """Ciphertexts of the upstream's own that it refused in the last turn."""
    checksums: Checksums = field(default_factory=Checksums)
    """Only the recorder's worker thread uses these."""


class RetryState(NamedTuple):
    """What has been tried for a request so far, in this turn and in the client's earlier tries."""

    extra_answers: int = 0
    given_up_in: str = ""
    """The earlier turn that has already waited and retried for this same request."""
    was_searched: bool = False
    """That turn has tried other forms of it."""


class FailedRequest(NamedTuple):
    fingerprint: bytes
    codex_turn: str
    time: float
    state: RetryState


@dataclass
class ThreadNotes:
    """The few facts that a thread's turns leave for each other."""

    is_unreached: bool = False
    """No target has replied to the thread yet, so it is bound to none."""
    failure: FailedRequest | None = None
    """Its last request, if that failed. This keeps the client's retries and the relay's from multiplying."""
    told: frozenset[str] = frozenset()
    """The topics of the losses that the user has been told of."""
    untold: dict[str, str] = field(default_factory=dict)
    """Notices by topic, from answers that could hold none, such as a summary."""


class ThreadStore:
    """Holds what is known of threads, apart from the session log."""

    def __init__(self, settings: Settings, earlier: "ThreadStore | None" = None) -> None:
        """`earlier` is the store from before a reload of the settings."""
        # These outlive a reload: without them a thread, or its side jobs, could go to another upstream.
        self.affinity: Affinity = earlier.affinity if earlier else Affinity()
        self.route_guard: RouteGuard = (
            earlier.route_guard if earlier and earlier.route_guard.home == settings.home else RouteGuard(settings.home)
        )

        # These are caches. They start empty, since new settings may change what they say.
        self.overflows = Overflows()
        self.response_channels: LRUCache[tuple[str, str], Channel] = LRUCache(_MOST_THREADS)
        """Where each response was made, by owner and id, for when the session log is off or behind."""
        self._notes: LRUCache[tuple[str, str], ThreadNotes] = LRUCache(_MOST_THREADS)
        budget = max(settings.options.cache_bytes, _MOST_CACHES)
        self._caches: LRUCache[tuple[str, str], ThreadCache] = LRUCache(budget, getsizeof=attrgetter("size"))

    def notes_of(self, owner: str, thread: str) -> ThreadNotes:
        return self._notes.setdefault((owner, thread), ThreadNotes())

    def cache_of(self, owner: str, thread: str, size: int, adds: bool = False) -> ThreadCache:
        """Return a thread's cache, charged with a request's `size`. One that `adds` is only the end of its history."""
        cache = self._caches.pop((owner, thread), None) or ThreadCache()
        # A single thread that is larger than the budget is remembered alone.
        cache.size = int(min(size + (cache.size if adds else 0), self._caches.maxsize))
        self._caches[owner, thread] = cache
        if len(self._caches) > _MOST_CACHES:
            self._caches.popitem()
        return cache
