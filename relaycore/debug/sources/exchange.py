"""A saved request with what is known of its answer, and reading those from HAR files, captures and bare bodies."""

import base64
import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from relaycore.config.routing.credentials import KeyRemover
from relaycore.core.answer.reader import read_saved
from relaycore.core.repair import Target
from relaycore.core.wire.errors import ApiError, SettingError, error_body, read_error
from relaycore.core.wire.items import Json, json_or_none, without
from relaycore.core.wire.request import parse_request
from relaycore.profiles.library import from_stored
from relaycore.records.journal import JournalEntry, Recipe
from storage import LoggedTurn

SHARE_FORMAT = 2
FAILURE_CODES = {"refused": "relay_refused", "cut": "interrupted"}
"""The error's code for each ending of a turn that no answer of the upstream's explains."""

_ATTEMPT_TEXTS = ("channel", "model", "remedy", "error")
_NEXT_VALUE = re.compile(r"[\s,]*")
_LIST_START = re.compile(r'\s*(\[|\{\s*"log"\s*:.*?"entries"\s*:\s*\[)', re.DOTALL)


class UnreadableSource(Exception):
    """The input, or the rest of it, cannot be read."""


@dataclass
class Exchange:
    """A saved request, with what is known of its answer."""

    label: str
    request: bytes
    """The body as the client wrote it."""
    headers: dict[str, str] = field(default_factory=dict)
    url: str = ""
    sent: bytes | None = None
    """What the relay sent instead, if the request went through one."""
    channel: str | None = None
    target: Target | None = None
    status: int = 0
    answer: bytes = b""
    failure: ApiError | None = None
    """What went wrong, where the upstream's answer does not say."""
    attempts: list[Json] = field(default_factory=list)
    """Each upstream request, if there were several."""
    owner: str = ""
    accepted_items: int | None = None
    """How many items it shares with the thread's last accepted request, if that is known."""
    earlier: "Exchange | None" = None
    """The same thread's last accepted request before this one, in the same file."""
    reply: bytes = b""
    """The answer as the client got it, if that is not `answer`."""
    entry: JournalEntry | None = None
    """What the relay recorded of the turn."""
    recipe: Recipe | None = None
    logged: LoggedTurn | None = None
    changes: list[tuple[str, int | None, str]] = field(default_factory=list)
    """The rule, position and detail of each repair that a dump lists."""
    repaired: bytes | None = None
    """The Responses form of `sent`, if that is in another protocol."""
    number: int = 0
    """Its number in a file that has several requests."""
    is_from_rollout: bool = False
    is_translation: bool = False
    """`request` is a Chat or Messages body, and the client's own is not known."""

    @classmethod
    def of_record(cls, entry: JournalEntry) -> "Exchange":
        """Return the exchange of a journal entry, which has neither request nor answer."""
        failure = ApiError(FAILURE_CODES.get(entry.ending, ""), entry.error) if entry.failed else None
        return cls(entry.id, b"", status=entry.status, failure=failure, attempts=entry.attempts, entry=entry)

    @property
    def is_kept(self) -> bool:
        """Whether the request is still stored, and not only the turn's row in the journal."""
        return bool(self.request or self.entry is None)

    @property
    def thread(self) -> str:
        return self.entry.thread if self.entry else self.headers.get("thread-id", "")

    def body(self) -> Json:
        if self.is_translation:
            raise SettingError(
                f"{self.label} is in Chat or Messages form, which can only be shown, compared and replayed; "
                "name its turn or the relay's own dump instead."
            )
        return parse_request(self.request)

    def without_keys(self, remover: KeyRemover) -> "Exchange":
        copy = replace(self, request=remover(self.request), answer=remover(self.answer), reply=remover(self.reply))
        copy.sent, copy.repaired = (body and remover(body) for body in (self.sent, self.repaired))
        copy.failure = self.failure and self.failure._replace(message=remover.text(self.failure.message))
        return copy

    def text_field(self, name: str) -> str:
        """Return a field of the request as text, even if the request is invalid."""
        body = json_or_none(self.request)
        return str(body.get(name) or "") if isinstance(body, dict) else ""

    def recorded_error(self) -> ApiError | None:
        if self.failure:
            return self.failure
        if self.status >= 300:
            return read_error(self.answer)
        # The relay rewords errors, so read the client's copy only if the upstream's is not in the Responses form.
        is_translated = self.repaired is not None or self.is_translation
        content = self.reply if is_translated else self.answer
        if not content or not (failure := read_saved(content).failure):
            return None
        if failure.kind == "reported":
            return failure.error
        # A stream also stops early when the client leaves, which is no failure.
        return None if self.entry and not self.entry.failed else failure.error._replace(code="interrupted")


def read_documents(data: bytes) -> Iterator[Exchange]:
    """Yield the requests in a JSON file. Raises `UnreadableSource` where it stops making sense, after those before."""
    try:
        # Incremental, since a file that is cut off may end inside a character.
        text = codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data)
        for number, document in enumerate(_values(text), 1):
            if isinstance(document, dict) and (exchange := _from_document(document, f"request {number}")):
                yield exchange
    except json.JSONDecodeError as error:
        what = "cut off" if error.pos >= len(error.doc.rstrip()) or "Unterminated" in error.msg else "not valid JSON"
        raise UnreadableSource(f"it is {what}: {error.msg} (line {error.lineno}, column {error.colno})") from None
    except UnicodeError:
        raise UnreadableSource("it is not UTF-8 or UTF-16 text") from None
    except RecursionError:
        raise UnreadableSource("it is nested too deeply") from None
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise UnreadableSource(f"an entry has an unexpected shape ({type(error).__name__}: {error})") from None


def _values(text: str) -> Iterator[Any]:
    """Yield the elements of a list, the entries of a HAR file, or else the top-level values, one by one."""
    opening = _LIST_START.match(text)
    position, decoder = opening.end() if opening else 0, json.JSONDecoder()
    while True:
        position = _NEXT_VALUE.match(text, position).end()  # type: ignore[union-attr]
        if text[position : position + 1] == ("]" if opening else ""):
            return
        value, position = decoder.raw_decode(text, position)
        yield from value["log"]["entries"] if isinstance(value, dict) and "log" in value else [value]


def _from_document(document: Json, label: str) -> Exchange | None:
    if "request" in document:
        return _from_har(document["request"], document.get("response") or {}, label)
    if "body" not in document:
        if document.keys().isdisjoint(("model", "input")) or document.get("object") == "response":
            return None
        return Exchange(label, _compact_json(document), is_translation=_is_translation(document))
    body, path = document["body"], str(document.get("path", "/responses"))
    if not body or not _is_responses(path):
        return None
    if isinstance(body, dict) and body.get("type") == "response.create":
        body = without(body, "type")
    headers = {name.lower(): str(value) for name, value in (document.get("headers") or {}).items()}
    exchange = Exchange(label, body.encode() if isinstance(body, str) else _compact_json(body), headers)
    if shared := document.get("relaycore"):
        if shared["format"] > SHARE_FORMAT:
            raise UnreadableSource("it was written by a newer release of relaycore")
        exchange.target = Target.of(from_stored(shared), str(shared["model"]))
        if error := shared.get("error"):
            exchange.status, exchange.answer = max(400, error["status"]), error_body(error["message"], error["code"])
        exchange.attempts = [
            {key: str(one[key]) for key in _ATTEMPT_TEXTS} | {"status": int(one["status"])}
            for one in shared.get("attempts", ())
        ]
    return exchange


def _from_har(request: Json, response: Json, label: str) -> Exchange | None:
    path = request["url"].partition("?")[0].rstrip("/") if request.get("method") == "POST" else ""
    if not path.endswith(("/responses", "/chat/completions", "/messages")):
        return None
    headers = {header["name"].lower(): str(header["value"]) for header in request.get("headers", ())}
    body, answer = _har_body(request.get("postData")), _har_body(response.get("content"))
    exchange = Exchange(label, body, headers, request["url"], status=int(response.get("status") or 0), answer=answer)
    exchange.is_translation = not _is_responses(path)
    return None if exchange.is_translation and not _is_translation(json_or_none(body)) else exchange


def _is_translation(body: Any) -> bool:
    return isinstance(body, dict) and body.keys() >= {"model", "messages"} and "input" not in body


def _har_body(content: Json | None) -> bytes:
    text: str = (content or {}).get("text") or ""
    return base64.b64decode(text) if content and content.get("encoding") == "base64" else text.encode()


def _is_responses(url: str) -> bool:
    return url.partition("?")[0].rstrip("/").endswith("/responses")


def _compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
