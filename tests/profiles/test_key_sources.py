"""A key's file or command can be slow, stuck or endless, and costs only its own channel's turns."""

import asyncio
import os
import sys
import threading

import pytest

from relaycore.config.routing.credentials import ClientIdentity
from relaycore.config.routing.keys import Keys, command_words, start_fetching
from relaycore.config.routing.routes import Router
from relaycore.core.wire.errors import RelayError


def keys_with(*sources):
    specs = [f"name=c{number} kind=generic url=http://127.0.0.1:9 {one}" for number, one in enumerate(sources)]
    channels = list(Router(specs).channels.values())[-len(sources) :]
    return Keys(channels, {}), *channels


def test_abandoned_turns_share_one_run_and_hold_up_no_other_channel(tmp_path):
    script = f"echo run >> {tmp_path}/runs; until test -e {tmp_path}/go; do sleep 0.02; done; echo slow-key"
    keys, slow, quick = keys_with(f'''key_command="sh -c '{script}'"''', 'key_command="echo quick-key"')

    async def turns():
        threads = threading.active_count()
        waiting = [asyncio.create_task(keys.credential_when_ready(slow, ClientIdentity())) for _ in range(50)]
        assert (await keys.credential_when_ready(quick, ClientIdentity())).key == "quick-key"
        assert threading.active_count() <= threads + 2
        for task in waiting[1:]:
            task.cancel()
        (tmp_path / "go").touch()
        return (await waiting[0]).key

    assert asyncio.run(turns()) == "slow-key"
    newer, same = keys_with(f'''key_command="sh -c '{script}'"''')
    newer.take_over(keys)
    assert newer.credential(same, ClientIdentity()).key == "slow-key"
    assert (tmp_path / "runs").read_text() == "run\n"
    newer.forget(same)
    newer.credential(same, ClientIdentity())
    assert (tmp_path / "runs").read_text() == "run\nrun\n"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ('key_command="sleep 5"', "did not end"),
        ('key_command="head -c 50000000 /dev/zero"', "more than 64 KiB"),
        ("key_file={folder}/large", "more than 64 KiB"),
        ("key_file={folder}/pipe", "did not end"),
        ('key_command="false"', "status 1"),
        ('key_command="no-such-program"', "No such file"),
        ('''key_command="echo 'open"''', "No closing quotation"),
    ],
)
def test_a_source_that_gives_no_key_says_why(tmp_path, monkeypatch, source, reason):
    monkeypatch.setattr("relaycore.config.routing.keys.SECONDS", 0.2 if reason == "did not end" else 20)
    (tmp_path / "large").write_bytes(b"k" * 100_000)
    os.mkfifo(tmp_path / "pipe")
    keys, channel = keys_with(source.format(folder=tmp_path))
    with pytest.raises(RelayError, match=reason):
        asyncio.run(keys.credential_when_ready(channel, ClientIdentity()))


def test_a_command_may_leave_an_agent_running():
    keys, channel = keys_with('''key_command="sh -c 'sleep 2 & echo the-key'"''')
    assert start_fetching(channel).result(1.9) == keys.credential(channel, ClientIdentity()).key == "the-key"


def test_on_windows_a_path_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    words = command_words(r'C:\Tools\op.exe read "C:\My keys\#1"')
    assert words == [r"C:\Tools\op.exe", "read", r"C:\My keys\#1"]
