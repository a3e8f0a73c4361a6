"""The relay inside mitmweb."""

from pathlib import Path

from mitmproxy import options
from mitmproxy.tools.web.master import WebMaster

from relaycore.mitm import launch
from relaycore.settings import Settings


def serve(settings: Settings, modes: list[str], dump: Path | None, on_ready: launch.OnReady) -> None:
    def master_of(chosen: options.Options) -> WebMaster:
        master = WebMaster(chosen)
        chosen.update(rfile=str(dump) if dump else None, web_columns=["icon", "status", "time", "comment"])
        return master

    launch.serve(settings, modes, on_ready, master_of)
