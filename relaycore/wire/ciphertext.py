"""Where a history holds things that only the upstream that made them can read."""

import re
from collections.abc import Iterator

from relaycore.wire.envelope import is_envelope
from relaycore.wire.items import COMPACTION_TYPES, OPENAI_CIPHERTEXT_PREFIX, Json, parts_of

_IN_ARGUMENTS = re.compile(OPENAI_CIPHERTEXT_PREFIX + r"[\w=-]+")
_FROM_DEEPSEEK = re.compile(r"[\w-]{1,80}-\d{1,4}")


def is_deepseek_ciphertext(text: str) -> bool:
    """DeepSeek fills `encrypted_content` with `<response id>-<n>`."""
    return not text.startswith(OPENAI_CIPHERTEXT_PREFIX) and bool(_FROM_DEEPSEEK.fullmatch(text))


def ciphertext_of(item: Json) -> str:
    """What ties reasoning or a compaction to its maker: the ciphertext, else the id."""
    return item.get("encrypted_content") or item.get("id") or ""


def ciphertexts_in(items: list[Json]) -> Iterator[str]:
    """Every ciphertext that an OpenAI upstream might be asked to open."""
    for item in items:
        kind = item.get("type")
        if kind == "reasoning" or kind in COMPACTION_TYPES:
            ciphertext = ciphertext_of(item)
            if ciphertext.startswith(OPENAI_CIPHERTEXT_PREFIX) or not (
                not ciphertext
                or item.get("content")
                or (kind != "reasoning" and is_envelope(ciphertext))
                or is_deepseek_ciphertext(ciphertext)
            ):
                yield ciphertext
        elif kind == "agent_message":
            for part in parts_of(item.get("content")):
                if (part.get("encrypted_content") or "").startswith(OPENAI_CIPHERTEXT_PREFIX):
                    yield part["encrypted_content"]


def ciphertexts_made(output: list[Json]) -> Iterator[str]:
    """A sub-agent's sealed task first appears in the arguments of the call that sends it."""
    yield from ciphertexts_in(output)
    for item in output:
        if item.get("type") == "function_call":
            yield from _IN_ARGUMENTS.findall(item.get("arguments") or "")
