"""The page in headless Chromium, against the real model."""

import json
import math
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.server.http.guarded import KEY

MARKUP = '<img src=x onerror="document.title=1"><b>it\'s</b> $HOME é🙂'


@pytest.fixture
def page(open_page, server):
    page = open_page(server.url)
    expect(page.locator("#model")).to_contain_text("SmolLM2")
    page.get_by_label("max_tokens").fill("10")
    return page


def press(page, name):
    """Presses a button that starts a request, and waits for its end."""
    page.get_by_role("button", name=name, exact=True).click()
    expect(page.locator("#output")).to_have_attribute("aria-busy", "false")


def box_of(page, name):
    return page.get_by_role("textbox", name=name, exact=True)


def tokens_of(page):
    return page.locator(".token:visible").all_text_contents()


def figures_of(row):
    return [float(text.strip("<%")) / 100 for text in row.locator(".figure").all_text_contents()]


def test_a_banned_token_leaves_the_text(page):
    box_of(page, "Message").fill("What is the capital of France?")
    page.get_by_label("temperature").first.fill("0")
    press(page, "Run")
    assert " Paris" in tokens_of(page)

    page.get_by_role("option", name="Paris").click()
    expect(page.locator("tr.taken th")).to_have_text("␣Paris")
    press(page, "Ban ␣Paris")
    assert " Paris" not in tokens_of(page)
    assert "".join(tokens_of(page)).startswith("The capital of France is")
    expect(page.get_by_label("Bias of ␣Paris", exact=True)).to_have_value("-100")

    page.get_by_label("Remove the bias").click()
    press(page, "Redo")
    assert " Paris" in tokens_of(page)


def test_the_bars_are_the_servers_raw_and_processed_odds(page, http):
    page.get_by_label("Complete").check()
    page.get_by_label("Text to continue").fill("The capital of France is")
    page.get_by_label("top_k").fill("3")
    page.get_by_label("top_p").fill("")
    press(page, "Run")
    page.locator(".token").first.click()

    rows = page.locator("#alternatives tbody tr")
    expect(rows).to_have_count(8)
    expect(page.locator("#alternatives .cut")).to_have_count(5)
    expect(page.locator("#token-facts")).to_contain_text("3 tokens kept")
    body = {"prompt": "The capital of France is", "max_tokens": 1, "logprobs": 3, "temperature": 0.8, "top_k": 3}
    for column, mode in enumerate(["raw_logprobs", "processed_logprobs"]):
        [choice] = http.post("/v1/completions", json=body | {"logprobs_mode": mode}).json()["choices"]
        expected = sorted(map(math.exp, choice["logprobs"]["top_logprobs"][0].values()), reverse=True)
        assert [figures_of(rows.nth(at))[column] for at in range(3)] == pytest.approx(expected, abs=6e-4)


def test_it_continues_from_an_alternative_by_keyboard(page):
    box_of(page, "Message").press("Enter")
    expect(page.locator("#status")).to_contain_text("10 out")
    before = tokens_of(page)
    page.get_by_role("button", name="Copy as Python").focus()
    for key in ("Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("tr.taken th")).to_have_text(before[2].replace(" ", "␣"))

    other = page.locator("#alternatives tbody tr:not(.taken)").first
    spelling = other.locator("th").text_content().replace("␣", " ")
    other.get_by_role("button", name="Continue").press("Enter")
    expect(page.locator(".token.picked")).to_be_focused()
    assert tokens_of(page)[:3] == [*before[:2], spelling]
    assert len(tokens_of(page)) == 13


@pytest.mark.parametrize(("tab", "box"), [("Chat", "Message"), ("Complete", "Text to continue")])
def test_markup_stays_text(page, tab, box):
    page.get_by_label(tab, exact=True).check()
    box_of(page, box).fill(MARKUP)
    page.get_by_label("max_tokens").fill("60")
    page.get_by_label("force_text").check()
    box_of(page, "text").fill(MARKUP)
    press(page, "Run")
    expect(page.locator(".said")).to_have_text(MARKUP)
    assert "".join(tokens_of(page)).startswith(MARKUP)
    page.locator(".token").first.click()
    expect(page.locator("tr.taken th")).to_have_text("<")
    assert page.locator("main img, main b").count() == 0
    assert page.title() == "trueodds playground"


def test_labels_are_scored(page):
    page.get_by_label("Score labels").check()
    box_of(page, "Context").fill("The capital of France is")
    page.get_by_label("Labels, one a line").fill("<b>Rome</b>\nParis")
    press(page, "Run")
    assert page.locator("#scores tbody th").all_text_contents() == ["␣Paris", "␣<b>Rome</b>"]
    assert figures_of(page.locator("#scores .bar").first) > [0.99]


def test_a_refusal_is_shown_and_the_message_is_kept(page):
    page.get_by_label("top_p").fill("3")
    box_of(page, "Message").fill("Hello")
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("top_p")
    expect(box_of(page, "Message")).to_have_value("Hello")
    expect(page.locator(".turn")).to_have_count(0)


@pytest.mark.parametrize(("button", "runner"), [("Copy as curl", "sh"), ("Copy as Python", sys.executable)])
def test_a_copied_request_gives_the_same_reply(page, button, runner):
    box_of(page, "Message").fill(MARKUP)
    page.get_by_label("top_k").fill("5")
    page.get_by_label("min_tokens").fill("10")
    press(page, "Run")
    page.get_by_role("button", name=button).click()
    expect(page.locator("#snippet")).to_be_visible()
    printed = subprocess.check_output([runner, "-c", page.locator("#snippet").text_content()], timeout=300)
    [choice] = json.loads(printed).get("choices", [json.loads(printed)])
    assert choice["message"]["content"] == "".join(tokens_of(page))


def test_a_narrow_dark_screen_needs_no_sideways_scroll(page):
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    press(page, "Run")
    page.locator(".token").first.click()
    expect(page.locator("tr.taken")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_it_asks_for_the_key_and_never_copies_it(open_page, keyed):
    page = open_page(keyed.url)
    for key, note in (("wrong", "memory only"), (KEY, "refused")):
        expect(page.locator("#key-note")).to_contain_text(note)
        box_of(page, "Key").fill(key)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text("tiny")
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.locator("#snippet")).to_have_text(re.compile(r"Bearer \$TRUEODDS_API_KEY"))
    assert KEY not in page.locator("#snippet").text_content()
