"""Run a command's child processes: a relay that ends with it and its log file, and Codex in the foreground.

The command holds the port. A client can therefore connect at once, and waits while the relay starts or restarts.
The relay's standard error carries its log, and its standard output a `RelayReport` on each line, as JSON.
"""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Self

from relaycore.cli.common import CommandError
from relaycore.core.wire.errors import error_body
from relaycore.files import prune_file

MAX_BYTES = 1 << 20
_THREAD_ID = re.compile(r"[0-9a-f-]{36}")
_KEPT_LOGS = 20
_START_SECONDS = 60
_STOP_SECONDS = 15
_LONGEST_PAUSE_SECONDS = 5


class LogFile:
    """A log file that is renamed to `NAME.1` when it is full, replacing the one before."""

    def __init__(self, path: Path) -> None:
        self.path, self._earlier = path, Path(f"{path}.1")
        self._lock = threading.Lock()

    def write(self, data: bytes) -> None:
        # Opened for each line, so that logging goes on once the user has deleted it or made room.
        with self._lock, suppress(OSError):
            if not self.path.exists():
                for folder in (self.path.parent.parent, self.path.parent):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.path.touch(0o600)
            elif self.path.stat().st_size + len(data) > MAX_BYTES:
                with suppress(PermissionError):  # Windows renames no open file, so it grows until its reader has left.
                    self.path.replace(self._earlier)
                self.path.touch(0o600)
            with self.path.open("ab") as file:
                file.write(data[:MAX_BYTES])

    def remove(self) -> None:
        prune_file(self._earlier)
        prune_file(self.path)


class RelayReport(NamedTuple):
    """What a `ChildRelay`'s process tells the command that started it."""

    kind: Literal["process", "ready", "thread", "warning"]
    """On Windows, `process` reports the relay's process id. The command replies by sharing the listening socket."""
    value: str = ""


class ChildRelay:
    """A relay in a child process, which is restarted if it dies. It keeps running if its log cannot be written."""

    def __init__(self, arguments: Sequence[str]) -> None:
        """Start the process. It imports its code now, and reads its settings after `begin`."""
        self.log = Path()
        self.thread = ""
        """The thread in which the user last had a turn."""
        self.warnings: deque[str] = deque(maxlen=100)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = f"{self.origin}/v1"
        self._arguments, self._variables = arguments, b""
        self._was_ready, self._problem = False, ""
        self._last_lines: deque[str] = deque(maxlen=20)
        self._start_ended, self._stopping, self._spawning = threading.Event(), threading.Event(), threading.Lock()
        self._watcher = threading.Thread(target=self._keep_running, daemon=True)
        self._process = self._spawn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()
        self._listener.close()

    def begin(self, home: Path, variables: Mapping[str, str]) -> None:
        """Send the process its variables, which lets it start, and begin to watch it."""
        with suppress(OSError):
            for old in sorted((home / "logs").glob("relay-*.log"))[: 1 - _KEPT_LOGS]:
                LogFile(old).remove()
        self.log = home / "logs" / f"relay-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.log"
        self._variables = json.dumps(dict(variables)).encode() + b"\n"
        self._watcher.start()

    def wait_until_ready(self) -> None:
        if not self._start_ended.wait(_START_SECONDS):
            raise CommandError(f"The relay did not start in {_START_SECONDS} seconds; see {self.log}.")
        self.check_started()

    def check_started(self) -> None:
        if self._problem:
            raise CommandError(self._problem)

    def stop(self) -> None:
        with self._spawning:
            self._stopping.set()
        if self._was_ready and self._process.stdin:  # A relay that was never ready has nothing to save.
            self._process.stdin.close()
            self._watcher.join(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()

    def _spawn(self) -> subprocess.Popen[bytes]:
        # -P keeps the user's project, which may have a `storage` of its own, off the import path.
        command = [sys.executable, "-P", "-u", "-m", "relaycore", "serve", "--attached", str(self._listener.fileno())]
        # Ctrl-C meant for Codex must not stop it, so it gets a session or a console of its own.
        options: dict[str, Any]
        if sys.platform == "win32":
            options = {"creationflags": subprocess.CREATE_NO_WINDOW}
        else:
            options = {"start_new_session": True, "pass_fds": [self._listener.fileno()]}
        pipe = subprocess.PIPE
        return subprocess.Popen([*command, *self._arguments], stdin=pipe, stdout=pipe, stderr=pipe, **options)

    def _keep_running(self) -> None:
        pause = 0.0
        while True:
            started = time.monotonic()
            status = self._read_output(self._process)
            if self._stopping.is_set():
                return
            if not self._was_ready:
                self._refuse_clients()
                return
            self.warnings.append(f"warning: the relay ended with status {status}, and is started again")
            self._write_log(f"{self.warnings[-1]}\n".encode())
            is_stable = time.monotonic() - started > _LONGEST_PAUSE_SECONDS
            pause = 0 if is_stable else min(2 * pause + 0.1, _LONGEST_PAUSE_SECONDS)
            if not self._spawn_again(pause):
                return

    def _read_output(self, process: subprocess.Popen[bytes]) -> int:
        """Read the process's reports and log until it ends, and return its exit status."""
        assert process.stdin and process.stdout and process.stderr
        reader = threading.Thread(target=self._read_reports, args=(process.stdout, process.stdin), daemon=True)
        reader.start()
        with suppress(OSError), process:
            with suppress(OSError, ValueError):  # The process has exited, or is being stopped.
                process.stdin.write(self._variables)
                process.stdin.flush()
            for line in process.stderr:
                self._write_log(line)
            reader.join()
        return process.wait()

    def _spawn_again(self, pause: float) -> bool:
        """Start a new process after a pause, trying until that works. Return False if the relay is stopped first."""
        while not self._stopping.wait(pause):
            with self._spawning, suppress(OSError):
                if not self._stopping.is_set():
                    self._process = self._spawn()
                    return True
            pause = _LONGEST_PAUSE_SECONDS
        return False

    def _read_reports(self, pipe: IO[bytes], replies: IO[bytes]) -> None:
        for line in pipe:
            try:
                report = RelayReport(**json.loads(line))
            except (ValueError, TypeError):  # Printed before the relay began to report, by a `sitecustomize` perhaps.
                self._write_log(line)
                continue
            if report.kind == "ready":
                self._was_ready = True
                self._start_ended.set()
            elif sys.platform == "win32" and report.kind == "process":
                # In a virtual environment the process that we started is only a launcher, with another id.
                with suppress(OSError, ValueError):
                    replies.write(self._listener.share(int(report.value)).hex().encode() + b"\n")
                    replies.flush()
            elif report.kind == "warning":
                self.warnings.append(report.value)
            elif _THREAD_ID.fullmatch(report.value):
                self.thread = report.value

    def _write_log(self, line: bytes) -> None:
        LogFile(self.log).write(line)
        self._last_lines.append(line.decode(errors="replace"))

    def _refuse_clients(self) -> None:
        """Answer every client with the reason. Codex is running by now; it shows a 400, and does not retry."""
        reason = " ".join(" ".join(self._last_lines).split()).removeprefix("Error: ")
        self._problem = f"The relay did not start: {reason[-400:]}"
        self._start_ended.set()
        body = error_body(self._problem, "bad_settings")
        reply = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        with suppress(OSError):
            self._listener.setblocking(True)
            while True:
                with self._listener.accept()[0] as client, suppress(OSError):
                    client.settimeout(1)
                    client.recv(1 << 16)
                    client.sendall(reply)
                    while client.recv(1 << 16):  # Closing on an unread request would reset the connection.
                        pass


@contextmanager
def attached_relay(home: Path, arguments: Sequence[str]) -> Iterator[ChildRelay]:
    with ChildRelay(arguments) as relay:
        relay.begin(home, {})
        relay.wait_until_ready()
        yield relay


def run_in_foreground(command: list[str], environment: Mapping[str, str] | None = None) -> int:
    process = subprocess.Popen(command, env=environment)

    def pass_on(number: int, frame: object) -> None:
        if number in (signal.SIGTERM, getattr(signal, "SIGHUP", None)) or not _has_the_terminal():
            process.send_signal(number)

    for name in ("SIGINT", "SIGQUIT", "SIGBREAK", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), pass_on)
    return process.wait()


def _has_the_terminal() -> bool:
    """Whether this process group is in the foreground, where the keyboard's signals reach Codex directly."""
    if sys.platform == "win32":
        return True
    return any(os.isatty(descriptor) and os.tcgetpgrp(descriptor) == os.getpgrp() for descriptor in (0, 2))
