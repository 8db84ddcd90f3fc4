"""The page and /docs on a tiny server that has a key and an adapter, and no chat template."""

import re

import pytest
from playwright.sync_api import expect

from tests.adapters import write_adapter
from tests.server.http.guarded import KEY
from tests.server.http.playground.using import (
    PLAIN_HOST,
    both_screens,
    box_of,
    button,
    choose,
    copied,
    press,
    ready,
    reply_of,
    run_curl,
    sent_by,
    stored,
)
from tests.server.process import serve
from tests.tiny import write_checkpoint


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    root = tmp_path_factory.mktemp("guarded")
    model = write_checkpoint(root / "model", tokenizer=True, chat_template=None)
    write_adapter(root / "poet", model)
    flags = ["--api-key", KEY, "--weights-dir", root, "--lora-modules", f"poet={root / 'poet'}"]
    with serve(root, model, "--served-model-name", "tiny", *flags) as running:
        yield running


def give_key(page, key=KEY):
    box_of(page, "Key").fill(key)
    page.keyboard.press("Enter")
    return page


@both_screens
def test_it_asks_for_the_key_again_and_neither_stores_nor_copies_it(open_page, guarded):
    page = open_page(guarded.url)
    posted = []
    page.on("request", lambda request: request.post_data and posted.append(request.post_data_json))
    box_of(page, "Key").press("Escape")
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")

    page.get_by_label("Complete").check()
    page.get_by_label("max_tokens").fill("4")
    button(page, "Run").click()
    expect(page.locator("#key-dialog")).to_be_visible()
    assert posted == []
    give_key(page, "wrong")
    expect(page.locator("#key-note")).to_contain_text("refused")
    give_key(page)
    expect(page.locator("#status")).to_contain_text("4 out")
    assert [body["model"] for body in posted if "stream" in body] == ["tiny"]

    snippet = copied(page, "curl")
    assert "Bearer $TRUEODDS_API_KEY" in snippet
    page.reload()
    expect(page.locator("#key-dialog")).to_be_visible()
    assert "Once upon" in stored(page)
    assert KEY not in snippet + stored(page)


@both_screens
def test_copy_works_over_plain_http(open_page, guarded):
    page = ready(give_key(open_page(f"http://{PLAIN_HOST}:{guarded.port}")))
    assert page.evaluate("navigator.clipboard") is None
    page.get_by_label("Complete").check()
    for language in ("curl", "Python"):
        snippet = copied(page, language)
        assert PLAIN_HOST in snippet
        box_of(page, "Text to continue").fill("")
        page.keyboard.press("ControlOrMeta+v")
        expect(box_of(page, "Text to continue")).to_have_value(snippet)


def test_a_model_without_a_chat_template_says_so(open_page, guarded):
    page = give_key(open_page(guarded.url))
    expect(page.get_by_role("alert")).to_contain_text(re.compile("no chat template.*Use Complete"))
    expect(button(page, "Run")).to_be_disabled()
    page.get_by_label("Complete").check()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(button(page, "Run")).to_be_enabled()


def test_an_adapter_is_offered_and_is_not_steered_once_it_is_gone(open_page, guarded, monkeypatch):
    monkeypatch.setenv("TRUEODDS_API_KEY", KEY)
    page = ready(give_key(open_page(guarded.url)))
    page.get_by_label("Complete").check()
    page.get_by_label("max_tokens").fill("8")
    press(page, "Run")
    base = reply_of(page)
    expect(page.locator("#adapter option")).to_have_text(["none", "poet"])
    page.get_by_label("Adapter").select_option("poet")
    press(page, "Redo")
    assert base != reply_of(page) == run_curl(copied(page, "curl"))["choices"][0]["text"]
    with page.expect_request("**/v1/logprobs") as raw:
        choose(page, 0)
    assert raw.value.post_data_json["model"] == "poet"

    with guarded.client(KEY) as client:
        client.post("/v1/unload_lora_adapter", json={"lora_name": "poet"}).raise_for_status()
    press(page, "Redo")
    expect(page.get_by_label("Adapter")).to_have_accessible_description(re.compile("'poet' does not exist"))
    page.locator(".token").nth(1).click()
    expect(page.locator("#alternatives")).to_contain_text("“poet”, which is not loaded")
    page.get_by_label("Adapter").select_option("none")
    assert sent_by(page, lambda: press(page, "Redo"))["model"] == "tiny"
    assert reply_of(page) == base


@both_screens
def test_the_docs_need_no_internet_and_can_try_a_route_with_the_key(open_page, guarded):
    page = open_page(guarded.url, "/docs")
    page.locator("button.authorize").click()
    page.locator(".modal-ux input").fill(KEY)
    page.locator(".modal-ux button.authorize").click()
    page.locator(".modal-ux .btn-done").click()
    page.locator("[data-path='/v1/models']").click()
    page.locator(".try-out__btn").click()
    page.locator("button.execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"id": "tiny"')
