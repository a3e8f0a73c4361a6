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


def retold(event: Json, text: str) -> Json:
    """An event of a message, with this in place of its first text. Events that open it get none."""
    text = text if event["type"].endswith(".done") else ""
    if event.get("content_index"):
        return event
    if "part" in event:
        return {**event, "part": {**event["part"], "text": text}}
    if content := event.get("item", {}).get("content"):
        return {**event, "item": {**event["item"], "content": [{**content[0], "text": text}, *content[1:]]}}
    return {**event, "text": text} if "text" in event else event
