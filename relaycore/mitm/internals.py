"""What the relay needs of mitmproxy's built-in addons and option store, none of which is a public interface."""

import asyncio
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TextIO

from mitmproxy import ctx, flow, hooks, http, options, optmanager
from mitmproxy.proxy.mode_specs import ProxyMode
from mitmproxy.tools.dump import DumpMaster

from relaycore.core.wire.errors import FOR_THE_USER

logger = logging.getLogger("relaycore")

_SERVER_LOGGERS = [logging.getLogger(name) for name in ("mitmproxy.addons.proxyserver", "mitmproxy.proxy.mode_servers")]


def is_on_screen() -> bool:
    """Whether this is mitmweb or mitmproxy, which can show a flow at any moment."""
    return ctx.master.addons.get("view") is not None


def redraw(changed: flow.Flow) -> None:
    ctx.master.addons.trigger(hooks.UpdateHook([changed]))


def watch_screen(on_change: Callable[[flow.Flow], None]) -> None:
    """Have each flow reported that is added, changed or deleted on screen. mitmweb's buttons fire no hook."""
    if (view := ctx.master.addons.get("view")) is not None:
        for signal in (view.sig_view_add, view.sig_view_update, view.sig_store_remove):
            signal.connect(on_change)


def web_url() -> str:
    return str(ctx.master.addons.get("webauth").web_url)


def own_ports() -> list[int]:
    return [address[1] for address in ctx.master.addons.get("proxyserver").listen_addrs()]


def dump_path() -> str | None:
    """Return the file to which flows are being saved."""
    path: str | None = ctx.master.addons.get("save").current_path
    return path


def har_flows() -> list[flow.Flow]:
    """Return the flows that will be written to a HAR file at exit."""
    return list(ctx.master.addons.get("savehar").flows)


def recorded_flows() -> Iterator[http.HTTPFlow]:
    """List the flows from which a server replay answers."""
    for flows in ctx.master.addons.get("serverplayback").flowmap.values():
        yield from flows


def is_option_given(name: str) -> bool:
    """Whether an option was set. `has_changed` misses one that is set to its default to overrule the file."""
    return ctx.options._options[name].value is not optmanager.unset


def option_type(known: options.Options, name: str) -> Any:
    return known._options[name].typespec


def with_default_options[T](work: Callable[[options.Options], T]) -> T:
    """Call `work` with the options of a mitmdump that never runs. They are `ctx.options` meanwhile."""

    async def run() -> T:
        master = DumpMaster(options.Options(), with_termlog=False, with_dumper=False)
        try:
            return work(master.options)
        finally:
            master.addons.get("errorcheck").finish()
            await master.done()  # Its log handler would raise once this loop is closed.

    return asyncio.run(run())


def survive_failed_writes(old_stdout: TextIO) -> None:
    """Keep a full disk from ending mitmproxy, whose addons took their streams before the relay was loaded."""
    addons = ctx.master.addons
    for holder, name in ((getattr(addons.get("termlog"), "logger", None), "file"), (addons.get("dumper"), "outfp")):
        if getattr(holder, name, None) is old_stdout:
            setattr(holder, name, sys.stdout)
    if (save := addons.get("save")) and "save_flow" not in vars(save):
        save.save_flow = partial(_save_or_stop_saving, save.save_flow)


def _save_or_stop_saving(save_flow: Callable[[flow.Flow], None], saved: flow.Flow) -> None:
    try:
        save_flow(saved)
    except SystemExit:
        # Stop saving: after a half-written flow, the rest of the dump would be unreadable.
        save = ctx.master.addons.get("save")
        stream, save.stream = save.stream, None
        save.active_flows.clear()
        with suppress(OSError, AttributeError):
            stream.fo.close()
        logger.warning("warning: the dump cannot be written, so no more flows are saved", extra=FOR_THE_USER)


class ListenerMover:
    """Moves the ports that mitmproxy opened before it loaded the script. Make it before the options change."""

    def __init__(self) -> None:
        self._proxyserver = ctx.master.addons.get("proxyserver")
        self._opened = _listen_addresses() if self._proxyserver.servers else None
        self._are_misplaced = False

    def check(self) -> None:
        self._are_misplaced = self._opened not in (None, _listen_addresses())
        if self._are_misplaced:
            # Drop log lines about the old ports: they are noise, and a "port in use" error would end mitmproxy.
            for logger in _SERVER_LOGGERS:
                logger.addFilter(_drop_record)

    async def move(self) -> None:
        if not self._are_misplaced:
            return
        await self._proxyserver.servers.update([])
        for logger in _SERVER_LOGGERS:
            logger.removeFilter(_drop_record)
        if not await self._proxyserver.setup_servers():
            sys.exit(1)  # mitmproxy has already logged the reason.


def _listen_addresses() -> list[tuple[str, str, int | None]]:
    host, port = ctx.options.listen_host, ctx.options.listen_port
    modes = map(ProxyMode.parse, ctx.options.mode)
    return [(mode.full_spec, mode.listen_host(host), mode.listen_port(port)) for mode in modes]


def _drop_record(record: logging.LogRecord) -> bool:
    return False
