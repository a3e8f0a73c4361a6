"""What mitmproxy and mitmweb show of a turn: the comment and mark in its row, and a view of its content."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from mitmproxy import contentviews, http
from rich.cells import cell_len

from relaycore.core.answer.reader import read_saved
from relaycore.core.wire.errors import read_error
from relaycore.core.wire.items import json_or_none
from relaycore.core.wire.text import printable
from relaycore.debug.sources.exchange import UnreadableSource
from relaycore.debug.tools.transcript import StyledLine, item_lines, lines_of, request_lines
from relaycore.mitm import dumps
from relaycore.mitm.dumps import KEY
from relaycore.mitm.replays import differs_from_sent, is_edited
from relaycore.records.journal import JournalEntry

# mitmweb cuts a comment short and shows a failed stream as a green 200, so the state comes first.
_FAILED, _PENDING, _EDITED = "❌ FAILED ", "pending: ", "edited since this answer: "
_NO_ANSWER = "no answer yet"
_MARK = ":x:"
_WIDTH = 76
"""mitmweb does not wrap lines, and this many columns fit its pane in a window 1,400 pixels wide."""


def show_pending(flow: http.HTTPFlow, route: str) -> None:
    _show(flow, _PENDING + route)


def show_ended(flow: http.HTTPFlow, entry: JournalEntry) -> None:
    answered_by = f"answered by {entry.answered_by}" if entry.answered_by else ""
    _show(flow, " ".join(filter(None, (entry.line(), answered_by, entry.error))), entry.failed)


def show_saved_failure(flow: http.HTTPFlow) -> None:
    """Mark a saved turn that failed, whichever release or program saved it."""
    if flow.comment.startswith((_FAILED, _EDITED)) or not dumps.holds_turn(flow):
        return
    with suppress(UnreadableSource, ValueError, LookupError, TypeError):
        exchange = dumps.exchange_of(flow, "")
        if exchange.entry and not exchange.entry.failed:
            return
        if error := exchange.recorded_error():
            flow.comment, flow.marked = _FAILED + (flow.comment or printable(error.message, 300)), flow.marked or _MARK


def refresh_row(flow: http.HTTPFlow) -> bool:
    """Correct the row of a flow that was queued, copied, edited or reverted. Return whether it has changed."""
    if KEY not in flow.metadata:
        return False
    before = flow.comment
    if not (flow.response or flow.error) and (flow.is_replay or before.startswith(_PENDING)):
        dumps.forget_answer(flow.metadata[KEY])
        _show(flow, _NO_ANSWER)
    elif before.startswith(_PENDING):
        _show(flow, "copied before its answer had ended")
    elif flow.response and before == _NO_ANSWER:
        flow.comment = ""
    elif flow.response:
        flow.comment = (_EDITED if differs_from_sent(flow) else "") + before.removeprefix(_EDITED)
    return flow.comment != before


def _show(flow: http.HTTPFlow, text: str, has_failed: bool = False) -> None:
    flow.comment = printable((_FAILED if has_failed else "") + text, 300)
    if has_failed or flow.marked == _MARK:
        flow.marked = _MARK if has_failed else ""


class ConversationView(contentviews.Contentview):
    """Shows a request as a conversation, and a stream as its items."""

    name = "Relaycore"
    syntax_highlight = "yaml"

    def prettify(self, data: bytes, metadata: contentviews.Metadata) -> str:
        if not isinstance(flow := metadata.flow, http.HTTPFlow):
            raise ValueError("not an HTTP flow")
        if not isinstance(response := metadata.http_message, http.Response):
            return _request(data, flow)
        title = ["# This answers the request as it was before your edit."] if differs_from_sent(flow) else []
        return _text(title, _answer(data, response.status_code, flow.live))

    def render_priority(self, data: bytes, metadata: contentviews.Metadata) -> float:
        return 2 if dumps.holds_turn(metadata.flow) else 0


def _request(data: bytes, flow: http.HTTPFlow) -> str:
    """Show what a replay would start from: the client's request with its repairs marked, or else the edit."""
    notes, repairs = flow.metadata.get(KEY, {}), defaultdict(list)
    if "request" in notes and not is_edited(flow):
        data, title = notes["request"], "# The client's request. The JSON view and the editor have it as it was sent."
        for rule, position, *_ in notes.get("changes", ()):
            repairs[position].append(f"repaired: {rule}")
    else:
        title = "# Edited; a replay sends it as it stands." if is_edited(flow) else "# The request as it was sent."
    if not isinstance(body := json_or_none(data), dict):
        raise ValueError("not a JSON object")
    return _text([title], request_lines(body, repairs, None))


def _answer(data: bytes, status: int, is_live: bool) -> Iterator[StyledLine]:
    document = json_or_none(data)
    if status >= 300 or (isinstance(document, dict) and "output" not in document):
        yield StyledLine("note", f"status: {status}")
        yield from _error((document and read_error(data).message) or data.decode(errors="replace").strip())
    elif not data:
        yield StyledLine("note", "# The answer is still coming." if is_live else "# No answer was kept.")
    else:
        answer = read_saved(data).answer
        yield StyledLine("note", f"ending: {answer.ending}")
        yield StyledLine("note", "tokens: {} in, {} cached, {} out".format(*answer.tokens()))
        if answer.error:
            yield from _error(answer.error.message)
        yield from item_lines("output", answer.items, {}, None)


def _error(message: str) -> Iterator[StyledLine]:
    yield StyledLine("heading", "error")
    yield StyledLine("text", "\n".join(f"    {line}" for line in lines_of(message)))


def _text(opening: list[str], lines: Iterable[StyledLine]) -> str:
    shown = list(opening)
    for kind, text in lines:
        if kind == "text":
            shown += [piece for line in text.split("\n") for piece in _wrapped(line)]
        else:
            shown.append(f"{text}: |" if kind == "heading" else text)
    return "\n".join(shown) + "\n"


def _wrapped(line: str) -> Iterator[str]:
    """Break a line at spaces, or anywhere if it has none. `textwrap` miscounts Chinese, and is slow for megabytes."""
    start = len(line) - len(line.lstrip(" "))
    indent = " " * min(start, _WIDTH // 2)
    start, room = len(indent), _WIDTH - len(indent)
    while True:
        piece = line[start : start + room]
        while not piece.isascii() and (excess := cell_len(piece) - room) > 0:
            piece = piece[: -((excess + 1) // 2)]
        if start + len(piece) >= len(line):
            yield indent + piece
            return
        piece = piece[: piece.rfind(" ", len(piece) // 2) + 1] or piece
        yield indent + piece
        start += len(piece)
