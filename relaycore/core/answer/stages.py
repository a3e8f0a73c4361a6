"""Choose the stages that an answer passes through. An answer to a compaction request has one of its own."""

from collections.abc import Callable

from relaycore.core.answer import markup
from relaycore.core.answer.calls import DeclaredTools, RestoreCalls
from relaycore.core.answer.pipeline import AnswerContext, Stage
from relaycore.core.answer.thinking import SeparateThinking
from relaycore.core.answer.written_calls import RecoverCalls
from relaycore.core.repair.rules.answers import CALL_IN_TEXT, LEAKED_DSML, THINKING_IN_TEXT
from relaycore.core.wire.ciphertext import make_envelope
from relaycore.core.wire.events import ITEM_DONE, OPENINGS, TEXT, item_events
from relaycore.core.wire.item_types import CALL_TYPES
from relaycore.core.wire.items import Json, asks_for_json, text_of


class ExtractSummary(Stage):
    """Reduces the answer to a compaction request to exactly one summary item."""

    def __init__(self, context: AnswerContext) -> None:
        self._context = context
        self._items: list[Json] = []

    def take(self, event: Json) -> list[Json]:
        if event["type"] == ITEM_DONE:
            self._items.append(event["item"])
        return [event] if event["type"] in OPENINGS else []

    def end(self, status: str) -> list[Json]:
        texts = [text_of(item.get("content")) for item in self._items if item["type"] == "message"]
        prose = [_before_calls(text) for text in texts]
        summary = "\n\n".join(prose).strip()
        has_call = any(item["type"] in CALL_TYPES for item in self._items) or prose != texts
        repaired, new_id = self._context.repaired, self._context.client.new_id
        # The last attempt at a summary declares no tools. Then the text counts even if a call follows it.
        if status != "completed" or not summary or (has_call and repaired.body.get("tools")):
            return []
        item: Json = {"type": "compaction", "id": new_id("cmp"), "encrypted_content": make_envelope(summary)}
        if repaired.summary == "message":
            item = {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "completed"}
            item["content"] = [TEXT.part(summary)]
        return item_events(item, 0)


def _before_calls(text: str) -> str:
    if leak := markup.DSML_TAG.search(text):
        return text[: leak.start()]
    return markup.final_calls(text, markup.OTHER_FORMS)[0]


def stages_for(
    context: AnswerContext, text_of: Callable[[int], str], recovers_dsml: bool, think_mark: str
) -> list[Stage]:
    profile, tools = context.profile, DeclaredTools(context)
    thinking = SeparateThinking(context, think_mark) if THINKING_IN_TEXT.is_on(profile) else None
    stages: list[Stage] = [thinking] if thinking else []
    if context.repaired.summary:
        return [*stages, ExtractSummary(context)]
    stages.append(RestoreCalls(tools))
    forms = markup.OTHER_FORMS if CALL_IN_TEXT.is_on(profile) else ()
    if forms and not asks_for_json(context.client.request):
        forms = (*forms, markup.BARE_JSON)
    if recovers_dsml and LEAKED_DSML.is_on(profile):
        forms = (markup.DSML, *forms)

    def answer_of(index: int) -> str:
        return thinking.without_thinking(text_of(index)) if thinking else text_of(index)

    if forms or profile.leaks_dsml:
        stages.append(RecoverCalls(context, tools, forms, answer_of))
    return stages
