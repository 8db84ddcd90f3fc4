"""A tokenizer that appends an end token to every text."""

import pytest
from tokenizers import processors

from tests.server.api.scoring.conftest import post, serving
from tests.server.text.pieces import BOS, EOS, PIECES, sentencepiece
from tests.tiny import write_checkpoint
from trueodds.engine import Engine, EngineConfig

OPEN = [BOS, PIECES.index("▁a"), PIECES.index("▁cat")]
CHAT = {"messages": [{"role": "user", "content": "a cat"}], "add_special_tokens": True}


@pytest.fixture(scope="module")
def closing(tmp_path_factory):
    folder, tokenizer = write_checkpoint(tmp_path_factory.mktemp("closing")), sentencepiece(template="a cat")
    frame = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)])
    tokenizer.backend_tokenizer.post_processor = frame
    tokenizer.save_pretrained(folder)
    with serving(Engine(EngineConfig(str(folder), device="cpu", threads=1, kv_cache_memory=2**20))) as client:
        yield client


@pytest.mark.parametrize("context", [{"prompt": "a cat"}, CHAT])
def test_continuations_follow_the_text_and_not_its_end(closing, context):
    scored, expected = (post(closing, "/v1/logprobs", **it, continuations=[" a"]) for it in (context, {"prompt": OPEN}))
    assert scored["data"] == expected["data"]


def test_so_does_a_reply(closing):
    asked = {"max_tokens": 1, "return_token_ids": True}
    assert post(closing, "/v1/completions", prompt="a cat", **asked)["choices"][0]["prompt_token_ids"] == OPEN
    assert post(closing, "/v1/chat/completions", **CHAT, **asked)["prompt_token_ids"] == OPEN


def test_a_text_that_nothing_follows_keeps_its_end(closing):
    assert post(closing, "/tokenize", prompt="a cat")["tokens"] == [*OPEN, EOS]
    echoed = {"prompt": "a cat", "echo": True, "logprobs": 0, "temperature": 0, "logit_bias": {str(OPEN[1]): 100}}
    for max_tokens, last in ((0, "</s>"), (1, " a")):
        odds = post(closing, "/v1/completions", **echoed, max_tokens=max_tokens)["choices"][0]["logprobs"]
        assert (odds["tokens"], odds["text_offset"]) == (["<s>", " a", " cat", last], [0, 0, 1, 5])
