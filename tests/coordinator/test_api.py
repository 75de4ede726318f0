"""The REST API of a real coordinator process."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from fedfit_core.formats import wire
from tests.support.protocol import (
    HEADERS,
    RawDevice,
    constant_changes,
    encoded,
    enrol,
    enrolment_request,
)
from tests.support.server import ADMIN_TOKEN, eventually, fedfit, fedfit_json


def with_tensor(name, array):
    def spoil(payload):
        arrays = payload.arrays | {name: array}
        arrays = {key: value for key, value in arrays.items() if value is not None}
        return encoded(replace(payload, arrays=arrays, kinds=dict.fromkeys(arrays, "weight")))

    return spoil


def with_channels(kept):
    return lambda payload: encoded(replace(payload, selection=payload.selection | {"conv4": kept}))


BAD_UPDATES = {
    "unexpected tensor 'extra'": with_tensor("extra", np.zeros(1)),
    "'head.bias' is missing": with_tensor("head.bias", None),
    r"'head.bias' has shape \(4,\)": with_tensor("head.bias", np.zeros(4)),
    "'head.bias' holds non-finite": with_tensor("head.bias", np.float32([0, np.nan, 0])),
    "'head.bias' holds a value beyond": with_tensor("head.bias", np.float32([0, 3e38, 0])),
    "index outside .* 'conv4'": with_channels([0, 999]),
    "index outside 0": with_channels(128),
    "repeats an index": with_channels([1, 1]),
    "must be of kind 'weight'": lambda p: encoded(replace(p, kinds=dict.fromkeys(p.arrays, "x"))),
    "images: Field required": wire.encode,
    "not safetensors": lambda _: b"hello",
}


@pytest.mark.parametrize("reason", BAD_UPDATES)
def test_a_bad_update_is_refused_with_the_reason_and_the_round_goes_on(server, reason):
    federation = server.create(method="fedavg")
    bad, good = RawDevice(server, federation), RawDevice(server, federation)
    response = bad.upload(BAD_UPDATES[reason](bad.changes))
    assert response.status_code == 422
    assert re.search(reason, response.json()["detail"])
    assert good.upload(encoded(good.changes)).status_code == 200
    eventually(lambda: server.status(federation)["rounds_completed"] == 1)
    assert good.model().arrays["head.bias"].tolist() == [1, 1, 1]


def test_a_refused_device_may_send_a_sound_update_after_all(server):
    device = RawDevice(server, server.create())
    assert device.upload(b"hello").status_code == 422
    assert device.upload(encoded(device.changes)).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_an_update_far_larger_than_the_model_is_refused(server, chunked):
    chunks = [bytes(2**20)] * 5
    response = RawDevice(server, server.create()).upload(
        iter(chunks) if chunked else b"".join(chunks)
    )
    assert (response.status_code, response.json()["code"]) == (413, "too_large")


def test_a_model_above_the_json_limit_can_be_uploaded(server):
    device = RawDevice(server, server.create(classes=[f"c{n}" for n in range(9000)]))
    task = device.request("POST", "/tasks", json={"rung": 0}).json()["task"]
    body = encoded(constant_changes(device.spec.layout, device.spec.ladder[0]))
    assert len(body) > 4 * 2**20
    assert device.upload(body, task).status_code == 200


def test_a_device_cannot_touch_anothers_task(server):
    one, other = RawDevice(server, server.create()), RawDevice(server, server.create())
    assert one.upload(encoded(one.changes), other.task).status_code == 404
    assert one.request("GET", f"/tasks/{other.task['id']}/model").status_code == 404


def test_every_route_refuses_every_token_but_its_own(server):
    federation = server.create()

    def made(role):
        return server.request("POST", "/v1/tokens", json={"role": role}).json()

    revoked = made("admin")
    server.request("DELETE", f"/v1/tokens/{revoked['id']}")
    tokens = [
        ("admin", ADMIN_TOKEN),
        ("admin", made("admin")["token"]),
        ("read", made("read")["token"]),
        ("join", federation["join_token"]),
        ("device", RawDevice(server, federation).token),
        ("none", revoked["token"]),
        ("none", None),
    ]
    paths = server.request("GET", "/openapi.json").json()["paths"]
    for public in ("/healthz", "/readyz", "/authority.pem"):
        assert server.request("GET", public, token=None).status_code == 200
        del paths[public]
    assert len(paths) >= 30
    for path, operations in paths.items():
        role = "join" if "enrolment" in path else "device" if "/device/" in path else "admin"
        for method, (name, token) in itertools.product(operations, tokens):
            # Malformed, so that a route which read its body first would answer 422.
            options = {"content": b"{", "headers": HEADERS | {"Content-Type": "application/json"}}
            status = server.request(
                method, re.sub(r"{\w+}", "999999", path), token, **options
            ).status_code
            if (name, role) == ("read", "admin"):
                assert status in ((200, 404) if method == "get" else (403,)), (method, path)
            else:
                assert (status == 401) == (name != role) and status < 500, (method, path, name)


def test_admins_make_list_and_revoke_tokens_and_devices_by_command(server):
    name = server.create()["name"]
    flags = ("--federation", name, "--max-uses", 1, "--label", "[b]shed")
    token = fedfit("token", "create", "join", *flags, env=server.env).stdout.strip()
    device = RawDevice(server, {"join_token": token})
    row = re.search(
        rf"(\d+) +join +{name} +\[b\]shed .* 1 of 1", fedfit("token", "list", env=server.env).stdout
    )
    assert fedfit_json("token", "revoke", row[1], env=server.env)["revoked_at"]
    (listed,) = fedfit_json("devices", name, env=server.env)
    assert (
        "revoked"
        in fedfit("devices", name, "--revoke", listed["id"], "--yes", env=server.env).stdout
    )
    assert device.upload(encoded(device.changes)).status_code == 401


def test_tokens_are_neither_stored_nor_logged(server):
    federation = server.create()
    tokens = (ADMIN_TOKEN, federation["join_token"], RawDevice(server, federation).token)
    written = b"".join(file.read_bytes() for file in server.database.parent.iterdir())
    assert federation["name"].encode() in written
    assert not any(token.encode() in written for token in tokens)


def test_enrolling_twice_with_one_key_makes_one_device(server):
    federation, request = server.create(), enrolment_request()
    assert [enrol(server, federation, request).status_code for _ in range(2)] == [200, 200]
    assert server.status(federation)["devices"] == 1


def test_a_long_poll_returns_with_the_new_version(server):
    device = RawDevice(server, server.create())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(device.request, "GET", "/progress?after=0&wait=30")
        device.upload(encoded(device.changes))
        assert waiting.result().json()["version"] == 1


def test_mistakes_share_one_shape(server):
    name = server.create()["name"]
    json_type = {"Content-Type": "application/json"}
    not_a_number = b'{"name": "n", "classes": ["a", "b"], "deadline_seconds": NaN}'
    for status, path, options in [
        (409, "/v1/federations", {"json": {"name": name, "classes": ["a", "b"]}}),
        (422, "/v1/federations", {"json": {"name": "n", "classes": ["a", "b"], "model": "vit"}}),
        (422, "/v1/federations", {"content": not_a_number, "headers": json_type}),
        (422, "/v1/federations", {"content": b"{", "headers": json_type}),
        (404, "/v1/federations/absent", {}),
        (404, "/elsewhere", {}),
        (404, "/assets/absent.js", {}),
        (405, "/healthz", {"json": {}}),
        (413, "/v1/federations", {"content": bytes(5 * 2**20), "headers": json_type}),
        (413, "/v1/federations", {"content": iter([bytes(2**20)] * 5), "headers": json_type}),
    ]:
        response = server.request("POST" if options else "GET", path, **options)
        assert response.headers["content-type"] == "application/problem+json"
        assert response.status_code == response.json()["status"] == status
        assert response.json()["detail"]
        assert response.json()["request_id"] == response.headers["x-request-id"]
