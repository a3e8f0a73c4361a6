"""What a thread's next turn must find: its target after a reload, and its last turn in the session log."""

import asyncio
import time

from relaycore.config.settings import load_settings
from relaycore.proxy.history import store
from relaycore.proxy.turn import Engine
from relaycore.proxy.turn.ports import Collector
from relaycore.sim import GenericSimulator, Server
from tests.build import request
from tests.harness import DEAD_END, Relay, channels
from tests.healing.in_process import run_turn
from tests.healing.upstreams import error, in_turn


def test_a_thread_keeps_its_target_through_a_reload(tmp_path):
    refuses_once = in_turn([error("Incorrect API key provided", 401, code="invalid_api_key")], GenericSimulator())
    with Server(refuses_once) as first, Server(GenericSimulator()) as second:
        targets = [
            f"relay_channel=name={name} kind=generic url={one.url}" for name, one in (("a", first), ("b", second))
        ]
        with Relay(tmp_path, [*channels(), *targets, "relay_route=m=a,b", "relay_session_log=false"]) as relay:
            assert relay.post(request("U", "m"), "thread").headers["x-relay-failover"] == "b:m"
            relay.home.mkdir(exist_ok=True)
            (relay.home / "mitm.conf").write_text("relay_keep_failures: 3\n")
            after_reload = relay.post(request("U A U", "m"), "thread")
            assert "the new settings are in force" in relay.log
    assert after_reload.headers.get("x-relay-failover") == "b:m"


def test_the_last_event_waits_until_the_turn_is_in_the_log(tmp_path, monkeypatch):
    happened = []

    def slow_save(log, turn):
        time.sleep(0.2)
        happened.append("saved")

    async def send(self, data, events=()):
        if b"response.completed" in data:
            happened.append("last event")

    monkeypatch.setattr(store, "save", slow_save)
    monkeypatch.setattr(Collector, "send", send)
    flags = [f"relay_home={tmp_path}", *channels(), f"relay_channel=name=c kind=generic url={DEAD_END}"]
    engine = Engine(load_settings(None, [*flags, "relay_route=*=c"]), {})
    asyncio.run(run_turn(engine, GenericSimulator(), {"model": "m", "input": "Hello", "stream": True}, is_codex=False))
    assert happened == ["saved", "last event"]
