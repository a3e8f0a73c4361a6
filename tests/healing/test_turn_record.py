"""The record that a turn leaves."""

from relaycore.proxy.turn.attempt import Purpose
from relaycore.proxy.turn.turn import Ending
from relaycore.sim import GenericSimulator
from tests.build import request
from tests.healing.in_process import InProcess
from tests.healing.upstreams import error, in_turn

BODY = request("U", "m", stream=True)


def test_it_lists_every_request_with_its_usage(tmp_path):
    record = InProcess(tmp_path).ask(BODY, in_turn([error("No.")], GenericSimulator())).record
    assert record.ending is Ending.COMPLETED
    assert [one.purpose for one in record.requests] == [Purpose.ANSWER, Purpose.CONTROL, Purpose.ANSWER]
    assert [one.status for one in record.requests] == [400, 200, 200]
    assert record.requests[-1].input_tokens == record.entry.input_tokens > 0


def test_a_turn_that_fails_is_no_longer_running(tmp_path):
    relay = InProcess(tmp_path)
    assert relay.ask(BODY, lambda _: error("Incorrect API key provided", 401)).record.ending is Ending.ERROR
    assert relay.engine.running == {}
