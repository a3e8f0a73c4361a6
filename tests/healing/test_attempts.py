"""When a request is sent again, and when it never is. All through a real mitmdump."""

import json
import threading
import time
import uuid

import httpx
import pytest

from relaycore.sim import DeepSeek, OpenAI, Reply, Request, Server
from tests.build import for_deepseek, request, user
from tests.harness import KEYS, Relay, channels, events_of, output_of, relaycore, tls_for_loopback, until
from tests.healing.upstreams import error, inside_200, real_requests, refusing, statuses

BODY = request("U R C1 O1 R A U", stream=True, store=False, novelty=True)
UNKNOWN_FIELD = error("Unknown parameter: 'novelty'.")
FRAMES = DeepSeek()(Request(for_deepseek(BODY).body)).chunks


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "refusal",
    [
        UNKNOWN_FIELD,
        inside_200("Unknown parameter: 'novelty'."),
        Reply(422, [b'{"detail": [{"loc": ["body", "novelty"], "msg": "Extra inputs are not permitted"}]}'], {}),
        Reply(400, [b"<html>Bad Request</html>"], {"content-type": "text/html"}),
    ],
    ids=["named", "inside a 200", "pydantic", "HTML"],
)
def test_it_heals_and_the_next_turn_keeps_its_prefix(world, refusal, stream):
    world.deepseek.upstream = refusing("novelty", refusal, DeepSeek())
    thread, body = str(uuid.uuid4()), {**BODY, "stream": stream}
    healed, is_named = world.relay.post(body, thread), b"novelty" in b"".join(refusal.chunks)
    assert healed.status_code == 200
    assert healed.headers["x-relay-healed"] == f"attempts={len(real_requests(world.deepseek))}"
    assert (len(world.deepseek.requests) == 2) == is_named
    assert "resp_refused" not in healed.text
    first, answer = world.deepseek.requests[-1], output_of(healed) if stream else healed.json()["output"]
    following = world.relay.post({**body, "input": [*body["input"], *answer, user("more")]}, thread)
    assert following.status_code == 200
    assert ("x-relay-healed" in following.headers) == (not is_named)
    assert all(f"<text {number}>" in first.prompt for number in (0, 1, 3, 4, 5, 6))
    assert world.deepseek.requests[-1].prompt.startswith(first.prompt)
    tried = world.relay.entries(thread, 2)[0].attempts
    assert [(one["status"], bool(one["remedy"])) for one in (tried[0], tried[-1])] == [
        (refusal.status, False),
        (200, True),
    ]


def after_a_keep_alive(reply):
    def chunks():
        yield reply.chunks[0]
        time.sleep(5.3)
        yield from reply.chunks[1:]

    return Reply(200, chunks())


def test_a_refusal_after_a_keep_alive_heals_inside_the_same_stream(world):
    late = after_a_keep_alive(inside_200("Unknown parameter: 'novelty'."))
    world.openai.upstream = refusing("novelty", late, refusing("oddity", error("No 'oddity'."), OpenAI()))
    events = events_of(world.relay.post(request("U", "gpt-6", stream=True, novelty=1, oddity=1)))
    kinds = [event["type"] for event in events]
    assert kinds.count("response.created") == 1
    assert "response.failed" not in kinds
    assert kinds[-1] == "response.completed"
    [known_as] = {event["response"]["id"] for event in events if "response" in event}
    assert world.relay.post(request([user("more")], "gpt-6", previous_response_id=known_as)).status_code == 200
    assert statuses(world.openai) == [200, 400, 200, 200]
    assert all(text in world.openai.requests[-1].prompt for text in ("<text 0>", "Done.", "more"))


@pytest.mark.slow
def test_a_stream_that_has_begun_ends_in_the_first_error_if_nothing_works(world):
    replies = iter([after_a_keep_alive(inside_200("First."))])
    world.deepseek.upstream = lambda _: next(replies, error("Second."))
    failures = [one for one in events_of(world.relay.post(BODY)) if one["type"] == "response.failed"]
    assert [one["response"]["error"]["message"] for one in failures] == ["First."]
    assert len(world.deepseek.requests) > 2


def test_the_attempt_that_succeeds_still_streams(world):
    client_has_text = threading.Event()

    def slowly():
        yield from FRAMES[:-1]
        assert client_has_text.wait(20)
        yield FRAMES[-1]

    world.deepseek.upstream = refusing("novelty", UNKNOWN_FIELD, lambda _: Reply(200, slowly()))
    with world.relay.http.stream("POST", "/v1/responses", json=BODY) as response:
        lines = response.iter_lines()
        next(line for line in lines if "output_text.delta" in line)
        client_has_text.set()
        assert '"response.completed"' in "".join(lines)


@pytest.mark.parametrize(
    "reply",
    [
        error("Slow down.", 429),
        error("Oops.", 500),
        error("Content Exists Risk"),
        error("Your request was flagged as potentially violating our usage policy."),
        inside_200("Request blocked.", "invalid_prompt"),
        inside_200("The server is overloaded.", "server_error"),
        error("This model's maximum context length is 1000 tokens."),
        Reply(200, [*FRAMES[:-1], inside_200("Unknown parameter: 'novelty'.").chunks[-1]]),
        Reply(200, FRAMES[:2]),
    ],
    ids=["rate limit", "5xx", "risk", "policy", "blocked", "overload", "overflow", "after output", "cut"],
)
def test_with_no_time_to_wait_these_are_sent_once_and_nowhere_else(world, reply):
    world.deepseek.upstream = lambda _: reply
    answer = world.relay.post({**BODY, "model": "either"})
    assert answer.status_code == reply.status
    assert len(world.deepseek.requests) == 1
    assert world.openai.requests == []
    assert reply.status != 200 or events_of(answer)[-1]["type"] == "response.failed"


def test_nothing_is_sent_again_once_the_client_has_left(world):
    client_left = threading.Event()
    world.deepseek.upstream = lambda _: client_left.wait(20) and UNKNOWN_FIELD
    thread = str(uuid.uuid4())
    with pytest.raises(httpx.ReadTimeout):
        world.relay.http.post("/v1/responses", json=BODY, headers={"thread-id": thread}, timeout=0.5)
    until(lambda: world.deepseek.requests)
    time.sleep(0.2)
    client_left.set()
    world.relay.entries(thread)
    time.sleep(0.2)
    assert len(world.deepseek.requests) == 1


def test_a_hopeless_request_gets_the_first_error_and_its_retry_starts_no_search(world):
    def refusing_all_but_controls(seen):
        reason = "ABCDEFGHIJKL"[len(real_requests(world.deepseek))]
        return DeepSeek()(seen) if seen.is_control else error(f"No, for reason {reason}.")

    world.deepseek.upstream = refusing_all_but_controls
    thread = str(uuid.uuid4())
    body = {**BODY, "text": {"format": {"type": "json_schema", "name": "x", "schema": {"type": "object"}}}}
    assert world.relay.post(body, thread).json()["error"]["message"] == "No, for reason B."
    tried = len(world.deepseek.requests)
    assert 2 < len(real_requests(world.deepseek)) <= 10
    for seen in real_requests(world.deepseek):
        assert seen.body["model"] == body["model"]
        assert seen.body["store"] is False
        assert seen.body["text"] == body["text"]
        assert seen.body["tools"]
        assert all(text in json.dumps(seen.body) for text in ("<text 0>", "<text 6>"))
    assert world.relay.post({**body, "client_metadata": {"retry": "1"}}, thread).status_code == 400
    assert len(world.deepseek.requests) == tried + 1
    assert not list(world.relay.home.glob("lessons/*"))

    turn, retry = world.relay.entries(thread, 2)
    until(lambda: list(world.relay.home.glob(f"failures/*{retry.id}*")))
    explained = relaycore("--home", world.relay.home, "explain", turn.id).stdout
    assert all(words in explained for words in (world.deepseek.url, "transcript", "<text 6>", "reason C")), explained
    assert f"none worked in turn {turn.id}" in relaycore("--home", world.relay.home, "explain").stdout


def test_what_is_withheld_leaves_a_notice_and_a_warning(world):
    items = [*BODY["input"][:3], {**BODY["input"][3], "output": f"HEAD {'x' * 5000} TAIL"}]
    too_long = error("Invalid 'input[3].output': string too long. Expected a string with maximum length 1000.")
    world.deepseek.upstream = refusing("x" * 1000, too_long, DeepSeek())
    thread = str(uuid.uuid4())
    assert world.relay.post(request(items), thread).status_code == 200
    assert all(word in world.deepseek.requests[-1].prompt for word in ("HEAD", "relaycore", "TAIL"))
    assert "shortened" in world.relay.entries(thread)[0].warnings


def test_an_automations_output_passes_to_openai_and_heals_where_it_is_refused(world):
    task = {"type": "function_call_output", "name": "automation_update", "output": "Check the build."}
    body = request([user(), task], "gpt-6")
    assert world.relay.post(body).status_code == 200
    refusal = error("Invalid Value: 'input.call_id'. Function call output requires call_id.")
    world.openai.upstream = refusing("function_call_output", refusal, OpenAI())
    assert world.relay.post(body).status_code == 200
    assert world.openai.requests[0].body == body
    assert statuses(world.openai) == [200, 400, 200]
    assert "Check the build." in world.openai.requests[-1].prompt


def test_a_client_that_keeps_ids_and_drops_openais_reasoning(world):
    thread, body = str(uuid.uuid4()), request("U", "gpt-6", stream=True)
    _, said = output_of(world.relay.post(body, thread))
    assert world.relay.post({**body, "input": [user(), said, user()]}, thread).status_code == 200
    assert statuses(world.openai) == [200, 400, 200]
    assert "Done." in world.openai.requests[-1].prompt
    assert [json.loads(path.read_text())["thread"] for path in world.relay.home.glob("lessons/*")] == [thread]


@pytest.mark.parametrize("option", ["relay_heal", "relay_repair"])
def test_it_can_be_turned_off(world, tmp_path, option):
    world.deepseek.upstream = refusing("novelty", UNKNOWN_FIELD, DeepSeek())
    with Relay(tmp_path, [*world.settings, f"{option}=false"]) as relay:
        assert relay.post(BODY).status_code == 400
    assert statuses(world.deepseek) == [400]


def test_it_heals_over_tls_in_regular_mode(tmp_path):
    context, authority = tls_for_loopback(tmp_path / "tls")
    with Server(refusing("novelty", UNKNOWN_FIELD, DeepSeek()), context) as upstream:
        settings = [*channels(upstream.url), f"ssl_verify_upstream_trusted_ca={authority}"]
        with Relay(tmp_path, settings, mode="regular") as relay:
            trusted = httpx.create_ssl_context()
            trusted.load_verify_locations(relay.confdir / "mitmproxy-ca-cert.pem")
            with httpx.Client(proxy=relay.url, verify=trusted, trust_env=False) as client:
                answer = client.post(f"{upstream.url}/responses", json=BODY)
    assert events_of(answer)[-1]["type"] == "response.completed"
    assert statuses(upstream) == [400, 200]


@pytest.mark.parametrize(
    "reply",
    [
        error("Insufficient Balance", 402),
        error("Authentication Fails", 401),
        error("No.", 429, type="organization_usage_limit_exceeded"),
        error("No.", 400, code="project_spend_limit_exceeded"),
        inside_200("No.", "credit_balance_exhausted"),
    ],
)
def test_a_bad_key_or_a_spent_account_moves_this_request_on(world, reply):
    world.deepseek.upstream = lambda _: reply
    thread = str(uuid.uuid4())
    for _ in range(2):
        answer = world.relay.post({**BODY, "model": "either"}, thread)
        assert events_of(answer)[-1]["type"] == "response.completed"
        assert answer.headers["x-relay-failover"] == "second:gpt-5.5"
    assert len(world.deepseek.requests) == 1
    assert statuses(world.openai) == [200, 200]
    moved = world.openai.requests[0]
    assert moved.body["model"] == "gpt-5.5"
    assert moved.headers["authorization"] == f"Bearer {KEYS['SECOND_KEY']}"
    assert KEYS["DEEPSEEK_API_KEY"] not in str(moved.headers)


def test_a_host_that_cannot_be_reached(world):
    alone = world.relay.post({**BODY, "model": "down"})
    assert alone.status_code == 502
    assert "channel down at http://127.0.0.1:9/responses" in alone.json()["error"]["message"]
    assert world.relay.post({**BODY, "model": "down-first"}).status_code == 200


def test_an_established_thread_keeps_its_target_through_an_outage(world, tmp_path):
    with Server(lambda seen: Reply(200, DeepSeek()(seen).chunks, {"connection": "close"})) as first:
        settings = [*channels(first.url, world.openai.url), "relay_route=either=deepseek:deepseek-flash,second:gpt-5.5"]
        with Relay(tmp_path, settings) as relay:
            body = {**BODY, "model": "either"}
            assert relay.post(body, "old").status_code == 200
            first.__exit__()
            assert [relay.post(body, thread).status_code for thread in ("old", "new")] == [502, 200]
    assert [seen.headers["thread-id"] for seen in world.openai.requests] == ["new"]
