"""Codex reaches the relay directly, and the relay reaches what plain Codex reaches, the same way."""

import base64
import os
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

from relaycore.codex.program import CodexProgram
from relaycore.config.routing.environment import with_dotenv
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.network import proxy_for
from relaycore.config.routing.routes import Router
from relaycore.core.wire.errors import SettingError
from relaycore.setup.codex.running import relay_at
from relaycore.sim import DeepSeek, Server
from tests.build import request
from tests.cli.users import files_in, free_port, launcher
from tests.harness import CODEX_ON_PATH, DEAD_END, KEYS, Codex, as_flags, channels, tls_for_loopback, until
from tests.models import errand_runner

PASSWORD = "proxy-password-0123"


class Proxy(socketserver.StreamRequestHandler):
    """It notes every request, and tunnels only to its one upstream."""

    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        self.server.seen.append(head)
        if head.startswith(f"CONNECT 127.0.0.1:{self.server.upstream_port} "):
            with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=self.pump, args=(upstream, self.request), daemon=True).start()
                self.pump(self.request, upstream)

    def pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)


@pytest.fixture(scope="module")
def _company(tmp_path_factory):
    context, authority = tls_for_loopback(tmp_path_factory.mktemp("tls"))
    with (
        Server(DeepSeek(), context) as upstream,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        proxy.seen, proxy.daemon_threads, proxy.upstream_port = [], True, upstream.server_port
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://ann:{PASSWORD}@127.0.0.1:{proxy.server_address[1]}"
        yield SimpleNamespace(upstream=upstream, seen=proxy.seen, proxy=url, authority=authority)
        proxy.shutdown()


@pytest.fixture
def company(_company):
    """An upstream with a private authority, behind a proxy that must see one tunnel to it and nothing of Codex's."""
    _company.seen.clear()
    _company.upstream.upstream = DeepSeek(errand_runner)
    _company.flags = as_flags(channels(_company.upstream.url)[:3])
    _company.dotenv = f"HTTPS_PROXY={_company.proxy}\nexport HTTP_PROXY='{_company.proxy}' # For all.\n"
    _company.dotenv += f'DEEPSEEK_API_KEY="{KEYS["DEEPSEEK_API_KEY"]}"'
    yield _company
    ours = [head for head in _company.seen if "127.0.0.1:9" not in head.split()[1].split("/")]
    assert {head.split()[1] for head in ours} == {f"127.0.0.1:{_company.upstream.server_port}"}
    assert all(base64.b64encode(f"ann:{PASSWORD}".encode()).decode() in head for head in ours)


def behind(company, codex):
    (codex.home / ".env").write_text(company.dotenv)
    del codex.env["NO_PROXY"]
    return codex


def test_one_run_of_codex(company, tmp_path):
    codex = behind(company, Codex(tmp_path, PATH=CODEX_ON_PATH, CODEX_CA_CERTIFICATE=str(company.authority)))
    command = launcher(["--home", str(tmp_path / "state"), *company.flags])
    assert codex.run("deepseek-flash", "errand 1", command=command) == 0, codex.output
    assert (codex.work / "errand-1").read_text() == "fact-111\n"

    (codex.home / ".env").write_text(f"{company.dotenv}\nNO_PROXY=corp.example\n")
    assert codex.run("deepseek-flash", "errand 2", command=command) == 2
    assert 'NO_PROXY="${NO_PROXY}' in codex.output
    assert PASSWORD not in codex.output


@pytest.mark.slow
def test_serve(company, tmp_path):
    company.upstream.upstream = DeepSeek()
    codex, port = behind(company, Codex(tmp_path)), free_port()
    (codex.home / ".env").write_text(f"SSL_CERT_FILE={company.authority}\n{company.dotenv}")
    command = [sys.executable, "-m", "relaycore", "serve", "--home", tmp_path, "--port", str(port), *company.flags]
    with subprocess.Popen(command, env=codex.env, stdout=subprocess.DEVNULL) as process:
        try:
            until(lambda: relay_at("127.0.0.1", port), 60)
            reply = httpx.post(f"http://127.0.0.1:{port}/v1/responses", json=request("U"), trust_env=False, timeout=30)
        finally:
            process.terminate()
    assert reply.status_code == 200, reply.text


@pytest.mark.slow
def test_the_installed_service(company, user, tmp_path, monkeypatch):
    codex, port = behind(company, user.codex), free_port()
    user.add_manager("systemctl")
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.chdir(company.authority.parent)
    monkeypatch.setenv("CODEX_CA_CERTIFICATE", company.authority.name)
    before = files_in(codex.home)
    user.run("install", "--yes", "--port", port, flags=company.flags)
    (tmp_path / "my state/mitm.conf").write_text("relay_route: added-later=deepseek:deepseek-flash")
    assert codex.run("added-later", "errand 1") == 0, codex.output
    assert (codex.work / "errand-1").read_text() == "fact-111\n"
    until(lambda: "added-later" in next(tmp_path.glob("my state/installed/*/catalog.json")).read_text())
    kept = [path for name in ("my state", ".config") for path in (tmp_path / name).rglob("*") if path.is_file()]
    assert [path for path in kept if PASSWORD.encode() in path.read_bytes()] == []
    user.run("uninstall")
    assert files_in(codex.home) == before


@pytest.mark.parametrize("text", [None, b"", b"A=1", b"\xef\xbb\xbfA=1\r\nno_proxy=corp\r\n", b"A=\xff\nNO_PROXY=corp"])
def test_install_exempts_the_relay_and_uninstall_undoes_it(user, monkeypatch, text):
    monkeypatch.setenv("HTTP_PROXY", DEAD_END)
    monkeypatch.delenv("NO_PROXY")
    path = user.codex.home / ".env"
    if text is not None:
        path.write_bytes(text)
    before = files_in(user.codex.home)
    user.install("--yes")
    assert "needs no change" in user.install()
    exempt = with_dotenv(os.environ, path.read_text(errors="replace"))["NO_PROXY"].split(",")
    assert "127.0.0.1" in exempt
    assert ("corp" in exempt) == (b"corp" in (text or b""))
    assert proxy_for(Router([f"name=a kind=generic url={DEAD_END}"]).channels["a"]), "the line is for Codex alone"
    user.run("uninstall")
    assert files_in(user.codex.home) == before


def test_status_sees_a_later_line_that_undoes_the_exemption(user):
    user.install("--yes")
    with (user.codex.home / ".env").open("a") as file:
        file.write(later := f"ALL_PROXY={DEAD_END}\nNO_PROXY=corp\n")
    assert "to the proxy in ALL_PROXY" in user.run("status", status=1)
    user.install("--yes")
    user.run("status")
    user.run("uninstall")
    assert (user.codex.home / ".env").read_text() == later


def test_a_service_is_not_installed_to_go_round_a_proxy_whose_password_it_lacks(user, monkeypatch):
    user.add_manager("systemctl")
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("http_proxy", f"ann:{PASSWORD}@127.0.0.1:9")
    said = user.run("install", "--dry-run", "--port", free_port(), status=2)
    assert "Set HTTP_PROXY in" in said
    assert PASSWORD not in said


@pytest.mark.parametrize(
    ("shell", "dotenv", "url", "expected"),
    [
        ({"HTTPS_PROXY": "a", "https_proxy": "b"}, "", "https://api.example", "a"),
        ({"HTTPS_PROXY": "", "https_proxy": "b"}, "", "https://api.example", None),
        ({"HTTP_PROXY": "a", "all_proxy": "b"}, "", "https://api.example", "b"),
        ({"HTTPS_PROXY": "a"}, 'no assignment\r\nP=b\r\nHTTPS_PROXY = "http://$P:1" # c\r\n', "https://x", "b"),
        ({}, "\ufeffHTTPS_PROXY='http://u:$x@b'", "https://x", "b"),
        ({}, "# HTTPS_PROXY=a\nNOTE='\nHTTPS_PROXY=b\n'", "https://x", None),
        ({}, "NOTE=it's\nHTTPS_PROXY=b\n", "https://x", None),
        ({}, "# It's mine.\nNOTE=a # It's too.\nHTTPS_PROXY=b\n", "https://x", "b"),
        ({"HTTPS_PROXY": "a", "NO_PROXY": "x, .Example"}, "", "https://api.example", None),
        ({"HTTPS_PROXY": "a", "NO_PROXY": ",ample"}, "", "https://api.example", "a"),
        ({"HTTPS_PROXY": "a"}, "no_proxy=10.0.0.0/8", "https://10.1.2.3", None),
        ({"HTTPS_PROXY": "a", "NO_PROXY": "x:8"}, "", "https://x:8", None),
    ],
)
def test_proxy_variables_are_read_as_codex_reads_them(tmp_path, monkeypatch, shell, dotenv, url, expected):
    monkeypatch.setattr(os, "environ", {"CODEX_HOME": str(tmp_path), **shell})
    (tmp_path / ".env").write_bytes(dotenv.encode())
    proxy = proxy_for(Router([f"name=a kind=generic url={url}"]).channels["a"])
    assert (proxy and proxy.hostname) == expected


def test_a_proxys_password_is_redacted_like_a_key():
    router = Router(["name=a kind=kimi proxy=http://u:the%20first-password@h"])
    redactor = Keys(router.channels.values(), {"https_proxy": f"u:{PASSWORD}@h:1"}).redactor()
    assert redactor.text(f"the first-password {PASSWORD}") == "[redacted] [redacted]"


def test_a_prompt_never_passes_through_a_batch_file(tmp_path):
    shim = str(tmp_path / "codex.CMD")
    with pytest.raises(SettingError, match="which would act on '&'"):
        CodexProgram(shim).command(["exec", "this & that"])
    for processor in ("x86_64", "aarch64"):
        folder = tmp_path / f"node_modules/@openai/codex/node_modules/@openai/w/vendor/{processor}-pc-windows-msvc/bin"
        folder.mkdir(parents=True)
        (folder / "codex.exe").touch()
    program, *words = CodexProgram(shim).command(["exec", "this & that"])
    assert program.endswith("codex.exe") is True
    assert words == ["exec", "this & that"]
