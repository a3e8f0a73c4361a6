"""Convert between the frames of the Responses WebSocket protocol and HTTP requests, headers and errors."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import orjson

from relaycore.core.wire.codex import TURN_METADATA
from relaycore.core.wire.errors import RelayError, error_object, read_error
from relaycore.core.wire.items import LITE_HEADER, Json, json_or_none, loads_exactly, object_at, without
from relaycore.core.wire.request import check_request, leaves_model_to_prompt, parse_request

CREATE, INTERRUPT, STEER = "response.create", "response.interrupt", "response.steer"

_FRAME_ONLY_FIELDS = ("type", "generate", "stream_id", "background")
_LONGEST_LANE_NAME = 256
_HTTP_ONLY_HEADERS = ("content-", "transfer-encoding", "connection", "set-cookie")


class ClientFrame(NamedTuple):
    """One message from the client."""

    fields: Json
    size: int
    unreadable: bytes | None = None
    """The message's bytes, if it is not a valid request."""

    @property
    def kind(self) -> object:
        """The message's type. One that is not an object counts as a request, which gets the clearest errors."""
        return self.fields.get("type") if self.fields else CREATE

    def lane(self) -> str | None:
        name = self.fields.get("stream_id")
        if name is not None and not (isinstance(name, str) and len(name) <= _LONGEST_LANE_NAME):
            message = f"'stream_id' must be a string of at most {_LONGEST_LANE_NAME} characters."
            raise RelayError(message, "invalid_stream_id", param="stream_id")
        return name

    def request(self) -> Json:
        """Return the request as it would be posted over HTTP."""
        return {**without(self.fields, *_FRAME_ONLY_FIELDS), "stream": True}

    def input_size(self) -> int:
        """Return the size of `input`. Tools and instructions come with every frame, and do not grow the history."""
        return max(0, self.size - len(orjson.dumps(without(self.fields, "input"))))


def read_frame(raw: bytes) -> ClientFrame:
    with suppress(RelayError):
        return ClientFrame(parse_request(raw), len(raw))
    try:
        fields = loads_exactly(raw)
    except (ValueError, RecursionError):
        fields = None
    with suppress(RelayError):
        if leaves_model_to_prompt(fields) and check_request({**fields, "model": ""}):
            return ClientFrame(fields, len(raw))
    return ClientFrame(object_at(fields), len(raw), raw)


def in_lane(event: bytes, lane: str | None) -> bytes:
    """Add the lane's `stream_id` to a serialized event, without parsing it."""
    return event if lane is None else b'%b,"stream_id":%b}' % (event.rstrip()[:-1], orjson.dumps(lane))


def error_event(status: int, body: bytes, headers: Mapping[str, str]) -> Json:
    """Convert an HTTP error to an event. Headers and extra fields stay, as clients read waiting times from them."""
    found, given = read_error(body), object_at(json_or_none(body), "error")
    error = error_object(found.message, found.code or f"http_{status}", found.param or None, status)
    error |= {name: value for name, value in given.items() if name not in error or isinstance(value, str)}
    event = {"type": "error", "status": status, "error": error}
    kept = {name: value for name, value in headers.items() if not name.startswith(_HTTP_ONLY_HEADERS)}
    return event | {"headers": kept} if kept else event


def refusal_event(error: RelayError) -> Json:
    return error_event(error.status, error.body(), {})


def steer_refused(frame: Json) -> Json:
    message = "relaycore: a response cannot be steered over HTTP; send this input in the next response.create."
    error = {"type": "invalid_request_error", "code": "steering_not_supported", "message": message}
    steer = {name: frame.get(name) for name in ("input", "previous_response_id")}
    return {"type": "response.steer.failed", "sequence_number": 0, "error": error, "steer": steer}


def interrupt_answered(response_id: object, is_accepted: bool) -> Json:
    if is_accepted:
        return {"type": "response.interrupt.accepted", "response_id": response_id}
    message = "relaycore: this response is not running on this socket."
    error = {"type": "invalid_request_error", "code": "response_not_active", "message": message}
    return {"type": "response.interrupt.failed", "response_id": response_id, "error": error}


REASONING_INCLUDED = "x-reasoning-included"

_HEADER_PREFIX = "ws_request_header_"
_PER_TURN_HEADERS = (TURN_METADATA, "x-codex-window-id", "x-codex-parent-thread-id", "x-openai-subagent")
_TURN_STATE = "x-codex-turn-state"
_SENT_AT = "x-codex-ws-stream-request-start-ms"
# A frame must not set a key, host or length header, or inject a line break. Servers refuse lines past 8 KB.
_HEADER_NAME = re.compile(r"x-(codex|openai)-[a-z0-9-]{1,64}|traceparent|tracestate")
_HEADER_VALUE = re.compile(r"[ -~]{0,8000}")
_QUOTA = re.compile(r"x-(.+)-primary-used-percent")


def as_over_http(body: Json, handshake: Mapping[str, str]) -> tuple[Json, dict[str, str]]:
    """Return the body and lower-case headers that Codex would have posted over HTTP.

    A WebSocket has headers only in its handshake, so Codex moves each turn's into `client_metadata`.
    """
    if not (metadata := body.get("client_metadata")):
        return body, dict(handshake)
    headers = {name: value for name, value in handshake.items() if name not in (LITE_HEADER, _TURN_STATE)}
    kept = {}
    for key, value in metadata.items():
        name = key.removeprefix(_HEADER_PREFIX).replace("_", "-")
        moves = (key.startswith(_HEADER_PREFIX) and _HEADER_NAME.fullmatch(name)) or key == _TURN_STATE
        if moves or key in _PER_TURN_HEADERS:
            headers.pop(name, None)
            if isinstance(value, str) and _HEADER_VALUE.fullmatch(value):
                headers[name] = value.strip()
        if not moves and key != _SENT_AT:
            kept[key] = value
    return {**body, "client_metadata": kept}, headers


def header_events(headers: Mapping[str, str]) -> list[Json]:
    """Return events for what Codex reads from HTTP headers: turn state, the model list's version and quota."""
    events: list[Json] = []
    for kind, names in (
        ("response.metadata", (_TURN_STATE, "openai-model", REASONING_INCLUDED)),
        ("codex.response.metadata", ("x-models-etag",)),
    ):
        if found := {name: headers[name] for name in names if name in headers}:
            events.append({"type": kind, "headers": found})
    for limit in (match[1] for match in map(_QUOTA.fullmatch, headers) if match):
        windows = {which: _window(headers, f"x-{limit}-{which}") for which in ("primary", "secondary")}
        event = {"type": "codex.rate_limits", "metered_limit_name": limit, "rate_limits": windows}
        events.append(event | {"credits": _credits(headers), "plan_type": headers.get("x-codex-plan-type")})
    return events


def _window(headers: Mapping[str, str], prefix: str) -> Json | None:
    fields = ("used_percent", "window_minutes", "reset_at")
    window = {name: json_or_none(headers.get(f"{prefix}-{name.replace('_', '-')}", "")) for name in fields}
    return window if any(window.values()) else None


def _credits(headers: Mapping[str, str]) -> Json | None:
    if "x-codex-credits-has-credits" not in headers:
        return None
    flags = {name: f"x-codex-credits-{name.replace('_', '-')}" for name in ("has_credits", "unlimited")}
    credits: Json = {name: headers.get(header, "").lower() in ("true", "1") for name, header in flags.items()}
    return credits | {"balance": headers.get("x-codex-credits-balance")}
