"""Make a copy of a request and its profile that is safe to publish: only what is known to be safe stays."""

import base64
import io
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from decimal import ROUND_DOWN, ROUND_UP, Context
from functools import reduce
from typing import Any, Literal, get_origin
from urllib.parse import quote, unquote

import orjson
from PIL import Image, PngImagePlugin

from relaycore.core.repair import RULE_NAMES, RULES, Target, repair
from relaycore.core.repair.content import CONTROL_CHARACTER
from relaycore.core.repair.examples import GIF, PIXEL
from relaycore.core.repair.images import inspect
from relaycore.core.repair.placeholders import NOTICE_HEADING
from relaycore.core.repair.rules.images import RefusedImage
from relaycore.core.repair.schema import is_portable_pattern
from relaycore.core.wire.ciphertext import (
    ReasoningEnvelopes,
    is_deepseek_ciphertext,
    is_envelope,
    make_envelope,
    open_envelope,
)
from relaycore.core.wire.codex import COMPACTION_METADATA, request_kind
from relaycore.core.wire.items import OPENAI_CIPHERTEXT_PREFIX, Json, json_or_none, json_text, without
from relaycore.core.wire.safe_words import API_WORDS, ENUM_VALUES, FIELD_NAMES, MASK, is_round, safe_error
from relaycore.debug.sources.exchange import SHARE_FORMAT, Exchange, read_documents
from relaycore.debug.tools.explain import problems_in
from relaycore.profiles import Profile
from relaycore.profiles.library import BUILT_IN_NAMES, built_in, stored_form
from relaycore.profiles.paths import parse_path
from relaycore.proxy.healing.fallbacks import FALLBACK_NAMES

_CODEX_TOOLS = {"functions", "exec_command", "wait", "write_stdin"}
# Rules and upstreams look for these inside ids.
_ID_WORDS = {"msg", "rs", "fc", "fco", "ctc", "ctco", "ws", "tsc", "tso", "at", "amsg", "cmp", "resp", "call", "ET"}
_ID_WORDS |= {"file", "api", "relaycore", "functions", "mcp", "output", "00", "01"}
_WORD = re.compile(r"[A-Za-z0-9]+|[^\x20-\x7e]")
_PUBLIC_MODEL = re.compile(
    r"(gpt|o|codex|deepseek|glm|kimi|qwen|grok|minimax|mimo|llama|gemma|mistral|doubao|ark|gemini"
    r"|claude-(haiku|opus|sonnet))"
    r"(-?[vkmr]?\d([.-]\d{1,2})?o?)?"
    r"(-(\d{1,3}b|air|astra|auto|chat|code|coder|codex|fast|flash|instruct|latest|lite|luna|max|mini|nano|oss|plus"
    r"|large|medium|small|preview|pro|reasoner|review|seed|sol|spark|terra|thinking|turbo))*",
    re.IGNORECASE | re.ASCII,
)


class Pseudonyms:
    """Gives equal names equal pseudonyms and different names different ones, so that pairs and clashes survive."""

    def __init__(self, kept: Collection[str] = ()) -> None:
        self.kept = kept
        self.names: dict[str, str] = {}
        """The pseudonym of each name so far, since an error may quote the name."""
        self._words: dict[str, str] = {}
        self._texts: dict[str, int] = {}

    def name(self, name: str) -> str:
        """Return a name's pseudonym. Separators and lengths stay, since rules depend on them."""
        if name in API_WORDS or name in _CODEX_TOOLS or name in self.kept:
            return self.names.setdefault(name, name)
        return self.names.setdefault(name, _WORD.sub(self._word, name))

    def model(self, name: str) -> str:
        """Keep a public model's name. A deployment or a fine-tuned model is often named after its owner."""
        return self.names.setdefault(name, name) if _PUBLIC_MODEL.fullmatch(name) else self.name(name)

    def serial(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts) + 1)

    def _word(self, found: re.Match[str]) -> str:
        word = found[0]
        if word in _ID_WORDS:
            return word
        pseudonym = f"q{len(self._words)}".ljust(len(word), "x")
        return self._words.setdefault(word, pseudonym if word.isascii() and word.isalnum() else f"é{pseudonym}")


def _rounded[N: (int, float)](number: N, limits: Collection[float] = ()) -> N:
    """Round a number to two significant digits. One that is over any of `limits` stays over it."""
    if isinstance(number, int) and is_round(abs(number)):
        return number
    down, up = (type(number)(Context(2, way).create_decimal(str(number))) for way in (ROUND_DOWN, ROUND_UP))
    return up if any(down <= limit < number for limit in limits) else down


_ENUMS = {"type", "role", "status", "phase", "effort", "summary", "verbosity", "detail", "execution", "syntax", "mode"}
_ENUMS |= {"tool_choice", "include", "context", "truncation", "service_tier", "format", "search_content_types"}
_ENUMS |= {"search_context_size", "prompt_cache_retention", "reasoning_effort", "reasoning_summary_delivery"}
_IDENTIFIERS = {"id", "call_id", "name", "namespace", "previous_response_id", "file_id", "required"}
_SETTINGS = {"max_output_tokens", "max_tokens", "max_completion_tokens", "max_tool_calls", "temperature", "top_p"}
_SETTINGS |= {"top_k", "top_logprobs", "frequency_penalty", "presence_penalty"}
_NAME_MAPS = {"properties", "$defs", "definitions", "dependentSchemas", "dependentRequired", "patternProperties"}
_NAME_MAPS |= {"dependencies"}
_FREE_FORM = {"metadata", "arguments", "default", "const", "enum", "example", "examples", "user_location", "env"}
_FREE_FORM |= {"variables", "headers", "attributes", "filters", "logit_bias"}
_SIGNED = {"signature", "data", "calls_before", "calls", "extra_content"}
_SIGNED |= {"reasoning_details", "reasoning_opaque", "thinking_blocks"}
_REASONING_FIELDS = ("", "reasoning_content", "reasoning", "reasoning_text", "thinking_part", "think_tags")
_UNKNOWN = "?"
"""Stands for the field's name everywhere inside a free-form or unknown field."""
# Profile keys that hold only a boolean or a fixed choice, and so are safe to share.
_CHOICES = {
    name
    for name, field in Profile.model_fields.items()
    if field.annotation is bool or get_origin(field.annotation) is Literal
}

_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[3467]|draft/2019-09|draft/2020-12)/schema#?")
_PNG = "data:image/png;base64,"


class Scrubber:
    """Rebuilds a request from API keywords and pseudonyms, so that the rules treat it as they did the original."""

    def __init__(self, pseudonyms: Pseudonyms, target: Target, keeps_sizes: bool = False) -> None:
        self.pseudonyms, self._keeps_sizes, profile = pseudonyms, keeps_sizes, target.profile
        self._signer = ReasoningEnvelopes(target.origin, profile.api, target.model)
        # A shared file names no address, so its target has no origin.
        self._shared_signer = ReasoningEnvelopes("", profile.api, pseudonyms.model(target.model))
        self._maxima = [bounds.max for bounds in profile.clamp.values() if bounds.max is not None]
        public = {token for name in BUILT_IN_NAMES for token in built_in(name).special_tokens}
        self._special_tokens = {
            token: token if token in public else f"<｜token{number}｜>"
            for number, token in enumerate(profile.special_tokens)
        }

    def request(self, body: Json) -> Json:
        if body.get("client_metadata"):
            kept = COMPACTION_METADATA if request_kind(body) == "compaction" else {}
            return {**self._value({**body, "client_metadata": None}, ""), "client_metadata": kept}
        return {**self._value(body, "")}

    def profile(self, profile: Profile) -> Json:
        """Return the part of a profile that the rules read, with pseudonyms. Any key not handled here is left out."""
        name = self.pseudonyms.name

        def path(given: str) -> str:
            steps = parse_path(given)
            return ".".join(name(step.name) + ("" if step.each is None else f"[{name(step.each)}]") for step in steps)

        def value_at(given: str, value: Any) -> Any:
            return self._value(value, reduce(_field_under, (step.name for step in parse_path(given)), ""))

        def bounds_at(at: str, bounds: Json) -> Json:
            return {key: value_at(at, one) if key == "one_of" else one and _rounded(one) for key, one in bounds.items()}

        def safe(key: str, value: Any) -> Any:
            match key:
                case "reads" | "refuses":
                    return {category: kinds and [name(kind) for kind in kinds] for category, kinds in value.items()}
                case "limits":
                    return {limit: number and _rounded(number) for limit, number in value.items()}
                case "chat" | "messages":
                    return without(value, "url")  # The rest are switches, the schema's own words and limits.
                case "select" | "ignore":
                    return [rule for rule in value if rule in RULE_NAMES]
                case "id_prefixes":
                    return {name(kind): name(prefix) for kind, prefix in value.items()}
                case "file_id_prefix":
                    return value and name(value)
                case "special_tokens":
                    return [self._special_tokens[token] for token in value if token in self._special_tokens]
                case "drop":
                    return [path(one) for one in value]
                case "rename":
                    return {path(old): path(new) for old, new in value.items()}
                case "set" | "fill":
                    return {path(one): value_at(one, new) for one, new in value.items()}
                case "clamp":
                    return {path(one): bounds_at(one, bounds) for one, bounds in value.items()}
            return value if key in _CHOICES or key == "writes_in_text" else None

        return {key: kept for key, value in profile.document.items() if (kept := safe(key, value)) is not None}

    def _value(self, value: Any, field: str) -> Any:
        """Return a safe copy of a value. `field` is what `_field_under` gives for its place."""
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return self._string(value, field)
        if isinstance(value, list):
            return [self._value(element, field) for element in value]
        if isinstance(value, dict):
            key_of = self._pattern if field == "patternProperties" else self.pseudonyms.name
            return {key_of(key): self._value(inner, _field_under(field, key)) for key, inner in value.items()}
        if not isinstance(value, int | float):
            return orjson.Fragment(str(10**20))
        if field in _SETTINGS:
            return _rounded(value, self._maxima)
        # Keep only the sign and whether the number is whole, since schema checks depend on nothing else.
        return ((value > 0) - (value < 0)) * (type(value)(1) if value == int(value) else 0.5)

    def _string(self, text: str, field: str) -> str:
        if not text or text in self.pseudonyms.kept:
            return text
        if (field in _ENUMS and text.lower() in ENUM_VALUES) or (field == "$schema" and _DRAFT.fullmatch(text)):
            return text
        if field in _IDENTIFIERS or (field in _ENUMS and re.fullmatch(r"[\w.$-]{1,64}", text)):
            return self.pseudonyms.name(text)
        special: dict[str, Callable[[str], str]] = {
            "model": self.pseudonyms.model,
            "$ref": self._reference,
            "pattern": self._pattern,
            "arguments": self._arguments,
            "encrypted_content": self._ciphertext,
            "image_url": self._url,
            "url": self._url,
            "file_data": self._file,
            "definition": lambda _: "start: /.+/",
        }
        return special.get(field, self._text)(text)

    def _text(self, text: str) -> str:
        if text.isspace():
            return " " * (len(text) if self._keeps_sizes else 1)
        heading = NOTICE_HEADING if text.startswith(NOTICE_HEADING) and "\n" not in text else ""
        tokens = "".join(safe for token, safe in self._special_tokens.items() if token in text)
        control = "\x1b" if CONTROL_CHARACTER.search(text) else ""
        short = f"{heading}text {self.pseudonyms.serial(text)}{tokens}{control}"
        if not self._keeps_sizes or (missing := len(text) - len(short)) <= 0:
            return short
        # Some limits count characters and others bytes, so both are matched.
        wide = max(0, min(missing, (len(orjson.dumps(text)) - len(orjson.dumps(short)) - missing) // 2))
        return short + "…" * wide + "x" * (missing - wide)

    def _pattern(self, pattern: str) -> str:
        return f"{'' if is_portable_pattern(pattern) else '['}.*|{self.pseudonyms.serial(pattern)}"

    def _reference(self, reference: str) -> str:
        def step(written: str, before: str) -> str:
            if before in ("anyOf", "oneOf", "allOf", "prefixItems", "items") and re.fullmatch(r"[0-9]{1,2}", written):
                return written
            name = self.pseudonyms.name(unquote(written).replace("~1", "/").replace("~0", "~"))
            escaped = name.replace("~", "~0").replace("/", "~1")
            return quote(escaped, "$~") if "%" in written else escaped

        if not re.match(r"#(/|$)", reference):
            return f"https://example.invalid/{self.pseudonyms.serial(reference)}"
        steps = reference.split("/")
        return "/".join(["#", *map(step, steps[1:], steps)])

    def _arguments(self, text: str) -> str:
        if (parsed := json_or_none(text)) is None:
            return "{" + self._text(text)
        with suppress(RecursionError, orjson.JSONEncodeError):
            return json_text(self._value(parsed, _UNKNOWN))
        return json_text({"text": self._text(text)})

    def _ciphertext(self, text: str) -> str:
        serial = self.pseudonyms.serial(text)
        if text.startswith(OPENAI_CIPHERTEXT_PREFIX):
            return f"{OPENAI_CIPHERTEXT_PREFIX}A{serial}".ljust(len(text) if self._keeps_sizes else 0, "x")
        if is_deepseek_ciphertext(text):
            return f"q{serial}-0"
        if (contents := self._signer.open({"encrypted_content": text})) is not None:
            return self._shared_signer.seal(self._signed(contents))
        if (summary := open_envelope(text)) is None:
            return make_envelope("")[:-8] if is_envelope(text) else f"q{serial}"
        return self._text(text) if summary == text else make_envelope(self._text(summary))

    def _signed(self, contents: Json) -> Json:
        """Scrub the data that an upstream signed with its reasoning, since it can hold the reasoning's text."""
        kept = {name: self._value(contents[name], _UNKNOWN) for name in contents if name in _SIGNED}
        return kept | ({"field": contents["field"]} if contents.get("field") in _REASONING_FIELDS else {})

    def _url(self, url: str) -> str:
        if url.lower().startswith(("http://", "https://")):
            return "https://example.invalid/image.png"
        if not url.lower().startswith("data:"):
            return self._text(url)
        picture = inspect(url)
        if picture.url is None:
            return _PNG + (_base64(self._text(picture.text).encode()) if picture.text else PIXEL[:40])
        if picture.url is url and not self._keeps_sizes and url.startswith(("data:image/gif", "data:image/webp")):
            return GIF
        header = _PNG if picture.url is url else "data:application/octet-stream;base64,"
        return header + (_blank_image(picture.size, len(picture.url)) if self._keeps_sizes else PIXEL)

    def _file(self, data: str) -> str:
        kind = "application/pdf" if data.startswith("data:application/pdf") else "text/plain"
        return f"data:{kind};base64,{_base64(b'file %d' % self.pseudonyms.serial(data))}"


def _field_under(field: str, key: str) -> str:
    """Return the field name that decides how the value at `key` of `field` is scrubbed."""
    if field in _NAME_MAPS:
        return ""
    return key if key in FIELD_NAMES and field != _UNKNOWN and field not in _FREE_FORM else _UNKNOWN


def _blank_image(size: tuple[int, int], url_length: int) -> str:
    def written(padding: int) -> bytes:
        file, notes = io.BytesIO(), PngImagePlugin.PngInfo()
        notes.add(b"blNk", bytes(padding))
        Image.new("1", size).save(file, "PNG", pnginfo=notes)
        return file.getvalue()

    return _base64(written(max(0, (url_length - len(_PNG)) * 3 // 4 - len(written(0)))))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


_SYMPTOMS = [symptom for rule in RULES.values() for symptom in rule.symptoms.values()]


def share(exchange: Exchange, target: Target, keep: Collection[str] = ()) -> tuple[Json, bool]:
    """Return a copy that is safe to publish, and whether it has the original's findings. Words in `keep` stay."""
    body = exchange.body()
    wanted = findings_of(body, target)
    documents = []
    # The lengths of texts and the sizes of images are given away only if a finding needs them.
    for keeps_sizes in (False, True):
        document = _document(exchange, body, target, Scrubber(Pseudonyms(keep), target, keeps_sizes))
        (copy,) = read_documents(orjson.dumps(document))
        document["relaycore"]["findings"] = findings = findings_of(copy.body(), copy.target or target)
        if findings == wanted:
            return document, True
        documents.append(document)
    return documents[0], False


def findings_of(body: Json, target: Target) -> list[list[Any]]:
    changes = problems_in(repair(body, target).changes)
    # Leave out refused images: they are identified by their bytes, which a shared copy lacks.
    return [[change.rule.name, change.position] for change in changes if change.rule is not RefusedImage]


def _document(exchange: Exchange, body: Json, target: Target, scrubber: Scrubber) -> Json:
    copy, pseudonyms = scrubber.request(body), scrubber.pseudonyms
    model = pseudonyms.model(target.model)
    # A built-in profile is only named, so that a later release uses its own version.
    named = built_in(target.profile.name if target.profile.name in BUILT_IN_NAMES else "generic")
    notes = {"format": SHARE_FORMAT, "model": model, **stored_form(named, whole=False)}
    profile = scrubber.profile(target.profile)
    if profile != scrubber.profile(Target.of(named, model).profile):
        notes["profile"] = json_text({**profile, "name": named.name if named.name == target.profile.name else "custom"})

    def safe_text(message: object) -> str:
        return safe_error(str(message), body, also=pseudonyms.kept, stand_ins=pseudonyms.names, phrases=_SYMPTOMS)

    def remedy(text: str) -> str:
        with suppress(ValueError):
            return json_text(scrubber.profile(Profile.model_validate_json(text)))
        return text if text in FALLBACK_NAMES else safe_text(text)

    if error := exchange.recorded_error():
        code, message = safe_text(error.code), safe_text(error.message)
        notes["error"] = {"status": _status(exchange.status), "code": "" if MASK in code else code, "message": message}
    if exchange.attempts:
        channels = list(dict.fromkeys(str(attempt.get("channel")) for attempt in exchange.attempts))
        notes["attempts"] = [
            {
                "channel": f"channel-{channels.index(str(attempt.get('channel'))) + 1}",
                "model": pseudonyms.model(str(attempt.get("model"))),
                "remedy": "; ".join(map(remedy, str(attempt.get("remedy", "")).split("; "))),
                "status": _status(attempt.get("status")),
                "error": safe_text(attempt.get("error", "")),
            }
            for attempt in exchange.attempts
        ]
    return {"relaycore": notes, "method": "POST", "path": "/v1/responses", "body": copy}


def _status(given: object) -> int:
    return given if isinstance(given, int) and 100 <= given < 600 else 0
