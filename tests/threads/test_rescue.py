"""What a copy holds. DeepSeek's converter and the OpenAI simulator judge it."""

import json
import resource
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from relaycore.core.repair.placeholders import NOTICE_HEADING
from relaycore.core.wire.codex import METADATA
from relaycore.core.wire.items import message, text_part
from relaycore.sim import DeepSeek, OpenAI, Request
from tests.build import request
from tests.harness import clean_environment
from tests.threads.rollouts import (
    SEALED,
    call,
    compacted,
    dead_turn,
    event,
    files_in,
    item,
    output,
    rebuilt,
    report,
    run,
    said,
    thought,
    turn,
    write,
)

SHELL = {"type": "function", "name": "exec_command", "parameters": {"type": "object"}}
FOUND = {"type": "namespace", "name": "mcp__tiny", "description": "", "tools": [{**SHELL, "name": "echo"}]}
on_each_upstream = pytest.mark.parametrize("model", ["deepseek-flash", "deepseek-v4-pro", "gpt-5.5"])


def next_prompt(home, source, model, *flags, **options):
    copy = report(home, "rescue", source, "--model", model, *flags, **options)["thread"]
    items = [*rebuilt(home, copy), message("developer", "Context."), message("user", "Next.")]
    asked = Request({"model": model, "input": items, "tools": [SHELL, FOUND], "store": False})
    reply = (OpenAI() if model == "gpt-5.5" else DeepSeek())(asked)
    assert reply.status == 200, reply.chunks
    return asked.prompt


@on_each_upstream
def test_an_untidy_thread_is_accepted_with_each_text_once(home, model):
    search = {"call_id": "s", "execution": "client"}
    lines = [
        *dead_turn(),
        item("reasoning", id="rs_1", summary=[], encrypted_content="gAAAAAanother-account"),
        item("custom_tool_call", id="fc_1", call_id="x", name="exec", namespace="functions", input="run(1)"),
        *(item("custom_tool_call_output", call_id="x", output=text) for text in ("early note", "late note")),
        item("tool_search_call", **search, arguments={"query": "echoes"}),
        item("tool_search_output", **search, status="completed", tools=[FOUND]),
        *(call("twice"), output("twice", "first use"), call("twice"), output("twice", "second use")),
        output("nobody", "an orphan"),
        item("message", id="msg_relaycore_1", role="assistant", content=[text_part(f"{NOTICE_HEADING}Moved.")]),
        call("unanswered"),
    ]
    prompt = next_prompt(home, write(home, lines), model)
    texts = [
        "Tidy up.",
        "On it.",
        "run(1)",
        "early note",
        "late note",
        "echoes",
        "first use",
        "second use",
        "an orphan",
    ]
    assert [prompt.count(text) for text in texts] == [1] * len(texts)
    assert '"exec"' in prompt
    assert "Moved." not in prompt


def test_context_goes_and_what_only_looks_like_it_stays(home):
    def labelled(role, **parts):
        labels = {"content_item_kinds": [label.replace("__", ".") for label in parts]}
        return item("message", role=role, content=list(map(text_part, parts.values())), **{METADATA: labels})

    lines = [
        labelled("developer", generic__developer_instructions="gone 1", hooks__additional_context="kept 1"),
        labelled("user", agents_md__instructions="gone 2"),
        labelled("user", user__text="<environment_context>kept 2</environment_context>"),
        *said("developer", "<permissions instructions>gone 3</permissions instructions>"),
        *said("developer", "gone 4"),
        said("user", "<environment_context>gone 5</environment_context>")[0],
        said("user", "<turn_aborted>kept 3</turn_aborted>")[0],
        *said("user", "<environment_context> is odd: kept 4"),
    ]
    prompt = next_prompt(home, write(home, lines, base_instructions={"text": "gone 4"}), "deepseek-flash")
    assert prompt.count("gone ") == 0
    assert prompt.count("kept ") == 4


@on_each_upstream
@pytest.mark.parametrize(("number", "text"), [(0, "question 1."), (4, "Plan 2."), (5, '"ls 2"'), (6, "result 2")])
def test_an_item_is_left_out_with_its_twin_behind_a_compaction(home, model, number, text):
    later = [thought("Plan 2."), item("function_call", name="f", call_id="c", arguments='{"cmd": "ls 2"}')]
    lines = [*turn(1), compacted(message("user", "question 1."), SEALED), *said("user", "two"), *said("user", "three")]
    path = write(home, [*lines, *later, output("c", "result 2")])
    assert text.strip('"') in json.dumps(rebuilt(home, path)[number])
    prompt = next_prompt(home, path, model, "--without", number)
    (copy,) = set(home.rglob("rollout-*")) - {path}
    assert text.strip('"') not in copy.read_text()
    is_dropped_anyway = (model, number) == ("gpt-5.5", 4)
    assert prompt.count("the user asked for that") == (not is_dropped_anyway)
    assert prompt.count("answer 1.") == 1


@pytest.mark.parametrize(("number", "cause"), [("0", "Codex adds"), ("7", "from 0 to 6"), ("-1", "number")])
def test_an_item_that_cannot_be_left_out(home, number, cause):
    path = write(home, turn(1), base_instructions={"text": "Be brief."})
    result = run(home, "rescue", path, "--model", "gpt-5.5", "--without", number)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert list(files_in(home)) == [path]


def test_a_compaction_with_nothing_behind_it_stays_only_where_it_may_be_read(home):
    path = write(home, [compacted(message("user", "question 0."), SEALED), *turn(1)], "gpt-5.5")
    (home / "config.toml").write_text("[model_providers.relay]")
    assert SEALED in rebuilt(home, report(home, "rescue", path, "--model", "gpt-5.5")["thread"])
    assert "cannot read" in next_prompt(home, path, "gpt-5.5", "--provider", "openai")
    assert "is sealed" in report(home, "rescue", path, "--model", "deepseek-flash")["warnings"][0]


def test_the_session_log_has_what_the_rollout_lacks(world, home):
    body = request("U", model="gpt-5.5")
    body["input"] = [message("user", "Remember 77."), message("assistant", "Noted."), {"type": "compaction_trigger"}]
    answer = world.relay.post({**body, "stream": False, "tools": [SHELL]}).json()
    world.relay.entries(answer["id"])
    path = write(home, [compacted(message("user", "Remember 77."), *answer["output"])], "gpt-5.5")
    prompt = next_prompt(home, path, "deepseek-flash", state=world.relay.home)
    assert prompt.count("Remember 77.") == 1
    assert prompt.count("Noted.") == 1


def test_a_thread_that_overflowed_is_shortened(home):
    overflow = event("error", message='{"error": {"message": "This model\'s maximum context length is 9 tokens."}}')
    path = write(home, [*(line for number in range(20) for line in turn(number, "x" * 9000)), overflow])
    prompt = next_prompt(home, path, "deepseek-flash")
    assert len(prompt) < 20 * 9000 * 0.75
    assert all(f"question {number}." in prompt for number in range(20))


@pytest.mark.parametrize(
    ("own", "model", "expected"),
    [
        ("ds", "deepseek-flash", "ds"),
        ("ds", "gpt-5.5", "openai"),
        ("moon", "gpt-5.5", "openai"),
        ("openai", "ds/gpt-6.1-sol", "ds"),
        ("gateway", "gpt-5.5", "gateway"),
        ("relaycore", "gpt-5.5", "openai"),
        ("relaycore", "deepseek-flash", "ds"),
    ],
)
def test_the_provider_is_one_that_leads_to_the_model(home, own, model, expected):
    path = write(home, turn(1), model_provider=own)
    urls = {"ds": "https://api.deepseek.com", "moon": "https://api.moonshot.ai/v1", "gateway": "http://127.0.0.1:7"}
    (home / "config.toml").write_text("".join(f'[model_providers.{n}]\nbase_url = "{u}"\n' for n, u in urls.items()))
    rescued = report(home, "rescue", path, "--model", model, channels=[])
    assert rescued["provider"] == expected
    assert rescued["warnings"] == []
    words = shlex.split(rescued["command"])
    assert words[:5] == ["codex", "resume", rescued["thread"], "-m", "deepseek-flash" if "/" in model else model]
    assert words[5:] == ["-c", f"model_provider={expected}"] * (expected != "openai")


@pytest.mark.parametrize("kind", ["anthropic", "ollama", "openai", "deepseek", "generic api=chat"])
@pytest.mark.parametrize("config", ["", 'openai_base_url = "http://127.0.0.1:7/via/openai/v1"'])
def test_a_model_that_only_the_relay_reaches_is_resumed_through_it(home, kind, config):
    path = write(home, turn(1), model="mine", model_provider="openai")
    (home / "config.toml").write_text(config)
    settings = [f"relay_channel=name=own kind={kind} url=http://127.0.0.1:9/v1", "relay_route=mine=own:theirs"]
    rescued = report(home, "rescue", path, channels=settings)
    words = shlex.split(rescued["command"])
    assert words[0] == "relaycore"
    assert words[-5:] == ["codex", "resume", rescued["thread"], "-m", "mine"]


def test_a_channel_that_no_route_names_gets_one_in_the_command(home):
    path = write(home, turn(1), model="mine", model_provider="openai")
    rescued = report(home, "rescue", path, "--channel", "deepseek")
    assert "relay_route=mine=deepseek:mine" in shlex.split(rescued["command"])


def test_a_provider_that_cannot_serve_the_model_is_a_warning(home):
    path = write(home, turn(1), model_provider="openai")
    result = run(home, "rescue", path, "--model", "deepseek-flash", "--provider", "openai")
    assert "does not lead to deepseek" in result.stderr
    result = run(home, "rescue", path, "--model", "a b;c", "--provider", "$(x)")
    assert "has no [model_providers.$(x)]" in result.stderr
    assert shlex.split(result.stdout.splitlines()[-1])[3:] == ["-m", "a b;c", "-c", 'model_provider="$(x)"']


def test_a_dry_run_writes_nothing(home):
    path = write(home, dead_turn())
    before = files_in(home)
    assert "before the call. (input[3])" in run(home, "rescue", path, "--model", "deepseek-flash", "--dry-run").stdout
    assert files_in(home) == before


@pytest.mark.parametrize("turns", [1, 50], ids=["at the last flush", "half-way"])
def test_a_disk_that_fills_leaves_no_copy(home, turns):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    path = write(home, [line for number in range(turns) for line in turn(number)])
    before, env = files_in(home), clean_environment(CODEX_HOME=str(home), PYTHONDONTWRITEBYTECODE="1")
    command = [sys.executable, "-m", "relaycore", "--home", home.parent / "state", "rescue", path, "--model", "gpt-5.5"]
    result = subprocess.run(command, env=env, preexec_fn=fill, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert result.stdout == ""
    assert files_in(home) == before
    assert "No copy was made" in result.stderr


@pytest.mark.parametrize("padding", [0, 3_000_000], ids=["small file", "large file"])
def test_integers_beyond_64_bits_keep_their_digits(home, padding):
    large, search = 2**70 + 1, {"call_id": "s", "execution": "client"}
    lines = [
        event("token_count", padding="x" * padding),
        *turn(1),
        item("tool_search_call", **search, arguments=[large]),
    ]
    path = write(home, lines, dynamic_tools=[{"name": "count", "inputSchema": {"maximum": -large}}])
    assert rebuilt(home, path)[-2]["arguments"] == [large]
    copy = Path(report(home, "rescue", path, "--model", "gpt-5.5")["path"]).read_text()
    assert f"[{large}]" in copy
    assert f'"maximum":-{large}' in copy


def test_a_copy_of_a_copy_is_the_same(home):
    first = report(home, "rescue", write(home, turn(1, "x" * 20_000) + dead_turn()), "--model", "deepseek-flash")
    second = report(home, "rescue", first["thread"], "--model", "deepseek-flash")
    assert second["title"] == "Rescued: question 1."
    assert second["changes"] == []
    assert rebuilt(home, first["thread"]) == rebuilt(home, second["thread"])
