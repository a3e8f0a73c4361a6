"""The addon's life: options, start-up, housekeeping and shut-down."""

import asyncio
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from mitmproxy import contentviews, ctx, exceptions
from mitmproxy.addonmanager import Loader

from relaycore.codex.catalog import CatalogUpdater
from relaycore.config.models import RoutedModels
from relaycore.config.routing.environment import relay_environment
from relaycore.config.settings import Settings, load_settings
from relaycore.core.wire.errors import SettingError
from relaycore.mitm import internals, options, process
from relaycore.mitm.flows import Flows
from relaycore.mitm.reload import Reloader, Runtime
from relaycore.mitm.screen import ConversationView

logger = logging.getLogger("relaycore")

_HOUSEKEEPING_SECONDS = 600
_CATALOG_SECONDS = 5


class Relay:
    """The addon that users load. It puts the settings in force, and its own `addons` handle the flows."""

    def __init__(self, started_with: Settings | None = None) -> None:
        """`started_with` has the settings that a command has loaded. Without it, the usual mitm.conf is read."""
        self._reloader = Reloader(self._apply_settings)
        self.flows = Flows(self._reloader)
        self.addons = [self._reloader, self.flows]
        self._arguments = started_with.arguments if started_with else (None, ())
        self._problem = ""
        self._listeners: internals.ListenerMover | None = None
        self._housekeeping: asyncio.Task[None] | None = None

    def load(self, loader: Loader) -> None:
        # mitmproxy has many ways to write a dump, and all of them follow the umask.
        os.umask(0o077)
        old_stdout = sys.stdout
        process.survive_failed_prints()
        internals.survive_failed_writes(old_stdout)
        options.declare(loader)
        contentviews.add(ConversationView())

    def configure(self, updated: set[str]) -> None:
        if not self._listeners:
            self._start()
        elif self.flows.runtime and any(name.startswith("relay_") or name == "stream_large_bodies" for name in updated):
            try:
                self._apply_settings()
            except SettingError as error:
                raise exceptions.OptionsError(str(error)) from None

    def running(self) -> None:
        if self._problem:
            logger.error("relaycore: %s", self._problem)
            return
        current = {name: option.current() for name, option in ctx.options.items()}
        for name, reason in options.harmful_options(current).items():
            logger.warning("relaycore: the option %s is set: %s", name, reason)
        # Save may have opened its file before the umask was set.
        if (dump := internals.dump_path()) and Path(dump).is_file():
            with suppress(OSError):
                Path(dump).chmod(0o600)
        process.tune_memory()
        self._housekeeping = asyncio.create_task(self._keep_house())

    def done(self) -> None:
        if self._housekeeping:
            self._housekeeping.cancel()
        self.flows.shut_down()
        if self.flows.runtime:
            self.flows.runtime.close()

    def _start(self) -> None:
        self._listeners = internals.ListenerMover()
        try:
            self._reloader.watch(self._apply_settings())
        except SettingError as error:
            self._problem = str(error)  # Raising an OptionsError at start-up would print a traceback.
        self._listeners.check()

    def _apply_settings(self) -> Settings:
        settings, earlier = load_settings(*self._arguments, options.given_to_relay()), self.flows.runtime
        for_mitmproxy = options.typed_options(ctx.options, settings)
        if not earlier:
            options.fill_in(for_mitmproxy)
        if ctx.options.stream_large_bodies or for_mitmproxy.get("stream_large_bodies"):
            raise SettingError(f"unset stream_large_bodies: {options.HARMFUL['stream_large_bodies']}")
        environment = relay_environment()
        token = environment.get(settings.options.token_env, "").strip()
        if settings.options.token_env and not token:
            raise SettingError("relay_token_env must name a variable that is set")
        runtime = Runtime(settings, environment, earlier)
        self.flows.gate.token = token
        self.flows.replace_runtime(runtime)
        return settings

    async def _keep_house(self) -> None:
        if self._listeners:
            await self._listeners.move()
        while runtime := self.flows.runtime:
            runtime.clean_up()
            catalogs = CatalogUpdater(runtime.settings.home, RoutedModels.of(runtime.settings), internals.own_ports())
            for _ in range(_HOUSEKEEPING_SECONDS // _CATALOG_SECONDS):
                await asyncio.to_thread(catalogs.refresh)
                await asyncio.sleep(_CATALOG_SECONDS)
                await self._reloader.refresh()
                if runtime is not self.flows.runtime:
                    break
            else:
                runtime.log_status()
