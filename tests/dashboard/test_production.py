"""Behind nginx, below a path, with TLS, on PostgreSQL through PgBouncer."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from fedfit import Admin
from fedfit_export import Predictor
from tests.support.front import nginx, pgbouncer
from tests.support.images import CLASSES, patterns, write_folder
from tests.support.postgres import Postgres, programs
from tests.support.server import ADMIN_TOKEN, RunningCoordinator, fedfit, fedfit_json


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    if programs() is None:
        pytest.skip("PostgreSQL is not installed; on Debian: apt install postgresql")
    folder = tmp_path_factory.mktemp("front")
    with (
        Postgres("-c fsync=off") as postgres,
        pgbouncer(postgres) as location,
        RunningCoordinator(folder, location=location) as server,
        nginx(folder, server.port) as server.front_url,
    ):
        server.front_env = server.env | {
            "FEDFIT_URL": server.front_url,
            "FEDFIT_CA_FILE": str(folder / "ca.pem"),
        }
        yield server
    statuses = [line.split()[8] for line in (folder / "access.log").read_text().splitlines()]
    assert not [status for status in statuses if status.startswith("5")]


def test_a_federation_with_bodies_above_the_proxys_limit(front):
    # Many weights, little arithmetic, and no compression.
    flags = ("--model", "lenet5-caffe", "--image-size", 32, "--sizes", 1, "--set", "min_steps=1")
    flags += ("--set", "upload_bits=32", "--set", "download_bits=32")
    rounds = ("--classes", ",".join(CLASSES), "--rounds", 2, "--quorum", 2)
    printed = fedfit("create", "large", *flags, *rounds, env=front.front_env).stdout
    (command,) = (shlex.split(line)[1:] for line in printed.splitlines() if "fedfit join" in line)
    assert command[1] == front.front_url
    write_folder(Path("photos"), 24)

    def join(name):
        return fedfit_json(*command, "--state", name, "--engine", "onnx")

    with ThreadPoolExecutor() as pool:
        for result in pool.map(join, "ab"):
            assert result["rounds_trained"] == 2 and result["rounds"][0]["upload_bytes"] > 2**21
    admin = Admin(front.front_url, token=ADMIN_TOKEN, ca_file=front.front_env["FEDFIT_CA_FILE"])
    many = patterns(900, side=32)
    assert admin.set_validation("large", (many.pixels(), np.array(many.labels))).validation_images
    admin.set_validation("large", None)
    assert Predictor(admin.download("large", "shared.onnx")).info.version == 2


def test_a_plain_client_is_told_the_address_that_it_used(front):
    body = {"name": "plain", "classes": CLASSES, "model": "cnn"}
    front.url, direct = front.front_url, front.url
    try:
        assert front.request("POST", "/v1/federations", json=body).json()["url"] == front.front_url
        assert front.request("HEAD", "/readyz").status_code == 200
    finally:
        front.url = direct


@pytest.mark.parametrize("browser", ["firefox"], indirect=True)
def test_the_dashboard_and_the_apis_page(front, page):
    name = front.create()["name"]
    page.goto(f"{front.front_url}/#/{name}?token={ADMIN_TOKEN}")
    page.get_by_role("button", name="Get a join command").click()
    page.get_by_role("button", name="Make it").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"fedfit join {front.front_url} --token")
    page.goto(f"{front.front_url}/docs#/")
    page.get_by_text("Liveness", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".request-url")).to_contain_text(f"{front.front_url}/healthz")
    expect(page.locator(".live-responses-table")).to_contain_text('"ok"')
