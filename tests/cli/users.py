"""What users of the real Codex do: log in, type into it, and talk to its app server."""

import json
import shlex
import socket
import subprocess
import sys
import time
import uuid

from relaycore.sim.script import Reply
from tests.harness import CLIENT_KEY, log_in_with_chatgpt, until

TOKEN = "sk-from-the-guide-0123456789"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launcher(flags):
    return [sys.executable, "-P", "-m", "relaycore", *flags, "codex"]


def store_api_key(codex):
    (codex.home / "auth.json").write_text(json.dumps({"OPENAI_API_KEY": CLIENT_KEY}))
    codex.env.pop("CODEX_API_KEY", None)


def json_reply(value):
    return lambda request: Reply(200, [json.dumps(value).encode()], {"content-type": "application/json"})


def rewrite(codex, *pairs):
    text = (codex.home / "config.toml").read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    (codex.home / "config.toml").write_text(text)


def log_in_to_workspace(codex, server, origin="https://127.0.0.1:9", region="NO_CONSTRAINT"):
    """A ChatGPT login whose account is looked up at `server`."""
    log_in_with_chatgpt(codex)
    account = {"id": "acct-0123456789ab", "workspace_backend_origin": origin, "account_routing_override": region}
    server.other_paths["GET", "/backend-api/wham/accounts/check"] = json_reply({"accounts": [account]})
    rewrite(codex, ('"http://127.0.0.1:9/"', f'"{server.url}/backend-api/"'))


def trusting(folder):
    return f'\n[projects."{folder / "work"}"]\ntrust_level = "trusted"\n'


class Terminal:
    def __init__(self, codex, command):
        self._server, self._env = ["tmux", "-L", uuid.uuid4().hex], codex.env | {"TERM": "xterm"}
        script = f"{shlex.join(command)}; echo ended; sleep 60"
        self._tmux("new", "-d", "-x", "200", "-y", "50", "-c", str(codex.work), "sh", "-c", script)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._tmux("kill-server")

    @property
    def screen(self):
        return self._tmux("capture-pane", "-p", "-J")

    def press(self, keys, then_see):
        self._tmux("send-keys", keys)
        try:
            until(lambda: then_see.lower() in self.screen.lower(), 40)
        except AssertionError:
            raise AssertionError(f"no {then_see!r} in:\n{self.screen}") from None
        time.sleep(0.3)  # Codex takes keys that follow each other closely for a paste.

    def say(self, text, then_see):
        self.press(text, text)
        self.press("Enter", then_see)

    def _tmux(self, *arguments):
        done = subprocess.run([*self._server, *arguments], env=self._env, capture_output=True, text=True, check=True)
        return done.stdout


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def files_in(folder):
    return {
        path.name: path.read_bytes() for path in folder.glob("*.*") if path.name.endswith((".toml", ".json", ".env"))
    }
