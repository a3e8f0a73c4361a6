"""Build Codex's model catalog with the routed models added, and keep installed catalogs up to date.

A catalog replaces the bundled one and holds Codex's prompts, so it is built at run time from the installed Codex's.
"""

import json
import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel

from relaycore.codex.configuration import CATALOG_NAME, configuration
from relaycore.codex.program import MODELS, CodexProgram
from relaycore.codex.toml_files import BOM, read_text
from relaycore.config.models import CAUTIOUS_CONTEXT, RoutedModel, RoutedModels, default_effort
from relaycore.config.routing import providers
from relaycore.config.routing.environment import codex_home
from relaycore.core.wire.errors import FOR_THE_USER, SettingError
from relaycore.core.wire.items import Json, json_or_none, without
from relaycore.files import replace_file

logger = logging.getLogger("relaycore")

SOURCE_NAME = "source.json"

_EFFORTS = {
    "none": "No thinking",
    "low": "Brief thinking",
    "medium": "Some thinking",
    "high": "Thorough thinking",
    "max": "The longest thinking",
}
# `comp_hash` would make Codex compact the thread on a change of model.
_ONLY_FOR_GPT = (
    "comp_hash",
    "upgrade",
    "availability_nux",
    "auto_compact_token_limit",
    "additional_speed_tiers",
    "service_tiers",
)
_ONLY_FOR_CODE_MODE = ("tool_mode", "use_responses_lite", "multi_agent_version", "multi_agent_reasoning_effort")


def read_models(program: CodexProgram, configuration: Json, home: Path | None = None) -> list[Json]:
    """Return the models of the user's own catalog if the configuration names one, else of the bundled one."""
    if own := configuration.get("model_catalog_json"):
        path = (home or codex_home()) / Path(str(own)).expanduser()
        text, problem = read_text(path).removeprefix(BOM), f"{path} gives no model catalog"
    else:
        text = program.ask(MODELS).stdout
        problem = "`codex debug models --bundled` gives no model catalog; is Codex up to date?"
    catalog = json_or_none(text)
    models = catalog.get("models") if isinstance(catalog, dict) else None
    if not (models and isinstance(models, list) and all(isinstance(one, dict) and "slug" in one for one in models)):
        raise SettingError(problem)
    return models


def with_routed_models(models: list[Json], routed: RoutedModels, as_default: bool) -> Json:
    """Return the catalog with the routed models added. Codex defaults to the listed one of lowest `priority`."""
    ranked = sorted(models, key=lambda model: (model.get("visibility") != "list", model.get("priority", 0)))
    template = next((model for model in ranked if not model.get("use_responses_lite")), ranked[0])
    classic = without(template, *_ONLY_FOR_CODE_MODE)
    added = [_alias(models, model) or _entry(classic, model) for model in routed.listed()]
    if code_mode := next((model for model in ranked if model.get("use_responses_lite")), None):
        model = routed.get(f"ds/{code_mode['slug']}")
        words = {
            "display_name": f"{_title(model)}, code mode",
            "description": f"With the tools and prompt of {code_mode['slug']}.",
        }
        added.append(_entry(code_mode, model) | words)
    ranked = [_redirected(own, routed) for own in ranked]
    known = {model["slug"] for model in models}
    place = 0 if as_default else 1
    merged = [*ranked[:place], *(model for model in added if model["slug"] not in known), *ranked[place:]]
    return {"models": [{**model, "priority": priority} for priority, model in enumerate(merged)]}


def _alias(models: list[Json], model: RoutedModel) -> Json | None:
    """Return an entry for a renamed model of Codex's. Like Codex, match the longest slug that the name starts with."""
    destination = model.destinations[0]
    name = destination.model.rpartition("/")[2]
    if not (model.is_codex_own and (fitting := [own for own in models if name.startswith(own["slug"])])):
        return None
    own = max(fitting, key=lambda own: len(own["slug"]))
    names = {"slug": model.slug, "display_name": model.slug, "description": f"On {destination}.", "visibility": "list"}
    return without(own, "upgrade", "availability_nux") | names | _limits(model)


def _redirected(own: Json, routed: RoutedModels) -> Json:
    """Give a rerouted model of Codex's the limits of the model that really answers, keeping its tools and prompt."""
    if routed.router.route_for(own["slug"]) not in routed.router.own_routes:
        return own
    model = routed.get(own["slug"])
    if model.destinations[0].model == own["slug"]:
        model = model._replace(is_codex_own=True)
    if model.is_codex_own and (model.profile.serves_codex_models or not model.context):
        return own | _limits(model)
    return without(own, *_ONLY_FOR_GPT) | _limits(model) | {"description": _description(model)}


def _entry(template: Json, model: RoutedModel) -> Json:
    efforts = model.efforts
    return without(template, *_ONLY_FOR_GPT, "multi_agent_reasoning_effort") | {
        "slug": model.slug,
        "display_name": _title(model) if model.slug == model.destinations[0].model else model.slug,
        "description": _description(model),
        "visibility": "list",
        "supported_in_api": True,
        **_sizes(model.context or CAUTIOUS_CONTEXT),
        "input_modalities": model.input_modalities,
        "default_reasoning_level": default_effort(model.profile),
        "supported_reasoning_levels": [{"effort": one, "description": _EFFORTS.get(one, one)} for one in efforts],
        "apply_patch_tool_type": "freeform",
        "support_verbosity": False,
        "supports_reasoning_effort_updates": False,
        # MCP tools are then declared from the start, which needs no search and costs no cache miss.
        "supports_search_tool": False,
    }


def _limits(model: RoutedModel) -> Json:
    sizes = _sizes(model.context) if model.context else {}
    return sizes if model.profile.reads_images else sizes | {"input_modalities": model.input_modalities}


def _sizes(context: int) -> Json:
    return {"context_window": context, "max_context_window": context}


def _title(model: RoutedModel) -> str:
    return model.profile.title or model.destinations[0].model


def _description(model: RoutedModel) -> str:
    return f"On {model.destinations[0]}; {'reads images' if model.profile.reads_images else 'text only'}."


class CatalogInputs(BaseModel):
    """What an installed catalog is built from."""

    codex_home: Path
    program: str
    as_default: bool
    port: int
    """The installed relay's port. Other relays may share its state folder and have other routes."""


def as_text(catalog: Json) -> str:
    return json.dumps(catalog, indent=1) + "\n"


class CatalogUpdater:
    """Rebuilds installed catalogs when Codex, whose prompts and models they hold, or the routes change."""

    def __init__(self, state: Path, routed: RoutedModels, ports: Collection[int]) -> None:
        self._folder, self._routed, self._ports = providers.folder_in(state), routed, ports
        self._stamps: dict[Path, object] = {}
        self._errors: dict[Path, str] = {}

    def refresh(self) -> None:
        """Rebuild stale catalogs, blocking. The first call rebuilds all, as a version manager can hide upgrades."""
        for path in self._folder.glob(f"*/{SOURCE_NAME}"):
            try:
                self._rebuild_if_stale(path)
            except (OSError, ValueError) as error:
                if self._errors.get(path, "") != str(error):
                    self._errors[path] = str(error)
                    logger.warning("warning: Codex's catalog is not brought up to date: %s", error, extra=FOR_THE_USER)

    def _rebuild_if_stale(self, path: Path) -> None:
        source = CatalogInputs.model_validate_json(path.read_bytes())
        programs = (Path(source.program), Path(shutil.which("codex") or source.program))
        stats = [program.stat() for program in programs if program.exists()]
        stamp = [(one.st_ino, one.st_size, one.st_ctime_ns) for one in stats], self._routed.listed()
        if source.port not in self._ports or self._stamps.get(path) == stamp:
            return
        self._stamps[path] = stamp
        program = CodexProgram(source.program if Path(source.program).exists() else None)
        models = read_models(program, configuration(source.codex_home), source.codex_home)
        text = as_text(with_routed_models(models, self._routed, source.as_default))
        if path.exists():  # `uninstall` may have run meanwhile.
            replace_file(path.with_name(CATALOG_NAME), text)
