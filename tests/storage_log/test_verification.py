"""`verify` judges each turn as a rebuild would, at the cost of one reading."""

import os
import pty
import random
import subprocess
import sys
from contextlib import suppress

import pytest

from storage import StorageError, upkeep, verification
from tests.harness import clean_environment
from tests.storage_log.turns import grow, open_log, sql, turn

DAMAGE = [
    "UPDATE responses_chat_items SET data = x'00' WHERE rowid = ?",
    "DELETE FROM responses_chat_items WHERE rowid = ?",
    "UPDATE responses_chat_turns SET delta = '[0, [], [1]]' WHERE rowid = ?",
    "UPDATE responses_chat_turns SET items_hash = x'00' WHERE rowid = ?",
    "UPDATE responses_chat_turns SET item_count = 999 WHERE rowid = ?",
    "UPDATE responses_chat_checkpoints SET state = x'00' WHERE rowid = 1 + ? % 3",
]


def rebuilds(log, response_id):
    with suppress(StorageError):
        return bool(log.load("me", response_id))
    return False


@pytest.mark.parametrize("seed", range(12))
def test_it_names_exactly_the_turns_that_cannot_be_rebuilt(tmp_path, seed):
    chance, log, histories = random.Random(seed), open_log(tmp_path, blob_threshold_bytes=50), [[]]
    for number in range(1, 41):
        parent = number - 1 if chance.random() < 0.85 else chance.randrange(number)
        items = [*histories[parent], {"text": str(number) * chance.choice([1, 60])}]
        if chance.random() < 0.3:
            items[chance.randrange(len(items))] = {"edited": number}
        histories.append(items)
        log.save(turn(number, items, f"r{parent}" if parent else None))
    sql(tmp_path, DAMAGE[seed % len(DAMAGE)], chance.randrange(2, 40))
    if seed >= len(DAMAGE):
        chance.choice(sorted(log.blobs.files())).unlink()
    cold = open_log(tmp_path, cache_bytes=0)
    broken = [f"thread t, turn r{number}" for number in range(1, 41) if not rebuilds(cold, f"r{number}")]
    assert [what for what, problem in upkeep.verify(cold) if problem] == broken != []


def test_each_item_is_hashed_once(tmp_path, monkeypatch):
    log, hashed, sha256 = open_log(tmp_path), [], verification.sha256
    grow(log, 100)
    monkeypatch.setattr(verification, "sha256", lambda line: hashed.append(line) or sha256(line))
    assert [problem for _, problem in upkeep.verify(log)] == [None] * 101
    assert len([line for line in hashed if line]) == 101


def test_a_terminal_gets_a_progress_bar(tmp_path):
    grow(open_log(tmp_path), 3)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "relaycore", "sessions", "verify", "--home", tmp_path]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=clean_environment(TERM="xterm"))
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        assert b"Verifying" in terminal.read(65536)
    assert result.returncode == 0
    assert result.stdout == b"3 turns checked, 0 problems.\n"
