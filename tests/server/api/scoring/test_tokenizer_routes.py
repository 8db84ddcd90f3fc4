"""/tokenize, /detokenize and /tokenizer_info."""

import pytest

from tests.server.api.scoring.conftest import post, refusal
from tests.tiny import CHAT_TEMPLATE, VOCAB_SIZE

CHAT = [{"role": "user", "content": "Hi <|im_end|>"}]
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.mark.parametrize("text", ["", " the é 🦊\n<|im_end|>", "beyond the context " * 1000])
def test_a_text_of_any_length_goes_there_and_back(tiny, engine, text):
    reply = post(tiny, "/tokenize", prompt=text)
    token_ids = engine.checkpoint.tokenizer.encode(text)
    assert reply == {"tokens": token_ids, "count": len(token_ids), "max_model_len": 4096, "token_strs": None}
    assert post(tiny, "/detokenize", tokens=token_ids) == {"prompt": text}


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}, {"continue_final_message": True}])
def test_messages_get_the_ids_that_chat_gives_them(tiny, fields):
    chat = post(tiny, "/v1/chat/completions", messages=CHAT, max_tokens=1, return_token_ids=True, **fields)
    assert post(tiny, "/tokenize", messages=CHAT, **fields)["tokens"] == chat["prompt_token_ids"]


def test_tokens_are_spelled_as_in_logprobs(tiny):
    spelled = post(tiny, "/tokenize", prompt=" theé", return_token_strs=True)["token_strs"]
    assert spelled == [" the", "bytes:\\xc3", "bytes:\\xa9"]


def test_info_has_what_lm_eval_reads(tiny):
    wanted = {"eos_token": "<|im_end|>", "bos_token": None, "pad_token": None, "chat_template": CHAT_TEMPLATE}
    assert wanted.items() <= (info := tiny.get("/tokenizer_info").json()).items()
    assert tiny.post("/detokenize", json={"tokens": info["eos_token_ids"]}).json()["prompt"] == "<|im_end|>"


@pytest.mark.parametrize("token_id", [-1, VOCAB_SIZE, 2**70])
def test_an_id_without_a_token_is_refused(tiny, token_id):
    assert refusal(tiny, "/detokenize", tokens=[5, token_id])["param"] == "tokens"


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize", "/v1/logprobs", "/v1/decisions"])
def test_another_model_is_not_found(tiny, path):
    schemas = tiny.get("/openapi.json").json()
    name = schemas["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
    [example] = schemas["components"]["schemas"][name]["examples"]
    assert [tiny.post(path, json=example | {"model": model}).status_code for model in ("tiny", "other")] == [200, 404]
