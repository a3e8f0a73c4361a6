"""Single faults of a stream, and what the client gets for each."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relaycore.core.answer.client_stream import ClientStream, as_sse
from relaycore.core.answer.outcome import FULL_CONTEXT_TOKENS
from relaycore.core.repair.examples import PIXEL
from relaycore.core.wire import sse
from relaycore.core.wire.errors import ApiError
from tests.answer.streams import (
    BODY,
    called,
    frames,
    gist,
    read_with_sdk,
    reader_for,
    said,
    scripted,
    sound,
    thought,
    through,
    without_events,
)
from tests.build import user
from tests.harness import events_of
from tests.strategies import json_values

ITEMS = [thought("Look first."), said("On it, at once."), called()]
EVENTS = sound(*ITEMS)
DONE = b"data: [DONE]\n\n"


def items_of(reader):
    return gist(read_with_sdk(reader.sent))


def types_in(sent):
    return [event["type"].removeprefix("response.") for event in events_of(sent.decode())]


def test_everything_after_the_first_word_passes_at_once():
    reader, chunks = reader_for(), frames(EVENTS)
    sent = [as_sse(reader.feed(chunk)) for chunk in chunks]
    assert sent == [b""] * 4 + [b"".join(chunks[:5]), *chunks[5:-1], b""]
    assert reader.is_over is True
    assert reader.feed(b"data: {broken\n\n") == []
    assert as_sse(reader.last_event()) == chunks[-1]
    assert reader.model == "m-1"
    assert reader.answer.id == "resp_1"
    assert reader.answer.tokens() == (9, 0, 3)


def test_calls_that_interleave_and_close_in_reverse_pass_byte_for_byte():
    events = sound(called(), called('{"cmd": "pwd"}'))
    first, second = ([event for event in events if event.get("output_index") == index] for index in (0, 1))
    mixed = [*events[:2], *first[:2], *second, *first[2:], events[-1]]
    chunks = frames(event | {"sequence_number": number} for number, event in enumerate(mixed))
    assert through(chunks).sent == b"".join(chunks)


@pytest.mark.parametrize("deltas", [["*", "**", "***"], ["a", "ab", "abc", "abcd", "!"], ["ha", "ha", "ha", "ha"]])
@pytest.mark.parametrize("numbered", [True, False])
def test_deltas_that_only_look_repeated_pass_byte_for_byte(deltas, numbered):
    events = sound(said("".join(deltas)), size=99)
    events[4:5] = [events[4] | {"delta": delta} for delta in deltas]
    events = [event | {"sequence_number": at if numbered else None} for at, event in enumerate(events)]
    chunks = frames({key: value for key, value in event.items() if value is not None} for event in events)
    assert through(chunks).sent == b"".join(chunks)


def test_cumulative_and_doubled_deltas_are_shown_once():
    text = "A text that is long enough to leave no doubt, and more."
    events = without_events(sound(said(text), size=6), ".done")
    events[-1]["response"]["output"] = []
    assert items_of(through([event for event in events for _ in range(2)])) == [("message", text)]
    for count, event in enumerate([event for event in events if "delta" in event], 1):
        event["delta"] = text[: count * 6]
    assert items_of(through(events)) == [("message", text)]


def test_half_a_character_waits_for_its_other_half():
    events = sound(said("a🦩b"), size=99)
    events[4:5] = [events[4] | {"delta": half, "sequence_number": None} for half in ("a\ud83e", "\udda9b")]
    assert items_of(through([f"data: {json.dumps(event)}\n\n".encode() for event in events])) == [("message", "a🦩b")]


def test_bytes_that_are_no_text_never_reach_a_call():
    data = b"".join(frames(sound(called('{"cmd": "rm é"}'), size=99))).replace("é".encode(), b"\xe9")
    assert through([data]).failure.kind == "broken"
    assert items_of(through([data])) == []


def test_a_large_integer_in_arguments_as_an_object_keeps_its_digits():
    item = called({"cmd": "x", "n": 10**25 + 1})
    reader = through([{"type": "response.completed", "response": {"output": [item]}}])
    assert json.loads(reader.answer.items[0]["arguments"]) == item["arguments"]


def test_what_only_the_final_output_has_of_a_closed_message_is_not_lost():
    events = sound(said("Half"))
    events[-1]["response"]["output"][0]["content"][0]["text"] = "Half, and the rest."
    assert items_of(through(events)) == [("message", "Half"), ("message", ", and the rest.")]


def test_two_calls_with_one_id_get_one_each():
    items = read_with_sdk(through(sound(called() | {"call_id": "c"}, called('{"cmd": "pwd"}') | {"call_id": "c"})).sent)
    assert len({item["call_id"] for item in items}) == 2


def test_the_same_call_made_twice_stays_two_calls():
    events = without_events(sound(called(), called()), ".added", ".delta")
    assert items_of(through([event | {"output_index": 0} for event in events])) == gist([called(), called()])


def test_a_stream_that_is_sent_twice_runs_nothing_twice():
    assert items_of(through([*EVENTS[:-1], *EVENTS])) == gist(ITEMS)


def test_done_completes_only_a_stream_whose_items_are_closed():
    whole = through([*frames(EVENTS[:-1]), DONE])
    assert items_of(whole) == gist(ITEMS)
    assert whole.answer.ending == "completed"
    assert "missing-ending" in whole.repairs
    for chunks in (frames(EVENTS[:-1]), [*frames(EVENTS[:-2]), DONE], [*frames(EVENTS[:12]), DONE], [DONE], []):
        assert through(chunks).failure.kind == "cut"


@pytest.mark.parametrize("call", [called('{"cmd": "rm -rf /tmp/x'), called('{"cmd": "ls"'), called('{"cmd": ["a"}')])
@pytest.mark.parametrize("closed", [True, False])
def test_a_call_with_unfinished_arguments_is_never_released(call, closed):
    events = sound(said("On it."), call, called())
    reader = through(events if closed else without_events(events, "arguments.done", "item.done"))
    assert items_of(reader) == [("message", "On it.")]
    assert reader.failure.kind == "cut"
    assert "unfinished call of run" in reader.failure.error.message


@pytest.mark.parametrize("call", [called('{"cmd": "l'), scripted("rm(dir + '/tm")])
def test_a_call_that_the_token_limit_cut_is_left_out(call):
    reader = through(sound(said("On it."), call | {"status": "incomplete"}, status="incomplete"))
    assert items_of(reader) == [("message", "On it.")]
    assert reader.answer.ending == "incomplete"
    assert reader.failure is None
    assert reader.warnings == [f"an unfinished call of {call['name']} was left out"]


def test_a_call_that_lost_a_delta_and_has_no_other_telling_is_not_released():
    events = without_events(sound(called('{"cmd": "rm -r build/tmp"}')), ".done")
    events[-1]["response"]["output"] = []
    assert items_of(through(events)) == [("run", '{"cmd": "rm -r build/tmp"}')]
    del events[8]
    assert items_of(through(events)) == []
    assert through(events).failure.kind == "cut"


def test_a_placeholder_does_not_stand_in_for_cut_arguments():
    events = without_events(sound(called('{"cmd": "l')), ".done")
    events[2]["item"]["arguments"], events[-1]["response"]["output"] = "{}", []
    assert items_of(through(events)) == []


def test_arguments_that_are_finished_but_wrong_go_to_the_client_which_tells_the_model():
    assert items_of(through(sound(called('{"cmd": ls}')))) == [("run", '{"cmd": ls}')]
    assert items_of(through(sound(called(name="")))) == [("", '{"cmd": "ls"}')]


@pytest.mark.parametrize("items", [[], [said("")], [said("\n\n")], [thought(""), said(" ")]])
def test_an_empty_answer_hands_out_nothing_so_it_can_be_asked_again(items):
    reader = reader_for("generic", ledger=(ledger := ClientStream(BODY, "turn", 1)))
    assert reader.feed(b"".join(frames(sound(*items)))) == []
    assert reader.failure.kind == "empty"
    assert not ledger.has_output
    assert items_of(through(EVENTS, "generic", ledger=ledger)) == gist(ITEMS)


def test_gpt_may_end_a_turn_with_an_empty_message_but_not_with_reasoning():
    assert through(sound(said(""))).sent == b"".join(frames(sound(said(""))))
    assert through(sound(thought("Hm."))).failure.kind == "empty"


def test_a_program_that_does_not_stream_gets_openais_empty_answer():
    document, body = json.dumps(sound()[-1]["response"]).encode(), BODY | {"stream": False}
    assert through([document], body=body).failure is None
    assert through([document], body=body).document() == document
    assert through([document], "generic", body).failure.kind == through([document]).failure.kind == "empty"


OVERLOADED = {"code": "overloaded", "message": "Too busy."}


@pytest.mark.parametrize(
    "chunks",
    [
        frames([*EVENTS[:2], {"type": "error", **OVERLOADED}]),
        frames([*EVENTS[:2], {"type": "response.failed", "response": {"id": "resp_1", "error": OVERLOADED}}]),
        frames([{"type": "response.completed", "response": {"status": "failed", "error": OVERLOADED}}]),
        frames([{"type": "response.error", "error": OVERLOADED}]),
        [b"event: error\ndata: %b\n\n" % json.dumps({"type": "server_error", **OVERLOADED}).encode()],
        [b"data: %b\n\n" % json.dumps({"error": OVERLOADED}).encode()],
        [json.dumps({"error": OVERLOADED}, indent=1).encode()],
        [json.dumps(OVERLOADED).encode()],
    ],
)
def test_an_error_inside_a_200_is_reported_as_the_upstreams_own(chunks):
    reader = through(chunks)
    assert reader.failure.kind == "reported"
    assert reader.failure.error[:2] == (*OVERLOADED.values(),)
    assert items_of(reader) == []
    assert events_of(reader.sent.decode())[-1]["response"]["error"] == OVERLOADED


@pytest.mark.parametrize("body", [b"<html>\n<h1>Sign in</h1>", b'{"choices": "Sign in"}', b"data: Sign in\n\n"])
def test_a_200_that_is_no_response_is_quoted(body):
    failure = through([body]).failure
    assert failure.kind == "broken"
    assert "Sign in" in failure.error.message


def test_an_oversized_event_fails_the_stream(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 1000)
    assert "larger than the limit" in through([b"data: " + b"x" * 600, b"x" * 600]).failure.error.message


@given(
    st.integers(0, len(EVENTS) - 1),
    st.sampled_from(
        ["type", "item", "response", "delta", "output_index", "part", "item_id", "sequence_number", "text"]
    ),
    json_values,
    st.sampled_from(["openai", "generic"]),
)
def test_any_value_in_any_field_leaves_exactly_one_ending(index, field, value, profile):
    events = [*EVENTS[:index], EVENTS[index] | {field: value}, *EVENTS[index + 1 :]]
    types = types_in(through([f"data: {json.dumps(event)}\n\n".encode() for event in events], profile).sent)
    assert types[0] == "created"
    assert types[-1] in ("completed", "failed")
    assert types.count("completed") + types.count("failed") == 1


@pytest.mark.parametrize("indent", [None, 2])
def test_a_document_streams_and_keeps_its_own_bytes(indent):
    document = json.dumps(EVENTS[-1]["response"], indent=indent).encode()
    reader = through([b"\n\n", document[:50], document[50:]])
    assert items_of(reader) == gist(ITEMS)
    assert reader.document() == document
    assert reader.repairs == {}
    assert gist(json.loads(through(EVENTS).document())["output"]) == gist(ITEMS)


def test_a_background_response_has_no_ending_yet():
    document = json.dumps({"id": "resp_1", "status": "queued", "background": True, "output": []}).encode()
    reader = through([document])
    assert types_in(reader.sent) == ["created"]
    assert reader.failure is None
    assert reader.document() == document
    assert through([document.replace(b"true", b"false")]).failure.kind == "cut"


@pytest.mark.parametrize("usage", [None, {}, {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}])
def test_missing_usage_is_estimated_without_the_bytes_of_images(usage):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL[:-4]}" + "A" * 400_000}
    body = BODY | {"input": [user("word " * 8000), {"type": "message", "role": "user", "content": [image]}]}
    reader = through([*EVENTS[:-1], EVENTS[-1] | {"response": EVENTS[-1]["response"] | {"usage": usage}}], body=body)
    told = events_of(reader.sent.decode())[-1]["response"]["usage"]
    assert 11_000 < told["input_tokens"] < told["total_tokens"] < 12_000
    assert reader.answer.is_estimated is True
    assert reader.repairs == {"estimated-usage": 1}


def test_usage_in_the_terms_of_chat_is_read():
    ending = {"type": "response.completed", "response": {"usage": {"prompt_tokens": "70", "completion_tokens": 5.0}}}
    answer = through([*EVENTS[:-1], ending]).answer
    assert answer.tokens() == (70, 0, 5)
    assert answer.response["usage"]["total_tokens"] == 75
    assert answer.is_estimated is False


@pytest.mark.parametrize(("compaction_threshold", "total"), [(9, FULL_CONTEXT_TOKENS), (10, 12)])
def test_the_client_is_told_when_the_context_is_full(compaction_threshold, total):
    sent = through(EVENTS, compaction_threshold=compaction_threshold).sent
    assert events_of(sent.decode())[-1]["response"]["usage"]["total_tokens"] == total


@pytest.mark.parametrize("fed", range(len(EVENTS)))
def test_a_keep_alive_is_valid_at_any_moment(fed):
    reader, chunks = reader_for(ledger=(ledger := ClientStream(BODY, "turn", 1))), frames(EVENTS)
    sent = reader.feed(b"".join(chunks[:fed])) + (kept := ledger.keep_alive() + ledger.keep_alive())
    sent += reader.feed(b"".join(chunks[fed:])) + reader.last_event()
    assert gist(read_with_sdk(as_sse(sent))) == gist(ITEMS)
    assert types_in(as_sse(kept))[-1] == "in_progress"
    assert reader.has_upstream_id == (fed > 0)


def test_a_second_attempt_continues_the_response_that_the_first_opened():
    ledger = ClientStream(BODY, "turn", 1)
    reader_for(ledger=ledger).feed(b"".join(frames(EVENTS[:4])).replace(b"resp_1", b"resp_first"))
    opening, second = as_sse(ledger.keep_alive()), through(EVENTS, ledger=ledger)
    assert gist(read_with_sdk(opening + second.sent)) == gist(ITEMS)
    assert second.answer.id == "resp_first"
    assert second.has_upstream_id is False


def test_a_failure_before_any_event_is_a_valid_stream():
    sent = as_sse(ClientStream(BODY, "turn", 1).fail(ApiError("server_error", "No.")))
    assert read_with_sdk(sent) == []
    assert types_in(sent) == ["created", "failed"]


def test_a_notice_goes_before_the_answer_and_is_no_part_of_it():
    ledger = ClientStream(BODY, "turn", 1)
    untold = ["Mind this."]
    ledger.take_notices = lambda: [untold.pop() for _ in untold]
    reader_for("generic", ledger=ledger).feed(b"".join(frames(sound())))
    assert untold
    reader = through(EVENTS, ledger=ledger)
    events = events_of(reader.sent.decode())
    closed = [(event["output_index"], event["item"]["id"][:9]) for event in events if "item.done" in event["type"]]
    assert closed == [(0, "msg_relay"), (1, "id_0"), (2, "id_1"), (3, "id_2")]
    assert {event["output_index"] for event in events if event.get("item_id") == "id_1"} == {2}
    assert gist(events[-1]["response"]["output"]) == gist(ITEMS)


def test_a_mend_that_the_profile_ignores_is_not_made():
    reader = through(without_events(EVENTS, "item.done"), ignore=["missing-event"])
    assert "missing-event, which the profile ignores" in reader.failure.error.message
    bare = {"type": "response.completed", "response": {"id": "resp_1", "status": "completed", "output": []}}
    chunks = frames([*EVENTS[:-1], bare])
    assert through(chunks, ignore=["final-output", "estimated-usage"]).sent == b"".join(chunks)


def test_a_call_that_changes_its_type_runs_once():
    opened, closed = sound(called('{"input": "1"}', "exec")), sound(scripted("1"))
    assert gist(through([*opened[:-2], closed[-2], opened[-1]]).answer.items) == [("exec", "1")]


def test_deltas_of_the_wrong_kind_of_call_go_to_their_item():
    events = without_events(sound(scripted("text(1 + 1)")), ".done")
    events[-1]["response"]["output"] = []
    renamed = b"".join(frames(events)).replace(b"custom_tool_call_input", b"function_call_arguments")
    assert items_of(through([renamed])) == [("exec", "text(1 + 1)")]


def test_a_search_that_was_only_opened_is_not_run():
    search = {"type": "tool_search_call", "id": "tsc_1", "call_id": "c", "execution": "client", "arguments": {}}
    reader = through([EVENTS[2] | {"item": search}, {"type": "response.completed", "response": {}}])
    assert items_of(reader) == []
    assert reader.failure.kind == "cut"


@pytest.mark.parametrize("at", [0, 2, -2, -1])
def test_json_too_deep_to_write_fails_the_stream(at):
    events = json.loads(json.dumps(EVENTS))
    (events[at].get("item") or events[at]["response"])["deep"] = json.loads("[" * 300 + "]" * 300)
    assert through(events, "generic").failure.kind == "broken"


@pytest.mark.parametrize("profile", ["openai", "generic"])
@pytest.mark.parametrize("depth", range(249, 254))
def test_an_item_near_the_limit_of_depth_fails_or_can_be_written(profile, depth):
    events = json.loads(json.dumps(EVENTS))
    events[-2]["item"]["deep"] = json.loads("[" * depth + "]" * depth)
    reader = through(events, profile)
    assert reader.failure or reader.document()


@pytest.mark.parametrize("phase", ["commentary", "partial_answer", "final_answer"])
def test_a_phase_that_codex_knows_is_kept(phase):
    (item,) = through(frames(sound(said("Done.") | {"phase": phase}))).answer.items
    assert item["phase"] == phase
