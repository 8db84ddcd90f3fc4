import pytest

from tests.pooling.asking import serving
from tests.pooling.checkpoints import NORMALIZE, add_modules, pooling, write

PROMPTS = {"query": "query: ", "passage": "passage: ", "topic": "on "}


@pytest.fixture(scope="session")
def embedder_folder(tmp_path_factory):
    return add_modules(write(tmp_path_factory.mktemp("embedder")), pooling(), NORMALIZE, prompts=PROMPTS)


@pytest.fixture(scope="session")
def reranker_folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("reranker"), "bert", "ForSequenceClassification", num_labels=1)


@pytest.fixture(scope="module")
def embedder(embedder_folder):
    with serving(embedder_folder) as client:
        yield client


@pytest.fixture(scope="module")
def reranker(reranker_folder):
    with serving(reranker_folder) as client:
        yield client
