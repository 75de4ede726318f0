"""What a coordinator's operator relies on: metrics, logs, stopping, settings and units."""

import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fedfit_coordinator.api.openapi import EXAMPLES
from fedfit_coordinator.api.problems import Problem
from fedfit_core import class_changes, creation, options
from fedfit_core.messages import admin, federation, protocol
from tests.support.protocol import RawDevice, encoded
from tests.support.server import RunningCoordinator, eventually, fedfit

UNITS = sorted((Path(__file__).parents[2] / "coordinator/deploy").glob("*.service"))


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.request("GET", "/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_metrics_count_requests_by_route_and_follow_federations(server):
    created, route = server.create(), "/v1/device/tasks/{task_id}/update"
    before = metric(server, "fedfit_requests_total", route=route, status="200")
    device = RawDevice(server, created)
    device.upload(body := encoded(device.changes))
    own = {"federation": created["name"]}
    eventually(lambda: metric(server, "fedfit_rounds_total", **own) == 1)
    assert metric(server, "fedfit_uploaded_bytes_total", **own) == len(body)
    assert metric(server, "fedfit_requests_total", route=route, status="200") == before + 1
    server.request("BREW", "/secret-path")
    assert not re.search("BREW|secret", server.request("GET", "/metrics").text)


def test_a_download_has_a_tag_that_holds_until_the_model_changes(server):
    name = server.create(name="Bücher")["name"]
    for kind in ("onnx", "safetensors"):
        path = f"/v1/federations/{name}/model.{kind}"
        first = server.request("GET", path)
        assert f"B%C3%BCcher-v0-rung0.{kind}" in first.headers["content-disposition"]
        known = {"If-None-Match": f'"other", {first.headers["etag"]}'}
        assert server.request("GET", path, headers=known).status_code == 304
        assert server.request("GET", f"{path}?rung=1", headers=known).status_code == 200
    server.request("POST", f"/v1/federations/{name}/versions/0/rollback")
    assert server.request("GET", path, headers=known).status_code == 200
    assert "unknown key" in server.request("GET", f"{path}?max_byts=9").json()["detail"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_in_the_openapi_document_is_valid(server, name):
    document = server.request("GET", "/openapi.json").json()
    (example,) = document["components"]["schemas"][name]["examples"]
    known = {"Problem": Problem} | vars(admin) | vars(federation) | vars(creation) | vars(protocol)
    known |= vars(class_changes) | vars(options)
    assert known[name].model_validate(example, extra="forbid")


def test_it_logs_json_with_request_ids_and_stops_without_losing_an_upload(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDFIT_LOG_FORMAT", "JSON")
    monkeypatch.setenv("FEDFIT_LOG_LEVEL", "debug")
    with RunningCoordinator(tmp_path) as server, ThreadPoolExecutor() as pool:
        created = server.create()
        path = f"/v1/federations/{created['name']}"
        device = RawDevice(server, created)
        server.request("POST", f"{path}/pause", headers={"X-Request-ID": "mine-1"})
        odd = server.request("GET", "/readyz", headers={"X-Request-ID": '"<b>'})
        assert re.fullmatch(r"[0-9a-f]{16}", odd.headers["x-request-id"])
        assert server.request("GET", "/v1/audit").json()["items"][0]["request_id"] == "mine-1"

        waiting = pool.submit(device.request, "GET", "/progress?after=9&wait=30")
        eventually(lambda: metric(server, "fedfit_long_polls") == 1)
        body = encoded(device.changes)
        head = f"PUT /v1/device/tasks/{device.task['id']}/update HTTP/1.1\r\nHost: x\r\n"
        head += f"{protocol.PROTOCOL_HEADER}: {protocol.PROTOCOL}\r\n"
        head += f"Authorization: Bearer {device.token}\r\nContent-Length: {len(body)}\r\n"
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as line:
            line.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert b" 100 " in line.recv(4096)
            server.process.terminate()
            assert waiting.result().status_code == 200
            line.sendall(body)
            assert b" 200 " in line.recv(4096)
        assert server.process.wait() == 143
        entries = [json.loads(line) for line in server.log.read_text().splitlines()]
        (mine,) = (entry for entry in entries if entry.get("request_id") == "mine-1")
        assert (mine["route"], mine["status"]) == ("/v1/federations/{name}/pause", 200)
        assert {entry["level"] for entry in entries} == {"debug", "info"}
        server.start()
        assert server.status(created)["updates"] == 1


@pytest.mark.parametrize(("variable", "value"), [("PORT", "http"), ("LOG_FORMAT", "xml")])
def test_a_bad_setting_in_the_environment_is_named(variable, value):
    assert (
        f"FEDFIT_{variable}: "
        in fedfit("serve", env={f"FEDFIT_{variable}": value}, check=False).stderr
    )


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.stem)
def test_systemd_accepts_the_unit(unit):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    copy = Path(unit.name).absolute()
    copy.write_text(unit.read_text().replace("/opt/fedfit/bin", sysconfig.get_path("scripts")))
    result = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)
    # It only warns of a key that it does not know.
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr


def test_the_database_is_private_even_if_an_earlier_release_made_it(tmp_path):
    for _ in range(2):
        with RunningCoordinator(tmp_path) as own:
            own.create()
            files = list(tmp_path.glob("coordinator.db*"))
            assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 3
        for file in files:
            file.chmod(0o644)


def test_it_raises_its_limit_of_open_files(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        with RunningCoordinator(tmp_path) as own:
            assert own.request("HEAD", "/healthz").status_code == 200
            assert resource.prlimit(own.process.pid, resource.RLIMIT_NOFILE)[0] > 256
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_the_images_health_check_follows_the_coordinator(tmp_path):
    def check(port):
        command = [sys.executable, "-m", "fedfit_coordinator.health_check"]
        return subprocess.call(command, env=os.environ | {"FEDFIT_PORT": str(port)})

    with RunningCoordinator(tmp_path) as own:
        assert check(own.port) == 0
    assert check(own.port) == 1
