"""The input that an upstream could have had in its cache, and did not."""

from collections.abc import Iterable, Iterator

from relaycore.journal import UNCACHED_TOKENS, JournalEntry

CAUSES = {
    "model": "the model or channel changed",
    "effort": "the effort changed",
    "instructions": "the instructions changed",
    "tools": "the tools changed",
    "compaction": "the history was compacted or rewound",
    "rewrite": "an earlier item was rewritten",
    "healing": "a refusal was healed",
    "idle": "the thread was idle for over an hour",
    "upstream": "the upstream had not kept it",
    "": "not known",
}
_IDLE_SECONDS = 3600


def misses(entries: Iterable[JournalEntry]) -> Iterator[tuple[JournalEntry, int, str]]:
    """Each turn that found less cached than its thread's last turn had sent: the tokens lost, and the cause."""
    last: dict[str, JournalEntry] = {}
    for entry in entries:
        if not entry.input_tokens:
            continue
        earlier, last[entry.thread] = last.get(entry.thread), entry
        lost = min(earlier.input_tokens, entry.input_tokens) - entry.cached_tokens if earlier else 0
        if earlier and lost > UNCACHED_TOKENS:
            cause = entry.cache_break
            if (earlier.channel, earlier.upstream_model) != (entry.channel, entry.upstream_model):
                cause = "model"
            elif cause in ("", "upstream") and entry.time - earlier.time > _IDLE_SECONDS:
                cause = "idle"
            yield entry, lost, CAUSES.get(cause, cause)
