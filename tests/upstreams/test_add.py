import json
import re
import subprocess

import pytest

from relaycore.config.routing.credentials import ClientIdentity
from relaycore.config.routing.keys import Keys
from relaycore.config.settings import load_settings
from relaycore.setup.upstreams.discovery import ListedModel, read_listing
from relaycore.sim import GenericSimulator, Reply, Server
from tests.cli.users import launcher
from tests.harness import CLIENT_KEY, CODEX_ON_PATH, DEAD_END, KEYS, Codex, channels
from tests.models import errand_runner
from tests.upstreams.servers import KEY, json_reply, run

TWO = [{"id": "coder", "context_length": 65536}, {"id": "org/small:8b"}, {"id": "text-embedding-3"}]


def lists(server, entries):
    server.other_paths["GET", "/models"] = json_reply({"object": "list", "data": entries})


def add(home, server, *more, name="gw"):
    return run(home, "add", name, "--url", server.url, "--key-env", "GW_KEY", "-y", *more)


def models(home):
    return {row["model"]: row for row in json.loads(run(home, "models", "--json").stdout)}


def files(home):
    """The files' texts, without the line that signs a generated profile."""
    paths = (path for path in home.rglob("*") if path.is_file())
    return {path.name: re.sub(r"\A# Written by relaycore.*\n", "", path.read_text()) for path in paths}


def test_one_command_routes_a_gateways_models_and_stores_no_key(home, gateway):
    (home / "mitm.conf").write_text("# mine\nrelay_route:\n  - old=deepseek  # too\n")
    lists(gateway, TWO)
    result = add(home, gateway)
    assert result.exit_code == 0, result.output
    assert files(home) == {
        "mitm.conf": "# mine\nrelay_route:\n  - org/small:8b=gw\n  - old=deepseek  # too\n"
        + f"relay_channel:\n  - name=gw kind=gw url={gateway.url}/v1 key_env=GW_KEY\n",
        "gw.yaml": "extends: generic\nmodels:\n  coder: {context: 65536}\n",
    }
    found = {name: (row["route"], row["context"], row["context_is_assumed"]) for name, row in models(home).items()}
    assert found["coder"] == (["gw:coder"], 65536, False)
    assert found["org/small:8b"] == (["gw:org/small:8b"], 128_000, True)
    assert "text-embedding-3" not in found
    assert {seen.headers["authorization"] for seen in gateway.requests} == {f"Bearer {KEY}"}
    assert KEY not in result.output


def test_nothing_is_written_without_a_yes(home, gateway):
    lists(gateway, TWO)
    asking = ("add", "gw", "--url", gateway.url)
    dry, declined = run(home, *asking, "--dry-run"), run(home, *asking, input="n\n")
    assert dry.exit_code == 0
    assert declined.exit_code == 1
    assert files(home) == {}
    assert "name=gw kind=gw" in dry.stdout
    assert "coder: {context: 65536}" in declined.stdout


def test_adding_again_takes_new_models_and_keeps_the_users_values(home, gateway):
    lists(gateway, TWO)
    add(home, gateway)
    profile = home / "profiles/gw.yaml"
    profile.write_text(profile.read_text().replace("65536}", "40000}  # measured"))
    before = files(home)
    assert "routed already" in add(home, gateway).stdout
    assert files(home) == before
    lists(gateway, [*TWO, {"id": "newer", "max_model_len": 9000}])
    result = run(home, "add", "gw", "-y")
    assert "fill most of the context of newer" in result.stderr
    assert files(home) == before | {"gw.yaml": before["gw.yaml"] + "  newer: {context: 9000}\n"}
    other = run(home, "add", "gw", "--url", DEAD_END, "-y")
    assert other.exit_code == 2
    assert "cannot be reached" in other.stderr


def test_no_model_changes_its_upstream(home, gateway):
    (home / "mitm.conf").write_text(f"relay_channel: name=first kind=kimi url={DEAD_END}\n")
    lists(
        gateway, [{"id": name, "context_length": 50_000} for name in ("gpt-5.5", "deepseek-flash", "kimi-k3", "a[1m]")]
    )
    assert add(home, gateway, "--kind", "kimi").exit_code == 0
    router = load_settings(flags=[f"relay_home={home}"]).router
    served = {name: router.destinations(name)[0].channel.name for name in ("gpt-5.5", "deepseek-flash", "kimi-k3")}
    assert served == {"gpt-5.5": "openai", "deepseek-flash": "deepseek", "kimi-k3": "first"}
    found = {name: (row["route"], row["context"]) for name, row in models(home).items()}
    for name in served:
        assert found[f"gw/{name}"] == ([f"gw:{name}"], 50_000)
    assert found["a-1m"] == (["gw:a[1m]"], 50_000)


@pytest.mark.parametrize("kind", ["generic", "deepseek"])
def test_a_server_with_no_key_of_its_own_gets_nobody_elses(home, gateway, kind):
    lists(gateway, [{"id": "coder"}])
    run(home, "add", "gw", "--url", gateway.url, "--kind", kind, "-y")
    channel = load_settings(flags=[f"relay_home={home}"]).router.channels["gw"]
    keys = Keys([channel], KEYS)
    assert keys.credential(channel, ClientIdentity(CLIENT_KEY)).key == ""


PAGE = lambda _: Reply(200, [b"<!doctype html>"], {"content-type": "text/html"})  # noqa: E731
WRONG = json_reply({"error": {"message": "messages must be a list"}}, 400)


@pytest.mark.parametrize(
    ("responses", "served", "api"),
    [
        (json_reply({}, 404), "/chat/completions", "chat"),
        (PAGE, "/chat/completions", "chat"),
        (json_reply({"error": {"code": "convert_request_failed", "message": "x"}}, 500), "/chat/completions", "chat"),
        (json_reply({}, 405), "/messages", "messages"),
        (json_reply({"error": {"message": "model 'coder' not found"}}, 404), "/chat/completions", "responses"),
    ],
)
def test_the_protocol_is_found(home, responses, served, api):
    with Server(responses) as server:
        server.upstream = lambda seen: responses(seen) if seen.path.endswith("/responses") else endpoint(seen)
        endpoint = lambda seen: (WRONG if seen.path.endswith(served) else json_reply({}, 404))(seen)  # noqa: E731
        server.other_paths["POST", served] = WRONG
        lists(server, [{"id": "coder"}])
        assert add(home, server).exit_code == 0
    assert models(home)["coder"]["api"] == api


def test_a_long_list_wants_a_choice(home, gateway):
    lists(gateway, [{"id": f"vendor/m-{number}"} for number in range(300)])
    unchosen, misspelt = add(home, gateway), add(home, gateway, "-m", "vendor/n-17")
    assert unchosen.exit_code == 2
    assert "has 300 models" in unchosen.stderr
    assert files(home) == {}
    assert "did you mean vendor/m-17?" in misspelt.stderr
    add(home, gateway, "-m", "*/m-29?", "-m", "vendor/m-7")
    assert len([name for name in models(home) if name.startswith("vendor/")]) == 11


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["kimmi"], "did you mean kimi?"),
        (["azure"], "give --url"),
        (["gw", "--url", "llm.example"], "must look like"),
        (["gw", "--url", DEAD_END], "cannot be reached"),
        (["gw", "--url", DEAD_END, "--key-env", "gsk_0123456789abcdef"], "not the key"),
        (["gw", "--url", f"{DEAD_END}?key=gsk_0123456789abcdef"], "is a secret"),
        (["gw", "--url", DEAD_END, "--proxy", "http://me:gsk_0123456789abcdef@127.0.0.1:9"], "would be stored"),
        (["../gw", "--url", DEAD_END], "only letters"),
        (["openai", "--url", DEAD_END], "choose another"),
    ],
)
def test_a_wrong_wish_gets_its_reason_and_writes_nothing(home, arguments, words):
    result = run(home, "add", *arguments, "-y")
    assert result.exit_code == 2, result.output
    assert words in result.stderr, result.output
    assert files(home) == {}, result.output
    assert "gsk_" not in result.output


def test_a_refused_key_is_not_repeated(home, gateway):
    gateway.other_paths["GET", "/models"] = json_reply({"error": {"message": f"Bad key {KEY}\x1b[2J"}}, 401)
    result = add(home, gateway)
    assert result.exit_code == 2
    assert "refuses the key from GW_KEY" in result.stderr
    assert files(home) == {}
    assert KEY not in result.output
    assert "\x1b" not in result.output
    assert "UNSET_KEY is not set" in run(home, "add", "gw", "--url", gateway.url, "--key-env", "UNSET_KEY").stderr


def test_a_vendor_that_is_out_of_reach_is_added_from_its_profile(home):
    (home / "profiles").mkdir()
    (home / "profiles/kimi.yaml").write_text(f"url: {DEAD_END}/v1\n")
    result = run(home, "add", "kimi", "-y")
    assert "KIMI_API_KEY" in result.stderr
    assert "were not checked" in result.stderr
    assert files(home)["mitm.conf"] == "relay_channel:\n  - name=kimi kind=kimi\n"
    assert models(home)["kimi-k3"]["context"] == 1_048_576


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"meta": {"n_ctx": 512, "n_ctx_train": 131072}, "owned_by": "llamacpp"}, {"context": 512, "kind": "llamacpp"}),
        ({"meta": {"n_ctx_train": 131072}}, {}),
        ({"id": "models/m", "owned_by": "google"}, {}),
        ({"context_length": 2000, "top_provider": {"context_length": 1000}}, {"context": 1000}),
        ({"context_window": "8192", "max_model_len": None, "max_input_tokens": 0}, {"context": 8192}),
        ({"context_length": True, "architecture": [], "capabilities": "all"}, {}),
        ({"architecture": {"input_modalities": ["text"]}}, {"reads_images": False}),
        ({"type": "embedding"}, {"is_for_chat": False}),
        ({"capabilities": {"completion_chat": False}}, {"is_for_chat": False}),
        ({"architecture": {"output_modalities": ["image"]}}, {"is_for_chat": False}),
        ({"supported_endpoints": ["/v1/messages", "/chat/completions"]}, {"api": "chat"}),
    ],
)
def test_what_a_list_says_of_a_model(entry, expected):
    unusable = [None, 7, {}]
    body = json.dumps({"data": [{"id": "m", **entry}, *unusable]}).encode()
    assert read_listing(body) == [ListedModel("m", **expected)]


@pytest.mark.parametrize("names", [["hf.co/a/b:Q4_K_M", "qwen3:8b"], ["hf.co/a/b:Q4_K_M"], ["someone/coder:latest"]])
def test_ollama_is_known_whoever_published_its_models(home, gateway, names):
    lists(gateway, [{"id": name, "owned_by": name.split("/")[-2] if "/" in name else "library"} for name in names])
    gateway.other_paths["GET", "/api/tags"] = json_reply({"models": [{"name": name} for name in names]})
    assert "extends: ollama" in add(home, gateway, "--context", "30000").stdout


def test_a_gateway_is_not_taken_for_the_program_behind_one_model(home, gateway):
    lists(gateway, [{"id": "a:free", "owned_by": "vllm"}, {"id": "b:free", "owned_by": "acme"}])
    assert "kind=generic" in add(home, gateway).stdout


def test_every_page_of_a_list_is_read(home, gateway):
    def page(seen):
        start = int(after[1]) + 1 if (after := re.search(r"after_id=m-(\d+)", seen.path)) else 0
        entries = [{"id": f"m-{number}"} for number in range(start, min(start + 20, 45))]
        return json_reply({"data": entries, "has_more": start < 40, "last_id": entries[-1]["id"]})(seen)

    gateway.other_paths["GET", "/models"] = page
    add(home, gateway, "-m", "m-*")
    assert len([name for name in models(home) if name.startswith("m-")]) == 45


def test_a_list_whose_next_page_cannot_be_had_is_told(home, gateway):
    gateway.other_paths["GET", "/models"] = json_reply({"data": [{"id": "m"}], "has_more": True})
    assert "has more models than the 1" in add(home, gateway).stderr


@pytest.mark.parametrize(
    ("status", "message", "told"),
    [
        (400, "Please pass a valid API key", "refuses the key from GW_KEY: Please pass"),
        (403, "Clé refusée", "answers 403: Clé refusée"),
        (503, "down for repairs", "answers 503: down for repairs"),
    ],
)
def test_a_list_that_is_refused_gives_the_servers_reason(home, gateway, status, message, told):
    gateway.other_paths["GET", "/models"] = json_reply([{"error": {"code": status, "message": message}}], status)
    assert told in add(home, gateway).stderr


def test_odd_names_are_routed_and_what_is_left_out_is_told(home, gateway):
    others = ["meta-llama/llama-guard-4-12b", "canopylabs/orpheus-v1-english", "playai-tts", "a=b"]
    lists(gateway, [{"id": name} for name in ("My Coder (Q4)", "a b", "a-b", "models/gemini-x", *others)])
    result = add(home, gateway)
    assert {name: row["route"] for name, row in models(home).items() if "deepseek" not in name} == {
        "My-Coder-Q4": ["gw:My Coder (Q4)"],
        "a-b-2": ["gw:a b"],
        "a-b": ["gw:a-b"],
        "models/gemini-x": ["gw:models/gemini-x"],
    }
    assert all(name in result.stderr for name in others)
    assert add(home, gateway, "-m", "gemini-*").exit_code == 0


def test_lm_studio_gives_the_size_with_which_a_model_is_loaded(home, gateway):
    loaded = {"key": "loaded", "loaded_instances": [{"id": "loaded", "config": {"context_length": 20_000}}]}
    own = [entry | {"type": "llm", "max_context_length": 262_144} for entry in (loaded, {"key": "idle"})]
    gateway.other_paths["GET", "/api/v1/models"] = json_reply({"models": own})
    lists(gateway, [{"id": one["key"], "owned_by": "organization_owner"} for one in own])
    assert "no context size for idle," in add(home, gateway).stderr
    assert [models(home)[name]["context"] for name in ("loaded", "idle")] == [20_000, 32_768]


def test_a_new_key_changes_that_word_alone(home, gateway):
    lists(gateway, [{"id": f"m-{number}"} for number in range(30)])
    text = f"relay_channel:\n- 'name=gw  key_command=\"echo hush\" kind=generic url={gateway.url}/v1' # mine\n"
    (home / "mitm.conf").write_text(text)
    result = run(home, "add", "gw", "--key-env", "GW_KEY", input="y\n")
    assert files(home) == {"mitm.conf": text.replace('key_command="echo hush"', "key_env=GW_KEY")}
    assert "hush" not in result.output


def test_a_new_address_keeps_the_models(home, gateway):
    lists(gateway, TWO)
    add(home, gateway)
    before = files(home)
    with Server(GenericSimulator(errand_runner)) as moved:
        lists(moved, [{"id": "coder"}, {"id": "unasked"}])
        result = run(home, "add", "gw", "--url", moved.url, "-y")
        assert files(home) == before | {"mitm.conf": before["mitm.conf"].replace(gateway.url, moved.url)}
    assert "not in the server's list: org/small:8b" in result.stderr


@pytest.mark.parametrize("kind", ["generic", "ollama"])
def test_a_given_context_wins_for_the_models_that_are_named(home, gateway, kind):
    def sizes():
        return [models(home)[name]["context"] for name in ("coder", "small")]

    lists(gateway, [{"id": "coder"}, {"id": "small"}])
    add(home, gateway, "--kind", kind)
    run(home, "add", "gw", "--context", "50000", "-y")
    assert sizes() == [50_000, 50_000]
    lists(gateway, [{"id": "coder", "context_length": 65536}, {"id": "small"}])
    run(home, "add", "gw", "--context", "20000", "-m", "coder", "-y")
    assert sizes() == [20_000, 50_000]


def test_models_are_dropped(home, gateway):
    lists(gateway, TWO)
    add(home, gateway, "--context", "50000")
    assert run(home, "add", "gw", "--drop", "coder", "--drop", "org/*", "-y").exit_code == 0
    assert not [row for row in models(home).values() if row["route"][0].startswith("gw:")]


def test_the_real_codex_lists_an_added_model_and_works_on_it(home, gateway, tmp_path):
    (home / "mitm.conf").write_text(json.dumps({"relay_channel": [one.partition("=")[2] for one in channels()[:3]]}))
    lists(gateway, [*TWO, {"id": "gpt-5.5"}])
    assert add(home, gateway).exit_code == 0
    gateway.upstream = GenericSimulator(errand_runner)
    codex = Codex(tmp_path, PATH=CODEX_ON_PATH, GW_KEY=KEY)
    command = launcher(["--home", str(home)])
    shown = subprocess.run([*command, "debug", "models"], env=codex.env, capture_output=True, check=True).stdout
    catalog = {one["slug"]: one for one in json.loads(shown)["models"] if one["visibility"] == "list"}
    for name, row in models(home).items():
        assert catalog[name]["context_window"] == (row["context"] or catalog["gpt-5.5"]["context_window"])
        assert ("image" in catalog[name]["input_modalities"]) == ("images" in row["abilities"])
    assert codex.run("org/small:8b", "errand 1", command=command) == 0, codex.output
    assert (codex.work / "errand-1").read_text() == "fact-111\n"


def test_a_channel_from_a_flag_cannot_be_changed(home, gateway):
    result = run(home, "--set", f"relay_channel=name=gw kind=generic url={gateway.url}", "add", "gw")
    assert "channel gw is not in" in result.output
    assert result.exit_code != 0
