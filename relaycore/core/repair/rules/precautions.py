"""Rules for what few upstreams refuse. They lose no text, and are on only where a profile or a remedy selects them."""

import re

from relaycore.core.repair.content import CONTROL_CHARACTER, TYPES_WITH_PARTS, content_field, map_strings
from relaycore.core.repair.examples import call, output, selected_example
from relaycore.core.repair.rule import Rule
from relaycore.core.repair.rules.order import MADE_WITHOUT_THINKING
from relaycore.core.wire.item_types import type_of
from relaycore.core.wire.items import Json, digest, is_text_part, message, parts_of, text_of

_ESCAPE = re.compile(r"\\(?:u00([01][0-9a-fA-F])|(.))")
_FIRST_CONTROL_SYMBOL = 0x2400
_PLAIN_ID = re.compile(r"[A-Za-z0-9]{9}")


class EmptyContent(Rule):
    fix = "Empty text is left out, and so is a message with nothing else. An empty output says that it is."
    effect, evidence = "rejected", "reports"
    symptoms = {
        "empty": "<start>must not be empty<rest>",
        "blocks": "<start>must be non-empty<rest>",
        "blank": "<start>must contain non-whitespace text<rest>",
        "none": "<start>content<a>is empty<rest>",
    }
    example = selected_example("empty-content", "U C1", output(result=""))
    item_types = TYPES_WITH_PARTS

    def repair_item(self, item: Json) -> Json | None:
        name, role = content_field(item)
        given = parts_of(item.get(name))
        kept = [part for part in given if not is_text_part(part) or (part["text"] or "").strip()]
        if kept and len(kept) == len(given):
            return item
        self.note()
        return {**item, name: kept or "(no output)"} if kept or role == "tool" else None


class ControlCharacters(Rule):
    fix = "Control characters, such as NUL and a terminal's escapes, become the symbols that stand for them."
    effect, evidence = "rejected", "reports"
    symptoms = {"control": "<start>control character<rest>", "null": "<start>null byte<rest>"}
    symptoms |= {"escape": "<start>\\u0000<rest>"}
    example = selected_example("control-characters", "U C1", output(result="\x1b[31mfailed\x1b[0m"))

    def repair_item(self, item: Json) -> Json:
        shown: Json = map_strings(item, _with_symbols)
        if isinstance(arguments := shown.get("arguments"), str):
            shown["arguments"] = _ESCAPE.sub(_escape_as_symbol, arguments)
        if shown == item:
            return item
        self.note()
        return shown


def _with_symbols(text: str) -> str:
    return CONTROL_CHARACTER.sub(lambda found: chr(_FIRST_CONTROL_SYMBOL + ord(found[0])), text)


def _escape_as_symbol(found: re.Match[str]) -> str:
    character = chr(int(found[1], 16)) if found[1] else {"b": "\b", "f": "\f"}.get(found[2], "")
    return _with_symbols(character) if CONTROL_CHARACTER.match(character) else found[0]


class PlainCallId(Rule):
    fix = "Every `call_id` becomes nine letters and digits, which the strictest upstreams ask for."
    effect, evidence = "rejected", "reports"
    symptoms = {
        "pattern": "<start>call id<rest>",
        "field": "<start>call_id<a>pattern<rest>",
        "use": "<start>use<a>id<b>should match pattern<rest>",
    }
    example = selected_example("plain-call-id", "U", call("call|1.a"), output("call|1.a"))

    def repair_final_request(self, body: Json) -> Json:
        items = body.get("input")
        if not isinstance(items, list) or (plain := [self._with_plain_id(item) for item in items]) == items:
            return body
        self.note()
        return {**body, "input": plain}

    def _with_plain_id(self, item: Json) -> Json:
        given = item.get("call_id")
        if not given or _PLAIN_ID.fullmatch(given) or (self.profile.needs_reasoning and MADE_WITHOUT_THINKING in given):
            return item
        return {**item, "call_id": digest(str(given), 9)}


class AlternatingRoles(Rule):
    fix = "Messages of one role that follow each other are joined."
    effect, evidence = "rejected", "reports"
    symptoms = {"alternate": "<start>roles must alternate<rest>"}
    example = selected_example("alternating-roles", "U U")

    def repair_final_request(self, body: Json) -> Json:
        if not isinstance(items := body.get("input"), list):
            return body
        groups: list[list[Json]] = []
        length, limit = 0, self.profile.limits.text
        for item in items:
            last = groups[-1][-1] if groups else {}
            own = len(content) + 2 if isinstance(content := item.get("content"), str) else 0
            is_same = type_of(item) == type_of(last) == "message" and item["role"] == last["role"]
            if is_same and not (limit and length + own > limit):
                groups[-1].append(item)
                length += own
            else:
                groups.append([item])
                length = own
        if len(groups) == len(items):
            return body
        self.note()
        return {**body, "input": [_joined(group) if len(group) > 1 else group[0] for group in groups]}


def _joined(messages: list[Json]) -> Json:
    role, contents = messages[0]["role"], [one.get("content") for one in messages]
    if not any(isinstance(content, list) for content in contents):
        return {**message(role, ""), "content": "\n\n".join(map(text_of, contents))}
    return message(role, *(part for content in contents for part in parts_of(content, role)))
