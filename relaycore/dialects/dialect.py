"""What every dialect provides."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from relaycore.repair import Repaired, Target
from relaycore.wire.errors import ApiError
from relaycore.wire.items import Json


class Encoded(NamedTuple):
    content: bytes
    memory: object = None
    """The dialect's own: what saves the thread's next turn work, and where each item went."""


class Decoder(Protocol):
    """Turns one answer into Responses events. The ledger fills in ids, indexes and whatever else they leave out."""

    think_tags: str
    """The `encrypted_content` for reasoning that is read from tags in the text, so that it goes back in them."""

    def event(self, data: Json) -> list[Json]:
        """For the data of one server-sent event."""

    def document(self, data: Json) -> list[Json]:
        """For a whole answer that came in one piece."""

    def end(self, saw_done: bool) -> list[Json]:
        """At `[DONE]`, or at the end of the body. Gives no ending for an answer that was cut."""


class Dialect(Protocol):
    path: str
    """Below the channel's URL."""

    def headers(self, given: Mapping[str, str], target: Target) -> dict[str, str]:
        """`given` are those that Responses would get, key included, with names in lower case."""

    def encode(self, repaired: Repaired, target: Target, earlier: Encoded | None = None) -> Encoded:
        """`earlier`, from the thread's last request, only saves time."""

    def decoder(self, repaired: Repaired, target: Target) -> Decoder | None:
        """None if the answer needs no decoding."""

    def in_responses_terms(self, error: ApiError, encoded: Encoded) -> ApiError:
        """The error with its places and field names as they are in the repaired request."""
