import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.http.playground.using import PLAIN_HOST, SCREENS, ready
from tests.server.process import PATIENCE

# Chromium calls its makers unless told not to.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
THRIFTY = ["--disable-gpu", "--disable-software-rasterizer"]  # An emulated GPU takes a third of the time.


@pytest.fixture(scope="module")
def context():
    """Tests share it, since a new one costs as much as a test."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("The playground's tests need Chromium on PATH.")
    expect.set_options(timeout=PATIENCE * 200)
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=path, args=QUIET + THRIFTY).new_context()
        context.set_default_timeout(PATIENCE * 200)
        context.new_page()  # It keeps the window open.
        yield context


@pytest.fixture
def screen():
    """`both_screens` overrides it."""
    return "desktop"


@pytest.fixture
def open_page(context, screen):
    """Opens a server's page. Afterwards, no script has failed and nothing was asked of another address."""
    faults, pages = [], []

    def opened(url, path="/"):
        page, own = context.new_page(), (url, f"blob:{url}", "data:")
        if not pages:
            wanted = {"origin": url, "storageTypes": "local_storage"}
            context.new_cdp_session(page).send("Storage.clearDataForOrigin", wanted)
        pages.append(page)
        page.set_viewport_size(SCREENS[screen])
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.goto(url + path)
        return page

    yield opened
    for page in pages:
        page.evaluate("() => { Storage.prototype.setItem = () => {}; }")  # Or it would save into the next test.
        page.close()
    assert faults == []


@pytest.fixture
def page(open_page, server):
    page = ready(open_page(server.url))
    page.get_by_label("max_tokens").fill("4")
    return page
