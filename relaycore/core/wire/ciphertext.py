"""The contents of `encrypted_content`: upstreams' ciphertext, and the relay's own envelopes.

Clients keep envelopes forever, so every released version must stay readable. Version 1 of the summary envelope is
`relaycore.1.` and the URL-safe Base64 of `{"summary": TEXT}`.

Version 1 of the reasoning envelope is `relaycore.reasoning.1.`, the upstream's identifier, a dot, and the URL-safe
Base64 of a JSON object that the upstream's dialect wrote.
"""

import base64
import re
from collections.abc import Iterator
from typing import Literal

import orjson

from relaycore.core.wire.item_types import COMPACTION_TYPES
from relaycore.core.wire.items import OPENAI_CIPHERTEXT_PREFIX, Json, parts_of, value_at

ENVELOPE_PREFIX = "relaycore."
_SUMMARY_V1 = f"{ENVELOPE_PREFIX}1."


def _wrap(prefix: str, contents: Json) -> str:
    return prefix + base64.urlsafe_b64encode(orjson.dumps(contents)).decode()


def _unwrap(prefix: str, envelope: str) -> Json | None:
    if not envelope.startswith(prefix):
        return None
    try:
        contents = orjson.loads(base64.urlsafe_b64decode(envelope.removeprefix(prefix)))
    except ValueError:
        return None
    return contents if isinstance(contents, dict) else None


def make_envelope(summary: str) -> str:
    return _wrap(_SUMMARY_V1, {"summary": summary})


def is_envelope(content: str) -> bool:
    """Whether this is our envelope, or the bare summary that other relays store. Ciphertext has no spaces."""
    return content.startswith(ENVELOPE_PREFIX) or " " in content[:200]


def open_envelope(content: str) -> str | None:
    """Return the summary, or None if this is not an envelope, is damaged or comes from a later release."""
    if not content.startswith(ENVELOPE_PREFIX):
        return content if is_envelope(content) else None
    summary = value_at(_unwrap(_SUMMARY_V1, content), "summary")
    return summary if isinstance(summary, str) else None


_REASONING_V1 = "relaycore.reasoning.1."
_FAMILY = re.compile(r"[a-z]*")


class ReasoningEnvelopes:
    """Seals reasoning's signatures in envelopes for one upstream, and opens only that upstream's."""

    def __init__(self, origin: str, api: str, model: str) -> None:
        # A gateway has several vendors at one address, and the first word of a model's name tells most apart.
        family = _FAMILY.findall(model.lower())[0]
        self._prefix = f"{_REASONING_V1}{origin}-{api}-{family}."

    def seal(self, contents: Json) -> str:
        return _wrap(self._prefix, contents)

    def open(self, reasoning: Json) -> Json | None:
        """Return the contents, or None if the envelope is missing, foreign, damaged or from a later release."""
        return _unwrap(self._prefix, reasoning.get("encrypted_content") or "")


type Vendor = Literal["openai", "deepseek"]

_IN_ARGUMENTS = re.compile(OPENAI_CIPHERTEXT_PREFIX + r"[\w=-]+")
_FROM_DEEPSEEK = re.compile(r"[\w-]{1,80}-\d{1,4}")
_OPAQUE = re.compile(r"[\w+/=.:-]{40,}", re.ASCII)
_FROM_CODEX = re.compile(r"rs_[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")


def is_deepseek_ciphertext(text: str) -> bool:
    """Whether the text has the form `<response id>-<n>`, which DeepSeek puts in `encrypted_content`."""
    return not text.startswith(OPENAI_CIPHERTEXT_PREFIX) and bool(_FROM_DEEPSEEK.fullmatch(text))


def is_opaque(text: str) -> bool:
    """Whether `encrypted_content` is unreadable, unlike the plain text that Ollama puts there."""
    return text.startswith((OPENAI_CIPHERTEXT_PREFIX, ENVELOPE_PREFIX)) or bool(_OPAQUE.fullmatch(text))


def is_signed(reasoning: Json) -> bool:
    """Whether it carries the relay's envelope, with the signatures of an upstream that speaks another protocol."""
    return (reasoning.get("encrypted_content") or "").startswith(ENVELOPE_PREFIX)


def has_codex_id(reasoning: Json) -> bool:
    """Whether the id is the UUIDv7 that Codex generates for reasoning text that came without a usable id."""
    is_text_alone = reasoning.get("content") and not reasoning.get("encrypted_content")
    return bool(is_text_alone and _FROM_CODEX.fullmatch(reasoning.get("id") or ""))


def vendor_of(item: Json) -> Vendor | None:
    """Return the vendor that made the item's ciphertext, if its form shows that."""
    ciphertext = item.get("encrypted_content") or ""
    if ciphertext.startswith(OPENAI_CIPHERTEXT_PREFIX):
        return "openai"
    return "deepseek" if ciphertext and item.get("content") and is_deepseek_ciphertext(ciphertext) else None


def ciphertext_of(item: Json) -> str:
    """Return what ties reasoning or a compaction to its upstream: the ciphertext, or else the id."""
    return item.get("encrypted_content") or item.get("id") or ""


def ciphertexts_in(items: list[Json]) -> Iterator[str]:
    """Yield every ciphertext that an upstream might have to decrypt, and every id that refers to one."""
    for item in items:
        kind = item.get("type")
        if kind == "reasoning":
            ciphertext = item.get("encrypted_content") if item.get("content") else ciphertext_of(item)
            if ciphertext and not is_signed(item) and vendor_of(item) != "deepseek":
                yield ciphertext
        elif kind in COMPACTION_TYPES:
            if (ciphertext := ciphertext_of(item)) and not is_envelope(ciphertext):
                yield ciphertext
        elif kind == "agent_message":
            for part in parts_of(item.get("content")):
                if (part.get("encrypted_content") or "").startswith(OPENAI_CIPHERTEXT_PREFIX):
                    yield part["encrypted_content"]


def ciphertexts_and_ids_in(items: list[Json]) -> Iterator[str]:
    """Yield everything that ties these items to an upstream: ciphertexts, and the ids of readable reasoning."""
    yield from ciphertexts_in(items)
    for item in items:
        is_readable = item.get("type") == "reasoning" and item.get("content")
        if is_readable and not (is_signed(item) or has_codex_id(item)) and (mark := ciphertext_of(item)):
            yield mark


def ciphertexts_made(output: list[Json]) -> Iterator[str]:
    """Yield an answer's ciphertexts, including a sub-agent's encrypted task in a call's arguments."""
    yield from ciphertexts_and_ids_in(output)
    for item in output:
        if item.get("type") == "function_call":
            yield from _IN_ARGUMENTS.findall(item.get("arguments") or "")
