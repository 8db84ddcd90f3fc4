"""What a user does on the page, and what they see."""

import json
import subprocess
from contextlib import redirect_stdout
from io import StringIO

import pytest
from playwright.sync_api import expect

SCREENS = {"desktop": {"width": 1180, "height": 800}, "phone": {"width": 360, "height": 640}}
PLAIN_HOST = "playground.test"  # The browser finds it at 127.0.0.1, but does not trust it as it does localhost.
STORAGE_KEY = "trueodds.playground"

both_screens = pytest.mark.parametrize("screen", SCREENS)


def ready(page):
    page.locator(".processor").first.wait_for(state="attached")
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box_of(page, name):
    return page.get_by_role("textbox", name=name, exact=True)


def wait_for_the_end(page):
    page.wait_for_function("() => document.getElementById('output').ariaBusy === 'false'", timeout=300_000)


def press(page, name):
    """Presses a button that starts a request, and waits for its end."""
    button(page, name).click()
    wait_for_the_end(page)


def say(page, message):
    box_of(page, "Message").fill(message)
    box_of(page, "Message").press("Enter")
    wait_for_the_end(page)


def force(page, text, max_tokens=60):
    """From now on the model writes `text`."""
    page.get_by_label("max_tokens").fill(str(max_tokens))
    page.get_by_label("force_text").check()
    box_of(page, "text").fill(text)


def start_a_long_reply(page):
    """It has a thousand tokens, each of which is nearly a line."""
    force(page, "=" * 65_000, max_tokens=4000)
    box_of(page, "Message").fill("Go on.")
    box_of(page, "Message").press("Enter")
    wait_for_more_tokens(page)


def wait_for_more_tokens(page, more=1):
    tokens = page.locator(".streaming .token")
    tokens.nth(tokens.count() + more - 1).wait_for(state="attached")


def choose(page, index, turn=-1):
    """Clicks a token, and returns the rows of its alternatives."""
    page.locator(".turn:visible").nth(turn).locator(".token").nth(index).click()
    page.locator("#alternatives:not([inert]) tr.taken").wait_for()
    return page.locator("#alternatives tbody tr")


def steer(page, action, index, turn=-1, *, taken=False):
    """Steers by the token at `index`, or by its likeliest alternative. Returns that one's text."""
    choose(page, index, turn)
    row = page.locator("#alternatives tbody " + ("tr.taken" if taken else "tr:not(.taken)")).first
    text = row.locator("th").text_content().replace("␣", " ").replace("↵", "\n")
    row.get_by_role("button", name=action).click()
    wait_for_the_end(page)
    return text


def tokens_of(page, turn=-1):
    return page.locator(".turn:visible").nth(turn).locator(".token").all_text_contents()


def reply_of(page, turn=-1):
    return "".join(tokens_of(page, turn))


def conversation_of(page):
    return page.locator(".turn:visible").locator(".said, .tokens").all_text_contents()


def sent_by(page, action):
    """The body of the request for a reply that `action` makes."""
    with page.expect_request("**/completions") as caught:
        action()
    return caught.value.post_data_json


def copied(page, language, choice=None):
    button(page, f"Copy as {language}").click()
    if choice:
        page.get_by_role("radio", name=choice).check()
    expect(page.locator("#snippet-title")).to_have_text("Copied")
    snippet = page.locator("#snippet").input_value()
    button(page, "Close").click()
    return snippet


def run_curl(snippet):
    return json.loads(subprocess.run(["sh", "-c", snippet], capture_output=True, check=True, timeout=300).stdout)


def run_python(snippet):
    with redirect_stdout(StringIO()) as printed:
        exec(snippet, {})
    return printed.getvalue()


def stored(page):
    return page.evaluate("key => localStorage.getItem(key)", STORAGE_KEY)
