"""Error bodies: ours, in the API's shape, and the many shapes that upstreams use."""

import re
from typing import Any, NamedTuple

import orjson

from relaycore.wire.items import json_or_none

_EXCERPT = 1000


class RelayError(Exception):
    """A request that the relay answers itself, and never forwards."""

    def __init__(self, message: str, code: str, *, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status

    def body(self) -> bytes:
        return error_body(f"relaycore: {self}", self.code, self.param, self.status)


class ApiError(NamedTuple):
    code: str
    message: str


def error_body(message: str, code: str, param: str | None = None, status: int = 400) -> bytes:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return orjson.dumps({"error": {"message": message, "type": kind, "param": param, "code": code}})


def error_in(document: Any) -> ApiError:
    """Read `{"error": {...}}`, the ChatGPT backend's `{"detail": ...}` or a bare error."""
    error = document.get("error") or document.get("detail") or document if isinstance(document, dict) else document
    if not isinstance(error, dict):
        return ApiError("", str(error)[:_EXCERPT])
    return ApiError(str(error.get("code") or error.get("type") or ""), str(error.get("message") or error)[:_EXCERPT])


def read_error(body: bytes) -> ApiError:
    return error_in(json_or_none(body) or body[:_EXCERPT].decode(errors="replace").strip())


def is_overflow(error: ApiError) -> bool:
    return "maximum context length" in error.message


def is_seal_refusal(error: ApiError) -> bool:
    """The upstream cannot open a ciphertext, or does not know a reasoning item's id."""
    return error.code in ("invalid_encrypted_content", "encrypted_context_invalid") or bool(
        re.search(r"encrypted (content|continuation)|Item with id 'rs_\S*' not found", error.message)
    )
