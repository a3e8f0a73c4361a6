"""Clients' identities, upstream credentials, and the redaction of secrets."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

import orjson

from relaycore.config.routing.channels import Channel, Pairs
from relaycore.config.routing.side_jobs import CodexMetadata
from relaycore.core.wire.items import digest, loads_exactly
from relaycore.core.wire.text import replace_keys

REDACTED = "[redacted]"
KEY_HEADERS = ("authorization", "api-key", "x-api-key")
TOKEN_HEADER = "x-relay-token"
PROBE_HEADER = "x-relay-probe"
# Shorter values are dummies such as "test", and replacing them would mangle ordinary text.
_SHORTEST_SECRET = 12


@dataclass(frozen=True)
class ClientIdentity:
    """The sender of a request, as its headers identify it."""

    key: str = field(default="", repr=False)
    chatgpt_account: str = field(default="", repr=False)
    thread: str = ""
    parent_thread: str = ""
    is_openai_sdk: bool = False
    is_codex: bool = False
    metadata: CodexMetadata = field(default_factory=CodexMetadata)
    is_interactive: bool = False
    """Whether this is a Codex that a person types into, and not `codex exec` or an SDK."""

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> "ClientIdentity":
        thread = headers.get("thread-id", "")
        parent = headers.get("x-codex-parent-thread-id") or headers.get("session-id", "")
        key = headers.get("authorization", "").strip().rpartition(" ")[2]
        key = key or headers.get("api-key") or headers.get("x-api-key", "")
        is_codex = "x-codex-window-id" in headers or headers.get("originator", "").lower().startswith("codex")
        account, is_openai_sdk = headers.get("chatgpt-account-id", ""), "x-stainless-lang" in headers
        is_interactive = is_codex and not headers.get("originator", "").lower().startswith(("codex_exec", "codex_sdk"))
        return cls(key, account, thread, parent, is_openai_sdk, is_codex, CodexMetadata.read(headers), is_interactive)

    @cached_property
    def owner(self) -> str:
        """A hash that identifies the user. For a ChatGPT login it is of the account, because the token rotates."""
        return digest(f"account {self.chatgpt_account}" if self.chatgpt_account else f"key {self.key}", 32)


@dataclass(frozen=True)
class Credential:
    """How one request authenticates to its upstream."""

    key: str | None = field(repr=False)
    """The key to send. None forwards the client's key, and an empty string sends none."""
    account: str
    """A hash of the address and identity that can decrypt the ciphertext in this request's answer."""
    headers: Pairs = field(default=(), repr=False)
    query: Pairs = field(default=(), repr=False)
    withheld: tuple[str, ...] = ()
    """The names of the client's headers and query parameters that are meant for another host."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """The key, and the value of each variable in `headers` and `query`."""

    def all_headers(self, channel: Channel) -> dict[str, str]:
        name = channel.profile.key_header.lower()
        key = {name: f"Bearer {self.key}" if name == "authorization" else self.key} if self.key else {}
        return key | dict(self.headers)


def account_of(channel: Channel, client: ClientIdentity) -> str:
    return digest(f"{channel.url} {client.owner}")


class Redactor:
    """Removes known secrets from text, since an upstream's error or a tool's output can repeat them."""

    def __init__(self, secrets: Iterable[str] = (), more: Callable[[], Iterable[str]] = tuple) -> None:
        self._given, self._more = tuple(secrets), more

    def __call__(self, data: bytes) -> bytes:
        for secret in spellings_of(frozenset((*self._given, *self._more()))):
            data = data.replace(secret, REDACTED.encode())
        return data

    def finds(self, text: str) -> bool:
        data = text.encode(errors="replace")
        return self(data) != data

    def text(self, text: str) -> str:
        return self(text.encode(errors="replace")).decode()


class KeyRemover(Redactor):
    """Also removes whatever looks like a key, from text that the relay did not write and will print."""

    def __call__(self, data: bytes) -> bytes:
        text = super().__call__(data).decode("latin-1")
        return replace_keys(text, lambda prefix: f"{prefix}...").encode("latin-1")

    def json(self, value: Any) -> Any:
        return loads_exactly(self(orjson.dumps(value)))


@lru_cache(maxsize=64)
def spellings_of(secrets: frozenset[str]) -> list[bytes]:
    """Return each secret in its raw, URL-escaped and JSON-escaped forms, longest first."""
    long_enough = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET and secret.isascii()]
    forms = {
        form.encode()
        for secret in long_enough
        for form in (secret, quote(secret), quote_plus(secret), secret.replace("/", "\\/"))
    }
    return sorted(forms, key=len, reverse=True)
