"""How quick the dashboard is in Chromium, with 10,000 devices of which 1,000 have trained.

python -m benchmarks.dashboard, from the project's folder
"""

import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from benchmarks.measuring import scaled
from fedfit_coordinator.store import devices
from fedfit_core.messages.protocol import PROTOCOL
from tests.dashboard.conftest import QUIET
from tests.support.harness import Harness
from tests.support.protocol import check_in
from tests.support.server import ADMIN_TOKEN, RunningCoordinator

DEVICES, TRAINED, PER_ROUND = 10_000, scaled(1000, 4), scaled(100, 2)


def fill(location):
    run = Harness(location)
    run.now = time.time()
    run.create(0, updates_per_round=PER_ROUND)
    shared = {
        "protocol": PROTOCOL,
        "join_token_id": 1,
        "profile": check_in(True).profile.model_dump(),
    }
    with run.database.write() as connection:
        for number in range(DEVICES):
            own = {"name": f"pi-{number}", "token_hash": str(number)}
            devices.add(connection, 1, str(number), run.now, **shared, **own)
        fleet = [devices.get(connection, 1 + number) for number in range(TRAINED + PER_ROUND)]
    for device in fleet[:TRAINED]:
        run.train(device, rung=4 + device.id % 2, value=1e-3)
    for device in fleet[TRAINED:]:
        run.task(device)
    run.database.close()


def milliseconds(page, step, text):
    began = time.perf_counter()
    step()
    page.wait_for_function(
        "text => document.querySelector('tbody')?.innerText.includes(text)", arg=text
    )
    return 1000 * (time.perf_counter() - began)


def visit(browser, url):
    page = browser.new_page(bypass_csp=True)  # For the wait above, which is a string of code.
    section = page.get_by_role("region", name="Devices")
    steps = {
        "Open the page": (lambda: page.goto(url), "pi-14"),
        "Next page of devices": (section.get_by_role("button", name="Next").click, "pi-29"),
        "Search, with its 200 ms wait": (lambda: section.locator("input").fill("9999"), "pi-9999"),
    }
    times = {name: milliseconds(page, *step) for name, step in steps.items()}
    page.close()
    return times


with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    server = RunningCoordinator(Path(folder))
    fill(server.location)
    chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
    with server:
        visits = [
            visit(chromium, f"{server.url}/#/f?token={ADMIN_TOKEN}") for _ in range(scaled(5, 1))
        ]
for name in visits[0]:
    print(f"{name}: {median(times[name] for times in visits):.0f} ms")
