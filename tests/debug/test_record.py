"""`show`, `diff` and `explain` tell what happened to a turn, by what its upstream saw."""

import json
import re
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from relaycore.core.repair.examples import image
from relaycore.core.wire.incremental import RequestChecksums
from relaycore.core.wire.items import without
from relaycore.sim import DeepSeek, OpenAI, Reply, Say, ScriptedCall
from relaycore.sim.script import Rejection
from tests.build import FLASH, PRO, capture, history, output, request, user
from tests.harness import CLIENT_KEY, KEYS, Codex, clean_environment, events_of, output_of, until
from tests.models import errand_runner
from tests.threads import rollouts

LONG = [user("words " * 3000)]
UPSTREAM_OF = {FLASH: "deepseek", PRO: "deepseek", "gpt-5.5": "openai", "chat": "chat", "messages": "messages"}


def assert_exact(desk, turn, seen):
    shown = desk.report("show", turn)
    assert shown["sent"] == without(seen.body, "client_metadata")
    assert shown["proof"] == "checked"
    return shown


def codex_request(items, model=FLASH, **fields):
    return request(items, model, stream=True, store=False, **fields)


@pytest.mark.parametrize("model", [FLASH, "gpt-5.5", "chat", "messages"])
@pytest.mark.parametrize(
    "name", ["lite_parallel_then_preamble", "classic_tool_search_mcp_images", "compact_local_request", "subagent_child"]
)
def test_a_turn_that_went_well_is_rebuilt_as_it_was_sent(desk, name, model):
    body = capture(name)["body"] | {"model": model}
    turn = desk.turn(body)
    shown = assert_exact(desk, turn, getattr(desk, UPSTREAM_OF[model]).requests[-1])
    assert without(shown["client"], "client_metadata") == without(body, "client_metadata")
    answered = [item for item in output_of(desk.response) if "relaycore" not in item["id"]]
    assert shown["answer"]["output"] == answered
    assert shown["turn"]["label"] == {"compact_local_request": "compaction", "subagent_child": "sub-agent"}.get(
        name, ""
    )


@pytest.mark.parametrize("model", [FLASH, "chat", "messages"])
def test_every_turn_of_a_thread_is_rebuilt_whatever_came_after(desk, model):
    """Reasoning that the client drops, signatures that it keeps, a tool that joins late, and a compaction."""
    server = getattr(desk, UPSTREAM_OF[model])
    server.upstream.script = lambda _: Say(calls=[ScriptedCall("shell", {})])
    items, turns, tools = [user()], [], request([])["tools"]
    for number in range(3):
        tools = [*tools, {**tools[0], "name": f"tool_{number}"}]
        turns.append(desk.turn(codex_request(items, model, tools=tools)))
        said = [item for item in output_of(desk.response) if model != FLASH or item["type"] != "reasoning"]
        items = [*items, *said, output(said[-1]["call_id"])]
    server.upstream.script = lambda _: Say("The summary.")
    compaction = {"x-codex-turn-metadata": json.dumps({"request_kind": "compaction"})}
    turns.append(desk.turn(codex_request([*items, user("Sum up.")], model, tools=[], client_metadata=compaction)))
    for turn, seen in zip(turns, server.requests, strict=True):
        assert_exact(desk, turn, seen)


@pytest.mark.parametrize("model", [FLASH, "gpt-5.5"])
def test_a_client_that_sends_text_and_response_ids_is_rebuilt_too(desk, model):
    first = {"input": "Hello, 鹈鹕.", "model": model}
    turns = [desk.turn(json.dumps(first, indent=1).encode())]
    second = {"model": model, "input": "And then?", "previous_response_id": desk.response.json()["id"]}
    turns.append(desk.turn(second))
    for turn, seen in zip(turns, getattr(desk, UPSTREAM_OF[model]).requests, strict=True):
        shown = assert_exact(desk, turn, seen)
    assert shown["client"]["previous_response_id"] == second["previous_response_id"]
    assert "Hello" not in json.dumps(shown["client"])


def test_a_rebuild_that_is_not_exact_says_so_and_keeps_no_key(desk):
    turn = desk.turn(codex_request([user(f"my key is {CLIENT_KEY}"), *history("R C1 A O1")]))
    result = desk.run("show", turn, "--sent", "--json")
    assert ("NOT EXACT" in result.stderr) == 1
    assert (CLIENT_KEY in result.output) == 0
    assert ("input" in json.loads(result.stdout)) == 1
    assert [finding["rule"] for finding in desk.report("explain", turn)[0]["findings"]] == ["late-preamble"]


def test_any_change_to_a_request_changes_its_checksum():
    items, thread = history("U R C1 O1 R A U"), RequestChecksums()
    bodies = [request(items[:4]), request(items), request(items[:2] + items[3:]), request(items[::-1])]
    bodies += [request(items, temperature=1), request(items, temperature=True), request("U") | {"input": "<text 0>"}]
    sums = [thread.of(body, None) for body in (*bodies, request("U"))]
    assert sums == [RequestChecksums().of(body, None) for body in (*bodies, request("U"))]
    assert len(set(sums)) == len(sums)


def test_a_history_that_was_restored_is_not_called_lost(desk):
    desk.openai.upstream = OpenAI(lambda _: Say("Sealed."))
    desk.turn(codex_request([user("the needle"), *history("A U"), {"type": "compaction_trigger"}], "gpt-5.5"))
    turn = desk.turn(codex_request([*output_of(desk.response), user("Go on.")]))
    assert "the needle" in desk.deepseek.requests[0].prompt
    assert_exact(desk, turn, desk.deepseek.requests[0])
    printed = desk.run("explain", turn).stdout
    assert "recalled-compaction" in printed
    assert re.search(r"\blost\b|\bsealed\n", printed) is None


def test_a_lesson_that_dropped_an_image_is_named_with_its_undoing(desk):
    def refuse(body):
        if "input_image" in json.dumps(body):
            raise Rejection("This model does not support image input.")

    desk.deepseek.upstream = DeepSeek(check=refuse)
    body = codex_request([{"role": "user", "content": [image()]}])
    healed, _, taught = (desk.turn(body) for _ in range(3))
    assert re.search(r"attempt 1 .*400 This model does not.*attempt \d .*-> 200", desk.run("show", healed).stdout, re.S)
    assert_exact(desk, taught, desk.deepseek.requests[-1])
    result = desk.run("explain", taught)
    (lesson,) = (one["id"] for one in desk.report("lessons") if one["thread"] == desk.thread)
    assert result.exit_code == 1
    assert "an image was left out" in result.stdout
    assert re.search(rf"^  next .*relaycore lessons forget {lesson}", result.stdout, re.M)
    desk.run("lessons", "forget", lesson)
    assert_exact(desk, taught, desk.deepseek.requests[-1])
    assert "- " in desk.run("diff", taught).stdout.partition("input[0]")[2]


def test_a_miss_is_blamed_on_what_changed_and_never_on_an_alias_or_a_refusal(desk):
    first = desk.turn(codex_request([*LONG, *history("R A U")], "ds/gpt-6.1-sol"))
    desk.deepseek.upstream, cached = lambda _: Rejection("No.", status=403).reply(), desk.deepseek.upstream
    desk.turn(codex_request(LONG, PRO))
    desk.deepseek.upstream = cached
    kept = desk.turn(codex_request([*LONG, *history("R A U R A U")]))
    assert re.search("cache  |missed", desk.run("explain", kept).stdout) is None
    assert "the earlier prompt is kept whole" in desk.run("diff", first, kept).stdout
    missed = desk.turn(codex_request([user("other " * 3000), *history("R A U R A U")]))
    printed = desk.run("explain", missed).stdout
    assert re.search(rf"tokens that turn {kept} had sent were not cached: an earlier item was rewritten", printed)
    assert f"relaycore diff {kept} {missed}" in printed
    assert re.search(r"~ input\[0] user.*broke at item 0 of 7", desk.run("diff", kept, missed).stdout, re.S)


@pytest.mark.parametrize(("named", "is_another"), [("deepseek-flash-2026-01-01", False), ("tiny-model", True)])
def test_the_time_and_the_model_that_answered_are_told(desk, named, is_another):
    def slow(seen):
        frames = [frame.replace(FLASH.encode(), named.encode()) for frame in DeepSeek()(seen).chunks]
        return Reply(200, (time.sleep({0: 0.1, 3: 0.3}.get(at, 0)) or frame for at, frame in enumerate(frames)))

    desk.deepseek.upstream = slow
    turn = desk.turn(codex_request("U"))
    entry, printed = desk.report("show", turn)["turn"], desk.run("explain", turn).stdout
    assert (
        100
        <= entry["first_byte_ms"]
        < entry["first_byte_ms"] + entry["longest_silence_ms"]
        <= entry["last_event_ms"] + 2
    )
    assert entry["last_event_ms"] >= 400
    assert "longest silence" in printed
    assert (f"Another model answered: {named}" in printed) == is_another


@pytest.mark.parametrize("model", ["chat", "messages"])
def test_a_refusal_in_another_protocol_is_shown_explained_shrunk_and_shared(desk, model, tmp_path):
    def refuse(body):
        for at, one in enumerate(body["messages"]):
            if "forbidden" in json.dumps(one):
                raise Rejection(f"messages.{at}.content: Content Exists Risk")

    server, items = getattr(desk, model), history("D U R C1 O1 R C2 O2 R A U")
    server.upstream.check, items[7] = refuse, output("c2", "a forbidden word, in a text that is long enough")
    turn = desk.turn(codex_request(items, model))
    assert desk.report("show", turn, "--sent") == server.requests[0].body
    (explained,) = desk.report("explain", turn)
    assert explained["refusal"]["client_position"] == 7
    assert "moderation" in explained["verdict"]
    shrunk = desk.run("minimize", turn, "-o", tmp_path / "small.json").stdout
    assert len(json.loads((tmp_path / "small.json").read_text())["input"]) <= 2
    assert "place     input[7] output (c2)" in shrunk
    assert desk.run("share", turn, "-o", tmp_path / "shared.json").exit_code == 0
    assert "forbidden" not in (tmp_path / "shared.json").read_text()
    assert desk.report("explain", tmp_path / "shared.json")[0]["refusal"]["client_position"] == 7
    assert desk.run("replay", tmp_path / "shared.json", "--offline").exit_code == 0


def test_a_turn_whose_content_is_gone_is_told_from_its_row_which_has_no_text(desk):
    turn = desk.turn(codex_request([user("a private needle"), *history("R C1 A O1")]))
    desk.run("sessions", "delete", turn)
    for command in ("show", "explain"):
        printed = desk.run(command, turn).stdout
        assert [words in printed for words in ("late-preamble", "first byte", "needle")] == [True, True, False]
    assert "no longer kept" in desk.run("replay", turn).stderr
    with closing(sqlite3.connect(desk.relay.home / "turns.db")) as database:
        stored = "\n".join(database.iterdump())
    assert [word for word in ("needle", "<text", "words words", CLIENT_KEY, *KEYS.values()) if word in stored] == []


def test_a_turn_that_the_client_left_in_a_silence_is_a_stall_and_no_error(desk, monkeypatch):
    def silent(seen):
        frames = DeepSeek()(seen).chunks
        return Reply(200, (frame for frame in frames if frame is not frames[-1] or release.wait(60)))

    desk.deepseek.upstream, release = silent, threading.Event()
    with desk.relay.http.stream("POST", "/v1/responses", json=codex_request("U")) as response:
        lines = response.iter_lines()
        next(line for line in lines if "Done." in line)
        time.sleep(0.4)
    (entry,) = desk.relay.entries(response.headers["x-relay-turn"])
    release.set()
    monkeypatch.setattr("relaycore.records.journal.STALLED_SECONDS", 0.2)
    # The session log is written in the background, and may be behind the journal.
    until(lambda: "not kept" not in desk.report("explain", entry.id)[0]["next_step"])
    (explained,) = desk.report("explain", entry.id)
    assert entry.ending == "abandoned"
    assert entry.needs_dump
    assert explained["error"] is None
    assert explained["next_step"].startswith("The upstream fell silent.")


def test_log_follows_a_turn_from_its_start_and_status_shows_it_stalled(desk, monkeypatch):
    def held(seen):
        frames = DeepSeek()(seen).chunks
        return Reply(200, (frame for frame in frames if frame is not frames[-1] or release.wait(60)))

    desk.deepseek.upstream, release = held, threading.Event()
    command = [sys.executable, "-m", "relaycore", *desk.flags, "log", "-f", desk.thread]
    with (
        subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE, text=True) as log,
        ThreadPoolExecutor() as pool,
    ):
        try:
            answer = pool.submit(desk.relay.post, codex_request("U"), desk.thread)
            running = next(line for line in log.stdout if "running" in line)
            monkeypatch.setattr("relaycore.records.in_flight.STALLED_SECONDS", 0)
            status = desk.run("status", "--set", f"listen_port={desk.relay.port}").stdout
            release.set()
            turn = answer.result().headers["x-relay-turn"]
            assert turn in running
            assert f"stalled   {turn}" in status
            assert re.search(rf"{turn} .* 200 completed .* USD", log.stdout.readline())
        finally:
            release.set()
            log.kill()
    assert events_of(answer.result())[-1]["type"] == "response.completed"
    until(lambda: not list((desk.relay.home / "running").iterdir()))


@pytest.mark.parametrize("model", ["ds/gpt-6.1-sol", "gpt-5.5"])
def test_codexs_turns_over_its_socket_are_rebuilt(desk, tmp_path, model):
    server = desk.openai if model == "gpt-5.5" else desk.deepseek
    server.upstream.script = errand_runner
    assert Codex(tmp_path, desk.relay.url, built_in=True).run(model, "errand 1") == 0
    entries = desk.relay.entries(server.requests[0].headers["thread-id"], 2)
    for entry, seen in zip(entries, server.requests, strict=True):
        assert_exact(desk, entry.id, seen)


def test_the_rescue_that_minimize_prints_drops_the_item_of_the_turn(desk, tmp_path):
    def moderate(body):
        if "forbidden" in json.dumps(body):
            raise Rejection("Content Exists Risk")

    desk.deepseek.upstream, env = DeepSeek(check=moderate), {"CODEX_HOME": str(tmp_path)}
    path = rollouts.write(tmp_path, [*rollouts.turn(1), *rollouts.turn(2, " A forbidden word."), *rollouts.turn(3)])
    items = json.loads(desk.run("threads", path, "--json", env=env).stdout)["input"]
    # The request has an item that the rollout lacks, so the two count differently.
    turn = desk.turn(codex_request([*history("D"), *items, user()]), thread=rollouts.id_of(path))
    printed = desk.run("minimize", turn, "-o", tmp_path / "small.json", env=env).stdout
    rescued = desk.follow(re.findall("`(.*?)`", printed)[-1] + " --json", env).stdout
    copy = Path(json.loads(rescued)["path"]).read_text()
    assert [words in copy for words in ("forbidden", "result 1.", "question 2.", "result 3.")] == [0, 1, 1, 1]
