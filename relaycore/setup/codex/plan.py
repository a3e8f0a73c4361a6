"""What `install` would change in one Codex home, and the order in which it is written."""

import os
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from relaycore.codex import catalog, toml_files
from relaycore.codex.configuration import CATALOG_NAME, Installation, InstalledEdits, configuration
from relaycore.codex.no_proxy import Dotenv, proxy_problem
from relaycore.codex.program import CodexProgram
from relaycore.codex.toml_files import ConfigChange, ConfigKey, ConfigValue, Layout
from relaycore.config.models import RoutedModels
from relaycore.config.routing import providers
from relaycore.core.wire.errors import SettingError
from relaycore.files import remove_drafts, replace_file
from relaycore.setup.codex.relay_config import OWN_PROFILE, CodexOverrides
from relaycore.setup.codex.running import origin_of

MODEL_KEYS = ("model", "review_model")
EFFORT_KEY = "model_reasoning_effort"


def config_files(codex_home: Path) -> list[Path]:
    """Return config.toml and the user's profiles, without links to the same file or the launcher's own profile."""
    profiles = [path for path in codex_home.glob("*.config.toml") if path.name != f"{OWN_PROFILE}.config.toml"]
    found = [codex_home / "config.toml"]
    for path in sorted(profiles):
        if not any(toml_files.is_same_file(path, other) for other in found):
            found.append(path)
    return found


class InstallPlan:
    """Works out the changes and notes them in `record`. Nothing is changed until `write`."""

    def __init__(
        self,
        home: Path,
        record: Installation,
        program: CodexProgram,
        relay_config: CodexOverrides,
        has_own_threads: bool,
    ) -> None:
        self._home, self.record, self._earlier = home, record, Installation.load(home)
        self.edits: dict[Path, tuple[str, str]] = {}
        """The present and the new text of each configuration file that changes."""
        self._for_relay = self._catalog_files(program, relay_config)
        """The text of each file to write in the state folder."""

        origin, catalog_path = origin_of(record.host, record.port), record.folder(home) / CATALOG_NAME
        self.direct_host, dotenv = urlsplit(origin).hostname or "", Dotenv()
        new_dotenv = dotenv.text_for(self.direct_host)
        if problem := proxy_problem(self.direct_host, os.environ, new_dotenv):
            raise SettingError(problem)
        self.adds_direct_line = new_dotenv != dotenv.text
        record.dotenv = (self._earlier and self._earlier.dotenv) or dotenv.before()

        main_file, *profile_files = config_files(home)
        self._edit(main_file, relay_config.values(origin, catalog_path, has_own_threads))
        relayed = list(relay_config.providers.values())
        for path in profile_files:
            profile = replace(relay_config, configuration=configuration(home, path.name.removesuffix(".config.toml")))
            relayed += profile.providers.values()
            self._edit(path, profile.values(origin, catalog_path))
        self._for_relay[providers.FILE_NAME] = providers.as_text(dict.fromkeys(relayed))

    def write(self) -> None:
        # First record both these changes and the earlier ones, so that `uninstall` can undo a run that stops halfway.
        both = self.record.model_copy(deep=True)
        if earlier := Installation.load(self._home):
            for name, done in earlier.files.items():
                planned = both.files.setdefault(name, done.model_copy(update={"changes": []}))
                planned.changes += [change for change in done.changes if change not in planned.changes]
        both.save(self._home)
        for name, text in self._for_relay.items():
            replace_file(self.record.folder(self._home) / name, text)
        Dotenv().exempt(self.direct_host)  # Before Codex is given the relay's address.
        for path, (present, new) in self.edits.items():
            if toml_files.read_text(path) != present:
                raise SettingError(f"{path} has changed meanwhile; run this again")
            remove_drafts(path)
            replace_file(path, new)
        self.record.save(self._home)

    def _catalog_files(self, program: CodexProgram, relay_config: CodexOverrides) -> dict[str, str]:
        source = catalog.CatalogInputs(
            codex_home=self._home, program=program.path, as_default=not relay_config.has_gpt, port=self.record.port
        )
        models = catalog.read_models(program, relay_config.configuration, self._home)
        extended = catalog.with_routed_models(models, RoutedModels.of(relay_config.settings), source.as_default)
        self.record.own_models = own = sorted({model["slug"] for model in models})
        self.record.routed_models = [model["slug"] for model in extended["models"] if model["slug"] not in own]
        return {CATALOG_NAME: catalog.as_text(extended), catalog.SOURCE_NAME: source.model_dump_json()}

    def _edit(self, path: Path, values: dict[ConfigKey, ConfigValue]) -> None:
        """Plan to set these values in a file, in place of what an earlier `install` set."""
        present = toml_files.read_text(path)
        original = self._earlier.original_text(path) if self._earlier else present
        document = toml_files.parse(original, path)
        changes = [ConfigChange(key, value, toml_files.written_at(document, key)) for key, value in values.items()]
        if path.name != "config.toml":  # A profile inherits all but the base URLs that it sets itself.
            changes = [change for change in changes if "base_url" in change.key[-1] and change.old]
        new = toml_files.applied(original, path, changes)
        before = self._earlier.files.get(path.name) if self._earlier else None
        choice = {name: toml_files.written_at(document, (name,)) for name in (*MODEL_KEYS, EFFORT_KEY)}
        self.record.files[path.name] = InstalledEdits(
            changes=changes,
            layout=Layout.between(toml_files.undone(new, path, changes), original),
            existed=before.existed if before else path.exists(),
            model_choice=before.model_choice if before else choice,
        )
        if new != present:
            if path.exists() and not os.access(path, os.W_OK):
                raise SettingError(f"{path} is read-only")
            self.edits[path] = present, new
