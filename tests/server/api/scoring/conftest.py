from contextlib import contextmanager

import pytest
from fastapi.testclient import TestClient

from trueodds.server.config import Limits, ServerConfig
from trueodds.server.http.app import create_app
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.processors import ProcessorRegistry


@pytest.fixture(scope="package")
def engine(load):
    return load()


@contextmanager
def serving(engine, **limits):
    config = ServerConfig(served_model_name="tiny", limits=Limits(**limits))
    with TestClient(create_app(Pipeline(engine, config, ProcessorRegistry()))) as client:
        yield client


@pytest.fixture
def tiny(engine):
    with serving(engine) as client:
        yield client


def post(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


@pytest.fixture
def submitted(engine, monkeypatch):
    """Each batch of prompts that the engine is given."""
    batches, prepare = [], engine.prepare

    def record(requests):
        batches.append([request.tokens for request in requests])
        return prepare(requests)

    monkeypatch.setattr(engine, "prepare", record)
    return batches
