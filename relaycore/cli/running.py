"""Whether a relay is running on a port, and what else may hold it."""

import errno
import socket
from pathlib import Path

from pydantic import BaseModel, ValidationError

from relaycore.codex import installation
from relaycore.routing.credentials import PROBE_HEADER
from relaycore.routing.environment import codex_home
from relaycore.settings import Settings


class RunningRelay(BaseModel):
    pid: int
    home: Path
    missing_keys: dict[str, str]
    """Channels, each with the place where its key should be."""
    settings_problem: str = ""
    """Why it has not taken up an edit."""
    needs_restart: list[str] = []


def origin_of(host: str, port: int) -> str:
    return f"http://{'127.0.0.1' if host in ('', '0.0.0.0', '::') else f'[{host}]' if ':' in host else host}:{port}"


def relay_address(settings: Settings) -> tuple[str, int]:
    """That of the installed relay, else where `serve` would listen."""
    if record := installation.load(codex_home()):
        return record.host, record.port
    from relaycore.mitm import launch  # Slow to load.

    return launch.listeners_of(settings)[0][1:]


def relay_at(host: str, port: int) -> RunningRelay | None:
    import httpx  # Slow to load, and `serve` seldom needs it.

    # With an Origin, a relay that does not know the probe refuses it, and sends nothing upstream.
    headers = {PROBE_HEADER: "1", "origin": "null"}
    try:
        # Plain HTTP, so the certificates that are slow to load are not needed.
        reply = httpx.get(origin_of(host, port), headers=headers, timeout=3, trust_env=False, verify=False)
        return RunningRelay.model_validate_json(reply.content)
    except (httpx.HTTPError, ValidationError):
        return None


def why_taken(host: str, port: int) -> str | None:
    """None if a relay could listen there."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            reason = f"cannot be used ({error.strerror})"
        elif relay := relay_at(host, port):
            reason = f"is in use by another relaycore (process {relay.pid}); see `relaycore status`"
        else:
            reason = f"is in use by another program, perhaps a proxy or an older relaycore; `lsof -i :{port}` names it"
        return f"{host}:{port} {reason}. Choose another port with --port, or with listen_port in mitm.conf."
    return None
