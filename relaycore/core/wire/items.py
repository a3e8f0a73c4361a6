"""Helpers for Responses requests and their items, and for reading and writing their JSON exactly."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

type Json = dict[str, Any]

OPENAI_CIPHERTEXT_PREFIX = "gAAAA"
LITE_HEADER = "x-openai-internal-codex-responses-lite"
"""The header that Codex sends when its tools are in `additional_tools`."""

_TEXT_TYPES = ("input_text", "output_text", "text", None)
MEDIA_TYPES = ("input_image", "input_file")
_LONG_INTEGER = re.compile(rb"[:,\[]\s*-?\d{19}")
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")
_INTEGERS = range(-(2**63), 2**64)


def input_items(body: Json) -> list[Json]:
    given = body.get("input")
    return [message("user", given)] if isinstance(given, str) else given or []


def has_stored_history(body: Json) -> bool:
    """Whether the request continues a history that it does not hold itself."""
    return bool(body.get("previous_response_id") or body.get("conversation"))


def effort_of(body: Json) -> object:
    return value_at(body, "reasoning", "effort")


def asks_for_json(body: Json) -> bool:
    wanted = value_at(body, "text", "format")
    return isinstance(wanted, dict) and wanted.get("type") != "text"


def walk_tools(tools: object, groups: tuple[Json, ...] = ()) -> Iterator[tuple[Json, tuple[Json, ...]]]:
    """Yield every tool and namespace in order, each with the namespaces around it, outermost first."""
    for tool in tools if isinstance(tools, list) else ():
        yield tool, groups
        if isinstance(tool, dict) and tool.get("type") == "namespace":
            yield from walk_tools(tool.get("tools"), (*groups, tool))


def text_part(text: str, role: str = "user") -> Json:
    return {"type": "output_text" if role == "assistant" else "input_text", "text": text}


def message(role: str, *content: str | Json) -> Json:
    """Build a message from parts. A string stands for a text part."""
    parts = [text_part(one, role) if isinstance(one, str) else one for one in content]
    return {"type": "message", "role": role, "content": parts}


def parts_of(content: str | list[Json | None] | None, role: str = "user") -> list[Json]:
    if isinstance(content, str):
        return [text_part(content, role)]
    return [part for part in content or () if part]


def is_text_part(part: Json) -> bool:
    """Whether a part is text. Some clients give an image or a file a `text` too, null or empty."""
    kind = part.get("type")
    return "text" in part and (kind in _TEXT_TYPES or (bool(part["text"]) and kind not in MEDIA_TYPES))


def text_of(content: Any) -> str:
    """Return the text of a string or a list of parts. Anything else has none."""
    if isinstance(content, list):
        texts = [part.get("text") for part in content if isinstance(part, dict)]
        return "\n".join([text for text in texts if text and isinstance(text, str)])
    return content if isinstance(content, str) else ""


def content_or_summary(item: Json) -> str:
    return text_of(item.get("content")) or text_of(item.get("summary"))


def value_at(value: Any, *names: str) -> Any:
    """Follow these keys into nested objects. Return None if one is missing, or something else is in the way."""
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def object_at(value: Any, *names: str) -> Json:
    """Return the object under these keys, or an empty one if there is none."""
    found = value_at(value, *names)
    return found if isinstance(found, dict) else {}


def without(mapping: Mapping[str, Any], *keys: str) -> Json:
    return {key: value for key, value in mapping.items() if key not in keys}


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def whole_characters(text: str) -> str:
    """Join surrogate pairs, and replace each lone surrogate with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def without_lone_surrogates(raw: bytes) -> bytes:
    """Return the document in a form that orjson and strict upstreams accept. Raise `ValueError` if it is not JSON."""
    try:
        return whole_characters(json.dumps(json.loads(raw), ensure_ascii=False, separators=(",", ":"))).encode()
    except RecursionError:
        raise ValueError("nested too deeply") from None


def has_long_integer(raw: bytes) -> bool:
    # The first test is several times as quick as the pattern, and nearly always enough.
    return b"0" * 19 in raw.translate(_DIGITS_AS_ZERO) and bool(_LONG_INTEGER.search(raw))


def loads_exactly(raw: bytes) -> Any:
    """Parse JSON. An integer too large for orjson becomes a `Fragment`, which is written back digit for digit."""
    value = orjson.loads(raw)
    return json.loads(raw, parse_int=_integer) if has_long_integer(raw) else value


def _integer(digits: str) -> int | orjson.Fragment:
    return int(digits) if len(digits) <= 20 and int(digits) in _INTEGERS else orjson.Fragment(digits)


def json_text(value: Any) -> str:
    return orjson.dumps(value).decode()


def as_text(value: Any) -> str:
    """Return a string as it is, None as an empty one, and anything else as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json_text(value)


def is_json_object(text: str | bytes) -> bool:
    return isinstance(json_or_none(text), dict)


def json_or_none(text: str | bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None


def exact_json_or_none(text: str) -> Any:
    """Parse JSON that will be written again, keeping long integers exact. Return None if it is invalid."""
    try:
        return loads_exactly(text.encode())
    except ValueError:
        return None


def digest(text: str, length: int = 16) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]
