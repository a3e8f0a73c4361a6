"""The built-in profiles, the `openai` SDK as a client, and its types as a judge."""

import json

import openai
from pydantic import TypeAdapter

from relaycore.profiles.library import BUILT_IN_NAMES, built_in
from relaycore.sim import DeepSeek, GenericSimulator, OpenAI, PlainSimulator, Reply
from tests.build import FLASH
from tests.harness import CLIENT_KEY

KINDS = [name for name in BUILT_IN_NAMES if built_in(name).api == "responses"]


def model_of(kind):
    return FLASH if built_in(kind).simulator == "deepseek" else "real-name"


def simulator_of(kind, script):
    simulator = built_in(kind).simulator
    if simulator in ("openai", "chatgpt"):
        return OpenAI(script, chatgpt=simulator == "chatgpt")
    if simulator == "deepseek":
        return DeepSeek(script)
    return PlainSimulator(script) if simulator == "plain" else GenericSimulator(script)


def sdk(relay, key=CLIENT_KEY):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{relay.url}/v1", api_key=key, max_retries=0, timeout=30, http_client=http)


def json_reply(document):
    return Reply(200, [json.dumps(document).encode()], {"content-type": "application/json"})


def strictly(kind, document):
    """The SDK itself builds its objects without a check."""
    adapter = kind if isinstance(kind, TypeAdapter) else TypeAdapter(kind)
    return adapter.validate_json(json.dumps(document), strict=True)
