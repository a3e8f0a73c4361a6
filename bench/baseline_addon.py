"""Bare mitmproxy, streaming. With FLOOR set it also parses and writes each request once, as any rewriter must."""

import os

import orjson


def request(flow):
    if os.environ.get("FLOOR"):
        flow.request.content = orjson.dumps(orjson.loads(flow.request.raw_content))


def responseheaders(flow):
    flow.response.stream = True
