"""What the relay adds to a saved flow, and how saved flows are read back.

It is `flow.metadata["relaycore"]`, a dict of plain values. Users' scripts may rely on its keys:

- `format`, `turn`, `owner`: 2, the turn's id, and a hash of the client's credential.
- `request`: the client's body, if it was changed.
- `changes`: `[rule, index in the client's input, detail]` for each repair.
- `channel`, `kind`, `model`, `chatgpt`: where it went.
- `profile`: the resolved profile, lessons included, as JSON.
- `attempts`, `accepted_items`: each attempt's remedy, status and error; how many items had been accepted before.
- `upstream_status`, `upstream`: the upstream's own answer, even if the client hung up.
- `ending`, `error`: how the turn ended.

Older dumps of the same format lack these:

- `entry`: the turn's row in the journal, as JSON.
- `url`, `origin`: the upstream's address, and the hash of it with which signatures are marked.
- `repaired`: for Chat and Messages, the request in the Responses form.
- `checksums`, `edited`: the CRC-32s by which an edit is noticed, and whether one was sent.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO, TypeGuard

import orjson
from mitmproxy import exceptions, http, io
from mitmproxy.flow import Flow

from relaycore.core.repair import Change, Repaired, Target
from relaycore.core.wire.errors import ApiError, RelayError
from relaycore.core.wire.incremental import shared_length
from relaycore.core.wire.items import input_items, whole_characters
from relaycore.core.wire.limits import decode_body
from relaycore.debug.sources.exchange import FAILURE_CODES, Exchange, UnreadableSource
from relaycore.mitm.gate import is_turn
from relaycore.profiles.library import from_stored, stored_form
from relaycore.proxy.turn.turn import Turn
from relaycore.records.journal import JournalEntry

KEY = "relaycore"
FORMAT = 2
_ANSWER_KEYS = ("turn", "upstream_status", "upstream", "ending", "error", "attempts", "entry")


def holds_turn(flow: Flow | None) -> TypeGuard[http.HTTPFlow]:
    """Whether a flow is a Responses request, or one that the relay has sent in another protocol."""
    return isinstance(flow, http.HTTPFlow) and (KEY in flow.metadata or is_turn(flow.request))


def annotate_request(flow: http.HTTPFlow, turn: Turn, shown: http.Request) -> None:
    """Add the notes from which a flow can be replayed. `shown` is its request before any edit made since sending."""
    notes: dict[str, Any] = {"format": FORMAT, "turn": turn.id, "owner": turn.owner}
    if attempt := turn.attempt:
        plan = attempt.plan
        notes |= notes_on(plan.destination.channel.name, plan.target, plan.repaired, plan.changes)
        if last := plan.cache.recall.last:
            notes["accepted_items"] = shared_length(input_items(last.request), input_items(plan.request.body))
        notes |= {"url": attempt.post.url.partition("?")[0], "edited": turn.is_edited}
        content = plain_body(shown)
        # A saved flow has the redacted body, and a shown one the plain body.
        notes["checksums"] = [zlib.crc32(one) for one in (content, turn.redactor(content))]
        if plan.content is not None or turn.is_edited:
            given = decode_body(turn.incoming.content, turn.incoming.encoding)
            notes["request"] = given or orjson.dumps(plan.request.body)
    flow.metadata[KEY] = notes


def annotate_answer(flow: http.HTTPFlow, turn: Turn, entry: JournalEntry, sent: list[bytes]) -> None:
    """Add how the turn ended to the notes on its request. `sent` is what the client got."""
    attempt, notes = turn.attempt, flow.metadata[KEY]
    notes["upstream_status"], notes["upstream"] = (attempt.status, b"".join(attempt.received)) if attempt else (0, b"")
    notes |= {"ending": entry.ending, "error": entry.error, "attempts": entry.attempts}
    notes["entry"] = whole_characters(json.dumps(vars(entry), ensure_ascii=False))
    if flow.response and sent and (flow.response.stream or not flow.response.raw_content):
        flow.response.raw_content = b"".join(sent)


def forget_answer(notes: dict[str, Any]) -> None:
    for name in _ANSWER_KEYS:
        notes.pop(name, None)


def notes_on(channel: str, target: Target, repaired: Repaired, changes: list[Change]) -> dict[str, Any]:
    notes = {"channel": channel, "model": target.model, "origin": target.origin, **stored_form(target.profile)}
    notes["changes"] = [[change.rule.name, change.position, change.detail] for change in changes]
    return notes if target.profile.api == "responses" else notes | {"repaired": repaired.content}


def rewind(flow: http.HTTPFlow) -> str | None:
    """Give a saved flow its client's request back, so that it is not repaired twice. Returns its owner."""
    notes = flow.metadata.pop(KEY, {})
    if "request" in notes:
        set_body(flow.request, notes["request"])
    owner: str | None = notes.get("owner")
    return owner


def set_body(message: http.Message, content: bytes) -> None:
    for name in ("content-encoding", "transfer-encoding"):
        message.headers.pop(name, None)
    message.content = content


def plain_body(message: http.Message) -> bytes:
    with suppress(RelayError):
        return decode_body(message.raw_content or b"", message.headers.get("content-encoding", ""))
    return message.raw_content or b""


def exchange_of(flow: http.HTTPFlow, label: str) -> Exchange:
    notes = flow.metadata.get(KEY, {})
    if notes.get("format", FORMAT) > FORMAT:
        raise UnreadableSource("it was written by a newer release of relaycore")
    sent, response = plain_body(flow.request), flow.response
    reply = plain_body(response) if response else b""
    exchange = Exchange(
        label=notes.get("turn", label),
        request=notes.get("request", sent),
        headers={name.lower(): value for name, value in flow.request.headers.items()},
        url=flow.request.url,
        status=notes.get("upstream_status") or (response.status_code if response else 0),
        answer=notes.get("upstream") or reply,
        reply=reply,
        failure=_failure(flow, notes),
        attempts=notes.get("attempts", []),
        accepted_items=notes.get("accepted_items"),
        owner=notes.get("owner", ""),
        entry=JournalEntry.of(json.loads(notes["entry"])) if "entry" in notes else None,
    )
    if "channel" in notes:
        exchange.channel, exchange.sent, exchange.repaired = notes["channel"], sent, notes.get("repaired")
        exchange.target = replace(Target.of(from_stored(notes), notes["model"]), origin=notes.get("origin", ""))
        exchange.changes = [(rule, position, detail) for rule, position, detail in notes.get("changes", ())]
    return exchange


def _failure(flow: http.HTTPFlow, notes: dict[str, Any]) -> ApiError | None:
    if code := FAILURE_CODES.get(notes.get("ending", "")):
        return ApiError(code, notes["error"])
    return ApiError("interrupted", flow.error.msg) if flow.error and not notes and not flow.response else None


def read_flows(file: BinaryIO) -> Iterator[Flow]:
    """List the flows in a dump. Raises `UnreadableSource` where it is cut off or damaged."""
    with _as_unreadable():
        yield from io.FlowReader(file).stream()


def read_dump(file: BinaryIO) -> Iterator[Exchange]:
    """List the Responses requests in a dump. Raises `UnreadableSource` where it is cut off or damaged."""
    with _as_unreadable():
        for number, flow in enumerate(read_flows(file), 1):
            if holds_turn(flow):
                yield exchange_of(flow, f"flow {number}")


@contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except (exceptions.FlowReadException, ValueError, LookupError, TypeError, AssertionError, MemoryError) as error:
        raise UnreadableSource("the dump is cut off or damaged") from error
