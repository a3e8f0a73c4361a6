"""The search for a remedy after a refusal: what to send next, in order of least harm."""

from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from relaycore.core.repair import LossKind
from relaycore.core.wire.items import Json, digest, json_text
from relaycore.profiles import Profile
from relaycore.proxy.healing import fallbacks
from relaycore.proxy.healing.classify import Verdict
from relaycore.proxy.healing.features import inventory_of
from relaycore.proxy.healing.remedy import (
    LOSSLESS,
    ON_A_GUESS,
    WHEN_MEASURED,
    WHEN_NAMED,
    Remedies,
    Remedy,
    lifts_a_restriction,
)

UNNAMED = "unnamed"
_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 5
_WRONG_GUESSES, _HALVINGS = 2, 4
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


class _Priority(IntEnum):
    """Which trials are sent when there are not requests enough for all. The first are the last to be left out."""

    COMBINED = auto()
    TRANSCRIPT = auto()
    OPTIONAL_FIELDS = auto()
    ONE_LOSS = auto()
    MILD_LOSS = auto()
    ONE_FORM = auto()
    LAST_RESORT = auto()


class _FallbackTrial(NamedTuple):
    priority: _Priority
    remedies: Remedies
    is_lossy: bool


class RemedySearch:
    """Lists the steps that are left to try, given a turn's refusals so far.

    A "complaint" is what an error objects to. A request may have several faults, which show up one after another.
    """

    def __init__(self, refusals: Sequence[Refusal], guesses: Remedies, accepted: Json | None, room: int) -> None:
        """Start from the `guesses` that passed in the thread's last turn, and its last `accepted` request.

        `room` is the number of requests that are left.
        """
        self._refusals, self._accepted, self._room = refusals, accepted, room
        complaints = _complaints(refusals)
        self.complaint = complaint = complaints[-1]
        self._same = [one for one, its in zip(refusals, complaints, strict=True) if its == complaint]
        self._verdict = self._same[0].verdict
        self._guesses = [one for one in guesses if one.tried_for in (complaint, "")]
        # Remedies that were tried for this complaint have not helped, so they are dropped.
        self._kept = tuple(one for one in refusals[-1].remedies if one.tried_for != complaint)
        # A complaint that gave way to another may have ended by itself, unless it has come back since.
        self.proven = tuple(
            one for one in self._kept if one.is_sure or not one.tried_for or _came_back(one.tried_for, complaints)
        )
        self._unchanged = [one for one in self._same if all(its.tried_for != complaint for its in one.remedies)]

    @property
    def forbidden(self) -> Remedy | None:
        """The remedy that the error calls for, if that would lift a restriction."""
        first, pointed = self._same[0], self._verdict.remedies
        # A rule's symptom may fit many errors, so it is the remedy for a field that says what is meant.
        meant = [*pointed[:1], *[one for one in pointed if "select" not in one.overlay][:1]]
        return next((one for one in meant if lifts_a_restriction(one.overlay, first.body, first.is_codex)), None)

    def lossless_named_steps(self) -> Iterator[TryRemedies]:
        """List the remedies for what the error points at, to be taken only if they lose nothing."""
        if self._wrong_guesses(is_lossy=False) < _WRONG_GUESSES:
            for remedy in self._verdict.remedies:
                if not fallbacks.makes_a_transcript(remedy.overlay):
                    yield from self._steps_for((remedy,), LOSSLESS)

    def named_steps(self) -> Iterator[Resend | TryRemedies]:
        """List the remedies for what the error points at: lossless ones, then a repeat, then lossy ones."""
        # Calls that go as text lose no word, but a model does not read them as it does calls.
        last_resort = [one for one in self._verdict.remedies if fallbacks.makes_a_transcript(one.overlay)]
        pointed = [one for one in self._verdict.remedies if one not in last_resort]
        # A size that passed in the last turn spares the uploads that would find it again.
        sizes = [one for one in self._guesses if one.may_cut]
        for guess in sizes:
            yield from self._steps_for((guess,), WHEN_MEASURED)
        yield from self.lossless_named_steps()
        if not sizes:  # Otherwise the last turn's refusal stands for the repeat.
            yield from self._repeat(2)
        for remedy in pointed:
            is_halving = "limits" in remedy.overlay
            if self._wrong_guesses(is_lossy=True) < (_HALVINGS if is_halving else _WRONG_GUESSES):
                yield from self._steps_for((remedy,), WHEN_MEASURED if remedy.may_cut else WHEN_NAMED)
        yield from (step for remedy in last_resort for step in self._steps_for((remedy,), WHEN_NAMED))

    def fallback_steps(self, may_lose: bool) -> Iterator[Resend | TryRemedies]:
        """List what to try for a refusal that lasts, though it points nowhere."""
        if self.forbidden and self._verdict.is_exact:
            return
        kinds = ON_A_GUESS if may_lose else LOSSLESS
        # Each part of a guess goes alone first, so that only what is needed becomes a lesson.
        for guess in [*((one,) for one in self._guesses), tuple(self._guesses)] if self._guesses else ():
            yield from self._steps_for(guess, kinds)
        if len(self._same) < _MOST_REPEATS:
            yield from self._repeat(_MOST_REPEATS)
        for trial in self._trials_left(may_lose):
            yield from self._steps_for(trial.remedies, kinds if trial.is_lossy else LOSSLESS)

    def _trials_left(self, may_lose: bool) -> list[_FallbackTrial]:
        """List the trials that there are still requests for, and after them the rest, in case some cannot be sent."""
        trials = self._all_trials(may_lose)
        tried = [index for index, one in enumerate(trials) if self._was_tried(one.remedies)]
        left = trials[tried[-1] + 1 :] if tried else trials
        affordable = sorted(left, key=lambda one: one.priority)[: self._room]
        return [one for one in left if one in affordable] + [one for one in left if one not in affordable]

    def _all_trials(self, may_lose: bool) -> list[_FallbackTrial]:
        """List every trial in the order of sending.

        A trial that passes is the answer, so the narrow ones go first. The combined ones also find a second fault.
        """
        first = self._same[0]
        sent = inventory_of(first.body)
        forms = fallbacks.lossless_forms(sent, first.profile)
        cached_forms = tuple(one for one in forms if one.fallback != fallbacks.CACHE_KEY)
        as_text, as_one_message = fallbacks.transcripts(sent)
        # One message needs parts, into which a long text can be split.
        flattest = (*(one for one in forms if one.fallback != fallbacks.STRINGS), as_text, as_one_message)
        suspects, milder = fallbacks.lossy_suspects(sent, inventory_of(self._accepted or {}))

        # Cache marks are the relay's own addition, so they are the first suspect.
        unmarked = fallbacks.cache_forms(sent, first.profile)
        trials = [_FallbackTrial(_Priority.OPTIONAL_FIELDS, (one,), is_lossy=False) for one in (*unmarked, *forms[:1])]
        trials += [_FallbackTrial(_Priority.ONE_FORM, (one,), is_lossy=False) for one in forms[1:]]
        trials.append(_FallbackTrial(_Priority.COMBINED, forms, is_lossy=False))
        if unmarked:
            trials.append(_FallbackTrial(_Priority.COMBINED, (*forms, unmarked[-1]), is_lossy=False))
        if may_lose:
            trials += [_FallbackTrial(_Priority.MILD_LOSS, (one,), is_lossy=True) for one in milder]
            trials += [_FallbackTrial(_Priority.ONE_LOSS, (one,), is_lossy=True) for one in suspects]
            trials.append(_FallbackTrial(_Priority.TRANSCRIPT, (*forms, as_text), is_lossy=False))
            trials.append(_FallbackTrial(_Priority.COMBINED, flattest, is_lossy=True))
            trials += [_FallbackTrial(_Priority.COMBINED, (*cached_forms, one), is_lossy=True) for one in suspects]
            trials += [
                _FallbackTrial(_Priority.LAST_RESORT, (*flattest, one), is_lossy=True) for one in reversed(suspects)
            ]
        return trials

    def _steps_for(self, trial: Remedies, may_lose: frozenset[LossKind]) -> Iterator[TryRemedies]:
        """List the steps that add a trial's remedies to those kept so far, unless it has been tried."""
        if self._was_tried(trial):
            return
        marked = tuple(one._replace(tried_for=self.complaint) for one in trial)
        has_lost = any(its.loses for one in self._same for its in one.remedies)
        wait = 2 * _WAIT_SECONDS if may_lose and trial[-1].fallback and not has_lost else 0
        for base in [self.proven, self._kept] if self.proven != self._kept else [self._kept]:
            yield TryRemedies((*base, *marked), may_lose, wait)

    def _repeat(self, times: int) -> Iterator[Resend]:
        """Repeat the unchanged request until it has been refused `times` times alike, or too often in any words."""
        in_all = sum(one.remedies == self._kept for one in self._refusals)
        if len(self._unchanged) < times and in_all <= _MOST_REPEATS:
            stated = min(self._verdict.wait or 0, _LONGEST_WAIT_SECONDS)
            yield Resend(self._kept, max(_WAIT_SECONDS * len(self._unchanged), stated))

    def _was_tried(self, trial: Remedies) -> bool:
        overlays = [one.overlay for one in trial]
        return any(
            [its.overlay for its in one.remedies if its.tried_for == self.complaint] == overlays for one in self._same
        )

    def _wrong_guesses(self, is_lossy: bool) -> int:
        """Count the remedies that the error pointed at, and that did not help."""
        tried = [one.remedies[-1] for one in self._same if one not in self._unchanged]
        return len([one for one in tried if not one.fallback and bool(one.loses) == is_lossy])


def _complaints(refusals: Sequence[Refusal]) -> list[str]:
    """Name each error's complaint. All errors that name nothing count as one, however they are worded."""
    names: list[str] = []
    for refusal in refusals:
        earlier = (name for one, name in zip(refusals, names, strict=False) if _is_same(one.verdict, refusal.verdict))
        subject = _subject(refusal.verdict)
        new_name = digest(f"{refusal.verdict.fingerprint} {subject}", 12) if subject else UNNAMED
        names.append(next(earlier, new_name))
    return names


def _is_same(earlier: Verdict, later: Verdict) -> bool:
    """Whether two errors make the same complaint. The same words about another place are a new one."""
    is_of_another_place = earlier.is_exact and later.is_exact and _subject(later) not in ("", _subject(earlier))
    return earlier.fingerprint == later.fingerprint and (earlier.message == later.message or not is_of_another_place)


def _subject(verdict: Verdict) -> str:
    """Return what an error is about, as its first remedy. A field or a limit says more than a rule's symptom."""
    overlays = sorted((one.overlay for one in verdict.remedies), key=lambda overlay: "select" in overlay)
    return json_text(sorted(overlays[0].get("limits", ())) or overlays[0]) if overlays else ""


def _came_back(complaint: str, complaints: list[str]) -> bool:
    """Whether a complaint has returned after another one came between."""
    places = [index for index, one in enumerate(complaints) if one == complaint]
    return bool(places) and places[-1] - places[0] >= len(places)
