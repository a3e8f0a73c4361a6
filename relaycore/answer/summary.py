"""The answer to a request for a summary: the client gets exactly one, and nothing else that the model said."""

from relaycore.answer import dsml
from relaycore.answer.transform import KEEP_ALIVE, Events, Transform, with_output
from relaycore.repair.target import SummaryForm
from relaycore.wire.envelope import make_envelope
from relaycore.wire.events import ENDINGS, failure_of, item_events
from relaycore.wire.items import CALL_TYPES, Json, digest, text_of

NO_SUMMARY = "relaycore: the model wrote no summary"
_SWALLOWED_PER_KEEP_ALIVE = 20


class OneSummary(Transform):
    def __init__(self, form: SummaryForm, is_last_try: bool) -> None:
        """On the last try, prose counts as the summary even if a call follows it."""
        self._form, self._is_last_try = form, is_last_try
        self._items: list[Json] = []
        self._swallowed = 0

    def lets_pass(self, delta: Json) -> bool:
        return False

    def rewrite(self, event: Json) -> Events:
        if event.get("type") in ENDINGS:
            return self._ended(event)
        if not event.keys() & {"output_index", "item", "item_id", "delta"}:
            return None
        if event.get("type") == "response.output_item.done":
            self._items.append(event["item"])
        self._swallowed += 1
        return [KEEP_ALIVE] if self._swallowed % _SWALLOWED_PER_KEEP_ALIVE == 1 else []

    def _ended(self, event: Json) -> Events:
        if event["type"] != "response.completed":
            return [with_output(event, [])]
        texts = [text_of(item.get("content")) for item in self._items if item.get("type") == "message"]
        summary = "\n\n".join(dsml.OPENER.split(text, maxsplit=1)[0] for text in texts).strip()
        has_call = any(item.get("type") in CALL_TYPES for item in self._items) or any(map(dsml.ANY_TAG.search, texts))
        if not summary or (has_call and not self._is_last_try):
            return [failure_of({**event["response"], "output": []}, NO_SUMMARY)]
        unique = digest(str(event["response"].get("id")), 32)
        item: Json = {"type": "compaction", "id": f"cmp_{unique}", "encrypted_content": make_envelope(summary)}
        if self._form == "message":
            text = {"type": "output_text", "text": summary, "annotations": [], "logprobs": []}
            item = {"type": "message", "id": f"msg_{unique}", "role": "assistant", "status": "completed"}
            item["content"] = [text]
        return [*item_events(item, 0), with_output(event, [item])]
