"""Channels: the upstreams that requests can go to."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from urllib.parse import SplitResult, urlsplit

from relaycore.repair import Kind

BUILT_IN_CHANNELS = (
    "name=deepseek kind=deepseek url=https://api.deepseek.com key_env=DEEPSEEK_API_KEY",
    "name=openai kind=openai url=https://api.openai.com/v1",
    "name=chatgpt kind=openai url=https://chatgpt.com/backend-api/codex",
)
_KINDS: dict[str, Kind] = {"deepseek": "deepseek", "openai": "openai"}


class SettingError(ValueError):
    """A setting that cannot be used. The message is one line, and never repeats what might be a key."""


def suggestion(word: str, known: Iterable[str]) -> str:
    known = list(known)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {close[0]}?"
    return f"use one of: {', '.join(known)}" if len(known) < 10 else "see mitm.conf.example"


@dataclass(frozen=True)
class Channel:
    name: str
    kind: Kind
    url: str
    key_env: str | None = None
    proxy: str | None = field(default=None, repr=False)

    @property
    def address(self) -> tuple[str, int]:
        return address_of(urlsplit(self.url))

    @property
    def path(self) -> str:
        return urlsplit(self.url).path

    @property
    def is_chatgpt(self) -> bool:
        return self.kind == "openai" and (self.name == "chatgpt" or self.url.endswith("/backend-api/codex"))


def address_of(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def parse_channels(specs: Sequence[str]) -> dict[str, Channel]:
    """The built-in channels, and the user's, which replace those of the same name."""
    own = [parse_channel(spec) for spec in specs]
    names = [channel.name for channel in own]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise SettingError(f"relay_channel: two channels are named {twice}")
    return {channel.name: channel for channel in (*map(parse_channel, BUILT_IN_CHANNELS), *own)}


def parse_fields(option: str, spec: str, required: Sequence[str], optional: Sequence[str]) -> dict[str, str]:
    """Read `name=value` words."""
    fields: dict[str, str] = {}
    for word in spec.split():
        name, equals, value = word.partition("=")
        if not (equals and value and name.isidentifier()):
            form = " ".join([*(f"{name}=..." for name in required), *(f"[{name}=...]" for name in optional)])
            raise SettingError(f"{option}: write it as {form}, with no space around =")
        if name not in (*required, *optional):
            raise SettingError(f"{option}: unknown field {name}; {suggestion(name, (*required, *optional))}")
        if name in fields:
            raise SettingError(f"{option}: {name} is given twice in one entry")
        fields[name] = value.strip("'\"")
    if missing := [name for name in required if name not in fields]:
        raise SettingError(f"{option}: {missing[0]}= is missing")
    return fields


def parse_channel(spec: str) -> Channel:
    fields = parse_fields("relay_channel", spec, ("name", "kind", "url"), ("key_env", "proxy"))
    if not re.fullmatch(r"[\w.-]+", name := fields["name"]):
        raise SettingError("relay_channel: a name has only letters, digits, dots, dashes and underscores")
    if (kind := fields["kind"].lower()) not in _KINDS:
        raise SettingError(f"relay_channel {name}: unknown kind {kind!r}; {suggestion(kind, _KINDS)}")
    if "key_env" in fields and not re.fullmatch(r"[A-Za-z_]\w*", fields["key_env"], re.ASCII):
        raise SettingError(f"relay_channel {name}: key_env takes the name of a variable, not the key, and no $")
    url = checked_url(fields["url"], f"relay_channel {name}: url")
    if url.username or url.query or url.fragment:
        raise SettingError(f"relay_channel {name}: url takes no user, query or fragment; put a key in key_env")
    if fields.get("proxy", "none") != "none":
        checked_url(fields["proxy"], f"relay_channel {name}: proxy")
    base = url.geturl().rstrip("/").removesuffix("/responses")
    return Channel(name, _KINDS[kind], base, fields.get("key_env"), fields.get("proxy"))


def checked_url(text: str, what: str) -> SplitResult:
    try:
        url = urlsplit(text)
        if url.scheme in ("http", "https") and address_of(url)[0].encode("idna") and text.isprintable():
            return url
    except ValueError:
        pass
    raise SettingError(f"{what} must look like http://HOST[:PORT] or https://HOST[:PORT]")
