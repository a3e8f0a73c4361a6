"""The private certificate authorities that are trusted for a channel, beside the usual ones."""

import os

from relaycore.routing.channels import Channel


def authorities_for(channel: Channel) -> tuple[str, ...]:
    """Files of PEM certificates. Codex reads the first of these variables that is set."""
    path = os.environ.get("CODEX_CA_CERTIFICATE") or os.environ.get("SSL_CERT_FILE")
    return (path,) if path else ()
