"""The relay says who it is to `install`, `status` and `doctor`."""

import json
import os
from collections.abc import Callable

from mitmproxy import http

from relaycore.mitm import gate
from relaycore.mitm.reload import Reloader
from relaycore.turn import Engine


class StatusProbe:
    def __init__(self, engine: Callable[[], Engine | None], reloader: Reloader) -> None:
        self._engine, self._reloader = engine, reloader

    def request(self, flow: http.HTTPFlow) -> None:
        if flow.live and gate.is_probe(flow) and (engine := self._engine()):
            channels = engine.router.channels.values()
            keyless = {one.name: one.key_source for one in channels if one.key_source and not engine.keys.has_key(one)}
            about = {
                "pid": os.getpid(),
                "home": str(engine.settings.home),
                "missing_keys": keyless,
                "settings_problem": engine.keys.redactor().text(self._reloader.problem),
                "needs_restart": self._reloader.needs_restart,
            }
            flow.response = http.Response.make(200, json.dumps(about), {"content-type": "application/json"})
