"""Keys in what the relay did not write: an error that Codex stored, a HAR file, a tool's output."""

import os
import re

from relaycore.routing.credentials import Redactor
from relaycore.routing.keys import Keys
from relaycore.settings import Settings

# At the start of a word, which in JSON may follow an escape.
_USUAL_KEY = re.compile(rb"sk-(?:(?<!\wsk-)|(?<=\\[nrt]sk-))[\w-]{16,}")


class KeyRemover:
    """For printing. It removes the keys that are known, and what only looks like one."""

    def __init__(self, known: Redactor) -> None:
        self._known = known

    @classmethod
    def of(cls, settings: Settings, *others: str) -> "KeyRemover":
        own = (os.environ.get(name, "") for name in ("CODEX_API_KEY", "OPENAI_API_KEY"))
        return cls(Keys(settings.router.channels.values()).redactor(*own, *others))

    def __call__(self, data: bytes) -> bytes:
        return _USUAL_KEY.sub(b"sk-...", self._known(data))

    def text(self, text: str) -> str:
        return text and self(text.encode(errors="replace")).decode()
