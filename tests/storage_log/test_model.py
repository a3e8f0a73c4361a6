"""The log against a plain dictionary."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from storage import upkeep
from tests.storage_log.turns import Clock, open_log, turn

RETENTION = 100
items = st.dictionaries(
    st.sampled_from(["text", "cmsg_blob_v1", "cmsg_blob_v1~"]),
    st.sampled_from(["a", "b\n", "long " * 9, ["鹈鹕" * 9], {"length": 3, "sha256": "0" * 64}, None]),
    max_size=2,
)


class LogAndDictionary(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.clock = Path(tempfile.mkdtemp()), Clock()
        self.turns, self.updated, self.count, self.log = {}, {}, 0, None
        self.reopen("incremental", 10_000)

    @rule(mode=st.sampled_from(["incremental", "incremental", "shadow", "legacy"]), cache=st.sampled_from([0, 10_000]))
    def reopen(self, mode, cache):
        if self.log:
            assert self.log.counters.shadow_matches == self.log.counters.shadow_writes
            self.log.close()
        limits = {"retention_seconds": RETENTION, "blob_retention_seconds": 0, "blob_threshold_bytes": 30}
        self.log = open_log(self.folder, self.clock, storage_mode=mode, cache_bytes=cache, **limits)

    def save(self, history, parent, thread):
        self.count += 1
        saved = turn(self.count, history, parent, thread, pending=history[-1:])
        self.log.save(saved)
        self.turns[saved.header.response_id], self.updated[thread] = saved, self.clock.now
        return saved

    @rule(history=st.lists(items, max_size=3), thread=st.sampled_from("ab"))
    def start(self, history, thread):
        self.save(history, None, thread)

    @precondition(lambda self: self.turns)
    @rule(item=items, times=st.sampled_from([1, 1, 2, 21]))
    def go_on(self, item, times):
        last = list(self.turns.values())[-1]
        for _ in range(times):
            last = self.save([*last.items, item], last.header.response_id, last.header.thread)

    @precondition(lambda self: self.turns)
    @rule(data=st.data(), new=st.lists(items, max_size=2), thread=st.sampled_from("aab"), from_head=st.booleans())
    def branch_or_rewrite(self, data, new, thread, from_head):
        parent = self.turns[list(self.turns)[-1] if from_head else data.draw(st.sampled_from(list(self.turns)))]
        start = data.draw(st.integers(0, len(parent.items)))
        history = parent.items[:start] + new + parent.items[start + data.draw(st.integers(0, 3)) :]
        self.save(history, parent.header.response_id, thread)

    @rule(seconds=st.sampled_from([0, 40, 70]))
    def clean_up(self, seconds):
        self.clock.now += seconds
        upkeep.clean_up(self.log)
        for name, saved in list(self.turns.items()):
            if self.updated[saved.header.thread] <= self.clock.now - RETENTION:
                assert self.log.load("me", name) is None
                del self.turns[name]

    @invariant()
    def the_latest_turns_read_back(self):
        for name in list(self.turns)[-3:]:
            assert self.log.load("me", name) == self.turns[name]

    def teardown(self):
        self.reopen("incremental", 0)
        assert {name: self.log.load("me", name) for name in self.turns} == self.turns
        assert not any(problem for _, problem in upkeep.verify(self.log))
        self.log.close()
        shutil.rmtree(self.folder)


TestLogAndDictionary = LogAndDictionary.TestCase
TestLogAndDictionary.settings = settings(max_examples=settings().max_examples // 4, stateful_step_count=20)
