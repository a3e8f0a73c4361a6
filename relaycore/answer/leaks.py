"""What becomes of leaked DSML: real calls where it is safe, else text and a warning."""

from relaycore.answer import dsml
from relaycore.answer.calls import restore_item
from relaycore.answer.transform import Events, Transform, with_output
from relaycore.repair.names import ToolNames
from relaycore.wire.events import ENDINGS, item_events
from relaycore.wire.items import Json, digest, json_text, text_of


class RecoverLeaks(Transform):
    def __init__(self, names: ToolNames, recovers: bool, warnings: list[str]) -> None:
        self._names, self._recovers, self._warnings = names, recovers, warnings
        self.recovered: list[Json] = []
        self._texts: dict[object, _HeldText] = {}
        self._finished: list[Json] = []
        self._response_id = ""
        self.handlers = {
            "response.created": self._created,
            "response.output_text.delta": self._text_delta,
            "response.output_text.done": self._text_done,
            "response.content_part.done": self._part_done,
            "response.output_item.done": self._item_done,
            **dict.fromkeys(ENDINGS, self._ended),
        }

    def lets_pass(self, delta: Json) -> bool:
        return "<" not in delta["delta"] and not self._texts

    def _created(self, event: Json) -> None:
        self._response_id = str(event["response"].get("id"))

    def _text_delta(self, event: Json) -> Events:
        if not self._recovers or event.get("content_index"):
            return None
        held = self._texts.pop(event.get("output_index"), None) or _HeldText()
        delta = held.push(event["delta"])
        if held.pieces:
            self._texts[event.get("output_index")] = held
        return None if delta == event["delta"] else [{**event, "delta": delta}]

    def _text_done(self, event: Json) -> Events:
        if event.get("content_index"):
            return None
        prose = self._prose(event["text"])
        rest = self._released(event, event["text"], prose)
        return [*rest, {**event, "text": prose}] if rest or prose != event["text"] else None

    def _part_done(self, event: Json) -> Events:
        part = event["part"]
        if part.get("type") != "output_text" or event.get("content_index"):
            return None
        prose = self._prose(part["text"])
        return None if prose == part["text"] else [{**event, "part": {**part, "text": prose}}]

    def _item_done(self, event: Json) -> Events:
        given, item = event["item"], self._cleaned(event["item"])
        self._finished.append(item)
        text = text_of(given.get("content")) if given.get("type") == "message" else ""
        if item is not given:
            self._recover_calls(text)
        elif dsml.ANY_TAG.search(text):
            self._warnings.append("the answer holds DSML markup, which stays text")
        before = self._released({**event, "item_id": item.get("id")}, text, text_of(item.get("content")))
        return [*before, {**event, "item": item}] if before or item is not given else None

    def _ended(self, event: Json) -> Events:
        given = event["response"].get("output") or []
        kept = [self._cleaned(item) for item in given] or self._finished
        calls = self.recovered if event["type"] == "response.completed" else []
        late = [late for index, call in enumerate(calls, len(kept)) for late in item_events(call, index)]
        return [*late, with_output(event, kept + calls)] if kept + calls != given else None

    def _released(self, event: Json, text: str, prose: str) -> list[Json]:
        held = self._texts.pop(event.get("output_index"), None)
        if not (rest := held.release(text, prose) if held else ""):
            return []
        place = {"item_id": event.get("item_id"), "output_index": event.get("output_index"), "content_index": 0}
        return [{"type": "response.output_text.delta", **place, "delta": rest, "logprobs": []}]

    def _prose(self, text: str) -> str:
        """The part of a message's text that stays text."""
        leak = self._usable_leak(text)
        return leak.prose if leak else text

    def _cleaned(self, item: Json) -> Json:
        content = item.get("content")
        if item.get("type") != "message" or not isinstance(content, list) or len(content) != 1:
            return item
        text = text_of(content)
        prose = self._prose(text)
        return item if prose == text else {**item, "content": [{**content[0], "text": prose}]}

    def _recover_calls(self, text: str) -> None:
        leak = self._usable_leak(text)
        for name, arguments in leak.calls if leak else ():
            unique = digest(f"{self._response_id} {len(self.recovered)}", 24)
            call = {"type": "function_call", "id": f"fc_{unique}", "status": "completed"}
            call |= {"call_id": f"call_{unique}", "name": name, "arguments": json_text(arguments)}
            self.recovered.append(restore_item(call, self._names))

    def _usable_leak(self, text: str) -> dsml.Leak | None:
        leak = dsml.find_leak(text) if self._recovers else None
        return leak if leak and all(self._names.resolve(name) for name, _ in leak.calls) else None


class _HeldText:
    """The end of a streaming message, from where a leak may be starting."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._in_block = False

    def push(self, delta: str) -> str:
        """The text that can be sent now."""
        if self._in_block:
            self.pieces.append(delta)
            return ""
        text = "".join(self.pieces) + delta
        opener = dsml.OPENER.search(text)
        self._in_block = opener is not None
        cut = opener.start() if opener else dsml.unfinished_opener(text)
        self.pieces = [] if cut is None else [text[cut:]]
        return text[:cut]

    def release(self, text: str, prose: str) -> str:
        """What the client still lacks, now that the whole text and the part of it that stays are known."""
        return prose[len(text) - sum(map(len, self.pieces)) :]
