"""What models write badly: thinking in tags, calls as text, arguments and patches. And text that only looks so."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relaycore.sim import Call
from relaycore.sim.deepseek import dsml
from tests.answer.streams import (
    BODY,
    RUN,
    called,
    frames,
    gist,
    read_with_sdk,
    reader_for,
    said,
    scripted,
    sound,
    without_events,
)
from tests.answer.streams import through as through_reader
from tests.build import call, output, user

HABITS = {"writes_in_text": ["thinking", "calls"], "leaks_dsml": True}
ARGUMENTS = {"cmd": 'echo "<b>" 20\n  ls', "yield_time_ms": 500, "tty": True}
JSON = json.dumps(ARGUMENTS)
_XML = {name: value if isinstance(value, str) else json.dumps(value) for name, value in ARGUMENTS.items()}


def each_argument(template):
    return "".join(template.format(*pair) for pair in _XML.items())


QWEN = "<function=run>\n" + each_argument("<parameter={}>\n{}\n</parameter>\n") + "</function>"
INVOKE = '<invoke name="run">\n' + each_argument('<parameter name="{}">{}</parameter>\n') + "</invoke>"
HERMES = f'<tool_call>\n{{"name": "run", "arguments": {JSON}}}\n</tool_call>'
FORMS = {
    "Hermes": HERMES,
    "Qwen": f"<tool_call>\n{QWEN}\n</tool_call>",
    "Qwen, bare": QWEN,
    "Llama": f"<function=run>{JSON}</function>",
    "GLM": "<tool_call>run\n" + each_argument("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n") + "</tool_call>",
    "MiniMax": f"<minimax:tool_call>\n{INVOKE}\n</minimax:tool_call>",
    "Kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.run:0<|tool_call_argument_begin|>"
    f"{JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "DeepSeek V3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>run\n```json\n{JSON}\n```"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DeepSeek V3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>run<｜tool▁sep｜>{JSON}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "Mistral": f"[TOOL_CALLS]run[ARGS]{JSON}",
    "Mistral, list": f'[TOOL_CALLS][{{"name": "run", "arguments": {JSON}}}]',
    "Harmony": f"<|channel|>commentary to=functions.run <|constrain|>json<|message|>{JSON}<|call|>",
    "DSML": dsml([Call("run", ARGUMENTS)]),
}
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


@each_form
@pytest.mark.parametrize("prose", ["", "Listing it.\n\n", "Listing it.", "```sh\nls\n```\nI use `<tool_call>` now:\n"])
def test_a_call_written_as_text_becomes_a_call(form, prose):
    for size in (0, 1, 7, 9999):
        *before, (name, arguments) = items_for(prose + form + "\n", size)
        assert (before, name, json.loads(arguments)) == ([("message", prose)] if prose else [], "run", ARGUMENTS)


@each_form
def test_several_blocks_become_calls_in_order(form):
    reader = written(f"{form}\n{form.replace('500', '600')}")
    assert [json.loads(item["arguments"])["yield_time_ms"] for item in reader.answer.items] == [500, 600]
    assert reader.mends == {"leaked-dsml" if "DSML" in form else "call-in-text": 2}


QUOTATIONS = [
    "{}\nThat is how it looks.",
    "```xml\n{}\n```",
    "```\n{}",
    "````\n```\n{}",
    "~~~\n\n{}",
    "- Step:\n  ```\n\n{}",
    "```\n```python\n\n{}",
    "`{}`",
    "Write ``{}",
    "> {}",
    "> He wrote:\n{}",
    "Here:\n\n    {}",
    "1. {}",
    'It printed "{}',
    "It printed “\n{}",
    "It printed '{}",
    "The model may send {}",
    "<pre>\n\n{}",
    "<!--\n\n{}",
    "Well. <think>\n\n{}",
    "{0}\nAnd then.\n{0}",
]


@each_form
def test_a_quoted_call_stays_text(form):
    for quotation in QUOTATIONS:
        for size in (0, 5):
            assert items_for(text := quotation.format(form), size) == [("message", text)]


@pytest.mark.parametrize(
    "words",
    ["For example:", "A call looks like this:", "I would send:", "Do not run this.", "The file contains:", "例如："],
)
def test_a_call_that_is_announced_as_an_example_stays_text_with_a_warning(words):
    reader = written(text := f"{words}\n\n{HERMES}")
    assert (gist(reader.answer.items), reader.warnings) == (
        [("message", text)],
        ["the answer holds the markup of a call, which stays text"],
    )


@pytest.mark.parametrize(
    "words",
    [
        "Let me see what the file contains:",
        "I would like to check the syntax.",
        "That did not work.",
        "It looks like the examples folder is missing, so I will look.",
        "For example, a file may be missing. Checking:",
    ],
)
def test_ordinary_words_before_a_call_do_not_stop_it(words):
    assert [name for name, _ in items_for(f"{words}\n\n{HERMES}")] == ["message", "run"]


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
def test_thinking_whose_tag_the_template_opened_becomes_reasoning(size):
    items = read_with_sdk(written("Plan.\n</think>\n\nDone.", size).sent, deltas_agree=False)
    assert gist(items) == [("reasoning", "Plan."), ("message", "Done.")]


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
    assert b"reasoning_text.delta" in reader.feed(b"".join(chunks[:12]))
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
    return read_with_sdk(reader.sent, deltas_agree=False)[0]["arguments"], set(reader.mends)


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
