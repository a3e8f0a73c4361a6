"""Every provider in Codex's configuration is relayed to its own address, with its own key and no other."""

import json
import subprocess

import pytest

from relaycore.codex.program import HELP, ChatgptWorkspace, CodexArguments, CodexProgram
from relaycore.config.routing import providers
from relaycore.config.routing.credentials import ClientIdentity
from relaycore.config.routing.keys import Keys
from relaycore.config.settings import load_settings
from relaycore.core.wire.errors import RelayError
from relaycore.setup.codex.relay_config import CodexOverrides
from relaycore.sim import DeepSeek, OpenAI, Server
from tests.cli.users import launcher, store_api_key
from tests.harness import CLIENT_KEY, CODEX, CODEX_ON_PATH, KEYS, Codex, as_flags
from tests.models import errand_runner

TOKEN = "sk-from-the-guide-0123456789"


def sent(tmp_path, configuration, model, env=(), flags=(), workspace=None, account=""):
    """Where a request through the chosen provider goes, under which profile and with whose key. Nothing is sent."""
    settings = load_settings(flags=[f"relay_home={tmp_path}", *flags])
    relay_config, router = CodexOverrides(settings, configuration, "key", workspace), settings.router
    keys, client = Keys(router.channels.values(), dict(env)), ClientIdentity(TOKEN, account)
    book = providers.CodexProviders(tmp_path, {providers.VARIABLE: providers.as_text(relay_config.providers.values())})
    router.serve_providers(book, keys.has_key)
    addressed = router.channels_via(relay_config.providers[relay_config.chosen].key)
    channel = router.destinations(model, router.default_channel(client, addressed))[0].channel
    try:
        key = keys.credential(channel, client, addressed).key
    except RelayError as error:
        return error.code
    return channel.url, channel.profile.name, "its own" if key is None else key


def with_provider(name, url, model=None, **more):
    return {"model": model, "model_provider": name, "model_providers": {name: {"base_url": url, **more}}}


OWN, OFFICIAL, DEEPSEEK_KEY = "https://own.example/v1", "https://api.deepseek.com", KEYS["DEEPSEEK_API_KEY"]


@pytest.mark.parametrize(
    ("configuration", "model", "env", "expected"),
    [
        (with_provider("x", f"{OFFICIAL}/v1/"), "deepseek-flash", {}, (f"{OFFICIAL}/v1", "deepseek", "its own")),
        (with_provider("x", OFFICIAL), "gpt-6.1-sol", KEYS, (OFFICIAL, "deepseek", "its own")),
        (with_provider("x", OWN), "gpt-6.1-sol", KEYS, (OWN, "openai", "its own")),
        (with_provider("x", OWN), "deepseek-flash", KEYS, (OFFICIAL, "deepseek", DEEPSEEK_KEY)),
        (with_provider("x", OWN), "deepseek-flash", {}, (OWN, "deepseek", "its own")),
        (with_provider("x", OWN, "deepseek-v4-pro"), "deepseek-flash", KEYS, (OWN, "deepseek", "its own")),
        (with_provider("x", OWN, env_key="DEEPSEEK_API_KEY"), "ds/gpt-6", KEYS, (OWN, "deepseek", "its own")),
        (with_provider("my-ollama", OWN), "deepseek-r1:8b", KEYS, (OWN, "ollama", "its own")),
        (with_provider("x", "https://api.openai.com/v1"), "deepseek-flash", {}, "missing_key"),
    ],
)
def test_where_a_providers_request_goes(tmp_path, configuration, model, env, expected):
    assert sent(tmp_path, configuration, model, env) == expected


def test_a_route_does_not_carry_a_providers_key_to_another_host(tmp_path):
    flags = ["relay_channel=name=other kind=generic url=https://other.example", "relay_route=a=other"]
    assert sent(tmp_path, with_provider("x", OWN), "a", flags=flags) == ("https://other.example", "generic", "")
    assert sent(tmp_path, with_provider("x", OWN), "a", flags=["relay_route=a=openai"]) == "wrong_key"


def test_a_workspace_keeps_its_backend_until_the_login_changes(tmp_path):
    workspace = ChatgptWorkspace("acct-1", "https://eu.example", "us")
    expected = ("https://eu.example/backend-api/codex", "chatgpt", "its own")
    assert sent(tmp_path, {}, "gpt-6", workspace=workspace, account="acct-1") == expected
    assert sent(tmp_path, {}, "gpt-6", workspace=workspace, account="acct-2") == "login_changed"


def test_a_prefix_that_names_no_known_provider_is_refused(world):
    reply = world.relay.http.post("/via/x-01234567/v1/responses", json={"model": "gpt-6", "input": "hi"})
    assert reply.json()["error"]["code"] == "unknown_provider"
    assert world.openai.requests == []


@pytest.mark.parametrize("given", [{"show_raw_agent_reasoning": False}, {"hide_agent_reasoning": True}, {}])
def test_thinking_is_shown_unless_the_user_turned_it_off(tmp_path, given):
    values = CodexOverrides(load_settings(flags=[f"relay_home={tmp_path}"]), given, "key").values(
        "http://h:1", tmp_path
    )
    assert values.get(("show_raw_agent_reasoning",)) == (None if given else True)


def test_codexs_command_line_is_read_by_its_own_help():
    usage = CodexProgram(CODEX).ask(HELP).stdout

    def read(line):
        given = CodexArguments.read(line.split(), usage)
        return given.command, given.needs_relay, given.settings, " ".join(given.words)

    assert read("-m login e resume -ca=1 --config=b=2 -- -c") == (
        "exec",
        True,
        ["a=1", "b=2"],
        "-m login e resume -- -c",
    )
    assert read("exec update")[:2] == ("exec", True)
    assert read("-C mcp fix")[:2] == ("", True)
    direct = ("queue --thread a", "sandbox sh -c ls", "app-server daemon stop", "agents", "resume --help")
    assert [line for line in direct if read(line)[1]] == []


def test_a_provider_set_up_by_deepseeks_guide_works_as_it_is(world, tmp_path):
    with Server(DeepSeek(errand_runner)) as own:
        config = f"""
[model_providers.deepseek]
name = "deepseek"
base_url = "{own.url}/"
experimental_bearer_token = "{TOKEN}"
[model_providers."odd.one"]
name = "odd"
base_url = "{own.url}/v1"
[model_providers.signed]
name = "signed"
base_url = "{own.url}/v1?sig=1"
"""
        codex = Codex(tmp_path, config=config, PATH=CODEX_ON_PATH)
        command = launcher(["--home", str(tmp_path / "state"), *as_flags(world.settings)])
        arguments = ["exec", "--skip-git-repo-check", "-c", "model_provider=deepseek", "errand 1"]
        run = subprocess.run(
            [*command, *arguments], env=codex.env, cwd=codex.work, input="", capture_output=True, text=True
        )
    assert "Finished 1." in run.stdout, run.stderr
    assert "provider signed is NOT relayed" in run.stderr, run.stderr
    assert {seen.headers["authorization"] for seen in own.requests} == {f"Bearer {TOKEN}"}
    assert world.deepseek.requests + world.openai.requests == []
    assert "deepseek-flash 200 completed" in next((tmp_path / "state/logs").iterdir()).read_text()
    assert not any(TOKEN.encode() in path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_thread_begun_with_no_login_goes_on_to_gpt_with_one(world, tmp_path):
    world.deepseek.upstream, world.openai.upstream = DeepSeek(errand_runner), OpenAI(errand_runner)
    codex = Codex(tmp_path, PATH=CODEX_ON_PATH, CODEX_API_KEY="", **KEYS)
    command = launcher(["--home", str(tmp_path / "state"), *as_flags(world.settings)])
    assert codex.run(None, "errand 1", command=command) == 0, codex.output
    thread = world.deepseek.requests[0].headers["thread-id"]
    store_api_key(codex)
    assert codex.run("gpt-6.1-sol", "errand 2", resume=True, command=command) == 0, codex.output
    seen = world.openai.requests[-1]
    assert seen.headers["authorization"] == f"Bearer {CLIENT_KEY}"
    assert "fact-111" in seen.prompt
    archived = subprocess.run([*command, "archive", thread], env=codex.env, capture_output=True, text=True)
    assert len(list(codex.home.glob(f"archived_sessions/*{thread}*"))) == 1, archived.stderr


def test_the_real_codex_reads_the_routed_models(tmp_path):
    (tmp_path / "profiles").mkdir()
    (tmp_path / "profiles/mine.yaml").write_text(
        "extends: deepseek\nmodels:\n  ep-1: {like: deepseek-v4-pro, context: 262144}\n"
    )
    kinds = {"kimi": "kimi", "local": "ollama", "mine": "mine"}
    settings = [f"relay_channel=name={name} kind={kind} url=http://127.0.0.1:9" for name, kind in kinds.items()]
    settings += ["relay_route=qwen=local:qwen3:8b", "relay_route=gpt-5.5=deepseek:deepseek-v4-pro"]
    codex = Codex(tmp_path, PATH=CODEX_ON_PATH, CODEX_API_KEY="", KIMI_API_KEY="set")
    command = [*launcher(["--home", str(tmp_path), *as_flags(settings)]), "debug", "models"]
    listed = json.loads(subprocess.run(command, env=codex.env, capture_output=True, check=True).stdout)["models"]
    shown = {one["slug"]: one for one in listed if one["visibility"] == "list" and one["apply_patch_tool_type"]}
    expected = {
        "kimi-k3": (1048576, True),
        "qwen": (32768, True),
        "ep-1": (262144, False),
        "gpt-5.5": (1048576, False),
        "deepseek-flash": (1048576, True),
    }
    found = {slug: (one["context_window"], "image" in one["input_modalities"]) for slug, one in shown.items()}
    assert {slug: found.get(slug) for slug in expected} == expected
    assert min(shown.values(), key=lambda one: one["priority"])["slug"].startswith("kimi")
