"""The addon's life: options, start-up, housekeeping and shut-down, and two small addons beside `Flows`."""

import asyncio
import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from cachetools import LRUCache
from mitmproxy import contentviews, ctx, exceptions, http, tls
from mitmproxy.addonmanager import Loader

from relaycore.config.models import RoutedModels
from relaycore.config.routing.environment import relay_environment
from relaycore.config.routing.providers import ProviderRegistry
from relaycore.config.settings import Settings, load_settings
from relaycore.core.wire.errors import FOR_THE_USER, SettingError
from relaycore.core.wire.text import printable
from relaycore.debug.sources.rollout_files import home_holding
from relaycore.debug.sources.threads import list_threads
from relaycore.mitm import gate, internals, options, process
from relaycore.mitm.flows import Flows
from relaycore.mitm.recorder import Service, TurnRecorder
from relaycore.mitm.reload import Reloader
from relaycore.mitm.view import ConversationView
from relaycore.proxy.turn import Engine
from relaycore.setup.codex.catalog import CatalogUpdater

logger = logging.getLogger("relaycore")

_HOUSEKEEPING_SECONDS = 600
_CATALOG_SECONDS = 5


class Relay:
    def __init__(self, started_with: Settings | None = None) -> None:
        """As a script it reads the usual mitm.conf. A command gives the settings that it has read."""
        self.flows = Flows()
        self._reloader = Reloader(self._apply_settings)
        self.addons = [
            self._reloader,
            self.flows,
            UncoveredHosts(self._engine),
            StatusProbe(self._engine, self._reloader),
        ]
        self._arguments = started_with.arguments if started_with else (None, ())
        self._problem = ""
        self._listeners: internals.Listeners | None = None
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
        elif self.flows.service and any(name.startswith("relay_") or name == "stream_large_bodies" for name in updated):
            try:
                self._apply_settings()
            except SettingError as error:
                raise exceptions.OptionsError(str(error)) from None

    def running(self) -> None:
        if self._problem:
            logger.error("relaycore: %s", self._problem)
            return
        for name, reason in options.harmful_options(
            {name: option.current() for name, option in ctx.options.items()}
        ).items():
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
        self._log_status()
        if self.flows.service:
            self.flows.service.engine.threads.route_guard.close()
            self.flows.service.close()

    def _engine(self) -> Engine | None:
        return self.flows.service.engine if self.flows.service else None

    def _start(self) -> None:
        self._listeners = internals.Listeners()
        try:
            self._reloader.watch(self._apply_settings())
        except SettingError as error:
            self._problem = str(error)  # At start, an OptionsError would come with a traceback.
        self._listeners.check()

    def _apply_settings(self) -> Settings:
        settings, earlier = load_settings(*self._arguments, options.given_to_relay()), self._engine()
        for_mitmproxy = options.typed_options(ctx.options, settings)
        if not earlier:
            options.fill_in(for_mitmproxy)
        if ctx.options.stream_large_bodies or for_mitmproxy.get("stream_large_bodies"):
            raise SettingError(f"unset stream_large_bodies: {options.HARMFUL['stream_large_bodies']}")
        environment = relay_environment()
        token = environment.get(settings.options.token_env, "").strip()
        if settings.options.token_env and not token:
            raise SettingError("relay_token_env must name a variable that is set")
        engine = Engine(settings, environment, earlier)
        settings.router.serve_providers(ProviderRegistry(settings.home, environment), engine.keys.has_key)
        engine.threads.affinity.saved_model = _saved_model
        self.flows.gate.token = token
        self.flows.replace_service(Service(engine, TurnRecorder(settings)))
        if earlier:
            earlier.successor = engine
        return settings

    async def _keep_house(self) -> None:
        if self._listeners:
            await self._listeners.move()
        while service := self.flows.service:
            service.engine.history.clean_up()
            service.recorder.clean_up()
            ports = internals.own_ports()
            catalogs = CatalogUpdater(service.engine.settings.home, RoutedModels.of(service.engine.settings), ports)
            for _ in range(_HOUSEKEEPING_SECONDS // _CATALOG_SECONDS):
                await asyncio.to_thread(catalogs.refresh)
                await asyncio.sleep(_CATALOG_SECONDS)
                await self._reloader.refresh()
                if service is not self.flows.service:
                    break
            else:
                self._log_status()

    def _log_status(self) -> None:
        if self.flows.service and (log := self.flows.service.engine.history.log):
            logger.info("session log: %s", log.status_line())


def _saved_model(rollout: str, thread: str) -> str:
    with suppress(OSError, ValueError):
        if home := home_holding(Path(rollout)):
            return next((found.model for found in list_threads(home, [thread])), "")
    return ""


class StatusProbe:
    """Tells `install`, `status` and `doctor` which relay this is, and what is wrong with it."""

    def __init__(self, engine: Callable[[], Engine | None], reloader: Reloader) -> None:
        self._engine, self._reloader = engine, reloader

    def request(self, flow: http.HTTPFlow) -> None:
        if flow.live and gate.is_probe(flow) and (engine := self._engine()):
            channels = engine.router.channels.values()
            keyless = {one.name: one.key_source for one in channels if one.key_source and not engine.keys.has_key(one)}
            about = {
                "pid": os.getpid(),
                "home": str(engine.settings.home),
                "missing_keys": keyless,
                "settings_problem": engine.keys.redactor().text(self._reloader.problem),
                "needs_restart": self._reloader.needs_restart,
            }
            flow.response = http.Response.make(200, json.dumps(about), {"content-type": "application/json"})


class UncoveredHosts:
    """Warns once for each host whose turns pass the relay by in regular mode. It runs after `Flows`."""

    def __init__(self, engine: Callable[[], Engine | None]) -> None:
        self._engine = engine
        self._seen: LRUCache[tuple[str, int], bool] = LRUCache(4096)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        request = flow.request
        if gate.is_reverse(flow.client_conn) or not flow.live or flow.is_replay:
            return
        if (gate.is_turn(request) or gate.opens_socket(request)) and self._is_new(request.host, request.port):
            base = request.url.partition("?")[0].rstrip("/").removesuffix("/responses")
            _warn(f"a Responses request for {urlsplit(base).netloc}", f"kind=generic url={base}")

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        """Warn of a tunnel to a vendor's API, which is known by its address although its content is not seen."""
        engine, address = self._engine(), data.context.server.address
        if not (engine and address and data.ignore_connection):
            return
        host, port = address[:2]
        if (kind := engine.router.kind_at(f"https://{host}:{port}")) and self._is_new(host, port):
            _warn(f"traffic for {host}", f"kind={kind}")

    def _is_new(self, host: str, port: int) -> bool:
        engine = self._engine()
        if not engine or engine.router.channels_at(host, port) or (host, port) in self._seen:
            return False
        self._seen[host, port] = True
        return True


def _warn(what: str, fields: str) -> None:
    advice = f"To have it repaired, add to relay_channel in mitm.conf: name=NAME {fields}"
    logger.warning(
        "warning: %s",
        printable(f"{what} is passed on as it is, since no channel covers it. {advice}", 500),
        extra=FOR_THE_USER,
    )
