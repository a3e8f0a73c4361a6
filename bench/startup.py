"""What `relaycore codex` adds to the start of the real Codex. Also `python -m bench.startup`."""

import os
import pty
import select
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path
from statistics import median

from bench.tables import table
from relaycore.sim import OpenAI, Server
from tests.cli.users import launcher, store_api_key, trusting
from tests.harness import CODEX, CODEX_ON_PATH, KEYS, Codex, as_flags, channels

_MODEL = "gpt-6.1-sol"
# Codex asks where the cursor is and what the terminal can do, and waits for the answers.
_ANSWERS = {b"\x1b[6n": b"\x1b[1;1R", b"\x1b[c": b"\x1b[?62c"}


def _seconds(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def _exec(codex, command):
    if codex.run(_MODEL, "Hello.", command=command):
        raise RuntimeError(codex.output)


def _until_it_appears(codex, command):
    """The seconds until the interactive Codex shows its model."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 200))
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "env": codex.env | {"TERM": "xterm"}}
    started, screen = time.perf_counter(), b""
    with subprocess.Popen([*command, "-m", _MODEL], cwd=codex.work, start_new_session=True, **terminal) as process:
        try:
            while _MODEL.encode() not in screen.lower():
                if not select.select([ours], [], [], 30)[0]:
                    raise RuntimeError(f"Codex did not appear: {screen[-2000:]}")
                screen += (shown := os.read(ours, 1 << 16))
                os.write(ours, b"".join(answer for question, answer in _ANSWERS.items() if question in shown))
            return time.perf_counter() - started
        finally:
            process.terminate()
            for descriptor in (ours, theirs):
                os.close(descriptor)


def rows(folder, scale=1):
    """Medians of runs that take turns, after one that makes the certificates and compiles the code."""
    with Server(OpenAI()) as upstream:
        plain = Codex(folder / "plain", upstream.url, provider=trusting(folder / "plain"))
        relayed = Codex(folder / "relayed", config=trusting(folder / "relayed"), PATH=CODEX_ON_PATH, **KEYS)
        store_api_key(relayed)
        ours = launcher(["--home", str(folder / "state"), *as_flags(channels(openai=upstream.url))])
        importing = [sys.executable, "-c", "import mitmproxy.tools.main, mitmproxy.tools.dump"]
        samples = [
            (
                _seconds(subprocess.run, importing, check=True),
                _seconds(_exec, plain, [CODEX]),
                _seconds(_exec, relayed, ours),
                _until_it_appears(plain, [CODEX, "--no-daemon"]),
                _until_it_appears(relayed, ours),
            )
            for _ in range(1 + max(9 // scale, 1))
        ]
    imported, alone, through, shown_alone, shown_through = map(median, zip(*samples[1:], strict=True))
    added = through - alone
    return [
        (
            f"What `relaycore codex exec` adds to a run of {alone:.1f} s",
            "2 times the import of mitmdump",
            f"{added:.2f} s, {added / imported:.1f} times",
        ),
        (
            "The interactive Codex appears",
            "within 0.5 s of plain Codex",
            f"{shown_through - shown_alone:.2f} s later than its {shown_alone:.2f} s",
        ),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        table(["", "Target", "Measured"], rows(Path(name), int(sys.argv[1]) if sys.argv[1:] else 1))
