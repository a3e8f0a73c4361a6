"""The bounds on what sockets remember."""

import json

import pytest

from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.limits import MAX_BODY_BYTES
from relaycore.core.wire.websocket import read_frame
from relaycore.proxy.websocket import ResponseHistory, assemble, new_history_cache
from tests.build import user


def frame(**fields):
    return read_frame(json.dumps({"model": "m", "previous_response_id": "r", "input": [user()], **fields}).encode())


def test_a_history_counts_toward_the_limit_on_a_request():
    with pytest.raises(RelayError, match="limit of 128 MiB"):
        assemble(frame(), ResponseHistory("r", [], MAX_BODY_BYTES - 10))


def test_what_every_frame_repeats_does_not_count():
    assert assemble(frame(instructions="x" * 10_000), ResponseHistory("r", [], 1000)).input_size < 1200


def test_the_least_recent_history_goes_first():
    histories = new_history_cache()
    for lane in range(3):
        histories[lane] = ResponseHistory("r", [], MAX_BODY_BYTES)
    assert list(histories) == [1, 2]
