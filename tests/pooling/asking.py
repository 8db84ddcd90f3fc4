"""A pooling model's application in this process, and requests to it."""

from contextlib import contextmanager

import numpy as np
from fastapi.testclient import TestClient

from tests.server.process import strict_json
from trueodds.engine import Engine, EngineConfig
from trueodds.server.config import ServerConfig
from trueodds.server.http.app import create_app
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.processors import ProcessorRegistry

TEXTS = [
    "the cat sat on the mat",
    "a",
    "Mixed CASE, and 3.14 (pi)!",
    "the cat " * 9 + "sat on something longer than one block",
    "  spaces\tand\nlines ",
    "naïve 你好",
]


def load(folder, backend=None, **options):
    plain = {"device": "cpu", "threads": 1, "kv_cache_memory": 2**25}
    return Engine(EngineConfig(str(folder), **plain | options), backend=backend)


@contextmanager
def serving(model, server=None, **options):
    """`model` is an engine, or its folder."""
    engine = model if isinstance(model, Engine) else load(model, **options)
    config = ServerConfig(served_model_name="tiny", **server or {})
    with TestClient(create_app(Pipeline(engine, config, ProcessorRegistry()))) as client:
        client.engine, client.path = engine, dict(engine.plan.summary)["Model path"].partition(":")[0]
        yield client


def post(client, path, **body):
    reply = client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return strict_json(reply.text)


def refusal(client, path, status=400, **body):
    reply = client.post(path, json=body)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def column(reply, name):
    assert [entry["index"] for entry in reply["data"]] == list(range(len(reply["data"])))
    return np.array([entry[name] for entry in reply["data"]])


def embed(client, given=TEXTS, **body):
    return column(post(client, "/v1/embeddings", input=given, **body), "embedding")


def logits(client, given=TEXTS, **body):
    return column(post(client, "/classify", input=given, **body), "logits")


def scores(client, query, documents=TEXTS, **body):
    return column(post(client, "/score", text_1=query, text_2=documents, **body), "score")


def assert_near(found, expected):
    np.testing.assert_allclose(found, np.asarray(expected), rtol=0, atol=1e-4)


assert_same = np.testing.assert_array_equal
