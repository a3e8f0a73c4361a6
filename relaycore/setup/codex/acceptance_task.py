"""The acceptance task, and how its result is checked. Codex exits 0 even when no tool ran, so only the file counts."""

import re
from pathlib import Path

FILE = "pelican.html"
TASK = f"Write {FILE} in the current folder: an HTML page with an SVG animation of a pelican riding a bicycle."


def problem_with(folder: Path) -> str | None:
    path = folder / FILE
    if not path.is_file():
        return f"{FILE} was not written"
    page = path.read_text(encoding="utf-8", errors="replace")
    if not re.search(r"<svg\b.*</svg>", page, re.DOTALL):
        return f"{FILE} holds no SVG"
    if not re.search(r"<animate|@keyframes|requestAnimationFrame", page):
        return f"{FILE} holds no animation"
    return None
