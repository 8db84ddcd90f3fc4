import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.process import PATIENCE

# Chromium calls its makers unless told not to.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("The playground's tests need Chromium on PATH.")
    expect.set_options(timeout=PATIENCE * 200)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def open_page(browser):
    """Opens a server's page. Afterwards, no script has failed and nothing was asked of another address."""
    context = browser.new_context(viewport={"width": 1180, "height": 900})
    faults = []

    def opened(url):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        return page

    yield opened
    context.close()
    assert faults == []
