"""A relay that runs beside a command, on a free loopback port, and ends with it."""

import os
import re
import secrets
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from relaycore.cli.failure import Failure
from relaycore.cli.log_file import LogFile
from relaycore.routing.affinity import THREAD_NOTE

_KEPT_LOGS = 20
_START_SECONDS = 60
_STOP_SECONDS = 15
_LONGEST_PAUSE_SECONDS = 5


class Attached:
    """Its output comes through a pipe, so nothing here depends on the log being written."""

    def __init__(self, log: Path, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self.log = log
        self.port = 0
        self.thread = ""
        """The one in which the user last had a turn."""
        self.warnings: deque[str] = deque(maxlen=100)
        self._arguments, self._environment, self._file = arguments, environment, LogFile(log)
        self._last_lines: deque[str] = deque(maxlen=20)
        self._settled, self._stopping, self._spawning = threading.Event(), threading.Event(), threading.Lock()
        self._process = self._spawn()
        self._watcher = threading.Thread(target=self._keep_running, daemon=True)
        self._watcher.start()

    @property
    def origin(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def url(self) -> str:
        return f"{self.origin}/v1"

    def wait_until_ready(self) -> None:
        if not self._settled.wait(_START_SECONDS):
            raise Failure(f"The relay did not start in {_START_SECONDS} seconds; see {self.log}.")
        if not self.port:
            reason = " ".join(" ".join(self._last_lines).split()).removeprefix("Error: ")
            raise Failure(f"The relay did not start: {reason[-400:]}")

    def stop(self) -> None:
        with self._spawning:
            self._stopping.set()
        if self._process.stdin:
            self._process.stdin.close()
        self._watcher.join(_STOP_SECONDS)
        self._process.kill()

    def _spawn(self) -> subprocess.Popen[bytes]:
        # -P keeps the user's project, which may have a `storage` of its own, off the import path.
        command = [sys.executable, "-P", "-u", "-m", "relaycore", "serve", "--attached", "--port", str(self.port)]
        return subprocess.Popen(
            [*command, *self._arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **self._environment},
            start_new_session=True,  # Ctrl-C meant for Codex must not stop it.
        )

    def _keep_running(self) -> None:
        pause = 0.0
        while True:
            started = time.monotonic()
            with self._process as process:
                for line in process.stdout or ():
                    self._read(line)
            self._settled.set()
            if self._stopping.is_set() or not self.port:
                return
            self._read(f"warning: the relay ended with status {process.returncode}, and is started again\n".encode())
            is_stable = time.monotonic() - started > _LONGEST_PAUSE_SECONDS
            pause = 0 if is_stable else min(2 * pause + 0.1, _LONGEST_PAUSE_SECONDS)
            while not self._spawn_again(pause):
                if self._stopping.is_set():
                    return
                pause = _LONGEST_PAUSE_SECONDS

    def _spawn_again(self, pause: float) -> bool:
        self._stopping.wait(pause)
        with self._spawning, suppress(OSError):
            if not self._stopping.is_set():
                self._process = self._spawn()
                return True
        return False

    def _read(self, raw: bytes) -> None:
        self._file.write(raw)
        line = raw.decode(errors="replace").rstrip()
        self._last_lines.append(line)
        if not self.port and (found := re.search(r"listens on \S+:(\d+) ", line)):
            self.port = int(found[1])
            self._settled.set()
        elif found := re.search(rf"{THREAD_NOTE}([0-9a-f-]{{36}})$", line):
            self.thread = found[1]
        elif "warning: " in line or "relaycore explain " in line:
            self.warnings.append(line)


@contextmanager
def attached_relay(
    home: Path, arguments: Sequence[str], environment: Mapping[str, str] | None = None
) -> Iterator[Attached]:
    with suppress(OSError):
        for old in sorted((home / "logs").glob("relay-*.log"))[: 1 - _KEPT_LOGS]:
            LogFile(old).remove()
    name = f"relay-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.log"
    relay = Attached(home / "logs" / name, arguments, environment or {})
    try:
        relay.wait_until_ready()
        yield relay
    finally:
        relay.stop()
