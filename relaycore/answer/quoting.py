"""Whether markup in a text is meant, or only shown. In doubt it is only shown."""

import re

MAX_MENTIONS = 50
_FENCE = re.compile(r"^[ \t>*+\d.-]*+(`{3,}+(?!.*`)|~{3,}+)(.*)", re.MULTILINE)
_PARAGRAPH_END = re.compile(r"\n[ \t]*\n|^ *(?:`{3,}|~{3,})\s*$", re.MULTILINE)
_PAIRS = (("“", "”"), ("「", "」"), ("『", "』"), ("«", "»"))
_ELEMENTS = ("pre", "code", "blockquote", "example", "think", "thinking")
_BRACKETS = (*((f"<{name}>", f"</{name}>") for name in _ELEMENTS), ("<!--", "-->"), ("<![CDATA[", "]]>"))
# A model's own call starts a line, or follows the end of a sentence.
_SHOWING_LINE = re.compile(r"(?: {4}|\t).*|\s*(?:[-*+#|]|\d+[.)])+ *|.*(?:[\w,] +|['‘(\[\\=])")
_EXAMPLE = re.compile(
    r"\b(?:for (?:example|instance)|e\.g\.|an example (?:of|call)|(?:example|sample)(?: [\w-]+){0,2}\W*:\W*$"
    r"|would (?:be|call|emit|look|run|send|use|write)"
    r"|(?:not|\w+n['’]t|never|without) (?:actually |be )?(?:run|execut|call))"
    r"|例如|示例|比如|不[要会](?:运行|执行)",
    re.IGNORECASE,
)
_INTRODUCTION = re.compile(
    r"(?:\b(?:looks? like|like this|such as|syntax|format|template|verbatim|quot\w+|says?|said|wrote|reads|contains?)\b"
    r"|格式|例子).*[:：]\W*$",
    re.IGNORECASE,
)
_INTENT = re.compile(r"\b(?:let me|let['’]s|I['’]ll|I will|I need to|I['’]m going to)\b|让我|我来", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<!e\.g)[.!?]\s|[。！？\n]")


def is_quoted(before: str) -> bool:
    """Of whatever follows this text."""
    paragraph = _PARAGRAPH_END.split(before)[-1]
    return (
        ends_inside_fence(before)
        or _is_in_code_span(paragraph)
        or paragraph.count('"') % 2 == 1
        or any(line.lstrip().startswith(">") for line in paragraph.split("\n"))
        or any(paragraph.rfind(opening) > paragraph.rfind(closing) for opening, closing in _PAIRS)
        or any(before.rfind(opening) > before.rfind(closing) for opening, closing in _BRACKETS)
        or bool(_SHOWING_LINE.fullmatch(before.rpartition("\n")[2]))
    )


def is_announced_as_quotation(before: str) -> bool:
    """Whether the last sentence says that what follows is an example, or is not to be run."""
    sentence = _SENTENCE_END.split(before.rstrip().rstrip(".!。！")[-300:])[-1]
    return bool(_EXAMPLE.search(sentence) or (_INTRODUCTION.search(sentence) and not _INTENT.search(sentence)))


def first_unquoted(markup: re.Pattern[str], text: str) -> int | None:
    for _, found in zip(range(MAX_MENTIONS), markup.finditer(text), strict=False):
        if not is_quoted(text[: found.start()]):
            return found.start()
    return None


def ends_inside_fence(text: str) -> bool:
    opening = ""
    for fence, rest in _FENCE.findall(text):
        if not opening:
            opening = fence
        elif fence.startswith(opening) and not rest.strip():
            opening = ""
    return bool(opening)


def _is_in_code_span(paragraph: str) -> bool:
    opening = ""
    for ticks in re.findall("`+", paragraph):
        if not opening:
            opening = ticks
        elif ticks == opening:
            opening = ""
    return bool(opening)
