"""Questions to an upstream that spend no tokens."""

from urllib.parse import urljoin

import httpx

from relaycore.cli.live import Check
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client
from relaycore.routing.keys import Keys
from relaycore.routing.proxies import proxy_for
from relaycore.wire.errors import RelayError, read_error
from relaycore.wire.items import json_or_none

_SECONDS = 10


def reach(channel: Channel, keys: Keys) -> tuple[bool, str]:
    """Any answer will do, but for a server's error or a refusal of the channel's own key."""
    try:
        reply = _get(channel, keys, f"{channel.url}/models")
    except RelayError as error:
        return False, str(error)
    except httpx.HTTPError as error:
        return False, keys.redactor().text(f"cannot be reached: {str(error) or type(error).__name__}")
    if reply.status_code == 401 and keys.has_key(channel):
        return False, "is reachable, but refuses the key (401)"
    if reply.status_code >= 500 and reply.status_code != 501:
        return False, f"answers with an error ({reply.status_code})"
    return True, "is reachable"


def balance(channel: Channel, keys: Keys) -> Check | None:
    if not (where := channel.profile.balance):
        return None
    url = urljoin(f"{channel.url.removesuffix('/v1')}/", f"./{where.path.lstrip('/')}")
    try:
        reply = _get(channel, keys, url)
    except (RelayError, httpx.HTTPError) as error:
        return Check("balance", True, keys.redactor().text(f"unknown: {error}"))
    body = json_or_none(reply.content)
    accounts = body.get(where.accounts) if isinstance(body, dict) and reply.is_success else None
    if not isinstance(accounts, list):
        # A reseller need not have this path, and the task will show whether there is money.
        reason = "" if reply.is_success else f": {keys.redactor().text(read_error(reply.content).message)[:100]}"
        return Check("balance", True, f"unknown; {url} answers {reply.status_code}{reason}")
    amounts = [f"{one.get(where.amount)} {one.get(where.currency)}" for one in accounts if isinstance(one, dict)]
    is_enough = body.get(where.available) is not False
    return Check("balance", is_enough, (", ".join(amounts) or "none") + ("" if is_enough else ", which is not enough"))


def _get(channel: Channel, keys: Keys, url: str) -> httpx.Response:
    credential = keys.credential(channel, Client()) if keys.has_key(channel) or not channel.key_source else None
    proxy = proxy_for(channel)
    transport = httpx.HTTPTransport(proxy=proxy.geturl() if proxy else None)
    with httpx.Client(transport=transport, timeout=_SECONDS) as client:
        if credential is None:
            return client.get(url)
        return client.get(url, headers=credential.all_headers(channel), params=credential.query)
