"""Load the saved requests that the debugging commands read."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import click

from relaycore import shell
from relaycore.cli.common import CommandError, settings_arguments, settings_flags, without_passwords
from relaycore.cli.output import warn
from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import Client
from relaycore.config.settings import Settings, home_flags
from relaycore.core.wire.errors import SettingError
from relaycore.debug.sources.exchange import Exchange, KeyRemover
from relaycore.debug.sources.saved import SavedRequests
from relaycore.debug.tools.refusal import CommandLines
from relaycore.debug.tools.sent import lacks_own_key, replay_target

source_argument = click.argument("source", required=False, metavar="[FILE | TURN_ID | THREAD_ID]")
channel_flag = click.option("--channel", help="Another channel.")
model_flag = click.option("--model", help="Another upstream model.")
flow_flag = click.option("--flow", type=click.IntRange(1), metavar="N", help="Take only the Nth request in the file.")


def source_flags[F: Callable[..., Any]](command: F) -> F:
    for flag in (
        settings_flags,
        flow_flag,
        model_flag,
        channel_flag,
        source_argument,
    ):
        command = flag(command)
    return command


def saved_requests(settings: Settings) -> SavedRequests:
    return SavedRequests(settings, _read_dump, warn)


def _read_dump(file: BinaryIO) -> Iterator[Exchange]:
    from relaycore.mitm.dumps import read_dump  # mitmproxy takes most of a second to import.

    return read_dump(file)


def load(settings: Settings, source: str | None, flow: int | None, prefers_turns: bool = False) -> list[Exchange]:
    exchanges = saved_requests(settings).load(source, prefers_turns)
    if flow and flow > len(exchanges):
        raise CommandError(f"--flow {flow}: there are only {len(exchanges)} requests.")
    return [exchanges[flow - 1]] if flow else exchanges


def load_one(settings: Settings, source: str | None, flow: int | None, prefers_turns: bool = False) -> Exchange:
    """Load one request. Of several, take the last that failed, or else the last."""
    exchanges = load(settings, source, flow, prefers_turns)
    chosen = next((exchange for exchange in reversed(exchanges) if exchange.recorded_error()), exchanges[-1])
    if len(exchanges) > 1:
        warn(f"Taking request {chosen.number} of {len(exchanges)}; --flow picks another.")
    return chosen


def with_request(exchange: Exchange) -> Exchange:
    if not exchange.is_kept:
        raise CommandError(
            f"The request of this turn is no longer kept; `relaycore explain {exchange.label}` has its record."
        )
    return exchange


def key_remover(settings: Settings, exchange: Exchange) -> KeyRemover:
    return KeyRemover.of(settings, Client.from_headers(exchange.headers).key)


def commands_for(
    settings: Settings, exchange: Exchange, source: str | None, codex_threads: Collection[str]
) -> CommandLines:
    home = home_flags(settings.home)
    arguments = list(map(key_remover(settings, exchange).text, settings_arguments()))
    pairs = zip(arguments[::2], map(without_passwords, arguments[1::2]), strict=True)
    same_settings = [*home, *(word for pair in pairs if not pair[1].startswith("relay_home=") for word in pair)]
    # A thread's id stands for another turn as soon as there is one.
    name = source if source and (exchange.is_from_rollout or Path(source).exists()) else exchange.label
    given = click.get_current_context().params
    flags = {"--flow": exchange.number, "--channel": given.get("channel"), "--model": given.get("model")}
    words = [name, *(str(word) for flag in flags.items() if flag[1] for word in flag)]
    thread = exchange.thread if exchange.thread in codex_threads else ""
    if exchange.is_from_rollout:
        thread = thread or words[0]
    condition = ""
    with suppress(SettingError):
        condition = _needed_to_send(replay_target(settings, exchange, given.get("channel"), given.get("model")).channel)
    return CommandLines(
        lambda *words: shell.join(["relaycore", *words, *same_settings]), tuple(words), thread, condition
    )


def _needed_to_send(channel: Channel | None) -> str:
    if channel is None:
        return "its channel is in the settings again"
    return f"channel {channel.name} has a key_env" if lacks_own_key(channel) else ""
