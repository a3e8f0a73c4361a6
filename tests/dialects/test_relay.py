"""Chat and Messages behind a real mitmdump: keys, healing, sockets and the real Codex."""

import json
import uuid
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace

import pytest

from relaycore.setup.codex import acceptance_task as task
from relaycore.sim import ChatSimulator, DeepSeek, MessagesSimulator, Say, ScriptedCall, Server
from relaycore.sim.script import Rejection, Reply, chunk_stream, event_stream
from tests.build import FLASH, SHELL, history, output, request, user
from tests.clients.sockets import socket_to
from tests.dialects.kit import text_in
from tests.errands import COMPACT_AT_ONCE, run_errand, summarising
from tests.harness import KEYS, Codex, Relay, channels, output_of
from tests.models import PAGE, errand_runner, pelican

UPSTREAMS = {
    "claude": ("kind=anthropic", "claude-opus-5-5", lambda script: MessagesSimulator(script, "adaptive")),
    "gemini": ("kind=gemini", "gemini-3-pro", lambda script: ChatSimulator(script, "gemini")),
    "mistral": ("kind=mistral", "mistral-small-latest", lambda script: ChatSimulator(script, "mistral")),
    "router": ("kind=openrouter api=chat", "anthropic/claude", lambda script: ChatSimulator(script, "openrouter")),
    "dchat": ("kind=deepseek api=chat", FLASH, lambda script: DeepSeek(script, api="chat")),
    "dmessages": ("kind=deepseek api=messages", FLASH, lambda script: DeepSeek(script, api="messages")),
    "dresponses": ("kind=deepseek", FLASH, DeepSeek),
}
IN_TURN = ("claude", "gemini", "dresponses")
SPARE = 16


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """`NAME/any model` goes to that upstream. A test of healing takes a spare channel, since lessons stay."""
    with ExitStack() as stack:
        servers = {name: stack.enter_context(Server(ChatSimulator())) for name in (*UPSTREAMS, "spare")}
        settings = channels()
        for name, (fields, model, _) in UPSTREAMS.items():
            settings.append(f"relay_channel=name={name} {fields} url={servers[name].url}/v1 key_env=SECOND_KEY")
            settings.append(f"relay_route={name}/*={name}:{model}")
        spare = {api: [f"{api}{number}" for number in range(SPARE)] for api in ("chat", "messages")}
        for api, name in ((api, name) for api, names in spare.items() for name in names):
            settings.append(f"relay_channel=name={name} kind=generic api={api} url={servers['spare'].url}/v1")
            settings.append(f"relay_route={name}={name}:{FLASH}")
        settings.append(f"relay_channel=name=unknown kind=generic url={servers['spare'].url}/v1")
        settings.append("relay_route=unknown=unknown")
        settings.append(f"relay_route=each/*={','.join(f'{name}:{UPSTREAMS[name][1]}' for name in IN_TURN)}")
        relay = stack.enter_context(Relay(tmp_path_factory.mktemp("relay"), settings))
        yield SimpleNamespace(servers=servers, relay=relay, settings=settings, spare=spare)


@pytest.fixture
def serve(running):
    def start(name, script=None, upstream=None):
        server = running.servers[name]
        server.upstream = upstream or UPSTREAMS[name][2](script)
        server.requests.clear()
        return server.requests

    yield start
    assert "Traceback" not in running.relay.log


def calling(seen):
    return Say("Looking.", [ScriptedCall("shell", {})])


def test_claude_gets_its_own_key_and_headers(running, serve):
    seen = serve("claude", calling)
    lite = {"x-openai-internal-codex-responses-lite": "true"}
    whole = running.relay.post(request("U", "claude/m"), headers=lite).json()
    assert [item["type"] for item in whole["output"]] == ["reasoning", "message", "function_call"]
    assert seen[0].path == "/v1/messages"
    assert seen[0].headers["x-api-key"] == KEYS["SECOND_KEY"]
    assert seen[0].headers.keys().isdisjoint({"authorization", *lite})


@pytest.mark.parametrize("name", ["claude", "gemini", "router"])
def test_signatures_survive_a_restart_with_no_log(running, serve, name, forgetful):
    seen = serve(name, calling)
    items = output_of(running.relay.post(request("U", f"{name}/m", stream=True)))
    body = request([*history("U"), *items, output(items[-1]["call_id"])], f"{name}/m", stream=True)
    assert output_of(forgetful.post(body))
    assert [one.status for one in seen] == [200, 200]
    assert "sig-" in seen[-1].prompt


@pytest.fixture(scope="module")
def forgetful(running, tmp_path_factory):
    with Relay(tmp_path_factory.mktemp("forgetful"), [*running.settings, "relay_session_log=false"]) as relay:
        yield relay


def test_thinking_that_is_bound_to_other_tools_heals_and_is_still_sent(running, serve):
    seen, thread = serve("claude", calling), str(uuid.uuid4())
    items = output_of(running.relay.post(request("U", "claude/m", stream=True), thread))
    body = request([*history("U"), *items, output(items[-1]["call_id"])], "claude/m", stream=True)
    body["tools"] = [SHELL, {**SHELL, "name": "clock"}]
    for _ in range(2):
        assert output_of(running.relay.post(body, thread))
    assert [one.status for one in seen] == [200, 400, 200, 200]
    assert seen[-1].body["messages"][1]["content"][0]["type"] == "thinking"


@pytest.mark.parametrize("name", ["claude", "gemini"])
def test_a_signature_that_its_maker_refuses_is_given_up(running, serve, name):
    seen = serve(name, calling)
    items = output_of(running.relay.post(request("U", f"{name}/m", stream=True)))
    # As after a change of account: the simulators sign a thought's text, and a call's id.
    damaged = json.loads(json.dumps(items).replace("Let me think", "Changed").replace('"call_id": "', '"call_id": "x'))
    body = request([*history("U"), *damaged, output(damaged[-1]["call_id"])], f"{name}/m", stream=True)
    assert output_of(running.relay.post(body))
    assert seen[1].status == 400
    assert "sig-" not in seen[-1].prompt
    assert damaged[-1]["call_id"] in seen[-1].prompt and "[Tool output" not in seen[-1].prompt


def refusing(message, is_wrong):
    def check(body):
        if is_wrong(body):
            raise Rejection(message)

    return check


def without_caching(body):
    return "cache_control" in json.dumps(body)


def user_follows_tool(body):
    return ("tool", "user") in pairwise(message["role"] for message in body["messages"])


# A remedy that loses something is tried only once the refusal has come twice.
HEALED = {
    "limit": (ChatSimulator(vendor="openai"), "U", {"max_output_tokens": 50}, 1, '"max_completion_tokens": 50'),
    "usage and store": (ChatSimulator(vendor="mistral"), "U", {"store": False}, 2, '"stream": true'),
    "reasoning field": (ChatSimulator(vendor="groq"), "U R A U", {}, 1, '"reasoning": "<text 1>"'),
    "no reasoning field": (ChatSimulator(vendor="openai"), "U R A U", {}, 2, "<text 2>"),
    "unsigned call": (ChatSimulator(vendor="gemini"), "U C1 O1", {}, 1, "skip_thought_signature_validator"),
    "unknown field": (
        ChatSimulator(vendor="gemini"),
        "U",
        {"prompt_cache_key": "k", "temperature": 0},
        1,
        '"temperature": 0',
    ),
    "order": (
        ChatSimulator(check=refusing("Unexpected role 'user' after role 'tool'", user_follows_tool)),
        *("U C1 O1 U", {}, 1, "<text 3>"),
    ),
    "effort": (
        ChatSimulator(
            check=refusing(
                "reasoning_effort must be one of 'low', 'high'", lambda body: body.get("reasoning_effort") == "xhigh"
            )
        ),
        *("U", {"reasoning": {"effort": "xhigh"}}, 2, '"reasoning_effort": "high"'),
    ),
    "required reasoning": (DeepSeek(api="chat"), "U C1 O1", {}, 1, '"reasoning_content": " "'),
    "required thinking": (
        DeepSeek(api="messages"),
        "U R C1 O1",
        {"reasoning": {"effort": "low"}},
        1,
        '"thinking": "<text 1>"',
    ),
    "adaptive": (MessagesSimulator(thinking="adaptive"), "U", {"reasoning": {"effort": "low"}}, 1, '"effort": "low"'),
    "open turn": (MessagesSimulator(thinking="enabled"), "U C1 O1", {"reasoning": {"effort": "low"}}, 2, '"disabled"'),
    "lower limit": (
        MessagesSimulator(
            check=refusing(
                "max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens",
                lambda body: body["max_tokens"] > 8192,
            )
        ),
        *("U", {}, 2, '"max_tokens": 8192'),
    ),
    "cache": (
        MessagesSimulator(
            check=refusing("messages.0.content.0.text.cache_control: Extra inputs are not permitted", without_caching)
        ),
        *("U", {}, 1, "<text 0>"),
    ),
}


@pytest.mark.parametrize("case", HEALED)
def test_a_form_that_a_server_refuses_heals_with_the_least_loss(running, serve, case):
    upstream, row, fields, refusals, kept = HEALED[case]
    seen = serve("spare", upstream=upstream)
    channel = running.spare["messages" if upstream.path == "/messages" else "chat"].pop()
    assert text_in(output_of(running.relay.post(request(row, channel, stream=True, **fields)))).endswith("Done.")
    assert [one.status for one in seen if not one.is_control] == [400] * refusals + [200]
    assert kept in json.dumps(seen[-1].body)


def test_a_server_with_no_responses_gets_chat_from_then_on(running, serve):
    seen = serve("spare", upstream=ChatSimulator())
    for _ in range(2):
        assert text_in(output_of(running.relay.post(request("U", "unknown", stream=True)))) == "Done."
    assert [(one.path, one.status) for one in seen] == [("/v1/responses", 404), *[("/v1/chat/completions", 200)] * 2]


def test_a_setting_that_cannot_be_carried_goes_nowhere(running, serve):
    seen = serve("claude", calling)
    refusal = running.relay.post(request("U", "claude/m", service_tier="flex"))
    assert refusal.status_code == 400
    assert refusal.json()["error"]["param"] == "service_tier"
    assert seen == []


@pytest.mark.parametrize("name", ["claude", "gemini", "dchat", "dmessages"])
def test_a_socket_continues_by_id_and_counts_the_cache(running, serve, name):
    seen = serve(name, calling)
    with socket_to(running.relay) as socket:
        first = socket.turn([user("go " * 50)], model=f"{name}/m")
        second = socket.turn([output(first["output"][-1]["call_id"])], first, f"{name}/m")
    assert [one.status for one in seen] == [200, 200]
    assert second["usage"]["input_tokens"] > second["usage"]["input_tokens_details"]["cached_tokens"] > 30


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("claude", "gpt-6.1-sol"),
        ("gemini", "gpt-5.5"),
        *(slow(name, "unknown") for name in ("claude", "router", "dchat", "dmessages")),
        *(slow(name, "gpt-6.1-sol") for name in ("gemini", "mistral", "dchat", "dmessages")),
    ],
)
def test_codex_draws_the_pelican(running, serve, tmp_path, name, model):
    seen, codex = serve(name, pelican), Codex(tmp_path, running.relay.url)
    assert codex.run(f"{name}/{model}", task.TASK) == 0, codex.output
    assert (codex.work / task.FILE).read_text() == PAGE
    assert [one.status for one in seen] == [200] * 4
    assert all(later.prompt.startswith(earlier.prompt) for earlier, later in pairwise(seen))


@pytest.mark.slow
def test_the_pelican_is_finished_through_two_changes_of_protocol(running, serve, tmp_path):
    seen = {name: serve(name, pelican) for name in IN_TURN}

    def with_credit_for_one_turn(name):
        def check(body):
            if len(seen[name]) > 1:
                raise Rejection("Insufficient Balance", status=402)

        running.servers[name].upstream.check = check

    for name in IN_TURN[:2]:
        with_credit_for_one_turn(name)
    codex = Codex(tmp_path, running.relay.url)
    assert codex.run("each/gpt-6.1-sol", task.TASK) == 0, codex.output
    assert (codex.work / task.FILE).read_text() == PAGE
    assert [[one.status for one in seen[name]] for name in IN_TURN] == [[200, 402], [200, 402], [200, 200]]


@pytest.mark.slow
def test_codex_moves_among_the_protocols_over_a_socket(running, serve, tmp_path):
    order = ["claude", "gemini", "dresponses", "claude", "dresponses", "gemini", "claude"]
    seen = {name: serve(name, errand_runner) for name in order}
    codex = Codex(tmp_path, running.relay.url, built_in=True)
    for number, name in enumerate(order, 1):
        run_errand(codex, f"{name}/gpt-6.1-sol", number)
    assert {one.status for name in ("gemini", "dresponses") for one in seen[name]} == {200}
    last = seen["claude"][-1].prompt
    assert all(f"fact-{number * 111}" in last for number in range(1, 8))
    assert "Planning 1." in last
    assert "Planning 3." not in last
    assert "Planning 4." in seen["dresponses"][-1].prompt
    assert not any(b"relaycore.reasoning" in one.raw for requests in seen.values() for one in requests)
    assert not any(b"sig-" in one.raw for one in seen["dresponses"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "built_in"), [("claude", True), ("gemini", False)], ids=["remote", "local"])
def test_codex_compacts(running, serve, tmp_path, name, built_in):
    seen = serve(name, summarising)
    run_errand(Codex(tmp_path, running.relay.url, built_in, COMPACT_AT_ONCE), f"{name}/gpt-6.1-sol", 1)
    assert {one.status for one in seen} == {200}
    assert "So far: fact-111." in seen[-1].prompt
    assert "tee errand-1" not in seen[-1].prompt


def chunk(reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": reason}]}


def claude_says(reason, *blocks):
    opening = {"type": "message_start", "message": {"content": blocks, "stop_reason": reason}}
    return event_stream([opening, {"type": "message_stop"}])


class Replies:
    """An upstream that gives these replies, and then the last one for ever."""

    def __init__(self, path, *replies):
        self.path, self._left = path, list(replies)

    def __call__(self, _):
        return self._left.pop(0) if len(self._left) > 1 else self._left[0]


def messages_shown(codex):
    events = [json.loads(line) for line in codex.output.splitlines() if line.startswith("{")]
    return [one["item"]["text"] for one in events if one.get("item", {}).get("type") == "agent_message"]


def test_codex_runs_both_calls_of_a_server_that_reuses_ids_and_never_ends_a_stream(running, serve, tmp_path):
    calls = [{"name": "exec_command", "arguments": json.dumps({"cmd": f"echo x >> {name}"})} for name in "aba"]
    chunks = [chunk(tool_calls=[{"index": 0, "id": "x", "function": one}]) for one in calls]
    streams = (chunks, [chunk(content="Done.")])
    serve(
        "spare", upstream=Replies(ChatSimulator.path, *(Reply(200, chunk_stream(one).chunks[:-1]) for one in streams))
    )
    codex = Codex(tmp_path, running.relay.url)
    assert codex.run(running.spare["chat"].pop(), "Go.") == 0, codex.output
    assert [(codex.work / name).read_text() for name in "ab"] == ["x\n", "x\n"]
    assert sum("twice closed its answer" in text for text in messages_shown(codex)) == 1
    assert messages_shown(codex)[-1] == "Done."


@pytest.mark.slow
def test_codex_compacts_when_claudes_window_fills_and_ends_on_its_silence(running, serve, tmp_path):
    def using(name):
        block = {"type": "tool_use", "id": name, "name": "exec_command", "input": {"cmd": f"touch {name}"}}
        return claude_says("tool_use", block)

    full = claude_says("model_context_window_exceeded", {"type": "text", "text": "I wi"})
    summary = claude_says("end_turn", {"type": "text", "text": "So far: a."})
    seen = serve(
        "spare",
        upstream=Replies(MessagesSimulator.path, using("a"), full, summary, using("b"), claude_says("end_turn")),
    )
    codex = Codex(tmp_path, running.relay.url)
    assert codex.run(running.spare["messages"].pop(), "Go.") == 0, codex.output
    assert (codex.work / "b").exists()
    assert len(seen) == 5
    assert b"touch a" not in seen[-1].raw
