"""Clean-up goes in short steps, and may be interrupted or overtaken between any two."""

import sqlite3
import threading
from contextlib import closing, contextmanager
from itertools import count

import pytest

from storage import StorageError, database, upkeep
from tests.storage_log.turns import Clock, grow, items_at, open_log, sql, turn

TABLES = ("heads", "turns", "checkpoints", "items", "sessions", "marks", "blobs")
IMAGE = [{"image": "a" * 100}]


def row_counts(folder):
    return [sql(folder, f"SELECT count(*) FROM responses_chat_{table}")[0][0] for table in TABLES]


def expired_log(folder):
    clock = Clock()
    log = open_log(folder, clock, storage_mode="shadow", blob_threshold_bytes=50, blob_retention_seconds=0)
    log.save(turn(1, IMAGE), {b"key": "fact"})
    grow(log, 3, first=2)
    clock.now += 10**9
    return log


def before_step(log, wanted, action):
    """Runs `action` when clean-up is about to take the lock for that step."""
    step, numbers = log.database.upkeep_step, count()

    def interrupted():
        if next(numbers) == wanted:
            action()
        return step()

    log.database.upkeep_step = interrupted


# One step for each table, and one for the blob's file.
@pytest.mark.parametrize("step", range(len(TABLES) + 1))
def test_a_thread_that_resumes_during_clean_up_is_stored_whole(tmp_path, step):
    log, items = expired_log(tmp_path), [*IMAGE, *items_at(5)]
    before_step(log, step, lambda: log.save(turn(5, items)))
    upkeep.clean_up(log)
    assert open_log(tmp_path, log.clock).load("me", "r5").items == items
    assert [problem for _, problem in upkeep.verify(log) if problem] == []


@pytest.mark.parametrize("step", range(1, len(TABLES) + 1))
def test_an_interrupted_clean_up_leaves_nothing_visible_and_the_next_finishes_it(tmp_path, step):
    log = expired_log(tmp_path)
    before_step(log, step, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        upkeep.clean_up(log)
    assert upkeep.threads(log) == []
    assert log.marks([b"key"]) == {}
    assert list(upkeep.verify(log)) == [("the database", None)]
    upkeep.clean_up(log)
    assert row_counts(tmp_path) == [0] * len(TABLES)
    assert list(log.blobs.files()) == []


def test_a_thread_that_is_deleted_while_its_next_turn_is_encoded_starts_anew(tmp_path):
    log, deleted = open_log(tmp_path, blob_threshold_bytes=50), []
    log.save(turn(1, IMAGE))

    def censor(data):
        deleted.append(deleted or upkeep.delete_thread(open_log(tmp_path), "t"))
        return data

    log.save(turn(2, [*IMAGE, {"n": 1}]), censor=censor)
    assert deleted[0] == (1, 1)
    assert open_log(tmp_path).load("me", "r2").items == [*IMAGE, {"n": 1}]


def test_no_step_grows_with_the_thread(tmp_path):
    clock, changes = Clock(), []
    log = open_log(tmp_path, clock)
    log.save(turn(1, []), {b"%d" % number: "" for number in range(3000)})
    clock.now += 10**9
    step = log.database.upkeep_step

    @contextmanager
    def measured():
        with step() as connection:
            before = connection.total_changes
            yield connection
            changes.append(connection.total_changes - before)

    log.database.upkeep_step = measured
    upkeep.clean_up(log)
    assert sum(changes) > 3000
    assert max(changes) <= 500


def test_a_save_gives_up_on_a_lock_that_is_never_released(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_SECONDS", 0.05)
    log = open_log(tmp_path)
    grow(log, 1)
    with closing(sqlite3.connect(tmp_path / "sessions.db", check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StorageError, match="locked"):
            grow(log, 1, first=2)
        monkeypatch.setattr(database, "_BUSY_SECONDS", 60)
        release = threading.Timer(0.05, other.rollback)
        release.start()
        grow(log, 1, first=2)
        release.join()
    assert open_log(tmp_path).load("me", "r2").items == items_at(2)
