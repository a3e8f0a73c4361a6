import json
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from storage import Corrupt, NewerFormat, StorageError, TooLarge, deltas, upkeep
from tests.build import ROOT
from tests.storage_log.turns import Clock, folder_bytes, grow, items_at, open_log, sql, turn


def problems(folder, **config):
    return [problem for _, problem in upkeep.verify(open_log(folder, **config)) if problem]


def test_checkpoints_stand_at_the_start_every_20th_turn_and_each_branch(tmp_path):
    log = open_log(tmp_path)
    grow(log, 45)
    log.save(turn(46, [*items_at(7), {"other": 1}], parent="r7"))
    empty = sql(tmp_path, "SELECT response_id, depth FROM responses_chat_turns WHERE length(delta) = 0 ORDER BY rowid")
    assert empty == [("r1", 1), ("r20", 20), ("r40", 40), ("r46", 8)]
    assert sql(tmp_path, "SELECT sum(count) FROM responses_chat_items") == [(1 + 45 + 1,)], "each is stored once"
    assert open_log(tmp_path).load("me", "r8").items == items_at(8)


def test_a_rewritten_item_is_a_delta(tmp_path):
    log = open_log(tmp_path)
    grow(log, 3)
    log.save(turn(4, [{"n": 0}, {"n": True}, {"n": 2}, {"n": 3}]))
    assert json.loads(sql(tmp_path, "SELECT delta FROM responses_chat_turns WHERE depth = 4")[0][0]) == [
        4,
        [[2, 4]],
        [5],
    ]
    assert open_log(tmp_path).load("me", "r4").items[1]["n"] is True


def test_a_turn_belongs_to_its_owner(tmp_path):
    log = open_log(tmp_path)
    log.save(turn(1, []), {b"key": "fact"})
    assert log.load("you", "r1") is None
    assert log.marks([b"key"], "you") == {}
    assert log.marks([b"key"], "me") == {b"key": "fact"}


@pytest.mark.parametrize(
    ("table", "column", "row"),
    [
        ("turns", "delta", "depth = 22"),
        ("turns", "pending_calls", "depth = 23"),
        ("checkpoints", "state", "depth = 20"),
        ("items", "data", "first = 5"),
    ],
)
def test_no_flipped_byte_gives_a_wrong_history(tmp_path, table, column, row):
    log = open_log(tmp_path, cache_bytes=0)
    grow(log, 23)
    expected = log.load("me", "r23")
    ((original,),) = sql(tmp_path, f"SELECT {column} FROM responses_chat_{table} WHERE {row}")
    for position in range(len(original)):
        damaged = bytearray(original)
        damaged[position] ^= 1
        sql(tmp_path, f"UPDATE responses_chat_{table} SET {column} = ? WHERE {row}", bytes(damaged))
        with pytest.raises(StorageError):
            assert log.load("me", "r23") == expected
        assert problems(tmp_path)


def test_long_strings_become_private_blobs_that_are_checked(tmp_path):
    items = [{"deep": [{"image": "é" * 600}], "again": "é" * 600}, {"cmsg_blob_v1": {"length": 1}, "cmsg_blob_v1~": 2}]
    open_log(tmp_path / "state", blob_threshold_bytes=1000).save(turn(1, items))
    (blob,) = (tmp_path / "state/blobs").iterdir()
    assert open_log(tmp_path / "state").load("me", "r1").items == items
    modes = [
        stat.S_IMODE(path.stat().st_mode)
        for path in (blob, tmp_path / "state/sessions.db", blob.parent, tmp_path / "state")
    ]
    assert modes == [0o600, 0o600, 0o700, 0o700]
    blob.write_bytes(blob.read_bytes()[:-6] + b"\0" + blob.read_bytes()[-5:])
    with pytest.raises(Corrupt, match="blob"):
        open_log(tmp_path / "state").load("me", "r1")


def test_a_string_stays_inline_if_its_blob_cannot_be_written(tmp_path):
    (tmp_path / "blobs").write_text("a file in the folder's place")
    log = open_log(tmp_path, blob_threshold_bytes=10)
    log.save(turn(1, [{"text": "x" * 50}]))
    assert "blob_errors=1" in log.status_line()
    assert open_log(tmp_path).load("me", "r1").items == [{"text": "x" * 50}]


@pytest.mark.parametrize("mode", ["incremental", "legacy"])
def test_the_size_limit_holds_for_writing_and_reading(tmp_path, mode):
    large = [{"text": "x" * 2**20}]
    with pytest.raises(TooLarge):
        open_log(tmp_path, storage_mode=mode, max_bytes=1).save(turn(1, large))
    open_log(tmp_path, storage_mode=mode).save(turn(1, large))
    with pytest.raises(TooLarge):
        open_log(tmp_path, storage_mode=mode, max_bytes=1).load("me", "r1")


def test_a_damaged_delta_falls_back_to_the_snapshot_which_is_cached(tmp_path):
    shadow = open_log(tmp_path, storage_mode="shadow")
    grow(shadow, 3)
    assert shadow.status_line().startswith("shadow=3/3 ")
    sql(tmp_path, "UPDATE responses_chat_turns SET delta = x'00' WHERE depth = 2")
    log = open_log(tmp_path)
    assert log.load("me", "r3").items == log.load("me", "r3").items == items_at(3)
    assert "cache_hit_rate=0.50 incremental_reads=0 legacy_fallbacks=1" in log.status_line()
    grow(log, 1, first=4)
    assert open_log(tmp_path).load("me", "r4").items == items_at(4)


def test_a_failing_shadow_is_counted_and_fails_nothing(tmp_path):
    log = open_log(tmp_path, storage_mode="shadow")
    grow(log, 1)
    sql(tmp_path, "CREATE TRIGGER refuse BEFORE INSERT ON responses_chat_turns BEGIN SELECT raise(FAIL, 'no'); END")
    grow(log, 1, first=2)
    assert "shadow=1/2" in log.status_line()
    assert log.counters.shadow_write_errors == 1
    assert open_log(tmp_path).load("me", "r2").items == items_at(2)


def test_concurrent_rebuilds_share_one_read_under_the_limit(tmp_path, monkeypatch):
    grow(open_log(tmp_path), 6)
    log, real_read, active = open_log(tmp_path), deltas.read, []
    barrier = threading.Barrier(12)

    def slow_read(*arguments):
        active.append(log.counters.rebuild_active)
        time.sleep(0.05)
        return real_read(*arguments)

    def load(number):
        barrier.wait()
        return len(log.load("me", f"r{number}").items)

    monkeypatch.setattr(deltas, "read", slow_read)
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(load, [1, 2, 3, 4] * 3)) == [1, 2, 3, 4] * 3
    assert len(active) == 4
    assert max(active) <= 2


def test_clean_up_takes_whole_expired_threads_and_gives_the_space_back(tmp_path):
    clock = Clock()
    clock.now = time.time()
    log = open_log(
        tmp_path,
        clock,
        storage_mode="shadow",
        retention_seconds=100,
        blob_retention_seconds=500,
        blob_threshold_bytes=99,
    )
    log.save(turn(1, [{"image": "a" * 100}], thread="active"))
    log.save(
        turn(2, [{"image": "b" * 100}, *({"x": str(hash(str(n)))} for n in range(9000))], parent=None, thread="idle")
    )
    log.close()
    before = folder_bytes(tmp_path)
    for number in range(3, 13):
        clock.now += 60
        log.save(turn(number, [{"image": "a" * 100}], parent="r1", thread="active"))
        removed = upkeep.clean_up(log)
        assert removed == {4: (1, 0), 11: (0, 1)}.get(number, (0, 0))
    assert log.load("me", "r2") is None
    assert open_log(tmp_path, clock).load("me", "r1").items == [{"image": "a" * 100}]
    log.close()
    assert folder_bytes(tmp_path) < before / 3


def test_a_database_from_a_newer_release_is_refused_and_untouched(tmp_path):
    log = open_log(tmp_path)
    grow(log, 1)
    log.close()
    sql(
        tmp_path, "INSERT INTO _sqlite_migrations (migration_set, name, applied_at) VALUES ('sessions', 'format_9', '')"
    )
    before = (tmp_path / "sessions.db").read_bytes()
    with pytest.raises(NewerFormat, match=r"sessions\.db .*format_9"):
        grow(open_log(tmp_path), 1, first=2)
    assert (tmp_path / "sessions.db").read_bytes() == before


WRITER = """
import sys, pathlib, time
from tests.storage_log.turns import *
log = open_log(pathlib.Path(sys.argv[1]), blob_threshold_bytes=50)
items = []
for number in range(1, 5000):
    items = [*items, {"text": f"{sys.argv[2]} {number} " * 10}]
    log.save(turn(number, items, thread=sys.argv[2]))
    print(number, flush=True)
    time.sleep(0.003)
"""


def test_processes_share_a_folder_and_kill_9_leaves_a_log_that_verifies(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    writers = [subprocess.Popen([*command, f"t{n}"], cwd=ROOT, stdout=subprocess.PIPE) for n in range(4)]
    for count, writer in enumerate(writers):
        with writer:
            assert all(writer.stdout.readline() for _ in range(25 + count))
            writer.kill()
    assert problems(tmp_path) == []
    assert len(open_log(tmp_path).load("me", "r25", "t3").items) == 25


@pytest.mark.parametrize("mode", ["incremental", "shadow", "legacy"])
def test_a_forgotten_id_stops_resolving_and_the_thread_goes_on(tmp_path, mode):
    log, other = open_log(tmp_path, storage_mode=mode), open_log(tmp_path, storage_mode=mode)
    grow(log, 4)
    header = other.load("me", "r2").header
    assert [log.forget(*whose) for whose in (("you", "r2"), ("me", "r2"), ("me", "r2"))] == [False, True, False]
    assert other.header("me", "r2") is None
    assert other.load(None, "r2") is None
    assert other.last_items(header, 1) == []
    assert other.head("me", "t").response_id == "r4"
    assert other.load("me", "r3").items == items_at(3)
    assert log.forget("me", "r4")
    assert other.head("me", "t").response_id == "r3"
    log.save(turn(5, items_at(5), parent="r3"))
    assert open_log(tmp_path).load("me", "r5").items == items_at(5)
    assert problems(tmp_path) == []
