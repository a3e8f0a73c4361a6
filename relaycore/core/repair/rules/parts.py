"""The content of messages and outputs, as parts that the upstream reads."""

import base64
import re
from collections.abc import Iterable
from typing import Any

from relaycore.core.repair.content import TYPES_WITH_PARTS, content_field
from relaycore.core.repair.examples import example, image, output, user_with
from relaycore.core.repair.losses import loss_of_part
from relaycore.core.repair.placeholders import left_out
from relaycore.core.repair.rule import SILENTLY_DROPPED, WRONG_SHAPE, Rule
from relaycore.core.repair.rules.ciphertext import Sealed
from relaycore.core.wire.items import (
    MEDIA_TYPES,
    Json,
    is_text_part,
    json_text,
    loads_exactly,
    message,
    text_of,
    text_part,
    without,
)
from relaycore.profiles import Profile

_TEXT_FILE = re.compile(r"data:(text/[\w.+-]+|application/(json|xml))[^,]*;base64,")
_DETAILS = (None, "low", "high", "original", "auto")
_ROLES = ("user", "assistant", "developer", "system")
_PAYLOADS: dict[object, str] = {"function_call": "arguments", "custom_tool_call": "input"}


def _restricts_parts(profile: Profile) -> bool:
    return profile.restricts("parts", "output_parts") or not profile.reads_images


def _is_text_only(content: Any) -> bool:
    if type(content) is not list:
        return type(content) is str
    for part in content:  # noqa: SIM110 (three times faster than all(), and it runs for every item)
        if not (part and part.get("type") == "input_text" and part.get("text") is not None):
            return False
    return True


class UnreadPart(Rule, when=_restricts_parts):
    fix = "A file, or an image for a model that reads none, becomes its text or a short notice."
    effect, evidence, warning = "dropped", "converter", "{} was left out, because this model cannot read it"
    symptoms = {
        "skipped": SILENTLY_DROPPED,
        "no endpoint": "No endpoints found that support image input",
        "unsupported": "<start>image input is not supported<rest>",
        "no support": "<start>not support image<rest>",
        "text only": "<start>not a multimodal model<rest>",
        "no variant": "<start>unknown variant `image_url`<rest>",
    }
    implies = {"refuses": {"parts": ["input_image"]}}
    example = example(user_with(image()), model="deepseek-v4-pro")
    item_types = TYPES_WITH_PARTS

    def repair_item(self, item: Json) -> Json:
        name, role = content_field(item)
        content = item.get(name)
        if type(content) is not list or _is_text_only(content):
            return item
        parts = [self._part(part, role) if part and part.get("type") in MEDIA_TYPES else part for part in content]
        return item if parts == content else {**item, name: parts}

    def _part(self, part: Json, role: str) -> Json:
        if part["type"] == "input_image":
            if self.profile.reads_images:
                return part
            self.note("an image", loss="image")
            return text_part(left_out("an image"), role)
        # Only Responses has a place for a file in the model's own message.
        if self.profile.accepts("parts", "input_file") and (role != "assistant" or self.profile.api == "responses"):
            return part
        name, text = part.get("filename") or "(unnamed)", _file_text(part.get("file_data") or "")
        if text is None:
            self.note("a file", loss="file")
            return text_part(left_out(f"the file {name}"), role)
        self.note()
        return text_part(f"[File {name}]\n{text}", role)


def _file_text(data: str) -> str | None:
    try:
        header = _TEXT_FILE.match(data)
        return base64.b64decode(data[header.end() :]).decode(errors="replace") if header else None
    except ValueError:
        return None


class BadPart(Rule, when=lambda profile: _restricts_parts(profile) or profile.restricts("roles")):
    fix = "Content or a role that the upstream cannot parse becomes text or a short notice."
    effect, evidence = "rejected", "docs, converter, live"
    symptoms = {
        "shape": WRONG_SHAPE,
        "file id": "<path>file_id is not supported",
        "from the assistant": "Image in assistant message is unsupported",
    }
    implies = {
        "reads": {"parts": ["input_text", "output_text", *MEDIA_TYPES], "output_parts": ["input_text", *MEDIA_TYPES]}
    }
    example = example(user_with({"type": "text", "text": "Tidy up."}))
    item_types = (*TYPES_WITH_PARTS, "function_call", "custom_tool_call")

    def repair_item(self, item: Json) -> Json:
        if payload := _PAYLOADS.get(item.get("type")):
            if item.get(payload) is not None:
                return item
            self.note(f"a call without {payload}")
            return {**item, payload: "{}" if payload == "arguments" else ""}
        name, role = content_field(item)
        if name == "content" and role not in _ROLES:
            self.note(f"the role {role}")
            item, role = {**item, "role": "user"}, "user"
        if _is_text_only(content := item.get(name)):
            return item
        if content is None:
            self.note("null content")
            return {**item, name: ""}
        parts = [self._part(part or {"text": ""}, role) for part in content]
        return item if parts == content else {**item, name: parts}

    def _was_made_by_repair(self) -> bool:
        """Whether repair made this item from an `agent_message`, which the upstream would have skipped unchecked."""
        return self.run.given_type == "agent_message"

    def _part(self, part: Json, role: str) -> Json:
        kind = part.get("type")
        if kind == "input_image":
            return self._image(part, role)
        is_text = kind in ("input_text", "output_text")
        is_read = self.profile.accepts("output_parts" if role == "tool" else "parts", kind) or kind == "input_file"
        is_own_text = kind == text_part("", role)["type"]
        is_valid_text = is_text and (is_read or is_own_text) and part.get("text") is not None
        if is_valid_text or (kind and is_read and not is_text):
            return part
        text = next((part[name] for name in ("text", "refusal", "transcript") if isinstance(part.get(name), str)), None)
        is_lost = text is None and kind != "encrypted_content" and any(without(part, "type").values())
        loss = loss_of_part(part) if is_lost else None
        self.note(f"a part of type {kind}", is_precaution=self._was_made_by_repair(), loss=loss)
        if kind == "encrypted_content":
            opened = Sealed(self.run).readable_part(part) if self.run.is_on(Sealed) else part
            return text_part(opened.get("text") or part.get("encrypted_content") or "", role)
        return text_part(left_out(f"content of type {kind}") if text is None else text, role)

    def _image(self, part: Json, role: str) -> Json:
        if self.profile.reads.parts is None:
            return part
        is_made = self._was_made_by_repair()
        if part.get("detail") not in _DETAILS:
            self.note("an image's detail", is_precaution=is_made)
            part = without(part, "detail")
        prefix, file_id = self.profile.file_id_prefix, part.get("file_id") or ""
        if role == "assistant":
            self.note("an image", "from the assistant", loss="image")
        elif part.get("image_url"):
            return without(part, "file_id") if "file_id" in part else part
        elif self.profile.stores_responses or (prefix and file_id.startswith(prefix)):
            return part
        else:
            self.note("an image", "file id", is_precaution=is_made, loss="image")
        return text_part(left_out("an image"), role)


def _refuses_some_parts(profile: Profile) -> bool:
    in_outputs = ["input_text", "input_image"] if profile.reads_images else ["input_text"]
    takes_text = all(profile.accepts("parts", kind) for kind in ("input_text", "output_text"))
    return not (takes_text and all(profile.accepts("output_parts", kind) for kind in in_outputs))


class PlainContent(Rule, when=_refuses_some_parts):
    fix = "Content goes as one string where parts are refused. An output's images follow it in a user message."
    effect, evidence = "rejected", "servers, reports"
    symptoms = {
        "output": "Output of tool call should be <rest>",
        "message": "<start>content<a>string<rest>",
        "no string": "<start>output<a>string<rest>",
        "sequence": "<start>invalid type: sequence, expected a string<rest>",
        "wrong type": "Invalid type for 'input<rest>",
    }
    implies = {"reads": {"output_parts": []}, "refuses": {"parts": ["output_text"]}}
    example = example("U C1", output(result=[text_part("The page:"), image()]), profile="plain")
    item_types = TYPES_WITH_PARTS

    def repair_item(self, item: Json) -> Json:
        name, role = content_field(item)
        if type(parts := item.get(name)) is not list:
            return item
        accepts, others = self.profile.accepts, [part for part in parts if part and not is_text_part(part)]
        if role == "tool":
            moved = [part for part in others if not accepts("output_parts", part.get("type"))]
            if moved:
                self.run.extra.append(message("user", f"[Attached to the tool output {item.get('call_id')}]", *moved))
                parts = [part for part in parts if part not in moved] + [text_part("[Attachments follow.]")]
            if accepts("output_parts", "input_text") or len(moved) < len(others):
                if moved:
                    self.note("an image")
                return {**item, name: parts} if moved else item
        elif accepts("parts", text_part("", role)["type"]) or (others and len(others) == len(parts)):
            return item
        elif others:
            self.run.extra.append(message("user", *others))
        self.note(role, "output" if role == "tool" else "message", is_precaution=role != "tool")
        return {**item, name: text_of(parts)}


class SpecialToken(Rule, when=lambda profile: bool(profile.special_tokens)):
    fix = "Text that quotes one of the model's own tokens, such as the one for an image, gets plain bars."
    effect, evidence = "rejected", "reports"
    symptoms = {"miscounted": "<start>image token<rest>"}
    implies = {"special_tokens": ["<｜image｜>", "<｜deepseek_image｜>"]}
    example = example("U R C1", output(result="The template has <｜image｜> in it."))

    def repair_tool(self, definition: Json) -> Json:
        return self.repair_item(definition)

    def repair_request(self, body: Json) -> Json:
        given = {"instructions": body.get("instructions")}
        return body if (harmless := self.repair_item(given)) is given else body | harmless

    def repair_item(self, item: Json) -> Json:
        # Arguments are nested JSON, in which a token may be written with escapes.
        may_be_escaped = "arguments" in item and "\\u" in str(item["arguments"])
        if not (may_be_escaped or _contains_token(item.values(), self.profile.special_tokens)):
            return item
        text = given = json_text(item)
        for token in self.profile.special_tokens:
            plain = token.replace("｜", "|") if "｜" in token else f"{token[0]}\u200b{token[1:]}"
            escaped = "".join(c if c.isascii() else f"\\\\u{ord(c):04x}" for c in token)
            text = re.sub(f"{re.escape(token)}|(?i:{re.escape(escaped)})", plain.replace("\\", r"\\"), text)
        if text == given:
            return item
        self.note()
        harmless: Json = loads_exactly(text.encode())
        return harmless


def _contains_token(values: Iterable[Any], tokens: tuple[str, ...]) -> bool:
    for value in values:
        if type(value) is str:
            for token in tokens:
                if token in value:
                    return True
        elif type(value) is list:
            if value and _contains_token(value, tokens):
                return True
        elif type(value) is dict and _contains_token(value.values(), tokens):
            return True
    return False
