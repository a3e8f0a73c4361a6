"""Which upstream and provider plain Codex would use for a model, and whether a thread would be refused there."""

import difflib
import functools
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from relaycore.codex.catalog import read_models
from relaycore.codex.configuration import BUILT_IN_PROVIDER, configuration, default_provider, provider_urls
from relaycore.codex.program import CodexProgram
from relaycore.config.models import RoutedModels, is_named_as_codex_does
from relaycore.config.price_list import ContextWindowCache
from relaycore.config.routing.channels import Channel, address_of
from relaycore.config.routing.providers import PREFIX
from relaycore.config.routing.routes import Destination
from relaycore.config.settings import Settings
from relaycore.core.repair import Target, repair
from relaycore.core.wire.errors import RelayError, SettingError
from relaycore.core.wire.items import Json, message
from relaycore.core.wire.limits import MIB
from relaycore.debug.sources.codex_request import ThreadRequest
from relaycore.debug.sources.exchange import UnreadableSource
from relaycore.debug.sources.rollout import Rollout
from relaycore.debug.sources.threads import CodexThread, list_threads
from relaycore.profiles import Profile
from relaycore.profiles.layers import with_remedy
from relaycore.proxy.healing.classify import Cause, cause_of

_NEED_NO_TABLE = ("ollama", "lmstudio", "amazon-bedrock")
_THIS_MACHINE = ("127.0.0.1", "localhost", "::1", "")

_LASTING_CAUSES = (Cause.MODERATION, Cause.CIPHERTEXT, Cause.OVERFLOW)
_REFUSALS = (Cause.REQUEST, Cause.NO_ENDPOINT, Cause.OTHER)
# Judging a thread means reading all of it, which for thousands takes longer than a list should.
_JUDGING_SECONDS = 0.9
_NEWEST, _BYTES_ALWAYS_JUDGED = 50, 2 * MIB
_MAX_JUDGED_BYTES, _COMPRESSION_RATIO = 32 * MIB, 8


class ProviderResolver:
    """Knows which upstream each of the user's Codex providers leads to."""

    def __init__(self, settings: Settings, codex_home: Path) -> None:
        self._settings = settings
        given = configuration(codex_home)
        self._urls = provider_urls(given)
        self.default_provider = default_provider(given)
        self.target = functools.cache(self._target)

    def is_defined(self, provider: str) -> bool:
        return provider in self._urls or provider in _NEED_NO_TABLE

    def provider_for(self, target: Target, own: str) -> str:
        """Return the provider for a copy: the thread's own, unless it is gone or is known to lead elsewhere."""
        usual = [one for one in (own, self.default_provider) if self.is_defined(one)]
        possible = [one for one in usual if not self.leads_elsewhere(one, target)]
        exact = [one for one in (*usual, *self._urls) if self._leads_to(one, target.profile)]
        if own in possible and self._profile_at(own) is None:
            return own
        # An address that the user wrote down is better evidence than Codex's default.
        explicit = [one for one in exact if self._urls.get(one) or one == own]
        return next(iter([*explicit, *possible, *exact, *usual]), BUILT_IN_PROVIDER)

    def leads_elsewhere(self, provider: str, target: Target) -> bool:
        """Whether a provider surely leads to another upstream. A local or unknown address may be a gateway."""
        host = self._address(provider)[0]
        is_known = host not in _THIS_MACHINE and self._profile_at(provider) is not None
        return is_known and not self._leads_to(provider, target.profile)

    def needs_relay(self, provider: str, target: Target, channel: Channel | None) -> bool:
        """Whether plain Codex, with this provider, would not reach the model. `channel` is the relay's for it."""
        if target.profile.api != "responses" or self.leads_elsewhere(provider, target):
            return True
        if channel is None or self._address(provider) == channel.address:
            return False
        # An installed relay routes by the client's name for the model, and an unknown address may be a gateway.
        is_installed = PREFIX in self._urls.get(provider, "")
        return provider == BUILT_IN_PROVIDER or is_installed or self._profile_at(provider) is not None

    def _target(self, model: str, provider: str, channel: str | None = None) -> Target:
        """Return a model's target, with its listed size if the profile gives none."""
        destination = self._destination(model, provider, channel)
        target = destination.target(model)
        if target.profile.context or is_named_as_codex_does(destination.model.rpartition("/")[2]):
            return target
        size = ContextWindowCache().look_up(destination)
        return Target(with_remedy(target.profile, {"context": size}), target.model) if size else target

    def _destination(self, model: str, provider: str, channel: str | None) -> Destination:
        """Return where a model goes: by the channel if given, else by the routes, the provider's address, or OpenAI."""
        router = self._settings.router
        destination = router.destinations(model)[0]
        if channel:
            return destination._replace(channel=router.channel_named(channel))
        profile = None if router.route_for(model) else self._profile_at(provider)
        # If a profile lists all of its models, an unlisted one is not served there.
        if profile and not (profile.default_model and profile.entry_for(model) is None):
            return Destination(Channel(provider, profile, self._urls.get(provider) or profile.url or ""), model)
        return destination

    def _leads_to(self, provider: str, wanted: Profile) -> bool:
        found = self._profile_at(provider)
        return bool(found and (found.url == wanted.url or (found.serves_codex_models and wanted.serves_codex_models)))

    def _profile_at(self, provider: str) -> Profile | None:
        library, (host, port) = self._settings.profiles, self._address(provider)
        if channels := self._settings.router.channels_at(host, port):
            return channels[0].profile
        if provider in _NEED_NO_TABLE and provider in library.names:
            return library.get(provider)
        profiles = map(library.get, library.names if host else ())
        return next((one for one in profiles if one.url and address_of(urlsplit(one.url)) == (host, port)), None)

    def _address(self, provider: str) -> tuple[str, int]:
        if provider in self._urls:
            with suppress(ValueError):
                return address_of(urlsplit(self._urls[provider] or self._settings.profiles.get("openai").url or ""))
        return "", 0


def nearest_model(model: str, own: str, settings: Settings, codex_home: Path) -> str | None:
    """Return the known model that this name may be a typo of, or None. `own` is the thread's model."""
    known = {own, *(one.slug for one in RoutedModels(settings.router, None).listed())}
    if model in known:
        return None
    with suppress(SettingError, OSError):  # The desktop app needs no `codex` on PATH.
        known |= {str(one["slug"]) for one in read_models(CodexProgram(), configuration(codex_home), codex_home)}
    route = settings.router.route_for(model)
    is_an_alias = route and all(upstream_model for _, upstream_model in route.targets)
    if model in known or is_an_alias:
        return None
    return next(iter(difflib.get_close_matches(model.lower(), sorted(known), n=1, cutoff=0.8)), None)


def is_misspelling(model: str, nearest: str) -> bool:
    """Whether a name is surely a typo. One with other digits or words may be a model newer than any list."""
    has_same_digits = re.sub(r"\D", "", model) == re.sub(r"\D", "", nearest)
    edits = [one for one in difflib.ndiff(model.lower(), nearest) if not one.startswith(" ")]
    return has_same_digits and len(edits) <= 2


def judged_threads(
    settings: Settings, home: Path, model: str | None = None, judge_all: bool = False
) -> tuple[list[CodexThread], dict[str, Json]]:
    """Return all threads, and by id the verdicts that there was time for."""
    deadline = time.monotonic() + _JUDGING_SECONDS
    found, upstreams = list_threads(home), ProviderResolver(settings, home)
    chosen = found if judge_all else _in_time(found, deadline)
    return found, {one.id: _verdict(one, upstreams, model) for one in chosen}


def _in_time(found: list[CodexThread], deadline: float) -> Iterator[CodexThread]:
    """Yield the threads to judge, until the deadline: newest first, and failed ones before others.

    The first few are yielded even after the deadline. Very large ones are skipped.
    """
    newest, older = (sorted(part, key=lambda one: not one.error) for part in (found[:_NEWEST], found[_NEWEST:]))
    total = 0
    for rank, thread in enumerate(newest + older):
        size = thread.size * (_COMPRESSION_RATIO if thread.file.endswith(".zst") else 1)
        if size <= _MAX_JUDGED_BYTES:
            total += size
            if time.monotonic() > deadline and (rank >= _NEWEST or total > _BYTES_ALWAYS_JUDGED):
                return
            yield thread


def _verdict(thread: CodexThread, upstreams: ProviderResolver, model: str | None) -> Json:
    try:
        rollout = Rollout(Path(thread.file))
        state = rollout.state
        thread.model, thread.error = state.model or thread.model, state.error.message if state.error else ""
        state.model = thread.model
        if not (model or thread.model):
            return {}
        is_own_model = model in (None, thread.model)
        target = upstreams.target(model or thread.model, thread.provider if is_own_model else "")
        reasons = _reasons_to_refuse(rollout, target, is_own_model)
    except (UnreadableSource, OSError, RelayError) as error:
        return {"unreadable": str(error)}
    return {"refused": bool(reasons), "reasons": reasons}


def _reasons_to_refuse(rollout: Rollout, target: Target, is_own_model: bool) -> list[str]:
    """Return the names of the rules that the thread breaks, and the cause of its last error if that would recur."""
    body, state = ThreadRequest(rollout).body(target.model), rollout.state
    items = [*body["input"], message("user", "Go on.")]
    if not is_own_model:
        body["reasoning"] = {}
    changes = repair({**body, "input": items}, target).changes
    reasons = [change.rule.name for change in changes if change.effect == "rejected"]
    if is_own_model and target.model != state.model:
        reasons.insert(0, "relay-only-model")
    # Codex compacts by itself after an overflow that it recognises.
    if is_own_model and state.error and state.error.code != "context_length_exceeded":
        cause = cause_of(target.profile, state.status, state.error)
        is_refusal = cause in _REFUSALS or (cause is Cause.SERVER_ERROR and 400 <= state.status < 500)
        if cause in _LASTING_CAUSES:
            reasons.append(cause.name.lower())
        elif is_refusal and not reasons:
            reasons.append("unknown-refusal")
    return list(dict.fromkeys(reasons))
