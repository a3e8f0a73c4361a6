"""Answers, with the habits that real servers have."""

import json
import time

import pytest

from relaycore.sim.script import chunk_stream, event_stream, json_reply
from tests.build import request, user
from tests.dialects.kit import calls_in, read, sent, target, text_in

CHAT, CLAUDE = target("chat"), target("messages")


def chunk(reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def piece(arguments=None, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def chat(*chunks, done=True):
    return read(list(chunk_stream(chunks).chunks)[: None if done else -1], CHAT)


def block(index, opening, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": opening},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def said(index, text):
    return block(index, {"type": "text", "text": ""}, {"type": "text_delta", "text": text})


def thought(index, text, signature):
    deltas = {"type": "thinking_delta", "thinking": text}, {"type": "signature_delta", "signature": signature}
    return block(index, {"type": "thinking", "thinking": "", "signature": ""}, *deltas)


def used(index, *pieces, kind="tool_use"):
    deltas = ({"type": "input_json_delta", "partial_json": one} for one in pieces)
    return block(index, {"type": kind, "id": f"t{index}", "name": "shell", "input": {}}, *deltas)


def claude(*events, reason="end_turn", first=None, last=None):
    opening = {"type": "message_start", "message": {"content": [], "usage": first or {"input_tokens": 5}}}
    ending = [{"type": "message_delta", "delta": {"stop_reason": reason}, "usage": last}, {"type": "message_stop"}]
    return read(event_stream([opening, *events, *(ending if reason else [])]).chunks, CLAUDE)


def sent_back(reader, to):
    """The answer, as the next request holds it."""
    items = reader.answer.items
    results = [
        {"type": "function_call_output", "call_id": one["call_id"], "output": "ok"} for one in items if "call_id" in one
    ]
    messages = sent(request([user(), *items, *results, user()]), to)["messages"]
    [answer] = [message for message in messages if message["role"] == "assistant"]
    return answer


A, B = '{"a": 1}', '{"b": {"c": 2}}'
TWO_CALLS = {
    "interleaved": [
        *(piece("", "one", index=0, id="x"), piece("", "two", index=1, id="y"), piece(A[:3], index=0)),
        *(piece(B[:6], index=1), piece(A[3:], index=0), piece(B[6:], index=1)),
    ],
    "no index": [piece(A, "one", id="x"), piece(B[:6], "two", id="y"), piece(B[6:])],
    "no index, by id": [piece("", "one", id="x"), piece(B, "two", id="y"), piece(A, id="x")],
    "one index": [piece(A, "one", index=0, id="x"), piece(B[:6], "two", index=0, id="y"), piece(B[6:], index=0)],
    "no ids": [piece(A, "one", id=""), piece(B, "two", id="")],
    "one id": [piece(A, "one", index=0, id="x"), piece(B, "two", index=1, id="x")],
    "from 1": [piece("", "one", index=1, id="x"), piece(A, index=1), piece(B, "two", index=2, id="y")],
    "empty fields": [piece("", "one", index=0, id="x"), piece(A, "", index=0, id=""), piece(B, "two", index=1, id="y")],
    "names repeated": [
        piece(A[:3], "one", index=0, id="x"),
        piece(A[3:], "one", index=0, id="x"),
        piece(B, "two", id="y"),
    ],
    "name in pieces": [
        piece("", "o", index=0, id="x"),
        piece("", "ne", index=0),
        piece(A, index=0),
        piece(B, "two", id="y"),
    ],
    "new id each time": [piece(A[:3], "one", index=0, id="x"), piece(A[3:], index=0, id="z"), piece(B, "two", id="y")],
    "{} first": [piece("{}", "one", index=0, id="x"), piece(A, index=0), piece(B, "two", index=1, id="y")],
    "sent again": [piece(A, "one", index=0, id="x"), piece(A, "one", index=0, id="x"), piece(B, "two", id="y")],
    "one id and index": [piece(A, "one", index=0, id="x"), piece(B, "two", index=0, id="x")],
    "{} last": [piece(A, "one", index=0, id="x"), piece("{}", index=0), piece(B, "two", id="y"), piece("{}", "two")],
    "cumulative": [*(piece(A[:end], "one", id="x") for end in (1, 5, 8, 8)), piece(B, "two", id="y")],
    "parsed so far": [piece({}, "one", id="x"), piece({"a": 1}), piece({"b": {}}, "two"), piece({"b": {"c": 2}})],
    "all sent again": [piece(A, "one", id="x"), piece(B, "two", id="y"), piece('{"a":1}', "one", id="x")],
    "as objects": [piece({"a": 1}, "one", id="x"), piece({"b": {"c": 2}}, "two", id="y")],
}


@pytest.mark.parametrize("reason", ["tool_calls", "stop"])
@pytest.mark.parametrize("habit", TWO_CALLS)
def test_calls_are_joined_whatever_the_servers_habit(habit, reason):
    answer = chat(*TWO_CALLS[habit], chunk(reason)).answer
    assert answer.ending == "completed"
    assert calls_in(answer.items) == [("one", {"a": 1}), ("two", {"b": {"c": 2}})]
    assert len({item["call_id"] for item in answer.items if item["call_id"]}) == 2


@pytest.mark.parametrize("fields", [{"index": 0, "id": "x"}, {"id": "x"}, {"index": 0}, {}], ids=str)
@pytest.mark.parametrize("name", ["one", None])
def test_two_whole_calls_of_one_tool_both_run(fields, name):
    items = chat(piece(A, "one", **fields), piece(B, name, **fields), chunk("stop")).answer.items
    assert calls_in(items) == [("one", json.loads(A)), ("one", json.loads(B))]


def test_equal_calls_with_ids_of_their_own_both_run():
    items = chat(piece(A, "one", index=0, id="x"), piece(A, "one", index=0, id="y"), chunk("stop")).answer.items
    assert len(items) == 2


def test_declared_names_tell_two_calls_with_no_arguments_from_a_name_in_pieces():
    body = request("U", tools=[{"type": "function", "name": name} for name in ("get", "list", "get_all")])
    for names, expected in ((["get", "list"], ["get", "list"]), (["get", "_all"], ["get_all"])):
        chunks = chunk_stream([*(piece("", name, index=0) for name in names), chunk("stop")]).chunks
        assert [name for name, _ in calls_in(read(chunks, CHAT, body).answer.items)] == expected


@pytest.mark.parametrize(("required", "ending"), [([], "completed"), (["a"], "failed")])
def test_a_stream_may_stop_at_empty_arguments_only_if_the_tool_needs_none(required, ending):
    tool = {"type": "function", "name": "one", "parameters": {"type": "object", "required": required}}
    chunks = chunk_stream([piece("{}", "one", id="x")]).chunks[:-1]
    assert read(chunks, CHAT, request("U", tools=[tool])).answer.ending == ending


@pytest.mark.parametrize("delta", [{"role": "assistant", "content": ""}, {}, {"content": "Hi"}])
def test_a_whole_message_beside_a_delta_is_read_once_with_its_citations(delta):
    choice = {"message": {"content": "Hi [1]"}, "delta": delta, "finish_reason": "stop"}
    sources = {"citations": ["https://a.example"], "search_results": [{"url": "https://a.example", "title": "A"}]}
    [message] = read(json_reply({"choices": [choice], **sources}).chunks, CHAT).answer.items
    assert text_in([message]) == "Hi [1]"
    assert [(one["url"], one["title"]) for one in message["content"][0]["annotations"]] == [("https://a.example", "A")]


def test_claudes_citation_of_a_page_becomes_an_annotation():
    cited = {"type": "citations_delta", "citation": {"type": "web_search_result_location", "url": "https://a.example"}}
    [message] = claude(*block(0, {"type": "text"}, cited, {"type": "text_delta", "text": "Hi"})).answer.items
    assert [one["url"] for one in message["content"][0]["annotations"]] == ["https://a.example"]


LONG_ANSWERS = {
    "pieces that open objects": lambda count: [
        piece('{"a": [{}', "one", id="x"),
        *(piece(text) for _ in range(count // 2) for text in (",", '{"b": "' + "c" * 99 + '"}')),
        piece("]}"),
    ],
    "rising indexes": lambda count: [chunk(reasoning_details=[detail("Hm", index=at)]) for at in range(count)],
    "a new id for each piece": lambda count: [
        piece('{"a": "', "one", index=0, id="x"),
        *(piece("b" * 99, index=0, id=f"x{at}") for at in range(count)),
        piece('"}', index=0),
    ],
    "one call again and again": lambda count: [piece(A, "one", index=0, id="x")] * count,
}


@pytest.mark.parametrize("habit", LONG_ANSWERS)
def test_time_grows_in_step_with_the_answer(habit):
    def seconds_for(count):
        chunks = chunk_stream([*LONG_ANSWERS[habit](count), chunk("stop", content="Hi")]).chunks
        start = time.process_time()
        assert read(chunks, CHAT).answer.ending == "completed"
        return time.process_time() - start

    # Sixteen times the pieces would take 256 times as long if each looked at all before it.
    assert seconds_for(6400) < 64 * seconds_for(400)


def test_of_several_choices_one_is_read():
    def choice(index, reason=None, **delta):
        return {"choices": [{"index": index, "delta": delta, "finish_reason": reason}]}

    chunks = choice(1, content="Hi"), choice(2, content="Ho"), choice(1, "stop"), choice(2, "length")
    answer = chat(*chunks).answer
    assert text_in(answer.items) == "Hi"
    assert answer.ending == "completed"


def test_calls_in_a_second_choice_count_unless_the_first_has_its_own():
    calls = {"message": {"tool_calls": [{"id": "x", "function": {"name": "one", "arguments": A}}]}}
    for first in ({"message": {"content": "Hi"}}, calls):
        items = read(json_reply({"choices": [first, calls]}).chunks, CHAT).answer.items
        assert calls_in(items) == [("one", {"a": 1})]


def test_the_same_call_twice_with_no_id_or_index_is_two_calls():
    assert len(chat(piece(A, "one"), piece(A, "one"), chunk("stop")).answer.items) == 2


def test_arguments_that_repeat_their_opening_are_not_taken_for_a_repeat():
    pieces = piece('{"a":', "one", index=0, id="x"), piece('{"a":{}', index=0), piece("}}", index=0)
    assert calls_in(chat(*pieces, chunk("stop")).answer.items) == [("one", {"a": {"a": {}}})]


WHOLE, HALF = piece(A, "one", index=0, id="x"), piece(B[:6], "two", index=1, id="y")
BARE = piece("", "two", index=1, id="y")
ROUTED = {"choices": [{"delta": {}, "finish_reason": "tool_calls", "native_finish_reason": "length"}]}


@pytest.mark.parametrize(
    ("chunks", "done", "ending", "calls"),
    [
        ([chunk(content="Hi")], True, "completed", 0),
        ([chunk(content="Hi"), chunk("stop"), chunk("stop")], False, "completed", 0),
        ([chunk(content="Hi")], False, "cut", 0),
        ([WHOLE], False, "completed", 1),
        ([WHOLE, HALF], False, "cut", 0),
        ([WHOLE, HALF], True, "cut", 0),
        ([WHOLE, BARE], False, "cut", 0),
        ([WHOLE, BARE], True, "completed", 2),
        ([WHOLE, HALF, chunk("length")], True, "incomplete", 1),
        ([WHOLE, BARE, chunk("length")], True, "incomplete", 1),
        ([WHOLE, HALF, ROUTED], True, "incomplete", 1),
        ([{"choices": []}], True, "cut", 0),
        ([WHOLE, chunk("network_error")], True, "reported", 0),
        ([WHOLE, chunk("tool_calls"), {"error": {"code": 502, "message": "Lost"}}], True, "reported", 0),
    ],
)
def test_a_cut_stream_is_never_complete_and_a_whole_one_never_cut(chunks, done, ending, calls):
    reader = chat(*chunks, done=done)
    assert (reader.failure.kind if reader.failure else reader.answer.ending) == ending
    assert reader.sent.count('"type":"response.function_call_arguments.done"') == calls


@pytest.mark.parametrize(
    ("events", "reason", "ending", "calls"),
    [
        (used(0, ""), "tool_use", "completed", 1),
        (used(0, A) + used(1, B[:6]), "max_tokens", "incomplete", 1),
        (used(0, "") + used(1), "max_tokens", "incomplete", 1),
        (used(0, A), None, "cut", 0),
        (used(0, A, kind="server_tool_use") + said(1, "Hi"), "end_turn", "completed", 0),
        (
            [*said(0, "Hi"), {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}],
            None,
            "reported",
            0,
        ),
    ],
)
def test_how_a_message_ends(events, reason, ending, calls):
    reader = claude(*events, reason=reason)
    assert (reader.failure.kind if reader.failure else reader.answer.ending) == ending
    assert reader.sent.count('"type":"response.function_call_arguments.done"') == calls


def test_a_message_is_closed_as_soon_as_a_call_begins():
    for reader in (claude(*said(0, "Hi"), *used(1, B[:6]), reason=None), chat(chunk(content="Hi"), HALF, done=False)):
        assert [item["type"] for item in reader.answer.items] == ["message"]


def test_a_filtered_answer_has_the_code_that_codex_does_not_retry():
    for reader in (claude(*said(0, "I"), reason="refusal"), chat(chunk(content="I"), chunk("content_filter"))):
        assert reader.failure.error.code == "invalid_prompt"


@pytest.mark.parametrize(
    "usage",
    [
        {"completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 60}},
        {"completion_tokens": 9, "prompt_cache_hit_tokens": 60, "prompt_tokens_details": None},
        {"completion_tokens": 2, "total_tokens": 109, "cached_tokens": 60},
        {"completion_tokens": 9, "num_cached_tokens": 60},
    ],
)
def test_usage_is_found_wherever_it_stands(usage):
    usage = {"prompt_tokens": 100, **usage}
    in_choice = {"choices": [{"delta": {}, "finish_reason": "stop", "usage": usage}]}
    for last in ([chunk("stop"), {"choices": [], "usage": usage}], [chunk("stop") | {"usage": usage}], [in_choice]):
        answer = chat(chunk(content="Hi") | {"usage": None}, *last).answer
        assert answer.tokens() == (100, 60, 9)
        assert answer.response["usage"]["output_tokens_details"] == {"reasoning_tokens": 0}


@pytest.mark.parametrize("later", [None, 0])
def test_claudes_input_counts_what_the_cache_read_and_wrote(later):
    first = {"input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30, "output_tokens": 1}
    last = dict.fromkeys(first, later) | {"output_tokens": 9}
    assert claude(*said(0, "Hi"), first=first, last=last).answer.tokens() == (100, 60, 9)


def detail(text=None, **fields):
    return {"type": "reasoning.text", "index": 0, **({"text": text} if text else {}), **fields}


def part(text):
    return [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]


SEALED = {"type": "reasoning.encrypted", "data": "opaque", "index": 0}
SIGNED = {"type": "thinking", "thinking": "Look first", "signature": "sig"}
THINKING = {
    "reasoning_content": (
        [{"reasoning_content": "Look "}, {"reasoning_content": "first"}],
        {"reasoning_content": "Look first"},
    ),
    "reasoning": (
        [{"reasoning": "Look "}, {"reasoning": "first", "reasoning_content": ""}],
        {"reasoning": "Look first"},
    ),
    "both names": (
        [{"reasoning": "Look first", "reasoning_content": "Look first"}],
        {"reasoning_content": "Look first"},
    ),
    "opaque": (
        [{"reasoning_text": "Look first"}, {"reasoning_opaque": "sig"}],
        {"reasoning_text": "Look first", "reasoning_opaque": "sig"},
    ),
    "details": (
        [{"reasoning_details": [one]} for one in (detail("Look "), detail("first"), SEALED, detail(signature="sig"))],
        {"reasoning_details": [detail("Look first", signature="sig"), SEALED]},
    ),
    "details and a name": (
        [{"reasoning": "Look first", "reasoning_details": [detail("Look first")]}],
        {"reasoning": "Look first", "reasoning_details": [detail("Look first")]},
    ),
    "snapshots": (
        [{"reasoning_details": [detail(text, format="MiniMax-response-v1")]} for text in ("L", "Look ", "Look first")],
        {"reasoning_details": [detail("Look first", format="MiniMax-response-v1")]},
    ),
    "blocks": (
        [
            *(
                {"reasoning_content": text, "thinking_blocks": [{"type": "thinking", "thinking": text}]}
                for text in ("Look ", "first")
            ),
            {"thinking_blocks": [SIGNED]},
        ],
        {"reasoning_content": "Look first", "thinking_blocks": [SIGNED]},
    ),
    "parts": (
        [{"content": part("Look ")}, {"content": part("first")}],
        {"content": [*part("Look first"), {"type": "text", "text": "Hi"}]},
    ),
    "tags": ([{"content": "<think>Look first</think>"}], {"content": "<think>Look first</think>Hi"}),
}


@pytest.mark.parametrize("habit", THINKING)
def test_reasoning_goes_back_in_the_field_that_it_came_in(habit):
    deltas, fields = THINKING[habit]
    reader = chat(*(chunk(**delta) for delta in deltas), chunk("stop", content="Hi"))
    assert text_in(reader.answer.items, "reasoning") == "Look first"
    assert text_in(reader.answer.items) == "Hi"
    assert sent_back(reader, CHAT) == {"role": "assistant", "content": "Hi", **fields}


def test_a_piece_that_opens_with_the_last_is_no_snapshot():
    reader = chat(*(chunk(reasoning_details=[detail(text)]) for text in ("1", "10")), chunk("stop", content="Hi"))
    assert text_in(reader.answer.items, "reasoning") == "110"


def test_signatures_that_come_late_go_back_in_their_places():
    extra = {"google": {"thought_signature": "sig"}}
    late = chunk(tool_calls=[{"extra_content": extra}]), chunk(reasoning_details=[detail(signature="late")])
    first = chunk(reasoning_details=[detail("Look")]), chunk(content="Hi"), piece(A, "shell", id="x")
    answer = sent_back(chat(*first, *late, piece(B, "shell", id="y"), chunk("stop")), CHAT)
    assert [call.get("extra_content") for call in answer["tool_calls"]] == [extra, None]
    assert answer["content"] == "Hi"
    assert answer["reasoning_details"] == [detail("Look", signature="late")]


def test_claudes_blocks_go_back_unchanged_and_in_place():
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    events = [*thought(0, "Look", "s0"), *block(1, redacted), *said(2, "Hi"), *thought(3, "", "s3"), *used(4, A)]
    events += [*thought(5, "Look", "s5"), *used(6, '{"n": 123456789012345678901234567890}')]
    assert sent_back(claude(*events, reason="tool_use"), CLAUDE)["content"] == [
        {"type": "thinking", "thinking": "Look", "signature": "s0"},
        redacted,
        {"type": "text", "text": "Hi"},
        {"type": "thinking", "thinking": "", "signature": "s3"},
        {"type": "tool_use", "id": "t4", "name": "shell", "input": {"a": 1}},
        {"type": "thinking", "thinking": "Look", "signature": "s5"},
        {"type": "tool_use", "id": "t6", "name": "shell", "input": {"n": 123456789012345678901234567890}},
    ]


def test_a_whole_document_is_taken_for_a_stream():
    calls = [{"id": "", "function": {"name": "one", "arguments": ""}}] * 2
    message = {"content": "Hi", "reasoning": "Look", "tool_calls": calls}
    blocks = [{"type": "thinking", "thinking": "Look", "signature": "s"}, {"type": "text", "text": "Hi"}]
    blocks += [{"type": "tool_use", "id": name, "name": "one", "input": {}} for name in "xy"]
    for to, document in (
        (CHAT, {"choices": [{"message": message, "finish_reason": "stop"}]}),
        (CLAUDE, {"type": "message", "content": blocks, "stop_reason": "tool_use"}),
    ):
        items = read(json_reply(document).chunks, to).answer.items
        assert text_in(items, "reasoning") == "Look"
        assert text_in(items) == "Hi"
        assert calls_in(items) == [("one", {})] * 2


@pytest.mark.parametrize("to", [CHAT, CLAUDE], ids=["chat", "messages"])
@pytest.mark.parametrize("document", [{"error": {"message": "No such model"}}, {"code": 500, "msg": "No such model"}])
def test_an_error_behind_a_200_is_an_error(to, document):
    assert read([json.dumps(document).encode()], to).failure.error.message == "No such model"
