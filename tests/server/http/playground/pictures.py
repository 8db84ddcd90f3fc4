"""usage: python -m tests.server.http.playground.pictures URL FOLDER. Draws the README's picture, and more."""

import shutil
import sys

from playwright.sync_api import sync_playwright

from tests.server.http.playground.conftest import QUIET

VIEWS = {"playground": (1180, "light"), "dark": (1180, "dark"), "narrow": (380, "light")}


def draw(page, path):
    page.get_by_role("button", name="Run").click()
    page.locator("#status", has_text="tokens in").wait_for(timeout=300_000)
    if page.locator(".token:visible").count():
        page.locator(".token:visible").nth(10).click()
        page.locator("tr.taken").wait_for()
    page.screenshot(path=path, full_page=True)


def main(url, folder):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for name, (width, scheme) in VIEWS.items():
            page = browser.new_page(viewport={"width": width, "height": 600}, color_scheme=scheme)
            page.goto(url)
            page.locator(".processor").first.wait_for()
            draw(page, f"{folder}/{name}.png")
        for tab in ("Complete", "Score labels"):
            page.set_viewport_size({"width": 1180, "height": 600})
            page.get_by_label(tab).check()
            draw(page, f"{folder}/{tab.split()[0].lower()}.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
