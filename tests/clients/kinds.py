"""The built-in profiles, the `openai` SDK as a client, and its types as a judge."""

import json

import openai
from pydantic import TypeAdapter

from relaycore.profiles.library import built_in
from relaycore.sim import DeepSeek, Generic, OpenAI, Reply
from relaycore.wire.items import without
from tests.build import FLASH, ROOT
from tests.harness import CLIENT_KEY

KINDS = sorted(path.stem for path in (ROOT / "relaycore/profiles/builtin").glob("*.yaml"))


def model_of(kind):
    return FLASH if built_in(kind).simulator == "deepseek" else "real-name"


def simulator_of(kind, script):
    simulator = built_in(kind).simulator
    if simulator in ("openai", "chatgpt"):
        return OpenAI(script, chatgpt=simulator == "chatgpt")
    if simulator == "deepseek":
        return DeepSeek(script)
    return _TakingStatus(script) if kind == "ark" else Generic(script)


class _TakingStatus(Generic):
    """Ark wants the `status` that the generic simulator refuses."""

    def accept(self, body):
        return super().accept({**body, "input": [without(item, "status") for item in body["input"]]})


def sdk(relay, key=CLIENT_KEY):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{relay.url}/v1", api_key=key, max_retries=0, timeout=30, http_client=http)


def json_reply(document):
    return Reply(200, [json.dumps(document).encode()], {"content-type": "application/json"})


def strictly(kind, document):
    """The SDK itself builds its objects without a check."""
    adapter = kind if isinstance(kind, TypeAdapter) else TypeAdapter(kind)
    return adapter.validate_json(json.dumps(document), strict=True)
