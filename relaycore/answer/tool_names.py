"""Give calls their names back, so that added, delta, done and completed all tell the client the same story."""

from dataclasses import dataclass

from relaycore.answer.calls import restore_item
from relaycore.answer.transform import Events, Transform, with_output
from relaycore.repair.names import ToolNames
from relaycore.wire.events import ENDINGS, payload_events
from relaycore.wire.items import Json


@dataclass(slots=True)
class _Retyped:
    """A streaming function call that the client sees as another type."""

    opening: Json
    deltas: int = 0


class RestoreNames(Transform):
    def __init__(self, names: ToolNames) -> None:
        self._names = names
        self._retyped: dict[object, _Retyped] = {}
        self.handlers = {
            "response.function_call_arguments.delta": self._arguments_delta,
            "response.function_call_arguments.done": self._arguments_done,
            "response.output_item.added": self._item_added,
            "response.output_item.done": self._item_done,
            **dict.fromkeys(ENDINGS, self._ended),
        }

    def _item_added(self, event: Json) -> Events:
        item = event["item"]
        opening = restore_item(item, self._names)
        if opening is item:
            return None
        if opening["type"] != item["type"]:
            self._retyped[event.get("output_index")] = _Retyped(opening)
            if "input" in opening:
                opening["input"] = ""
        return [{**event, "item": opening}]

    def _arguments_delta(self, event: Json) -> Events:
        call = self._retyped.get(event.get("output_index"))
        if call is None:
            return None
        # Only whole arguments show what the input is. Empty deltas keep the client's idle timer fed meanwhile;
        # skipping the first leaves a sequence number free for the real one.
        call.deltas += 1
        return payload_events(call.opening, event.get("output_index", 0))[:1] if call.deltas > 1 else []

    def _arguments_done(self, event: Json) -> Events:
        return [] if event.get("output_index") in self._retyped else None

    def _item_done(self, event: Json) -> Events:
        item, index = restore_item(event["item"], self._names), event.get("output_index", 0)
        before = payload_events(item, index) if self._retyped.pop(index, None) else []
        return [*before, {**event, "item": item}] if before or item is not event["item"] else None

    def _ended(self, event: Json) -> Events:
        given = event["response"].get("output") or []
        output = [restore_item(item, self._names) for item in given]
        return None if output == given else [with_output(event, output)]
