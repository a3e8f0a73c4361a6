"""What becomes of leaked DSML: real calls where it is safe, else text and a warning."""

from relaycore.repair.names import ToolNames
from relaycore.restore import dsml
from relaycore.restore.calls import restore_item
from relaycore.wire.items import Json, digest, json_text, text_of


class Leaks:
    def __init__(self, names: ToolNames, recover: bool, is_summary: bool) -> None:
        self._names, self._recover, self._is_summary = names, recover, is_summary
        self.holds_text = recover or is_summary
        self.recovered: list[Json] = []
        self.warnings: list[str] = []

    def prose(self, text: str) -> str:
        """The part of a message's text that stays text."""
        if self._is_summary and (opener := dsml.OPENER.search(text)):
            return text[: opener.start()]
        leak = self._usable_leak(text)
        return leak.prose if leak else text

    def clean(self, item: Json) -> Json:
        """A finished item without its leak."""
        content = item.get("content")
        if item.get("type") != "message" or not isinstance(content, list) or len(content) != 1:
            return item
        text = text_of(content)
        prose = self.prose(text)
        return item if prose == text else {**item, "content": [{**content[0], "text": prose}]}

    def collect(self, item: Json, response_id: str) -> None:
        """Keep the calls that leaked into a finished item."""
        text = text_of(item.get("content")) if item.get("type") == "message" else ""
        if not dsml.ANY_TAG.search(text):
            return
        if self.clean(item) is item:
            self.warnings.append("the answer holds DSML markup, which stays text")
        elif leak := self._usable_leak(text):
            for name, arguments in leak.calls:
                unique = digest(f"{response_id} {len(self.recovered)}", 24)
                call = {"type": "function_call", "id": f"fc_{unique}", "status": "completed"}
                call |= {"call_id": f"call_{unique}", "name": name, "arguments": json_text(arguments)}
                self.recovered.append(restore_item(call, self._names))

    def _usable_leak(self, text: str) -> dsml.Leak | None:
        leak = dsml.find_leak(text) if self._recover else None
        return leak if leak and all(self._names.resolve(name) for name, _ in leak.calls) else None


class HeldText:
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
