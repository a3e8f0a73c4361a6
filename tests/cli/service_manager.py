"""Stands in for `systemctl --user` and `launchctl`: it runs what the unit or agent says, with no shell variables."""

import os
import plistlib
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

HOME = Path.home()
PID = HOME / "service.pid"


def start(command, environment):
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    environment |= {"HOME": str(HOME), "PYTHONPATH": str(Path(__file__).parents[2])}
    PID.write_text(str(subprocess.Popen(command, env=environment, cwd="/", start_new_session=True, **quiet).pid))


def stop(pid_file=PID):
    with suppress(FileNotFoundError, psutil.NoSuchProcess):
        process = psutil.Process(int(pid_file.read_text()))
        pid_file.unlink()
        process.terminate()
        while process.status() != psutil.STATUS_ZOMBIE:
            with suppress(psutil.TimeoutExpired):
                process.wait(0.05)


def main(*words):
    if os.environ.get("NO_BUS"):
        sys.exit("Failed to connect to bus")
    if {"restart", "disable", "bootout"} & set(words):
        stop()
    if "restart" in words:
        lines = [line.partition("=") for line in (HOME / ".config/systemd/user" / words[-1]).read_text().splitlines()]
        variables = [shlex.split(value)[0].split("=", 1) for name, _, value in lines if name == "Environment"]
        start(next(shlex.split(value) for name, _, value in lines if name == "ExecStart"), dict(variables))
    elif "bootstrap" in words:
        agent = plistlib.loads(Path(words[-1]).read_bytes())
        start(agent["ProgramArguments"], agent["EnvironmentVariables"])


if __name__ == "__main__":
    main(*sys.argv[1:])
