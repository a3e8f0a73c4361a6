"""From a turn to a thread, and from a thread to its channel: each step of a lesson rests on evidence."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from relaycore.healing.harm import settings_of
from relaycore.healing.lessons import Lesson, LessonBook, lesson_id
from relaycore.healing.remedy import Remedies, Remedy
from relaycore.routing.routes import Destination
from relaycore.wire.items import Json, digest, json_text

RECHECK_SECONDS = 3600
_THREADS_FOR_A_CHANNEL = 2
# Their values differ from request to request, so it is the field that was refused.
_IDENTIFIERS = ("client_metadata", "metadata", "prompt_cache_key", "user", "safety_identifier")


class Knowledge(NamedTuple):
    """What a turn starts from."""

    lessons: tuple[Lesson, ...] = ()
    """In force."""
    guesses: tuple[Lesson, ...] = ()
    """Left out, and tried first if the request is refused."""

    @property
    def due(self) -> tuple[Lesson, ...]:
        """Lossy lessons that the upstream has not shown to be needed for a while."""
        return tuple(one for one in self.lessons if one.loses and time.time() - one.learned_at > RECHECK_SECONDS)

    def doubting(self, doubted: Iterable[Lesson]) -> "Knowledge":
        doubted = tuple(doubted)
        return Knowledge(tuple(one for one in self.lessons if one not in doubted), (*self.guesses, *doubted))

    def as_remedies(self) -> Remedies:
        return tuple(Remedy(one.remedy, one.fallback, "history", cures=one.complaint) for one in self.guesses)


def knowledge_for(book: LessonBook, destination: Destination, thread: str, body: Json) -> Knowledge:
    found = [
        one for one in book.about(destination, thread) if not one.values or one.values == _values(one.remedy, body)
    ]
    return Knowledge(
        tuple(one for one in found if one.is_confirmed), tuple(one for one in found if not one.is_confirmed)
    )


class Learner(NamedTuple):
    """For a request that was accepted."""

    book: LessonBook
    destination: Destination
    thread: str
    body: Json
    """The client's."""
    knowledge: Knowledge

    def id_of(self, remedy: Remedy) -> str:
        thread = "" if remedy.scope == "channel" else self.thread
        return lesson_id(self.destination, thread, remedy.overlay, _values(remedy.overlay, self.body))

    def settle_guesses(self, remedies: Remedies) -> None:
        """Those that the request has passed without were wrong, or are no longer needed."""
        needed = [one.overlay for one in remedies]
        for guess in self.knowledge.guesses:
            if guess.remedy in needed and guess.is_confirmed:
                self.book.keep(guess.model_copy(update={"learned_at": time.time()}))
            elif guess.thread or guess.is_confirmed:
                with suppress(OSError):
                    self.book.forget(guess)

    def learn(self, remedy: Remedy, error: str) -> None:
        """`error` must be safe to store."""
        if remedy.scope == "turn" or not remedy.overlay:
            return
        guesses = [one for one in self.knowledge.guesses if one.remedy == remedy.overlay]
        if any(one.is_confirmed for one in guesses):
            return
        channel = self.destination.channel
        lesson = Lesson(
            id=self.id_of(remedy),
            learned_at=time.time(),
            channel=channel.name,
            address=digest(channel.url),
            model=self.destination.model,
            thread="" if remedy.scope == "channel" else self.thread,
            remedy=remedy.overlay,
            error=error,
            is_confirmed=remedy.is_sure or remedy.scope == "channel" or bool(guesses),
            loses=tuple(sorted({kind for kind, _ in remedy.loses})),
            values=_values(remedy.overlay, self.body),
            complaint=remedy.cures,
            fallback=remedy.fallback,
        )
        self.book.keep(lesson)
        if lesson.is_confirmed and remedy.scope == "thread" and not remedy.fallback:
            self._widen(lesson)

    def _widen(self, lesson: Lesson) -> None:
        alike = [one for one in self.book.about(self.destination) if one.remedy == lesson.remedy]
        confirming = [one for one in alike if one.thread and one.is_confirmed and one.values == lesson.values]
        if len(confirming) >= _THREADS_FOR_A_CHANNEL:
            name = lesson_id(self.destination, "", lesson.remedy, lesson.values)
            self.book.keep(lesson.model_copy(update={"id": name, "thread": ""}))
            for narrow in (*confirming, *(one for one in alike if one.format == 1)):
                with suppress(OSError):
                    self.book.forget(narrow)


def _values(overlay: Json, body: Json) -> dict[str, str]:
    """A refused value teaches nothing about other values."""
    edited = {path for edit in ("drop", "clamp", "set") for path in overlay.get(edit, ())}
    return {
        path: digest(json_text(value), 8)
        for path, value in settings_of(body)
        if edited & {path, path.partition(".")[0]} and path not in _IDENTIFIERS
    }
