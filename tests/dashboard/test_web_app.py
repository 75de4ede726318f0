"""examples/web_app in a browser: two devices, of which one learns a new class from the other."""

import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from edge_sdk import Predictor
from fedfit import Admin
from tests.support.images import patterns, write_folder
from tests.support.server import ADMIN_TOKEN

APP = Path(__file__).parents[2] / "examples/web_app/app.py"
PATIENCE = {"timeout": 120_000}


@pytest.fixture
def start_app(server):
    started = []

    def start(federation):
        flags = ("--state", f"state{len(started)}", "--port", "0")
        command = [sys.executable, APP, server.url, federation["join_token"], *flags]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1].stdout.readline().strip()

    yield start
    for app in started:
        app.kill(), app.communicate()


def show(page, photo):
    page.get_by_label("Choose a photo").set_input_files(photo)


def teach(page, label, outcome=None):
    page.get_by_label("This is").fill(label)
    page.get_by_role("button", name="Teach it").click()
    expect(page.get_by_role("status")).to_contain_text(outcome or f"Noted as {label}.", **PATIENCE)


def teach_directly(address, photos):
    """As the page does, without the cost of driving it."""
    for photo in photos:
        asked = {"params": {"label": photo.parent.name}, "headers": {"Origin": address}}
        httpx.post(f"{address}/correct", content=photo.read_bytes(), **asked).raise_for_status()


@pytest.mark.parametrize(
    "browser", ["chromium", pytest.param("firefox", marks=pytest.mark.release)], indirect=True
)
def test_one_page_learns_a_new_class_from_the_other(server, browser, page, start_app):
    federation = server.create(method="head", classes=["rows", "columns"], sizes=[])
    teacher, pupil = page, browser.new_page()
    teacher.goto(address := start_app(federation)), pupil.goto(start_app(federation))
    first, *old = write_folder(Path("old"), 10, labels=(0, 1)).rglob("*.png")
    show(teacher, first), teach(teacher, first.parent.name)
    teach_directly(address, old)
    unseen, *new = sorted(write_folder(Path("new"), 8, 1, (2,)).rglob("*.png"))
    show(teacher, new[0]), teach(teacher, "checks", "unknown class 'checks'")

    admin = Admin(server.url, token=ADMIN_TOKEN)
    admin.change_classes(federation["name"], add=["checks"])
    show(teacher, new[0]), teach(teacher, "checks")
    teach_directly(address, new[1:])
    show(pupil, unseen)
    expect(teacher.get_by_text("for new images")).to_be_visible(**PATIENCE)
    expect(pupil.get_by_role("heading")).to_have_text("checks", **PATIENCE)
    # Half way between two classes, whichever way this federation's random features draw the line.
    model = Predictor(admin.download(federation["name"], "shared.onnx"))
    one, other = patterns(2, 5, (0, 1)).pixels()
    blends = [np.uint8(share * one + (1 - share) * other) for share in np.linspace(0, 1, 200)]
    Image.fromarray(min(blends, key=lambda blend: model.predict(blend).confidence)).save(
        "blend.png"
    )
    show(pupil, "blend.png")
    expect(pupil.get_by_role("heading")).to_have_text("Not sure")

    teacher.get_by_role("button", name="Forget this photo").click()
    expect(teacher.get_by_text("Photos taught here: 16")).to_be_visible(**PATIENCE)
    pupil.get_by_role("button", name="Use the camera").click()
    expect(pupil.locator("video")).to_be_visible()
    teach(pupil, "rows")
    expect(pupil.get_by_text("Photos taught here: 1.")).to_be_visible()
    foreign = httpx.post(f"{address}/status", headers={"Origin": "http://127.0.0.1:1"})
    assert foreign.status_code == 403
    pupil.context.close()
