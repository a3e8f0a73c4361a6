"""A save keeps every value exact, and works only on what is new."""

import hashlib
import random

import orjson
import pytest

from storage import codec
from storage.digests import Digests, sha256
from storage.model import MODES
from tests.storage_log.turns import open_log, turn

# Python takes several of these for equal, and JSON none.
VALUES = [1, True, 1.0, 0, False, 0.0, -0.0, 2**64 - 1, float(2**64), orjson.Fragment(str(2**64))]
VALUES += [orjson.Fragment(str(2**64 + 1)), orjson.Fragment(str(-(10**40) - 1))]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_an_edited_number_is_stored_digit_for_digit(tmp_path, mode, cache_bytes):
    histories = [[{"deep": [{"n": value}]}, {"n": value, "text": "x" * 200}] for value in VALUES]
    log = open_log(tmp_path, storage_mode=mode, cache_bytes=cache_bytes, blob_threshold_bytes=100)
    for number, items in enumerate(histories, 1):
        log.save(turn(number, items, pending=items[:1]))
    assert log.counters.shadow_matches == log.counters.shadow_writes
    for number, items in enumerate(histories, 1):
        found = open_log(tmp_path).load("me", f"r{number}")
        assert orjson.dumps([found.items, found.pending_calls]) == orjson.dumps([items, items[:1]])


def test_a_hash_that_is_kept_up_to_date_equals_a_fresh_one():
    chance, digests, plain = random.Random(1), Digests(), []
    for step in range(300):
        earlier, earlier_total, digests = digests, digests.total(), digests.copy()
        if step % 40 == 39:
            del plain[chance.randrange(len(plain)) :]
            digests.truncate(len(plain))
        for _ in range(chance.randrange(12)):
            index, digest = min(len(plain), chance.randrange(9 * len(plain) + 1)), sha256(chance.randbytes(8))
            plain[index : index + 1] = [digest]
            digests.put(index, digest)
        assert digests.total() == hashlib.sha256(b"".join(plain)).digest()
        assert earlier.total() == earlier_total
        some = {digest: index for index, digest in enumerate(plain) if chance.random() < 0.2}
        assert digests.find([*some, sha256(b"absent")]) == some


def test_threads_in_rotation_stay_cached_and_only_new_items_are_encoded(tmp_path, monkeypatch):
    """The budget is to a thread as 80 MiB is to 10 MB. One thread is busier than the others."""
    log, encoded, encode = open_log(tmp_path, cache_bytes=80 * 2**20 // 100), [], codec.ItemEncoder.encode
    threads = {name: [{"text": f"{name} {n}".ljust(1650)} for n in range(60)] for name in "abcdef"}
    last = {}

    def counting(self, items):
        encoded.append(len(items := list(items)))
        return encode(self, items)

    monkeypatch.setattr(codec.ItemEncoder, "encode", counting)
    for number, name in enumerate("abcdef" + "aaaabcdef" * 3, 1):
        threads[name] = [*threads[name], {"n": number}]
        log.save(turn(number, threads[name], last.get(name), name))
        last[name] = f"r{number}"
    assert log.counters.cache_misses == 0
    assert encoded[6:] == [1] * 27


def test_a_long_history_is_encoded_before_other_writers_are_shut_out(tmp_path):
    log, other, items = open_log(tmp_path), open_log(tmp_path), [{"text": str(n) * 3000} for n in range(400)]
    numbers = iter(range(2, 1000))

    def censor(data):
        other.save(turn(next(numbers), [], None, "other"))
        return data

    log.save(turn(1, items), censor=censor)
    assert other.head("me", "other")
    assert other.load("me", "r1").items == items
    assert other.last_items(log.head("me", "t"), 2) == items[-2:]
