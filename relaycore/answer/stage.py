"""One step between the assembled events and the ledger."""

from relaycore.wire.items import Json


class Stage:
    """It takes and gives well-formed events about items. An event that it does not change stays the same object."""

    def take(self, event: Json) -> list[Json]:
        return [event]

    def end(self, status: str) -> list[Json]:
        """What it has held back, now that the response is `completed` or `incomplete`."""
        return []

    def lets_pass(self, text: str) -> bool:
        """Whether a delta with this text, straight after one that went through unchanged, need not be seen."""
        return True
