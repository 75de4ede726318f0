"""Each dialog's words, against what then happens."""

import re

import pytest
from playwright.sync_api import expect

from edge_sdk import Device, Predictor
from tests.dashboard.test_trust import button, section
from tests.support.images import patterns
from tests.support.protocol import RawDevice, enrol

TEST = patterns(30, seed=9, labels=(0, 1))
KINDS = {
    "head": {"method": "head"},
    "gradients": {"settings": {"min_steps": 2}},
    "epsilon": {"epsilon": 50},
}


def taught(server, **fields):
    """One device, named d, has taught the first two classes."""
    created, examples = server.create(sizes=[1, 1 / 16], **fields), patterns(24, labels=(0, 1))
    with Device(server.url, token=created["join_token"], name="d") as device:
        device.train((examples.pixels(), examples.labels), rounds=1)
    return created


def answers(server, created):
    file = server.request("GET", f"/v1/federations/{created['name']}/model.onnx?rung=1").content
    return Predictor(file).probabilities(TEST.pixels()).round(5).tolist()


@pytest.mark.parametrize(
    ("kind", "verb", "keeps"),
    [(kind, verb, False) for kind in KINDS for verb in ("Revoke", "Erase")]
    + [("head", "Revoke", True)],
)
def test_removing_a_device_does_what_its_dialog_says(page, server, visit, kind, verb, keeps):
    before = answers(server, created := taught(server, **KINDS[kind]))
    visit(created["name"])
    button(page, f"{verb} d").click()
    words = (dialog := page.get_by_role("dialog")).inner_text()
    if keeps:
        page.get_by_label("Keep what it has taught").check()
    button(dialog, verb).click()
    expect(page.get_by_role("status")).to_contain_text("New devices need a new join token")
    stays = "taught the model stays" in words
    assert stays != ("loses any class" in words) and stays == (kind == "gradients")
    assert (answers(server, created) == before) == (stays or keeps)
    assert "join token is revoked" in words and enrol(server, created).status_code == 401
    expect(section(page, "Devices").locator("tbody tr")).to_have_count(int(verb == "Revoke"))


def test_under_masks_it_promises_neither_removal_nor_accuracy(page, server, visit):
    RawDevice(server, created := server.create(method="head", secure_aggregation=True), name="d")
    visit(created["name"])
    expect(section(page, "Accuracy")).to_contain_text("devices report no accuracy")
    button(page, "Revoke d").click()
    expect(page.get_by_role("dialog")).to_contain_text("taught the model stays")


def test_the_figures_under_head_are_of_samples_classes_and_sizes(page, server, visit):
    visit(taught(server, method="head")["name"])
    figures = page.locator(".figures")
    expect(figures).to_contain_text(re.compile(r"Samples24Classes taught2 of 3Accuracy: .*\d%"))
    expect(page.locator("main")).not_to_contain_text(re.compile("loss", re.IGNORECASE))
    rows = section(page, "Taught").locator("tbody tr")
    expect(rows).to_have_text(["rows 121", "columns 121", "checks nobody has taught it00"])
    button(page, "Download model").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"Full size: about 9\d\d KiB"))


def test_only_what_is_chosen_changes_and_a_refusal_keeps_the_form(page, server, visit):
    visit((created := server.create())["name"])
    button(page, "Change classes").click()
    page.get_by_label("Its new name").fill("stripes")
    page.get_by_label("Classes to add").fill("rows")
    button(page, "Continue").click()
    expect(page.get_by_role("dialog").locator(".mistake")).to_contain_text("rows")
    page.get_by_label("Classes to add").fill("dots")
    button(page, "Continue").click()
    question = page.get_by_role("dialog", name="Change the classes?")
    expect(question.get_by_role("listitem")).to_contain_text(["Add dots."])
    assert "stripes" not in question.inner_text()
    button(question, "Back").click()
    page.get_by_label("What to do with it").select_option("rename")
    button(page, "Continue").click()
    expect(question.get_by_role("listitem")).to_contain_text(["Add dots", "Rename rows to stripes"])
    button(question, "Change").click()
    expect(page.get_by_role("status")).to_have_text("Changed the classes.")
    assert server.status(created)["classes"] == ["stripes", "columns", "checks", "dots"]
    visit()
    expect(section(page, "Audit log")).to_contain_text("rename: rows to stripes")


@pytest.mark.parametrize("arrives", [True, False])
def test_a_lost_answer_is_found_out(page, server, visit, arrives):
    visit((created := server.create())["name"])
    button(page, "Pause").wait_for()
    # The coordinator's clock is then past the request's time, with no wait.
    page.evaluate(
        """(arrives) => {
            const [real, clock] = [fetch, Date.now];
            window.fetch = async (path, options) => {
                if (options.method === "GET") return real(path, options);
                if (arrives) await real(path, options);
                Date.now = () => clock() + 20_000;
                throw new TypeError("lost");
            };
        }""",
        arrives,
    )
    button(page, "Pause").click()
    expect(page.get_by_role("status")).to_contain_text("No more work" if arrives else "not done")
    assert server.status(created)["paused"] == arrives
