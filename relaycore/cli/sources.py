"""Load the saved requests that the debugging commands read."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import click

from relaycore.cli.common import CommandError, settings_arguments, settings_flags, without_passwords
from relaycore.cli.output import warn
from relaycore.config.settings import Settings, home_flags
from relaycore.core.wire.errors import SettingError
from relaycore.debug.sources.exchange import Exchange
from relaycore.debug.sources.saved import SavedRequests
from relaycore.debug.tools.advice import CommandLines
from relaycore.debug.tools.sent import LoadedRequest, lacks_own_key

source_argument = click.argument("source", required=False, metavar="[FILE | TURN_ID | THREAD_ID]")
channel_flag = click.option("--channel", help="Another channel.")
model_flag = click.option("--model", help="Another upstream model.")
flow_flag = click.option("--flow", type=click.IntRange(1), metavar="N", help="Take only the Nth request in the file.")


class Selection(NamedTuple):
    """What the user named: a file or an id, one of its requests, and another channel or model to send that to."""

    source: str | None
    flow: int | None = None
    channel: str | None = None
    model: str | None = None


def source_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the settings' flags, and those of a `Selection`, which the command gets as its first argument."""

    @wraps(command)
    def selecting(source: str | None, flow: int | None, channel: str | None, model: str | None, **others: Any) -> None:
        command(Selection(source, flow, channel, model), **others)

    return source_argument(channel_flag(model_flag(flow_flag(settings_flags(selecting)))))


def commands_for(request: LoadedRequest, codex_threads: Collection[str] = ()) -> CommandLines:
    """Return what writes further commands for a request, with the same settings and flags."""
    exchange, source = request.exchange, request.source
    arguments = list(map(request.remover.text, settings_arguments()))
    pairs = zip(arguments[::2], map(without_passwords, arguments[1::2]), strict=True)
    settings = [word for pair in pairs if not pair[1].startswith("relay_home=") for word in pair]
    # Prefer the turn's label to a thread's id, which would mean another turn once the thread goes on.
    name = source if source and (exchange.is_from_rollout or Path(source).exists()) else exchange.label
    flags = {"--flow": exchange.number, "--channel": request.channel, "--model": request.model}
    words = (name, *(str(word) for flag in flags.items() if flag[1] for word in flag))
    thread = exchange.thread if exchange.thread in codex_threads else ""
    if exchange.is_from_rollout:
        thread = thread or name
    return CommandLines((*home_flags(request.settings.home), *settings), words, thread, _needed_to_send(request))


def _needed_to_send(request: LoadedRequest) -> str:
    with suppress(SettingError):
        if (channel := request.replay_target().channel) is None:
            return "its channel is in the settings again"
        if lacks_own_key(channel):
            return f"channel {channel.name} has a key_env"
    return ""


def saved_requests(settings: Settings) -> SavedRequests:
    return SavedRequests(settings, _read_dump, warn)


def _read_dump(file: BinaryIO) -> Iterator[Exchange]:
    from relaycore.mitm.dumps import read_dump  # mitmproxy takes most of a second to import.

    return read_dump(file)


def load(settings: Settings, selection: Selection, prefers_turns: bool = False) -> list[LoadedRequest]:
    source, flow, channel, model = selection
    exchanges = saved_requests(settings).load(source, prefers_turns)
    if flow and flow > len(exchanges):
        raise CommandError(f"--flow {flow}: there are only {len(exchanges)} requests.")
    chosen = [exchanges[flow - 1]] if flow else exchanges
    return [LoadedRequest(settings, exchange, source, channel, model) for exchange in chosen]


def load_one(settings: Settings, selection: Selection, prefers_turns: bool = False) -> LoadedRequest:
    """Load one request. Of several, take the last that failed, or else the last."""
    requests = load(settings, selection, prefers_turns)
    chosen = next((one for one in reversed(requests) if one.exchange.recorded_error()), requests[-1])
    if len(requests) > 1:
        warn(f"Taking request {chosen.exchange.number} of {len(requests)}; --flow picks another.")
    return chosen
