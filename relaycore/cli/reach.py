"""Questions to an upstream that spend no tokens."""

from relaycore.cli.live import Check
from relaycore.routing.channels import Channel
from relaycore.turn.ports import TransportError
from relaycore.upstreams.asking import Inquirer
from relaycore.wire.errors import RelayError, read_error
from relaycore.wire.items import json_or_none


def reach(channel: Channel, asker: Inquirer) -> tuple[bool, str]:
    """Any answer will do, but for a server's error or a refusal of the channel's own key."""
    try:
        reply = asker.ask(channel, f"{channel.path}/models")
    except RelayError as error:
        return False, str(error)
    except TransportError as error:
        return False, asker.keys.redactor().text(f"cannot be reached: {error}")
    if reply.status == 401 and asker.keys.has_key(channel):
        return False, "is reachable, but refuses the key (401)"
    if reply.status >= 500 and reply.status != 501:
        return False, f"answers with an error ({reply.status})"
    return True, "is reachable"


def balance(channel: Channel, asker: Inquirer) -> Check | None:
    if not (where := channel.profile.balance):
        return None
    path = f"{channel.path.removesuffix('/v1')}/{where.path.lstrip('/')}"
    try:
        reply = asker.ask(channel, path)
    except (RelayError, TransportError) as error:
        return Check("balance", True, asker.keys.redactor().text(f"unknown: {error}"))
    body = json_or_none(reply.content)
    accounts = body.get(where.accounts) if isinstance(body, dict) and reply.status == 200 else None
    if not isinstance(accounts, list):
        # A reseller need not have this path, and the task will show whether there is money.
        reason = "" if reply.status == 200 else f": {read_error(reply.content).message[:100]}"
        return Check("balance", True, f"unknown; {path} answers {reply.status}{reason}")
    amounts = [f"{one.get(where.amount)} {one.get(where.currency)}" for one in accounts if isinstance(one, dict)]
    is_enough = body.get(where.available) is not False
    return Check("balance", is_enough, (", ".join(amounts) or "none") + ("" if is_enough else ", which is not enough"))
