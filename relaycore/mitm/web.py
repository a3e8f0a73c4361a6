"""The relay inside mitmweb, and flows for it of turns that no dump holds."""

import logging
import zlib
from collections.abc import Callable
from pathlib import Path

import orjson
from mitmproxy import connection, ctx, exceptions, http, options
from mitmproxy.flow import Flow as Flow
from mitmproxy.tools.web.master import WebMaster

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import REDACTED
from relaycore.config.settings import Settings
from relaycore.core.dialects import DIALECTS
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.text import printable
from relaycore.debug.sources.exchange import Exchange, UnreadableSource
from relaycore.debug.tools.sent import SentRequest
from relaycore.mitm import dumps, internals, launch, screen
from relaycore.proxy.turn.ports import JSON

_COLUMNS = ["icon", "status", "time", "comment"]


class _SavedFlowLoader:
    """Shows saved flows. mitmproxy's own reader, `rfile`, prints tracebacks for a dump that is cut off."""

    def __init__(self, flows: list[Flow]) -> None:
        self._flows = flows

    async def running(self) -> None:
        for flow in self._flows:
            await ctx.master.load_flow(flow)
        self._flows.clear()

    def response(self, flow: http.HTTPFlow) -> None:
        if not flow.live:
            screen.show_saved_failure(flow)


def _shorten_cut_upload(record: logging.LogRecord) -> bool:
    """Replace the traceback that the page's File > Open logs for a dump that is cut off."""
    if record.exc_info and isinstance(record.exc_info[1], exceptions.FlowReadException):
        record.msg = "The dump is cut off or damaged. The flows before that point were read."
        record.args, record.exc_info = (), None
    return True


def serve(
    settings: Settings, modes: list[str], saved: list[Flow], on_ready: Callable[[list[launch.Listener], str], None]
) -> None:
    """Run mitmweb on saved flows, or as a relay if there are none. `on_ready` takes its listeners and its address."""

    def announce(listeners: list[launch.Listener], stop: Callable[[], None]) -> None:
        on_ready(listeners, internals.web_url())

    def master_of(chosen: options.Options) -> WebMaster:
        master = WebMaster(chosen)
        master.addons.add(_SavedFlowLoader(saved))
        # Replays run side by side, or one slow model would hold up all the others.
        chosen.update(server=not saved, web_columns=_COLUMNS, client_replay_concurrency=-1)
        return master

    logging.getLogger("tornado.application").addFilter(_shorten_cut_upload)
    launch.serve(settings, modes, announce, master_of)


def read_flows(path: Path, warn: Callable[[str], None]) -> list[Flow]:
    """Read a dump as far as it can be read. Raises a `SettingError` if that gives no flow."""
    flows: list[Flow] = []
    try:
        with path.open("rb") as file:
            flows.extend(dumps.read_flows(file))  # It keeps those that come before an error.
    except UnreadableSource as error:
        if not flows:
            raise SettingError(f"{path}: {error}.") from None
        warn(f"{path}: {error}. Flows read before that point: {len(flows)}.")
    return flows


def flow_of(exchange: Exchange, sent: SentRequest, channel: Channel | None) -> http.HTTPFlow:
    """Make a flow of a logged turn. `channel` is None if it is no longer in the settings."""
    url = (channel.url if channel else "http://channel.invalid") + DIALECTS[sent.target.profile.api].path
    flow = http.HTTPFlow(connection.Client(peername=("", 0), sockname=("", 0)), connection.Server(address=None))
    flow.request = http.Request.make("POST", url, sent.content, http.Headers(content_type=JSON, authorization=REDACTED))
    if exchange.thread:
        flow.request.headers["thread-id"] = exchange.thread
    if exchange.status:
        flow.response = http.Response.make(exchange.status, exchange.reply or exchange.answer)
    name = channel.name if channel else exchange.channel or ""
    notes = flow.metadata[dumps.KEY] = {"format": dumps.FORMAT, "turn": exchange.label, "owner": exchange.owner}
    notes |= dumps.notes_on(name, sent.target, sent.repaired, sent.changes)
    notes |= {"request": orjson.dumps(sent.client), "url": url, "checksums": [zlib.crc32(sent.content)]}
    if exchange.entry:
        screen.show_ended(flow, exchange.entry)
    else:
        flow.comment = printable(exchange.label, 300)
    return flow
