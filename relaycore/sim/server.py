"""Serve a simulator on a free loopback port."""

import json
import re
import ssl
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

import zstandard

from relaycore.sim.script import Rejection, Reply, Request, json_reply

_PATH = re.compile(r"^(/backend-api/codex|/openai/v1|/anthropic/v1|/v1|)(.*)")


def _no_models(request: Request) -> Reply:
    return json_reply({"object": "list", "data": []})


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream: Callable[[Request], Reply], tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.upstream = upstream
        """It answers at its own `path`, or else at `/responses`."""
        self.other_paths = {("GET", "/models"): _no_models}
        """By method, and path below the base. Any path that is not here gets a 404."""
        self.requests: list[Request] = []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *details: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        try:
            super().handle()
        except OSError:
            self.close_connection = True  # The client left, or a test's reply cut the connection.

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        plain = (
            zstandard.ZstdDecompressor().decompressobj().decompress(raw) if "content-encoding" in self.headers else raw
        )
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(json.loads(plain or "{}"), headers, self.path, raw)
        self.server.requests.append(request)
        base, name = _PATH.findall(self.path.partition("?")[0])[0]
        if (self.command, name) == ("POST", getattr(self.server.upstream, "path", "/responses")):
            reply = self.server.upstream(request)
        elif other := self.server.other_paths.get((self.command, name)):
            reply = other(request)
        else:
            reply = Rejection(f"Unknown request URL: {self.command} {base}{name}", "unknown_url", 404).reply()
        request.status = reply.status
        self.send_response(reply.status)
        chunked = "content-length" not in reply.headers
        for name, value in {"x-request-id": f"req_{len(self.server.requests)}", **reply.headers}.items():
            self.send_header(name, value)
        if chunked:
            self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in filter(None, reply.chunks):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked else chunk)
        self.wfile.write(b"0\r\n\r\n" * chunked)

    do_GET = do_DELETE = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        pass
