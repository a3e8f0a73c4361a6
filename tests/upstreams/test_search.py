"""Searches and the list of models, through a real relay."""

import json
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from relaycore.sim import DeepSeek, GenericSimulator, Reply, Say, ScriptedCall, Server
from relaycore.sim.search import Search
from tests.build import request
from tests.cli.users import launcher
from tests.harness import CLIENT_KEY, CODEX_ON_PATH, KEYS, Codex, Relay, as_flags, channels, relaycore
from tests.upstreams.servers import json_reply

URL = "https://birds.example/pelican"
PAGES = {URL: "Pelicans\n" + "A pelican has a pouch.\n" * 20 + "It holds 11 litres."}
PRIVATE = "my private message"
CLIENT = {"authorization": f"Bearer {CLIENT_KEY}"}


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    with ExitStack() as stack:
        servers = {name: stack.enter_context(Server(GenericSimulator())) for name in ("deepseek", "openai", "other")}
        settings = channels(deepseek=servers["deepseek"].url, openai=servers["openai"].url)
        settings += [f"relay_channel=name=other kind=ollama url={servers['other'].url}", "relay_route=local=other"]
        settings += ["relay_search=deepseek"]
        relay = stack.enter_context(Relay(tmp_path_factory.mktemp("relay"), settings))
        yield SimpleNamespace(**servers, relay=relay, settings=settings)


@pytest.fixture
def searching(_shared):
    for server in (_shared.deepseek, _shared.openai, _shared.other):
        server.requests.clear()
        server.other_paths = {}
    _shared.deepseek.other_paths = Search(PAGES).paths
    yield _shared
    assert "Traceback" not in _shared.relay.log


def search(relay, model, thread=None, commands=None):
    commands = {"search_query": [{"q": "pelican"}]} if commands is None else commands
    body = {"id": "session", "model": model, "input": PRIVATE, "commands": commands}
    headers = CLIENT | {"x-codex-turn-metadata": json.dumps({"thread_id": thread or str(uuid.uuid4())})}
    return relay.http.post("/v1/alpha/search", json=body, headers=headers)


def test_only_the_query_goes_to_the_search_channel_and_only_its_count_is_kept(searching):
    assert URL in search(searching.relay, "local", "thread-a").json()["output"]
    (seen,) = searching.deepseek.requests
    assert seen.path == "/v1/tools/search"
    assert seen.body == {"query": "pelican", "count": 8, "need_content": True}
    assert seen.headers["authorization"] == f"Bearer {KEYS['DEEPSEEK_API_KEY']}"
    assert not any(word in str(seen.headers) for word in (CLIENT_KEY, "thread-a", "codex"))
    assert searching.other.requests + searching.openai.requests == []
    (entry,) = searching.relay.entries("thread-a")
    assert entry.label == "search"
    assert entry.channel == "deepseek"
    assert entry.ending == "completed"
    shown = [relaycore("--home", searching.relay.home, command).stdout for command in ("log", "stats")]
    assert all("search" in text.lower() and "pelican" not in text for text in (*shown, searching.relay.log))


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (
            json_reply({"error": {"message": f"No balance on {KEYS['DEEPSEEK_API_KEY']}"}}, 402),
            "402: No balance on [red",
        ),
        (lambda _: Reply(200, [b"<html>"]), "did not answer with a JSON object"),
        (lambda _: Reply(200, [b"x" * 1_000_000] * 20), "larger than 16 MiB"),
    ],
    ids=["refused", "a page", "huge"],
)
def test_a_search_that_fails_is_the_tools_output(searching, reply, words):
    searching.deepseek.other_paths["POST", "/tools/search"] = reply
    answer = search(searching.relay, "local", thread := str(uuid.uuid4()))
    assert answer.status_code == 200, answer.text
    assert words in answer.json()["output"], answer.text
    assert searching.relay.entries(thread)[0].failed


def test_commands_that_cannot_be_read_are_explained_to_the_model(searching):
    answer = search(searching.relay, "local", commands={"search_query": "pelican"})
    assert "commands.search_query" in answer.json()["output"]
    assert searching.deepseek.requests == []


def test_a_gpt_thread_keeps_its_own_search_where_there_is_one(searching):
    searching.openai.other_paths["POST", "/alpha/search"] = json_reply({"output": "OpenAI's"})
    assert search(searching.relay, "gpt-5.5").json() == {"output": "OpenAI's"}
    assert searching.deepseek.requests == []
    searching.openai.other_paths.clear()
    assert URL in search(searching.relay, "gpt-5.5").json()["output"]


def test_without_the_option_a_search_follows_its_thread_and_goes_nowhere_else(world):
    world.deepseek.upstream = json_reply({"error": {"message": "Insufficient Balance"}}, 402)
    thread = str(uuid.uuid4())
    assert world.relay.post(request("U", "either"), thread).is_success
    world.deepseek.requests.clear()
    search(world.relay, "either", thread)
    assert world.openai.requests[-1].path == "/v1/alpha/search"
    assert world.openai.requests[-1].body["model"] == "gpt-5.5"
    assert world.deepseek.requests == []
    world.openai.requests.clear()
    assert search(world.relay, "ds/gpt-6.1-sol").status_code == 404
    assert [seen.path for seen in world.deepseek.requests] == ["/alpha/search"]
    assert world.openai.requests == []


def researcher(request):
    if "11 litres" in request.prompt:
        return Say("It holds 11 litres.")
    if sum("call_id" in item for item in request.body["input"]) > 4:
        return Say("I give up.")
    commands = {"open": [{"ref_id": URL}]} if URL in request.prompt else {"search_query": [{"q": "pelican"}]}
    if "web_run" in request.tool_names:
        return Say(calls=[ScriptedCall("web_run", commands)])
    if "web__run" in request.prompt:
        return Say(calls=[ScriptedCall("functions_exec", f"text(await tools.web__run({json.dumps(commands)}))")])
    return Say("I cannot search.")


@pytest.mark.parametrize(
    ("model", "key"),
    [("local", ""), ("ds/gpt-6.1-sol", ""), pytest.param("deepseek-flash", CLIENT_KEY, marks=pytest.mark.slow)],
    ids=["plain tools", "code mode", "with a login"],
)
def test_the_real_codex_searches_and_reads_a_page(searching, tmp_path, model, key):
    searching.other.upstream, searching.deepseek.upstream = GenericSimulator(researcher), DeepSeek(researcher)
    codex = Codex(tmp_path, PATH=CODEX_ON_PATH, CODEX_API_KEY=key, **KEYS)
    command = launcher(["--home", str(tmp_path / "state"), *as_flags(searching.settings)])
    assert codex.run(model, PRIVATE, command=command) == 0, codex.output
    assert all(words in codex.output for words in ("It holds 11 litres.", '"web_search"')), codex.output
    sent = [seen for seen in searching.deepseek.requests if "/tools/" in seen.path]
    assert [seen.body.get("query") or seen.body for seen in sent] == ["pelican", {"url": URL}]
    assert not any(PRIVATE.encode() in seen.raw for seen in sent)


def test_the_list_of_models_agrees_with_the_command_and_adds_the_upstreams(searching):
    theirs = [{"id": "gpt-5.5", "object": "model"}, {"id": "local", "owned_by": "them"}, None]
    flags = ["--home", searching.relay.home, *as_flags(searching.settings)]
    rows = {row["model"]: row["context"] for row in json.loads(relaycore(*flags, "models", "--json").stdout)}
    for reply, more in ((json_reply({"data": theirs}), {"gpt-5.5": None}), (json_reply({}, 401), {})):
        searching.openai.other_paths["GET", "/models"] = reply
        listed = searching.relay.http.get("/v1/models", headers=CLIENT).json()["data"]
        assert {one["id"]: one.get("context_window") for one in listed} == rows | more
    assert searching.relay.http.get("/v1/models/local").json()["owned_by"] == "other"
    assert searching.relay.http.get("/v1/models?client_version=1", headers=CLIENT).status_code == 401
