"""A relay that runs beside a command, on a free loopback port, and ends with it."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from relaycore.cli.failure import Failure

_KEPT_LOGS = 20
_START_SECONDS = 60


class Attached(NamedTuple):
    url: str
    log: Path


@contextmanager
def attached_relay(home: Path, arguments: Sequence[str]) -> Iterator[Attached]:
    for folder in (home, home / "logs"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for old in sorted((home / "logs").glob("relay-*.log"))[:-_KEPT_LOGS]:
        old.unlink(missing_ok=True)
    handle, name = tempfile.mkstemp(".log", time.strftime("relay-%Y%m%d-%H%M%S-"), home / "logs")
    # -P keeps the user's project, which may have a `storage` of its own, off the import path.
    command = [sys.executable, "-P", "-u", "-m", "relaycore", "serve", "--attached", "--port", "0", *arguments]
    with os.fdopen(handle, "wb") as output:
        # In a session of its own, so that Ctrl-C meant for Codex does not stop it.
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True)
    try:
        yield Attached(f"http://127.0.0.1:{_port(process, Path(name))}/v1", Path(name))
    finally:
        try:
            process.communicate(timeout=15)
        except subprocess.TimeoutExpired:
            process.kill()


def _port(process: subprocess.Popen[bytes], log: Path) -> int:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        has_ended = process.poll() is not None
        text = log.read_text(encoding="utf-8", errors="replace")
        if found := re.search(r"listens on \S+:(\d+) ", text):
            return int(found[1])
        if has_ended:
            raise Failure(f"The relay did not start: {' '.join(text.split()).removeprefix('Error: ')[-400:]}")
        time.sleep(0.02)
    raise Failure(f"The relay did not start in {_START_SECONDS} seconds; see {log}.")
