"""One real server for all HTTP tests. Its fixtures import what they need when a test first asks for them."""

import pytest


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """`trueodds serve` with the real model, in a process of its own."""
    from tests.server.asking import MODEL
    from tests.server.process import SLOW, serve

    flags = ["--kv-cache-memory", "512MiB", "--logits-processor", SLOW]
    with serve(tmp_path_factory.mktemp("server"), MODEL, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def http(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="session")
def sdk(server):
    """The OpenAI SDK, checking each reply against its own types."""
    import openai

    from tests.server.process import PATIENCE

    settings = {"timeout": PATIENCE, "max_retries": 0, "_strict_response_validation": True}
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=direct, **settings) as client:
        yield client
