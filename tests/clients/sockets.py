"""A plain WebSocket client, and an upstream that stops in the middle of its answer."""

import json
import threading
import time
import uuid
from contextlib import contextmanager

from websockets.sync.client import connect

from relaycore.sim import DeepSeek, Reply
from tests.build import FLASH, SHELL
from tests.harness import CLIENT_KEY

ENDS = ("response.completed", "response.incomplete", "response.failed", "error")


class Socket:
    def __init__(self, connection, thread):
        self.connection, self.thread = connection, thread

    def send(self, **frame):
        self.connection.send(json.dumps(frame, ensure_ascii=False))

    def create(self, given, after=None, model=FLASH, **fields):
        fields = {"tools": [SHELL], "store": False} | fields | ({"previous_response_id": after["id"]} if after else {})
        self.send(type="response.create", model=model, input=given, **fields)

    def until(self, *types):
        events = [json.loads(self.connection.recv(30))]
        while events[-1]["type"] not in (types or ENDS):
            events.append(json.loads(self.connection.recv(30)))
        return events

    def last_event(self, *arguments, **fields):
        self.create(*arguments, **fields)
        return self.until()[-1]

    def turn(self, *arguments, **fields):
        last = self.last_event(*arguments, **fields)
        assert last["type"] == "response.completed", last
        return last["response"]


@contextmanager
def socket_to(relay, path="/v1/responses", headers=None, **options):
    thread = str(uuid.uuid4())
    headers = {"authorization": f"Bearer {CLIENT_KEY}", "thread-id": thread} | (headers or {})
    url = path if "://" in path else f"ws://127.0.0.1:{relay.port}{path}"
    with connect(url, additional_headers=headers, max_size=None, **{"proxy": None} | options) as connection:
        yield Socket(connection, thread)


class Stalling:
    """Answers the first request up to its first event of a type, and then only keeps the connection alive."""

    def __init__(self, script, last_type="response.output_text.delta"):
        self.upstream, self.last_type = DeepSeek(script), last_type
        self.has_stalled, self.was_closed = threading.Event(), threading.Event()

    def __call__(self, request):
        reply = self.upstream(request)
        return reply if self.has_stalled.is_set() else Reply(200, self._stalled(reply.chunks))

    def _stalled(self, chunks):
        try:
            for chunk in chunks:
                yield chunk
                if chunk.startswith(f"event: {self.last_type}\n".encode()):
                    break
            self.has_stalled.set()
            for _ in range(3000):
                time.sleep(0.02)
                yield b"\n\n"
        except GeneratorExit:
            self.was_closed.set()
