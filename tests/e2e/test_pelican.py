"""The real Codex finishes a task on the DeepSeek simulator, through a real mitmdump."""

from itertools import pairwise

import pytest

from relaycore.setup.codex import acceptance_task as task
from relaycore.sim import DeepSeek, Server
from tests.harness import KEYS, Codex, Relay, channels, tls_for_loopback, until
from tests.models import PAGE, pelican


def check_pelican(codex, relay, upstream):
    assert (codex.work / task.FILE).read_text() == PAGE, codex.output
    assert task.problem_with(codex.work) is None
    assert {(seen.status, seen.body["model"]) for seen in upstream.requests} == {(200, "deepseek-flash")}
    assert {seen.headers["authorization"] for seen in upstream.requests} == {f"Bearer {KEYS['DEEPSEEK_API_KEY']}"}
    assert "The pelican rides." in codex.output
    entries = relay.entries(upstream.requests[0].headers["thread-id"], at_least=4)
    assert entries[-1].ending == "completed"
    return entries


@pytest.fixture(scope="module")
def all_to_deepseek(tmp_path_factory):
    with Server(DeepSeek(pelican)) as upstream:
        settings = [*channels(deepseek=upstream.url), "relay_route=gpt-*=deepseek:deepseek-flash"]
        with Relay(tmp_path_factory.mktemp("relay"), settings, fresh=True) as relay:
            yield relay, upstream


@pytest.mark.parametrize("model", ["gpt-6.1-sol", "gpt-5.5", "deepseek-flash", "ds/gpt-6.1-sol"])
def test_codex_draws_the_pelican(all_to_deepseek, tmp_path, model):
    relay, upstream = all_to_deepseek
    upstream.requests.clear()
    codex = Codex(tmp_path, relay.url)
    assert codex.run(model, task.TASK) == 0, codex.output
    entries = check_pelican(codex, relay, upstream)
    assert [entry.ending for entry in entries] == ["completed"] * 4
    assert "late-preamble" in entries[-1].repairs
    prompts = [seen.prompt for seen in upstream.requests]
    assert all(later.startswith(earlier) for earlier, later in pairwise(prompts))


def test_without_repair_it_fails(tmp_path):
    with (
        Server(DeepSeek(pelican)) as upstream,
        Relay(tmp_path, [*channels(upstream.url), "relay_repair=false"], fresh=True) as relay,
    ):
        code_mode = Codex(tmp_path / "code-mode", relay.url)
        assert code_mode.run("ds/gpt-6.1-sol", task.TASK) == 0
        assert "I have no tools" in code_mode.output
        assert task.problem_with(code_mode.work) == "pelican.html was not written"

        classic = Codex(tmp_path / "classic", relay.url)
        assert classic.run("deepseek-flash", task.TASK) == 1
        assert "No tool output found for tool call" in classic.output


def test_regular_mode_with_tls(tmp_path):
    context, authority = tls_for_loopback(tmp_path / "tls")
    with Server(DeepSeek(pelican), context) as upstream, Server(DeepSeek(), context) as openai:
        settings = [*channels(upstream.url, openai.url), f"ssl_verify_upstream_trusted_ca={authority}"]
        with Relay(tmp_path, settings, mode="regular", fresh=True) as relay:
            certificate = str(relay.confdir / "mitmproxy-ca-cert.pem")
            codex = Codex(
                tmp_path, openai.url, True, HTTPS_PROXY=relay.url, NO_PROXY="", CODEX_CA_CERTIFICATE=certificate
            )
            assert codex.run("ds/gpt-6.1-sol", task.TASK) == 0, codex.output
            check_pelican(codex, relay, upstream)
            assert openai.requests == []


def test_the_task_survives_a_relay_killed_in_the_middle(tmp_path):
    def script(request):
        if len(upstream.requests) == 2:
            relay.process.kill()
        return pelican(request)

    with Server(DeepSeek(script)) as upstream, Relay(tmp_path, channels(upstream.url), fresh=True) as relay:
        codex = Codex(tmp_path, relay.url)
        with codex.spawn("ds/gpt-6.1-sol", task.TASK) as process:
            until(lambda: relay.process.poll() is not None, 60)
            relay.start()
            codex.output = process.communicate(timeout=90)[0]
        assert len(upstream.requests) == 5
        assert (codex.work / task.FILE).read_text() == PAGE
        assert "The pelican rides." in codex.output
