"""One protocol number, checked on every request of a device, and by both sides."""

import re

import pytest

from edge_sdk.connection import http
from edge_sdk.connection.http import HttpClient
from edge_sdk.connection.transport import HttpTransport
from fedfit_core.messages.protocol import PROTOCOL, PROTOCOL_HEADER, NewRun
from fedfit_core.support.errors import NotCoordinatorError, RefusedError
from tests.support import proxy
from tests.support.protocol import RawDevice, enrolment_request
from tests.support.proxy import FlakyProxy

RUN = NewRun(number=1, key="k" * 32, previous=None)


@pytest.mark.parametrize(
    ("spoken", "older"),
    [(None, "this device"), ("1", "this device"), ("x", "this device"), ("3", "the coordinator")],
)
def test_every_device_route_checks_the_protocol_before_its_body(server, spoken, older):
    federation = server.create()
    token = RawDevice(server, federation).token
    paths = server.request("GET", "/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths if "/device/" in path for method in paths[path]]
    assert len(routes) >= 13
    headers = {"Content-Type": "application/json"} | ({PROTOCOL_HEADER: spoken} if spoken else {})
    for method, path in routes:
        own = federation["join_token"] if "enrolment" in path else token
        answer = server.request(
            method, re.sub(r"{\w+}", "1", path), own, content=b"{", headers=headers
        )
        assert (answer.status_code, answer.json()["code"]) == (403, "upgrade_required"), path
        assert re.match(
            f"upgrade fedfit on {older}: .* goes on predicting", answer.json()["detail"]
        )
    assert server.status(federation)["devices"] == 1


def test_a_device_is_told_to_upgrade_by_a_later_coordinator(server, monkeypatch):
    monkeypatch.setattr(http, "PROTOCOL", PROTOCOL - 1)
    with HttpClient(server.url) as client, pytest.raises(RefusedError, match="on this device"):
        HttpTransport(client).enrol(server.create()["join_token"], enrolment_request())


@pytest.mark.parametrize(
    "answer",
    [
        (200, {}, b'{"enrolment": null}'),
        (422, {}, b'{"detail": "protocols: Field required", "code": "invalid"}'),
        (403, {}, b'{"detail": "upgrade fedfit on this device", "code": "upgrade_required"}'),
    ],
    ids=["a success", "a mistake", "its own call to upgrade"],
)
def test_any_answer_of_an_earlier_coordinator_shows_that_it_is_the_one_to_upgrade(server, answer):
    with (
        FlakyProxy(server, lambda *_: answer) as old,
        HttpClient(old.url) as client,
        pytest.raises(RefusedError, match="upgrade fedfit on the coordinator") as refusal,
    ):
        HttpTransport(client).start_run("device_token", RUN)
    assert refusal.value.code == "upgrade_required"


def test_a_proxy_that_drops_the_header_is_named(server, monkeypatch):
    monkeypatch.setattr(proxy, "PROTOCOL_HEADER", "Another-Header")
    with (
        FlakyProxy(server, lambda *_: None) as front,
        HttpClient(front.url) as client,
        pytest.raises(NotCoordinatorError, match=f"a proxy .* drops the {PROTOCOL_HEADER} header"),
    ):
        HttpTransport(client).start_run("device_token", RUN)
