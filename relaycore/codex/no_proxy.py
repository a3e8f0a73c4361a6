"""Exempt the relay from Codex's proxies. Otherwise Codex sends a proxy its key in plain HTTP."""

import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from relaycore.config.routing.environment import DIRECT_MARK, dotenv_path, read_dotenv, with_dotenv, without_direct_line
from relaycore.config.routing.network import hosts_to_exempt, proxy_setting, system_proxies
from relaycore.files import replace_file


class DotenvBefore(BaseModel):
    """The state of `.env` before `install` changed it."""

    existed: bool = True
    ended_its_line: bool = True


class Dotenv:
    """Codex's `.env` file. Every Codex reads it, however it was started, and it overrides the environment."""

    def __init__(self) -> None:
        self.path: Path = dotenv_path()
        self.text = self.path.read_bytes().decode(errors="surrogateescape") if self.path.is_file() else ""
        self._own_text = without_direct_line(self.text)

    def before(self) -> DotenvBefore:
        return DotenvBefore(existed=self.path.exists(), ended_its_line=self._own_text[-1:] in ("", "\n"))

    def text_for(self, host: str) -> str:
        """Return the text with a last line that exempts this host, or unchanged if the file is not writable."""
        if self.path.exists() and not (self.path.is_file() and os.access(self.path, os.W_OK)):
            return self.text
        ending = "\r\n" if "\r\n" in self.text else "\n"
        start = self._own_text if self.before().ended_its_line else self._own_text + ending
        return f"{start}{direct_line(host)} {DIRECT_MARK}{ending}"

    def original_text(self, before: DotenvBefore) -> str:
        was_last = self.text.rstrip().endswith(DIRECT_MARK)
        if was_last and not before.ended_its_line:
            return self._own_text.removesuffix("\n").removesuffix("\r")
        return self._own_text

    def exempt(self, host: str) -> None:
        if (text := self.text_for(host)) != self.text:
            replace_file(self.path, text.encode(errors="surrogateescape"))


def direct_line(host: str) -> str:
    return f'NO_PROXY="${{NO_PROXY}},${{no_proxy}},{hosts_to_exempt(host)}"'


def direct_environment() -> dict[str, str]:
    """Return the environment with loopback exempt from proxies, since a company proxy cannot reach it."""
    direct = ",".join(filter(None, (proxy_setting("NO_PROXY", os.environ), hosts_to_exempt("127.0.0.1"))))
    return {**os.environ, "NO_PROXY": direct, "no_proxy": direct}


def proxy_problem(host: str, environment: Mapping[str, str], dotenv: str | None = None) -> str | None:
    """Return a warning if Codex, with these variables, would reach the relay through a proxy.

    Only an exact host in `NO_PROXY` exempts both HTTP and WebSocket.
    """
    variables = with_dotenv(environment, read_dotenv() if dotenv is None else dotenv)
    name = next((name for name in ("HTTP_PROXY", "ALL_PROXY") if proxy_setting(name, variables)), None)
    name = name or ("the system's settings" if "http" in system_proxies() else None)
    if not name or host in map(str.strip, proxy_setting("NO_PROXY", variables).split(",")):
        return None
    return (
        f"Codex would send its key and your text to the proxy in {name}, and not to the relay. "
        f"End {dotenv_path()} with this line, outside any open quote: {direct_line(host)}"
    )
