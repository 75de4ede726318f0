"""TLS, and requests that are too slow or come without a token."""

import socket
import ssl
import threading
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import trustme

from edge_sdk import Device, InputError, UnreachableError
from fedfit import Admin
from fedfit_coordinator.api import limits
from fedfit_coordinator.api.app import create_app
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.server import Server
from fedfit_coordinator.store.database import Database
from fedfit_core.messages.protocol import PROTOCOL, PROTOCOL_HEADER
from tests.support.server import ADMIN_TOKEN, RunningCoordinator, eventually, fedfit


def test_devices_and_admins_use_tls_with_an_authority_of_their_own(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    (
        issued.cert_chain_pems[0].write_to_path("cert.pem"),
        issued.private_key_pem.write_to_path("key.pem"),
    )
    with RunningCoordinator(
        tmp_path, flags=["--tls-cert", "cert.pem", "--tls-key", "key.pem"]
    ) as server:
        admin = Admin(server.url, token=ADMIN_TOKEN, ca_file="ca.pem")
        created = admin.create("f", classes=["a", "b"], image_size=8)
        assert created.url.startswith("https://")
        unverified = pytest.raises(UnreachableError, match=r"CERTIFICATE_VERIFY_FAILED.*--ca-file")
        with Device(server.url, token=created.join_token) as device, unverified:
            device.train(rounds=0)
        with Device(server.url, token=created.join_token, ca_file="ca.pem") as device:
            assert device.train(rounds=0).model.federation == "f"
    with pytest.raises(InputError, match="no PEM certificate"):
        Device(server.url, ca_file="key.pem")
    refusal = fedfit(
        "serve", "--port", 0, "--tls-cert", "ca.pem", "--tls-key", "key.pem", check=False
    )
    assert "its own, unencrypted key" in refusal.stderr


@pytest.fixture
def served_here():
    with closing(Database(str(Path("test.db").absolute()))) as database:
        server = Server(create_app(Coordinator(database), ADMIN_TOKEN, None), "127.0.0.1", 0)
        thread = threading.Thread(target=server.serve_until_stopped)
        thread.start()
        eventually(lambda: server.started)
        yield server
        server.should_exit = True
        thread.join()


@pytest.fixture
def impatient(served_here, monkeypatch):
    monkeypatch.setattr(limits, "TIMEOUT_SECONDS", 0.3)
    return httpx.URL(served_here.url).port


def test_a_slow_download_leaves_no_copy_of_the_model_on_its_connection(served_here):
    Admin(served_here.url, token=ADMIN_TOKEN).create("f", classes=["a", "b"], model="resnet18")
    url = f"{served_here.url}/v1/federations/f/model.safetensors"
    headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}

    def unsent():
        connections = list(served_here.server_state.connections)
        return sum(one.transport.get_write_buffer_size() for one in connections)

    with httpx.stream("GET", url, headers=headers, trust_env=False, timeout=60) as response:
        assert eventually(unsent) < 2**20
        assert len(response.read()) == int(response.headers["Content-Length"]) > 40e6


def test_a_download_that_is_no_longer_read_is_cut_off(served_here, impatient):
    Admin(served_here.url, token=ADMIN_TOKEN).create("f", classes=["a", "b"], model="resnet18")
    request = "GET /v1/federations/f/model.safetensors HTTP/1.1\r\nHost: x\r\n"
    with socket.create_connection(("127.0.0.1", impatient)) as connection:
        connection.sendall(f"{request}Authorization: Bearer {ADMIN_TOKEN}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: not served_here.server_state.connections)


def test_headers_without_end_are_cut_off(served_here):
    with socket.create_connection(("127.0.0.1", httpx.URL(served_here.url).port)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                connection.sendall(b"x" * 2**16)


def test_an_authority_in_the_systems_store_is_trusted(monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("both.pem")
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    with RunningCoordinator(Path.cwd(), flags=["--tls-cert", "both.pem"]) as server:
        with pytest.raises(UnreachableError, match="Name its authority"):
            Admin(server.url, token=ADMIN_TOKEN).federations()
        monkeypatch.setattr(
            ssl.SSLContext,
            "set_default_verify_paths",
            lambda own: own.load_verify_locations("ca.pem"),
        )
        assert Admin(server.url, token=ADMIN_TOKEN).federations() == []


def answer_to(port, text):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(text.encode())
        return connection.recv(4096).decode()


def test_a_request_that_stalls_is_given_up_and_one_without_a_token_is_not_read(impatient):
    head = f"POST {{}} HTTP/1.1\r\nHost: x\r\n{PROTOCOL_HEADER}: {PROTOCOL}\r\n"
    head += "Content-Length: 999\r\nAuthorization: Bearer {}\r\n\r\n{{"
    assert answer_to(impatient, "") == answer_to(impatient, "GET /healthz HTT") == ""
    for path in ("/v1/federations", "/v1/federations/with-weights"):
        assert answer_to(impatient, head.format(path, ADMIN_TOKEN)).startswith("HTTP/1.1 408")
    for path in ("/v1/federations", "/v1/device/enrolment", "/v1/device/tasks"):
        assert answer_to(impatient, head.format(path, "wrong")).startswith("HTTP/1.1 401")
