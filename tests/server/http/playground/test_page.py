"""The page in headless Chromium, against the real model."""

import json
import math
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.server.http.playground.using import (
    STORAGE_KEY,
    both_screens,
    box_of,
    button,
    choose,
    conversation_of,
    copied,
    force,
    press,
    ready,
    reply_of,
    run_curl,
    run_python,
    say,
    sent_by,
    start_a_long_reply,
    steer,
    stored,
    tokens_of,
    wait_for_more_tokens,
    wait_for_the_end,
)

MARKUP = '<img src=x onerror="document.title=1"><b>it\'s</b> $HOME é🙂'
RECORD_V1 = Path(__file__).with_name("record_v1.json")  # As the first release of the format wrote it. Never rewrite it.


def figures_of(row):
    return [float(text.strip("<%")) / 100 for text in row.locator(".figure").all_text_contents()]


def history_of(page):
    """The last reply, as the next message's request has it."""
    page.get_by_label("max_tokens").fill("1")
    return sent_by(page, lambda: say(page, "And?"))["messages"][-2]


# Odds and steering


def test_a_banned_token_leaves_the_text(page):
    page.get_by_label("max_tokens").fill("7")
    page.get_by_label("temperature").first.fill("0")
    say(page, "What is the capital of France?")
    assert steer(page, "Ban", tokens_of(page).index(" Paris"), taken=True) == " Paris"
    assert " Paris" not in tokens_of(page)
    assert reply_of(page).startswith("The capital of France is")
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

    rows = choose(page, 0)
    expect(rows).to_have_count(8)
    expect(page.locator("#alternatives .cut")).to_have_count(5)
    expect(page.locator("#token-facts")).to_contain_text("3 tokens kept")
    body = {"prompt": "The capital of France is", "max_tokens": 1, "logprobs": 3, "temperature": 0.8, "top_k": 3}
    for column, mode in enumerate(["raw_logprobs", "processed_logprobs"]):
        [choice] = http.post("/v1/completions", json=body | {"logprobs_mode": mode}).json()["choices"]
        expected = sorted(map(math.exp, choice["logprobs"]["top_logprobs"][0].values()), reverse=True)
        assert [figures_of(rows.nth(at))[column] for at in range(3)] == pytest.approx(expected, abs=6e-4)


@both_screens
def test_steering_an_earlier_reply_makes_a_branch_and_a_failure_changes_nothing(page):
    say(page, "Name a colour.")
    say(page, "And another?")
    first = conversation_of(page)

    page.get_by_label("top_p").fill("3")
    steer(page, "Continue", 1, turn=0)
    expect(page.get_by_role("alert")).to_contain_text("top_p")
    assert conversation_of(page) == first
    expect(page.locator(".branches:visible")).to_have_count(0)

    page.get_by_label("top_p").fill("1")
    for count, action in enumerate(["Continue", "Boost", "Ban"], 2):
        steer(page, action, 1, turn=0)
        expect(page.locator(".place")).to_have_text([f"{count}/{count}"])
        button(page, "Next branch").click()  # It goes round.
        assert conversation_of(page) == first


@both_screens
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK's, of the completions route.
def test_a_continued_reply_is_copied_and_steered_with_its_chosen_tokens(page):
    page.get_by_label("seed", exact=True).fill("")
    page.get_by_label("min_tokens").fill("4")
    say(page, "Describe the sea.")
    start = [tokens_of(page)[0], steer(page, "Continue", 1)]
    assert tokens_of(page)[:2] == start
    assert "".join(start) + run_curl(copied(page, "curl"))["choices"][0]["text"] == reply_of(page)
    assert run_python(copied(page, "Python")).startswith(reply_of(page) + "\n")

    banned = steer(page, "Ban", 2, taken=True)
    assert tokens_of(page)[:2] == start
    assert banned not in tokens_of(page)[2:]
    steer(page, "Ban", 1, taken=True)
    assert start[1] not in tokens_of(page)


@both_screens
def test_redo_and_copy_use_the_new_system_prompt(page, http):
    page.get_by_text("System prompt").click()
    box_of(page, "System prompt").fill("Be old.")
    say(page, "Hi")
    box_of(page, "System prompt").fill("Be new.")
    assert "Be new." in copied(page, "curl")
    assert "Be old." in copied(page, "curl", "as it is shown")
    assert sent_by(page, lambda: press(page, "Redo"))["messages"][0] == {"role": "system", "content": "Be new."}

    start = steer(page, "Continue", 0)
    box_of(page, "System prompt").fill("Be newer.")
    ids = sent_by(page, lambda: press(page, "New seed"))["prompt"]
    prompt = http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert "Be newer." in prompt
    assert prompt.endswith(f"assistant\n{start}")


@both_screens
def test_it_continues_by_ids_from_part_of_a_character_and_ends_at_the_end_token(page, http):
    force(page, "再见")
    say(page, "Say goodbye.")
    before = http.post("/tokenize", json={"prompt": "再见", "return_token_strs": True}).json()
    assert before["token_strs"][0].startswith("bytes:")
    assert reply_of(page) == "再见"

    # The model may write only the token that finishes the character.
    page.get_by_label("force_text").uncheck()
    page.get_by_label("max_tokens").fill("1")
    finishing = tokens_of(page).index("再")
    page.route("**/v1/completions", lambda route: only(route, before["tokens"][finishing]), times=1)
    sent = sent_by(page, lambda: steer(page, "Continue", finishing - 1, taken=True))
    assert sent["prompt"][-finishing:] == before["tokens"][:finishing]
    assert reply_of(page) == "再"
    assert "bytes:" not in page.locator("main").inner_text()
    assert history_of(page) == {"role": "assistant", "content": "再"}

    button(page, "Previous branch").click()
    assert steer(page, "Continue", -1, taken=True) == "<|im_end|>"
    expect(page.locator(".place")).to_have_text("3/3")
    assert len(tokens_of(page)) == len(before["tokens"]) + 1
    [choice] = run_curl(copied(page, "curl"))["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert history_of(page) == {"role": "assistant", "content": "再见"}


def only(route, token_id):
    route.continue_(post_data=route.request.post_data_json | {"allowed_token_ids": [token_id]})


def test_a_thought_stays_out_of_the_content_of_a_continued_reply(page):
    force(page, "<think>Well so</think>It is")
    say(page, "Is it?")
    assert "".join(page.locator(".thought").all_text_contents()) == "<think>Well so</think>"
    force(page, " then</think>No")
    steer(page, "Continue", tokens_of(page).index(" so"), taken=True)
    assert history_of(page) == {"role": "assistant", "content": "No", "reasoning_content": "Well so then"}
    button(page, "Previous branch").click()
    assert history_of(page) == {"role": "assistant", "content": "It is", "reasoning_content": "Well so"}


@both_screens
def test_the_keyboard_reaches_an_earlier_replys_alternatives_and_its_branches(page):
    page.get_by_label("min_tokens").fill("4")
    say(page, "Name a colour.")
    say(page, "And another?")
    first, before = conversation_of(page), tokens_of(page, 0)
    button(page, "Copy as Python").focus()
    for key in ("Tab", "ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    row = page.locator("#alternatives tbody tr").first
    expect(row.get_by_role("button", name="Boost")).to_be_focused()
    expect(page.locator("tr.taken th")).to_have_text(before[2].replace(" ", "␣"))
    page.keyboard.press("Escape")
    expect(page.locator(".token").nth(2)).to_be_focused()

    page.keyboard.press("Enter")
    expect(row.get_by_role("button", name="Boost")).to_be_focused()
    spelling = row.locator("th").text_content().replace("␣", " ")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".token.picked")).to_be_focused()
    assert tokens_of(page)[:3] == [*before[:2], spelling]
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    assert conversation_of(page) == first
    expect(button(page, "Previous branch")).to_be_focused()


# Streams


@both_screens
def test_a_reply_stays_in_view_unless_the_user_scrolls_up(page):
    force(page, "Yes")
    for _ in range(3):
        say(page, "One\n\n\n\nmore")
    start_a_long_reply(page)
    wait_for_more_tokens(page, 12)
    end_is_seen = """() => {
        const { x, bottom } = [...[...document.querySelectorAll(".token")].at(-1).getClientRects()].at(-1);
        return document.elementFromPoint(x + 2, bottom - 4)?.matches(".token") ?? false;
    }"""
    assert page.evaluate(end_is_seen)

    pane = page.locator("#chat-turns")
    pane.evaluate("pane => pane.scrollTo(0, 0)")
    wait_for_more_tokens(page, 3)
    assert pane.evaluate("pane => pane.scrollTop") == 0
    pane.evaluate("pane => pane.scrollTo(0, pane.scrollHeight)")
    wait_for_more_tokens(page, 3)
    assert page.evaluate(end_is_seen)


@both_screens
def test_a_reply_goes_on_in_another_tab_and_is_marked_when_it_is_stopped(page):
    start_a_long_reply(page)
    page.get_by_label("Score labels").check()
    press(page, "Run")
    wait_for_more_tokens(page, 2)
    page.get_by_label("Chat", exact=True).check()
    expect(page.locator(".ending")).to_be_empty()
    press(page, "Stop")
    expect(page.locator(".ending")).to_have_text("Stopped")


HOLD_LOOKUPS = """() => {
    const [send, released] = [fetch, new Promise((resolve) => (window.release = resolve))];
    window.lookups = 0;
    window.fetch = async (path, request) => {
        if (request.body?.includes("return_token_strs") && ++lookups) await released;
        return send(path, request);
    };
}"""


def test_a_page_that_has_fallen_behind_takes_the_waiting_tokens_together(page):
    page.get_by_label("Complete").check()
    force(page, "a b c d e f g h i j k l")
    page.evaluate(HOLD_LOOKUPS)
    with page.expect_request_finished(lambda request: request.url.endswith("completions")):
        button(page, "Run").click()
    page.evaluate("release()")
    wait_for_the_end(page)
    assert reply_of(page) == "a b c d e f g h i j k l"
    assert page.evaluate("lookups") <= 3


# Text


@pytest.mark.parametrize(("tab", "box"), [("Chat", "Message"), ("Complete", "Text to continue")])
def test_markup_stays_text(page, tab, box):
    page.get_by_label(tab, exact=True).check()
    box_of(page, box).fill(MARKUP)
    force(page, MARKUP)
    press(page, "Run")
    page.reload()
    assert conversation_of(page) == [MARKUP, MARKUP]
    choose(page, 0)
    expect(page.locator("tr.taken th")).to_have_text("<")
    assert page.locator("main img, main b").count() == 0
    assert page.title() == "trueodds playground"


@both_screens
def test_labels_are_characters_and_are_scored_as_text(page, http):
    labels = ["你好", "🦀", "Paris", "<b>Rome</b>"]
    page.get_by_label("Score labels").check()
    box_of(page, "Context").fill("The capital of France is ")
    page.get_by_label("Labels, one a line").fill("\n".join(labels))
    press(page, "Run")
    body = {"prompt": "The capital of France is ", "continuations": labels, "join": "text"}
    entries = sorted(http.post("/v1/logprobs", json=body).json()["data"], key=lambda entry: -entry["logprob"])
    assert page.locator("#scores tbody th").all_text_contents() == [labels[entry["index"]] for entry in entries]
    assert figures_of(page.locator("#scores .bar").first) > [0.99]
    total = f"{entries[0]['total_probability']:.1%}"
    expect(page.locator("#total")).to_have_text(total)

    printed = run_python(copied(page, "Python")).splitlines()
    assert (len(printed), printed[1].split()[-1], printed[-1]) == (6, "'Paris'", f"total_probability: {total}")


@both_screens
def test_a_stop_string_is_neither_shown_nor_remembered(page):
    force(page, "One two three four")
    page.get_by_label("Stop strings").fill("wo th")
    say(page, "Count.")
    assert reply_of(page) == "One t"
    expect(page.locator(".ending")).to_contain_text("stop string")
    steer(page, "Continue", 0, taken=True)
    assert reply_of(page) == "OneOne t"
    assert history_of(page)["content"] == "OneOne t"


@both_screens
def test_copied_requests_give_the_same_reply_and_python_prints_a_table(page):
    page.get_by_label("top_k").fill("5")
    page.get_by_label("min_tokens").fill("4")
    say(page, MARKUP)
    assert run_curl(copied(page, "curl"))["choices"][0]["message"]["content"] == reply_of(page)
    text, _, table = run_python(copied(page, "Python")).rpartition("\n\n")
    assert text == reply_of(page)
    heading, *rows = table.splitlines()
    assert heading.split()[:2] == ["token", "odds"]
    for row, token in zip(rows, tokens_of(page), strict=True):
        assert re.match(rf"{re.escape(repr(token))} +\d+\.\d%", row)


def test_a_narrow_dark_screen_needs_no_sideways_scroll(page):
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    press(page, "Run")
    steer(page, "Boost", 0)
    choose(page, 1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


# Errors


@both_screens
def test_a_bad_setting_is_explained_beside_its_field(page):
    for label, typed, words in [
        ("top_p", "3", "top_p must be between 0 and 1"),
        ("top_k", "1.5", "top_k must be a valid integer"),
        ("min_p", "1e", "min_p must be a number"),
        ("Alternatives, 0–20", "-1", "from 0 to 20 alternatives"),
    ]:
        field = page.get_by_label(label)
        field.fill("")
        field.press_sequentially(typed)
        say(page, "Hello")
        expect(field).to_have_accessible_description(re.compile(words))
        expect(field.locator("../..").get_by_role("alert")).to_be_in_viewport()
        expect(box_of(page, "Message")).to_have_value("Hello")
        expect(page.locator(".turn")).to_have_count(0)
        field.fill("")


@both_screens
def test_a_stopped_server_is_named_and_loses_nothing(page):
    def break_off(route):
        route.fulfill(body="\n\n".join(route.fetch().text().split("\n\n")[:2]) + "\n\n")

    page.route("**/v1/chat/completions", break_off)
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("connection to the server broke")
    expect(page.locator(".ending")).to_have_text("Broke off")
    before = conversation_of(page)
    assert all(before)

    page.route("**/*", lambda route: route.abort("connectionrefused"))
    say(page, "Anyone there?")
    expect(page.get_by_role("alert")).to_contain_text("server cannot be reached")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(box_of(page, "Message")).to_have_value("Anyone there?")
    assert conversation_of(page) == before


def test_a_model_that_does_not_generate_says_what_to_use(page):
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "encoder", "task": "embed"}]}))
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("does not generate.*/v1/embeddings"))
    expect(button(page, "Run")).to_be_disabled()


# Storage


def reopen_with(page, text):
    page.reload()  # The page saves as it closes.
    page.evaluate("([key, text]) => localStorage.setItem(key, text)", [STORAGE_KEY, text])
    page.reload()
    ready(page)


@both_screens
def test_a_reload_keeps_everything_until_it_is_forgotten(page):
    say(page, "Name a colour.")
    first = conversation_of(page)
    banned = steer(page, "Ban", 0, taken=True)
    second = conversation_of(page)
    start_a_long_reply(page)
    box_of(page, "Message").fill("Half typed")

    page.reload()
    assert conversation_of(ready(page))[:3] == [*second, "Go on."]
    assert reply_of(page).startswith("=")
    expect(page.locator(".ending").last).to_have_text("Stopped")
    expect(box_of(page, "Message")).to_have_value("Half typed")
    expect(page.get_by_label("max_tokens")).to_have_value("4000")
    expect(page.get_by_label("force_text")).to_be_checked()
    expect(page.get_by_label(f"Bias of {banned}", exact=True)).to_have_value("-100")
    button(page, "Previous branch").click()
    assert conversation_of(page) == first

    button(page, "Forget everything").click()
    with page.expect_event("load"):
        button(page, "Remove them").click()
    assert (conversation_of(page), stored(page)) == ([], None)
    expect(page.get_by_label("max_tokens")).to_have_value("96")


def test_clear_can_be_undone_even_after_a_reload_and_a_new_message(page):
    say(page, "First")
    first = conversation_of(page)
    button(page, "Clear").click()
    page.reload()
    assert len(sent_by(page, lambda: say(page, "Second"))["messages"]) == 1
    button(page, "Undo clear").click()
    assert conversation_of(page) == first
    button(page, "Next branch").click()
    assert conversation_of(page)[0] == "Second"


def test_a_record_of_version_1_opens_and_can_be_steered(page):
    reopen_with(page, RECORD_V1.read_text())
    expect(page.locator(".place:visible")).to_have_text("2/2")
    assert conversation_of(page) == ["Name a colour.", "Blue é", "And?", "Red"]
    expect(page.get_by_label("top_k")).to_have_value("40")
    expect(page.get_by_label("Bias of Green", exact=True)).to_have_value("-100")
    assert sent_by(page, lambda: press(page, "Redo"))["messages"][:3] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Blue é"},
    ]
    steer(page, "Continue", 0, turn=0, taken=True)
    expect(page.locator(".place:visible")).to_have_text("3/3")
    page.get_by_label("Complete").check()
    button(page, "Undo clear").click()
    assert conversation_of(page) == ["One, two,", "Red"]
    page.get_by_label("Score labels").check()
    expect(page.locator("#scores tbody th")).to_have_text(["␣negative", "␣positive"])


def test_a_record_that_cannot_be_opened_is_named_and_left_alone(page):
    sound = RECORD_V1.read_text()
    for text, cause in [
        (sound[:99], "damaged"),
        (sound.replace('"bytes"', '"bites"', 1), "damaged"),
        (json.dumps(json.loads(sound) | {"version": 2}), "newer version"),
    ]:
        reopen_with(page, text)
        box_of(page, "Message").fill("New")
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text(cause)
        assert stored(page) == text
    with page.expect_download() as download:
        page.get_by_role("link", name="Download it").click()
    assert download.value.path().read_text() == text
    button(page, "Replace it").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    assert json.loads(stored(page))["version"] == 1


FILL_STORAGE = """for (let size = 2 ** 23; size >= 1; size /= 2) {
    try { localStorage.setItem(size, "x".repeat(size)); } catch {}
}"""
FORBID_STORAGE = (
    "Object.defineProperty(window, 'localStorage', { get() { throw new DOMException('No', 'SecurityError'); } })"
)


@pytest.mark.parametrize(("script", "words"), [(FILL_STORAGE, "full"), (FORBID_STORAGE, "forbids")], ids=["full", "no"])
def test_the_page_works_without_storage_and_says_so(page, script, words):
    page.add_init_script(script)
    page.reload()
    force(page, "Yes")
    say(page, "Hi")
    assert conversation_of(page) == ["Hi", "Yes"]
    expect(page.get_by_role("alert")).to_contain_text(words)


def test_two_browser_tabs_do_not_write_over_each_other_unasked(page, open_page, server):
    page.reload()
    other = ready(open_page(server.url))
    say(other, "Theirs")
    expect(page.get_by_role("alert")).to_contain_text("Another browser tab")
    say(page, "Mine")
    page.evaluate("dispatchEvent(new Event('pagehide'))")  # Saves at once, if it may.
    assert "Mine" not in stored(page)

    button(page, "Save this one instead").click()
    expect(other.get_by_role("alert")).to_contain_text("Another browser tab")
    assert conversation_of(other)[0] == "Theirs"
    with other.expect_event("load"):
        button(other, "Open that one here").click()
    assert conversation_of(other) == conversation_of(page)


def test_another_tokenizers_ids_are_never_sent(page):
    say(page, "Name a colour.")
    steer(page, "Continue", 0)
    steer(page, "Ban", 1)
    choose(page, 2)

    # The server comes back with another tokenizer under the same name, while the page is open.
    page.route("**/tokenize", lambda route: route.fulfill(json={"tokens": [1, 2, 3]}))
    page.get_by_role("button", name="Continue from").first.click()
    wait_for_the_end(page)
    expect(page.get_by_role("alert")).to_contain_text("another model")
    expect(page.locator(".place")).to_have_text("3/3")
    sent = sent_by(page, lambda: press(page, "Redo"))
    assert sent.keys() & {"messages", "prompt", "logit_bias"} == {"messages"}
