"""After a refusal of the request: what to send next, in order of least harm. The first step that can be taken is."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from relaycore.healing import fallbacks, harm
from relaycore.healing.classify import Verdict
from relaycore.healing.features import inventory_of
from relaycore.healing.remedy import Remedies, Remedy
from relaycore.profiles import Profile
from relaycore.repair import LossKind
from relaycore.wire.items import Json, digest, json_text

UNNAMED = "unnamed"
_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 5
_WRONG_GUESSES, _HALVINGS = 2, 4
_MOST_REPEATS = 3


class Again(NamedTuple):
    """The request that had these remedies, once more."""

    remedies: Remedies
    wait: float = 0


class Amend(NamedTuple):
    """Another form of it, unless that was sent before or loses more than it may."""

    remedies: Remedies
    may_lose: frozenset[LossKind] = harm.LOSSLESS
    wait: float = 0


class Refusal(NamedTuple):
    remedies: Remedies
    profile: Profile
    body: Json
    """As it was sent."""
    verdict: Verdict
    is_codex: bool


class _Trial(NamedTuple):
    claim: int
    remedies: Remedies
    is_lossy: bool


class RemedySearch:
    def __init__(self, refusals: Sequence[Refusal], guesses: Remedies, accepted: Json | None, room: int) -> None:
        """`guesses` passed in the thread's last turn, and `accepted` is its last request that did.

        `room` is the number of requests that are left.
        """
        self._refusals, self._accepted, self._room = refusals, accepted, room
        complaints = _complaints(refusals)
        self.complaint = complaint = complaints[-1]
        self._same = [one for one, its in zip(refusals, complaints, strict=True) if its == complaint]
        self._verdict = self._same[0].verdict
        self._guesses = [one for one in guesses if one.cures in (complaint, "")]
        # What was tried for this complaint has not cured it, and is taken back.
        self._kept = tuple(one for one in refusals[-1].remedies if one.cures != complaint)
        # A complaint that gave way to another may have ended by itself, unless it has come back since.
        self.trusted = tuple(
            one for one in self._kept if one.is_sure or not one.cures or _came_back(one.cures, complaints)
        )
        self._unchanged = [one for one in self._same if all(its.cures != complaint for its in one.remedies)]

    @property
    def forbidden(self) -> Remedy | None:
        """The remedy that the error calls for, if that would lift a restriction."""
        first, pointed = self._same[0], self._verdict.remedies
        # A rule's symptom may fit many errors, so it is the remedy for a field that says what is meant.
        meant = [*pointed[:1], *[one for one in pointed if "select" not in one.overlay][:1]]
        return next((one for one in meant if harm.lifts_a_restriction(one.overlay, first.body, first.is_codex)), None)

    def named(self) -> Iterator[Again | Amend]:
        """For what the error points at."""
        # Calls that go as text lose no word, but a model does not read them as it does calls.
        last_resort = [one for one in self._verdict.remedies if fallbacks.makes_a_transcript(one.overlay)]
        pointed = [one for one in self._verdict.remedies if one not in last_resort]
        if self._wrong_guesses(is_lossy=False) < _WRONG_GUESSES:
            yield from (step for remedy in pointed for step in self._with((remedy,), harm.LOSSLESS))
        yield from self._repeat(2)
        for remedy in pointed:
            is_halving = "limits" in remedy.overlay
            if self._wrong_guesses(is_lossy=True) < (_HALVINGS if is_halving else _WRONG_GUESSES):
                yield from self._with((remedy,), harm.WHEN_MEASURED if remedy.may_cut else harm.WHEN_NAMED)
        yield from (step for remedy in last_resort for step in self._with((remedy,), harm.WHEN_NAMED))

    def blind(self, may_lose: bool) -> Iterator[Again | Amend]:
        """For a refusal that stays, though it points nowhere."""
        if self.forbidden and self._verdict.is_exact:
            return
        kinds = harm.ON_A_GUESS if may_lose else harm.LOSSLESS
        # Each part of a guess goes alone first, so that only what is needed becomes a lesson.
        for guess in [*((one,) for one in self._guesses), tuple(self._guesses)] if self._guesses else ():
            yield from self._with(guess, kinds)
        if len(self._same) < _MOST_REPEATS:
            yield from self._repeat(_MOST_REPEATS)
        for trial, is_lossy in self._trials(may_lose):
            yield from self._with(trial, kinds if is_lossy else harm.LOSSLESS)

    def _trials(self, may_lose: bool) -> list[tuple[Remedies, bool]]:
        """Those that are left, each with whether it may lose something.

        A trial that passes is the answer, so the narrow ones go first, as far as the room allows.
        The wide ones, on top of the plain forms, also find a second fault.
        """
        first = self._same[0]
        sent = inventory_of(first.body)
        forms = fallbacks.lossless_forms(sent, first.profile)
        cached_forms = tuple(one for one in forms if one.fallback != fallbacks.CACHE_KEY)
        as_text, as_one_message = fallbacks.transcripts(sent)
        # One message needs parts, into which a long text can be split.
        flattest = (*(one for one in forms if one.fallback != fallbacks.STRINGS), as_text, as_one_message)
        suspects, milder = fallbacks.lossy_suspects(sent, inventory_of(self._accepted or {}))
        # In the order in which they are sent. The lower its number, the stronger a trial's claim to a place.
        plan = [_Trial(2 if one is forms[0] else 5, (one,), False) for one in forms] + [_Trial(0, forms, False)]
        if may_lose:
            plan += [_Trial(4, (one,), True) for one in milder] + [_Trial(3, (one,), True) for one in suspects]
            plan += [_Trial(1, (*forms, as_text), False), _Trial(0, flattest, True)]
            plan += [_Trial(0, (*cached_forms, one), True) for one in suspects]
            plan += [_Trial(6, (*flattest, one), True) for one in reversed(suspects)]
        sent_last = max((index for index, one in enumerate(plan) if self._was_tried(one.remedies)), default=-1)
        left = plan[sent_last + 1 :]
        chosen = sorted(left, key=lambda one: one.claim)[: self._room]
        return [one[1:] for one in sorted(left, key=lambda one: one not in chosen)]

    def _with(self, trial: Remedies, may_lose: frozenset[LossKind]) -> Iterator[Amend]:
        if self._was_tried(trial):
            return
        marked = tuple(one._replace(cures=self.complaint) for one in trial)
        has_lost = any(its.loses for one in self._same for its in one.remedies)
        wait = 2 * _WAIT_SECONDS if may_lose and trial[-1].fallback and not has_lost else 0
        for base in [self.trusted, self._kept] if self.trusted != self._kept else [self._kept]:
            yield Amend((*base, *marked), may_lose, wait)

    def _repeat(self, times: int) -> Iterator[Again]:
        """Until the unchanged request has been refused so often. Words that differ each time end it too."""
        in_all = sum(one.remedies == self._kept for one in self._refusals)
        if len(self._unchanged) < times and in_all <= _MOST_REPEATS:
            stated = min(self._verdict.wait or 0, _LONGEST_WAIT_SECONDS)
            yield Again(self._kept, max(_WAIT_SECONDS * len(self._unchanged), stated))

    def _was_tried(self, trial: Remedies) -> bool:
        overlays = [one.overlay for one in trial]
        return any(
            [its.overlay for its in one.remedies if its.cures == self.complaint] == overlays for one in self._same
        )

    def _wrong_guesses(self, is_lossy: bool) -> int:
        guessed = (one.remedies[-1] for one in self._same if one not in self._unchanged)
        return sum(not one.fallback and bool(one.loses) == is_lossy for one in guessed)


def _complaints(refusals: Sequence[Refusal]) -> list[str]:
    """A name for what each error complains of. All that point nowhere count as one, however they are worded."""
    names: list[str] = []
    for refusal in refusals:
        earlier = (name for one, name in zip(refusals, names, strict=False) if _is_same(one.verdict, refusal.verdict))
        subject = _subject(refusal.verdict)
        names.append(
            next(earlier, None) or (digest(f"{refusal.verdict.wording} {subject}", 12) if subject else UNNAMED)
        )
    return names


def _is_same(earlier: Verdict, later: Verdict) -> bool:
    """The same words may be said of two places. If they point nowhere now, their object is gone and they remain."""
    is_of_another_place = earlier.is_exact and later.is_exact and _subject(later) not in ("", _subject(earlier))
    return earlier.wording == later.wording and (earlier.message == later.message or not is_of_another_place)


def _subject(verdict: Verdict) -> str:
    """A rule's symptom may fit many errors, so a remedy for a field or a limit says more."""
    overlays = sorted((one.overlay for one in verdict.remedies), key=lambda overlay: "select" in overlay)
    return json_text(sorted(overlays[0].get("limits", ())) or overlays[0]) if overlays else ""


def _came_back(complaint: str, complaints: list[str]) -> bool:
    places = [index for index, one in enumerate(complaints) if one == complaint]
    return bool(places) and places[-1] - places[0] >= len(places)
