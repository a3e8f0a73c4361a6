"""Codex's own model providers, each relayed to the address that it had without the relay.

Codex is given a base URL that starts with `/via/KEY`. The key is only a name: the address comes from the launcher or
from what `install` noted, so that no client can choose where the relay connects.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.items import digest

PREFIX = "/via/"
VARIABLE = "RELAYCORE_PROVIDERS"
FILE_NAME = "providers.json"
REGION_HEADER = "x-openai-account-routing-override"


class CodexProvider(NamedTuple):
    """One of Codex's model providers, with the address that it had without the relay."""

    id: str
    url: str
    kind: str = ""
    """The name of the profile that its settings suggest, if any."""
    account: str = ""
    """A hash of the ChatGPT workspace that this address and region are for."""
    region: str = ""
    own_names: tuple[str, ...] = ()
    """The names of the headers and query parameters that its settings add. Any of them may hold a key."""

    @property
    def name(self) -> str:
        return re.sub(r"[^A-Za-z0-9_.-]", "_", self.id)

    @property
    def key(self) -> str:
        return f"{self.name}-{digest(' '.join((self.url, self.kind, self.account, self.region, *self.own_names)), 8)}"


def as_text(providers: Iterable[CodexProvider]) -> str:
    return json.dumps([provider._asdict() for provider in providers])


def folder_in(home: Path) -> Path:
    """Return the folder that holds one subfolder for each installed Codex home."""
    return home / "installed"


class CodexProviders:
    """Looks up providers by the key in a `/via/` URL."""

    def __init__(self, home: Path, environment: Mapping[str, str]) -> None:
        self._folder = folder_in(home)
        self._known: dict[str, CodexProvider] = {}
        self._add(environment.get(VARIABLE, "[]"))

    def get(self, key: str) -> CodexProvider:
        if key not in self._known:  # `install` may have run since the relay started.
            for path in self._folder.glob(f"*/{FILE_NAME}"):
                with suppress(OSError, ValueError):
                    self._add(path.read_text(encoding="utf-8"))
        if key not in self._known:
            message = f"This relay knows no provider {key}. Run `relaycore install` again, with its state folder."
            raise RelayError(message, "unknown_provider")
        return self._known[key]

    def _add(self, text: str) -> None:
        with suppress(ValueError, TypeError):
            found = (CodexProvider(**one | {"own_names": tuple(one.get("own_names", ()))}) for one in json.loads(text))
            self._known |= {provider.key: provider for provider in found}
