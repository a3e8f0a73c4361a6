"""Remedies for an error that says something is too long, too large or too many. An unstated limit is half."""

from collections.abc import Iterator

from relaycore.healing.clues import Clues, Place
from relaycore.healing.features import Feature, Inventory, limit_of
from relaycore.wire.items import Json, input_items

TOO_MUCH = (
    r"too[ _](long|large|big|many)|exceed|at most|max(imum|_length|_items|_size)?\b|\blimit|above"
    r"|(longer|larger|more) than|no more|up to|<=|过长|过大|超过"
)
_LEAST = {"name": 16, "id": 8}
_WORDS_FOR_STRINGS = {
    "description": "description",
    "arguments": r"argument",
    "output": r"output|result",
    "name": r"\bnames?\b",
    "id": r"\bids?\b|call_id",
    "text": r"\btext|message|content|instruction",
}
_IMAGE = r"image|vision|multi-?modal|text[- ]only|picture|图片|图像"
_NO_IMAGES = r"support|not allowed|not accept|cannot|can't|only|disabled|不支持"
_ONE_BAD_IMAGE = r"\b(format|mime|media.type|webp|gif|corrupt|decod|download|fetch)|too small|at least|minimum"
_SMALLER_SIDE = 1024
_LEAST_FOR_ALL_STRINGS = 60


def for_size_at(place: Place, clues: Clues, sent: Inventory) -> Json:
    path, value = place.path, place.value
    if isinstance(value, str):
        name = limit_of(path)
        return _shorter(name, len(value), clues) if name and "parameters" not in path else {}
    if not isinstance(value, list) or not clues.say("array|list|item|many|element|entries|tools|count"):
        return {}
    if path == "input" and clues.say("character|bytes|string"):
        return {}
    if path == "input":
        return {"limits": {"items": clues.limit_below(len(value)) or len(value) // 2 or 1}}
    if path.endswith("tools"):
        return _fewer_tools(clues, sent)
    return {}


def for_size_in_words(clues: Clues, sent: Inventory) -> Iterator[Json]:
    """The error names no place."""
    is_of_strings = clues.say(r"long|length|char|bytes|size|large")
    is_of_count = not is_of_strings or clues.say(r"array|list|many|\d (tools|functions|items|messages)")
    if clues.say(r"\b(tools|functions)\b") and is_of_count:
        yield _fewer_tools(clues, sent)
    if clues.say(r"\b(items|messages|turns|entries)\b") and is_of_count:
        count = len(input_items(sent.body))
        yield {"limits": {"items": clues.limit_below(count) or count // 2 or 1}}
    named = [name for name, pattern in _WORDS_FOR_STRINGS.items() if sent.longest[name] and clues.say(pattern)]
    stated = clues.limit_below(max(sent.longest.values()), _LEAST_FOR_ALL_STRINGS)
    for name in named if is_of_strings or stated else ():
        if stated is None or clues.limit_below(sent.longest[name], 8):
            yield _shorter(name, sent.longest[name], clues)
    if stated and is_of_strings and not any(word in sent.settings for word in clues.words if "_" in word):
        too_long = [name for name, length in sent.longest.items() if length > stated >= _LEAST.get(name, 1)]
        yield {"limits": dict.fromkeys(too_long, stated)}


def refuses_all_images(clues: Clues) -> bool:
    return clues.say(_NO_IMAGES) and not clues.say(_ONE_BAD_IMAGE)


def for_images(clues: Clues, sent: Inventory) -> Iterator[Json]:
    if not (sent.image_urls and clues.say(_IMAGE)):
        return
    count, longest = len(sent.image_urls), max(map(len, sent.image_urls))
    if clues.say(_ONE_BAD_IMAGE):
        yield {"select": ["png-or-jpeg"]}
        yield {"refuses": {"parts": ["input_image"], "output_parts": ["input_image"]}}
    elif clues.say(r"pixel|px\b|dimension|resolution|width|height|\bside"):
        sides = [one for one in clues.amounts if 16 <= one <= 65_536]
        areas = [int(one**0.5) for one in clues.amounts if one > 65_536]
        yield {"limits": {"image_side": int(min(sides or areas or [_SMALLER_SIDE]))}}
    elif clues.say(TOO_MUCH) and clues.say(r"[kmg]i?b\b|bytes|size|large|big|long"):
        yield {"limits": {"image_bytes": clues.limit_below(longest * 3 / 4, 500) or max(500, longest // 2)}}
        yield {"limits": {"image_side": _SMALLER_SIDE}}
    elif clues.say(TOO_MUCH) or clues.say(r"only (one|\d+)|single|multiple"):
        stated = 1 if clues.say(r"\bone\b|single|multiple") else clues.limit_below(count, 0)
        yield {"limits": {"images": count // 2 if stated is None else stated}}
    elif clues.say(_NO_IMAGES) and not clues.say("detail"):
        in_outputs = Feature("output_parts", "input_image") in sent.features
        if in_outputs and clues.say(r"output|tool|function"):
            yield {"refuses": {"output_parts": ["input_image"]}}
        yield {"refuses": {"parts": ["input_image"], "output_parts": ["input_image"]}}


def _shorter(name: str, length: int, clues: Clues) -> Json:
    least = _LEAST.get(name, 8)
    # A limit that the length in characters is within counts bytes.
    counts_bytes = [int(one) // 3 for one in clues.amounts if length <= one < length * 4] if clues.say("byte") else []
    limit = clues.limit_below(length, least) or min(counts_bytes, default=0) or length // 2
    if limit < least:
        return {}
    # A declared name can be shortened only where names are restored in the answer.
    return {"limits": {name: limit}} | ({"refuses": {"tools": ["namespace"]}} if name == "name" else {})


def _fewer_tools(clues: Clues, sent: Inventory) -> Json:
    count = len(sent.tool_names)
    return {"refuses": {"tools": ["namespace"]}, "limits": {"tools": clues.limit_below(count) or count // 2 or 1}}
