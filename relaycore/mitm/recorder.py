"""What is left behind by a turn: its log line, its row in the journal and, if it failed, its dump."""

import logging
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from mitmproxy import http
from mitmproxy.io import tnetstring

from relaycore.journal import Journal, JournalEntry
from relaycore.settings import Settings, home_folder
from relaycore.sources.failures import Failures
from relaycore.wire.text import printable
from storage import StorageError

logger = logging.getLogger("relaycore")


class TurnRecorder:
    def __init__(self, settings: Settings) -> None:
        self._journal = Journal(settings.home)
        self._failures = Failures(settings.home, settings["relay_keep_failures"])
        self._home_flag = "" if settings.home == home_folder("") else f" --home {shlex.quote(str(settings.home))}"
        self._writer = ThreadPoolExecutor(1, "relaycore-recorder")

    def report(self, entry: JournalEntry, flow: http.HTTPFlow, is_replay: bool) -> None:
        line = printable(entry.line(), 600)
        keeps_dump = entry.failed and self._failures.max_count > 0 and not is_replay
        if keeps_dump:
            state = flow.get_state()
            self._write(lambda: self._failures.keep(entry.id, tnetstring.dumps(state)))
        if not is_replay:
            self._write(lambda: self._journal.add(entry))
        if entry.failed:
            command = f" | relaycore explain {entry.id}{self._home_flag}" if keeps_dump else ""
            logger.warning("%s: %s%s", line, printable(entry.error, 200), command)
        else:
            logger.info("%s", line)
        if entry.warnings:
            logger.warning("%s warning: %s", entry.id, printable(entry.warnings))

    def report_search(self, entry: JournalEntry) -> None:
        self._write(lambda: self._journal.add(entry))
        level = logging.WARNING if entry.failed else logging.INFO
        logger.log(level, "%s", printable(f"{entry.line()} {entry.label} {entry.error}".strip(), 600))

    def clean_up(self) -> None:
        self._write(self._failures.prune)
        self._write(self._journal.clean_up)

    def close(self) -> None:
        self._writer.shutdown()
        self._journal.close()

    def _write(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except (OSError, StorageError) as error:
                logger.warning("the state folder cannot be written: %s", error)

        self._writer.submit(run)
