"""Lessons, which are remedies that worked: their store, and when one is learned, widened or forgotten."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, model_validator

from relaycore.config.models import RoutedModels
from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import ClientIdentity
from relaycore.config.routing.keys import Keys, expected_key_id
from relaycore.config.routing.routes import Destination
from relaycore.config.settings import Settings
from relaycore.core.repair import LossKind
from relaycore.core.repair.images import image_id
from relaycore.core.wire.items import Json, digest, input_items, json_text
from relaycore.files import remove_file, replace_file
from relaycore.profiles import Profile
from relaycore.proxy.healing.features import categorized_parts, tools_in
from relaycore.proxy.healing.remedy import Remedies, Remedy, combined, edited_settings

logger = logging.getLogger("relaycore")

THREAD_LESSON_SECONDS = 90 * 86_400
_MAX_LESSONS = 2000
# A folder's time moves in steps, so a change this recent may be followed by another with the same time.
_CLOCK_STEP_SECONDS = 0.05


class Lesson(BaseModel, frozen=True, defer_build=True):
    """A remedy that passed, with the channel, model, key and thread for which it holds."""

    format: Literal[1, 2, 3] = 3
    id: str
    learned_at: float
    """When the upstream last showed it to be needed."""
    channel: str
    address: str
    """A hash of the channel's URL, since a lesson says nothing of another server under the same name."""
    model: str
    key: str = ""
    """The `key_id` of the key that taught it. Formats 1 and 2 have none."""
    thread: str = ""
    """Empty if it holds for every thread."""
    remedy: Json
    error: str
    """The refusal that taught it, with only the words that are known to be safe."""
    is_confirmed: bool = False
    """False for a guess, which is applied only after a request is refused. Format 1 has only guesses."""
    is_general: bool = False
    """Whether the error refused a whole kind of thing, and not something specific to one history."""
    loses: tuple[LossKind, ...] = ()
    values: dict[str, str] = {}
    """A hash of each refused setting's value. The lesson applies only to requests with the same values."""
    refused_bytes: int = 0
    """The size of a body that was too large, if the error stated no limit."""
    complaint: str = ""
    """The id of the fault that the remedy fixed, as in `Remedy.tried_for`."""
    fallback: str = ""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        if not (isinstance(stored, dict) and stored.get("format") in (1, 2) and isinstance(stored.get("remedy"), dict)):
            return stored
        # Formats 1 and 2 could mistake any large number in an error for the context window, so distrust theirs.
        is_confirmed = stored.get("is_confirmed", False) and "context" not in stored["remedy"]
        return stored | {"is_confirmed": is_confirmed, "is_general": not stored.get("thread")}

    @property
    def window(self) -> int | None:
        return self.remedy.get("context")

    @property
    def body_limit(self) -> int | None:
        limit: int | None = self.remedy.get("limits", {}).get("body_bytes")
        return limit

    @property
    def is_about_an_endpoint(self) -> bool:
        return "api" in self.remedy or "endpoints" in self.remedy


def _lesson_id(destination: Destination, key: str, thread: str, remedy: Json, values: dict[str, str]) -> str:
    channel = destination.channel
    return digest(json_text([channel.name, channel.url, destination.model, key, thread, remedy, values]), 8)


class LessonStore:
    """Stores lessons as one small file each, so that several relays and commands can share them."""

    def __init__(self, home: Path, channel_seconds: int = 7 * 86_400) -> None:
        self._folder, self._channel_seconds = home / "lessons", channel_seconds
        self._answered_folder = home / "answered"
        self._answered: set[str] = set()
        self._read: dict[str, tuple[int, Lesson]] = {}
        """The lessons by id, each with a stamp of its file."""
        self._unsaved: dict[str, Lesson] = {}
        self._by_place: dict[tuple[str, str], dict[str, list[Lesson]]] = {}
        """The lessons by channel and model, then by thread."""
        self._changed_at: float | None = None

    def all(self) -> list[Lesson]:
        """Return the lessons that have not expired, oldest first."""
        self._refresh()
        return [one for one in self._known() if self.expiry(one) > time.time()]

    def expiry(self, lesson: Lesson) -> float:
        return lesson.learned_at + (THREAD_LESSON_SECONDS if lesson.thread else self._channel_seconds)

    def about(self, destination: Destination, key: str | None, thread: str | None = None) -> list[Lesson]:
        """Return the lessons for a key and a thread, with those that name none. None stands for every one."""
        self._refresh()
        if not (by_thread := self._by_place.get((destination.channel.name, destination.model))):
            return []
        threads = by_thread if thread is None else dict.fromkeys(("", thread))
        address, now = digest(destination.channel.url), time.time()
        lessons = (lesson for one in threads for lesson in by_thread.get(one, ()))
        lessons = (one for one in lessons if key is None or one.key in (key, ""))
        return [one for one in lessons if one.address == address and self.expiry(one) > now]

    def confirmed(self, destination: Destination, key: str) -> Json:
        """Return the combined overlay of the confirmed lessons that apply to every request with this key.

        Lessons about the server's endpoints count under any key, since a command may not know the client's.
        """
        found = [one for one in self.about(destination, None, "") if one.is_confirmed and not one.values]
        return combined(one.remedy for one in found if one.key == key or one.is_about_an_endpoint)

    def has_answered(self, channel: Channel, endpoint: str) -> bool:
        """Tell whether the server has ever answered on `/responses`, or on this endpoint below it."""
        name = digest(f"{channel.url} {endpoint}")
        with suppress(OSError):
            if name not in self._answered and (self._answered_folder / name).exists():
                self._answered.add(name)
        return name in self._answered

    def note_answer(self, channel: Channel, endpoint: str) -> None:
        if not self.has_answered(channel, endpoint):
            self._answered.add(name := digest(f"{channel.url} {endpoint}"))
            with suppress(OSError):
                replace_file(self._answered_folder / name, "")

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
        remove_file(self._folder / f"{lesson.id}.json")

    def _known(self) -> list[Lesson]:
        by_id = {name: lesson for name, (_, lesson) in self._read.items()} | self._unsaved
        return sorted(by_id.values(), key=lambda one: one.learned_at)

    def _refresh(self) -> None:
        """Read the folder again if it has changed. Otherwise this costs one `stat`."""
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


RECHECK_SECONDS = 3600
_THREADS_FOR_A_CHANNEL = 2
# These fields' values differ between requests, so a refusal is about the field and not its value.
_IDENTIFIERS = ("client_metadata", "metadata", "prompt_cache_key", "user", "safety_identifier")


class TurnLessons(NamedTuple):
    """The lessons that a turn starts with."""

    key: str = ""
    """The `key_id` whose lessons these are."""
    applied: tuple[Lesson, ...] = ()
    guesses: tuple[Lesson, ...] = ()
    """Lessons that are not applied at first, but are tried first if the request is refused."""
    endpoint_has_answered: bool = False
    """Whether the server has ever answered on the endpoint that the client asked for."""

    def in_doubt(self, includes_stale: bool) -> list[Lesson]:
        """Return the lossy or endpoint lessons to test again: those with no key and, optionally, the stale ones."""
        costly = (one for one in self.applied if one.loses or one.is_about_an_endpoint)
        return [one for one in costly if not one.key or (includes_stale and is_stale(one))]

    def with_as_guesses(self, doubted: Iterable[Lesson]) -> "TurnLessons":
        """Return a copy in which these lessons count as guesses."""
        doubted = tuple(doubted)
        trusted = tuple(one for one in self.applied if one not in doubted)
        return self._replace(applied=trusted, guesses=(*self.guesses, *doubted))

    def has_guessed(self, remedy: Remedy) -> bool:
        return any(one.remedy == remedy.overlay for one in self.guesses)

    def as_remedies(self) -> Remedies:
        return tuple(
            Remedy(one.remedy, one.fallback, "history", may_cut=bool(one.refused_bytes), tried_for=one.complaint)
            for one in self.guesses
            if not one.is_about_an_endpoint
        )


def is_stale(lesson: Lesson) -> bool:
    return time.time() - lesson.learned_at > RECHECK_SECONDS


def lessons_for_turn(
    store: LessonStore, destination: Destination, key: str, thread: str, body: Json, endpoint: str
) -> TurnLessons:
    """Return the lessons and guesses that hold for this request."""
    found = store.about(destination, key, thread)
    found = [one for one in found if not one.values or one.values == _values(one.remedy, body)]
    return TurnLessons(
        key,
        tuple(one for one in found if one.is_confirmed),
        tuple(one for one in found if not (one.is_confirmed or one.window)),
        store.has_answered(destination.channel, endpoint),
    )


@dataclass
class AcceptedRequest:
    """A request that the upstream has answered, as it was sent."""

    body: Json
    profile: Profile
    endpoint: str
    size: int
    """In bytes."""
    input_tokens: int

    def disproves(self, lesson: Lesson, was_applied: bool) -> bool:
        """Tell whether the request had something that the lesson says the upstream refuses."""
        remedy = lesson.remedy
        if lesson.window:
            return self.input_tokens > lesson.window
        if lesson.is_about_an_endpoint:
            return remedy["api"] != self.profile.api if "api" in remedy else self.endpoint == "compact"
        if lesson.body_limit:
            return self.size >= (lesson.refused_bytes or lesson.body_limit + 1)
        if was_applied:
            return False
        if images := remedy.get("refused_images"):
            return self._images.issuperset(images)
        # Another history's success cannot disprove a lesson about one history, unless a control confirmed it.
        if not (lesson.is_general or (lesson.is_confirmed and lesson.loses)):
            return False
        if limits := remedy.get("limits"):
            return any(self._counts.get(name, 0) > limit for name, limit in limits.items())
        if lesson.values:
            return lesson.values == _values(remedy, self.body)
        refused = {(category, kind) for category, kinds in remedy.get("refuses", {}).items() for kind in kinds or ()}
        return bool(lesson.loses) and not refused.isdisjoint(self._kinds)

    @cached_property
    def _parts(self) -> list[tuple[str, Json]]:
        return [(category, part) for item in input_items(self.body) for _, category, part in categorized_parts(item)]

    @cached_property
    def _kinds(self) -> set[tuple[str, str]]:
        things = [*self._parts, *(("tools", tool) for tool in tools_in(self.body))]
        return {(category, str(thing.get("type"))) for category, thing in things}

    @cached_property
    def _images(self) -> set[str]:
        return {image_id(part) for _, part in self._parts if part.get("type") == "input_image"}

    @cached_property
    def _counts(self) -> dict[str, int]:
        images = sum(part.get("type") == "input_image" for _, part in self._parts)
        return {"images": images, "tools": len(list(tools_in(self.body))), "items": len(input_items(self.body))}


class LessonUpdater(NamedTuple):
    """Updates the lessons of one key with what a request has shown."""

    store: LessonStore
    destination: Destination
    thread: str
    body: Json
    """The request as the client sent it."""
    known: TurnLessons

    def end_disproved(self, accepted: AcceptedRequest) -> None:
        """Forget the lessons, of any thread, that an accepted request contradicts."""
        for lesson in self.store.about(self.destination, self.known.key):
            if accepted.disproves(lesson, was_applied=lesson in self.known.applied):
                self._forget(lesson)
            elif lesson.refused_bytes and accepted.size > (lesson.body_limit or 0):
                # The lesson's size limit was a guess. A larger body has now passed, so raise the limit to its size.
                self.store.keep(lesson.model_copy(update={"remedy": {"limits": {"body_bytes": accepted.size}}}))

    def settle_guesses(self, remedies: Remedies) -> None:
        """Renew the doubted lessons that were needed again, and forget the other doubted ones and thread guesses.

        Unconfirmed guesses for the whole channel stay. `learn` confirms a guess that was needed.
        """
        needed = [one.overlay for one in remedies]
        for guess in self.known.guesses:
            if guess.remedy in needed and guess.is_confirmed and guess.key:
                self.store.keep(guess.model_copy(update={"learned_at": time.time()}))
            elif guess.thread or guess.is_confirmed:
                self._forget(guess)

    def learn(self, remedy: Remedy, error: str, refused_bytes: int = 0, is_proven: bool = True) -> None:
        """Keep a remedy that passed. `error` must be safe to store. One that is not `is_proven` stays a guess."""
        if remedy.scope == "turn" or not remedy.overlay:
            return
        guesses = [one for one in self.known.guesses if one.remedy == remedy.overlay]
        if any(one.is_confirmed and one.key for one in guesses):
            return
        is_guessed_size = remedy.scope == "history" and "body_bytes" in remedy.overlay.get("limits", ())
        if is_guessed_size:  # Each turn may guess another size, so match any earlier size lesson.
            guesses = [one for one in (*self.known.guesses, *self.known.applied) if one.body_limit]
        if remedy.scope == "channel":
            is_confirmed = bool(guesses) or not self.known.endpoint_has_answered
        elif "refused_images" in remedy.overlay:  # These images were refused again after a control passed.
            is_confirmed = True
        else:
            is_confirmed = is_proven and (remedy.is_harmless or bool(guesses))
        lesson = self._lesson(remedy, error, is_confirmed, refused_bytes if is_guessed_size else 0)
        self.store.keep(lesson)
        if lesson.is_confirmed and lesson.thread and lesson.is_general:
            self._widen(lesson)

    def learn_window(self, window: int, error: str, configured: int | None) -> None:
        """Store the context window that an error states, if it is below the `configured` one. Forget other windows."""
        windows = [one for one in self.store.about(self.destination, self.known.key) if one.window]
        for other in windows:
            if other.window != window or not other.key:
                self._forget(other)
        if configured is not None and window >= configured:
            return
        holds_everywhere = any(one.window == window and one.key and not one.thread for one in windows)
        lesson = self._lesson(Remedy({"context": window}, scope="channel" if holds_everywhere else "thread"), error)
        self.store.keep(lesson)
        self._widen(lesson)

    def _lesson(self, remedy: Remedy, error: str, is_confirmed: bool = True, refused_bytes: int = 0) -> Lesson:
        channel, values = self.destination.channel, _values(remedy.overlay, self.body)
        thread = "" if remedy.scope == "channel" else self.thread
        return Lesson(
            id=_lesson_id(self.destination, self.known.key, thread, remedy.overlay, values),
            learned_at=time.time(),
            channel=channel.name,
            address=digest(channel.url),
            model=self.destination.model,
            key=self.known.key,
            thread=thread,
            remedy=remedy.overlay,
            error=error,
            is_confirmed=is_confirmed,
            is_general=remedy.scope != "history" and not remedy.fallback,
            loses=tuple(sorted({kind for kind, _ in remedy.loses})),
            values=values,
            refused_bytes=refused_bytes,
            complaint=remedy.tried_for,
            fallback=remedy.fallback,
        )

    def _widen(self, lesson: Lesson) -> None:
        """Replace the threads' lessons by one for the channel, once enough threads have confirmed it."""
        alike = [one for one in self.store.about(self.destination, lesson.key) if one.remedy == lesson.remedy]
        confirming = [
            one for one in alike if one.thread and one.key and one.is_confirmed and one.values == lesson.values
        ]
        if len(confirming) >= _THREADS_FOR_A_CHANNEL:
            name = _lesson_id(self.destination, lesson.key, "", lesson.remedy, lesson.values)
            self.store.keep(lesson.model_copy(update={"id": name, "thread": ""}))
            for narrow in (*confirming, *(one for one in alike if one.format == 1)):
                self._forget(narrow)

    def _forget(self, lesson: Lesson) -> None:
        with suppress(OSError):
            self.store.forget(lesson)


def _values(overlay: Json, body: Json) -> dict[str, str]:
    """Hash the settings that an overlay edits, since a refused value teaches nothing about other values."""
    settings = edited_settings(overlay, body)
    return {path: digest(json_text(value), 8) for path, value in settings.items() if path not in _IDENTIFIERS}


def models_with_lessons(
    settings: Settings, client: ClientIdentity | None = None, keys: Keys | None = None
) -> RoutedModels:
    """Describe the routed models with what has been learned under each channel's key, or else the client's."""
    store = LessonStore(settings.home, settings.options.lesson_seconds)
    own_keys, owner = keys or settings.keys, (client or ClientIdentity()).owner

    def learned(destination: Destination) -> Json:
        if not (settings.options.repair and settings.options.heal and store.about(destination, None, "")):
            return {}
        return store.confirmed(destination, expected_key_id(destination.channel, own_keys, owner))

    return RoutedModels(settings.router, learned, settings.home)
