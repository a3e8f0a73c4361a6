"""Turn the content of a message or an output into parts that DeepSeek reads."""

import base64
import re
from typing import Any

from relaycore.repair.notices import left_out, opened_part
from relaycore.repair.rules import Change, Rule
from relaycore.wire.items import Json, text_part, without

_IMAGE_URL = re.compile(r"https?://|data:image/(png|jpe?g|gif|webp);base64,", re.IGNORECASE)
_TEXT_FILE = re.compile(r"data:(text/[\w.+-]+|application/(json|xml))[^,]*;base64,")
_DETAILS = (None, "low", "high", "original", "auto")


def readable_content(content: Any, role: str, reads_images: bool, position: int, changes: list[Change]) -> Any:
    """`role` is a message's, or "tool". Content that needs nothing comes back as the same object."""
    if type(content) is str:
        return content
    if content is None:
        changes.append(Change(Rule.BAD_PART, position, "null content"))
        return ""
    text_types = ("input_text",) if role == "tool" else ("input_text", "output_text")
    for part in content:
        if not part or part.get("type") not in text_types or part.get("text") is None:
            break
    else:
        return content
    return [
        part
        if part and part.get("type") in text_types and part.get("text") is not None
        else _readable_part(part or {"text": ""}, role, reads_images, position, changes)
        for part in content
    ]


def _readable_part(part: Json, role: str, reads_images: bool, position: int, changes: list[Change]) -> Json:
    kind = part.get("type")
    if kind == "input_image":
        return _image(part, role, reads_images, position, changes)
    if kind == "input_file":
        changes.append(Change(Rule.UNREAD_PART, position, "a file"))
        return text_part(_file_text(part), role)
    changes.append(Change(Rule.BAD_PART, position, f"a part of type {kind}"))
    if kind == "encrypted_content":
        return text_part(opened_part(part, position, changes)["text"], role)
    for name in ("text", "refusal", "transcript"):
        if isinstance(part.get(name), str):
            return text_part(part[name], role)
    return text_part(left_out(f"content of type {kind}"), role)


def _image(part: Json, role: str, reads_images: bool, position: int, changes: list[Change]) -> Json:
    if part.get("detail") not in _DETAILS:
        changes.append(Change(Rule.BAD_PART, position, "an image's detail"))
        part = without(part, "detail")
    if not reads_images:
        changes.append(Change(Rule.UNREAD_PART, position, "an image"))
    elif role == "assistant" or not _IMAGE_URL.match(part.get("image_url") or ""):
        is_data = (part.get("image_url") or "").startswith("data:")
        symptom = 4 if role == "assistant" else 3 if part.get("file_id") else 2 if is_data else 1
        changes.append(Change(Rule.BAD_PART, position, "an image", symptom))
    else:
        return without(part, "file_id") if "file_id" in part else part
    return text_part(left_out("an image"), role)


def _file_text(part: Json) -> str:
    name, data = part.get("filename") or "(unnamed)", part.get("file_data") or ""
    if header := _TEXT_FILE.match(data):
        try:
            return f"[File {name}]\n{base64.b64decode(data[header.end() :]).decode(errors='replace')}"
        except ValueError:
            pass
    return left_out(f"the file {name}")
