"""Streams written by DeepSeek's own stream writer, restored, then read by the `openai` SDK."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relaycore.core.answer.client_stream import as_sse
from relaycore.core.wire.ciphertext import open_envelope
from relaycore.sim import DeepSeek, Request, Say, ScriptedCall
from relaycore.sim.deepseek import dsml
from tests.answer.streams import fed, read_with_sdk, reader_for, through
from tests.build import CODE_MODE, FLASH, capture, for_deepseek, user
from tests.harness import events_of

SEARCH = {"type": "tool_search", "execution": "client", "description": "Find.", "parameters": {"type": "object"}}
BODY = {"model": FLASH, "stream": True, "tools": [SEARCH], "input": [CODE_MODE, user()]}
SCRIPT = 'text("鹈鹕 <b>\\n")\n'
BUSY = Say(
    "Hi <b> 鹈鹕",
    [
        ScriptedCall("functions_exec", SCRIPT),
        ScriptedCall("functions_wait", {"ms": 1}),
        ScriptedCall("tool_search", {"q": "x"}),
    ],
)


def upstream_frames(say, body=BODY):
    return DeepSeek(lambda _: say)(Request(for_deepseek(body).body)).chunks


def restored(chunks, body=BODY, recover=True):
    return through(chunks, "deepseek", body, recovers_dsml=recover).sent


def essentials(items):
    fields = ("type", "namespace", "name", "input", "arguments")
    return [tuple(item[name] for name in fields if name in item) for item in items if "call_id" in item]


@pytest.mark.parametrize("text_last", [False, True])
def test_calls_get_their_names_back(text_last):
    items = read_with_sdk(restored(upstream_frames(Say(BUSY.text, BUSY.calls, text_last=text_last))))
    assert essentials(items) == [
        ("custom_tool_call", "functions", "exec", SCRIPT),
        ("function_call", "functions", "wait", '{"ms": 1}'),
        ("tool_search_call", {"q": "x"}),
    ]
    assert next(item for item in items if item["type"] == "custom_tool_call")["id"].startswith("ctc_")


def test_a_whole_response_is_restored_like_a_stream():
    frames = upstream_frames(BUSY)
    document = json.dumps(events_of(frames[-1].decode())[0]["response"]).encode()
    assert json.loads(through([document], "deepseek", BODY).document())["output"] == read_with_sdk(restored(frames))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_chunks_may_be_cut_at_any_byte(newline):
    data = b"".join(upstream_frames(BUSY)).replace(b"\n", newline)
    assert restored([data[index : index + 1] for index in range(len(data))]) == restored([data])


def test_text_passes_at_once_and_untouched():
    frames = [*upstream_frames(Say("A long answer, with <b>markup</b> in it. " * 3))]
    frames.insert(5, b'event: new\ndata: {"type": "new"}\n\n')
    reader = reader_for("deepseek", BODY)
    sent = [as_sse(reader.feed(frame)) for frame in frames]
    assert b"".join(sent).endswith(b"".join(frames[2:-1]))
    assert all(out.endswith(frame) for out, frame in zip(sent, frames, strict=True) if b".delta" in frame)


@pytest.mark.parametrize(
    ("made", "name", "expected"),
    [
        (ScriptedCall("exec", "1"), "exec", "1"),
        (ScriptedCall("functions.exec", {"code": "1"}), "exec", "1"),
        (ScriptedCall("Functions__exec", {"arguments": {"input": "1"}}), "exec", "1"),
        (ScriptedCall("functions_exec", {"js": "```js\n1\n```"}), "exec", "1"),
        (ScriptedCall("functions_exec", {"a": "1", "b": "2"}), "exec", '{"a": "1", "b": "2"}'),
        (ScriptedCall("apply_patch", {"patch": "*** Begin Patch"}), "apply_patch", "*** Begin Patch"),
    ],
)
def test_near_misses_are_accepted(made, name, expected):
    item = read_with_sdk(restored(upstream_frames(Say(calls=[made]))))[-1]
    assert item["type"] == "custom_tool_call"
    assert item["name"] == name
    assert item["input"] == expected


def test_a_plain_task_is_marked_as_not_encrypted():
    body = capture("lite_first")["body"]
    say = Say(calls=[ScriptedCall("collaboration_spawn_agent", {"message": "go"})])
    assert read_with_sdk(restored(upstream_frames(say, body), body))[-1]["encrypted_function_args"] == []


LEAK = dsml([ScriptedCall("functions_exec", SCRIPT), ScriptedCall("functions_wait", {"ms": 1})])


def leaking(text):
    """With no tools declared, the vendor's writer leaves markup in the text."""
    return upstream_frames(Say(text), {"model": FLASH, "stream": True, "input": "hi"})


@pytest.mark.parametrize(
    "leak",
    [
        LEAK,
        dsml([ScriptedCall("exec", SCRIPT), ScriptedCall("wait", {"ms": 1})], pro=True),
        LEAK.replace("｜", "|"),
        LEAK.replace("｜", "｜｜"),
    ],
)
@pytest.mark.parametrize("prose", ["", "Running it.\n\n", "```\ncode\n```\n"])
def test_a_confirmed_leak_becomes_calls(prose, leak):
    reader = reader_for("deepseek", BODY, holds_written_calls=True)
    text = as_sse(fed(reader, leaking(prose + leak)) + reader.settle(True) + reader.last_event())
    items = read_with_sdk(text)
    assert [call[2:] for call in essentials(items)] == [("exec", SCRIPT), ("wait", '{"ms":1}')]
    assert "".join(item["content"][0]["text"] for item in items if item["type"] == "message") == prose
    assert b"DSML" not in text


@pytest.mark.parametrize(
    ("text", "recover"),
    [
        (LEAK, False),
        (f"Do not run this\n{LEAK}", True),
        (LEAK + "\nThat is how it looks.", True),
        (f"```\n{LEAK}", True),
        (f"````\n```\n{LEAK}", True),
        (LEAK[:-9], True),
        (LEAK.replace("functions_wait", "rm_rf"), True),
        (LEAK.replace("</｜DSML｜ parameter>", "", 1), True),
        (LEAK.replace('false">1', 'false">one'), True),
    ],
)
def test_any_other_markup_stays_text_with_a_warning(text, recover):
    reader = through(leaking(text), "deepseek", BODY, recovers_dsml=recover)
    items = read_with_sdk(reader.sent)
    assert [item["content"][0]["text"] for item in items[1:]] == [text]
    assert reader.warnings


@given(
    st.lists(st.sampled_from([*LEAK.split("\n"), LEAK, "<", "<｜", "|", "```", "\n", "a", " "]), min_size=1, max_size=8)
)
def test_no_text_is_lost_around_markup(pieces):
    text = "a" + "".join(pieces) + "\n" * (len(pieces) % 2)
    frames = leaking(text)
    written = events_of(frames[-1].decode())[0]["response"]["output"][1]["content"][0]["text"]
    reader = reader_for("deepseek", BODY, holds_written_calls=True)
    sent = fed(reader, frames) + (reader.settle(True) if reader.proposal else [])
    _, message, *calls = read_with_sdk(as_sse(sent + reader.last_event()))
    kept = message["content"][0]["text"]
    assert written.startswith(kept + "<｜DSML｜ calls>") if calls else kept == written


def test_a_compaction_is_exactly_one_item():
    body = capture("compact_remote_trigger")["body"]
    (item,) = read_with_sdk(restored(upstream_frames(Say("We ran echo."), body), body))
    assert item["type"] == "compaction"
    assert open_envelope(item["encrypted_content"]) == "We ran echo."


@pytest.mark.parametrize("name", ["compact_remote_trigger", "compact_local_request"])
def test_an_empty_summary_is_an_error_rather_than_a_lost_thread(name):
    body = capture(name)["body"]
    last = events_of(restored(upstream_frames(Say(LEAK), body), body).decode())[-1]
    assert last["type"] == "response.failed"
    assert "no summary" in last["response"]["error"]["message"]


FRAMES = upstream_frames(BUSY)


@given(st.integers(0, len(b"".join(FRAMES)) - 4))
def test_a_stream_cut_anywhere_fails(cut):
    assert events_of(restored([b"".join(FRAMES)[:cut]]).decode())[-1]["type"] == "response.failed"
