import json
import subprocess
import sys
import time
import tomllib

import httpx
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from relaycore.cli import main
from relaycore.config.costs import parse_prices
from relaycore.config.routing.routes import Router
from relaycore.config.settings import load_settings
from relaycore.core.wire.errors import SettingError
from relaycore.records.journal import Journal, JournalEntry
from tests.build import capture, request, user
from tests.harness import KEYS, as_flags, clean_environment, relaycore
from tests.storage_log.turns import grow, open_log, sql


@pytest.fixture
def run(tmp_path):
    return lambda *arguments: CliRunner().invoke(
        main, ["--home", str(tmp_path), *map(str, arguments)], catch_exceptions=False
    )


def test_demo_shows_the_400_the_repairs_and_the_200():
    result = relaycore("demo")
    marks = ["400       No tool output found", "late-preamble", "200       completed", "400 then 200"]
    places = [result.stdout.index(mark) for mark in marks]
    assert result.returncode == 0
    assert places == sorted(places)


def test_help_imports_nothing_heavy():
    code = "import sys\nfrom relaycore.cli import main\nmain(['--help'], standalone_mode=False)\nprint(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "minimize" in loaded
    assert not loaded & {"mitmproxy", "rich", "httpx", "sqlite_utils"}


def test_completion_offers_the_commands_without_importing_them():
    code = "import atexit, sys\natexit.register(lambda: print(*sys.modules))\nfrom relaycore.cli import main\n"
    asked = clean_environment(_RELAYCORE_COMPLETE="bash_complete", COMP_WORDS="relaycore ", COMP_CWORD="1")
    command = [sys.executable, "-c", code + "main(prog_name='relaycore')"]
    printed = subprocess.check_output(command, env=asked, text=True).split()
    assert "plain,explain" in printed
    assert "relaycore.cli.commands.explain" not in printed


def test_the_launcher_starts_codex_without_importing_the_slow_libraries():
    command = [sys.executable, "-c", "import sys, relaycore.cli.launcher; print(*sys.modules)"]
    imported = set(subprocess.check_output(command, env=clean_environment(), text=True).split())
    assert not imported & {"sqlite_utils", "mitmproxy", "aiohttp", "genai_prices"}


def test_serve_prints_a_working_address_and_one_line_a_turn(world, tmp_path):
    (tmp_path / "mitm.conf").write_text("relay_route: ['mine=deepseek:deepseek-v4-pro']\nlisten_port: 0\n")
    command = [sys.executable, "-u", "-m", "relaycore", "--home", tmp_path, *as_flags(world.settings[:3])]
    with subprocess.Popen(command, env=clean_environment(**KEYS), stdout=subprocess.PIPE, text=True) as process:
        try:
            url = tomllib.loads(next(line for line in process.stdout if line.startswith("openai_base_url")))[
                "openai_base_url"
            ]
            assert httpx.post(f"{url}/responses", json=request("U R C1 A O1", "mine"), trust_env=False).is_success
        finally:
            process.terminate()
        (line,) = (line for line in process.stdout if line.startswith("[") and "session log" not in line)
    assert "mine -> deepseek:deepseek-v4-pro 200 completed cache 0/" in line
    assert line.endswith("[late-preamble]\n")


def test_config_says_where_each_setting_came_from_and_hides_passwords(run, tmp_path, monkeypatch):
    monkeypatch.setenv("RESPONSES_SESSION_STORAGE_MODE", "shadow")
    channel = "name=a kind=openai url=http://127.0.0.1:9 proxy=http://ann:hunter2@127.0.0.1:9"
    (tmp_path / "mitm.conf").write_text(f"relay_channel: ['{channel}']\nrelay_keep_failures: 1\nrelay_repair: no\n")
    rows = json.loads(run("config", "--json", "--set", "relay_keep_failures=2").stdout)
    found = {row["option"]: (row["value"], row["source"]) for row in rows}
    assert found["relay_session_storage_mode"] == ("shadow", "$RESPONSES_SESSION_STORAGE_MODE")
    assert found["relay_keep_failures"] == (2, "--set")
    assert found["relay_repair"] == (False, str(tmp_path / "mitm.conf"))
    assert "hunter2" not in run("config").stdout


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ("relay_chanel: []", "did you mean relay_channel?"),
        ("listen_prot: 1", "did you mean listen_port?"),
        ("listen_port: many", "listen_port"),
        ("relay_route: a=opnai", "did you mean openai?"),
        ("relay_channel: [{name: a}]", "a list of one-line strings"),
        ("relay_channel: name=a kind=openai url=http://a key_env=sk-secret", "name of a variable"),
        ("relay_price: model=* input=0,28 output=1 currency=EUR", "decimal point"),
        ("relay_route:\n  - *=deepseek", "in quotes"),
        ("relay_route:\n\t- a=deepseek", "line 2"),
        ("relay_session_storage_mode: fast", "incremental, shadow, legacy"),
    ],
)
def test_a_bad_setting_is_one_line(run, tmp_path, conf, message):
    (tmp_path / "mitm.conf").write_text(conf)
    result = run("config")
    assert result.exit_code == 2, result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    assert message in result.stderr, result.stderr
    assert "sk-secret" not in result.stderr


WORDS = "name= kind= url= key_env= proxy= model= input= output= currency= openai http:// a 1 . : , = * [ ] @ / é \0"


@given(st.lists(st.sampled_from([*WORDS.split(), " ", "name=a kind=openai url=http://", "a=openai"])).map("".join))
def test_any_option_string_parses_or_is_refused_in_one_line(text):
    for parse in (lambda: Router([text]), lambda: Router([], [text]), lambda: parse_prices([text])):
        try:
            assert parse()
        except SettingError as error:
            assert "\n" not in str(error)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_result(run, tmp_path, encoding):
    (tmp_path / "mitm.conf").write_text(
        "# 路由\nrelay_route:\n  - 'gpt-*=deepseek:deepseek-flash'\n", encoding, newline="\r\n"
    )
    assert list(load_settings(tmp_path / "mitm.conf").options.route) == ["gpt-*=deepseek:deepseek-flash"]
    text = json.dumps(capture("lite_parallel_then_preamble"), indent=2)
    (tmp_path / "clean.json").write_text(text)
    (tmp_path / "saved.json").write_text(text, encoding, newline="\r\n")
    clean, saved = (run("explain", tmp_path / name) for name in ("clean.json", "saved.json"))
    assert saved.stdout.replace("saved.json", "clean.json") == clean.stdout
    assert saved.exit_code == 1
    assert "input[14]" in saved.stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b'{"name": "package"}', "no request"),
        (b'{"model": "m", "input": [', "cut off"),
        (b"<html>", "not valid JSON"),
        (b'{"model": "caf\xe9"}', "UTF-8"),
        (b"999:abc", "cut off or damaged"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"log": {"entries": [{"request": 5}]}}', "unexpected shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_one_line(run, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "in.json").write_bytes(content)
    result = run("explain", tmp_path / "in.json")
    assert result.exit_code == 2, result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    assert cause in result.stderr, result.stderr


def test_captured_text_never_acts_on_the_terminal(run, tmp_path):
    nasty = "\x1b]0;owned\x07\x9b2J[red]\u202e"
    body = request([user(), {"type": "function_call_output", "call_id": nasty, "output": nasty}, {"type": nasty}])
    (tmp_path / "in.json").write_text(json.dumps(body))
    for command in (["explain"], ["explain", "--json"], ["replay", "--offline", "--raw"]):
        result = run(*command, tmp_path / "in.json")
        assert result.exit_code == 1
        assert "[red]" in result.stdout
        assert set(result.output) & set("\x1b\x07\x9b\u202e") == set()


def test_a_sound_request_exits_0(run, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(request("U R C1 O1")))
    assert run("explain", tmp_path / "in.json").exit_code == 0
    assert run("replay", "--offline", tmp_path / "in.json").exit_code == 0


def test_stats_adds_up_tokens_and_keeps_currencies_apart(run, tmp_path):
    journal, tokens = Journal(tmp_path), {"input_tokens": 1_000_000, "cached_tokens": 750_000, "output_tokens": 100_000}
    for model, ending in (
        ("deepseek-flash", "completed"),
        ("deepseek-flash", "error"),
        ("gpt", "completed"),
        ("x", "completed"),
    ):
        journal.add(
            JournalEntry("id", time.time(), "t", "c", model, model, 200, ending, {"late-preamble": 9}, **tokens)
        )
    prices = ["model=deepseek-* input=1 cached=0.02 output=2 currency=cny", "model=gpt input=2 output=10 currency=USD"]
    flags = as_flags(f"relay_price={price}" for price in prices)
    total = json.loads(run("stats", "--json", *flags).stdout)["total"]
    assert {currency: float(amount) for currency, amount in total["cost"].items()} == {"CNY": 0.93, "USD": 3}
    assert [total[name] for name in ("turns", "failures", "cache_hit_rate", "unpriced_turns")] == [4, 1, 0.75, 1]
    assert total["repairs"] == {"late-preamble": 4}
    assert "0.9300 CNY + 3.0000 USD + 1 turn with no price" in run("stats", "--by", "thread", *flags).stdout


def test_sessions_are_listed_shown_verified_pruned_and_deleted(run, tmp_path):
    grow(open_log(tmp_path, time.time), 3, thread="thread-new")
    grow(open_log(tmp_path, lambda: 1.0), 2, thread="thread-old")

    def sessions(*arguments):
        return json.loads(run("sessions", *arguments, "--json").stdout)

    assert [(row["thread"], row["turns"], row["items"]) for row in sessions("list")] == [
        ("thread-new", 3, 3),
        ("thread-old", 2, 2),
    ]
    assert sessions("verify") == {"checked": 5, "problems": []}
    assert sessions("prune")["threads"] == 1
    assert sessions("stats")["turns"] == 3
    assert len(sessions("show", "new")["items"]) == 3
    assert len(sessions("show", "r2")["items"]) == 2
    sql(tmp_path, "UPDATE responses_chat_turns SET item_count = 9 WHERE depth = 2")
    damaged = run("sessions", "verify")
    assert damaged.exit_code == 1
    assert "turn r2: it has 2 items instead of 9" in damaged.stdout
    assert sessions("delete", "thread-new")["threads"] == 1
    assert sessions("list") == []
    assert run("sessions", "show", "gone").exit_code == 2
