"""Channels: the upstreams that requests can go to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import SplitResult, parse_qsl, urlsplit

from relaycore.config.routing.providers import CodexProvider
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import without
from relaycore.core.wire.text import suggestion
from relaycore.profiles import Profile
from relaycore.profiles.layers import model_entry
from relaycore.profiles.library import ProfileLibrary

BUILT_IN_CHANNELS = (
    "name=deepseek kind=deepseek url=https://api.deepseek.com key_env=DEEPSEEK_API_KEY",
    "name=openai kind=openai url=https://api.openai.com/v1",
    "name=chatgpt kind=openai url=https://chatgpt.com/backend-api/codex",
)
VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))", re.ASCII)
"""Matches `$NAME` or `${NAME}` in the value of a header or query parameter."""
FIELD = re.compile(r"""\w+="[^"]*"(?!\S)|\w+='[^']*'(?!\S)|\S+""")
"""Matches one `name=value` word of an entry."""

_ENDPOINTS = {"responses": "/responses", "chat": "/chat/completions", "messages": "/messages"}
_KEY_SOURCES = ("key_env", "key_file", "key_command")
_HEADER = re.compile(r"([A-Za-z0-9_-]+)[:=] *([\x20-\x7e]*)")
_OWN_HEADERS = ("host", "content-length", "transfer-encoding", "content-encoding", "connection", "accept-encoding")
_SENSITIVE_NAME = re.compile(
    r"authorization|cookie|(^|(?<!idempotency)(?<!websocket)[-_]|api)key$|token$|secret|password"
    r"|account|organization|openai-project|attestation|^chatgpt-",
    re.IGNORECASE,
)

type Pairs = tuple[tuple[str, str], ...]


def is_sensitive(name: str) -> bool:
    """Whether a header or query parameter of this name holds a credential or names an account."""
    return bool(_SENSITIVE_NAME.search(name))


@dataclass(frozen=True)
class Channel:
    name: str
    profile: Profile = field(repr=False)
    url: str
    key_variables: tuple[str, ...] = ()
    """The environment variables that may hold the key. The first that is set wins."""
    key_file: str | None = None
    key_command: str | None = field(default=None, repr=False)
    proxy: str | None = field(default=None, repr=False)
    headers: Pairs = field(default=(), repr=False)
    query: Pairs = field(default=(), repr=False)
    provider: CodexProvider | None = None
    """The Codex provider that this channel stands for, if any. The client's key is valid only at its address."""

    @property
    def key_source(self) -> str:
        """A description of where the channel's own key comes from. Empty if it has none."""
        command = self.key_command and "its key_command"
        return " or ".join(self.key_variables) or self.key_file or command or ""

    @property
    def other_variables(self) -> list[str]:
        """The environment variables that the headers and the query name."""
        return ["".join(name) for _, value in (*self.headers, *self.query) for name in VARIABLE.findall(value)]

    @property
    def address(self) -> tuple[str, int]:
        return address_of(urlsplit(self.url))

    @property
    def path(self) -> str:
        return urlsplit(self.url).path

    def states_api(self, model: str) -> bool:
        """Whether the protocol was set explicitly, by the channel, its profile or this model's entry."""
        return "api" in self.profile.document or "api" in model_entry(self.profile, self.profile.entry_for(model))


def address_of(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def parse_fields(
    option: str, spec: str, required: Sequence[str], optional: Sequence[str], repeated: Sequence[str] = ()
) -> dict[str, str]:
    """Parse `name=value` words. The values of a `repeated` field are joined with newlines."""
    fields: dict[str, str] = {}
    known = (*required, *optional, *repeated)
    for word in FIELD.findall(spec):
        name, equals, value = word.partition("=")
        if not (equals and value and name.isidentifier()):
            form = " ".join(f"{name}=..." if name in required else f"[{name}=...]" for name in known)
            raise SettingError(f"{option}: write it as {form}, with no space around = and quotes around other spaces")
        if name not in known:
            raise SettingError(f"{option}: unknown field {name}; {suggestion(name, known)}")
        if name in fields and name not in repeated:
            raise SettingError(f"{option}: {name} is given twice in one entry")
        if "\n" in value:
            raise SettingError(f"{option}: {name} must be on one line")
        value = value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value.strip("'\"")
        fields[name] = f"{fields[name]}\n{value}" if name in fields else value
    if missing := [name for name in required if name not in fields]:
        raise SettingError(f"{option}: {missing[0]}= is missing")
    return fields


def parse_channel(spec: str, library: ProfileLibrary) -> Channel:
    optional = ("url", "api", *_KEY_SOURCES, "proxy")
    fields = parse_fields("relay_channel", spec, ("name", "kind"), optional, ("header", "query"))
    if not re.fullmatch(r"[\w.-]+", name := fields["name"]):
        raise SettingError("relay_channel: a name has only letters, digits, dots, dashes and underscores")
    try:
        return _channel(name, fields, library)
    except SettingError as error:
        raise SettingError(f"relay_channel {name}: {error}") from None


def _channel(name: str, fields: dict[str, str], library: ProfileLibrary) -> Channel:
    profile = library.get(fields["kind"])
    if (api := fields.get("api", "").lower()) and api not in _ENDPOINTS:
        raise SettingError(f"unknown api {api!r}; {suggestion(api, _ENDPOINTS)}")
    own_urls = {"chat": profile.chat.url, "messages": profile.messages.url}
    if not (given_url := fields.get("url") or own_urls.get(api or profile.api) or profile.url):
        raise SettingError(f"url= is missing, and the profile {profile.name} has no address")
    url = checked_url(given_url, "url")
    if url.username or url.fragment:
        raise SettingError("url takes no user or fragment; put a key in key_env")
    if fields.get("proxy", "none") != "none":
        checked_url(fields["proxy"], "proxy")
    base = url._replace(query="").geturl().rstrip("/")
    # Vendors' manuals give an endpoint's full URL, which also tells its protocol.
    for named, endpoint in _ENDPOINTS.items():
        if url.path.rstrip("/").endswith(endpoint):
            base, api = base.removesuffix(endpoint), api or named
    headers = tuple(map(_header, fields["header"].split("\n"))) if "header" in fields else ()
    query = tuple(parse_qsl("&".join([url.query, *fields.get("query", "").split("\n")]), keep_blank_values=True))
    for field_name, value in (*headers, *query):
        if re.search(r"key$|token$|secret|password|authorization", field_name, re.I) and not VARIABLE.search(value):
            raise SettingError(f"{field_name} is a secret, so write $VARIABLE in place of its value")
    return Channel(
        name,
        _with_api(api, library.for_channel(fields["kind"], name, base)),
        base,
        _key_variables(fields, profile, url),
        fields.get("key_file"),
        fields.get("key_command"),
        fields.get("proxy"),
        headers,
        query,
    )


def _with_api(api: str, profile: Profile) -> Profile:
    """Return the profile with this protocol set for all of its models."""
    if not api:
        return profile
    models = {name: without(entry, "api") for name, entry in profile.document.get("models", {}).items()}
    return Profile.model_validate(profile.document | {"api": api, "models": models})


def _key_variables(fields: dict[str, str], profile: Profile, url: SplitResult) -> tuple[str, ...]:
    sources = [source for source in _KEY_SOURCES if source in fields]
    if len(sources) > 1:
        raise SettingError(f"give only one of {' and '.join(sources)}")
    if "key_env" not in fields:
        # With a custom `url`, a profile that accepts the client's key does not send its own key to that other host.
        own = urlsplit(profile.url or "")
        is_own_host = url.scheme == own.scheme and address_of(url) == address_of(own)
        is_elsewhere = "url" in fields and profile.takes_client_key and not is_own_host
        return () if sources or is_elsewhere else profile.key_env
    if not re.fullmatch(r"[A-Za-z_]\w*", fields["key_env"], re.ASCII):
        raise SettingError("key_env takes the name of a variable, not the key, and no $")
    return (fields["key_env"],)


def _header(text: str) -> tuple[str, str]:
    if not (found := _HEADER.fullmatch(text)):
        raise SettingError('write a header as header=NAME:VALUE, or header="NAME: A VALUE"')
    if found[1].lower() in _OWN_HEADERS:
        raise SettingError(f"the header {found[1]} is set by the relay")
    return found[1].lower(), found[2]


def checked_url(text: str, what: str) -> SplitResult:
    try:
        url = urlsplit(text)
        if url.scheme in ("http", "https") and address_of(url)[0].encode("idna") and text.isprintable():
            return url
    except ValueError:
        pass
    raise SettingError(f"{what} must look like http://HOST[:PORT] or https://HOST[:PORT]")
