"""Whose key goes where, and how keys are kept out of everything that is written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from relaycore.routing.channels import Channel
from relaycore.wire.errors import RelayError
from relaycore.wire.items import digest

REDACTED = "[redacted]"
TOKEN_HEADER = "x-relay-token"
_SENSITIVE_NAME = re.compile(
    r"authorization|cookie|(^|(?<!idempotency)[-_]|api)key$|token$|secret|password"
    r"|account|organization|openai-project|attestation|^chatgpt-",
    re.IGNORECASE,
)
# Shorter values are dummies such as "test", and replacing them would mangle ordinary text.
_SHORTEST_SECRET = 12


def is_sensitive(name: str) -> bool:
    """Whether a header or query parameter of this name holds a credential or names an account."""
    return bool(_SENSITIVE_NAME.search(name))


@dataclass(frozen=True)
class Client:
    """Who is asking, by the request's headers."""

    key: str = field(default="", repr=False)
    chatgpt_account: str = field(default="", repr=False)
    thread: str = ""
    parent_thread: str = ""
    is_openai_sdk: bool = False

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> "Client":
        thread = headers.get("thread-id", "")
        parent = headers.get("x-codex-parent-thread-id") or headers.get("session-id", "")
        key = headers.get("authorization", "").strip().rpartition(" ")[2]
        key = key or headers.get("api-key") or headers.get("x-api-key", "")
        return cls(key, headers.get("chatgpt-account-id", ""), thread, parent, "x-stainless-lang" in headers)

    @property
    def owner(self) -> str:
        """A ChatGPT login's token rotates; its account does not."""
        return digest(f"account {self.chatgpt_account}" if self.chatgpt_account else f"key {self.key}", 32)


@dataclass(frozen=True)
class Credential:
    key: str | None = field(repr=False)
    """None passes the client's own on."""
    account: str
    """A hash of the place and identity that can open what this request's answer seals."""


def account_of(channel: Channel, client: Client) -> str:
    return digest(f"{channel.url} {client.owner}")


class Keys:
    def __init__(self, channels: Iterable[Channel], environment: Mapping[str, str]) -> None:
        self._keys = {channel: environment.get(channel.key_env, "").strip() for channel in channels if channel.key_env}

    def has_key(self, channel: Channel) -> bool:
        return bool(self._keys.get(channel))

    def channel_of(self, key: str) -> Channel | None:
        return next((channel for channel, its_key in self._keys.items() if key and key == its_key), None)

    def credential(self, channel: Channel, client: Client, addressed: Sequence[Channel] = ()) -> Credential:
        """`addressed` are the channels at the host that the client asked a regular proxy for."""
        if key := self._keys.get(channel):
            if not (key.isascii() and key.isprintable()):
                raise RelayError(f"{channel.key_env} holds characters that no key has.", "invalid_key")
            return Credential(key, account_of(channel, Client(key)))
        if channel.key_env and not (channel in addressed and client.key):
            message = f"Channel {channel.name} needs its key in {channel.key_env}, which is not set for the relay."
            raise RelayError(message, "missing_key")
        if client.key == REDACTED:
            raise RelayError(f"A replay has no key for channel {channel.name}; give it a key_env.", "missing_key")
        rightful = self.channel_of(client.key)
        if channel not in addressed:
            rightful = rightful or next((one for one in addressed if one.key_env and not self.has_key(one)), None)
        if rightful:
            message = f"The client sent the key of channel {rightful.name}, which must not go to {channel.name}."
            raise RelayError(f"{message} Choose another model, or give {channel.name} a key_env.", "wrong_key")
        return Credential(None, account_of(channel, client))

    def censor(self, *others: str) -> "Censor":
        return Censor((*self._keys.values(), *others))


class Censor:
    """Removes known secrets from text, since an upstream's error or a tool's output can repeat them."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        long_enough = {secret for secret in secrets if len(secret) >= _SHORTEST_SECRET and secret.isascii()}
        self._secrets = sorted((secret.encode() for secret in long_enough), key=len, reverse=True)

    def __call__(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, REDACTED.encode())
        return data

    def text(self, text: str) -> str:
        return self(text.encode(errors="replace")).decode()
