import json

import pytest

from relaycore.setup.upstreams.trials import INPUT_TOKENS, MOST_REQUESTS
from relaycore.sim import ChatSimulator, DeepSeek, GenericSimulator, MessagesSimulator, OpenAI, PlainSimulator, Say
from relaycore.sim.script import Rejection, reply_with
from tests.upstreams.servers import KEY, able, ignoring, json_reply, run

USUAL = {"search": "ignored", "cache": "no"}


def route(home, server, kind="generic", model="coder", more=""):
    channel = f"name=acme kind={kind} url={server.url}/v1 key_env=GW_KEY"
    (home / "mitm.conf").write_text(f"relay_channel:\n  - {channel}  # mine\nrelay_route: mine=acme:{model}\n{more}")


def probe(home, *more):
    """The exit status, the trials that did not pass, and the whole report."""
    result = run(home, "probe", "mine", "--json", *more)
    report = json.loads(result.stdout)
    return result.exit_code, {one["name"]: one["result"] for one in report["checks"] if one["result"] != "yes"}, report


@pytest.mark.parametrize(
    ("kind", "model", "upstream", "failing"),
    [("deepseek", "deepseek-flash", DeepSeek, {"search": "ignored"}), ("openai", "gpt-5.5", OpenAI, USUAL)],
)
def test_an_able_model_passes_within_what_was_announced(home, gateway, kind, model, upstream, failing):
    gateway.upstream = upstream(able)
    route(home, gateway, kind, model)
    status, failed, report = probe(home)
    assert status == 0
    assert failed == failing
    assert report["model"] == model
    assert len(gateway.requests) == report["spent"]["requests"] <= MOST_REQUESTS
    assert sum(len(seen.prompt) for seen in gateway.requests) / 3 < INPUT_TOKENS


@pytest.mark.parametrize(
    ("is_ignored", "status", "failed"),
    [
        (lambda one: False, 0, {}),
        (lambda one: one.get("type") == "input_image", 1, {"image": "ignored"}),
        (lambda one: one.get("type") == "reasoning", 0, {"reasoning": "ignored"}),
        (lambda one: one.get("type") == "json_schema", 0, {"structured output": "ignored"}),
        (lambda one: one.get("name") == "apply_patch", 1, {"apply_patch": "ignored"}),
        (
            lambda one: one.get("name") == "read_note",
            1,
            {"tool round": "ignored", "parallel calls": "no", "reasoning": "unknown"},
        ),
    ],
    ids=["nothing", "images", "reasoning", "schemas", "patches", "tools"],
)
def test_what_is_ignored_behind_a_200_shows(home, gateway, is_ignored, status, failed):
    gateway.upstream = ignoring(is_ignored, GenericSimulator(able))
    route(home, gateway)
    assert probe(home)[:2] == (status, USUAL | failed)
    assert {seen.status for seen in gateway.requests} == {200}


@pytest.mark.parametrize(("upstream", "api"), [(ChatSimulator(able), "chat"), (MessagesSimulator(able), "messages")])
def test_a_server_with_another_protocol_is_probed_in_that(home, gateway, upstream, api):
    gateway.upstream = upstream
    route(home, gateway)
    status, failed, report = probe(home, "--save")
    failed.pop("cache", None)
    assert status == 0
    assert failed == {"search": "no"}
    assert report["change"] == {"api": api}
    assert json.loads(run(home, "models", "--json").stdout)[0]["api"] == api


@pytest.mark.parametrize(
    ("upstream", "verdict"),
    [
        (
            ignoring(lambda one: one.get("name") == "read_note", GenericSimulator(able)),
            "Codex will not work on mine: it failed",
        ),
        (ChatSimulator(able), "Codex will work on mine, once you probe it with --save. It lacks: search"),
        (json_reply({"error": {"message": "No."}}, 400), "It is not known whether Codex will work on mine"),
    ],
)
def test_the_last_line_is_a_verdict(home, gateway, monkeypatch, upstream, verdict):
    monkeypatch.setattr("relaycore.setup.upstreams.trials._CACHE_SECONDS", 0)
    gateway.upstream = upstream
    route(home, gateway)
    assert run(home, "probe", "mine").output.splitlines()[-1].startswith(verdict)


def test_an_upstream_that_wants_a_session_gets_one(home, gateway):
    def upstream(request):
        is_named = "session-id" in request.headers
        return (chat if is_named else json_reply({"error": {"type": "MissingSessionID"}}, 400))(request)

    chat, upstream.path = ChatSimulator(able), "/chat/completions"
    gateway.upstream = upstream
    route(home, gateway, "opencode-go")
    assert probe(home)[2]["verdict"] == "works"


def with_one_call(request):
    said = able(request)
    return Say(said.text, said.calls[:1])


def with_empty_outputs(request):
    for item in request.body["input"]:
        if item.get("type") == "function_call_output":
            item["output"] = ""
    return GenericSimulator(able)(request)


def keeping_its_thoughts(request):
    return Say("I cannot say.") if "spare code" in request.prompt else able(request)


@pytest.mark.parametrize(
    ("upstream", "failed"),
    [
        (GenericSimulator(with_one_call), {"parallel calls": "no"}),
        (with_empty_outputs, {"tool round": "ignored"}),
        (GenericSimulator(keeping_its_thoughts), {}),
    ],
)
def test_models_and_servers_with_other_habits(home, gateway, upstream, failed):
    gateway.upstream = upstream
    route(home, gateway)
    assert probe(home)[1] == USUAL | failed


@pytest.mark.parametrize(
    ("kind", "upstream", "changed"),
    [
        ("generic", PlainSimulator(able), "reads"),
        ("generic", ignoring(lambda one: one.get("role") == "system", GenericSimulator(able)), "refuses"),
        (
            "generic",
            ignoring(lambda one: one.get("type") == "reasoning" and not one["summary"], GenericSimulator(able)),
            "reasoning",
        ),
        ("generic", ignoring(lambda one: one.get("type") == "input_image", GenericSimulator(able)), "refuses"),
        ("openai", ignoring(lambda one: one.get("type") == "custom", GenericSimulator(able)), "custom_apply_patch"),
    ],
)
def test_the_form_that_works_is_saved_for_this_channel_alone(home, gateway, kind, upstream, changed):
    gateway.upstream = upstream
    route(home, gateway, kind)
    before = (home / "mitm.conf").read_text()
    assert changed in probe(home, "--save")[2]["change"]
    assert (home / "mitm.conf").read_text() == before.replace(f"kind={kind}", "kind=acme")
    assert [path.name for path in (home / "profiles").iterdir()] == ["acme.yaml"]
    status, _, report = probe(home)
    assert status == 0
    assert report["change"] == {}
    assert report["profile"] == kind


def searching(request):
    if "web_search" not in json.dumps(request.body.get("tools")):
        return GenericSimulator(able)(request)
    item = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "x"}}
    text = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "12"}]}
    done = [{"type": "response.output_item.done", "output_index": n, "item": one} for n, one in enumerate((item, text))]
    return reply_with([*done, {"type": "response.completed", "response": {"id": "r", "output": [item, text]}}], True)


def test_abilities_beyond_the_profile_are_found_and_its_other_traits_kept(home, gateway):
    gateway.upstream = searching
    route(home, gateway, "llamacpp")
    assert probe(home, "--save")[1] == {"cache": "no"}
    row = next(row for row in json.loads(run(home, "models", "--json").stdout) if row["model"] == "mine")
    assert {"images", "search"} <= set(row["abilities"])
    assert row["context"] == 32768


def test_passing_trouble_and_one_slip_cost_a_model_nothing(home, gateway):
    def upstream(request):
        body = json.dumps(request.body)
        if "web_search" in body:
            return Rejection("Rate limit reached.", status=429).reply()
        if "stripes" in body and not slipped:
            slipped.append(request)
            return GenericSimulator(lambda _: Say("Pink."))(request)
        return GenericSimulator(able)(request)

    gateway.upstream, slipped = upstream, []
    route(home, gateway)
    status, failed, report = probe(home, "--save")
    assert status == 0
    assert failed == {"search": "unknown", "cache": "no"}
    assert report["change"] == {}
    assert not (home / "profiles").exists()


def test_the_report_of_a_refusal_names_nothing_of_the_users(home, gateway):
    gateway.upstream = json_reply({"error": {"message": f"Invalid key {KEY} of zebracorp at {gateway.url}"}}, 401)
    route(home, gateway, model="zebracorp/zebracorp-tuned")
    status, failed, report = probe(home)
    assert status == 1
    assert failed == {"instructions": "unknown"}
    assert len(gateway.requests) == 1
    assert not any(word in json.dumps(report) for word in (KEY, "zebracorp", "acme", "127.0.0.1"))
    table = run(home, "probe", "mine")
    assert "of zebracorp" in table.stdout
    assert KEY not in table.output


def test_it_says_what_it_will_spend_and_sends_nothing_without_a_key_or_a_route(home, gateway):
    route(home, gateway, more="relay_price: model=coder input=10 output=100 currency=usd")
    assert "at most 5.52 USD" in run(home, "probe", "mine", "--dry-run").stderr
    (home / "mitm.conf").write_text((home / "mitm.conf").read_text().replace("GW_KEY", "UNSET_KEY"))
    assert "needs its key in UNSET_KEY" in run(home, "probe", "mine").stderr
    assert "`relaycore models` lists" in run(home, "probe", "mien", "--dry-run").stderr
    assert gateway.requests == []
