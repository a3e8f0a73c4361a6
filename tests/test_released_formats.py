"""What users stored with a release opens in every later one. The files in fixtures/format-N are never rewritten."""

import hashlib
import json
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict

import orjson
import pytest
from click.testing import CliRunner
from mitmproxy import io

from relaycore.cli import main
from relaycore.config.costs import Bill, parse_prices
from relaycore.config.routing.providers import CodexProviders
from relaycore.proxy.healing.lessons import LessonStore
from relaycore.records.journal import Journal, JournalEntry
from storage import Config, LoggedTurn, SessionLog, upkeep
from tests.build import ROOT, request, user
from tests.harness import Relay, clean_environment, relaycore

FIXTURES = ROOT / "fixtures"
FOREVER = 10**12


def home_of(number, folder):
    return shutil.copytree(FIXTURES / f"format-{number}/home", folder / "home")


def explained(source, home):
    (explanation,) = json.loads(relaycore("explain", source, "--json", "--home", home).stdout)
    return explanation


def hash_of(items):
    return hashlib.sha256(json.dumps(json.loads(orjson.dumps(items))).encode()).hexdigest()


@pytest.mark.parametrize(("number", "turns"), [(1, 28), (2, 26), (3, 25)])
def test_the_session_log_opens_whole_and_its_threads_go_on(tmp_path, number, turns):
    config = Config(home_of(number, tmp_path), retention_seconds=FOREVER)
    expected, log = json.loads((FIXTURES / f"format-{number}/expected.json").read_text()), SessionLog(config)
    assert len(expected) == turns
    for name in list(expected):
        old = log.load(None, name)
        items = [*old.items, user()]
        log.save(LoggedTurn(old.header._replace(response_id=f"after {name}", parent_id=name), items, old.settings))
        expected[f"after {name}"] = hash_of(items)
    assert upkeep.clean_up(log) == (0, 0)
    assert {name: hash_of(SessionLog(config).load(None, name).items) for name in expected} == expected
    assert [problem for _, problem in upkeep.verify(log) if problem] == []


def test_its_marks_still_open_a_sealed_compaction(world, tmp_path):
    home_of(1, tmp_path)
    with Relay(tmp_path, [*world.settings, f"relay_session_retention_seconds={FOREVER}"]) as relay:
        relay.post(request([user(), json.loads((FIXTURES / "format-1/compaction.json").read_text())]), "thread-1")
    assert "鹈鹕" in world.deepseek.requests[0].prompt


def test_a_deleted_response_stays_deleted(tmp_path):
    log = SessionLog(Config(home_of(2, tmp_path), retention_seconds=FOREVER))
    (header,) = upkeep.turns(log, "thread-3")
    assert log.load(None, header.response_id) is None


@pytest.mark.parametrize("number", [1, 2])
def test_the_journal_keeps_every_row_and_takes_new_ones(tmp_path, number):
    home = home_of(number, tmp_path)
    with closing(sqlite3.connect(home / "turns.db")) as connection:
        connection.row_factory = sqlite3.Row
        rows = [dict(row) for row in connection.execute("SELECT * FROM turns ORDER BY time, rowid")]
    rows = [row | {name: json.loads(row[name]) for name in row.keys() & {"repairs", "attempts"}} for row in rows]
    new = JournalEntry("new", FOREVER, attempts=[{"status": 400}], cache_break="tools")
    with closing(Journal(home)) as journal:
        journal.add(new)
        assert len(rows) > 25
        assert [asdict(entry) for entry in journal.entries()[:-1]] == [asdict(JournalEntry(**row)) for row in rows]
        assert journal.entries("new", latest=1) == [new]


def shown(turn_id, home):
    flags = ["--home", str(home), "--set", f"relay_session_retention_seconds={FOREVER}"]
    return json.loads(CliRunner().invoke(main, [*flags, "show", turn_id, "--json"], catch_exceptions=False).stdout)


def test_a_turn_from_before_checksums_is_shown_and_not_called_exact(tmp_path):
    home = home_of(2, tmp_path)
    report = shown(Journal(home).entries("thread-4")[0].id, home)
    assert report["proof"] == "unchecked"
    assert "novelty" in report["client"]
    assert bool(report["answer"]["output"]) is True


def test_a_journal_of_format_3_keeps_what_each_turn_did(tmp_path):
    home = home_of(3, tmp_path)
    with closing(Journal(home)) as journal:
        journal.add(JournalEntry("new", FOREVER))
        assert len(journal.entries()) == 27
        taught, child = journal.latest_of("thread-4"), journal.latest_of("thread-5")
    (lesson,) = (json.loads(path.read_text()) for path in (home / "lessons").iterdir())
    assert taught.lessons == [{"id": lesson["id"], "remedy": lesson["remedy"]}]
    assert "image" in taught.losses[0]
    assert child.label == "sub-agent"
    assert child.parent_thread == "thread-1"
    assert child.first_byte_ms > 0
    sent = json.dumps(shown(taught.id, home)["sent"])
    assert "input_image" not in sent
    assert "image" in sent


def test_a_journal_of_format_4_keeps_its_costs_and_what_budgets_have_counted(tmp_path):
    shutil.copy(FIXTURES / "turns-4/turns.db", tmp_path)
    with closing(Journal(tmp_path)) as journal:
        costs = [str(Bill.of([entry.priced([])])) for entry in journal.entries()]
        assert costs == ["1.0000 CNY", "1.0000 CNY", "0.2500 USD", "~0.2100 USD", "local", "unknown"]
        assert journal.spent_by("thread-1", "", "CNY") == {("gateway", "own", "own"): 2}
        assert not journal.is_first_warning("limit=2.4 currency=CNY per=thread model=own thread-1")


@pytest.mark.parametrize("number", [1, 2, 3])
def test_turns_from_before_stored_costs_have_the_users_price(tmp_path, number):
    prices = parse_prices(["model=* input=1 output=1 currency=EUR"])
    with closing(Journal(home_of(number, tmp_path))) as journal:
        entries = journal.entries()
    tokens = sum(entry.input_tokens + entry.output_tokens for entry in entries)
    assert Bill.of(entry.priced(prices) for entry in entries).amounts["EUR"] * 1_000_000 == tokens > 0


def test_a_confirmed_lesson_stays_confirmed(tmp_path, monkeypatch):
    monkeypatch.setattr("relaycore.proxy.healing.lessons.THREAD_LESSON_SECONDS", FOREVER)
    (lesson,) = LessonStore(home_of(3, tmp_path), FOREVER).all()
    assert lesson.is_confirmed is True
    assert lesson.loses == ("image",)
    assert lesson.thread == "thread-4"


@pytest.mark.parametrize(("thread", "signature"), [("thread-2", '"signature"'), ("thread-3", '"thought_signature"')])
def test_signatures_in_an_envelope_of_version_1_still_go_back(tmp_path, thread, signature):
    home = home_of(3, tmp_path)
    report = shown(Journal(home).entries(thread)[3].id, home)
    assert json.dumps(report["client"]).count("relaycore.reasoning.1.") == 3
    values = set(re.findall(rf'{signature}: "([^"]+)"', json.dumps(report["sent"])))
    assert values and not any("skip" in value for value in values)


@pytest.mark.parametrize("source", ["home/failures/*.flow", "shared.json"])
def test_a_dump_and_a_shared_file_of_a_translated_turn_keep_their_place(tmp_path, source):
    explanation = explained(next((FIXTURES / "format-3").glob(source)), tmp_path)
    assert explanation["refusal"]["client_position"] == 4
    assert "moderation" in explanation["verdict"]


def test_a_dump_of_format_1_is_explained_and_shared(tmp_path):
    home = home_of(1, tmp_path)
    (failed,) = json.loads(relaycore("log", "Something new", "--json", "--home", home).stdout)
    explanation = explained(failed["id"], home)
    assert explanation["error"] == "Something new."
    assert explanation["after"] == "U R A C1 O1"
    assert relaycore("share", failed["id"], "-o", tmp_path / "out.json", "--home", home).returncode == 0


def test_the_dumps_of_every_release_answer_a_server_replay(world, tmp_path):
    dumps = sorted(FIXTURES.glob("format-[12]/home/failures/*.flow"))
    arguments = [word for dump in dumps for word in ("-S", dump)]
    with Relay(tmp_path, world.settings, *arguments, "--set", "keepserving", env={}) as relay:
        for dump in dumps:
            (flow,) = io.read_flows_from_paths([str(dump)])
            assert relay.post(flow.metadata["relaycore"]["request"]).content == flow.response.content
    assert len(dumps) == 2
    assert world.deepseek.requests == []


def test_a_shared_file_of_format_1_is_explained(tmp_path):
    path = FIXTURES / "late-preamble.json"
    assert json.loads(path.read_text())["relaycore"]["format"] == 1
    assert "late-preamble" in [finding["rule"] for finding in explained(path, tmp_path)["findings"]]


@pytest.mark.parametrize("source", ["home/failures/990d8531.flow", "shared.json"])
def test_a_dump_and_a_shared_file_of_format_2_keep_their_findings_and_attempts(tmp_path, source):
    explanation = explained(FIXTURES / "format-2" / source, tmp_path)
    assert [(finding["where"], finding["rule"]) for finding in explanation["findings"]] == [
        ("input[3]", "late-preamble")
    ]
    attempts = explanation["refusal"]["attempts"]
    assert [attempt["status"] for attempt in attempts] == [400] * 5
    assert attempts[-1]["remedy"] == "a short transcript"


def test_a_healed_turn_and_its_lessons_open(tmp_path):
    home = home_of(2, tmp_path)
    (healed,) = Journal(home).entries("thread-4")
    assert healed.ending == "completed"
    assert [attempt["status"] for attempt in healed.attempts] == [400, 400, 200]
    assert [lesson.remedy for lesson in LessonStore(home, FOREVER).all()] == [
        {"drop": ["novelty"]},
        {"drop": ["oddity"]},
    ]


def test_an_installation_still_routes_and_can_be_undone(tmp_path):
    saved, codex_home, state = FIXTURES / "format-2/install", tmp_path / "codex", tmp_path / "state"
    for folder in (codex_home, state / "installed/any"):
        folder.mkdir(parents=True)
    shutil.copy(saved / "providers.json", state / "installed/any")
    for name in ("config.toml", "relaycore-install.json"):
        (codex_home / name).write_text((saved / name).read_text().replace("STATE", str(state)))
    keys = re.findall(r"/via/([\w-]+)", (saved / "config.toml").read_text())
    assert [CodexProviders(state, {}).get(key).url for key in keys] == [
        "http://127.0.0.1:9/v1",
        "http://127.0.0.1:9/own",
    ]

    env = clean_environment(CODEX_HOME=str(codex_home), HOME=str(tmp_path), XDG_CONFIG_HOME=str(tmp_path), PATH="")
    record = codex_home / "relaycore-install.json"
    record.write_text((text := record.read_text()).replace('"format": 1', '"format": 2'))
    assert "newer release" in relaycore("--home", state, "uninstall", env=env).stderr
    record.write_text(text)
    assert relaycore("--home", state, "uninstall", env=env).returncode == 0
    assert (codex_home / "config.toml").read_bytes() == (saved / "before.toml").read_bytes()


def test_routes_of_format_1_still_hold_their_threads(world, tmp_path):
    """`thread-1` was served under `relay_route=mine=deepseek:deepseek-flash`, which this relay lacks."""
    shutil.copytree(FIXTURES / "routes-1", tmp_path / "home")
    with Relay(tmp_path, world.settings) as relay:
        error = relay.post(request("U", "mine"), "thread-1").json()["error"]
        assert error["code"] == "route_lost"
        assert "went to channel deepseek" in error["message"]
        assert world.openai.requests == []
        assert relay.post(request("U", "deepseek-v4-pro"), "thread-2").status_code == 200
        relay.post(request("U", "mine"), "a new thread")
        assert len(world.openai.requests) == 1
    with closing(sqlite3.connect(relay.home / "routes.db")) as connection:
        assert connection.execute("SELECT count(*) FROM routings").fetchone() == (3,)
