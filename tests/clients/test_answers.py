"""What a client gets from DeepSeek or a small server is valid by the SDK's own types."""

import json

import pytest
from openai.types.responses import Response, ResponsesServerEvent, ResponseStreamEvent
from pydantic import TypeAdapter

from relaycore.sim import DeepSeek, GenericSimulator, Reply, Say, ScriptedCall
from relaycore.sim.deepseek import dsml
from tests.build import EXEC, SHELL, namespace, user
from tests.clients.kinds import sdk, simulator_of, strictly
from tests.clients.sockets import socket_to
from tests.harness import events_of

SEARCH = {"type": "tool_search", "execution": "client", "description": "Find.", "parameters": {"type": "object"}}
TOOLS = [SHELL, EXEC, namespace("files", {**SHELL, "name": "read"}), SEARCH]
CALLS = [
    ScriptedCall("shell", {"n": 1}),
    ScriptedCall("exec", "1 + 1"),
    ScriptedCall("files_read", {}),
    ScriptedCall("tool_search", {"query": "q"}),
]
FORMAT = {"type": "json_schema", "name": "any", "schema": {"type": "object"}}
CASES = {
    "text": (Say("你好. " * 20), {}),
    "no reasoning": (Say("Hello.", reasoning=""), {"reasoning": {"effort": "none"}}),
    "every kind of call": (Say("On it.", CALLS), {"tools": TOOLS}),
    "leaked call": (Say(dsml(CALLS[:2]).replace("｜", "||")), {"tools": TOOLS}),
    "settings": (
        Say("{}"),
        {"text": {"format": FORMAT, "verbosity": "low"}, "instructions": "Be brief.", "temperature": 1}
        | {"metadata": {"a": "b"}, "max_output_tokens": 500, "reasoning": {"effort": "high", "summary": "auto"}},
    ),
    "a named choice": (Say(calls=CALLS[1:2]), {"tools": TOOLS, "tool_choice": {"type": "custom", "name": "exec"}}),
    "compaction": (Say("A summary."), {"input": [user(), {"type": "compaction_trigger"}]}),
}


def adapters_of(union):
    """By event type, so that a failure names one field and not every member of the union."""
    members = union.__origin__.__args__
    return {member.model_fields["type"].annotation.__args__[0]: TypeAdapter(member) for member in members}


OVER_HTTP, OVER_A_SOCKET = adapters_of(ResponseStreamEvent), adapters_of(ResponsesServerEvent)


def check_stream(events, adapters=OVER_HTTP):
    for event in events:
        strictly(adapters[event["type"]], event)
    numbers = [event["sequence_number"] for event in events]
    assert numbers == sorted(set(numbers))
    assert events[0]["type"] == "response.created"


@pytest.mark.parametrize("kind", ["deepseek", "generic"])
@pytest.mark.parametrize("case", CASES)
def test_every_event_and_response_is_valid(kinds, kind, case):
    say, fields = CASES[case]
    kinds.server.upstream = simulator_of(kind, lambda _: say)
    body = {"model": f"on-{kind}", "input": "hello"} | fields

    whole = strictly(Response, kinds.relay.post(body).json())
    events = events_of(kinds.relay.post(body | {"stream": True}))
    check_stream(events)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert events[-1]["response"]["output"] == done
    assert whole.status == "completed"
    assert [item.type for item in whole.output] == [item["type"] for item in done]
    with socket_to(kinds.relay) as socket:
        socket.send(type="response.create", stream_id="lane", **body)
        check_stream(socket.until(), OVER_A_SOCKET)
    with sdk(kinds.relay) as client, client.responses.stream(**body) as stream:
        assert stream.get_final_response().output_text == whole.output_text


def only_deltas(seen):
    events = [{"type": "response.output_text.delta", "delta": text} for text in ("Do", "ne.")]
    said = {"type": "message", "content": [{"type": "output_text", "text": "Done."}]}
    events += [{"type": "response.output_item.done", "item": said}, {"type": "response.completed", "response": {}}]
    return Reply(200, [f"data: {json.dumps(event)}\n\n".encode() for event in events])


def after_a_wait(seen):
    return Reply(200, [b": keep-alive\n\n", *(chunks := DeepSeek()(seen).chunks)[:2], b": keep-alive\n\n", *chunks[2:]])


@pytest.mark.parametrize(
    ("kind", "upstream", "ending"),
    [
        ("generic", only_deltas, "completed"),
        ("generic", lambda seen: Reply(200, GenericSimulator()(seen).chunks[-1:]), "completed"),
        ("generic", lambda seen: Reply(200, GenericSimulator()(seen).chunks[:3]), "failed"),
        ("generic", GenericSimulator(lambda _: Say()), "failed"),
        ("deepseek", lambda seen: Reply(200, DeepSeek()(seen).chunks[:5]), "failed"),
        ("deepseek", after_a_wait, "completed"),
    ],
)
def test_a_sparse_or_failing_stream_is_valid_too(kinds, kind, upstream, ending):
    kinds.server.upstream = upstream
    body = {"model": f"on-{kind}", "input": "hello", "stream": True}
    events = events_of(kinds.relay.post(body, headers={"x-stainless-lang": "python"}))
    check_stream(events)
    assert events[-1]["type"] == f"response.{ending}"
    if ending == "completed":
        with sdk(kinds.relay) as client, client.responses.stream(model=f"on-{kind}", input="hello") as stream:
            assert stream.get_final_response().output_text == "Done."


def test_a_sockets_own_events_are_valid(world):
    with socket_to(world.relay) as socket:
        socket.create("hello", generate=False)
        check_stream(socket.until(), OVER_A_SOCKET)
        strictly(OVER_A_SOCKET["error"], socket.last_event("hello", {"id": "resp_unknown"}))
        world.deepseek.upstream = lambda _: Reply(502, [b"<html>Bad gateway</html>"], {"content-type": "text/html"})
        assert "Bad gateway" in strictly(OVER_A_SOCKET["error"], socket.last_event("hello")).error.message
        socket.send(type="response.steer", input="left", previous_response_id="resp_1")
        strictly(OVER_A_SOCKET["response.steer.failed"], socket.until("response.steer.failed")[0])
