"""The images in a request, and what the upstreams are reported to refuse in them."""

import base64
import io
import re
from collections.abc import Iterator

from PIL import Image

from relaycore.sim.script import Json, Rejection, items_of


def images_in(body: Json) -> Iterator[tuple[str, Json]]:
    for index, item in enumerate(items_of(body)):
        for name in ("content", "output"):
            for number, part in enumerate(item[name] if isinstance(item.get(name), list) else ()):
                if isinstance(part, dict) and part.get("type") == "input_image":
                    yield f"input[{index}].{name}[{number}]", part


def size_of(url: str) -> tuple[int, int] | None:
    """Return an image's size, or None unless it is a whole PNG, JPEG, GIF or WebP in clean Base64."""
    try:
        data = base64.b64decode(url.partition(",")[2], validate=True)
        with Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "GIF", "WEBP"]) as image:
            image.load()
            return image.size
    except (ValueError, OSError, SyntaxError):
        return None


def check_for_openai(body: Json) -> None:
    for place, part in images_in(body):
        url = part.get("image_url")
        if url is None or (isinstance(url, str) and url.startswith(("http://", "https://"))):
            continue
        if not (isinstance(url, str) and re.match(r"data:image/\w+;base64,.", url)):
            raise Rejection(f"Invalid '{place}.image_url'. Expected a base64-encoded data URL.", "invalid_value")
        if not size_of(url):
            raise Rejection("The image data you provided does not represent a valid image.", "invalid_value")


def check_for_deepseek(body: Json, prompt: str, rendered_images: int = 0) -> None:
    """Check images as the hosted service does. The prompt may have an image token for each one rendered into it."""
    urls = [part.get("image_url") or "" for _, part in images_in(body)]
    if len(urls) > 600:
        raise Rejection("Too many images: at most 600 are allowed.")
    longest = 4096 if len(urls) >= 15 else 8192
    if any(max(size_of(url) or [0]) > longest for url in set(urls) if url.startswith("data:")):
        raise Rejection(f"An image is too large: a side has at most {longest} pixels.")
    if prompt.count("<｜image｜>") + prompt.count("<｜deepseek_image｜>") > rendered_images:
        raise Rejection("The number of image tokens does not match the number of images.")
