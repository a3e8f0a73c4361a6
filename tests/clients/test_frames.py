"""The frames that a socket makes of an answer that comes as bytes, such as that to a stored prompt."""

import asyncio
import json

import pytest

from relaycore.proxy.websocket import FrameWriter
from tests.answer.streams import frames, said, sound


@pytest.mark.parametrize("size", [1, 50, 100_000])
def test_an_event_arrives_whole_wherever_the_bytes_are_cut(size):
    events, got = sound(said("Hello there.")), []
    body = b"".join(frames(events))

    async def send(payload):
        got.append(json.loads(payload))

    async def write():
        writer = FrameWriter(send, False, lambda *_: None)
        await writer.begin(200, ())
        for start in range(0, len(body), size):
            await writer.send(body[start : start + size])
        await writer.end()

    asyncio.run(write())
    assert got == events
