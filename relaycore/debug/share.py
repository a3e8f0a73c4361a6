"""A copy of a request that is safe to publish: the structure stays, and whatever a person wrote or is named by goes."""

import re
from typing import Any

from relaycore.debug.explain import problems_in
from relaycore.profiles.library import stored_form
from relaycore.repair import RULES, Target, repair
from relaycore.repair.schema import is_portable_pattern
from relaycore.sources.documents import SHARE_FORMAT
from relaycore.sources.exchange import Exchange
from relaycore.wire.ciphertext import is_deepseek_ciphertext
from relaycore.wire.envelope import make_envelope, open_envelope
from relaycore.wire.items import OPENAI_CIPHERTEXT_PREFIX, Json, json_or_none, json_text, request_kind, without

_ENUMS = {"type", "role", "status", "phase", "effort", "summary", "verbosity", "detail", "execution", "syntax", "mode"}
_ENUMS |= {"tool_choice", "include", "context", "truncation", "service_tier", "format", "search_content_types"}
_IDENTIFIERS = {"id", "call_id", "name", "namespace", "previous_response_id", "prompt_cache_key", "required", "$ref"}
_NAME_MAPS = {"properties", "$defs", "definitions", "dependentSchemas", "dependentRequired", "patternProperties"}
_NAME_MAPS |= {"dependencies"}
_FREE_FORM = {"metadata", "arguments", "default", "const", "enum", "examples", "user_location", "env", "variables"}
_PUBLIC_WORDS = {"functions", "exec", "wait", "apply", "patch", "tool", "search", "input", "call", "ET", "resp"}
_PUBLIC_WORDS |= {"msg", "rs", "fc", "fco", "ctc", "ctco", "ws", "tsc", "tso", "at", "amsg", "cmp", "00", "01", "0"}
_PUBLIC_WORDS |= {"defs", "definitions", "properties", "items", "anyOf", "oneOf", "allOf"}
_WORD = re.compile(r"[A-Za-z0-9]+|[^\x20-\x7e]")
_FIELD_NAME = re.compile(r"\$?[a-z][A-Za-z_]{0,48}")
_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
_ERROR_WORDS = {
    word for rule in RULES.values() for symptom in rule.symptoms.values() for word in re.findall(r"[A-Za-z]+", symptom)
}


def share(exchange: Exchange, target: Target) -> tuple[Json, bool]:
    """The document, and whether it has the same findings as the original."""
    body, scrubber = exchange.body(), _Scrubber()
    copy = scrubber.value(without(body, "client_metadata"), "") | {"model": body["model"]}
    if request_kind(body) == "compaction":
        copy["client_metadata"] = {"x-codex-turn-metadata": json_text({"request_kind": "compaction"})}
    findings = findings_of(copy, target)
    notes: Json = {"format": SHARE_FORMAT, "model": target.model, **stored_form(target.profile, whole=False)}
    notes["findings"] = findings
    if error := exchange.recorded_error():
        code = error.code if _FIELD_NAME.fullmatch(error.code) else ""
        notes["error"] = {"status": exchange.status, "code": code, "message": scrubber.error(error.message, body)}
    document = {"relaycore": notes, "method": "POST", "path": "/v1/responses", "body": copy}
    return document, findings == findings_of(body, target)


def findings_of(body: Json, target: Target) -> list[list[Any]]:
    return [[change.rule.name, change.position] for change in problems_in(repair(body, target).changes)]


class _Scrubber:
    """Equal things get equal stand-ins, and different things different ones, so pairs and clashes survive."""

    def __init__(self) -> None:
        self._words: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        self._kept: set[str] = set()

    def value(self, value: Any, field: str) -> Any:
        if isinstance(value, str):
            return self._string(value, field)
        if field in _FREE_FORM:
            return self._opaque(value)
        if isinstance(value, list):
            return [self.value(element, field) for element in value]
        if isinstance(value, dict):
            if field in _NAME_MAPS:
                return {self._identifier(name): self.value(inner, "") for name, inner in value.items()}
            return {self._field(name): self.value(inner, name) for name, inner in value.items()}
        return 0 if field.endswith(("_time", "_at", "_id")) and isinstance(value, int | float) else value

    def error(self, message: str, body: Json) -> str:
        """An error can quote the request, or name an account."""
        private = set(_WORD.findall(json_text(body).replace("\\n", " "))) - _ERROR_WORDS - self._kept

        def scrubbed(token: re.Match[str]) -> str:
            looks_personal = re.search(r"[@/\\]|\w{20}|\b(sk|org|proj|user)[-_]", token[0])
            return _WORD.sub(
                lambda word: (
                    self._word(word) if looks_personal or (word[0] in private and not word[0].isdigit()) else word[0]
                ),
                token[0],
            )

        return re.sub(r"\S+", scrubbed, message)

    def _field(self, name: str) -> str:
        if not _FIELD_NAME.fullmatch(name):
            return self._identifier(name)
        self._kept.update(_WORD.findall(name))
        return name

    def _opaque(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._identifier(name): self._opaque(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [self._opaque(element) for element in value]
        return self._text(value) if isinstance(value, str) else 0 if type(value) in (int, float) else value

    def _string(self, text: str, field: str) -> str:
        if field in _ENUMS and re.fullmatch(r"[A-Za-z_.-]{1,40}(_?[\d_]{1,10})?", text):
            self._kept.update(_WORD.findall(text))
            return text
        if field == "$schema" and re.fullmatch(r"https?://json-schema\.org/[\w/#-]+", text):
            return text
        if field in _IDENTIFIERS or (field == "encrypted_content" and is_deepseek_ciphertext(text)):
            return self._identifier(text)
        if field == "encrypted_content" and text.startswith(OPENAI_CIPHERTEXT_PREFIX):
            return "gAAAAA" + self._text(text).replace(" ", "_")
        if field == "encrypted_content" and open_envelope(text) is not None:
            return make_envelope(self._text(text))
        if field == "arguments" and text:
            return "{" if (parsed := json_or_none(text)) is None else json_text(self._opaque(parsed))
        if field == "pattern":
            return ".*" if is_portable_pattern(text) else "["
        if field == "definition":
            return "start: /.+/"
        if field in ("image_url", "file_data") and (header := re.match(r"data:\w+/[\w.+-]+;base64,", text)):
            return header[0] + _PIXEL
        if field == "image_url" and text.startswith(("http://", "https://")):
            return "https://example.invalid/image.png"
        return self._text(text)

    def _text(self, text: str) -> str:
        return self._texts.setdefault(text, f"text {len(self._texts) + 1}") if text.strip() else text

    def _identifier(self, text: str) -> str:
        """Separators and lengths stay, since rules depend on them."""
        return _WORD.sub(self._word, text)

    def _word(self, found: re.Match[str]) -> str:
        word = found[0]
        if word in _PUBLIC_WORDS:
            return word
        stand_in = f"q{len(self._words)}".ljust(len(word), "x")
        return self._words.setdefault(word, stand_in if word.isascii() and word.isalnum() else f"é{stand_in}")
