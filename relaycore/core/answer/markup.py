"""Call markup: parse the syntaxes in which models write calls as text, and look for them in a request."""

import base64
import html
import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from relaycore.core.answer.calls import JSON_ERRORS, READER, parse_arguments, patch_in_command
from relaycore.core.repair.content import parts_in
from relaycore.core.wire.ciphertext import is_envelope
from relaycore.core.wire.item_types import CALL_TYPES, COMPACTION_TYPES, OUTPUT_TYPES, type_of
from relaycore.core.wire.items import Json, has_stored_history, input_items

_FENCE = re.compile(r"^[ \t>*+\d.-]*+(`{3,}+(?!.*`)|~{3,}+)(.*)", re.MULTILINE)


def outside_fences(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Yield the pattern's matches that begin outside code fences. An unclosed fence runs to the text's end."""
    fences = _FENCE.finditer(text)
    fence, opening = next(fences, None), ""
    for found in pattern.finditer(text):
        while fence and fence.start() < found.start():
            if not opening:
                opening = fence[1]
            elif fence[1].startswith(opening) and not fence[2].strip():
                opening = ""
            fence = next(fences, None)
        if not opening:
            yield found


MAX_OPENERS = 50
"""The most opening tags of call markup to examine in one text, since each costs a pass over the text."""


class Untyped(str):
    """An argument written without a type. The tool's schema says whether it is a string, a number or a list."""


class WrittenCall(NamedTuple):
    name: str
    arguments: Json
    is_bare: bool = False
    """Whether it is JSON with no tags around it."""


type _ParseResult = tuple[list[WrittenCall], int] | None
"""The calls that were parsed and the position after them, or None if there are none."""
type _CallParser = Callable[[str, int], _ParseResult]


class _TagParser:
    """Parses a call that has one tag for each argument."""

    def __init__(self, start: str, argument: str, argument_end: str, end: str, has_own_lines: bool = False) -> None:
        self._start, self._end = re.compile(rf"\s*+{start}"), re.compile(rf"\s*+{end}")
        self._argument, self._has_own_lines = re.compile(rf"\s*+{argument}"), has_own_lines
        # An argument must end at the very next tag, or a missing closing tag would swallow later arguments.
        self._next_tag = re.compile(f"(?P<closer>{argument_end})|{argument}")

    def __call__(self, text: str, position: int) -> _ParseResult:
        if not (start := self._start.match(text, position)):
            return None
        arguments: Json = {}
        position = start.end()
        while argument := self._argument.match(text, position):
            tag = self._next_tag.search(text, argument.end())
            if not tag or not tag["closer"] or argument["name"] in arguments:
                return None
            value, is_text = text[argument.end() : tag.start()], argument.groupdict().get("is_text")
            if self._has_own_lines:
                value = value.removeprefix("\n").removesuffix("\n")
            if is_text == "false":
                arguments[argument["name"]] = READER.decode(value)
            else:
                arguments[argument["name"]] = value if is_text else Untyped(value)
            position = tag.end()
        end = self._end.match(text, position)
        return ([WrittenCall(start["name"], arguments)], end.end()) if end else None


class _JsonParser:
    """Parses a call with JSON arguments. If `start` captures no name, the JSON has it and may list several calls."""

    def __init__(self, start: str = "", end: str = "") -> None:
        self._start, self._end = re.compile(rf"\s*+{start}\s*+(?=[{{\[])"), re.compile(rf"\s*+{end}")

    def __call__(self, text: str, position: int) -> _ParseResult:
        if not (start := self._start.match(text, position)):
            return None
        value, position = READER.raw_decode(text, start.end())
        if name := start.groupdict().get("name"):
            value = {"name": name, "arguments": value}
        calls = [_call_in(one) for one in (value if isinstance(value, list) else [value])]
        end = self._end.match(text, position)
        return (calls, end.end()) if calls and end else None


def _call_in(value: Any) -> WrittenCall:
    if not isinstance(value, dict) or value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("not a call")
    if {"arguments", "parameters"} <= value.keys():
        raise ValueError("two sets of arguments")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = parse_arguments(arguments)
    if not isinstance(value.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return WrittenCall(value["name"], arguments)


def _bare_json(text: str, position: int) -> _ParseResult:
    """Read JSON that has a name and arguments, a list of such objects, or a command array that applies a patch."""
    value, end = READER.raw_decode(text, position)
    if patch := patch_in_command(value):
        return [WrittenCall("apply_patch", {"input": patch}, is_bare=True)], end
    values = value if isinstance(value, list) else [value]
    calls = [_call_in(one)._replace(is_bare=True) for one in values]
    return (calls, end) if all(one.keys() & {"arguments", "parameters"} for one in values) else None


class CallSyntax(NamedTuple):
    opener: str
    """A regular expression, like `closer`."""
    closer: str
    parsers: tuple[_CallParser, ...]


_NAME = r"(?P<name>[\w.:-]{1,200})"
_QUOTED_NAME = r"""name=["']?(?P<name>[^"'<>\n]{1,200}?)["']?"""
# DSML that leaks from real servers may have doubled or ASCII bars.
_DSML = r"[｜|]{1,2} ?DSML ?[｜|]{1,2} ?"
_DSML_BLOCK = f"{_DSML}(?:calls|tool_calls|function_calls)>"
DSML_TAG = re.compile(f"</?{_DSML}")


def _token(words: str) -> str:
    return f"<[｜|]{words.replace(' ', '[▁_]')}[｜|]>"


_DSML_CALL = _TagParser(
    f"<{_DSML}invoke {_QUOTED_NAME}>",
    f"""<{_DSML}parameter {_QUOTED_NAME} string=["'](?P<is_text>true|false)["']>""",
    f"</{_DSML}parameter>",
    f"</{_DSML}invoke>",
)
_QWEN = _TagParser(f"<function={_NAME}>", f"<parameter={_NAME}>", "</parameter>", "</function>", has_own_lines=True)
_LLAMA = _JsonParser(f"<function={_NAME}>", "</function>")
_INVOKE = _TagParser(f"<invoke {_QUOTED_NAME}>", f"<parameter {_QUOTED_NAME}>", "</parameter>", "</invoke>")
SUFFIX = r"(?::\w{1,32})?"
"""The suffix that Hunyuan adds to each of its tags."""
_KEY_AND_VALUE = rf"<arg_key{SUFFIX}>{_NAME}</arg_key{SUFFIX}>\s*<arg_value{SUFFIX}>", f"</arg_value{SUFFIX}>"
_NAME_AND_SEPARATOR = rf"{_NAME}\s*(?:<tool_sep{SUFFIX}>)?"
_GLM = _TagParser(_NAME_AND_SEPARATOR, *_KEY_AND_VALUE, f"(?=</tool_call{SUFFIX}>)")
_HUNYUAN = _TagParser(rf"<tool_call{SUFFIX}>\s*{_NAME_AND_SEPARATOR}", *_KEY_AND_VALUE, f"</tool_call{SUFFIX}>")
_CALL_BEGIN, _CALL_END, _SEPARATOR = _token("tool call begin"), _token("tool call end"), _token("tool sep")
_KIMI = _JsonParser(rf"{_CALL_BEGIN}\s*(?P<name>[\w.-]+)(?::\d+)?\s*{_token('tool call argument begin')}", _CALL_END)
_DEEPSEEK_V3 = _JsonParser(rf"{_CALL_BEGIN}function{_SEPARATOR}{_NAME}\s*```json", rf"```\s*{_CALL_END}")
_DEEPSEEK_V31 = _JsonParser(f"{_CALL_BEGIN}{_NAME}{_SEPARATOR}", _CALL_END)
_HARMONY = _JsonParser(rf"{_NAME} ?(?:<\|constrain\|>)?(?:json)?<\|message\|>")

_IN_TAGS = (_QWEN, _LLAMA, _INVOKE, _JsonParser(), _GLM, _HUNYUAN)
_TAGS = ("tool_call", "tool_calls", "function_calls", "minimax:tool_call", "seed:tool_call")
_HARMONY_OPENERS = ("<|start|>assistant<|channel|>commentary to=", "<|channel|>commentary to=")

DSML = CallSyntax(f"<{_DSML_BLOCK}", f"</{_DSML_BLOCK}", (_DSML_CALL,))
BARE_JSON = CallSyntax(r'(?=(?:\[\s*+)?\{\s*+"(?:name|arguments|parameters|type|id|command|cmd)")', "", (_bare_json,))
OTHER_FORMS = (
    *(CallSyntax(f"<{tag}{SUFFIX}>", f"</{tag}{SUFFIX}>", _IN_TAGS) for tag in _TAGS),
    CallSyntax("(?=<function=)", "", (_QWEN, _LLAMA)),
    CallSyntax(_token("tool calls section begin"), _token("tool calls section end"), (_KIMI,)),
    CallSyntax(_token("tool calls begin"), _token("tool calls end"), (_DEEPSEEK_V3, _DEEPSEEK_V31)),
    CallSyntax(r"\[TOOL_CALLS\]", "", (_JsonParser(rf"{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?"), _JsonParser())),
    CallSyntax("|".join(map(re.escape, _HARMONY_OPENERS)), r"(?:<\|call\|>)?", (_HARMONY,)),
)
_LITERAL_OPENERS = (*(f"<{tag}>" for tag in _TAGS), *_HARMONY_OPENERS, "<function=", "[TOOL_CALLS]")
_OPENER_PREFIXES = tuple({opener[:length] for opener in _LITERAL_OPENERS for length in range(1, len(opener))})
_PARTIAL_OPENER = re.compile(r'(?:<(?:[｜|]|tool_calls?:)[^>\n]{0,32}|\[\s*|\{\s*(?:"[a-z]{0,10})?)\Z')


def may_end_in_opener(text: str) -> bool:
    return text.endswith(_OPENER_PREFIXES) or bool(_PARTIAL_OPENER.search(text[-50:]))


def opener_of(forms: tuple[CallSyntax, ...]) -> re.Pattern[str]:
    return re.compile("|".join(form.opener for form in forms))


def openers_in(text: str, forms: tuple[CallSyntax, ...]) -> Iterator[int]:
    """Yield the positions where markup may begin: outside code fences, and not right after a backtick."""
    starts = (found.start() for found in outside_fences(opener_of(forms), text))
    return (start for start in starts if text[start - 1 : start] != "`")


def final_calls(text: str, forms: tuple[CallSyntax, ...]) -> tuple[str, list[WrittenCall]]:
    """Split a text into its prose and the well-formed calls with which it ends, if there are any."""
    for start in islice(openers_in(text, forms), MAX_OPENERS):
        with suppress(*JSON_ERRORS):
            if calls := _calls_from(text, start, forms):
                return text[:start], calls
    return text, []


def _calls_from(text: str, position: int, forms: tuple[CallSyntax, ...]) -> list[WrittenCall]:
    calls: list[WrittenCall] = []
    end = len(text.rstrip())
    while position < end:
        block = next(filter(None, (_block(text, position, form) for form in forms)), None)
        if not block:
            return []
        calls += block[0]
        position = block[1]
    return calls


def _block(text: str, position: int, form: CallSyntax) -> _ParseResult:
    if not (opener := re.compile(rf"\s*+(?:{form.opener})").match(text, position)):
        return None
    calls: list[WrittenCall] = []
    position = opener.end()
    while found := next(filter(None, (parser(text, position) for parser in form.parsers)), None):
        calls += found[0]
        position = found[1]
        if not form.closer:
            break
    closer = re.compile(rf"\s*+{form.closer}").match(text, position)
    return (calls, closer.end()) if calls and closer else None


_READABLE_ITEMS = {"message", "agent_message", "reasoning", "additional_tools", "configuration_update"}
_READABLE_ITEMS |= CALL_TYPES | OUTPUT_TYPES
_PROMPT_FIELDS = ("instructions", "input", "tools", "text", "system", "messages")

# This runs on normalized text. Most branches leave out the brackets, which have the most lookalikes.
_MARKUP = re.compile(
    r"tool_call|function_calls|arg_key|[<\[|]/?(?:tool|function)call|toolcalls?>|\|dsml|dsml\|"
    r"|<function=|</function>|<parameter=|(?:invoke|parameter)name=|\|channel\||commentaryto="
    r"|name:\w{1,64}(?:arguments|parameters):"
)
_ESCAPE = re.compile(
    r"(?<!\\)\\++(?:u\{([\da-f]{1,6})\}|u(?:0000)?([\da-f]{4})|x([\da-f]{2})|([0-3][0-7]{2})|[nrt])"
    r"|\x1b\[[\d;]*m",
    re.IGNORECASE,
)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_BASE64 = re.compile(r"[A-Za-z\d+/]{24,}", re.ASCII)
_MAX_NESTED_ESCAPES = 6
_LOOKALIKES = str.maketrans("аеорсухіѕԁӏкмтαεικνορτυ‹›〈〉⟨⟩▁", "aeopcyxisdlkmtaeikvoptu<><><>_")
_LOOKALIKES |= {0xE0000 + code: code for code in range(128)}  # Invisible tag characters, which models read.
_IGNORED = bytes(set(range(128)) - set(f"{string.ascii_lowercase}{string.digits}_<>[|=:/".encode()))


def may_hold_markup(given: Json, sent: Json, bare_names: Collection[str] = ()) -> bool:
    """Whether the client's request, or the form of it that was sent, may hold call markup in any spelling.

    If so, the model may have only copied its markup. A wrong True costs one confirmation request, so doubt gives True.
    `bare_names` are tools that the answer calls in bare JSON. Any data that names a tool can be rewritten as such a
    call, so these names count as markup in a user's message or a tool's output.
    """
    if has_stored_history(sent) or sent.get("prompt"):
        return True
    for body in (given,) if sent is given else (given, sent):
        items = input_items(body)
        if not all(map(_is_readable, items)):
            return True
        if _MARKUP.search(_normalized_text([body.get(field) for field in _PROMPT_FIELDS])):
            return True
        if bare_names:
            data = _normalized_text([item for item in items if _is_data(item)])
            if any(_normalized(name) in data for name in bare_names):
                return True
    return False


def _is_readable(item: Json) -> bool:
    """Whether the relay can read the whole item, unlike images, files, hosted results and foreign compactions."""
    if type_of(item) in COMPACTION_TYPES:
        return is_envelope(item.get("encrypted_content") or "")
    parts = parts_in([item])
    return type_of(item) in _READABLE_ITEMS and all(
        "text" in part and not part.get("image_url") and part.get("type") != "input_file" for part in parts
    )


def _is_data(item: Json) -> bool:
    return item.get("role") == "user" or type_of(item) in ("agent_message", *OUTPUT_TYPES)


def _normalized_text(document: Any) -> str:
    """Join the strings that stand under the same key, so that markup which is split over parts is whole again."""
    strings: defaultdict[str, list[str]] = defaultdict(list)
    waiting: list[tuple[str, Any]] = [("", document)]
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, dict):
            waiting += reversed(value.items())
        elif isinstance(value, list):
            waiting += [(key, one) for one in reversed(value)]
        elif isinstance(value, str) and not (key == "type" and value.isidentifier()):
            strings["text" if key in ("content", "output") else key].append(value)
        strings.setdefault(key, [])  # A key is text too, such as a property's name in a schema.
    return " ".join(_normalized(text) for key, texts in strings.items() for text in (key, "".join(texts)))


def _normalized(text: str) -> str:
    """Undo escapes, and keep only lower-case ASCII letters, digits and the punctuation that markup needs."""
    text += "".join(_from_base64(run) for run in _BASE64.findall(text))
    for _ in range(_MAX_NESTED_ESCAPES):
        before = text
        text = _NOT_ASCII.sub(_as_ascii, text)
        text = _ESCAPE.sub(_unescaped, unquote(html.unescape(_shortened_entities(text))))
        if text == before:
            return text.lower().encode().translate(None, _IGNORED).decode()
    return "tool_call"  # Too deeply escaped to check, so treat it as markup.


def _as_ascii(run: re.Match[str]) -> str:
    return unicodedata.normalize("NFKD", run[0]).lower().translate(_LOOKALIKES).encode("ascii", "ignore").decode()


def _shortened_entities(text: str) -> str:
    """Shorten numeric entities, because `html.unescape` raises on a number with thousands of digits."""
    return re.sub(r"&#0*(\d{1,8})\d*", r"&#\1", text)


def _unescaped(escape: re.Match[str]) -> str:
    if escape.lastindex is None:
        return ""
    return chr(min(int(escape[escape.lastindex], 8 if escape.lastindex == 4 else 16), 0x10FFFF))


def _from_base64(run: str) -> str:
    return base64.b64decode(run[: len(run) // 4 * 4]).decode(errors="ignore")
