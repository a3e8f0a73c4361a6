"""Sound streams, written here and not by the relay; a way through the reader; and the `openai` SDK as the judge."""

import json

import httpx2
import openai

from relaycore.core.answer.client_stream import ClientStream, as_sse
from relaycore.core.answer.reader import AnswerReader
from relaycore.core.repair import repair
from relaycore.core.wire.items import has_long_integer
from relaycore.core.wire.sse import SseParser
from tests.build import EXEC, target_for, user
from tests.harness import events_of

PROPERTIES = {"cmd": {"type": "string"}, "yield_time_ms": {"type": "number"}, "tty": {"type": "boolean"}}
RUN = {
    "type": "function",
    "name": "run",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["cmd"]},
}
PATCH = {"type": "custom", "name": "apply_patch"}
BODY = {"model": "m", "stream": True, "input": [user()], "tools": [RUN, EXEC, PATCH]}
USAGE = {"input_tokens": 9, "output_tokens": 3, "total_tokens": 12}
_TEXTS = {"output_text": "response.output_text", "reasoning_text": "response.reasoning_text"}
_TEXTS["summary_text"] = "response.reasoning_summary_text"


def said(text):
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "message", "role": "assistant", "status": "completed", "content": [part]}


def thought(text="", *summary, **fields):
    content = {"content": [{"type": "reasoning_text", "text": text}]} if text else {}
    return (
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": one} for one in summary]} | content | fields
    )


def called(arguments='{"cmd": "ls"}', name="run"):
    return {"type": "function_call", "status": "completed", "name": name, "arguments": arguments}


def scripted(text, name="exec"):
    return {"type": "custom_tool_call", "status": "completed", "name": name, "input": text}


def sound(*items, size=4, status="completed"):
    """The events as OpenAI writes them, with deltas of this size."""
    items = [
        {"id": f"id_{at}", **({"call_id": f"call_{at}"} if "name" in item else {}), **item}
        for at, item in enumerate(items)
    ]
    response = {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": "m-1",
        "status": "in_progress",
        "output": [],
    }
    events = [{"type": f"response.{step}", "response": response} for step in ("created", "in_progress")]
    for index, item in enumerate(items):
        events += _events_of_item(item, index, size)
    events.append(
        {"type": f"response.{status}", "response": response | {"status": status, "output": items, "usage": USAGE}}
    )
    return json.loads(json.dumps([event | {"sequence_number": number} for number, event in enumerate(events)]))


def _events_of_item(item, index, size):
    def text_events(stem, key, text, place):
        for start in range(0, len(text), size):
            yield {"type": f"{stem}.delta", **place, "delta": text[start : start + size]}
        yield {"type": f"{stem}.done", **place, key: text}

    empty = {"content": [], "summary": [], "arguments": "", "input": "", "status": "in_progress"}
    yield {
        "type": "response.output_item.added",
        "output_index": index,
        "item": {k: empty.get(k, v) for k, v in item.items()},
    }
    place = {"item_id": item["id"], "output_index": index}
    for field, stem in (("summary", "response.reasoning_summary_part"), ("content", "response.content_part")):
        for number, part in enumerate(item.get(field, ())):
            own = place | {f"{field}_index": number}
            yield {"type": f"{stem}.added", **own, "part": part | {"text": ""}}
            yield from text_events(
                _TEXTS[part["type"]], "text", part["text"], own | {k: [] for k in part if k == "logprobs"}
            )
            yield {"type": f"{stem}.done", **own, "part": part}
    for key, stem in (("arguments", "response.function_call_arguments"), ("input", "response.custom_tool_call_input")):
        if key in item:
            yield from text_events(stem, key, item[key], place)
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def frames(events):
    return [f"event: {event['type']}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n".encode() for event in events]


def without_events(events, *endings):
    return [event for event in events if not event["type"].endswith(endings)]


def reader_for(
    profile="openai", body=BODY, ledger=None, decoder=None, recovers_dsml=True, compaction_threshold=None, **overlay
):
    holds = overlay.pop("holds_written_calls", False)
    target, ledger = target_for(profile, **overlay), ledger or ClientStream(body, "turn", 1)
    return AnswerReader(
        ledger, repair(body, target), target.profile, decoder, recovers_dsml, compaction_threshold, holds
    )


def fed(reader, chunks):
    return [event for chunk in chunks for event in reader.feed(chunk)]


def through(chunks, *arguments, **options):
    """The reader, with all that the client got as `.sent`. Events are framed soundly."""
    reader = reader_for(*arguments, **options)
    chunks = frames(chunks) if chunks and isinstance(chunks[0], dict) else chunks
    events = fed(reader, chunks) + reader.close() + reader.last_event()
    for event, frame in events:  # A WebSocket is given the values, and HTTP the frames.
        assert [data for _, data, _ in SseParser().feed(frame)] == [event] or has_long_integer(frame)
    reader.sent = as_sse(events)
    return reader


_reply = {}
_SDK = openai.OpenAI(
    api_key="-",
    base_url="http://127.0.0.1:9",
    http_client=httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, **_reply))),
)


def read_with_sdk(sent, deltas_agree=True):
    """The items that Codex would keep, once the SDK has read the stream and its other tellings are found to agree."""
    _reply.update(content=sent, headers={"content-type": "text/event-stream"})
    with _SDK.responses.stream(model="m", input="-") as stream:
        last = list(stream)[-1]
    events = events_of(sent.decode())
    assert [
        event["type"].split(".")[1] in ("completed", "failed", "incomplete") for event in events if "." in event["type"]
    ].count(True) == 1
    numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
    assert numbers == sorted(set(numbers))
    indexes = [event["output_index"] for event in events if event["type"] == "response.output_item.added"]
    assert indexes == list(range(len(indexes)))
    closings = [event for event in events if event["type"] == "response.output_item.done"]
    items = [event["item"] for event in closings]
    assert [item.id for item in last.response.output] == [item["id"] for item in items]
    assert gist(events[-1]["response"]["output"]) == gist(items)
    for closing in closings:
        own = [event for event in events if event.get("output_index") == closing["output_index"]]
        assert {event["item_id"] for event in own if "item_id" in event} <= {closing["item"]["id"]}
        streamed, whole = "".join(event.get("delta", "") for event in own), gist([closing["item"]])[0][-1]
        assert not deltas_agree or streamed in ("", whole)
    return items


def gist(items):
    """Each item's type, or its name if it is a call; and its text."""

    def text(item):
        parts = [*item.get("summary", ()), *(item.get("content") or ())]
        return item.get("arguments") or item.get("input") or "".join(part["text"] for part in parts)

    return [(item.get("name", item["type"]), text(item)) for item in items]
