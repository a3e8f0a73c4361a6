"""Rewrite DeepSeek's events so that added, delta, done and completed all tell the client the same story."""

from dataclasses import dataclass

from relaycore.repair.target import Repaired
from relaycore.restore.calls import restore_item
from relaycore.restore.leaks import HeldText, Leaks
from relaycore.wire.envelope import make_envelope
from relaycore.wire.events import ENDINGS, item_events, payload_events
from relaycore.wire.items import Json, digest, text_of
from relaycore.wire.sse import BrokenStream

KEEP_ALIVE: Json = {}
"""Stands for an event whose only job is to reset the client's idle timer."""

_SWALLOWED_PER_KEEP_ALIVE = 20


@dataclass(slots=True)
class _Retyped:
    """A streaming function call that the client sees as another type."""

    opening: Json
    deltas: int = 0


class Rewriter:
    def __init__(self, repaired: Repaired, recover_dsml: bool) -> None:
        self._names, self._summary = repaired.names, repaired.summary
        self.leaks = Leaks(repaired.names, recover_dsml, is_summary=bool(repaired.summary))
        self._retyped: dict[object, _Retyped] = {}
        self._texts: dict[object, HeldText] = {}
        self._finished: list[Json] = []
        self._response_id = ""
        self._swallowed = 0
        self._handlers = {
            "response.output_text.delta": self._text_delta,
            "response.function_call_arguments.delta": self._arguments_delta,
            "response.function_call_arguments.done": self._arguments_done,
            "response.output_text.done": self._text_done,
            "response.content_part.done": self._part_done,
            "response.output_item.added": self._item_added,
            "response.output_item.done": self._item_done,
            "response.created": self._created,
            **dict.fromkeys(ENDINGS, self._ended),
        }

    def lets_pass(self, delta: str) -> bool:
        """Whether a delta of text or reasoning surely needs no rewriting."""
        return "<" not in delta and not self._texts and self._summary != "compaction"

    def rewrite(self, event: Json) -> list[Json] | None:
        """The events to send instead, or None to send this one untouched."""
        handler = self._handlers.get(event.get("type", ""))
        events = handler(event) if handler else None
        if self._summary == "compaction" and "output_index" in event:
            self._swallowed += 1
            return [KEEP_ALIVE] if self._swallowed % _SWALLOWED_PER_KEEP_ALIVE == 1 else []
        return events

    def rewrite_whole(self, response: Json) -> Json:
        self._response_id = str(response.get("id"))
        for item in response["output"]:
            self._finish(item)
        output = self._output(response, self._finished)
        return response if output == response["output"] else {**response, "output": output}

    def _created(self, event: Json) -> None:
        self._response_id = str(event["response"].get("id"))

    def _item_added(self, event: Json) -> list[Json] | None:
        item = event["item"]
        opening = restore_item(item, self._names)
        if opening is item:
            return None
        if opening["type"] != item["type"]:
            self._retyped[event.get("output_index")] = _Retyped(opening)
            if "input" in opening:
                opening["input"] = ""
        return [{**event, "item": opening}]

    def _arguments_delta(self, event: Json) -> list[Json] | None:
        call = self._retyped.get(event.get("output_index"))
        if call is None:
            return None
        # Only whole arguments show what the input is. Empty deltas keep the client's idle timer fed meanwhile;
        # skipping the first leaves a sequence number free for the real one.
        call.deltas += 1
        return payload_events(call.opening, event.get("output_index", 0))[:1] if call.deltas > 1 else []

    def _arguments_done(self, event: Json) -> list[Json] | None:
        return [] if event.get("output_index") in self._retyped else None

    def _text_delta(self, event: Json) -> list[Json] | None:
        if not self.leaks.holds_text or event.get("content_index"):
            return None
        held = self._texts.pop(event.get("output_index"), None) or HeldText()
        delta = held.push(event["delta"])
        if held.pieces:
            self._texts[event.get("output_index")] = held
        return None if delta == event["delta"] else [{**event, "delta": delta}]

    def _text_done(self, event: Json) -> list[Json] | None:
        if event.get("content_index"):
            return None
        prose = self.leaks.prose(event["text"])
        rest = self._released(event, event["text"], prose)
        return [*rest, {**event, "text": prose}] if rest or prose != event["text"] else None

    def _released(self, event: Json, text: str, prose: str) -> list[Json]:
        held = self._texts.pop(event.get("output_index"), None)
        if not (rest := held.release(text, prose) if held else ""):
            return []
        place = {"item_id": event.get("item_id"), "output_index": event.get("output_index"), "content_index": 0}
        return [{"type": "response.output_text.delta", **place, "delta": rest, "logprobs": []}]

    def _part_done(self, event: Json) -> list[Json] | None:
        part = event["part"]
        if part.get("type") != "output_text" or event.get("content_index"):
            return None
        prose = self.leaks.prose(part["text"])
        return None if prose == part["text"] else [{**event, "part": {**part, "text": prose}}]

    def _item_done(self, event: Json) -> list[Json] | None:
        item = self._finish(event["item"])
        text, prose = (text_of(form.get("content")) for form in (event["item"], item))
        before = self._released({**event, "item_id": item.get("id")}, text, prose)
        if self._retyped.pop(event.get("output_index"), None):
            before += payload_events(item, event.get("output_index", 0))
        return [*before, {**event, "item": item}] if before or item is not event["item"] else None

    def _finish(self, item: Json) -> Json:
        self.leaks.collect(item, self._response_id)
        self._finished.append(self._restored(item))
        return self._finished[-1]

    def _restored(self, item: Json) -> Json:
        return self.leaks.clean(restore_item(item, self._names))

    def _ended(self, event: Json) -> list[Json] | None:
        response = event["response"]
        given = response.get("output") or []
        streamed = len(self._finished)
        if not streamed:
            for item in given:
                self._finish(item)
        kept = [self._restored(item) for item in given] or self._finished
        output = self._output({"status": ENDINGS[event["type"]]}, kept)
        if self._summary == "compaction":
            streamed = 0
        # Codex acts on item events alone, so whatever has had none gets them now.
        late = [late for index in range(streamed, len(output)) for late in item_events(output[index], index)]
        return [*late, {**event, "response": {**response, "output": output}}] if late or output != given else None

    def _output(self, response: Json, items: list[Json]) -> list[Json]:
        completed = response.get("status", "completed") == "completed"
        if not self._summary:
            return items + self.leaks.recovered if completed else items
        summary = "\n\n".join(text_of(item.get("content")) for item in items if item.get("type") == "message").strip()
        if completed and not summary:
            raise BrokenStream("the model wrote no summary")
        if self._summary == "message":
            return items
        compaction = {"type": "compaction", "id": f"cmp_{digest(self._response_id, 32)}"}
        return [{**compaction, "encrypted_content": make_envelope(summary)}] if completed else []
