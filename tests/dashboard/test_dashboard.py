"""The dashboard and the API's page, in Chromium and in Firefox."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
from playwright.sync_api import expect

from fedfit_core.formats.validation_set import ValidationSet
from fedfit_export import Predictor
from tests.support.images import patterns
from tests.support.protocol import (
    RawDevice,
    check_in,
    encoded,
    enrol,
    enrolment_request,
    model_report,
)
from tests.support.server import ADMIN_TOKEN, RunningCoordinator, eventually

MARKUP = "<img src=x onerror=alert(1)><b>\"'&amp;"


def section(page, title):
    return page.get_by_role("region", name=title, exact=True)


def one_round(server, name="d", **fields):
    created = server.create(**fields)
    device, bad = RawDevice(server, created, name=name), RawDevice(server, created, name="bad")
    bad.upload(b"junk"), device.upload(encoded(device.changes))
    eventually(lambda: server.status(created)["version"] == 1)
    return created, device


def test_signing_in_by_keyboard_the_empty_state_and_an_outage(page, tmp_path):
    with RunningCoordinator(tmp_path) as server:
        assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
        for token in ("wrong", f" {ADMIN_TOKEN} "):
            expect(page.get_by_label("Admin or read-only token")).to_be_focused()
            page.keyboard.type(token)
            page.keyboard.press("Enter")
            if token == "wrong":
                expect(page.get_by_text("does not know that admin token")).to_be_visible()
        expect(page.get_by_text("No federations yet")).to_be_visible()
        server.kill()
        expect(page.get_by_role("alert")).to_contain_text("does not answer")
        server.start()
        page.get_by_role("link", name=server.create()["name"]).click()
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(section(page, "Devices")).to_contain_text("No device has joined")
        expect(section(page, "Accuracy")).to_contain_text("No figures yet")
        page.goto(f"{server.url}/#/absent")
        expect(page.get_by_text("no federation named 'absent'")).to_be_visible()
        page.get_by_role("button", name="Sign out").click()
        page.reload()
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_it_shows_a_federation_with_names_as_text_and_fits_a_phone(page, server, visit):
    created, device = one_round(server, MARKUP, classes=[MARKUP, "b" * 200, "c"])
    examples, path = patterns(12), f"/v1/federations/{created['name']}"
    images = ValidationSet(examples.pixels(), np.array(examples.labels))
    server.request("PUT", f"{path}/validation-set", content=images.encode())
    hello = check_in(False, reason=MARKUP, budget={"latency_ms": 5})
    device.request("POST", "/check-in", json=hello.model_dump())
    report = model_report(version=1, rung=4, accuracy_after=0.75, used={"latency_ms": 2})
    device.request("POST", "/reports", json=report.model_dump())
    RawDevice(server, created, name="slow" * 50)
    visit(created["name"])
    expect(section(page, "Accuracy").locator("polyline")).to_have_count(6)
    assert "token" not in page.url
    page.get_by_role("button", name="Personal").click()
    expect(section(page, "Accuracy").get_by_role("listitem")).to_have_text([re.compile("75.0%")])
    expect(section(page, "Live round")).to_contain_text("Still trainingslowslow")
    expect(section(page, "Traffic")).to_contain_text("Dense FedAvg")
    expect(section(page, "Devices")).to_contain_text("2 ms of 5 ms")
    held = sum(created["ladder"][4]["widths"].values())
    expect(page.get_by_role("img", name=f"{held} of 352 channels")).to_be_visible()
    page.get_by_role("button", name="1: why?").click()
    expect(section(page, "Rounds")).to_contain_text("bad: the payload is not safetensors")
    expect(page.get_by_text(MARKUP, exact=True).and_(page.locator("bdi"))).to_have_count(7)
    expect(page.locator("main img")).to_have_count(0)
    page.set_viewport_size({"width": 340, "height": 700})
    expect(section(page, "Classes").locator(".matrix tbody td")).to_have_count(9)
    expect(section(page, "Classes")).to_contain_text("on your 12 images")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    clipped = "all => all.filter(one => one.scrollWidth > one.clientWidth).length"
    assert not page.locator(".channels > span").evaluate_all(clipped)


def test_pause_roll_back_download_and_revoke_by_keyboard(page, server, visit):
    created, device = one_round(server)
    visit(created["name"])

    def press(name, *keys):
        page.get_by_role("button", name=name, exact=True).focus()
        page.keyboard.press("Enter")
        for key in keys:
            page.keyboard.press(key)

    press("Pause")
    expect(page.get_by_role("button", name="Pause")).to_be_disabled()
    press("Revoke d")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    press("Roll back to version 0", "Tab", "Enter")
    expect(section(page, "Kept versions")).to_contain_text("rollback to 0")
    status = server.status(created)
    assert (status["paused"], status["version"]) == (True, 2)
    assert device.request("GET", "/progress").status_code == 200
    # Firefox tells its driver of no download that a script starts.
    is_told = page.context.browser.browser_type.name == "chromium"
    with page.expect_download() if is_told else nullcontext() as download:
        press("Download version 1", "End", "Tab", "Tab", "Tab", "Enter")
    expect(page.get_by_role("status")).to_have_text(f"Downloaded {created['name']}-v1-rung5.onnx.")
    if is_told:
        assert Predictor(download.value.path()).info.widths == created["ladder"][5]["widths"]
    press("Revoke d")
    page.get_by_role("dialog").get_by_role("button", name="Revoke").press("Enter")
    expect(section(page, "Devices")).to_contain_text("an admin revoked it")
    expect(section(page, "Devices")).to_be_focused()
    assert device.request("GET", "/progress").status_code == 401


def test_a_read_only_viewer_pages_and_searches_but_changes_nothing(page, server, visit):
    created = server.create()
    for number in range(17):
        enrol(server, created, enrolment_request(name=f"pi-{number}"))
    visit(
        created["name"], server.request("POST", "/v1/tokens", json={"role": "read"}).json()["token"]
    )
    rows = section(page, "Devices").locator("tbody tr")
    expect(rows).to_have_count(15)
    section(page, "Devices").get_by_role("button", name="Next").click()
    expect(rows).to_have_count(2)
    page.get_by_label("Search devices").press_sequentially("PI-1")
    expect(rows).to_have_count(8)
    expect(page.get_by_label("Search devices")).to_be_focused()
    expect(
        page.get_by_role("button", name=re.compile("Pause|Revoke |Pin|Roll|Make"))
    ).to_have_count(0)
    expect(page.get_by_text("Read-only: this token changes nothing")).to_be_visible()


# Firefox opens it behind the proxy.
@pytest.mark.parametrize("browser", ["chromium"], indirect=True)
def test_the_apis_page_works_without_the_internet(page, server):
    page.goto(f"{server.url}/docs#/")
    page.get_by_text("Extend Federation").click()
    expect(page.get_by_text('"rounds": 10')).to_be_visible()


def test_an_admin_changes_the_classes(page, server, visit):
    created, _ = one_round(server)
    visit(created["name"])
    page.get_by_role("button", name="Change classes").click()
    page.get_by_label("Classes to add").fill(f"dots, {MARKUP}")
    page.get_by_label("What to do with it").select_option("remove")
    page.get_by_role("button", name="Continue").click()
    expect(page.get_by_text("It will have")).to_be_visible()
    assert server.status(created)["classes"] == created["classes"]
    page.get_by_role("button", name="Change", exact=True).click()
    expect(page.get_by_text(f"columns, checks, dots, {MARKUP}")).to_be_visible()
