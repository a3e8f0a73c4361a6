"""The settings that point Codex at a relay. Codex ties a thread to its provider, so only addresses change."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from relaycore.codex.configuration import BUILT_IN_PROVIDER, default_provider, provider_tables, provider_urls
from relaycore.codex.program import ChatgptWorkspace, CodexProgram, Login
from relaycore.codex.toml_files import ConfigKey, ConfigValue, as_toml
from relaycore.config.routing.channels import Channel, checked_url
from relaycore.config.routing.environment import plain_codex_environment, relay_environment
from relaycore.config.routing.providers import PREFIX, CodexProvider
from relaycore.config.routing.routes import is_same_address
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json, digest, without
from relaycore.profiles.library import built_in

OWN_PROVIDER = "relaycore"
"""The provider for a user with no login, for whom the built-in one would show the sign-in screen."""
OWN_PROFILE = "relaycore"
"""The Codex profile that `relaycore codex` uses. Codex saves a `/model` choice there, and not in config.toml."""
_NO_WORKSPACE = "Warning: Codex could not look up your ChatGPT workspace, so GPT requests are not kept to its region."
_SEARCH = "standalone_web_search"
_CHATGPT_PATH = "/backend-api/codex"


@dataclass
class CodexOverrides:
    """Works out the Codex settings that send each provider's requests through the relay."""

    settings: Settings
    configuration: Json
    login: Login
    workspace: ChatgptWorkspace | None = None

    @cached_property
    def tables(self) -> dict[str, Json]:
        return without(provider_tables(self.configuration), OWN_PROVIDER)

    @property
    def chosen(self) -> str:
        """The provider of new threads."""
        given = default_provider(self.configuration)
        return OWN_PROVIDER if given == BUILT_IN_PROVIDER and not self.login else given

    def look_up_workspace(self, program: CodexProgram, settings: Sequence[str] = ()) -> list[str]:
        """Look up the ChatGPT workspace if the login needs one, and return a warning if Codex cannot tell."""
        if self.login != "chatgpt" or self.configuration.get("openai_base_url"):
            return []
        self.workspace = program.workspace(settings)
        return [] if self.workspace else [_NO_WORKSPACE]

    @cached_property
    def unrelayed(self) -> dict[str, str]:
        """Each provider that stays direct, with the reason."""
        reasons = {name: _reason_to_stay_direct(url, self.tables.get(name, {})) for name, url in self._urls.items()}
        if self.chosen not in (*self._urls, OWN_PROVIDER):
            reasons[self.chosen] = (
                "your configuration does not define it; to relay it, define a provider with another id and its base_url"
            )
        return {name: reason for name, reason in reasons.items() if reason}

    @cached_property
    def providers(self) -> dict[str, CodexProvider]:
        """The relayed providers that have their own address. The OpenAI channels serve the others."""
        found = {
            name: CodexProvider(name, url, self._kind(name, url), own_names=_own_names(self.tables.get(name, {})))
            for name, url in self._urls.items()
            if url and name not in self.unrelayed
        }
        if workspace := self._workspace_provider():
            found[BUILT_IN_PROVIDER] = workspace
        return found

    @property
    def chosen_channel(self) -> Channel | None:
        provider = self.providers.get(self.chosen)
        return self.settings.router.channel_for(provider) if provider else None

    @property
    def login_channel(self) -> Channel:
        """The channel that takes Codex's login, if it has one."""
        return self.settings.router.channels["chatgpt" if self.login == "chatgpt" else "openai"]

    @property
    def has_gpt(self) -> bool:
        if self.chosen in (BUILT_IN_PROVIDER, OWN_PROVIDER):
            return bool(self.login)
        return not (self.chosen_channel and self.chosen_channel.profile.default_model)

    def warnings(self) -> list[str]:
        return [f"relaycore: the provider {name} is NOT relayed: {why}." for name, why in self.unrelayed.items()]

    def keys_for_channels(self) -> dict[str, str]:
        """Return variables that give a channel the key of the provider at its address, for use by other threads."""
        found, environment = {}, relay_environment()
        for name, provider in self.providers.items():
            channel = self.settings.router.channel_at(provider.url)
            if channel and channel.key_variables and urlsplit(channel.url).scheme == urlsplit(provider.url).scheme:
                is_set = any(environment.get(variable, "").strip() for variable in channel.key_variables)
                table = self.tables.get(name, {})
                key = plain_codex_environment().get(str(table.get("env_key"))) or table.get("experimental_bearer_token")
                if key and not is_set:
                    found[channel.key_variables[0]] = str(key)
        return found

    def values(self, origin: str, catalog: Path, with_own_provider: bool = True) -> dict[ConfigKey, ConfigValue]:
        """Return the settings to give Codex for the relay at `origin`."""
        values: dict[ConfigKey, ConfigValue] = {("model_catalog_json",): str(catalog)}
        for name, url in self._urls.items():
            # A base URL that names this very relay was set by hand, and must not be relayed to itself.
            if name not in self.unrelayed and not is_same_address(url, origin):
                key = ("openai_base_url",) if name == BUILT_IN_PROVIDER else ("model_providers", name, "base_url")
                values[key] = self._base_url(origin, name)
        if self.chosen == OWN_PROVIDER:
            values["model_provider",] = OWN_PROVIDER
        if with_own_provider or self.chosen == OWN_PROVIDER:
            values["model_providers", OWN_PROVIDER, "name"] = OWN_PROVIDER
            values["model_providers", OWN_PROVIDER, "base_url"] = self._base_url(origin, BUILT_IN_PROVIDER)
            values["model_providers", OWN_PROVIDER, "supports_websockets"] = self.settings.options.websocket
            if self.login:  # So that threads begun without a login can continue after the user logs in.
                values["model_providers", OWN_PROVIDER, "requires_openai_auth"] = True
        given = self.configuration
        features = given.get("features")
        if self.settings.options.search and not (isinstance(features, dict) and features.get(_SEARCH) is False):
            relayed = [key[:2] for key in values if key[0] == "model_providers"]
            values |= {(*table, f"supports_{_SEARCH}"): True for table in relayed}
            values["features", _SEARCH] = True
            if "suppress_unstable_features_warning" not in given:
                values["suppress_unstable_features_warning",] = True
        is_hidden = given.get("hide_agent_reasoning") or given.get("model_reasoning_summary") == "none"
        if "show_raw_agent_reasoning" not in given and not is_hidden:
            values["show_raw_agent_reasoning",] = True  # DeepSeek's thinking has no summary.
        return values

    @cached_property
    def _urls(self) -> dict[str, str]:
        return without(provider_urls(self.configuration), OWN_PROVIDER)

    def _base_url(self, origin: str, name: str) -> str:
        # Codex enables a ChatGPT login's features only for a URL with the ChatGPT path.
        if (provider := self.providers.get(name)) and not is_same_address(provider.url, origin):
            is_chatgpt = provider.url.endswith(_CHATGPT_PATH) or provider.account
            return f"{origin}{PREFIX}{provider.key}{_CHATGPT_PATH if is_chatgpt else '/v1'}"
        return origin + (_CHATGPT_PATH if self.workspace else "/v1")

    def _kind(self, name: str, url: str) -> str:
        """Return the profile with this address, else the one that the provider's name, key or model suggests."""
        library, table = self.settings.profiles, self.tables.get(name, {})
        if at_address := self.settings.router.kind_at(url):
            return at_address
        if name == BUILT_IN_PROVIDER:
            return name
        profiles = {kind: library.get(kind) for kind in library.names}
        words = re.findall(r"[a-z]+", f"{name} {table.get('name', '')}".lower())
        model = self.configuration.get("model") if name == self.chosen else None
        implied = [
            *(word for word in (name.lower(), *words) if word in profiles and not profiles[word].serves_codex_models),
            *(kind for kind, profile in profiles.items() if table.get("env_key") in profile.key_env),
            *(kind for kind, profile in profiles.items() if model in profile.models),
        ]
        return next(iter(implied), "")

    def _workspace_provider(self) -> CodexProvider | None:
        channel = self.settings.router.channels["chatgpt"]
        if not (self.workspace and self.workspace.origin) or channel.key_source:
            return None
        # As in Codex, an address of the user's own is not replaced.
        usual = (built_in("chatgpt").url or "", str(self.configuration.get("chatgpt_base_url") or ""))
        is_usual = any(is_same_address(channel.url, url) for url in usual)
        url = self.workspace.origin + channel.path if is_usual else channel.url
        if url == channel.url and not self.workspace.region:
            return None
        return CodexProvider(BUILT_IN_PROVIDER, url, "chatgpt", digest(self.workspace.account), self.workspace.region)


def as_flags(values: Mapping[ConfigKey, ConfigValue], users_settings: Sequence[str] = ()) -> list[str]:
    """Return the `-c` flags that give one run of Codex these values and the user's own. A key's last setting wins."""
    plain, inner = [], []
    for key, value in values.items():
        if set("".join(key)).isdisjoint(".="):
            plain.append(f"{'.'.join(key)}={as_toml(value)}")
        else:  # Codex splits a key at every dot, so such a provider's id can only be given inside a table.
            inner.append(f"{as_toml(key[1])}.{key[2]}={as_toml(value)}")
    tables = [f"model_providers={{{','.join(inner)}}}"] if inner else []
    return [word for setting in (*tables, *users_settings, *plain) for word in ("-c", setting)]


def _own_names(table: Json) -> tuple[str, ...]:
    given = (table.get(key) for key in ("http_headers", "env_http_headers", "query_params"))
    return tuple(name for names in given if isinstance(names, dict) for name in names)


def _reason_to_stay_direct(url: str, table: Json) -> str:
    if "aws" in table or "gcp" in table:
        return "Codex signs its requests for their own address"
    if not url:
        return ""
    try:
        parts = checked_url(url, "its base URL")
    except SettingError as error:
        return str(error)
    return "its base URL has a user, a query or a fragment" if parts.username or parts.query or parts.fragment else ""
