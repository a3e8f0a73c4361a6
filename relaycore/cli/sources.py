"""What the debugging commands read, and where they send it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import click

from relaycore.cli.common import settings_flags
from relaycore.cli.failure import Failure
from relaycore.cli.output import warn
from relaycore.debug.send import Sender, live_sender, offline_sender
from relaycore.repair import Target
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client
from relaycore.routing.keys import Keys
from relaycore.routing.routes import Destination
from relaycore.settings import Settings
from relaycore.sources.exchange import Exchange
from relaycore.sources.saved import SavedRequests
from relaycore.sources.secrets import KeyRemover
from relaycore.wire.items import LITE_HEADER
from relaycore.wire.text import suggestion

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


def saved_requests(settings: Settings) -> SavedRequests:
    return SavedRequests(settings, _read_dump, warn)


def _read_dump(file: BinaryIO) -> Iterator[Exchange]:
    from relaycore.mitm.dumps import read_dump  # mitmproxy takes most of a second to import.

    return read_dump(file)


def load(settings: Settings, source: str | None, flow: int | None) -> list[Exchange]:
    saved = saved_requests(settings)
    exchanges = saved.load(source)
    for exchange in exchanges:
        if not exchange.is_kept:
            raise Failure(f"The request of turn {exchange.label} is no longer kept.")
        exchange.earlier = saved.earlier(exchange)
        if exchange.failure:
            exchange.failure = exchange.failure._replace(message=KeyRemover.of(settings).text(exchange.failure.message))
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

    client_model = exchange.text_field("model")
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
