"""Compare an answer's usage and model with what was sent, to find a prompt that was cut or a model that was swapped."""

import re
from dataclasses import dataclass

from relaycore.core.answer.model_names import is_another_model
from relaycore.core.wire.events import Answer, token_count
from relaycore.core.wire.incremental import shared_length
from relaycore.core.wire.item_types import COMPACTION_TYPES, type_of
from relaycore.core.wire.items import Json, has_stored_history, input_items, object_at, text_of
from relaycore.core.wire.text import printable
from relaycore.profiles import Profile

PROMPT_CUT = "The prompt was probably cut"
OTHER_MODEL = "Another model answered"

_USUAL_ADVICE = "Choose a model with a larger context, or enlarge the server's."
_SMALLEST_WINDOW = 1000
"""A token count below this is not a context window: it is a placeholder, or only the prompt's uncached part."""
_FAR_FEWER = 0.9
"""A prompt was cut if the server counts fewer tokens than this share of `count_words`, which is a lower bound."""
_LEAST_GROWTH = 1000
_WORDS_PER_TURN, _ITEMS_PER_TURN = 100_000, 2000
"""The most to count in one turn, so as not to delay the answer. Later turns count the rest."""
_CACHE_READS = ("input_tokens_details.cached_tokens", "cache_read_input_tokens", "prompt_cache_hit_tokens")
_CACHE_WRITES = ("input_tokens_details.cache_write_tokens", "cache_creation_input_tokens")


def advice_on_context(profile: Profile, prompt_tokens: int) -> str:
    """Say how to give a model a context with room for twice this prompt."""
    size = max(profile.context or 0, 2 ** (2 * prompt_tokens).bit_length())
    return profile.context_advice.replace("{tokens}", str(size)) or _USUAL_ADVICE


@dataclass
class _Plateau:
    """An input token count that stays level while the prompt grows, which suggests that the server cuts the prompt."""

    tokens: int
    with_cache: int
    words: int
    answers: int = 0

    def holds(self, tokens: int, with_cache: int, words: int) -> bool:
        # A server that drops whole messages stays a little under its window.
        slack = (words - self.words) / 4
        return 0.85 * self.tokens <= tokens <= self.tokens + slack and with_cache <= self.with_cache + slack


class ReceiptChecker:
    """Checks the answers of one thread. It counts the words of an item only once."""

    def __init__(self) -> None:
        self._opening: tuple[object, ...] = ()
        self._opening_words = 0
        self._items: list[Json] = []
        self._words = [0]
        """The words in the first n items."""
        self._is_behind = False
        self._has_reasoning = False
        self._highest = 0
        self._plateau: _Plateau | None = None

    def check(self, sent: Json, answer: Answer, model: str, profile: Profile, server: str) -> dict[str, str]:
        """Return warnings by topic. `model` is the name in the answer, and `server` names the target for the user."""
        found = {}
        if evidence := self._evidence_of_a_cut(sent, answer, server):
            advice = advice_on_context(profile, self._opening_words + self._words[-1])
            found[f"cut by {server}"] = f"{PROMPT_CUT}: {server} {evidence}. {advice}"
        if not profile.model_aliases and is_another_model(sent["model"], model):
            found[f"{model} for {server}"] = f"{OTHER_MODEL}: {printable(model, 100)}, though {server} was asked for."
        return found

    def _evidence_of_a_cut(self, sent: Json, answer: Answer, server: str) -> str:
        words, usage, tokens = self._count(sent, server), answer.response.get("usage"), answer.tokens()[0]
        # Some servers count cached tokens apart. Adding them twice can only hide a cut.
        with_cache = tokens + token_count(usage, *_CACHE_READS) + token_count(usage, *_CACHE_WRITES)
        allows_cut = sent.get("truncation") == "auto" or sent.get("context_management")
        if answer.is_estimated or allows_cut:
            return ""
        # A server that cuts a prompt keeps half its window or more. A lower count covers only uncached tokens.
        self._highest = max(self._highest, tokens)
        if tokens < max(_SMALLEST_WINDOW, 0.45 * self._highest):
            self._plateau = None
            return ""
        if with_cache < _FAR_FEWER * words:
            return f"counted {tokens:,} tokens, but was sent at least {words:,}"
        plateau = self._plateau
        if not (plateau and plateau.holds(tokens, with_cache, words)) or has_stored_history(sent):
            self._plateau = _Plateau(tokens, with_cache, words)
            return ""
        plateau.answers += 1
        if plateau.answers >= 2 and (growth := words - plateau.words) >= _LEAST_GROWTH:
            return f"still counts {tokens:,} tokens, though the history has grown by at least {growth:,}"
        return ""

    def _count(self, sent: Json, server: str) -> int:
        """Return the number of words in a request. Reset the plateau if the tokens may fall for another reason."""
        opening = server, sent.get("instructions"), sent.get("tools")
        if opening != self._opening:
            if opening[:1] != self._opening[:1]:
                self._highest = 0
            self._opening, self._plateau = opening, None
            self._opening_words = count_words(text_of(sent.get("instructions"))) + _tool_words(sent.get("tools"))
        items, counted = input_items(sent), len(self._items)
        # `==` passes over identical items without reading them, which spares a long history milliseconds.
        self._items += items[counted:]
        known = counted if self._items == items else shared_length(self._items, items)
        del self._items[known:]
        if known < counted or self._is_behind:
            self._plateau = None
            del self._words[known + 1 :]
        most_words = self._words[-1] + _WORDS_PER_TURN
        for item in items[known : known + _ITEMS_PER_TURN]:
            if self._words[-1] >= most_words:
                break
            kind = type_of(item)
            # Servers drop earlier reasoning at the user's next message, and may drop earlier images at a new one.
            drops_reasoning = self._has_reasoning and item.get("role") == "user"
            if drops_reasoning or kind in COMPACTION_TYPES or _has_media(item):
                self._plateau = None
            self._has_reasoning = _is_reasoning(item) or (self._has_reasoning and not drops_reasoning)
            self._words.append(0 if kind in COMPACTION_TYPES else self._words[-1] + _item_words(item))
            self._items.append(item)
        self._is_behind = len(self._items) < len(items)
        return self._opening_words + self._words[-1]


def _byte_class(byte: int) -> int:
    if 0xE4 <= byte <= 0xED:  # These begin Chinese characters and Hangul in UTF-8.
        return ord("c")
    if byte in (0xC2, 0xE2, 0xE3, 0xEF):  # These begin other spaces, lines and punctuation.
        return ord(" ")
    if byte in b".,:;!?":
        return ord("p")
    return ord("w" if bytes([byte]).isalnum() or byte >= 0xC0 else " ")


_BYTE_CLASSES = bytes(map(_byte_class, range(256)))
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def count_words(text: str) -> int:
    """Return a lower bound of a text's tokens: its words and the stops after them. Four Chinese characters are one.

    Tokenizers split between words, but may pack any run of spaces, signs or letters into very few tokens.
    """
    classes = text.encode(errors="replace").translate(_BYTE_CLASSES, _CONTINUATION_BYTES) + b" "
    return classes.count(b"w ") + classes.count(b"wp") + classes.count(b"wp ") + classes.count(b"c") // 4


def _item_words(item: Json) -> int:
    """Count only what every server puts into the prompt: not reasoning, media, ciphertext or tools in items."""
    match type_of(item):
        case "message" if not _is_reasoning(item):
            return count_words(text_of(item.get("content")))
        case "function_call_output" | "custom_tool_call_output":
            return count_words(text_of(item.get("output")))
        case "function_call" | "custom_tool_call":
            # Templates may decode the arguments, and an escape is then no word.
            return count_words(re.sub(r"\\(u\w{4}|.)", " ", text_of(item.get("arguments") or item.get("input"))))
    return 0


def _tool_words(tools: list[Json] | None) -> int:
    """Count what any template shows of plain functions and their arguments: a name, a type and the description."""
    described = []
    for tool in tools or ():
        if tool.get("type") == "function" and not tool.get("defer_loading"):
            described += [tool, *object_at(tool, "parameters", "properties").values()]
    return sum(2 + count_words(text_of(one.get("description"))) for one in described if isinstance(one, dict))


def _is_reasoning(item: Json) -> bool:
    has_tags = item.get("role") == "assistant" and "</think>" in text_of(item.get("content"))
    return has_tags or item.get("type") == "reasoning"


def _has_media(item: Json) -> bool:
    parts = item.get("content") or item.get("output")
    return isinstance(parts, list) and any(isinstance(part, dict) and not part.get("text") for part in parts)
