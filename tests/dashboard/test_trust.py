"""What the dashboard says is so, and a click does what it was aimed at."""

import re
import shlex
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.images import CLASSES, write_folder
from tests.support.protocol import RUNG, RawDevice, encoded, enrol, model_report
from tests.support.server import ADMIN_TOKEN, RunningCoordinator, eventually, fedfit_json


def section(page, title):
    return page.get_by_role("region", name=title, exact=True)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def close_rounds(server, created, device, count):
    for _ in range(count):
        version = server.status(created)["version"]
        task = device.request("POST", "/tasks", json={"rung": RUNG}).json()["task"]
        device.upload(encoded(device.changes, version=version), task)
        device.request("GET", f"/progress?after={version}&wait=30")


def test_an_admin_creates_a_federation_and_its_join_command_works(page, server_with_weights):
    name, server = "made-here", server_with_weights
    page.goto(f"{server.url}/#/?token={server.admin_token}")
    button(page, "Create a federation").click()
    page.get_by_label("Name").fill("no spaces")
    page.get_by_label("Classes").fill(", ".join(CLASSES))
    button(page, "Create").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("Name: .*use letters"))
    page.get_by_label("Name").fill(name)
    button(page, "Create").click()
    command = shlex.split(page.locator(".secret").inner_text())
    write_folder(Path("photos"), 6)
    assert fedfit_json(*command[1:], "--rounds", 0)["federation"] == name
    assert server.status({"name": name})["ladder"][0]["is_teacher"]
    button(page, "Done").click()
    expect(section(page, "Tokens").locator("tbody tr")).to_have_text([re.compile("Joinvalid1")])
    section(page, "Tokens").get_by_role("button", name="Revoke token").click()
    button(page.get_by_role("dialog"), "Revoke").click()
    expect(section(page, "Tokens")).to_contain_text("revoked")
    assert enrol(server, {"join_token": command[4]}).status_code == 401


def test_a_pause_lets_the_round_finish_and_a_second_click_undoes_nothing(page, server, visit):
    device = RawDevice(server, created := server.create())
    visit()
    page.get_by_role("link", name=created["name"], exact=True).click()
    badge = page.locator("h1 .badge")
    button(page, "Pause").click()
    expect(badge).to_have_text("finishing round")
    device.upload(encoded(device.changes))
    expect(badge).to_have_text("paused")
    button(page, "Resume").hover()
    for _ in range(2):
        page.mouse.down(), page.mouse.up()
        expect(badge).to_have_text("running")
    button(page, "Change classes").click()
    assert not server.status(created)["paused"]
    page.evaluate("history.back()")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_a_frozen_coordinator_is_noticed_and_does_not_act_late(page, tmp_path):
    with RunningCoordinator(tmp_path) as server:
        created = server.create()
        page.goto(f"{server.url}/#/{created['name']}?token={ADMIN_TOKEN}")
        button(page, "Pause").hover()
        server.process.send_signal(signal.SIGSTOP)
        button(page, "Pause").click()
        # Long before the request itself is given up.
        expect(page.get_by_role("alert")).to_contain_text("does not answer", timeout=12_000)
        page.wait_for_timeout(6000)
        server.process.send_signal(signal.SIGCONT)
        expect(page.get_by_role("status")).to_contain_text("nothing was changed")
        expect(page.get_by_role("alert")).to_be_hidden()
        assert not server.status(created)["paused"]


def test_nothing_moves_under_the_pointer_while_rounds_close(page, server, visit):
    device = RawDevice(server, created := server.create())
    close_rounds(server, created, device, 2)
    visit(created["name"])
    button(page, "Pin version 2").hover()
    close_rounds(server, created, device, 3)
    for number in range(3):
        RawDevice(server, created, name=f"adds rows above {number}")
    expect(section(page, "Devices").locator("tbody tr")).to_have_count(4)
    page.mouse.down(), page.mouse.up()
    expect(page.get_by_role("status")).to_have_text("Pinned version 2.")
    page.mouse.move(1, 1)
    expect(button(page, "Pin version 5")).to_be_visible()


def test_slow_devices_are_found_by_sorting_and_revoked_with_their_token(page, server, visit):
    created = server.create(quorum=9)
    for name, seconds, share in (("quick", 1.0, 1), ("slow", 75.0, 0.03), ("usual", 9.0, 0.25)):
        device = RawDevice(server, created, name=name)
        device.upload(encoded(device.changes, seconds=seconds))
        report = model_report(used={"macs_fraction": share, "file_bytes": 1000 * 2**20})
        device.request("POST", "/reports", json=report.model_dump())
    visit(created["name"])
    devices = section(page, "Devices")
    for heading, order in (
        ("Round time", "slow usual quick"),
        ("Predicts with", "quick usual slow"),
    ):
        button(devices, heading).click()
        expect(devices.locator("tbody tr")).to_contain_text(order.split())
    expect(devices.locator("tbody tr").last).to_contain_text(re.compile("75 s.*3% size1,000 MiB"))
    button(page, "Revoke slow").click()
    expect(page.get_by_role("heading", name=re.compile(r"Revoke slow, device \d+"))).to_be_visible()
    button(page.get_by_role("dialog"), "Revoke").click()
    expect(page.locator(".figures")).to_contain_text("Devices2")
    assert enrol(server, created).status_code == 401


def test_an_open_download_gets_the_latest_and_a_late_rollback_is_explained(page, server, visit):
    device = RawDevice(server, created := server.create(rounds=7))
    visit(created["name"])
    button(page, "Download model").click()
    close_rounds(server, created, device, 7)
    button(page.get_by_role("dialog"), "Download").click()
    expect(page.get_by_role("status")).to_contain_text(f"Downloaded {created['name']}-v7-")
    page.mouse.move(1, 1)
    expect(page.locator("h1 .badge")).to_have_text("finished")
    button(page, "Roll back to version 6").click()
    expect(page.get_by_role("dialog")).to_contain_text("whose run has ended keep the model")
    page.locator("#sign-out").dispatch_event("click")
    expect(page.get_by_role("dialog")).to_have_count(0)


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)
def test_an_emptied_last_page_gives_way_to_the_one_before(page, server, visit):
    created = server.create()
    for _ in range(16):
        enrol(server, created)
    visit(created["name"])
    button(section(page, "Devices"), "Next").click()
    expect(rows := section(page, "Devices").locator("tbody tr")).to_have_count(1)
    path = f"/v1/federations/{created['name']}/devices"
    last = eventually(lambda: server.request("GET", path).json()["items"])[-1]
    server.request("DELETE", f"{path}/{last['id']}")
    expect(rows).to_have_count(15)
