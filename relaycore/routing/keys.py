"""The channels' own secrets, from variables, files and commands. They are held in memory and nowhere else."""

import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from threading import Lock

from relaycore.routing.channels import VARIABLE, Channel, Pairs
from relaycore.routing.credentials import REDACTED, Client, Credential, Redactor, account_of
from relaycore.wire.errors import RelayError
from relaycore.wire.items import digest

_COMMAND_SECONDS = 60


class Keys:
    def __init__(self, channels: Iterable[Channel], environment: Mapping[str, str]) -> None:
        self._keys: dict[Channel, str] = {}
        self._variables: dict[str, str] = {}
        self._secrets: set[str] = set()
        self._fetching = Lock()
        for channel in channels:
            if channel.key_variables:
                values = (environment.get(name, "").strip() for name in channel.key_variables)
                self._keys[channel] = next(filter(None, values), "")
            for _, value in (*channel.headers, *channel.query):
                for name in map("".join, VARIABLE.findall(value)):
                    self._variables[name] = environment.get(name, "").strip()
        self._secrets.update(self._keys.values(), self._variables.values())

    def has_key(self, channel: Channel) -> bool:
        """A file or a command is trusted to give one until it is asked."""
        return bool(self._keys.get(channel) or channel.key_file or channel.key_command)

    def needs_fetching(self, channel: Channel) -> bool:
        return bool(channel.key_file or channel.key_command) and channel not in self._keys

    def fetch(self, channel: Channel) -> None:
        """Blocks: a password manager may be waiting for the user."""
        with self._fetching:
            if self.needs_fetching(channel):
                key = _fetched(channel)
                self._secrets = self._secrets | {key}
                self._keys = {**self._keys, channel: key}

    def forget(self, channel: Channel) -> None:
        """After the upstream has refused it, since the file or the command may have a new one."""
        if channel.key_file or channel.key_command:
            self._keys = {one: key for one, key in self._keys.items() if one != channel}

    def channel_of(self, key: str) -> Channel | None:
        return next((channel for channel, its_key in self._keys.items() if key and key == its_key), None)

    def credential(self, channel: Channel, client: Client, addressed: Sequence[Channel] = ()) -> Credential:
        """`addressed` are the channels at the host that the client asked for."""
        credential = self._credential(channel, client, addressed)
        if addressed and (provider := addressed[0].provider) and addressed[0].address != channel.address:
            return replace(credential, withheld=provider.own_names)
        return credential

    def _credential(self, channel: Channel, client: Client, addressed: Sequence[Channel]) -> Credential:
        if channel.provider and channel.provider.account not in ("", digest(client.chatgpt_account)):
            message = "Codex's login has changed, and with it the workspace's address and region."
            raise RelayError(f"{message} Run `relaycore codex` or `relaycore install` again.", "login_changed")
        if channel.provider and not client.key:
            keyed = (one for one in addressed if one.name == channel.name and self.has_key(one))
            channel = next(keyed, channel)
        if self.needs_fetching(channel):
            self.fetch(channel)
        extras = self._filled(channel, channel.headers), self._filled(channel, channel.query)
        if key := self._keys.get(channel):
            if not (key.isascii() and key.isprintable()):
                raise RelayError(f"{channel.key_source} holds characters that no key has.", "invalid_key")
            return Credential(key, account_of(channel, Client(key)), *extras)
        if channel.key_variables and not (channel in addressed and client.key):
            message = f"Channel {channel.name} needs its key in {channel.key_source}, which is not set for the relay."
            raise RelayError(message, "missing_key")
        is_own_address = bool(addressed and addressed[0].provider and addressed[0].address == channel.address)
        if is_own_address and client.key != REDACTED:
            return Credential(None, account_of(channel, client), *extras)
        has_secret_header = any(VARIABLE.search(value) and "key" in name for name, value in channel.headers)
        if (has_secret_header or not channel.profile.takes_client_key) and channel not in addressed:
            return Credential("", account_of(channel, Client()), *extras)
        if client.key == REDACTED:
            raise RelayError(f"A replay has no key for channel {channel.name}; give it a key_env.", "missing_key")
        if addressed and (provider := addressed[0].provider) and client.key:
            if not channel.profile.serves_codex_models:
                return Credential("", account_of(channel, Client()), *extras)
            message = f"The client sent the key of its provider {provider.id}, which must not go to {channel.name}."
            raise RelayError(f"{message} Choose another model, or give {channel.name} a key_env.", "wrong_key")
        rightful = self.channel_of(client.key)
        if channel not in addressed:
            rightful = rightful or next((one for one in addressed if one.key_source and not self.has_key(one)), None)
        if rightful:
            message = f"The client sent the key of channel {rightful.name}, which must not go to {channel.name}."
            raise RelayError(f"{message} Choose another model, or give {channel.name} a key_env.", "wrong_key")
        return Credential(None, account_of(channel, client), *extras)

    def redactor(self, *others: str) -> Redactor:
        """It also knows the keys that are fetched later."""
        return Redactor(others, lambda: self._secrets)

    def _filled(self, channel: Channel, pairs: Pairs) -> Pairs:
        def value_of(name: str) -> str:
            if not (value := self._variables[name]):
                raise RelayError(f"Channel {channel.name} needs {name}, which is not set for the relay.", "missing_key")
            if not (value.isascii() and value.isprintable()):
                raise RelayError(f"{name} holds characters that no header or query can.", "invalid_key")
            return value

        return tuple((name, VARIABLE.sub(lambda one: value_of(one[1] or one[2]), value)) for name, value in pairs)


def _fetched(channel: Channel) -> str:
    """The first line, as password managers print it. Their other output is never shown, since it may be secret."""
    try:
        if channel.key_file:
            text = Path(channel.key_file).expanduser().read_text(encoding="utf-8-sig")
        else:
            words = [
                str(Path(one).expanduser()) if one[:2] == "~/" else one
                for one in shlex.split(channel.key_command or "")
            ]
            done = subprocess.run(
                words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_SECONDS, check=True
            )
            text = done.stdout.decode("utf-8-sig")
    except subprocess.CalledProcessError as error:
        reason = f"it ended with status {error.returncode}"
    except subprocess.TimeoutExpired:
        reason = f"it did not end in {_COMMAND_SECONDS} seconds"
    except OSError as error:
        reason = str(error.strerror)
    except ValueError as error:
        reason = "it is not UTF-8 text" if isinstance(error, UnicodeError) else str(error)
    else:
        if key := text.strip().partition("\n")[0].strip():
            return key
        reason = "it is empty"
    raise RelayError(f"Channel {channel.name} gets no key from {channel.key_source}: {reason}.", "missing_key")
