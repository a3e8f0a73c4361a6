"""What users stored with a release opens in every later one. The files in fixtures/format-N are never rewritten."""

import hashlib
import json
import shutil

import pytest

from relaycore.journal import Journal
from storage import Config, SessionLog, upkeep
from tests.build import ROOT, request, user
from tests.harness import Relay, relaycore

FORMAT_1 = ROOT / "fixtures/format-1"
FOREVER = 10**12


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(FORMAT_1 / "home", tmp_path / "home")


def test_the_session_log_opens_whole(home):
    log = SessionLog(Config(home, retention_seconds=FOREVER))
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    found = {name: hashlib.sha256(json.dumps(log.load(None, name).items).encode()).hexdigest() for name in expected}
    assert (found, len(found)) == (expected, 28)
    assert [problem for _, problem in upkeep.verify(log) if problem] == []


def test_its_marks_still_open_a_sealed_compaction(world, home):
    with Relay(home.parent, [*world.settings, f"relay_session_retention_seconds={FOREVER}"]) as relay:
        relay.post(request([user(), json.loads((FORMAT_1 / "compaction.json").read_text())]), "thread-1")
    assert "鹈鹕" in world.deepseek.requests[0].prompt


def test_the_journal_and_a_dump_open(home):
    failed = Journal(home).entries("Something new")[0]
    (explanation,) = json.loads(relaycore("explain", failed.id, "--json", "--home", home).stdout)
    assert (explanation["error"], explanation["after"]) == ("Something new.", "U R A C1 O1")
