"""The addon's life: options, start-up, housekeeping and shut-down. Its flows are handled in `flows`."""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path

from mitmproxy import contentviews, ctx, exceptions
from mitmproxy.addonmanager import Loader

from relaycore.codex.upkeep import CatalogKeeper
from relaycore.mitm import memory, options, output
from relaycore.mitm.flows import Flows
from relaycore.mitm.probe import Probe
from relaycore.mitm.recorder import TurnRecorder
from relaycore.mitm.service import Service
from relaycore.mitm.view import ConversationView
from relaycore.routing.providers import ProviderBook
from relaycore.sources.codex_home import home_holding
from relaycore.sources.threads import list_threads
from relaycore.turn import Engine
from relaycore.wire.errors import SettingError

logger = logging.getLogger("relaycore")

_HOUSEKEEPING_SECONDS = 600
_CATALOG_SECONDS = 5


class Relay:
    def __init__(self) -> None:
        self.flows = Flows()
        self.addons = [self.flows, Probe(lambda: self.flows.service.engine if self.flows.service else None)]
        self._problem = ""
        self._housekeeping: asyncio.Task[None] | None = None

    def load(self, loader: Loader) -> None:
        # mitmproxy has many ways to write a dump, and all of them follow the umask.
        os.umask(0o077)
        output.survive_failed_writes()
        options.declare(loader)
        contentviews.add(ConversationView())

    def configure(self, updated: set[str]) -> None:
        if not any(name.startswith("relay_") or name == "stream_large_bodies" for name in updated):
            return
        try:
            self._apply_settings()
        except SettingError as error:
            if self._housekeeping:
                raise exceptions.OptionsError(str(error)) from None
            self._problem = str(error)  # At start, an OptionsError would come with a traceback.

    def running(self) -> None:
        if self._problem:
            logger.error("relaycore: %s", self._problem)
            return
        for name, reason in options.harmful_options(
            {name: option.current() for name, option in ctx.options.items()}
        ).items():
            logger.warning("relaycore: the option %s is set: %s", name, reason)
        # Save may have opened its file before the umask was set.
        if (dump := ctx.master.addons.get("save").current_path) and Path(dump).is_file():
            with suppress(OSError):
                Path(dump).chmod(0o600)
        memory.tune()
        self._housekeeping = asyncio.create_task(self._keep_house())

    def done(self) -> None:
        if self._housekeeping:
            self._housekeeping.cancel()
        self.flows.shut_down()
        self._log_status()
        if self.flows.service:
            self.flows.service.close()

    def _apply_settings(self) -> None:
        settings = options.current_settings()
        token = os.environ.get(settings["relay_token_env"], "").strip()
        if settings["relay_token_env"] and not token:
            raise SettingError("relay_token_env must name a variable that is set")
        self._problem, self.flows.gate.token = "", token
        engine = Engine(settings, os.environ)
        settings.router.serve_providers(ProviderBook(settings.home, os.environ), engine.keys.has_key)
        engine.affinity.saved_model = _saved_model
        self.flows.replace_service(Service(engine, TurnRecorder(settings)))

    async def _keep_house(self) -> None:
        await options.move_listeners_to_loopback()
        while service := self.flows.service:
            service.engine.history.clean_up()
            service.recorder.clean_up()
            ports = [address[1] for address in ctx.master.addons.get("proxyserver").listen_addrs()]
            catalogs = CatalogKeeper(service.engine.settings.home, service.engine.router, ports)
            for _ in range(_HOUSEKEEPING_SECONDS // _CATALOG_SECONDS):
                await asyncio.to_thread(catalogs.refresh)
                await asyncio.sleep(_CATALOG_SECONDS)
            self._log_status()

    def _log_status(self) -> None:
        if self.flows.service and (log := self.flows.service.engine.history.log):
            logger.info("session log: %s", log.status_line())


def _saved_model(rollout: str, thread: str) -> str:
    with suppress(OSError, ValueError):
        if home := home_holding(Path(rollout)):
            return next((found.model for found in list_threads(home, [thread])), "")
    return ""
