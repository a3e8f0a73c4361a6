"""Write the relay's errors in the API's shape, and read the many shapes that upstreams use."""

import ast
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from relaycore.core.wire.items import Json, json_or_none, json_text, value_at

OVERFLOW_CODE = "context_length_exceeded"
REDIRECT_CODE = "upstream_redirect"
PLAIN_CODE = "invalid_prompt"
"""Codex shows only the message of an error with this code, and does not retry. It shows another 400 as raw JSON."""

NO_ENDPOINT_STATUSES = (404, 405, 501)
"""The statuses with which a server says that it lacks a path."""
_CODEX_ACTS_ON = {
    *(OVERFLOW_CODE, "previous_response_not_found", "websocket_connection_limit_reached", "flex_unavailable"),
    *("usage_limit_reached", "usage_not_included", "insufficient_quota", "server_is_overloaded", "slow_down"),
    *("cyber_policy", "bio_policy", "misalignment_policy_violation", "content_policy_violation"),
}
_BAD_IMAGE = "does not represent a valid image"

_MAX_MESSAGE_LENGTH = 2000
_MAX_LISTED_ERRORS = 12
_WRAPPER_KEYS = ("error", "detail", "errors", "base_resp")
_RETRY_FIELDS = ("resets_at", "resets_in_seconds", "reset_at", "reset_after", "retry_after", "details", "metadata")

FOR_THE_USER = {"for_the_user": True}
"""The `extra` of a log record that `relaycore codex` shows when Codex has ended."""


class SettingError(ValueError):
    """A setting that cannot be used. The message is one line, and never repeats what might be a key."""


class RelayError(Exception):
    """A request that the relay answers itself, and never forwards."""

    def __init__(self, message: str, code: str, *, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status

    def body(self, for_codex: bool = False) -> bytes:
        is_plain = for_codex and self.status == 400 and self.code not in _CODEX_ACTS_ON
        return error_body(f"relaycore: {self}", PLAIN_CODE if is_plain else self.code, self.param, self.status)


def internal_fault(error: Exception) -> RelayError:
    return RelayError(f"Internal fault: {type(error).__name__}: {error}", "relay_fault")


class ApiError(NamedTuple):
    code: str
    message: str
    kind: str = ""
    """The error's `type`."""
    param: str = ""
    rest: str = ""
    """Other fields that may say when a limit resets, as JSON."""


def codex_acts_on(error: ApiError) -> bool:
    """Whether Codex does more with this error than to show it, so that its code and status must stay."""
    return not _CODEX_ACTS_ON.isdisjoint((error.code, error.kind)) or _BAD_IMAGE in error.message


def error_object(message: str, code: str, param: str | None, status: int) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"message": message, "type": kind, "param": param, "code": code}


def error_body(message: str, code: str, param: str | None = None, status: int = 400) -> bytes:
    return orjson.dumps({"error": error_object(message, code, param, status)})


def error_in(document: Any) -> ApiError:
    """Read `{"error": {...}}`, `{"detail": ...}`, a list of validation errors, or a bare error."""
    error = document
    while isinstance(error, dict) and (inner := next(filter(None, map(error.get, _WRAPPER_KEYS)), None)):
        if isinstance(inner, str):
            error = {**error, "message": " ".join(filter(None, (inner, _text(error.get("message")))))}
            break
        error = inner
    if isinstance(error, list) and error:
        parts = [error_in(one) for one in error[:_MAX_LISTED_ERRORS]]
        return parts[0]._replace(message="; ".join(part.message for part in parts)[:_MAX_MESSAGE_LENGTH])
    if not isinstance(error, dict):
        return ApiError("", str(error)[:_MAX_MESSAGE_LENGTH])
    if isinstance(error.get("message"), dict | list):  # Mistral wraps a validator's errors so.
        return error_in(error["message"])
    kind, place = _text(error.get("type") or error.get("status")), error.get("loc") or error.get("path")
    # A validation error also repeats the input, which is left out here.
    message = str(error.get("message") or error.get("msg") or error.get("status_msg") or error)
    if isinstance(place, list):
        message = f"{'.'.join(map(str, place))}: {message}"
    if isinstance(raw := value_at(error, "metadata", "raw"), str):
        quoted = read_error(raw.encode())  # A gateway quotes its provider.
        message = f"{message}: {quoted.message}"
        if error.get("code") not in (None, 429):  # In a 429, the provider's quota is the gateway's, not the user's.
            kind = kind or quoted.code
    param = _text(error.get("param") or error.get("field") or error.get("path"))
    rest = {name: value for name, value in error.items() if name in _RETRY_FIELDS}
    return ApiError(
        str(error.get("code") or kind), message[:_MAX_MESSAGE_LENGTH], kind, param, json_text(rest) if rest else ""
    )


def inner_error(error: ApiError) -> ApiError | None:
    """Return the error that a gateway quotes inside its own, as JSON or as a Python literal."""
    text = error.message[max(0, error.message.find("{")) : error.message.rfind("}") + 1]
    document = json_or_none(text)
    if document is None and text.startswith("{'"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            document = ast.literal_eval(text)
    is_error = isinstance(document, dict) and document.keys() & {"error", "message", "detail"}
    return error_in(document) if is_error else None


def read_error(body: bytes) -> ApiError:
    return error_in(json_or_none(body) or body[:_MAX_MESSAGE_LENGTH].decode(errors="replace").strip())


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
