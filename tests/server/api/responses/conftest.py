import openai
import pytest

from tests.server.structured.families import TEMPLATES
from tests.server.structured.serving import serving, write_marker_model
from trueodds.server.structured.formats import HERMES


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A server that keeps 100 kB of responses, and takes the keys "ours" and "theirs"."""
    folder = write_marker_model(tmp_path_factory.mktemp("markers"))
    with serving(folder, TEMPLATES[HERMES], ["ours", "theirs"], max_stored_response_bytes=100_000) as client:
        client.headers["authorization"] = "Bearer ours"
        yield client


@pytest.fixture(scope="package")
def responses(tiny):
    """The OpenAI SDK's view of it, with each reply and event checked against the SDK's types."""
    settings = {"max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="ours", http_client=tiny, **settings).responses
