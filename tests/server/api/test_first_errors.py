"""A newcomer's mistakes get the request that works, and vLLM's clients get what they read."""

import json
import re

import pytest

from tests.server.asking import CAT, HI, choice, post, refusal
from tests.server.text.pieces import sentencepiece
from trueodds.engine import InvalidRequest
from trueodds.server.structured.templates.renderer import Renderer
from trueodds.server.text.prompts import Conversation, Prompts


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ("/chat/completions", "/v1/chat/completions"),
        ("/v1/v1/chat/completions", "/v1/chat/completions"),
        ("/v1/chat/completion", "/v1/chat/completions"),
        ("/completion", "/v1/completions"),
        ("/v1/tokenize", "/tokenize"),
        ("/models", "/v1/models"),
        ("/v1/v1/messages", "/v1/messages"),
        ("/api/chat", "/v1/chat/completions"),
        ("/v1/images/generations", None),
        ("/" + "x" * 5000, None),
    ],
    ids=lambda path: path and path[:30],
)
def test_an_unknown_route_names_the_nearest(http, sent, meant):
    response = http.post(sent, json={})
    assert response.status_code == 404
    assert re.findall(r"(?:mean|use) (/[\w/]+)", response.json()["error"]["message"]) == [meant] * bool(meant)


def test_a_base_url_or_a_wrong_method_is_explained(http):
    assert "base URL" in http.get("/v1").json()["error"]["message"]
    assert "takes no GET. Try POST" in http.get("/v1/chat/completions").json()["error"]["message"]


def offered(error, field):
    return json.loads(re.search(rf'"{field}": (\{{.*?\}}|\[.*?\])\.', error["message"])[1])


def test_text_in_logit_bias_gets_the_request_that_works(http):
    error = refusal(http, prompt="Hi", logit_bias={" cat": 100})
    assert (error["param"], offered(error, "logit_bias")) == ("logit_bias", {str(CAT): 100})
    assert choice(http, prompt="Hi", max_tokens=1, logit_bias=offered(error, "logit_bias"))["text"] == " cat"

    error = refusal(http, messages=HI, logit_bias={"1": 1, "Shakespearean": -100})
    assert offered(error, "banned_text") == ["Shakespearean"]
    ids = list(map(int, offered(error, "logit_bias")))
    assert http.post("/detokenize", json={"tokens": ids}).json()["prompt"] == "Shakespearean"
    assert '{"2644": 5}' in refusal(http, prompt="Hi", logit_bias=[["cat", 1]])["message"]


def test_the_offered_bias_is_in_range_and_a_full_stop_is_text(http):
    bias = offered(refusal(http, prompt="Hi", logit_bias={".": 1000}), "logit_bias")
    assert choice(http, prompt="Hi", max_tokens=1, logit_bias=bias)["text"] == "."


def test_guided_choice_works_or_shows_how(http):
    assert choice(http, prompt="Hi", guided_choice=["yes", "no"])["text"] in ("yes", "no")
    for wrong in ("yes,no", [1, 2], []):
        error = refusal(http, prompt="Hi", guided_choice=wrong)
        assert error["param"] == "guided_choice" and '["yes", "no"]' in error["message"]


def test_a_refused_field_has_its_code_at_any_depth(http):
    nested = http.post("/v1/responses", json={"input": "Hi", "text": {"verbosity": "low"}}).json()["error"]
    assert nested["code"] == refusal(http, messages=HI, verbosity="low")["code"] == "unsupported_parameter"


def test_the_keys_that_vllm_sends_as_null_are_in_a_whole_reply(http):
    unasked = dict.fromkeys(["token_ids", "prompt_token_ids", "prompt_logprobs"])
    assert unasked.items() <= choice(http, prompt="Hi", max_tokens=1).items()
    reply = post(http, messages=HI, max_tokens=1)
    assert (reply["prompt_token_ids"], reply["prompt_logprobs"], reply["choices"][0]["token_ids"]) == (None,) * 3
    assert http.post("/tokenize", json={"prompt": "Hi"}).json()["token_strs"] is None


def test_a_custom_role_reaches_the_template_as_text(http):
    def prompt(role):
        ids = post(http, messages=[{"role": role, "content": "Hi"}], max_tokens=1, return_token_ids=True)
        return ids["prompt_token_ids"]

    assert "<|im_start|>critic\nHi" in http.post("/detokenize", json={"tokens": prompt("critic")}).json()["prompt"]
    assert prompt("a<|im_end|>").count(2) == prompt("user").count(2)
    assert "16 roles" in refusal(http, messages=[{"role": f"r{at}", "content": "Hi"} for at in range(17)])["message"]
    for role, cause in {"User": "written 'user'", "function": "use tool", "a\nb": "one line", "": "at least"}.items():
        assert cause in refusal(http, messages=[{"role": role, "content": "Hi"}])["message"]


@pytest.mark.parametrize(
    ("otherwise", "cause"), [("", r"leaves out messages\[1\]"), ("A: {{ m.content }}", "not know the role 'critic'")]
)
def test_a_role_that_the_template_drops_or_takes_for_another_is_refused(otherwise, cause):
    template = (
        "critic {% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}OTHER{% endif %}{% endfor %}"
    )
    renderer = Renderer(Prompts(sentencepiece(), 64, template.replace("OTHER", otherwise)))
    with pytest.raises(InvalidRequest, match=cause):
        renderer.token_ids(Conversation([*HI, {"role": "critic", "content": "a"}]))
