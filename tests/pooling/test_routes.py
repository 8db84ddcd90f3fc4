"""The fields, the limits and the refusals of the routes that pool."""

import base64
import itertools

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.pooling.asking import TEXTS, assert_same, column, embed, logits, post, refusal, scores, serving
from tests.pooling.checkpoints import CLS, CONTEXT, SEP, add_modules, write
from trueodds.server.config import Limits
from trueodds.server.text.frames import Cut, Frame
from trueodds.server.text.prompts import Prompts

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
FULL = "cat " * (CONTEXT - 2)
PAIRS = {"query": "the cat", "documents": TEXTS}


def ids_of(client, text):
    return post(client, "/tokenize", prompt=text)["tokens"]


def test_usage_counts_every_token(embedder):
    usage = post(embedder, EMBED, input=TEXTS)["usage"]
    assert usage["prompt_tokens"] == usage["total_tokens"] == sum(len(ids_of(embedder, it)) for it in TEXTS)


def test_base64_is_little_endian_float32(embedder):
    [shown] = embed(embedder, "cat", encoding_format="base64")
    assert_same(np.frombuffer(base64.b64decode(shown), "<f4"), embed(embedder, "cat")[0])


def test_dimensions_cut_before_the_normalisation(embedder):
    raw = embed(embedder, normalize=False)
    assert not np.allclose(np.linalg.norm(raw, axis=1), 1)
    np.testing.assert_allclose(
        embed(embedder, dimensions=5), raw[:, :5] / np.linalg.norm(raw[:, :5], axis=1)[:, None], 1e-6
    )
    assert_same(embed(embedder, dimensions=64), embed(embedder))


def test_a_prompt_goes_before_the_text(embedder, reranker_folder):
    for fields, prompt in [({"prompt_name": "topic"}, "on "), ({"input_type": "search_document"}, "passage: ")]:
        assert_same(embed(embedder, "cat", **fields), embed(embedder, prompt + "cat"))
    with serving(reranker_folder, task="embed") as bare:
        told = bare.post(EMBED, json={"input": "cat", "input_type": "query"}).headers["x-trueodds-warning"]
        assert "states no prompts" in told


def test_ids_give_the_bits_of_their_text(embedder):
    ids = [ids_of(embedder, text) for text in TEXTS]
    assert_same(embed(embedder, ids), embed(embedder))
    assert_same(embed(embedder, ids[0]), embed(embedder, TEXTS[0]))
    assert_same(embed(embedder, [it[1:-1] for it in ids], add_special_tokens=True), embed(embedder))
    assert_same(
        embed(embedder, ids[0][1:-1], add_special_tokens=False), embed(embedder, TEXTS[0], add_special_tokens=False)
    )
    assert_same(embed(embedder, ids, truncate_prompt_tokens=4), embed(embedder, truncate_prompt_tokens=4))
    assert_same(embed(embedder, ""), embed(embedder, [CLS, SEP]))


def test_the_context_is_filled_to_its_last_token_and_cut_only_if_asked(embedder):
    assert post(embedder, EMBED, input=FULL)["usage"]["prompt_tokens"] == CONTEXT
    error = refusal(embedder, EMBED, input=["a", FULL, FULL + "mat"])
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")
    assert error["message"].startswith("input[2]: ") and "truncate_prompt_tokens" in error["message"]
    assert_same(embed(embedder, FULL + "mat " * 50_000, truncate_prompt_tokens=-1), embed(embedder, FULL))
    left = {"truncate_prompt_tokens": 4, "truncation_side": "left"}
    assert_same(embed(embedder, "cat " * 50_000 + "on mat", **left), embed(embedder, "on mat"))
    assert_same(embed(embedder, "cat" + " " * 100_000), embed(embedder, "cat"))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_pair_is_cut_as_its_tokenizer_would(reranker_folder, side):
    tokenizer = AutoTokenizer.from_pretrained(reranker_folder, truncation_side=side)
    frame, letters = Frame.probe(Prompts(tokenizer, CONTEXT), 2), ["a", "b", "c", "d", "e", "f", "g", "h"]
    for first, second, most in itertools.product(range(1, 9), range(1, 9), range(5, 13)):
        texts = " ".join(letters[:first]), " ".join(letters[-second:])
        own = tokenizer(*texts, truncation=True, max_length=most)
        found = frame.fill([tokenizer.encode(it, add_special_tokens=False) for it in texts], Cut(most, side == "left"))
        assert found == (own.input_ids, own.token_type_ids)


@pytest.mark.parametrize(
    ("body", "param", "said"),
    [
        ({}, "input", "either input or messages"),
        ({"input": []}, "input", "empty"),
        ({"input": ["a", []]}, "input", "input[1]: It is empty"),
        ({"input": ["a", 5]}, "input", "a list of token ids"),
        ({"input": [[CLS, 300, SEP]]}, "input", "input[0]: It has token id 300"),
        ({"input": [[CLS, -1, SEP]]}, "input", "token id -1"),
        ({"input": [[15, 16]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [CLS, SEP], "prompt_name": "query"}, "prompt_name", "only for text"),
        ({"input": "a", "prompt_name": "other"}, "prompt_name", "It has 'query', 'passage', 'topic'"),
        ({"input": "a", "prompt_name": "query", "input_type": "query"}, "input_type", "either"),
        ({"input": "a", "dimensions": 65}, "dimensions", "have 64"),
        ({"input": "a", "dimensions": 0}, "dimensions", "greater than or equal to 1"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "'float' or 'base64'"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "must be over 2"),
        ({"input": "a", "truncate_prompt_tokens": CONTEXT + 1}, "truncate_prompt_tokens", f"context is {CONTEXT}"),
        ({"input": "a", "truncate": True}, "truncate", "use truncate_prompt_tokens"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "float32"),
        ({"input": "a", "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs", "needs messages"),
        ({"input": "a", "stream": True}, "stream", "not supported"),
        ({"messages": [{"role": "user", "content": "a"}]}, "messages", "Use input"),
    ],
)
def test_what_cannot_be_embedded_is_refused_by_name(embedder, body, param, said):
    error = refusal(embedder, EMBED, **body)
    assert error["param"] == param and said in error["message"]


def test_rerank_orders_the_scores_of_score(reranker):
    own, reply = scores(reranker, PAIRS["query"]), post(reranker, RERANK, **PAIRS)
    assert reply["results"] == [
        {"index": at, "relevance_score": own[at], "document": {"text": TEXTS[at]}} for at in np.argsort(-own)
    ]
    objects = PAIRS | {"documents": [{"text": text} for text in TEXTS]}
    for path in ("/rerank", "/v2/rerank"):
        assert post(reranker, path, **objects, top_n=2)["results"] == reply["results"][:2]
    titled = reranker.post(RERANK, json={"query": "a", "documents": [{"text": "b", "title": "c"}]})
    assert titled.is_success and titled.headers["x-trueodds-ignored-fields"] == "title"
    tied = post(reranker, RERANK, query="a", documents=["b"] * 3, top_n=9, return_documents=False)["results"]
    assert [(it["index"], "document" in it) for it in tied] == [(0, False), (1, False), (2, False)]


def test_score_takes_a_query_for_each_document_under_any_of_vllm_s_names(reranker, embedder):
    for client in (reranker, embedder):
        each = [scores(client, query, text)[0] for query, text in zip(TEXTS[::-1], TEXTS, strict=True)]
        for first, second in [("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2")]:
            assert_same(column(post(client, "/v1/score", **{first: TEXTS[::-1], second: TEXTS}), "score"), each)


@pytest.mark.parametrize(
    ("path", "body", "param", "said"),
    [
        (RERANK, {"query": "a", "documents": []}, "documents", "at least 1"),
        (RERANK, {"query": "a", "documents": ["b", {"title": "c"}]}, "documents", "documents[1].text: Field required"),
        (RERANK, {"query": "a", "documents": ["b", FULL]}, "documents", "documents[1] with query: This model's max"),
        (RERANK, PAIRS | {"top_n": -1}, "top_n", "greater than or equal to 0"),
        (RERANK, PAIRS | {"max_tokens_per_doc": 5}, "max_tokens_per_doc", "use truncate_prompt_tokens"),
        ("/score", {"text_1": ["a", "b"], "text_2": TEXTS}, "text_1", "must have 1, or 6"),
        ("/score", {"text_1": "a", "text_2": []}, "text_2", "at least one"),
    ],
)
def test_what_cannot_be_ranked_is_refused_by_name(reranker, path, body, param, said):
    error = refusal(reranker, path, **body)
    assert error["param"] == param and said in error["message"]


@pytest.mark.parametrize(("family", "spelling"), [("bert", "[SEP]"), ("xlm-roberta", "</s>")])
def test_a_special_token_s_spelling_stays_text_in_a_pair(family, spelling, tmp_path):
    def tokens(client, document):
        return post(client, RERANK, query="a", documents=[document])["usage"]["prompt_tokens"]

    write(tmp_path, family, "ForSequenceClassification", num_labels=1)
    with serving(tmp_path) as client, serving(tmp_path, {"trust_special_tokens": True}) as trusting:
        assert tokens(client, spelling) == tokens(client, spelling.swapcase()) > tokens(trusting, spelling)
        assert_same(logits(client, spelling), logits(client, [CLS, SEP, SEP]))


PAIR_TEMPLATE = "Is {{ messages[-1].content }} about {{ messages[0].content }}? Say."


@pytest.mark.parametrize(("side", "query", "document"), [("right", "0123", "ABCD"), ("left", "6789", "wxyz")])
def test_each_text_of_a_templated_pair_keeps_its_share(tmp_path, side, query, document):
    with serving(
        write(tmp_path, "llama", "ForSequenceClassification", num_labels=1), {"chat_template": PAIR_TEMPLATE}
    ) as client:
        short = post(client, "/score", text_1=query, text_2=document)
        cut = {"truncate_prompt_tokens": short["usage"]["prompt_tokens"], "truncation_side": side}
        assert (
            post(client, "/score", text_1="0123456789", text_2="ABCD" + "-" * 200 + "wxyz", **cut)["data"]
            == short["data"]
        )
        assert_same(scores(client, "", ["", "b"], **cut), scores(client, "", ["", "b"]))


def test_a_template_that_would_drop_a_text_is_refused(tmp_path):
    def only(role):
        return {"chat_template": "<{% for it in messages if it.role == '" + role + "' %}{{ it.content }}{% endfor %}>"}

    write(tmp_path, "llama", "ForSequenceClassification", num_labels=1)
    with serving(tmp_path, only("query")) as client:
        assert "the role query or document" in refusal(client, RERANK, **PAIRS)["message"]
        assert refusal(client, "/classify", messages=[{"role": "user", "content": "a"}])["code"] == "no_chat_template"
    add_modules(tmp_path, transformer={"modality_config": {"message": {"method_output_name": "logits"}}})
    with serving(tmp_path, only("query")) as client:
        assert "the role user. It may be for pairs" in refusal(client, "/classify", input="a")["message"]
        assert logits(client, "a", add_special_tokens=False).shape == (1, 1)


def test_a_route_that_the_model_cannot_serve_says_what_it_can(embedder, reranker, tiny_folder):
    with serving(tiny_folder) as generator:
        for client, task, refused, served in [
            (embedder, "embed", ["/v1/chat/completions", "/v1/logprobs", "/classify"], [EMBED, RERANK, "/score"]),
            (reranker, "classify", ["/v1/completions", "/v1/responses", EMBED], [RERANK, "/score", "/classify"]),
            (generator, "generate", [EMBED, RERANK, "/score", "/classify"], ["/v1/completions", "/tokenize"]),
        ]:
            assert client.get("/v1/models").json()["data"][0]["task"] == task
            documented = client.get("/openapi.json").json()["paths"].keys()
            assert documented >= set(served) and documented.isdisjoint(refused)
            for path in refused:
                error = refusal(client, path)
                assert error["code"] == "unsupported_route" and f"its task is {task}" in error["message"]
                assert set(served) <= set(error["message"].rstrip(".").partition("It serves ")[2].split(", "))


def test_the_limits_are_the_server_s(reranker_folder):
    with serving(reranker_folder, {"limits": Limits(max_choices=5)}) as client:
        assert "--max-choices" in refusal(client, RERANK, **PAIRS)["message"]
        assert "--max-choices" in refusal(client, "/classify", input=TEXTS)["message"]
    with serving(reranker_folder, {"limits": Limits(max_waiting_sequences=2)}, max_num_seqs=2) as client:
        assert "--max-waiting-sequences" in refusal(client, RERANK, **PAIRS)["message"]
    repeating = {"chat_template": "{{ messages[0].content }}", "limits": Limits(max_body_bytes=500)}
    with serving(reranker_folder, repeating) as client:
        assert "--max-body-bytes" in refusal(client, RERANK, query="a" * 90, documents=TEXTS)["message"]
