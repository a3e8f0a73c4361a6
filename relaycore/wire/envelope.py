"""The envelope in which a summary written by DeepSeek travels as a `compaction` item.

Codex keeps envelopes in its threads for good, so every released version must keep opening.
Version 1 is `relaycore.1.` and the URL-safe Base64 of `{"summary": TEXT}`.
"""

import base64

import orjson

_MARK = "relaycore."
_VERSION_1 = f"{_MARK}1."


def make_envelope(summary: str) -> str:
    return _VERSION_1 + base64.urlsafe_b64encode(orjson.dumps({"summary": summary})).decode()


def is_envelope(content: str) -> bool:
    """Other relays put a bare summary there. No ciphertext has a space in it, so that counts too."""
    return content.startswith(_MARK) or " " in content[:200]


def open_envelope(content: str) -> str | None:
    """The summary, or None if this is no envelope, a damaged one or one from a later release."""
    if not content.startswith(_VERSION_1):
        return content if is_envelope(content) and not content.startswith(_MARK) else None
    try:
        summary = orjson.loads(base64.urlsafe_b64decode(content.removeprefix(_VERSION_1)))["summary"]
    except (ValueError, LookupError, TypeError):
        return None
    return summary if isinstance(summary, str) else None
