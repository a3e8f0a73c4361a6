"""The company or regional proxy, if any, through which a channel is reached."""

import urllib.request
from urllib.parse import SplitResult, urlsplit

from relaycore.routing.channels import Channel, checked_url


def proxy_for(channel: Channel) -> SplitResult | None:
    """The channel's own `proxy`, else the one in `HTTPS_PROXY`, `HTTP_PROXY` or `ALL_PROXY`, minding `NO_PROXY`."""
    if channel.proxy:
        return None if channel.proxy == "none" else urlsplit(channel.proxy)
    proxies, url = urllib.request.getproxies_environment(), urlsplit(channel.url)
    scheme = url.scheme if url.scheme in proxies else "all"
    if scheme not in proxies or urllib.request.proxy_bypass(url.netloc):
        return None
    proxy = proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}"
    return checked_url(proxy, f"{scheme.upper()}_PROXY (SOCKS is not supported)")
