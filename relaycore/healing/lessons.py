"""Remedies that have worked, kept as one small file each, so that several relays and commands can share them."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from relaycore.healing.remedy import combined
from relaycore.profiles import Profile
from relaycore.routing.routes import Destination
from relaycore.wire.items import Json, digest, json_text

logger = logging.getLogger("relaycore")

THREAD_LESSON_SECONDS = 90 * 86_400
_MAX_LESSONS = 2000
# A folder's time moves in steps, so a change this recent may be followed by another with the same time.
_CLOCK_STEP_SECONDS = 0.05


class Lesson(BaseModel, frozen=True, defer_build=True):
    format: int = 1
    id: str
    learned_at: float
    channel: str
    address: str
    """A hash of the channel's URL, since a lesson says nothing of another server under the same name."""
    model: str
    thread: str = ""
    """Empty if it holds for every thread."""
    remedy: Json
    error: str
    """The refusal that taught it, with only the words that are known to be safe."""


class LessonBook:
    def __init__(self, home: Path, channel_seconds: int = 7 * 86_400) -> None:
        self._folder, self._channel_seconds = home / "lessons", channel_seconds
        self._read: dict[str, Lesson] = {}
        self._unsaved: dict[str, Lesson] = {}
        self._by_place: dict[tuple[str, str, str], list[Lesson]] = {}
        self._changed_at: float | None = None

    def all(self) -> list[Lesson]:
        """Those in force, oldest first."""
        self._refresh()
        lessons = (self._read | self._unsaved).values()
        return sorted((one for one in lessons if self.expiry(one) > time.time()), key=lambda one: one.learned_at)

    def expiry(self, lesson: Lesson) -> float:
        return lesson.learned_at + (THREAD_LESSON_SECONDS if lesson.thread else self._channel_seconds)

    def overlay_for(self, destination: Destination, thread: str) -> Json:
        self._refresh()
        if not self._by_place:
            return {}
        channel, now = destination.channel, time.time()
        places = [(channel.name, destination.model, one) for one in dict.fromkeys(("", thread))]
        lessons = [lesson for place in places for lesson in self._by_place.get(place, ())]
        return combined(one.remedy for one in lessons if one.address == digest(channel.url) and self.expiry(one) > now)

    def learn(self, destination: Destination, thread: str, remedy: Json, error: str) -> None:
        channel, model = destination.channel, destination.model
        lesson = Lesson(
            id=digest(json_text([channel.name, channel.url, model, thread, remedy]), 8),
            learned_at=time.time(),
            channel=channel.name,
            address=digest(channel.url),
            model=model,
            thread=thread,
            remedy=remedy,
            error=error,
        )
        try:
            self._write(lesson)
        except OSError as failure:
            logger.warning("a lesson lasts only until the relay stops, since it cannot be written: %s", failure)
            self._unsaved[lesson.id] = lesson
        self._read[lesson.id] = lesson
        self._changed_at = -1

    def forget(self, lesson: Lesson) -> None:
        (self._folder / f"{lesson.id}.json").unlink(missing_ok=True)

    def _write(self, lesson: Lesson) -> None:
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        unfinished = self._folder / f"{lesson.id}.part"
        unfinished.touch(mode=0o600)
        unfinished.write_text(lesson.model_dump_json(indent=1), encoding="utf-8")
        unfinished.replace(unfinished.with_suffix(".json"))
        in_force = {one.id for one in self.all()[-_MAX_LESSONS:]} | {lesson.id}
        for old in [one for one in self._read.values() if one.id not in in_force]:
            self.forget(old)

    def _refresh(self) -> None:
        """Costs one `stat`, unless the folder has changed."""
        try:
            changed_at: float | None = self._folder.stat().st_mtime
        except OSError:
            changed_at = None
        if changed_at == self._changed_at:
            return
        self._changed_at = -1 if changed_at and abs(time.time() - changed_at) < _CLOCK_STEP_SECONDS else changed_at
        self._read = {path.stem: lesson for path in self._folder.glob("*.json") if (lesson := self._lesson_in(path))}
        self._by_place = {}
        for one in sorted((self._read | self._unsaved).values(), key=lambda one: one.learned_at):
            self._by_place.setdefault((one.channel, one.model, one.thread), []).append(one)

    def _lesson_in(self, path: Path) -> Lesson | None:
        known = self._read.get(path.stem)
        if known and self.expiry(known) > time.time():
            return known
        with suppress(OSError, ValueError):
            lesson = Lesson.model_validate_json(path.read_bytes())
            Profile.model_validate(lesson.remedy)
            return lesson if lesson.format == 1 and lesson.id == path.stem else None
        return None
