"""The relay says who it is to `install`, `status` and `doctor`."""

import json
import os
from collections.abc import Callable

from mitmproxy import http

from relaycore.mitm import gate
from relaycore.turn import Engine


class Probe:
    def __init__(self, engine: Callable[[], Engine | None]) -> None:
        self._engine = engine

    def request(self, flow: http.HTTPFlow) -> None:
        if flow.live and gate.is_probe(flow) and (engine := self._engine()):
            channels = engine.router.channels.values()
            keyless = {one.name: one.key_source for one in channels if one.key_source and not engine.keys.has_key(one)}
            about = {"pid": os.getpid(), "home": str(engine.settings.home), "missing_keys": keyless}
            flow.response = http.Response.make(200, json.dumps(about), {"content-type": "application/json"})
