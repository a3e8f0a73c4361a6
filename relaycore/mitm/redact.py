"""Keep keys, cookies and account ids out of whatever saves or prints a flow."""

import re
from contextlib import suppress
from typing import Any

from mitmproxy import http

from relaycore.routing.channels import is_sensitive
from relaycore.routing.credentials import REDACTED, Redactor
from relaycore.wire.errors import RelayError
from relaycore.wire.limits import decode_body

_PARAMETER = re.compile(rb"([?&])([^=&]+)=[^&]*")


def redact_sent(request: http.Request) -> None:
    """For mitmproxy's screens and `--flow-detail`, once the upstream has what it needs."""
    request.headers.fields = _fields(request.headers.fields)
    request.data.path = _path(request.data.path)


def redact_when_saved(flow: http.HTTPFlow, redactor: Redactor) -> None:
    """Every way of saving a flow goes through `get_state`, at any moment, while the live flow stays usable."""

    def get_state() -> Any:
        state = http.HTTPFlow.get_state(flow)
        state["backup"] = None
        state["request"]["path"] = _path(state["request"]["path"])
        for message in filter(None, (state["request"], state["response"])):
            _redact_message(message, redactor)
        return _redacted(state, redactor)

    flow.get_state = get_state  # type: ignore[method-assign]


def _redact_message(message: dict[str, Any], redactor: Redactor) -> None:
    headers = http.Headers(_fields(message["headers"]))
    if message["content"]:
        with suppress(RelayError):
            plain = decode_body(message["content"], headers.get("content-encoding", ""))
            if (redacted := redactor(plain)) != plain:
                message["content"] = redacted
                headers.pop("content-encoding", None)
                if "content-length" in headers:
                    headers["content-length"] = str(len(redacted))
    message["headers"] = headers.fields


def _fields(fields: tuple[tuple[bytes, bytes], ...]) -> tuple[tuple[bytes, bytes], ...]:
    return tuple((name, REDACTED.encode() if is_sensitive(name.decode("latin-1")) else value) for name, value in fields)


def _path(path: bytes) -> bytes:
    return _PARAMETER.sub(
        lambda found: found[1] + found[2] + b"=redacted" if is_sensitive(found[2].decode("latin-1")) else found[0], path
    )


def _redacted(value: Any, redactor: Redactor) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(inner, redactor) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_redacted(inner, redactor) for inner in value)
    return redactor(value) if isinstance(value, bytes) else redactor.text(value) if isinstance(value, str) else value
