"""An upstream that does as little as it can: it reads the body, and answers as the `x-bench` header asks."""

import itertools
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import orjson

from bench.threads import round_items

_ids = itertools.count()


def _responses_events(number, gpt, deltas, delta_bytes):
    reasoning, call, _ = round_items(number, gpt)
    if not gpt:
        arguments = orjson.dumps({"input": call["input"]}).decode()
        call = {"type": "function_call", "id": f"fc_{number}", "call_id": call["call_id"]}
        call |= {"name": "functions_exec", "arguments": arguments}
    response = {"id": f"resp_{next(_ids)}", "object": "response"}
    yield {"type": "response.created", "response": response}
    for _ in range(deltas):
        place = {"item_id": "msg_0", "output_index": 2, "content_index": 0}
        yield {"type": "response.output_text.delta", **place, "delta": "x" * delta_bytes, "logprobs": []}
    for index, item in enumerate((reasoning, call)):
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": {**response, "output": [reasoning, call]}}


def _chat_frames():
    for delta, finish in (({"role": "assistant", "content": "x"}, None), ({}, "stop")):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}
        yield b"data: %b\n\n" % orjson.dumps(chunk)
    yield b"data: [DONE]\n\n"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        # A WebSocket frame can set only headers that are Codex's.
        asked = self.headers.get("x-bench") or self.headers.get("x-codex-bench", "0 0 1 4")
        events = _responses_events(*map(int, asked.split()))
        frames = [
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps({**event, "sequence_number": number}))
            for number, event in enumerate(events)
        ]
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
        pause = float(self.headers.get("x-pause", 0))
        for frame in (*(_chat_frames() if "chat" in self.path else frames), b""):
            if pause:
                time.sleep(pause)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(frame), frame))

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    import sys

    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
