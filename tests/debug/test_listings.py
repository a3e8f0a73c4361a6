"""`log`, `stats`, `threads` and `rescue`: what they print, and that each takes the ids that the others print."""

import json
import os
import re
import time
from contextlib import closing

import pytest
from rich.cells import cell_len

from relaycore.records.in_flight import InFlightFile, TurnInFlight
from relaycore.records.journal import Journal, JournalEntry
from tests.harness import CODEX_ON_PATH
from tests.threads.rollouts import dead_turn, event, id_of, report, run, said, turn, write

PRICE = ["--set", "relay_price=model=deepseek-* input=1 cached=0.1 output=2 currency=USD"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    return tmp_path / "codex-home"


def record(home, turn_id, thread="thread", ago=0, **fields):
    usual = {"channel": "deepseek", "client_model": "ds/gpt-6.1-sol", "upstream_model": "deepseek-flash"}
    usual |= {"status": 200, "ending": "completed", "input_tokens": 100_000, "output_tokens": 1000, "seconds": 12.34}
    with closing(Journal(home.parent / "state")) as journal:
        journal.add(JournalEntry(turn_id, time.time() - ago, thread, **usual | fields))


@pytest.mark.parametrize("width", [60, 80, 120, 200])
def test_the_listings_fit_the_terminal(home, monkeypatch, width):
    error = "错误 and more " * 80
    thread = id_of(write(home, [*said("user", error), event("error", message=error)], cwd="/" + "deep/" * 40))
    record(home, "aaaa0001", thread, repairs={"late-preamble": 2}, request_id="req_" + "f" * 32, label="compaction")
    record(home, "aaaa0002", thread, status=400, ending="error", error=error)
    monkeypatch.setenv("COLUMNS", str(width))
    for command in (["log"], ["threads"], ["stats", "--by", "thread", "--by", "day"]):
        assert max(map(cell_len, run(home, *command, *PRICE).stdout.splitlines())) <= width
    printed = run(home, "log", *PRICE).stdout
    wanted = [
        "aaaa0001",
        "[compaction]",
        "12.3s",
        "400 error",
        "错误 and more",
        *(["0.1020 USD"] if width > 60 else []),
    ]
    assert [words for words in wanted if words not in printed] == []


def test_in_a_pipe_one_long_error_widens_only_its_own_row(home):
    record(home, "aaaa0001")
    record(home, "aaaa0002", ending="error", error="long " * 100)
    _, short, long = run(home, "log").stdout.splitlines()
    assert short.endswith("100000/0/1000  unknown") is True
    assert "long long" in long


def test_the_log_has_turns_in_flight_but_not_those_of_a_killed_relay(home):
    now, state = time.time(), home.parent / "state"
    turns = [
        TurnInFlight(name, now - 99, "t", "", "c", "m", "m", 1, now - ago) for name, ago in (("live", 0), ("stuck", 90))
    ]
    InFlightFile(state).write(turns)
    assert re.findall(r" (live|stuck) .*(running|stalled)", run(home, "log").stdout) == [
        ("live", "running"),
        ("stuck", "stalled"),
    ]
    assert "nothing from c for 9" in run(home, "explain", "stuck").stderr
    os.utime(next((state / "running").iterdir()), (now - 60, now - 60))
    assert run(home, "log").stdout == "No turns found.\n"


def test_stats_adds_children_to_their_thread_and_names_the_costliest_turns(home):
    record(home, "first000", "root", ago=86_400 * 2, input_tokens=10_000)
    record(home, "child000", "child", parent_thread="root", label="sub-agent", input_tokens=900_000)
    record(home, "review00", "review", parent_thread="child", label="review", input_tokens=20_000)
    record(home, "circle00", "circle", parent_thread="circle", input_tokens=1)
    record(home, "search00", "root", label="search", upstream_model="", input_tokens=0, output_tokens=0)
    found = report(home, "stats", "--by", "thread", *PRICE)
    assert {name: (one["turns"], one["children"]) for name, one in found["thread"].items()} == {
        "circle": (1, []),
        "root": (3, ["child", "review"]),
    }
    assert [one["id"] for one in found["costliest"]] == ["child000", "review00", "first000", "circle00"]
    assert found["searches"] == {"deepseek": {"searches": 1, "fetches": 0, "failures": 0}}
    printed = run(home, "stats").stdout
    assert [len(bar) for bar in re.findall("█+", printed)] == [1, 16]
    assert "\\n" not in printed


def test_every_id_that_is_printed_works_in_every_command(home):
    thread = id_of(write(home, dead_turn(), thread="01a2b178-c83a-7000-8000-0123456789ab"))
    write(home, turn(1), thread="01a2b179-0000-7000-8000-ba9876543210")
    record(home, "5eed0001", thread, response_id="resp_1", request_id="req_1")
    in_log = run(home, "log").stdout.splitlines()[1].split()[3]
    in_stats = run(home, "stats", "--by", "thread").stdout.splitlines()[1].split()[0]
    assert thread.endswith(in_log)
    for given in (thread, thread[:8], thread[-12:], in_log, in_stats, "5eed0001", "5eed", "resp_1", "req_1"):
        assert report(home, "threads", given)["id"] == thread
        assert report(home, "rescue", given, "--dry-run")["original"] == thread
        assert [entry["id"] for entry in report(home, "log", given)] == ["5eed0001"]
        assert report(home, "show", given)["turn"]["id"] == "5eed0001"
        assert json.loads(run(home, "explain", given, "--json").stdout)[0]["label"].split()[:2] in (
            ["5eed0001"],
            ["thread", thread],
        )
    assert "ambiguous" in run(home, "show", "01a2b17").stderr


def test_with_no_failure_kept_explain_points_to_threads(home):
    result = run(home, "explain")
    assert result.exit_code == 2
    assert "`relaycore threads`" in result.stderr


@pytest.mark.parametrize(
    ("error", "mark"),
    [
        ('{"error": {"message": "The flux is out of phase."}}', "refused"),
        ("unexpected status 422 Unprocessable Entity: The flux is out of phase.", "refused"),
        ("unexpected status 404 Not Found: no such thing", "refused"),
        ("unexpected status 503 Service Unavailable: later", "try again"),
        ("stream disconnected before completion: connection reset", "try again"),
    ],
)
def test_a_thread_that_has_just_died_is_not_ok(home, error, mark):
    write(home, [*turn(1), event("error", message=error)])
    assert re.search(r":\d\d  (\w+( again)?)", run(home, "threads").stdout)[1] == mark


def test_rescue_takes_the_last_thread_on_its_own_model(home):
    assert run(home, "rescue", "--last").exit_code == 2
    last = write(home, dead_turn(), "deepseek-v4-pro")
    os.utime(write(home, turn(1)), (1, 1))
    rescued = report(home, "rescue", "--last")
    assert rescued["original"] == id_of(last)
    assert rescued["model"] == "deepseek-v4-pro"
    assert run(home, "rescue").exit_code == 2
    assert run(home, "rescue", last, "--last").exit_code == 2


@pytest.mark.parametrize(
    ("model", "status", "suggestion"),
    [
        ("deepseek-flsah", 2, "deepseek-flash"),
        ("deepsek-flash", 2, "deepseek-flash"),
        ("gpt5.5", 2, "gpt-5.5"),
        ("deepseek-v5-pro", 0, "deepseek-v4-pro"),
        ("ds/anything", 0, None),
        ("qwen3-coder", 0, None),
    ],
)
def test_a_mistyped_model_gets_its_name_and_a_new_one_its_copy(home, monkeypatch, model, status, suggestion):
    monkeypatch.setenv("PATH", CODEX_ON_PATH)
    result = run(home, "rescue", write(home, turn(1)), "--model", model)
    found = re.search(r"did you mean (\S+)\?", result.stderr)
    assert result.exit_code == status
    assert (found and found[1]) == suggestion
    assert len(list(home.rglob("*.jsonl"))) == 1 + (not status)
