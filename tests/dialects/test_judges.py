"""What is sent, before judges that others wrote: DeepSeek's converter, Mistral's validator and two SDKs' types."""

import json
import re
from itertools import pairwise

import pytest
from anthropic.types.beta import message_create_params as beta
from hypothesis import given, settings
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
from mistral_common.tokens.tokenizers.base import TokenizerVersion
from openai.types.chat import completion_create_params
from pydantic import TypeAdapter

from relaycore.core.dialects import DIALECTS
from relaycore.core.repair import repair
from relaycore.core.wire.items import text_of
from relaycore.profiles.layers import fitted
from relaycore.profiles.library import BUILT_IN_NAMES
from relaycore.sim import ChatSimulator, DeepSeek, MessagesSimulator, for_saved_requests
from tests.build import CAPTURES, FLASH, PRO, call, capture, output, reasoning, request, user
from tests.dialects.kit import each_api, encoded, sent, target
from tests.strategies import histories, tool_lists

BODIES = {path.stem: capture(path.stem)["body"] for path in CAPTURES}
few = settings(max_examples=max(40, settings().max_examples // 4))


def kept_by(kind, document):
    """What a type keeps of a document. Its iterables are checked only as they are read."""

    def read(value):
        if isinstance(value, dict):
            return {name: read(inner) for name, inner in value.items()}
        return list(map(read, value)) if hasattr(value, "__iter__") and not isinstance(value, str) else value

    return read(kind.validate_python(document))


@pytest.mark.parametrize("model", [FLASH, PRO])
@pytest.mark.parametrize("api", each_api)
def test_deepseek_reads_every_text_and_tool_of_every_capture(api, model):
    for name, body in BODIES.items():
        to = target(api, "deepseek", model)
        prompt = DeepSeek(api=api).accept(sent(body, to))[1]
        for item in body["input"]:
            parts = item.get("content") or item.get("output") if item["type"] != "reasoning" else ()
            for text in [parts] if isinstance(parts, str) else [text_of([part]) for part in parts or ()]:
                assert text.strip() in prompt or json.dumps(text, ensure_ascii=False)[1:-1] in prompt, name
        repaired = repair(body, to)
        assert all(f'"name": "{tool}"' in prompt for tool in repaired.names.declared) or repaired.summary, name
        assert repaired.names.declared or repaired.summary, name


def test_one_conversation_is_one_prompt_in_all_three_protocols():
    body = request("D U R A C1 C2 O1 O2 R A U R C3 O3", reasoning={"effort": "max"})
    apis = ("responses", *each_api)
    prompts = [DeepSeek(api=api).accept(sent(body, target(api, "deepseek", FLASH)))[1] for api in apis]
    assert prompts[0] == prompts[1] == prompts[2]


@pytest.mark.parametrize("version", [TokenizerVersion.v7, TokenizerVersion.v13, TokenizerVersion.v15])
def test_mistrals_validator_accepts_every_capture(version):
    from_deepseek = request([user(), call("call_00_ET_a"), output("call_00_ET_a")])
    for body in (*BODIES.values(), from_deepseek):
        form = sent(body, target(profile="mistral"))
        get_validator(version, ValidationMode.serving).validate_request(ChatCompletionRequest.from_openai(**form))
        ChatSimulator(vendor="mistral").accept(form)


def test_openais_types_have_a_place_for_all_that_is_sent():
    kind = TypeAdapter(completion_create_params.CompletionCreateParamsStreaming)
    for name, body in BODIES.items():
        form = sent(body, target("chat", "openai", "gpt-5.5"))
        assert kept_by(kind, form) == form, name
        ChatSimulator(vendor="openai").accept(form)


@pytest.mark.parametrize("model", ["claude-opus-5-5", "claude-haiku-4-5"])
def test_anthropics_types_have_a_place_for_all_that_is_sent(model):
    kind = TypeAdapter(beta.MessageCreateParamsStreaming)
    for name, body in BODIES.items():
        form = sent(body, target(profile="anthropic", model=model, select=["bound-thinking"]))
        # The type of a schema lists only some of its keywords.
        assert kept_by(kind, form) | {"tools": None} == form | {"tools": None}, name
        MessagesSimulator(thinking="enabled" if "4-5" in model else "adaptive").accept(form)


@pytest.mark.parametrize("api", each_api)
@pytest.mark.parametrize("kind", BUILT_IN_NAMES)
def test_any_kind_of_channel_can_speak_either_protocol(kind, api):
    to = target(api, kind, FLASH)
    assert fitted(to.profile) == to.profile
    for name in ("classic_tool_search_mcp_images", "lite_reasoning_variants", "compact_remote_after", "subagent_child"):
        for_saved_requests(to.profile.simulator, api).accept(sent(BODIES[name], to))


JUDGED = {
    "deepseek by Chat": (target("chat", "deepseek", FLASH), DeepSeek(api="chat")),
    "deepseek by Messages": (target("messages", "deepseek", FLASH), DeepSeek(api="messages")),
    "anthropic": (target(profile="anthropic"), MessagesSimulator(thinking="adaptive")),
    "gemini": (target(profile="gemini"), ChatSimulator(vendor="gemini")),
    "mistral": (target(profile="mistral"), ChatSimulator(vendor="mistral")),
    "groq": (target(profile="groq"), ChatSimulator(vendor="groq")),
}


@pytest.mark.parametrize("name", JUDGED)
@few
@given(histories(), tool_lists)
def test_any_history_is_accepted_with_all_its_text(name, items, tools):
    to, judge = JUDGED[name]
    form = sent(request(items, tools=tools), to)
    judge.accept(form)
    spoken = json.dumps([item for item in items if item.get("type") != "reasoning"])
    assert set(re.findall(r"<t\d+>", spoken)) <= set(re.findall(r"<t\d+>", json.dumps(form)))


@pytest.mark.parametrize("api", each_api)
@few
@given(histories(), histories())
def test_reusing_the_last_request_changes_no_byte(api, items, other):
    to, earlier, cache = target(api, "deepseek", FLASH, select=["user-after-tool"]), None, None
    growing = [items[:length] for length in range(len(items) + 1)]
    for history in (*growing, items[: len(items) // 2] + other, items[:2], items):
        body = request(history, instructions="Be brief.")
        repaired = repair(body, to, cache)
        earlier, cache = DIALECTS[api].encode(repaired, to, earlier), repaired.cache
        assert earlier.content == encoded(body, to).content
        assert cache.size(repaired.body) == len(repaired.content)


@pytest.mark.parametrize("name", JUDGED)
def test_each_prompt_opens_with_the_last(name):
    to, judge = JUDGED[name]
    items = [*BODIES["lite_parallel_then_preamble"]["input"], reasoning(), *request("A U R C1 O1 D C2 O2 A U")["input"]]
    ends = [at + 1 for at, item in enumerate(items) if item["type"].endswith("_output") or item == items[-1]]
    ends = [end for end in ends if end == len(items) or not items[end]["type"].endswith("_output")]
    accepted = [judge.accept(sent({"model": "m", "input": items[:end]}, to)) for end in ends]
    prompts = [one if isinstance(one, str) else one[1].removesuffix("<｜Assistant｜><think>") for one in accepted]
    assert len(prompts) >= 4
    # A developer's notice joins the message that holds the results.
    assert all(later.startswith(earlier.removesuffix("]}\n")) for earlier, later in pairwise(prompts))
