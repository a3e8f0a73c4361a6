"""What models write badly: thinking in tags, calls as text, arguments and patches. And text that only looks so."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relaycore.core.answer.client_stream import as_sse
from tests.answer.forms import forms_of
from tests.answer.streams import (
    BODY,
    RUN,
    called,
    fed,
    frames,
    gist,
    read_with_sdk,
    reader_for,
    said,
    scripted,
    sound,
    thought,
    without_events,
)
from tests.answer.streams import through as through_reader
from tests.build import call, output, user

HABITS = {"writes_in_text": ["thinking", "calls"], "leaks_dsml": True}
ARGUMENTS = {"cmd": 'echo "<b>" 20\n  ls', "yield_time_ms": 500, "tty": True}
JSON = json.dumps(ARGUMENTS)
FORMS = forms_of("run", ARGUMENTS)
HERMES, QWEN = FORMS["Hermes"], FORMS["Qwen, bare"]
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def through(events, profile="generic", **options):
    return through_reader(events, profile, **HABITS | options)


def written(text, size=3, **options):
    """With a size of 0, there are no deltas."""
    events = sound(said(text), size=size or 9999)
    return through(
        events if size else without_events(events, ".delta", "part.added", "text.done", "part.done"), **options
    )


def items_for(text, size=3, **options):
    return gist(read_with_sdk(written(text, size, **options).sent))


def confirmed(text, size):
    """The items that the client gets if the model confirms whatever it is asked about."""
    reader = reader_for("generic", holds_written_calls=True, **HABITS)
    sent = fed(reader, frames(sound(said(text), size=size)))
    return gist(read_with_sdk(as_sse(sent + (reader.settle(True) if reader.proposal else []) + reader.last_event())))


@each_form
def test_a_call_that_is_the_whole_answer_becomes_a_call(form):
    for size in (0, 1, 7, 9999):
        ((name, arguments),) = items_for(f"\n{form}\n", size)
        assert name == "run"
        assert json.loads(arguments) == ARGUMENTS


@each_form
@pytest.mark.parametrize("prose", ["Listing it.\n\n", "例如：", '> "', "```sh\nls\n```\nI use `<tool_call>` now:\n"])
def test_a_call_after_any_prose_is_a_call_only_once_confirmed(form, prose):
    assert items_for(prose + form, 7) == [("message", prose + form)]
    for size in (1, 9999):
        before, (name, _) = confirmed(prose + form, size)
        assert before == ("message", prose)
        assert name == "run"


@each_form
def test_several_blocks_become_calls_in_order(form):
    reader = written(f"{form}\n{form.replace('500', '600')}")
    assert [json.loads(item["arguments"])["yield_time_ms"] for item in reader.answer.items] == [500, 600]
    assert reader.repairs == {"leaked-dsml" if "DSML" in form else "call-in-text": 2}


QUOTATIONS = [
    "{}\nThat is how it looks.",
    "```xml\n{}\n```",
    "```\n{}",
    "````\n```\n{}",
    "~~~\n\n{}",
    "- Step:\n  ```\n\n{}",
    "```\n```python\n\n{}",
    "`{}`",
]


@each_form
def test_a_call_in_a_fence_or_before_more_text_is_not_even_asked_about(form):
    for quotation in QUOTATIONS:
        assert confirmed(text := quotation.format(form), 25) == [("message", text)]


def test_markup_after_another_message_stays_text_with_a_warning():
    reader = through(sound(said("Do not run this."), said(HERMES)))
    assert gist(reader.answer.items)[-1] == ("message", HERMES)
    assert reader.warnings == ["the answer holds the markup of a call, which stays text"]


@pytest.mark.parametrize(
    "text", ['{"name": "run"}', '{"name": "Ada", "arguments": {}}', '[{"id": 1}]', '{"cmd": "ls"}']
)
def test_other_json_is_an_ordinary_answer(text):
    reader = written(text)
    assert gist(reader.answer.items) == [("message", text)]
    assert not reader.warnings


def test_markup_that_cites_a_page_needs_confirming():
    item = said(HERMES)
    item["content"][0]["annotations"] = [{"type": "url_citation", "url": "https://example.com"}]
    assert gist(through(sound(item)).answer.items) == [("message", HERMES)]


def test_json_that_the_client_asked_for_is_no_call():
    body = BODY | {"text": {"format": {"type": "json_object"}}}
    assert items_for(FORMS["JSON"], body=body) == [("message", FORMS["JSON"])]


@each_form
def test_a_call_that_the_model_has_only_read_stays_text(form):
    for shown in (
        [user(f"Repeat: {form}")],
        [user(), call(), output(text=json.dumps({"file": form}, ensure_ascii=False))],
    ):
        assert items_for(form, body=BODY | {"input": shown}) == [("message", form)]


@each_form
def test_markup_that_is_cut_undeclared_or_unwanted_stays_text(form):
    for text in (form[: form.index("500")], form.replace("run", "rm_rf"), f"{form[: form.index('500')]}\n{form}"):
        assert items_for(text) == [("message", text)]
    assert items_for(form, body=BODY | {"tool_choice": "none"}) == [("message", form)]
    assert items_for(form, body=BODY | {"tools": []}) == [("message", form)]
    assert items_for(form, ignore=["call-in-text", "leaked-dsml"]) == [("message", form)]
    assert gist(through(sound(said(form), status="incomplete")).answer.items) == [("message", form)]
    assert through_reader(sound(said(form))).sent == b"".join(frames(sound(said(form))))


def test_a_lost_closer_does_not_swallow_the_next_argument():
    assert items_for(text := QWEN.replace("</parameter>", "", 1)) == [("message", text)]


def test_a_value_that_looks_like_json_stays_a_string_if_the_schema_says_so():
    assert items_for('<function=run><parameter=cmd>["a"]</parameter></function>') == [("run", '{"cmd":"[\\"a\\"]"}')]


def test_markup_before_a_later_word_or_call_stays_text_and_one_that_the_server_read_runs_once():
    for later in (said("So it goes."), called()):
        assert gist(read_with_sdk(through(sound(said(HERMES), later)).sent)) == gist([said(HERMES), later])
    assert gist(read_with_sdk(through(sound(said(HERMES), called(JSON))).sent)) == [("run", JSON)]


def test_a_mention_of_markup_does_not_hold_up_the_text_after_it():
    reader = reader_for("generic", **HABITS)
    chunks = frames(sound(said("Use `<tool_call>` for it, and a[0] < b, and then a good many words."), size=9))
    assert all([reader.feed(chunk) for chunk in chunks][-8:-4])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nPlan a < b.\n</think>\n\nDone.", [("reasoning", "Plan a < b."), ("message", "Done.")]),
        ("\n<thinking>Plan.</thinking>Done, </thinking>.", [("reasoning", "Plan."), ("message", "Done, </thinking>.")]),
        ("<think:0a1b2c3d>Plan.</think:0a1b2c3d>Done.", [("reasoning", "Plan."), ("message", "Done.")]),
        ("[THINK]Plan.[/THINK]Done.", [("reasoning", "Plan."), ("message", "Done.")]),
        ("<think>End at `</think>`.</think>Done.", [("reasoning", "End at `</think>`."), ("message", "Done.")]),
        ("<think>\n\n</think>\n\nDone.", [("message", "Done.")]),
        (
            f"<think>It's \"so.</think>\n{HERMES}",
            [("reasoning", "It's \"so."), ("run", JSON.replace('": ', '":').replace(', "', ',"'))],
        ),
        (f"<think>Maybe\n{HERMES}\n</think>No.", [("reasoning", f"Maybe\n{HERMES}"), ("message", "No.")]),
    ],
)
@pytest.mark.parametrize("size", [0, 1, 5, 9999])
def test_thinking_in_tags_becomes_reasoning(text, expected, size):
    assert items_for(text, size) == expected


@pytest.mark.parametrize("size", [0, 2])
@pytest.mark.parametrize("text", ["Plan.\n</think>\n\nDone.", "Plan.</think:0a1b2c3d>Done."])
def test_thinking_whose_tag_the_template_opened_becomes_reasoning(text, size):
    items = read_with_sdk(written(text, size).sent, deltas_agree=False)
    assert gist(items) == [("reasoning", "Plan."), ("message", "Done.")]


@pytest.mark.parametrize("text", ["It ends in\n</think>\nand goes on.", "Es endet mit </think:0a1b> und so fort."])
def test_a_lone_closing_tag_is_text_if_reasoning_came_apart_or_the_model_has_read_the_tag(text):
    for own in (thought("Plan."), thought("", "Plan.")):
        assert gist(read_with_sdk(through(sound(own, said(text))).sent))[1:] == [("message", text)]
    assert items_for(text, body=BODY | {"input": [user(), call(), output(text=text)]}) == [("message", text)]


@pytest.mark.parametrize(
    "text",
    [
        "Use <think>x</think> tags.",
        "`<think>` opens it.",
        "<thin>x</thin>",
        "```\n</think>\n```\nSo.",
        "<think> is a tag.",
    ],
)
@pytest.mark.parametrize("size", [0, 1, 9999])
def test_an_answer_about_the_tags_keeps_its_text(text, size):
    assert items_for(text, size)[-1] == ("message", text)


def test_thinking_streams_and_alone_is_no_answer():
    reader = reader_for("generic", **HABITS)
    chunks = frames(sound(said("<think>A long thought, which goes on and on.</think>")))
    assert b"reasoning_text.delta" in as_sse(reader.feed(b"".join(chunks[:12])))
    reader.feed(b"".join(chunks[12:]))
    assert reader.failure.kind == "empty"


PIECES = [*HERMES.split("\n"), HERMES, "<think>", "</think>", "<", "<tool", "[", "```", "\n", "a.", " "]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), max_size=8), st.sampled_from([1, 3, 50]))
def test_no_text_is_lost_around_markup_and_deltas_change_nothing(pieces, size):
    text = "".join(pieces)
    items = gist(read_with_sdk(written(text, size).sent, deltas_agree=False))
    kept = "".join(HERMES if name == "run" else told for name, told in items)
    assert kept.count("a.") >= text.count("a.")
    assert [item for item in items if item[0] != "reasoning"] == [
        item for item in items_for(text, 0) if item[0] != "reasoning"
    ]


SCHEMA = {
    "n": {"type": "integer"},
    "ratio": {"type": "number"},
    "names": {"type": "array", "items": {"type": "object", "properties": {"at": {"type": "integer"}}}},
    "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "either": {"type": ["string", "integer"]},
}
TYPED = BODY | {
    "tools": [RUN | {"parameters": RUN["parameters"] | {"properties": RUN["parameters"]["properties"] | SCHEMA}}]
}


def arguments_for(arguments, profile="generic", **options):
    reader = through(sound(called(arguments)), profile, body=TYPED, **options)
    return read_with_sdk(reader.sent, deltas_agree=False)[0]["arguments"], set(reader.repairs)


@pytest.mark.parametrize(
    ("arguments", "meant", "rule"),
    [
        ('{"cmd": "sleep 1.0", "n": 20000.0}', '{"cmd":"sleep 1.0","n":20000}', "type"),
        ('{"yield_time_ms": 1e3, "ratio": 2.50}', '{"yield_time_ms":1000,"ratio":2.50}', "type"),
        ('{"n": "7", "tty": "False", "maybe": "8", "cmd": 5}', '{"n":7,"tty":false,"maybe":8,"cmd":"5"}', "type"),
        ('{"names": "[{\\"at\\": 1.0}]"}', '{"names":[{"at":1}]}', "type"),
        ('{"arguments": {"cmd": "ls"}}', '{"cmd":"ls"}', "type"),
        ("", "{}", "syntax"),
        ('"{\\"cmd\\": \\"ls\\"}"', '{"cmd":"ls"}', "syntax"),
        ('```json\n{"cmd": "ls"}\n```', '{"cmd":"ls"}', "syntax"),
        ('{"cmd": "echo {a,} [b,]",}', '{"cmd":"echo {a,} [b,]"}', "syntax"),
        ('{"cmd": "a\nb"}', '{"cmd":"a\\nb"}', "syntax"),
        ('{}{"cmd": "ls"}{"cmd": "ls"}', '{"cmd":"ls"}', "syntax"),
        ('{"cmd": "ls"}}', '{"cmd":"ls"}', "syntax"),
        ("{'cmd': 'ls', 'tty': True}", '{"cmd":"ls","tty":true}', "syntax"),
    ],
)
@pytest.mark.parametrize("profile", ["openai", "generic"])
def test_arguments_with_one_meaning_are_mended(arguments, meant, rule, profile):
    assert arguments_for(arguments, profile) == (meant, {f"argument-{rule}"})
    assert arguments_for(arguments, profile, ignore=[f"argument-{rule}"])[0] == arguments


@pytest.mark.parametrize(
    "arguments",
    [
        '{"n": 1.5}',
        '{"n": "007"}',
        '{"n": 1e30}',
        '{"ratio": 2.0, "either": "5", "unknown": "6"}',
        '{"tty": "yes", "names": "a"}',
        '{"cmd": ["bash", "-lc", "ls"]}',
        '{"cmd": "true"}',
        '{"cmd": "a", "cmd": "b", "n": 1.0}',
        '{"cmd": "grep \\d"}',
        '{"cmd": "ls"}{"cmd": "pwd"}',
        '{"cmd": "ls"}, "tty": true}',
        "{'cmd': 'echo A', 'cmd': 'echo B'}",
        "{'cmd': 'ls', 'env': {'a': 1, \"a\": 2}}",
        "{'cmd': 'echo 'a' b'}",
        "{'cmd': 'echo ''$HOME'}",
        "{'cmd': 'grep \\b'}",
    ],
)
def test_arguments_in_any_doubt_stay_as_they_are(arguments):
    assert arguments_for(arguments) == (arguments, set())


CHANGE = "*** Update File: a.md\n@@\n *** End Patch ***\n-*** Begin Patch ***\n+```\n"
SOUND_PATCH = f"*** Begin Patch\n{CHANGE}*** End Patch\n"


def patch_for(patch):
    native, lowered = (
        through(sound(scripted(patch, "apply_patch")), "openai"),
        called(json.dumps({"input": patch}), "apply_patch"),
    )
    (item,) = read_with_sdk(native.sent, deltas_agree=False)
    assert gist(read_with_sdk(through(sound(lowered)).sent)) == gist([item])
    return item["input"]


@pytest.mark.parametrize(
    "patch",
    [
        f"*** Begin Patch ***\n{CHANGE}*** End Patch ***",
        f"*** Begin Patch ***\n{CHANGE.replace('a.md', 'a.md ***')}*** End Patch",
        f"***begin patch\n{CHANGE}** End of Patch\n",
        f"*** Begin Patch\n{SOUND_PATCH}*** End Patch",
        f"{CHANGE}*** End Patch",
    ],
)
def test_a_patchs_frame_is_mended_and_its_lines_are_not(patch):
    assert patch_for(patch) == SOUND_PATCH


@pytest.mark.parametrize(
    "patch", [SOUND_PATCH.strip(), f"*** Begin Patch ***\n{CHANGE}", "--- a\n+++ b\n*** End Patch", SOUND_PATCH * 2]
)
def test_a_sound_cut_or_foreign_patch_stays_as_it_is(patch):
    assert patch_for(patch) == patch


def test_a_patch_inside_a_command_is_left_alone():
    arguments = json.dumps({"cmd": f"apply_patch <<'E'\n*** Begin Patch ***\n{CHANGE}*** End Patch ***\nE"})
    assert arguments_for(arguments) == (arguments, set())


@pytest.mark.parametrize(
    "arguments",
    [
        json.dumps({"input": SOUND_PATCH, "workdir": "sub"}),
        json.dumps({"patch": SOUND_PATCH, "dry_run": True}),
        json.dumps({"command": ["apply_patch", SOUND_PATCH], "workdir": "sub"}),
        '{"input": "A", "input": "B"}',
    ],
)
def test_a_custom_tools_second_argument_is_not_dropped(arguments):
    assert gist(through(sound(called(arguments, "apply_patch"))).answer.items) == [("apply_patch", arguments)]


def test_a_patch_is_taken_out_of_a_command_array():
    array = {"command": ["apply_patch", SOUND_PATCH]}
    for item in (
        called(json.dumps(array), "apply_patch"),
        said(json.dumps(array)),
        said(forms_of("shell", array)["JSON"]),
    ):
        assert gist(through(sound(item)).answer.items) == [("apply_patch", SOUND_PATCH)]
