import re
from pathlib import Path

import click

import relaycore
from relaycore.cli.common import chosen_settings, json_flag, settings_flags, without_passwords
from relaycore.cli.output import print_json, write_json
from relaycore.cli.serving import print_codex_setup, print_proxy_variables
from relaycore.cli.table import print_table
from relaycore.codex.catalog import read_models, with_routed_models
from relaycore.codex.program import CodexProgram
from relaycore.config.models import RoutedModels
from relaycore.config.routing.channels import BUILT_IN_CHANNELS, parse_channel
from relaycore.config.routing.routes import BUILT_IN_ROUTES
from relaycore.config.settings import Settings
from relaycore.mitm import launch
from relaycore.profiles.library import BUILT_IN_FOLDER


@click.command()
@click.option("--catalog", type=Path, metavar="FILE", help="Also write a model catalog that has the routed models.")
@click.option("--paths", is_flag=True, help="Only print where the addon, the example settings and the profiles are.")
@json_flag
@settings_flags
def config(catalog: Path | None, paths: bool, as_json: bool) -> None:
    """Print what to paste into Codex for a relay that stays running, and the settings in force."""
    settings = chosen_settings()
    if paths:
        _print_paths(settings, as_json)
        return
    listeners = launch.listeners_of(settings)
    if catalog:
        models = read_models(CodexProgram(), {})
        write_json(catalog, with_routed_models(models, RoutedModels.of(settings), as_default=False))
    rows = _rows(settings)
    if as_json:
        print_json([{"option": name, "value": value, "source": source} for name, value, source in rows])
        return
    print_codex_setup(settings, listeners, catalog)
    if all(mode == "reverse" for mode, _, _ in listeners):
        click.echo("\n# Or, with `relaycore serve --set mode=regular@8788`, in the shell that starts Codex:")
        print_proxy_variables(settings, "http://127.0.0.1:8788")
    click.echo()
    print_table(("option", "from", "value"), ((name, source, value) for name, value, source in rows))


def _print_paths(settings: Settings, as_json: bool) -> None:
    package = Path(relaycore.__file__).parent
    paths = {
        "addon": package / "mitm/script.py",
        "example_settings": package / "mitm.conf.example",
        "built_in_profiles": BUILT_IN_FOLDER,
        "own_profiles": settings.home / "profiles",
    }
    if as_json:
        print_json(paths)
    else:
        print_table(("what", "where"), ((name.replace("_", " "), path) for name, path in paths.items()))


def _rows(settings: Settings) -> list[tuple[str, object, str]]:
    built_in = {
        "relay_channel": [
            spec
            for spec in BUILT_IN_CHANNELS
            if parse_channel(spec, settings.profiles) in settings.router.channels.values()
        ],
        "relay_route": [*BUILT_IN_ROUTES, "*=openai, or chatgpt for a ChatGPT login"],
    }
    rows: list[tuple[str, object, str]] = []
    for name, value in {**settings.options.by_name(), "relay_home": str(settings.home), **settings.mitmproxy}.items():
        source = settings.sources.get(name, "default")
        rows += [(name, _masked(name, one), source) for one in (value if isinstance(value, list | tuple) else [value])]
        rows += [(name, spec, "built in") for spec in built_in.get(name, ())]
    return rows


def _masked(name: str, value: object) -> object:
    if re.search("auth|pass|modify_headers", name):
        return "***"
    return without_passwords(value) if isinstance(value, str) and name != "mode" else value
