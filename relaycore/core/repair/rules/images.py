"""Rules that validate images by their bytes, and keep them within the upstream's limits."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from relaycore.core.repair.examples import GIF, PIXEL, example, image, selected_example, user_with
from relaycore.core.repair.images import InlineImage, image_id, inspect, url_of
from relaycore.core.repair.placeholders import left_out
from relaycore.core.repair.rule import WRONG_SHAPE, RepairContext, Rule
from relaycore.core.wire.incremental import PartPlace
from relaycore.core.wire.items import Json, text_part
from relaycore.profiles import Profile

_TOO_MANY = left_out("an earlier image", "the upstream takes no more images")
_TOO_LARGE = left_out("an image", "it is too large for the upstream")
_REFUSED = left_out("an image", "the upstream refused it")


def _images_in(items: list[Json], run: RepairContext) -> Iterator[tuple[PartPlace, Json]]:
    for position, name, index in run.history_index.images:
        if (part := items[position][name][index]).get("type") == "input_image":
            yield (position, name, index), part


def _map_images(items: list[Json], run: RepairContext, change: Callable[[PartPlace, Json], Json | str]) -> list[Json]:
    """Apply `change` to each image, with `run.position` at its item. A returned string becomes a text part."""
    mapped = items
    for place, part in _images_in(items, run):
        run.position, name, index = place
        if (new := change(place, part)) is not part:
            mapped = items.copy() if mapped is items else mapped
            item = mapped[run.position]
            content = item[name].copy()
            content[index] = text_part(new, item.get("role") or "user") if isinstance(new, str) else new
            mapped[run.position] = {**item, name: content}
    run.position = None
    return mapped


class RefusedImage(Rule, when=lambda profile: profile.reads_images and bool(profile.refused_images)):
    fix = "An image that the upstream has refused, though it takes others, becomes a notice."
    effect, evidence, warning = "lost", "reports", "an image was refused, and left out ({})"
    example = example(user_with(image()), overlay={"refused_images": [image_id(image())]})

    def repair_history(self, items: list[Json]) -> list[Json]:
        return _map_images(items, self.run, self._unless_refused)

    def _unless_refused(self, place: PartPlace, part: Json) -> Json | str:
        if (name := image_id(part)) not in self.profile.refused_images:
            return part
        self.note(name, loss="image")
        return _REFUSED


class BadImage(Rule, when=lambda profile: profile.reads_images):
    fix = "An image is judged by its bytes: a wrong label is corrected, text goes as text, and the rest is a notice."
    effect, evidence, warning = "rejected", "converter, live, reports", "an image was {}"
    symptoms = {
        "unsupported": "<path>You have uploaded an unsupported image",
        "invalid": "The image data you provided does not represent a valid image.",
        "no data URL": "Invalid '<path>image_url'<rest>",
        "no URL": "<path>Unsupported image_url format",
        "an object": WRONG_SHAPE,
    }
    example = example(user_with(image(f"data:image/png;base64,{PIXEL[:40]}")))

    def repair_history(self, items: list[Json]) -> list[Json]:
        known, self.run.pictures = self.run.pictures, {}
        return _map_images(items, self.run, partial(self._checked, known))

    def _checked(self, known: dict[str, InlineImage], place: PartPlace, part: Json) -> Json | str:
        url, symptom = url_of(part), "an object" if isinstance(part.get("image_url"), dict) else ""
        if url[:5].lower() == "data:":
            pictures = self.run.pictures
            picture = pictures[url] = pictures.get(url) or known.get(url) or inspect(url)
            if picture.url is None:
                fate = "really text, and went as text" if picture.text else f"left out, because {picture.problem}"
                self.note(fate, symptom, loss="image")
                return picture.text or left_out("an image", picture.problem)
            url = picture.url
            pictures[url] = picture
        elif not url.lower().startswith(("http://", "https://")):
            if part.get("file_id"):
                return part
            self.note("without a usable address, so it was left out", "no URL", loss="image")
            return left_out("an image")
        if url == part.get("image_url"):
            return part
        self.note("", symptom, is_precaution=not symptom)
        detail = part["image_url"].get("detail") if symptom else None
        return ({"detail": detail} if isinstance(detail, str) else {}) | part | {"image_url": url}


class PngOrJpeg(Rule):
    fix = "A GIF or WebP image goes as a PNG."
    effect, evidence = "rejected", "reports"
    symptoms = {"format": "<start>image format<rest>"}
    example = selected_example("png-or-jpeg", user_with(image(GIF)))

    def repair_history(self, items: list[Json]) -> list[Json]:
        return _map_images(items, self.run, self._converted)

    def _converted(self, place: PartPlace, part: Json) -> Json:
        picture = self.run.pictures.get(url_of(part))
        if not picture or (new := picture.as_png_or_jpeg) is picture:
            return part
        self.run.pictures[new.url or ""] = new
        self.note()
        return {**part, "image_url": new.url}


def _limits_images(profile: Profile) -> bool:
    limits = profile.limits
    return profile.reads_images and any((limits.images, limits.image_side, limits.image_bytes, limits.body_bytes))


class ImageLimits(Rule, when=_limits_images):
    fix = "Images are scaled to fit. Past the limits the oldest become notices, half at a time, to keep the cache."
    effect, evidence, warning = "rejected", "docs, live", "{}, to keep within the upstream's limits"
    symptoms = {"too many": "<start>oo many images<rest>", "too large": "<start>too large<rest>"}
    example = example(user_with(image()), user_with(image()), overlay={"limits": {"images": 1}})

    def repair_history(self, items: list[Json]) -> list[Json]:
        limits, images = self.profile.limits, dict(_images_in(items, self.run))
        room = int(limits.body_bytes * self.run.body_share) if limits.body_bytes else None
        longest = min(filter(None, (limits.image_bytes, room and room * 9 // 10)), default=None)

        def fitted(part: Json, side: int | None) -> str | None:
            picture = self.run.pictures.get(url := url_of(part))
            return picture.within(side, longest) if picture else url

        lengths = {place: len(fitted(part, limits.image_side) or "") for place, part in images.items()}
        kept = _newest_that_fit(lengths, limits.images, room)
        has_many = limits.many_images and len(kept) >= limits.many_images
        side = min(filter(None, (limits.image_side, limits.many_images_side if has_many else None)), default=None)

        def within_limits(place: PartPlace, part: Json) -> Json | str:
            if place not in kept:
                self.note("older images were left out", loss="image")
                return _TOO_MANY
            if (url := fitted(part, side)) == url_of(part):
                return part
            self.note("an image was scaled down" if url else "an image was left out", "too large", loss="image")
            return {**part, "image_url": url} if url else _TOO_LARGE

        return _map_images(items, self.run, within_limits)


def _newest_that_fit(lengths: dict[PartPlace, int], count: int | None, room: int | None) -> set[PartPlace]:
    """Choose the images to keep. The thread is replayed from its start, so the choice is stable as it grows."""
    kept: deque[PartPlace] = deque()
    total = 0

    def is_over(share: float) -> bool:
        return bool((count and len(kept) > count * share) or (room and total > room * share))

    for place, length in lengths.items():
        kept.append(place)
        total += length
        if is_over(1):
            # Drop to half the limit, but from the newest item drop only what is necessary.
            while len(kept) > 1 and is_over(1 if kept[0][0] == place[0] else 0.5):
                total -= lengths[kept.popleft()]
    return set(kept)
