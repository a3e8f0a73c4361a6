"""The comparison of an answer's usage and model with what was sent."""

import json
from contextlib import closing

import pytest

from relaycore import sim
from relaycore.core.answer.model_names import is_another_model
from relaycore.core.answer.receipt import ReceiptChecker, count_words
from relaycore.core.wire.events import Answer
from relaycore.core.wire.items import message
from relaycore.profiles.library import built_in
from relaycore.records.journal import Journal
from tests.healing.in_process import InProcess, is_unchanged, notices_in
from tests.threads.rollouts import run

LONG = "one more word here " * 2500
REASONING = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": LONG}]}
IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64," + "ab+/" * 50_000}]}
FUNCTION = {"type": "function", "name": "f", "description": LONG}


def said(text):
    return message("user", text)


def output(words):
    return {"type": "function_call_output", "call_id": "c", "output": "word " * words}


def check(checker, body, usage, is_estimated=False):
    answer = Answer({"usage": {"input_tokens": usage} if isinstance(usage, int) else usage}, is_estimated=is_estimated)
    return list(checker.check({"model": "m", **body}, answer, "m", built_in("ollama"), "local:m").values())


def alarms(*turns):
    """Each turn is the items that it adds, and its usage."""
    checker, items = ReceiptChecker(), []
    return [bool(check(checker, {"input": (items := [*items, *added])}, usage)) for added, usage in turns]


@pytest.mark.parametrize("text", [LONG, "请把这个函数改成异步的。" * 4000, "это очень длинный текст " * 2500], ids=len)
@pytest.mark.parametrize("tokens", [2050, 4096])
def test_far_too_few_tokens_are_a_cut(text, tokens):
    [found] = check(ReceiptChecker(), {"input": [said(text)]}, tokens)
    assert f"counted {tokens:,} tokens" in found
    assert "`OLLAMA_CONTEXT_LENGTH=32768 ollama serve`" in found


def test_a_long_history_is_counted_over_several_turns_and_a_cut_is_still_found():
    history = [output(10_000) for _ in range(30)]
    assert alarms((history, 200_000), ([], 200_000), ([], 200_000)) == [False, False, True]


def test_catching_up_on_a_long_history_is_not_taken_for_growth():
    history = [output(10_000) for _ in range(50)]
    assert not any(alarms((history, 600_000), *[([output(10)], 600_020)] * 8))


def test_the_advised_context_holds_what_was_sent():
    [found] = check(ReceiptChecker(), {"instructions": LONG * 4, "tools": [FUNCTION], "input": "hi"}, 32768)
    assert "OLLAMA_CONTEXT_LENGTH=131072" in found


HARMLESS = {
    "spaces": {"input": [said(" \n\t" * 50_000)]},
    "wide spaces": {"input": [said("\u3000\xa0" * 50_000)]},
    "lines": {"input": [said("=-─━" * 50_000)]},
    "one letter": {"input": [said("a" * 16_000)]},
    "chinese": {"input": [said("中华人民共和国" * 1000)]},
    "image": {"input": [IMAGE]},
    "file": {"input": [{"role": "user", "content": [{"type": "input_file", "file_data": LONG}]}]},
    "reasoning": {"input": [REASONING, message("assistant", f"<think>{LONG}</think>Yes.")]},
    "ciphertext": {"input": [{"type": "reasoning", "encrypted_content": "gAAAA" + "ab-_" * 50_000}]},
    "escapes": {"input": [{"type": "function_call", "arguments": json.dumps({"text": "\n" * 9000 + "─" * 9000})}]},
    "deferred tool": {"input": "hi", "tools": [FUNCTION | {"defer_loading": True}]},
    "namespace": {"input": "hi", "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}]},
    "compaction": {"input": [said(LONG), {"type": "compaction", "encrypted_content": LONG}, said("hi")]},
    "a cut that was asked for": {"input": LONG, "truncation": "auto"},
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_may_take_few_tokens_is_no_cut(name):
    assert check(ReceiptChecker(), HARMLESS[name], 2000) == []


@pytest.mark.parametrize(
    "usage",
    [
        None,
        1,
        {"input_tokens": 2000, "input_tokens_details": {"cached_tokens": 9000}},
        {"input_tokens": 2000, "cache_read_input_tokens": 9000},
        {"input_tokens": 2000, "cache_creation_input_tokens": 9000},
    ],
)
def test_a_partial_count_is_no_cut(usage):
    assert check(ReceiptChecker(), {"input": LONG}, usage) == []


def test_an_estimate_is_no_evidence():
    assert check(ReceiptChecker(), {"input": LONG}, 2000, is_estimated=True) == []


@pytest.mark.parametrize("counts", [(32768, 32768, 32768), (32000, 30500, 31900)])
def test_a_count_that_stands_still_is_a_cut(counts):
    assert alarms(*zip([[said(LONG)], [output(600)], [output(600)]], counts, strict=True)) == [False, False, True]


def cached_apart(cached):
    return {"input_tokens": 1500, "input_tokens_details": {"cached_tokens": cached}}


HONEST_THREADS = {
    "growth": [([said(LONG)], 13_000), *(([output(900)], 13_000 + 900 * n) for n in range(1, 5))],
    "retries": [([said(LONG)], 13_000), *[([], 13_000)] * 4],
    "cached apart": [([said(LONG)], cached_apart(12_000))]
    + [([output(900)], cached_apart(12_000 + 1500 * n)) for n in range(1, 5)],
    "only uncached tokens": [([said(LONG)], 13_000), *[([output(900)], 1500)] * 4],
    "dropped reasoning": [([said(LONG)], 13_000), *[([REASONING, said("word " * 900)], 13_000)] * 4],
    "dropped images": [([said(LONG), IMAGE], 13_000), *[([IMAGE, output(900)], 13_000)] * 4],
}


@pytest.mark.parametrize("name", HONEST_THREADS)
def test_an_honest_thread_raises_no_alarm(name):
    assert not any(alarms(*HONEST_THREADS[name]))


def test_a_history_that_was_replaced_is_counted_anew():
    checker = ReceiptChecker()
    assert check(checker, {"input": [said("hi"), said(LONG), said("go on")]}, 13_000) == []
    assert check(checker, {"input": [said("hi"), said("a summary"), said("go on")]}, 6000) == []


def test_a_history_that_the_server_keeps_is_not_compared():
    checker = ReceiptChecker()
    for count in range(1, 5):
        assert check(checker, {"previous_response_id": f"r{count}", "input": [output(900)] * count}, 9000) == []


def test_an_item_is_counted_once(monkeypatch):
    checker, items, counted = ReceiptChecker(), [said(LONG)], []
    check(checker, {"input": items}, 13_000)
    monkeypatch.setattr("relaycore.core.answer.receipt.count_words", lambda text: counted.append(text) or 0)
    check(checker, {"input": [*items, said("new")]}, 13_000)
    assert counted == ["new"]


def test_many_small_items_are_counted_over_several_turns():
    checker, sent = ReceiptChecker(), {"input": [said("one")] * 5000}
    assert [bool(check(checker, sent, 4000)) for _ in range(3)] == [False, False, True]


def test_accents_and_other_alphabets_do_not_split_words():
    assert count_words("déjà vu, größer привет नमस्ते") == 6  # With the comma.


SAME = """
gpt-4o gpt-4o-2024-08-06 | gpt-5.6 gpt-5.6-sol | openai/gpt-5-mini gpt-5-mini-2025-08-07 | gpt-4 gpt-4-0613
claude-sonnet-4-0 claude-sonnet-4-20250514 | anthropic/claude-sonnet-4.5 claude-4.5-sonnet-20250929
claude-haiku-4-5 us.anthropic.claude-haiku-4-5-20251001-v1:0 | claude-opus-4-1 claude-opus-4-1@20250805
deepseek-chat deepseek-v4-flash | deepseek-flash deepseek-v4-flash | mistral-large-latest mistral-large-2411
gemini-flash-latest models/gemini-3-flash-preview-09-2025 | gemini-2.5-pro gemini-2.5-pro-preview-05-06
auto gpt-5-nano | openrouter/auto x-ai/grok-4 | model-router gpt-5-nano | prod-2 gpt-5.5 | ark-code-latest glm-5.3
ep-20260101-abc12 doubao-seed-2-1-pro-260915 | k3 kimi-k3 | codex-auto-review gpt-5.6-luna | o3 o3-2025-04-16
qwen3:8b C:\\models\\Qwen3-8B-Q4_K_M.gguf | qwen3-coder /srv/Qwen3-Coder-30B-A3B-Instruct-UD-IQ4_XS.gguf
qwen3 model.gguf | qwen3 qwen3:latest | glm-4.7 accounts/fireworks/models/glm-4p7 | gpt-oss-20b gpt-oss:20b
llama3.1:8b Meta-Llama-3.1-8B-Instruct-FP8 | gpt-35-turbo gpt-3.5-turbo-0125 | qwen-plus qwen-plus-2025-07-28
qwen3 /root/.ollama/blobs/sha256-a3de86cd1c13 | doubao-seed-2-1-pro ep-20260101-abc12 | kimi-for-coding k3
deepseek-r1:8b DeepSeek-R1-0528-Qwen3-8B | gpt-5.5 gpt-5.5[1m] | mistral-small-3.2 mistral-small-2506
"""
OTHER = """
gpt-5.5 gpt-5-mini | gpt-4o gpt-4o-mini-2024-07-18 | claude-opus-4-6 claude-haiku-4-5-20251001 | o3 o3-mini
claude-sonnet-4-6 claude-sonnet-4-5 | claude-sonnet-4-6 glm-4.7 | deepseek-v4-pro deepseek-v4-flash
deepseek-flash deepseek-v4-pro | qwen3:32b /models/Qwen3-1.7B-Q4_K_M.gguf | grok-3-mini grok-4.3
gpt-6.1-sol gpt-6.1-luna | falcon-2 falcon-1 | gpt-5.5 hunyuan-2 | deepseek-v4-pro some-cheap-model
"""


def pairs(table):
    return [pair.split() for line in table.strip().splitlines() for pair in line.split("|")]


def test_names_of_one_model_agree():
    assert [pair for pair in pairs(SAME) if is_another_model(*pair)] == []


def test_names_of_two_models_do_not():
    assert [pair for pair in pairs(OTHER) if not is_another_model(*pair)] == []


def answering(model, tokens):
    item = message("assistant", "Hello.") | {"id": "msg_1"}
    usage = {"input_tokens": tokens, "output_tokens": 2}
    response = {"id": "resp_1", "status": "completed", "model": model, "output": [item], "usage": usage}
    return lambda _: sim.Reply(200, [json.dumps(response).encode()], {"content-type": "application/json"})


@pytest.mark.parametrize(
    ("model", "tokens", "words"),
    [("qwen3:8b", 4096, "The prompt was probably cut"), ("llama3.1", 13_000, "Another model answered: llama3.1")],
)
def test_the_user_is_told_once_and_nothing_else_changes(tmp_path, model, tokens, words):
    relay, body = InProcess(tmp_path, "ollama"), {"model": "qwen3:8b", "stream": True, "input": [said(LONG)]}
    first, second = (relay.ask(body, answering(model, tokens)) for _ in range(2))
    assert words in "".join(notices_in(first))
    assert notices_in(second) == []
    assert words in second.record.entry.warnings
    assert is_unchanged(first._replace(sent=first.sent + second.sent))
    assert not relay.lessons


def test_log_and_explain_show_a_cut_and_its_fix(tmp_path):
    done = InProcess(tmp_path, "ollama").ask({"model": "m", "input": LONG}, answering("m", 4096), is_codex=False)
    with closing(Journal(tmp_path / "state")) as journal:
        journal.add(done.record.entry)
    for command in ("log", "explain"):
        assert "OLLAMA_CONTEXT_LENGTH=32768" in run(tmp_path / "codex-home", command, done.turn.id).stdout


def test_a_deployment_may_have_any_name(tmp_path):
    relay = InProcess(tmp_path, "azure", environment={"AZURE_OPENAI_API_KEY": "key"})
    done = relay.ask({"model": "gpt-4o", "stream": True, "input": [said("hi")]}, answering("gpt-5.5", 9))
    assert done.record.entry.answered_by == "gpt-5.5"
    assert notices_in(done) == []
