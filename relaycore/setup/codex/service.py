"""Starting the relay at log-in: a systemd user unit, a launchd agent, or the user's `Run` key on Windows."""

import json
import os
import plistlib
import re
import shutil
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from xml.sax.saxutils import escape

from relaycore.codex.toml_files import read_text
from relaycore.config.routing.environment import (
    AUTHORITY_VARIABLES,
    PROXY_VARIABLES,
    dotenv_path,
    plain_codex_environment,
    read_dotenv,
    with_dotenv,
)
from relaycore.config.routing.network import proxy_setting, proxy_variable_for, without_login
from relaycore.core.wire.errors import SettingError
from relaycore.files import replace_file
from relaycore.setup.codex.relay_config import CodexOverrides

_TIMEOUT_SECONDS = 60


class ServiceError(Exception):
    """The system's service manager could not start or stop the relay."""


class ServiceManager(ABC):
    name: str
    path: Path
    advice = ""

    @abstractmethod
    def text(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> str:
        """Return the service file's text. `log` takes the relay's early output if the manager does not keep it."""

    @abstractmethod
    def runs_with(self, argument: str) -> bool: ...

    @abstractmethod
    def restart(self) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    def read(self) -> str:
        return read_text(self.path)

    def write(self, text: str) -> None:
        replace_file(self.path, text)

    def remove(self) -> None:
        try:
            self._stop()
        finally:
            self.path.unlink(missing_ok=True)


class Systemd(ServiceManager):
    name = "systemd"
    advice = "systemd stops the relay when you log out. To keep it, as on a server, run `loginctl enable-linger`."

    def __init__(self) -> None:
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.path = folder / "systemd/user/relaycore.service"

    def text(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> str:
        lines = [
            "[Unit]",
            "Description=relaycore, the relay for Codex",
            "StartLimitIntervalSec=0",
            "",
            "[Service]",
            f"ExecStart={_unit_word(command[0])} {' '.join(map(_unit_argument, command[1:]))}",
            *(f"Environment={_unit_word(f'{name}={value}')}" for name, value in environment.items()),
            "Restart=always",
            "RestartSec=3",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "\n".join(lines) + "\n"

    def runs_with(self, argument: str) -> bool:
        return f" {_unit_argument(argument)} " in self.read()

    def restart(self) -> None:
        _run("systemctl", "--user", "daemon-reload")
        _run("systemctl", "--user", "enable", self.path.name)
        _run("systemctl", "--user", "restart", self.path.name)

    def _stop(self) -> None:
        _run("systemctl", "--user", "disable", "--now", self.path.name)
        self.path.unlink(missing_ok=True)
        _run("systemctl", "--user", "daemon-reload")


class Launchd(ServiceManager):
    name = "launchd"
    _LABEL = "relaycore"

    def __init__(self) -> None:
        self.path = Path.home() / f"Library/LaunchAgents/{self._LABEL}.plist"
        self._domain = f"gui/{os.getuid()}"

    def text(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> str:
        agent = {"Label": self._LABEL, "ProgramArguments": list(command), "EnvironmentVariables": dict(environment)}
        # launchd throttles the processor and the disk for any other type.
        running = {"RunAtLoad": True, "KeepAlive": True, "ProcessType": "Interactive", "StandardErrorPath": str(log)}
        return plistlib.dumps(agent | running).decode()

    def runs_with(self, argument: str) -> bool:
        return f"<string>{escape(argument)}</string>" in self.read()

    def restart(self) -> None:
        self._stop()
        for _ in range(10):  # It refuses while the old process is still ending.
            with suppress(ServiceError):
                _run("launchctl", "bootstrap", self._domain, str(self.path))
                return
            time.sleep(0.5)
        _run("launchctl", "bootstrap", self._domain, str(self.path))

    def _stop(self) -> None:
        with suppress(ServiceError):  # It fails if none is loaded.
            _run("launchctl", "bootout", f"{self._domain}/{self._LABEL}")


if sys.platform == "win32":
    from relaycore.setup.codex import windows

    class RunKey(ServiceManager):
        name = "Windows"

        def __init__(self) -> None:
            self.path = Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local", "relaycore/service.json")

        def text(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> str:
            variables = {name.upper(): value for name, value in environment.items()}
            return json.dumps({"command": list(command), "environment": variables, "log": str(log)}, indent=1) + "\n"

        def runs_with(self, argument: str) -> bool:
            return json.dumps(argument) in self.read()

        def restart(self) -> None:
            self._stop()
            try:
                windows.start(self.path)
            except OSError as error:
                raise ServiceError(str(error)) from None

        def _stop(self) -> None:
            try:
                windows.stop(self.path)
            except OSError as error:
                raise ServiceError(str(error)) from None


def service_manager() -> ServiceManager | None:
    if sys.platform == "win32":
        return RunKey()
    if shutil.which("systemctl"):
        return Systemd()
    return Launchd() if shutil.which("launchctl") else None


def _unit_word(word: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9/._=:-]+", word):
        return word
    escaped = "".join(one if one >= " " else f"\\x{ord(one):02x}" for one in word.replace("\\", "\\\\"))
    return '"{}"'.format(escaped.replace('"', '\\"').replace("%", "%%"))


def _unit_argument(word: str) -> str:
    """Quote a command's argument. systemd expands variables there and nowhere else."""
    return _unit_word(word.replace("$", "$$"))


def _run(*command: str) -> None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ServiceError(f"`{' '.join(command)}` failed: {error}") from None
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split()) or f"status {done.returncode}"
        raise ServiceError(f"`{' '.join(command)}` failed: {reason}")


def service_variables(relay_config: CodexOverrides) -> dict[str, str]:
    """Return the installing shell's variables that the service needs to reach upstreams, and no secret.

    Raise if a channel in use needs a proxy password that only the shell has.
    """
    variables = {"PATH": os.environ.get("PATH", os.defpath)}
    for name, value in sorted(os.environ.items()):
        if name.upper() in PROXY_VARIABLES:
            variables[name] = without_login(value)
        elif value and name in (*AUTHORITY_VARIABLES, "SSL_CERT_DIR", "CODEX_HOME"):
            variables[name] = str(Path(value).absolute())
    here, there = plain_codex_environment(), with_dotenv(variables, read_dotenv())
    used = relay_config.settings.channels_in_use()
    if relay_config.chosen_channel or relay_config.login:
        used.append(relay_config.chosen_channel or relay_config.login_channel)
    for channel in used:
        proxy = None if channel.proxy else proxy_variable_for(channel.url, here)
        if proxy and proxy_setting(proxy, here) != proxy_setting(proxy, there):
            raise SettingError(
                f"Channel {channel.name} is reached through {proxy}, whose password is not stored for a service. "
                f"Set {proxy} in {dotenv_path()}, or give the channel proxy= in mitm.conf."
            )
    return variables
