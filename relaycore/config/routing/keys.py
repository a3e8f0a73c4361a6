"""The channels' keys, from variables, files and commands. They stay in memory; only hashes of them are stored."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

from relaycore.config.routing.channels import VARIABLE, Channel, Pairs
from relaycore.config.routing.credentials import REDACTED, ClientIdentity, Credential, KeyRemover, Redactor, account_of
from relaycore.config.routing.environment import relay_environment
from relaycore.config.routing.network import proxy_passwords
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.items import digest, json_text

CODEX_KEY_VARIABLES = ("CODEX_API_KEY", "OPENAI_API_KEY")
SECONDS = 60
"""How long a key's file or command may take. A password manager may be waiting for the user."""
_TOO_SLOW = f"it did not end in {SECONDS} seconds"
_MAX_BYTES = 64 * 1024
_POLL_SECONDS = 0.01

type _Source = tuple[str | None, str | None]
"""A key's file and command, of which at most one is set."""


class Keys:
    """Holds the channels' keys, and decides which credential a request may use."""

    def __init__(self, channels: Iterable[Channel], environment: Mapping[str, str] | None = None) -> None:
        self._channels = list(channels)
        self._environment = relay_environment() if environment is None else dict(environment)
        self._fetched: dict[_Source, str] = {}
        self._fetching: dict[_Source, Future[str]] = {}
        self._secrets = {value for channel in self._channels for value in self._variables_of(channel)}
        self._secrets |= {*map(self._key, self._channels), *proxy_passwords(self._channels, self._environment)}

    def take_over(self, earlier: "Keys") -> None:
        """Keep the keys that were fetched under earlier settings, so that a password manager does not ask again."""
        self._fetched, self._fetching = dict(earlier._fetched), earlier._fetching
        self._secrets = self._secrets | earlier._secrets

    def has_key(self, channel: Channel) -> bool:
        """Whether the channel has a key of its own. A file or a command is assumed to give one."""
        return bool(self._key(channel) or channel.key_file or channel.key_command)

    def lacks_key(self, channel: Channel) -> bool:
        """Whether the channel names a variable for its key, and that is not set."""
        return bool(channel.key_source) and not self.has_key(channel)

    def needs_fetching(self, channel: Channel) -> bool:
        return self.has_key(channel) and not self._key(channel)

    async def credential_when_ready(
        self, channel: Channel, client: ClientIdentity, addressed: Sequence[Channel] = ()
    ) -> Credential:
        """Return `credential` without blocking the event loop. Turns that need the same key share one fetch."""
        import asyncio  # Slow to import, and `relaycore codex` has no loop.

        if self.needs_fetching(holder := self._key_holder(channel, client, addressed)):
            with self._fetch(holder) as future:
                self._keep(holder, await asyncio.wait_for(asyncio.wrap_future(future), SECONDS))
        return self.credential(channel, client, addressed)

    def forget(self, channel: Channel) -> None:
        """Drop a key that the upstream refused, since its file or command may now give a new one."""
        for one in (channel, *(one for one in self._channels if one.name == channel.name)):
            self._fetched.pop(_source_of(one), None)

    def channel_of(self, key: str) -> Channel | None:
        return next((channel for channel in self._channels if key and key == self._key(channel)), None)

    def credential(self, channel: Channel, client: ClientIdentity, addressed: Sequence[Channel] = ()) -> Credential:
        """Return the credential for a request, blocking while a key is fetched.

        `addressed` are the channels at the host that the client asked for.
        """
        if self.needs_fetching(holder := self._key_holder(channel, client, addressed)):
            with self._fetch(holder) as future:
                self._keep(holder, future.result(SECONDS))
        headers, query = self._expanded(holder, holder.headers), self._expanded(holder, holder.query)
        key = self._key_to_send(holder, client, addressed)
        account = account_of(holder, client if key is None else ClientIdentity(key))
        provider = addressed[0].provider if addressed else None
        withheld = provider.own_names if provider and addressed[0].address != channel.address else ()
        return Credential(key, account, headers, query, withheld, (key or "", *self._variables_of(holder)))

    def redactor(self, *others: str) -> Redactor:
        """Return a redactor for these secrets and all known keys, including those fetched later."""
        return Redactor(others, lambda: self._secrets)

    def remover(self, *others: str) -> KeyRemover:
        """Like `redactor`, for what a command prints. It also removes Codex's key, and whatever looks like a key."""
        of_codex = (os.environ.get(name, "") for name in CODEX_KEY_VARIABLES)
        return KeyRemover((*of_codex, *others), lambda: self._secrets)

    def _key_holder(self, channel: Channel, client: ClientIdentity, addressed: Sequence[Channel]) -> Channel:
        """Return the channel whose key to use. If a Codex provider sent no key, that may be the configured channel."""
        if channel.provider and channel.provider.account not in ("", digest(client.chatgpt_account)):
            message = "Codex's login has changed, and with it the workspace's address and region."
            raise RelayError(f"{message} Run `relaycore codex` or `relaycore install` again.", "login_changed")
        if channel.provider and not client.key:
            return next((one for one in addressed if one.name == channel.name and self.has_key(one)), channel)
        return channel

    def _key_to_send(self, channel: Channel, client: ClientIdentity, addressed: Sequence[Channel]) -> str | None:
        """Choose a `Credential.key`: the channel's own, the client's or none. Raise if it is another vendor's."""
        if key := self._key(channel):
            if not (key.isascii() and key.isprintable()):
                raise RelayError(f"{channel.key_source} holds characters that no key has.", "invalid_key")
            return key
        if channel.key_variables and not (channel in addressed and client.key):
            message = f"Channel {channel.name} needs its key in {channel.key_source}, which is not set for the relay."
            raise RelayError(message, "missing_key")
        provider = addressed[0].provider if addressed else None
        if provider and addressed[0].address == channel.address and client.key != REDACTED:
            return None
        has_secret_header = any(VARIABLE.search(value) and "key" in name for name, value in channel.headers)
        is_for_openai = bool(client.chatgpt_account) and not channel.profile.serves_codex_models
        if (has_secret_header or is_for_openai or not channel.profile.takes_client_key) and channel not in addressed:
            return ""
        if client.key == REDACTED:
            raise RelayError(f"A replay has no key for channel {channel.name}; give it a key_env.", "missing_key")
        # Check the profile's name, so that no profile of the user's can obtain the ChatGPT login.
        is_own_login = client.chatgpt_account and channel.profile.name == "chatgpt"
        if provider and not is_own_login:
            if not (client.key and channel.profile.serves_codex_models):
                return ""
            raise _wrong_key(f"its key for {provider.id}", channel)
        key_owner = self.channel_of(client.key)
        if channel not in addressed and not is_own_login:
            keyed = (one for one in addressed if one.key_source and (client.key or not self.has_key(one)))
            key_owner = key_owner or next(keyed, None)
        if key_owner:
            raise _wrong_key(f"the key of channel {key_owner.name}", channel)
        return None

    def _expanded(self, channel: Channel, pairs: Pairs) -> Pairs:
        def value_of(name: str) -> str:
            if not (value := self._variable(name)):
                raise RelayError(f"Channel {channel.name} needs {name}, which is not set for the relay.", "missing_key")
            if not (value.isascii() and value.isprintable()):
                raise RelayError(f"{name} holds characters that no header or query can.", "invalid_key")
            return value

        return tuple((name, VARIABLE.sub(lambda one: value_of(one[1] or one[2]), value)) for name, value in pairs)

    def _variables_of(self, channel: Channel) -> list[str]:
        return list(map(self._variable, channel.other_variables))

    def _variable(self, name: str) -> str:
        return self._environment.get(name, "").strip()

    def _key(self, channel: Channel) -> str:
        from_variables = filter(None, map(self._variable, channel.key_variables))
        return next(from_variables, self._fetched.get(_source_of(channel), ""))

    def _keep(self, channel: Channel, key: str) -> None:
        self._secrets = self._secrets | {key}  # Other threads read it.
        self._fetched[_source_of(channel)] = key

    @contextmanager
    def _fetch(self, channel: Channel) -> Iterator[Future[str]]:
        """Yield the fetch that is in progress for this channel, or start one."""
        source = _source_of(channel)
        future = self._fetching.get(source)
        if future is None or (future.done() and future.exception()):
            future = self._fetching[source] = start_fetching(channel)
        try:
            yield future
        except (KeyUnavailable, TimeoutError) as error:
            reason = str(error) or _TOO_SLOW
            message = f"Channel {channel.name} gets no key from {channel.key_source}: {reason}."
            raise RelayError(message, "missing_key") from None
        self._fetching.pop(source, None)


def _wrong_key(key_description: str, channel: Channel) -> RelayError:
    message = f"The client sent {key_description}, which must not go to {channel.name}."
    return RelayError(f"{message} Choose another model, or give {channel.name} a key_env.", "wrong_key")


def _source_of(channel: Channel) -> _Source:
    return channel.key_file, channel.key_command


def key_id(channel: Channel, credential: Credential, owner: str) -> str:
    """Return a hash that identifies a request's key. If the client's key is forwarded, `owner` is hashed instead.

    A key command may give a new token every hour for one account, so the command is hashed, not its token.
    """
    if channel.key_command:
        return digest(json_text([channel.url, channel.key_command]), 12)
    key = owner if credential.key is None else credential.key
    return digest(json_text([channel.url, key, credential.headers, credential.query]), 12)


def expected_key_id(channel: Channel, keys: Keys, owner: str) -> str:
    """Return the `key_id` that a request would have, without running a command or waiting on a pipe."""
    is_slow = channel.key_command or (channel.key_file and not Path(channel.key_file).expanduser().is_file())
    try:
        credential = Credential(None, "") if is_slow else keys.credential(channel, ClientIdentity())
    except RelayError:
        credential = Credential(None, "")
    return key_id(channel, credential, owner)


class KeyUnavailable(Exception):
    """A file or command gave no key. The message never quotes its output, which may be secret."""


def start_fetching(channel: Channel) -> Future[str]:
    """Fetch a channel's key in its own thread, so that a source that hangs does not block other channels."""
    future: Future[str] = Future()
    future.set_running_or_notify_cancel()  # A turn that stops waiting must not cancel it for the others.

    def fetch() -> None:
        try:
            future.set_result(_first_line(_read(channel)))
        except OSError as error:
            future.set_exception(KeyUnavailable(error.strerror))
        except Exception as error:
            future.set_exception(KeyUnavailable(error))

    Thread(target=fetch, name="relaycore-key", daemon=True).start()
    return future


def command_words(command: str) -> list[str]:
    if Path(command).is_absolute() and shutil.which(command):  # A program alone, whose path may have spaces.
        return [command]
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if sys.platform == "win32":
        words.escape = ""  # There a backslash is part of a path.
    return [str(Path(word).expanduser()) if word[:2] in ("~/", "~\\") else word for word in words]


def _read(channel: Channel) -> bytes:
    if channel.key_command:
        return _output_of(*command_words(channel.key_command))
    with Path(channel.key_file or "").expanduser().open("rb") as file:
        return file.read(_MAX_BYTES + 1)


def _output_of(program: str = "", *arguments: str) -> bytes:
    """Read a command's output until it exits, not until the pipe closes: an agent that it started may hold that."""
    command, output, deadline = [shutil.which(program) or program, *arguments], b"", time.monotonic() + SECONDS
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        os.set_blocking(process.stdout.fileno(), False)
        status = None
        while status is None and len(output) <= _MAX_BYTES and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            status = process.poll()
            output += process.stdout.read(_MAX_BYTES) or b""
        process.kill()
    if status:
        raise KeyUnavailable(f"it ended with status {status}")
    if status is None and len(output) <= _MAX_BYTES:
        raise KeyUnavailable(_TOO_SLOW)
    return output


def _first_line(content: bytes) -> str:
    """Return the first line, which is where password managers print the secret."""
    if len(content) > _MAX_BYTES:
        raise KeyUnavailable(f"it gives more than {_MAX_BYTES // 1024} KiB")
    try:
        key = content.decode("utf-8-sig").strip().partition("\n")[0].strip()
    except UnicodeError:
        raise KeyUnavailable("it is not UTF-8 text") from None
    if not key:
        raise KeyUnavailable("it is empty")
    return key
