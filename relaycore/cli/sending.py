"""The flags and the sender of the commands that send requests."""

import click

from relaycore.cli.common import CommandError
from relaycore.cli.output import warn
from relaycore.config.settings import Settings
from relaycore.debug.tools.send import Sender
from relaycore.debug.tools.sent import ReplayTarget, lacks_own_key
from relaycore.proxy.transport import ConnectionOptions

raw_flag = click.option("--raw", is_flag=True, help="Send the request as the client wrote it, with no repair.")
offline_flag = click.option("--offline", is_flag=True, help="Send to the simulator; needs no key.")


def sender_for(settings: Settings, chosen: ReplayTarget, offline: bool) -> Sender:
    """Return a sender for the target, which is closed when the command ends."""
    context = click.get_current_context()
    if offline:
        if chosen.target.profile.simulator == "deepseek" and "judge" not in context.meta:
            from relaycore.sim import DeepSeek  # Only --offline needs it.

            context.meta["judge"] = DeepSeek().judge.name
            warn(f"The simulator runs {context.meta['judge']}.")
        return context.with_resource(Sender.offline(chosen.target))
    if (channel := chosen.channel) is None:
        raise CommandError(
            "The channel of this request is not in the settings; pick one with --channel, or use --offline."
        )
    if lacks_own_key(channel):
        raise CommandError(f"Channel {channel.name} has no key of its own: give it a key_env, or use --offline.")
    return context.with_resource(Sender.to(channel, settings.keys, connection_options_for(settings)))


def connection_options_for(settings: Settings) -> ConnectionOptions:
    if not settings.mitmproxy:
        return ConnectionOptions(
            silence_seconds=settings.options.silence_seconds, stall_seconds=settings.options.stall_seconds
        )
    from relaycore.mitm.options import connection_options_of  # mitmproxy takes most of a second to import.

    return connection_options_of(settings)
