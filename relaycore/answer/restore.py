"""Give calls their names back, so that all their events tell the client the same story."""

from relaycore.answer.calls import restore_item
from relaycore.answer.draft import changed
from relaycore.answer.stage import Stage
from relaycore.repair.names import ToolNames
from relaycore.wire.events import ITEM_ADDED, ITEM_DONE, STRAND_OF_CALL, payload_events
from relaycore.wire.items import Json


class RestoreCalls(Stage):
    def __init__(self, names: ToolNames) -> None:
        self._names = names
        self._retyped: set[int] = set()
        """Function calls that the client sees as another type. Only whole arguments show what their input is."""

    def take(self, event: Json) -> list[Json]:
        kind, index = event["type"], event.get("output_index")
        if kind not in (ITEM_ADDED, ITEM_DONE) or event["item"]["type"] not in STRAND_OF_CALL:
            return [] if index in self._retyped else [event]
        item = restore_item(event["item"], self._names)
        if item["type"] == event["item"]["type"]:
            return [changed(event, {"item": item})]
        if kind == ITEM_DONE:
            return [*payload_events(item, event["output_index"]), {**event, "item": item}]
        self._retyped.add(event["output_index"])
        return [{**event, "item": {**item, "input": ""} if "input" in item else item}]
