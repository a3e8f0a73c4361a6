"""Tell another model from another name for the same one."""

import re
from typing import NamedTuple

_FAMILIES = {
    *("gpt", "claude", "gemini", "gemma", "grok", "deepseek", "qwen", "glm", "kimi", "llama", "minimax", "mimo"),
    *("doubao", "mistral", "devstral", "codestral", "magistral", "ministral"),
}
_SMALL_TIERS = {"mini", "nano", "lite", "flash", "air", "haiku", "small"}
_TIERS = _SMALL_TIERS | {"pro", "max", "plus", "sonnet", "opus", "medium", "large", "sol", "terra", "luna"}
_ROUTERS = {"auto", "router", "default"}
_NO_PART_OF_A_NAME = re.compile(
    r"\d{4}-\d\d-\d\d|(?<![\d.])(\d{4,}|0\d\d|\d\d-\d{4}|\d\d-\d\d(?=$|:))(?![\db])"  # Dates and serial numbers.
    r"|(?<![a-z])(i?q|b?fp?|mxfp|int)\d\w*|\d+bit|\d+[km]\b|(?<![a-z])a\d+b|\d+e\b"  # Quantisation, context, experts.
    r"|-v\d:\d$|:\d+$"  # Bedrock's revision, and LM Studio's instance.
)
_SIZE = re.compile(r"\d+(?:\.\d+)?b(?![a-z])")


class _ModelName(NamedTuple):
    words: list[str]
    version: str
    sizes: set[str]

    @classmethod
    def of(cls, name: str) -> "_ModelName":
        name = _NO_PART_OF_A_NAME.sub(" ", re.split(r"[/\\]", name.lower()[-200:])[-1])
        rest = _SIZE.sub(" ", name)
        version = re.search(r"\d+(?:[-._p]\d(?!\d))?", rest)
        digits = re.sub(r"\D", "", version[0]).rstrip("0") if version else ""
        return cls(re.findall(r"[a-z]+", rest), digits, set(_SIZE.findall(name)))

    @property
    def families(self) -> set[str]:
        return {family for family in _FAMILIES for word in self.words if family in word}


def is_another_model(asked: str, answered: str) -> bool:
    """Whether two names contradict each other in family, version, size or tier.

    A name that says less, such as an alias, a router or a file's name, contradicts nothing.
    """
    if not answered or asked == answered:
        return False
    ours, theirs = _ModelName.of(asked), _ModelName.of(answered)
    if _ROUTERS.intersection(ours.words):
        return False
    if not (ours.families & theirs.families or ours.words[:1] == theirs.words[:1]):
        is_opaque = {"gguf", "sha", "ep", "default", "local"}.intersection(theirs.words) or theirs.words == ["model"]
        is_named = theirs.families or (len("".join(theirs.words)) > 2 and not is_opaque)
        return bool(ours.families and is_named)
    our_tiers, their_tiers = _TIERS.intersection(ours.words), _TIERS.intersection(theirs.words)
    return bool(
        (ours.version and theirs.version and ours.version != theirs.version)
        or (ours.sizes and theirs.sizes and not ours.sizes & theirs.sizes)
        or (our_tiers and their_tiers and not our_tiers & their_tiers)
        or (ours.version and (their_tiers - our_tiers) & _SMALL_TIERS)
    )
