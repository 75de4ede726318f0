"""Large bodies over links that break, and rounds in few requests."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_sdk.connection.http import HttpClient
from edge_sdk.connection.transport import HttpTransport
from fedfit import Admin
from fedfit_core.formats import wire
from fedfit_core.support.errors import UnreachableError
from tests.support.protocol import RawDevice, encoded
from tests.support.proxy import IMPOSTORS, LOSE_REQUEST, BreakingLink, FlakyProxy
from tests.support.server import ADMIN_TOKEN

UNCOMPRESSED = {"method": "fedavg", "image_size": 32}


def test_a_federation_runs_over_a_link_that_never_carries_a_whole_model(
    server, open_device, photos, monkeypatch
):
    federation, reports = server.create(**UNCOMPRESSED), []
    with BreakingLink(server.port, 70_000) as link:
        device = open_device(federation, url=link.url, macs_fraction=0.25, on_round=reports.append)
        assert device.train(photos, rounds=2).model.version == 2
    assert all(one.accepted and one.upload_bytes > 140_000 for one in reports)
    assert server.status(federation)["updates"] == 2
    # Resumed, and not begun again: two tasks' models and three to predict with.
    assert link.carried["down"] < 6 * reports[0].download_bytes


def test_an_upload_goes_on_from_what_another_process_sent(server):
    device = RawDevice(server, server.create(model="resnet18", image_size=32), rung=4)
    update, task = encoded(device.changes), device.task["id"]
    assert len(update) > 2 * 2**20

    def upload(fault):
        with FlakyProxy(server, fault) as proxy, HttpClient(proxy.url) as client:
            HttpTransport(client).upload_update(device.token, task, update)
        return [path for _, path, _ in proxy.seen]

    with pytest.raises(UnreachableError):
        upload(lambda _, path: None if "offset=0" in path else LOSE_REQUEST)
    assert upload(lambda *_: None)[1].endswith(f"offset={2**20}")


@pytest.fixture(scope="module")
def small(server):
    return server.create(quorum=1000)


@settings(max_examples=10)
@given(st.lists(st.floats(0, 1, allow_subnormal=False), max_size=4), st.booleans(), st.booleans())
def test_pieces_cut_anywhere_and_sent_twice_give_the_same_update(
    server, small, cuts, spoiled, chunked
):
    device = RawDevice(server, small)
    update = encoded(device.changes)
    digest, ends = wire.digest_of(update), [0, *sorted(int(cut * len(update)) for cut in cuts)]
    for start, end in pairwise(ends):
        for _ in range(2):
            piece = bytes(np.frombuffer(update[start:end], np.uint8) ^ spoiled)
            stored = device.request("PUT", f"/pieces/{digest}?offset={start}", content=piece)
            assert stored.json() == {"received": end}
    path = f"/tasks/{device.task['id']}/update?pieces={digest}"
    rest = update[ends[-1] :]
    answer = device.request("PUT", path, content=iter([rest]) if chunked else rest)
    assert answer.json().get("digest") == (None if spoiled and ends[-1] else digest)
    assert answer.is_success or answer.json()["cause"] == "lost_pieces"
    assert device.request("PUT", f"/pieces/{digest}").json() == {"received": 0}


def test_pieces_are_bounded_and_are_their_senders_own(server, small):
    one, other = RawDevice(server, small), RawDevice(server, small)
    assert one.request("PUT", "/pieces/900000000-00000000", content=b"x").status_code == 413
    assert one.request("PUT", "/pieces/1-00000000", content=b"xy").status_code == 422
    for digest in ("9-00000001", "9-00000002"):
        assert one.request("PUT", f"/pieces/{digest}", content=b"x").json()["received"] == 1
    assert one.request("PUT", "/pieces/9-00000001").json()["received"] == 0
    assert other.request("PUT", "/pieces/9-00000002").json()["received"] == 0


def test_a_download_resumes_only_from_bytes_that_still_fit(server, small):
    device = RawDevice(server, small)
    whole = device.request("GET", "/model?rung=4").content
    for start, status, rest in ((whole[:99], 206, whole[99:]), (b"x" * 99, 200, whole)):
        headers = {"Range": "bytes=99-", "If-Range": f'"{wire.digest_of(start)}"'}
        answer = device.request("GET", "/model?rung=4", headers=headers)
        assert (answer.status_code, answer.content) == (status, rest)


def test_an_uploads_answer_brings_the_next_task_and_its_model(server, open_device, photos):
    with FlakyProxy(server, lambda *_: None) as proxy:
        device = open_device(server.create(rounds=5), url=proxy.url)
        assert device.train(photos).rounds_trained == 5
    paths = [path for _, path, _ in proxy.seen]
    assert sum("with_model" in path for path in paths) < 4
    assert not any("/tasks/" in path and "/model" in path for path in paths)


def test_admin_commands_outlast_a_proxys_502_but_never_extend_twice(server):
    name, answers = server.create(rounds=1)["name"], []
    with FlakyProxy(server, lambda *_: answers.pop() if answers else None) as proxy:
        admin = Admin(proxy.url, token=ADMIN_TOKEN)
        answers += [IMPOSTORS["a proxy's 502"], LOSE_REQUEST]
        assert admin.pause(name).paused
        answers.append(IMPOSTORS["a proxy's 502"])
        with pytest.raises(UnreachableError, match="502"):
            admin.extend(name, 1)
    with BreakingLink(server.port, 100_000) as link:
        Admin(link.url, token=ADMIN_TOKEN).download(name, "cut.onnx")
    whole = server.request("GET", f"/v1/federations/{name}/model.onnx").content
    assert Path("cut.onnx").read_bytes() == whole and len(whole) > 300_000
