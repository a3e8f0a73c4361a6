"""The frames that a socket makes of an answer that comes as bytes, such as that to a stored prompt."""

import asyncio
import json

import pytest

from relaycore.core.wire.errors import RelayError
from relaycore.proxy.websocket import FrameWriter
from tests.answer.streams import frames, said, sound


def written(chunks):
    got = []

    async def send(payload):
        got.append(json.loads(payload))

    async def write():
        writer = FrameWriter(send, False, lambda *_: None)
        await writer.begin(200, ())
        for chunk in chunks:
            await writer.send(chunk)
        await writer.end()

    asyncio.run(write())
    return got


def with_invalid(kind):
    """Return an answer's frames, in which the events of this type are not JSON."""
    events = sound(said("Hello there."))
    pairs = zip(events, frames(events), strict=True)
    return [frame.replace(b"}\n\n", b",}\n\n") if event["type"] == kind else frame for event, frame in pairs]


@pytest.mark.parametrize("size", [1, 50, 100_000])
def test_an_event_arrives_whole_wherever_the_bytes_are_cut(size):
    events = sound(said("Hello there."))
    body = b"".join(frames(events))
    assert written(body[start : start + size] for start in range(0, len(body), size)) == events


def test_an_answer_completes_without_a_delta_that_is_not_json():
    assert written(with_invalid("response.output_text.delta"))[-1]["type"] == "response.completed"


def test_an_answer_fails_if_a_finished_item_is_not_json():
    with pytest.raises(RelayError, match="ended before the response did"):
        written(with_invalid("response.output_item.done"))
