"""Where a history holds things that only the upstream that made them can read."""

import re
from collections.abc import Iterator
from typing import Literal

from relaycore.wire.envelope import is_envelope
from relaycore.wire.items import COMPACTION_TYPES, OPENAI_CIPHERTEXT_PREFIX, Json, parts_of

type Vendor = Literal["openai", "deepseek"]

_FROM_RELAY = "relaycore."
_IN_ARGUMENTS = re.compile(OPENAI_CIPHERTEXT_PREFIX + r"[\w=-]+")
_FROM_DEEPSEEK = re.compile(r"[\w-]{1,80}-\d{1,4}")
_OPAQUE = re.compile(r"[\w+/=.:-]{40,}", re.ASCII)
_FROM_CODEX = re.compile(r"rs_[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")


def is_deepseek_ciphertext(text: str) -> bool:
    """DeepSeek fills `encrypted_content` with `<response id>-<n>`."""
    return not text.startswith(OPENAI_CIPHERTEXT_PREFIX) and bool(_FROM_DEEPSEEK.fullmatch(text))


def is_opaque(text: str) -> bool:
    """Ollama puts readable text into `encrypted_content`. This tells all else from that."""
    return text.startswith((OPENAI_CIPHERTEXT_PREFIX, _FROM_RELAY)) or bool(_OPAQUE.fullmatch(text))


def is_signed(reasoning: Json) -> bool:
    """Whether it carries the relay's envelope, with the signatures of an upstream that speaks another protocol."""
    return (reasoning.get("encrypted_content") or "").startswith(_FROM_RELAY)


def has_codex_id(reasoning: Json) -> bool:
    """Codex makes up an id, from a UUID of version 7, for reasoning text that came with none that it likes."""
    is_text_alone = reasoning.get("content") and not reasoning.get("encrypted_content")
    return bool(is_text_alone and _FROM_CODEX.fullmatch(reasoning.get("id") or ""))


def vendor_of(item: Json) -> Vendor | None:
    """Who made its ciphertext, as far as the form tells."""
    ciphertext = item.get("encrypted_content") or ""
    if ciphertext.startswith(OPENAI_CIPHERTEXT_PREFIX):
        return "openai"
    return "deepseek" if ciphertext and item.get("content") and is_deepseek_ciphertext(ciphertext) else None


def ciphertext_of(item: Json) -> str:
    """What ties reasoning or a compaction to its maker: the ciphertext, else the id."""
    return item.get("encrypted_content") or item.get("id") or ""


def ciphertexts_in(items: list[Json]) -> Iterator[str]:
    """Every ciphertext that an upstream might be asked to open, and every id that stands for one."""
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


def marks_in(items: list[Json]) -> Iterator[str]:
    """All that ties these items to their makers: also the ids of reasoning that anyone can read."""
    yield from ciphertexts_in(items)
    for item in items:
        is_readable = item.get("type") == "reasoning" and item.get("content")
        if is_readable and not (is_signed(item) or has_codex_id(item)) and (mark := ciphertext_of(item)):
            yield mark


def ciphertexts_made(output: list[Json]) -> Iterator[str]:
    """A sub-agent's sealed task first appears in the arguments of the call that sends it."""
    yield from marks_in(output)
    for item in output:
        if item.get("type") == "function_call":
            yield from _IN_ARGUMENTS.findall(item.get("arguments") or "")
