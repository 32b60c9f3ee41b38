"""Each usual fault, on a stand-in gateway, is named with its cure."""

import json
import socket
import ssl
import threading
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.net.pki.certificates import Authority, new_key
from sottovoce.net.pki.invitations import read_invitation
from sottovoce.protocol.versions import RELEASE_HEADER, this_release
from tests.support.deployment import Rig


@pytest.fixture
def idle(tmp_path):
    """A coordinator that is not running."""
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def gateway(idle):
    """Start a server in the gateway's place, with a certificate and an answer that a test chooses."""
    servers = []

    def start(hello=(), *, hosts=("127.0.0.1",), age=0, authority=None, status=200, headers=()):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                paths.append(self.path)
                body = json.dumps({"time": time.time()} | dict(hello)).encode()
                self.send_response(status)
                usual = {"content-length": len(body), RELEASE_HEADER: this_release()}
                for name, value in (usual | dict(headers)).items():
                    if value is not None:
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        key, issuer, paths = new_key(), authority or Authority.load(idle.folder.path), []
        issued = issuer.issue_server(key, hosts, days=10, now=datetime.now(UTC) - timedelta(days=age))
        idle.folder.certificate.write_bytes(issued + key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(idle.folder.certificate)
        servers.append(server := HTTPServer(("127.0.0.1", idle.port), Handler))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return paths

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def failures(rig, *options):
    invitation = rig.run("server", "invite", "clinic")
    result = rig.invoke("doctor", "--json", "--invitation", invitation, *options)
    found = json.loads(result.stdout)
    assert result.exit_code == (not found["passed"])
    return {check["name"]: check["detail"] for check in found["checks"] if not check["passed"]}


@pytest.mark.parametrize(
    ("fault", "name", "said"),
    [
        ({"hosts": ["elsewhere.example"]}, "host name", "renew --host"),
        ({"age": 11}, "certificate", "has expired"),
        ({"age": -3}, "certificate", "not valid yet"),
        ({"authority": Authority.create("Sottovoce coordinator")}, "certificate", "inspects TLS"),
        ({"hello": {"time": 1.0}}, "clock", "ahead of the coordinator's"),
        ({"hello": {"time": 1e11}}, "clock", "behind the coordinator's"),
        ({"headers": {RELEASE_HEADER: "Sottovoce 9.0\x1b"}}, "version", "runs Sottovoce 9.0?, and"),
        ({"headers": {RELEASE_HEADER: None}}, "version", "runs a Sottovoce older than 0.3.0"),
        ({"headers": {"content-length": 10**10}}, "port", "too large"),
        ({"headers": {"content-encoding": "gzip"}}, "port", "too large"),
    ],
)
def test_a_fault_is_named_and_stops_a_join_before_the_invitation_is_sent(idle, gateway, fault, name, said):
    paths = gateway(**fault)
    found = failures(idle)
    assert list(found) == [name] and said in found[name]
    with pytest.raises(SottovoceError):
        idle.add_site("clinic", "--size", 10)
    assert set(paths) <= {"/v1/hello"} and not (idle.root / "clinic" / "joining.key").exists()


def test_an_answer_past_the_limit_is_not_parsed(idle, gateway):
    gateway({"padding": "x" * 2**22})
    assert failures(idle)


def test_a_sound_gateway_passes(idle, gateway):
    gateway()
    assert not failures(idle)


def test_a_redirect_is_not_followed(idle, gateway):
    paths = gateway(status=307, headers={"location": "/elsewhere"})
    assert "status 307" in failures(idle)["refusal"] and paths == ["/v1/hello"]


def test_a_closed_port_a_dead_proxy_and_an_unknown_name(idle, monkeypatch):
    assert f"blocks outbound TCP port {idle.port}" in failures(idle)["port"]
    detail = failures(idle, "--proxy", f"me:hunter2@127.0.0.1:{idle.port}")["proxy"]
    assert "through the proxy 127.0.0.1" in detail and "hunter2" not in detail
    assert "http://HOST:PORT" in failures(idle, "--proxy", "socks5://127.0.0.1")["proxy"]
    idle.environment["HTTPS_PROXY"] = f"http://127.0.0.1:{idle.port}"
    assert list(failures(idle)) == ["proxy"]
    del idle.environment["HTTPS_PROXY"]

    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert "Check DNS" in failures(idle)["name"]


def test_a_coordinators_own_faults_are_named_and_an_old_certificate_renews_itself(idle, gateway):
    gateway(age=11)
    idle.folder.certificate.chmod(0o644)
    result = idle.invoke("doctor")
    failed = [line.split()[1] for line in result.stdout.splitlines() if line.startswith("FAIL")]
    assert result.exit_code == 1 and failed == ["permissions", "certificate", "service"]
    idle.folder.renew_if_due()
    renewed = idle.folder.certificate.read_bytes()
    idle.folder.renew_if_due()
    assert idle.invoke("doctor").stdout.count("FAIL") == 1 and idle.folder.certificate.read_bytes() == renewed


def test_a_site_that_has_not_joined_is_told_so(idle):
    idle.at("clinic", "init", "--cohort", "clinic", "--size", 10)
    del idle.environment["SOTTOVOCE_SERVER"]
    assert "has not joined" in idle.invoke("doctor", "--site", idle.root / "clinic").stdout
    for command in (["status"], ["approve"], ["start", "--corpus", "."]):
        with pytest.raises(SottovoceError, match="Run sottovoce site join"):
            idle.at("clinic", *command)


def test_an_invitation_for_a_device_is_not_taken(idle):
    invitation = replace(read_invitation(idle.run("server", "invite", "clinic"), "site"), kind="device")
    with pytest.raises(SottovoceError, match="is for a device"):
        idle.run("doctor", "--invitation", invitation.text())
