"""The session log beside a real mitmdump."""

import json
from concurrent.futures import ThreadPoolExecutor

import orjson
import pytest

from storage import Config, SessionLog, upkeep
from tests.build import request, user
from tests.harness import Relay, relaycore, until
from tests.large_state import fill_log
from tests.storage_log.turns import sql


def chain(relay, goes_on):
    """Each turn needs the one before it from the log, so a lost turn fails the next."""
    ids = []
    while len(ids) < 3 or goes_on():
        answer = relay.post(request([user()], previous_response_id=ids[-1] if len(ids) % 10 else None), "live")
        assert answer.status_code == 200, answer.text
        ids.append(answer.json()["id"])
    return ids


@pytest.mark.slow
def test_no_turn_is_lost_to_the_relays_clean_up_or_to_prune(world, tmp_path):
    home = tmp_path / "home"
    log = SessionLog(Config(home))

    def has_expired_rows():
        return sql(home, "SELECT 1 FROM responses_chat_turns WHERE created_at = 1 LIMIT 1")

    fill_log(home, 30, 30)
    with Relay(tmp_path, world.settings) as relay, ThreadPoolExecutor(1) as pool:
        ids = chain(relay, has_expired_rows)
        fill_log(home, 30, 30, prefix="later")
        before = upkeep.sizes(log)["database_bytes"]
        pruning = pool.submit(relaycore, "sessions", "prune", "--json", "--home", home)
        ids += chain(relay, lambda: not pruning.done())
    assert json.loads(pruning.result().stdout)["threads"] == 27
    assert [header.response_id for header in upkeep.turns(log, "live")] == ids
    assert has_expired_rows() == []
    assert upkeep.sizes(log)["database_bytes"] < before
    assert [problem for _, problem in upkeep.verify(log) if problem] == []
    assert "locked" not in relay.log


def test_long_integers_and_half_characters_are_recorded(world):
    item = {**user("half \ud83d of it"), "n": 2**70 + 1}
    response_id = world.relay.post(request([item], metadata={"n": -(10**30) - 1})).json()["id"]
    turn = until(lambda: SessionLog(Config(world.relay.home)).load(None, response_id))
    mended = {**item, **user("half \ufffd of it")}
    assert json.loads(orjson.dumps([turn.items[0], turn.settings["metadata"]])) == [mended, {"n": -(10**30) - 1}]
    shown = relaycore("sessions", "show", response_id, "--json", "--home", world.relay.home)
    assert json.loads(shown.stdout)["items"][0] == mended
