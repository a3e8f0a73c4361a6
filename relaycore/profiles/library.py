"""The built-in profiles and the user's, resolved by name."""

import functools
from collections.abc import Collection
from pathlib import Path

import orjson

from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json, without
from relaycore.core.wire.text import suggestion
from relaycore.profiles.files import ProfileFile, parse_yaml
from relaycore.profiles.layers import merged, model_entry
from relaycore.profiles.schema import Profile

BUILT_IN_FOLDER = Path(__file__).with_name("builtin")
BUILT_IN_NAMES = sorted(path.stem for path in BUILT_IN_FOLDER.glob("*.yaml"))
_NOT_INHERITED = ("about", "proof")


@functools.cache
def built_in(name: str) -> Profile:
    path = BUILT_IN_FOLDER / f"{name}.yaml"
    layer = Profile.model_validate(parse_yaml(path, path.read_bytes())).document
    return _extended(name, built_in(layer["extends"]) if "extends" in layer else None, layer)


def _extended(name: str, parent: Profile | None, layer: Json) -> Profile:
    base = without(parent.document, *_NOT_INHERITED) if parent else {}
    return Profile.model_validate(merged(base, layer) | {"name": name})


class ProfileLibrary:
    """All profiles by name. The user's files are validated at once, so that an error stops start-up, not a turn."""

    def __init__(self, folder: Path | None = None, rule_names: Collection[str] = ()) -> None:
        self._files: dict[str, ProfileFile] = {}
        self._own: dict[str, Profile] = {}
        self._rule_names = rule_names
        for path in sorted(folder.glob("[!.]*")) if folder else ():
            if path.suffix.lower() in (".yaml", ".yml"):
                if other := self._files.get(path.stem.lower()):
                    raise SettingError(f"{other.path} and {path.name} are both the profile {path.stem.lower()}")
                self._files[path.stem.lower()] = ProfileFile(path)
        for name in self._files:
            self._resolve(name, ())

    @property
    def names(self) -> list[str]:
        return sorted({*BUILT_IN_NAMES, *self._files})

    def source(self, name: str) -> Path:
        return self._files[name].path if name in self._files else BUILT_IN_FOLDER / f"{name}.yaml"

    def is_own(self, name: str) -> bool:
        return name in self._files

    def get(self, name: str) -> Profile:
        name = name.lower()
        if name not in self._own and name not in BUILT_IN_NAMES:
            raise SettingError(f"unknown profile {name!r}; {self._suggestion(name)}")
        return self._own.get(name) or built_in(name)

    def for_channel(self, kind: str, channel: str, url: str) -> Profile:
        """Return a channel's profile. `kind=openai` means the ChatGPT backend if the name or address says so."""
        is_chatgpt = kind.lower() == "openai" and (channel == "chatgpt" or url.endswith("/backend-api/codex"))
        return self.get("chatgpt" if is_chatgpt else kind)

    def _suggestion(self, name: str) -> str:
        return suggestion(name, self.names, "`relaycore profiles` lists them")

    def _resolve(self, name: str, children: tuple[str, ...]) -> Profile:
        if name in self._own:
            return self._own[name]
        file = self._files[name]
        if name in children:
            raise file.error(["extends"], f"a cycle: {' -> '.join((*children[children.index(name) :], name))}")
        layer = file.layer(self._rule_names)
        # A file that has a built-in profile's name adds to that profile.
        parent = (layer.get("extends") or (name if name in BUILT_IN_NAMES else "generic")).lower()
        if parent in self._files and not (parent == name and name in BUILT_IN_NAMES):
            base = self._resolve(parent, (*children, name))
        elif parent in BUILT_IN_NAMES:
            base = built_in(parent)
        else:
            raise file.error(["extends"], f"unknown profile {parent!r}; {self._suggestion(parent)}")
        self._own[name] = profile = _extended(name, base, layer)
        _check_models(profile, file)
        return profile


def _check_models(profile: Profile, file: ProfileFile) -> None:
    for entry, model in profile.models.items():
        place = ["models", entry, "like"]
        if model.like and profile.entry_for(model.like) is None:
            hint = suggestion(model.like, profile.models, "`relaycore profiles NAME` shows its models")
            problem = f"unknown model {model.like!r}"
            raise file.error(place, f"{problem}; {hint}" if len(profile.models) > 1 else problem)
        try:
            model_entry(profile, entry)
        except ValueError as error:
            raise file.error(place, str(error)) from None


def stored_form(profile: Profile, whole: bool = True) -> Json:
    """Return a profile as dumps, shared files and the log store it. `kind` and `chatgpt` are format 1's keys."""
    is_chatgpt = profile.name == "chatgpt"
    notes: Json = {"kind": "openai" if is_chatgpt else profile.name, "chatgpt": is_chatgpt}
    if whole:
        return notes | {"profile": orjson.dumps(profile.document).decode()}
    return notes if is_chatgpt else without(notes, "chatgpt")


def from_stored(notes: Json, library: ProfileLibrary | None = None) -> Profile:
    """Rebuild a profile from its `stored_form`. Raise `ValueError` if that is damaged."""
    if "profile" in notes:
        return Profile.model_validate_json(notes["profile"])
    library, name = library or ProfileLibrary(), "chatgpt" if notes.get("chatgpt") else notes["kind"]
    return library.get(name) if name in library.names else built_in("generic")
