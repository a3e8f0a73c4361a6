"""The envelope in which reasoning's signatures, and the field that it came in, travel with the client's history.

Clients keep envelopes for good, so every released version must keep opening. Version 1 is `relaycore.reasoning.1.`,
the mark of its maker, a dot, and the URL-safe Base64 of a JSON object that the maker's dialect wrote.
"""

import base64
import re

import orjson

from relaycore.wire.items import Json

_VERSION_1 = "relaycore.reasoning.1."
_FAMILY = re.compile(r"[a-z]*")


class Signer:
    """One upstream, as the maker and the only reader of its envelopes."""

    def __init__(self, origin: str, api: str, model: str) -> None:
        # A gateway has several vendors at one address, and the first word of a model's name tells most apart.
        family = _FAMILY.findall(model.lower())[0]
        self._opening = f"{_VERSION_1}{origin}-{api}-{family}."

    def seal(self, contents: Json) -> str:
        return self._opening + base64.urlsafe_b64encode(orjson.dumps(contents)).decode()

    def open(self, reasoning: Json) -> Json | None:
        """None if the item has no envelope, another upstream's, a damaged one or one from a later release."""
        envelope = reasoning.get("encrypted_content") or ""
        if not envelope.startswith(self._opening):
            return None
        try:
            contents = orjson.loads(base64.urlsafe_b64decode(envelope[len(self._opening) :]))
        except ValueError:
            return None
        return contents if isinstance(contents, dict) else None
