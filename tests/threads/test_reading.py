"""Rollouts as input: finding them, damaged ones, and the list."""

import json
import os
import sqlite3
import time
import timeit
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest
import zstandard

from relaycore.core.wire.items import message
from relaycore.debug.rescue import upstream
from relaycore.debug.sources.codex_request import ThreadRequest
from relaycore.debug.sources.rollout import Rollout
from relaycore.debug.sources.threads import list_threads, thread_titles
from tests.threads.rollouts import (
    SEALED,
    call,
    compacted,
    dead_turn,
    event,
    files_in,
    id_of,
    item,
    on_model,
    output,
    rebuilt,
    report,
    run,
    said,
    turn,
    write,
)


def fork_of(home, parent, lines):
    base = {"thread_id": id_of(parent), "end_byte_offset": parent.stat().st_size}
    base["end_ordinal_exclusive"] = parent.read_text().count("\n")
    return write(home, lines, history_base=base, history_mode="paginated")


def packed(path):
    target = path.with_name(f"{path.name}.zst")
    target.write_bytes(zstandard.compress(path.read_bytes()))
    path.unlink()
    return target


def test_every_debugging_command_takes_a_thread(home, tmp_path):
    path = packed(write(home, [*turn(1), *dead_turn()]))
    for source in (path, id_of(path), id_of(path)[:8].upper()):
        assert "cause     input[9], late-preamble" in run(home, "explain", source).stdout
    (compared,) = report(home, "replay", path, "--offline", "--compare")
    assert compared["raw"]["status"] == 400
    assert compared["repaired"]["status"] == 200
    assert report(home, "minimize", path, "--raw", "--offline", "-o", tmp_path / "small.json")["items"] == 4
    assert run(home, "share", id_of(path), "-o", tmp_path / "shared.json").exit_code == 0
    assert "Tidy up" not in (tmp_path / "shared.json").read_text()
    assert "late-preamble" in run(home, "explain", tmp_path / "shared.json").stdout


@pytest.mark.parametrize("change", ["packed", "archived", "windows"])
def test_a_parent_is_read_up_to_the_fork(home, change):
    parent = write(home, turn(1))
    fork = fork_of(home, parent, turn(2))
    expected = rebuilt(home, fork)
    with parent.open("a") as file:
        file.write(json.dumps({"ordinal": 99, **said("user", "after the fork")[0]}) + "\n")
    if change == "packed":
        packed(parent)
    elif change == "archived":
        (home / "archived_sessions").mkdir()
        parent.rename(home / "archived_sessions" / parent.name)
    else:
        for path in (parent, fork):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    result = run(home, "threads", id_of(fork), "--json")
    assert json.loads(result.stdout)["input"] == expected
    assert result.stderr == ""
    assert len(expected) == 12


@pytest.mark.parametrize(
    ("ending", "warning"),
    [
        (b'{"type": "response_item", "payload": {"type": "mess', "cut off or still being written"),
        (b'{"type": "hologram", "payload": {}}\n', "hologram (1)"),
        (b'{"type": "response_item", "payload": {"type": "message", "role": 7}}\n', "message (1)"),
        (b"\0\0\0\n[]\n", "2 damaged lines"),
        pytest.param(b'{"type": "event_msg", "payload": %b}\n' % (b"[" * 300 + b"]" * 300), "1 damaged", id="deep"),
        (b'{"type": "event_msg", "payload": {"type": "task_started"}}\n', "still writing"),
    ],
)
def test_a_file_is_read_as_far_as_it_can_be(home, ending, warning):
    path = write(home, turn(1))
    expected = rebuilt(home, path)
    path.write_bytes(path.read_bytes() + ending)
    assert rebuilt(home, path) == expected
    rescued = run(home, "rescue", path, "--model", "gpt-5.5")
    assert rescued.exit_code == 0, rescued.stderr
    assert warning in rescued.stderr, rescued.stderr


def test_a_packed_file_that_is_cut_off(home):
    path = packed(write(home, [line for number in range(40) for line in turn(number, os.urandom(5000).hex())]))
    path.write_bytes(path.read_bytes()[:-40_000])
    result = run(home, "threads", path)
    assert "answer 10." in result.stdout
    assert "answer 39." not in result.stdout
    assert "cut off" in result.stderr


def test_what_cannot_be_read_is_a_clear_error(home):
    parent = write(home, turn(1))
    orphan = fork_of(home, parent, turn(2))
    parent.unlink()
    circle = "11111111-0000-0000-0000-000000000001"
    write(home, [], thread=circle, history_base={"thread_id": circle, "end_byte_offset": 1})
    write(home, turn(1), thread="11111111-0000-0000-0000-000000000002")
    wide, headless = write(home, turn(1)), write(home, turn(1))
    wide.write_text(wide.read_text(), encoding="utf-16")
    headless.write_text(headless.read_text().partition("\n")[2])
    before = files_in(home)
    for source, cause in (
        (orphan, f"{id_of(parent)}, is missing"),
        (circle, "in a circle"),
        ("1111", "ambiguous"),
        ("abcdefgh", "neither a file nor"),
        (write(home.parent, turn(1), history_mode="columnar"), "'columnar', a format"),
        (write(home.parent, []), "no history"),
        (wide, "UTF-16"),
        (headless, "session_meta"),
    ):
        for command in (["explain"], ["rescue", "--model", "gpt-5.5"]):
            result = run(home, *command, source)
            assert result.exit_code == 2, result.output
            assert cause in result.stderr, result.output
    assert files_in(home) == before
    assert sum(bool(row["unreadable"]) for row in report(home, "threads")) == 4


def test_a_rollback_takes_the_compaction_in_its_turn_with_it(home):
    undone = [event("task_started"), compacted(SEALED), *turn(2), event("thread_rolled_back", num_turns=1)]
    assert rebuilt(home, write(home, [*turn(1), *undone, *turn(3)])) == rebuilt(home, write(home, turn(1) + turn(3)))


def test_memory_follows_the_live_history(home):
    old = [line for number in range(200) for line in turn(number, "x" * 100_000)]
    path = write(home, [*old, compacted(message("user", "question 199."), SEALED), *turn(200)])
    run(home, "rescue", write(home, turn(1)), "--model", "gpt-5.5")  # Imports are not counted.
    tracemalloc.start()
    rescued = report(home, "rescue", path, "--model", "gpt-5.5")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    assert "do not fit" in rescued["warnings"][0]
    text = json.dumps(rebuilt(home, rescued["thread"]))
    assert [text.count(one) for one in ("result 0.", "question 199.", "result 199.", "does not fit")] == [0, 1, 1, 1]


def with_rollbacks(home, count):
    kept, undone = said("user", "kept")[0], said("user", "undone")[0]
    return write(home, [kept, undone, event("thread_rolled_back", num_turns=1)] * count)


def with_tools(home, count):
    calls = (item("function_call", namespace="n", name=f"t{at}", call_id=f"c{at}") for at in range(count))
    return write(home, list(calls))


def with_forks(home, count):
    path = write(home, turn(0))
    for _ in range(count // 5):
        path = fork_of(home, path, said("user", "again"))
    return path


@pytest.mark.parametrize("make", [with_rollbacks, with_tools, with_forks])
def test_ten_times_the_thread_costs_about_ten_times(tmp_path, make):
    def seconds(count):
        path = make(tmp_path / str(count), count)
        return min(
            timeit.repeat(lambda: ThreadRequest(Rollout(path)).body(), timer=time.thread_time, number=1, repeat=3)
        )

    assert seconds(3000) < 25 * seconds(300)


def test_the_list_marks_by_model(home):
    sealed = item("reasoning", summary=[{"type": "summary_text", "text": "Plan."}], encrypted_content="gAAAAAx")
    moderated = event("error", message='{"error": {"message": "Content Exists Risk"}}')
    write(home, dead_turn())
    write(home, turn(1))
    write(home, [*said("user", "on gpt"), sealed, call("c"), output("c", "")], "gpt-5.5")
    write(home, said("user", "routed"), "ds/gpt-6.1-sol")
    write(home, [*said("user", "risky"), moderated])

    def reasons(*flags):
        return {row["title"]: row["reasons"] for row in report(home, "threads", *flags) if row["refused"]}

    own = {"Tidy up.": ["late-preamble"], "risky": ["moderation"]}
    assert reasons() == own | {"routed": ["relay-only-model"]}
    assert reasons("--model", "deepseek-flash") == own | {"on gpt": ["summary-as-reasoning"]}
    assert reasons("--model", "gpt-5.5") == {key: ["foreign-reasoning"] for key in ("Tidy up.", "question 1.")}


@pytest.mark.parametrize("form", [Path, packed])
@pytest.mark.parametrize("is_shown", [True, False])
def test_the_two_ends_of_a_file_are_enough_for_its_row(home, form, is_shown):
    context = said("user", "<environment_context>here</environment_context>")[0]
    lines = [context, *said("user", "First.")[: 1 + is_shown], on_model("gpt-5.5"), output("c", "x" * 50_000)]
    form(write(home, [*lines, event("error", message="Broken.")]))
    form(write(home, [*said("user", "Long."), output("c", "x" * 3_000_000)]))
    rows = {(one.title, one.folder, one.model, one.error) for one in list_threads(home)}
    assert rows == {("First.", "/", "gpt-5.5", "Broken."), ("Long.", "/", "deepseek-flash", "")}


def test_a_long_list_judges_the_newest_and_says_so(home, monkeypatch):
    monkeypatch.setattr(upstream, "_JUDGING_SECONDS", -1)
    for number in range(55):
        os.utime(write(home, turn(number)), (number, number))
    result = run(home, "threads", "--json")
    assert [row["refused"] for row in json.loads(result.stdout)] == [False] * 50 + [None] * 5
    assert "5 older" in result.stderr
    assert {row["refused"] for row in report(home, "threads", "--all")} == {False}


def test_the_list_prints_no_key_and_no_control_character(home):
    error = "unexpected status 401 Unauthorized: Bad key sk-0123456789abcdef0123, url: http://127.0.0.1/?key=hush"
    path = write(home, [*said("user", "\x1b[31m鹈鹕"), event("task_complete", error={"message": error})])
    for text in (run(home, "threads").output, run(home, "explain", path).output):
        assert "Bad key sk-..." in text
        assert not any(unwanted in text for unwanted in ("0123456789abcdef", "hush", "\x1b"))
    assert "\\x1b[31m鹈鹕" in run(home, "threads").output


def test_titles_come_from_codexs_list_then_its_names_then_the_file(home):
    assert thread_titles(["any"], home) == {}
    listed, named, bare = (id_of(write(home, turn(number))) for number in range(3))
    (home / "session_index.jsonl").write_text(json.dumps({"id": named, "thread_name": "Named"}) + "\n{")
    with closing(sqlite3.connect(home / "state_5.sqlite", isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode = wal; CREATE TABLE threads (id, title)")
        database.execute("INSERT INTO threads VALUES (?, 'Listed')", (listed,))
    before = files_in(home)
    assert thread_titles([listed, named, bare, ""], home) == {listed: "Listed", named: "Named", bare: "question 2."}
    assert files_in(home) == before
    (home / "state_5.sqlite").write_text("damaged")
    assert thread_titles([listed], home) == {listed: "question 0."}
