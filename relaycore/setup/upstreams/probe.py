"""A probe of one routed model: what it spends, what can be published of it, and how it is saved."""

from collections.abc import Iterator, Sequence
from functools import reduce
from importlib.metadata import version
from typing import Literal

from relaycore.config.costs import Price, price_of
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json
from relaycore.core.wire.safe_words import safe_error
from relaycore.debug.tools.share import Pseudonyms
from relaycore.profiles import Profile
from relaycore.profiles.layers import merged
from relaycore.profiles.library import BUILT_IN_NAMES, ProfileLibrary, built_in
from relaycore.proxy.healing.lessons import models_with_lessons
from relaycore.proxy.transport import ConnectionOptions
from relaycore.setup.upstreams.editing import SettingsEdit, entry_with
from relaycore.setup.upstreams.trials import (
    INPUT_TOKENS,
    MOST_REQUESTS,
    OUTPUT_TOKENS,
    USUAL_REQUESTS,
    Prober,
    TrialResult,
    run_trials,
)


class Probe:
    """One run of the trials on a routed model."""

    def __init__(self, settings: Settings, slug: str, connection: ConnectionOptions) -> None:
        self._settings, self.model = settings, models_with_lessons(settings).get(slug)
        self.destination = self.model.destinations[0]
        self.results: list[TrialResult] = []
        self._prober = Prober(self.destination, self.model.profile, connection)

    def check_key(self) -> None:
        channel = self.destination.channel
        if self._prober.keys.lacks_key(channel):
            raise SettingError(f"channel {channel.name} needs its key in {channel.key_source}, so nothing was sent")
        if not channel.key_source and channel.profile.serves_codex_models:
            where = f"{self.model.slug} goes to channel {channel.name}"
            raise SettingError(f"{where}, which has no key of its own; `relaycore models` lists the routed models")

    def cost_ahead(self, prices: Sequence[Price]) -> str:
        """Say in words what the probe will spend at most."""
        text = f"about {USUAL_REQUESTS} requests and at most {MOST_REQUESTS}, with under {INPUT_TOKENS:,} input tokens"
        text += f" in all and up to {OUTPUT_TOKENS:,} output tokens each"
        channel, model = self.destination
        if price := price_of(prices, channel.name, model):
            text += f" (at most {price.cost(INPUT_TOKENS, 0, MOST_REQUESTS * OUTPUT_TOKENS):.2f} {price.currency})"
        return f"{text}, and perhaps one web search"

    def run(self) -> Iterator[TrialResult]:
        for result in run_trials(self._prober):
            self.results.append(result)
            yield result

    @property
    def spent(self) -> dict[str, int]:
        return self._prober.spent

    @property
    def change(self) -> Json:
        """The lines that the model's profile lacks."""
        return reduce(merged, (result.change for result in self.results), {})

    @property
    def verdict(self) -> Literal["works", "needs_change", "fails", "unknown"]:
        """Whether Codex will work on the model. Trials that got no answer, or were all refused, prove nothing."""
        failed = [one for one in self.results if one.stops_codex]
        if any(one.verdict != "unknown" for one in failed) and not self.results[0].error:
            return "fails"
        if failed:
            return "unknown"
        return "needs_change" if self.change else "works"

    def conclusion(self, is_saved: bool) -> str:
        """Say the verdict in words."""
        slug, verdict = self.model.slug, self.verdict
        problems = [one for one in self.results if one.stops_codex]
        if verdict == "unknown":
            reason = f"{problems[0].name}: {problems[0].text.rstrip('.')}"
            return f"It is not known whether Codex will work on {slug}, since a trial got no usable answer ({reason})."
        if verdict == "fails":
            names = ", ".join(one.name for one in problems if one.verdict != "unknown")
            return f"Codex will not work on {slug}: it failed {names}."
        text = f"Codex will work on {slug}"
        if verdict == "needs_change":
            text += ", with the lines that were saved" if is_saved else ", once you probe it with --save"
        for label, verdicts in (("It lacks", ("no", "ignored", "refused")), ("Not known", ("unknown",))):
            if names := ", ".join(one.name for one in self.results if one.verdict in verdicts):
                text += f". {label}: {names}"
        return f"{text}."

    def report(self) -> Json:
        """Return a report that is safe to publish: no address, key or private name, and only harmless error words."""
        checks = [
            {
                "name": one.name,
                "result": one.verdict,
                "detail": one.detail,
                "error": safe_error(one.error.message, {}) if one.error else None,
            }
            for one in self.results
        ]
        channel, model = self.destination
        ancestor = _built_in_ancestor(channel.profile, self._settings.profiles)
        is_public = model in built_in(ancestor).models
        return {
            "relaycore": version("relaycore"),
            "model": model if is_public else Pseudonyms().model(model.rpartition("/")[2]),
            "profile": ancestor,
            "api": self._prober.profile.api,
            "verdict": self.verdict,
            "checks": checks,
            "change": self.change,
            "spent": self.spent,
        }

    def as_changes(self) -> SettingsEdit:
        """Return the edits that save the result in this channel's own profile, which is created if need be."""
        settings, (channel, model) = self._settings, self.destination
        kind, name = channel.profile.name, channel.name.lower()
        sharing = [one for one in settings.router.channels.values() if one.profile.name == kind]
        has_own = kind == name or (settings.profiles.is_own(kind) and kind not in BUILT_IN_NAMES and len(sharing) == 1)
        changes = SettingsEdit(settings, kind if has_own else name)
        if not changes.give_profile_to(channel):
            raise SettingError(f"channel {name} shares the profile {kind}, and the profile {name} is another")
        entry = entry_with(settings.router, channel.profile, self.model.slug, model, self.change)
        own = changes.profile.document.get("models") or {}
        changes.profile.update({"models": {key: merged(own.get(key) or {}, new) for key, new in entry.items()}})
        changes.router()
        return changes


def _built_in_ancestor(profile: Profile, library: ProfileLibrary) -> str:
    while profile.name not in BUILT_IN_NAMES:
        profile = library.get(profile.extends or "generic")
    return profile.name
