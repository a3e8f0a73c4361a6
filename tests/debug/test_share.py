"""A shared file holds nothing private, and has the findings of its original."""

import base64
import io
import json

import orjson
import pytest
from hypothesis import given, settings
from PIL import Image

from relaycore.core.repair import RULES, Target
from relaycore.core.repair.examples import image, user_with
from relaycore.core.wire.errors import error_body
from relaycore.debug.sources.exchange import Exchange, read_documents
from relaycore.debug.tools.explain import explain
from relaycore.debug.tools.rulebook import target_of
from relaycore.debug.tools.sent import SentRequest
from relaycore.debug.tools.share import findings_of, share
from relaycore.profiles.library import BUILT_IN_NAMES, built_in
from relaycore.proxy.healing.fallbacks import FALLBACK_NAMES
from relaycore.sim.script import Rejection
from tests.build import CAPTURES, SHELL, call, output, request, target_for, user
from tests.debug.canaries import Canaries
from tests.harness import relaycore, until
from tests.strategies import schemas

EXAMPLES = {name: rule.example for name, rule in RULES.items()}
DEEPSEEK = target_for("deepseek")


def shared(body, target=DEEPSEEK, error=None, keep=()):
    """The file, read back. It must have the original's findings."""
    answer = {"status": 400, "answer": error_body(error, "invalid_value")} if error else {}
    exchange = Exchange("-", json.dumps(body).encode(), **answer)
    document, is_faithful = share(exchange, target, keep)
    (copy,) = read_documents(orjson.dumps(document))
    assert findings_of(copy.body(), copy.target) == findings_of(exchange.body(), target)
    assert is_faithful
    return copy


@pytest.mark.parametrize("seed", range(len(EXAMPLES)))
def test_no_canary_survives(seed):
    canaries, example = Canaries(seed), list(EXAMPLES.values())[seed]
    exchange = canaries.exchange(example.body)
    target = canaries.target(target_of(example)) if seed % 2 else target_of(example)
    assert len(canaries.found_in(exchange.request.decode())) > 10, "the search finds what was planted"
    assert canaries.found_in(share(exchange, target)[0]) == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_of_every_rule_keeps_its_findings(name):
    assert "Tidy" not in shared(EXAMPLES[name].body, target_of(EXAMPLES[name])).request.decode()


@pytest.mark.parametrize("number", range(len(CAPTURES)))
def test_codexs_requests_keep_their_findings(number):
    target = Target.of(built_in(BUILT_IN_NAMES[number % len(BUILT_IN_NAMES)]), "deepseek-flash")
    for exchange in read_documents(CAPTURES[number].read_bytes()):
        assert shared(exchange.body(), target).target == target


@settings(max_examples=60)
@given(schemas)
def test_a_schema_is_as_valid_as_it_was(schema):
    shared(request("U", tools=[{**SHELL, "parameters": {**schema, "type": "object"}}]))


def test_references_still_resolve():
    properties = {"a": {"$ref": "#/$defs/an%20acme~1x"}, "b": {"$ref": "#/$defs/two/anyOf/1"}}
    schema = {"type": "object", "properties": properties, "$defs": {"an acme/x": {}, "two": {"anyOf": [{}, {}]}}}
    copy = shared(request("U", tools=[{**SHELL, "parameters": schema}]))
    assert findings_of(copy.body(), DEEPSEEK) == []
    assert b"acme" not in copy.request


def test_sizes_are_given_away_only_for_a_finding_that_needs_them():
    Image.new("RGB", (9000, 3), "red").save(file := io.BytesIO(), "PNG")
    items = [user("机密" * 100), call(), output(text="机密" * 300)]
    assert shared(request(items)).body()["input"][2]["output"] == "text 2"
    assert (
        len(shared(request(items), target_for("deepseek", limits={"output": 500})).body()["input"][2]["output"]) == 600
    )
    wide = shared(request([user_with(image("data:image/png;base64," + base64.b64encode(file.getvalue()).decode()))]))
    blank = Image.open(io.BytesIO(base64.b64decode(wide.body()["input"][0]["content"][0]["image_url"].split(",")[1])))
    assert blank.size == (9000, 3)
    assert blank.getextrema() == (0, 0)


@pytest.mark.parametrize(("tokens", "rounded"), [(393_215, 390_000), (393_216, 393_216), (393_217, 400_000)])
def test_a_setting_is_rounded_on_its_own_side_of_the_limit(tokens, rounded):
    assert shared(request("U", max_output_tokens=tokens)).body()["max_output_tokens"] == rounded


def test_a_private_model_and_profile_are_judged_as_before():
    target = target_for("deepseek", "acme-pro", refuses={"item_fields": ["tenant"]})
    copy = shared(request([{**user_with(image()), "tenant": 7}], "acme-pro"), target)
    assert [rule for rule, _ in findings_of(copy.body(), copy.target)] == ["unread-field", "unread-part"]
    assert "acme" not in str(copy.target)


def test_the_error_names_the_stand_in_of_what_it_named():
    copy = shared(request([user(), call("call_acme"), user()]), error="No tool output found for tool call call_acme.")
    explanation = explain(copy, SentRequest.foreseen(copy.body(), copy.target))
    assert explanation.error == f"No tool output found for tool call {copy.body()['input'][1]['call_id']}."
    assert explanation.cause.rule == "missing-output"


def test_the_user_can_vouch_for_a_word():
    body, error = request([{**user(), "novelty": "shiny"}]), "Unknown parameter: 'input[0].novelty'."
    copy = shared(body, error=error, keep=["novelty", "shiny"])
    assert copy.body()["input"][0]["novelty"] == "shiny"
    assert copy.recorded_error().message == error


def test_a_copy_that_lost_a_finding_exits_1(tmp_path):
    """A prefix with no separator after it goes with the rest of its word."""
    (tmp_path / "in.json").write_text(json.dumps(request([{**user(), "id": "msgacme"}], "gpt-5.5")))
    result = relaycore("share", tmp_path / "in.json", "-o", tmp_path / "out.json", "--home", tmp_path)
    assert result.returncode == 1
    assert "acme" not in (tmp_path / "out.json").read_text()


@pytest.mark.slow
def test_a_real_dump_with_attempts_is_shared_and_explained(world, tmp_path):
    canaries = Canaries(1)
    field, thread = canaries.word(), canaries.word()
    body = request([user(canaries.text())], f"gpt-5-{canaries.word()}", **{field: canaries.number()})

    def refuse(sent):
        named = f"Unknown parameter: '{field}'." if field in sent.body else "Something is wrong."
        return Rejection(f"{named} {canaries.error()}").reply()

    world.openai.upstream = refuse
    turn_id = world.relay.post(body, thread, {f"x-{canaries.word()}": canaries.word()}).headers["x-relay-turn"]
    until((world.relay.home / f"failures/{turn_id}.flow").exists)
    assert relaycore("share", turn_id, "-o", tmp_path / "out.json", "--home", world.relay.home).returncode == 0
    document = json.loads((tmp_path / "out.json").read_text())
    assert canaries.found_in(document) == []
    (stand_in,) = document["body"].keys() - body.keys()
    (explanation,) = json.loads(relaycore("explain", tmp_path / "out.json", "--json", "--home", tmp_path).stdout)
    first, second, *_, last = explanation["refusal"]["attempts"]
    assert first["error"].startswith(f"Unknown parameter: '{stand_in}'.")
    assert stand_in in second["remedy"]
    assert last["remedy"].split("; ")[-1] in FALLBACK_NAMES
