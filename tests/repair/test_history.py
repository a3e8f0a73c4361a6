import json

import pytest

from relaycore.core.repair import repair
from relaycore.core.repair.compaction import TRANSCRIPT
from relaycore.core.wire.ciphertext import make_envelope
from relaycore.sim.script import Rejection
from tests.build import (
    FLASH,
    PRO,
    call,
    capture,
    for_deepseek,
    history,
    message,
    output,
    prompt_of,
    reasoning,
    request,
    row_of,
    rules_of,
    target_for,
    user,
)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("U R C1 A O1", "U R A C1 O1"),
        ("U R C1 A C2 A O2 O1", "U R A A C1 C2 O2 O1"),
        ("U R C1 D C2 O1 D O2", "U R C1 C2 O1 O2 D D"),
        ("U R C1 C2 O1 A O2", "U R C1 C2 O1 O2 ph A"),
        ("U R C1 R A C2 O1 O2", "U R C1 O1 R A C2 O2"),
        ("U R C1 U A O1", "U R C1 ?1 U A U"),
        ("U R C1 O1 C2 O2", "U R C1 O1 ph C2 O2"),
        ("U A C1 O1 U R A", "U ph A C1 O1 U R A"),
        ("U R C1 O1 A U", "U R C1 O1 ph A U"),
        ("U A R C1 O1", "U ph A R C1 O1"),
        ("U R D C1 O1", "U R C1 O1 D"),
        ("U A", "U ph A"),
        ("U R C1 C2 O2", "U R C1 C2 O2 ?1"),
        ("U O1", "U U"),
        ("U R C1 O1 O1", "U R C1 O1"),
        ("U R C1 O1 R A O1", "U R C1 O1 R A U"),
        ("U R C1 O1 R C1 O1", "U R C1 O1 R C1_1 O1_1"),
    ],
)
def test_a_rejected_history_is_rearranged(given, expected):
    with pytest.raises(Rejection):
        prompt_of(request(given))
    repaired = for_deepseek(request(given)).body
    assert row_of(repaired["input"]) == expected
    prompt = prompt_of(repaired)
    assert all(prompt.count(f"<text {index}>") == 1 for index, word in enumerate(given.split()) if word[0] != "C")


@pytest.mark.parametrize(
    "row", ["U A U", "U R A C1 C2 O2 O1", "U R C1 O1 R C2 O2 R A U", "U C_ET_1 O_ET_1", "D U R R A D U"]
)
def test_a_sound_history_is_left_alone(row):
    repaired = for_deepseek(request(row))
    assert repaired.body == request(row)
    assert repaired.changes == []


def test_moved_items_are_the_same_items():
    items = [{**item, "id": f"id_{index}"} for index, item in enumerate(history("U R C1 A O1"))]
    repaired = for_deepseek(request(items))
    assert repaired.body["input"] == [items[index] for index in (0, 1, 3, 2, 4)]
    assert [(change.rule.name, change.position) for change in repaired.changes] == [("late-preamble", 3)]


@pytest.mark.parametrize("fields", [{"tools": []}, {"reasoning": {"effort": "none"}}])
def test_no_placeholder_where_none_is_needed(fields):
    assert row_of(for_deepseek(request("U A", **fields)).body["input"]) == "U A"


def test_foreign_reasoning_comes_from_its_text_else_its_summary():
    summary = [{"type": "summary_text", "text": "in brief"}]
    sealed = {"type": "reasoning", "summary": summary, "encrypted_content": "gAAAAAx"}
    items = [user(), sealed, call(), output(), reasoning("in full", summary=summary), call("c2"), output("c2")]
    repaired = for_deepseek(request(items)).body
    prompt = prompt_of(repaired)
    assert prompt.count("<think>in brief</think>") == 1
    assert prompt.count("in brief") == 1
    assert prompt.count("in full") == 1
    assert "gAAAAA" not in json.dumps(repaired)


def test_repeated_reasoning_goes_back_once():
    assert (
        prompt_of(for_deepseek(request([user(), reasoning("hm"), reasoning("hm"), call(), output()])).body).count("hm<")
        == 1
    )


def test_a_late_system_message_keeps_the_cache_on_pro():
    earlier = [message("system", "be kind"), *history("U R A")[:1]]
    later = [*earlier, reasoning(), message("assistant", "ok"), message("system", "be brief"), user()]
    assert not prompt_of(request(later, PRO)).startswith(prompt_of(request(earlier, PRO)))
    assert prompt_of(for_deepseek(request(later), PRO).body).startswith(prompt_of(request(earlier, PRO)))


@pytest.mark.parametrize("model", [FLASH, PRO])
@pytest.mark.parametrize(
    ("item", "read"),
    [
        ({"type": "compaction", "encrypted_content": make_envelope("we chose 蓝色")}, "we chose 蓝色"),
        ({"type": "compaction", "encrypted_content": "gAAAAAx"}, "compacted into a form that this model cannot read"),
        (
            {"type": "compaction", "encrypted_content": "relaycore.2.x"},
            "compacted into a form that this model cannot read",
        ),
        ({"type": "compaction", "encrypted_content": "a bare summary"}, "a bare summary"),
        ({"type": "item_reference", "id": "msg_1"}, "item of type item_reference was left out"),
        ({"type": "local_shell_call", "call_id": "s", "action": {"command": ["ls", "-la"]}}, '["ls", "-la"]'),
        (
            {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "gAAAAAx"}]},
            "encrypted",
        ),
        ({"type": "function_call_output", "name": "automation", "output": "run the report"}, "run the report"),
        ({"role": "user", "content": [{"type": "input_file", "file_data": "data:text/plain;base64,aGk0Mg=="}]}, "hi42"),
        ({"role": "user", "content": [{"type": "input_file", "filename": "a.pdf"}]}, "the file a.pdf was left out"),
        ({"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}, "an image was left out"),
        (
            {"role": "assistant", "content": [{"type": "input_image", "image_url": "http://a/b"}]},
            "an image was left out",
        ),
        ({"role": "tool", "content": "said the tool"}, "said the tool"),
    ],
)
def test_what_deepseek_cannot_read_leaves_text(item, read, model):
    assert read in prompt_of(for_deepseek(request([user(), item, user()]), model).body)


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": {"summary": "none", "effort": "high"}},
        {"reasoning": {"effort": "turbo"}},
        {"text": {"format": None, "verbosity": "chatty"}},
        {"text": {"format": {"type": "json_schema", "name": "a", "strict": True, "schema": {"type": "object"}}}},
        {"max_output_tokens": 1_000_000},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "name": "shell"}},
        {
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "shell"}],
            }
        },
    ],
)
def test_settings_are_mended_and_thinking_stays_on(fields):
    with pytest.raises(Rejection):
        prompt_of(request("U", **fields))
    prompt = prompt_of(for_deepseek(request("U", **fields)).body)
    assert prompt.endswith("<think>")
    assert ("Answer by calling" in prompt) == ("tool_choice" in fields)


def test_an_effort_set_in_the_history_takes_effect():
    assert for_deepseek(capture("openai_named_configuration_update")["body"]).body["reasoning"]["effort"] == "max"


def test_a_sub_agent_reads_its_task():
    assert "Payload:\n\n\nPLAIN TASK" in prompt_of(for_deepseek(capture("subagent_child")["body"]).body)


@pytest.mark.parametrize("name", ["compact_remote_trigger", "compact_local_request"])
def test_a_summary_as_a_transcript_shows_the_model_no_markup_to_copy(name):
    repaired = repair(capture(name)["body"], target_for("deepseek", **TRANSCRIPT))
    prompt = prompt_of(repaired.body)
    assert "summary-request" in rules_of(repaired)
    assert "DSML" not in prompt
    assert "echo 1" in prompt
