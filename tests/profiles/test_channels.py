"""What a channel sends beside the request: its key, headers and query."""

import shlex
import sys

import pytest

from relaycore.config.settings import load_settings
from relaycore.core.wire.errors import SettingError
from relaycore.sim import GenericSimulator, Reply, Server
from tests.build import request
from tests.harness import CLIENT_KEY, Relay, channels, until

SECRETS = {name: f"{name.lower()}-0123456789abcdef" for name in ("KIMI_API_KEY", "AZURE_OPENAI_API_KEY", "GATE", "SIG")}


@pytest.fixture(scope="module")
def vendors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendors")
    (folder / "key file").write_bytes("from-file-0123456789\r\n".encode("utf-8-sig"))
    command = shlex.join([sys.executable, "-c", "print(chr(107) * 20); print(2)"])
    with Server(GenericSimulator()) as upstream:
        specs = {
            "kimi": "kind=kimi",
            "azure": 'kind=azure header="X-Gate: Token $GATE" query=api-version=preview query=sig=${SIG}',
            "file": f'kind=generic key_file="{folder}/key file"',
            "command": f'kind=generic key_command="{command}"',
            "unset": "kind=generic header=X-Gate:$NOT_SET",
            "ollama": "kind=ollama",
        }
        settings = [f"relay_channel=name={name} url={upstream.url}/v1 {spec}" for name, spec in specs.items()]
        settings += [f"relay_route={name}={name}" for name in specs]
        with Relay(folder, [*channels(), *settings], env=SECRETS) as relay:
            yield relay, upstream


@pytest.mark.parametrize(
    "model, header",
    [
        ("kimi", f"Bearer {SECRETS['KIMI_API_KEY']}"),
        ("file", "Bearer from-file-0123456789"),
        ("command", f"Bearer {'k' * 20}"),
        ("ollama", None),
    ],
)
def test_each_gets_its_own_key_and_never_the_clients(vendors, model, header):
    relay, upstream = vendors
    assert relay.post(request("U", model)).status_code == 200
    assert upstream.requests[-1].headers.get("authorization") == header


def test_headers_and_query_are_sent_and_their_secrets_kept_nowhere(vendors):
    relay, upstream = vendors
    upstream.upstream = lambda seen: Reply(403, [f"Refused: {seen.path} {seen.headers}".encode()], {})
    try:
        relay.post(request("U", "azure"), "azure-thread")
    finally:
        upstream.upstream = GenericSimulator()
    seen = upstream.requests[-1]
    assert seen.path == f"/v1/responses?api-version=preview&sig={SECRETS['SIG']}"
    assert seen.headers["api-key"] == SECRETS["AZURE_OPENAI_API_KEY"]
    assert seen.headers["x-gate"] == f"Token {SECRETS['GATE']}"
    assert CLIENT_KEY not in str(seen.headers)
    assert "Refused" in relay.entries("azure-thread")[0].error
    until(lambda: list(relay.home.glob("failures/*.flow")))
    stored = b"".join(path.read_bytes() for path in (*relay.home.rglob("*"), relay.log_file) if path.is_file())
    assert [secret for secret in SECRETS.values() if secret.encode() in stored] == []


def test_a_variable_that_is_not_set_is_named(vendors):
    relay, _ = vendors
    assert "needs NOT_SET" in relay.post(request("U", "unset")).json()["error"]["message"]


def test_a_name_and_a_kind_are_a_whole_channel(tmp_path):
    router = load_settings(None, [f"relay_home={tmp_path}", "relay_channel=name=kimi kind=kimi"]).router
    channel = router.destinations("kimi-k3")[0].channel
    assert channel.url == "https://api.moonshot.ai/v1"
    assert channel.key_variables[0] == "KIMI_API_KEY"


@pytest.mark.parametrize(
    "spec, said",
    [
        ("kind=kimmi", "did you mean kimi"),
        ("kind=generic", "url= is missing"),
        ("kind=kimi header=api-key:sk-secret", r"write \$VARIABLE"),
        ("kind=kimi header=Host:elsewhere", "set by the relay"),
        ("kind=kimi key_env=A key_file=b", "only one of"),
    ],
)
def test_a_wrong_channel(tmp_path, spec, said):
    with pytest.raises(SettingError, match=said) as raised:
        load_settings(None, [f"relay_home={tmp_path}", f"relay_channel=name=x {spec}"])
    assert "sk-secret" not in str(raised.value)
