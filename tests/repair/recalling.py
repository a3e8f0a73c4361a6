"""Recall and repair over a real session log, with no relay around them."""

import asyncio
from dataclasses import replace

from relaycore.config.routing.routes import Destination
from relaycore.config.settings import load_settings
from relaycore.core.repair import repair
from relaycore.core.wire.events import Answer
from relaycore.proxy.history.recall import RecallCache, RecallContext, Recalled
from relaycore.proxy.history.store import HistoryRecord, HistoryStore, wait_for_write
from storage import SessionLog
from tests.build import FLASH, target_for


class Thread:
    def __init__(self, home):
        self.settings = load_settings(None, [f"relay_home={home}"])
        self.store, self.cache, self.answers = HistoryStore(SessionLog(self.settings.storage)), RecallCache(), 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.close()

    def answered(self, body, items):
        """By the account `maker`, through another relay, so that only the log knows."""
        self.answers += 1
        answer = Answer({"id": f"resp_{self.answers}"}, items, "completed")
        destination = Destination(self.settings.router.channels["deepseek"], FLASH)
        recalled = Recalled(body, body, "t")
        record = HistoryRecord("me", recalled, answer, destination, "maker", False, frozenset(), bytes, False)
        asyncio.run(wait_for_write(self.store.record(record, RecallCache()), 10))

    def sent(self, body, profile="deepseek", account="maker"):
        target = target_for(profile, body["model"])
        recall_context = RecallContext("me", "t", True, target.profile, account)
        result = asyncio.run(self.store.recall_by_id(body, recall_context))
        asyncio.run(self.store.recall_remaining(result, recall_context, self.cache, True))
        return repair(result.body, replace(target, foreign=result.foreign)).body["input"]
