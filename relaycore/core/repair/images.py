"""Inspect the bytes of inline images, and convert or scale them."""

import base64
import io
import math
import re
import threading
import warnings
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote_to_bytes

from PIL import Image, ImageOps

from relaycore.core.wire.items import Json, digest

_MAX_DECODED_BYTES = 320_000_000
"""An image that would take more to decode is judged by its header alone, and cannot be scaled."""
_BYTES_PER_PIXEL = {"WEBP": 16, "AVIF": 16, "TIFF": 12, "progressive JPEG": 12}
_WORKING_PIXELS, _BAND_PIXELS = 20_000_000, 1_000_000
_DECODING = threading.Lock()
"""Images are decoded one at a time, which bounds memory under concurrent requests."""

_LABELS = {"PNG": "png", "JPEG": "jpeg", "MPO": "jpeg", "GIF": "gif", "WEBP": "webp"}
# Not Pillow's whole list, some of which runs other programs.
_FORMATS = ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "ICO", "AVIF"]
_SMALLEST_SIDE = 16
_TOO_LARGE = "it has too many pixels"
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Pillow's default blocks stay with the thread that freed them. Blocks this large go back to the system.
Image.core.set_block_size(64 * 1024 * 1024)  # type: ignore[attr-defined]


@dataclass
class InlineImage:
    """What a data URL turned out to hold, with a cache of scaled copies."""

    url: str | None = None
    """A URL that upstreams accept (the original object if it already was one). None if the data is not an image."""
    size: tuple[int, int] = (0, 0)
    can_decode: bool = True
    text: str = ""
    """The data as text, if it is text and not an image."""
    problem: str = "its data is damaged or is no image"
    """Why the data is unusable, if it is neither an image nor text."""
    _copies: dict[tuple[int | None, int | None], str | None] = field(default_factory=dict)

    def within(self, side: int | None, length: int | None) -> str | None:
        """Return the URL, scaled if needed to at most `side` pixels and `length` characters, or None if impossible."""
        is_small = not side or max(self.size) <= side
        if self.url is None or (is_small and (not length or len(self.url) <= length)):
            return self.url
        if (side, length) not in self._copies:
            self._copies[side, length] = _scaled(self.url, side, length) if self.can_decode else None
        return self._copies[side, length]

    @cached_property
    def as_png_or_jpeg(self) -> "InlineImage":
        if not self.url or self.url.startswith(("data:image/png", "data:image/jpeg")):
            return self
        return _as_png(base64.b64decode(self.url.partition(",")[2])) if self.can_decode else self


def inspect(url: str) -> InlineImage:
    """Decode a data URL and find out what it holds."""
    header, _, payload = url.partition(",")
    try:
        data = base64.b64decode(payload + "==") if "base64" in header.lower() else unquote_to_bytes(payload)
    except ValueError:
        return InlineImage()
    try:
        with _opened(data) as image:
            label, size, can_decode = _LABELS.get(image.format or ""), image.size, _can_decode(image)
            image.verify()
        if label is None:
            return _as_png(data) if can_decode else InlineImage(problem=_TOO_LARGE)
        if can_decode:
            with _DECODING, closing(_opened(data)) as image:
                image.load()
    except Image.DecompressionBombError:
        return InlineImage(problem=_TOO_LARGE)
    except Exception:  # Pillow's decoders raise many exception types on damaged data.
        text = data.decode(errors="replace")
        return InlineImage(text="" if "\ufffd" in text or _NOT_TEXT.search(text) else text.strip())
    clean = base64.b64encode(data).decode()
    is_right = header.lower().replace("jpg", "jpeg") == f"data:image/{label};base64" and payload == clean
    return InlineImage(url if is_right else f"data:image/{label};base64,{clean}", size, can_decode)


def _opened(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _as_png(data: bytes) -> InlineImage:
    with _DECODING, closing(_opened(data)) as image:
        _apply_exif_rotation(image)
        return InlineImage(_encoded(image, "PNG"), image.size)


def _can_decode(image: Image.Image) -> bool:
    form = "progressive JPEG" if image.info.get("progressive") else image.format or ""
    return image.width * image.height * _BYTES_PER_PIXEL.get(form, 4) <= _MAX_DECODED_BYTES


def _scaled(url: str, side: int | None, length: int | None) -> str | None:
    with _DECODING:
        with closing(_opened(base64.b64decode(url.partition(",")[2]))) as opened:
            form = "JPEG" if _LABELS.get(opened.format or "") == "jpeg" else "PNG"
            image = _reduced(opened)
        _apply_exif_rotation(image)
        longest = min(max(image.size), side or max(image.size))
        while True:
            image.thumbnail((longest, longest))
            if len(copy := _encoded(image, form)) <= (length or len(copy)):
                return copy
            if longest < _SMALLEST_SIDE:
                return None
            if form == "JPEG":
                longest = longest * 2 // 3
            form = "JPEG"


def _apply_exif_rotation(image: Image.Image) -> None:
    with suppress(Exception):  # An image with damaged EXIF data is still usable.
        ImageOps.exif_transpose(image, in_place=True)


def _reduced(image: Image.Image) -> Image.Image:
    """Return an RGB(A) copy small enough to work on, made in bands to avoid a second full-size image."""
    factor = math.ceil(math.sqrt(image.width * image.height / _WORKING_PIXELS))
    size = math.ceil(image.width / factor), math.ceil(image.height / factor)
    reduced = Image.new("RGBA" if image.has_transparency_data else "RGB", size)
    rows = max(1, _BAND_PIXELS // image.width // factor) * factor
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        reduced.paste(_as_rgb(band).reduce(factor), (0, top // factor))
    reduced.info = {name: image.info[name] for name in image.info.keys() & {"exif", "xmp"}}
    return reduced


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Grey of 16 bits, which `convert` would clip to white.
        image = image.convert("I").point(lambda grey: grey / 256)
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _encoded(image: Image.Image, form: str) -> str:
    if image.mode not in ("RGB", "RGBA", "P", "L", "1"):
        image = _as_rgb(image)
    if form == "JPEG" and image.mode == "RGBA":
        flat = Image.new("RGB", image.size, "white")
        flat.paste(image, mask=image)
        image = flat
    written = io.BytesIO()
    image.save(written, form, quality=85)
    return f"data:image/{_LABELS[form]};base64,{base64.b64encode(written.getvalue()).decode()}"


def url_of(part: Json) -> str:
    url = part.get("image_url")
    url = url.get("url") if isinstance(url, dict) else url
    return url if isinstance(url, str) else ""


def image_id(part: Json) -> str:
    """Return a hash that names an image as the client gave it."""
    return digest(url_of(part) or str(part.get("file_id")), 12)
