import json
import re
import shlex
from pathlib import Path

import click

import relaycore
from relaycore.cli.common import chosen_settings, json_flag, settings_flags
from relaycore.cli.output import print_json, print_table, write_json
from relaycore.cli.running import origin_of
from relaycore.codex.catalog import with_routed_models
from relaycore.codex.installed import InstalledCodex
from relaycore.codex.pointing import OWN_PROVIDER
from relaycore.mitm import launch
from relaycore.models import RoutedModels
from relaycore.profiles.library import BUILT_IN_FOLDER
from relaycore.routing.channels import BUILT_IN_CHANNELS, parse_channel
from relaycore.routing.routes import BUILT_IN_ROUTES
from relaycore.settings import Settings
from relaycore.wire.text import printable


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
        write_json(
            catalog, with_routed_models(InstalledCodex().models({}), RoutedModels.of(settings), as_default=False)
        )
    rows = _rows(settings)
    if as_json:
        print_json([{"option": name, "value": value, "source": source} for name, value, source in rows])
        return
    print_pointers(settings, listeners, catalog)
    if all(mode == "reverse" for mode, _, _ in listeners):
        click.echo("\n# Or, with `relaycore serve --set mode=regular@8788`, in the shell that starts Codex:")
        _print_proxy_variables(settings, "http://127.0.0.1:8788")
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


def print_pointers(settings: Settings, listeners: list[launch.Listener], catalog: Path | None = None) -> None:
    for mode, host, port in listeners:
        url = origin_of(host, port)
        if mode != "reverse":
            click.echo("# In the shell that starts Codex:")
            _print_proxy_variables(settings, url)
            continue
        click.echo("# `relaycore install` sets Codex up for this relay. By hand, at the top of Codex's config.toml:")
        click.echo(f'openai_base_url = "{url}/v1"')
        if catalog:
            click.echo(printable(f"model_catalog_json = {json.dumps(str(catalog.absolute()), ensure_ascii=False)}"))
        else:
            click.echo("# `relaycore config --catalog FILE` adds the routed models to /model.")
        click.echo("# With no OpenAI login, also:")
        click.echo(f'# model = "deepseek-flash"\n# model_provider = "{OWN_PROVIDER}"')
        click.echo(f'# model_providers.{OWN_PROVIDER} = {{ name = "{OWN_PROVIDER}", base_url = "{url}/v1" }}')
        click.echo("# Then run `codex app-server daemon restart`. Providers of your own need `relaycore install`.")


def _print_proxy_variables(settings: Settings, url: str) -> None:
    certificate = launch.certificate_folder(settings) / "mitmproxy-ca-cert.pem"
    click.echo(printable(f"export HTTPS_PROXY={url} CODEX_CA_CERTIFICATE={shlex.quote(str(certificate))}"))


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
    for name, value in {**settings.values, "relay_home": str(settings.home), **settings.mitmproxy}.items():
        source = settings.sources.get(name, "default")
        rows += [(name, _masked(name, one), source) for one in (value if isinstance(value, list | tuple) else [value])]
        rows += [(name, spec, "built in") for spec in built_in.get(name, ())]
    return rows


def _masked(name: str, value: object) -> object:
    if re.search("auth|pass|modify_headers", name):
        return "***"
    return without_passwords(value) if isinstance(value, str) and name != "mode" else value


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)\S*@(?!\d+$)", "***@", re.sub(r"^(\w*(?:auth|pass)\w*=).*", r"\1***", text))
