"""Find and run the Codex executable, and read its arguments. `relaycore codex` starts here, so it imports little."""

import json
import os
import platform
import re
import shutil
import subprocess
import threading
import tomllib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json, json_or_none

HELP = ("--help",)
LOGIN = ("login", "status")
MODELS = ("debug", "models", "--bundled")

_TIMEOUT_SECONDS = 60
_WORKSPACE_SECONDS = 8
_QUIET = ('model_provider="openai"', "features.plugins=false", "features.apps=false")
_BATCH_FILES = (".cmd", ".bat")

type CommandResult = subprocess.CompletedProcess[str]
type Login = Literal["chatgpt", "key", ""]


class ChatgptWorkspace(NamedTuple):
    """A ChatGPT workspace's backend and region. Codex applies them only to requests that it sends there directly."""

    account: str = ""
    origin: str = ""
    region: str = ""


class CodexProgram:
    """The user's Codex executable, and what it can be asked."""

    def __init__(self, path: str | None = None) -> None:
        if not (path := path or shutil.which("codex")):
            raise SettingError("codex is not on PATH; install it with: npm install -g @openai/codex")
        self.path = _behind_batch_file(path)
        self._ahead: dict[tuple[str, ...], Future[CommandResult]] = {}

    def ask_ahead(self, *commands: tuple[str, ...]) -> None:
        """Start these commands in parallel, for `ask` to collect later."""
        pool = ThreadPoolExecutor(len(commands))
        self._ahead |= {arguments: pool.submit(self._run, arguments) for arguments in commands}
        pool.shutdown(wait=False)

    def ask(self, arguments: tuple[str, ...]) -> CommandResult:
        return self._ahead.pop(arguments).result() if arguments in self._ahead else self._run(arguments)

    def command(self, arguments: Sequence[str]) -> list[str]:
        if self.path.lower().endswith(_BATCH_FILES) and (found := re.search(r"[&|<>^%!\r\n]", " ".join(arguments))):
            advice = "Put the folder of codex.exe first on PATH, or give the prompt on standard input."
            raise SettingError(f"{self.path} is run by cmd.exe, which would act on {found[0]!r}. {advice}")
        return [self.path, *arguments]

    def version(self) -> str:
        return self.ask(("--version",)).stdout.strip().rpartition(" ")[2]

    def login(self, reads_variable: bool = False) -> Login:
        """Return the kind of login. Pass `reads_variable` for commands that prefer `CODEX_API_KEY`, like `exec`."""
        from_variable: Login = "key" if os.environ.get("CODEX_API_KEY") else ""
        if from_variable and reads_variable:
            return from_variable
        status = self.ask(LOGIN)
        if status.returncode:
            return from_variable
        return "chatgpt" if "using ChatGPT" in status.stdout + status.stderr else "key"

    def workspace(self, settings: Sequence[str]) -> ChatgptWorkspace | None:
        """Ask Codex for the login's workspace. Return None if it cannot tell, as when it is offline."""
        hello = {"clientInfo": {"name": "relaycore", "version": "0"}, "capabilities": {"experimentalApi": True}}
        command = [self.path, *(word for one in (*settings, *_QUIET) for word in ("-c", one)), "app-server"]
        with (
            suppress(OSError),
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
            ) as server,
        ):
            # npm's wrapper passes SIGTERM on, and could not pass on a kill.
            timer = threading.Timer(_WORKSPACE_SECONDS, server.terminate)
            timer.start()
            try:
                _call(server, "initialize", hello)
                result = _call(server, "account/read", {})
            finally:
                timer.cancel()
                server.terminate()
            if result is not None:
                found = result.get("workspaceRouting") or {}
                region = str(found.get("accountRoutingOverride") or "").replace("NO_CONSTRAINT", "")
                return ChatgptWorkspace(found.get("chatgptAccountId", ""), found.get("backendOrigin", ""), region)
        return None

    def _run(self, arguments: tuple[str, ...]) -> CommandResult:
        try:
            return subprocess.run(
                [self.path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise SettingError(f"`codex {' '.join(arguments)}` did not end in {_TIMEOUT_SECONDS} seconds") from None


def _call(server: subprocess.Popen[bytes], method: str, params: Json) -> Json | None:
    assert server.stdin and server.stdout
    server.stdin.write(json.dumps({"id": method, "method": method, "params": params}).encode() + b"\n")
    for line in server.stdout:
        if isinstance(reply := json_or_none(line), dict) and reply.get("id") == method:
            result: Json | None = reply.get("result")
            return result
    return None


def _behind_batch_file(path: str) -> str:
    """Return the codex.exe behind npm's `codex.cmd`, through which cmd.exe would run what follows a `&` in a prompt."""
    if not path.lower().endswith(_BATCH_FILES):
        return path
    folder = Path(path).parent
    places = (folder / "node_modules/@openai", folder.parent / "@openai")  # Installed globally, or in a project.
    processor = "aarch64" if platform.machine().lower() == "arm64" else "x86_64"
    found = (one for place in places for one in place.glob(f"codex*/**/vendor/{processor}-*/*/codex.exe"))
    return str(next(found, path))


_INTERACTIVE = ("", "resume", "fork")
_WITH_THREADS = (*_INTERACTIVE, "exec", "review")
_ON_THE_DAEMON = ("agents", "remote-control")
_ALIASES = {"e": "exec", "a": "apply"}
_OPTION = re.compile(r"^ +(?:(-\w), )?(--[\w-]+) <", re.MULTILINE)
_EXEC_OPTIONS = ("-o", "--output-last-message", "--output-schema", "--color", "--listen")


@dataclass
class CodexArguments:
    """Codex's command line, read by the options and commands that its own help lists."""

    words: list[str] = field(default_factory=list)
    """The arguments except for `-c` options. After a subcommand those would replace ours, so they move to the front."""
    settings: list[str] = field(default_factory=list)
    positional: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    command: str = ""

    @classmethod
    def read(cls, given: Sequence[str], usage: str) -> "CodexArguments":
        long_names = {name: long for short, long in _OPTION.findall(usage) for name in (short, long) if name}
        long_names |= {"-c": "--config", "--config": "--config"} | {name: name for name in _EXEC_OPTIONS}
        commands = re.findall(r"^  ([a-z][\w-]*)  ", usage.partition("\nArguments:")[0], re.MULTILINE)
        self, rest = cls(), iter(given)
        for word in rest:
            name, value = (word.partition("=")[::2]) if word[:2] == "--" else (word[:2], word[2:].removeprefix("="))
            taken = [word]
            if word == "--":
                taken += rest
            elif name in long_names:
                if word == name and (following := next(rest, None)) is not None:
                    taken.append(value := following)
                self.options[long_names[name]] = value
                if long_names[name] == "--config" and value:
                    self.settings.append(value)
                    continue
            elif word.startswith("-"):
                self.options[word] = ""
            else:
                if not self.positional and (word in commands or word in _ALIASES):
                    self.command = _ALIASES.get(word, word)
                self.positional.append(word)
            self.words += taken
        return self

    def has(self, *options: str) -> bool:
        return not self.options.keys().isdisjoint(options)

    @property
    def is_interactive(self) -> bool:
        return self.command in _INTERACTIVE

    @property
    def takes_profile(self) -> bool:
        return self.command in _WITH_THREADS

    @property
    def runs_elsewhere(self) -> bool:
        """Whether the turns are run by a server that outlives this command."""
        if self.command == "app-server":
            action = self.positional[1:]
            return action[:1] == ["proxy"] or not {"start", "restart", "bootstrap"}.isdisjoint(action)
        return self.command in _ON_THE_DAEMON or self.has("--remote", "--cloud", "--resume")

    @property
    def needs_relay(self) -> bool:
        if self.runs_elsewhere or self.has("-h", "--help", "-V", "--version"):
            return False
        is_server = self.command in ("app-server", "mcp-server") and len(self.positional) == 1
        return is_server or self.command in (*_WITH_THREADS, "debug")

    @property
    def overrides(self) -> list[Json]:
        """The `-c` options, each as a layer of configuration."""
        return [_as_table(setting) for setting in self.settings]


def _as_table(setting: str) -> Json:
    key, _, text = (part.strip() for part in setting.partition("="))
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text.strip("'\"")
    for name in reversed(key.split(".")):
        value = {name: value}
    table: Json = value
    return table
