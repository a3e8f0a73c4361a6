import os
import re
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
import httpx

from relaycore.cli.common import chosen_settings, json_flag, settings_flags
from relaycore.cli.live import Check, live_checks
from relaycore.cli.output import print_field, print_json, warn
from relaycore.codex.installed import InstalledCodex
from relaycore.mitm import launch
from relaycore.mitm.options import harmful_options
from relaycore.routing.channels import Channel, parse_channel
from relaycore.routing.keys import Keys
from relaycore.routing.proxies import proxy_for
from relaycore.routing.routes import DEFAULT_DEEPSEEK_MODEL
from relaycore.settings import Settings, read_conf
from relaycore.wire.errors import SettingError
from storage import SessionLog, StorageError, upkeep

_OLDEST_CODEX = (0, 162)


@click.command()
@click.option("--live", is_flag=True, help="Also run a task on the real service. This spends tokens.")
@click.option(
    "--model", default=DEFAULT_DEEPSEEK_MODEL, show_default=True, help="The model for --live, as Codex names it."
)
@json_flag
@settings_flags
def doctor(live: bool, model: str, as_json: bool) -> None:
    """Check Codex, keys, the port, routes, the state folder and mitmproxy's options."""
    settings = chosen_settings()
    checks: list[Check] = []

    def run(name: str, group: Callable[[Settings], Iterator[Check]]) -> None:
        try:
            for check in group(settings):
                report(check)
        except (SettingError, StorageError, OSError) as error:
            report(Check(name, False, str(error)))

    def report(check: Check) -> None:
        checks.append(check)
        if not as_json:
            print_field(
                "ok" if check.ok else "PROBLEM", f"{check.name}: {check.detail}", "green" if check.ok else "red", 0
            )

    groups = {"codex": _codex, "routes": _routes, "port": _ports, "state": _state, "mitmproxy": _mitmproxy}
    for name, group in groups.items():
        run(name, group)
    if live:
        warn(f"--live now spends tokens on {settings.router.destinations(model)[0]}: one small task and a few probes.")
        run("live", partial(live_checks, model=model))
    if as_json:
        print_json([check._asdict() for check in checks])
    sys.exit(not all(check.ok for check in checks))


def _codex(settings: Settings) -> Iterator[Check]:
    codex = InstalledCodex()
    version = codex.version()
    is_recent = tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST_CODEX
    advice = "" if is_recent else "; relaycore expects {}.{} or later".format(*_OLDEST_CODEX)
    login = "logged in" if codex.is_logged_in() else "no login, so DeepSeek only"
    yield Check("codex", is_recent, f"{version} at {codex.program}, {login}{advice}")


def _routes(settings: Settings) -> Iterator[Check]:
    router = settings.router
    keys = Keys(router.channels.values(), os.environ)
    for route in router.routes:
        first = router.route_for(route.pattern)
        if first is route or first is None:
            targets = ", ".join(f"{channel.name}:{model}".rstrip(":") for channel, model in route.targets)
            yield Check("route", True, f"{route.pattern} -> {targets}")
        elif route in router.own_routes:
            yield Check("route", False, f"{route.pattern} is never reached: {first.pattern} comes first")
    for channel in channels_in_use(settings, keys):
        proxy = proxy_for(channel)
        place = channel.url + (f" through {proxy.hostname}" if proxy else "")
        if channel.key_source:
            has_key = keys.has_key(channel)
            yield Check(
                f"channel {channel.name}", has_key, f"{place}, {channel.key_source} is {'' if has_key else 'not '}set"
            )
        else:
            sent = "with the client's credential" if channel.profile.takes_client_key else "with no key"
            yield Check(f"channel {channel.name}", True, f"{place}, {sent}")


def channels_in_use(settings: Settings, keys: Keys) -> list[Channel]:
    """Those that the user has routed to or defined. A built-in one counts if it has its key, or is all there is."""
    router, own = settings.router, {parse_channel(spec, settings.profiles) for spec in settings["relay_channel"]}
    reached = [route for route in router.routes if router.route_for(route.pattern) in (route, None)]
    routed = {channel: None for route in reached for channel, _ in route.targets}
    chosen = {channel for route in router.own_routes for channel, _ in route.targets} | (own & routed.keys())
    return [channel for channel in routed if channel in chosen or keys.has_key(channel) or not chosen]


def _ports(settings: Settings) -> Iterator[Check]:
    for _, host, port in launch.listeners_of(settings):
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except OSError as error:
            is_ours = _is_relay(port)
            yield Check(
                "port", is_ours, f"{host}:{port} " + ("has a relay running" if is_ours else f"is taken: {error}")
            )
        else:
            yield Check("port", True, f"{host}:{port} is free")


def _is_relay(port: int) -> bool:
    try:
        reply = httpx.get(f"http://127.0.0.1:{port}/", headers={"origin": "null"}, timeout=2, trust_env=False)
    except httpx.HTTPError:
        return False
    return "relaycore" in reply.text


def _state(settings: Settings) -> Iterator[Check]:
    home = settings.home
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=home).close()
    is_private = os.name == "nt" or not home.stat().st_mode & 0o077
    yield Check(
        "state", is_private, f"{home} is writable" + ("" if is_private else ", but others can read it: chmod 700")
    )
    if settings.storage.database.exists():
        log = SessionLog(settings.storage)
        yield Check("session log", True, "{threads} threads, {turns} turns".format(**upkeep.sizes(log)))
        log.close()


def _mitmproxy(settings: Settings) -> Iterator[Check]:
    stock = Path.home() / ".mitmproxy" / "config.yaml"
    places = {"the settings": launch.check_options(settings), str(stock): read_conf(stock) if stock.exists() else {}}
    found = [
        f"{name} in {place}: {why}" for place, values in places.items() for name, why in harmful_options(values).items()
    ]
    yield from (Check("mitmproxy", False, problem) for problem in found)
    if not found:
        yield Check("mitmproxy", True, "no option bypasses the addon")
