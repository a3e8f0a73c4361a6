"""The objects built from the settings, and the watcher that rebuilds them when the settings' files change."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from mitmproxy import http

from relaycore.config.routing.environment import dotenv_path
from relaycore.config.routing.providers import CodexProviders
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import FOR_THE_USER, SettingError
from relaycore.core.wire.text import printable
from relaycore.debug.sources.rollout_files import home_holding
from relaycore.debug.sources.threads import list_threads
from relaycore.mitm.recorder import TurnRecorder
from relaycore.profiles.files import MAX_FILE_BYTES
from relaycore.proxy.turn import Engine

logger = logging.getLogger("relaycore")

# While an editor saves, a file is missing, empty or cut short. Those are valid settings, which send models to OpenAI.
_SETTLE_SECONDS = 0.1
_SETTLE_ROUNDS = 20
CUT_SECONDS = 10
"""A file that has only lost its end may be half-written or shortened on purpose, and counts after this long."""


class Runtime:
    """All that depends on the settings, and so is replaced when they change."""

    def __init__(self, settings: Settings, environment: Mapping[str, str], earlier: "Runtime | None" = None) -> None:
        self.engine: Engine = Engine(settings, environment, earlier.engine if earlier else None)
        self.settings, self.router, self.keys = settings, settings.router, self.engine.keys
        self.recorder = TurnRecorder(settings, self.engine.running)
        self.router.serve_providers(CodexProviders(settings.home, environment), self.keys.has_key)
        self.engine.threads.affinity.saved_model = _saved_model

    def clean_up(self) -> None:
        self.engine.history.clean_up()
        self.recorder.clean_up()

    def log_status(self) -> None:
        if log := self.engine.history.log:
            logger.info("session log: %s", log.status_line())

    def close(self) -> None:
        """Close everything at shut-down, including the parts that a reload keeps."""
        self.log_status()
        self.engine.threads.route_guard.close()
        self.recorder.stop_watching()
        self._close_stores()

    def close_in_background(self) -> None:
        """Close without making any stream wait for the last writes or a clean-up of the log."""
        self.recorder.stop_watching()
        threading.Thread(target=self._close_stores, name="relaycore-close").start()

    def _close_stores(self) -> None:
        self.engine.close()
        self.recorder.close()


def _saved_model(rollout: str, thread: str) -> str:
    with suppress(OSError, ValueError):
        if home := home_holding(Path(rollout)):
            return next((found.model for found in list_threads(home, [thread])), "")
    return ""


class Reloader:
    """An addon that watches the settings' files. `apply` reads them and puts them in force, or raises."""

    def __init__(self, apply: Callable[[], Settings]) -> None:
        self.problem = ""
        """Why the files as they are now are not in force."""
        self.needs_restart: list[str] = []
        """The edited mitmproxy options, which apply only after a restart, since Codex could not follow a moved port."""
        self._apply, self._lock = apply, asyncio.Lock()
        self._first: Settings | None = None
        self._seen: object = None
        self._cut_until: float | None = None

    def watch(self, settings: Settings) -> None:
        self._first = self._settings = settings
        self._seen, self._conf_in_force = self._file_stats(), self._read_conf()

    async def http_connect(self, flow: http.HTTPFlow) -> None:
        await self.refresh()  # Whether a tunnel is decrypted depends on the channels.

    async def requestheaders(self, flow: http.HTTPFlow) -> None:
        await self.refresh()

    async def refresh(self) -> None:
        async with self._lock:
            has_waited = self._cut_until is not None and time.monotonic() >= self._cut_until
            if not self._first or ((stats := self._file_stats()) == self._seen and not has_waited):
                return
            for _ in range(_SETTLE_ROUNDS):
                await asyncio.sleep(_SETTLE_SECONDS)
                before, stats = stats, self._file_stats()
                if stats == before:
                    break
            may_be_cut = not has_waited or stats != self._seen
            self._seen, self._cut_until, content = stats, None, self._read_conf()
            try:
                self._check_not_half_written(content, may_be_cut)
                settings = self._apply()
            except Exception as error:  # If a hook raised, those after it would not run, and keys not be redacted.
                self.problem = str(error)
                logger.warning("warning: the earlier settings stay in force: %s", printable(error), extra=FOR_THE_USER)
                return
            self.problem, self._settings, self._conf_in_force = "", settings, content
            old, new = self._first.mitmproxy, settings.mitmproxy
            self.needs_restart = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
            logger.info("the new settings are in force")
            if names := ", ".join(self.needs_restart):
                logger.warning("warning: %s will change only at the next start", names, extra=FOR_THE_USER)

    def _check_not_half_written(self, content: bytes, may_be_cut: bool) -> None:
        """Raise a `SettingError` if the file looks as if it were still being saved."""
        conf, before = self._settings.conf, self._conf_in_force
        if before.strip() and not content.strip(b" \t\r\n\0"):
            raise SettingError(f"{conf} is missing or empty; to have no settings, leave only a comment in it")
        has_lost_its_end = before.startswith(content) and bool(before[len(content) :].strip())
        stops_inside_a_line = before.endswith(b"\n") and not content.endswith(b"\n") and len(content) < len(before)
        if may_be_cut and (has_lost_its_end or stops_inside_a_line):
            self._cut_until = time.monotonic() + CUT_SECONDS
            raise SettingError(f"{conf} may be half-written; it counts once unchanged for {CUT_SECONDS} seconds")

    def _read_conf(self) -> bytes:
        with suppress(OSError), self._settings.conf.open("rb") as file:
            return file.read(MAX_FILE_BYTES)
        return b""

    def _file_stats(self) -> object:
        paths, found = [self._settings.conf, dotenv_path()], {}
        profiles = self._settings.home / "profiles"
        with suppress(OSError):
            # Editors keep files of their own beside the profiles.
            paths += (path for path in profiles.iterdir() if path.suffix.lower() in (".yaml", ".yml"))
        for path in paths:
            with suppress(OSError):
                status = path.stat()
                found[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return found
