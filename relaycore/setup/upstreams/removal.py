"""What `relaycore remove` takes out of the settings, and what that does to the user's threads."""

import time
from collections.abc import Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from typing import NamedTuple

from relaycore.config.routing.routes import Destination, Router
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.text import suggestion
from relaycore.proxy.healing.lessons import LessonStore
from relaycore.records.journal import Journal, JournalEntry
from relaycore.records.routes import LostRouteGuard, is_only_target
from relaycore.setup.upstreams.editing import SettingsEdit, field_of


class AffectedThread(NamedTuple):
    last_turn: JournalEntry
    goes_to: Destination | None
    """None if the relay will refuse the thread until it is given another model."""


class Removal:
    """The edits that remove a channel with all that names it, and their consequences. Only `carry_out` writes."""

    def __init__(self, settings: Settings, name: str) -> None:
        own_names = settings.router.own_names
        if not (channel := settings.router.channels.get(name)):
            hint = suggestion(name, own_names) if own_names else f"{settings.conf} has none"
            raise SettingError(f"there is no channel {name}; {hint}")
        self._name, self._store = name, LessonStore(settings.home, settings.options.lesson_seconds)
        self.changes = changes = SettingsEdit(settings, channel.profile.name)
        self.lessons = [one for one in self._store.all() if one.channel == name]
        self.notes: list[str] = []
        _remove_from_conf(changes, name)
        if changes.profile.original:
            if user := other_user_of_profile(settings, name):
                self.notes.append(f"{changes.profile.path} stays, since {user} uses it.")
            elif not changes.is_profile_generated:
                self.notes.append(f"{changes.profile.path} stays, since you wrote or edited it.")
            else:
                changes.deletes_profile = True
        if not (changes.files or changes.deletes_profile):
            raise SettingError(f"channel {name} is built in, and nothing in {settings.conf} names it")
        router = changes.router()
        if name in router.channels:
            self.notes.append(f"The built-in channel {name} stays, at {router.channels[name].url}.")
        self.threads = affected_threads(settings, router, name)

    def carry_out(self) -> None:
        mark_threads_lost(self.changes, self._name)
        self.changes.write()
        for lesson in self.lessons:
            self._store.forget(lesson)


def _remove_from_conf(changes: SettingsEdit, name: str) -> None:
    """Remove a channel's entry, its place in routes and searches, and the budgets that cover no other channel."""
    settings, conf = changes.settings, changes.conf
    if spec := changes.channel_spec(name):
        conf.remove_entry("relay_channel", spec)
    elif name in settings.router.own_names:
        raise SettingError(f"channel {name} comes from {settings.sources['relay_channel']}, not from {conf.path}")
    _remove_targets(changes, name)
    if conf.document.get("relay_search") == name:
        conf.remove(("relay_search",))
    remaining = {*Router().channels, *settings.router.channels.keys() - {name}}
    for budget in conf.entries("relay_budget"):
        if not any(fnmatchcase(one, field_of(budget, "channel") or "*") for one in remaining):
            conf.remove_entry("relay_budget", budget)


def drop_models(changes: SettingsEdit, name: str, patterns: Sequence[str]) -> None:
    """Edit the settings so that a channel no longer serves the models that fit these names or globs."""
    served = served_by(changes.settings.router, name)
    for pattern in patterns:
        slugs = [slug for slug, model in served.items() if any(_fits(one, pattern) for one in (slug, model))]
        if not slugs:
            raise SettingError(f"channel {name} has no model {pattern}; {suggestion(pattern, served)}")
        for slug in slugs:
            _remove_targets(changes, name, slug)
            if slug in (changes.profile.document.get("models") or ()):
                changes.profile.remove(("models", slug))
        if kept := sorted(served_by(changes.router(), name).keys() & slugs):
            raise SettingError(f"{kept[0]} cannot be dropped: a profile that is built in or shared names it")


def mark_threads_lost(changes: SettingsEdit, name: str) -> None:
    """Mark the channel's threads, so that the relay refuses them if a wider route takes over after these edits."""
    with closing(LostRouteGuard(changes.settings.home)) as guard:
        guard.mark_routes_lost(name, changes.settings.router, changes.router())


def served_by(router: Router, name: str) -> dict[str, str]:
    """Return the models that a channel serves: each one's name in Codex, with its name at the upstream."""
    routed = ((slug, one) for slug in router.model_names() for one in router.destinations(slug))
    return {slug: one.model for slug, one in routed if one.channel.name == name}


def affected_threads(settings: Settings, router: Router, name: str) -> list[AffectedThread]:
    """Return the threads, newest first, that were last served by a channel and will not be under the new router."""
    with closing(Journal(settings.home)) as journal:
        turns = journal.entries(since=time.time() - settings.options.session_retention_seconds)
    latest = {turn.thread: turn for turn in turns if turn.thread and turn.channel and not turn.label}
    affected, url = [], settings.router.channels[name].url
    with closing(LostRouteGuard(settings.home)) as guard:
        for turn in sorted(latest.values(), key=lambda turn: -turn.time):
            if turn.channel != name:
                continue
            model = turn.client_model
            options = router.destinations(model)
            was_routed_here = any(one.channel.name == name for one in settings.router.destinations(model))
            stays = any((one.channel.name, one.channel.url) == (name, url) for one in options)
            if stays or not was_routed_here:
                continue
            is_refused = not router.route_for(model)
            if routing := guard.read(turn.thread, model):
                routing = routing.marked_lost(router) if is_only_target(settings.router, model, name) else routing
                is_refused = routing.is_elsewhere(options) and routing.is_lost(router)
            affected.append(AffectedThread(turn, None if is_refused else options[0]))
    return affected


def _fits(model: str, pattern: str) -> bool:
    return model == pattern or fnmatchcase(model.lower(), pattern.lower())


def _remove_targets(changes: SettingsEdit, name: str, only_pattern: str | None = None) -> None:
    """Take a channel out of the routes. A route with no other target goes too."""
    for route in changes.conf.entries("relay_route"):
        pattern, _, listed = route.partition("=")
        targets = listed.split(",")
        kept = [target for target in targets if target.partition(":")[0].strip() != name]
        if kept == targets or only_pattern not in (None, pattern.strip()):
            continue
        if kept:
            margin = listed[: len(listed) - len(listed.lstrip())]
            changes.conf.replace_entry("relay_route", route, f"{pattern}={margin}{','.join(kept).strip()}")
        else:
            changes.conf.remove_entry("relay_route", route)


def other_user_of_profile(settings: Settings, name: str) -> str | None:
    """Name another channel that has this channel's profile, or a profile of the user's that extends it."""
    channels, library = settings.router.channels, settings.profiles
    kind = channels[name].profile.name
    users = [f"channel {one.name}" for one in channels.values() if one.name != name and one.profile.name == kind]
    own = (one for one in library.names if library.is_own(one) and one != kind)
    users += [f"the profile {one}" for one in own if (library.get(one).extends or "").lower() == kind]
    return next(iter(users), None)
