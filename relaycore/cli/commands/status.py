import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from relaycore.cli.common import json_flag, settings_despite_errors, settings_flags
from relaycore.cli.output import local_time, print_field, print_json
from relaycore.codex.configuration import (
    CATALOG_NAME,
    Installation,
    configuration_in_force,
    default_provider,
    provider_urls,
)
from relaycore.codex.no_proxy import proxy_problem
from relaycore.codex.program import CodexProgram
from relaycore.config.routing.environment import codex_home
from relaycore.config.routing.routes import is_same_address
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json
from relaycore.mitm import launch
from relaycore.proxy.healing.lessons import LessonStore
from relaycore.records.in_flight import turns_in_flight
from relaycore.records.journal import Journal
from relaycore.setup.codex.running import RunningRelay, origin_of, relay_at
from relaycore.setup.codex.service import service_manager

_BALANCE_SECONDS = 1.5
_COLOURS = {True: "green", False: "red", None: None}


@click.command()
@json_flag
@settings_flags
def status(as_json: bool) -> None:
    """Say whether the relay is up and Codex goes through it, and show the last failure and lesson.

    Exits 1 unless both hold and there is no problem.
    """
    (settings, error), home = settings_despite_errors(launch.check_options), codex_home()
    record = Installation.load(home)
    host, port = (record.host, record.port) if record else launch.listeners_of(settings)[0][1:]
    running, origin, manager = relay_at(host, port), origin_of(host, port), service_manager()
    state = running.home if running else record.state if record else settings.home
    if error and not (running or record):
        raise SettingError(error)
    in_force = configuration_in_force(home)
    chosen = default_provider(in_force)
    relayed = {name: is_same_address(url, origin) for name, url in provider_urls(in_force).items()}
    problems = _settings_problems(running, error)
    if any(relayed.values()) and (problem := proxy_problem(urlsplit(origin).hostname or "", os.environ)):
        problems.append(problem)
    if record and not (record.folder(home) / CATALOG_NAME).exists():
        problems.append("Codex's catalog is gone from the state folder; run `relaycore install` again")
    if record and running and running.home != record.state:
        problems.append(f"the relay has the state folder {running.home}; run `relaycore install` again")
    with suppress(SettingError):  # The desktop app needs no `codex` on PATH.
        if record and CodexProgram().login() not in ("", record.login):
            problems.append("Codex's login has changed; run `relaycore install` again")
    report: Json = {
        "up": bool(running),
        "url": origin,
        "pid": running.pid if running else None,
        "installed": bool(record),
        "service": str(manager.path) if manager and manager.path.exists() else None,
        "codex_uses_relay": relayed.get(chosen, False),
        "providers": relayed,
        "missing_keys": running.missing_keys if running else {},
        "problems": problems,
        "running": [turn.report() for turn in turns_in_flight(state)],
        "balances": {} if error or state != settings.home else _balances(settings),
        "last_failure": _last_failure(state),
        "last_lesson": _last_lesson(state, settings),
    }
    if as_json:
        print_json(report)
    else:
        _print(report, chosen)
    sys.exit(not (running and report["codex_uses_relay"] and not problems))


def _settings_problems(running: RunningRelay | None, error: str) -> list[str]:
    problems = []
    if running and running.settings_problem:
        problems.append(f"the relay keeps its earlier settings: {running.settings_problem}")
    elif error:
        problems.append(f"a relay cannot start with these settings: {error}")
    if running and running.needs_restart:
        problems.append(f"{', '.join(running.needs_restart)} will change only when the relay is started again")
    return problems


def _balances(settings: Settings) -> Json:
    """Ask the channels in use for their balance, but not those whose key a password manager might prompt for."""
    keys, in_use = settings.keys, settings.channels_in_use()
    if not (channels := [one for one in in_use if one.profile.balance and keys.has_key(one) and not one.key_command]):
        return {}
    from relaycore.cli.sending import connection_options_for  # The HTTP client is slow to import.
    from relaycore.setup.upstreams.metadata import MetadataClient, ask_balances

    found = ask_balances(channels, MetadataClient(keys, connection_options_for(settings), _BALANCE_SECONDS))
    return {name: balance._asdict() for name, balance in found.items()}


def _last_failure(state: Path) -> Json | None:
    with closing(Journal(state)) as journal:
        found = journal.entries(latest=1, only_failed=True)
    return next((_event(one.id, one.time, one.channel, one.client_model, one.error) for one in found), None)


def _last_lesson(state: Path, settings: Settings) -> Json | None:
    found = LessonStore(state, settings.options.lesson_seconds).all()[-1:]
    return next((_event(one.id, one.learned_at, one.channel, one.model, one.error) for one in found), None)


def _event(name: str, time: float, channel: str, model: str, error: str) -> Json:
    return {"id": name, "time": time, "channel": channel, "model": model, "error": error}


def _print(report: Json, chosen: str) -> None:
    def field(label: str, text: Any, is_good: bool | None = None) -> None:
        print_field(label, text, _COLOURS[is_good], 0)

    up, url = report["up"], report["url"]
    if up:
        field("relay", f"up at {url} (process {report['pid']})", True)
    elif report["running"]:
        field("relay", f"running turns at another address than {url}, as under `relaycore codex`")
    else:
        field("relay", f"down: nothing answers at {url}", False)
    field("service", report["service"] or "none")
    if report["codex_uses_relay"]:
        advice = "" if up else ", and cannot work until `relaycore install` starts it or `relaycore uninstall` is run"
        field("codex", f"goes through the relay{advice}", up)
    else:
        reason = f"its provider {chosen} is direct; see `relaycore install`"
        field("codex", f"does not go through the relay: {reason}", False)
    for name, is_relayed in report["providers"].items():
        if report["installed"] and not is_relayed and name != chosen:
            field("provider", f"{name} is not relayed; run `relaycore install` again", False)
    for channel, source in report["missing_keys"].items():
        field("key", f"the relay has no {source} for channel {channel}")
    for channel, balance in report["balances"].items():
        field("balance", f"{channel}: {balance['text']}", balance["is_enough"])
    for problem in report["problems"]:
        field("problem", problem, False)
    for turn in report["running"]:
        state = turn["activity"] or f"nothing from the upstream for {turn['silent_seconds']:.0f} s"
        line = f"{turn['id']} on {turn['channel']}:{turn['upstream_model']}: {state} | relaycore log -f"
        if turn["stalled"]:
            field("stalled", line, False)
        else:
            field("waiting" if turn["activity"] else "running", line)
    for label, command in (("failure", "explain"), ("lesson", "lessons")):
        if last := report[f"last_{label}"]:
            target = f" {last['id']}" if label == "failure" else ""
            what = f"{last['model']} on {last['channel'] or 'no channel'}: {last['error'][:200]}"
            field(label, f"{local_time(last['time'])} {last['id']} {what} | relaycore {command}{target}")
        else:
            field(label, "none")
