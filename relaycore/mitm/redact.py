"""Keep keys, cookies and account ids out of whatever saves or prints a flow."""

import asyncio
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from mitmproxy import http

from relaycore.config.routing.channels import is_sensitive
from relaycore.config.routing.credentials import REDACTED, Redactor
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.limits import decode_body
from relaycore.mitm.internals import is_on_screen

_PARAMETER = re.compile(rb"([?&])([^=&]+)=[^&]*")
_OWN_NAMES, _REDACTOR, _HIDDEN = "relaycore_secret_names", "relaycore_redactor", "relaycore_hidden"
_tasks: set[asyncio.Task[None]] = set()


def add_secret_names(flow: http.HTTPFlow, names: Collection[str]) -> None:
    """Redact these headers and query parameters too: a channel may keep a secret under any name."""
    vars(flow).setdefault(_OWN_NAMES, set()).update(name.lower() for name in names)


def redact_sent(flow: http.HTTPFlow) -> None:
    """Redact a request for mitmproxy's screens and `--flow-detail`, once the upstream has what it needs."""
    _redact_head(flow.request, flow)
    if is_on_screen():
        _redact_body(flow.request, flow)


def hide(flow: http.HTTPFlow) -> None:
    """Take the secrets out of a request that is on a screen, until `reveal`."""
    if is_on_screen():
        given = flow.request.copy()
        redact_sent(flow)
        vars(flow)[_HIDDEN] = given, flow.request.copy()


def reveal(flow: http.HTTPFlow) -> None:
    """Put back what `hide` took, wherever nobody has edited it since."""
    if not (hidden := vars(flow).pop(_HIDDEN, None)):
        return
    (given, shown), request = hidden, flow.request
    is_unedited = request.headers.fields == shown.headers.fields
    if given.raw_content != shown.raw_content == request.raw_content:
        request.raw_content = given.raw_content
        for name in ("content-encoding", "content-length"):
            request.headers.set_all(name, given.headers.get_all(name))
    for name in given.headers:
        if REDACTED in request.headers.get_all(name):
            request.headers.set_all(name, given.headers.get_all(name))
    if is_unedited and request.raw_content == given.raw_content:
        request.headers = given.headers  # In their own order.
    parameters = {found[2]: found[0][1:] for found in _PARAMETER.finditer(given.data.path)}
    request.data.path = _PARAMETER.sub(
        lambda one: one[1] + parameters.get(one[2], one[0][1:]) if one[0].endswith(b"=redacted") else one[0],
        request.data.path,
    )


def redact_notes(flow: http.HTTPFlow) -> None:
    flow.metadata = _redacted(flow.metadata, vars(flow).get(_REDACTOR, Redactor()))


def redact_ended(flow: http.HTTPFlow) -> None:
    """Leave an ended flow with no secret for a screen, or for a copy that is made there."""
    vars(flow).pop(_HIDDEN, None)
    if not (is_on_screen() and _REDACTOR in vars(flow)):
        return
    redact_notes(flow)

    async def redact_response() -> None:
        await flow.wait_for_resume()
        await asyncio.sleep(0)  # A response that is not streamed goes to the client only after this hook.
        if flow.response:
            _redact_head(flow.response, flow)
            _redact_body(flow.response, flow)

    _tasks.add(task := asyncio.create_task(redact_response()))
    task.add_done_callback(_tasks.discard)


def redact_when_saved(flow: http.HTTPFlow, redactor: Redactor) -> None:
    """Replace the flow's `get_state`, through which every way of saving goes. The live flow stays usable."""

    def get_state() -> Any:
        state = http.HTTPFlow.get_state(flow)
        state["backup"] = None
        for name in ("request", "response"):
            if state[name]:
                copy = getattr(flow, name).copy()
                _redact_head(copy, flow)
                _redact_body(copy, flow)
                state[name] = copy.get_state()
        return _redacted(state, redactor)

    flow.get_state = get_state  # type: ignore[method-assign]
    vars(flow)[_REDACTOR] = redactor


def _redact_head(message: http.Message, flow: http.HTTPFlow) -> None:
    """Redact the headers and query parameters whose names say that they are secret."""

    def is_secret(name: bytes) -> bool:
        return is_sensitive(text := name.decode("latin-1")) or text.lower() in vars(flow).get(_OWN_NAMES, ())

    fields = message.headers.fields
    message.headers.fields = tuple((name, REDACTED.encode() if is_secret(name) else value) for name, value in fields)
    if isinstance(message, http.Request):
        message.data.path = _PARAMETER.sub(
            lambda one: one[1] + one[2] + b"=redacted" if is_secret(one[2]) else one[0], message.data.path
        )


def _redact_body(message: http.Message, flow: http.HTTPFlow) -> None:
    """Redact the known secrets in a body, and change the headers to fit it."""
    content, headers, redactor = message.raw_content, message.headers, vars(flow).get(_REDACTOR, Redactor())
    with suppress(RelayError):
        plain = decode_body(content, headers.get("content-encoding", "")) if content else b""
        if (redacted := redactor(plain)) != plain:
            message.raw_content = redacted
            headers.pop("content-encoding", None)
            if "content-length" in headers:
                headers["content-length"] = str(len(redacted))


def _redacted(value: Any, redactor: Redactor) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(inner, redactor) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_redacted(inner, redactor) for inner in value)
    return redactor(value) if isinstance(value, bytes) else redactor.text(value) if isinstance(value, str) else value
