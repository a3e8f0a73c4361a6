"""A picture that needs scaling or converting is still the picture."""

import base64
import io
import subprocess
import sys

import pytest
from PIL import Image, ImageDraw

from relaycore.core.repair import repair
from relaycore.core.repair.examples import image, user_with
from tests.build import ROOT, request, target_for


def url_of(picture, form="PNG", **options):
    picture.save(written := io.BytesIO(), form, **options)
    return f"data:image/{form.lower()};base64,{base64.b64encode(written.getvalue()).decode()}"


def halves(mode, dark, light):
    picture = Image.new(mode, (200, 100), light)
    picture.paste(Image.new(mode, (100, 100), dark))
    return picture.convert("P") if mode == "L" else picture


def sent(url, **limits):
    repaired = repair(request([user_with(image(url))]), target_for("generic", limits=limits))
    url = repaired.body["input"][0]["content"][0]["image_url"]
    picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return picture, {change.loss for change in repaired.changes}


@pytest.mark.parametrize(
    "url",
    [
        url_of(halves("I;16", 60 * 256, 200 * 256)),
        url_of(halves("I;16", 60 * 256, 200 * 256), "TIFF"),
        url_of(halves("L", 60, 200), "GIF"),
        url_of(halves("LA", (60, 255), (200, 255))),
        url_of(halves("CMYK", (0, 0, 0, 195), (0, 0, 0, 55)), "JPEG"),
        *(
            url_of(halves("RGB", "#3c3c3c", "#c8c8c8"), form, exif=b"Exif\0\0garbage!")
            for form in ("PNG", "JPEG", "WEBP")
        ),
        url_of(halves("RGB", "#3c3c3c", "#c8c8c8"), "AVIF"),
    ],
    ids=["16 bits", "16-bit TIFF", "GIF", "grey and alpha", "CMYK", "PNG's EXIF", "JPEG's EXIF", "WebP's EXIF", "AVIF"],
)
def test_a_scaled_picture_keeps_its_shades(url):
    picture, losses = sent(url, image_side=50)
    shades = [picture.convert("L").getpixel((x, 10)) for x in (10, 40)]
    assert picture.size == (50, 25)
    assert shades == [pytest.approx(60, abs=4), pytest.approx(200, abs=4)]
    assert "image" in losses


def test_avif_goes_whole_as_a_png():
    picture, losses = sent(url_of(halves("RGB", "black", "white"), "AVIF"))
    assert picture.format == "PNG"
    assert picture.size == (200, 100)
    assert losses == {None}


def test_a_photograph_is_put_upright():
    (exif := Image.Exif())[0x0112] = 6
    picture, _ = sent(url_of(halves("RGB", "black", "white"), "JPEG", exif=exif), image_side=50)
    assert picture.size == (25, 50)
    assert picture.convert("L").getpixel((10, 5)) < 10


SCALE_TWO_AT_ONCE = """
import re, resource, sys
from concurrent.futures import ThreadPoolExecutor
from relaycore.core.repair.images import inspect
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
url = sys.stdin.read()
print(list(ThreadPoolExecutor(2).map(lambda _: inspect(url).within(8192, None), range(2)))[0])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_huge_pictures_are_scaled_in_bounded_memory():
    huge = Image.new("RGBA", (8900, 8900), "white")
    ImageDraw.Draw(huge).rectangle((0, 0, 4449, 8900), "black")
    command, url = [sys.executable, "-c", SCALE_TWO_AT_ONCE], url_of(huge, compress_level=1)
    scaled, kilobytes = subprocess.check_output(command, input=url, text=True, cwd=ROOT, timeout=300).split()
    picture = Image.open(io.BytesIO(base64.b64decode(scaled.partition(",")[2])))
    assert picture.size == (4450, 4450)
    assert picture.getpixel((9, 9))[0] == 0
    assert picture.getpixel((4400, 4400))[0] == 255
    assert int(kilobytes) < 500_000
