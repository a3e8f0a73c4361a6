"""The stores of replaced settings are closed without holding up the event loop."""

import threading

from relaycore.config.settings import load_settings
from relaycore.mitm.reload import Runtime
from storage import upkeep
from tests.harness import channels


def test_closing_does_not_wait_for_a_clean_up_of_the_log(tmp_path, monkeypatch):
    has_begun, may_end, is_closed = threading.Event(), threading.Event(), threading.Event()
    monkeypatch.setattr(upkeep, "clean_up", lambda log: has_begun.set() or may_end.wait(10))
    settings = load_settings(None, [f"relay_home={tmp_path}", *channels()])
    runtime = Runtime(settings, {})
    monkeypatch.setattr(runtime.engine.history.log, "close", is_closed.set)
    runtime.engine.history.clean_up()
    assert has_begun.wait(10)

    runtime.close_in_background()
    assert not is_closed.is_set()
    may_end.set()
    assert is_closed.wait(10)
