"""Keep keys, cookies and account ids out of whatever saves or prints a flow."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from mitmproxy import http

from relaycore.routing.channels import is_sensitive
from relaycore.routing.credentials import REDACTED, Redactor
from relaycore.wire.errors import RelayError
from relaycore.wire.limits import decode_body

_PARAMETER = re.compile(rb"([?&])([^=&]+)=[^&]*")
_OWN_NAMES = "relaycore_secret_names"


def also(flow: http.HTTPFlow, names: Collection[str]) -> None:
    """A channel's own headers and query parameters that hold secrets, whatever they are called."""
    vars(flow).setdefault(_OWN_NAMES, set()).update(name.lower() for name in names)


def redact_sent(flow: http.HTTPFlow) -> None:
    """For mitmproxy's screens and `--flow-detail`, once the upstream has what it needs."""
    flow.request.headers.fields = _fields(flow.request.headers.fields, flow)
    flow.request.data.path = _path(flow.request.data.path, flow)


def redact_when_saved(flow: http.HTTPFlow, redactor: Redactor) -> None:
    """Every way of saving a flow goes through `get_state`, at any moment, while the live flow stays usable."""

    def get_state() -> Any:
        state = http.HTTPFlow.get_state(flow)
        state["backup"] = None
        state["request"]["path"] = _path(state["request"]["path"], flow)
        for message in filter(None, (state["request"], state["response"])):
            _redact_message(message, redactor, flow)
        return _redacted(state, redactor)

    flow.get_state = get_state  # type: ignore[method-assign]


def _redact_message(message: dict[str, Any], redactor: Redactor, flow: http.HTTPFlow) -> None:
    headers = http.Headers(_fields(message["headers"], flow))
    if message["content"]:
        with suppress(RelayError):
            plain = decode_body(message["content"], headers.get("content-encoding", ""))
            if (redacted := redactor(plain)) != plain:
                message["content"] = redacted
                headers.pop("content-encoding", None)
                if "content-length" in headers:
                    headers["content-length"] = str(len(redacted))
    message["headers"] = headers.fields


def _is_secret(name: bytes, flow: http.HTTPFlow) -> bool:
    return is_sensitive(text := name.decode("latin-1")) or text.lower() in vars(flow).get(_OWN_NAMES, ())


def _fields(fields: tuple[tuple[bytes, bytes], ...], flow: http.HTTPFlow) -> tuple[tuple[bytes, bytes], ...]:
    return tuple((name, REDACTED.encode() if _is_secret(name, flow) else value) for name, value in fields)


def _path(path: bytes, flow: http.HTTPFlow) -> bytes:
    return _PARAMETER.sub(lambda one: one[1] + one[2] + b"=redacted" if _is_secret(one[2], flow) else one[0], path)


def _redacted(value: Any, redactor: Redactor) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(inner, redactor) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_redacted(inner, redactor) for inner in value)
    return redactor(value) if isinstance(value, bytes) else redactor.text(value) if isinstance(value, str) else value
