"""The real Codex writes the threads, and reads the copies with no relay."""

import json
import re
import shlex
from types import SimpleNamespace

import pytest

from relaycore.core.wire.codex import METADATA
from relaycore.core.wire.items import text_of, without
from relaycore.sim import DeepSeek, MessagesSimulator, OpenAI, Say, ScriptedCall, Server
from relaycore.sim.script import Rejection
from tests.errands import summarising
from tests.harness import CODEX_ON_PATH, KEYS, Codex, as_flags, relaycore
from tests.models import errand_runner, pelican
from tests.threads import rollouts as made
from tests.threads.app_server import AppServer
from tests.threads.rollouts import codex_exec, files_in, go_on, rebuilt, report, run, turn, write

COMPACT = ("-c", "model_auto_compact_token_limit=100")
MODELS = {"deepseek-flash": "ds", "deepseek-v4-pro": "ds", "gpt-6.1-sol": "gpt", "gpt-5.5": "gpt"}


@pytest.fixture
def plain():
    """Upstreams that Codex reaches directly. They cannot open what the relay's upstreams sealed."""
    with Server(DeepSeek(errand_runner)) as ds, Server(OpenAI(errand_runner)) as gpt:
        table = '[model_providers.{0}]\nname = "{0}"\nbase_url = "{1}/v1"\nexperimental_bearer_token = "sk-{0}"\n'
        yield SimpleNamespace(ds=ds, gpt=gpt, tables=table.format("ds", ds.url) + table.format("gpt", gpt.url))


def codex_with(plain, folder, url, **options):
    codex = Codex(folder, url, **options)
    with (codex.home / "config.toml").open("a") as config:
        config.write(plain.tables)
    (codex.work / "AGENTS.md").write_text("Mind the gap.")
    return codex


def rescue_and_go_on(codex, plain, thread, model, texts, *flags, **options):
    """Gives the copy's id and the prompt that its first turn had."""
    server = getattr(plain, MODELS[model])
    server.requests.clear()
    rescued = report(codex.home, "rescue", thread, "--model", model, "--provider", MODELS[model], *flags, **options)
    (codex.work / "errand-9").unlink(missing_ok=True)
    go_on(codex, rescued, "errand 9")
    assert (codex.work / "errand-9").read_text() == "fact-999\n"
    assert {seen.status for seen in server.requests} == {200}
    prompt = server.requests[0].prompt
    once = [*texts, "Mind the gap.", "<cwd>", "<permissions instructions>"]
    assert {text: prompt.count(text) for text in once} == dict.fromkeys(once, 1)
    assert "<model_switch>" not in prompt
    return rescued["thread"], prompt


def shown_in(app, thread):
    turns = app.ask("thread/read", threadId=thread, includeTurns=True)["thread"]["turns"]
    return [one.get("text") or text_of(one.get("content")) for turn in turns for one in turn["items"]]


def same_as_sent(items, seen, new_text=None):
    sent = [without(one, METADATA) for one in seen.body["input"]]
    assert len(items) > 2
    if items[0].get("role") == "developer" and "id" not in items[0]:
        del sent[0]["id"]  # Codex derives one for the base prompt.
    assert items == sent[: len(items)]
    assert [text_of(one["content"]) for one in sent[len(items) :]][-1:] == [new_text] * bool(new_text)


@pytest.mark.parametrize(
    "models", [["gpt-6.1-sol", "deepseek-flash"], pytest.param(["gpt-5.5", "deepseek-v4-pro"], marks=pytest.mark.slow)]
)
def test_a_thread_dies_is_explained_and_goes_on(plain, tmp_path, models):
    with Server(DeepSeek(pelican)) as first:
        codex = codex_with(plain, tmp_path, first.url)
        thread = codex_exec(codex, "-m", "deepseek-flash", "Draw a pelican", status=1)
    before = files_in(codex.home)
    same_as_sent(rebuilt(codex.home, thread), first.requests[-1])
    (listed,) = report(codex.home, "threads")
    assert listed["title"] == "Draw a pelican"
    assert listed["folder"] == str(codex.work)
    assert listed["model"] == "deepseek-flash"
    assert listed["reasons"] == ["late-preamble"]
    assert listed["error"][:20] == "No tool output found"
    explained = run(codex.home, "explain", listed["path"], "--json")
    assert explained.exit_code == 1
    assert json.loads(explained.stdout)[0]["cause"]["rule"] == "late-preamble"
    assert "inferred" in explained.stderr
    unused = report(codex.home, "rescue", thread[:13], "--model", "gpt-5.5")
    after = files_in(codex.home)
    assert after.pop(codex.home / unused["path"]) and after == before

    with AppServer(codex) as app:
        found = {one["id"]: one["preview"] for one in app.ask("thread/list")["data"]}
        assert found == {unused["thread"]: "Rescued: Draw a pelican"}
        assert shown_in(app, unused["thread"])[2:] == ["Draw a pelican", "First the parts."]
        resumed = app.ask("thread/resume", threadId=unused["thread"])
        assert resumed["model"] == "gpt-5.5"
        assert resumed["modelProvider"] == "relay"
    for model in models:
        rescue_and_go_on(
            codex, plain, thread, model, ["Draw a pelican", "First the parts.", "cat > bird", "cat > head"]
        )


def test_a_thread_that_moderation_refused_goes_on_without_one_item(plain, tmp_path):
    accepting = plain.ds.upstream
    plain.ds.upstream = lambda asked: (
        Rejection("Content Exists Risk").reply() if b"fact-111" in asked.raw else accepting(asked)
    )
    codex = codex_with(plain, tmp_path, plain.ds.url)
    thread = codex_exec(codex, "-m", "deepseek-flash", "errand 1", status=1)
    explained = run(codex.home, "explain", thread).stdout
    assert "--without N" in explained
    (number,) = re.findall(r"new +input\[(\d+)] output", explained)
    texts = ["errand 1", "Planning 1.", "the user asked for that"]
    rescue_and_go_on(codex, plain, thread, "deepseek-flash", texts, "--without", number)


def test_a_thread_from_the_launcher_leaves_the_relay(world, plain, tmp_path):
    world.deepseek.upstream = DeepSeek(pelican)
    codex = codex_with(plain, tmp_path, None, PATH=CODEX_ON_PATH, **KEYS)
    del codex.env["CODEX_API_KEY"]
    flags = ["--home", tmp_path / "state", *as_flags(world.settings)]
    command = ["codex", "exec", "--skip-git-repo-check", "-m", "deepseek-flash", "Draw a pelican"]
    launched = relaycore(*flags, *command, env=codex.env, cwd=codex.work, input="")
    assert launched.returncode == 0, launched.stderr
    (thread,) = (row["id"] for row in report(codex.home, "threads"))
    assert "inferred" not in run(codex.home, "explain", thread).output
    for model in ("deepseek-flash", "gpt-6.1-sol"):
        texts = ["Draw a pelican", "First the parts.", "Add File: bird", "checked 42", "The pelican rides."]
        rescue_and_go_on(codex, plain, thread, model, texts)


@pytest.mark.slow
def test_a_thread_that_compacted_through_the_relay(world, plain, tmp_path):
    world.deepseek.upstream = DeepSeek(summarising)
    codex = codex_with(plain, tmp_path, world.relay.url, built_in=True)
    thread = codex_exec(codex, "-m", "ds/gpt-6.1-sol", "errand 1")
    codex_exec(codex, "resume", thread, "-m", "ds/gpt-6.1-sol", "errand 1 again", *COMPACT)
    items = rebuilt(codex.home, thread, state=world.relay.home)
    assert "relaycore.1." in json.dumps(items)
    codex_exec(codex, "resume", thread, "-m", "ds/gpt-6.1-sol", "errand 2")
    explained = run(codex.home, "explain", thread, state=world.relay.home)
    assert "inferred" not in explained.output
    assert "hidden-tools" in explained.stdout
    for model in ("gpt-6.1-sol", "deepseek-flash"):
        texts = ["So far: fact-111.", "errand 1 again", "errand 2", "fact-222", "Finished 2."]
        copy, prompt = rescue_and_go_on(codex, plain, thread, model, texts)
        assert "relaycore.1." not in prompt
        assert "functions_exec" not in prompt
    with AppServer(codex) as app:
        said = ["errand 1", "Finished 1.", "errand 1 again", "Finished 1.", "errand 2", "Finished 2."]
        assert shown_in(app, copy)[2:8] == said


@pytest.mark.slow
def test_a_fork_of_a_reverted_thread_with_two_sealed_compactions(plain, tmp_path):
    with Server(OpenAI(errand_runner)) as first:
        codex = codex_with(plain, tmp_path, first.url, provider='capabilities.remote_compaction = "v2"')
        with AppServer(codex) as app:
            thread = app.ask("thread/start", model="gpt-6.1-sol")["thread"]["id"]

            def checked_turn(thread, text):
                items, count = rebuilt(codex.home, thread), len(first.requests)
                started = app.turn(thread, text)
                same_as_sent(items, first.requests[count], text)
                return started

            app.turn(thread, "errand 1")
            app.compact(thread)
            app.turn(thread, "errand 2")
            app.ask("thread/revert", threadId=thread, beforeTurnId=checked_turn(thread, "errand 3"))
            checked_turn(thread, "errand 4")
            app.compact(thread)
            fork = app.ask("thread/fork", threadId=thread, model="gpt-6.1-sol")["thread"]["id"]
            checked_turn(thread, "errand 5")
            checked_turn(fork, "errand 6")
    assert "fact-111" not in first.requests[-1].prompt
    texts = [text for n in (1, 2, 4, 6) for text in (f"errand {n}", f"fact-{n * 111}", f"Finished {n}.")]
    for model in ("deepseek-flash", "gpt-6.1-sol"):
        _, prompt = rescue_and_go_on(codex, plain, fork, model, texts)
        assert "errand 3" not in prompt
        assert "errand 5" not in prompt
        assert sorted(texts, key=prompt.index) == texts


@pytest.mark.slow
def test_the_history_is_what_codex_sends_after_switches_and_a_local_compaction(tmp_path):
    with Server(OpenAI()) as server:
        codex = Codex(tmp_path, server.url)
        with AppServer(codex) as app:
            thread = app.ask("thread/start", model="gpt-6.1-sol")["thread"]["id"]
            for model in ("gpt-6.1-sol", "other", "gpt-6.1-sol", "gpt-5.5"):
                app.turn(thread, f"on {model}", model=model)
                same_as_sent(rebuilt(codex.home, thread)[:-2], server.requests[-1])


def test_the_history_is_what_codex_makes_of_an_old_and_untidy_file(tmp_path):
    long = "".join(f"línea {number}\n" for number in range(9000))
    parts = [{"type": "input_text", "text": text} for text in ("short", long, "lost")]
    untidy = [
        *made.turn(1),
        {"type": "compacted", "payload": {"message": "So far, one."}},
        *made.turn(2, long),
        *(made.call(name) for name in ("unanswered", "parts", "limited")),
        made.output("parts", parts),
        made.output("limited", long) | {"metadata": {"fallback_token_limit_override": 50}},
        made.output("orphan", "gone"),
        made.item("reasoning", content=[{"type": "reasoning_text", "text": "no summary"}]),
        made.item("from_the_future"),
        *made.turn(3),
        *made.turn(4),
        made.event("thread_rolled_back", num_turns=2),
        *made.turn(5),
    ]
    with Server(OpenAI()) as server:
        codex = Codex(tmp_path, server.url)
        thread = made.id_of(made.write(codex.home, untidy, "other", base_instructions={"text": "Be brief."}))
        items = rebuilt(codex.home, thread)
        codex_exec(codex, "resume", thread, "-m", "other", "next", status=1)
    same_as_sent(items, server.requests[0], "next")


@pytest.mark.slow
def test_a_thread_with_a_sub_agent(plain, tmp_path):
    def model(request):
        if "x-openai-subagent" in request.headers:
            return Say("Finished 7.")
        if "Finished 7." in request.prompt:
            return Say("The child is done.")
        if "Delegating." in request.prompt:
            return Say(calls=[ScriptedCall("wait_agent", {"timeout_ms": 20000}, "collaboration")])
        task = {"task_name": "kid", "message": "gAAAAAtask", "fork_turns": "none"}
        return Say("Delegating.", [ScriptedCall("spawn_agent", task, "collaboration")])

    with Server(OpenAI(model, trusting=True)) as first:
        codex = codex_with(plain, tmp_path, first.url)
        thread = codex_exec(codex, "-m", "gpt-6.1-sol", "Hand it on.")
    last = next(seen for seen in reversed(first.requests) if "x-openai-subagent" not in seen.headers)
    same_as_sent(rebuilt(codex.home, thread)[:-2], last)
    assert "Warning" not in run(codex.home, "threads", thread).stderr
    rescue_and_go_on(codex, plain, thread, "deepseek-flash", ["Hand it on.", "Finished 7.", "The child is done."])


@pytest.mark.slow
def test_the_printed_command_takes_a_copy_on_claude_to_claude(world, tmp_path):
    codex = Codex(tmp_path, world.openai.url, built_in=True, PATH=CODEX_ON_PATH, **KEYS)
    path = write(codex.home, turn(1), model="claude", model_provider="openai")
    with Server(MessagesSimulator()) as claude:
        channel = f"relay_channel=name=claude kind=anthropic url={claude.url}/v1 key_env=SECOND_KEY"
        rescued = report(
            codex.home, "rescue", path, channels=[*world.settings, channel, "relay_route=claude=claude:opus"]
        )
        words = shlex.split(rescued["command"].replace(" codex resume ", " codex exec resume "))
        done = relaycore(*words[1:], "--skip-git-repo-check", "Go on", env=codex.env, cwd=codex.work, input="")
    assert done.returncode == 0, done.stderr
    assert "question 1." in claude.requests[0].prompt
    assert world.openai.requests == []
