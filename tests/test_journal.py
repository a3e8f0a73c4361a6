"""The journal finds the right turns, and a read does not walk through all of them."""

import sqlite3
import time
from contextlib import closing

import pytest

from relaycore.records.journal import RETENTION_SECONDS, Journal, JournalEntry
from tests.large_state import JOURNAL_READS, fill_journal

ENTRIES = [
    JournalEntry("aa01", 1, "thread-one", ending="completed", response_id="resp_1", request_id="req_1"),
    JournalEntry("aa02", 2, "thread-one", ending="refused", error="No response 'resp_1' is known."),
    JournalEntry("aa03", 3, "thread-two", ending="completed", response_id="resp_3", attempts=[{"error": "Too Long"}]),
    JournalEntry("aa04", 3, "thread-one", ending="cut", error="at 100%", warnings="2^8 left"),
]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({}, "aa01 aa02 aa03 aa04"),
        ({"latest": 1}, "aa04"),
        ({"since": 3}, "aa03 aa04"),
        ({"only_failed": True}, "aa02 aa04"),
        ({"search": "aa03"}, "aa03"),
        ({"search": "req_1"}, "aa01"),
        ({"search": "resp_1"}, "aa01 aa02"),
        ({"search": "resp_1", "latest": 1}, "aa02"),
        ({"search": "thread-one", "latest": 2}, "aa02 aa04"),
        ({"search": "thread-one", "only_failed": True, "since": 3}, "aa04"),
        ({"search": "D-TWO"}, "aa03"),
        ({"search": "too long"}, "aa03"),
        ({"search": "%"}, "aa04"),
        ({"search": "^"}, "aa04"),
        ({"search": "a_0"}, ""),
        ({"search": "' OR 1 --\udcff"}, ""),
    ],
)
def test_a_search_is_text_and_finds_ids_and_errors(tmp_path, query, found):
    with closing(Journal(tmp_path)) as journal:
        for entry in ENTRIES:
            journal.add(entry)
        assert [entry.id for entry in journal.entries(**query)] == found.split()


def test_no_header_or_count_costs_a_turn_its_row(tmp_path):
    with closing(Journal(tmp_path)) as journal:
        journal.add(JournalEntry("a", 1, "t\udcff", input_tokens=2**63 + 5, attempts=[{"error": "\ud800"}]))
        (entry,) = journal.entries("t\udcff")
    assert entry.thread == "t\ufffd"
    assert entry.input_tokens == 2**63 - 1
    assert entry.attempts == [{"error": "\ufffd"}]


def test_reads_take_far_fewer_steps_than_there_are_rows(tmp_path, monkeypatch):
    fill_journal(tmp_path, 20_000)
    connect, steps = sqlite3.connect, []

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(100), 100)
        return connection

    monkeypatch.setattr(sqlite3, "connect", counting)
    for command, query in JOURNAL_READS.items():
        steps.clear()
        with closing(Journal(tmp_path)) as journal:
            found = journal.entries(**query)
        assert bool(found) == ("nowhere" not in command), command
        assert (sum(steps) < 10_000) == ("nowhere" not in command), command


def test_clean_up_takes_only_old_rows_and_shrinks_the_file(tmp_path):
    fill_journal(tmp_path, 3000)
    with closing(sqlite3.connect(tmp_path / "turns.db")) as connection, connection:
        connection.execute("UPDATE turns SET time = ? WHERE rowid > 10", (time.time() - RETENTION_SECONDS - 1,))
    before = (tmp_path / "turns.db").stat().st_size
    with closing(Journal(tmp_path)) as journal:
        journal.clean_up()
        assert len(journal.entries()) == 10
    assert (tmp_path / "turns.db").stat().st_size < before / 10
