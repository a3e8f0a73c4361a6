"""Whether a relay is running on a port, and what else may hold it."""

import errno
import socket
import sys
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from relaycore.config.routing.credentials import PROBE_HEADER


class RunningRelay(BaseModel):
    pid: int
    home: Path
    missing_keys: dict[str, str]
    """For each channel that lacks its key, where the key should be."""
    settings_problem: str = ""
    """Why the relay has not applied the latest edit of its settings."""
    needs_restart: list[str] = []


def origin_of(host: str, port: int) -> str:
    """Return the URL at which this machine reaches a listener."""
    if host in ("", "0.0.0.0", "::"):
        host = "127.0.0.1"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def relay_at(host: str, port: int) -> RunningRelay | None:
    """Return what the relay at this address says about itself, or None if no relay answers there."""
    # With an Origin, a relay that does not know the probe refuses it, and sends nothing upstream.
    headers = {PROBE_HEADER: "1", "origin": "null"}
    try:
        # One plain request to this machine is not worth the time that importing aiohttp takes.
        with closing(HTTPConnection(urlsplit(origin_of(host, port)).netloc, timeout=3)) as connection:
            connection.request("GET", "/", headers=headers)
            return RunningRelay.model_validate_json(connection.getresponse().read())
    except (OSError, HTTPException, ValidationError):
        return None


def why_taken(host: str, port: int) -> str | None:
    """Return why a relay cannot listen at this address, or None if it can."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            reason = f"cannot be used ({error.strerror})"
        elif relay := relay_at(host, port):
            reason = f"is in use by another relaycore (process {relay.pid}); see `relaycore status`"
        else:
            command = f"netstat -ano | findstr :{port}" if sys.platform == "win32" else f"lsof -i :{port}"
            reason = f"is in use by another program, perhaps a proxy or an older relaycore; `{command}` names it"
        return f"{host}:{port} {reason}. Choose another port with --port, or with listen_port in mitm.conf."
    return None
