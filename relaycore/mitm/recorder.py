"""Writes what a turn leaves behind: its log line, its row in the journal and, if it failed, its dump."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from mitmproxy import http
from mitmproxy.io import tnetstring

from relaycore.config.settings import RUN_VARIABLE, Settings
from relaycore.core.wire.errors import FOR_THE_USER
from relaycore.core.wire.text import printable
from relaycore.proxy.turn.spending import spending_of
from relaycore.proxy.turn.turn import Turn, TurnRecord, recipe_of
from relaycore.records.failures import FailureDumps
from relaycore.records.in_flight import REFRESH_SECONDS, InFlightFile, TurnInFlight
from relaycore.records.journal import Journal, JournalEntry
from storage import StorageError

logger = logging.getLogger("relaycore")

_PUBLISH_AFTER_SECONDS = 0.3


class TurnRecorder:
    def __init__(self, settings: Settings, running: Mapping[str, Turn]) -> None:
        self._prices, self._run = settings.prices, os.environ.get(RUN_VARIABLE, "")
        self._journal = Journal(settings.home)
        self._failures = FailureDumps(settings.home, settings.options.keep_failures)
        self._has_session_log = settings.options.session_log
        self._running, self._in_flight = running, InFlightFile(settings.home)
        self._timer: asyncio.TimerHandle | None = None
        self._writer = ThreadPoolExecutor(1, "relaycore-recorder")

    def watch(self) -> None:
        """Let other processes see the running turns, for as long as there are any. Call it when one begins."""
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_PUBLISH_AFTER_SECONDS, self._publish)

    def report(self, turn: Turn, record: TurnRecord, flow: http.HTTPFlow, explain_command: str) -> None:
        entry = replace(record.entry, run=self._run)
        line = printable(entry.line(), 600)
        if entry.needs_dump and self._failures.max_count > 0 and not turn.replay:
            state = flow.get_state()
            self._write(lambda: self._failures.keep(entry.id, tnetstring.dumps(state)))
        if not turn.replay:
            recipe = recipe_of(turn) if self._has_session_log else None
            spending = partial(spending_of, self._prices, entry, entry.parent_thread, record.requests)
            self._write(lambda: self._journal.add(entry, recipe() if recipe else None, spending()))
        # The summary of `relaycore codex` names a failure once, however often Codex tries again.
        audience = None if entry.failed and entry.is_retry else FOR_THE_USER
        if entry.failed:
            command = "" if turn.replay else f" | {explain_command}"
            logger.warning("%s: %s%s", line, printable(entry.error, 200), command, extra=audience)
        else:
            logger.info("%s", line)
        if entry.warnings:
            logger.warning("%s warning: %s", entry.id, printable(entry.warnings), extra=audience)

    def report_search(self, entry: JournalEntry) -> None:
        self._write(lambda: self._journal.add(entry))
        level = logging.WARNING if entry.failed else logging.INFO
        logger.log(level, "%s", printable(f"{entry.line()} {entry.label} {entry.error}".strip(), 600))

    def clean_up(self) -> None:
        self._write(self._failures.prune)
        self._write(self._in_flight.remove_abandoned)
        self._write(self._journal.clean_up)

    def stop_watching(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._write(lambda: self._in_flight.write([]))

    def close(self) -> None:
        """Wait for the writes. Call `stop_watching` first, in the event loop."""
        self._writer.shutdown()
        self._journal.close()

    def _publish(self) -> None:
        turns = [_in_flight(turn) for turn in self._running.values() if not turn.replay]
        self._timer = asyncio.get_running_loop().call_later(REFRESH_SECONDS, self._publish) if turns else None
        self._writer.submit(self._in_flight.write, turns)  # Not `_write`, which would log a full disk every second.

    def _write(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except (OSError, StorageError) as error:
                logger.warning("the state folder cannot be written: %s", error)

        self._writer.submit(run)


def _in_flight(turn: Turn) -> TurnInFlight:
    last_heard = time.time() - turn.attempts[-1].timing.silent_for if turn.attempts else turn.began_at
    channel, model = (turn.destination.channel.name, turn.destination.model) if turn.destination else ("", "")
    route = channel, turn.client_model, model
    progress = len(turn.attempts), last_heard, turn.activity
    return TurnInFlight(turn.id, turn.began_at, turn.thread, turn.label, *route, *progress)
