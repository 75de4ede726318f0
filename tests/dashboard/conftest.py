import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import ADMIN_TOKEN

# The browser reaches nothing but loopback, whatever it would look up by itself.
QUIET = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed; on Debian: apt install chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=QUIET + CAMERA)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """Fails a test whose page throws, breaks its content security policy, or asks elsewhere."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line))
    page.on(
        "request",
        lambda request: (
            request.url.startswith(("http://127.0.0.1:", "data:", "blob:"))
            or faults.append(request)
        ),
    )
    yield page
    page.context.close()
    assert not faults


@pytest.fixture
def visit(page, server):
    def open_(name="", token=ADMIN_TOKEN):
        page.goto(f"{server.url}/#/{name}?token={token}")

    return open_
