"""The checks of `relaycore doctor`: of the set-up, and with `--live` of the real service."""

import os
import re
import secrets
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import orjson

from relaycore import shell
from relaycore.codex.catalog import read_models, with_routed_models
from relaycore.codex.configuration import BUILT_IN_PROVIDER, Installation, configuration
from relaycore.codex.no_proxy import direct_environment, proxy_problem
from relaycore.codex.program import CodexProgram, Login
from relaycore.config.costs import rates_of
from relaycore.config.models import RoutedModels
from relaycore.config.routing.channels import Channel
from relaycore.config.routing.environment import codex_home
from relaycore.config.routing.keys import CODEX_KEY_VARIABLES
from relaycore.config.routing.network import proxy_for
from relaycore.config.settings import Settings, read_conf
from relaycore.core.wire.errors import RelayError, SettingError
from relaycore.mitm import launch
from relaycore.mitm.options import connection_options_of, harmful_options
from relaycore.proxy.turn.ports import TransportError
from relaycore.proxy.turn.spending import price_problem
from relaycore.records.journal import Journal
from relaycore.setup.codex import acceptance_task
from relaycore.setup.codex.relay_config import OWN_PROVIDER, CodexOverrides, as_flags
from relaycore.setup.codex.running import relay_at, why_taken
from relaycore.setup.upstreams.metadata import MetadataClient, ask_balance
from relaycore.setup.upstreams.probe import Probe
from storage import SessionLog, upkeep

_OLDEST_CODEX = (0, 162)
_TASK_SECONDS = 900
_CONFIGURATION = f"""
analytics.enabled = false
features.plugins = false
features.apps = false
features.shell_snapshot = false
check_for_update_on_startup = false
feedback.enabled = false
approval_policy = "never"
sandbox_mode = "workspace-write"
model_providers.{OWN_PROVIDER}.env_key = "RELAYCORE_THROW_AWAY_KEY"
"""


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


class TemporaryRelay(Protocol):
    """A relay that runs only for the live task."""

    origin: str
    log: Path


def setup_checks(relay_config: CodexOverrides, borrowed: Collection[str]) -> dict[str, Iterator[Check]]:
    """Return the groups of checks by name. Each runs when it is iterated, and may raise."""
    settings = relay_config.settings
    return {
        "codex": check_codex(relay_config.login),
        "routes": check_routes(settings),
        "budgets": check_budgets(settings),
        "channels": check_channels(relay_config, borrowed),
        "port": check_ports(settings),
        "state": check_state(settings),
        "mitmproxy": check_mitmproxy(settings),
    }


def check_codex(login: Login) -> Iterator[Check]:
    codex = CodexProgram()
    version = codex.version()
    is_recent = tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST_CODEX
    advice = "" if is_recent else "; relaycore expects {}.{} or later".format(*_OLDEST_CODEX)
    logged_in = "logged in" if login else "no OpenAI login"
    yield Check("codex", is_recent, f"{version} at {codex.path}, {logged_in}{advice}")
    configuration(codex_home())
    if (record := Installation.load(codex_home())) and not relay_at(record.host, record.port):
        yield Check("install", False, f"Codex points at {record.host}:{record.port}, where no relay answers")
    if record and (problem := proxy_problem(record.host, os.environ)):
        yield Check("install", False, problem)


def check_routes(settings: Settings) -> Iterator[Check]:
    router = settings.router
    for route in router.routes:
        first = router.route_for(route.pattern)
        if first is route or first is None:
            yield Check("route", True, str(route))
        elif route in router.own_routes:
            yield Check("route", False, f"{route.pattern} is never reached: {first.pattern} comes first")


def check_budgets(settings: Settings) -> Iterator[Check]:
    """Find the routed models that a budget would refuse for lack of a price."""
    problems = set()
    for model in RoutedModels.of(settings).listed() if settings.budgets else ():
        for target in model.destinations:
            covering = [one for one in settings.budgets if one.covers(target.channel.name, target.model, model.slug)]
            problems.add(price_problem(settings, covering, target, rates_of(settings.prices, target, time.time())))
    yield from (Check("budget", False, " ".join(one.split())) for one in sorted(problems) if one)


def check_channels(relay_config: CodexOverrides, borrowed: Collection[str]) -> Iterator[Check]:
    """Check the key and the address of each channel in use. `borrowed` names keys taken from Codex's providers."""
    settings, router = relay_config.settings, relay_config.settings.router
    keys = settings.keys
    client = MetadataClient(keys, connection_options_of(settings))
    in_use, chosen = settings.channels_in_use(), relay_config.chosen_channel
    if chosen and chosen.profile.default_model:  # Codex's provider serves those models, with its own key.
        in_use = [one for one in in_use if keys.has_key(one) or one.profile != chosen.profile]
    # True marks a channel that the user depends on. Others, such as an old login's, may be unreachable.
    channels = dict.fromkeys(in_use, True)
    if relay_config.login and not router.catch_all() and BUILT_IN_PROVIDER not in relay_config.providers:
        default = relay_config.login_channel
        is_chosen = relay_config.chosen in (BUILT_IN_PROVIDER, OWN_PROVIDER)
        channels.setdefault(default, is_chosen and default in router.own_channels)
    for name, provider in relay_config.providers.items():
        channels[router.channel_for(provider)] = name == relay_config.chosen
    with ThreadPoolExecutor() as pool:
        check = partial(_check_channel, client, borrowed, relay_config.login)
        yield from pool.map(check, channels, channels.values())
    for name, reason in relay_config.unrelayed.items():
        yield Check(f"provider {name}", False, f"is not relayed: {reason}")


def _check_channel(
    client: MetadataClient, borrowed: Collection[str], login: Login, channel: Channel, is_needed: bool
) -> Check:
    proxy = proxy_for(channel)
    place = channel.url + (f" through {proxy.hostname}" if proxy else "")
    name = f"provider {channel.provider.id}" if channel.provider else f"channel {channel.name}"
    if client.keys.lacks_key(channel):
        return Check(name, not is_needed, f"{place}, {channel.key_source} is not set")
    if any(name in borrowed for name in channel.key_variables):
        key = "with the key of Codex's provider there"
    elif channel.key_source:
        key = f"{channel.key_source} is set"
    elif _gets_codex_key(channel, login):
        key = "with the client's credential"
    elif channel.profile.key_env:
        key = f"with no key of its own, as {channel.profile.key_env[0]} goes to another host only if key_env names it"
    else:
        key = "with no key"
    is_fine, finding = _reachability(channel, client, not (channel.key_source or _gets_codex_key(channel, login)))
    return Check(name, is_fine or not is_needed, f"{place}, {key}; {finding}")


def _gets_codex_key(channel: Channel, login: Login) -> bool:
    """Whether Codex has a credential that the channel passes on, and that may be valid there."""
    profile = channel.profile
    may_fit = profile.serves_codex_models or (login == "key" and not profile.key_env)
    return bool(channel.provider) or (profile.takes_client_key and may_fit)


def _reachability(channel: Channel, client: MetadataClient, has_no_key: bool) -> tuple[bool, str]:
    """Ask for the list of models. Any answer passes, except a server error or a sign of a wrong or missing key."""
    try:
        reply = client.ask(channel, f"{channel.path}/models")
    except RelayError as error:
        return False, str(error)
    except TransportError as error:
        return False, client.keys.redactor().text(f"cannot be reached: {error}")
    if reply.status == 401 and client.keys.has_key(channel):
        return False, "is reachable, but refuses the key (401)"
    if reply.status >= 500 and reply.status != 501:
        return False, f"answers with an error ({reply.status})"
    if has_no_key and reply.status in (401, 403):
        return False, f"asks for a key ({reply.status}): add key_env=VARIABLE to the channel"
    if has_no_key and channel.profile.key_env and reply.status != 200:
        return False, "is reachable, but probably needs a key: add key_env=VARIABLE to the channel"
    return True, "is reachable"


def check_ports(settings: Settings) -> Iterator[Check]:
    """Check the port that `install` gave Codex, or else those on which `serve` would listen."""
    record = Installation.load(codex_home())
    places = [(record.host, record.port)] if record else [one[1:] for one in launch.listeners_of(settings)]
    for host, port in places:
        if not (problem := why_taken(host, port)):
            yield Check("port", True, f"{host}:{port} is free")
        elif running := relay_at(host, port):
            yield Check("port", True, f"{host}:{port} has a relay running")
            if running.settings_problem:
                yield Check("relay", False, f"it keeps its earlier settings: {running.settings_problem}")
            if running.needs_restart:
                yield Check("relay", False, f"it takes up {', '.join(running.needs_restart)} only when it starts again")
        else:
            yield Check("port", False, problem)


def check_state(settings: Settings) -> Iterator[Check]:
    home = settings.home
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=home).close()
    is_private = os.name == "nt" or not home.stat().st_mode & 0o077
    advice = "" if is_private else ", but others can read it: chmod 700"
    yield Check("state", is_private, f"{home} is writable{advice}")
    if settings.storage.database.exists():
        with closing(SessionLog(settings.storage)) as log:
            yield Check("session log", True, "{threads} threads, {turns} turns".format(**upkeep.sizes(log)))


def check_mitmproxy(settings: Settings) -> Iterator[Check]:
    """Look for options that let traffic bypass the addon, in the settings and in mitmproxy's own file."""
    stock = Path.home() / ".mitmproxy" / "config.yaml"
    places = {"the settings": launch.check_options(settings), str(stock): read_conf(stock) if stock.exists() else {}}
    found = [
        f"{name} in {place}: {why}" for place, values in places.items() for name, why in harmful_options(values).items()
    ]
    yield from (Check("mitmproxy", False, problem) for problem in found)
    if not found:
        yield Check("mitmproxy", True, "no option bypasses the addon")


def check_balance(settings: Settings, channel: Channel) -> Iterator[Check]:
    if channel.profile.balance and settings.keys.has_key(channel):
        balance = ask_balance(channel, MetadataClient(settings.keys, connection_options_of(settings)))
        yield Check("balance", balance.is_enough is not False, balance.text)


def check_live(settings: Settings, probe: Probe, relay: AbstractContextManager[TemporaryRelay]) -> Iterator[Check]:
    """Have Codex do a small task on the real service, and then probe the model."""
    probe.check_key()
    yield from _run_task(settings, probe, relay)
    for result in probe.run():
        advice = f"; `relaycore probe {shell.quote(probe.model.slug)} --save` saves that"
        detail = f"{result.verdict}: {result.text}{advice if result.change else ''}"
        yield Check(f"live {result.name}", not result.is_problem, detail)


def _run_task(settings: Settings, probe: Probe, relay: AbstractContextManager[TemporaryRelay]) -> Iterator[Check]:
    codex = CodexProgram()
    with tempfile.TemporaryDirectory(prefix="relaycore-live-") as folder:
        home, work, catalog = Path(folder, "home"), Path(folder, "work"), Path(folder, "catalog.json")
        home.mkdir()
        work.mkdir()
        (home / "config.toml").write_text(_CONFIGURATION, encoding="utf-8")
        models = with_routed_models(read_models(codex, {}), RoutedModels.of(settings), as_default=True)
        catalog.write_bytes(orjson.dumps(models))
        # The model runs commands here, so it is not handed the keys.
        hidden = set(CODEX_KEY_VARIABLES)
        hidden |= {name for channel in settings.router.channels.values() for name in channel.key_variables}
        environment = {name: value for name, value in direct_environment().items() if name not in hidden}
        environment |= {"CODEX_HOME": str(home), "RELAYCORE_THROW_AWAY_KEY": secrets.token_hex()}
        with relay as started:
            command = [codex.path, *as_flags(CodexOverrides(settings, {}, "").values(started.origin, catalog))]
            command += ["exec", "--skip-git-repo-check", "--json", "-m", probe.model.slug, acceptance_task.TASK]
            try:
                run = subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    cwd=work,
                    env=environment,
                    timeout=_TASK_SECONDS,
                )
            except subprocess.TimeoutExpired:
                raise SettingError(f"Codex did not finish in {_TASK_SECONDS} seconds; see {started.log}") from None
        problem = acceptance_task.problem_with(work)

    yield Check("live file", problem is None, problem or f"{acceptance_task.FILE} holds an animated SVG")
    thread = re.search(rb'"thread_id":"([\w-]+)"', run.stdout)
    if not (entries := Journal(settings.home).entries(thread[1].decode()) if thread else []):
        raise SettingError(f"no request reached the relay: {run.stderr.decode(errors='replace')[-300:]}")
    served = {f"{entry.channel}:{entry.upstream_model}" for entry in entries}
    is_as_routed = served == {str(probe.destination)}
    yield Check("live route", is_as_routed, f"{len(entries)} turns on {', '.join(sorted(served))}")
    last = entries[-1]
    advice = f": {last.error}; relaycore explain {last.id}" if last.failed else ""
    yield Check("live stream", last.ending == "completed", f"the last turn's ending is {last.ending}{advice}")
