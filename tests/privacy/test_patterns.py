"""What counts as a key, and what as a private host. No host here is ever resolved or dialled."""

import asyncio
import json

import pytest

from relaycore.config.routing.credentials import KeyRemover
from relaycore.profiles.library import built_in
from relaycore.proxy.healing.error_text import redact_error
from relaycore.proxy.search.request import SearchRequest
from relaycore.proxy.search.tool import WebToolCall, new_page_cache

RANDOM = "Zq7Lm2Xv9Rt4Kp8Wn3Bd6Hy1"
PREFIXES = ["sk-", "sk-ant-api03-", "sk_live_", "gsk_", "xai-", "AIza", "csk-", "hf_", "ghp_", "nvapi-", "eyJhbGci."]
PRIVATE = """wiki.corp nas.home build.acmeinc WIKI.CORP. printer fritz.box pc.tail1234.ts.net db.svc.cluster.local
127.1 127.0.1 0x7f.0.0.1 0177.0.0.1 2130706433 0x7f000001 10.1 010.0.0.1 192.168.1.1. 100.64.0.1 224.0.0.1 0.0.0.0
%31%32%37.0.0.1 １２７.0.0.1 127。0。0。1 wiki。corp nas.%68ome 10.0.0.1.nip.io 内网.公司内部
[::1] [::ffff:10.0.0.1] [::10.0.0.1] [fd00::1] [fec0::1] [fe80::1%25eth0] [64:ff9b::a00:1] [2002:a00:1::]"""


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("before", ["", "KEY=", "line\n", "密钥是", "${KEY:-", "Bearer%20", "\x1b[1m"])
def test_a_key_is_neither_printed_nor_stored(prefix, before):
    text = f"{before}{prefix}{RANDOM}."
    assert RANDOM not in KeyRemover().text(text)
    assert RANDOM not in json.loads(KeyRemover()(json.dumps(text).encode()))
    assert RANDOM not in redact_error(text, "")


@pytest.mark.parametrize(
    "text",
    [
        "key_derivation_rounds pk_users_2024_id hf_hub_download xai-sdk-python-client",
        "task-0123456789abcdef0123 ASIA_PACIFIC 鹈鹕",
        f"data:image/png;base64,AAAA/AIza{RANDOM}+eyJ{RANDOM}",
    ],
)
def test_names_and_base64_are_printed_as_they_are(text):
    assert KeyRemover().text(text) == text


def sent_for(**commands):
    sent = []

    async def ask(kind, path, document):
        sent.append(document.get("url") or document["query"])
        return {"results": [], "content": "text"}

    request = SearchRequest.model_validate({"commands": commands, "settings": {"external_web_access": True}})
    asyncio.run(WebToolCall(request, built_in("deepseek").web, ask, new_page_cache(), "thread").output())
    return sent


@pytest.mark.parametrize("host", PRIVATE.split())
def test_a_private_host_is_not_sent_to_the_search_channel(host):
    assert sent_for(open=[{"ref_id": f"http://{host}:8080/plan"}]) == []
    assert sent_for(search_query=[{"q": "plan", "domains": [host]}]) == []
    assert sent_for(search_query=[{"q": f"plan site:{host} https://{host}/a"}]) == ["plan"]


@pytest.mark.parametrize(
    "host", ["docs.python.org", "bbc.co.uk", "пример.рф", "例子.中国", "1.1.1.1", "[2606:4700::1]"]
)
def test_a_public_host_is_sent(host):
    assert sent_for(open=[{"ref_id": f"https://{host}/"}]) == [f"https://{host}/"]


def test_a_query_keeps_its_names_from_code_and_its_public_filters():
    query = {"q": "Path.home threading.local wiki.corp/plan site:.edu", "domains": ["nas.home", "python.org"]}
    assert sent_for(search_query=[query]) == ["Path.home threading.local site:.edu site:python.org"]
