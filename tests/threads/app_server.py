"""A client of `codex app-server`, which the desktop app and the IDE extension are built on."""

import json
import subprocess
import threading

from tests.harness import CODEX


class AppServer:
    def __init__(self, codex):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen([CODEX, "app-server"], cwd=codex.work, env=codex.env, text=True, **pipes)
        self._watchdog = threading.Timer(90, self._process.kill)
        self._watchdog.start()
        self.ask("initialize", clientInfo={"name": "tests", "version": "0"}, capabilities={"experimentalApi": True})

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._process.communicate()
        self._watchdog.cancel()

    def ask(self, method, **params):
        print(json.dumps({"id": method, "method": method, "params": params}), file=self._process.stdin, flush=True)
        answer = self._until(lambda message: message.get("id") == method)
        assert "error" not in answer, answer
        return answer["result"]

    def turn(self, thread, text, **params):
        started = self.ask("turn/start", threadId=thread, input=[{"type": "text", "text": text}], **params)
        self._until(lambda message: message.get("method") == "turn/completed")
        return started["turn"]["id"]

    def compact(self, thread):
        self.ask("thread/compact/start", threadId=thread)
        self._until(lambda message: message.get("method") == "turn/completed")

    def _until(self, is_wanted):
        return next(filter(is_wanted, map(json.loads, self._process.stdout)))
