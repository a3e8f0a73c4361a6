"""Strings and histories that are longer than the upstream takes. The user's words and instructions are never cut."""

import math
from itertools import product, takewhile

import orjson

from relaycore.core.repair.compaction import summary_wanted
from relaycore.core.repair.content import shortened, shortened_arguments, text_bytes
from relaycore.core.repair.examples import SHELL, call, example, output
from relaycore.core.repair.losses import LossKind
from relaycore.core.repair.placeholders import left_out
from relaycore.core.repair.rule import OMITTED, Rule
from relaycore.core.wire.item_types import INSTRUCTING_ROLES, is_from_model, split_rounds, type_of
from relaycore.core.wire.items import Json, is_text_part, json_text, message, parts_of, text_of
from relaycore.profiles import Profile

_TOO_LONG = "Invalid '<path>': string too long."
_SHORTENED_TO = (2000, 200)
_FIELD_TO_SHORTEN = {"function_call_output": "output", "custom_tool_call_output": "output"}
_FIELD_TO_SHORTEN |= {"function_call": "arguments", "custom_tool_call": "input", "reasoning": "content"}


def _with_shorter(item: Json, name: str, limit: int) -> Json:
    value = item.get(name)
    if isinstance(value, str):
        short = (shortened_arguments if name == "arguments" else shortened)(value, limit)
        return item if short is value else {**item, name: short}
    if not any(len(part.get("text") or "") > limit for part in parts_of(value)):
        return item
    return {**item, name: [_with_shorter(part, "text", limit) for part in parts_of(value)]}


def _limits_strings(profile: Profile) -> bool:
    return any((profile.limits.text, profile.limits.arguments, profile.limits.output, profile.limits.description))


class LongString(Rule, when=_limits_strings):
    fix = "Arguments, an output or a description that is too long keeps both ends and says so. A message is split."
    effect, evidence, warning = "rejected", "reports", "{} was shortened, to keep within the upstream's limit"
    symptoms = {"too long": _TOO_LONG}
    example = example(
        "U",
        call(arguments=json_text({"cmd": "echo " + "ha" * 200})),
        "O1",
        profile="openai",
        overlay={"limits": {"arguments": 160}},
    )
    item_types = (*_FIELD_TO_SHORTEN, "message")

    def repair_tool(self, definition: Json) -> Json:
        limit = self.profile.limits.description
        short = _with_shorter(definition, "description", limit) if limit else definition
        if short is not definition:
            self.note("a tool's description", loss="text")
        return short

    def repair_item(self, item: Json) -> Json:
        limits, name = self.profile.limits, _FIELD_TO_SHORTEN.get(item.get("type") or "")
        if name == "output":
            limit, what = limits.output, "a tool's output"
        elif name in ("arguments", "input"):
            limit, what = limits.arguments, "a call"
        else:
            limit, what = limits.text, "a text"
        if not limit or (short := _with_shorter(item, name or "content", limit)) is item:
            return item
        if name or (item["role"] == "assistant" and not self.profile.accepts("parts", "output_text")):
            self.note(what, loss="text")
            return short
        self.note()
        pieces = [piece for part in parts_of(item["content"], item["role"]) for piece in _split(part, limit)]
        if self.profile.accepts("parts", pieces[0].get("type")):
            return {**item, "content": pieces}
        self.run.extra += [message(item["role"], piece) for piece in pieces[1:]]
        return {**item, "content": pieces[0].get("text") or pieces[:1]}


def _split(part: Json, limit: int) -> list[Json]:
    """Split a text part into pieces within the limit, at line ends or spaces where possible."""
    text, start, pieces = part.get("text") or "", 0, []
    while len(text) - start > limit:
        earliest, end = start + limit // 2, start + limit
        end = (text.rfind("\n", earliest, end) + 1) or (text.rfind(" ", earliest, end) + 1) or end
        pieces.append({**part, "text": text[start:end]})
        start = end
    return [*pieces, {**part, "text": text[start:]}] if pieces else [part]


class LongHistory(Rule, when=lambda profile: bool(profile.limits.history_bytes or profile.limits.body_bytes)):
    fix = "A history that does not fit has its oldest tool outputs shortened, then the model's own oldest words."
    effect, evidence, warning = "rejected", "reports", "{} were shortened, so that the history fits"
    symptoms = {"overflow": "<start>maximum context length<rest>", "too large": "<start>Too Large<rest>"}
    example = example(
        "U R C1", output(result="line\n" * 1000), "R C2 O2", overlay={"limits": {"history_bytes": 5000}}, tools=[SHELL]
    )

    def repair_history(self, items: list[Json]) -> list[Json]:
        limits, share = self.profile.limits, self.run.body_share
        of_body = int(limits.body_bytes * share) if limits.body_bytes and share < 1 else None
        room = min(filter(None, (limits.history_bytes, of_body)), default=None)
        if room is None or (excess := text_bytes(items) - room) <= 0:
            return items
        # Cut in large steps, so that the cache seldom breaks. For a summary cut little: what it misses is gone.
        is_summary, items = summary_wanted(self.run.given, items), items.copy()
        slack = 0 if is_summary else room // 4
        excess = excess if is_summary else math.ceil(excess / (room / 4)) * room // 4
        for of_outputs, length in product((True, False), _SHORTENED_TO):
            what = "older tool outputs" if of_outputs else "older answers"
            for position, item in enumerate(items):
                name = "content" if item.get("role") == "assistant" else _FIELD_TO_SHORTEN.get(item.get("type") or "")
                if excess > 0 and name and (name == "output") == of_outputs:
                    items[position] = short = _with_shorter(item, name, length)
                    if short is not item:
                        excess -= len(orjson.dumps(item)) - len(orjson.dumps(short))
                        self.note(what, loss="text", at=position)
            if excess <= slack:
                return items
        return self._without_oldest_rounds(items, excess) if is_summary else items

    def _without_oldest_rounds(self, items: list[Json], excess: int) -> list[Json]:
        """Drop the oldest rounds, since a summary of most of a thread is better than none."""
        kept: list[Json] = []
        notice = [message("user", left_out("the oldest work of this thread", "the history does not fit"))]
        for round_ in split_rounds(items):
            is_models = all(is_from_model(item) or item.get("type") in _FIELD_TO_SHORTEN for item in round_)
            if excess > 0 and is_models:
                self.note("older rounds", loss="history", at=len(kept))
                excess -= text_bytes(round_)
                round_, notice = [*notice, *[OMITTED] * (len(round_) - len(notice))], []
            kept += round_
        return kept


class ManyItems(Rule, when=lambda profile: profile.limits.items is not None):
    fix = "Past the limit, the oldest rounds go as the text of one user message."
    effect, evidence = "rejected", "reports"
    symptoms = {"too many": "Invalid 'input': array too long."}
    example = example("U C1 O1 C2 O2", profile="generic", overlay={"limits": {"items": 4}})

    def repair_final_request(self, body: Json) -> Json:
        limit, items = self.profile.limits.items or 0, body.get("input")
        if not limit or not isinstance(items, list) or len(items) <= limit:
            return body
        opening = list(takewhile(lambda item: item.get("role") in INSTRUCTING_ROLES, items[: limit - 1]))
        room, rounds = limit - len(opening) - 1, split_rounds(items[len(opening) :])
        # Fold half at a time, so that the cache seldom breaks.
        first = length = 0
        for index, round_ in enumerate(rounds):
            if (length := length + len(round_)) > room:
                while length > (room if first == index else room // 2):
                    length, first = length - len(rounds[first]), first + 1
        folded = [item for round_ in rounds[:first] for item in round_]
        # Items that declare tools or hold ciphertext have no text to stand for them.
        kept = [item for item in folded if "tools" in item or type_of(item).startswith("compaction")]
        as_text = [item for item in folded if item not in kept]
        self.note(f"{len(folded)} items", loss=_loss_in_transcript(as_text))
        transcript = self.run.repair_inserted(_as_one_message(as_text))
        made = [transcript, *map(self.run.repair_inserted, self.run.extra)]
        self.run.extra = []
        rest = [item for round_ in rounds[first:] for item in round_]
        return {**body, "input": [*opening, *self.run.apply_hooks("repair_ordered_items", made), *kept, *rest]}


def _loss_in_transcript(items: list[Json]) -> LossKind | None:
    """Return what a transcript loses. It can hold only messages, calls, outputs and readable reasoning."""
    if any(type_of(item) not in (*_FIELD_TO_SHORTEN, "message") for item in items):
        return "history"
    return "reasoning" if any(item.get("encrypted_content") and not item.get("content") for item in items) else None


def _as_one_message(items: list[Json]) -> Json:
    texts, attached = ["[The conversation so far, as a transcript]"], []
    for item in items:
        content = item.get("content") or item.get("output") or item.get("summary")
        said = text_of(content) or item.get("input") or item.get("arguments") or ""
        labels = [item.get("role") or type_of(item), *(item.get(name) for name in ("name", "call_id"))]
        heading = " ".join(str(label) for label in labels if label)
        texts.append(f"[{heading}]\n{said}")
        parts = content if isinstance(content, list) else []
        attached += [part for part in parts if isinstance(part, dict) and not is_text_part(part)]
    return message("user", "\n\n".join(texts), *attached)
