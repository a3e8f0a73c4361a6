"""What the debugging commands read, and where they send it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import orjson

from relaycore.cli.commands.threads import read_rollout, without_keys
from relaycore.cli.common import settings_flags
from relaycore.cli.failure import Failure
from relaycore.cli.output import warn
from relaycore.codex.installed import codex_home, configuration, provider_urls
from relaycore.debug.send import Sender, live_sender, offline_sender
from relaycore.journal import Journal
from relaycore.profiles.library import Library, from_stored
from relaycore.repair import Target
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client
from relaycore.routing.keys import Keys
from relaycore.routing.routes import Destination
from relaycore.settings import Settings
from relaycore.sources.codex_request import ThreadRequest, logged_turn
from relaycore.sources.documents import read_documents
from relaycore.sources.exchange import Exchange, Unreadable
from relaycore.sources.failures import Failures
from relaycore.sources.rollout_lines import is_rollout
from relaycore.sources.threads import find_thread
from relaycore.wire.errors import SettingError
from relaycore.wire.items import LITE_HEADER, json_or_none
from relaycore.wire.limits import MIB
from relaycore.wire.text import suggestion
from storage import SessionLog

_MAX_JSON_FILE_BYTES = 1024 * MIB

raw_flag = click.option("--raw", is_flag=True, help="Send the request as the client wrote it, with no repair.")
offline_flag = click.option("--offline", is_flag=True, help="Send to the simulator; needs no key.")


def source_flags[F: Callable[..., Any]](command: F) -> F:
    for flag in (
        settings_flags,
        click.option("--flow", type=click.IntRange(1), metavar="N", help="Take only the Nth request in the file."),
        click.option("--model", help="Another upstream model."),
        click.option("--channel", help="Another channel."),
        click.argument("source", required=False, metavar="[FILE | TURN_ID | THREAD_ID]"),
    ):
        command = flag(command)
    return command


def load(settings: Settings, source: str | None, flow: int | None) -> list[Exchange]:
    failures = Failures(settings.home, settings["relay_keep_failures"])
    if source is None:
        if not (latest := failures.latest()):
            raise Failure(f"No failed turn is kept in {settings.home}; name a file or a turn's id.")
        exchanges = _read_file(latest)
    elif re.fullmatch(r"[\w-]{1,128}", source) and not Path(source).exists():
        exchanges = _read_turn(settings, failures, source)
    elif _holds_a_rollout(Path(source)):
        exchanges = [_from_thread(settings, Path(source))]
    else:
        exchanges = _read_file(Path(source))
    if flow and flow > len(exchanges):
        raise Failure(f"--flow {flow}: there are only {len(exchanges)} requests.")
    return [exchanges[flow - 1]] if flow else exchanges


def load_one(settings: Settings, source: str | None, flow: int | None) -> Exchange:
    """Of many, the last that failed, else the last."""
    exchanges = load(settings, source, flow)
    chosen = next((exchange for exchange in reversed(exchanges) if exchange.recorded_error()), exchanges[-1])
    if len(exchanges) > 1:
        warn(f"Taking request {exchanges.index(chosen) + 1} of {len(exchanges)}; --flow picks another.")
    return chosen


def _read_file(path: Path) -> list[Exchange]:
    exchanges: list[Exchange] = []
    try:
        with path.open("rb") as file:
            if not file.peek(1):
                raise Unreadable("it is empty")
            if re.match(rb"\d+:", file.peek(16)):
                from relaycore.mitm.dumps import read_dump  # mitmproxy takes most of a second to import.

                found = read_dump(file)
            elif path.stat().st_size > _MAX_JSON_FILE_BYTES:
                raise Unreadable(f"it is larger than the limit of {_MAX_JSON_FILE_BYTES // MIB} MiB")
            else:
                found = read_documents(file.read())
            for exchange in found:
                exchanges.append(exchange)
    except OSError as error:
        raise Failure(f"{path}: {error.strerror}.") from None
    except Unreadable as error:
        if not exchanges:
            raise Failure(f"{path}: {error}.") from None
        warn(f"{path}: {error}. The {len(exchanges)} requests before that point were read.")
    if not exchanges:
        raise Failure(f"{path}: it holds no request to /responses.")
    last_of_thread: dict[str, Exchange] = {}
    for exchange in exchanges:
        if thread := exchange.headers.get("thread-id") or _field(exchange, "prompt_cache_key"):
            exchange.earlier, last_of_thread[thread] = last_of_thread.get(thread), exchange
    return exchanges


def _read_turn(settings: Settings, failures: Failures, turn_id: str) -> list[Exchange]:
    entries = [
        entry
        for entry in Journal(settings.home).entries(turn_id)
        if turn_id in (entry.id, entry.request_id, entry.response_id)
    ]
    if dump := failures.find(entries[-1].id if entries else turn_id):
        return _read_file(dump)
    log = SessionLog(settings.storage)
    if settings.storage.database.exists() and (
        exchange := _from_log(log, settings.profiles, entries[-1].response_id if entries else turn_id, turn_id)
    ):
        return [exchange]
    if entries:
        raise Failure(f"The request of turn {turn_id} is no longer kept.")
    if thread := find_thread(turn_id):
        return [_from_thread(settings, thread.path)]
    raise Failure(
        f"{turn_id} is neither a file nor the id of a turn or a thread; "
        "`relaycore log` lists the turns, and `relaycore threads` the threads."
    )


def _holds_a_rollout(path: Path) -> bool:
    if not path.is_file():  # What is read from a pipe cannot be read again.
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return is_rollout(start) or (path.name.startswith("rollout-") and ".jsonl" in path.name)


def _from_thread(settings: Settings, path: Path) -> Exchange:
    rollout = read_rollout(path)
    state, logged = rollout.state, logged_turn(SessionLog(settings.storage), rollout)
    request = ThreadRequest(rollout, logged)
    if not request.stored:
        raise Failure(f"{path}: this thread has no history yet.")
    if not logged:
        warn("The session log does not have this thread, so its tools were inferred from the rollout.")
    body = request.body(state.model or _configured_model())
    exchange = Exchange(f"thread {rollout.id}" + " (tools inferred)" * (not logged), orjson.dumps(body))
    exchange.headers = {"thread-id": rollout.id} | ({LITE_HEADER: "true"} if request.is_lite else {})
    if not settings.router.route_for(body["model"]):
        with suppress(SettingError):
            exchange.url = provider_urls(configuration(codex_home())).get(rollout.provider, "")
    if state.error:
        exchange.status = state.status
        exchange.failure = state.error._replace(message=without_keys(settings)(state.error.message))
    return exchange


def _configured_model() -> str:
    model = str(configuration(codex_home()).get("model") or "unknown")
    warn(f"This rollout names no model, so it counts as {model}; --model says which upstream to judge it for.")
    return model


def _from_log(
    log: SessionLog, library: Library, response_id: str, label: str, with_parent: bool = True
) -> Exchange | None:
    if not (turn := log.load(None, response_id)):
        return None
    header, details = turn.header, turn.header.details
    body = {**turn.settings, "input": turn.items[: len(turn.items) - details["outputs"]]}
    target = Target.of(from_stored(details, library), details["model"], details.get("client_model", ""))
    earlier = (
        _from_log(log, library, header.parent_id, label, with_parent=False)
        if with_parent and header.parent_id
        else None
    )
    return Exchange(label, orjson.dumps(body), channel=header.channel, target=target, earlier=earlier)


def _field(exchange: Exchange, name: str) -> str:
    body = json_or_none(exchange.request)
    return str(body.get(name) or "") if isinstance(body, dict) else ""


@dataclass
class ReplayTarget:
    """Where a saved request is judged to go."""

    target: Target
    channel: Channel | None
    """None if the saved channel is not in the settings."""


def replay_target(settings: Settings, exchange: Exchange, channel_name: str | None, model: str | None) -> ReplayTarget:
    """By the flags, else where it went, else by the routes. A host in a file picks only among the channels."""
    router, recorded = settings.router, exchange.target
    if channel_name and channel_name not in router.channels:
        raise Failure(f"Unknown channel {channel_name!r}; {suggestion(channel_name, router.channels)}")
    if recorded and not (channel_name or model):
        if exchange.channel:
            channel = router.channels.get(exchange.channel)
        else:
            channel = router.destinations(recorded.model)[0].channel
        return ReplayTarget(recorded, channel if channel and channel.profile.name == recorded.profile.name else None)

    client_model = _field(exchange, "model")
    default = router.default_channel(Client.from_headers(exchange.headers), ())
    options = router.destinations(model or client_model, default)
    if channel_name:
        channel = router.channels[channel_name]
    elif model:
        channel = options[0].channel
    else:
        at_url = (one for one in router.channels.values() if urlsplit(one.url).netloc == _host(exchange))
        channel = next(at_url, options[0].channel)
    upstream_model = next((option.model for option in options if option.channel == channel), model or client_model)
    is_routed = any(option.channel == channel for option in options)
    if channel_name and not (model or is_routed or channel.profile.entry_for(upstream_model)):
        upstream_model = channel.profile.default_model or upstream_model
    return ReplayTarget(Destination(channel, upstream_model).target(model or client_model), channel)


def _host(exchange: Exchange) -> str:
    return exchange.url.partition("://")[2].partition("/")[0]


def sender_for(settings: Settings, exchange: Exchange, chosen: ReplayTarget, offline: bool) -> Sender:
    if offline:
        return offline_sender(chosen.target)
    if (channel := chosen.channel) is None:
        raise Failure("The channel of this request is not in the settings; pick one with --channel, or use --offline.")
    if not channel.key_source and channel.profile.takes_client_key and channel.profile.url:
        raise Failure(f"Channel {channel.name} has no key of its own: give it a key_env, or use --offline.")
    return live_sender(
        channel, Keys(settings.router.channels.values(), os.environ), is_lite=LITE_HEADER in exchange.headers
    )
