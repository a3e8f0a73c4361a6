"""Edit `mitm.conf` and a channel's profile together."""

import glob
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from relaycore.config.routing.channels import FIELD, Channel
from relaycore.config.routing.routes import Router
from relaycore.config.settings import Settings, load_settings
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json, digest
from relaycore.profiles import Profile
from relaycore.setup.upstreams.yaml_file import YamlFile

_SIGNATURE = "# Written by relaycore ({}). `relaycore remove` deletes this file, unless you edit it."


def _signature_of(body: str) -> str:
    """Return the first line of a profile that the commands wrote. Its checksum shows whether the user has edited it."""
    return _SIGNATURE.format(digest("\n".join(body.splitlines()), 8))


class SettingsEdit:
    """Pending edits of `mitm.conf` and one profile, which are checked together before either is written."""

    def __init__(self, settings: Settings, profile_name: str) -> None:
        library, name = settings.profiles, profile_name.lower()
        self.settings, self._folder = settings, settings.home / "profiles"
        self.conf = YamlFile(settings.conf)
        self.profile = YamlFile(library.source(name) if library.is_own(name) else self._folder / f"{name}.yaml")
        first, _, body = self.profile.text.partition("\n")
        self.is_profile_generated = first.strip() == _signature_of(body)
        self.deletes_profile = False

    def channel_spec(self, name: str) -> str | None:
        """Return the channel's entry in `mitm.conf`, if it has one."""
        return next((one for one in self.conf.entries("relay_channel") if field_of(one, "name") == name), None)

    def change_channel(self, name: str, fields: dict[str, str], headers: Sequence[str] = ()) -> None:
        """Set fields in a channel's entry. A key's source replaces any other, and a header one of its name."""
        if not (old := self.channel_spec(name)):
            raise SettingError(f"channel {name} is not in {self.conf.path}, so it cannot be changed")
        new = old
        for key, value in (*fields.items(), *(("header", header) for header in headers)):
            word = spec_word(key, value)
            found = next((one for one in FIELD.finditer(new) if _slot_of(one[0]) == _slot_of(word)), None)
            if not found:
                new = f"{new.rstrip()} {word}"
            elif not (found[0].startswith(f"{key}=") and field_of(found[0], key) == value):
                new = new[: found.start()] + word + new[found.end() :]
        if new != old:
            self.conf.replace_entry("relay_channel", old, new)

    def give_profile_to(self, channel: Channel) -> bool:
        """Make the profile that is being edited the channel's, if it is not yet. Return False if it is another's."""
        own = self.profile.path.stem.lower()
        if channel.profile.name == own:
            return True
        if own in self.settings.profiles.names:
            return False
        self.profile.update({"extends": channel.profile.name})
        self.change_channel(channel.name, {"kind": own})
        return True

    @property
    def files(self) -> list[YamlFile]:
        """The files that change. The profile is first, so that a running relay finds it when a channel names it."""
        return [file for file in (self.profile, self.conf) if file.data != file.original]

    def router(self) -> Router:
        """Return the router that the edited files would give. Raises `SettingError` if they are invalid."""
        with tempfile.TemporaryDirectory(prefix="relaycore-") as folder:
            conf, profiles = Path(folder, "mitm.conf"), Path(folder, "profiles")
            profiles.mkdir()
            for path in self._folder.glob("[!.]*.[yY]*[lL]"):
                (profiles / path.name).write_bytes(path.read_bytes())
            if self.deletes_profile:
                (profiles / self.profile.path.name).unlink()
            elif self.profile.data:
                (profiles / self.profile.path.name).write_bytes(self.profile.data)
            conf.write_bytes(self.conf.data)
            try:
                return load_settings(conf, [f"relay_home={folder}"]).router
            except SettingError as error:  # It names the copies, which the user has never seen.
                problem = str(error).replace(str(conf), str(self.conf.path))
                raise SettingError(problem.replace(str(profiles), str(self._folder))) from None

    def write(self) -> None:
        files, profile = self.files, self.profile
        for file in (*files, profile):
            file.check_unchanged()
        if profile in files and (self.is_profile_generated or not profile.original):
            body = profile.text.partition("\n")[2] if self.is_profile_generated else profile.text
            profile.text = _signature_of(body) + ("\r\n" if "\r\n" in body else "\n") + body
        if self.conf in files and not self.conf.text.strip("\ufeff \t\r\n"):
            self.conf.text += "# No settings.\n"  # A running relay takes an empty file for a half-written one.
        for file in files:
            file.write()
        if self.deletes_profile:
            profile.path.unlink()


def spec_word(key: str, value: str) -> str:
    """Write one `key=value` word of a channel's entry."""
    if '"' in value and "'" in value:
        raise SettingError(f"{key} cannot hold both kinds of quotation mark")
    quote = "'" if '"' in value else '"'
    return f"{key}={quote}{value}{quote}" if re.search(r"""[\s'"]""", value) else f"{key}={value}"


def field_of(spec: str, key: str) -> str | None:
    """Return a field's value in an entry of `key=value` words."""
    words = (word.partition("=") for word in FIELD.findall(spec))
    return next((value.strip("'\"") for name, _, value in words if name == key), None)


def _slot_of(word: str) -> str:
    """Return what a word of a channel's entry sets. Two words that set the same thing cannot both stay."""
    key, _, value = word.partition("=")
    if key == "header":
        return "header " + re.split("[:=]", value.strip("'\""))[0].lower()
    return "key" if key.startswith("key_") else key


def entry_with(router: Router, profile: Profile, slug: str, model: str, traits: Json) -> Json:
    """Return the entry under a profile's `models` that adds these traits to one model.

    Listing a model by its upstream name gives it a route. If it must not get one, it is listed by `slug` or, if a glob
    for the upstream name would win over that, by a glob that matches only this model.
    """
    if slug == model or router.route_for(model):
        name = model
    elif profile.entry_for(model):
        name = f"[{model[0]}]{glob.escape(model[1:])}"
    else:
        name = slug
    current = profile.entry_for(model) or profile.entry_for(slug)
    return {name: traits if current in (None, name) else {"like": current, **traits}}
