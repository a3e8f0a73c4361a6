"""Remedies that have passed, kept as one small file each, so that several relays and commands can share them."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from relaycore.files import replace_file
from relaycore.healing.remedy import combined
from relaycore.profiles import Profile
from relaycore.repair import LossKind
from relaycore.routing.routes import Destination
from relaycore.wire.items import Json, digest, json_text

logger = logging.getLogger("relaycore")

THREAD_LESSON_SECONDS = 90 * 86_400
_MAX_LESSONS = 2000
# A folder's time moves in steps, so a change this recent may be followed by another with the same time.
_CLOCK_STEP_SECONDS = 0.05


class Lesson(BaseModel, frozen=True, defer_build=True):
    format: Literal[1, 2] = 2
    id: str
    learned_at: float
    """When the upstream last showed it to be needed."""
    channel: str
    address: str
    """A hash of the channel's URL, since a lesson says nothing of another server under the same name."""
    model: str
    thread: str = ""
    """Empty if it holds for every thread."""
    remedy: Json
    error: str
    """The refusal that taught it, with only the words that are known to be safe."""
    is_confirmed: bool = False
    """If not, it is a guess: requests go without it until they are refused. Format 1 has only those."""
    loses: tuple[LossKind, ...] = ()
    values: dict[str, str] = {}
    """A hash of each setting's value that was refused. It holds only for requests that have the same."""
    complaint: str = ""
    """A hash of what the error complained of."""
    fallback: str = ""


def lesson_id(destination: Destination, thread: str, remedy: Json, values: dict[str, str]) -> str:
    channel = destination.channel
    return digest(json_text([channel.name, channel.url, destination.model, thread, remedy, values]), 8)


class LessonBook:
    def __init__(self, home: Path, channel_seconds: int = 7 * 86_400) -> None:
        self._folder, self._channel_seconds = home / "lessons", channel_seconds
        self._read: dict[str, tuple[int, Lesson]] = {}
        """By id, with a stamp of its file."""
        self._unsaved: dict[str, Lesson] = {}
        self._by_place: dict[tuple[str, str], dict[str, list[Lesson]]] = {}
        """By channel and model, then by thread."""
        self._changed_at: float | None = None

    def all(self) -> list[Lesson]:
        """Those in force, oldest first."""
        self._refresh()
        return [one for one in self._known() if self.expiry(one) > time.time()]

    def expiry(self, lesson: Lesson) -> float:
        return lesson.learned_at + (THREAD_LESSON_SECONDS if lesson.thread else self._channel_seconds)

    def about(self, destination: Destination, thread: str | None = None) -> list[Lesson]:
        """Those of the channel and of this thread; with no thread, those of every thread too."""
        self._refresh()
        if not (by_thread := self._by_place.get((destination.channel.name, destination.model))):
            return []
        threads = by_thread if thread is None else dict.fromkeys(("", thread))
        address, now = digest(destination.channel.url), time.time()
        lessons = (lesson for one in threads for lesson in by_thread.get(one, ()))
        return [one for one in lessons if one.address == address and self.expiry(one) > now]

    def confirmed(self, destination: Destination) -> Json:
        """The overlay that holds for every request there."""
        return combined(one.remedy for one in self.about(destination, "") if one.is_confirmed and not one.values)

    def keep(self, lesson: Lesson) -> None:
        self._changed_at = -1
        try:
            replace_file(self._folder / f"{lesson.id}.json", lesson.model_dump_json(indent=1))
            in_force = {one.id for one in self.all()[-_MAX_LESSONS:]}
            for old in [one for one in self._known() if one.id not in in_force]:
                self.forget(old)
        except OSError as failure:
            logger.warning("a lesson lasts only until the relay stops, since it cannot be written: %s", failure)
            self._unsaved[lesson.id] = lesson

    def forget(self, lesson: Lesson) -> None:
        self._changed_at = -1
        self._unsaved.pop(lesson.id, None)
        (self._folder / f"{lesson.id}.json").unlink(missing_ok=True)

    def _known(self) -> list[Lesson]:
        by_id = {name: lesson for name, (_, lesson) in self._read.items()} | self._unsaved
        return sorted(by_id.values(), key=lambda one: one.learned_at)

    def _refresh(self) -> None:
        """Costs one `stat`, unless the folder has changed."""
        try:
            changed_at: float | None = self._folder.stat().st_mtime
        except OSError:
            changed_at = None
        if changed_at == self._changed_at:
            return
        self._changed_at = -1 if changed_at and abs(time.time() - changed_at) < _CLOCK_STEP_SECONDS else changed_at
        self._read = {path.stem: found for path in self._folder.glob("*.json") if (found := self._lesson_in(path))}
        by_place: dict[tuple[str, str], dict[str, list[Lesson]]] = {}
        for one in self._known():
            by_place.setdefault((one.channel, one.model), {}).setdefault(one.thread, []).append(one)
        self._by_place = by_place

    def _lesson_in(self, path: Path) -> tuple[int, Lesson] | None:
        with suppress(OSError, ValueError):
            status = path.stat()
            written = hash((status.st_mtime_ns, status.st_ino, status.st_size))
            if (known := self._read.get(path.stem)) and known[0] == written:
                return known
            lesson = Lesson.model_validate_json(path.read_bytes())
            Profile.model_validate(lesson.remedy)
            return (written, lesson) if lesson.id == path.stem else None
        return None
