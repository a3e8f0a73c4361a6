"""The relay's own sender honours mitmproxy's options, keeps its connections, and lets other addons have their say."""

import asyncio
import base64
import json
import socket
import socketserver
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from relaycore.config.routing.routes import Router
from relaycore.proxy.transport import HttpTransport
from relaycore.proxy.turn.ports import Post, TransportError
from relaycore.setup.codex import acceptance_task as task
from relaycore.sim import DeepSeek, Reply, Server
from tests.build import request
from tests.clients.sockets import socket_to
from tests.harness import DEAD_END, KEYS, Codex, Relay, channels, events_of, flows_in, output_of, tls_for_loopback
from tests.healing.upstreams import error, in_turn, inside_200, refusing
from tests.models import PAGE, pelican

BODY = request("U", stream=True)
LOGIN = base64.b64encode(b"ann:p@ss").decode()


class CountingServer(Server):
    connections = 0

    def get_request(self):
        self.connections += 1
        return super().get_request()


class CompanyProxy(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        self.server.seen.append(head)
        method, target, _ = head.split(maxsplit=2)
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        with socket.create_connection(("127.0.0.1", url.port)) as upstream:
            if method == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(f"{head.replace(target, url.path, 1)}\r\n".encode())
            threading.Thread(target=self.pump, args=(upstream, self.request), daemon=True).start()
            self.pump(self.request, upstream)

    def pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)


@contextmanager
def company_proxy():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), CompanyProxy) as proxy:
        proxy.seen, proxy.daemon_threads, proxy.address = [], True, f"127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        yield proxy
        proxy.shutdown()


def self_signed(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=client")
    now, day = datetime.now(UTC), timedelta(days=1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(key, SHA256())
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    path.write_bytes(secret + certificate.public_bytes(Encoding.PEM))
    return path


@pytest.fixture
def secure(tmp_path):
    context, authority = tls_for_loopback(tmp_path / "tls")
    with CountingServer(DeepSeek(), context) as server:
        server.context, server.authority = context, authority
        yield server


def test_new_clients_and_sockets_share_one_handshake_and_no_cookie(secure, tmp_path):
    def lingering(seen):
        def chunks():
            yield from DeepSeek()(seen).chunks
            time.sleep(0.05)

        return Reply(200, chunks(), {"content-type": "text/event-stream", "set-cookie": "mine=1"})

    secure.upstream = lingering
    with Relay(tmp_path, [*channels(secure.url), f"ssl_verify_upstream_trusted_ca={secure.authority}"]) as relay:
        for _ in range(3):
            assert output_of(relay.post(BODY, headers={"connection": "close"}))
            time.sleep(0.3)
        with socket_to(relay) as client:
            client.turn("hello")
    assert secure.connections == 1
    assert ["cookie" in seen.headers for seen in secure.requests] == [False] * 4


def test_certificates_are_checked_unless_an_option_says_otherwise(secure, tmp_path):
    with Relay(tmp_path, channels(secure.url)) as relay:
        assert "certificate verify failed" in relay.post(BODY).json()["error"]["message"]
    with Relay(tmp_path, [*channels(secure.url), "ssl_insecure=true"]) as relay:
        assert output_of(relay.post(BODY))


@pytest.mark.slow
def test_a_clients_certificate_is_shown(secure, tmp_path):
    secure.context.verify_mode = ssl.CERT_REQUIRED
    secure.context.load_verify_locations(secure.authority)
    settings = [*channels(secure.url), f"ssl_verify_upstream_trusted_ca={secure.authority}"]
    with Relay(tmp_path, settings) as relay:
        assert relay.post(BODY).status_code == 502
    secure.context.load_verify_locations(client := self_signed(tmp_path / "client.pem"))
    with Relay(tmp_path, [*settings, f"client_certs={client}"]) as relay:
        assert output_of(relay.post(BODY))


def test_an_option_that_cannot_be_honoured_stops_the_start(tmp_path):
    relay = Relay(tmp_path, [*channels(), "ciphers_server=NO-SUCH-CIPHER"]).spawn()
    try:
        assert relay.process.wait(60) == 1
        assert "ciphers_server" in relay.log
        assert "Traceback" not in relay.log
    finally:
        relay.process.kill()


@pytest.mark.parametrize("given_by", ["channel", "environment"])
def test_a_channel_is_reached_through_a_company_proxy(world, tmp_path, given_by):
    with company_proxy() as proxy:
        url, settings = f"http://ann:p%40ss@{proxy.address}", channels(world.deepseek.url, world.openai.url)
        if given_by == "channel":
            settings[0] += f" proxy={url}"
        else:
            settings[1] += " proxy=none"
        with Relay(tmp_path, settings, env={**KEYS, "HTTP_PROXY": url} if given_by == "environment" else KEYS) as relay:
            assert [relay.post(request("U", model)).status_code for model in ("deepseek-flash", "gpt-5.5")] == [200] * 2
    (head,) = proxy.seen
    assert world.deepseek.url in head
    assert LOGIN in head
    assert world.deepseek.requests[0].headers["authorization"] == f"Bearer {KEYS['DEEPSEEK_API_KEY']}"


def test_upstream_mode_sends_through_its_proxy_and_keeps_the_login_from_the_api(secure, tmp_path):
    settings = [*channels(secure.url), f"ssl_verify_upstream_trusted_ca={secure.authority}", "upstream_auth=ann:p@ss"]
    with company_proxy() as proxy, Relay(tmp_path, settings, mode=f"upstream:http://{proxy.address}") as relay:
        trusted = ssl.create_default_context(cafile=relay.confdir / "mitmproxy-ca-cert.pem")
        with httpx.Client(proxy=relay.url, verify=trusted, trust_env=False) as client:
            assert output_of(client.post(f"{secure.url}/responses", json=BODY))
    (head,) = proxy.seen
    assert head.startswith("CONNECT") is True
    assert LOGIN in head
    assert LOGIN not in str(secure.requests[0].headers)


def test_what_came_before_a_cut_is_handed_over():
    def chunks():
        yield from (b"first", b" and last")
        raise ConnectionResetError

    async def read(channel, got):
        async with (
            HttpTransport() as transport,
            transport.send(Post(channel, f"{channel.url}/responses", {}, b"{}")) as reply,
        ):
            await asyncio.sleep(0.3)
            async for chunk in reply.chunks:
                got += chunk

    with Server(lambda _: Reply(200, chunks())) as server, pytest.raises(TransportError):
        channel = Router([f"name=c kind=generic url={server.url} proxy=none"]).channels["c"]
        asyncio.run(read(channel, got := bytearray()))
    assert got == b"first and last"


def test_a_later_addon_sees_and_may_change_the_request_as_it_is_sent(world, tmp_path):
    (tmp_path / "later.py").write_text(
        "def request(flow):\n"
        "    flow.request.headers['x-seen'] = flow.request.json()['model']\n"
        "    flow.request.text = flow.request.text.replace('<text 0>', 'edited')\n"
    )
    with Relay(tmp_path, world.settings, "-s", tmp_path / "later.py") as relay:
        assert output_of(relay.post(BODY | {"model": "ds/any"}))
    (seen,) = world.deepseek.requests
    assert seen.headers["x-seen"] == "deepseek-flash"
    assert "edited" in seen.prompt


def test_a_healed_turn_is_one_flow_and_a_server_replay_finds_it(world, tmp_path):
    body = BODY | {"prompt_cache_key": "k"}
    world.deepseek.upstream = refusing("prompt_cache_key", error("Unknown field 'prompt_cache_key'"), DeepSeek())
    with Relay(tmp_path, world.settings, "-w", tmp_path / "flows") as relay:
        answer = relay.post(body)
    (flow,) = flows_in(tmp_path / "flows")
    assert flow.request.content == world.deepseek.requests[-1].raw
    assert flow.response.content == answer.content
    with Relay(tmp_path / "later", channels(), "-S", tmp_path / "flows", "--set", "keepserving") as relay:
        assert relay.post(body).content == answer.content


def test_silence_gets_valid_keep_alives_up_to_the_relays_own_limit(world, tmp_path):
    def stalling(seen):
        def chunks():
            yield from DeepSeek()(seen).chunks[:6]
            time.sleep(6)

        return Reply(200, chunks())

    world.deepseek.upstream = stalling
    with Relay(tmp_path, [*world.settings, "relay_keep_alive_seconds=1", "relay_silence_seconds=3"]) as relay:
        *_, first, second, last = events_of(relay.post(BODY))
    assert [(one["type"], one["response"]["id"]) for one in (first, second)] == [
        ("response.in_progress", last["response"]["id"])
    ] * 2
    assert "relay_silence_seconds" in last["response"]["error"]["message"]


def test_a_socket_learns_that_the_usage_includes_reasoning(world):
    def counting(seen):
        return Reply(200, DeepSeek()(seen).chunks, {"x-reasoning-included": "true"})

    told = []
    for upstream in (DeepSeek(), counting, DeepSeek(), DeepSeek()):
        world.deepseek.upstream = upstream
        with socket_to(world.relay) as client:
            client.turn("hello")
            told.append("x-reasoning-included" in client.connection.response.headers)
    assert told[1:] == [False, True, False]


def test_a_channel_at_the_relays_own_address_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    relay = Relay(tmp_path, channels(f"http://127.0.0.1:{port}", DEAD_END))
    relay.port = port
    with relay:
        assert "the relay's own address" in relay.post(BODY).json()["error"]["message"]


def silent_for(seconds, upstream):
    def answer(seen):
        def chunks():
            yield b": thinking\n\n"
            time.sleep(seconds)
            yield from upstream(seen).chunks

        return Reply(200, chunks())

    return answer


@pytest.mark.slow
def test_codex_finishes_past_an_overload_an_empty_answer_and_a_long_silence(world, tmp_path):
    empty = {"type": "response.completed", "response": {"id": "r", "output": []}}
    troubles = [
        inside_200("Overloaded.", "server_is_overloaded"),
        Reply(200, [f"data: {json.dumps(empty)}\n\n".encode()]),
    ]
    answers = iter([silent_for(9.5, DeepSeek(pelican))])
    world.deepseek.upstream = in_turn(troubles, lambda seen: next(answers, DeepSeek(pelican))(seen))
    with Relay(tmp_path, [*world.settings, "relay_retry_seconds=30"]) as relay:
        provider = "request_max_retries = 0\nstream_max_retries = 0\nstream_idle_timeout_ms = 4000\n"
        codex = Codex(tmp_path, relay.url, provider=provider)
        assert codex.run("deepseek-flash", task.TASK) == 0, codex.output
    assert (codex.work / task.FILE).read_text() == PAGE
