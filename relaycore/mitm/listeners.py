"""mitmproxy opens its ports a moment before it loads a script, and so before the settings can say where."""

import logging
import sys

from mitmproxy import ctx
from mitmproxy.proxy.mode_specs import ProxyMode

_LOGGERS = [logging.getLogger(name) for name in ("mitmproxy.addons.proxyserver", "mitmproxy.proxy.mode_servers")]


class Listeners:
    """Make it before the options change."""

    def __init__(self) -> None:
        self._proxyserver = ctx.master.addons.get("proxyserver")
        self._opened = _wanted() if self._proxyserver.servers else None
        self._are_misplaced = False

    def check(self) -> None:
        self._are_misplaced = self._opened not in (None, _wanted())
        if self._are_misplaced:
            # The first ports are not worth a line, and an error that one is taken would end mitmproxy.
            for logger in _LOGGERS:
                logger.addFilter(_nothing)

    async def move(self) -> None:
        if not self._are_misplaced:
            return
        await self._proxyserver.servers.update([])
        for logger in _LOGGERS:
            logger.removeFilter(_nothing)
        if not await self._proxyserver.setup_servers():
            sys.exit(1)  # It has said why.


def _wanted() -> list[tuple[str, str, int | None]]:
    host, port = ctx.options.listen_host, ctx.options.listen_port
    modes = map(ProxyMode.parse, ctx.options.mode)
    return [(mode.full_spec, mode.listen_host(host), mode.listen_port(port)) for mode in modes]


def _nothing(record: logging.LogRecord) -> bool:
    return False
