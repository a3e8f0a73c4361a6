"""What `relaycore add` writes for an upstream: its channel, its profile, and a route for each model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from relaycore.config.models import is_named_as_codex_does
from relaycore.config.routing.channels import Channel, checked_url, parse_channel
from relaycore.config.routing.routes import Destination, Router, is_same_address
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json, without
from relaycore.core.wire.text import suggestion
from relaycore.profiles import Profile
from relaycore.profiles.layers import for_model
from relaycore.profiles.library import BUILT_IN_NAMES, ProfileLibrary
from relaycore.proxy.transport import ConnectionOptions
from relaycore.setup.upstreams.discovery import ListedModel, select_models
from relaycore.setup.upstreams.editing import SettingsEdit, entry_with, spec_word
from relaycore.setup.upstreams.removal import (
    AffectedThread,
    affected_threads,
    drop_models,
    other_user_of_profile,
    served_by,
)

_RESERVED = ("openai", "chatgpt", "generic")
"""The channels that carry Codex's own login, and the profile that others extend."""


@dataclass(frozen=True)
class AddArguments:
    """The arguments of `relaycore add`."""

    name: str
    fields: dict[str, str]
    """The fields of `relay_channel` that the user gave, except for headers."""
    headers: Sequence[str] = ()
    models: Sequence[str] = ()
    """Names or globs."""
    context: int | None = None
    dropped: Sequence[str] = ()
    """Names or globs of models that the channel is no longer to serve."""

    def channel_spec(self, kind: str, **changed: str) -> str:
        """Return the entry of `relay_channel` for these arguments, with this kind and any other changed fields."""
        fields = {"name": self.name, "kind": kind} | without(self.fields, "kind") | changed
        pairs = [*fields.items(), *(("header", header) for header in self.headers)]
        return " ".join(spec_word(key, value) for key, value in pairs)


class Addition:
    """The edits that add or change an upstream. Making one asks the server what it serves, and writes nothing."""

    def __init__(self, settings: Settings, connection: ConnectionOptions, arguments: AddArguments) -> None:
        self._settings, self._connection, self._arguments, self._name = settings, connection, arguments, arguments.name
        self.changes = SettingsEdit(settings, self._name)
        self.models: list[tuple[str, ListedModel]] = []
        """The chosen models, each after its name in Codex."""
        self.notes: list[str] = []
        self.threads: list[AffectedThread] = []
        is_only_named = self._name in settings.router.channels and not (arguments.fields or arguments.headers)
        self.is_new = not (self.changes.channel_spec(self._name) or is_only_named)
        channel = self._add_channel() if self.is_new else self._change_channel()
        if arguments.context:
            self._set_context(arguments.context)
        else:
            self._note_guessed_contexts(channel.profile)

    def _add_channel(self) -> Channel:
        settings, arguments, name = self._settings, self._arguments, self._name
        if arguments.dropped:
            raise SettingError(f"there is no channel {name} to drop a model from")
        library = settings.profiles
        asked = parse_channel(arguments.channel_spec(_checked_kind(library, arguments)), library)
        found = select_models(self.notes, asked, self._connection, arguments.fields, arguments.models)
        channel, kind = found.channel, asked.profile.name
        if kind == "generic" and "kind" not in arguments.fields and found.kind:
            kind = found.kind
            channel = replace(channel, profile=parse_channel(arguments.channel_spec(kind), library).profile)
        self.models = _with_slugs(settings.router, name, found.models)
        layer = self._discovered_layer(channel, found.api)
        if not channel.key_source and channel.profile.takes_client_key:
            # Otherwise the new server would get Codex's OpenAI key, or the key of the vendor whose profile it extends.
            no_key: Json = {"key_env": []} if channel.profile.key_env else {}
            layer = {"takes_client_key": False, **no_key, **layer}
        if layer and name.lower() not in library.names:
            layer = {"extends": kind, **layer}
        self._add_missing(layer)
        spec = arguments.channel_spec(name.lower() if layer else kind, **self._found_url(asked, channel))
        self.changes.conf.extend("relay_channel", [spec])
        self._add_routes()
        return channel

    def _change_channel(self) -> Channel:
        """Apply the arguments to an existing channel. If they ask for no change, add the server's new models."""
        settings, arguments, name = self._settings, self._arguments, self._name
        old = settings.router.channels[name]
        self.changes = SettingsEdit(settings, _own_profile_name(settings, name))
        self._change_fields(old)
        if arguments.dropped:
            drop_models(self.changes, name, arguments.dropped)
            self.threads = affected_threads(settings, self.changes.router(), name)
        router = self.changes.router()
        if name not in router.channels:
            raise SettingError(f"channel {name} is not in {settings.conf}, so it cannot be changed")
        channel, served = router.channels[name], served_by(router, name)
        if old.key_source and not channel.key_source:
            problem = f"{old.key_source} is sent only to {old.url}"
            raise SettingError(f"{problem}; for the new address, give --key-env as well")
        self.models = [(slug, ListedModel(model)) for slug, model in served.items()]
        keeps_models = not arguments.models and bool(arguments.context or arguments.dropped or channel != old)
        if keeps_models and channel == old:
            return channel
        fields, names = arguments.fields, list(served.values())
        found = select_models(self.notes, channel, self._connection, fields, arguments.models, names, keeps_models)
        if not keeps_models:
            known = {model: slug for slug, model in served.items()}
            new = _with_slugs(settings.router, name, found.models)
            self.models = [(known.get(model.name, slug), model) for slug, model in new]
            if (layer := self._discovered_layer(found.channel, found.api)) and self.changes.give_profile_to(channel):
                self._add_missing(layer)
            elif layer:
                self.notes.append(
                    f"The profile {old.profile.name} is not this channel's alone, so it is left as it is."
                )
            self._add_routes()
        if url := self._found_url(channel, found.channel):
            self.changes.change_channel(name, url)
        return found.channel

    def _change_fields(self, old: Channel) -> None:
        """Put the given fields in the channel's entry. If it has its own profile, that extends a new kind instead."""
        fields, profile = self._arguments.fields, self.changes.profile
        if old.url.removesuffix("/v1") == fields.get("url", "").rstrip("/"):
            fields = without(fields, "url")
        has_own_profile = profile.document.get("extends") and profile.path.stem.lower() == old.profile.name
        if has_own_profile and fields.get("kind", old.profile.name) != old.profile.name:
            profile.update({"extends": fields["kind"]})
            fields = without(fields, "kind")
        if fields or self._arguments.headers:
            self.changes.change_channel(self._name, fields, self._arguments.headers)

    def _found_url(self, asked: Channel, answering: Channel) -> dict[str, str]:
        """Return the field `url`, if the server answered at another path than the user gave."""
        if answering.url == asked.url:
            return {}
        return {"url": urlsplit(self._arguments.fields["url"])._replace(path=answering.path).geturl()}

    def _discovered_layer(self, channel: Channel, api: str) -> Json:
        """Return the profile lines for what was discovered, except for what the profile says already."""
        layer: Json = {"api": api} if api and api != channel.profile.api else {}
        entries: Json = {}
        for slug, model in self.models:
            known, traits = for_model(channel.profile, model.name, slug), dict[str, object]()
            if model.context and model.context != known.context:
                traits["context"] = model.context
            if model.api and model.api != (api or known.api) and not channel.states_api(model.name):
                traits["api"] = model.api
            if model.reads_images is False and known.reads_images:
                traits["refuses"] = {"parts": ["input_image"], "output_parts": ["input_image"]}
            if traits:
                entries |= entry_with(self._settings.router, channel.profile, slug, model.name, traits)
        return layer | ({"models": entries} if entries else {})

    def _add_missing(self, layer: Json) -> None:
        """Add lines to the profile, without replacing any that the user wrote."""
        own = self.changes.profile.document
        written = own.get("models") or {}
        entries = {name: without(traits, *written.get(name) or ()) for name, traits in layer.get("models", {}).items()}
        entries = {name: traits for name, traits in entries.items() if traits}
        self.changes.profile.update(without(layer, "models", *own) | ({"models": entries} if entries else {}))

    def _add_routes(self) -> None:
        """Add a route for each model that /model would not show, because it has no route or matches only a glob."""
        router, routes = self.changes.router(), []
        channel = router.channels[self._name]
        for slug, model in self.models:
            route = router.route_for(slug)
            is_shown = route is not None and (route.pattern == slug or slug in channel.profile.models)
            if not (is_shown and router.destinations(slug)[0] == Destination(channel, model.name)):
                routes.append(f"{slug}={channel.name}" if slug == model.name else f"{slug}={channel.name}:{model.name}")
        self.changes.conf.extend("relay_route", routes, first=True)

    def _set_context(self, context: int) -> None:
        """Write the size that the user gave, over any other."""
        changes, name = self.changes, self._name
        if not self.models:
            raise SettingError(f"channel {name} has no model by name; say with --model which have that context")
        if not changes.give_profile_to(changes.router().channels[name]):
            raise SettingError(f"channel {name} has no profile of its own; put `context` in the one that it uses")
        router = changes.router()
        for slug, model in self.models:
            entry = entry_with(router, router.channels[name].profile, slug, model.name, {"context": context})
            changes.profile.update({"models": entry})

    def _note_guessed_contexts(self, profile: Profile) -> None:
        """Warn of context sizes that are guesses, since a local server may silently cut a longer prompt."""
        if guessed := [slug for slug, model in self.models if not model.context and profile.entry_for(slug) == "*"]:
            guess = f"The server gives no context size for {', '.join(guessed)}, so the profile's is a guess"
            self.notes.append(f"{guess}; --context sets it. {profile.about}")


def _own_profile_name(settings: Settings, name: str) -> str:
    """Return the profile to edit for a channel: its present one if no other uses that, else one of its own name."""
    kind = settings.router.channels[name].profile.name
    return kind if settings.profiles.is_own(kind) and not other_user_of_profile(settings, name) else name


def _checked_kind(library: ProfileLibrary, arguments: AddArguments) -> str:
    """Return the profile that a new channel starts from. Raise if there is none, or if the name is taken."""
    name = arguments.name
    if name.lower() in _RESERVED:
        raise SettingError(f"the name {name} has a meaning of its own; choose another")
    if not (kind := arguments.fields.get("kind") or _implied_kind(library, name.lower(), arguments.fields.get("url"))):
        hint = suggestion(name, library.names, "`relaycore profiles` lists those")
        raise SettingError(f"{name} is not a built-in vendor ({hint}); for any other server, give --url")
    if name.lower() in BUILT_IN_NAMES and kind.lower() != name.lower():
        raise SettingError(f"{name} is the name of another profile than {kind}; choose another name")
    if not (arguments.fields.get("url") or library.get(kind).url):
        raise SettingError(f"the profile {kind} has no address; give --url")
    return kind


def _implied_kind(library: ProfileLibrary, name: str, url: str | None) -> str:
    """Return the profile of that name, else that of the vendor at that address. A local port implies no vendor."""
    if name in library.names:
        return name
    if not url:
        return ""
    checked_url(url, "--url")
    for vendor in map(library.get, BUILT_IN_NAMES):
        if vendor.url and vendor.url.startswith("https:") and is_same_address(vendor.url, url):
            return vendor.name
    return "generic"


def _with_slugs(router: Router, channel: str, models: list[ListedModel]) -> list[tuple[str, ListedModel]]:
    """Give each model its name in Codex, which holds nothing that a shell or a glob would act on."""
    taken, named = {model.name for model in models}, []
    for model in models:
        slug = stem = re.sub(r"[\[\]()\\ ]+", "-", model.name.rstrip("])"))
        number = 1
        while slug != model.name and slug in taken:
            number += 1
            slug = f"{stem}-{number}"
        taken.add(slug)
        # A name that is in use gets the channel as a prefix, so that no thread moves.
        route = router.route_for(slug)
        is_in_use = route.targets[0][0].name != channel if route else is_named_as_codex_does(slug)
        named.append((f"{channel}/{slug}" if is_in_use else slug, model))
    return named
