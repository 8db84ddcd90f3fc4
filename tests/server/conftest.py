import pytest

from tests.server.http.guarded import KEY, MAX_UNREAD, OTHER_KEY, ROWS, WAITING
from tests.server.process import SLOW, serve


@pytest.fixture(scope="session")
def keyed(tmp_path_factory, long_model):
    """One real server with keys and small limits, set up through variables as a container would be."""
    settings = {
        "TRUEODDS_API_KEY": f"{KEY} {OTHER_KEY}",
        "TRUEODDS_SERVED_MODEL_NAME": "tiny",
        "TRUEODDS_LOG_FORMAT": "json",
        "TRUEODDS_LOG_LEVEL": "debug",
        "TRUEODDS_LOGITS_PROCESSOR": SLOW,
        "TRUEODDS_MAX_NUM_SEQS": str(ROWS),
        "TRUEODDS_MAX_WAITING_SEQUENCES": str(WAITING),
        "TRUEODDS_MAX_UNREAD_TOKENS": str(MAX_UNREAD),
    }
    with serve(tmp_path_factory.mktemp("keyed"), long_model, env=settings) as running:
        yield running


@pytest.fixture
def client(keyed):
    with keyed.client(KEY) as client:
        yield client
