"""The search for a remedy after a refusal: what to send next, in order of least harm."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from relaycore.core.repair import LossKind
from relaycore.core.wire.items import Json, digest, json_text
from relaycore.profiles import Profile
from relaycore.proxy.healing.classify import Verdict
from relaycore.proxy.healing.fallbacks import batches_for, makes_a_transcript
from relaycore.proxy.healing.remedy import (
    LOSSLESS,
    ON_A_GUESS,
    WHEN_MEASURED,
    WHEN_NAMED,
    Remedies,
    Remedy,
    lifts_a_restriction,
)

_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 5
_MOST_FAILED_REMEDIES, _MOST_FAILED_LIMITS = 2, 4
_MOST_REPEATS = 3


class Resend(NamedTuple):
    """A step that sends the request with these remedies once more."""

    remedies: Remedies
    wait: float = 0


class TryRemedies(NamedTuple):
    """A step that sends the request with other remedies, unless that was sent before or loses more than it may."""

    remedies: Remedies
    may_lose: frozenset[LossKind] = LOSSLESS
    wait: float = 0


class Refusal(NamedTuple):
    """A request that was refused, and the verdict on its error."""

    remedies: Remedies
    profile: Profile
    body: Json
    """The request as it was sent."""
    verdict: Verdict
    is_codex: bool


class RemedySearch:
    """Lists the steps that are left to try, given a turn's refusals so far.

    A request may have several faults, which errors reveal one after another. The search is for the latest.
    """

    def __init__(self, refusals: Sequence[Refusal], guesses: Remedies, accepted: Json | None, room: int) -> None:
        """Start from the `guesses` that passed in the thread's last turn, and its last `accepted` request.

        `room` is the number of requests that are left.
        """
        self._refusals, self._accepted, self._room = refusals, accepted or {}, room
        faults = _fault_ids(refusals)
        self._fault = faults[-1]
        self._same = [refusal for refusal, fault in zip(refusals, faults, strict=True) if fault == self._fault]
        """The refusals for this fault."""
        self._first, self._verdict = self._same[0], self._same[0].verdict
        self._guesses = tuple(one for one in guesses if one.tried_for in (self._fault, ""))
        # Remedies that were tried for this fault have not helped, so they are dropped.
        self._kept = tuple(one for one in refusals[-1].remedies if one.tried_for != self._fault)
        # Keep the remedies known to help. An error may have ended by itself, unless it came back later.
        self.proven = tuple(
            one for one in self._kept if one.is_harmless or not one.tried_for or _came_back(one.tried_for, faults)
        )

    @property
    def forbidden(self) -> Remedy | None:
        """The remedy that the error calls for, if that would lift a restriction."""
        first, named = self._first, self._verdict.remedies
        meant = (named[0], _most_specific(named)) if named else ()
        return next((one for one in meant if lifts_a_restriction(one.overlay, first.body, first.is_codex)), None)

    def lossless_named_steps(self) -> Iterator[TryRemedies]:
        """List the remedies for what the error names, to be taken only if they lose nothing."""
        if self._failed_named_remedies(is_lossy=False) < _MOST_FAILED_REMEDIES:
            for remedy in self._verdict.remedies:
                if not makes_a_transcript(remedy.overlay):
                    yield from self._steps_for((remedy,), LOSSLESS)

    def named_steps(self) -> Iterator[Resend | TryRemedies]:
        """List the remedies for what the error names: lossless ones, then a repeat, then lossy ones."""
        # First try the size limits that worked in the last turn, which saves the uploads needed to find them again.
        sizes = [one for one in self._guesses if one.may_cut]
        for guess in sizes:
            yield from self._steps_for((guess,), WHEN_MEASURED)
        yield from self.lossless_named_steps()
        if not sizes:  # With a size from the last turn, that turn's refusal counts as the repeat.
            yield from self._repeat(2)
        # Calls that go as text lose no word, but a model does not read them as it does calls. So they come last.
        transcripts = [one for one in self._verdict.remedies if makes_a_transcript(one.overlay)]
        for remedy in self._verdict.remedies:
            most_failures = _MOST_FAILED_LIMITS if "limits" in remedy.overlay else _MOST_FAILED_REMEDIES
            if remedy not in transcripts and self._failed_named_remedies(is_lossy=True) < most_failures:
                yield from self._steps_for((remedy,), WHEN_MEASURED if remedy.may_cut else WHEN_NAMED)
        for remedy in transcripts:
            yield from self._steps_for((remedy,), WHEN_NAMED)

    def fallback_steps(self, may_lose: bool) -> Iterator[Resend | TryRemedies]:
        """List what to try for a lasting error that names nothing: last turn's guesses, a repeat, then fallbacks."""
        if self.forbidden and self._verdict.is_exact:
            return
        if self._guesses:
            # Each goes alone first, so that only what is needed becomes a lesson.
            for guesses in (*((one,) for one in self._guesses), self._guesses):
                yield from self._steps_for(guesses, ON_A_GUESS if may_lose else LOSSLESS)
        if len(self._same) < _MOST_REPEATS:
            yield from self._repeat(_MOST_REPEATS)

        batches = batches_for(self._first.body, self._first.profile, self._accepted, may_lose)
        last_tried = max((index for index, one in enumerate(batches) if self._was_tried(one.remedies)), default=-1)
        left = batches[last_tried + 1 :]
        # Priority picks the batches that there is room for. The rest follow, in case one of those cannot be sent.
        picked = sorted(left, key=lambda one: one.priority)[: self._room]
        for batch in sorted(left, key=lambda one: one not in picked):
            yield from self._steps_for(batch.remedies, batch.may_lose)

    def _steps_for(self, remedies: Remedies, may_lose: frozenset[LossKind]) -> Iterator[TryRemedies]:
        """List the steps that add these remedies, if they are new: to the proven ones, then to all that are kept."""
        if self._was_tried(remedies):
            return
        added = tuple(one._replace(tried_for=self._fault) for one in remedies)
        # Before the first lossy fallback, wait a moment, in case the error ends by itself.
        has_lost = any(remedy.loses for refusal in self._same for remedy in refusal.remedies)
        wait = 2 * _WAIT_SECONDS if may_lose and remedies[-1].fallback and not has_lost else 0
        yield TryRemedies((*self.proven, *added), may_lose, wait)
        if self._kept != self.proven:
            yield TryRemedies((*self._kept, *added), may_lose, wait)

    def _repeat(self, times: int) -> Iterator[Resend]:
        """Yield a plain resend, unless this fault has come `times` times or the request was resent too often."""
        alike = sum(not self._tried_in(refusal) for refusal in self._same)
        in_all = sum(refusal.remedies == self._kept for refusal in self._refusals)
        if alike < times and in_all <= _MOST_REPEATS:
            stated = min(self._verdict.wait or 0, _LONGEST_WAIT_SECONDS)
            yield Resend(self._kept, max(_WAIT_SECONDS * alike, stated))

    def _tried_in(self, refusal: Refusal) -> list[Json]:
        """Return the overlays that a refused request had for this fault."""
        return [remedy.overlay for remedy in refusal.remedies if remedy.tried_for == self._fault]

    def _was_tried(self, remedies: Remedies) -> bool:
        return [remedy.overlay for remedy in remedies] in map(self._tried_in, self._same)

    def _failed_named_remedies(self, is_lossy: bool) -> int:
        tried = [refusal.remedies[-1] for refusal in self._same if self._tried_in(refusal)]
        return sum(not remedy.fallback and bool(remedy.loses) == is_lossy for remedy in tried)


def _fault_ids(refusals: Sequence[Refusal]) -> list[str]:
    """Return an id for each error's fault. All errors that name nothing share one, however they are worded."""
    verdicts = [refusal.verdict for refusal in refusals]
    ids: list[str] = []
    for verdict in verdicts:
        subject = _subject(verdict)
        new_id = digest(f"{verdict.fingerprint} {subject}", 12) if subject else "unnamed"
        known = (fault for earlier, fault in zip(verdicts, ids, strict=False) if _is_same_fault(earlier, verdict))
        ids.append(next(known, new_id))
    return ids


def _is_same_fault(earlier: Verdict, later: Verdict) -> bool:
    """Whether two errors report the same fault. The same words about another place report a new one."""
    is_of_another_place = earlier.is_exact and later.is_exact and _subject(later) not in ("", _subject(earlier))
    return earlier.fingerprint == later.fingerprint and (earlier.message == later.message or not is_of_another_place)


def _subject(verdict: Verdict) -> str:
    """Return what an error is about: the limits that its remedy lowers, or else the whole remedy."""
    if not verdict.remedies:
        return ""
    overlay = _most_specific(verdict.remedies).overlay
    return json_text(sorted(overlay.get("limits", ())) or overlay)


def _most_specific(remedies: Remedies) -> Remedy:
    """Return the first remedy for a field or a limit, if any. A rule says less, since its symptom fits many errors."""
    return next((one for one in remedies if "select" not in one.overlay), remedies[0])


def _came_back(fault: str, faults: list[str]) -> bool:
    """Whether a fault has returned after another one came between."""
    return [one for one, _ in groupby(faults)].count(fault) > 1
