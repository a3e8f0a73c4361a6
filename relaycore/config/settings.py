"""The relay's options, declared once for mitmproxy, the command line and the docs, and how they are loaded."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from relaycore.config.costs import parse_budget, parse_prices
from relaycore.config.routing.channels import Channel
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.routes import Router
from relaycore.core.repair import RULE_NAMES
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.text import suggestion
from relaycore.profiles.files import parse_yaml
from relaycore.profiles.library import ProfileLibrary
from storage import Config

CONF_NAME = "mitm.conf"
RUN_VARIABLE = "RELAYCORE_RUN"
"""Gives a relay the id that it writes into `JournalEntry.run`."""
_PREFIX = "relay_"
_LOCATION_OPTIONS = ("relay_home", "relay_session_blob_dir", "mode", "listen_host", "listen_port")
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}

type OptionValue = bool | int | str | tuple[str, ...]


def _option[T](default: T, help: str) -> T:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Options:
    """The value of every option. Users write the names with `relay_` in front."""

    channel: tuple[str, ...] = _option(
        (), "An upstream: name=NAME kind=PROFILE [url=BASE_URL] [key_env=VAR] [proxy=URL]."
    )
    route: tuple[str, ...] = _option((), "MODEL_GLOB=CHANNEL[:UPSTREAM_MODEL][,CHANNEL...]. The first match wins.")
    price: tuple[str, ...] = _option((), "model=GLOB input=N cached=N output=N currency=CODE, for a million tokens.")
    budget: tuple[str, ...] = _option((), "limit=N currency=CODE per=thread|day|month [channel=NAME] [model=GLOB].")
    home: str = _option("", "The state folder; empty means the platform's user data folder.")
    token_env: str = _option("", "The variable that holds the token with which other machines are served.")
    repair: bool = _option(True, "Repair requests. Off, they are only routed, which shows the raw failure.")
    heal: bool = _option(True, "After an unknown refusal, try remedies inside the same request, and remember them.")
    lesson_seconds: int = _option(604_800, "A lesson that holds for a whole channel expires after this long.")
    retry_seconds: int = _option(60, "How long a turn may wait in all for an overload or a rate limit to pass.")
    outage_failover: bool = _option(False, "Let a route's later targets answer while the thread's own is down.")
    keep_alive_seconds: int = _option(
        2, "Once its stream is open, a client that has heard nothing for this long gets a keep-alive."
    )
    silence_seconds: int = _option(1800, "A turn fails when its upstream has sent nothing for this long.")
    stall_seconds: int = _option(
        30, "A connection counts as dead when connecting, sending or its acknowledgements stall for this long."
    )
    wait_for_network: bool = _option(
        True, "While an upstream cannot be reached, keep Codex's turn waiting. Off, Codex gets a 502."
    )
    search: str = _option("", "The channel that answers Codex's web searches, which costs money; empty is off.")
    websocket: bool = _option(True, "Serve clients over WebSocket. Off, an upgrade gets 426 and Codex uses HTTP.")
    cache_bytes: int = _option(83_886_080, "Recent requests of this size in all stay parsed, in four times the memory.")
    recover_dsml: bool = _option(True, "Turn tool calls that DeepSeek leaked as text into real calls.")
    keep_failures: int = _option(50, "How many failed turns to keep as dumps; 0 keeps none.")
    session_log: bool = _option(True, "Keep the session log.")
    session_storage_mode: str = _option(Config.storage_mode, "incremental, shadow or legacy.")
    session_retention_seconds: int = _option(
        Config.retention_seconds, "A thread is deleted this long after its last turn."
    )
    session_rebuild_concurrency: int = _option(
        Config.rebuild_concurrency, "How many turns are rebuilt at once, held to 1-4."
    )
    session_max_bytes: int = _option(Config.max_bytes, "The largest turn, decompressed, held to 1 MiB-1 GiB.")
    session_cache_bytes: int = _option(Config.cache_bytes, "The size of the cache of recent turns.")
    session_blob_dir: str = _option(
        Config.blob_dir, "The folder for long strings; empty means blobs/ in the state folder."
    )
    session_blob_threshold_bytes: int = _option(Config.blob_threshold_bytes, "A longer string moves to a blob file.")
    session_blob_retention_seconds: int = _option(
        Config.blob_retention_seconds, "A blob that no thread needs is deleted this long after its last use."
    )

    def by_name(self) -> dict[str, OptionValue]:
        """Return the values under the names that users write."""
        return {_PREFIX + name: value for name, value in vars(self).items()}


class Option(NamedTuple):
    """One field of `Options`, as mitmproxy, the command line and the docs list it."""

    name: str
    default: OptionValue
    help: str
    variable: str


_STORAGE_FIELDS = {f"session_{one.name}": one.name for one in fields(Config) if one.name != "folder"}
"""The options that configure the session log, each with its name in `storage.Config`."""
_VARIABLES = {"home": "RELAYCORE_HOME"} | {name: f"RESPONSES_{name.upper()}" for name in _STORAGE_FIELDS}
OPTIONS = {
    _PREFIX + one.name: Option(
        _PREFIX + one.name, vars(Options)[one.name], one.metadata["help"], _VARIABLES.get(one.name, "")
    )
    for one in fields(Options)
}


@dataclass
class Settings:
    """The options in force, where each came from, and the profiles, routes and prices that they describe."""

    options: Options
    sources: dict[str, str] = field(default_factory=dict)
    mitmproxy: dict[str, Any] = field(default_factory=dict)
    """mitmproxy's own options, as given: typed if from the file, lists of strings if from flags."""
    conf: Path = Path(CONF_NAME)
    """The file of settings, which need not exist if it is the usual one."""
    arguments: tuple[Path | None, Sequence[str]] = (None, ())
    """The arguments with which `load_settings` reloads these settings."""
    reads_profiles: bool = True

    def __post_init__(self) -> None:
        self.home = home_folder(self.options.home)
        self.profiles = ProfileLibrary(self.home / "profiles" if self.reads_profiles else None, RULE_NAMES)
        self.router = Router(self.options.channel, self.options.route, self.profiles)
        self.prices = parse_prices(self.options.price)
        self.budgets = [parse_budget(spec, self.router.channels) for spec in self.options.budget]
        if self.options.search:
            self._check_search(self.options.search)
        for name, value in self.options.by_name().items():
            if type(value) is int and value < 0:
                raise SettingError(f"{name} cannot be negative")
        session = {key: getattr(self.options, name) for name, key in _STORAGE_FIELDS.items()}
        try:
            self.storage = Config(self.home, **session)
        except ValueError as error:
            raise SettingError(f"relay_session_storage_mode: {error}") from None

    @cached_property
    def keys(self) -> Keys:
        """The channels' keys, for a command. All of its parts share them, so that a password manager asks once."""
        return Keys(self.router.channels.values())

    def channels_in_use(self) -> list[Channel]:
        searcher = [self.router.channels[self.options.search]] if self.options.search else []
        return list(dict.fromkeys([*self.router.channels_in_use(self.keys.has_key), *searcher]))

    def _check_search(self, name: str) -> None:
        if not (channel := self.router.channels.get(name)):
            raise SettingError(f"relay_search: unknown channel {name!r}; {suggestion(name, self.router.channels)}")
        if channel.profile.web is None:
            raise SettingError(
                f"relay_search: the profile {channel.profile.name} describes no search; see docs/search.md"
            )


def home_flags(home: Path) -> list[str]:
    """Return the flags that a printed command needs to find this state folder."""
    return [] if home == home_folder("") else ["--home", str(home)]


def home_folder(given: str) -> Path:
    return Path(given).expanduser().absolute() if given else platformdirs.user_data_path("relaycore", appauthor=False)


def default_of(option: Option, environment: Mapping[str, str]) -> OptionValue:
    """Return the option's value from its variable, or else its default."""
    given = environment.get(option.variable, "").strip()
    return _typed(option, given, f"${option.variable}") if given else option.default


def load_settings(conf: Path | None = None, flags: Sequence[str] = (), options: Mapping[str, Any] = {}) -> Settings:
    """Load the settings. Later sources win: defaults, variables, the file, `name=value` flags, mitmproxy's options."""
    values: dict[str, Any] = {name: default_of(option, os.environ) for name, option in OPTIONS.items()}
    sources = {name: f"${option.variable}" for name, option in OPTIONS.items() if os.environ.get(option.variable)}
    from_flags = _parse_flags(flags)
    home = options.get("relay_home", from_flags.get("relay_home", values["relay_home"]))
    path = conf or home_folder(home) / CONF_NAME
    from_file = read_conf(path) if conf or path.exists() else {}

    others = {}
    for source, given in ((str(path), from_file), ("--set", from_flags), ("mitmproxy's options", options)):
        for name, value in given.items():
            if name in OPTIONS:
                values[name] = _typed(OPTIONS[name], value, source)
            elif name.startswith("relay"):
                raise unknown_option(name, source, OPTIONS)
            else:
                others[name] = value
            sources[name] = source
    typed = Options(**{name.removeprefix(_PREFIX): value for name, value in values.items()})
    return Settings(typed, sources, others, path, (conf, flags))


def load_locations(conf: Path | None, flags: Sequence[str]) -> Settings:
    """Load only the listening address and the state folder, from settings that have an error elsewhere."""
    from_flags = {name: given for name, given in _parse_flags(flags).items() if name in _LOCATION_OPTIONS}
    flagged_home = from_flags.pop("relay_home", "")
    home = str(default_of(OPTIONS["relay_home"], os.environ))
    path = conf or home_folder(flagged_home or home) / CONF_NAME
    locations: dict[str, Any] = {}
    with suppress(OSError, SettingError):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        for entry in re.findall(rf"^(?:{'|'.join(_LOCATION_OPTIONS)}): .*|^mode:(?:\s+[-#].*)*", text, re.MULTILINE):
            locations |= parse_yaml(path, entry.encode())
    locations = {name: value for name, value in (locations | from_flags).items() if value is not None}
    home = str(locations.pop("relay_home", home))
    blobs = locations.pop("relay_session_blob_dir", default_of(OPTIONS["relay_session_blob_dir"], os.environ))
    blobs = blobs[-1] if isinstance(blobs, list) and blobs else blobs
    options = Options(home=flagged_home or home, session_blob_dir=str(blobs))
    return Settings(options, dict.fromkeys(locations, str(path)), locations, path, reads_profiles=False)


def _parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Parse `name=value` flags. Values add up to a list, except for a relay option that takes only one."""
    given: dict[str, Any] = {}
    for flag in flags:
        name, equals, value = flag.partition("=")
        name, value = name.strip(), value if equals else "true"
        takes_one = name in OPTIONS and not isinstance(OPTIONS[name].default, tuple)
        given[name] = value if takes_one else [*given.get(name, ()), value]
    return given


def unknown_option(name: str, source: str, known: Mapping[str, object] | set[str]) -> SettingError:
    return SettingError(f"unknown option {name!r} in {source}; {suggestion(name, known)}")


def read_conf(path: Path) -> dict[str, Any]:
    try:
        document = parse_yaml(path, path.read_bytes())
    except OSError as error:
        raise SettingError(f"{path}: {error.strerror}") from None
    if not isinstance(document, dict | None):
        raise SettingError(f"{path}: expected lines of the form `option: value`")
    return {str(name): value for name, value in (document or {}).items() if value is not None}


def _typed(option: Option, value: Any, source: str) -> Any:
    """Convert a value to the option's type, or raise a `SettingError` that names its source."""
    kind = type(option.default)
    if kind is tuple:
        entries = value if isinstance(value, list) else [value]
        if all(isinstance(entry, str) for entry in entries):
            return tuple(entries)
    elif type(value) is kind:
        return value
    elif kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    elif kind is int and str(value).isdecimal() and len(str(value)) < 19:
        return int(value)
    wanted = {tuple: "a list of one-line strings", bool: "true or false", int: "a whole number"}.get(kind, "text")
    raise SettingError(f"{option.name} in {source} must be {wanted}")
