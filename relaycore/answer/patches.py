"""The lines that frame a patch. Those that say what it does are never changed."""

import re

from relaycore.answer.arguments import FENCED

_BEGIN, _END = "*** Begin Patch", "*** End Patch"
_BEGINNING = re.compile(r"\s*\*{2,4} ?begin patch[ *:]*\r?", re.IGNORECASE)
_ENDING = re.compile(r"\*{2,4} ?end(?: of)? patch[ *]*\r?", re.IGNORECASE)
_FILE = re.compile(r"\*\*\* (?:(?:Add|Update|Delete) File|Move to): .+")


def with_usual_markers(patch: str) -> str:
    """A patch with no last line may have been cut short, and stays as it is."""
    text = fenced[1] if (fenced := FENCED.fullmatch(patch)) else patch
    lines = text.strip().split("\n")
    first, last = 0, len(lines)
    while first < last and _BEGINNING.fullmatch(lines[first]):
        first += 1
    while first < last and _ENDING.fullmatch(lines[last - 1]):
        last -= 1
    body = lines[first:last]
    if last == len(lines) or not body or not _FILE.fullmatch(body[0]):
        return patch
    if first and lines[0].rstrip().endswith(" ***"):  # Then they are no part of a file's name.
        body = [line.removesuffix(" ***") if _FILE.fullmatch(line) else line for line in body]
    is_usual = (
        text is patch and (first, last) == (1, len(lines) - 1) and (lines[0].strip(), lines[-1]) == (_BEGIN, _END)
    )
    return patch if is_usual else "\n".join([_BEGIN, *body, _END, ""])
