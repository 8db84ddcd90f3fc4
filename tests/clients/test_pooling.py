"""Embeddings and reranking through the OpenAI SDK, LangChain and LiteLLM, with real models."""

import os
from pathlib import Path

import litellm
import numpy as np
import openai
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

from tests.server.process import serve

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Where do penguins live?"
DOCUMENTS = ["Paris is in France.", "Most penguins live in Antarctica.", "Bread needs flour."]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("embedder"), EMBEDDER) as running:
        yield {"base_url": f"{running.url}/v1", "api_key": "none"}


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("reranker"), RERANKER) as running:
        yield running


@pytest.fixture(scope="module")
def vectors(embedder):
    reply = openai.OpenAI(**embedder).embeddings.create(model=EMBEDDER, input=DOCUMENTS, encoding_format="float")
    return [entry.embedding for entry in reply.data]


def test_the_sdk_s_default_encoding_and_dimensions(embedder, vectors):
    create = openai.OpenAI(**embedder).embeddings.create
    reply = create(model=EMBEDDER, input=DOCUMENTS)
    assert [entry.embedding for entry in reply.data] == vectors and reply.usage.prompt_tokens == 21
    [short] = create(model=EMBEDDER, input=QUERY, dimensions=64).data
    assert len(short.embedding) == 64 and np.linalg.norm(short.embedding) == pytest.approx(1)


@pytest.mark.parametrize("as_text", [{"check_embedding_ctx_length": False}, {"tiktoken_enabled": False}], ids=str)
def test_langchain_finds_the_nearest_document(embedder, vectors, as_text):
    model = OpenAIEmbeddings(model=EMBEDDER, **embedder, **as_text)
    assert model.embed_documents(DOCUMENTS) == vectors
    [nearest] = InMemoryVectorStore.from_texts(DOCUMENTS, model).similarity_search(QUERY, k=1)
    assert nearest.page_content == DOCUMENTS[1]


def test_langchain_s_openai_ids_are_refused_with_the_setting_that_works(embedder, monkeypatch):
    # LiteLLM brings OpenAI's vocabulary, which tiktoken would otherwise download.
    folder = Path(litellm.__file__).with_name("litellm_core_utils") / "tokenizers"
    monkeypatch.setitem(os.environ, "TIKTOKEN_CACHE_DIR", str(folder))
    for text in ("It is so.", QUERY):  # Its ids lie within the model's range, and beyond it.
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(model=EMBEDDER, **embedder).embed_query(text)


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm_embeds(embedder, vectors, provider):
    reply = litellm.embedding(f"{provider}/{EMBEDDER}", DOCUMENTS, api_base=embedder["base_url"], api_key="none")
    assert [entry["embedding"] for entry in reply.data] == vectors


@pytest.mark.parametrize("provider", ["hosted_vllm", "cohere", "jina_ai"])
def test_litellm_reranks(reranker, provider):
    reply = litellm.rerank(f"{provider}/{RERANKER}", QUERY, DOCUMENTS, top_n=2, api_base=reranker.url, api_key="none")
    best, second = reply.results
    assert best["index"] == 1 and best["relevance_score"] > 0 > second["relevance_score"]
