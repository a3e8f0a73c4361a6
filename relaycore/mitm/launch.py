"""Run the relay in a mitmproxy of its own, with the given settings and no others."""

import asyncio
import logging
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from mitmproxy import certs, ctx, options
from mitmproxy.master import Master
from mitmproxy.proxy.mode_servers import ReverseInstance
from mitmproxy.proxy.mode_specs import ProxyMode
from mitmproxy.tools.dump import DumpMaster

from relaycore.config.routing.routes import NO_TARGET
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import SettingError
from relaycore.files import make_private_folder
from relaycore.mitm import internals
from relaycore.mitm.addon import Relay
from relaycore.mitm.options import typed_options, update

DEFAULT_PORT = 8787

type Listener = tuple[str, str, int]
"""A mode's name, and the host and port on which it listens."""
type OnReady = Callable[[list[Listener], Callable[[], None]], None]
"""Takes the listeners, and a function that stops the relay from any thread."""


def check_options(settings: Settings) -> dict[str, Any]:
    """Return mitmproxy's own options among the settings, with their types checked."""
    return internals.with_default_options(lambda known: typed_options(known, settings))


def certificate_folder(settings: Settings) -> Path:
    given = settings.mitmproxy.get("confdir")
    return Path(given[-1] if isinstance(given, list) else given).expanduser() if given else settings.home / "mitmproxy"


def modes_of(settings: Settings, port: int | None = None) -> list[str]:
    if port is None and (given := settings.mitmproxy.get("mode")):
        return [given] if isinstance(given, str) else list(given)
    if port is None and "listen_port" in settings.mitmproxy:
        return [f"reverse:{NO_TARGET}"]
    return [f"reverse:{NO_TARGET}@{DEFAULT_PORT if port is None else port}"]


def listeners_of(settings: Settings, port: int | None = None) -> list[Listener]:
    """Return where `serve` would listen."""
    given = check_options(settings)
    try:
        modes = [ProxyMode.parse(mode) for mode in modes_of(settings, port)]
    except ValueError as error:
        raise SettingError(f"mode: {error}") from None
    host, usual_port = given.get("listen_host", "127.0.0.1"), given.get("listen_port")
    return [(mode.type_name, mode.listen_host(host), mode.listen_port(usual_port) or 0) for mode in modes]


def serve(
    settings: Settings,
    where: list[str] | socket.socket,
    on_ready: OnReady,
    master_of: Callable[[options.Options], Master] = lambda chosen: DumpMaster(chosen, with_dumper=False),
) -> None:
    """Run the relay until it is stopped, or gets SIGINT or SIGTERM. `where` is modes, or a listening socket."""
    modes, given = ([], where) if isinstance(where, socket.socket) else (where, None)

    async def run(certificates: Path) -> None:
        master, relay = master_of(options.Options(confdir=str(certificates))), Relay(settings)
        master.addons.register(relay)
        # Where a script would stand: before the addons that replay and save.
        master.addons.chain.insert(master.addons.chain.index(master.addons.get("scriptloader")), relay)
        master.addons.add(_ReadyNotifier(on_ready, given))
        update(typed_options(master.options, settings) | {"mode": modes})
        for number in (signal.SIGINT, signal.SIGTERM):
            if sys.platform == "win32":
                signal.signal(number, lambda *_: master.shutdown())
            else:  # Unlike `signal.signal`, this wakes an idle loop whichever thread the signal lands on.
                asyncio.get_running_loop().add_signal_handler(number, master.shutdown)
        await master.run()

    for name in ("relaycore", "storage"):
        logging.getLogger(name).setLevel(logging.INFO)
    with _usable_certificate_folder(settings) as folder:
        # Windows' usual loop ties a socket to its process for good, and a restarted relay could not take it over.
        asyncio.run(run(folder), loop_factory=asyncio.SelectorEventLoop if given else None)


@contextmanager
def _usable_certificate_folder(settings: Settings) -> Iterator[Path]:
    """Yield a folder for mitmproxy's certificates. Create it atomically, or a full disk would leave it broken."""
    folder = certificate_folder(settings)
    if folder.exists() or "key_size" in settings.mitmproxy:
        yield folder
        return
    with suppress(OSError):  # Unless another relay has just made them, temporary ones are used.
        make_private_folder(folder.parent)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            certs.CertStore.from_store(Path(scratch, "new"), options.CONF_BASENAME, options.KEY_SIZE)
            Path(scratch, "new").rename(folder)
    with nullcontext(folder) if folder.exists() else tempfile.TemporaryDirectory(prefix="relaycore-") as usable:
        yield Path(usable)


class _ReadyNotifier:
    """An addon that calls `on_ready` once mitmproxy runs, and serves the `given` socket, if any."""

    def __init__(self, on_ready: OnReady, given: socket.socket | None) -> None:
        self._on_ready, self._given = on_ready, given

    async def running(self) -> None:
        if ctx.master.addons.get("errorcheck").logger.has_errored:
            return
        proxyserver = ctx.master.addons.get("proxyserver")
        if self._given:
            host, port = self._given.getsockname()
            self._on_ready([("reverse", host, port)], ctx.master.shutdown)
            instance = ReverseInstance.make(f"reverse:{NO_TARGET}", proxyserver)
            self._server = await asyncio.start_server(instance.handle_stream, sock=self._given)
        else:
            listening = [one for one in proxyserver.servers if one.listen_addrs]
            self._on_ready([(one.mode.type_name, *one.listen_addrs[0][:2]) for one in listening], ctx.master.shutdown)
