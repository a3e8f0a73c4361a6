"""Check a relay's ports before it starts, and print what to paste into Codex or its shell to reach it."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import click

from relaycore import shell
from relaycore.cli.output import print_line
from relaycore.codex.no_proxy import direct_line
from relaycore.config.settings import Settings
from relaycore.mitm import launch
from relaycore.setup.codex.relay_config import OWN_PROVIDER
from relaycore.setup.codex.running import origin_of, why_taken


def check_ports_are_free(settings: Settings, port: int | None) -> None:
    for mode, host, wanted in launch.listeners_of(settings, port):
        if wanted and mode in ("reverse", "regular", "upstream") and (problem := why_taken(host, wanted)):
            raise click.ClickException(problem)


def print_codex_setup(settings: Settings, listeners: list[launch.Listener], catalog: Path | None = None) -> None:
    for mode, host, port in listeners:
        url = origin_of(host, port)
        if mode != "reverse":
            click.echo("# In the shell that starts Codex:")
            print_proxy_variables(settings, url)
            continue
        click.echo("# `relaycore install` sets Codex up for this relay. By hand, at the top of Codex's config.toml:")
        click.echo(f'openai_base_url = "{url}/v1"')
        if catalog:
            print_line(f"model_catalog_json = {json.dumps(str(catalog.absolute()), ensure_ascii=False)}")
        else:
            click.echo("# `relaycore config --catalog FILE` adds the routed models to /model.")
        click.echo("# With no OpenAI login, also:")
        click.echo(f'# model = "deepseek-flash"\n# model_provider = "{OWN_PROVIDER}"')
        click.echo(f'# model_providers.{OWN_PROVIDER} = {{ name = "{OWN_PROVIDER}", base_url = "{url}/v1" }}')
        click.echo(f"# Behind a proxy, end the .env in Codex's home with: {direct_line(urlsplit(url).hostname or '')}")
        click.echo("# Then run `codex app-server daemon restart`. Providers of your own need `relaycore install`.")


def print_proxy_variables(settings: Settings, url: str) -> None:
    certificate = launch.certificate_folder(settings) / "mitmproxy-ca-cert.pem"
    print_line(shell.set_variables({"HTTPS_PROXY": url, "CODEX_CA_CERTIFICATE": str(certificate)}))
