"""Steering in unusual orders loses nothing, and shows no odds that are not true."""

from playwright.sync_api import expect

from tests.server.http.playground.using import (
    both_screens,
    box_of,
    button,
    choose,
    conversation_of,
    copied,
    press,
    say,
    sent_by,
    steer,
    stored,
    wait_for_the_end,
)

HOLD_REQUESTS = """() => {
    const [send, released] = [fetch, new Promise((resolve) => (window.release = resolve))];
    window.fetch = (...request) => released.then(() => send(...request));
}"""


def test_tokens_kept_under_a_new_system_prompt_show_no_old_odds(page):
    page.get_by_label("min_tokens").fill("4")
    say(page, "Name a colour.")
    steer(page, "Continue", 1)
    expect(choose(page, 0).locator(".processed").first).to_be_visible()
    page.get_by_text("System prompt").click()
    box_of(page, "System prompt").fill("Answer in French.")
    press(page, "Redo")
    rows = choose(page, 1)
    expect(rows.locator(".cut")).to_have_text(["not known"] * rows.count())
    expect(choose(page, 2).locator(".processed").first).to_be_visible()


def test_clearing_twice_loses_nothing(page):
    for said in ("First", "Second"):
        say(page, said)
        button(page, "Clear").click()
    button(page, "Undo clear").click()
    assert conversation_of(page)[0] == "Second"
    button(page, "Next branch").click()
    assert conversation_of(page)[0] == "First"


def test_a_reply_joins_the_history_that_was_shown_at_the_click(page):
    say(page, "Name a colour.")
    press(page, "New seed")
    say(page, "Why?")
    row = choose(page, 0).first
    page.evaluate(HOLD_REQUESTS)
    row.get_by_role("button", name="Continue").click()
    button(page, "Previous branch").click()
    page.evaluate("release()")
    wait_for_the_end(page)
    assert len(conversation_of(page)) == 2
    button(page, "Next branch").click()
    expect(page.locator(".place:visible")).to_have_text(["2/2", "2/2"])


def test_a_boost_keeps_a_random_seed_and_a_refused_one_leaves_no_bias(page):
    page.get_by_label("seed", exact=True).fill("")
    seed = sent_by(page, lambda: say(page, "Hi"))["seed"]
    page.get_by_label("top_p").fill("3")
    steer(page, "Boost", 0)
    expect(page.locator(".bias")).to_have_count(0)
    page.get_by_label("Alternatives, 0–20").fill("30")
    assert f'"seed": {seed}' in copied(page, "curl")
    page.get_by_label("Alternatives, 0–20").fill("2")
    page.get_by_label("top_p").fill("1")
    sent = sent_by(page, lambda: steer(page, "Boost", 0))
    assert (sent["seed"], list(sent["logit_bias"].values())) == (seed, [3])


@both_screens
def test_a_click_shows_the_alternatives_even_of_the_token_that_has_the_focus(page):
    for _ in range(3):
        say(page, "One\n\nmore")
    page.route("**/v1/logprobs", lambda route: route.abort("connectionrefused"))
    page.locator(".turn").last.locator(".token").first.click()
    expect(page.locator("#alternatives")).to_contain_text("cannot be reached")
    page.unroute("**/v1/logprobs")
    expect(choose(page, 0).first).to_be_in_viewport()


def test_a_glance_saves_nothing_and_leaving_unsaved_turns_asks(page):
    page.reload()
    before = stored(page)
    page.get_by_label("Complete").check()
    leaves = "dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    assert page.evaluate(leaves) and stored(page) == before
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error(); }; }")
    page.get_by_label("Text to continue").fill("Precious")
    assert not page.evaluate(leaves)
