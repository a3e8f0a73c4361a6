"""A probe of one routed model: what it spends, what can be published of it, and how it is saved."""

from collections.abc import Iterator, Sequence
from functools import reduce
from importlib.metadata import version
from typing import Literal

from relaycore.config.costs import Price
from relaycore.config.models import RoutedModel
from relaycore.config.routing.keys import Keys
from relaycore.config.settings import Settings
from relaycore.core.repair import Target
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json, digest
from relaycore.core.wire.safe_words import safe_error
from relaycore.debug.tools.scrubber import Pseudonyms
from relaycore.debug.tools.send import Sender, SendResult
from relaycore.debug.tools.sent import SentRequest
from relaycore.profiles import Profile
from relaycore.profiles.layers import merged
from relaycore.profiles.library import BUILT_IN_NAMES, ProfileLibrary, built_in
from relaycore.proxy.transport import ConnectionOptions
from relaycore.setup.upstreams.editing import SettingsEdit, model_entry
from relaycore.setup.upstreams.trials import (
    INPUT_TOKENS,
    MOST_REQUESTS,
    OUTPUT_TOKENS,
    USUAL_REQUESTS,
    Prober,
    TrialReport,
    run_trials,
)

_SECONDS = 180


class Probe:
    """One run of the trials on a routed model."""

    def __init__(self, model: RoutedModel, dialling: ConnectionOptions) -> None:
        self.model, self.destination = model, model.destinations[0]
        self.results: list[TrialReport] = []
        self._keys, self._dialling = Keys([self.destination.channel]), dialling
        self._prober = Prober(self.destination.model, model.profile, self._send)

    def check_key(self) -> None:
        channel = self.destination.channel
        if channel.key_source and not self._keys.has_key(channel):
            raise SettingError(f"channel {channel.name} needs its key in {channel.key_source}, so nothing was sent")
        if not channel.key_source and channel.profile.serves_codex_models:
            where = f"{self.model.slug} goes to channel {channel.name}"
            raise SettingError(f"{where}, which has no key of its own; `relaycore models` lists the routed models")

    def cost_ahead(self, prices: Sequence[Price]) -> str:
        """Say in words what the probe will spend at most."""
        text = f"about {USUAL_REQUESTS} requests and at most {MOST_REQUESTS}, with under {INPUT_TOKENS:,} input tokens"
        text += f" in all and up to {OUTPUT_TOKENS:,} output tokens each"
        channel, model = self.destination
        if price := next((one for one in prices if one.covers(channel.name, model)), None):
            text += f" (at most {price.cost(INPUT_TOKENS, 0, MOST_REQUESTS * OUTPUT_TOKENS):.2f} {price.currency})"
        return f"{text}, and perhaps one web search"

    def run(self) -> Iterator[TrialReport]:
        for result in run_trials(self._prober):
            self.results.append(result)
            yield result

    @property
    def spent(self) -> dict[str, int]:
        return {name: getattr(self._prober, name) for name in ("requests", "input_tokens", "output_tokens")}

    @property
    def change(self) -> Json:
        """The lines that the model's profile lacks."""
        return reduce(merged, (result.finding.change for result in self.results), {})

    @property
    def verdict(self) -> Literal["works", "needs_change", "fails", "unknown"]:
        """Whether Codex will work on the model. Trials that got no answer, or were all refused, prove nothing."""
        failed = [one.finding for one in self.results if one.is_needed and one.is_problem]
        if any(one.verdict != "unknown" for one in failed) and not self.results[0].finding.error:
            return "fails"
        if failed:
            return "unknown"
        return "needs_change" if self.change else "works"

    def conclusion(self, is_saved: bool) -> str:
        """Say the verdict in words."""
        slug, verdict = self.model.slug, self.verdict
        problems = [one for one in self.results if one.is_needed and one.is_problem]
        if verdict == "unknown":
            reason = f"{problems[0].name}: {problems[0].text.rstrip('.')}"
            return f"It is not known whether Codex will work on {slug}, since a trial got no usable answer ({reason})."
        if verdict == "fails":
            names = ", ".join(one.name for one in problems if one.finding.verdict != "unknown")
            return f"Codex will not work on {slug}: it failed {names}."
        text = f"Codex will work on {slug}"
        if verdict == "needs_change":
            text += ", with the lines that were saved" if is_saved else ", once you probe it with --save"
        for label, verdicts in (("It lacks", ("no", "ignored", "refused")), ("Not known", ("unknown",))):
            if names := ", ".join(one.name for one in self.results if one.finding.verdict in verdicts):
                text += f". {label}: {names}"
        return f"{text}."

    def report(self, library: ProfileLibrary) -> Json:
        """Return a report that is safe to publish: no address, key or private name, and only harmless error words."""
        checks = [
            {
                "name": name,
                "result": finding.verdict,
                "detail": finding.detail,
                "error": safe_error(finding.error.message, {}) if finding.error else None,
            }
            for name, finding, _ in self.results
        ]
        model, ancestor = self.destination.model, _built_in_ancestor(self.destination.channel.profile, library)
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

    def as_changes(self, settings: Settings) -> SettingsEdit:
        """Return the edits that save the result in this channel's own profile, which is created if need be."""
        channel, model = self.destination
        kind, name = channel.profile.name, channel.name.lower()
        sharing = [one for one in settings.router.channels.values() if one.profile.name == kind]
        has_own = kind == name or (settings.profiles.is_own(kind) and kind not in BUILT_IN_NAMES and len(sharing) == 1)
        changes = SettingsEdit(settings, kind if has_own else name)
        if not has_own:
            if name in settings.profiles.names:
                raise SettingError(f"channel {name} shares the profile {kind}, and the profile {name} is another")
            changes.profile.update({"extends": kind})
            changes.change_channel(channel.name, {"kind": name})
        entry = model_entry(settings.router, channel.profile, self.model.slug, model, self.change)
        own = changes.profile.document.get("models") or {}
        changes.profile.update({"models": {key: merged(own.get(key) or {}, new) for key, new in entry.items()}})
        changes.router()
        return changes

    def _send(self, body: Json, profile: Profile) -> SendResult:
        channel, model = self.destination
        sent = SentRequest.foreseen(body, Target(profile, model, origin=digest(channel.url, 8)))
        with Sender.to(channel, self._keys, self._dialling) as sender:
            return sender.send(sent, seconds=_SECONDS)


def _built_in_ancestor(profile: Profile, library: ProfileLibrary) -> str:
    while profile.name not in BUILT_IN_NAMES:
        profile = library.get(profile.extends or "generic")
    return profile.name
