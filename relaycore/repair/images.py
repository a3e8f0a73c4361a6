"""What the bytes of an inline image really are, and smaller copies of it."""

import base64
import io
import re
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote_to_bytes

from PIL import Image, ImageOps

MAX_PIXELS = 80_000_000
"""A larger image is judged by its header alone, and cannot be scaled."""

_LABELS = {"PNG": "png", "JPEG": "jpeg", "MPO": "jpeg", "GIF": "gif", "WEBP": "webp"}
# Not Pillow's whole list, some of which runs other programs.
_FORMATS = ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "ICO"]
_SMALLEST_SIDE = 16
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass
class Picture:
    url: str | None = None
    """A form that upstreams take: the given object if that will do. None if it is no image."""
    size: tuple[int, int] = (0, 0)
    text: str = ""
    """What it holds instead of an image."""
    fault: str = "its data is damaged or is no image"
    """Why there is neither."""
    _copies: dict[tuple[int | None, int | None], str | None] = field(default_factory=dict)

    def within(self, side: int | None, length: int | None) -> str | None:
        """A URL of at most this length, for an image with no longer side. None if there can be none."""
        if self.url is None or (
            max(self.size) <= (side or max(self.size)) and len(self.url) <= (length or len(self.url))
        ):
            return self.url
        if (side, length) not in self._copies:
            can_decode = self.size[0] * self.size[1] <= MAX_PIXELS
            self._copies[side, length] = _scaled(self.url, side, length) if can_decode else None
        return self._copies[side, length]

    @cached_property
    def as_png_or_jpeg(self) -> "Picture":
        if not self.url or self.url.startswith(("data:image/png", "data:image/jpeg")):
            return self
        can_decode = self.size[0] * self.size[1] <= MAX_PIXELS
        return Picture(_scaled(self.url, None, None), self.size) if can_decode else self


def inspect(url: str) -> Picture:
    """`url` is a data URL."""
    header, _, payload = url.partition(",")
    try:
        data = base64.b64decode(payload + "==") if "base64" in header.lower() else unquote_to_bytes(payload)
    except ValueError:
        return Picture()
    try:
        with _opened(data) as image:
            label, size = _LABELS.get(image.format or ""), image.size
            image.verify()
        if size[0] * size[1] <= MAX_PIXELS:
            with _opened(data) as image:
                image.load()
                if label is None:
                    return Picture(_encoded(image, "PNG"), size)
    except Image.DecompressionBombError:
        return Picture(fault="it has too many pixels")
    except Exception:  # Pillow's decoders raise all sorts of things at damaged bytes.
        text = data.decode(errors="replace")
        return Picture(text="" if "\ufffd" in text or _NOT_TEXT.search(text) else text.strip())
    if label is None:
        return Picture()
    clean = base64.b64encode(data).decode()
    is_right = header.lower().replace("jpg", "jpeg") == f"data:image/{label};base64" and payload == clean
    return Picture(url if is_right else f"data:image/{label};base64,{clean}", size)


def _opened(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _scaled(url: str, side: int | None, length: int | None) -> str | None:
    with _opened(base64.b64decode(url.partition(",")[2])) as opened:
        form = "JPEG" if _LABELS.get(opened.format or "") == "jpeg" else "PNG"
        image = _in_plain_colours(ImageOps.exif_transpose(opened))
    longest = min(max(image.size), side or max(image.size))
    while True:
        image.thumbnail((longest, longest))
        if len(copy := _encoded(image, form)) <= (length or len(copy)):
            return copy
        if longest < _SMALLEST_SIDE:
            return None
        form, longest = "JPEG", longest * 2 // 3 if form == "JPEG" else longest


def _in_plain_colours(image: Image.Image) -> Image.Image:
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _encoded(image: Image.Image, form: str) -> str:
    image, written = _in_plain_colours(image), io.BytesIO()
    if form == "JPEG" and image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image.save(written, form, quality=85)
    return f"data:image/{_LABELS[form]};base64,{base64.b64encode(written.getvalue()).decode()}"
